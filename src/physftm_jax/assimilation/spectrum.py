"""The spectrum of a field and the noise of its sensors, from a few frames, in NumPy float64.

The covariance is Σ_j weights[j] · exp(−r² / 2ℓ_j²) over a fixed ladder of physical lengths. The
weights maximise the likelihood of patches of sensors, and lean towards a power law.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import special

from physftm_jax.solve.covariance import separation
from physftm_jax.solve.neighbours import nearest

_PATCHES, _POINTS = 48, 24
_ITERATIONS = 20
# The usual second difference of the log weights.
_BEND = 0.7
_ORDER = 4
_PLAINLY = 10


class Spectrum(NamedTuple):
    """`noise` is the variance that no length explains."""

    lengths: np.ndarray
    weights: np.ndarray
    noise: float

    def on_modes(self, waves: Sequence[np.ndarray], volume: float) -> np.ndarray:
        """The variance [*rank] of the modes with each axis's `waves`, in a box of this volume."""
        sizes = (math.sqrt(2 * math.pi) * self.lengths) ** len(waves) * self.weights / volume
        *bells, last = (np.exp(-0.5 * np.outer(k, self.lengths) ** 2) for k in waves)
        return reduce(lambda total, bell: total[..., None, :] * bell, bells, sizes) @ last.T

    def beyond(self, waves: np.ndarray, spreading: np.ndarray | float = 0.0) -> np.ndarray:
        """The covariance at one place of all that is finer than each axis's highest wave.

        `spreading` is the diffusivity times the sum of the two times.
        """
        widths = self.lengths**2 + 2 * np.asarray(spreading)[..., None]
        inner = special.erf(waves * np.sqrt(widths / 2)[..., None]).prod(-1)
        return ((self.lengths**2 / widths) ** (len(waves) / 2) * (1 - inner)) @ self.weights


class Network(NamedTuple):
    """Sensors at physical `points` [sensor, axis]. A period of 0 is an open axis."""

    points: np.ndarray
    periods: np.ndarray
    lengths: np.ndarray

    def fit(self, values: np.ndarray, noise: float, fixed: bool = True) -> Spectrum:
        """From zero-mean `values` [sensor, frame] with gaps.

        Unless it is `fixed`, the noise's variance is lowered where the values plainly say so.
        """
        power = max(np.nanmean(values**2), noise)
        patches = self._patches(values / math.sqrt(power))
        centre = np.log(np.append(self.lengths / self.lengths.sum(), noise / power))
        logs, loss = _maximise(*patches, centre, centre, 1e9)
        if not fixed:
            # Fine detail and noise look alike in one frame, so a small gain means nothing.
            quieter, lower = _maximise(*patches, centre, logs, 0.3)
            logs = quieter if lower < loss - _PLAINLY else logs
        *weights, nugget = power * np.exp(logs)
        return Spectrum(self.lengths, np.array(weights), float(nugget))

    def _patches(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each length's kernel and the noise's as [term, patch, point, point], and the values."""
        random, seen = np.random.default_rng(0), ~np.isnan(values)
        frames = np.flatnonzero(seen.any(0))
        # Patches of every sensor see the short lengths, and thinned ones the long.
        thinnings = (1, 1, 1, 1, 6, 36, 1, 6)
        members, samples = [], []
        for number, thinning in enumerate(thinnings):
            frame = frames[number * len(frames) // len(thinnings)]
            sensors = random.permutation(np.flatnonzero(seen[:, frame]))
            sensors = sensors[: max(len(sensors) // thinning, _POINTS)]
            seeds = sensors[: min(_PATCHES // len(thinnings), math.ceil(len(sensors) / _POINTS))]
            found = nearest(self.points[sensors], self.points[seeds], _POINTS, self.periods)
            members.append(np.where(found < 0, -1, sensors[found]))
            samples.append(np.where(found < 0, 0, values[sensors[found], frame]))
        index, squares = np.concatenate(members), np.zeros(())
        for x, period in zip(self.points.T, self.periods, strict=True):
            lags = (x[index][:, :, None] - x[index][:, None]) / (period or 1)
            squares = squares + (period or 1) ** 2 * separation(lags, period > 0, np).square
        bells = np.exp(-0.5 * squares / self.lengths[:, None, None, None] ** 2)
        kernels = np.concatenate([bells, np.broadcast_to(np.eye(_POINTS), bells[:1].shape)])
        real = (index >= 0)[:, :, None] & (index >= 0)[:, None]
        return kernels * real, np.concatenate(samples)[..., None]


def _maximise(
    kernels: np.ndarray, samples: np.ndarray, centre: np.ndarray, logs: np.ndarray, hold: float
) -> tuple[np.ndarray, float]:
    """The terms' log weights by Fisher scoring from `logs`, and their negative log-posterior.

    The last term, the noise, is held to its `centre` with this precision, and stays below it.
    """
    count, identity = len(logs) - 1, np.eye(_POINTS)
    bends = np.diff(np.eye(count + 1)[:count], 2, axis=0) / _BEND
    stiffness = bends.T @ bends + np.diag([1e-3] * count + [hold])

    def score(logs: np.ndarray) -> tuple[float, np.ndarray]:
        # The identity stands in for sensors that a patch lacks.
        floor = np.where(kernels[-1].any(-1), 1e-10 * np.exp(logs).sum(), 1)
        root = np.linalg.cholesky(
            np.tensordot(np.exp(logs), kernels, 1) + floor[..., None] * identity
        )
        inverse = np.linalg.inv(root)
        loss = np.log(np.einsum("pii->pi", root)).sum() + ((inverse @ samples) ** 2).sum() / 2
        return loss + (logs - centre) @ stiffness @ (logs - centre) / 2, inverse

    loss, inverse = score(logs)
    for _ in range(_ITERATIONS):
        parts = np.exp(logs)[:, None, None, None] * (inverse @ kernels @ inverse.mT)
        white, flat = inverse @ samples, parts.reshape(len(parts), -1)
        slope = flat @ (white * white.mT - identity).ravel() / 2 - stiffness @ (logs - centre)
        step = np.linalg.solve(flat @ flat.T / 2 + stiffness, slope)
        step /= max(np.abs(step).max() / 8, 1)
        for length in (1, 0.3, 0.1, 0):
            moved = logs + length * step
            moved[-1] = min(moved[-1], centre[-1])
            lower, inverse = score(moved)
            if lower <= loss:
                break
        logs, loss, gain = moved, lower, loss - lower
        if gain < 0.3:
            break
    return logs, loss


def ladder(cell: float, extent: float) -> np.ndarray:
    """Lengths from about half a cell to a third of the domain."""
    count = max(round(2 * math.log2(extent / cell / 1.8)), 3) + 1
    return np.geomspace(0.6 * cell, max(extent / 3, 2 * cell), count)


def noise_bound(series: np.ndarray, times: np.ndarray) -> float | None:
    """The noise's variance at most, from what is not smooth in time in `series` [sensor, frame].

    It is None if too few sensors report several frames running.
    """
    if len(times) <= _ORDER:
        return None
    frames = np.lib.stride_tricks.sliding_window_view(np.arange(len(times)), _ORDER + 1)
    frames = frames[:: math.ceil(len(frames) / 256)]
    lags = (times[frames][:, :, None] - times[frames][:, None]) / np.diff(times).mean()
    # Divided differences, scaled to pass white noise unchanged.
    weights = 1 / (lags + np.eye(_ORDER + 1)).prod(-1)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    rough = np.abs((series[:: math.ceil(len(series) / 2048), frames] * weights).sum(-1))
    rough = rough[~np.isnan(rough)]
    return float(np.median(rough) / special.ndtri(0.75)) ** 2 if len(rough) >= 30 else None
