"""Space axes, from a dataset's coordinates."""

from collections.abc import Hashable, Iterable

import numpy as np
import xarray as xr

from physftm_jax.basis.axes import Axis, Boundary
from physftm_jax.basis.sphere import in_degrees
from physftm_jax.errors import InputError
from physftm_jax.io.cf.names import (
    DIRECTIONS,
    TYPE_KEY,
    get_variable_type,
    is_index_coordinate,
    normalize_name,
)
from physftm_jax.io.cf.values import MAX_FLOAT_VALUE
from physftm_jax.io.units import get_units

TRAJECTORY_DIM = "trajectory"

_ENSEMBLE_NAMES = {
    "number",
    "realization",
    "member",
    "memberid",
    "ensemble",
    "ensemblemember",
    "ens",
}
# A full circle may repeat a few columns. A wider range is not in degrees.
MAX_LONGITUDE_RANGE = 400


def is_ensemble_coordinate(name: Hashable, variable: xr.Variable) -> bool:
    """Return whether `variable` counts independent runs or ensemble members."""
    if TYPE_KEY in variable.encoding:
        return variable.encoding[TYPE_KEY] == "trajectory"
    labels = {normalize_name(name), str(variable.attrs.get("standard_name"))}
    return name == TRAJECTORY_DIM or bool(labels & _ENSEMBLE_NAMES)


def find_trajectory_dim(dataset: xr.Dataset, dims: Iterable[Hashable]) -> str | None:
    """Return the one of `dims` that counts runs, if any does."""
    variables, absent = dataset.variables, xr.Variable((), 0)
    candidates = [str(d) for d in dims if is_ensemble_coordinate(d, variables.get(d, absent))]
    if len(long_dims := [dim for dim in candidates if dataset.sizes[dim] > 1]) > 1:
        raise InputError(
            f"The dimensions {' and '.join(long_dims)} both count runs; select one value of either."
        )
    return next(iter(long_dims or candidates), None)


def find_nearest_index(points: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index of the closest of the ascending `points` to each of `queries`."""
    return np.searchsorted((points[1:] + points[:-1]) / 2, queries)


def snap_to_points(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return `queries`, with those that differ from one of `points` by rounding replaced by it."""
    points = np.sort(points)
    closest = points[find_nearest_index(points, queries)]
    step = np.diff(points).min() if len(points) > 1 else 0
    return np.where(np.abs(queries - closest) <= 1e-3 * step, closest, queries)


def find_bounds_names(dataset: xr.Dataset) -> set[str]:
    """Return the variables that hold the edges of a coordinate's cells."""
    variables = dataset.variables.values()
    names = (variable.attrs.get(key) for variable in variables for key in ("bounds", "climatology"))
    return {name for name in names if isinstance(name, str)}


def is_geographic(array: xr.DataArray, directions: str = "xy") -> bool:
    """Return whether `array` is a longitude (direction "x") or a latitude ("y")."""
    variable_type = get_variable_type(array.name, array)
    return variable_type in ("lon", "lat") and DIRECTIONS[variable_type] in directions


def find_location_names(dataset: xr.Dataset) -> list[Hashable]:
    """Return the longitudes and latitudes that are stored as variables and not as coordinates."""
    return [name for name in _find_geographic_names(dataset) if name in dataset.data_vars]


def _find_geographic_names(dataset: xr.Dataset) -> list[Hashable]:
    bounds_names = find_bounds_names(dataset)
    return [
        name
        for name, variable in dataset.variables.items()
        if variable.ndim <= 2
        and get_variable_type(name, variable) in ("lon", "lat")
        and name not in bounds_names
    ]


def get_axis_coordinate(dataset: xr.Dataset, dim: Hashable) -> xr.DataArray:
    """Return the coordinate of `dim` or, where that is an index, the one longitude or latitude
    that changes along `dim` alone."""
    coordinate = dataset[dim]
    if dim not in dataset.dims or not is_index_coordinate(coordinate):
        return coordinate
    lines = []
    for array in map(dataset.__getitem__, set(_find_geographic_names(dataset)) - {dim}):
        if dim in array.dims and array.size:
            line = array.isel({other: 0 for other in array.dims if other != dim}, drop=True)
            if (array.variable == line.variable).all() and np.diff(line.values).all():
                lines.append(line)
    return lines[0] if len(lines) == 1 else coordinate


def get_direction(dataset: xr.Dataset, name: Hashable) -> str:
    """Return "x", "y" or "z" for the variable or dimension `name`, or "" if it is unknown."""
    directions = DIRECTIONS | ({} if name in dataset.data_vars else {"level": "z"})
    arrays = get_axis_coordinate(dataset, name), dataset[name]
    types = (get_variable_type(array.name, array) for array in arrays)
    return next((directions[key] for key in types if key in directions), "")


def find_matching_axis(
    dataset: xr.Dataset, candidates: Iterable[Hashable], name: str, direction: str
) -> Hashable | None:
    """Return the one of `candidates` that has this `name` or, failing that, this `direction`."""
    if name in (candidates := list(candidates)):
        return name
    aligned = [
        other for other in candidates if direction and get_direction(dataset, other) == direction
    ]
    return min(aligned, key=lambda other: dataset[other].ndim, default=None)


def is_longitude(dataset: xr.Dataset, dim: Hashable) -> bool:
    return is_geographic(get_axis_coordinate(dataset, dim), "x")


def is_wrapping_longitude(array: xr.DataArray) -> bool:
    """Return whether `array` is a longitude in degrees, so that values 360 apart coincide."""
    return is_geographic(array, "x") and np.ptp(array.values) < MAX_LONGITUDE_RANGE


def is_longitude_axis(axis: Axis) -> bool:
    """Return whether coordinates of `axis` that are 360 apart coincide."""
    return axis.direction == "x" and in_degrees(axis)


def get_unique_coordinates(dataset: xr.Dataset, dim: Hashable) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct points of `dim` in float64, and each stored position's index among them.

    The points ascend, so a flipped axis reads the same. Longitude continues across its seam.
    """
    coordinate = get_axis_coordinate(dataset, dim)
    values = np.atleast_1d(coordinate.values)
    if values.dtype.kind not in "iuf":
        raise InputError(
            f"The coordinates of {dim} are not numbers, so it is no space axis; select one value "
            f"of it, or give --columns={TRAJECTORY_DIM}={dim} if it counts independent runs."
        )
    values = values.astype(np.float64)
    if not (np.abs(values) < MAX_FLOAT_VALUE).all():
        raise InputError(f"Some coordinates of {dim} are missing; drop those cells.")
    if coordinate.name in dataset.variables and is_wrapping_longitude(coordinate):
        values = _move_seam_to_widest_gap(values)
    return np.unique(values, return_inverse=True)


def get_axis_points(dataset: xr.Dataset, dim: Hashable) -> np.ndarray:
    return get_unique_coordinates(dataset, dim)[0]


def _move_seam_to_widest_gap(longitudes: np.ndarray) -> np.ndarray:
    is_repeat = longitudes - longitudes.min() > 360 - 1e-4
    wrapped = snap_to_points(longitudes - 360, longitudes[~is_repeat])
    values = np.where(is_repeat, wrapped, longitudes)
    points = np.unique(values)
    gaps = np.diff(points, append=points[0] + 360)
    if gaps.max() < 1.5 * gaps[-1]:
        return values
    return np.where(values > points[gaps.argmax()], values, values + 360)


def unwrap_longitudes(longitudes: np.ndarray) -> np.ndarray:
    """Return `longitudes` in one interval, in their own convention if its seam is not
    among them."""
    values = _move_seam_to_widest_gap(longitudes if np.ptp(longitudes) < 360 else longitudes % 360)
    return values - 360 if values.min() >= 180 and values.max() > 360 else values


def wrap_longitudes(longitudes: np.ndarray, center: float) -> np.ndarray:
    """Return the same `longitudes` within 180 degrees of `center`."""
    return longitudes - 360 * np.round((longitudes - center) / 360)


def read_axis(dataset: xr.Dataset, dim: str, boundary: Boundary | None) -> Axis:
    """Return the axis of `dim`.

    Without `boundary` it is open, unless it is a circle of longitude.
    """
    points = get_axis_points(dataset, dim)
    if boundary is None:
        step = np.ptp(points) / max(len(points) - 1, 1)
        is_circle = is_longitude(dataset, dim) and abs(np.ptp(points) + step - 360) < 0.01 * step
        boundary = "periodic" if is_circle else "open"
    units = get_units(get_axis_coordinate(dataset, dim))
    return Axis(dim, tuple(points), boundary, units, get_direction(dataset, dim))


def make_axis_attributes(axis: Axis) -> dict[str, str]:
    """Return the attributes from which `read_axis` would read the units and direction of `axis`."""
    attrs = {"units": axis.units, "axis": axis.direction.upper()}
    return {key: value for key, value in attrs.items() if value}
