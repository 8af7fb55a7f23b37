"""Telling land from gaps, among the cells that a gridded record never observes."""

import numpy as np
from scipy import ndimage

# With fewer observed frames, land cannot be told from a lasting cloud.
MIN_FRAME_COUNT = 6
# A grid that is observed in this fraction of its cells is no sensor network.
_MIN_DENSE_FRACTION = 0.9
# More isolated holes than this, for each observed cell, are gaps between sensors and not islands.
_MAX_ISLAND_FRACTION = 0.02
# The largest connected part of a domain has at least this fraction of its cells.
_MIN_CONNECTED_FRACTION = 0.2
# This fraction of a domain's cells lies in patches at least three cells wide.
_MIN_THICK_FRACTION = 0.3
# Gaps are steady if this fraction of the observed cells has every value. Channels differ at coasts.
_MIN_COMPLETE_FRACTION = 0.99


def is_contiguous(mask: np.ndarray) -> bool:
    """Return whether `mask` forms large patches, as a sea does and a sensor network does not.

    Neighbouring cells must differ under half as often as they would by chance, except along an axis
    on which the mask only ever ends, as with depth. Lines of sensors along a wall are too thin.
    """
    fraction = mask.mean()
    steps = [
        np.diff(mask.astype(np.int8), axis=axis) for axis, size in enumerate(mask.shape) if size > 2
    ]
    changes = [np.abs(step).mean() for step in steps if step.min() < 0 < step.max()]
    if not steps or max(changes, default=0) >= fraction * (1 - fraction):
        return False
    sizes = np.bincount(ndimage.label(mask)[0][mask])
    is_connected = sizes.max() >= _MIN_CONNECTED_FRACTION * sizes.sum()
    return bool(
        is_connected and _find_thick_cells(mask, 3).sum() >= _MIN_THICK_FRACTION * mask.sum()
    )


def _find_thick_cells(mask: np.ndarray, width: int) -> np.ndarray:
    """Return the cells of `mask` within a square of `width` on the grid's two longest axes."""
    shape = np.ones(mask.ndim, int)
    shape[np.argsort(mask.shape)[-2:]] = width
    return ndimage.binary_opening(mask, np.ones(shape, bool))


def _find_sharp_holes(labels: np.ndarray, counts: np.ndarray, frame_count: int) -> np.ndarray:
    """Return whether each hole of `labels` has neighbours that are observed too often for chance.

    The edge of a lasting cloud is observed once or twice. A coast is observed as often as the sea.
    """
    is_observed, label_count = labels == 0, labels.max() + 1
    neighbors = ndimage.maximum_filter(labels, 3)[is_observed]
    totals = np.bincount(neighbors, counts[is_observed], label_count)
    border_counts = totals / np.maximum(np.bincount(neighbors, minlength=label_count), 1)
    expected_hole_count = (1 - border_counts / frame_count) ** frame_count * is_observed.sum()
    is_large = np.bincount(labels[_find_thick_cells(~is_observed, 3)], minlength=label_count) > 0
    is_coast = border_counts >= max(2, np.median(counts[is_observed]) / 2)
    return (expected_hole_count < 1) | (is_large & is_coast)


def find_domain(counts: np.ndarray, frame_count: int, is_marine: bool = False) -> np.ndarray | None:
    """Return the grid without its land, or None if it has none.

    Args:
        counts: [*space], the number of frames that observe each cell.
        frame_count: the number of frames that observe any cell.
        is_marine: whether the field is declared to exist only at sea, so that two frames with the
            same gaps suffice.
    """
    is_observed = counts > 0
    if is_observed.all() or not is_observed.any():
        return None
    is_steady = np.mean(counts[is_observed] == counts.max()) >= _MIN_COMPLETE_FRACTION
    if frame_count < (2 if is_steady and is_marine else MIN_FRAME_COUNT):
        return None
    has_coast = is_contiguous(is_observed)
    if not has_coast and is_observed.mean() < _MIN_DENSE_FRACTION:
        return None
    labels, is_land = ndimage.label(~is_observed)[0], ~is_observed
    if not is_steady:
        is_land &= _find_sharp_holes(labels, counts, frame_count)[labels]
    speck_count = (is_land & ~np.isin(labels, labels[_find_thick_cells(is_land, 2)])).sum()
    if speck_count > _MAX_ISLAND_FRACTION * is_observed.sum():
        is_land = _find_thick_cells(is_land, 3)
    elif is_steady and not has_coast and 2 * speck_count > is_land.sum():
        return None
    return ~is_land if is_land.any() else None
