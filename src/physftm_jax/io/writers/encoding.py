"""Converting a schema to the names, attributes and encodings that a file can hold."""

import json
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax.io.writers.references import find_linked_names
from physftm_jax.io.writers.schema import OutputSchema

# These determine the stored values. Chunk sizes and compressors may not suit the new file.
_VALUE_ENCODINGS = ("dtype", "units", "calendar", "scale_factor", "add_offset", "_Unsigned")
_RAGGED_ATTRIBUTES = {"sample_dimension", "instance_dimension"}


def make_valid_name(name: Hashable) -> str:
    """Return `name` with the characters that netCDF forbids replaced."""
    return re.sub(r"^(?=\W)|[/\x00-\x1f]", "_", str(name))


def _encode_attributes(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Return `attrs` as text and numbers. Zarr and Python inputs can have any other type."""
    encoded: dict[str, Any] = {}
    for key, value in attrs.items():
        items = value if isinstance(value, list | tuple) else [value]
        is_text = all(isinstance(item, str | bytes) for item in items)
        is_numeric = isinstance(value, np.ndarray) and value.ndim < 2 and value.dtype.kind in "iufU"
        is_numeric |= all(np.isscalar(x) and np.asarray(x).dtype.kind in "iuf" for x in items)
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        elif not (is_text or is_numeric):
            value = json.dumps(value, default=str)
        encoded[make_valid_name(key)] = value
    return encoded


def _select_value_encoding(variable: xr.Variable, is_axis: bool) -> dict[str, Any]:
    """Return the encoding to write. CF allows no missing-value marker on an axis or its bounds."""
    keys = list(_VALUE_ENCODINGS)
    if not is_axis or variable.isnull().any():
        keys.append("_FillValue" if "_FillValue" in variable.encoding else "missing_value")
    return {"_FillValue": None} | {k: v for k, v in variable.encoding.items() if k in keys}


def encode_schema(schema: OutputSchema) -> OutputSchema:
    """Return `schema` ready to write, with each variable's auxiliary coordinates listed."""
    template = schema.coordinates
    template = template.rename({n: v for n in template.variables if (v := make_valid_name(n)) != n})
    bounds_names = find_linked_names(template.variables.values(), ("bounds", "climatology"))
    auxiliary = {
        str(name): set(coordinate.dims)
        for name, coordinate in template.coords.items()
        if coordinate.dims != (name,) and name not in bounds_names
    }
    # In a ragged array, an observation's coordinates include those of its feature.
    is_ragged = any(_RAGGED_ATTRIBUTES & v.attrs.keys() for v in template.variables.values())

    def list_coordinates(dims: Any) -> dict[str, str]:
        names = [name for name in auxiliary if is_ragged or auxiliary[name] <= set(dims)]
        return {"coordinates": " ".join(names)} if names else {}

    variables = {}
    for name, variable in schema.variables.items():
        attrs = _encode_attributes(variable.attrs) | list_coordinates(variable.sizes)
        if "ancillary_variables" in attrs:
            references = attrs["ancillary_variables"]
            attrs["ancillary_variables"] = references.replace(name, make_valid_name(name))
        variables[make_valid_name(name)] = variable._replace(attrs=attrs)

    # As data variables, coordinates get no global `coordinates` attribute, which CF lacks.
    field_dims = {dim for variable in variables.values() for dim in variable.sizes}
    dataset = template.reset_coords([n for n in template.coords if n not in template.xindexes])
    dataset.attrs, dataset.encoding = _encode_attributes(dataset.attrs), {}
    for key, stored in dataset.variables.items():
        is_axis = stored.dims == (key,) or key in bounds_names
        stored.attrs = _encode_attributes(stored.attrs)
        stored.encoding = _select_value_encoding(stored, is_axis)
        if key in template.data_vars and stored.dims and set(stored.dims) == field_dims:
            stored.attrs |= list_coordinates(stored.dims)
    return schema._replace(coordinates=dataset, variables=variables)


@contextmanager
def ignore_time_unit_warnings() -> Iterator[None]:
    """Silence xarray's notice that it has refined the units of dates to store them exactly."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Times can't be serialized faithfully")
        yield
