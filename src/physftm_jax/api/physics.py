"""Fitting an equation to a record, for the training loss."""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from scipy import ndimage

from physftm_jax.api.equations import angles_among, observed_channels
from physftm_jax.basis.axes import Axis
from physftm_jax.errors import InputError
from physftm_jax.inference.model import Channel, inside, moments
from physftm_jax.physics.equation import Equation
from physftm_jax.physics.laws import make_law
from physftm_jax.physics.stencils import directions_of, time_derivative
from physftm_jax.training.examples import Example, expand
from physftm_jax.training.losses import Physics

# The published weights of AC2D and NS2D both come near this, over the mean square of ∂u/∂t.
_RELATIVE_WEIGHT = 0.02


def check_equation(
    equation: Equation, variables: Sequence[str], axes: Sequence[Axis], frames: int
) -> None:
    if observed_channels(make_law(equation), axes, variables) != (*range(len(equation.channels)),):
        raise InputError(
            f"The paper's loss needs the channels {','.join(equation.channels)} and got "
            f"{','.join(variables)}; give --variables with all of them, in that order."
        )
    if curved := angles_among(axes):
        raise InputError(
            f"The paper's loss needs Cartesian axes, and {curved[0].name} is in degrees; project "
            "the data, or leave out --equation."
        )
    if frames < 3:
        raise InputError("An equation needs windows of at least 3 frames; raise --window.")


def make_physics(
    equation: Equation,
    weight: float | None,
    forcing: np.ndarray | None,
    axes: Sequence[Axis],
    channels: Sequence[Channel],
    examples: Iterable[Example],
) -> Physics:
    mean, std = (each[:, 0] for each in moments(channels))
    if weight is None:
        rates = std**2 * _mean_square_rates(examples)
        change = rates[list(equation.evolving) or slice(None)].sum()
        weight = _RELATIVE_WEIGHT / change if change > 0 else 0.0
    source = None if forcing is None else jnp.asarray(forcing)
    return Physics(
        equation, weight, jnp.asarray(mean), jnp.asarray(std), source, directions_of(axes)
    )


def _mean_square_rates(examples: Iterable[Example]) -> np.ndarray:
    """The mean square of each normalised channel's ∂/∂t at the sensors."""
    sums = np.zeros((2, 1))
    for example in examples:
        _, values, weights, _ = example.sensors.observations
        series = jnp.where(weights > 0, expand(values, example.components), jnp.nan)
        rates = np.moveaxis(np.asarray(time_derivative(series, example.times), np.float64), -2, 0)
        rates = rates.reshape(len(rates), -1)
        sums = sums + np.stack([np.nansum(rates**2, 1), np.isfinite(rates).sum(1)])
    return sums[0] / np.maximum(sums[1], 1)


def interior(axes: Sequence[Axis], domain: np.ndarray | None) -> np.ndarray:
    """The nodes away from faces and coasts, where a stencil stays inside the domain."""
    nodes = inside(domain, [axis.size for axis in axes])
    for index, axis in enumerate(axes):
        mode = "wrap" if axis.boundary == "periodic" else "constant"
        nodes = ndimage.minimum_filter1d(nodes, 3, index, mode=mode)
    return nodes
