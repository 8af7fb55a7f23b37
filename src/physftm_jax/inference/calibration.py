"""Scaling error bars until 95% intervals cover 95% of observations hidden like the real gaps."""

import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from physftm_jax.inference import holdouts
from physftm_jax.inference.posterior import Posterior, condition
from physftm_jax.inference.spread import Z95, Spread

_MOST_NODES = 6000
# The model's own variance counts as if it were this many hidden sites or frames.
_TRUST = 4
# With more changing observations than this, only some frames are solved again, unless their counts
# of observations differ from the window's by this share.
_ENOUGH, _FEWEST_FRAMES, _UNLIKE = 2**19, 8, 0.3


def _spread(posterior: Posterior, seen: np.ndarray) -> Spread:
    flat = seen.reshape(-1, *seen.shape[-2:])
    return Spread(posterior.grid, flat[..., flat.any((0, 1))], posterior.times, posterior.lined_up)


def like_the_gaps(
    seen: np.ndarray, domain: np.ndarray, gaps: np.ndarray | None, seed: int
) -> list[np.ndarray]:
    """What each calibrating solve goes without."""
    sample = seen[..., :1] if holdouts.is_fixed(seen) else seen
    voids, sites = holdouts.voids(sample, domain), np.asarray(sample.any(-1, keepdims=True))
    # The narrow gaps are either between the sensors, or dropouts at them.
    narrow = (~sample & ~voids)[domain]
    missing = max((~sample)[domain].sum(), 1)
    between, dropouts = ((narrow & each[domain]).sum() / missing for each in (~sites, sites))
    share, folds = holdouts.folds(sites.any(-2).sum())
    result = []
    for fold in range(folds):
        random = np.random.default_rng([seed, 1, fold])
        hidden = holdouts.clouds(sample, voids, random)
        weight = share * (between if hidden.any() else 1 - dropouts)
        hidden = hidden | holdouts.sensors(sample, weight, np.random.default_rng([seed, 2]), fold)
        if dropouts:
            chance = max(share * dropouts / 2, 0.02)
            hidden = hidden | (
                random.random((*domain.shape, 1, seen.shape[-1]), np.float32) < chance
            )
        if gaps is not None:
            hidden = hidden | holdouts.frames(seen, random, gaps)
        result.append(seen & hidden)
    return [hidden for hidden in result if 0 < hidden.sum() < seen.sum()]


class _Checks(NamedTuple):
    """Hidden values: the variance that would just cover each, its two modelled parts, and where it
    is. `known` sites are observed at other times, and `empty` frames nowhere."""

    needed: np.ndarray
    space: np.ndarray
    time: np.ndarray
    node: np.ndarray
    channel: np.ndarray
    frame: np.ndarray
    known: np.ndarray
    empty: np.ndarray


def _check(
    posterior: Posterior,
    field: np.ndarray,
    frames: slice,
    hidden: np.ndarray,
    random: np.random.Generator,
) -> _Checks:
    """`hidden` is for these `frames` of the field, and the others are left out."""
    field, times, grid = field[..., frames], posterior.times[frames], posterior.grid
    gappy, room = np.where(hidden, np.nan, field), posterior.room
    if len(times) < len(posterior.times):
        room = room.part(len(times) / len(posterior.times))
    trial = condition(grid, gappy, times, posterior.lined_up, room=room, tolerance=4e-3)
    spread, flat = _spread(trial, ~np.isnan(gappy)), hidden.reshape(-1, *hidden.shape[-2:])
    nodes = random.permutation(np.flatnonzero(flat.any((1, 2))))[:_MOST_NODES]
    index = row, channel, frame = np.nonzero(flat[nodes])
    space, time = (part[index] for part in spread.parts(times, nodes, flat[nodes].any(1)))
    errors = (trial(times) - field).reshape(flat.shape)[nodes][index].astype(np.float64)
    needed = (errors / Z95) ** 2 - grid.model.covariance.noise[channel]
    known, empty = spread.seen[nodes].any(-1)[row, channel], ~np.isin(times, trial.times)[frame]
    return _Checks(needed, space, time, nodes[row], channel, frame, known, empty)


def covering_scale(
    needed: np.ndarray, modelled: np.ndarray, units: np.ndarray, chosen: np.ndarray
) -> float:
    """The factor on `modelled` that reaches `needed` 95% of the time. Few `units` move it less."""
    chosen = chosen & (modelled > 0)
    if not chosen.any():
        return 1.0
    ratio, count = (
        np.quantile(needed[chosen] / modelled[chosen], 0.95),
        len(np.unique(units[chosen])),
    )
    return float(max(ratio, 0.02) ** (count / (count + _TRUST)))


def _typical_frames(seen: np.ndarray) -> slice:
    """All frames or, of a large window, the run whose frames are observed most like them all."""
    counts, total = seen.sum(tuple(range(seen.ndim - 2))), seen.shape[-1]
    length = max(total * _ENOUGH // int(counts.sum()), _FEWEST_FRAMES)
    if length >= total or holdouts.is_fixed(seen):
        return slice(None)
    runs, levels = sliding_window_view(counts, length, 1), (0.25, 0.5, 0.75, 1)
    lags = np.abs(np.quantile(runs, levels, -1) - np.quantile(counts, levels, -1)[..., None])
    misfits = (lags.mean(0) / np.maximum(counts.mean(1, keepdims=True), 1)).max(0)
    first = int(misfits.argmin())
    return slice(first, first + length) if misfits[first] < _UNLIKE else slice(None)


def calibrate(
    posterior: Posterior, field: np.ndarray, wanted: np.ndarray, domain: np.ndarray, seed: int
) -> Spread:
    """The error bars for `wanted` times, where `field` has the frames at `posterior.times`."""
    seen, times = ~np.isnan(field), posterior.times
    between = not np.isin(wanted, times).all() and len(times) > 2
    gaps = holdouts.gap_lengths(times, wanted) if between else None
    random, spread = np.random.default_rng([seed, 3]), _spread(posterior, seen)
    frames = _typical_frames(seen)
    trials = like_the_gaps(seen[..., frames], domain, gaps, seed)
    parts = [_check(posterior, field, frames, each, random) for each in trials]
    if not parts:
        return spread
    checks = _Checks(*map(np.concatenate, zip(*parts, strict=True)))
    scales = np.ones((3, field.shape[-2]), field.dtype)
    for channel, own in enumerate(scales.T):
        chosen = checks.channel == channel
        for known in (0, 1):
            alike = chosen & ~checks.empty & (checks.known == known)
            own[known] = covering_scale(checks.needed, checks.space, checks.node, alike)
        rest = checks.needed - own[1] * checks.space
        between = chosen & checks.empty & checks.known
        own[2] = covering_scale(rest, checks.time, checks.frame, between)
    return dataclasses.replace(spread, scales=scales)
