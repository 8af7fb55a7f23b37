"""Times that an array file stores as text, as separate date components, or in an attribute."""

import re
from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.geometries import find_variable_types, is_table
from physftm_jax.io.cf.names import TYPE_KEY, get_variable_type, normalize_name, set_variable_types
from physftm_jax.io.cf.times import is_date_variable
from physftm_jax.io.csv.reader import open_table
from physftm_jax.io.normalization.context import STORED_KEY, Context, get_label
from physftm_jax.io.options import ReadOptions
from physftm_jax.io.units import get_units

# The units of CDO's absolute time axis, whose value 20200131.5 is noon of that day.
_ABSOLUTE_UNITS = "day as %Y%m%d.%f"
_COMPACT_PATTERN = r"(19|20)\d\d(0[1-9]|1[012])((0[1-9]|[12]\d|3[01])([012]\d([0-5]\d){0,2})?)?"


def _is_text(variable: xr.Variable) -> bool:
    return variable.dtype.kind in "SU" or (
        variable.dtype.kind == "O" and not is_date_variable(variable)
    )


def _is_date_text(name: Hashable, variable: xr.Variable) -> bool:
    """Return whether `variable` is such as WRF's `Times` or MPAS's `xtime`."""
    if not (
        re.search("time|date", normalize_name(name)) and variable.ndim == 1 and _is_text(variable)
    ):
        return False
    return bool(variable.size and re.match(r"(b')?\d{4}-\d\d-\d\d", str(variable.values[0])))


def _clean_text(column: pd.Series) -> pd.Series:
    """Return dates such as WRF's `2020-01-31_06:00:00` and `2020 01 31 06:00` as tables
    have them."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    text = column.map(
        lambda cell: cell.decode(errors="replace") if isinstance(cell, bytes) else cell
    )
    text = text.fillna("").astype(str).str.strip(" \0")
    text = text.str.replace(r"^(\d{4}) (\d\d?) (\d\d?)\b", r"\1-\2-\3", regex=True)
    return text.str.replace(r"(?<=\d)_(?=\d)", " ", regex=True)


def _parse_dates(columns: Mapping[str, np.ndarray], context: Context) -> np.ndarray:
    """Return the times that a table with these `columns` has."""
    read_options = context.read_options
    table = open_table(
        pd.DataFrame(columns).apply(_clean_text),
        ReadOptions(date_order=read_options.date_order, timezone=read_options.timezone),
    )
    return next(array.values for array in table.values() if array.attrs.get("axis") == "T")


def _find_time_components(dataset: xr.Dataset) -> list[Hashable]:
    """Return the variables that together spell the time, or none if it is stored as a number."""
    variables, types = dataset.variables, find_variable_types(dataset)
    names = [
        name
        for name, variable in variables.items()
        if types[name] in ("time", "part") or _is_date_text(name, variable)
    ]
    dated = [name for name in names if is_date_variable(variables[name])]
    # float32 cannot tell close times apart, so text that repeats them is preferred.
    if any(variables[name].encoding.get("dtype") != np.float32 for name in dated):
        return []
    names = [name for name in names if name not in dated]
    max_size = max((variables[name].size for name in names + dated), default=0)
    texts = [
        name for name in names if _is_text(variables[name]) and variables[name].size == max_size
    ]
    if texts:
        dims = variables[texts[0]].dims
        return [n for n in names if variables[n].dims == dims and (n in texts or n not in dims)]
    parts = [name for name in names if types[name] == "part" and variables[name].size == max_size]
    has_date = {"year", "month"} <= set(map(normalize_name, parts)) and not dated
    return parts if has_date and len({variables[name].dims for name in parts}) == 1 else []


def _is_compact_date(variable: xr.Variable) -> bool:
    """Return whether `variable` holds numbers without units such as 202001, 20200131 or
    2020013118."""
    is_unitless = re.fullmatch("1|[ymdh]{6,}|", normalize_name(get_units(variable)))
    if variable.dtype.kind not in "iuf" or not is_unitless or not variable.size:
        return False
    texts = (f"{value:.15g}" for value in variable.values.flat)
    return all(re.fullmatch(_COMPACT_PATTERN, text) for text in texts)


def _parse_numeric_dates(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Replace, in place, the numbers whose digits spell a date."""
    for name, variable in list(dataset.variables.items()):
        if (
            name in dataset.dims
            and get_variable_type(name, variable) == "time"
            and _is_compact_date(variable)
        ):
            values = _parse_dates({"time": variable.values.astype(np.int64).astype(str)}, context)
            dataset.coords[name] = xr.Variable(variable.dims, values, {}, {STORED_KEY: variable})
        elif get_units(variable) == _ABSOLUTE_UNITS:
            fractions, days = np.modf(variable.values.ravel())
            dates = pd.to_datetime(days.astype(int).astype(str), format="%Y%m%d", errors="coerce")
            dates += pd.to_timedelta(np.round(86400 * fractions), "s")
            values = dates.to_numpy().reshape(variable.shape)
            dataset.coords[name] = xr.Variable(variable.dims, values, {}, {STORED_KEY: variable})
    return dataset


def parse_text_times(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Add a coordinate of dates for times that are text, or a year, a month and so on."""
    if is_table(dataset) or not (
        names := _find_time_components(_parse_numeric_dates(dataset, context))
    ):
        return dataset
    first, types = dataset.variables[names[0]], find_variable_types(dataset)
    columns = {
        str(n) if types[n] in ("time", "part") else "time": dataset.variables[n].values.ravel()
        for n in names
    }
    try:
        dates = _parse_dates(columns, context).reshape(first.shape)
    except InputError as error:
        # A single text, such as a date of creation, need not be the time of the data.
        if first.size == 1 and names[0] not in dataset.dims:
            return dataset
        reason = re.sub(r"^.*?line \S+: ", "", str(error))
        raise InputError(f"In {names[0]} of {get_label(dataset)}, {reason}") from error

    set_variable_types(dataset, [n for n in types if types[n] == "time" or n in names], "label")
    name = names[0] if _is_text(first) or "time" in dataset.variables else "time"
    encoding = {TYPE_KEY: "time"} | (
        {STORED_KEY: first} if name in dataset.dims and name == names[0] else {}
    )
    return dataset.assign_coords({name: xr.Variable(first.dims, dates, {}, encoding)})
