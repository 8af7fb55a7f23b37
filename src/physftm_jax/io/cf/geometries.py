"""Telling grids from listed points: CF's discrete sampling geometries, meshes and moving grids."""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from physftm_jax.io.cf.coordinates import find_bounds_names
from physftm_jax.io.cf.names import (
    HORIZONTAL_TYPES,
    TYPE_KEY,
    classify_variables,
    is_index_coordinate,
    normalize_name,
)
from physftm_jax.io.cf.times import is_date_variable

# The encoding key under which normalisation records that a grid is to be read as points.
SCATTERED_KEY = "is_scattered"
_FEATURE_TYPES = (
    *("point", "timeseries", "trajectory", "profile"),
    *("timeseriesprofile", "trajectoryprofile"),
)
_RAGGED_KEYS = ("sample_dimension", "instance_dimension")


def find_variable_types(dataset: xr.Dataset) -> dict[Hashable, str]:
    """Return the type of every variable of `dataset`."""
    types = classify_variables({name: value.attrs for name, value in dataset.variables.items()})
    bounds_names = find_bounds_names(dataset)
    for name, variable in dataset.variables.items():
        if TYPE_KEY in variable.encoding:
            types[name] = variable.encoding[TYPE_KEY]
        elif name in bounds_names:
            types[name] = "auxiliary"
        elif not types[name] or (types[name] == "time" and variable.ndim > 2):
            types[name] = "time" if is_date_variable(variable) else ""
    return types


def is_table(dataset: xr.Dataset) -> bool:
    """Return whether `dataset` was read from a text table or a DataFrame."""
    return "label" in dataset.encoding


def is_ragged(dataset: xr.Dataset) -> bool:
    return any(key in value.attrs for value in dataset.variables.values() for key in _RAGGED_KEYS)


def is_scattered(dataset: xr.Dataset) -> bool:
    """Return whether positions are listed for each sensor or observation, and form no
    fixed grid."""
    if is_table(dataset) or dataset.encoding.get(SCATTERED_KEY):
        return True
    types, variables = find_variable_types(dataset), dataset.variables
    time_dims = {dim for name in types if types[name] == "time" for dim in variables[name].dims}
    positions = {name: variables[name] for name in types if types[name] in HORIZONTAL_TYPES}
    if any(name in dataset.dims and value.size > 1 for name, value in positions.items()):
        return False
    if normalize_name(dataset.attrs.get("featureType")) in _FEATURE_TYPES:
        return True
    if positions and all(size == 1 or dim in time_dims for dim, size in dataset.sizes.items()):
        return True
    arrays = [variable for variable in positions.values() if variable.size > 1]
    position_dims = {dim for variable in arrays for dim in variable.dims}
    if any(variable.ndim > 1 for variable in arrays):
        return any(variable.ndim > 1 and time_dims & set(variable.dims) for variable in arrays)
    field_dims = {dim for name in dataset.data_vars for dim in variables[name].dims}
    is_list = len(position_dims) == 1 and (
        len(arrays) > 1 or field_dims <= position_dims | time_dims
    )
    # A transect has an axis of its own, such as a distance.
    axes = [dataset[dim] for dim in position_dims - time_dims if dataset[dim].dtype.kind == "f"]
    return is_list and all(map(is_index_coordinate, axes))


def expand_ragged_arrays(dataset: xr.Dataset) -> xr.Dataset:
    """Return `dataset` with each station's or profile's values repeated for its observations."""
    for key in _RAGGED_KEYS:
        for name in [name for name, variable in dataset.variables.items() if key in variable.attrs]:
            link, other_dim = dataset[name].variable.fillna(0).astype(int), dataset[name].attrs[key]
            (link_dim,) = link.dims
            if key == "sample_dimension":
                index = np.repeat(np.arange(link.size), link.values)
                dataset = dataset.isel({other_dim: slice(len(index))})
                indexers = {link_dim: xr.Variable(other_dim, index)}
            else:
                indexers = {other_dim: xr.Variable(link_dim, link.values)}
            dataset = dataset.drop_vars([name]).isel(indexers)
    return dataset
