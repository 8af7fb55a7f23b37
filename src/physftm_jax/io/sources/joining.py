"""Joining files into one dataset, lazily: in time, by variable, and along other coordinates."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.coordinates import (
    TRAJECTORY_DIM,
    find_bounds_names,
    find_location_names,
    is_ensemble_coordinate,
)
from physftm_jax.io.cf.names import DIRECTIONS, TYPE_KEY, get_variable_type
from physftm_jax.io.cf.times import (
    find_time_dim,
    get_time_coordinate,
    is_date_array,
    is_date_variable,
)
from physftm_jax.io.cf.values import chunk_and_mask, replace_values
from physftm_jax.io.normalization.context import STORED_KEY, Context, get_label
from physftm_jax.io.quality_control import PARTIAL_KEY
from physftm_jax.io.sources.conversion import (
    check_shift,
    convert_lazily,
    estimate_level,
    get_field_conversion,
)
from physftm_jax.io.sources.duplicates import merge_duplicate_frames
from physftm_jax.io.units import are_convertible, are_same_units, get_units

_COMBINE_OPTIONS: dict[str, Any] = {
    "data_vars": "minimal",
    "coords": "minimal",
    "compat": "no_conflicts",
    "join": "exact",
    "combine_attrs": "drop_conflicts",
}


def join_datasets(parts: Sequence[xr.Dataset], context: Context) -> xr.Dataset:
    """Return one dataset with its times in order, in the units that the first file gives.

    A variable is NaN at the times that no file gives it.
    """
    if len(parts) == 1:
        return parts[0]
    parts = _align_scalars([_expand_scalar_time(part.copy()) for part in parts])
    copies: dict[Hashable, list[xr.Variable]] = defaultdict(list)
    for part in parts:
        for name, variable in part.variables.items():
            copies[name].append(variable)
    quanta: dict[str, float] = defaultdict(float)
    parts = [_convert_units(part, parts[0], copies, quanta, context) for part in parts]
    try:
        joined = xr.combine_by_coords(_concatenate_series(parts, quanta), **_COMBINE_OPTIONS)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"The files do not join into one record ({str(error).splitlines()[0]}); "
            f"give files on one grid that differ in their times, variables or `{TRAJECTORY_DIM}`, "
            "or --columns=time=file if each is a frame that its name dates or numbers."
        ) from error
    assert isinstance(joined, xr.Dataset)
    for name, variable in joined.variables.items():
        variable.encoding = _join_encodings(variable, copies[name] or [variable])
        if name in joined.data_vars and len(copies[name]) < len(parts):
            variable.encoding[PARTIAL_KEY] = True
    return joined


def _is_run_description(name: Hashable, variable: xr.Variable) -> bool:
    is_projection = any(re.search("grid_mapping_name|wkt", str(key)) for key in variable.attrs)
    return not is_projection and get_variable_type(name, variable) not in (*DIRECTIONS, "level")


def _align_scalars(parts: list[xr.Dataset]) -> list[xr.Dataset]:
    """Give the files' ensemble members a dimension, and all the first file's other
    scalar variables.

    Those describe a run, as its count of steps does, and may differ from file to file.
    """
    scalars = {name: v for name, v in parts[0].variables.items() if not v.ndim}
    for name, variable in scalars.items():
        if all(variable.equals(part.variables.get(name, variable)) for part in parts):
            continue
        if is_ensemble_coordinate(name, variable):
            parts = [
                p.set_coords(name).expand_dims(name) if name in p.variables else p for p in parts
            ]
        elif name in parts[0].data_vars and _is_run_description(name, variable):
            parts = [part.assign({name: variable}) for part in parts]
    return parts


def _join_encodings(joined: xr.Variable, copies: Sequence[xr.Variable]) -> dict[Any, Any]:
    encoding, first = dict(joined.encoding), copies[0].encoding
    if "units" in first:
        encoding = dict(first)
        if len({(copy.encoding.get("units"), copy.encoding.get("dtype")) for copy in copies}) > 1:
            # One file's units may not express another's times. For integers, xarray refines them.
            encoding = {key: first[key] for key in ("units", "calendar", TYPE_KEY) if key in first}
            encoding["dtype"] = np.dtype(np.int64)
    if STORED_KEY in encoding and not joined.equals(copies[0]):
        del encoding[STORED_KEY]
    return encoding


def _expand_scalar_time(part: xr.Dataset) -> xr.Dataset:
    """Return a file of one frame with its scalar time, and that time's labels, along a
    dimension."""
    scalars = [name for name, variable in part.variables.items() if not variable.ndim]
    coordinates = [name for name in scalars if name in part.coords]
    labels = [
        name
        for name in coordinates
        if is_date_variable(part.variables[name])
        or part.variables[name].attrs.get("standard_name") == "forecast_period"
        or name == "expver"
    ]
    if time_dim := find_time_dim(part, part.dims):
        for name in labels:
            label = part.variables[name]
            values = np.broadcast_to(label.values, part.sizes[time_dim])
            part = part.assign_coords({name: (time_dim, values, label.attrs, label.encoding)})
        return part
    time_name = find_time_dim(part, coordinates) or find_time_dim(part, scalars)
    if time_name is None:
        return part
    labels = [name for name in labels if name != time_name]
    part = part.set_coords([time_name, *find_location_names(part)]).reset_coords(labels)
    return part.expand_dims(time_name).set_coords(labels)


def _convert_units(
    part: xr.Dataset,
    first: xr.Dataset,
    copies: Mapping[Hashable, Sequence[xr.Variable]],
    quanta: dict[str, float],
    context: Context,
) -> xr.Dataset:
    """Return `part` masked, and in the units of each variable's first copy.

    `quanta` are raised to the steps of its packing.
    """
    masked = chunk_and_mask(part, find_time_dim(part, part.dims))
    for name, variable in part.variables.items():
        units, target_units, scale = get_units(variable), get_units(copies[name][0]), 1.0
        if not are_same_units(units, target_units):
            if not (units and target_units and are_convertible(units, target_units)):
                remedy = "convert them to one"
                raise InputError(
                    f"The files give {name} in different units ({target_units or 'none'}, "
                    f"{units or 'none'}); "
                    + (
                        remedy
                        if units and target_units
                        else f"state the missing ones as --units={name}=UNITS"
                    )
                    + "."
                )
            scale, offset = get_field_conversion(str(name), variable.attrs, units, target_units)
            if offset and name in first:
                levels = [estimate_level(d[name], find_time_dim(d, d.dims)) for d in (part, first)]
                check_shift(str(name), levels[0] * scale + offset, levels[1], target_units)
            values = convert_lazily(masked[name], scale, offset, get_label(part))
            masked[name] = replace_values(masked[name], values)
            context.add_note(f"Converted {name} from {units} to {target_units} in some files.")
        if units != target_units:
            masked.variables[name].attrs["units"] = target_units
        quantum = abs(scale * variable.encoding.get("scale_factor", 0))
        quanta[str(name)] = max(quanta[str(name)], quantum)
    return masked


def _concatenate_series(
    parts: Sequence[xr.Dataset], quanta: Mapping[str, float]
) -> list[xr.Dataset]:
    """Join the files of the same variables and grid in time, and put all on the same times."""
    time_dims = [find_time_dim(part, part.dims) for part in parts]
    if len(names := sorted({name for name in time_dims if name})) > 1:
        raise InputError(f"The files call their time {' and '.join(names)}; rename it in some.")
    static_parts = [part for part, name in zip(parts, time_dims, strict=True) if not name]
    if not names:
        return static_parts
    (time_dim,) = names
    groups, calendars = defaultdict(list), set()
    for part in (part for part in parts if part.sizes.get(time_dim)):
        times = get_time_coordinate(part, time_dim)
        if times.name not in part.coords:
            raise InputError(f"The files have no values for {time_dim}; give each its times.")
        grid = [(dim, *index) for dim, index in part.indexes.items() if dim != time_dim]
        groups[frozenset(part.data_vars), frozenset(grid)].append(part)
        calendars.add(_get_calendar(times.values))
    if len(calendars) > 1:
        raise InputError(
            f"The files count {time_dim} in different calendars ({', '.join(sorted(calendars))}); "
            "convert them to one."
        )
    series = [_concatenate_frames(group, time_dim, quanta) for group in groups.values()]
    if len(series) > 1:
        series = [_index_by_time(dataset, time_dim) for dataset in series]
        other_dims = {dim for dataset in series for dim in dataset.dims} - {time_dim}
        series = list(xr.align(*series, join="outer", exclude=other_dims))
    return series + static_parts


def _index_by_time(dataset: xr.Dataset, time_dim: str) -> xr.Dataset:
    """Return `dataset` with its times as the coordinate of `time_dim`, so that it can be
    aligned."""
    times = get_time_coordinate(dataset, time_dim)
    return dataset if times.name == time_dim else dataset.assign_coords({time_dim: times.values})


def _get_calendar(times: np.ndarray) -> str:
    return getattr(times[0], "calendar", "standard") if is_date_array(times) else "plain numbers"


def _concatenate_frames(
    parts: list[xr.Dataset], time_dim: str, quanta: Mapping[str, float]
) -> xr.Dataset:
    series = xr.concat(parts, time_dim, **_COMBINE_OPTIONS)
    has_unlabelled_runs = TRAJECTORY_DIM in series.dims and TRAJECTORY_DIM not in series.coords
    if has_unlabelled_runs and series.get_index(time_dim).has_duplicates:
        raise InputError(
            f"The files share times and do not number their runs; give `{TRAJECTORY_DIM}` a "
            "coordinate."
        )
    bounds_names = find_bounds_names(series)
    fields = [
        str(name)
        for name, array in series.data_vars.items()
        if time_dim in array.dims
        and array.ndim > 1
        and array.dtype.kind == "f"
        and name not in bounds_names
    ]
    return merge_duplicate_frames(series, time_dim, fields, quanta)
