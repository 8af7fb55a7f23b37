"""Overlapping windows, which let one bounded solve serve a record of any length."""

from typing import NamedTuple

import numpy as np

# The prior's pull fades 2.6-fold with each empty frame, so longer gaps are solved as this long.
_LONGEST_GAP = 8
# Enough for the two anchors that Hermite needs beyond a window's own times, gaps included.
_HALO = 3 * _LONGEST_GAP
SHORTEST = 4 * _HALO


class Window(NamedTuple):
    """The frames to solve together, and the times start ≤ t < stop that they answer for."""

    frames: np.ndarray
    start: float
    stop: float


def plan_windows(times: np.ndarray, support: np.ndarray, length: int) -> list[Window]:
    """The paper's windows, of `length` ≥ `SHORTEST` frames. `support` marks the observed ones."""
    frames = np.arange(len(times))
    if len(frames) > length:
        near = np.convolve(support, np.ones(_LONGEST_GAP + 1), "same") > 0
        frames = frames[near]
    return overlap(times, frames, length, _HALO)


def overlap(times: np.ndarray, frames: np.ndarray, length: int, halo: int) -> list[Window]:
    """Windows of `length` of these frames, which do not answer for the `halo` at either end."""
    if len(frames) <= length:
        return [Window(frames, -np.inf, np.inf)]
    firsts = [*range(0, len(frames) - length, length - 2 * halo), len(frames) - length]
    edges = [-np.inf, *(times[frames[first + halo]] for first in firsts[1:]), np.inf]
    return [
        Window(frames[first : first + length], start, stop)
        for first, start, stop in zip(firsts, edges[:-1], edges[1:], strict=True)
    ]
