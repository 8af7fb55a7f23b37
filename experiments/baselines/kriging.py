"""Kriging of each frame and channel about the training mean field.

The Matérn order, a length for each axis and the nugget minimise the off-sensor error on validation
frames. `fit` tunes with the very sensors that are used afterwards.
"""

import math
from collections.abc import Sequence

import numpy as np
import scipy.fft
import scipy.linalg
import scipy.optimize
from scipy.spatial.distance import cdist

from baselines.tuning import Predictor, split
from physftm_jax.basis.kernels import FAMILIES

_TUNING_NODES = 800


Kernel = tuple[str, Sequence[float]]


def _covariance(a: np.ndarray, b: np.ndarray, kernel: Kernel, periods: Sequence[int]) -> np.ndarray:
    """A kernel is a family, with the logarithms of its lengths and then of its nugget.

    An axis with a period other than 0 is bent into a circle, which keeps the kernel valid.
    """
    family, logs = kernel

    def placed(points: np.ndarray) -> np.ndarray:
        columns = []
        for x, log, period in zip(points.T, logs[:-1], periods, strict=True):
            radius = period / (2 * math.pi)
            bent = [radius * np.cos(x / radius), radius * np.sin(x / radius)] if period else [x]
            columns += [each / math.exp(log) for each in bent]
        return np.stack(columns, -1)

    return FAMILIES[family].open(cdist(placed(a), placed(b)), 1.0, np)


def _factor(sensors: np.ndarray, kernel: Kernel, periods: Sequence[int]) -> tuple:
    own = _covariance(sensors, sensors, kernel, periods)
    own[np.diag_indices_from(own)] += math.exp(kernel[1][-1]) + 1e-10
    return scipy.linalg.cho_factor(own.T, overwrite_a=True)


def tune(
    points: np.ndarray, sensors: np.ndarray, anomalies: np.ndarray, periods: Sequence[int]
) -> tuple[str, np.ndarray]:
    """The best kernel for one channel's anomalies [node, time]."""
    others = np.random.default_rng(0).permutation(np.flatnonzero(~sensors))[:_TUNING_NODES]

    def error(logs: np.ndarray, family: str) -> float:
        factor = _factor(points[sensors], (family, logs), periods)
        cross = _covariance(points[others], points[sensors], (family, logs), periods)
        guess = cross @ scipy.linalg.cho_solve(factor, anomalies[sensors])
        return math.log(np.square(guess - anomalies[others]).mean())

    fits = []
    for family in FAMILIES:
        starts = [
            np.log([*[length] * points.shape[1], nugget])
            for length in (3, 6, 12, 30)
            for nugget in (1e-4, 1e-2)
        ]
        start = min(starts, key=lambda logs, family=family: error(logs, family))
        simplex = start + np.vstack([np.zeros(len(start)), np.diag([0.5] * points.shape[1] + [2])])
        options = {"initial_simplex": simplex, "maxfev": 60, "fatol": 1e-3, "xatol": 0.05}
        fit = scipy.optimize.minimize(error, start, (family,), "Nelder-Mead", options=options)
        fits.append((fit.fun, family, fit.x))
    return min(fits, key=lambda fit: fit[0])[1:]


def predictor(
    mean: np.ndarray,
    kernels: Sequence[Kernel],
    points: np.ndarray,
    sensors: np.ndarray,
    periods: Sequence[int],
) -> Predictor:
    """The sum of the sensors' kernels is a convolution, so no [node, sensor] matrix is formed."""
    shape = np.where(periods, periods, 2 * (points.max(0) + 1))
    lags = (np.argwhere(np.ones(shape)) + shape // 2) % shape - shape // 2
    nodes = np.ravel_multi_index(tuple(points.T), shape)

    def channel(kernel: Kernel, anomalies: np.ndarray) -> np.ndarray:
        weights = scipy.linalg.cho_solve(_factor(points[sensors], kernel, periods), anomalies)
        spectrum = scipy.fft.rfftn(_covariance(lags, lags[:1], kernel, periods).reshape(shape))
        spikes, frames = np.zeros(shape), []
        for frame in weights.T:
            spikes.flat[nodes[sensors]] = frame
            frames.append(scipy.fft.irfftn(spectrum * scipy.fft.rfftn(spikes), shape).take(nodes))
        return np.transpose(frames)

    def predict(values: np.ndarray) -> np.ndarray:
        anomalies = (values - mean[sensors]).swapaxes(0, 1)
        return mean + np.stack(list(map(channel, kernels, anomalies)), 1)

    return predict


def fit(known: np.ndarray, points: np.ndarray, sensors: np.ndarray) -> Predictor:
    """`points` [node, axis] count cells, and `sensors` is a boolean for each node."""
    early, late = split(known)
    anomalies, periods = late - early.mean(-1, keepdims=True), [0] * points.shape[1]
    kernels = [tune(points, sensors, each, periods) for each in anomalies.swapaxes(0, 1)]
    return predictor(known.mean(-1, keepdims=True), kernels, points, sensors, periods)
