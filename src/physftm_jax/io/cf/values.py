"""Which stored values are measurements. xarray applies neither valid ranges nor default fills."""

from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.flags import FLAG_ATTRIBUTES, has_embedded_codes, read_flag_codes
from physftm_jax.io.cf.names import TYPE_KEY
from physftm_jax.io.cf.sentinels import find_sentinel, get_extremes

RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
# The encoding key under which normalisation records a variable's markers from `--missing`.
MARKERS_KEY = "missing_markers"

# netCDF leaves a default fill in cells that were never written. These are the last values before
# it that rounding to float32 keeps apart from it, with the side that they bound.
MAX_FLOAT_VALUE = 9.9e36
_INTEGER_LIMITS = {
    "i2": (-(2**15) + 2, -1),
    "i4": (-(2**31) + 2**10, -1),
    "i8": (-(2**62), -1),
    "u2": (2**16 - 2, 1),
    "u4": (2**32 - 2**11, 1),
    "u8": (2**63, 1),
}
# The encoding key under which decoded values keep the scale and offset that they were stored with.
_PACKING_KEY = "stored_packing"
_PACKED_SENTINELS = (999, 9999, 32767, 32768, 65535, 99999, 999999)
_CHUNK_VALUE_COUNT = 2**22
# 0 is a sentinel if this many other values lie this many of their ranges away from it.
_MIN_NONZERO_COUNT, _MIN_ZERO_DISTANCE = 50, 3


def _get_packing(source: xr.DataArray) -> tuple[float, float]:
    encoding = source.encoding
    return float(encoding.get("scale_factor", 1)), float(encoding.get("add_offset", 0))


def _is_unsigned(source: xr.DataArray) -> bool:
    return str(source.encoding.get("_Unsigned")).lower() == "true"


def get_valid_bounds(source: xr.DataArray) -> tuple[float, float]:
    """Return the decoded values outside of which a cell of `source` is missing."""
    attrs, encoding = source.attrs, source.encoding
    stored_dtype = np.dtype(encoding.get("dtype", source.dtype))
    scale, offset = _get_packing(source)
    valid_range = attrs.get("valid_range", (attrs.get("valid_min"), attrs.get("valid_max")))
    valid_range = valid_range if np.ndim(valid_range) else ()
    limits = [*zip(valid_range, (-1, 1), strict=False), (MAX_FLOAT_VALUE, 1)]
    if "dtype" in encoding and not _is_unsigned(source) and "_FillValue" not in encoding:
        limits.append(_INTEGER_LIMITS.get(stored_dtype.str[1:], (None, 1)))

    low, high = -np.inf, np.inf
    for bound, side in limits:
        dtype = np.asarray(bound).dtype
        # A bound of a short integer type is in packed units. Operations such as `where` drop the
        # packing and keep the bound, which then means nothing.
        is_packed = dtype.kind in "iu" and dtype.itemsize <= 4
        has_lost_packing = stored_dtype.kind == "f" and "dtype" not in encoding
        if dtype.kind not in "iuf" or (is_packed and has_lost_packing):
            continue
        value = float(bound)
        if dtype.kind in "iu" and stored_dtype.kind in "iu":
            value = value % 256**stored_dtype.itemsize if _is_unsigned(source) else value
            value, side = (value + side / 2) * scale + offset, side * np.sign(scale)
        elif stored_dtype.kind == "f":
            value, side = value * scale + offset, side * np.sign(scale)
        low, high = (max(low, value), high) if side < 0 else (low, min(high, value))
    return low, high


def decode_stored_values(codes: Iterable[float], source: xr.DataArray) -> list[float]:
    """Return `codes`, which are in the stored units of `source`, as its decoded values."""
    scale, offset = _get_packing(source)
    if _is_unsigned(source):
        modulus = 256 ** np.dtype(source.encoding["dtype"]).itemsize
        codes = (float(code) % modulus for code in codes)
    return [float(code) * scale + offset for code in codes]


def _get_interval(value: float, source: xr.DataArray) -> tuple[float, float]:
    tolerance = 3e-7 * (abs(value) + abs(_get_packing(source)[1]))
    return value - tolerance, value + tolerance


def match_value(values: xr.Variable, value: float, source: xr.DataArray) -> xr.Variable:
    """Return where `values` of `source` equal `value`, up to the rounding of float32."""
    start, stop = _get_interval(value, source)
    return (values >= start) & (values <= stop)


def _list_missing_values(source: xr.DataArray) -> set[float]:
    # xarray ignores a `missing_value` of another type than its variable: text, or 1e20 as a double.
    declared = np.ravel(source.encoding.get("missing_value", []))
    declared, markers = (
        pd.to_numeric(np.array(codes, object), errors="coerce").tolist()
        for codes in (declared, source.encoding.get(MARKERS_KEY, []))
    )
    if has_embedded_codes(source.name, source.attrs):
        declared += read_flag_codes(source.attrs, "flag_values").tolist()
    # A user may state a marker as it is stored or as it is decoded.
    values = [*markers, *decode_stored_values([*declared, *markers], source)]
    return {value for value in values if abs(value) < MAX_FLOAT_VALUE}


def _list_invalid_intervals(source: xr.DataArray, dtype: np.dtype) -> list[tuple[float, float]]:
    """Return the closed intervals of decoded values of `dtype` that are no measurements."""
    dtype = np.result_type(np.float32, dtype)
    max_value = float(np.finfo(dtype).max)
    low, high = (dtype.type(x) for x in np.clip(get_valid_bounds(source), -max_value, max_value))
    with np.errstate(over="ignore"):
        below, above = (
            np.nextafter(low, dtype.type(-np.inf)),
            np.nextafter(high, dtype.type(np.inf)),
        )
    intervals = [(-np.inf, float(below)), (float(above), np.inf)]
    return intervals + [_get_interval(value, source) for value in _list_missing_values(source)]


def _find_in_intervals(
    values: np.ndarray, intervals: list[tuple[float, float]]
) -> np.ndarray | None:
    """Return where `values` lie in one of `intervals`, or None if their extremes rule that out."""
    low, high = get_extremes(values)
    matches = None
    for start, stop in intervals:
        if start <= high and low <= stop:
            is_within = (values >= start) & (values <= stop)
            matches = is_within if matches is None else matches | is_within
    return matches


def _mask_intervals(values: np.ndarray, intervals: list[tuple[float, float]]) -> np.ndarray:
    is_invalid = _find_in_intervals(values, intervals)
    return values.copy() if is_invalid is None else np.where(is_invalid, np.nan, values)


def mask_invalid_values(values: xr.Variable, source: xr.DataArray) -> xr.Variable:
    """Return `values`, which come from `source`, with NaN for those that are not measurements."""
    if values.dtype.kind == "m":
        return values
    floats = values.to_base_variable().astype(np.result_type(np.float32, values.dtype), copy=False)
    intervals, data = _list_invalid_intervals(source, values.dtype), floats.data
    if floats.chunks is None:
        return floats.copy(data=_mask_intervals(data, intervals))
    # One task for each chunk: building a graph of comparisons takes longer than reading a
    # small file.
    return floats.copy(
        data=data.map_blocks(_mask_intervals, intervals, meta=np.empty(0, data.dtype))
    )


def mask_rejected_values(
    values: xr.Variable,
    source: xr.DataArray,
    rejection_masks: Iterable[xr.Variable],
    dropped_counts: Counter[str] | None = None,
) -> xr.Variable:
    """Apply `mask_invalid_values` and `rejection_masks` to floats in memory.

    `values` are copied only if some are masked. Each reason's count is added to `dropped_counts`.
    """
    reasons = [("rejected by quality flags", mask) for mask in rejection_masks]
    # A default fill or a marker is an ordinary gap, unless the file screens its values.
    is_screened = bool(reasons) or set(RANGE_ATTRIBUTES) & set(source.attrs)
    is_invalid = _find_in_intervals(values.values, _list_invalid_intervals(source, values.dtype))
    if is_invalid is not None:
        reasons.insert(0, ("outside the valid range", xr.Variable(values.dims, is_invalid)))
    for reason, mask in reasons:
        if mask.values.any():
            if dropped_counts is not None and is_screened:
                dropped_counts[reason] += int(np.count_nonzero(mask & values.notnull()))
            values = values.where(~mask)
    return values


def replace_values(source: xr.DataArray, values: xr.Variable) -> xr.Variable:
    """Return decoded, masked `values` with the metadata of `source` that still holds for them."""
    obsolete = {*RANGE_ATTRIBUTES}
    if has_embedded_codes(source.name, source.attrs):
        obsolete |= FLAG_ATTRIBUTES
    attrs = {key: value for key, value in source.attrs.items() if key not in obsolete}
    keys = {TYPE_KEY, MARKERS_KEY, _PACKING_KEY, "source"} & source.encoding.keys()
    encoding = {_PACKING_KEY: _get_packing(source)} | {key: source.encoding[key] for key in keys}
    values = values.transpose(*source.dims)
    return xr.Variable(source.dims, values.data, attrs, encoding)


def mask_invalid_variables(dataset: xr.Dataset) -> xr.Dataset:
    """Return `dataset` with invalid values as NaN, and without the attributes that marked them."""
    return dataset.assign(
        {
            name: replace_values(array, mask_invalid_values(array.variable, array))
            for name, array in dataset.data_vars.items()
            if array.dtype.kind in "iuf" and array.ndim
        }
    )


def chunk_frames(dataset: xr.Dataset, time_dim: str | None) -> xr.Dataset:
    """Return `dataset` as dask arrays of a few frames each, so that arithmetic on it stays lazy."""
    if time_dim not in dataset.dims:
        return dataset.chunk()
    max_size = max((dataset.variables[name].size for name in dataset.data_vars), default=0)
    frame_count = max(_CHUNK_VALUE_COUNT * dataset.sizes[time_dim] // max(max_size, 1), 1)
    return dataset.chunk({time_dim: frame_count})


def chunk_and_mask(dataset: xr.Dataset, time_dim: str | None) -> xr.Dataset:
    """Return `dataset` with invalid values as NaN, computed a few frames at a time when read."""
    return mask_invalid_variables(chunk_frames(dataset, time_dim))


def _is_zero_sentinel(values: np.ndarray) -> bool:
    others = values[values > 0]
    if others.size < _MIN_NONZERO_COUNT:
        return False
    return 0 < _MIN_ZERO_DISTANCE * np.ptp(others) < others.min()


def _find_packed_sentinel(
    values: np.ndarray, extremes: np.ndarray, source: xr.DataArray
) -> float | None:
    """Return a sentinel among the integers that `values` were stored as, or None."""
    scale, offset = source.encoding.get(_PACKING_KEY) or _get_packing(source)
    if (scale, offset) == (1, 0):
        return None
    if not np.isin(np.abs(np.round((extremes - offset) / scale)), _PACKED_SENTINELS).any():
        return None
    return find_sentinel(np.round((values - offset) / scale))


def allows_sentinels(source: xr.DataArray | xr.Variable) -> bool:
    """Return whether `--missing=none` says that every number of `source` is data."""
    return "none" in source.encoding.get(MARKERS_KEY, ())


def check_sentinels(values: np.ndarray, source: xr.DataArray, label: Hashable) -> None:
    """Raise `InputError` if `values` of `source`, in the file `label`, hold an undeclared fill."""
    if allows_sentinels(source):
        return
    extremes = get_extremes(values)
    sentinel = find_sentinel(values, extremes) or _find_packed_sentinel(values, extremes, source)
    if sentinel is not None or (extremes[0] == 0 and _is_zero_sentinel(values)):
        raise InputError(
            f"{source.name} is {sentinel or 0:.7g} in {label}, far from its other values; give "
            f"--missing={source.name}={sentinel or 0:.7g} if that marks a gap, or --missing=none "
            "if it was measured."
        )
