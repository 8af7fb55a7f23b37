"""Error bars of an equation's course, from one posterior draw and the held-out values."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

# Errors change fastest at the start, so they are calibrated between these frames.
_EDGES = (2, 8, 32, 128)
_SCALES = np.linspace(-6, 12, 145)
_MOST_EVIDENCE = 600


def calibrate(
    errors: np.ndarray, modelled: np.ndarray, noise: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Some times, and at each the log factor [channel, time] on the `modelled` variance.

    `errors` [sensor, channel, frame] are NaN but for the held-out values. Where noise hides them,
    the factor stays near 1.
    """
    centres, logs = [], []
    for frames in np.split(np.arange(len(times)), [edge for edge in _EDGES if edge < len(times)]):
        part = errors[..., frames].astype(np.float64)
        counts, squares = np.isfinite(part).sum(0), np.nansum(part**2, 0)
        variances = np.exp(_SCALES)[:, None, None] * modelled[:, frames] + noise[:, None]
        loss = (counts * np.log(variances) + squares / variances).sum(-1) / 2
        share = np.minimum(_MOST_EVIDENCE / np.maximum(counts.sum(-1), 1), 1)
        logs.append(_SCALES[(share * loss + _SCALES[:, None] ** 2 / 2).argmin(0)])
        centres.append(times[frames].mean())
    return np.array(centres), np.array(logs).T


def local_shares(
    draw: np.ndarray, inside: np.ndarray, width: float, periodic: Sequence[bool]
) -> np.ndarray:
    """A draw's variance [*space, channel, 1] over its mean, smoothed over `width` cells."""
    squares = draw.astype(np.float64) ** 2
    shares = (squares / np.maximum(squares[inside].mean(0), 1e-60)).mean(-1, keepdims=True)
    modes = ["wrap" if each else "reflect" for each in periodic]
    smooth = ndimage.gaussian_filter(shares, width, mode=modes, axes=range(len(modes)))
    # One draw is noisy, so a part of the variance is left even.
    return 0.25 + 0.75 * smooth
