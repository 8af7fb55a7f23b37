"""Where a reconstruction from scattered observations answers: on a grid, or at listed points.

Both give fields [*space, channel, key]. A grid's keys count its times, and points have no space.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import ndimage

from physftm_jax.api.region import Region
from physftm_jax.basis.taps import lagrange, tap_matrix
from physftm_jax.caching import cached_property
from physftm_jax.inference.learned import GridPrior
from physftm_jax.inference.mesh import choose_frames
from physftm_jax.inference.scatter import Scatter, labels
from physftm_jax.inference.scatter_rows import read_at
from physftm_jax.io.cf.coordinates import snap_to_points
from physftm_jax.io.writers.schema import OutputBlock

# The field at the solver's nodes, as [*node, channel, time], at any times.
Course = Callable[[np.ndarray], np.ndarray]
# Values [point, channel] at positions [point, axis] and times.
Smooth = Callable[[np.ndarray, np.ndarray], np.ndarray]
_VALUES, _FRAMES = 2**22, 256
# A frame's cells at which a smooth function is worked out: at least, and for each observation.
_FEWEST_EXACT, _EXACT_EACH = 2**10, 8


class Target(Protocol):
    @property
    def times(self) -> np.ndarray:
        """Each key's."""

    def inside(self, keys: np.ndarray) -> np.ndarray:
        """The domain, as [*space, key]."""

    def coordinates(self, keys: np.ndarray) -> list[np.ndarray]:
        """Each axis's unit coordinates, which broadcast against that."""

    def chunks(self, grid: GridPrior, keys: np.ndarray) -> list[np.ndarray]:
        """The keys in parts that fit in memory."""

    def frames(self, grid: GridPrior, keys: np.ndarray) -> np.ndarray:
        """The times at which `read` needs the course."""

    def read(self, grid: GridPrior, course: Course, keys: np.ndarray) -> np.ndarray: ...

    def evaluate(self, function: Smooth, keys: np.ndarray, scatter: Scatter) -> np.ndarray:
        """[*space, key, channel], for a function that changes fast only near the observations."""

    def cells(self, scatter: Scatter) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """The means [cell, channel] of the rows on cells, and those cells in [*space, key]."""

    def arranged(self, blocks: Iterator[OutputBlock]) -> Iterator[OutputBlock]:
        """The blocks as the result takes them."""


def _matches(own: np.ndarray, given: np.ndarray) -> np.ndarray:
    """The index in `own` of each of the `given`, or −1."""
    order, distinct = np.argsort(own), np.unique(own)
    given = snap_to_points(given, distinct)
    index = order[np.searchsorted(own[order], given).clip(0, len(own) - 1)]
    return np.where(own[index] == given, index, -1)


def _means(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """[group, channel] from `values` [row, channel], with NaN where a group has none."""
    seen = ~np.isnan(values)
    totals, counts = (
        np.stack([np.bincount(groups, column) for column in each.T], -1)
        for each in (np.where(seen, values, 0), seen)
    )
    return totals / np.where(counts > 0, counts, np.nan)


@dataclass(frozen=True, eq=False)
class GridTarget:
    region: Region
    nodes: list[np.ndarray]
    times: np.ndarray

    @cached_property
    def _inside(self) -> np.ndarray:
        shape = [len(x) for x in self.nodes]
        return np.broadcast_to(self.region.inside(np.ix_(*self.nodes)), shape)

    def inside(self, keys: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self._inside[..., None], (*self._inside.shape, len(keys)))

    def coordinates(self, keys: np.ndarray) -> list[np.ndarray]:
        return [x[..., None] for x in np.ix_(*self.nodes)]

    def chunks(self, grid: GridPrior, keys: np.ndarray) -> list[np.ndarray]:
        frame = max(self._inside.size * len(grid.model.channels), grid.maps.mean.size)
        return np.array_split(keys, math.ceil(len(keys) / np.clip(_VALUES // frame, 1, _FRAMES)))

    def frames(self, grid: GridPrior, keys: np.ndarray) -> np.ndarray:
        return self.times[keys]

    def read(self, grid: GridPrior, course: Course, keys: np.ndarray) -> np.ndarray:
        return regrid(course(self.times[keys]), grid.coordinates, self.nodes, grid.periodic, 4)

    def evaluate(self, function: Smooth, keys: np.ndarray, scatter: Scatter) -> np.ndarray:
        """On a coarse grid, and then on finer ones by interpolation, except near a row."""
        times, frame = self.times[keys], math.prod(map(len, self.nodes))
        own, order = np.unique(times, return_inverse=True)
        reach = np.diff(own).mean() / 2 if len(own) > 1 else np.inf
        near = scatter.between(own[0] - reach, own[-1] + reach)
        most = max(_FEWEST_EXACT, _EXACT_EACH * len(near.times) / len(own), 2**16 / len(self.times))
        levels = max(math.ceil(math.log2(frame / most) / len(self.nodes)), 0)
        values, coarse = np.zeros(()), list[np.ndarray]()
        for level in range(levels, -1, -1):
            fine = [np.union1d(x[:: 2**level], x[-1:]) for x in self.nodes]
            lines, exact = [*fine, own], np.full([*map(len, fine), len(own)], not coarse)
            if coarse:
                values = regrid(values, coarse, fine, [False] * len(fine), 2)
                pairs = zip(lines, [*near.positions.T, near.times], strict=True)
                exact[tuple(np.searchsorted((x[1:] + x[:-1]) / 2, at) for x, at in pairs)] = True
                exact = ndimage.maximum_filter(exact, 3, axes=range(len(fine)))
            if exact.any():
                *positions, when = (x[i] for x, i in zip(lines, np.nonzero(exact), strict=True))
                found = function(np.stack(positions, -1), when)
                values = values if coarse else np.empty((*exact.shape, found.shape[1]), found.dtype)
                values[exact] = found
            coarse = fine
        return values[np.ix_(*map(np.searchsorted, coarse, self.nodes), order)]

    def cells(self, scatter: Scatter) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        pairs = zip([*self.nodes, self.times], [*scatter.positions.T, scatter.times], strict=True)
        index = np.stack([_matches(own, given) for own, given in pairs])
        rows = np.flatnonzero((index >= 0).all(0))
        shape = [*map(len, self.nodes), len(self.times)]
        cells, groups = np.unique(
            np.ravel_multi_index((*index[:, rows],), shape), return_inverse=True
        )
        return _means(groups, scatter.values[rows]), np.unravel_index(cells, shape)

    def arranged(self, blocks: Iterator[OutputBlock]) -> Iterator[OutputBlock]:
        single = tuple(axis for axis, x in enumerate(self.nodes) if len(x) == 1)
        return (block._replace(field=block.field.squeeze(single)) for block in blocks)


def regrid(
    field: np.ndarray,
    old: Sequence[np.ndarray],
    new: list[np.ndarray],
    periodic: list[bool],
    taps: int,
) -> np.ndarray:
    """A field [*space, ...] at other nodes."""
    for axis, parts in enumerate(zip(old, new, periodic, strict=True)):
        matrix = tap_matrix([lagrange(*parts[:2], taps, parts[2])]).tocsr().astype(field.dtype)
        moved = np.moveaxis(field, axis, 0)
        product = matrix @ moved.reshape(len(moved), -1)
        field = np.moveaxis(product.reshape(-1, *moved.shape[1:]), 0, axis)
    return field


@dataclass(frozen=True, eq=False)
class PointTarget:
    """A point that has no position or time is outside the domain."""

    region: Region
    given: np.ndarray
    stated: np.ndarray

    @cached_property
    def _inside(self) -> np.ndarray:
        return self.region.inside(list(self.given.T)) & ~np.isnan(self.stated)

    @cached_property
    def _positions(self) -> np.ndarray:
        return np.where(self._inside[:, None], self.given, 0.5)

    @cached_property
    def times(self) -> np.ndarray:
        return np.where(self._inside, self.stated, self.stated[self._inside].min(initial=0))

    def inside(self, keys: np.ndarray) -> np.ndarray:
        return self._inside[keys]

    def coordinates(self, keys: np.ndarray) -> list[np.ndarray]:
        return list(self._positions[keys].T)

    def chunks(self, grid: GridPrior, keys: np.ndarray) -> list[np.ndarray]:
        keys = keys[np.argsort(self.times[keys], kind="stable")]
        return np.array_split(keys, math.ceil(len(keys) / 2**16))

    def frames(self, grid: GridPrior, keys: np.ndarray) -> np.ndarray:
        return choose_frames(grid.model, self.times[keys])

    def read(self, grid: GridPrior, course: Course, keys: np.ndarray) -> np.ndarray:
        frames, times = self.frames(grid, keys), self.times[keys]
        result = np.empty((len(grid.model.channels), len(keys)), grid.maps.mean.dtype)
        size = int(np.clip(_VALUES // grid.maps.mean.size, 2, _FRAMES))
        for first in range(0, max(len(frames) - 1, 1), size - 1):
            some = frames[first : first + size]
            own = (times >= some[0]) & (times <= some[-1])
            positions = self._positions[keys[own]]
            result[:, own] = read_at(grid, course(some), some, positions, times[own]).T
        return result

    def evaluate(self, function: Smooth, keys: np.ndarray, scatter: Scatter) -> np.ndarray:
        return function(self._positions[keys], self.times[keys])

    def cells(self, scatter: Scatter) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        own, given = np.c_[self._positions, self.times], np.c_[scatter.positions, scatter.times]
        points, seen = np.split(labels(np.r_[own, given]), [len(own)])
        keys = np.flatnonzero(np.isin(points, seen))
        return _means(seen, scatter.values)[points[keys]], (keys,)

    def arranged(self, blocks: Iterator[OutputBlock]) -> Iterator[OutputBlock]:
        return blocks
