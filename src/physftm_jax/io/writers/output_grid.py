"""Reading `--grid`: the output coordinates, under the names of the input's dimensions."""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.coordinates import find_matching_axis, get_axis_coordinate, get_direction
from physftm_jax.io.cf.names import is_index_coordinate
from physftm_jax.io.cf.times import find_time_dim, get_time_coordinate
from physftm_jax.io.sources.gridded import GriddedSource
from physftm_jax.io.units import are_same_units, get_units
from physftm_jax.io.writers.resolution import AxisSpan, Resolution, parse_steps

# The attributes of an input coordinate that hold for any other values along its axis.
_AXIS_ATTRIBUTES = ("standard_name", "long_name", "units", "calendar", "axis", "positive")


def _match_axes(grid: xr.Dataset, record: GriddedSource) -> dict[str, Hashable]:
    """Return the variable of `grid` for each dimension of `record` that it has.

    Raise `InputError` for any other coordinate, since the output would not be at its positions.
    """
    candidates = [n for n in grid.variables if n in grid.coords or get_direction(grid, n)]
    matches = {
        a.name: find_matching_axis(grid, candidates, a.name, a.direction) for a in record.axes
    }
    if record.time_dim is not None:
        is_named = record.time_dim in candidates
        matches[record.time_dim] = record.time_dim if is_named else find_time_dim(grid, candidates)
    names = {dim: name for dim, name in matches.items() if name is not None}
    dims = [dim for name in names.values() for dim in grid[name].dims]
    are_vectors = all(grid[name].ndim <= 1 and grid[name].size for name in names.values())
    if not are_vectors or len(set(dims)) < len(dims):
        raise InputError(
            f"The grid's {', '.join(map(str, names.values()))} are not the axes of a grid; give "
            "each one as a list of values along a dimension of its own."
        )
    unmatched = ", ".join(
        str(name)
        for name in candidates
        if name not in names.values()
        and not _is_redundant(grid[name], record, {*dims, record.trajectory_dim})
    )
    if unmatched or not names:
        problem = f"{unmatched} match no axis of the data" if unmatched else "axes are absent"
        raise InputError(f"The grid's {problem}; give coordinates among {', '.join(matches)}.")
    return names


def _is_redundant(coordinate: xr.DataArray, record: GriddedSource, matched_dims: set) -> bool:
    """Return whether `coordinate` only labels `matched_dims`, or repeats one of `record`."""
    if coordinate.name in record.dataset.coords and not set(coordinate.dims) & matched_dims:
        source = record.dataset[coordinate.name]
        return np.array_equal(source.values.ravel(), coordinate.values.ravel())
    return set(coordinate.dims) <= matched_dims or coordinate.size == 1


def read_grid(grid: xr.Dataset, record: GriddedSource) -> dict[str, xr.Variable]:
    """Return the new coordinate of each dimension of `record` that `grid` has."""
    auxiliary = {d: c for d in grid.dims if (c := get_axis_coordinate(grid, d)).name != d}
    grid = grid.drop_vars([coordinate.name for coordinate in auxiliary.values()])
    grid = grid.assign_coords({dim: coordinate.variable for dim, coordinate in auxiliary.items()})

    coordinates = {}
    for dim, name in _match_axes(grid, record).items():
        is_time = dim == record.time_dim
        source = (get_time_coordinate if is_time else get_axis_coordinate)(record.dataset, dim)
        requested = (get_time_coordinate(grid, str(name)) if is_time else grid[name]).variable
        source_units, requested_units = get_units(source), get_units(requested)
        if is_time and requested.attrs and not are_same_units(requested_units, source_units):
            raise InputError(
                f"The grid counts time in {requested_units or None} and the data in "
                f"{source_units or None}; convert one of them."
            )
        if source.name != dim and name == dim and is_index_coordinate(grid[name]) and not is_time:
            raise InputError(
                f"The grid's {name} only numbers cells; give {source.name} in its place."
            )
        attrs = {key: source.attrs[key] for key in _AXIS_ATTRIBUTES if key in source.attrs}
        attrs |= {"units": source_units} if source_units else {}
        attrs = {key: value for key, value in (requested.attrs or attrs).items() if key != "bounds"}
        # CF forbids missing values in a coordinate variable.
        encoding = {
            k: v for k, v in requested.encoding.items() if k not in ("_FillValue", "bounds")
        }
        coordinates[dim] = xr.Variable(dim, np.atleast_1d(requested.values), attrs, encoding)
    return coordinates


def apply_resolution(
    record: GriddedSource, grid: xr.Dataset | None, resolution: Resolution | None
) -> xr.Dataset | None:
    """Return `grid` with evenly spaced coordinates, within `record`, for `resolution`'s axes."""
    spans = [
        AxisSpan(a.name, a.direction, min(a.coordinates), max(a.coordinates), {}, True)
        for a in record.axes
    ]
    if record.time_dim is not None:
        spans.append(AxisSpan(record.time_dim, "t", 0, record.times[-1], {}, True, record.origin))
    if not (steps := parse_steps(resolution, spans)):
        return grid
    coordinates = {} if grid is None else read_grid(grid, record)
    if conflicts := coordinates.keys() & steps.keys():
        raise InputError(f"Both --grid and --resolution set {conflicts.pop()}; give it in one.")
    for span in (span for span in spans if span.name in steps):
        # Under the name of a dimension that numbers cells, whole degrees would be cell numbers.
        is_time = span.name == record.time_dim
        name = span.name if is_time else str(get_axis_coordinate(record.dataset, span.name).name)
        coordinates[name] = span._replace(name=name).make_even_coordinate(steps[span.name])
    return xr.Dataset(coords=coordinates)
