"""Posing a gappy window to the core solve: its observations as rows, and their preconditioner.

Fixed sensors are first rotated onto the prior's components in time, which leaves nearly
independent problems in space, and often far fewer of them than there are frames.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.basis.layouts import Entries, Layout
from physftm_jax.basis.observations import Observations
from physftm_jax.caching import cached_property
from physftm_jax.inference.holdouts import is_fixed
from physftm_jax.inference.learned import GridPrior
from physftm_jax.solve import local
from physftm_jax.solve.covariance import Sites
from physftm_jax.solve.neighbours import coarse_first, earlier_neighbours, typical_spacing

# Trailing time components are dropped while they hold under this share of the data's squares.
_NEGLIGIBLE = 1e-9
# Components share a preconditioner while no term's strength differs by more than this factor.
_ALIKE = 4
# The preconditioner takes as many neighbours as cost about this many CG iterations to set up.
_EFFORT = 12
# The condition number grows with the count of rows, so past this many the least noise does too.
_UNCROWDED = 1000
NEIGHBOURS = (16, 32, 64, 96)
# In the search for neighbours, a step in time counts as some of these spacings between places.
_STEPS = np.geomspace(0.7, 4, 12)
# Up to the first count of rows padding is nearly free, and past the second it outweighs compiling.
_FEW, _LARGE = 2**11, 2**17


class Room(NamedTuple):
    """The padded sizes of a solve. Another that fits within them needs no compiling."""

    rows: int = 0
    columns: int = 0
    mixes: int = 0
    neighbours: int = 0
    taps: int = 0

    def part(self, share: float) -> "Room":
        """The room for this share of the frames, if the gaps change."""
        rows, taps = (
            size and bucket(math.ceil(share * size), 4) for size in (self.rows, self.taps)
        )
        return self._replace(rows=rows, columns=0, taps=taps)


def bucket(size: int, steps: int) -> int:
    """The next of `steps` sizes to a doubling."""
    unit = max(2 ** math.floor(math.log2(size)) // steps, 1)
    return -(-size // unit) * unit


def row_bucket(rows: int) -> int:
    """Few rows cost little beside the grid, so they are padded the most."""
    return bucket(max(rows, _FEW // 8), 1 if rows <= _FEW else 2 if rows <= _LARGE else 8)


def pad(array: np.ndarray, *sizes: int) -> np.ndarray:
    return np.pad(array, [(0, size - have) for size, have in zip(sizes, array.shape, strict=True)])


def least_noise(rows: int, dtype: Any) -> float:
    """The least noise with which this many rows are solved, as a share of the prior's variance."""
    return float(np.clip(rows / _UNCROWDED, 1, 20)) * local.noise_floor(dtype)


@dataclass(frozen=True, eq=False)
class ObservedRows:
    """Observations as `values` [row, column], each row at one of `sites`.

    The cores' time axis is `rotation` [frame, component], and `time` [term, component, component]
    is the terms' covariance along it. Either a row holds all the components, and `frames` is None,
    or it holds one value, of that frame. `points` are the rows' places, with their `periods`, and
    the preconditioner takes them in `order`.
    """

    grid: GridPrior
    sites: np.ndarray
    frames: np.ndarray | None
    values: np.ndarray
    rotation: np.ndarray
    time: np.ndarray
    points: np.ndarray
    periods: np.ndarray
    order: np.ndarray

    @cached_property
    def _strengths(self) -> np.ndarray:
        return np.einsum("cjj->jc", self.time)

    @property
    def _variances(self) -> np.ndarray:
        return self.grid.variances[:, self.sites]

    @property
    def _noise(self) -> np.ndarray:
        noise = np.asarray(self.grid.covariance.noise)
        return noise[self.sites % len(noise)]

    @cached_property
    def _groups(self) -> np.ndarray:
        """Each column's group, within which the components' covariances in space are alike."""
        if self.frames is not None:
            return np.zeros(1, int)
        parts = self._strengths * self._variances.mean(1)
        levels = np.log(
            parts + np.mean(self.grid.model.covariance.noise) + 1e-6 * parts.sum(1, keepdims=True)
        )
        leader, starts = levels[0], []
        for level in levels:
            starts.append(np.abs(level - leader).max() > math.log(_ALIKE))
            leader = level if starts[-1] else leader
        return np.cumsum(starts)

    def room(self, least: Room) -> Room:
        maps, mixes = self.grid.maps, int(self._groups[-1]) + 1
        channels, patterns = maps.mean.shape[-1], maps.pattern_count
        iteration = maps.mean.size * len(self._strengths) * (channels + 2 + patterns / 25) + 1e5
        # Each of these needs more neighbours, or CG takes many times as long.
        hard = [
            len(self.grid.coordinates) > 2,
            channels > 1,
            self.grid.covariance.noise.min() < 1e-3,
        ]
        fewest = NEIGHBOURS[sum(map(bool, hard))]
        affordable = [
            m for m in NEIGHBOURS if len(self.sites) * (mixes + 2) * m**2 <= _EFFORT * iteration
        ]
        steps = 8 if len(self.sites) > _LARGE else 2
        return Room(
            max(row_bucket(len(self.sites)), least.rows),
            max(bucket(len(self._strengths), steps), least.columns),
            max(bucket(mixes, 1), least.mixes),
            least.neighbours or max([fewest, *affordable]),
        )

    def negligible(self) -> float:
        """The relative residual that is like a tenth of the noise, if there are very many rows."""
        if len(self.sites) <= _LARGE or self.frames is None:
            return 0.0
        return 0.1 / math.sqrt(np.mean(self.values[:, 0] ** 2 / self._noise) + 100)

    def pose(self, room: Room, floor: float) -> tuple[Observations, Any]:
        """The observations and the preconditioner, with `floor` times the least noise."""
        dtype = self.grid.maps.mean.dtype
        floor *= least_noise(len(self.sites), dtype)
        if self.frames is None:
            columns, prior = room.columns, (self._strengths @ self._variances).T
        else:
            columns, prior = 1, (self._strengths[self.frames] * self._variances.T).sum(1)[:, None]
        noise = self._noise[:, None] + floor * prior
        values, weights, scale = (
            pad(each.astype(dtype), room.rows, columns)
            for each in (self.values, 1 / noise, np.sqrt(noise))
        )
        neighbours, whitening = self._whitening(room, floor)
        inverse = jax.tree_util.Partial(
            local.precondition,
            pad(np.maximum(neighbours, 0).T, room.neighbours, room.rows),
            pad(whitening.swapaxes(0, 1), room.neighbours, room.rows, room.mixes),
            pad(self._groups, columns),
            scale,
        )
        return Observations(self._layout(room), values, weights), inverse

    def _layout(self, room: Room) -> Layout:
        if self.frames is None:
            return Entries(jnp.asarray(pad(self.sites, room.rows)), room.columns)
        return Entries(jnp.asarray(pad(self.sites * room.columns + self.frames, room.rows)), 1)

    def _whitening(self, room: Room, floor: float) -> tuple[np.ndarray, np.ndarray]:
        """Each row's earlier neighbours and then itself, and their weights for each group."""
        earlier = earlier_neighbours(self.points, self.order, room.neighbours - 1, self.periods)
        members = np.c_[earlier, np.arange(len(earlier), dtype=np.int32)]
        sites = np.append(self.sites.astype(np.int32), np.int32(-1))[members]
        if self.frames is None:
            groups = range(self._groups[-1] + 1)
            mixes = np.array([self._strengths[self._groups == each].mean(0) for each in groups])
            graph = local.Graph(sites, None, None)
        else:
            mixes, graph = None, local.Graph(sites, *self._in_time(members, room))
        rows = local.whitening_rows(self.grid.covariance, self._table(room), graph, mixes, floor)
        return members, rows

    def _table(self, room: Room) -> Sites:
        """What `sites` index."""
        return self.grid.sites

    def _in_time(self, members: np.ndarray, room: Room) -> tuple[np.ndarray, Any]:
        """The `frames` and `time` of a `Graph` of these rows."""
        assert self.frames is not None
        time = jnp.asarray(pad(self.time, len(self.time), room.columns, room.columns))
        return self.frames.astype(np.int16)[members], time


def step_spacings(grid: GridPrior, spacing: float, changes: np.ndarray) -> float:
    """About how many spacings of `scaled` places the field takes to change as much as in a step.

    `changes` has the share of each term's variance that a step renews.
    """
    variances, reaches = grid.variances.mean(1), grid.reaches
    in_space = variances @ -np.expm1(-0.5 * (spacing * _STEPS / 1.3 / reaches[:, None]) ** 2)
    return float(_STEPS[np.abs(in_space - variances @ changes).argmin()])


def with_frames(
    grid: GridPrior, points: np.ndarray, frames: np.ndarray, time: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`scaled` places, and their periods, with time as one more axis."""
    fullest = np.unique(points[frames == np.bincount(frames).argmax()], axis=0)
    spacing = typical_spacing(fullest, grid.periods)
    own, beside = (np.diagonal(time, offset, 1, 2) for offset in (0, 1))
    changes = ((own[:, 1:] + own[:, :-1]) / 2 - beside).sum(1) / own[:, 1:].sum(1)
    step = spacing * step_spacings(grid, spacing, changes)
    return np.c_[points, step * frames], np.append(grid.periods, 0)


def coarse_order(points: np.ndarray, places: np.ndarray) -> np.ndarray:
    """An order for rows at these numbered places, which keeps those of one place together."""
    return coarse_first(points, np.random.default_rng(0).random(places.max() + 1)[places])


def make_rows(grid: GridPrior, series: np.ndarray, time: np.ndarray) -> ObservedRows:
    """The rows of `series` [site, frame], whose terms have the covariances `time` among frames."""
    seen, channels = ~np.isnan(series), grid.maps.mean.shape[-1]
    if not is_fixed(seen):
        sites, frames = np.nonzero(seen)
        points, periods = with_frames(grid, grid.points[sites // channels], frames, time)
        order, values = coarse_order(points, sites // channels), series[seen][:, None]
        rotation = np.eye(len(time[0]))
        return ObservedRows(grid, sites, frames, values, rotation, time, points, periods, order)
    sites = np.flatnonzero(seen.any(1))
    points = grid.points[sites // channels]
    rotation = np.linalg.eigh(np.tensordot(grid.variances[:, sites].mean(1), time, 1))[1][:, ::-1]
    values = series[sites] @ rotation
    tail = np.cumsum((values**2).sum(0)[::-1])
    rotation = rotation[:, : max(int((tail > _NEGLIGIBLE * tail[-1]).sum()), 1)]
    values, time = values[:, : rotation.shape[1]], rotation.T @ time @ rotation
    order = coarse_order(points, sites // channels)
    return ObservedRows(grid, sites, None, values, rotation, time, points, grid.periods, order)
