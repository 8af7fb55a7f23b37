"""Tucker contraction, one axis at a time.

    û[i, j, ...] = Σ_pq φ_x[i, p] φ_y[j, q] G[p, q, ...]

Cores are [*rank, channel, time] and fields are [*space, channel, time]. Time comes last so that
every contraction is a matrix product over long contiguous rows. A table is a factor's values,
[point, rank]; the functions here carry along whatever axes follow the ranks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from physftm_jax.basis.factors import Factors, einsum, matmul, tabulate

# Scattered points go through in chunks of about this many intermediate values.
_CHUNK = 2**20


def contract(tables: Sequence[jax.Array], array: jax.Array, first: int = 0) -> jax.Array:
    """Multiply axis `first` + d of `array` by `tables[d]`, for each table given."""
    for axis, table in enumerate(tables, first):
        array = _along(axis, table, array)
    return array


def transform(tables: Sequence[jax.Array], array: jax.Array) -> jax.Array:
    """`contract` for the last axes of an array, the very last of which is taken from the right."""
    return matmul(contract(tables[:-1], array, array.ndim - len(tables)), tables[-1].T)


def project(tables: Sequence[jax.Array], array: jax.Array) -> jax.Array:
    """The transpose of `contract`. It takes the last axis first, while the array is largest."""
    for axis, table in reversed(list(enumerate(tables))):
        array = _along(axis, table.T, array)
    return array


def _along(axis: int, matrix: jax.Array, array: jax.Array) -> jax.Array:
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    flat = array.reshape(*before, array.shape[axis], math.prod(after))
    return einsum("nr,...rk->...nk", matrix, flat).reshape(*before, len(matrix), *after)


def contract_point(rows: Sequence[jax.Array], cores: jax.Array) -> jax.Array:
    """The field at one point, from each factor's values [rank] there."""
    series = cores.shape[len(rows) :]
    for row in rows:
        cores = matmul(row, cores.reshape(len(row), -1))
    return cores.reshape(series)


def map_points(function: Callable[[Any], jax.Array], points: Any, cost: int) -> jax.Array:
    """`vmap` over points in bounded memory, when one point needs `cost` intermediate values."""
    count, chunk = len(jax.tree.leaves(points)[0]), max(_CHUNK // cost, 64)
    if count <= chunk:
        return jax.vmap(function)(points)
    return jax.lax.map(jax.checkpoint(function), points, batch_size=chunk)


def contract_points(tables: Sequence[jax.Array], cores: jax.Array) -> jax.Array:
    """The field at point n, from row n of every table."""
    cost = math.prod(cores.shape[1:])
    return map_points(lambda rows: contract_point(rows, cores), tuple(tables), cost)


@jax.jit
def decode(factors: Factors, cores: jax.Array, coordinates: Sequence[jax.Array]) -> jax.Array:
    """The field [*space, ...] on the grid with these unit coordinates, one array for each axis."""
    return contract(tabulate(factors, coordinates), cores)


@jax.jit
def decode_points(factors: Factors, cores: jax.Array, positions: jax.Array) -> jax.Array:
    """The field [point, ...] at unit positions [point, axis]."""
    return contract_points(tabulate(factors, list(positions.T)), cores)
