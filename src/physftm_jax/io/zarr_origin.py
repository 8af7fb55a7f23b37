"""Tracing xarray objects to their Zarr stores, which xarray records only on a whole dataset."""

import gc
import sys
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import xarray as xr


class LoadedZarrArray(NamedTuple):
    """A variable that was read from a Zarr store to which it no longer refers."""

    name: str
    encoding: dict[Any, Any]

    def is_stored_in(self, store_path: Path) -> bool:
        """Return whether `store_path` has an array of this name, chunk shape and compression."""
        import zarr

        try:
            group = zarr.open_group(zarr.storage.LocalStore(store_path), mode="r")
            return any(
                isinstance(member, zarr.Array)
                and (member.basename, member.chunks, member.compressors)
                == (self.name, self.encoding.get("chunks"), self.encoding["compressors"])
                for _, member in group.members(max_depth=None)
            )
        except (OSError, ValueError, KeyError):  # A store that cannot be opened was not read.
            return False


def _find_store_paths(root: Any) -> list[Path]:
    """Return the local stores that `root` refers to, through lazy arrays and dask graphs."""
    from zarr.storage import FsspecStore, LocalStore

    paths, stack, visited = [], [root], {id(root)}
    while stack:
        item = stack.pop()
        if isinstance(item, LocalStore | FsspecStore):
            paths.append(item.root if isinstance(item, LocalStore) else Path(item.path))
        elif not isinstance(item, type | ModuleType | FunctionType):
            referents = {id(r): r for r in gc.get_referents(item) if id(r) not in visited}
            visited.update(referents)
            stack += referents.values()
    return paths


def find_zarr_origins(data: xr.Dataset | xr.DataArray) -> list[Path | LoadedZarrArray]:
    """Return the stores that `data` reads from, or else its variables that came from a store."""
    if "zarr" not in sys.modules:
        return []
    origins: list[Path | LoadedZarrArray] = [*_find_store_paths(data)]
    if origins or "source" in data.encoding:
        return origins
    arrays = data.data_vars.values() if isinstance(data, xr.Dataset) else [data]
    return [LoadedZarrArray(str(a.name), a.encoding) for a in arrays if "compressors" in a.encoding]
