"""Planning the result of scattered observations: a grid from a file or a resolution, or points."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax.api.region import Region, choose_region
from physftm_jax.api.targets import GridTarget, PointTarget, Target
from physftm_jax.basis.axes import Axis
from physftm_jax.basis.sphere import in_degrees
from physftm_jax.caching import cached_property
from physftm_jax.errors import InputError
from physftm_jax.inference.scatter import shared_step, typical_step
from physftm_jax.io.cf.coordinates import (
    find_bounds_names,
    get_unique_coordinates,
    is_longitude_axis,
    make_axis_attributes,
    read_axis,
    unwrap_longitudes,
)
from physftm_jax.io.csv.reader import ROW_DIM
from physftm_jax.io.limits import check_memory
from physftm_jax.io.sources.gridded import open_gridded_source
from physftm_jax.io.sources.pairing import check_time_units, find_axes
from physftm_jax.io.sources.point_dataset import PointDataset
from physftm_jax.io.sources.points import PointSource
from physftm_jax.io.writers.base import OutputWriter
from physftm_jax.io.writers.gridded import plan_grid_output
from physftm_jax.io.writers.points import plan_point_output
from physftm_jax.io.writers.resolution import AxisSpan, Resolution, parse_steps

_POINT_BYTES = 200


@dataclass(frozen=True, eq=False)
class Plan:
    """The output follows `given`, or else the first source, with the axes of `resolution`."""

    point_source: PointSource
    given: PointDataset | None
    resolution: Resolution | None

    @property
    def _axes(self) -> Sequence[Axis]:
        return self.point_source.table.axes

    @cached_property
    def _spans(self) -> list[AxisSpan]:
        table, spans = self.point_source.table, []
        box = (
            self.point_source.model.axes if self.point_source.model else self.point_source.grid_axes
        )
        for index, (axis, x) in enumerate(zip(self._axes, table.rows.positions.T, strict=True)):
            if box:
                x = np.array(box[index].coordinates)
            elif is_longitude_axis(axis):
                x = unwrap_longitudes(x)
            attrs = make_axis_attributes(axis)
            spans.append(AxisSpan(axis.name, axis.direction, x.min(), x.max(), attrs, bool(box)))
        if table.origin is not None:
            times, clock = table.rows.times, table.time_units
            attrs = {"axis": "T"} | ({} if clock in ("", "dates") else {"units": clock})
            spans.append(
                AxisSpan("time", "t", times.min(), times.max(), attrs, False, table.origin)
            )
        return spans

    def _natural(self, span: AxisSpan) -> xr.Variable:
        """A coordinate for which no step is stated: the model's, or as fine as the observations."""
        point_source, rows = self.point_source, self.point_source.table.rows
        region = choose_region(point_source)
        if span.direction != "t":
            axis = next(each for each in region.axes if each.name == span.name)
            if span.within or span.low == span.high:
                return span.make_coordinate(
                    np.array(axis.coordinates) if span.within else np.array([span.low])
                )
            return span.make_even_coordinate(span.round_step(axis.extent / axis.size))
        if shared_step(rows.times) or span.low == span.high:
            return span.make_coordinate(np.unique(rows.times))
        unit = np.stack([region.unit(index, x) for index, x in enumerate(rows.positions.T)], -1)
        step = typical_step(rows._replace(positions=unit), np.array([a.size for a in region.axes]))
        return span.make_even_coordinate(span.round_step(step or 1))

    @cached_property
    def points(self) -> PointDataset:
        """The output's coordinates, complete."""
        base, first = self.given, self.point_source.source.point_datasets[0]
        if base is None and (self.resolution is None or first.is_rectilinear):
            base = (
                first
                if first.is_grid or len(self.point_source.source.point_datasets) == 1
                else self._together()
            )
        dataset = xr.Dataset() if base is None else base.input_dataset
        names: Sequence[str | None] = (
            [None] * len(self._spans) if base is None else self._names(base)
        )
        if self.given is not None and not any(names):
            raise InputError(
                f"{self.given.label} has no coordinate like "
                f"{', '.join(span.name for span in self._spans)}; give a --grid that does."
            )
        steps, added = parse_steps(self.resolution, self._spans), {}
        self._check_steps(steps)
        for span, name in zip(self._spans, names, strict=False):
            if name and span.name in steps:
                if base is not first:
                    raise InputError(
                        f"Both --grid and --resolution set {span.name}; give it in one."
                    )
                dataset, span = dataset.drop_dims(dataset[name].dims), span._replace(name=name)
                steps[name] = steps[self._spans[names.index(name)].name]
            if span.name in steps:
                added[span.name] = span.make_even_coordinate(steps[span.name])
            elif not name:
                own = first.is_rectilinear and self._names(first)[self._spans.index(span)]
                added[span.name] = (
                    xr.Variable(
                        span.name,
                        np.ravel(first.input_dataset[own]),
                        first.input_dataset[own].attrs,
                    )
                    if own
                    else self._natural(span)
                )
        if base is not None and not added:
            return base
        complete = dataset.assign_coords(added)
        complete.encoding = dataset.encoding
        return PointDataset(complete, "the output" if base is None else base.label)

    def _check_steps(self, steps: Mapping[str, float]) -> None:
        """Raise `InputError` for a step in degrees that can only have been meant as a length."""
        first = self.point_source.source.point_datasets[0]
        for span, axis in zip(self._spans, self._axes, strict=False):
            step = steps.get(span.name, 0)
            if in_degrees(axis) and step > max(span.high - span.low, 0 if first.projected else 45):
                remedy = "--resolution=x=STEP,y=STEP" if first.projected else "a step in degrees"
                raise InputError(
                    f"--resolution is {step:g} for {span.name}, which spans only "
                    f"{span.high - span.low:g} degrees; give {remedy}."
                )

    def _together(self) -> PointDataset:
        """The points of all the sources as one table, with the `source` of each."""
        parts = []
        for points in self.point_source.source.point_datasets:
            names = [str(name) for name in self._names(points)]
            columns = [points.read_positions(n, a) for n, a in zip(names, self._axes, strict=False)]
            columns += [
                points.read_elapsed_time(span.origin) for span in self._spans[len(columns) :]
            ]
            flat = np.stack(
                [each.set_dims(points.get_sizes(names)).values.ravel() for each in columns]
            )
            parts.append((flat[:, ~np.isnan(flat).any(0)], points.label))
        rows = zip(self._spans, np.concatenate([flat for flat, _ in parts], 1), strict=True)
        table = xr.Dataset(
            {span.name: (ROW_DIM, span.make_timestamps(x), span.attrs) for span, x in rows}
        )
        table["source"] = (
            ROW_DIM,
            np.concatenate([[label] * flat.shape[1] for flat, label in parts]),
        )
        table.encoding = {"label": "the output"}
        return PointDataset(table, "the output")

    def _names(self, points: PointDataset) -> list[str | None]:
        """The variable for each axis and, if the data have times, for time."""
        timed = self.point_source.table.origin is not None
        return find_axes(points, self._axes) + [points.time] * timed

    @cached_property
    def located(self) -> list[str]:
        names = [str(name) for name in self._names(self.points)]
        name = self.points.vertical
        if name and name not in names and self.given is not None:
            raise InputError(
                f"The grid's {name} matches no axis of the data; leave it out or, in a table, "
                f"disregard it with --columns={name}=none."
            )
        return names

    @cached_property
    def is_grid(self) -> bool:
        """Whether each coordinate is a dimension of its own, or one value."""
        dataset = self.points.input_dataset
        own = all(name in dataset.dims or dataset[name].size == 1 for name in self.located)
        return own and any(dataset[name].size > 1 for name in self.located[: len(self._axes)])

    @cached_property
    def sizes(self) -> dict[Hashable, int]:
        """The result's dimensions, in the order of one of the grid's fields, or time first."""
        dataset, count = self.points.dataset, len(self._axes)
        order = [*self.located[count:], *self.located[:count]]
        sizes = {dim: size for name in order for dim, size in dataset[name].sizes.items()}
        fields = [each for each in dataset.data_vars.values() if set(each.dims) >= set(sizes)]
        if not fields:
            return sizes
        return {dim: size for dim, size in fields[0].sizes.items() if dim in sizes or size == 1}

    def convert_positions(
        self, name: str, values: np.ndarray, is_inverse: bool = False
    ) -> np.ndarray:
        """Convert `values` from the units of the output's coordinate `name` to the
        data's, or back."""
        axis = self._axes[self.located.index(name)]
        return self.points.convert_positions(name, axis, values, is_inverse)

    @cached_property
    def _positions(self) -> list[np.ndarray]:
        """Each axis's coordinates in the data's units: a grid's nodes, or each point's."""
        result, dataset = [], self.points.dataset
        for name, axis in zip(self.located, self._axes, strict=False):
            if self.is_grid:
                result.append(
                    self.convert_positions(name, get_unique_coordinates(dataset, name)[0])
                )
            else:
                result.append(
                    self.points.read_positions(name, axis).set_dims(self.sizes).values.ravel()
                )
        return result

    @cached_property
    def region(self) -> Region:
        grid: list[Axis | None] = [None] * len(self._axes)
        for index, (axis, x) in enumerate(zip(self._axes, self._positions, strict=True)):
            if self.is_grid and len(x) > 1:
                asked = self.point_source.boundaries.get(axis.name)
                boundary = read_axis(self.points.dataset, self.located[index], asked).boundary
                grid[index] = dataclasses.replace(axis, coordinates=tuple(x), boundary=boundary)
        return choose_region(self.point_source, self._positions, grid)

    @cached_property
    def target(self) -> Target:
        table, points = self.point_source.table, self.points
        times = xr.Variable((), 0.0)
        if table.origin is not None:
            check_time_units(points, table.time_units)
            times = points.read_elapsed_time(table.origin)
            if self.is_grid and times.isnull().any():
                raise InputError(
                    f"Some times of {points.label} are not in the data's calendar; drop them."
                )
        unit = [self.region.unit(index, x) for index, x in enumerate(self._positions)]
        if self.is_grid:
            return GridTarget(self.region, unit, times.values.ravel())
        return PointTarget(
            self.region, np.stack(unit, -1), times.set_dims(self.sizes).values.ravel()
        )

    @property
    def attrs(self) -> dict[Hashable, Any]:
        attrs = self.point_source.source.first_dataset.attrs
        return {key: attrs[key] for key in attrs if key not in ("featureType", "cdm_data_type")}

    def _template(self) -> xr.Dataset:
        """The grid with the data's variables, which are empty and take no memory."""
        table, given, sizes = self.point_source.table, self.points.input_dataset, self.sizes
        mappings = [attrs.get("grid_mapping") for attrs in table.variables.values()]
        kept = {*self.located, *find_bounds_names(given), *mappings}
        unused = [
            n
            for n, each in given.variables.items()
            if n not in kept and (n in given.data_vars or not set(each.dims) <= set(sizes))
        ]
        dataset = given.drop_vars(unused).set_coords(self.located)
        empty = np.broadcast_to(np.array(np.nan, table.dtype), tuple(sizes.values()))
        fields = {name: (tuple(sizes), empty, attrs) for name, attrs in table.variables.items()}
        return dataset.drop_attrs(deep=False).assign(fields).assign_attrs(self.attrs)

    def result(self) -> OutputWriter:
        table = self.point_source.table
        if not self.is_grid:
            count = np.prod([*self.sizes.values()], dtype=float)
            check_memory(_POINT_BYTES * count, "The list of points", "ask for fewer")
            return plan_point_output(
                self.points, self.sizes, self.located, table.variables, table.dtype
            )
        record = open_gridded_source(self._template(), list(table.variables), quality="none")
        axes = sorted(record.axes, key=lambda axis: self.located.index(axis.name))
        return plan_grid_output(
            dataclasses.replace(record, axes=tuple(axes)), None, is_from_points=True
        )
