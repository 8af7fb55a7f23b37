"""What complete fields teach: a mean, where the field varies most, and its patterns."""

import numpy as np
from scipy import ndimage

from physftm_jax.inference.learned import Maps

# Small scales are what a Gaussian filter of this many cells removes.
_FINE = 2.0


def _smooth(array: np.ndarray, inside: np.ndarray, cells: float, modes: list[str]) -> np.ndarray:
    """A Gaussian filter over the domain alone."""
    weight = inside.reshape(inside.shape + (1,) * (array.ndim - inside.ndim)).astype(array.dtype)
    top, bottom = (
        ndimage.gaussian_filter(each, cells, mode=modes, truncate=3, axes=range(inside.ndim))
        for each in (array * weight, weight)
    )
    return weight * top / np.maximum(bottom, 1e-6)


def _leading(anomalies: np.ndarray, count: int) -> np.ndarray:
    """P [*space, channel, count] whose P Pᵀ is closest to the anomalies' covariance."""
    flat = anomalies.reshape(-1, anomalies.shape[-1])
    vectors = np.linalg.eigh((flat.T @ flat).astype(np.float64))[1][:, : -count - 1 : -1]
    vectors = np.pad(vectors, [(0, 0), (0, count - vectors.shape[1])]) / np.sqrt(len(vectors))
    return (flat @ vectors.astype(flat.dtype)).reshape(*anomalies.shape[:-1], count)


class Snapshots:
    """Fields [*space, channel, snapshot] that are complete within `domain`, a boolean grid."""

    def __init__(self, fields: np.ndarray, domain: np.ndarray, periodic: list[bool]) -> None:
        self._domain, self._modes = domain, ["wrap" if each else "constant" for each in periodic]
        self._whole = np.where(domain[..., None, None], fields, 0)
        self._fine = self._whole - _smooth(self._whole, domain, _FINE, self._modes)
        # Land takes the nearest sea's values, so that maps can be read between nodes at a coast.
        self._nearest = tuple(ndimage.distance_transform_edt(~domain, None, False, True))

    def maps(self, chosen: np.ndarray, patterns: int, unseen: np.ndarray | None) -> Maps:
        """The maps of these snapshots, with patterns of the whole field and of its small scales.

        `unseen` marks the nodes whose values were only filled in, where the patterns say less.
        """
        mean, features, leading = None, [], []
        for fields, count in ((self._whole, patterns), (self._fine, patterns // 2)):
            centre = (fields := fields[..., chosen]).mean(-1)
            mean, anomalies = centre if mean is None else mean, fields - centre[..., None]
            power = _smooth((anomalies**2).mean((-2, -1)), self._domain, 1.0, self._modes)
            typical = power[self._domain].mean() + 1e-20
            features.append(0.5 * np.log(power / typical + 0.03))
            leading += [_leading(anomalies, count)] if count else []
        features += [] if unseen is None else [unseen - 0.5]
        stacked = np.stack(features, -1, dtype=self._whole.dtype)
        assert mean is not None
        return Maps(
            mean[self._nearest], stacked[self._nearest], tuple(p[self._nearest] for p in leading)
        )


def fit_history(series: list[np.ndarray], steady: np.ndarray) -> tuple[np.ndarray, float]:
    """The covariance among the frames of runs that share their course, and how far to trust it.

    `series` has each run's second moments [frame, frame]. The weight against the `steady`
    covariance is the likeliest when each half of the runs is predicted from the other.
    """
    halves = [np.mean(series[first::2], 0) for first in (0, 1)]
    size = np.trace(sum(halves)) / (2 * len(steady)) + 1e-30

    def loss(weight: float) -> float:
        total = 0.0
        for known, unknown in (halves, halves[::-1]):
            matrix = weight * known / size + (1 - weight) * steady + 1e-12 * np.eye(len(steady))
            total += np.linalg.slogdet(matrix)[1] + np.trace(
                np.linalg.solve(matrix, unknown / size)
            )
        return total

    return sum(halves) / (2 * size), min((0.0, 0.5, *(1 - 10.0 ** -np.arange(1, 9))), key=loss)
