"""Detecting truncated netCDF-3 files, whose missing bytes netCDF-C reads as zeros."""

import math
import os
from typing import BinaryIO

# Bytes per value, by `nc_type`.
_ITEM_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 4, 6: 8, 7: 1, 8: 2, 9: 4, 10: 8, 11: 8}


class _HeaderReader:
    """Reads the big-endian fields of a header. `version` is 1 (classic), 2 (64-bit offset) or 5."""

    def __init__(self, stream: BinaryIO, version: int) -> None:
        self.stream = stream
        self.count_width = 8 if version == 5 else 4
        self.offset_width = 4 if version == 1 else 8

    def read_integer(self, width: int) -> int:
        if len(content := self.stream.read(width)) < width:
            raise ValueError("truncated within its header")
        return int.from_bytes(content, "big")

    def read_count(self) -> int:
        return self.read_integer(self.count_width)

    def read_item_size(self) -> int:
        if (nc_type := self.read_integer(4)) not in _ITEM_SIZES:
            raise ValueError(f"its header has the invalid type code {nc_type}")
        return _ITEM_SIZES[nc_type]

    def read_list_length(self) -> int:
        self.read_integer(4)  # The list's tag.
        return self.read_count()

    def skip_array(self, item_size: int = 1) -> None:
        self.stream.seek(_pad_size(self.read_count() * item_size), os.SEEK_CUR)

    def skip_attributes(self) -> None:
        for _ in range(self.read_list_length()):
            self.skip_array()
            self.skip_array(self.read_item_size())


def _pad_size(size: int) -> int:
    return size + -size % 4


def compute_data_end(stream: BinaryIO) -> int:
    """Return the offset just after the last value that the header of `stream` declares."""
    stream.seek(0)
    header = _HeaderReader(stream, version=stream.read(4)[-1])
    record_count = header.read_count()
    dim_sizes = {}
    for dim_id in range(header.read_list_length()):
        header.skip_array()
        dim_sizes[dim_id] = header.read_count()
    header.skip_attributes()

    fixed_ends, record_ends, record_sizes = [], [], []
    for _ in range(header.read_list_length()):
        header.skip_array()
        shape = [dim_sizes.get(header.read_count(), 1) for _ in range(header.read_count())]
        header.skip_attributes()
        # The record dimension has size 0. `vsize` overflows for large variables, so it is unused.
        size = header.read_item_size() * math.prod(filter(None, shape))
        header.read_count()
        end = header.read_integer(header.offset_width) + size
        if shape[:1] == [0]:
            record_ends.append(end)
            record_sizes.append(size)
        else:
            fixed_ends.append(end)

    if not (record_count and record_ends):
        return max(fixed_ends, default=0)
    # Records are padded unless there is exactly one record variable.
    stride = record_sizes[0] if len(record_sizes) == 1 else sum(map(_pad_size, record_sizes))
    return max(record_ends) + (record_count - 1) * stride


def check_complete(stream: BinaryIO) -> None:
    """Raise `ValueError` if the netCDF-3 file `stream` is shorter than its header declares."""
    expected_size, size = compute_data_end(stream), os.fstat(stream.fileno()).st_size
    if size < expected_size:
        raise ValueError(f"truncated: it has {size:,} of {expected_size:,} bytes")
