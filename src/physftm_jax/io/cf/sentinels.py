"""Sentinel values: numbers such as -999 that mark missing data without being declared."""

import numpy as np

_NINES = [10**digits - 10.0**-decimals for digits in range(2, 8) for decimals in range(4)]
_MAGNITUDES = [*_NINES, 9.99e8, 9.99e9, 1e10, 32767]
_SENTINEL_VALUES = np.array(
    [*_MAGNITUDES, *np.negative(_MAGNITUDES), -8888, -88888, -7777, -32768, 65535]
)
# Data can be such round numbers too, so these count only if they dwarf all the other values.
_ROUND_MAGNITUDES = [m * 10.0**e for m in (1, 9.9, 9.99, 9.999) for e in range(3, 20)]
_ROUND_VALUES = np.array(
    [*(m for m in _ROUND_MAGNITUDES if m not in (1e3, 1e4, 1e5)), *np.negative(_ROUND_MAGNITUDES)]
)
_MIN_ROUND_RATIO, _MIN_ROUND_VALUE_IF_CONSTANT = 20, 1e9
_MIN_HUGE_VALUE = 1e20
_MAX_PASS_COUNT = 6
# The gap between a sentinel and the other values, in multiples of their range. It can be smaller
# if they have enough distinct values to show that range, and smaller again if the sentinel repeats.
_MIN_GAP, _MIN_GAP_IF_SAMPLED, _MIN_GAP_IF_REPEATED = 2.0, 1.5, 0.5
_MIN_DISTINCT_COUNT = 10
_SAMPLE_SIZE = 4096


def _is_sentinel(values: np.ndarray) -> np.ndarray:
    # Packing and float32 round a sentinel by up to a few units in its last place.
    matches = np.isclose(values[..., None], _SENTINEL_VALUES, 3e-7, 0)
    return matches.any(-1) | (np.abs(values) >= _MIN_HUGE_VALUE)


def get_extremes(values: np.ndarray) -> np.ndarray:
    """Return the minimum and the maximum of `values`, ignoring NaN."""
    if not values.size:
        return np.zeros(2)
    return np.array([np.fmin.reduce(values, None), np.fmax.reduce(values, None)], float)


def _find_round_sentinel(values: np.ndarray, extremes: np.ndarray) -> float | None:
    candidates = extremes[np.isclose(extremes[:, None], _ROUND_VALUES, 3e-7, 0).any(-1)]
    if not candidates.size:
        return None
    for excluded in (candidates[:1], candidates[-1:], candidates):
        others = values[~np.isin(values, excluded) & ~np.isnan(values)]
        (low, high), magnitude = get_extremes(others), np.abs(excluded).min()
        # A constant, such as the 0 around a point source, says little about the scale.
        has_scale = high > low or (others.size and magnitude >= _MIN_ROUND_VALUE_IF_CONSTANT)
        if has_scale and magnitude > _MIN_ROUND_RATIO * max(abs(low), abs(high)):
            return float(excluded[0])
    return None


def find_sentinel(values: np.ndarray, extremes: np.ndarray | None = None) -> float | None:
    """Return a customary sentinel among `values` that lies far from all the others, or None.

    `values` are floats of any shape, with NaN for missing data. A sentinel is an extreme, so
    ordinary data cost only `get_extremes`, which a caller that has it passes as `extremes`.
    """
    counts: dict[float, int] = {}
    extremes = get_extremes(values) if extremes is None else extremes
    if (sentinel := _find_round_sentinel(values, extremes)) is not None:
        return sentinel
    for _ in range(_MAX_PASS_COUNT):
        if not (candidates := extremes[_is_sentinel(extremes)].tolist()):
            break
        for candidate in dict.fromkeys(candidates):
            counts[candidate] = int(np.count_nonzero(is_candidate := values == candidate))
            values = values[~is_candidate & ~np.isnan(values)]
        extremes = get_extremes(values)
    if not counts:
        return None
    low, high = extremes.tolist()
    is_sampled = len(np.unique(values[:: values.size // _SAMPLE_SIZE + 1])) >= _MIN_DISTINCT_COUNT
    for candidate, count in counts.items():
        min_gap = _MIN_GAP_IF_REPEATED if count > 1 else _MIN_GAP_IF_SAMPLED
        margin = (min_gap if is_sampled else _MIN_GAP) * (high - low or abs(high))
        if np.isfinite(candidate) and not low - margin <= candidate <= high + margin:
            return candidate
    return None
