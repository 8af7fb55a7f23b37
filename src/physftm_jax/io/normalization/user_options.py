"""Applying `--columns`, `--units` and `--missing` to a dataset."""

import numpy as np
import xarray as xr

from physftm_jax.io.cf.coordinates import TRAJECTORY_DIM
from physftm_jax.io.cf.geometries import find_variable_types, is_table
from physftm_jax.io.cf.names import DIRECTIONS, classify_name, find_name, set_variable_types
from physftm_jax.io.cf.values import MARKERS_KEY
from physftm_jax.io.normalization.context import Context
from physftm_jax.io.options import resolve_column_names
from physftm_jax.io.units import get_units

_COORDINATE_TYPES = ("time", *DIRECTIONS)
# The attributes by which a variable declares itself a coordinate.
_COORDINATE_ATTRIBUTES = ("axis", "positive", "standard_name", "_CoordinateAxisType")


def apply_columns(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Rename and drop the variables that `--columns` names. A table's reader has done so.

    A dimension keeps its name, so that the output matches the input, and only takes the new type.
    """
    columns = context.read_options.columns
    if not columns or is_table(dataset):
        return dataset
    types = find_variable_types(dataset)
    new_names = resolve_column_names({*dataset.variables, *dataset.dims}, context.read_options)
    for old_name, new_name in new_names.items():
        if new_name is None:
            if old_name in dataset.dims and columns.get(find_name(old_name, columns)) != "none":
                _set_dim_type(dataset, old_name, "label")
            else:
                dataset = dataset.drop_vars([old_name], errors="ignore")
    for old_name, new_name in new_names.items():
        new_type = "trajectory" if new_name == TRAJECTORY_DIM else classify_name(new_name)
        if new_name is None or (old_name in dataset.dims and not new_type):
            continue
        if new_type in _COORDINATE_TYPES:
            rivals = [name for name in dataset.variables if types.get(name) == new_type]
            set_variable_types(dataset, rivals, "label")
        if old_name in dataset.dims:
            _set_dim_type(dataset, old_name, new_type)
            continue
        dataset = dataset.rename_vars({old_name: new_name})
        if new_type in _COORDINATE_TYPES:
            set_variable_types(dataset, [new_name], new_type)
            dataset = dataset.set_coords(new_name)
        elif types[old_name] in _COORDINATE_TYPES:
            attrs = dataset.variables[new_name].attrs
            for key in set(_COORDINATE_ATTRIBUTES) & attrs.keys():
                del attrs[key]
            dataset = dataset.reset_coords(dataset.coords.keys() & {new_name})
    return dataset


def _set_dim_type(dataset: xr.Dataset, dim: str, variable_type: str) -> None:
    if dim not in dataset.variables:
        dataset.coords[dim] = np.arange(dataset.sizes[dim])
    set_variable_types(dataset, [dim], variable_type)


def apply_units_and_markers(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Record the units of variables that declare none, and each variable's markers of gaps."""
    read_options = context.read_options
    for name, variable in dataset.variables.items():
        if not get_units(variable) and (key := find_name(str(name), read_options.units)):
            variable.attrs["units"] = read_options.units[key]
        if name not in dataset.dims and (markers := read_options.get_missing_markers(name)):
            variable.encoding[MARKERS_KEY] = markers
    return dataset
