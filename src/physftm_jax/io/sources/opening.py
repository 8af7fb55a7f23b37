"""The observation source: all inputs, normalised, with their domain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from physftm_jax.caching import cached_property
from physftm_jax.errors import InputError
from physftm_jax.io.cf.channels import find_default_fields
from physftm_jax.io.cf.geometries import (
    expand_ragged_arrays,
    find_variable_types,
    is_scattered,
    is_table,
)
from physftm_jax.io.cf.names import find_name, set_variable_types
from physftm_jax.io.cf.times import find_time_dim
from physftm_jax.io.cf.values import mask_invalid_values, replace_values
from physftm_jax.io.limits import MAX_AXIS_SIZE
from physftm_jax.io.normalization.context import Context, get_label
from physftm_jax.io.options import Names, ReadOptions, parse_names
from physftm_jax.io.quality_control import check_quality
from physftm_jax.io.sources.datasets import Inputs, OpenedDatasets, open_datasets
from physftm_jax.io.sources.domain import DomainMask
from physftm_jax.io.sources.masks import decode_explicit_mask, find_file_mask, find_zero_mask
from physftm_jax.io.sources.point_dataset import PointDataset
from physftm_jax.io.sources.static_fields import (
    StaticField,
    find_static_field,
    find_static_field_names,
)


@dataclass(frozen=True, eq=False)
class ObservationSource:
    """One gridded dataset and any number of scattered ones, their domain, and notes on reading."""

    datasets: OpenedDatasets
    mask: DomainMask = field(default_factory=DomainMask)
    notes: Sequence[str] = ()

    @property
    def gridded(self) -> xr.Dataset | None:
        return self.datasets.gridded

    @property
    def scattered(self) -> list[PointDataset]:
        return self.point_datasets[self.gridded is not None :]

    @cached_property
    def point_datasets(self) -> list[PointDataset]:
        """Each dataset as points, the gridded one first."""
        return [
            PointDataset(dataset, get_label(dataset)) for dataset in _list_datasets(self.datasets)
        ]

    @property
    def first_dataset(self) -> xr.Dataset:
        return self.point_datasets[0].input_dataset


def _list_datasets(opened: OpenedDatasets) -> list[xr.Dataset]:
    return opened.scattered if opened.gridded is None else [opened.gridded, *opened.scattered]


def open_source(
    data: Inputs,
    read_options: ReadOptions,
    variables: Names = None,
    mask: StaticField | None = None,
    output_grid: xr.Dataset | None = None,
) -> ObservationSource:
    """Open `data` for the channels `variables`, or for all of its fields.

    `mask` is a field, its name in the data or in `output_grid`, "none" for the whole of the region,
    or None for the data's own.
    """
    context = Context(read_options, tuple(parse_names(variables)), is_observed=True)
    opened = open_datasets(data, context)
    datasets = _list_datasets(opened)
    check_quality(read_options.quality, *datasets)
    _check_columns(read_options, datasets, opened.raw_files)
    if mask is None or (isinstance(mask, str) and mask == "none"):
        domain_mask = _find_own_mask(opened, context, is_used=mask is None)
    else:
        holders = [*datasets, *([] if output_grid is None else [output_grid])]
        holder = next(
            (h for h in holders if isinstance(mask, str) and mask in h.variables), datasets[0]
        )
        array = find_static_field(mask, expand_ragged_arrays(holder))
        domain_mask = DomainMask(decode_explicit_mask(array), is_explicit=True)
        for dataset in datasets:
            set_variable_types(dataset, find_static_field_names(dataset, [array]), "auxiliary")
            if isinstance(mask, str) and mask in dataset.variables and is_table(dataset):
                _drop_masked_rows(dataset, decode_explicit_mask(dataset[mask]), context)
    return ObservationSource(opened, domain_mask, context.notes)


def _check_columns(
    read_options: ReadOptions, datasets: Sequence[xr.Dataset], raw_files: Sequence[xr.Dataset]
) -> None:
    names = [
        name
        for dataset in (*datasets, *raw_files)
        for name in (*dataset.variables, *dataset.dims, *dataset.encoding.get("columns", ()))
    ]
    for new_name, old_name in read_options.columns.items():
        if old_name != "none" and new_name not in names and not find_name(old_name, set(names)):
            raise InputError(f"No input has a column or dimension {old_name!r}; correct --columns.")


def _find_fields(dataset: xr.Dataset, context: Context) -> list[str]:
    names = context.find_requested(dataset) if context.variables else find_default_fields(dataset)
    return [
        n
        for n in names
        if dataset.variables[n].dtype.kind in "iuf" and dataset.variables[n].size > 1
    ]


def _is_oversized(dataset: xr.Dataset, name: str) -> bool:
    """Return whether a grid is too wide to be solved, so that reading it would delay that error."""
    dims = dataset.variables[name].dims
    sizes = [dataset.sizes[dim] for dim in dims if dim != find_time_dim(dataset, dims)]
    is_large = math.prod(sizes) > MAX_AXIS_SIZE**2 and max(sizes) > MAX_AXIS_SIZE
    return is_large and not is_scattered(dataset)


def _find_own_mask(opened: OpenedDatasets, context: Context, is_used: bool) -> DomainMask:
    """Return the mask of the first dataset that has one. Unless `is_used`, none applies, but what
    lies outside it is still no observation if it is a fill."""
    datasets, masks = _list_datasets(opened), []
    for dataset in datasets:
        if not (fields := _find_fields(dataset, context)) or _is_oversized(dataset, fields[0]):
            continue
        mask = find_file_mask(dataset, fields, context) if is_used else None
        if mask is None and is_used and dataset is opened.gridded and len(opened.grid_parts) > 1:
            # A join masks the codes by which a field marks its own land.
            part = opened.grid_parts[0]
            names = [name for name in fields if "flag_meanings" in part.get(name, part).attrs]
            mask = find_file_mask(part, names, context) if names else None
        if mask is None and not is_scattered(dataset):
            mask = find_zero_mask(dataset, fields, context if is_used else Context())
        elif mask is not None and mask.field is not None and is_table(dataset):
            _drop_masked_rows(dataset, mask.field, context)
        masks += [] if mask is None else [mask]
    if not is_used:
        return DomainMask(is_explicit=True)
    return masks[0] if masks else DomainMask(infers_land=not is_scattered(datasets[0]))


def _drop_masked_rows(table: xr.Dataset, mask: xr.DataArray, context: Context) -> None:
    """Blank the rows that a table's mask column excludes, which may differ from time to time."""
    if mask.dtype.kind not in "iufb":
        raise InputError(f"{mask.name} is text in {get_label(table)}; give a column of 0 and 1.")
    is_inside = np.nan_to_num(mask.values) != 0
    for name in set(_find_fields(table, context)) - {mask.name}:
        values = mask_invalid_values(table.variables[name], table[name]).where(is_inside)
        table[name] = replace_values(table[name], values)


def open_output_grid(
    grid: Inputs | None, read_options: ReadOptions, variables: Names = None
) -> ObservationSource | None:
    """Open what `--grid` names: a grid, or a list of points.

    If it has `variables`, it is theirs.
    """
    if grid is None:
        return None
    opened = open_datasets(grid, Context(read_options, tuple(parse_names(variables))))
    if (dataset := opened.gridded) is not None:
        # The positions of a staggered grid's other variables are not part of the output.
        types = find_variable_types(dataset)
        unused = [
            name for name in dataset.coords if types[name] == "label" and dataset[name].ndim > 1
        ]
        opened = opened._replace(gridded=dataset.drop_vars(unused))
    source = ObservationSource(opened)
    if len(source.point_datasets) > 1:
        raise InputError("--grid names several lists of points; give one.")
    return source
