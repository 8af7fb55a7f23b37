"""Observations anywhere in space and time, and the typical distances among them."""

from typing import Any, NamedTuple

import numpy as np

from physftm_jax.solve.neighbours import typical_spacing


class Scatter(NamedTuple):
    """Rows of `positions` [row, axis], `times`, and `values` [row, channel], NaN where unobserved.

    `errors` are the variances that came with the values, or 0. The solver takes rows in order of
    time, on the unit box and normalised.
    """

    positions: np.ndarray
    times: np.ndarray
    values: np.ndarray
    errors: np.ndarray

    def take(self, rows: Any) -> "Scatter":
        return Scatter(*(each[rows] for each in self))

    def between(self, first: float, last: float) -> "Scatter":
        start = np.searchsorted(self.times, first)
        return self.take(slice(start, np.searchsorted(self.times, last, "right")))


def labels(points: np.ndarray) -> np.ndarray:
    """A number for each row of `points`, from 0, which equal rows share."""
    result = np.zeros(len(points), np.int64)
    for column in points.T:
        distinct, index = np.unique(column, return_inverse=True)
        result = np.unique(result * len(distinct) + index, return_inverse=True)[1]
    return result


def in_order_met(points: np.ndarray) -> np.ndarray:
    """Like `labels`, but numbered as they first come, so that only the rows' order matters."""
    _, firsts, index = np.unique(labels(points), return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[index]


def shared_step(times: np.ndarray) -> float | None:
    """The usual step, if the sensors report together at nearly even times and so make frames."""
    steps = np.diff(np.unique(times))
    if not steps.size or 2 * len(steps) >= len(times):
        return None
    step = float(np.median(steps))
    return step if 4 * step > steps.mean() else None


def typical_step(scatter: Scatter, cells: np.ndarray) -> float | None:
    """The time between frames or, without any, that in which the rows visit their cells once."""
    steps = np.diff(np.unique(scatter.times))
    if not steps.size:
        return None
    visited = labels(np.round((scatter.positions - 0.5) * cells / 2)).max() + 1
    revisit = steps.sum() * min(visited / len(scatter.times), 0.25)
    return shared_step(scatter.times) or float(max(np.median(steps), revisit))


def step_length(points: np.ndarray, steps: np.ndarray, periods: np.ndarray) -> float:
    """The distance that one step in time counts as: that between the places that it observes."""
    frames = np.round(steps - steps[0]).astype(np.int64)
    numbers, counts = np.unique(frames, return_counts=True)
    fullest = np.unique(points[frames == numbers[counts.argmax()]], axis=0)
    return typical_spacing(fullest, periods) or 1.0
