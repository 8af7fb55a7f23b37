"""The positions of the requested fields: on meshes and staggered grids, in radians, and rotated."""

import re
from collections.abc import Hashable

import numpy as np
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.channels import find_default_fields, is_connectivity
from physftm_jax.io.cf.coordinates import MAX_LONGITUDE_RANGE
from physftm_jax.io.cf.geometries import find_variable_types, is_ragged, is_table
from physftm_jax.io.cf.names import (
    DIRECTIONS,
    HORIZONTAL_TYPES,
    get_variable_type,
    normalize_name,
    set_variable_types,
)
from physftm_jax.io.cf.times import find_time_dim
from physftm_jax.io.cf.values import MAX_FLOAT_VALUE, mask_invalid_values, replace_values
from physftm_jax.io.normalization.context import STORED_KEY, Context, get_label
from physftm_jax.io.units import get_units

# The attributes by which a UGRID topology lists the x and y of each kind of location.
_UGRID_ATTRIBUTES = ("node_coordinates", "face_coordinates", "edge_coordinates")
_MESH_DIM_PATTERN = r"node|ele|face|cell|vert"
# MPAS stores these in radians, and does not always say so.
_RADIAN_NAME_PATTERN = r"(lon|lat)(Cell|Edge|Vertex)"
_DEGREE_UNITS = {"lon": "degrees_east", "lat": "degrees_north"}


def _find_names(dataset: xr.Dataset, *variable_types: str) -> list[Hashable]:
    return [name for name, key in find_variable_types(dataset).items() if key in variable_types]


def apply_mesh_conventions(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Mark the x and y that UGRID lists, and set aside the all-zero angles of a projected mesh."""
    variables = dataset.variables
    for topology in variables.values():
        for key in set(_UGRID_ATTRIBUTES) & topology.attrs.keys():
            for name, variable_type in zip(str(topology.attrs[key]).split(), "xy", strict=False):
                if name in variables and not get_variable_type(name, variables[name]):
                    set_variable_types(dataset, [name], variable_type)
    angles = _find_names(dataset, "lon", "lat")
    if (
        angles
        and _find_names(dataset, "x", "y")
        and not any(variables[n].values.any() for n in angles)
    ):
        set_variable_types(dataset, angles, "label")
    return dataset


def attach_track_positions(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Put along the time the positions that OceanSITES and Copernicus give dimensions of
    their own."""
    angles = [dim for dim in _find_names(dataset, "lon", "lat") if dataset.sizes.get(dim, 1) > 1]
    used_dims = {dim for name in dataset.data_vars for dim in dataset.variables[name].dims}
    if len(angles) != 2 or used_dims & set(angles) or not context.is_observed:
        return dataset
    time_dim = find_time_dim(dataset, used_dims)
    dims = [*angles, *dataset.sizes.keys() & {"POSITION"}]
    if any(dataset.sizes[dim] != dataset.sizes.get(time_dim) for dim in dims):
        return dataset
    indexers = dict.fromkeys(dims, xr.Variable([time_dim], np.arange(dataset.sizes[time_dim])))
    return dataset.isel(indexers).assign_attrs(featureType="trajectory")


def select_positions(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Set aside the positions of other locations than the fields', such as a mesh's nodes."""
    variables = dataset.variables
    names = [n for n in _find_names(dataset, *HORIZONTAL_TYPES) if n not in dataset.dims]
    if len({variables[name].dims for name in names}) < 2 or is_ragged(dataset):
        return dataset
    fields = context.find_requested(dataset)
    fields = fields or (find_default_fields(dataset) if context.is_observed else [])

    def find_positions(dims: tuple[Hashable, ...]) -> frozenset[Hashable]:
        return frozenset(name for name in names if set(variables[name].dims) <= set(dims))

    groups = {field: group for field in fields if (group := find_positions(variables[field].dims))}
    if len(set(groups.values())) > 1 and context.is_observed:
        first, *others = groups
        other = next(field for field in others if groups[field] != groups[first])
        raise InputError(
            f"{first} and {other} of {get_label(dataset)} lie at different positions; choose those "
            f"of one kind, as --variables={first}."
        )
    if groups or is_mesh(dataset) or all(variables[name].ndim > 1 for name in names):
        selected = next(iter(groups.values()), find_positions(variables[names[0]].dims))
        set_variable_types(dataset, set(names) - selected, "label")
    return dataset


def is_mesh(dataset: xr.Dataset) -> bool:
    """Return whether `dataset` is a model's unstructured mesh, by its dimensions or
    connectivity."""
    if is_table(dataset) or "featureType" in dataset.attrs:
        return False
    dims = {
        dim
        for name in _find_names(dataset, *HORIZONTAL_TYPES, "time")
        for dim in dataset.variables[name].dims
    }
    return any(
        re.search(_MESH_DIM_PATTERN, str(dim).lower().replace("level", "")) for dim in dims
    ) or any(
        is_connectivity(variable, dims) and not dims & set(variable.dims)
        for variable in dataset.variables.values()
    )


def collapse_steady_positions(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Drop the time dimension of a grid's positions where they do not move, as in WRF's output."""
    names = [n for n in _find_names(dataset, *HORIZONTAL_TYPES) if dataset.variables[n].ndim == 3]
    for name in names:
        variable = dataset.variables[name]
        if (time_dim := find_time_dim(dataset, variable.dims)) is None:
            continue
        frames = (variable.isel({time_dim: index}) for index in range(variable.sizes[time_dim]))
        first = next(frames).load()
        if all(map(first.equals, frames)):
            dataset = dataset.drop_vars([name]).assign_coords({name: first})
    return dataset


def convert_to_degrees(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Convert angles in radians. A grid's `lon` and `lat` that can be no angles become x and y."""
    types = find_variable_types(dataset)
    angles = [name for name in types if types[name] in _DEGREE_UNITS]
    for name in angles:
        array, units = dataset[name], normalize_name(get_units(dataset.variables[name]))
        is_implied = not units and re.fullmatch(_RADIAN_NAME_PATTERN, str(name))
        if array.dtype.kind == "f" and (
            re.fullmatch(r"rad(ians?)?(east|north)?", units) or is_implied
        ):
            radians = mask_invalid_values(array.variable.to_base_variable(), array)
            degrees = replace_values(array, (radians.astype(float) * 180 / np.pi).round(10))
            degrees.attrs["units"] = _DEGREE_UNITS[types[name]]
            degrees.encoding[STORED_KEY] = array.variable
            dataset[name] = degrees
    dims = [name for name in angles if name in dataset.dims and dataset[name].dtype.kind in "iuf"]
    if any(_is_projected(dataset.variables[dim].values, types[dim]) for dim in dims):
        for dim in dims:
            set_variable_types(dataset, [dim], DIRECTIONS[types[dim]])
        context.add_note(
            f"{' and '.join(map(str, dims))} cannot be degrees, and are read as lengths."
        )
    return dataset


def add_unrotated_positions(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Add the true `lon` and `lat` of a rotated-pole grid, whose own degrees are other places."""
    poles = [v.attrs for v in dataset.variables.values() if "grid_north_pole_latitude" in v.attrs]
    x_names, y_names = (_find_names(dataset, name) for name in "xy")
    if not (poles and x_names and y_names) or _find_names(dataset, "lon", "lat"):
        return dataset
    y, x = (
        np.radians(dataset.variables[n[0]].to_base_variable().astype(float))
        for n in (y_names, x_names)
    )
    x = x - np.radians(float(poles[0].get("north_pole_grid_longitude", 0)))
    pole = np.radians(float(poles[0]["grid_north_pole_latitude"]))
    # The unit vector of each cell, after the rotation about the axis through longitudes ±90°.
    up = np.sin(y) * np.sin(pole) + np.cos(y) * np.cos(x) * np.cos(pole)
    outward = np.cos(y) * np.cos(x) * np.sin(pole) - np.sin(y) * np.cos(pole)
    lon = np.degrees(np.arctan2(np.cos(y) * np.sin(x), outward))
    lon = (lon + float(poles[0]["grid_north_pole_longitude"])) % 360 - 180
    angles = {"lon": (lon, "longitude"), "lat": (np.degrees(np.arcsin(up)), "latitude")}
    return dataset.assign_coords(
        {
            name: (values.dims, values.data, {"standard_name": label, "units": _DEGREE_UNITS[name]})
            for name, (values, label) in angles.items()
        }
    )


def _is_projected(values: np.ndarray, variable_type: str) -> bool:
    values = values[np.abs(values) < MAX_FLOAT_VALUE]
    if variable_type == "lat":
        return bool(np.abs(values).max(initial=0) > 90.01)
    return values.size > 0 and bool(
        np.ptp(values) >= MAX_LONGITUDE_RANGE or np.abs(values).max() > 720
    )
