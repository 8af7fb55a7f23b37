"""Nested dictionaries of arrays on disk, as orbax checkpoints with checksums."""

import hashlib
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from physftm_jax.errors import InputError

_OCDBT_MANIFEST = "manifest.ocdbt"
# orbax and tensorstore reject a backslash, a recursive glob, their lock suffix and invalid UTF-8.
_REJECTED_PATH = re.compile(r"\\|\*\*|\.__lock|[\udc80-\udcff]")


class CorruptDataError(InputError):
    """Stored data cannot be read, or differ from their checksum. The caller adds the remedy."""


def compute_checksums(arrays: Any) -> dict[str, str]:
    """Return the SHA-256 of each array's dtype, shape and bytes, under its path in `arrays`."""
    checksums = {}
    for key_path, leaf in jax.tree.leaves_with_path(arrays):
        array = np.asarray(leaf)
        digest = hashlib.sha256(f"{array.dtype.name}{list(array.shape)}".encode())
        digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
        checksums[jax.tree_util.keystr(key_path, simple=True, separator="/")] = digest.hexdigest()
    return checksums


def write_arrays(directory: Path, arrays: Any) -> dict[str, str]:
    """Write `arrays` to the new `directory`, and return their checksums."""
    arrays = jax.tree.map(np.asarray, arrays)
    with _open_checkpointer() as checkpointer, _make_accepted_alias(directory) as alias:
        checkpointer.save(alias, arrays)
    if _is_unmerged(directory):
        _merge_process_store(directory)
    # orbax records the absolute path in this marker, and never reads its content.
    for marker_path in directory.glob("commit_success.txt"):
        marker_path.write_bytes(b"")
    return compute_checksums(arrays)


def read_arrays(directory: Path, expected_checksums: Mapping[str, str] | None = None) -> Any:
    """Return the arrays in `directory` as NumPy arrays, whatever device count wrote them."""
    try:
        arrays = _restore_arrays(directory)
    except MemoryError:
        raise
    except Exception as error:  # orbax and tensorstore raise many types, some of them generic
        raise CorruptDataError("its arrays cannot be read") from error
    if expected_checksums is not None:
        checksums = compute_checksums(arrays)
        if mismatches := checksums.items() ^ expected_checksums.items():
            raise CorruptDataError(f"array {min(mismatches)[0]!r} does not match its checksum")
    return arrays


@contextmanager
def translate_read_back_errors(output_path: Path) -> Iterator[None]:
    """Report a failure to read back what was just written as a failure to write `output_path`."""
    try:
        yield
    except CorruptDataError as error:
        raise OSError(f"{output_path} cannot be written (on reading it back, {error})") from error


def _restore_arrays(directory: Path) -> Any:
    if _is_unmerged(directory):
        # Release 0.1 left these unmerged. Merge a copy, since `directory` may be read-only.
        with tempfile.TemporaryDirectory() as temporary_directory:
            copy_directory = Path(temporary_directory, "arrays").resolve()
            for source_path in filter(Path.is_file, directory.rglob("*")):
                copy_path = copy_directory / source_path.relative_to(directory)
                copy_path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source_path, copy_path)
            _merge_process_store(copy_directory)
            return _restore_arrays(copy_directory)
    with _open_checkpointer() as checkpointer, _make_accepted_alias(directory) as alias:
        return checkpointer.restore(alias)


@contextmanager
def _make_accepted_alias(directory: Path) -> Iterator[Path]:
    """Yield `directory`, through a symbolic link if orbax would reject its path."""
    if not _REJECTED_PATH.search(directory.as_posix()):
        yield directory
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        link_path = Path(temporary_directory, "parent")
        link_path.symlink_to(directory.parent)
        yield link_path / directory.name


def _is_unmerged(directory: Path) -> bool:
    """Return whether orbax skipped merging its per-process store into `directory`.

    It finds that store with an unescaped glob, which fails on a path such as `SST [2020]/model`.
    """
    return not (directory / _OCDBT_MANIFEST).exists()


def _merge_process_store(directory: Path) -> None:
    """Move the only per-process store, which is a complete database, up to `directory`."""
    (manifest_path,) = directory.glob(f"ocdbt.process_*/{_OCDBT_MANIFEST}")
    for path in list(manifest_path.parent.iterdir()):
        path.rename(directory / path.name)
    manifest_path.parent.rmdir()


@contextmanager
def _open_checkpointer() -> Iterator[Any]:
    """Yield an orbax checkpointer that does not synchronise with other processes."""
    import orbax.checkpoint as ocp

    def is_relevant(record: logging.LogRecord) -> bool:
        return "Skipping merge of OCDBT" not in str(record.msg)

    process_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(
        primary_host=process_index, active_processes={process_index}
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    logger = logging.getLogger("absl")
    logger.addFilter(is_relevant)
    try:
        with ocp.Checkpointer(handler, multiprocessing_options=options) as checkpointer:
            yield checkpointer
    finally:
        logger.removeFilter(is_relevant)
