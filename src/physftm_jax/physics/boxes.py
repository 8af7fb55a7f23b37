"""Boxes in which an equation is stepped: fields as modes, and their values on an even grid.

A field's modes are an array [*rank]. `FourierBox` is periodic and uses FFTs, which suits the
simulators' fine grids. `Box` uses RKHS factors, so its modes are Tucker cores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.basis.axes import Axis
from physftm_jax.basis.modes import Modes
from physftm_jax.basis.tucker import transform
from physftm_jax.physics.equation import Calculus
from physftm_jax.physics.stencils import directions_of

# An open axis is stepped as a periodic one this many times as long, whose outside is unknown.
_PADDED = 1.5
# A first state need not vanish at a zero boundary, so its prior's axis is this many times longer.
_OVERHANG = 1.4


class Transforms(Calculus, Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """The grid's."""

    def to_grid(self, modes: jax.Array, direction: int | None = None) -> jax.Array:
        """The field's values, or those of its derivative."""

    def to_modes(self, values: jax.Array) -> jax.Array: ...


@dataclass(frozen=True)
class FourierBox:
    """`sides` are the lengths along x, y and z. `dealias` applies the 2/3 rule in `to_modes`."""

    shape: tuple[int, ...]
    sides: jax.Array
    dealias: bool

    @property
    def _turns(self) -> tuple[np.ndarray, ...]:
        *others, last = self.shape
        ranges = [np.fft.fftfreq(n, 1 / n) for n in others] + [np.arange(last // 2 + 1.0)]
        return np.meshgrid(*ranges, indexing="ij", sparse=True)

    def _waves(self, direction: int) -> jax.Array:
        turns = jnp.asarray(2 * np.pi * self._turns[direction], self.sides.dtype)
        return turns / self.sides[direction]

    @property
    def squared(self) -> jax.Array:
        return reduce(jnp.add, (self._waves(i) ** 2 for i in range(len(self.shape))))

    def along(self, modes: jax.Array, direction: int) -> jax.Array:
        return 1j * self._waves(direction) * modes

    def to_grid(self, modes: jax.Array, direction: int | None = None) -> jax.Array:
        modes = modes if direction is None else self.along(modes, direction)
        return jnp.fft.irfftn(modes, self.shape)

    def to_modes(self, values: jax.Array) -> jax.Array:
        cuts = [np.abs(k) < n / 3 for k, n in zip(self._turns, self.shape, strict=True)]
        return (math.prod(map(jnp.asarray, cuts)) if self.dealias else 1) * jnp.fft.rfftn(values)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Box:
    """`make_box` builds one. Its axes are in the data's order, and `directions` indexes x, y and z.

    Attributes:
        factors: each axis's modes, as a function of unit coordinates.
        waves: each axis's physical wavenumbers.
        cells: the physical size of the data's cells along each axis.
        lifts: None, or for each axis a matrix from the modes of a field that runs on past a zero
            boundary to those of the same field cut off there.
        tables: for each axis, [node, rank] values and physical derivatives on the stepping grid,
            which has 3/2 as many nodes as modes so that products are not aliased.
    """

    factors: tuple[Modes, ...]
    waves: tuple[jax.Array, ...]
    cells: tuple[jax.Array, ...]
    lifts: tuple[Any, ...] | None
    tables: tuple[tuple[jax.Array, jax.Array], ...]
    directions: tuple[int, ...] = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(values) for values, _ in self.tables)

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(factor.rank for factor in self.factors)

    @property
    def squared(self) -> jax.Array:
        return outer_sum([k**2 for k in self.waves])

    @property
    def prior_waves(self) -> list[jax.Array]:
        """Each axis's wavenumbers before `lifts`."""
        pairs = zip(self.waves, self.factors, strict=True)
        return [waves / overhang(factor) for waves, factor in pairs]

    def dispersion(self, sizes: jax.Array) -> jax.Array:
        """The factor on each mode's diffusion in data from a second-order scheme on their own grid.

        `sizes` are about 1 for central differences in space, and for the longest stable Euler step.
        """
        # Unbounded, they could stand in for a wrong diffusivity.
        sizes = 1.5 * jnp.tanh(sizes / 1.5)
        fourth = outer_sum([k**4 * h**2 for k, h in zip(self.waves, self.cells, strict=True)])
        in_space = fourth / jnp.where(self.squared > 0, self.squared, 1)
        in_time = self.squared / (4 * sum(1 / h**2 for h in self.cells))
        return jnp.exp(sizes[1] * in_time - sizes[0] * in_space / 12)

    def along(self, modes: jax.Array, direction: int) -> jax.Array:
        """Only for a periodic axis: the derivative of a sine is not among the modes."""
        axis = self.directions[direction]
        waves = self.waves[axis].reshape(-1, *[1] * (modes.ndim - axis - 1))
        cosines, sines = jnp.split(waves * modes, 2, axis)
        return jnp.concatenate([sines, -cosines], axis)

    def to_grid(self, modes: jax.Array, direction: int | None = None) -> jax.Array:
        axis = None if direction is None else self.directions[direction]
        return transform([pair[i == axis] for i, pair in enumerate(self.tables)], modes)

    def to_modes(self, values: jax.Array) -> jax.Array:
        return transform([table.T / len(table) for table, _ in self.tables], values)


def overhang(factor: Modes) -> float:
    return _OVERHANG if factor.sine else 1


def outer_sum(terms: Sequence[Any]) -> Any:
    """The sums of one entry of each axis's `terms`, as a grid."""
    return reduce(lambda total, term: total[..., None] + term, terms)


def make_box(
    axes: Sequence[Axis],
    modes: int,
    *,
    extents: Sequence[float] | None = None,
    sines: bool = True,
) -> Box:
    """A box around these axes, with about this many `modes`, and no finer than their grid.

    `extents` replace the axes' own lengths. Without `sines`, a zero boundary counts as open.
    """
    kinds = [a.boundary if sines or a.boundary != "zero" else "open" for a in axes]
    lengths = [_PADDED if kind == "open" else 1.0 for kind in kinds]
    share = min((modes / math.prod(axis.size for axis in axes)) ** (1 / len(axes)), 1)
    factors = []
    for axis, kind, length in zip(axes, kinds, lengths, strict=True):
        most = axis.size - 2 if kind == "zero" else math.ceil(length * axis.size / 2) * 2
        # Coarse steps let similar records share compiled code.
        rank = min(8 * max(round(share * length * axis.size / 8), 1), most) if share < 1 else most
        factors.append(Modes(rank, length, kind == "zero"))
    extents = extents or [axis.extent for axis in axes]

    def tables(factor: Modes, extent: float) -> tuple[Any, Any]:
        nodes = factor.nodes(math.ceil(1.5 * factor.rank))
        return factor(nodes, 0, np), factor(nodes, 1, np) / extent

    waves = tuple(factor.waves / extent for factor, extent in zip(factors, extents, strict=True))
    cells = tuple(e * np.abs(np.diff(a.unit)).mean() for a, e in zip(axes, extents, strict=True))
    lifts = tuple(map(_lift, factors, axes)) if "zero" in kinds else None
    grid = tuple(map(tables, factors, extents))
    return jax.device_put(Box(tuple(factors), waves, cells, lifts, grid, directions_of(axes)))


def _lift(factor: Modes, axis: Axis) -> np.ndarray:
    if not factor.sine:
        return np.eye(factor.rank)
    nodes, wider = np.linspace(0, 1, axis.size), Modes(factor.rank, _OVERHANG, True)
    return factor(nodes, 0, np).T @ wider(nodes + (_OVERHANG - 1) / 2, 0, np) / (axis.size - 1)
