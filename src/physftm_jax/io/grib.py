"""Lazy reading of GRIB files through cfgrib, with all hypercubes in one dataset."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import cfgrib
import eccodes
import numpy as np
import xarray as xr
from cfgrib.dataset import DATA_ATTRIBUTES_KEYS

from physftm_jax.errors import InputError
from physftm_jax.io.decoding import decode_variables

_TIME_NAMES = ("time", "step", "valid_time")
# The keys that locate a message within its variable.
_FIELD_KEYS = (
    *("level:float", "dataDate", "dataTime", "endStep", "number"),
    *("directionNumber", "frequencyNumber"),
)
_REMEDY = "with xarray.open_dataset(FILE, filter_by_keys={KEY: VALUE}).to_netcdf(NEW_FILE)"


def open_grib(path: Path) -> xr.Dataset:
    # cfgrib rereads its index for each parameter, and by default stores it beside the data.
    with (
        tempfile.TemporaryDirectory() as directory,
        xr.set_options(use_new_combine_kwarg_defaults=True),
    ):
        index_path = directory.replace("{", "{{").replace("}", "}}") + "/{short_hash}.idx"
        try:
            _check_messages(path)
            cubes = cfgrib.open_datasets(
                str(path),
                backend_kwargs={"indexpath": index_path, "errors": "raise"},
                cache=False,
                decode_times=False,
                decode_timedelta=False,
            )
        except (eccodes.CodesInternalError, EOFError, KeyError) as error:
            raise ValueError(str(error)) from error
    dataset = cubes[0] if len(cubes) == 1 else _merge_hypercubes(cubes, path)
    for variable in dataset.variables.values():
        if variable.attrs.get("standard_name") == "unknown":
            del variable.attrs["standard_name"]
    return decode_variables(dataset.variables, dataset.attrs, path).set_coords(list(dataset.coords))


def _hash_positions(message: cfgrib.Message) -> int:
    positions = [message.get(key, 0) for key in ("latitudes", "longitudes")]
    return hash(np.round(np.multiply(positions, 1000) % 360_000).tobytes())


def _check_messages(path: Path) -> None:
    """Raise `InputError` if cfgrib would drop a message, or put it on the grid of another."""
    stream = cfgrib.FileStream(str(path), errors="raise")
    position_hashes: dict[str, int] = {}
    first_grids: dict[tuple[Any, ...], tuple[int, str]] = {}
    first_fields: dict[tuple[Any, ...], tuple[int, Any]] = {}
    for number, (offset, message) in enumerate(stream.items(), 1):
        variable_key = tuple(map(message.get, DATA_ATTRIBUTES_KEYS))
        if (grid := message["md5GridSection"]) not in position_hashes:
            position_hashes[grid] = _hash_positions(message)
        first_number, first_grid = first_grids.setdefault(variable_key, (number, grid))
        if position_hashes[first_grid] != position_hashes[grid]:
            raise InputError(
                f"{path} has one parameter on different grids or scanning directions, in messages "
                f"{first_number} and {number}; save each grid, {_REMEDY}, where KEY is "
                f"'md5GridSection' and VALUE is {first_grid!r} or {grid!r}."
            )
        field_key = (*variable_key, *map(message.get, _FIELD_KEYS))
        first_number, first_offset = first_fields.setdefault(field_key, (number, offset))
        if first_number != number and not np.array_equal(
            stream[first_offset]["values"], message["values"]
        ):
            raise InputError(
                f"{path} has different values for one parameter, level, time and member, in "
                f"messages {first_number} and {number}; remove one, or select by a key in which "
                f"they differ, {_REMEDY}."
            )


def _index_by_valid_time(cube: xr.Dataset, path: Path) -> xr.Dataset:
    """Return `cube` with one dimension `time`, which holds the valid times."""
    cube = cube.chunk(dict.fromkeys({*_TIME_NAMES} & {*cube.dims}, 1))
    if not cube.valid_time.ndim:
        cube = cube.expand_dims("time")
        cube["valid_time"] = cube.valid_time.variable.set_dims("time")
    cube = cube.stack(frame=cube.valid_time.dims, create_index=False)
    times = cube.valid_time.variable.compute()
    cube = cube.drop_vars(_TIME_NAMES, errors="ignore").assign_coords(frame=times)
    if cube.get_index("frame").has_duplicates:
        raise InputError(
            f"{path} has overlapping forecasts, and variables on different times; select one "
            f"variable, {_REMEDY}."
        )
    return cube.rename(frame="time").transpose("time", ...)


def _merge_hypercubes(cubes: list[xr.Dataset], path: Path) -> xr.Dataset:
    """Merge hypercubes, which differ in their levels, grids or times, without losing a variable."""
    if not all(cube.valid_time.variable.equals(cubes[0].valid_time.variable) for cube in cubes):
        cubes = [_index_by_valid_time(cube, path) for cube in cubes]
        other_dims = {dim for cube in cubes for dim in cube.dims} - {"time"}
        cubes = list(xr.align(*cubes, join="outer", exclude=other_dims))

    name_counts = Counter(name for cube in cubes for name in cube.data_vars)
    merged = xr.Dataset(attrs=cubes[0].attrs)
    for index, cube in enumerate(cubes):
        # A single level describes only the variables of its own hypercube.
        levels = {
            str(name): coordinate.item()
            for name, coordinate in cube.coords.items()
            if not coordinate.ndim
            and name not in _TIME_NAMES
            and not all(
                name in other.coords and other[name].variable.equals(coordinate.variable)
                for other in cubes
            )
        }
        cube = cube.drop_vars(levels)
        conflicts = {
            name
            for name, coordinate in cube.coords.items()
            if name in merged.variables and not merged[name].variable.equals(coordinate.variable)
        }
        conflicts |= {
            dim for dim, size in cube.sizes.items() if merged.sizes.get(dim, size) != size
        }
        cube = cube.drop_vars(conflicts & {*_TIME_NAMES} - {*cube.dims})
        cube = cube.rename(
            {n: f"{n}_{index}" for n in conflicts if n in {*cube.coords, *cube.dims}}
        )
        for name, array in cube.data_vars.items():
            if name_counts[name] > 1:
                name = f"{name}_{array.attrs['GRIB_typeOfLevel']}"
            if name in merged.variables:
                name = f"{name}_{index}"
            merged[name] = array.assign_attrs({f"GRIB_{key}": v for key, v in levels.items()})
    return merged
