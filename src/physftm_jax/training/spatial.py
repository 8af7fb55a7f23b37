"""One step of the spatial stage: a few CG iterations on the cores, then AdamW on the factors."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from physftm_jax import devices
from physftm_jax.basis.axes import Axis
from physftm_jax.basis.factors import JITTER, Factor, matmul
from physftm_jax.basis.kernels import Kernel
from physftm_jax.physics.stencils import kernel_stencil
from physftm_jax.settings import Settings
from physftm_jax.solve.batch import map_trajectories
from physftm_jax.solve.cores import solve_cores
from physftm_jax.training.examples import Example
from physftm_jax.training.losses import Constants, Losses, Matrices, Physics, loss_gradients
from physftm_jax.training.solve_only import solve_factors

_FIRST_CORE = 0.5


class State(NamedTuple):
    coefficients: Matrices
    optimiser: Any


class Slot(NamedTuple):
    """What one example keeps between epochs: its cores, and their AdamW moments if it has any."""

    cores: Any
    optimiser: Any


def _adamw(settings: Settings) -> optax.GradientTransformation:
    return optax.adamw(settings.learning_rate, weight_decay=settings.weight_decay)


def make_constants(
    axes: Sequence[Axis],
    factors: Sequence[Factor],
    frames: int,
    physics: Physics | None,
    settings: Settings,
) -> Constants:
    stencils = tuple(
        kernel_stencil(factor, axis, axis.unit, settings.stencil_step)
        for factor, axis in zip(factors, axes, strict=True)
    )
    grams = [factor.gram() for factor in factors]
    whitener = None
    if settings.updates == "gradient_only":
        times = np.linspace(0, 1, frames)
        gram = Kernel(max(1 / max(frames - 1, 1), 0.01), "rbf").exact(times, times)
        whitener = jnp.asarray(np.linalg.inv(np.linalg.cholesky(gram + JITTER * np.eye(frames))))
    inverses = tuple(jnp.asarray(np.linalg.inv(gram)) for gram in grams)
    return Constants(stencils, tuple(map(jnp.asarray, grams)), inverses, physics, whitener)


def init(factors: Sequence[Factor], settings: Settings) -> State:
    coefficients = tuple(factor.coefficients for factor in factors)
    return State(coefficients, _adamw(settings).init(coefficients))


def init_slot(factors: Sequence[Factor], example: Example, settings: Settings) -> Slot:
    values, components = example.sensors.observations.values, example.components
    series = np.ones(values.shape[-2:]) if components is None else components.sum((1, 2))[None]
    shape = (*(factor.rank for factor in factors), *series.shape)
    cores = np.broadcast_to(_FIRST_CORE * series, shape).astype(values.dtype)
    learned = settings.updates == "gradient_only"
    return Slot(cores, _adamw(settings).init(cores) if learned else None)


@partial(jax.jit, static_argnames=("settings", "mesh"))
def step(
    state: State,
    slots: Slot,
    batch: Example,
    nodes: jax.Array | None,
    constants: Constants,
    settings: Settings,
    mesh: Mesh | None = None,
) -> tuple[State, Slot, Losses]:
    """Update the factors and the batch's slots. `nodes` [trajectory, point] are for collocation.

    The trajectories are sharded over the `mesh`, and each of its devices gets the whole result.
    """
    adamw = _adamw(settings)

    def update(gradient: Any, optimiser: Any, parameters: Any) -> tuple[Any, Any]:
        change, optimiser = adamw.update(gradient, optimiser, parameters)
        return optax.apply_updates(parameters, change), optimiser

    if settings.updates != "gradient_only":
        refresh = partial(_refresh, constants.tables(state.coefficients), settings)
        slots = Slot(map_trajectories(refresh, (batch, slots.cores), mesh=mesh), None)
    losses, gradient, by_core = loss_gradients(
        state.coefficients, slots.cores, batch, nodes, constants, settings, mesh
    )
    if settings.updates == "solve_only":
        solved = solve_factors(state.coefficients, slots.cores, batch, constants, mesh)
        return devices.constrain((State(solved, state.optimiser), slots, losses), mesh)
    if settings.updates == "gradient_only":
        slots = Slot(*jax.vmap(update)(by_core, slots.optimiser, slots.cores))
    natural = tuple(map(matmul, constants.inverse_grams, gradient))
    state = State(*update(natural, state.optimiser, state.coefficients))
    return devices.constrain((state, slots, losses), mesh)


def _refresh(tables: Matrices, settings: Settings, one: tuple[Example, jax.Array]) -> jax.Array:
    example, cores = one
    # For a prior of mean zero the latent is the cores. Asking for it alone lets the compiler drop
    # the product behind the true residual; a solve that fails shows in the loss.
    return solve_cores(
        example.prior,
        tables,
        example.sensors.observations,
        cores,
        tolerance=settings.cg_tolerance,
        max_iterations=settings.cg_iterations,
    ).latent
