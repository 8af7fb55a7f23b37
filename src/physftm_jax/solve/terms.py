"""The learned covariance as a `LatentPrior`. Its cores are the field at the nodes of a grid.

Each term decodes a standard normal core with the eigenfunctions of its kernel on every axis, so a
long scale costs only a low rank.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.special

from physftm_jax.basis.factors import einsum, matmul
from physftm_jax.basis.tucker import contract
from physftm_jax.solve.covariance import separation

# The share of a term's variance that the truncation of one axis may lose.
_TRUNCATION = 2e-6
# Ranks are rounded up, so that a prior that is refitted to another record seldom compiles again.
_RANK_UNIT = 4


class ScaleTerm(NamedTuple):
    """amplitude · Σ links · operator(smooth fields).

    Each of `tables` is [node, 1 or 2, rank]: an axis's eigenfunctions, then their slopes if the
    links use them. `time` is [frame, rank], `links` [channel, operator, field]. On a sphere,
    `rows` has, in longitude's place, the weights of that table at each latitude, shaped to match
    the cores.
    """

    tables: tuple[Any, ...]
    time: Any
    links: Any
    amplitude: Any
    rows: tuple[Any, ...] = ()

    def shape(self) -> tuple[int, ...]:
        return (*(t.shape[-1] for t in self.tables), self.links.shape[-1], self.time.shape[-1])

    def cores(self, latent: jax.Array) -> jax.Array:
        series = matmul(latent, self.time.T)
        # The operators still to be summed; each axis folds in its own derivative.
        total, *slopes = einsum("cof,...ft->o...ct", self.links, series)
        waiting = dict(enumerate(slopes))
        rows = {axis: each for axis, each in enumerate(self.rows) if each is not None}
        for axis in sorted(range(len(self.tables)), key=rows.__contains__):
            table = self.tables[axis]
            if waiting:
                total = jnp.concatenate([total, waiting.pop(axis)], axis)
            total = contract([table.reshape(len(table), -1)], total * rows.get(axis, 1), axis)
            waiting = {key: contract([table[:, 0]], part, axis) for key, part in waiting.items()}
        return self.amplitude[..., None, None] * total


class TaperTerm(NamedTuple):
    """Σ_k patterns[..., k] · (smooth field k), with `patterns` [*space, channel, pattern]."""

    tables: tuple[Any, ...]
    time: Any
    patterns: Any

    def shape(self) -> tuple[int, ...]:
        return (*(t.shape[-1] for t in self.tables), self.patterns.shape[-1], self.time.shape[-1])

    def cores(self, latent: jax.Array) -> jax.Array:
        first, *others = (table[:, 0] for table in self.tables)

        # A slab at a time, since the smooth fields are many times larger than their sum.
        def slab(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
            return einsum("...ck,...kt->...ct", pair[0], contract(others, pair[1]))

        return jax.lax.map(slab, (self.patterns, contract([first], matmul(latent, self.time.T))))


class SumPrior(NamedTuple):
    """Independent terms, added up. z has one array for each."""

    terms: tuple[Any, ...]

    @property
    def linear(self) -> bool:
        return True

    def origin(self) -> tuple[jax.Array, ...]:
        return tuple(jnp.zeros(term.shape()) for term in self.terms)

    @jax.jit
    def cores(self, latent: Sequence[jax.Array]) -> jax.Array:
        parts = (term.cores(z) for term, z in zip(self.terms, latent, strict=True))
        return sum(parts, jnp.zeros(()))

    def with_times(self, roots: Iterable[Any]) -> "SumPrior":
        """The same z at other times, from each term's root [frame, rank]."""
        pairs = zip(self.terms, roots, strict=True)
        return SumPrior(tuple(term._replace(time=jnp.asarray(root)) for term, root in pairs))


def matrix_root(
    matrix: np.ndarray, lost: float, most: int | None = None, unit: int = 1
) -> np.ndarray:
    """R with R Rᵀ ≈ matrix, in the fewest `unit`s of columns that lose this share of its trace."""
    values, vectors = scipy.linalg.eigh(matrix, driver="evd")
    values = np.maximum(values, 0)
    rank = max(int((np.cumsum(values) > lost * values.sum()).sum()), 1)
    rank = min(-(-rank // unit) * unit, most or len(values), len(values))
    return (vectors * np.sqrt(values))[:, : -rank - 1 : -1]


def axis_table(
    nodes: np.ndarray, length: float, periodic: bool, slopes: bool, most: int | None = None
) -> np.ndarray:
    """The kernel's eigenfunctions at the nodes and, with `slopes`, ℓ times their derivatives."""
    lag = separation(nodes[:, None] - nodes, periodic, np)
    gram, slope = np.exp(-0.5 * lag.square / length**2), lag.slope / length
    if slopes:
        gram = np.block([[gram, gram * slope], [-gram * slope, gram * (lag.bend - slope**2)]])
    root = matrix_root(gram, _TRUNCATION, most, _RANK_UNIT)
    return root.reshape(-1, len(nodes), root.shape[-1]).swapaxes(0, 1)


def wave_table(
    nodes: np.ndarray, lengths: np.ndarray, periodic: bool, slopes: bool, most: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Like `axis_table`, for rows that each have their own length and so share only the sinusoids.

    It also gives each row's weights [row, 1 or 2 times the rank].
    """
    reach = 5.5
    period = 1 if periodic else 1 + reach * lengths.max()
    count = int(min(reach / (2 * np.pi * lengths.min()), 2 * len(nodes)) * period) + 4
    numbers, lengths = 2 * np.pi / period * np.arange(count), lengths[:, None]
    if periodic:
        powers = scipy.special.ive(np.arange(count), (2 * np.pi * lengths) ** -2.0)
    else:
        powers = np.exp(-0.5 * (numbers * lengths) ** 2)
    # The constant, and then a sine and a cosine of each wave.
    waves = np.arange(1, 2 * count) // 2
    powers = powers[:, waves] * np.where(waves, 2, 1)
    roots = np.sqrt(2 * powers / (powers.sum(1, keepdims=True) + powers[:, :1]))[:, :most]
    numbers, shifts = numbers[waves][:most], np.pi / 2 * (np.arange(len(waves)) % 2)[:most]
    angles, sizes = np.outer(nodes, numbers) - shifts, np.sqrt((roots**2).mean(0)) + 1e-20
    tables, rows = [sizes * np.cos(angles)], [roots / sizes]
    if slopes:
        tables.append(-sizes * lengths.mean() * numbers * np.sin(angles))
        rows.append(lengths / lengths.mean() * rows[0])
    return np.stack(tables, 1), np.concatenate(rows, 1)
