"""Lazy reading of Zarr directory stores."""

import json
from pathlib import Path
from typing import Any

import xarray as xr
from zarr.storage import LocalStore

from physftm_jax.io.decoding import decode_variables
from physftm_jax.io.file_version import get_file_version, make_changed_file_error
from physftm_jax.io.groups import flatten_groups

# `xr.open_groups` ignores `decode_cf=False`.
_NO_DECODING: dict[str, Any] = dict.fromkeys(
    ("mask_and_scale", "decode_times", "decode_timedelta", "concat_characters", "decode_coords"),
    False,
)
# These would make `to_zarr` fail in the other format version, or after indexing.
_STORAGE_ENCODINGS = {"chunks", "compressors", "filters", "serializer", "shards"}
_BLOSC_SIZE_FIELD = slice(12, 16)


def _ends_with_blosc(metadata: dict[str, Any]) -> bool:
    """Return whether Blosc is the last codec of an array with this version 2 or 3 `metadata`."""
    codec = (metadata.get("codecs") or [metadata.get("compressor")])[-1]
    return isinstance(codec, dict) and "blosc" in (codec.get("id"), codec.get("name"))


class _VersionedStore(LocalStore):
    """Raises once `metadata_path` changes, and on a truncated Blosc chunk.

    Zarr would read new chunks or fill missing ones, and Blosc reads past the end of its input.
    """

    def __init__(self, metadata_path: Path) -> None:
        super().__init__(metadata_path.parent, read_only=True)
        self.metadata_path, self.version = metadata_path, get_file_version(metadata_path)
        self.blosc_prefixes: set[str] = set()

    async def get(self, key: str, *args: Any, **kwargs: Any) -> Any:
        if get_file_version(self.metadata_path) != self.version:
            raise make_changed_file_error(self.root)
        if (buffer := await super().get(key, *args, **kwargs)) is None:
            return None
        content, name = buffer.as_numpy_array(), key.rpartition("/")[2]
        if name in (".zarray", "zarr.json") and _ends_with_blosc(json.loads(content.tobytes())):
            self.blosc_prefixes.add(key.removesuffix(name))
        elif name.replace(".", "").isdecimal() and key.startswith(tuple(self.blosc_prefixes)):
            expected_size = int.from_bytes(content[_BLOSC_SIZE_FIELD].tobytes(), "little")
            if content.size < max(expected_size, _BLOSC_SIZE_FIELD.stop):
                raise ValueError(f"chunk {key} is truncated")
        return buffer


def open_zarr(metadata_path: Path) -> xr.Dataset:
    """Open the store whose root group has the metadata file `metadata_path`, lazily."""
    store: Any = _VersionedStore(metadata_path)
    # Consolidated metadata saves nothing on a local disk, and can be absent or out of date.
    datasets = xr.open_groups(store, engine="zarr", consolidated=False, cache=False, **_NO_DECODING)
    groups = {
        group_path: {name: v.to_base_variable() for name, v in dataset.variables.items()}
        for group_path, dataset in datasets.items()
    }
    variables = flatten_groups(groups, metadata_path.parent)
    for variable in variables.values():
        variable.encoding = {
            k: v for k, v in variable.encoding.items() if k not in _STORAGE_ENCODINGS
        }
    return decode_variables(variables, datasets["/"].attrs, metadata_path.parent)
