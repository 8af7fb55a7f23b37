"""A table of observations, long or wide, as a dataset with a `row` for each position and time."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.names import DIRECTIONS, classify_variables, find_name, normalize_name
from physftm_jax.io.csv.layouts import normalize_layout
from physftm_jax.io.csv.loading import load_table
from physftm_jax.io.csv.long_form import find_long_form_columns, pivot_variables
from physftm_jax.io.csv.numbers import NumberParser
from physftm_jax.io.csv.raw_table import check_variable_count
from physftm_jax.io.csv.time_columns import check_distinct_times, choose_time_columns, is_date_name
from physftm_jax.io.csv.time_names import find_time_parts
from physftm_jax.io.csv.timestamps import TimestampParser, Timestamps
from physftm_jax.io.csv.undeclared_markers import find_undeclared_markers
from physftm_jax.io.options import ReadOptions
from physftm_jax.io.quality_control import is_flag

ROW_DIM = "row"
_TEXT_TYPES = ("station", "label", "variable", "unit", "time")
_NEGATIVE_HEMISPHERE_PATTERN = r"(?i)(?<![a-z])([ws]|west|south|deg[ws])(?![a-z])"


def open_table(source: Path | pd.DataFrame, read_options: ReadOptions) -> xr.Dataset:
    """Return the table's columns along `ROW_DIM`.

    A column that can't be used has the attribute `problem`, the message to raise if it is needed.
    The encoding holds the table's `label` and its `columns`. A DataFrame's float32 values stay so.
    """
    table = normalize_layout(load_table(source, read_options), read_options)
    check_variable_count(table.label, table.cells.shape[1])
    parser = NumberParser(table, read_options)
    units = {
        name: table.units.get(name)
        or read_options.units.get(find_name(name, read_options.units), "")
        for name in table.cells
    }
    attrs: dict[str, dict[str, Any]] = {
        name: {"units": units[name]} if units[name] else {} for name in units
    }
    column_types = {str(name): value for name, value in classify_variables(attrs).items()}
    positions = _parse_positions(parser, column_types, units)
    timestamps = _parse_timestamps(parser, column_types, units, positions)

    columns: dict[str, pd.Series] = {}
    time_names = timestamps.names if timestamps else []
    for name, cells in table.cells.drop(columns=time_names).items():
        if name in positions:
            columns[name] = positions[name]
        else:
            columns[name] = _parse_column(parser, cells, column_types[name], attrs[name])
    if timestamps:
        is_whole = column_types[time_names[0]] == "time" and not is_date_name(time_names[0])
        time_name = time_names[0] if is_whole or len(time_names) == 1 else "time"
        for name in [time_name, *_find_redundant_parts(columns, timestamps.values)]:
            columns.pop(name, None)
        columns = {time_name: timestamps.values} | columns
        attrs[time_name] = {"axis": "T"} | ({"units": timestamps.units} if timestamps.units else {})

    long_form_names = find_long_form_columns(columns, column_types)
    variables = {
        name: values
        for name, values in columns.items()
        if values.dtype.kind == "f"
        and name not in (*positions, long_form_names.get("value"), table.validity_column)
        and "axis" not in attrs[name]
    }
    if table.validity_column:
        _declare_validity(table.validity_column, columns, variables, attrs)
    for name, error in find_undeclared_markers(table, variables, read_options).items():
        attrs[name]["problem"] = str(error)
    for name in variables.keys() & set(table.cells.select_dtypes(np.float32)):
        columns[name] = columns[name].astype(np.float32)
    if long_form_names:
        pivot_variables(parser, long_form_names, columns, attrs)
    dataset = xr.Dataset(
        {name: (ROW_DIM, _to_array(columns[name]), attrs[name]) for name in columns}
    )
    dataset.encoding = {"label": table.label, "columns": list(table.cells)}
    return dataset


def _to_array(column: pd.Series) -> np.ndarray:
    return column.to_numpy(None if column.dtype.kind in "fM" else object)


def _convert_to_text(cells: pd.Series) -> pd.Series:
    return cells.astype(object).where(cells.notna(), "").astype(str)


def _parse_column(
    parser: NumberParser, cells: pd.Series, column_type: str, attrs: dict[str, Any]
) -> pd.Series:
    """Return the column as floats or as text, and put any `problem` in its `attrs`."""
    if normalize_name(cells.name) == "mask":
        booleans = cells.astype(str).str.lower().map({"true": "1", "false": "0"})
        cells = cells if booleans.isna().all() else booleans
    elif column_type in _TEXT_TYPES or is_flag(cells.name, attrs):
        return _convert_to_text(cells)
    # Whole numbers that are too long for a float are identifiers.
    if any(isinstance(cell, str) and len(cell) > 15 and cell.isdigit() for cell in cells.iloc[:20]):
        return _convert_to_text(cells)
    try:
        values = parser.parse_numbers(cells)
    except InputError as error:
        attrs["problem"], values = str(error), None
    return _convert_to_text(cells) if values is None else values


def _parse_positions(
    parser: NumberParser, column_types: Mapping[str, str], units: Mapping[str, str]
) -> dict[str, pd.Series]:
    table, positions = parser.table, {}
    for name in [name for name in column_types if column_types[name] in DIRECTIONS]:
        cells, is_angle = table.cells[name], column_types[name] in ("lon", "lat")
        if (values := parser.parse_numbers(cells, is_angle)) is None:
            row = parser.drop_missing(cells).index[0]
            raise table.make_error(row, f"{name} is {cells[row]!r}; give a number.")
        if is_angle and not (values < 0).any():
            next_cells = table.cells.iloc[:, table.cells.columns.get_loc(name) + 1 :].iloc[:, :1]
            hemispheres = "NS" if column_types[name] == "lat" else "EW"
            values = values * _get_signs(f"{name} {units[name]}", next_cells, hemispheres)
        positions[name] = values
    # A station may well lie at 99°W, and one of a few probes at x = 99.
    candidates = {
        name: values
        for name, values in positions.items()
        if values.abs().max() > 360 or values.nunique() > (1 if values.min() <= -99 else 10)
    }
    for error in find_undeclared_markers(table, candidates, parser.read_options).values():
        raise error
    return positions


def _get_signs(title: str, next_cells: pd.DataFrame, hemispheres: str) -> pd.Series | int:
    """Return -1 where the `title` or the next column puts an angle in `hemispheres[1]`, else 1."""
    for _, letters in next_cells.fillna("").items():
        if letters.isin(list(hemispheres)).any() and letters.isin(["", *hemispheres]).all():
            return 1 - 2 * (letters == hemispheres[1])
    return -1 if re.search(_NEGATIVE_HEMISPHERE_PATTERN, title) else 1


def _parse_timestamps(
    parser: NumberParser,
    column_types: Mapping[str, str],
    units: Mapping[str, str],
    positions: Mapping[str, pd.Series],
) -> Timestamps | None:
    cells, timestamps = parser.table.cells, None
    keys = pd.DataFrame(positions, cells.index)
    if time_columns := choose_time_columns(parser, column_types, units):
        # A row without a position is dropped later, whatever its other cells hold.
        rows = keys.dropna(how="all").index if positions else cells.index
        timestamps = TimestampParser(parser, time_columns, units).parse(rows)
        timestamps = timestamps._replace(values=timestamps.values.reindex(cells.index))
        keys[timestamps.names[0]] = timestamps.values
    if positions:
        variable_names = [name for name in column_types if column_types[name] == "variable"]
        keys = pd.concat([keys, cells[variable_names]], axis=1)
        check_distinct_times(
            parser, column_types, units, timestamps.names if timestamps else [], keys
        )
    return timestamps


def _find_redundant_parts(columns: Mapping[str, pd.Series], times: pd.Series) -> list[str]:
    """Return the columns such as `yr` and `mo` that repeat a component of `times`."""
    if times.dtype.kind != "M":
        return []
    names = []
    for part, name in find_time_parts(columns, {"date": ""}).items():
        component = (
            getattr(times.dt, "dayofyear" if part == "doy" else part, None) if name else None
        )
        if component is not None and columns[name].dtype.kind == "f":
            differences = (columns[name] - component).dropna()
            names += (
                [name] if (differences % (100 if part == "year" else np.inf) == 0).all() else []
            )
    return names


def _declare_validity(
    flag_name: str,
    columns: Mapping[str, pd.Series],
    variables: dict[str, pd.Series],
    attrs: Mapping[str, dict[str, Any]],
) -> None:
    """Make column `flag_name` a CF flag of the `variables`, and mask their invalid rows."""
    flags = columns[flag_name]
    if flags.dtype.kind != "f" or (flags % 1 > 0).any():
        return
    codes = np.unique(flags.dropna())
    meanings = " ".join("valid" if code > 0 else "invalid" for code in codes)
    attrs[flag_name].update(flag_values=codes, flag_meanings=meanings)
    for name, values in variables.items():
        attrs[name]["ancillary_variables"] = flag_name
        variables[name] = values.mask(flags <= 0)
