"""The nodes and frames that carry the cores when observations lie between them.

They are just fine enough that interpolating from them loses less than the noise.
"""

import math
from collections.abc import Sequence

import numpy as np

from physftm_jax.basis.taps import Taps, lagrange
from physftm_jax.inference.learned import GridPrior, LearnedModel
from physftm_jax.inference.scatter import shared_step

_MOST_NODES, _LONGEST_AXIS = 2**16, 1024
# Values in all frames together, past which there are fewer nodes.
_MOST_WORK, _FEWEST_NODES = 2**25, 2**10
# A cubic loses this times (spacing / length)⁸ of a Gaussian scale's variance.
_CUBIC_LOSS = 0.03
# The shares of the variance that interpolation may always lose, in space and in time.
_SPACE_LOSS, _TIME_LOSS = 1e-5, 1e-4
_FEW_FRAMES, _FRAMES_A_STEP = 128, 8


def choose_nodes(
    model: LearnedModel,
    frames: int,
    given: Sequence[np.ndarray] | None = None,
    used: Sequence[np.ndarray] | None = None,
) -> list[np.ndarray]:
    """Each axis's nodes. They include any that are `given`, or else those of the model's maps.

    An axis along which fewer coordinates than that are `used` has just those, and loses nothing.
    """
    covariance = model.covariance
    variances = np.square(covariance.links).sum((2, 3)).mean(1)
    allowed = max(np.min(covariance.noise) / 10, _SPACE_LOSS)
    ratios = (allowed / (_CUBIC_LOSS * variances)) ** (1 / 8)
    ratios = np.where(variances > allowed, np.minimum(ratios, 1), np.inf)
    spacings = (covariance.lengths[: len(variances)] * ratios[:, None]).min(0)
    wanted = np.clip(1 / spacings, 6, _LONGEST_AXIS)
    most = np.clip(_MOST_WORK / frames, _FEWEST_NODES, _MOST_NODES) / len(model.channels)
    wanted *= min(most / wanted.prod(), 1) ** (1 / len(wanted))
    if given is None and model.maps.features.size:
        given = [axis.unit for axis in model.axes]
    result = []
    for index, (axis, cells) in enumerate(zip(model.axes, wanted, strict=True)):
        periodic = axis.boundary == "periodic"
        ends = np.array([0.0, 1.0]) if given is None else np.sort(given[index])
        if given is not None:
            # The whole box, where the given nodes cover only a part.
            edges = [ends[0] + 1] if periodic else [min(ends[0], 0), max(ends[-1], 1)]
            ends = np.union1d(ends, [x for x in edges if np.abs(ends - x).min() > 1e-4])
        parts = np.maximum(np.round(np.diff(ends) * cells), 1).astype(int)
        # Rounded up, so that similar records share compiled code.
        parts = parts if given is not None else -(-parts // 4) * 4
        inner = map(np.linspace, ends[:-1], ends[1:], parts, [False] * len(parts))
        result.append(np.concatenate([*inner, ends[-1:][: int(not periodic)]]))
    return (
        result if used is None else [min(a, b, key=len) for a, b in zip(used, result, strict=True)]
    )


def _thinned(times: np.ndarray, gap: float) -> np.ndarray:
    """The first of the times in each stretch of `gap`, and the last before an empty one."""
    stretches = np.floor((times - times[0]) / gap + 1e-6)
    first = np.diff(stretches, prepend=-np.inf) > 0
    last = (np.diff(stretches, append=np.inf) > 1) & ~first
    return times[first | last]


def choose_frames(model: LearnedModel, times: np.ndarray) -> np.ndarray:
    """All of the times if they are few or shared, and otherwise some that bracket the rest."""
    distinct, step = np.unique(times), model.time_step or 1
    if len(distinct) <= _FEW_FRAMES or (shared_step(times) or 0) > step / 2:
        return distinct
    variances = np.square(model.covariance.links).sum((2, 3)).mean(1)
    allowed = max(np.min(model.covariance.noise) / 4, _TIME_LOSS)
    finest = min(step / _FRAMES_A_STEP, np.ptp(distinct) / _FEW_FRAMES)
    gap = 4 * step
    while gap > finest:
        midway = lagrange(np.array([0, gap]), np.array([gap / 2]), 2)
        if variances @ _missed_in_time(model, midway)[: len(variances), 0] < allowed:
            break
        gap /= math.sqrt(2)
    return _thinned(distinct, gap)


def _missed_in_time(model: LearnedModel, taps: Taps) -> np.ndarray:
    def of(term: int) -> np.ndarray:
        return taps.missed(lambda lags: model.covariance.in_time(term, lags / step, np))

    step = model.time_step or 1
    return np.stack([of(term) for term in range(len(model.covariance.paces))])


def missed_shares(grid: GridPrior, space: Sequence[Taps], time: Taps) -> np.ndarray:
    """[term, point]: the share of each term's variance that these taps lose."""
    shares = _missed_in_time(grid.model, time)
    for share, lengths in zip(shares, grid.model.covariance.lengths, strict=True):
        for taps, length in zip(space, lengths, strict=True):
            share += taps._replace(lags=taps.lags / length).missed(lambda x: np.exp(-0.5 * x**2))
    return np.minimum(shares, 1)
