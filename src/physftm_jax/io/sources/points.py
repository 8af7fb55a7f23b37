"""All observations as points: their axes, their table and their domain."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from physftm_jax.basis.axes import Axis, Boundary
from physftm_jax.caching import cached_property
from physftm_jax.inference.model import BaseModel
from physftm_jax.io.cf.names import DIRECTIONS, classify_name, find_name
from physftm_jax.io.options import Names, ReadOptions, parse_names
from physftm_jax.io.sources.counts import count_values_per_cell
from physftm_jax.io.sources.domain import DomainMask
from physftm_jax.io.sources.gridded import GriddedSource, open_gridded_source, parse_boundaries
from physftm_jax.io.sources.matching import check_boundaries
from physftm_jax.io.sources.merging import merge_sources
from physftm_jax.io.sources.observation_table import ObservationTable
from physftm_jax.io.sources.opening import ObservationSource
from physftm_jax.io.sources.pairing import check_levels, make_point_axes, make_point_axis
from physftm_jax.io.sources.point_dataset import PointDataset
from physftm_jax.io.units import get_units

# Never-observed cells of a grid are no land if this fraction of all observations lies there.
_MAX_LAND_OBSERVATION_FRACTION = 0.05


@dataclass(frozen=True, eq=False)
class PointSource:
    """The observations of `source` as points.

    Where they have several kinds of position, the axes are those of `model`, of a gridded dataset,
    of `output_points`, or those named in `preferred_axes`, in that order.
    """

    source: ObservationSource
    model: BaseModel | None
    variables: Names
    periodic: Names
    zero_boundary: Names
    read_options: ReadOptions
    output_points: PointDataset | None = None
    preferred_axes: Sequence[str] = ()

    @cached_property
    def _gridded(self) -> GriddedSource | None:
        if (dataset := self.source.gridded) is None:
            return None
        requested = parse_names(self.variables) or [
            c.name for c in getattr(self.model, "channels", ())
        ]
        names = [name for name in requested if name in dataset]
        return open_gridded_source(dataset, names, quality=self.read_options.quality).sort_axes()

    @cached_property
    def grid_axes(self) -> Sequence[Axis] | None:
        """The axes of the gridded dataset, unless it is curvilinear."""
        gridded = self._gridded if self.source.point_datasets[0].is_rectilinear else None
        return None if gridded is None else gridded.axes

    @cached_property
    def axes(self) -> Sequence[Axis]:
        if self.model is not None:
            return self.model.axes
        if self.grid_axes is not None:
            return self.grid_axes
        datasets = self.source.point_datasets
        first, axes = datasets[0], {axis.direction: axis for axis in make_point_axes(datasets[0])}
        # Files that each have one depth make a vertical axis together.
        has_levels = len({points.level for points in datasets}) > 1 and "z" not in axes
        if has_levels and all(points.find_axis("z", "z") for points in datasets):
            name = str(first.find_axis("z", "z"))
            axes["z"] = Axis(name, (0, 1), "open", get_units(first.dataset[name]), "z")
        if any(classify_name(name) in ("x", "y") for name in self.preferred_axes):
            axes |= {
                key: make_point_axis(first, name, key) for key, name in first.projected.items()
            }
        if self.output_points is not None:
            for axis in make_point_axes(self.output_points):
                match = first.find_axis(axis.name, axis.direction)
                if axis.direction in axes and match:
                    if not self.output_points.is_angle(axis.name):
                        match = first.projected.get(axis.direction, match)
                    units = axis.units or make_point_axis(first, match, axis.direction).units
                    axes[axis.direction] = dataclasses.replace(axis, units=units)
            output = self.output_points.input_dataset
            dims = [
                str(dim) for dim in output.dims if dim in first.dataset and dim in output.coords
            ]
            axes = axes or {dim: Axis(dim, (0, 1)) for dim in dims if not classify_name(dim)}
        return sorted(axes.values(), key=lambda axis: axis.direction or axis.name, reverse=True)

    @cached_property
    def boundaries(self) -> dict[str, Boundary]:
        """The boundaries that were requested, by the name of their axis."""
        axis_names = [axis.name for axis in self.axes]
        by_direction = {axis.direction: axis.name for axis in self.axes if axis.direction}

        def resolve_names(names: Names) -> list[str]:
            return [
                find_name(name, axis_names)
                or by_direction.get(DIRECTIONS.get(classify_name(name), ""), name)
                for name in parse_names(names)
            ]

        names = map(resolve_names, (self.periodic, self.zero_boundary))
        boundaries = parse_boundaries(axis_names, *names)
        if self.model is not None:
            check_boundaries(self.model, axis_names, boundaries)
        return boundaries

    @cached_property
    def table(self) -> ObservationTable:
        datasets = self.source.point_datasets
        check_levels([*datasets, *filter(None, [self.output_points])], self.axes)
        return merge_sources(
            datasets, self.axes, self.variables, self.model, self.read_options, self.source.mask
        )

    @cached_property
    def domain(self) -> tuple[DomainMask, str]:
        """The mask, without the land that the gridded dataset implies, and a note on that land."""
        mask, gridded = self.source.mask, self._gridded if self.model is None else None
        if gridded is None or not mask.infers_land:
            return DomainMask(mask.field, mask.is_explicit), ""
        inside = mask.read_on_grid(gridded.dataset, gridded.axis_names)
        value_counts, frame_count = count_values_per_cell(gridded, inside)
        without_land, note = mask.exclude_land(gridded, value_counts, frame_count)
        rows = self.table.rows
        land_count = (~without_land.sample(self.axes, list(rows.positions.T))).sum()
        point_count = len(rows.times) - value_counts.sum() / len(gridded.variables)
        if self.source.scattered and land_count > _MAX_LAND_OBSERVATION_FRACTION * max(
            point_count, 1
        ):
            return DomainMask(mask.field), ""
        return without_land, note
