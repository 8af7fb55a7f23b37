"""Physical diagnostics: an equation's residual, and a flow's divergence, vorticity and spectrum."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage

from physftm_jax.basis.tucker import contract_points
from physftm_jax.inference.model import Model, moments
from physftm_jax.physics.equation import Equation
from physftm_jax.physics.equations import curl, divergence
from physftm_jax.physics.stencils import (
    GridField,
    decoded_residuals,
    directions_of,
    kernel_stencil,
)


class ResidualMetric:
    """The mean squared residual of the model's equation, on the inner frames.

    It is taken at uniform random points off the edges, a quarter as many as the grid has. For
    Navier–Stokes it is the vorticity equation's alone.
    """

    def __init__(self, model: Model, seed: int = 0) -> None:
        sizes = np.array([axis.size for axis in model.axes])
        draw = np.random.default_rng(seed).random((sizes.prod() // 4, len(sizes)))
        positions = (1 + draw * (sizes - 3)) / (sizes - 1)
        step = model.settings.stencil_step
        stencils = [
            kernel_stencil(factor, axis, unit, step).times(factor.coefficients)
            for factor, axis, unit in zip(model.factors, model.axes, positions.T, strict=True)
        ]
        forcing = np.zeros(len(positions))
        if model.forcing is not None:
            indices = [
                np.interp(unit, np.sort(axis.unit), np.argsort(axis.unit))
                for axis, unit in zip(model.axes, positions.T, strict=True)
            ]
            periodic = all(axis.boundary == "periodic" for axis in model.axes)
            mode = "grid-wrap" if periodic else "nearest"
            forcing = ndimage.map_coordinates(model.forcing, indices, mode=mode)
        fixed = (model.equation, stencils, *moments(model.channels), forcing[:, None])
        self._measure = partial(_mean_square, directions_of(model.axes), *fixed)

    def __call__(self, cores: jax.Array, times: np.ndarray) -> float:
        return float(self._measure(cores, times - times[0]))


@partial(jax.jit, static_argnums=0)
def _mean_square(
    directions: tuple[int, ...],
    equation: Equation,
    stencils: Any,
    mean: jax.Array,
    std: jax.Array,
    forcing: jax.Array,
    cores: jax.Array,
    times: jax.Array,
) -> jax.Array:
    def evaluate(terms: list[list[jax.Array]]) -> jax.Array:
        return std * sum(contract_points(tables, cores) for tables in terms)

    residuals = decoded_residuals(
        equation, stencils, evaluate, mean[:, 0], times, directions=directions, forcing=forcing
    )
    return jnp.mean(residuals[0] ** 2)


class FlowErrors(NamedTuple):
    """For each frame: two mean squares over the grid, and a relative ℓ2 error."""

    divergence: jax.Array
    vorticity: jax.Array
    spectrum: jax.Array


@jax.jit
def flow_errors(guess: jax.Array, truth: jax.Array, spacing: Sequence[float]) -> FlowErrors:
    """Compare velocities [x, y, (u, v), time] on an even periodic grid, by central differences.

    The divergence is the guess's own, and each vorticity is the curl of its own velocity.
    """

    def velocity(field: jax.Array) -> list[GridField]:
        return [GridField(field[:, :, channel], spacing) for channel in (0, 1)]

    ours, theirs = energy_spectrum(guess), energy_spectrum(truth)
    return FlowErrors(
        jnp.mean(divergence(*velocity(guess)) ** 2, (0, 1)),
        jnp.mean(curl(*velocity(guess - truth)) ** 2, (0, 1)),
        jnp.linalg.norm(ours - theirs, axis=0) / jnp.linalg.norm(theirs, axis=0),
    )


def energy_spectrum(velocity: jax.Array) -> jax.Array:
    """Kinetic energy [shell, time] about the mean flow, in shells of integer radius."""
    kx, ky = (np.fft.fftfreq(size, 1 / size) for size in velocity.shape[:2])
    shells = np.hypot(kx[:, None], ky).round().astype(int).ravel()
    modes = jnp.fft.fft2(velocity - velocity.mean((0, 1)), axes=(0, 1), norm="forward")
    energy = 0.5 * (modes.real**2 + modes.imag**2).sum(2).reshape(shells.size, -1)
    return jax.ops.segment_sum(energy, shells, shells.max() + 1)
