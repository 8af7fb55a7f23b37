"""Averaging observations that lie much closer together than the prior's finest detail.

The means of such bins say nearly all that their values do. They make a far smaller system, and one
that a few neighbours can precondition, which values that differ only by their noise do not.
"""

import numpy as np
from scipy import sparse

from physftm_jax.inference.blended import BlendedRows, term_variances
from physftm_jax.inference.holdouts import is_fixed
from physftm_jax.inference.learned import GridPrior
from physftm_jax.inference.rows import Room, coarse_order, least_noise, with_frames

# Fewer observations are solved as they are, and so are those that bins would not halve.
_FEWEST = 2**17
# The waves that are too short for the bins have at most this share of the noise's power.
_ALIASED = 0.1


def bin_widths(grid: GridPrior) -> list[int]:
    """Each axis's nodes in a bin. Patterns may have detail at every node, so they allow only 1."""
    covariance, sizes = grid.covariance, np.array([len(x) for x in grid.coordinates])
    if grid.maps.patterns:
        return [1] * len(sizes)
    gaps = [np.diff(np.sort(x)) for x in grid.coordinates]
    lengths = np.asarray(covariance.lengths, np.float64)
    noise = max(np.min(covariance.noise), least_noise(_FEWEST, grid.maps.mean.dtype))
    # Each scale's spectrum at wavenumber 0, over that of the noise at every node.
    peaks = grid.variances.max(1) * (np.sqrt(2 * np.pi) * lengths * sizes).prod(1) / noise
    widest = np.pi * lengths / np.sqrt(2 * np.log(np.maximum(peaks / _ALIASED, 1.001)))[:, None]
    if (sphere := covariance.sphere) is not None:
        widest[:, sphere.x] *= sphere.widening(grid.coordinates[sphere.y]).min()
    return [
        int(np.clip(width / gap.max(initial=1e-9), 1, max(size // 16, 1)))
        for width, gap, size in zip(widest.min(0), gaps, sizes, strict=True)
    ]


def node_bins(grid: GridPrior, widths: list[int]) -> np.ndarray:
    """Each flat node's flat index in the ascending grid of boxes that are `widths` nodes wide."""
    boxes = [np.argsort(np.argsort(x)) // n for x, n in zip(grid.coordinates, widths, strict=True)]
    return np.ravel_multi_index(np.ix_(*boxes), [box.max() + 1 for box in boxes]).ravel()


def binned_rows(
    grid: GridPrior, series: np.ndarray, time: np.ndarray, room: Room | None
) -> BlendedRows | None:
    """Like `make_rows`, with a row for each bin, channel and frame; None if that gains little."""
    seen, count = ~np.isnan(series), len(grid.model.channels)
    if np.count_nonzero(seen) < _FEWEST or is_fixed(seen) or max(widths := bin_widths(grid)) == 1:
        return None
    bins, entries = node_bins(grid, widths), np.flatnonzero(seen)
    nodes, within = np.divmod(entries, count * seen.shape[1])
    keys = bins[nodes] * (count * seen.shape[1]) + within
    sizes = np.bincount(keys)
    if 2 * len(filled := np.flatnonzero(sizes)) > len(keys):
        return None
    rows = (np.cumsum(sizes > 0) - 1)[keys]
    means = sparse.csr_array((1 / sizes[keys], (rows, entries)), (len(filled), series.size)).tocoo()

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(rows, values) / sizes[filled]

    boxes, channels, frames = np.unravel_index(filled, (bins.max() + 1, count, seen.shape[1]))
    mesh = np.meshgrid(*grid.coordinates, indexing="ij")
    positions = np.stack([mean(x.ravel()[nodes]) for x in mesh], -1)
    sites = grid.sites_between(positions, channels)[0]
    # Averaging lowers the noise.
    errors = np.asarray(grid.covariance.noise)[channels] * (1 / sizes[filled] - 1)
    points, periods = with_frames(grid, grid.untied(positions, boxes), frames, time)
    return BlendedRows(
        grid=grid,
        sites=np.arange(len(filled)),
        frames=frames,
        values=mean(series[seen])[:, None],
        rotation=np.eye(seen.shape[1]),
        time=time,
        points=points,
        periods=periods,
        order=coarse_order(points, boxes),
        table=sites._replace(errors=errors.astype(sites.positions.dtype)),
        matrix=means,
        variances=term_variances(grid, sites, room),
    )
