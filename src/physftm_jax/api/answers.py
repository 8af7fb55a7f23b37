"""From a window's estimate to the blocks of a result: the field, its bars, flags and samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from physftm_jax.errors import NumericalError
from physftm_jax.inference.model import Channel, denormalise, physical_errors
from physftm_jax.io.writers.base import OutputWriter
from physftm_jax.io.writers.schema import FLAG, FLAGS, SAMPLES, STD, OutputBlock

Draw = Callable[[np.ndarray], np.ndarray]


class Estimate(Protocol):
    """A window's answers, as normalised fields [*space, channel, time] on the output's grid.

    For listed points there is no space, and their indices stand in for the times.
    """

    def field(self, times: np.ndarray) -> np.ndarray: ...

    def bars(self, times: np.ndarray) -> np.ndarray: ...

    def draw(self, sample: int) -> Draw:
        """One draw of the error, of any size."""


class Known(Protocol):
    """What the input says of the same cells. Each array broadcasts against those fields."""

    def observed(self, times: np.ndarray) -> np.ndarray:
        """The input's values, and NaN where it has none."""

    def inside(self, times: np.ndarray) -> np.ndarray: ...

    def beyond(self, times: np.ndarray) -> np.ndarray:
        """Beyond the observed times, or the box around the observed places."""


def confine(field: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """A finished field, which must be finite, with NaN outside the domain."""
    if not np.isfinite(field).all():
        raise NumericalError("The result is not finite; set huge fill values to NaN.")
    return field if inside.all() else np.where(inside, field, np.nan)


@dataclass(frozen=True, eq=False)
class Answers:
    """`times` are what the estimates are asked for, at each position along the result's time."""

    result: OutputWriter
    channels: Sequence[Channel]
    times: np.ndarray
    keep_observed: bool

    def blocks(
        self, run: int, estimate: Estimate, known: Known, chunks: list[np.ndarray]
    ) -> Iterator[OutputBlock]:
        result, powers = self.result, []
        for positions in chunks:
            times = self.times[positions]
            field, inside = estimate.field(times), known.inside(times)
            yield OutputBlock(run, positions, self._physical(field, known, times))
            if result.uncertainty or result.samples:
                bars = estimate.bars(times)
            if result.samples:
                powers.append(_power(bars, inside))
            if result.uncertainty:
                errors = physical_errors(self.channels, field, bars).astype(result.dtype)
                yield OutputBlock(run, positions, confine(errors, inside), STD)
                yield OutputBlock(run, positions, _flags(known, times), FLAG)
        for sample in range(result.samples):
            draw, every = estimate.draw(sample), [self.times[positions] for positions in chunks]
            errors_drawn = list(map(draw, every))
            # A draw gives the errors' shape, and the calibrated error bars give their size.
            power = sum(map(_power, errors_drawn, map(known.inside, every)))
            scale = np.sqrt(sum(powers) / (power + 1e-30))[:, None]
            for positions, times, error in zip(chunks, every, errors_drawn, strict=True):
                field = self._physical(estimate.field(times) + scale * error, known, times)
                yield OutputBlock(run, positions, field, SAMPLES, sample)

    def _physical(self, field: np.ndarray, known: Known, times: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            field = denormalise(self.channels, field, self.result.dtype)
        if self.keep_observed:
            observed = known.observed(times)
            field = np.where(np.isnan(observed), field, observed)
        return confine(field, known.inside(times))


def _power(errors: np.ndarray, inside: np.ndarray) -> np.ndarray:
    return np.square(errors * inside).sum((*range(errors.ndim - 2), -1))


def _flags(known: Known, times: np.ndarray) -> np.ndarray:
    observed, filled, extrapolated, outside = np.arange(len(FLAGS), dtype=np.int8)
    flags = np.where(known.beyond(times), extrapolated, filled)
    flags = np.where(np.isnan(known.observed(times)), flags, observed)
    return np.where(known.inside(times), flags, outside)
