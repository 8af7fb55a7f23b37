"""Filling a record by the paper's method, a window at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from physftm_jax import devices
from physftm_jax.api.answers import confine
from physftm_jax.api.reporting import Reporter
from physftm_jax.basis.layouts import observe
from physftm_jax.basis.observations import pack_rows
from physftm_jax.basis.tucker import decode
from physftm_jax.inference.model import Model, denormalise, normalise
from physftm_jax.inference.path import CorePath, infer
from physftm_jax.inference.windows import SHORTEST, plan_windows
from physftm_jax.io.sources.counts import ObservationCounts
from physftm_jax.io.sources.matching import MaskedGrid
from physftm_jax.io.writers.gridded import GridWriter
from physftm_jax.io.writers.schema import OutputBlock

# A window, and a block of output, hold about this many values and at most this many frames.
_VALUES = 2**26
_FRAMES = 256


@dataclass(frozen=True)
class PaperFiller:
    model: Model
    result: GridWriter
    source: MaskedGrid
    sink: MaskedGrid
    reporter: Reporter

    def blocks(self, coverage: list[ObservationCounts]) -> Iterator[OutputBlock]:
        record, times = self.result.record, self.result.times
        length = max(self._frames(self.source), SHORTEST)
        length = len(record.times) if self.model.lines_up(record.times) else length
        size = min(self._frames(self.sink), len(times))

        def fill(run: int) -> Iterator[OutputBlock | tuple[float, np.ndarray]]:
            seen = coverage[run]
            for window in plan_windows(record.times, seen.frames, length):
                owned = np.flatnonzero((times >= window.start) & (times < window.stop))
                if not owned.size:
                    continue
                path, misfit = self._solve(run, window.frames, seen.nodes)
                yield path.residual, misfit
                for positions in np.split(owned, range(size, owned.size, size)):
                    yield OutputBlock(run, positions, self._decode(path, times[positions], size))

        done, held, residual, squares = 0, 0, 0.0, np.zeros(2)
        for item in devices.stream(fill, record.trajectory_count):
            if isinstance(item, OutputBlock):
                yield item
                done += item.positions.size
                self.reporter.advance("Reconstructing", done, record.trajectory_count * len(times))
            else:
                residual, squares = max(residual, item[0]), squares + item[1]
        for seen in coverage:
            first, last = record.times[seen.frames][[0, -1]]
            held += int(((times < first) | (times > last)).sum())
        self.reporter.note(
            f"The field is within {math.sqrt(squares[0] / squares[1]):.2g} standard deviations "
            f"(RMS) of the observations; CG's relative residual is at most {residual:.2g}."
        )
        if held:
            self.reporter.note(
                f"{held:,} frames lie beyond the observed times, and repeat the nearest."
            )

    def _frames(self, place: MaskedGrid) -> int:
        frame = math.prod(map(len, place.coordinates)) * len(self.model.channels)
        return min(max(_VALUES // frame, 1), _FRAMES)

    def _solve(
        self, run: int, frames: np.ndarray, nodes: np.ndarray
    ) -> tuple[CorePath, np.ndarray]:
        """A window's cores, and the sum and count of its squared misfits."""
        record = self.result.record
        rows = pack_rows(self.source.coordinates, record.read(run, frames), nodes)
        with np.errstate(over="ignore"):
            rows = rows._replace(values=normalise(self.model.channels, rows.values))
        path = infer(self.model, rows, record.times[frames])
        fitted = observe(self.model.factors, rows.where, path(record.times[frames]))
        seen = np.broadcast_to(rows.all_weights(), rows.values.shape) > 0
        misfits = (np.asarray(fitted) - rows.values)[seen]
        return path, np.array([np.square(misfits, dtype=np.float64).sum(), misfits.size])

    def _decode(self, path: CorePath, times: np.ndarray, size: int) -> np.ndarray:
        cores = path(np.pad(times, (0, size - times.size), "edge"))
        field = np.asarray(decode(self.model.factors, cores, self.sink.coordinates))
        with np.errstate(over="ignore"):
            field = denormalise(
                self.model.channels, field[..., : times.size], self.result.record.dtype
            )
        return confine(field, self.sink.inside[..., None, None])
