"""Output paths: validation, exclusive use by one run, atomic writes and checkpoint directories."""

import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from physftm_jax import devices
from physftm_jax.errors import InputError, PhysFTMError
from physftm_jax.io.staging import make_staging_path, remove_stale_staging, replace_output
from physftm_jax.io.zarr_origin import LoadedZarrArray

PathLike = str | os.PathLike[str]
InputOrigin = Path | LoadedZarrArray

_ZARR_ROOT_FILES = ("zarr.json", ".zgroup", ".zarray")
# The metadata and chunk files of Zarr formats 2 and 3.
_ZARR_FILE_NAME = re.compile(r"zarr\.json|\.z(group|array|attrs|metadata)|(c|\d+)(\.\d+)*")
# The identifier of the thread that holds each locked output path.
_LOCK_OWNERS: dict[Path, int] = {}


def expand_path(path: PathLike) -> Path:
    # Unlike `Path.expanduser`, this leaves an unknown user's `~name` alone and does not raise.
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def reserve_output(
    path: PathLike | None,
    overwrite: bool,
    *,
    entries: Set[str] = frozenset(),
    inputs: Iterable[InputOrigin] = (),
    reentrant: bool = False,
) -> Iterator[Path | None]:
    """Validate and lock `path` for the duration of the block, and yield it as an absolute path.

    Enter this before the work, so that an unusable output fails early. Every process of a job must
    enter it, and process 0 holds the lock. Staging that a killed run left is removed.

    Args:
        path: a file, a Zarr store if it ends in `.zarr`, or None, for which None is yielded.
        overwrite: whether an existing output of the same kind may be replaced.
        entries: if not empty, the output is a model directory with exactly these entries.
        inputs: files and directories that the output must not replace or modify.
        reentrant: whether to proceed under a reservation that this thread already holds.
    """
    if path is None:
        yield None
        return
    with ExitStack() as stack:

        def acquire_output() -> Path:
            output_path = _resolve_output_path(path, entries)
            _check_not_input(path, output_path, inputs)
            if not (reentrant and _LOCK_OWNERS.get(output_path) == threading.get_ident()):
                stack.enter_context(_lock_output(output_path))
            _check_replaceable(path, output_path, overwrite, entries)
            return output_path

        with devices.together():
            output_path = devices.on_first(acquire_output)
        yield output_path


def recover_output(output_path: Path) -> None:
    """Restore an output that a killed run had moved aside, unless another run holds its lock."""
    with suppress(InputError), _lock_output(output_path):
        pass


def is_zarr_path(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".zarr"


def _resolve_output_path(path: PathLike, entries: Set[str]) -> Path:
    output_path = expand_path(path).resolve()
    if not output_path.parent.is_dir():
        raise InputError(f"The directory {output_path.parent} does not exist; create it first.")
    is_file_output = not (entries or is_zarr_path(output_path))
    if is_file_output and (output_path.is_dir() or str(path).endswith(os.sep)):
        raise InputError(f"{path} is a directory; give a file name as --out.")
    return output_path


def _check_not_input(path: PathLike, output_path: Path, inputs: Iterable[InputOrigin]) -> None:
    output_exists = output_path.exists()
    for origin in inputs:
        if isinstance(origin, LoadedZarrArray):
            if _has_zarr_root(output_path) and origin.is_stored_in(output_path):
                raise InputError(
                    f"{path} may be the store that the input {origin.name} was loaded from; "
                    "choose another --out, or delete it first."
                )
            continue
        input_path = Path(origin).resolve()
        if output_exists and input_path.exists() and output_path.samefile(input_path):
            raise InputError(f"{path} is also an input; choose another --out.")
        if output_path in input_path.parents:
            raise InputError(f"{path} contains an input, {input_path}; choose another --out.")
        if input_path in output_path.parents and (output_exists or _has_zarr_root(input_path)):
            raise InputError(f"{path} is inside an input, {input_path}; choose another --out.")


def _check_replaceable(
    path: PathLike, output_path: Path, overwrite: bool, entries: Set[str]
) -> None:
    if not output_path.exists():
        return
    if entries:
        kind = "a model and nothing else"
        is_same_kind = output_path.is_dir() and entries == {
            entry.name for entry in output_path.iterdir()
        }
    elif is_zarr_path(output_path):
        kind = "a Zarr store and nothing else"
        is_same_kind = _has_zarr_root(output_path) and all(
            _ZARR_FILE_NAME.fullmatch(name) for *_, names in os.walk(output_path) for name in names
        )
    else:
        kind, is_same_kind = "a file", output_path.is_file()
    if not is_same_kind:
        raise InputError(f"{path} exists and is not {kind}, so it is kept; choose another --out.")
    if not overwrite:
        raise InputError(f"{path} exists; choose another --out, or pass --overwrite.")
    if output_path.is_dir() and not os.access(output_path, os.W_OK):
        raise InputError(f"{path} is read-only; make it writable, or choose another --out.")


def _has_zarr_root(directory: Path) -> bool:
    return any((directory / name).is_file() for name in _ZARR_ROOT_FILES)


@contextmanager
def _lock_output(output_path: Path) -> Iterator[None]:
    """Hold the lock of `output_path`, with stale staging removed and its directory writable.

    The operating system releases the lock when its process dies, so a leftover file never blocks.
    """
    lock_path = output_path.with_name(f".{output_path.name}.physftm-lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(lock_path, blocking=False))
            # Unlink before unlocking: filelock rejects a lock on a file that has been unlinked.
            stack.callback(_unlink_lock_file, lock_path)
            remove_stale_staging(output_path.parent, output_path.name)
            with make_staging_path(output_path) as probe_path:
                probe_path.write_bytes(b"\0")
        except filelock.Timeout:
            raise InputError(
                f"{output_path} is locked by another run that is writing it; wait until that run "
                "ends, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"{output_path} cannot be written ({error.strerror}); check the permissions and "
                f"the free space of {output_path.parent}, or choose another --out."
            ) from error
        _LOCK_OWNERS[output_path] = threading.get_ident()
        stack.callback(_LOCK_OWNERS.pop, output_path)
        yield


def _unlink_lock_file(lock_path: Path) -> None:
    # Windows cannot unlink an open file; there, filelock unlinks it on release.
    with suppress(OSError):
        lock_path.unlink()


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert the generic errors of netCDF and orbax, such as on a full disk, to `OSError`."""
    try:
        yield
    except PhysFTMError:
        raise
    except (RuntimeError, ValueError, TypeError) as error:
        if not any(marker in str(error) for marker in ("NetCDF", "os_error_code", "netCDF")):
            raise
        raise OSError(f"{path.name} cannot be written ({str(error)[:100]})") from error


@contextmanager
def write_atomically(output_path: Path) -> Iterator[Path]:
    """Yield a path for a file or directory, which replaces `output_path` if the block succeeds."""
    with make_staging_path(output_path) as staging_path:
        with translate_write_errors(output_path):
            yield staging_path
        replace_output(staging_path, output_path)


def write_json(output_path: Path, content: Any) -> None:
    with write_atomically(output_path) as path:
        path.write_text(json.dumps(content, indent=1), encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def get_checkpoint_directory(output_path: Path) -> Path:
    """Return the directory that holds the unfinished work on `output_path`."""
    return output_path.with_name(output_path.name + ".resume")


def prepare_checkpoint_directory(directory: Path, job: Mapping[str, Any], restart: bool) -> None:
    """Create the checkpoint `directory` of `job`, or keep what the same job left in it.

    The checkpoints of another job are discarded only with `restart`. The caller must hold the
    reservation of the output.
    """
    job_path, job = directory / "job.json", json.loads(json.dumps(job))
    remove_stale_staging(directory.parent, directory.name)
    if directory.is_dir():
        remove_stale_staging(directory)
    if job_path.is_file():
        try:
            previous_job = dict(read_json(job_path))
        except (ValueError, TypeError) as error:
            raise InputError(f"{job_path} is damaged; delete or move {directory}.") from error
        if previous_job == job:
            return
        if not restart:
            changed_keys = ", ".join(key for key in job if previous_job.get(key) != job[key])
            raise InputError(
                f"{directory} holds an unfinished run with other {changed_keys}; rerun that as it "
                "was, or pass --overwrite to discard it."
            )
        remove_checkpoint_directory(directory)
    elif directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} is needed for checkpoints and holds other data; move it.")
    directory.mkdir(exist_ok=True)
    write_json(job_path, job)


def remove_checkpoint_directory(directory: Path) -> None:
    """Remove `directory` atomically, so that a kill leaves no partial checkpoint to resume from."""
    with make_staging_path(directory) as staging_path:
        directory.rename(staging_path)
