"""Choosing whether a gridded input is solved on its grid or as points."""

from collections.abc import Sequence

import numpy as np

from physftm_jax.errors import InputError
from physftm_jax.io.cf.coordinates import find_trajectory_dim, get_axis_coordinate
from physftm_jax.io.cf.names import HORIZONTAL_TYPES, classify_name, find_name, is_index_coordinate
from physftm_jax.io.sources.gridded import GriddedSource
from physftm_jax.io.sources.opening import ObservationSource
from physftm_jax.io.sources.point_dataset import PointDataset
from physftm_jax.io.writers.resolution import Resolution

# A grid's errors are used, by reading it as points, if they differ this much and it is this small.
_MIN_ERROR_RATIO, _MAX_VALUE_COUNT = 2, 2**22


def list_resolution_names(resolution: Resolution | None) -> list[str]:
    """Return the axes that `resolution` names, with "" for a bare step or `auto`."""
    if resolution is None or not isinstance(resolution, str | int | float):
        return list(map(str, resolution or ()))
    return [part.rpartition("=")[0].strip() for part in str(resolution).split(",")]


def requires_points(
    source: ObservationSource, output_points: PointDataset | None, resolution: Resolution | None
) -> bool:
    """Return whether the data or the output have positions that the grid's axes cannot express."""
    first = source.point_datasets[0]
    if source.scattered or (output_points is not None and not output_points.is_grid):
        return True
    meshes = [
        first.dataset[name] for name in first.horizontal.values() if first.dataset[name].ndim == 2
    ]
    dims = {dim for mesh in meshes for dim in mesh.dims}
    lines = [get_axis_coordinate(first.dataset, dim) for dim in dims]
    if all(line.name not in dims for line in lines):
        return False
    # The grid is curvilinear, and is otherwise read by its own x and y, or by cell number.
    is_geographic = any(first.is_angle(str(mesh.name)) for mesh in meshes)
    is_numbered = all(map(is_index_coordinate, lines))
    if output_points is not None:
        output = output_points.dataset
        positions = [n for n in output_points.horizontal.values() if n not in dims]
        if any(map(output_points.is_angle, positions)) or (positions and not is_geographic):
            is_same_mesh = all(
                mesh.name in output and mesh.equals(output[mesh.name]) for mesh in meshes
            )
            has_axes = not is_numbered and all(line.name in output.coords for line in lines)
            return not (is_same_mesh or has_axes)
    types = [classify_name(name) if name else "x" for name in list_resolution_names(resolution)]
    if is_geographic and {"lon", "lat"} & set(types):
        return True
    mesh_names = {mesh.name for mesh in meshes} & set(list_resolution_names(resolution))
    return bool(mesh_names) or (is_numbered and bool(set(types) & set(HORIZONTAL_TYPES)))


def has_uneven_errors(points: PointDataset, variables: Sequence[str]) -> bool:
    """Return whether a grid declares standard errors that one noise level cannot stand for."""
    dataset = points.dataset
    for name in variables or dataset.data_vars:
        if name not in dataset or points.find_linked_errors(str(name)) is None:
            continue
        has_runs = dataset.sizes.get(find_trajectory_dim(dataset, dataset[name].dims), 1) > 1
        if has_runs or dataset[name].size > _MAX_VALUE_COUNT or not points.horizontal:
            return False
        errors = points.read_errors(str(name), False)
        if errors is not None and (values := errors.values[errors.values > 0]).size:
            low, high = np.quantile(values, [0.01, 0.99])
            if high > _MIN_ERROR_RATIO * low:
                return points.is_rectilinear
    return False


def check_resolution(gridded: GriddedSource, resolution: Resolution | None) -> None:
    """Raise `InputError` if a step of `resolution` would be taken in units that it does
    not mean."""
    if resolution == "auto":
        return
    for name in list_resolution_names(resolution):
        for axis in (axis for axis in gridded.axes if axis.direction != "z"):
            coordinate = get_axis_coordinate(gridded.dataset, axis.name)
            is_unnumbered = coordinate.name not in gridded.dataset.variables
            is_angle = classify_name(name) in ("lon", "lat") and not find_name(
                name, gridded.axis_names
            )
            is_projected = (
                axis.direction and axis.units and not axis.units.lower().startswith(("deg", "°"))
            )
            if (is_unnumbered and not name) or (is_angle and (is_unnumbered or is_projected)):
                steps = ",".join(f"{a.name}=STEP" for a in gridded.axes if a.direction != "z")
                units = "cell numbers" if is_unnumbered else axis.units
                raise InputError(
                    f"{axis.name} is in {units}, and the data have no other positions; add their "
                    f"coordinates, or give --resolution={steps} for steps in {units}."
                )
