"""What all array formats share: masking, scaling and read errors. Times are left as stored."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import AbstractDataStore, BackendArray
from xarray.core import indexing

from physftm_jax.errors import InputError

Variables = Mapping[Hashable, xr.Variable]

_MIN_LOOKUP_SIZE = 2**19


def make_read_error(path: Path, error: Exception, expected: str = "file") -> InputError:
    reason = getattr(error, "strerror", None) or str(error).split(". ")[0].partition("\n")[0]
    return InputError(f"{path} cannot be read ({reason}); give a complete, valid {expected}.")


class _FileArray(BackendArray):
    """A variable of the file `path`, whose read errors are `InputError`s that name the file."""

    def __init__(self, variable: xr.Variable, path: Path) -> None:
        self.variable, self.path = variable, path
        self.shape, self.dtype = variable.shape, variable.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read_values)

    def _read_values(self, key: tuple[Any, ...]) -> np.ndarray:
        selection = self.variable[key]
        try:
            return selection.values
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Each decompressor has exception types of its own.
            raise make_read_error(self.path, error) from error


def _translate_read_errors(variable: xr.Variable, path: Path) -> xr.Variable:
    if variable.dtype.kind not in "biuf" or len(set(variable.dims)) < variable.ndim:
        return variable
    array = indexing.LazilyIndexedArray(_FileArray(variable.to_base_variable(), path))
    return xr.Variable(variable.dims, array, variable.attrs, variable.encoding)


class _PackedArray(_FileArray):
    """A variable of 8-bit or 16-bit integers, decoded by looking up each one's `decoded_codes`.

    That is one pass over the values, where masking and scaling them takes four.
    """

    def __init__(self, variable: xr.Variable, path: Path, decoded_codes: np.ndarray) -> None:
        super().__init__(variable, path)
        self.decoded_codes, self.dtype = decoded_codes, decoded_codes.dtype

    def _read_values(self, key: tuple[Any, ...]) -> np.ndarray:
        return np.asarray(self.decoded_codes[super()._read_values(key)])


def _decode_by_lookup(stored: xr.Variable, path: Path) -> indexing.LazilyIndexedArray:
    # In this order, each code is its own index, with the negative ones counted from the end.
    codes = np.arange(256**stored.dtype.itemsize).astype(stored.dtype)
    table = xr.Dataset({"codes": ("code", codes, stored.attrs)})
    decoded = xr.decode_cf(table, decode_times=False, decode_timedelta=False, decode_coords=False)
    return indexing.LazilyIndexedArray(_PackedArray(stored, path, decoded["codes"].values))


@dataclass
class _VariableStore(AbstractDataStore):
    variables: Variables
    attrs: Mapping[Any, Any]

    def get_variables(self) -> Variables:
        return self.variables

    def get_attrs(self) -> Mapping[Any, Any]:
        return self.attrs


def decode_variables(variables: Variables, attrs: Mapping[Any, Any], path: Path) -> xr.Dataset:
    """Return a lazy dataset of the undecoded `variables` of `path`, which caches no values."""
    store = _VariableStore(
        {n: _translate_read_errors(v, path) for n, v in variables.items()}, attrs
    )
    dataset = xr.open_dataset(
        store, engine="store", cache=False, decode_times=False, decode_timedelta=False
    )
    for name in dataset.data_vars:
        stored, decoded = variables[name], dataset.variables[name]
        is_packed = (
            stored.dtype.kind in "iu" and stored.dtype.itemsize <= 2 and decoded.dtype.kind == "f"
        )
        if is_packed and stored.size >= _MIN_LOOKUP_SIZE:
            array = _decode_by_lookup(stored, path)
            dataset[name] = xr.Variable(decoded.dims, array, decoded.attrs, decoded.encoding)
    return dataset
