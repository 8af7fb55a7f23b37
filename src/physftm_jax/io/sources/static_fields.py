"""Fields that go with a record and do not change in time, such as its mask or a forcing."""

from collections.abc import Hashable, Sequence

import numpy as np
import xarray as xr
from scipy.spatial import cKDTree

from physftm_jax.basis.axes import Axis
from physftm_jax.basis.sphere import in_degrees
from physftm_jax.errors import InputError
from physftm_jax.io.cf.coordinates import (
    find_matching_axis,
    find_nearest_index,
    get_axis_coordinate,
    get_axis_points,
    get_direction,
    get_unique_coordinates,
    is_geographic,
    is_wrapping_longitude,
    read_axis,
    wrap_longitudes,
)
from physftm_jax.io.cf.geometries import find_variable_types
from physftm_jax.io.cf.names import DIRECTIONS, is_index_coordinate
from physftm_jax.io.cf.values import mask_invalid_values
from physftm_jax.io.sources.datasets import open_dataset
from physftm_jax.io.units import are_convertible, get_conversion, get_units

StaticField = str | xr.DataArray


def get_located_variable(dataset: xr.Dataset, name: Hashable) -> xr.DataArray:
    """Return the variable `name` with the dataset's positions among its coordinates."""
    types = find_variable_types(dataset)
    return dataset.set_coords([n for n in types if types[n] in DIRECTIONS and n != name])[name]


def find_static_field(field: StaticField, dataset: xr.Dataset) -> xr.DataArray:
    """Return the variable that `VAR` names in `dataset`, or `FILE:VAR`, or `field` itself."""
    if isinstance(field, xr.DataArray):
        return field
    if not isinstance(field, str):
        raise InputError(f"A {type(field).__name__} has no named axes; give a DataArray or a name.")
    path, _, name = ("", "", field) if field in dataset.variables else field.rpartition(":")
    dataset = open_dataset(path, [name]) if path else dataset
    if name not in dataset.variables:
        raise InputError(
            f"There is no variable {name!r} in {path or 'the data'}; name one of "
            f"{', '.join(map(str, dataset.data_vars))}, or give FILE:VAR."
        )
    return get_located_variable(dataset, name)


def find_static_field_names(
    dataset: xr.Dataset, fields: Sequence[xr.DataArray | None]
) -> list[str]:
    """Return the variables that are `fields`, and so no channels.

    One derived from a channel isn't.
    """
    named = [field for field in fields if field is not None and field.name in dataset.data_vars]
    return [str(field.name) for field in named if _is_whole(field.variable, dataset[field.name])]


def _is_whole(part: xr.Variable, array: xr.DataArray) -> bool:
    """Return whether `part` is all of `array`, or the slice that it has at both its ends."""
    other_dims = set(array.dims) - set(part.dims)
    ends = (array.variable.isel(dict.fromkeys(other_dims, index)) for index in (0, -1))
    return part.shape == array.shape or all(map(part.equals, ends))


def _read_along(array: xr.DataArray, dims: Sequence[Hashable], gap_value: float) -> xr.Variable:
    """Return the values of `array` along `dims`. It must be constant along its other dimensions."""
    values = mask_invalid_values(array.variable, array).astype(np.float64).fillna(gap_value)
    for dim in set(array.dims) - set(dims):
        first = values.isel({dim: 0})
        if not values.broadcast_equals(first):
            raise InputError(
                f"{array.name or 'The field'} changes along {dim}; give one that depends only on "
                "the data's space axes."
            )
        values = first
    return values


def read_static_field(
    array: xr.DataArray,
    grid: xr.Dataset,
    dims: Sequence[str],
    gap_value: float = 0,
    beyond_value: float | None = None,
) -> np.ndarray:
    """Return `array` on the axes `dims` of `grid`, from its nearest cell.

    Missing values become `gap_value`, and cells that `array` does not cover `beyond_value`. Without
    that, it must cover the grid.
    """
    dataset = array.to_dataset(name="")
    matches = {
        dim: find_matching_axis(dataset, array.dims, dim, get_direction(grid, dim)) for dim in dims
    }
    if set(array.dims) - set(matches.values()):
        axes = [read_axis(grid, dim, None) for dim in dims if grid.sizes[dim] > 1]
        if len(axes) == len(dims) and _find_mesh_coordinates(array, axes):
            positions = np.ix_(*(axis.coordinates for axis in axes))
            values = sample_static_field(array, axes, positions, beyond_value or 0)
            return np.broadcast_to(values, [axis.size for axis in axes])
    field = _read_along(array, list(filter(None, matches.values())), gap_value)
    for dim, match in matches.items():
        if match is not None:
            index, is_covered = _find_nearest_cells(dataset, match, grid, dim)
            if beyond_value is None and not is_covered.all():
                points, queries = get_axis_points(dataset, match), get_axis_points(grid, dim)
                raise InputError(
                    f"{array.name or 'The field'} covers {match} from {points.min():g} to "
                    f"{points.max():g}, and is needed from {queries.min():g} to {queries.max():g}; "
                    "give one that covers it."
                )
            field = field.isel({match: index}).where(
                xr.Variable([match], is_covered), beyond_value or 0
            )
    sizes = {match or dim: len(get_axis_points(grid, dim)) for dim, match in matches.items()}
    return field.set_dims(sizes).values


def read_complete_field(
    array: xr.DataArray, grid: xr.Dataset, dims: Sequence[str], domain_mask: np.ndarray
) -> np.ndarray:
    """Return a forcing or a velocity on `grid`. It may have gaps only outside `domain_mask`."""
    values = read_static_field(array, grid, dims, np.nan)
    if np.isnan(values[domain_mask]).any():
        raise InputError(
            f"{array.name or 'A forcing or velocity'} has gaps inside the domain; give it "
            "whole, or give --mask if they are land."
        )
    return np.nan_to_num(values)


def _get_scale(coordinate: xr.DataArray, target_units: str) -> float:
    units = get_units(coordinate)
    is_convertible = units and target_units and are_convertible(units, target_units)
    return get_conversion(str(coordinate.name), units, target_units)[0] if is_convertible else 1


def _find_nearest_cells(
    dataset: xr.Dataset, field_dim: Hashable, grid: xr.Dataset, grid_dim: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the field's stored index for each point of `grid_dim`, and whether it is that near."""
    coordinate, target = (
        get_axis_coordinate(dataset, field_dim),
        get_axis_coordinate(grid, grid_dim),
    )
    if is_index_coordinate(coordinate) != is_index_coordinate(target) and field_dim == grid_dim:
        coordinate, target = dataset[field_dim], grid[grid_dim]
    first_indices = np.unique(get_unique_coordinates(grid, grid_dim)[1], return_index=True)[1]
    if coordinate.name not in dataset.coords:
        if len(coordinate) != len(target):
            raise InputError(
                f"A mask or forcing has {len(coordinate)} points along {field_dim} and the "
                f"grid has {len(target)}; give it coordinates, or put it on that grid."
            )
        return first_indices, np.ones(len(first_indices), bool)
    is_index = is_index_coordinate(coordinate)
    points = coordinate.values if is_index else get_axis_points(dataset, field_dim)
    queries = np.atleast_1d(target.values).astype(np.float64)[first_indices]
    lags = queries[:, None] * _get_scale(target, get_units(coordinate)) - coordinate.values
    distances = np.abs((lags + 180) % 360 - 180 if is_wrapping_longitude(target) else lags)
    return distances.argmin(1), distances.min(1) <= np.abs(np.diff(points)).max(initial=1e-6)


def _find_mesh_coordinates(array: xr.DataArray, axes: Sequence[Axis]) -> dict[int, xr.DataArray]:
    """Return the coordinate of `array` for each of `axes` along which its cells form no grid."""
    dataset, coordinates = array.to_dataset(name=""), {}
    for index, axis in enumerate(axes):
        names = [
            name
            for name in array.coords
            if array[name].ndim
            and (
                name == axis.name
                or (axis.direction and get_direction(dataset, name) == axis.direction)
            )
            and (axis.direction == "z" or is_geographic(array[name]) == in_degrees(axis))
        ]
        if names and not set(names) & set(array.dims):
            coordinates[index] = array[names[0]]
    return coordinates


def sample_static_field(
    array: xr.DataArray,
    axes: Sequence[Axis],
    positions: Sequence[np.ndarray],
    beyond_value: float = 0,
) -> np.ndarray:
    """Return `array` at each axis's `positions`, which broadcast, from its nearest cell."""
    dataset, mesh = array.to_dataset(name=""), _find_mesh_coordinates(array, axes)
    indexers: dict[Hashable, np.ndarray] = {}
    is_covered = np.ones((), bool)
    if mesh:
        indexers, is_covered = _find_nearest_mesh_cells(mesh, axes, positions)
    for index, (axis, queries) in enumerate(zip(axes, positions, strict=True)):
        free_dims = [dim for dim in array.dims if dim not in indexers]
        dim = (
            None
            if index in mesh
            else find_matching_axis(dataset, free_dims, axis.name, axis.direction)
        )
        if dim is None:
            continue
        coordinate = get_axis_coordinate(dataset, dim)
        if coordinate.name not in dataset.coords:
            raise InputError(
                f"{array.name or 'The mask'} has no values for {dim}; give it coordinates."
            )
        points, point_index = get_unique_coordinates(dataset, dim)
        queries = queries / _get_scale(coordinate, axis.units)
        if is_wrapping_longitude(coordinate):
            queries = wrap_longitudes(queries, (points[0] + points[-1]) / 2)
        nearest = find_nearest_index(points, queries)
        indexers[dim] = np.unique(point_index, return_index=True)[1][nearest]
        is_covered = is_covered & (
            np.abs(points[nearest] - queries) <= np.diff(points).max(initial=1e-6)
        )
    values = _read_along(array, list(indexers), 0).transpose(*indexers).values
    return np.where(is_covered, values[tuple(indexers.values())], beyond_value)


def _find_nearest_mesh_cells(
    mesh: dict[int, xr.DataArray], axes: Sequence[Axis], positions: Sequence[np.ndarray]
) -> tuple[dict[Hashable, np.ndarray], np.ndarray]:
    """Return the indices of the cells nearest to `positions`, and whether the mesh covers those."""

    def embed(components: Sequence[np.ndarray]) -> np.ndarray:
        columns = dict(zip(mesh, np.broadcast_arrays(*components), strict=True))
        angles = {axes[index].direction: index for index in mesh if in_degrees(axes[index])}
        if {"x", "y"} <= angles.keys():
            lon, lat = (np.radians(columns.pop(angles[direction])) for direction in "xy")
            sphere = [np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]
            return np.stack([*sphere, *(1e-3 * x / axes[i].extent for i, x in columns.items())], -1)
        return np.stack(list(columns.values()), -1)

    scaled = (x.variable.to_base_variable() * _get_scale(x, axes[i].units) for i, x in mesh.items())
    arrays = xr.broadcast(*map(xr.DataArray, scaled))
    cells = embed([array.values for array in arrays])
    # A list of points has no edge. A curvilinear grid ends two cells beyond its own.
    steps = [np.linalg.norm(np.diff(cells, axis=axis), axis=-1) for axis in range(cells.ndim - 1)]
    max_distance = 2 * max(map(np.nanmedian, steps)) if len(steps) > 1 else np.inf
    is_valid = ~np.isnan(cells).any(-1)
    distances, nearest = cKDTree(cells[is_valid]).query(embed([positions[index] for index in mesh]))
    indices = (index[nearest] for index in np.nonzero(is_valid))
    return dict(zip(arrays[0].dims, indices, strict=True)), distances <= max_distance
