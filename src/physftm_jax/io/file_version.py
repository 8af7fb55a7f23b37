"""Detecting that a lazily read file was replaced, so that old and new contents never mix."""

import os
from pathlib import Path
from typing import NamedTuple

from physftm_jax.errors import InputError


class FileVersion(NamedTuple):
    size: int
    modification_time: int


def get_file_version(file: Path | int) -> FileVersion | None:
    """Return the version of a path or a file descriptor, or None if the path does not exist."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except FileNotFoundError:
        return None
    return FileVersion(status.st_size, status.st_mtime_ns)


def make_changed_file_error(path: Path) -> InputError:
    return InputError(f"{path} was changed or deleted after it was opened; open it again.")
