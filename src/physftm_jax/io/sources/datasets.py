"""Opening inputs of any kind as normalised datasets."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import pandas as pd
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.geometries import (
    SCATTERED_KEY,
    find_variable_types,
    is_scattered,
    is_table,
)
from physftm_jax.io.cf.names import HORIZONTAL_TYPES
from physftm_jax.io.cf.times import decode_times, restore_stored_times
from physftm_jax.io.csv.reader import open_table
from physftm_jax.io.formats import Data, find_files, is_dataset_path, list_items, open_files
from physftm_jax.io.normalization.context import Context
from physftm_jax.io.normalization.file_times import add_file_times
from physftm_jax.io.normalization.pipeline import normalize_dataset
from physftm_jax.io.normalization.products import add_pixel_times
from physftm_jax.io.sources.joining import join_datasets

Inputs: TypeAlias = Data | pd.DataFrame | Sequence[Data | pd.DataFrame]

_PACKING_ATTRIBUTES = {"_FillValue", "missing_value", "scale_factor", "add_offset"}
# Variables of scattered files up to this size are loaded at once. Larger ones are read when used.
_MAX_EAGER_VALUE_COUNT = 2**20


class OpenedDatasets(NamedTuple):
    """The inputs, normalised: `gridded` joins `grid_parts`, and `scattered` are the others.

    `raw_files` are the array files as stored, and `decoded_files` the same with dates.
    """

    gridded: xr.Dataset | None
    scattered: list[xr.Dataset]
    grid_parts: list[xr.Dataset]
    raw_files: list[xr.Dataset]
    decoded_files: list[xr.Dataset]

    def restore_stored_times(self) -> xr.Dataset:
        """Return the dates of the gridded dataset as the numbers that its files store."""
        pairs = zip(self.raw_files, self.decoded_files, strict=True)
        files = [pair for pair in pairs if not (self.scattered and is_scattered(pair[1]))]
        if self.gridded is None or not files:
            return xr.Dataset()
        return restore_stored_times(self.gridded, *zip(*files, strict=True))


def _convert_to_dataset(data: xr.Dataset | xr.DataArray) -> xr.Dataset:
    if isinstance(data, xr.DataArray):
        is_coordinate = data.name in data.coords
        data = (
            data.coords.to_dataset()
            if is_coordinate
            else data.to_dataset(name=data.name or "field")
        )
    if any(_PACKING_ATTRIBUTES & array.attrs.keys() for array in data.data_vars.values()):
        return decode_times([xr.decode_cf(data, decode_times=False, decode_timedelta=False)])[0]
    return data


def _have_different_meshes(parts: Sequence[xr.Dataset]) -> bool:
    """Return whether files of one curvilinear layout lie at different positions, as swaths do."""
    if len(parts) < 2:
        return False
    types = find_variable_types(first := parts[0])
    names = [n for n in types if types[n] in HORIZONTAL_TYPES and first.variables[n].ndim == 2]
    dims = {dim for name in names for dim in first.variables[name].dims}

    def is_same(name: object) -> bool:
        variables = (part.variables[name] for part in parts[1:] if name in part.variables)
        return all(map(first.variables[name].equals, variables))

    return all(map(is_same, dims & first.coords.keys())) and not all(map(is_same, names))


def _load_small_variables(dataset: xr.Dataset) -> xr.Dataset:
    for variable in dataset.variables.values():
        if variable.size <= _MAX_EAGER_VALUE_COUNT or variable.ndim == 1:
            variable.load()
    return dataset


def open_datasets(data: Inputs, context: Context) -> OpenedDatasets:
    """Open and normalise `data`."""
    if not (items := list_items(data)):
        raise InputError("No data are named; give --data=FILE.")
    object_types = xr.Dataset | xr.DataArray | pd.DataFrame
    items = [
        x
        for item in items
        for x in ([item] if isinstance(item, object_types) else find_files(item))
    ]
    items = list({item if isinstance(item, Path) else id(item): item for item in items}.values())
    paths = [item for item in items if isinstance(item, Path) and is_dataset_path(item)]
    raw_files = open_files(paths)
    files = dict(zip(paths, decode_times(raw_files), strict=True))

    def open_item(item: xr.Dataset | xr.DataArray | pd.DataFrame | Path) -> xr.Dataset:
        if isinstance(item, xr.Dataset | xr.DataArray):
            return _convert_to_dataset(item)
        if isinstance(item, Path) and item in files:
            return files[item]
        return open_table(item, context.read_options)

    datasets = [normalize_dataset(open_item(item), context) for item in items]
    datasets = add_file_times(datasets, context)
    gridded: list[xr.Dataset] = []
    scattered: list[xr.Dataset] = []
    for dataset in datasets:
        (scattered if is_scattered(dataset) else gridded).append(dataset)
    if _have_different_meshes(gridded):
        for dataset in gridded:
            dataset.encoding[SCATTERED_KEY] = True
        gridded, scattered = [], list(map(add_pixel_times, datasets))
    return OpenedDatasets(
        join_datasets(gridded, context) if gridded else None,
        [dataset if is_table(dataset) else _load_small_variables(dataset) for dataset in scattered],
        gridded,
        raw_files,
        list(files.values()),
    )


def open_dataset(data: Data, variables: Sequence[str] = ()) -> xr.Dataset:
    """Return `data` as one dataset with its values as they are, for a use other than
    observations."""
    opened = open_datasets(data, Context(variables=tuple(variables)))
    if len(opened.scattered) + (opened.gridded is not None) > 1:
        raise InputError("These files do not form one grid; give one file, or gridded ones.")
    return opened.scattered[0] if opened.gridded is None else opened.gridded
