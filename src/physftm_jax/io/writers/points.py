"""A reconstruction at listed points, laid out as the table or the CF geometry that lists them."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax.io.cf.geometries import find_variable_types
from physftm_jax.io.cf.names import ERROR_NAME_PATTERN, find_name, is_ancillary_name
from physftm_jax.io.csv.reader import ROW_DIM
from physftm_jax.io.quality_control import is_flag
from physftm_jax.io.sources.point_dataset import PointDataset
from physftm_jax.io.writers.base import OutputWriter
from physftm_jax.io.writers.extents import remove_contradicted_extents
from physftm_jax.io.writers.schema import FLAG, SAMPLES, STD, OutputBlock, OutputVariable, Region


@dataclass(frozen=True, eq=False, kw_only=True)
class PointWriter(OutputWriter):
    """An output of the fields `point_fields`.

    A block's `positions` are flat indices into their shape.
    """

    point_fields: Mapping[str, OutputVariable]

    @property
    def fields(self) -> Mapping[str, OutputVariable]:
        return self.point_fields

    def generate_regions(self, blocks: Iterable[OutputBlock]) -> Iterator[Region]:
        """Yield each variable whole, since a block's points lie anywhere in it."""
        arrays = {name: np.zeros(v.shape, v.dtype) for name, v in self.variables.items()}
        for _, point_indices, field, layer, sample in blocks:
            for name, values in zip(self.fields, field, strict=True):
                samples = arrays[name + layer].reshape(self.samples if layer == SAMPLES else 1, -1)
                samples[sample, point_indices] = values
        for name, array in arrays.items():
            yield Region(name, (slice(None),) * array.ndim, array)


def _find_replaced_names(
    points: PointDataset, variables: Mapping[str, Mapping[Any, Any]]
) -> list[Hashable]:
    """Return the names in `points` of `variables`, and of their errors, flags and samples."""
    matches = (
        points.find_variable(n, attrs, len(variables) == 1) for n, attrs in variables.items()
    )
    names = [*variables, *filter(None, matches)]
    return [
        other
        for other, array in points.input_dataset.data_vars.items()
        for name in names
        if other in (name + STD, name + FLAG, name + SAMPLES)
        or find_name(name, [other])
        or is_ancillary_name(name, other, ERROR_NAME_PATTERN)
        or (name in str(other) and is_flag(other, array.attrs))
    ]


def _identify_stations(template: xr.Dataset) -> xr.Dataset:
    """Mark the column of unique station names as CF's identifier, or else number the rows."""
    for name, role in find_variable_types(template).items():
        variable = template.variables[name]
        if role == "station" and len(set(variable.values.flat)) == variable.size:
            variable.attrs["cf_role"] = "timeseries_id"
            return template
    row_numbers = np.arange(template.sizes[ROW_DIM], dtype=np.int32)
    return template.assign_coords({ROW_DIM: (ROW_DIM, row_numbers, {"cf_role": "timeseries_id"})})


def plan_point_output(
    points: PointDataset,
    sizes: Mapping[Hashable, int],
    coordinate_names: Iterable[str],
    variables: Mapping[str, Mapping[Any, Any]],
    dtype: np.dtype,
) -> PointWriter:
    """Plan an output with all that `points` holds, in which `variables` replace their namesakes."""
    template = points.input_dataset.drop_vars(_find_replaced_names(points, variables))
    template = template.set_coords(list(coordinate_names)).copy().compute()
    template.attrs = {} if points.is_grid else dict(template.attrs)
    for variable in template.variables.values():
        variable.attrs.pop("problem", None)
    if points.is_table:
        template.attrs["featureType"] = "point" if len(sizes) == 1 else "timeSeries"
    if points.is_table and len(sizes) > 1:
        template = _identify_stations(template)
    remove_contradicted_extents(template)
    field_sizes = {str(dim): size for dim, size in sizes.items()}
    fields = {n: OutputVariable(field_sizes, dtype, dict(attrs)) for n, attrs in variables.items()}
    return PointWriter(
        coordinate_template=template, input_dataset=points.input_dataset, point_fields=fields
    )
