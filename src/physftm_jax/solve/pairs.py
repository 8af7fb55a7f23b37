"""Two ways to lay out the pairs within many small groups of sites, for elementwise work on them."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Square:
    """Values are matrices [..., site, site], for groups of `sites` = [..., site]."""

    sites: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.sites, self.sites[-1]

    def ends(self, values: Any) -> tuple[jax.Array, jax.Array]:
        """Values [..., site] at each pair's first and at its second site."""
        return values[..., :, None], values[..., None, :]

    def entries(self, matrices: jax.Array) -> jax.Array:
        return matrices

    def matrices(self, entries: jax.Array) -> jax.Array:
        return entries


@dataclass(frozen=True)
class Listed:
    """Values are [pair, group], where pair d · size + i joins sites i and i + d.

    Symmetry halves the work, and the last axis vectorises however few the sites are. Each call of
    `ends` costs a gather.
    """

    sites: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int]:
        *groups, size = self.sites
        return (size // 2 + 1) * size, math.prod(groups)

    def _indices(self) -> tuple[jax.Array, jax.Array]:
        step, first = jnp.divmod(jnp.arange(self.shape[0]), self.sites[-1])
        return first, (first + step) % self.sites[-1]

    def ends(self, values: Any) -> tuple[jax.Array, jax.Array]:
        values, (first, second) = jnp.reshape(values, (-1, self.sites[-1])).T, self._indices()
        return values[first], values[second]

    def entries(self, matrices: jax.Array) -> jax.Array:
        first, second = self._indices()
        return matrices.reshape(self.shape[1], -1).T[first * self.sites[-1] + second]

    def matrices(self, entries: jax.Array) -> jax.Array:
        size = self.sites[-1]
        rows, columns = jnp.indices((size, size)).reshape(2, -1)
        steps = (columns - rows) % size
        index = jnp.where(steps <= size // 2, steps * size + rows, (size - steps) * size + columns)
        return entries[index].T.reshape(*self.sites, size)


Pairs = Square | Listed
