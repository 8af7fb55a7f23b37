"""What training needs to know of all the data: where they are, and their moments."""

import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from physftm_jax.inference.holdouts import support
from physftm_jax.inference.model import logarithms


class Survey(NamedTuple):
    """Totals over some blocks of frames.

    `counts` [*space] is the number of values at each node, out of `possible`. `size`, `mean` and
    `std` are for each channel, and `support` marks the frames that have any value. The moments of
    the channels marked in `logarithms` are those of their positive values' logarithms. The
    `checksum` changes with any value.
    """

    counts: np.ndarray
    possible: int
    size: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    support: np.ndarray
    logarithms: Sequence[bool]
    checksum: int

    @property
    def complete(self) -> bool:
        """Whether every node has either all of its values or none."""
        return bool(np.isin(self.counts, (0, self.possible)).all())


def is_steady(field: np.ndarray) -> bool:
    """Whether a window's gaps are the same in every frame and channel."""
    missing = np.isnan(field)
    return bool((missing == missing[..., :1, :1]).all())


def survey(blocks: Iterable[np.ndarray], positive: Sequence[bool] = ()) -> Survey:
    """Survey blocks [*space, channel, time] in which NaN is unobserved."""
    return join(_survey_block(block, positive) for block in blocks)


def _survey_block(block: np.ndarray, positive: Sequence[bool]) -> Survey:
    # Time first, as the values lie in memory.
    checksum = zlib.crc32(np.ascontiguousarray(np.moveaxis(block, (-2, -1), (0, 1))).data)
    seen = ~np.isnan(block)
    counts, possible, frames = seen.sum((-2, -1)), seen.shape[-2] * seen.shape[-1], support(seen)
    if any(positive):
        block = logarithms(block, positive)
        seen = np.isfinite(block)
    by_channel = zip(*(np.moveaxis(a, (-2, -1), (0, 1)) for a in (block, seen)), strict=True)
    moments = [_moments(v if kept.all() else v[kept]) for v, kept in by_channel]
    size, mean, variance = np.transpose(moments)
    return Survey(counts, possible, size, mean, np.sqrt(variance), frames, positive, checksum)


def join(surveys: Iterable[Survey]) -> Survey:
    """The survey of these surveys' frames, one after another."""
    counts, parts = np.zeros((), np.int64), []
    for each in surveys:
        counts = counts + each.counts
        parts.append(each[1:])
    possible, size, mean, std, frames, positive, checksums = zip(*parts, strict=True)
    share = size / np.maximum(np.sum(size, 0), 1)
    centre = (share * mean).sum(0)
    spread = np.sqrt((share * (np.square(std) + (mean - centre) ** 2)).sum(0))
    return Survey(
        counts,
        sum(possible),
        np.sum(size, 0),
        centre,
        spread,
        np.concatenate(frames),
        positive[0],
        zlib.crc32(repr(checksums).encode()),
    )


def _moments(values: np.ndarray) -> tuple[float, float, float]:
    if not values.size:
        return 0, 0, 0
    return values.size, values.mean(dtype=np.float64), values.var(dtype=np.float64)
