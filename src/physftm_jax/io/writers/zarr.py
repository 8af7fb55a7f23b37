"""Writing a Zarr store, one region at a time."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from physftm_jax.io.writers.chunks import choose_chunks
from physftm_jax.io.writers.encoding import ignore_time_unit_warnings
from physftm_jax.io.writers.schema import OutputSchema, Region

# Version 3 specifies neither consolidated metadata nor fixed-width text, and warns about both.
_ZARR_FORMAT = 2


def _create_arrays(path: Path, schema: OutputSchema) -> dict[str, zarr.Array]:
    # Given a path, Zarr would parse one that contains `::` as a chain of URLs.
    store: Any = LocalStore(path)
    schema.coordinates.to_zarr(store, mode="w-", zarr_format=_ZARR_FORMAT, consolidated=False)
    group, arrays = zarr.open_group(store, mode="r+"), {}
    for name, variable in schema.variables.items():
        attrs = {key: np.asarray(value).tolist() for key, value in variable.attrs.items()}
        arrays[name] = group.create_array(
            name,
            shape=variable.shape,
            dtype=variable.dtype,
            chunks=choose_chunks(variable, schema.streamed_dims),
            # Readers mask the fill value, so a flag must have none, and all its chunks must exist.
            fill_value=np.nan if variable.dtype.kind == "f" else None,
            config={"write_empty_chunks": True},
            attributes=attrs | {"_ARRAY_DIMENSIONS": list(variable.sizes)},
        )
    zarr.consolidate_metadata(store)
    return arrays


def write_zarr(path: Path, schema: OutputSchema, regions: Iterable[Region]) -> None:
    """Write `regions` as they arrive."""
    # After an interrupt, the executor waits for the pending write before `path` is removed.
    with ThreadPoolExecutor(1) as executor:
        with ignore_time_unit_warnings():
            arrays = executor.submit(_create_arrays, path, schema).result()
        for name, index, values in regions:
            executor.submit(arrays[name].set_orthogonal_selection, index, values).result()
