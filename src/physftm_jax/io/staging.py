"""Atomic replacement of a file or directory, and recovery after a kill.

A staging directory beside the output holds `new<suffix>` while it is written. No rename replaces a
directory in one step, so an existing directory first moves into the staging directory as `old`.
"""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MARKER = "physftm-"
# Release 0.1 named its staging directories without the marker.
_STAGING_NAME = re.compile(rf"\.(?P<name>.+)\.(?P<marker>{_MARKER})?[a-z0-9_]{{8}}", re.DOTALL)


@contextmanager
def make_staging_path(output_path: Path) -> Iterator[Path]:
    """Yield an unused path on the file system of `output_path`, and remove it afterwards."""
    staging_directory = Path(
        tempfile.mkdtemp(prefix=f".{output_path.name}.{_MARKER}", dir=output_path.parent)
    )
    try:
        yield _get_staged_paths(staging_directory, output_path)[0]
    finally:
        _remove_staging_directory(staging_directory, output_path)


def replace_output(staging_path: Path, output_path: Path) -> None:
    """Move `staging_path`, which `make_staging_path` yielded, to `output_path`."""
    if output_path.is_dir():
        output_path.rename(_get_staged_paths(staging_path.parent, output_path)[1])
    staging_path.replace(output_path)


def remove_stale_staging(directory: Path, output_name: str | None = None) -> None:
    """Remove the staging directories of `output_name`, or of every output, in `directory`.

    An output that was killed between its two renames is restored. The caller must hold the lock
    that excludes live writers.
    """
    for path in sorted(directory.iterdir()):
        match = _STAGING_NAME.fullmatch(path.name)
        if not match or output_name not in (None, match["name"]):
            continue
        if path.is_symlink() or not path.is_dir():
            continue
        output_path = directory / match["name"]
        new_path, old_path = _get_staged_paths(path, output_path)
        try:
            entries = set(path.iterdir())
        except PermissionError:  # It belongs to another user.
            continue
        if entries <= {new_path, old_path} and (match["marker"] or new_path in entries):
            _remove_staging_directory(path, output_path)


def _get_staged_paths(staging_directory: Path, output_path: Path) -> tuple[Path, Path]:
    return staging_directory / f"new{output_path.suffix}", staging_directory / "old"


def _remove_staging_directory(staging_directory: Path, output_path: Path) -> None:
    new_path, old_path = _get_staged_paths(staging_directory, output_path)
    # Once `new_path` has moved, `old_path` is superseded and may be partly deleted.
    if new_path.exists() and old_path.exists() and not output_path.exists():
        old_path.rename(output_path)
    shutil.rmtree(staging_directory, ignore_errors=True)
