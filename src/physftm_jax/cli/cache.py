"""JAX's persistent compilation cache: its directory, its size limit and the repair of entries."""

import os
import re
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs

_MAX_ENTRY_COUNT = 4000
_READ_WARNING = "Error reading persistent compilation cache entry for '(.*?)'"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def keep_compiled_code() -> None:
    """Enable JAX's persistent cache. JAX's environment variables take precedence."""
    import jax

    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    config = jax.config.values
    if config["jax_compilation_cache_dir"] is None and config["jax_enable_compilation_cache"]:
        _enable_default_directory()
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
    warnings.filterwarnings("always", _READ_WARNING)
    if getattr(warnings.showwarning, "func", None) is not _handle_warning:
        warnings.showwarning = partial(_handle_warning, warnings.showwarning)


def _enable_default_directory() -> None:
    import jax

    directory = platformdirs.user_cache_path("physftm")
    # Without a writable home directory, the cache stays disabled.
    with suppress(OSError):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        directory.joinpath("writable").touch()
        jax.config.update("jax_compilation_cache_dir", str(directory))
        # JAX's own size limit would scan the whole directory at every write.
        entry_paths = sorted(directory.glob("*-cache"), key=lambda path: path.stat().st_mtime)
        for path in entry_paths[:-_MAX_ENTRY_COUNT]:
            path.unlink()


def _handle_warning(
    show_warning: Callable[..., None], message: Warning | str, *args: Any, **kwargs: Any
) -> None:
    """Delete the corrupt entries of a program that JAX failed to read; show any other warning.

    JAX never overwrites an entry. It warns before it recompiles, so the same run stores a new one.
    """
    import jax

    match = re.match(_READ_WARNING, str(message))
    if match is None:
        show_warning(message, *args, **kwargs)
        return
    # The warning names the program but not the entry, and a program has an entry for each shape.
    for path in Path(jax.config.values["jax_compilation_cache_dir"]).glob("*-cache"):
        with suppress(OSError):
            if path.name.startswith(f"{match[1]}-") and _is_corrupt(path.read_bytes()):
                path.unlink()


def _is_corrupt(entry: bytes) -> bool:
    """Return whether `entry` fails to decompress. JAX uses Zstandard if installed, or else zlib."""
    from numcodecs import Zstd

    try:
        Zstd().decode(entry) if entry.startswith(_ZSTD_MAGIC) else zlib.decompress(entry)
    except (zlib.error, RuntimeError):
        return True
    return False
