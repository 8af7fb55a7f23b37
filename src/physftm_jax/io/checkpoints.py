"""The checkpoints from which a killed training run resumes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from physftm_jax import devices
from physftm_jax.errors import InputError
from physftm_jax.io.arrays import read_arrays, translate_read_back_errors, write_arrays
from physftm_jax.io.disk_backed_list import DiskBackedList
from physftm_jax.io.outputs import read_json, write_atomically, write_json

# Lists are written this many items at a time, so that they need not fit in memory.
_BATCH_SIZE = 8
# orbax copies what it saves, so a pytree is written in shards of about this size.
_SHARD_BYTES = 2**28
_CHECKSUMS_FILE = "checksums.json"


def save_checkpoint(directory: Path, progress: Any, item_lists: Sequence[DiskBackedList]) -> None:
    """Replace the checkpoint in `directory`. All of `item_lists` have the same length.

    Process 0 writes the items of all processes, so nothing on disk depends on the process count.
    """

    def write_batches(batches: Iterable[tuple[int, Any]]) -> None:
        with write_atomically(directory) as staging_path, translate_read_back_errors(directory):
            staging_path.mkdir()
            _write_tree(staging_path / "progress", progress)
            for start_index, rows in batches:
                _write_tree(staging_path / f"items_{start_index}", rows)

    def gather_batch(indices: range) -> tuple[int, Any]:
        return indices.start, devices.merged([_get_row(item_lists, index) for index in indices])

    devices.feed_first(write_batches, map(gather_batch, _split_into_batches(item_lists)))


def restore_checkpoint(directory: Path, template: Any, item_lists: Sequence[DiskBackedList]) -> Any:
    """Restore this process's items, and return the progress, in the structure of `template`."""
    try:
        for indices in _split_into_batches(item_lists):
            if local_rows := dict(devices.held(_get_row(item_lists, index) for index in indices)):
                batch_template = [local_rows[min(local_rows)]] * len(indices)
                rows = _read_tree(directory / f"items_{indices.start}", batch_template)
                for offset in local_rows:
                    for item_list, item in zip(item_lists, rows[offset], strict=True):
                        item_list[indices[offset]] = item
        return _read_tree(directory / "progress", template)
    except (ValueError, KeyError, FileNotFoundError) as error:
        raise InputError(
            f"The checkpoint {directory} is damaged; delete {directory.parent}, and train again."
        ) from error


def _write_tree(directory: Path, tree: Any) -> None:
    """Write the leaves of `tree`, and verify them by reading them back."""
    leaves, shards = jax.tree.leaves(tree), defaultdict[int, dict](dict)
    end_offsets = np.cumsum([np.asarray(leaf).nbytes for leaf in leaves])
    for index, leaf in enumerate(leaves):
        shards[end_offsets[index] // _SHARD_BYTES][str(index)] = leaf
    directory.mkdir()
    for shard_index, shard in shards.items():
        shard_directory = directory / str(shard_index)
        write_json(shard_directory / _CHECKSUMS_FILE, write_arrays(shard_directory, shard))
        _read_shard(shard_directory)


def _read_tree(directory: Path, template: Any) -> Any:
    leaves = {key: leaf for path in directory.iterdir() for key, leaf in _read_shard(path).items()}
    return jax.tree.unflatten(
        jax.tree.structure(template), [leaves[str(index)] for index in range(len(leaves))]
    )


def _read_shard(directory: Path) -> dict[str, Any]:
    checksums_path = directory / _CHECKSUMS_FILE
    return read_arrays(directory, read_json(checksums_path) if checksums_path.exists() else None)


def _split_into_batches(item_lists: Sequence[DiskBackedList]) -> list[range]:
    indices = range(len(item_lists[0]) if item_lists else 0)
    return [indices[start : start + _BATCH_SIZE] for start in indices[::_BATCH_SIZE]]


def _get_row(item_lists: Sequence[DiskBackedList], index: int) -> list[Any] | None:
    """Return item `index` of every list, or None if another process owns it."""
    row = [item_list[index] for item_list in item_lists]
    return None if row[0] is None else row
