"""Which variables of a dataset are measured fields, and which describe those."""

import re
from collections.abc import Hashable

import numpy as np
import xarray as xr

from physftm_jax.io.cf.flags import is_flag
from physftm_jax.io.cf.geometries import expand_ragged_arrays, find_variable_types
from physftm_jax.io.cf.names import (
    ERROR_NAME_PATTERN,
    HORIZONTAL_TYPES,
    TYPE_KEY,
    get_ancillary_names,
    normalize_name,
    strip_affixes,
)
from physftm_jax.io.cf.times import is_date_variable
from physftm_jax.io.quality_control import find_flag_owners
from physftm_jax.io.units import get_units

# Masks of a field's own domain, and masks that only say where the land is.
DOMAIN_MASK_PATTERN = r"(sea|ocean|water|wet|fluid|domain|[tuv])?(binary)?mask(rho|u|v|[23]d)?"
LAND_MASK_PATTERN = r"l(and)?(s|sea|water)?(binary)?mask|lsm|sftlf|landareafraction"

_AUXILIARY_NAME_PATTERN = (
    rf"{DOMAIN_MASK_PATTERN}|{LAND_MASK_PATTERN}|palette|n(um)?obs|cellarea|"
    r"[xyz](cell|edge|vertex)|err(or)?|.+uncertainty"
)
_AUXILIARY_CONTENT_TYPES = ("qualityInformation", "referenceInformation", "coordinate")
_MODIFIER_PATTERN = r"standard_error$|number_of_observations$|detection_minimum$|^cell_area$"


def is_connectivity(variable: xr.Variable, located_dims: set[Hashable]) -> bool:
    """Return whether `variable` lists mesh indices: integers along a dimension without
    positions."""
    stored_dtype = np.dtype(variable.encoding.get("dtype", variable.dtype))
    is_integer = stored_dtype.kind in "iu" and "scale_factor" not in variable.encoding
    is_index = is_integer and get_units(variable) in ("", "1", "nondimensional")
    is_declared = "start_index" in variable.attrs or "connectivity" in str(
        variable.attrs.get("cf_role")
    )
    return is_declared or (
        is_index and variable.ndim == 2 and not set(variable.dims) <= located_dims
    )


def find_auxiliary_names(dataset: xr.Dataset) -> set[Hashable]:
    """Return the data variables that describe others: flags, errors, masks and grid metadata."""
    stems = {normalize_name(name) for name in dataset.data_vars}
    names: set[Hashable] = {name for name, owner in find_flag_owners(dataset).items() if owner}
    for name, variable in dataset.variables.items():
        attrs = variable.attrs
        names |= {
            *get_ancillary_names(attrs),
            *re.findall(r":\s*(\S+)", str(attrs.get("cell_measures"))),
        }
        if (
            is_flag(name, attrs)
            or variable.encoding.get(TYPE_KEY) in ("auxiliary", "error", "label")
            or re.fullmatch(_AUXILIARY_NAME_PATTERN, normalize_name(name))
            or str(attrs.get("coverage_content_type")) in _AUXILIARY_CONTENT_TYPES
            or re.search(_MODIFIER_PATTERN, str(attrs.get("standard_name")))
            or stems.intersection(strip_affixes(name, ERROR_NAME_PATTERN))
        ):
            names.add(name)
    return names & set(dataset.data_vars)


def find_default_fields(dataset: xr.Dataset, excluded: set[Hashable] | None = None) -> list[str]:
    """Return the fields that are read when none is named, which may differ in their dimensions.

    Of the numeric variables that are not auxiliary, they are those that have positions, that
    change in time, and that have the most dimensions. A criterion that none meets is skipped.
    """
    dataset = expand_ragged_arrays(dataset)
    types, variables = find_variable_types(dataset), dataset.variables
    skipped = find_auxiliary_names(dataset) | (excluded or set())
    names = [
        str(name)
        for name in dataset.data_vars
        if variables[name].dtype.kind in "iuf"
        and types[name] not in ("auxiliary", *HORIZONTAL_TYPES)
        and not (name in skipped or is_date_variable(variables[name]))
    ]

    def get_dims(*variable_types: str) -> set[Hashable]:
        return {
            dim for name in types if types[name] in variable_types for dim in variables[name].dims
        }

    position_dims, time_dims = get_dims(*HORIZONTAL_TYPES), get_dims("time")
    located_dims = position_dims | time_dims | set(dataset.coords)
    for criterion in (
        lambda variable: not is_connectivity(variable, located_dims),
        lambda variable: position_dims & set(variable.dims),
        lambda variable: time_dims & set(variable.dims) and variable.ndim > 1,
    ):
        names = [name for name in names if criterion(variables[name])] or names
    max_ndim = max((variables[name].ndim for name in names), default=0)
    return [name for name in names if variables[name].ndim == max_ndim]
