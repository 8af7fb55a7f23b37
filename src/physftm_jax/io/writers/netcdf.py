"""Writing netCDF-4, one region at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import DummyFileManager, NetCDF4DataStore

from physftm_jax.io.cf.times import is_date_variable
from physftm_jax.io.netcdf import run_locked
from physftm_jax.io.units import get_units
from physftm_jax.io.writers.chunks import choose_chunks
from physftm_jax.io.writers.encoding import ignore_time_unit_warnings
from physftm_jax.io.writers.schema import OutputSchema, Region


def _find_unlimited_dims(schema: OutputSchema) -> set[str]:
    """Return the time dimension if stations or cell indices follow it, as CF then recommends."""
    coordinates, dims = schema.coordinates, list(next(iter(schema.variables.values())).sizes)
    return {
        dim
        for index, dim in enumerate(dims)
        if is_date_variable(coordinates.get(dim, xr.DataArray()))
        and not all(d in coordinates and get_units(coordinates[d]) for d in dims[index + 1 :])
    }


def _define_variables(handle: Any, schema: OutputSchema, unlimited_dims: set[str]) -> None:
    store = NetCDF4DataStore(DummyFileManager(handle), lock=False)
    schema.coordinates.dump_to_store(store, unlimited_dims=unlimited_dims)
    for name, variable in schema.variables.items():
        for dim, size in variable.sizes.items():
            if dim not in handle.dimensions:
                handle.createDimension(dim, size)
        handle.createVariable(
            name,
            variable.dtype,
            tuple(variable.sizes),
            fill_value=np.nan if variable.dtype.kind == "f" else False,
            chunksizes=choose_chunks(variable, schema.streamed_dims) if unlimited_dims else None,
        ).setncatts(variable.attrs)


def write_netcdf(path: Path, schema: OutputSchema, regions: Iterable[Region]) -> None:
    """Write `regions` as they arrive. Other threads can read netCDF in between."""
    import netCDF4

    # Lazy values would be read while the lock is held.
    schema.coordinates.load()
    handle = run_locked(netCDF4.Dataset, path, "w")
    try:
        with ignore_time_unit_warnings():
            run_locked(_define_variables, handle, schema, _find_unlimited_dims(schema))
        for name, index, values in regions:
            run_locked(handle.variables[name].__setitem__, index, values)
    finally:
        run_locked(handle.close)
