"""Lazy reading of netCDF files.

netCDF-C is not thread-safe, so every call goes through `run_locked`. A reader keeps no netCDF
handle between reads: the caller can open, rewrite or delete the file, and any number can be open.
"""

import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xarray as xr
from xarray.backends import BackendArray, NetCDF4DataStore
from xarray.core import indexing

from physftm_jax.io.decoding import decode_variables
from physftm_jax.io.file_version import FileVersion, get_file_version, make_changed_file_error
from physftm_jax.io.groups import flatten_groups
from physftm_jax.io.netcdf_header import check_complete

T = TypeVar("T")

CLASSIC_SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
HDF5_SIGNATURE = b"\x89HDF"
# Coordinates and their bounds up to this size are read with the metadata, which saves reopening.
_MAX_PREFETCH_SIZE = 2**10
_MAX_CACHED_BLOCK_BYTES, _CACHED_BLOCK_COUNT = 2**25, 4


@cache
def _get_library_lock() -> Any:
    """Return the default lock of an xarray store, which the caller's netCDF reads take too."""
    with NetCDF4DataStore.open("physftm-lock.nc", mode="w", diskless=True) as store:
        # The lock of a writable store is also tied to its file name and to dask's scheduler.
        return NetCDF4DataStore(store.ds).lock


def run_locked(function: Callable[..., T], *args: Any) -> T:
    """Call `function` under the lock, in a thread that `KeyboardInterrupt` cannot reach."""

    def call_function() -> T:
        with _get_library_lock():
            return function(*args)

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(call_function).result()


@dataclass(eq=False)
class _NetcdfFile:
    """One version of a file. A `descriptor` keeps it readable after its path is replaced.

    HDF5 shares a variable-length type among all handles on a file, with a pointer to the handle
    that used it last. Closing that handle makes the next open crash. With `needs_isolation`, the
    file is therefore memory-mapped, which copies nothing and which HDF5 treats as another file.
    """

    path: Path
    version: FileVersion | None
    needs_isolation: bool
    descriptor: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"descriptor": None}

    def __deepcopy__(self, memo: Any) -> "_NetcdfFile":
        return self

    def open_handle(self) -> Any:
        import netCDF4

        if get_file_version(self.path) != self.version:
            if self.descriptor is None or get_file_version(self.descriptor) != self.version:
                raise make_changed_file_error(self.path)
            return netCDF4.Dataset("<mapped>", memory=_map_file(self.descriptor))
        mapping = None
        # netCDF-C would take a backslash for a path separator.
        if self.needs_isolation or has_literal_backslash(self.path):
            # Mapping fails if the file exceeds RLIMIT_AS, and on some file systems.
            with self.path.open("rb") as stream, suppress(OSError):
                mapping = _map_file(stream.fileno())
        return netCDF4.Dataset(self.path if mapping is None else "<mapped>", memory=mapping)

    def read_values(self, variable_path: str, key: tuple[Any, ...]) -> np.ndarray:
        with self.open_handle() as handle:
            return _read_raw_values(handle[variable_path], key)


def has_literal_backslash(path: Path) -> bool:
    return "\\" in path.as_posix()


def _map_file(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)


def _read_raw_values(variable: Any, key: Any) -> np.ndarray:
    variable.set_auto_maskandscale(False)
    variable.set_auto_chartostring(False)
    return np.asarray(variable[key], object if variable.dtype is str else None)


@lru_cache(_CACHED_BLOCK_COUNT)
def _read_cached_block(
    file: weakref.ref[_NetcdfFile], variable_path: str, ranges: tuple[range, ...]
) -> np.ndarray:
    key = tuple(slice(indices.start, indices.stop) for indices in ranges)
    return run_locked(_NetcdfFile.read_values, file(), variable_path, key)


@dataclass(eq=False)
class _NetcdfArray(BackendArray):
    """A lazy variable. `chunk_shape` is set if it is compressed."""

    file: _NetcdfFile
    variable_path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_shape: tuple[int, ...] | None

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read_values)

    def _read_values(self, key: tuple[Any, ...]) -> np.ndarray:
        indices = [np.arange(size)[item] for size, item in zip(self.shape, key, strict=True)]
        if not all(index.size for index in indices):
            return np.empty([index.size for index in indices if index.ndim], self.dtype)
        if self.chunk_shape is not None:
            # Consecutive windows share compressed chunks, which are decompressed only once.
            ranges = tuple(
                range(index.min() // step * step, min((index.max() // step + 1) * step, size))
                for index, step, size in zip(indices, self.chunk_shape, self.shape, strict=True)
            )
            block_size = np.prod([len(axis_range) for axis_range in ranges])
            is_partial = block_size > np.prod([index.size for index in indices])
            if is_partial and block_size * self.dtype.itemsize <= _MAX_CACHED_BLOCK_BYTES:
                block = _read_cached_block(weakref.ref(self.file), self.variable_path, ranges)
                offsets = [i - r.start for i, r in zip(indices, ranges, strict=True)]
                values = block[np.ix_(*map(np.atleast_1d, offsets))]
                return values.reshape([index.size for index in indices if index.ndim])
        return run_locked(self.file.read_values, self.variable_path, key)


def _walk_groups(group: Any) -> Iterator[Any]:
    yield group
    for child in group.groups.values():
        yield from _walk_groups(child)


def _make_variable(file: _NetcdfFile, group_path: str, stored: Any) -> xr.Variable:
    attrs = {key: stored.getncattr(key) for key in stored.ncattrs()}
    if stored.dtype == "S1" and "_FillValue" in attrs:
        attrs["_FillValue"] = np.bytes_(attrs["_FillValue"])
    encoding = {"dtype": stored.dtype, "original_shape": stored.shape}
    is_small = stored.ndim <= 2 and stored.size <= _MAX_PREFETCH_SIZE
    if is_small or stored.dtype is str or stored.dimensions == (stored.name,):
        return xr.Variable(stored.dimensions, _read_raw_values(stored, ...), attrs, encoding)
    chunk_shape = tuple(stored.chunking()) if any((stored.filters() or {}).values()) else None
    array = _NetcdfArray(
        file, f"{group_path.rstrip('/')}/{stored.name}", stored.shape, stored.dtype, chunk_shape
    )
    return xr.Variable(stored.dimensions, indexing.LazilyIndexedArray(array), attrs, encoding)


def _read_metadata(file: _NetcdfFile) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the variables of each group, and the global attributes."""
    with file.open_handle() as handle:
        groups = {
            group.path: {n: _make_variable(file, group.path, v) for n, v in group.variables.items()}
            for group in _walk_groups(handle)
        }
        file.needs_isolation = any(
            group.vltypes or any(variable.dtype is str for variable in group.variables.values())
            for group in _walk_groups(handle)
        )
        return groups, {key: handle.getncattr(key) for key in handle.ncattrs()}


def open_netcdf(path: Path, *, pin: bool = False) -> xr.Dataset:
    """Open `path` lazily.

    With `pin`, a netCDF-4 dataset keeps its values after `path` is replaced or deleted.
    """
    with path.open("rb") as stream:
        signature = stream.read(4)
        if signature in CLASSIC_SIGNATURES:
            check_complete(stream)
        file = _NetcdfFile(path, get_file_version(stream.fileno()), signature == HDF5_SIGNATURE)
        # On Windows an open descriptor would prevent the replacement.
        if pin and os.name == "posix":
            file.descriptor = os.dup(stream.fileno())
            weakref.finalize(file, os.close, file.descriptor)
    groups, attrs = run_locked(_read_metadata, file)
    return decode_variables(flatten_groups(groups, path), attrs, path)
