"""Time coordinates: finding them, decoding them, and counting elapsed time."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.names import TYPE_KEY, is_index_coordinate, normalize_name
from physftm_jax.io.units import get_units

_DATE_FIELDS = ("year", "month", "day", "hour", "minute", "second", "microsecond")


def is_date_array(values: np.ndarray) -> bool:
    """Return whether `values` are NumPy dates or durations, or cftime dates."""
    return values.dtype.kind in "Mm" or (values.size > 0 and hasattr(values.flat[0], "calendar"))


def is_date_variable(variable: xr.DataArray | xr.Variable) -> bool:
    """Return whether `variable` holds dates, or numbers that count from a date."""
    if variable.dtype.kind == "O":
        return is_date_array(variable.values)
    return variable.dtype.kind == "M" or " since " in get_units(variable)


def _is_time(coordinate: xr.DataArray) -> bool:
    if TYPE_KEY in coordinate.encoding:
        return coordinate.encoding[TYPE_KEY] == "time"
    attrs = coordinate.attrs
    labels = map(normalize_name, (attrs.get("axis"), attrs.get("standard_name"), coordinate.name))
    is_named = any(x == "t" or x.startswith("time") or x.endswith("time") for x in labels)
    is_named = is_named or (normalize_name(coordinate.name) == "date" and coordinate.ndim > 0)
    return is_named or coordinate.dtype.kind == "m" or is_date_variable(coordinate)


def get_time_coordinate(dataset: xr.Dataset, dim: Hashable) -> xr.DataArray:
    """Return the coordinate of `dim` or, where that is an index or a label, the dates along it."""
    coordinate = dataset[dim]
    if coordinate.encoding.get(TYPE_KEY) == "label" or is_index_coordinate(coordinate):
        for name in dataset.coords:
            variable = dataset.variables[name]
            is_label = variable.encoding.get(TYPE_KEY) == "label"
            if variable.dims == (dim,) and is_date_variable(variable) and not is_label:
                return dataset[name]
    return coordinate


def find_time_dim(dataset: xr.Dataset, dims: Iterable[Hashable]) -> str | None:
    """Return the one of `dims` that is time, if any is. They may include scalar variables."""
    candidates = [str(dim) for dim in dims if _is_time(get_time_coordinate(dataset, dim))]
    long_dims = [dim for dim in candidates if dataset[dim].size > 1]
    long_dims = [dim for dim in long_dims if _is_time(dataset[dim])] or long_dims
    if len(long_dims) > 1:
        long_dims.sort(key=lambda dim: not is_date_variable(dataset[dim]))
        raise InputError(
            f"The dimensions {' and '.join(long_dims)} both look like time; select one value of "
            f"either, or give --columns=time={long_dims[0]},trajectory={long_dims[1]} for "
            "separate runs."
        )
    return next(iter(long_dims or candidates), None)


def get_timestamps(dataset: xr.Dataset, dim: str) -> np.ndarray:
    """Return the times along `dim`.

    float32 rounds dates by minutes, so whole hours or tens of minutes are returned where they
    would be stored as the same numbers.
    """
    times = get_time_coordinate(dataset, dim)
    if times.encoding.get("dtype") != np.float32 or not is_date_variable(times) or get_units(times):
        return times.values

    def encode(dates: np.ndarray) -> np.ndarray:
        variable = xr.Variable(dim, dates, encoding=times.encoding)
        return xr.coders.CFDatetimeCoder().encode(variable).values.astype(np.float32)

    for step in ("h", "10min"):
        rounded = times.dt.round(step).values
        if (encode(rounded) == encode(times.values)).all():
            return rounded
    return times.values


def compute_elapsed_time(times: np.ndarray, origin: Any) -> np.ndarray:
    """Return `times` minus `origin` in float64: seconds for dates, else the times' own units."""
    if times.dtype.kind in "US" or isinstance(times.flat[0], str):
        raise InputError(
            f"The times are text, such as {times[0]}; convert them to dates or numbers."
        )
    try:
        if is_date_array(times):
            elapsed = (times - origin).astype("timedelta64[us]") / np.timedelta64(1, "s")
        elif not is_date_array(np.asarray(origin)):
            elapsed = times.astype(np.float64) - np.float64(origin)
        else:
            raise TypeError
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The time {times[0]} cannot be counted from {origin}; give all times as numbers, or "
            "all as dates of one calendar."
        ) from error
    if not np.isfinite(elapsed).all():
        raise InputError("Some times are missing; drop those frames.")
    return elapsed


def convert_calendar(origin: Any, dates: np.ndarray) -> np.ndarray:
    """Return the same-named `dates` in the calendar of `origin`, with None or NaT if it
    has none."""
    calendars = {getattr(date, "calendar", "") for date in (origin, dates[0])}
    if len(calendars) == 1 or not (is_date_array(dates) and is_date_array(np.asarray(origin))):
        return dates
    is_cftime = hasattr(origin, "calendar")

    def convert_date(date: Any) -> Any:
        fields = {name: getattr(date, name) for name in _DATE_FIELDS}
        with suppress(ValueError):
            return origin.replace(**fields) if is_cftime else datetime(**fields)

    distinct, index = np.unique(dates, return_inverse=True)
    distinct = distinct.astype("M8[us]").astype(object) if dates.dtype.kind == "M" else distinct
    return np.array(list(map(convert_date, distinct)), object if is_cftime else "M8[us]")[index]


def _decode_dataset(dataset: xr.Dataset, use_cftime: bool | None) -> xr.Dataset:
    coder, decoded = xr.coders.CFDatetimeCoder(use_cftime=use_cftime), {}
    for name, variable in dataset.variables.items():
        if " since " not in str(variable.attrs.get("units")) or variable.dtype.kind not in "iuf":
            continue
        # Times that no calendar can date, such as `months since`, stay numbers.
        with suppress(ValueError):
            decoded[name] = coder.decode(variable, name)
            if (bounds_name := variable.attrs.get("bounds")) in dataset.variables:
                bounds = dataset.variables[bounds_name].copy(deep=False)
                inherited = {"units", "calendar"} & variable.attrs.keys()
                bounds.attrs = {key: variable.attrs[key] for key in inherited} | bounds.attrs
                decoded[bounds_name] = coder.decode(bounds, bounds_name)
    return dataset.assign(decoded)


def decode_times(datasets: Sequence[xr.Dataset]) -> list[xr.Dataset]:
    """Return `datasets` with their CF times as dates, all of NumPy or all of cftime."""
    decoded = [_decode_dataset(dataset, None) for dataset in datasets]
    variables = (variable for dataset in decoded for variable in dataset.variables.values())
    kinds = {variable.dtype.kind for variable in variables if "units" in variable.encoding}
    if len(datasets) > 1 and kinds >= {"M", "O"}:
        return [_decode_dataset(dataset, True) for dataset in datasets]
    return decoded


def restore_stored_times(
    dataset: xr.Dataset, raw_parts: Sequence[xr.Dataset], decoded_parts: Sequence[xr.Dataset]
) -> xr.Dataset:
    """Return the dates of `dataset` as the numbers that its files store, which encoding them again
    would round. `decoded_parts` are `raw_parts` after `decode_times`.

    A variable is left out unless all files store it in the same units and type.
    """
    restored = {}
    for name, variable in dataset.variables.items():
        pairs = [
            (raw.variables[name], decoded.variables[name])
            for raw, decoded in zip(raw_parts, decoded_parts, strict=True)
            if "units" in variable.encoding and name in raw.variables
        ]
        if len({(dates.encoding.get("units"), raw.dtype) for raw, dates in pairs}) != 1:
            continue
        numbers, dates = (
            np.concatenate([part.values.ravel() for part in parts])
            for parts in zip(*pairs, strict=True)
        )
        is_first = ~pd.Index(dates).duplicated()
        index = pd.Index(dates[is_first]).get_indexer(variable.values.ravel())
        if (index >= 0).all():
            values, raw = numbers[is_first][index].reshape(variable.shape), pairs[0][0]
            restored[name] = xr.Variable(variable.dims, values, raw.attrs, raw.encoding)
    return xr.Dataset(restored)
