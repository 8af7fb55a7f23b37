"""A list of pytrees whose memory use is bounded, whatever its length."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import jax
import numpy as np


class _FileEntry(NamedTuple):
    offset: int
    size: int
    leaf_specs: Any  # the pytree, with a shape and dtype for each leaf


class DiskBackedList:
    """Keeps `budget` bytes of items in memory, and the rest in an anonymous temporary file."""

    def __init__(self, items: Iterable[Any] = (), budget: int = 256 * 2**20) -> None:
        self._items: list[Any] = []
        self._free_bytes = budget
        self._file: IO[bytes] | None = None
        for item in items:
            self.append(item)

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def append(self, item: Any) -> None:
        self._items.append(None)
        self[-1] = item

    def keep(self, indices: Iterable[int]) -> None:
        """Keep only the items at `indices`, and renumber them from 0."""
        self._items = [self._items[index] for index in indices]

    def __getitem__(self, index: int) -> Any:
        entry = self._items[index]
        if not isinstance(entry, _FileEntry):
            return entry
        assert self._file is not None
        self._file.seek(entry.offset)
        read = self._file.read
        return jax.tree.map(
            lambda leaf: np.frombuffer(read(leaf.size * leaf.dtype.itemsize), leaf.dtype).reshape(
                leaf.shape
            ),
            entry.leaf_specs,
        )

    def __setitem__(self, index: int, item: Any) -> None:
        # Copy the leaves, since a view would keep its whole batch alive.
        item, old_entry = jax.tree.map(np.array, item), self._items[index]
        size = _count_bytes(item)
        if not isinstance(old_entry, _FileEntry):
            self._free_bytes += _count_bytes(old_entry)
            if size <= self._free_bytes:
                self._items[index], self._free_bytes = item, self._free_bytes - size
                return
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        fits_in_old_entry = isinstance(old_entry, _FileEntry) and size <= old_entry.size
        offset = self._file.seek(old_entry.offset) if fits_in_old_entry else self._file.seek(0, 2)
        self._file.writelines(leaf.tobytes() for leaf in jax.tree.leaves(item))
        leaf_specs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), item)
        self._items[index] = _FileEntry(offset, size, leaf_specs)


def _count_bytes(item: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(item))
