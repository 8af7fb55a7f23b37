"""What a compared method is, and what it may be given.

Methods see normalised fields [*space, channel, time], and never the test split's truth.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from baselines.tuning import fill_frames
from physftm_jax import Axis, normalise
from physftm_jax.evaluation.protocols import PROTOCOLS, support_frames
from physftm_jax.inference.model import Channel, moments
from physftm_jax.io.sources.gridded import GriddedSource
from physftm_jax.physics.equation import Equation

Options = Mapping[str, Any]
# Nested dictionaries of arrays, numbers and names. `options` holds the tuned ones, and `halving`
# the validation error after half of the fitting over that after all of it.
Trained = dict[str, Any]

_SCORED_FRAMES = 8


class Budget(NamedTuple):
    """A fit ends at `seconds` or at `steps`, and a search at `seconds` or at `trials`."""

    seconds: float
    steps: int = 10**9
    trials: int = 10**9

    def share(self, part: float) -> "Budget":
        return self._replace(seconds=part * self.seconds)


class Sight(NamedTuple):
    """What is known of one trajectory: `values` [sensor, channel, time] at its `sensors` [*space].

    The values are zero on the frames that are not in `support`.
    """

    sensors: np.ndarray
    support: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Task:
    """A data set without its test split, of which only the number of `fits` is known.

    `masks(split, ratio)` gives each trajectory's sensors, and tuning uses `ratio`.
    """

    axes: tuple[Axis, ...]
    ranks: tuple[int, ...]
    equation: Equation
    forcing: np.ndarray | None
    record: Callable[[str], GriddedSource]
    masks: Callable[[str, float], list[np.ndarray]]
    ratio: float
    fits: int

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @cached_property
    def times(self) -> np.ndarray:
        return self.record("validation").times

    @cached_property
    def clock(self) -> np.ndarray:
        """The frames' times on the unit interval."""
        return (self.times / self.times[-1]).astype(np.float32)

    @cached_property
    def channels(self) -> list[Channel]:
        record = self.record("train")
        frames = [
            record.read(run, self.spread(4, run)) for run in range(min(record.trajectory_count, 32))
        ]
        return [
            Channel(name, "", float(values.mean(dtype=float)), float(values.std(dtype=float)))
            for name, values in zip(
                record.variables, np.moveaxis(np.stack(frames), -2, 0), strict=True
            )
        ]

    def spread(self, count: int, shift: int = 0) -> np.ndarray:
        """Up to `count` frames at even steps, which start at another frame for each `shift`."""
        frames, count = len(self.times), min(count, len(self.times))
        step = frames // count
        return shift % (frames - step * (count - 1)) + step * np.arange(count)

    def read(self, split: str, run: int, frames: np.ndarray | None = None) -> np.ndarray:
        frames = np.arange(len(self.times)) if frames is None else frames
        return normalise(self.channels, self.record(split).read(run, frames))

    def snapshots(self, values: int) -> tuple[np.ndarray, np.ndarray]:
        """Whole training frames [frame, *space, channel], of about this size, and their numbers."""
        runs, size = (
            self.record("train").trajectory_count,
            math.prod(self.shape) * len(self.channels),
        )
        frames = [self.spread(max(values // (runs * size), 1), run) for run in range(runs)]
        stack = np.empty((runs, len(frames[0]), *self.shape, len(self.channels)), np.float32)
        for run, chosen in enumerate(frames):
            stack[run] = np.moveaxis(self.read("train", run, chosen), -1, 0)
        return stack.reshape(-1, *stack.shape[2:]), np.concatenate(frames)

    def rmse(self, error: np.ndarray) -> float:
        """In physical units, for errors [..., channel, time]."""
        return float(np.sqrt(np.mean(np.square(error * moments(self.channels)[1]))))

    @cached_property
    def stills(self) -> tuple[np.ndarray, np.ndarray]:
        """A mask of sensors, and some frames of each validation trajectory."""
        runs = min(self.record("validation").trajectory_count, 4)
        frames = [self.read("validation", run, self.spread(4, 7 * run)) for run in range(runs)]
        return self.masks("validation", self.ratio)[0], np.concatenate(frames, -1)

    def still_error(self, predict: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> float:
        """The off-sensor error on the `stills`, of a map from sensors and values to frames."""
        sensors, truth = self.stills
        return self.rmse((predict(sensors, truth[sensors]) - truth)[~sensors])

    @cached_property
    def trial(self) -> tuple[Sight, np.ndarray, np.ndarray]:
        """A validation trajectory under both protocols at once, some frames, and the truth."""
        truth, sensors = self.read("validation", 0), self.stills[0]
        kept = [support_frames(p, len(self.times), self.ratio, "validation", 1) for p in PROTOCOLS]
        support = np.all(kept, (0, 1))
        frames = [
            part[np.linspace(0, len(part) - 1, _SCORED_FRAMES).astype(int)]
            for part in map(np.flatnonzero, (support, ~support))
        ]
        return Sight(sensors, support, truth[sensors] * support), np.concatenate(frames), truth

    def trial_error(self, rebuild: Callable[[Sight, np.ndarray], np.ndarray]) -> float:
        """The geometric mean of the `trial`'s off-sensor errors on support and missing frames."""
        sight, frames, truth = self.trial
        error = (rebuild(sight, frames) - truth[..., frames])[~sight.sensors]
        return math.sqrt(math.prod(map(self.rmse, np.split(error, 2, -1))))


class Method(NamedTuple):
    """`rebuild(task, trained, sight, frames)` gives the field on those frames.

    `train` leaves enough of the budget for the task's `fits` calls of it.
    """

    options: Options
    train: Callable[[Task, Options, Budget], Trained]
    rebuild: Callable[[Task, Trained, Sight, np.ndarray], np.ndarray]


def framewise(
    predict: Callable[[Task, Trained, np.ndarray, np.ndarray], np.ndarray],
) -> Callable[[Task, Trained, Sight, np.ndarray], np.ndarray]:
    """The `rebuild` of a method that knows no time: a spline fills the sensors' series first."""

    def rebuild(task: Task, trained: Trained, sight: Sight, frames: np.ndarray) -> np.ndarray:
        known = task.trial[2][sight.sensors]
        series = fill_frames(sight.values, task.times, sight.support, known)
        return predict(task, trained, sight.sensors, series[..., frames].astype(np.float32))

    return rebuild


def scatter(sensors: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Values [sensor, ...] on the grid, with zeros elsewhere."""
    field = np.zeros(sensors.shape + values.shape[1:], values.dtype)
    field[sensors] = values
    return field
