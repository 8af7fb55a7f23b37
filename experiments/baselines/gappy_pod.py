"""Gappy POD: the training mean, plus the leading modes of all channels fitted to the sensors.

The fit is a ridge regression on modes scaled by their singular values. The number of modes and the
ridge minimise the off-sensor error on validation frames.
"""

import itertools

import numpy as np

from baselines.tuning import Predictor, split


def decompose(fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the modes [node, channel, mode], by the method of snapshots."""
    mean = fields.mean(-1, keepdims=True)
    anomalies = (fields - mean).reshape(-1, fields.shape[-1])
    energies, mixes = np.linalg.eigh(anomalies.T @ anomalies)
    modes = anomalies @ (mixes[:, ::-1] / np.sqrt(energies.sum()))
    return mean, modes.reshape(*fields.shape[:2], -1)


def predictor(
    mean: np.ndarray, modes: np.ndarray, sensors: np.ndarray, rank: int, ridge: float
) -> Predictor:
    kept = modes.reshape(mean.size, -1)[:, :rank]
    seen = np.float64(modes[sensors, :, :rank]).reshape(-1, kept.shape[1])
    normal = seen.T @ seen + ridge / mean.size * np.eye(seen.shape[1])

    def predict(values: np.ndarray) -> np.ndarray:
        amounts = np.linalg.solve(normal, seen.T @ (values - mean[sensors]).reshape(len(seen), -1))
        return mean + (kept @ amounts.astype(kept.dtype)).reshape(*mean.shape[:2], -1)

    return predict


def fit(known: np.ndarray, points: np.ndarray, sensors: np.ndarray) -> Predictor:
    """`sensors` is a boolean for each node. The modes need no `points`."""
    early, late = split(known)
    basis = decompose(early)

    def error(choice: tuple[int, float]) -> float:
        return np.square(predictor(*basis, sensors, *choice)(late[sensors]) - late)[~sensors].mean()

    ranks = [rank for rank in (5, 10, 20, 40, 80, 160) if rank < early.shape[-1]]
    choices = itertools.product([*ranks, known.shape[-1]], 10.0 ** np.arange(-5, 0.1, 0.5))
    best = min(choices, key=error)
    return predictor(*decompose(known), sensors, *best)
