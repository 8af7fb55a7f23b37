"""The spatial stage's loss:

L = L_obs + rkhs_weight · L_rkhs + pde_weight · L_pde + time_weight · L_time
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from optax import tree

from physftm_jax.basis.factors import matmul
from physftm_jax.basis.tucker import contract, contract_points
from physftm_jax.physics.equation import Equation
from physftm_jax.physics.stencils import Stencil, decoded_residuals
from physftm_jax.settings import Settings
from physftm_jax.solve.batch import map_trajectories
from physftm_jax.training.examples import Example, expand

Matrices = tuple[jax.Array, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Physics:
    """An equation and its weight, the channels' moments, and the axes that are x, y and z."""

    equation: Equation
    weight: Any
    mean: jax.Array
    std: jax.Array
    forcing: jax.Array | None
    directions: tuple[int, ...] = field(metadata={"static": True})


class Constants(NamedTuple):
    """What stays fixed in training: each axis's kernel stencil on the grid, K and K⁻¹.

    `time_whitener` is R with RᵀR = K_t⁻¹, and is None unless the cores are learned by gradient.
    """

    stencils: tuple[Stencil, ...]
    grams: Matrices
    inverse_grams: Matrices
    physics: Physics | None
    time_whitener: jax.Array | None

    def tables(self, coefficients: Matrices) -> Matrices:
        """The factors on the grid."""
        return tuple(matmul(s.value, a) for s, a in zip(self.stencils, coefficients, strict=True))


class Losses(NamedTuple):
    """The terms without their weights. One that is not in use is zero."""

    observation: jax.Array
    rkhs: jax.Array
    pde: jax.Array
    time: jax.Array


def rkhs_norm(grams: Matrices, coefficients: Matrices) -> jax.Array:
    """Σ_d tr(A_dᵀ K_d A_d)."""
    terms = [(a * matmul(gram, a)).sum() for gram, a in zip(grams, coefficients, strict=True)]
    return jnp.stack(terms).sum()


def pde_loss(
    physics: Physics, stencils: Sequence[Stencil], example: Example, cores: jax.Array, nodes: Any
) -> jax.Array:
    """The sum of the residuals' mean squares, at flat grid indices `nodes` on the inner frames."""
    grid = [len(stencil.value) for stencil in stencils]
    ranks = cores.shape[: len(grid)]
    indices = jnp.unravel_index(nodes, grid)

    def evaluate(terms: list[list[jax.Array]]) -> jax.Array:
        # Few points are cheaper one by one; many are cheaper to pick from the whole grid.
        if nodes.size * math.prod(ranks[:-1]) < 2 * math.prod(grid):
            picked = ([t[i] for t, i in zip(tables, indices, strict=True)] for tables in terms)
            values = sum(contract_points(tables, cores) for tables in picked)
        else:
            whole = jnp.asarray(sum(contract(tables, cores) for tables in terms))
            values = whole.reshape(-1, *cores.shape[-2:])[nodes]
        return physics.std[:, None] * expand(values, example.components)

    residuals = decoded_residuals(
        physics.equation,
        stencils,
        evaluate,
        physics.mean,
        example.times,
        directions=physics.directions,
        forcing=0.0 if physics.forcing is None else physics.forcing[indices][:, None],
    )
    return jnp.stack([jnp.mean(residual**2) for residual in residuals]).sum()


def time_loss(whitener: jax.Array | None, cores: jax.Array) -> jax.Array:
    """(1/D) Σ_b tr(G_bᵀ K_t⁻¹ G_b), with D the size of one frame's core."""
    if whitener is None:
        return jnp.zeros((), cores.dtype)
    return (matmul(cores, whitener.T) ** 2).sum() / cores[0, ..., 0].size


def loss_gradients(
    coefficients: Matrices,
    cores: jax.Array,
    batch: Example,
    nodes: jax.Array | None,
    constants: Constants,
    settings: Settings,
    mesh: Mesh | None = None,
) -> tuple[Losses, Matrices, jax.Array]:
    """A batch's loss terms, and the weighted loss's gradients by the coefficients and the cores.

    Each trajectory is differentiated while it is in cache, and the chain rule is finished here.
    Differentiating the batch as a whole would keep every intermediate, and take twice as long.
    """
    physics = constants.physics
    stencils, to_coefficients = jax.vjp(
        lambda matrices: list(map(Stencil.times, constants.stencils, matrices)), coefficients
    )

    def terms(one: tuple[Example, jax.Array, Any]) -> list[Any]:
        example, cores, nodes = one

        def misfit(stencils: list[Stencil], cores: jax.Array) -> jax.Array:
            return example.sensors.squared_error([each.value for each in stencils], cores)

        def pde(stencils: list[Stencil], cores: jax.Array) -> Any:
            return 0.0 if physics is None else pde_loss(physics, stencils, example, cores, nodes)

        return [jax.value_and_grad(term, (0, 1))(stencils, cores) for term in (misfit, pde)]

    (misfits, by_misfit), (pdes, by_pde) = map_trajectories(terms, (batch, cores, nodes), mesh=mesh)
    rkhs, by_rkhs = jax.value_and_grad(rkhs_norm, 1)(constants.grams, coefficients)
    time, by_time = jax.value_and_grad(time_loss, 1)(constants.time_whitener, cores)
    count = batch.sensors.count.sum()
    # The floor keeps the root's gradient finite on a field that is fitted exactly.
    observation = jnp.sqrt(misfits.sum() / count + 1e-20)

    by_data = tree.scale(1 / (2 * count * observation), by_misfit)
    if physics is not None:
        by_data = tree.add_scale(by_data, physics.weight / len(cores), by_pde)
    (by_coefficients,) = to_coefficients(jax.tree.map(lambda each: each.sum(0), by_data[0]))
    return (
        Losses(observation, rkhs, pdes.mean(), time),
        tree.add_scale(by_coefficients, settings.rkhs_weight, by_rkhs),
        by_data[1] + settings.time_weight * by_time,
    )
