"""Making the attributes of an output consistent with its contents, and complete under CF."""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax.io.cf.geometries import find_variable_types
from physftm_jax.io.cf.values import RANGE_ATTRIBUTES
from physftm_jax.io.units import are_convertible, are_same_units, get_units
from physftm_jax.io.writers.references import (
    LINK_ATTRIBUTES,
    find_linked_names,
    get_link,
    remove_dangling_cell_methods,
    remove_dangling_references,
)
from physftm_jax.io.writers.schema import OutputSchema

_GEOGRAPHIC_ATTRIBUTES = {
    "lon": {"standard_name": "longitude", "units": "degrees_east"},
    "lat": {"standard_name": "latitude", "units": "degrees_north"},
}
# The UDUNITS-2 spellings of units that are often written in a form that it rejects or misreads.
_CF_UNITS = (
    *("degC", "degF", "K", "1e-3", "1", "%", "degree", "m", "mm", "hPa", "dbar", "Pa"),
    *("m s-1", "cm s-1", "km h-1", "mile h-1", "knot", "W m-2"),
)
_PROJECTED_AXES = {"projection_x_coordinate": "X", "projection_y_coordinate": "Y"}
_LENGTH_DIRECTIONS = {"depth": "down", "height": "up", "altitude": "up"}
_PROJECTED_NAMES = {"projection_x_coordinate", "projection_x_angular_coordinate", "grid_longitude"}


def _has_udunits_definition(units: str, expected: str) -> bool:
    import cf_units  # Loads the UDUNITS-2 database.

    try:
        with cf_units.suppress_errors():
            return bool(cf_units.Unit(units) == cf_units.Unit(expected))
    except ValueError:
        return False


def _make_valid_keys(attrs: dict[Any, Any]) -> None:
    """Rename the attributes whose names CF forbids, such as `subset:date`."""
    for key in list(attrs):
        valid_key = re.sub(r"^(?=\d)", "attribute_", re.sub(r"\W", "_", str(key), flags=re.ASCII))
        if valid_key not in attrs:
            attrs[valid_key] = attrs.pop(key)


def _cast_valid_range(variable: xr.Variable) -> None:
    """Give the limits of an unpacked floating-point `variable` its stored type."""
    dtype = np.dtype(variable.encoding.get("dtype", variable.dtype))
    if dtype.kind == "f" and "scale_factor" not in variable.encoding:
        for key in variable.attrs.keys() & {*RANGE_ATTRIBUTES}:
            if (limits := np.asarray(variable.attrs[key])).dtype.kind in "iuf":
                variable.attrs[key] = limits.astype(dtype)[()]


def _relabel_reference_times(coordinates: xr.Dataset) -> None:
    """Declare a GRIB time axis as `time` if it holds the valid times, as that of analyses does."""
    valid_times = coordinates.variables.get("valid_time")
    for name in coordinates.xindexes:
        variable = coordinates.variables[name]
        if variable.attrs.get("standard_name") == "forecast_reference_time" and (
            valid_times is None or variable.equals(valid_times)
        ):
            variable.attrs |= {"standard_name": "time", "long_name": "time"}


def _complete_attributes(name: Hashable, attrs: dict[Any, Any]) -> None:
    attrs.pop("actual_range", None)
    if not attrs.keys() & {"long_name", "standard_name"}:
        attrs["long_name"] = str(name)
    if units := str(attrs.get("units", "")):
        spellings = (cf_units for cf_units in _CF_UNITS if are_same_units(units, cf_units))
        if (spelling := next(spellings, None)) and not _has_udunits_definition(units, spelling):
            attrs |= {"units": spelling, "original_units": units}


def _complete_coordinate(name: Hashable, variable: xr.Variable, role: str) -> None:
    """Add the attributes by which CF identifies a coordinate of this `role`."""
    attrs, units = variable.attrs, get_units(variable)
    if variable.dtype.kind in "SU" or variable.encoding.get("dtype") is str:
        return
    if units:
        attrs.setdefault("units", units)
    if role in _GEOGRAPHIC_ATTRIBUTES and (not units or re.match("(?i)deg|°|dd", units)):
        expected = _GEOGRAPHIC_ATTRIBUTES[role]
        if (
            attrs.setdefault("standard_name", expected["standard_name"])
            == expected["standard_name"]
        ):
            attrs |= expected
    elif role == "time" and (variable.dtype.kind in "MO" or " since " in units):
        attrs.setdefault("standard_name", "time")
        if variable.dtype.kind in "iuf":
            attrs.setdefault("calendar", "standard")
    elif (
        (role == "z" or (role == "level" and variable.dims == (name,))) and units and variable.size
    ):
        is_depth = "dep" in f"{name} {attrs.get('standard_name')}".lower()
        is_downward = are_convertible(units, "Pa") or (is_depth and variable.max() > 0)
        attrs.setdefault("positive", "down" if is_downward else "up")
        if _LENGTH_DIRECTIONS.get(str(name)) == attrs["positive"] and are_convertible(units, "m"):
            attrs.setdefault("standard_name", name)
    elif str(attrs.get("standard_name")) in _PROJECTED_AXES and variable.dims == (name,):
        attrs.setdefault("axis", _PROJECTED_AXES[attrs["standard_name"]])
    elif role in ("x", "y") and units and are_convertible(units, "m") and name != role:
        attrs.setdefault("standard_name", f"projection_{role}_coordinate")
    elif str(name).lower() in (role, role[:1]) and "standard_name" not in attrs:
        # CF tools take `axis` to declare a date, a geographic position or a height with units.
        # The name alone identifies a Cartesian coordinate.
        attrs.pop("axis", None)


def _remove_unusable_grid_mapping(attrs: dict[Any, Any], coordinates: xr.Dataset) -> None:
    """Remove a projection from `attrs` if the output has no coordinates in it."""
    mapping = coordinates.variables.get(attrs.get("grid_mapping", ""))
    if mapping is None or mapping.attrs.get("grid_mapping_name") == "latitude_longitude":
        return
    standard_names = {str(v.attrs.get("standard_name")) for v in coordinates.variables.values()}
    if (
        not standard_names & _PROJECTED_NAMES
        and "x" not in find_variable_types(coordinates).values()
    ):
        del attrs["grid_mapping"]


def clean_references(schema: OutputSchema, is_input_grid: bool) -> None:
    """Remove from the attributes of `schema` all references to what it does not hold."""
    coordinates = schema.coordinates
    for variable in coordinates.variables.values():
        variable.attrs |= {
            key: link for key in LINK_ATTRIBUTES if (link := get_link(variable, key))
        }
        variable.encoding = {k: v for k, v in variable.encoding.items() if k not in LINK_ATTRIBUTES}
        variable.encoding.pop("coordinates", None)

    variables: dict[Any, Any] = {**coordinates.variables, **schema.variables}
    field_dims = {dim for variable in schema.variables.values() for dim in variable.sizes}
    names = {*variables, *coordinates.dims, *field_dims}
    scalar_names = {name for name, variable in coordinates.variables.items() if not variable.ndim}
    for variable in variables.values():
        remove_dangling_references(variable.attrs, names)
        if not is_input_grid:
            _remove_unusable_grid_mapping(variable.attrs, coordinates)
        remove_dangling_cell_methods(
            variable.attrs, {*variable.sizes, *scalar_names, *coordinates.coords}
        )
    coordinates.attrs.pop("external_variables", None)


def complete_metadata(schema: OutputSchema) -> None:
    """Add to `schema` the attributes that CF requires and that follow from its contents."""
    coordinates = schema.coordinates
    variables: dict[Any, Any] = {**coordinates.variables, **schema.variables}
    # Bounds inherit the attributes of their coordinate.
    bounds_names = find_linked_names(variables.values(), ("bounds", "climatology"))
    for name, role in find_variable_types(coordinates).items():
        if name not in bounds_names and (name in coordinates.coords or role in ("lon", "lat")):
            _complete_coordinate(name, coordinates.variables[name], role)
    _relabel_reference_times(coordinates)
    _make_valid_keys(coordinates.attrs)
    for name, variable in coordinates.variables.items():
        _cast_valid_range(variable)
        # A coordinate variable must be numeric, which exempts an array of characters.
        if variable.dims == (name,) and variable.size and isinstance(variable.values[0], str):
            variable.encoding["dtype"] = "S1"
    for name, variable in variables.items():
        _make_valid_keys(variable.attrs)
        if name not in bounds_names:
            _complete_attributes(name, variable.attrs)
