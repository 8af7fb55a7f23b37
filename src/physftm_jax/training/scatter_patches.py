"""Patches of scattered observations, thinned by random factors in space and time like a grid's."""

import jax
import numpy as np

from physftm_jax.inference.learned import GridPrior
from physftm_jax.inference.scatter import Scatter, in_order_met
from physftm_jax.training.patches import Patches, patch_size, useful_patches

# A patch is chosen among this many rows on each side of its centre.
_REACH = 2**15
# What a step in time counts as, in distances between the places that are kept.
_STEP_LENGTHS = (30, 3, 30, 1, 3, 0.3)
_FEWEST_PLACES = 6


def scatter_patches(grid: GridPrior, scatter: Scatter, count: int) -> tuple[Patches, float]:
    """Up to `count` patches, and about how many independent values they are drawn from."""
    model, seen, places = grid.model, ~np.isnan(scatter.values), in_order_met(scatter.positions)
    random, size = np.random.default_rng(model.settings.seed), patch_size(seen.shape[1])
    points, steps = grid.scaled(scatter.positions), scatter.times / (model.time_step or 1)
    periods, draws = np.where(grid.periods > 0, grid.periods, np.inf), random.random(len(places))
    count = min(count, useful_patches(int(seen.sum()), seen.shape[1]))
    entries = np.full((2, count, size), -1)
    for patch, centre in enumerate(random.integers(len(places), size=count)):
        rows = np.arange(max(centre - _REACH, 0), min(centre + _REACH, len(places)))
        stride, lags = random.choice([1, 1, 1, 2, 4]), steps[rows] - steps[centre]
        together = np.abs(lags) < 0.4999
        kept = min(_FEWEST_PLACES / together.sum(), 1) ** random.random()
        chosen = (draws[places[rows]] - draws[places[centre]]) % 1 < kept
        chosen &= np.round(lags + 1e-4) % stride == 0
        rows, lags, together = rows[chosen], lags[chosen], together[chosen]
        apart = np.abs(points[rows] - points[centre])
        squares = (np.minimum(apart, periods - apart) ** 2).sum(1)
        near = np.sort(squares[together & (squares > 0)])[:3]
        step = _STEP_LENGTHS[patch % len(_STEP_LENGTHS)] ** 2 * (near[-1] if near.size else 1)
        # The jitter settles ties, which rounding would otherwise settle differently in other units.
        distance = (squares + step * (lags / stride) ** 2) * (1 + 1e-3 * draws[rows])
        rows = rows[np.argsort(distance)[:size]]
        row, channel = (each[:size] for each in np.nonzero(seen[rows]))
        entries[:, patch, : len(row)] = rows[row], channel

    real, (rows, channels) = entries[0] >= 0, np.maximum(entries, 0)
    sites, mean = jax.tree.map(
        lambda leaf: leaf.reshape(count, size, *leaf.shape[1:]),
        grid.sites_between(scatter.positions[rows.ravel()], channels.ravel()),
    )
    dtype = mean.dtype
    patches = Patches(
        sites._replace(patterns=(), errors=scatter.errors[rows, channels].astype(dtype)),
        tuple(each @ each.mT for each in sites.patterns),
        mean * real,
        (steps[rows] - steps[rows[:, :1]]).astype(dtype),
        np.where(real, scatter.values[rows, channels], 0).astype(dtype)[..., None],
        np.ones((count, 1), dtype),
        real,
    )
    return patches, min(seen.sum(), 10 * (places.max() + 1) * seen.shape[1])
