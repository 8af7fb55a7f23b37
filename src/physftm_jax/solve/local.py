"""Gaussian conditioning on a few neighbours. It gives the solver's preconditioner and error bars.

Conditioning each observation on its nearest earlier ones gives a sparse U with UᵀU close to the
inverse of the observations' covariance (Vecchia's approximation).
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.basis.factors import einsum
from physftm_jax.solve.covariance import Covariance, Sites
from physftm_jax.solve.pairs import Listed, Square

_MOST_GAIN = 30


def noise_floor(dtype: Any) -> float:
    """The least noise, as a share of a value's prior variance, that this precision can solve."""
    return max(160 * float(jnp.finfo(dtype).eps), 1e-8)


def factorise(matrix: jax.Array, noise: jax.Array, real: jax.Array, floor: Any = None) -> jax.Array:
    """The Cholesky factor of matrix + noise. Sites that are not `real` become independent."""
    floor = noise_floor(matrix.dtype) if floor is None else floor
    prior = jnp.diagonal(matrix, axis1=-2, axis2=-1)
    extra = jnp.where(real, noise + floor * prior, 1)
    matrix = jnp.where(real[..., :, None] & real[..., None, :], matrix, 0)
    return jax.lax.linalg.cholesky(
        matrix + extra[..., None] * jnp.eye(real.shape[-1], dtype=matrix.dtype),
        symmetrize_input=False,
    )


class Graph(NamedTuple):
    """Some sites at some frames. Row i of `members` lists sites, with −1 for none.

    `frames` has each member's frame, and `time` [term, frame, frame] the terms' covariances.
    Without `time`, the `frames` are times in steps, and need not be whole.
    """

    members: np.ndarray
    frames: np.ndarray | None
    time: Any


def _matrices(covariance: Covariance, sites: Sites, graph: Graph) -> jax.Array:
    layout = Listed if math.prod(covariance.links.shape[2:]) == 1 else Square
    return covariance.between(sites, graph.frames, graph.time, layout=layout)


def _exaggerated(covariance: Covariance, sites: Sites, most: Any) -> tuple[Covariance, Sites]:
    """Each scale up to `most` times stronger, by how far it reaches beyond each row's members.

    What the rows let through of a long scale adds up over all the rows within its reach. Rows that
    suppress it more than is best for each alone halve CG's iterations in space and time. In space
    alone they add some.
    """
    count, lags = len(covariance.links), sites.positions - sites.positions[:, -1:]
    periodic = np.array([each == "periodic" for each in covariance.boundaries])
    spans = jnp.square(lags - periodic * jnp.round(lags)).mean(1)
    extents = (spans[:, None] / covariance.lengths[:count] ** 2).sum(-1)
    gains = 0.5 * jnp.log(jnp.clip(0.25 / extents, 1, most))
    gains = jnp.broadcast_to(gains[:, None], (*sites.channels.shape, count))
    # A gain acts as one more amplitude map.
    return (
        dataclasses.replace(covariance, tilts=jnp.c_[covariance.tilts, jnp.eye(count)]),
        sites._replace(features=jnp.concatenate([sites.features, gains], -1)),
    )


@jax.jit
def _whitening_rows(
    covariance: Covariance, sites: Sites, graph: Graph, mixes: jax.Array | None, floor: float
) -> jax.Array:
    """[row, member, mix]: the inverse Cholesky factor's last row, for each mix of the terms."""
    real = jnp.asarray(graph.members >= 0)
    sites = sites.take(jnp.where(real, graph.members, graph.members[:, -1:]))
    noise, last = covariance.noise_at(sites), jnp.zeros((*real.shape, 1)).at[:, -1].set(1)
    floors: Any = floor
    if graph.frames is not None:
        # Only a floor above the least that this precision needs leaves room for a gain.
        most = jnp.clip(floor / noise_floor(noise.dtype), 1, _MOST_GAIN)
        plain = covariance.variances(sites).sum(0)
        covariance, sites = _exaggerated(covariance, sites, most)
        floors = floor * jnp.where(plain > 0, plain / covariance.variances(sites).sum(0), 1)

    def one(matrix: Any) -> jax.Array:
        root = factorise(matrix, noise, real, floors)
        row = jax.lax.linalg.triangular_solve(
            root, last, left_side=True, lower=True, transpose_a=True
        )
        return jnp.where(real, row[..., 0], 0)

    if mixes is None:
        return one(_matrices(covariance, sites, graph))[..., None]
    return jax.vmap(one, out_axes=-1)(einsum("mt,t...->m...", mixes, covariance.in_space(sites)))


def _in_chunks(
    function: Callable[[Graph], jax.Array], graph: Graph, matrices: int = 1
) -> np.ndarray:
    """Chunks of one size stay in cache, and compile once however many rows there are.

    `function` makes this many `matrices` for each row.
    """
    count, width = graph.members.shape
    entries = 2**18 // matrices if jax.default_backend() == "cpu" else 2**22
    size, parts = max(entries // width**2, 8), []
    for first in range(0, count, size):
        rows = np.minimum(np.arange(first, first + size), count - 1)
        frames = None if graph.frames is None else graph.frames[rows]
        parts.append(function(Graph(graph.members[rows], frames, graph.time)))
    return np.concatenate(parts)[:count]


def whitening_rows(
    covariance: Covariance, sites: Sites, graph: Graph, mixes: Any, floor: float
) -> np.ndarray:
    """The rows of U, whose own observation is their last member, as [row, member, mix].

    `mixes` [mix, term] weight the terms in space. Without them, the graph's frames do.
    """
    rows = partial(_whitening_rows, covariance, sites, mixes=jax.device_put(mixes), floor=floor)
    return _in_chunks(rows, graph, 1 if mixes is None else len(mixes))


def local_variances(covariance: Covariance, sites: Sites, graph: Graph, targets: int) -> np.ndarray:
    """The variance of each row's last `targets` members, given the others and without noise."""
    return _in_chunks(lambda chunk: _variances(covariance, sites, chunk, targets), graph)


@partial(jax.jit, static_argnames="targets")
def _variances(covariance: Covariance, sites: Sites, graph: Graph, targets: int) -> jax.Array:
    sites, tiny = sites.take(graph.members), jnp.finfo(covariance.noise.dtype).tiny ** 0.5
    noise = covariance.noise_at(sites).at[:, -targets:].set(tiny)
    root = factorise(_matrices(covariance, sites, graph), noise, jnp.asarray(graph.members >= 0))
    return (root[:, -targets:, -targets:] ** 2).sum(-1)


def precondition(
    neighbours: jax.Array, rows: jax.Array, groups: jax.Array, scale: jax.Array, values: jax.Array
) -> jax.Array:
    """scale · UᵀU · scale · values [observation, column], where column j uses mix `groups[j]`.

    `neighbours` is [member, observation], and `rows` is [member, observation, mix].
    """
    scaled = scale * values

    def gather(total: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + pair[1][:, groups] * scaled[pair[0]], None

    def scatter(total: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total.at[pair[0]].add(pair[1][:, groups] * white), None

    white, _ = jax.lax.scan(gather, jnp.zeros_like(values), (neighbours, rows))
    return scale * jax.lax.scan(scatter, jnp.zeros_like(values), (neighbours, rows))[0]
