"""A gridded dataset as arrays [*space, channel, time], read a window at a time."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax.basis.axes import Axis, Boundary
from physftm_jax.caching import cached_property
from physftm_jax.errors import InputError
from physftm_jax.io.cf.channels import find_default_fields
from physftm_jax.io.cf.coordinates import (
    TRAJECTORY_DIM,
    find_location_names,
    find_trajectory_dim,
    get_axis_coordinate,
    get_unique_coordinates,
    read_axis,
)
from physftm_jax.io.cf.times import (
    compute_elapsed_time,
    find_time_dim,
    get_time_coordinate,
    get_timestamps,
    is_date_array,
)
from physftm_jax.io.cf.values import check_sentinels, mask_rejected_values
from physftm_jax.io.normalization.context import get_label
from physftm_jax.io.options import Names, parse_names
from physftm_jax.io.quality_control import QualityFilter, find_quality_filters
from physftm_jax.io.sources.duplicates import merge_duplicate_frames, merge_duplicates
from physftm_jax.io.units import format_with_units, get_units

_BLOCK_VALUE_COUNT = 2**24


@dataclass(frozen=True, eq=False)
class GriddedSource:
    """Some variables of a dataset that share their dimensions.

    Frames are numbered in order of time: `times` ascend from 0 at `origin`, and frame i is at
    index `order[i]` of the dimension `time_dim`, which is None for a single frame. If the input
    repeats a time, `dataset` has those frames merged and `unmerged` is the input. An axis has each
    point once and ascending, however `dataset` stores them. The dataset need not have the dimension
    `trajectory_dim`.
    """

    dataset: xr.Dataset
    variables: tuple[str, ...]
    axes: tuple[Axis, ...]
    time_dim: str | None
    origin: Any
    times: np.ndarray
    order: np.ndarray
    trajectory_dim: str = TRAJECTORY_DIM
    unmerged: xr.Dataset | None = None
    quality_filters: Mapping[str, Sequence[QualityFilter]] = field(default_factory=dict)

    @property
    def input_dataset(self) -> xr.Dataset:
        """The input, with its coordinates as they are stored."""
        return self.dataset if self.unmerged is None else self.unmerged

    @property
    def axis_names(self) -> list[str]:
        return [axis.name for axis in self.axes]

    @cached_property
    def _stored_order(self) -> dict[str, np.ndarray]:
        return get_stored_order(self.dataset, self.axis_names)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def trajectory_count(self) -> int:
        return self.dataset.variables[self.variables[0]].sizes.get(self.trajectory_dim, 1)

    @property
    def dtype(self) -> np.dtype:
        dtypes = (self.dataset.variables[name].dtype for name in self.variables)
        return np.result_type(np.float32, *dtypes)

    @property
    def time_units(self) -> str:
        """What `times` count: "dates" (in seconds), or the time coordinate's own units."""
        if self.time_dim is None:
            return ""
        times = get_time_coordinate(self.dataset, self.time_dim)
        return "dates" if is_date_array(times.values) else get_units(times).partition(" since ")[0]

    def get_units(self, name: str) -> str:
        return get_units(self.dataset.variables[name])

    def read(
        self,
        trajectory_index: int,
        frames: np.ndarray,
        dropped_counts: Counter[str] | None = None,
        domain: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return a new array [*space, channel, time], with NaN wherever a value is missing, not
        finite, rejected or outside `domain`. Each reason's count is added to `dropped_counts`."""
        block = np.empty((len(self.variables), len(frames), *self.shape), self.dtype)
        indexers: dict[Any, Any] = {
            self.trajectory_dim: trajectory_index,
            self.time_dim: _convert_to_slice(self.order[frames]),
        }

        def load_variable(name: str) -> xr.Variable:
            variable = self.dataset.variables[name]
            dims = set(variable.dims) - set(self.axis_names)
            try:
                return variable.isel({dim: indexers.get(dim, 0) for dim in dims}).load()
            except (OSError, RuntimeError) as error:
                raise InputError(f"{name} cannot be read ({error}); get a valid copy.") from error

        for channel, name in zip(block, self.variables, strict=True):
            filters = self.quality_filters.get(name, ())
            rejection_masks = [item.find_rejected(load_variable(item.flag)) for item in filters]
            values = load_variable(name).astype(self.dtype, copy=False)
            values = mask_rejected_values(
                values, self.dataset[name], rejection_masks, dropped_counts
            )
            for dim, index in self._stored_order.items():
                values = merge_duplicates(
                    values, name, get_axis_coordinate(self.dataset, dim), index
                )
            channel[:] = values.transpose(..., *self.axis_names).values
        if domain is not None:
            if dropped_counts is not None:
                dropped_counts["outside the domain"] += int((~np.isnan(block[..., ~domain])).sum())
            np.copyto(block, np.nan, where=~domain)
        return np.moveaxis(block, (0, 1), (-2, -1))

    def iterate_blocks(
        self,
        trajectory_index: int,
        dropped_counts: Counter[str] | None = None,
        domain: np.ndarray | None = None,
    ) -> Iterator[np.ndarray]:
        """Yield all frames of a trajectory, in order, a bounded number at a time.

        Raises `InputError` at an undeclared fill value within `domain`.
        """
        length = max(_BLOCK_VALUE_COUNT // (int(np.prod(self.shape)) * len(self.variables)), 1)
        for start in range(0, len(self.times), length):
            frames = np.arange(start, min(start + length, len(self.times)))
            block = self.read(trajectory_index, frames, dropped_counts, domain)
            for name, values in zip(
                self.variables, np.moveaxis(block, (-2, -1), (0, 1)), strict=True
            ):
                check_sentinels(values, self.dataset[name], get_label(self.dataset))
            yield block

    def arrange(
        self,
        values: np.ndarray,
        dims: Sequence[Any],
        stored_order: dict[str, np.ndarray] | None = None,
    ) -> np.ndarray:
        """Return `values` [*space, time] along a variable's `dims`; any other dims have length 1.

        `stored_order` is that of the grid that they are for, by default this source's own.
        """
        array = xr.Variable([*self.axis_names, self.time_dim or ""], values)
        array = array.isel(self._stored_order if stored_order is None else stored_order)
        return (array if self.time_dim else array[..., 0]).set_dims(list(dims)).values

    def make_static_field(self, values: np.ndarray) -> xr.DataArray:
        """Return `values` [*space] on the dataset's stored coordinates."""
        stored = xr.Variable(self.axis_names, values).isel(self._stored_order)
        return self.dataset.set_coords(find_location_names(self.dataset)).assign({"": stored})[""]

    def describe(self) -> str:
        sizes = [f"{self.trajectory_count} trajectories"] if self.trajectory_count > 1 else []
        sizes.append(f"{len(self.times)} frames")
        for axis in self.axes:
            boundary = "" if axis.boundary == "open" else f" ({axis.boundary})"
            sizes.append(f"{axis.size} {axis.name}{boundary}")
        names = [format_with_units(name, self.get_units(name)) for name in self.variables]
        return f"{', '.join(names)}: {' × '.join(sizes)}"

    def sort_axes(self) -> "GriddedSource":
        """Return it with its axes in the order of their names, whatever the file's order."""
        return replace(self, axes=tuple(sorted(self.axes, key=lambda axis: axis.name.lower())))


def get_stored_order(dataset: xr.Dataset, dims: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the point at each stored index, for the `dims` that repeat or reorder their points."""
    indices = {dim: get_unique_coordinates(dataset, dim)[1] for dim in dims}
    return {dim: index for dim, index in indices.items() if (index != np.arange(len(index))).any()}


def _convert_to_slice(indices: np.ndarray) -> np.ndarray | slice:
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices


def open_gridded_source(
    dataset: xr.Dataset,
    variables: Names = None,
    *,
    periodic: Names = None,
    zero_boundary: Names = None,
    excluded: Sequence[Hashable] = (),
    quality: Any = None,
) -> GriddedSource:
    """Return the source of `variables`; by default, of every field that is not `excluded`."""
    names = parse_names(variables) or _choose_fields(dataset, excluded)
    _check_variables(dataset, names)
    sizes = dataset.variables[names[0]].sizes
    if 0 in sizes.values():
        raise InputError(f"{names[0]} is empty, with sizes {dict(sizes)}; give data with values.")
    trajectory_dim = find_trajectory_dim(dataset, sizes) or TRAJECTORY_DIM
    dims = [str(dim) for dim in sizes if dim != trajectory_dim]
    time_dim = find_time_dim(dataset, dims)
    space_dims = [dim for dim in dims if dim != time_dim and sizes[dim] > 1]
    if not 1 <= len(space_dims) <= 3:
        raise InputError(
            f"{names[0]} needs one to three space axes and has {space_dims or 'none'}; select from "
            f"the others, or name them as --columns=time=DIMENSION,{TRAJECTORY_DIM}=DIMENSION."
        )
    boundaries = parse_boundaries(space_dims, periodic, zero_boundary)
    axes = tuple(read_axis(dataset, dim, boundaries.get(dim)) for dim in space_dims)

    timestamps = np.zeros(1) if time_dim is None else get_timestamps(dataset, time_dim)
    order = np.argsort(compute_elapsed_time(timestamps, timestamps[0]), kind="stable")
    origin = timestamps[order[0]]
    times = compute_elapsed_time(timestamps[order], origin)
    source = GriddedSource(
        *(dataset, tuple(names), axes, time_dim, origin, times, order, trajectory_dim),
        quality_filters=find_quality_filters(dataset, names, quality),
    )
    if time_dim is None or np.diff(times).all():
        return source
    merged, times = merge_duplicate_frames(dataset, time_dim, names, {}), np.unique(times)
    return replace(
        source, dataset=merged, times=times, order=np.arange(len(times)), unmerged=dataset
    )


def parse_boundaries(dims: Sequence[str], periodic: Names, zero: Names) -> dict[str, Boundary]:
    """Return the boundary of each of `dims` that `periodic` or `zero` names."""
    boundaries: dict[str, Boundary] = {}
    names_by_boundary: dict[Boundary, Names] = {"periodic": periodic, "zero": zero}
    for boundary, names in names_by_boundary.items():
        for name in parse_names(names):
            if name not in dims or boundaries.setdefault(name, boundary) != boundary:
                raise InputError(
                    f"{name!r} cannot have a {boundary} boundary; give each of the space axes "
                    f"({', '.join(dims)}) at most one."
                )
    return boundaries


def _choose_fields(dataset: xr.Dataset, excluded: Sequence[Hashable]) -> list[str]:
    names = find_default_fields(dataset, set(excluded))
    if not names:
        raise InputError(
            f"The data hold no field among {', '.join(map(str, dataset.data_vars)) or 'nothing'}; "
            "name a numeric variable with --variables."
        )
    if len({frozenset(dataset.variables[name].dims) for name in names}) > 1:
        raise InputError(f"{', '.join(names)} lie on different grids; choose with --variables.")
    return names


def _check_variables(dataset: xr.Dataset, names: list[str]) -> None:
    for name in names:
        if name not in dataset.data_vars or dataset.variables[name].dtype.kind not in "iuf":
            available = ", ".join(map(str, dataset.data_vars)) or "nothing"
            raise InputError(
                f"The data have no numeric variable {name!r}; they hold {available}. "
                "Choose from these with --variables."
            )
        first_dims, dims = dataset.variables[names[0]].dims, dataset.variables[name].dims
        if set(dims) != set(first_dims):
            raise InputError(
                f"{names[0]} lies on {first_dims} and {name} on {dims}; "
                "give --variables that share their dimensions."
            )
    if len(set(names)) < len(names):
        raise InputError(f"A variable comes twice in {','.join(names)}; name each once.")
