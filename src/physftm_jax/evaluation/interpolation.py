"""Plain ways to fill a field [*space, channel, time], which a reconstruction ought to beat."""

import numpy as np
from scipy.interpolate import LinearNDInterpolator, NearestNDInterpolator
from scipy.spatial import QhullError


def climatology(field: np.ndarray) -> np.ndarray:
    """Each site's mean over time, or its channel's mean if it has no values."""
    seen, space = ~np.isnan(field), tuple(range(field.ndim - 2))
    totals, counts = np.where(seen, field, 0).sum(-1, np.float64), seen.sum(-1)
    overall = totals.sum(space) / np.maximum(counts.sum(space), 1)
    means = np.where(counts > 0, totals / np.maximum(counts, 1), overall)
    return np.broadcast_to(means[..., None], field.shape)


def in_time(field: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Linear interpolation of each site's series, which holds at the ends. Empty ones stay NaN."""
    count, seen = len(times), ~np.isnan(field)
    frames = np.arange(count, dtype=np.int32)
    before = np.maximum.accumulate(np.where(seen, frames, -1), -1)
    after = np.minimum.accumulate(np.where(seen, frames, count)[..., ::-1], -1)[..., ::-1]
    before, after = np.where(before < 0, after, before), np.where(after == count, before, after)
    before, after = before.clip(0, count - 1), after.clip(0, count - 1)
    span = times[after] - times[before]
    share = (times - times[before]) / np.where(span == 0, np.inf, span)
    left, right = (np.take_along_axis(field, each, -1) for each in (before, after))
    return left + share * (right - left)


def in_space(frame: np.ndarray, points: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Linear interpolation of a frame [*space] at the `wanted` nodes, and the nearest value beyond.

    `points` is [*space, axis]. An empty frame gives NaN.
    """
    seen = ~np.isnan(frame)
    if not seen.any():
        return np.full(wanted.sum(), np.nan)
    known, values, queries = points[seen], frame[seen], points[wanted]
    if frame.ndim == 1:
        order = np.argsort(known[:, 0])
        return np.interp(queries[:, 0], known[order, 0], values[order])
    closest = NearestNDInterpolator(known, values)(queries)
    try:
        linear = LinearNDInterpolator(known, values)(queries)
    except QhullError:  # too few sensors for a triangle, or all on one line
        return closest
    return np.where(np.isnan(linear), closest, linear)
