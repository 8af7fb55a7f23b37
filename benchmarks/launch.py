"""Run Python in a new process, with the environment that a user would have."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_CACHE_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
# A user's shell does not tune the BLAS, and Python has no compile cache unless it is given one.
_REMOVED_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", _CACHE_VARIABLE)


def launch(
    *arguments: Any, folder: Path, cache: Path | None = None, limit: float | None = None
) -> float:
    """Run Python with `arguments` in the directory `folder`, and return the wall time in seconds.

    `cache` is the compile cache's directory, and `limit` is a timeout in seconds. A nonzero exit
    status raises `CalledProcessError`, with the process's standard error.
    """
    environment = {
        name: value for name, value in os.environ.items() if name not in _REMOVED_VARIABLES
    }
    if cache is not None:
        environment[_CACHE_VARIABLE] = str(cache)
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment,
        timeout=limit,
        check=True,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    return time.perf_counter() - start_time
