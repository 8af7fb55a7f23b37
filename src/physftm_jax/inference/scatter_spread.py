"""Error bars for scattered observations: the variance given the nearest ones, then calibrated."""

from dataclasses import dataclass

import jax
import numpy as np

from physftm_jax.caching import cached_property
from physftm_jax.inference import holdouts
from physftm_jax.inference.blended import padded_sites
from physftm_jax.inference.calibration import covering_scale
from physftm_jax.inference.learned import GridPrior
from physftm_jax.inference.posterior import Posterior
from physftm_jax.inference.rows import bucket
from physftm_jax.inference.scatter import Scatter, in_order_met, labels
from physftm_jax.inference.scatter_rows import (
    condition_scatter,
    in_space_and_time,
    read_at,
)
from physftm_jax.inference.spread import Z95
from physftm_jax.solve import local
from physftm_jax.solve.covariance import Sites
from physftm_jax.solve.neighbours import nearest

_NEIGHBOURS, _CHUNK = 20, 2**15
_MOST_CHECKS = 6000


@dataclass(frozen=True, eq=False)
class ScatterSpread:
    grid: GridPrior
    scatter: Scatter

    @cached_property
    def _space(self) -> tuple[np.ndarray, np.ndarray, float]:
        return in_space_and_time(self.grid, self.scatter)

    @cached_property
    def _seen(self) -> tuple[np.ndarray, np.ndarray, Sites]:
        rows, channels = np.nonzero(~np.isnan(self.scatter.values))
        sites = self.grid.sites_between(self.scatter.positions[rows], channels)[0]
        errors = self.scatter.errors[rows, channels].astype(sites.positions.dtype)
        return rows, channels, sites._replace(errors=errors)

    def points(self, positions: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Places and times in the space where neighbours are found."""
        steps = times / (self.grid.model.time_step or 1)
        return np.c_[self.grid.scaled(positions), self._space[2] * steps]

    def __call__(self, positions: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The variance [point, channel], uncalibrated and without the noise."""
        grid, (rows, channels, seen), (points, periods, _) = self.grid, self._seen, self._space
        count, queries, near = len(grid.model.channels), self.points(positions, times), []
        for channel in range(count):
            same = np.flatnonzero(channels == channel).astype(np.int32)
            found = nearest(points[rows[same]], queries, max(_NEIGHBOURS // count, 6), periods)
            near.append(np.append(same, np.int32(-1))[found])
        members, parts = np.concatenate(near, 1), []
        for first in range(0, len(times), _CHUNK):
            chunk = slice(first, first + _CHUNK)
            places = np.repeat(positions[chunk], count, 0)
            targets = grid.sites_between(places, np.arange(len(places)) % count)[0]
            targets = targets._replace(errors=np.zeros(len(places), seen.errors.dtype))
            table = jax.tree.map(lambda *leaves: np.concatenate(leaves), seen, targets)
            table = jax.device_put(padded_sites(table, bucket(len(rows) + _CHUNK * count, 1)))
            own = len(rows) + np.arange(len(places), dtype=np.int32).reshape(-1, count)
            lags = self.scatter.times[rows[members[chunk]]] - times[chunk, None]
            steps = np.c_[lags / (grid.model.time_step or 1), 0 * own].astype(seen.errors.dtype)
            graph = local.Graph(np.c_[members[chunk], own], steps, None)
            parts.append(local.local_variances(grid.covariance, table, graph, count))
        return np.concatenate(parts)

    def groups(self, positions: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Rows to hide together, so that the gaps are like those around these points.

        They are whole stations or profiles if the points lie elsewhere, and otherwise boxes in
        space and time.
        """
        (points, periods, _), scatter = self._space, self.scatter
        level = [axis.direction != "z" for axis in self.grid.model.axes]
        level = level if any(level) else [True] * len(level)
        places = labels(np.r_[scatter.positions, positions][:, level])
        own, wanted = places[: len(points)], places[len(points) :]
        if 2 < len(np.unique(own)) < len(own) / 3 and np.isin(wanted, own).mean() < 0.5:
            return in_order_met(own[:, None])
        queries = self.points(positions, times)
        lags = np.abs(points[nearest(points, queries, 1, periods)[:, 0]] - queries)
        lags = np.where(periods > 0, np.minimum(lags, np.abs(periods - lags)), lags)
        side = min(3 * np.median(np.linalg.norm(lags, axis=1)), np.ptp(points, axis=0).max() / 8)
        return in_order_met(np.round((points - points.mean(0)) / side) if side > 0 else points)


def hide(groups: np.ndarray, share: float, seed: int, fold: int = 0) -> np.ndarray:
    """The rows of this share of the groups. The folds of one seed are disjoint."""
    random = np.random.default_rng([seed, 6])
    return np.isin(groups, holdouts.fold_of(np.arange(groups.max() + 1), share, random, fold))


def calibrate_scatter(
    posterior: Posterior, scatter: Scatter, groups: np.ndarray, seed: int
) -> np.ndarray | None:
    """Each channel's factor on the variance, from solves without some `groups`; None if too few."""
    grid, checks = posterior.grid, []
    share, folds = holdouts.folds(groups.max())
    for fold in range(folds):
        if not (hidden := hide(groups, share, seed, fold)).any():
            break
        rest = scatter.take(~hidden)
        trial = condition_scatter(grid, rest, posterior.times, room=posterior.room, tolerance=4e-3)
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(hidden))[:_MOST_CHECKS]
        positions, times, values, errors = scatter.take(rows)
        misses = read_at(grid, trial(trial.times), trial.times, positions, times) - values
        needed = (misses / Z95) ** 2 - grid.model.covariance.noise - errors
        checks.append((needed, ScatterSpread(grid, rest)(positions, times), groups[rows]))
    if not checks:
        return None
    needed, modelled, units = map(np.concatenate, zip(*checks, strict=True))
    pairs = zip(needed.T, modelled.T, strict=True)
    return np.array([covering_scale(a, b, units, ~np.isnan(a)) for a, b in pairs])
