"""A reconstruction on a grid."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

from physftm_jax.io.cf.coordinates import get_axis_coordinate, get_direction, snap_to_points
from physftm_jax.io.cf.times import compute_elapsed_time, get_timestamps
from physftm_jax.io.sources.gridded import GriddedSource, get_stored_order
from physftm_jax.io.writers.base import OutputWriter
from physftm_jax.io.writers.extents import remove_contradicted_extents, remove_extent_attributes
from physftm_jax.io.writers.output_grid import read_grid
from physftm_jax.io.writers.references import LINK_ATTRIBUTES, find_linked_names, get_link
from physftm_jax.io.writers.schema import (
    SAMPLE,
    SAMPLES,
    OutputBlock,
    OutputVariable,
    Region,
)

# The template is held in memory, so a formula term or cell measure for each frame has a limit.
_MAX_LINKED_SIZE = 2**24
_GEOMETRY_ATTRIBUTES = ("featuretype", "cdm_")


@dataclass(frozen=True, eq=False, kw_only=True)
class GridWriter(OutputWriter):
    """An output on a grid. `times` count from the origin of `record`, in its time units."""

    record: GriddedSource
    times: np.ndarray

    @property
    def fields(self) -> Mapping[str, OutputVariable]:
        fields, template_sizes = {}, self.coordinate_template.sizes
        for name in self.record.variables:
            source = self.input_dataset.variables[name]
            sizes = {str(dim): template_sizes.get(dim, size) for dim, size in source.sizes.items()}
            links = {key: link for key in LINK_ATTRIBUTES if (link := get_link(source, key))}
            fields[name] = OutputVariable(sizes, self.record.dtype, source.attrs | links)
        return fields

    @property
    def streamed_dims(self) -> tuple[str, ...]:
        return self.record.time_dim or "", self.record.trajectory_dim, SAMPLE

    @property
    def space(self) -> xr.Dataset:
        """The output's space coordinates, including the auxiliary ones that stand for an axis."""
        template, coordinates = self.coordinate_template, {}
        for name in (axis.name for axis in self.record.axes):
            if name in template.coords:
                coordinates[name] = template[name].variable
            dataset = template if name in template.dims else self.record.dataset
            axis_coordinate = get_axis_coordinate(dataset, name)
            coordinates[str(axis_coordinate.name)] = axis_coordinate.variable
        return xr.Dataset(coords=coordinates)

    def generate_regions(self, blocks: Iterable[OutputBlock]) -> Iterator[Region]:
        record = self.record
        stored_order = get_stored_order(self.space, [axis.name for axis in record.axes])
        for trajectory_index, time_indices, field, layer, sample in blocks:
            indexers = {
                record.trajectory_dim: slice(trajectory_index, trajectory_index + 1),
                record.time_dim: time_indices,
            }
            if layer == SAMPLES:
                indexers[SAMPLE] = slice(sample, sample + 1)
            for channel, name in enumerate(field_name + layer for field_name in record.variables):
                dims = list(self.variables[name].sizes)
                index = tuple(indexers.get(dim, slice(None)) for dim in dims)
                yield Region(
                    name, index, record.arrange(field[..., channel, :], dims, stored_order)
                )


def _select_template(record: GriddedSource) -> xr.Dataset:
    """Return the coordinates of the fields of `record`, and the variables that these refer to."""
    dataset = record.input_dataset
    template = dataset[list(record.variables)]
    names = {
        name
        for name, variable in dataset.data_vars.items()
        if get_direction(dataset, name) in ("x", "y") and set(variable.dims) <= set(template.dims)
    }
    # Bounds can have formula terms of their own.
    for _ in range(3):
        names |= find_linked_names(template.variables.values()) & dataset.variables.keys()
        for name in [name for name in dataset.variables if name in names - {*template.variables}]:
            variable = dataset.variables[name]
            if record.time_dim not in variable.dims or variable.size <= _MAX_LINKED_SIZE:
                template[name] = variable
    return template.drop_vars(record.variables)


def _resample_template(
    template: xr.Dataset, record: GriddedSource, coordinates: Mapping[str, xr.Variable]
) -> xr.Dataset:
    """Replace `coordinates` in `template`, and drop the variables along their dimensions."""
    dataset = record.input_dataset
    template = template.drop_dims(list(coordinates), errors="ignore").assign_coords(coordinates)
    for axis in (axis for axis in record.axes if axis.name not in coordinates):
        coordinate = get_axis_coordinate(dataset, axis.name)
        if coordinate.name in dataset.variables and coordinate.name not in template.variables:
            template = template.assign_coords({coordinate.name: coordinate.variable})
    return template


def plan_grid_output(
    record: GriddedSource, grid: xr.Dataset | None, is_from_points: bool = False
) -> GridWriter:
    """Plan an output on the coordinates of `record`, of which `grid` replaces those it has.

    With `is_from_points`, `record` only lays out the grid on which scattered data are answered.
    """
    dataset = record.input_dataset
    new_coordinates = {} if grid is None else read_grid(grid, record)
    template = _resample_template(_select_template(record), record, new_coordinates).copy().load()
    template.attrs = {
        key: value
        for key, value in dataset.attrs.items()
        if not str(key).lower().startswith(_GEOMETRY_ATTRIBUTES)
    }
    has_new_space = is_from_points or bool(new_coordinates.keys() - {record.time_dim})
    has_new_times = record.time_dim is not None and (
        is_from_points or record.time_dim in new_coordinates
    )
    remove_extent_attributes(template.attrs, space=has_new_space, time=has_new_times)
    remove_contradicted_extents(template)
    if has_new_space:
        for variable in template.variables.values():
            variable.attrs.pop("GeoTransform", None)

    times = np.zeros(1)
    if record.time_dim is not None:
        timestamps = get_timestamps(
            template if record.time_dim in template.dims else dataset, record.time_dim
        )
        times = snap_to_points(compute_elapsed_time(timestamps, record.origin), record.times)
    return GridWriter(
        coordinate_template=template,
        input_dataset=dataset,
        is_input_grid=not (has_new_space or has_new_times),
        record=record,
        times=times,
    )
