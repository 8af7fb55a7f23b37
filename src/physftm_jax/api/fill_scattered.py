"""Rebuilding from scattered observations by the default method, a window at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from physftm_jax.api.answers import Answers, Draw
from physftm_jax.api.fill_default import Solves, check_sampled, window_sizes
from physftm_jax.api.reporting import Reporter
from physftm_jax.api.sampling import spread_out
from physftm_jax.api.targets import Target
from physftm_jax.caching import cached_property
from physftm_jax.inference.learned import GridPrior, LearnedModel
from physftm_jax.inference.mesh import choose_frames, choose_nodes
from physftm_jax.inference.posterior import Deviation, Posterior
from physftm_jax.inference.scatter import Scatter
from physftm_jax.inference.scatter_rows import condition_scatter, read_at
from physftm_jax.inference.scatter_spread import ScatterSpread, calibrate_scatter
from physftm_jax.inference.spread import rescaled
from physftm_jax.inference.windows import overlap
from physftm_jax.io.limits import check_memory
from physftm_jax.io.writers.base import OutputWriter
from physftm_jax.io.writers.schema import OutputBlock

# A window has about this many observations at most, and takes these bytes for each.
_MOST_OBSERVED, _BYTES = 2**19, 4000
_CALIBRATIONS, _PROBES = 6, 2000


@dataclass(frozen=True, eq=False)
class ScatterFiller:
    """`physical` has the scatter's values as they came. The solver's grid includes any `nodes`."""

    model: LearnedModel
    scatter: Scatter
    physical: np.ndarray
    nodes: Sequence[np.ndarray] | None
    target: Target
    reporter: Reporter

    @cached_property
    def solves(self) -> Solves:
        return Solves()

    @cached_property
    def _frames(self) -> np.ndarray:
        return choose_frames(self.model, self.scatter.times)

    @cached_property
    def grid(self) -> GridPrior:
        wanted = self.target.coordinates(np.arange(len(self.target.times)))
        used = list(map(np.union1d, self.scatter.positions.T, wanted))
        return GridPrior(self.model, choose_nodes(self.model, len(self._frames), self.nodes, used))

    @cached_property
    def cells(self) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        return self.target.cells(self.scatter._replace(values=self.physical))

    @cached_property
    def limits(self) -> np.ndarray:
        """The least and greatest observed positions and time, as [2, axis]."""
        points = np.c_[self.scatter.positions, self.scatter.times]
        return np.stack([points.min(0) - 1e-9, points.max(0) + 1e-9])

    def blocks(self, result: OutputWriter, keep_observed: bool) -> Iterator[OutputBlock]:
        return self.target.arranged(self._blocks(result, keep_observed))

    def _blocks(self, result: OutputWriter, keep_observed: bool) -> Iterator[OutputBlock]:
        frames, times, done = self._frames, self.target.times, 0
        each = np.count_nonzero(~np.isnan(self.scatter.values)) / len(frames)
        length = self.model.settings.window or int(
            np.clip(_MOST_OBSERVED / each, 6, window_sizes(self.grid, frames)[0])
        )
        work = f"A window of {min(length, len(frames)) * each:,.0f} observations"
        check_memory(_BYTES * each * min(length, len(frames)), work, "thin them, or lower --window")
        # Two frames are shared at least, so that every observation is in some window.
        windows = overlap(frames, np.arange(len(frames)), max(length, 3), max(length // 6, 1))
        owned = [np.flatnonzero((times >= w.start) & (times < w.stop)) for w in windows]
        needed = [(w, keys) for w, keys in zip(windows, owned, strict=True) if keys.size]
        answers = Answers(result, self.model.channels, np.arange(len(times)), keep_observed)
        # A long record calibrates only some of its windows, and the others follow the last of them.
        calibrated = {0, *spread_out(_CALIBRATIONS, len(needed))}
        for number, (window, keys) in enumerate(needed):
            estimate = _Estimate(self, frames[window.frames], keys)
            if number in calibrated and (result.uncertainty or result.samples):
                self.solves.scales = estimate.calibrate()
            if result.samples:
                check_sampled(len(self.target.frames(self.grid, keys)))
            yield from answers.blocks(0, estimate, estimate, self.target.chunks(self.grid, keys))
            done += keys.size
            self.reporter.advance("Reconstructing", done, len(times))
        self.solves.report(self.reporter)


@dataclass(frozen=True, eq=False)
class _Estimate:
    """The answers at the target's `keys`, from the observations that these `frames` span."""

    filler: ScatterFiller
    frames: np.ndarray
    keys: np.ndarray

    @cached_property
    def _scatter(self) -> Scatter:
        return self.filler.scatter.between(self.frames[0], self.frames[-1])

    @cached_property
    def _posterior(self) -> Posterior:
        grid, solves = self.filler.grid, self.filler.solves
        return solves.noted(condition_scatter(grid, self._scatter, self.frames, room=solves.room))

    @cached_property
    def _spread(self) -> ScatterSpread:
        return ScatterSpread(self.filler.grid, self._scatter)

    def _points(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions and times of the cells in the domain."""
        target = self.filler.target
        inside = target.inside(keys)
        parts = [*target.coordinates(keys), target.times[keys]]
        *positions, times = (np.broadcast_to(each, inside.shape)[inside] for each in parts)
        return np.stack(positions, -1), times

    def calibrate(self) -> np.ndarray | None:
        target, seed = self.filler.target, self.filler.model.settings.seed
        cells = target.inside(self.keys[:1]).size
        keys = self.keys[spread_out(max(_PROBES // cells, 8), len(self.keys))]
        positions, times = self._points(keys)
        if not times.size:
            return self.filler.solves.scales
        some = spread_out(_PROBES, len(times))
        groups = self._spread.groups(positions[some], times[some])
        scales = calibrate_scatter(self._posterior, self._scatter, groups, seed)
        if scales is None:
            self.filler.reporter.note(
                "Too few observations to calibrate on: the error bars are a guess."
            )
        return scales

    def field(self, keys: np.ndarray) -> np.ndarray:
        return self.filler.target.read(self.filler.grid, self._posterior, keys)

    def bars(self, keys: np.ndarray) -> np.ndarray:
        scales = self.filler.solves.scales

        def deviation(positions: np.ndarray, times: np.ndarray) -> np.ndarray:
            variances = self._spread(positions, times)
            if scales is None:
                return np.sqrt(variances)
            noise = self.filler.model.covariance.noise
            return np.sqrt(rescaled(variances, scales, noise), dtype=variances.dtype)

        return self.filler.target.evaluate(deviation, keys, self._scatter).swapaxes(-1, -2)

    def draw(self, sample: int) -> Draw:
        grid, target, scatter = self.filler.grid, self.filler.target, self._scatter
        random = np.random.default_rng([grid.model.settings.seed, sample, self.keys[0]])

        def rebuild(field: np.ndarray) -> Posterior:
            values = read_at(grid, field, self.frames, scatter.positions, scatter.times)
            values += random.normal(scale=np.sqrt(grid.model.covariance.noise + scatter.errors))
            drawn = scatter._replace(values=np.where(np.isnan(scatter.values), np.nan, values))
            return condition_scatter(grid, drawn, self.frames, room=self._posterior.room)

        chunks = target.chunks(grid, self.keys)
        wanted = np.concatenate([target.frames(grid, keys) for keys in chunks])
        deviation = Deviation(self._posterior, rebuild, wanted, random)
        return lambda keys: target.read(grid, deviation, keys)

    def inside(self, keys: np.ndarray) -> np.ndarray:
        return self.filler.target.inside(keys)[..., None, :]

    def observed(self, keys: np.ndarray) -> np.ndarray:
        values, (*space, own) = self.filler.cells
        result = np.full((*self.filler.target.inside(keys).shape, values.shape[1]), np.nan)
        order, here = np.argsort(keys), np.isin(own, keys)
        columns = order[np.searchsorted(keys[order], own[here])]
        result[(*(index[here] for index in space), columns)] = values[here]
        return result.swapaxes(-1, -2)

    def beyond(self, keys: np.ndarray) -> np.ndarray:
        target, result = self.filler.target, np.zeros((), bool)
        opens = [axis.boundary == "open" for axis in self.filler.model.axes]
        parts = [*target.coordinates(keys), target.times[keys]]
        for x, (low, high), counts in zip(parts, self.filler.limits.T, [*opens, True], strict=True):
            result = result | (counts & ((x < low) | (x > high)))
        return result[..., None, :]
