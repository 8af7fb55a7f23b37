"""The memory that Linux control groups, of version 1 or 2, leave to this process."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class _MemoryInterface(NamedTuple):
    limit_file: str
    usage_file: str
    reclaimable_keys: tuple[str, ...]  # of `memory.stat`


# By file system type.
_INTERFACES = {
    "cgroup": _MemoryInterface(
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _MemoryInterface(
        "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
    ),
}


def get_cgroup_free_memory(process_directory: Path = Path("/proc/self")) -> float:
    """Return the minimum free bytes of the process's cgroup and its ancestors, or infinity."""
    free_bytes = math.inf
    with suppress(OSError):
        for directory, interface in _iterate_cgroups(process_directory):
            # The root cgroup has no limit file, nor has one whose memory controller is disabled.
            with suppress(OSError):
                free_bytes = min(free_bytes, _read_free_memory(directory, interface))
    return free_bytes


def _iterate_cgroups(process_directory: Path) -> Iterator[tuple[Path, _MemoryInterface]]:
    """Yield the directory of each mounted cgroup that can limit the process's memory."""
    cgroup_paths = {}
    for line in _read_lines(process_directory / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_lines(process_directory / "mountinfo"):
        mount_fields, _, file_system_fields = line.partition(" - ")
        file_system, *_, options = file_system_fields.split(" ")
        if file_system not in cgroup_paths:
            continue
        if file_system == "cgroup" and "memory" not in options.split(","):
            continue
        # A container mounts only its own subtree, whose path in the hierarchy is `root`.
        root, mount_point = map(_unescape_mount_field, mount_fields.split(" ")[3:5])
        if cgroup_paths[file_system].is_relative_to(root):
            relative_path = cgroup_paths[file_system].relative_to(root)
            for ancestor in (relative_path, *relative_path.parents):
                yield Path(mount_point, ancestor), _INTERFACES[file_system]


def _read_free_memory(directory: Path, interface: _MemoryInterface) -> float:
    limit_text = (directory / interface.limit_file).read_text().strip()
    if limit_text == "max":
        return math.inf
    statistics = {}
    with suppress(FileNotFoundError):  # Sandboxed kernels may omit this file.
        statistics = {
            key: int(value) for key, value in map(str.split, _read_lines(directory / "memory.stat"))
        }
    # Version 1 also reports the limit of ancestors that are not mounted.
    limit = min(int(limit_text), statistics.get("hierarchical_memory_limit", math.inf))
    usage = int((directory / interface.usage_file).read_text())
    return limit - usage + sum(statistics.get(key, 0) for key in interface.reclaimable_keys)


def _read_lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in path.read_bytes().splitlines()]


def _unescape_mount_field(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
