"""Filling a record by the default method, a window at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax import devices
from physftm_jax.api.answers import Answers, Draw, Estimate
from physftm_jax.api.reporting import Reporter
from physftm_jax.api.sampling import spread_out
from physftm_jax.caching import cached_property
from physftm_jax.errors import InputError
from physftm_jax.inference.calibration import calibrate
from physftm_jax.inference.holdouts import is_fixed
from physftm_jax.inference.learned import GridPrior, LearnedModel
from physftm_jax.inference.model import normalise
from physftm_jax.inference.posterior import Deviation, Posterior, condition
from physftm_jax.inference.rows import Room
from physftm_jax.inference.spread import Spread
from physftm_jax.inference.windows import overlap
from physftm_jax.io.cf.coordinates import (
    get_axis_points,
    is_longitude,
    snap_to_points,
    wrap_longitudes,
)
from physftm_jax.io.limits import MAX_AXIS_SIZE, check_memory
from physftm_jax.io.sources.counts import ObservationCounts
from physftm_jax.io.sources.gridded import GriddedSource
from physftm_jax.io.sources.matching import MaskedGrid
from physftm_jax.io.writers.gridded import GridWriter
from physftm_jax.io.writers.schema import OutputBlock
from physftm_jax.settings import PriorSettings

# A window, and a block of output, hold about this many values, within these numbers of frames.
# Several channels get fewer, since each of their observations has more neighbours.
_VALUES = 2**23
_FRAMES = 10, 256
# The memory that a solve takes for each of those values, and for each observation if gaps change.
_BYTES, _OBSERVED_BYTES = 80, 1100
# A sample is drawn jointly at all the times that a window answers for.
_MOST_SAMPLED_TIMES = 2048


def _merge(own: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An axis's nodes followed by the new ones of `wanted`, and the index there of each wanted."""
    lags = np.abs(snap_to_points(wanted, own)[:, None] - own)
    new = lags.min(1) > 0
    return np.append(own, wanted[new]), np.where(new, len(own) + np.cumsum(new) - 1, lags.argmin(1))


def window_sizes(grid: GridPrior, times: np.ndarray) -> tuple[int, int, int]:
    """The frames in a block of output, in a window, and in the halo at each end of that."""
    model = grid.model
    size = _frames(math.prod(map(len, grid.coordinates)), len(model.channels))
    length = model.settings.window or (len(times) if model.lines_up(times) else size)
    return size, length, min(max(length // 8, min(length // 5, 3), length > 2), 16)


def check_size(record: GriddedSource, output: xr.Dataset, settings: PriorSettings) -> None:
    """Refuses a record whose grid, with the `output`'s nodes added, is too large to solve on."""
    cells = 1
    for axis in record.axes:
        own, wanted = np.array(axis.coordinates), get_axis_points(output, axis.name)
        wanted = wrap_longitudes(wanted, own.mean()) if is_longitude(output, axis.name) else wanted
        cells *= (size := len(np.union1d(own, snap_to_points(wanted, own))))
        if size > MAX_AXIS_SIZE:
            raise InputError(
                f"{axis.name} has {size} points in the data and the output together, and the limit "
                f"is {MAX_AXIS_SIZE}; crop or coarsen it."
            )
    channels = len(record.variables)
    frames = min(settings.window or _frames(cells, channels), len(record.times))
    work = f"A window of {frames} frames of {cells:,} cells"
    needed, remedy = _BYTES * frames * cells * channels, "crop or coarsen it, or lower --window"
    check_memory(needed, work, remedy)
    seen = ~np.isnan(record.read(0, spread_out(3, len(record.times))))
    observed = seen.any(-1).sum() if is_fixed(seen) else frames * seen.sum() / seen.shape[-1]
    check_memory(needed + _OBSERVED_BYTES * observed, work, remedy)


def _frames(cells: int, channels: int) -> int:
    frames = int(np.clip(_VALUES // (cells * channels * min(channels, 4)), *_FRAMES))
    return frames if frames < 16 else frames // 8 * 8


def check_sampled(times: int) -> None:
    if times > _MOST_SAMPLED_TIMES:
        raise InputError(
            f"Samples span up to {_MOST_SAMPLED_TIMES} times in a window, and this one has "
            f"{times}; ask for fewer times, or lower --window."
        )


@dataclass(frozen=True, eq=False)
class PriorEstimate:
    """The learned prior's answers at `wanted` times, from the record's `frames`.

    It fits their values less what is `taken`, and its error bars are those of the values whole.
    """

    filler: "DefaultFiller"
    run: int
    frames: np.ndarray
    wanted: np.ndarray
    taken: np.ndarray | None = None

    @property
    def times(self) -> np.ndarray:
        return self.filler.result.record.times[self.frames]

    @cached_property
    def _raw(self) -> np.ndarray:
        filler = self.filler
        raw = filler.result.record.read(self.run, self.frames, domain=filler.source.domain)
        return filler.embed(raw, np.nan)

    @cached_property
    def _values(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return normalise(self.filler.model.channels, self._raw)

    @cached_property
    def _posterior(self) -> Posterior:
        filler, solves = self.filler, self.filler.solves[self.run]
        values = self._values if self.taken is None else self._values - self.taken
        lined_up = filler.model.lines_up(filler.result.record.times)
        return solves.noted(condition(filler.grid, values, self.times, lined_up, room=solves.room))

    @cached_property
    def _spread(self) -> Spread:
        filler = self.filler
        domain, seed = filler.embed(filler.source.inside, False), filler.model.settings.seed
        spread = calibrate(self._posterior, self._values, self.wanted, domain, seed)
        if spread.scales is None and np.isnan(self._values[domain]).any():
            filler.reporter.note(
                "Too few observations to calibrate on: the error bars are a guess."
            )
        return spread

    def observed(self, times: np.ndarray) -> np.ndarray:
        frames = np.searchsorted(self.times, times).clip(0, len(self.frames) - 1)
        return np.where(
            self.times[frames] == times, self.filler.extract(self._raw[..., frames]), np.nan
        )

    def inside(self, times: np.ndarray) -> np.ndarray:
        return self.filler.sink.inside[..., None, None]

    def beyond(self, times: np.ndarray) -> np.ndarray:
        filler, seen = self.filler, self.filler.coverage[self.run]
        first, last = filler.result.record.times[seen.frames][[0, -1]]
        beyond = (times < first) | (times > last)
        for axis, index in enumerate(np.nonzero(seen.nodes)):
            if filler.model.axes[axis].boundary == "open":
                own = filler.source.coordinates[axis]
                x = snap_to_points(filler.sink.coordinates[axis], own)
                outer = (x < own[index].min()) | (x > own[index].max())
                beyond = beyond | outer.reshape(-1, *[1] * (seen.nodes.ndim - axis + 1))
        return beyond

    def field(self, times: np.ndarray) -> np.ndarray:
        return self.filler.extract(self._posterior(times))

    def bars(self, times: np.ndarray) -> np.ndarray:
        mean, inside = self.filler.grid.maps.mean, self.filler.sink.inside
        nodes = self.filler.extract(np.arange(math.prod(mean.shape[:-1])).reshape(mean.shape[:-1]))
        bars = np.zeros((*nodes.shape, mean.shape[-1], len(times)), mean.dtype)
        if inside.any():
            bars[inside] = self._spread(times, nodes[inside])
        return bars

    def draw(self, sample: int) -> Draw:
        first = np.searchsorted(np.sort(self.filler.result.times), self.wanted.min())
        random = np.random.default_rng([self.filler.model.settings.seed, self.run, sample, first])
        deviation = Deviation.on_grid(self._posterior, ~np.isnan(self._values), self.wanted, random)
        return lambda times: self.filler.extract(deviation(times))


@dataclass
class Solves:
    """The padded sizes that the solves so far have needed, and their worst residual.

    `scales` are the latest factors on the variance, where windows share them.
    """

    room: Room = Room()  # noqa: RUF009
    residual: float = 0.0
    scales: np.ndarray | None = None

    def noted(self, posterior: Posterior) -> Posterior:
        self.room, self.residual = posterior.room, max(self.residual, posterior.residual)
        return posterior

    def report(self, reporter: Reporter) -> None:
        if self.residual:
            reporter.note(f"CG's relative residual is at most {self.residual:.2g}.")


@dataclass(frozen=True, eq=False)
class DefaultFiller:
    """It works on a grid with the nodes of both the `source` and the `sink`."""

    model: LearnedModel
    result: GridWriter
    source: MaskedGrid
    sink: MaskedGrid
    coverage: Sequence[ObservationCounts]
    keep_observed: bool
    reporter: Reporter

    @cached_property
    def solves(self) -> list[Solves]:
        """One for each run, so that its answer does not depend on which runs came before it."""
        return [Solves() for _ in self.coverage]

    @property
    def attributes(self) -> dict[str, Any]:
        """What the result records of how it was made."""
        return {}

    @cached_property
    def _merged(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(map(_merge, self.source.coordinates, self.sink.coordinates))

    @cached_property
    def grid(self) -> GridPrior:
        return GridPrior(self.model, [nodes for nodes, _ in self._merged])

    def embed(self, array: np.ndarray, fill: float) -> np.ndarray:
        """An array on the source's grid, on the working grid."""
        room = [(0, len(x) - n) for x, n in zip(self.grid.coordinates, array.shape, strict=False)]
        return np.pad(array, room + [(0, 0)] * (array.ndim - len(room)), constant_values=fill)

    def extract(self, array: np.ndarray) -> np.ndarray:
        if self.sink is self.source:
            return array
        return array[np.ix_(*(index for _, index in self._merged))]

    def blocks(self) -> Iterator[OutputBlock]:
        record, times, done = self.result.record, self.result.times, 0
        size, length, halo = window_sizes(self.grid, record.times)
        answers = Answers(self.result, self.model.channels, times, self.keep_observed)
        solves = self.solves

        def fill(run: int) -> Iterator[OutputBlock | int]:
            """Each window's blocks, and then its count of frames."""
            improve, seen = self._improver(run), self.coverage[run]
            for window in overlap(record.times, np.flatnonzero(seen.frames), length, halo):
                owned = np.flatnonzero((times >= window.start) & (times < window.stop))
                if not owned.size:
                    continue
                plain = PriorEstimate(self, run, window.frames, times[owned])
                chunks = np.array_split(owned, math.ceil(owned.size / size))
                check_sampled(owned.size * bool(self.result.samples))
                yield from answers.blocks(run, improve(plain), plain, chunks)
                yield owned.size

        for item in devices.stream(fill, record.trajectory_count):
            if isinstance(item, OutputBlock):
                yield item
            else:
                done += item
                self.reporter.advance("Reconstructing", done, record.trajectory_count * len(times))
        residuals = devices.gather(max(each.residual for each in solves))
        Solves(residual=max(residuals)).report(self.reporter)

    def _improver(self, run: int) -> Callable[[PriorEstimate], Estimate]:
        """What a subclass makes of each of a run's windows."""
        return lambda plain: plain
