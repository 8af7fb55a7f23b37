"""Observations to hide, in the shape of a record's own gaps. Masks are [*space, channel, time]."""

import math

import numpy as np
from scipy import ndimage

_FEW = 400


def support(seen: np.ndarray) -> np.ndarray:
    """The frames that have any observation."""
    return np.asarray(seen.any(tuple(range(seen.ndim - 1))))


def is_fixed(seen: np.ndarray) -> bool:
    """Whether the same sites are observed in every frame that has any."""
    flat = seen.reshape(-1, seen.shape[-1])
    return bool(flat.any(1).sum() * flat.any(0).sum() == np.count_nonzero(flat))


def folds(units: int) -> tuple[float, int]:
    """The share to hide, and how often. Few sensors take three solves, to try more of them."""
    return (0.25, 3) if units < _FEW else (0.15, 1)


def fold_of(units: np.ndarray, share: float, random: np.random.Generator, fold: int) -> np.ndarray:
    """This share of the units, but never all. Folds from equal generators are disjoint."""
    count = min(math.ceil(share * len(units)), len(units) - 1)
    return random.permutation(units)[fold * count : (fold + 1) * count]


def sensors(
    seen: np.ndarray, share: float, random: np.random.Generator, fold: int = 0
) -> np.ndarray:
    """This share of the observed nodes, at all times."""
    hidden = np.zeros(seen.shape[:-2], bool)
    hidden.flat[fold_of(np.flatnonzero(seen.any((-2, -1))), share, random, fold)] = True
    return seen & hidden[..., None, None]


def sparing(seen: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    """`hidden` without the channels of which it would leave nothing."""
    return hidden & (seen & ~hidden).any((*range(seen.ndim - 2), -1))[:, None]


def voids(seen: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The gaps of observed frames that are too wide to be the space between scattered sensors."""
    space = tuple(range(seen.ndim - 2))
    counts = seen.sum(space)
    density = counts.max() / inside.sum()
    width = 2 * math.ceil((8 / density) ** (1 / len(space)) / 2 - 0.5) + 1
    gaps = ndimage.maximum_filter(
        ndimage.minimum_filter(~seen, width, axes=space), width, axes=space
    )
    return gaps & inside[..., None, None] & (counts > 0)


def clouds(seen: np.ndarray, gaps: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Other frames' `gaps` laid over a third of the frames, or moved in space if they stay."""
    frames = np.flatnonzero(support(seen))
    hidden = np.zeros_like(seen)
    if not is_fixed(seen):
        chosen = np.arange(random.integers(min(3, len(frames))), len(frames), 3)
        others = (chosen + random.integers(1, len(frames), len(chosen))) % len(frames)
        hidden[..., frames[chosen]] = gaps[..., frames[others]]
    if not (seen & hidden).any():
        shifts = [random.integers(size // 4, size - size // 4) for size in seen.shape[:-2]]
        hidden = np.roll(gaps, shifts, range(len(shifts)))
    hidden &= seen
    return hidden & (hidden.sum() < 0.7 * seen.sum())


def frames(seen: np.ndarray, random: np.random.Generator, gaps: np.ndarray) -> np.ndarray:
    """Runs of inner frames, about a sixth in all, as long as the `gaps`, which count frames."""
    observed = np.flatnonzero(support(seen))
    hidden, inner = np.zeros(seen.shape[-1], bool), len(observed) - 2
    while inner > 0 and hidden.sum() < inner / 6:
        length = int(np.clip(random.choice(gaps), 1, max(inner // 3, 1)))
        first = 1 + random.integers(inner - length + 1)
        hidden[observed[first : first + length]] = True
    return seen & hidden


def gap_lengths(observed: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """How many typical steps each gap with a wanted time in it lacks, and at least 1."""
    steps = np.diff(observed)
    gaps = np.unique(np.searchsorted(observed, np.setdiff1d(wanted, observed))) - 1
    gaps = gaps[(gaps >= 0) & (gaps < len(steps))]
    return np.maximum(np.round(steps[gaps] / steps.mean()) - 1, 1) if gaps.size else np.ones(1)
