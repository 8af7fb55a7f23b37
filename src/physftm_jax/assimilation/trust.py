"""How far to trust an equation's course, judged on held-out values beside the learned prior.

With weight w, the field is  w · course + (the learned prior's fit to  values − w · course).
Fields here are normalised, [*space, channel, time], with NaN where nothing is observed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from physftm_jax.inference import holdouts
from physftm_jax.inference.learned import GridPrior
from physftm_jax.inference.posterior import condition
from physftm_jax.inference.spread import near_sites
from physftm_jax.inference.windows import overlap
from physftm_jax.solve import local

_GLANCED, _NEIGHBOURS = 1024, 48
# A glance settles it if the course's mean square error is under this share of the prior's.
_DECISIVE = 0.25
# To stand alone, its mean square error is at most these times the best blend's and the prior's.
_AS_GOOD, _AHEAD = 1.1, 0.7
# A weight within this many standard errors of 0 is dropped.
_CAUTION = 2.5


class Trust(NamedTuple):
    """For one kind of frame. Arrays have a value for each channel.

    Attributes:
        alone: whether the course needs nothing from the learned prior.
        weights: w.
        error: the mean square error on the held-out values, with their noise.
        plain: the same without the equation.
    """

    alone: bool
    weights: np.ndarray
    error: np.ndarray
    plain: np.ndarray


class Contest(NamedTuple):
    """A `field`, and a `course` found without its `hidden` values and its `blank` frames."""

    grid: GridPrior
    field: np.ndarray
    course: np.ndarray
    times: np.ndarray
    hidden: np.ndarray
    blank: np.ndarray
    lined_up: bool


def _mean(products: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    others = (*range(chosen.ndim - 2), -1)
    return np.where(chosen, products, 0).sum(others, np.float64) / np.maximum(chosen.sum(others), 1)


def _glance(contest: Contest) -> tuple[Trust, Trust] | None:
    """Full trust, if the course far outdoes what the prior makes of held-out sites' neighbours.

    This costs no solve, and is fair to the prior where sensors are fixed.
    """
    grid, field, course, _, hidden, blank, _ = contest
    seen, channels = ~np.isnan(field), field.shape[-2]
    if not (holdouts.is_fixed(seen) and holdouts.is_fixed(hidden)):
        return None
    shown, held = ((each[..., 0]).reshape(-1, channels) for each in (seen & ~hidden, hidden))
    sites = np.random.default_rng(0).permutation(np.flatnonzero(held))[:_GLANCED]
    members = np.c_[
        near_sites(grid, shown, sites // channels, max(_NEIGHBOURS // channels, 4)), sites
    ]
    graph, floor = local.Graph(members, None, None), local.noise_floor(field.dtype)
    rows = local.whitening_rows(grid.covariance, grid.sites, graph, None, floor)[..., 0]
    index = np.unravel_index(np.where(members < 0, sites[:, None], members), grid.maps.mean.shape)
    plain = np.einsum(
        "sm,smt->st", rows / rows[:, -1:], field[index] - grid.maps.mean[index][..., None]
    )
    own = (course - field)[tuple(each[:, -1] for each in index)]

    def by_channel(errors: np.ndarray) -> np.ndarray:
        squares, owners = np.square(errors).sum(1) / max(errors.shape[1], 1), sites % channels
        return np.bincount(owners, squares, channels) / np.bincount(owners, None, channels)

    usual, observed, between = map(by_channel, (plain[:, ~blank], own[:, ~blank], own[:, blank]))
    bearable, full = np.maximum(by_channel(plain[:, blank]), usual), np.ones(channels)
    if (observed < _DECISIVE * usual).all() and (between < bearable).all():
        return Trust(True, full, observed, usual), Trust(True, full, between, usual)
    return None


class _Misses(NamedTuple):
    """The prior misses by `left` and the course by `alone`. A weight of 1 adds `offer`.

    The final course, which has seen the held-out values too, differs by `drift`.
    """

    left: np.ndarray
    offer: np.ndarray
    alone: np.ndarray
    drift: np.ndarray


def _judge(misses: _Misses, chosen: np.ndarray, region: np.ndarray, noise: np.ndarray) -> Trust:
    """From the `chosen` values, which stand for all of the `region`."""
    left, offer, alone, drift = misses
    plain, gain, size, own = (
        _mean(a * b, chosen)
        for a, b in ((left, left), (left, offer), (offer, offer), (alone, alone))
    )

    def error(weights: np.ndarray) -> np.ndarray:
        return np.maximum(plain - 2 * weights * gain + weights**2 * size, 0)

    best = np.clip(gain / np.maximum(size, 1e-30), 0, 1)
    as_good = own - noise < _AS_GOOD * (error(best) - noise) + 0.03 * noise
    if as_good.all() and (own < _AHEAD * (plain - noise) + noise).all():
        return Trust(True, np.ones_like(own), own, plain)
    # The course may stray where no value was held out, or in its final solve. Both can be seen.
    everywhere = np.maximum(size, _mean(offer**2, region)) + _mean(drift**2, region)
    weights = np.clip(gain / np.maximum(everywhere, 1e-30), 0, 1)
    # A weight that few sites support could be luck, so it shrinks by its standard error.
    sites = np.maximum(chosen.any(-1).reshape(-1, len(plain)).sum(0), 1)
    doubt = _CAUTION**2 * error(best) / np.maximum(size * sites, 1e-30)
    weights *= np.maximum(1 - doubt / np.maximum(weights**2, 1e-30), 0)
    return Trust(False, weights, error(weights), plain)


def weigh(
    contest: Contest,
    final: Callable[[], np.ndarray],
    domain: np.ndarray,
    noise: np.ndarray,
    length: int,
    halo: int,
) -> tuple[Trust, Trust]:
    """The trust on observed frames, and on those between. The prior solves windows of `length`."""
    if settled := _glance(contest):
        return settled
    grid, field, course, times, hidden, blank, lined_up = contest
    gone = hidden | blank | np.isnan(field)
    left, offer = field.copy(), course.copy()
    for window in overlap(times, np.flatnonzero(holdouts.support(~gone)), length, halo):
        frames, owned = window.frames, (times >= window.start) & (times < window.stop)
        for whole, rest in ((field, left), (course, offer)):
            shown = np.where(gone[..., frames], np.nan, whole[..., frames])
            rest[..., owned] -= condition(grid, shown, times[frames], lined_up)(times[owned])
    misses = _Misses(left, offer, field - course, final() - course)
    inside = np.broadcast_to(domain[..., None, None], field.shape)
    observed = _judge(misses, hidden & ~blank, inside & ~blank, noise)
    if not blank.any():
        return observed, observed
    # Between frames every site is unobserved, but those at sensors are few.
    chosen = (hidden if (hidden & blank).any() else ~np.isnan(field)) & blank
    return observed, _judge(misses, chosen, inside & blank, noise)
