"""Rejecting work that exceeds the available memory or disk space, before it starts."""

import shutil
import sys
from pathlib import Path

import psutil

from physftm_jax.errors import InputError
from physftm_jax.io.cgroups import get_cgroup_free_memory

# Each axis's kernel is diagonalised, at a cost that grows with the cube of its length.
MAX_AXIS_SIZE = 4096
# The default method couples all channels, at a cost that grows with the cube of their count.
MAX_CHANNEL_COUNT = 32


def check_memory(required_bytes: float, task: str, remedy: str) -> None:
    _check_capacity(required_bytes, get_available_memory(), task, "memory", remedy)


def check_disk(required_bytes: float, output_path: Path) -> None:
    free_bytes = shutil.disk_usage(output_path.parent).free
    remedy = "free some, or ask for a coarser output"
    _check_capacity(required_bytes, free_bytes, output_path.name, "disk space", remedy)


def get_available_memory() -> float:
    """Return the bytes that the host, the cgroups and `RLIMIT_AS` all let this process allocate."""
    free_bytes = psutil.virtual_memory().available
    if sys.platform == "linux":
        free_bytes = min(free_bytes, get_cgroup_free_memory())
        process = psutil.Process()
        soft_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if soft_limit != psutil.RLIM_INFINITY:
            free_bytes = min(free_bytes, soft_limit - process.memory_info().vms)
    return max(free_bytes, 0)


def _check_capacity(
    required_bytes: float, free_bytes: float, task: str, resource: str, remedy: str
) -> None:
    if required_bytes > free_bytes:
        raise InputError(
            f"{task} needs about {_format_size(required_bytes)} of {resource}, and "
            f"{_format_size(free_bytes)} is free; {remedy}."
        )


def _format_size(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e9:.3f} GB"
