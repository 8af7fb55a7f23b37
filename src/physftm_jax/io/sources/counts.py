"""Counting what a trajectory of a gridded source observes."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from physftm_jax.errors import InputError
from physftm_jax.io.sources.gridded import GriddedSource


class ObservationCounts(NamedTuple):
    """A trajectory's observed nodes and frames, and its counts of used and dropped values."""

    nodes: np.ndarray
    frames: np.ndarray
    used: int
    dropped: Counter[str]


def count_observations(
    source: GriddedSource, trajectory_index: int, domain: np.ndarray | None
) -> ObservationCounts:
    """Count one trajectory's observations within `domain`. Every channel must have some."""
    observed_nodes, frame_counts = np.zeros(source.shape, bool), []
    dropped_counts: Counter[str] = Counter()
    for block in source.iterate_blocks(trajectory_index, dropped_counts, domain):
        observed_mask = ~np.isnan(block)
        observed_nodes |= observed_mask.any((-2, -1))
        frame_counts.append(observed_mask.sum(tuple(range(len(source.shape)))))
    counts = np.concatenate(frame_counts, -1)
    for name, count in zip(source.variables, counts.sum(-1), strict=True):
        if not count:
            scope = f" in trajectory {trajectory_index}" if source.trajectory_count > 1 else ""
            scope += "" if domain is None else " inside the domain"
            raise InputError(
                f"{name} has no observations{scope}; give values that are not NaN, or "
                "choose others with --variables."
            )
    return ObservationCounts(observed_nodes, counts.sum(0) > 0, int(counts.sum()), dropped_counts)


def count_values_per_cell(
    source: GriddedSource, domain: np.ndarray | None
) -> tuple[np.ndarray, int]:
    """Return the first trajectory's count of values in each cell, and of observed frames."""
    value_counts, frame_count = np.zeros(source.shape, np.int64), 0
    for block in source.iterate_blocks(0, domain=domain):
        observed_mask = ~np.isnan(block)
        value_counts += observed_mask.sum((-2, -1))
        frame_count += int(observed_mask.any(tuple(range(block.ndim - 1))).sum())
    return value_counts, frame_count
