"""Finding the same axes, variables and time origin in several datasets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from physftm_jax.basis.axes import Axis
from physftm_jax.basis.sphere import in_degrees
from physftm_jax.errors import InputError
from physftm_jax.inference.model import BaseModel
from physftm_jax.io.cf.names import find_name
from physftm_jax.io.cf.times import compute_elapsed_time, convert_calendar, is_date_array
from physftm_jax.io.options import Names, parse_names
from physftm_jax.io.sources.matching import get_model_variables
from physftm_jax.io.sources.point_dataset import PointDataset
from physftm_jax.io.units import are_same_units, format_with_units, get_units

# Depths this close, in metres, are one level.
_LEVEL_TOLERANCE = 5


def make_point_axis(points: PointDataset, name: str, direction: str) -> Axis:
    """Return an axis for the variable `name`. Of its coordinates, only the sign counts."""
    degrees = {"x": "degrees_east", "y": "degrees_north"}.get(direction, "")
    units = degrees if points.is_angle(name) else get_units(points.dataset[name])
    ends = (-1, 0) if points.dataset[name].max() <= 0 else (0, 1)
    return Axis(name, ends, "open", units, direction)


def make_point_axes(points: PointDataset) -> list[Axis]:
    """Return an axis for each direction along which `points` lie."""
    return [
        make_point_axis(points, name, direction) for direction, name in points.directions.items()
    ]


def find_axes(points: PointDataset, axes: Sequence[Axis]) -> list[str | None]:
    """Return the variable of `points` that stands for each of `axes`."""
    names = []
    for axis in axes:
        name = points.find_axis(axis.name, axis.direction)
        is_angle = name is not None and points.is_angle(name)
        if is_angle and not in_degrees(axis) and axis.direction in points.projected:
            name, is_angle = points.projected[axis.direction], False
        is_index = axis.size > 2 and axis.origin <= 1 and (np.diff(axis.coordinates) == 1).all()
        is_declared = name is not None and (is_angle or get_units(points.dataset[name]))
        is_comparable = axis.units or in_degrees(axis) or (is_index and is_angle)
        if is_declared and is_comparable and is_angle != in_degrees(axis) and name != axis.name:
            raise InputError(
                f"{name} of {points.label} cannot stand for "
                f"{format_with_units(axis.name, axis.units)}, as only one is in degrees; project "
                "the positions, or choose with --columns."
            )
        names.append(name)
    return names


def require_axes(points: PointDataset, axes: Sequence[Axis]) -> list[str]:
    """Return `find_axes`, which must find all of `axes` and leave no position that varies."""
    names = find_axes(points, axes)
    if not axes or None in names:
        absent = axes[names.index(None)].name if axes else "lon"
        raise InputError(
            f"{points.label} has no {absent if axes else 'positions'} among "
            f"{', '.join(map(str, points.dataset.variables))[:200]}; name the column as "
            f"--columns={absent}=COLUMN, or list the stations' positions in --stations=FILE. "
            "One station may have the lines `Latitude: 54.2` and `Longitude: 7.9` above its header."
        )
    for direction, name in points.directions.items():
        is_unused = name not in names and direction not in [axis.direction for axis in axes]
        if is_unused and points.dataset[name].min() < points.dataset[name].max():
            raise InputError(
                f"{name} varies in {points.label}, and the axes are "
                f"{', '.join(axis.name for axis in axes)}; select a level, or disregard it "
                f"with --columns={name}=none."
            )
    return [name for name in names if name]


def check_levels(datasets: Sequence[PointDataset], axes: Sequence[Axis]) -> None:
    """Without a vertical axis, raise `InputError` if `datasets` lie at depths far apart."""
    if any(axis.direction == "z" for axis in axes):
        return
    levels = [(points.level, points) for points in datasets if points.level is not None]
    for level, points in levels:
        (first_level, first), name = levels[0], points.find_axis("z", "z")
        if abs(level - first_level) > max(_LEVEL_TOLERANCE, 0.1 * first_level):
            raise InputError(
                f"{name} is {level:g} in {points.label} and {first_level:g} in {first.label}; "
                f"give one level, or disregard it with --columns={name}=none."
            )


def _list_shared_measurements(
    datasets: Sequence[PointDataset], axis_names: Sequence[list[str]]
) -> list[str]:
    """Return a grid's fields, or else all that datasets with a variable in common have measured."""
    names: list[str] = []
    for points, axes in zip(datasets, axis_names, strict=True):
        paired = {
            points.find_variable(n, _get_attributes(n, datasets), len(names) == 1) for n in names
        }
        if names and not paired - {None}:
            break
        names += [name for name in points.list_measurements(axes) if name not in paired]
        if points.is_grid:
            break
    return sorted(names, key=str.casefold)


def choose_variables(
    datasets: Sequence[PointDataset],
    axis_names: Sequence[list[str]],
    variables: Names,
    model: BaseModel | None,
) -> dict[str, dict[Any, Any]]:
    """Return the attributes of each channel: of `variables`, of `model`, or of all measurements."""
    names = parse_names(variables) if model is None else get_model_variables(model, variables)
    if not (names := names or _list_shared_measurements(datasets, axis_names)):
        raise InputError(
            f"{datasets[0].label} has no measured numbers; add a column, or name one with "
            "--variables."
        )
    for name in names:
        if not any(points.find_variable(name, {}, len(names) == 1) for points in datasets):
            pairs = zip(datasets, axis_names, strict=True)
            available = dict.fromkeys(
                n for points, axes in pairs for n in points.list_measurements(axes)
            )
            raise InputError(
                f"The data have no variable {name!r}; they hold {', '.join(available) or 'none'}. "
                f"Choose with --variables, or pair them as --columns={name}=COLUMN."
            )
        if any(find_name(name, axes) for axes in axis_names):
            raise InputError(
                f"{name} is an axis; to reconstruct it, give --columns=h={name} and --variables=h."
            )
    if len({name.casefold() for name in names}) < len(names):
        raise InputError(f"A variable comes twice in {','.join(names)}; name each once.")
    return {name: _get_attributes(name, datasets) for name in names}


def _get_attributes(name: str, datasets: Sequence[PointDataset]) -> dict[Any, Any]:
    for points in datasets:
        if match := points.find_variable(name, {}, False):
            attrs = points.dataset.variables[match].attrs
            return {key: value for key, value in attrs.items() if key != "problem"}
    return {}


def find_time_origin(datasets: Sequence[PointDataset]) -> tuple[Any, str]:
    """Return the earliest time in the first dataset's calendar, and what times count."""
    timeless = [points for points in datasets if points.time is None]
    if len(timeless) == len(datasets):
        return None, ""
    if timeless:
        raise InputError(
            f"{timeless[0].label} has no times; name their column as --columns=time=COLUMN."
        )
    arrays = (points.timestamps.values.ravel() for points in datasets)
    starts = [
        valid.min(keepdims=True) for times in arrays if (valid := times[pd.notna(times)]).size
    ]
    if not starts:
        raise InputError(
            f"{datasets[0].time} is empty in {datasets[0].label}; give each row its time."
        )
    comparable = [start for start in starts if convert_calendar(starts[0][0], start) is start]
    origin = min(comparable, key=lambda start: compute_elapsed_time(start, starts[0][0])[0])
    if is_date_array(origin):
        return origin[0], "dates"
    time_units = next(
        filter(None, (get_units(points.dataset[points.time]) for points in datasets)), ""
    )
    for points in datasets:
        check_time_units(points, time_units)
    return float(origin[0]), time_units


def check_time_units(points: PointDataset, time_units: str) -> None:
    units = get_units(points.dataset[points.time])
    if time_units not in ("", "dates") and units and not are_same_units(units, time_units):
        raise InputError(
            f"{points.label} counts time in {units}, and not {time_units}; convert it."
        )
