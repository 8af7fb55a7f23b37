"""Flattening the groups of a netCDF-4 file or a Zarr store into one namespace."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path

import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.decoding import Variables


def flatten_groups(groups: Mapping[str, Variables], path: Path) -> Variables:
    """Return the undecoded variables of `groups`, which are keyed by path, with "/" as the root.

    Groups are ignored if all their variables are smaller than the root's largest: they then hold
    metadata. They are also ignored if they conflict and the root has a field of its own.
    """
    root = groups["/"]
    root_size = max((variable.size for variable in root.values()), default=0)
    nested = [v for name, group in groups.items() if name != "/" for v in group.values()]
    if not any(variable.size >= root_size for variable in nested):
        return root

    variables: dict[Hashable, xr.Variable] = {}
    sizes: dict[Hashable, int] = {}
    for group_path, group in groups.items():
        for name, variable in group.items():
            first = variables.setdefault(name, variable)
            conflicts = [
                d for d, size in variable.sizes.items() if sizes.setdefault(d, size) != size
            ]
            if first is not variable and not (variable.ndim < 2 and first.equals(variable)):
                conflicts.append(name)
            if conflicts and any(root_variable.ndim > 1 for root_variable in root.values()):
                return root
            if conflicts:
                raise InputError(
                    f"Several groups of {path} define {conflicts[0]} differently; save one group "
                    f"with xarray.open_dataset(FILE, group={group_path!r}).to_netcdf(NEW_FILE)."
                )
    for variable in variables.values():
        for key in variable.attrs.keys() & {"coordinates", "ancillary_variables", "bounds"}:
            variable.attrs[key] = re.sub(r"\S*/", "", str(variable.attrs[key]))
    return _drop_scan_line_positions(variables)


def _drop_scan_line_positions(variables: Variables) -> Variables:
    """Drop a swath's positions per scan line, which could be taken for an axis of its pixels."""
    positions = {
        name: variable
        for name, variable in variables.items()
        if str(variable.attrs.get("units")) in ("degrees_east", "degrees_north")
    }
    # Bounds are 2-D too, but have two columns.
    swaths = [v for v in positions.values() if v.ndim == 2 and v.shape[1] > 2]
    swath_dims = {dim for swath in swaths for dim in swath.dims}
    return {
        name: variable
        for name, variable in variables.items()
        if name not in positions
        or variable.ndim != 1
        or variable.dims == (name,)
        or variable.dims[0] not in swath_dims
    }
