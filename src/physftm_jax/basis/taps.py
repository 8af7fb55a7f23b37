"""Cardinal factors: the few nodes of an axis whose values give the value at a point, in NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse


class Taps(NamedTuple):
    """Each point's nodes, their weights, and their offsets from it. All are [point, tap]."""

    nodes: np.ndarray
    weights: np.ndarray
    lags: np.ndarray
    size: int

    def missed(self, correlation: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The variance of the error at each point, for a field of variance 1."""
        among = correlation(self.lags[:, :, None] - self.lags[:, None])
        kept = 2 * correlation(self.lags) - np.einsum("nij,nj->ni", among, self.weights)
        return np.maximum(1 - (kept * self.weights).sum(1), 0)


def lagrange(nodes: np.ndarray, points: np.ndarray, count: int, periodic: bool = False) -> Taps:
    """The polynomial through the `count` nodes around each point. A period is 1."""
    order, size = np.argsort(nodes), len(nodes)
    nodes, count = nodes[order], min(count, size)
    if periodic:
        points = (points - nodes[0]) % 1 + nodes[0]
    first = np.searchsorted(nodes, points, "right") - count // 2
    steps = (first if periodic else first.clip(0, size - count))[:, None] + np.arange(count)
    lags = nodes[steps % size] + steps // size - points[:, None]
    weights = np.ones_like(lags)
    for other in range(count):
        rest = np.arange(count) != other
        weights[:, rest] *= lags[:, [other]] / (lags[:, [other]] - lags[:, rest])
    # A point that only rounding parts from a node then needs one tap.
    weights[np.abs(weights) < 1e-7] = 0
    return Taps(order[steps % size], weights, lags, size)


def tap_matrix(axes: Sequence[Taps]) -> sparse.coo_array:
    """[point, flat node]: the product of every axis's taps, with its rows in order."""
    count = len(axes[0].nodes)
    rows, columns, weights = np.arange(count), np.zeros(count, np.int64), np.ones(count)
    for taps in axes:
        entries, tap = np.nonzero((taps.weights != 0)[rows])
        rows = rows[entries]
        columns = columns[entries] * taps.size + taps.nodes[rows, tap]
        weights = weights[entries] * taps.weights[rows, tap]
    shape = count, math.prod(taps.size for taps in axes)
    return sparse.coo_array((weights, (rows, columns)), shape)
