"""Merging values that are stored more than once: at a repeated time, or at 0° and 360°."""

from collections.abc import Iterable, Mapping

import numpy as np
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.times import compute_elapsed_time, get_time_coordinate, get_timestamps
from physftm_jax.io.cf.values import chunk_and_mask


def merge_duplicates(
    values: xr.Variable, name: str, coordinate: xr.DataArray, index: np.ndarray, quantum: float = 0
) -> xr.Variable:
    """Return one slice for each point, where stored position i of `coordinate` is point `index[i]`.

    Copies of a point fill each other's gaps. Where both have a value they must agree, up to
    rounding and the `quantum` of their packing.
    """
    (dim,) = coordinate.dims
    order, counts = np.argsort(index, kind="stable"), np.bincount(index)
    starts = np.cumsum(counts) - counts
    is_reversed = np.array_equal(index, np.arange(len(index))[::-1])
    merged = values.isel({dim: slice(None, None, -1) if is_reversed else order[starts]})
    for copy_index in range(1, counts.max()):
        positions = order[starts + np.minimum(copy_index, counts - 1)]
        repeated = np.flatnonzero(counts > copy_index)
        first, second = merged.isel({dim: repeated}), values.isel({dim: positions[repeated]})
        differs = abs(first - second) > quantum + 1e-6 * abs(first).fillna(0).max()
        conflicts = differs.any([other for other in values.dims if other != dim]).values
        if conflicts.any():
            is_rounded = coordinate.encoding.get("dtype") == np.float32
            raise InputError(
                f"{name} has two different values where {coordinate.name} is "
                f"{coordinate.values[positions[repeated[conflicts.argmax()]]]}, which comes twice; "
                "keep one of them"
                + (", or store it finer than float32 if they are apart." if is_rounded else ".")
            )
        merged = merged.fillna(values.isel({dim: positions}))
    return merged


def merge_duplicate_frames(
    dataset: xr.Dataset, time_dim: str, names: Iterable[str], quanta: Mapping[str, float]
) -> xr.Dataset:
    """Return each time once and in order. `names` are merged; the rest keep their first frame."""
    timestamps = get_timestamps(dataset, time_dim)
    elapsed = compute_elapsed_time(timestamps, timestamps[0])
    _, first_indices, index = np.unique(elapsed, return_index=True, return_inverse=True)
    merged, times = dataset.isel({time_dim: first_indices}), get_time_coordinate(dataset, time_dim)
    if len(first_indices) < len(index):
        for name, array in chunk_and_mask(dataset[list(names)], time_dim).data_vars.items():
            quantum = quanta.get(str(name), 0)
            values = merge_duplicates(array.variable, str(name), times, index, quantum)
            merged[name] = values.dims, values.data, array.attrs, array.encoding
    return merged
