"""The solve-only ablation: least squares for the factors, one axis after another."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from physftm_jax.basis.factors import einsum, matmul
from physftm_jax.basis.tucker import contract
from physftm_jax.solve.batch import map_trajectories
from physftm_jax.training.examples import Example
from physftm_jax.training.losses import Constants, Matrices

_VALUE_RIDGE = 2e-6
_KERNEL_RIDGE = 1e-4
_JITTER = 1e-6


def solve_factors(
    coefficients: Matrices,
    cores: jax.Array,
    batch: Example,
    constants: Constants,
    mesh: Mesh | None,
) -> Matrices:
    """Fit each factor's values F at the grid nodes, then A = (KᵀK + 10⁻⁴ K + 10⁻⁶ I)⁻¹ KᵀF.

    The sensors must be the same in every frame and channel.
    """
    solved = list(coefficients)
    for axis, (stencil, gram) in enumerate(zip(constants.stencils, constants.grams, strict=True)):
        tables = constants.tables(tuple(solved))
        parts = map_trajectories(
            partial(_normal_equations, tables, axis), (batch, cores), mesh=mesh
        )
        normal, descent = (part.sum(0) for part in parts)
        ridged = normal + _VALUE_RIDGE * jnp.eye(normal.shape[-1])
        rhs = descent - _VALUE_RIDGE * tables[axis]
        # Node by node on a CPU, where batched LAPACK calls on several devices can wait forever.
        values = tables[axis] + map_trajectories(lambda one: jnp.linalg.solve(*one), (ridged, rhs))
        kernel = stencil.value
        system = matmul(kernel.T, kernel) + _KERNEL_RIDGE * gram + _JITTER * jnp.eye(len(gram))
        solved[axis] = jnp.linalg.solve(system, matmul(kernel.T, values))
    return tuple(solved)


def _normal_equations(tables: Matrices, axis: int, one: Any) -> tuple[jax.Array, jax.Array]:
    """For each node of `axis`: its least-squares matrix, and half the misfit's descent there."""
    example, cores = one
    where, _, weights, _ = example.sensors.observations
    rows = jnp.indices(where.columns.shape, sparse=True)[:-1]
    mask = (
        jnp.zeros([len(table) for table in tables])
        .at[(*rows, where.columns)]
        .add(weights[..., 0, 0])
    )
    mask = jnp.moveaxis(mask, axis, 0).reshape(len(tables[axis]), -1)

    others = tables[:axis] + tables[axis + 1 :]
    features = contract(others, jnp.moveaxis(cores, axis, len(others)))
    features = features.reshape(mask.shape[1], cores.shape[axis], -1)
    normal = einsum("ij,jpq->ipq", mask, matmul(features, features.mT))
    return normal, -0.5 * jax.grad(example.sensors.squared_error)(tables, cores)[axis]
