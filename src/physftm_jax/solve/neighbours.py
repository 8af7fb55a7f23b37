"""Nearest neighbours, in NumPy. A point that has too few is padded with the index −1."""

import math

import numpy as np
from scipy.spatial import cKDTree

_LEVELS = 14


def nearest(points: np.ndarray, queries: np.ndarray, count: int, periods: np.ndarray) -> np.ndarray:
    """The `count` points nearest to each query, nearest first. A period of 0 is an open axis."""
    if not len(points):
        return np.full((len(queries), count), -1, np.int32)
    wrapped = periods > 0
    if wrapped.any():
        # The second remainder maps a rounded-up period back to 0.
        box = np.where(wrapped, periods, 1)
        points, queries = (np.where(wrapped, x % box % box, x) for x in (points, queries))
    sizes = periods if wrapped.any() else None
    tree = cKDTree(points, 24, compact_nodes=False, balanced_tree=False, boxsize=sizes)
    _, found = tree.query(queries, range(1, count + 1), workers=-1 if len(queries) > 4096 else 1)
    return np.where(found < len(points), found, -1).astype(np.int32)


def earlier_neighbours(
    points: np.ndarray, order: np.ndarray, count: int, periods: np.ndarray
) -> np.ndarray:
    """For each point, about the `count` nearest among those that come before it in `order`.

    It is fastest if points that are stored together lie together.
    """
    result, start = np.full((len(points), count), -1, np.int32), 0
    turns = np.empty(len(points), np.int32)
    turns[order] = np.arange(len(points))
    while start < len(points):
        stop = min(max(math.ceil(1.25 * start), start + count // 4, 1), len(points))
        known, new = np.sort(order[:stop]), np.sort(order[start:stop])
        found = nearest(points[known], points[new], count + count // 4 + 1, periods)
        usable = np.append(turns[known], np.int32(stop))[found] < turns[new, None]
        slots = np.cumsum(usable, 1, np.int16) - 1
        rows, columns = np.nonzero(usable & (slots < count))
        result[new[rows], slots[rows, columns]] = known[found[rows, columns]]
        start = stop
    return result


def typical_spacing(points: np.ndarray, periods: np.ndarray) -> float:
    """The median distance from a point to its second nearest, or 1 if there are too few."""
    if len(points) < 3:
        return 1.0
    some = points[:: max(len(points) // 256, 1)]
    lags = np.abs(points[nearest(points, some, 3, periods)[:, -1]] - some)
    lags = np.where(periods > 0, np.minimum(lags, periods - lags), lags)
    return float(np.median(np.linalg.norm(lags, axis=1)))


def coarse_first(points: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """An order in which every stretch from the start is spread evenly, and else that of `draws`.

    Cells are halved again and again, and each that is still empty gets its most central point.
    """
    offsets = np.ascontiguousarray((points - points.min(0)).T, np.float32)
    size, levels = 1.001 * offsets.max(), np.full(len(points), _LEVELS, np.int8)
    for level in range(_LEVELS):
        if not size or (levels < _LEVELS).mean() > 0.3:
            break
        cells = (scaled := offsets / size).astype(np.int32)
        keys = np.ravel_multi_index(tuple(cells), cells.max(1) + 1)
        if keys.max() > 4 * len(keys):
            keys = np.unique(keys, return_inverse=True)[1]
        distance = np.where(levels < _LEVELS, -1, np.square(scaled - np.floor(scaled) - 0.5).sum(0))
        best = np.full(keys.max() + 1, np.inf, distance.dtype)
        np.minimum.at(best, keys, distance)
        levels[(distance == best[keys]) & (distance >= 0)] = level
        size /= 2
    return np.argsort(levels + draws.astype(np.float64), kind="stable")
