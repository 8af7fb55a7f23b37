"""Tables that name the variable or its units in each row, as one column for each variable."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from physftm_jax.errors import InputError
from physftm_jax.io.csv.numbers import NumberParser, mask_markers
from physftm_jax.io.csv.raw_table import check_variable_count
from physftm_jax.io.csv.undeclared_markers import find_undeclared_markers
from physftm_jax.io.limits import check_memory
from physftm_jax.io.units import get_conversion


def find_long_form_columns(
    columns: Mapping[str, pd.Series], column_types: Mapping[str, str]
) -> dict[str, str]:
    """Return the columns for `value`, `variable`, `unit` and `error`, or {} for another form."""
    names = {column_types.get(name, ""): name for name in reversed(list(columns))}
    if "unit" in names and "value" not in names:
        preceding_names = list(columns)[: list(columns).index(names["unit"])]
        numeric_names = [name for name in preceding_names if columns[name].dtype.kind == "f"]
        if numeric_names and column_types.get(numeric_names[-1]) == "":
            names["value"] = numeric_names[-1]
    if "value" not in names or not {"variable", "unit"} & names.keys():
        return {}
    return {key: names[key] for key in ("variable", "value", "unit", "error") if key in names}


def pivot_variables(
    parser: NumberParser,
    names: Mapping[str, str],
    columns: dict[str, pd.Series],
    attrs: dict[str, dict[str, Any]],
) -> None:
    """Replace the long-form columns `names` in `columns` and `attrs` by one for each variable."""
    table, value_attrs = parser.table, attrs[names["value"]]
    for name in filter(None, map(names.get, ("value", "error"))):
        if "problem" in attrs[name] or columns[name].dtype.kind != "f":
            message = f"{name} is text in {table.label}; give numbers."
            raise InputError(attrs[name].get("problem", message))
    parts = {key: columns.pop(name) for key, name in names.items()}
    index = parts["value"].index
    row_names = parts.get("variable", pd.Series(names["value"], index)).str.strip()
    row_units = parts.get("unit", pd.Series(value_attrs.get("units", ""), index))
    groups = row_names[row_names != ""].groupby(row_names.str.casefold(), sort=True)
    check_variable_count(table.label, groups.ngroups)
    check_memory(32 * groups.ngroups * len(index), f"Reading {table.label}", "split it by variable")
    unconverted_values = {}
    for _, spellings in groups:
        name, rows = min(spellings), spellings.index
        if name in columns:
            raise InputError(f"{table.label} has both a column and rows for {name}; rename one.")
        values = parts["value"][rows]
        unconverted_values[name] = values = mask_markers(values, parser.get_markers(name))
        # A row without a value often has no units either.
        source_units = row_units[rows].where(values.notna() | values.isna().all())
        target_units = max(source_units.dropna())
        conversions = {
            units: get_conversion(name, units, target_units)
            for units in source_units.dropna().unique()
        }
        scale, offset = np.array(source_units.fillna(target_units).map(conversions).tolist()).T
        columns[name] = (values * scale + offset).reindex(index)
        attrs[name] = {"units": target_units} if target_units else {}
        if "error" in parts:
            columns[f"{name}_std"] = (parts["error"][rows] * scale).reindex(index)
            attrs[f"{name}_std"] = {}
    errors = find_undeclared_markers(table, unconverted_values, parser.read_options)
    for name, error in errors.items():
        attrs[name]["problem"] = str(error)
