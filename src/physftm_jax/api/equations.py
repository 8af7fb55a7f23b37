"""Choosing the equation for a record, and checking that it fits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from physftm_jax.basis.axes import Axis
from physftm_jax.errors import InputError
from physftm_jax.inference.model import BaseModel, Model
from physftm_jax.io.options import parse_names
from physftm_jax.io.sources.static_fields import StaticField, find_static_field
from physftm_jax.physics.boxes import make_box
from physftm_jax.physics.equation import Equation
from physftm_jax.physics.equations import EQUATIONS, Incompressible
from physftm_jax.physics.laws import Law, Named, checking, coefficients_of, make_law
from physftm_jax.physics.stepping import Flow, Known

_METRES_IN_A_DEGREE = 6_371_000 * math.pi / 180


def choose_law(
    model: BaseModel | None,
    equation: Named | None,
    coefficients: Mapping[str, float] | None,
    *fields: Any,
) -> Law | None:
    """The equation that is asked for, or else the model's. `fields` are what it would be given.

    The model's own keeps its coefficients, unless those asked for are an empty mapping.
    """
    carried = None if model is None else model.law
    if equation is None and carried is not None:
        equation = carried.definition
    if equation is not None and equation != "none":
        law = make_law(equation, coefficients)
        if carried is None or carried.name != law.name or coefficients == {}:
            return law
        own = coefficients_of(equation) if isinstance(equation, Equation) else {}
        return make_law(law.definition, {**carried.coefficients, **own, **(coefficients or {})})
    if coefficients or any(each is not None for each in fields):
        raise InputError("Coefficients, a forcing and a velocity need an equation; add --equation.")
    return None


def check_not_positive(positive: object) -> None:
    if positive:
        raise InputError("An equation does not hold for logarithms; drop --positive or --equation.")


def observed_channels(law: Law, axes: Sequence[Axis], variables: Sequence[str]) -> tuple[int, ...]:
    """Which of the equation's channels each variable is: by name if all have one, else by order."""
    kind, names = law.definition, [name.lower() for name in variables]
    if kind.directions not in (None, len(axes)):
        raise InputError(
            f"Equation {kind.name} needs {kind.directions} space axes and the data have "
            f"{len(axes)}; select a slice."
        )
    choices = [tuple(range(len(kind.channels))), *kind.partial]
    for choice in choices:
        own = [kind.channels[index].lower() for index in choice]
        if sorted(own) == sorted(names):
            return tuple(choice[own.index(name)] for name in names)
    mistaken = len(choices) > 1 and set(names) <= {name.lower() for name in kind.channels}
    for choice in choices:
        if len(choice) == len(names) and not mistaken:
            return choice
    needed = " or ".join(",".join(kind.channels[index] for index in each) for each in choices)
    raise InputError(
        f"Equation {law.name} needs the channels {needed} and got {','.join(variables)}; "
        "give --variables in the equation's order."
    )


def angles_among(axes: Sequence[Axis]) -> list[Axis]:
    """Those whose stated units are degrees. Without units, an equation takes an axis as it is."""
    return [axis for axis in axes if axis.units.lower().startswith("degree")]


def physical_extents(axes: Sequence[Axis]) -> list[float]:
    """Each axis's length in its own units, or in metres at the middle latitude if in degrees."""
    angles = angles_among(axes)
    latitudes = next((axis.coordinates for axis in angles if axis.direction == "y"), (0,))
    narrowing = np.cos(np.radians(latitudes))
    if narrowing.max() > 2 * narrowing.min() and any(a.direction == "x" for a in angles):
        raise InputError(
            f"An equation needs a nearly flat grid, and latitudes {min(latitudes):g} to "
            f"{max(latitudes):g} are too far apart for that; crop or project the data."
        )
    metres = [_METRES_IN_A_DEGREE * (narrowing.mean() if a.direction == "x" else 1) for a in axes]
    return [a.extent * (m if a in angles else 1) for a, m in zip(axes, metres, strict=True)]


class Statement(NamedTuple):
    """An equation as it applies to a record, whose variables are its `channels`."""

    law: Law
    channels: tuple[int, ...]
    forcing: xr.DataArray | np.ndarray | None
    velocity: Sequence[xr.DataArray]


class Asked(NamedTuple):
    """The arguments that concern the equation, as they were given."""

    equation: Named | None
    coefficients: Mapping[str, float] | None
    forcing: Any
    velocity: Any

    def found_in(self, dataset: xr.Dataset) -> "Asked":
        """With the forcing as a DataArray or None, and the velocity as a list of them."""
        given = self.velocity
        parts: Sequence[StaticField] = [given] if isinstance(given, xr.DataArray) else given or ()
        parts = parse_names(parts) if isinstance(parts, str) else parts
        forcing = None if self.forcing is None else find_static_field(self.forcing, dataset)
        return self._replace(
            forcing=forcing, velocity=[find_static_field(each, dataset) for each in parts]
        )

    @property
    def fields(self) -> list[xr.DataArray]:
        return [self.forcing] * (self.forcing is not None) + self.velocity

    def statement(
        self,
        model: BaseModel | None,
        grid: Sequence[Axis],
        variables: Sequence[str],
        positive: bool,
    ) -> Statement | None:
        """None if there is no equation to reconstruct with."""
        if isinstance(model, Model):
            if self.equation not in (None, "none") or self.coefficients or self.fields:
                raise InputError(
                    "The paper's method reconstructs without an equation; leave out --equation, or "
                    "use the default method."
                )
            return None
        law = choose_law(model, self.equation, self.coefficients, *self.fields)
        if law is None:
            return None
        check_not_positive(positive)
        channels = observed_channels(law, grid, variables)
        self._check_fit(law, grid)
        forcing = self.forcing
        if forcing is None and model and model.law and model.law.name == law.name:
            forcing = model.forcing
        return Statement(law, channels, forcing, self.velocity)

    def _check_fit(self, law: Law, grid: Sequence[Axis]) -> None:
        """Refuses fields that the equation cannot take, and one that cannot take a step."""
        kind, axes = law.definition, len(grid)
        unknown = law.unknown(axes, bool(self.velocity))
        carried = kind.coefficient_names(axes) != kind.coefficient_names(axes, True)
        if self.velocity and not carried and law.name in EQUATIONS:
            raise InputError(f"Equation {law.name} takes no velocity; leave out --velocity.")
        if len(self.velocity) not in (0, axes):
            raise InputError(
                f"The velocity has {len(self.velocity)} components; give all {axes}, x first."
            )
        if not (kind.evolving or kind is Incompressible):
            raise InputError(
                f"Nothing evolves in equation {law.name}; give it `evolving` channels."
            )
        box = make_box(grid, 1, extents=physical_extents(grid), sines=False)
        if kind.evolving:
            known = Known(velocity=np.ones((1, axes, *box.shape)) if self.velocity else None)
            flow = Flow(kind(**law.coefficients, **dict.fromkeys(unknown, 1.0)), box, known)
            state = jax.ShapeDtypeStruct((len(kind.evolving), *box.ranks), box.waves[0].dtype)
            with checking(law):
                jax.eval_shape(lambda u: flow.step(u, flow.source(u, 0), 0, 1), state)
        elif self.forcing is not None:
            raise InputError(f"Equation {law.name} takes no forcing; leave out --forcing.")
