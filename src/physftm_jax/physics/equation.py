"""What an equation is. One definition serves stepping, assimilation, training and diagnostics.

An equation is written pointwise, in physical units, for its evolving channels:

    ∂u/∂t = diffusivity · ∇²u + source(fields) + forcing

Directions 0, 1 and 2 are x, y and z. The diffusion stands apart so that a stepper can integrate it
exactly.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, dataclass_transform

import jax


class Field(Protocol):
    """One channel at some points and times. Its derivatives come from a stencil or a spectrum."""

    @property
    def value(self) -> jax.Array: ...

    def d(self, direction: int) -> jax.Array: ...

    def laplacian(self) -> jax.Array: ...


class Calculus(Protocol):
    """Exact linear operations on a field's modes."""

    def along(self, modes: jax.Array, direction: int) -> jax.Array:
        """The derivative's modes."""

    @property
    def squared(self) -> jax.Array:
        """Each mode's |k|², so that ∇² multiplies by its negative."""


@dataclass_transform(frozen_default=True)
class Equation:
    """A subclass becomes a frozen dataclass and a pytree, whose fields are the coefficients.

    Attributes:
        name: what messages call it. The default is `module:Class`.
        channels: the channels' names, in order.
        evolving: the channels that have a tendency, by default all. A forcing acts on the first.
        partial: the sets of channels, other than all, from which the rest can be rebuilt.
        directions: the number of space axes, if only one fits.
    """

    name: ClassVar[str]
    channels: ClassVar[tuple[str, ...]] = ("u",)
    evolving: ClassVar[tuple[int, ...]] = (0,)
    partial: ClassVar[tuple[tuple[int, ...], ...]] = ()
    directions: ClassVar[int | None] = None

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = f"{cls.__module__}:{cls.__qualname__}"
        if "channels" in vars(cls) and "evolving" not in vars(cls):
            cls.evolving = tuple(range(len(cls.channels)))
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))

    @classmethod
    def coefficient_names(cls, directions: int, carried: bool = False) -> list[str]:
        """Those in use on this many axes. `carried` says that a velocity field is given."""
        return [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]

    def diffusivities(self) -> Sequence[Any]:
        """One for each evolving channel."""
        return [0.0] * len(self.evolving)

    def source(self, fields: Sequence[Field]) -> Sequence[Any]:
        """The rest of each evolving channel's tendency.

        `fields` has every channel, and then the components of a given velocity if there is one.
        """
        return [0.0] * len(self.evolving)

    def constraints(self, fields: Sequence[Field]) -> Sequence[jax.Array]:
        """Quantities that are zero at every instant, for the paper's loss and the diagnostics."""
        return ()

    def derive(self, state: jax.Array, calculus: Calculus) -> Sequence[jax.Array]:
        """Every channel's modes, as a linear function of the evolving ones' modes."""
        return list(state)


def residuals(
    equation: Equation, fields: Sequence[Field], rates: Sequence[jax.Array], forcing: Any = 0.0
) -> list[jax.Array]:
    """∂u/∂t minus the tendency for each evolving channel, then the constraints.

    `rates` holds ∂u/∂t for every channel.
    """
    terms = zip(equation.evolving, equation.diffusivities(), equation.source(fields), strict=True)
    changes = [
        rates[index] - diffusivity * fields[index].laplacian() - source - forcing * (number == 0)
        for number, (index, diffusivity, source) in enumerate(terms)
    ]
    return [*changes, *equation.constraints(fields)]
