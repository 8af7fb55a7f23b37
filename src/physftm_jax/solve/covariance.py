"""The learned covariance of a field, as a sum of terms at several scales:

    cov(p, q) = Σ_terms a(p) a(q) · link(p, q) · exp(−|x_p − x_q|² / 2ℓ²) · correlation(t_p − t_q)

In a *scale*, each channel is a mix of some smooth fields and of their gradients, which is how u
and v can share a stream function. In a *taper*, the link is the training patterns' covariance. A
Gaussian is the one isotropic kernel that separates by axis, and sums of them give rougher spectra.

Positions are on the unit box, where a periodic axis measures chords. On a zero boundary a(p) falls
to zero. On a sphere, a scale's ℓ along longitude widens with latitude, as for noise that is
smoothed along each circle of latitude in turn. Times count typical steps between frames.
`terms.py` has the same covariance as a prior.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from physftm_jax.basis.axes import Boundary
from physftm_jax.basis.factors import einsum
from physftm_jax.basis.sphere import Sphere
from physftm_jax.solve.pairs import Pairs, Square


class Sites(NamedTuple):
    """Places in a field. Leaves are [..., site], but `positions` and `features` add a last axis.

    `features` [..., site, map] are the logarithms of amplitude maps, and `patterns` has each
    taper's [..., site, pattern]. `errors` are variances that add to the channel's noise.
    """

    positions: Any
    channels: Any
    features: Any
    patterns: tuple[Any, ...]
    errors: Any = None

    def take(self, index: Any) -> "Sites":
        return jax.tree.map(lambda leaf: leaf[index], self)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Covariance:
    """The terms are the scales, then the tapers.

    Attributes:
        lengths: ℓ as [term, axis].
        links: [scale, channel, operator, field]. The operators are the identity and then, if there
            are more, ℓ·∂ along each axis.
        tilts: [scale, map]. A scale's amplitude is exp(tilts · features).
        weights: each taper's amplitude.
        paces: [term, 2], the times over which a term's smooth and rough parts decorrelate.
        smooth: [term], the smooth part's share of the variance.
        noise: each channel's noise variance.
        sphere: the axes of longitude and latitude, if their curvature matters.
    """

    lengths: Any
    links: Any
    tilts: Any
    weights: Any
    paces: Any
    smooth: Any
    noise: Any
    boundaries: tuple[Boundary, ...] = field(metadata={"static": True})
    sphere: Sphere | None = field(default=None, metadata={"static": True})

    def noise_at(self, sites: Sites) -> Any:
        return self.noise[sites.channels] + (0 if sites.errors is None else sites.errors)

    def in_time(self, term: Any, lags: Any, xp: Any = jnp) -> Any:
        """One term's correlation at these lags."""
        return _correlation(lags, (*self.paces[term], self.smooth[term]), xp)

    def amplitudes(self, positions: Sequence[Any], features: Any) -> jax.Array:
        """a(p) as [scale, ...], from each axis's positions and the features [..., map]."""
        result = jnp.exp(einsum("sm,...m->s...", self.tilts, features))
        for axis, (x, boundary) in enumerate(zip(positions, self.boundaries, strict=True)):
            if boundary == "zero":
                length = self.lengths[: len(self.links), axis].reshape(-1, *[1] * x.ndim)
                result *= (
                    jnp.tanh(x / length) * jnp.tanh((1 - x) / length) / jnp.tanh(0.5 / length) ** 2
                )
        return result

    def variances(self, sites: Sites) -> jax.Array:
        """Each term's variance at the sites, as [term, ..., site]."""
        amplitudes = self.amplitudes(jnp.unstack(sites.positions, axis=-1), sites.features)
        scales = amplitudes**2 * (self.links**2).sum((2, 3))[:, sites.channels]
        tapers = [w**2 * (p**2).sum(-1) for w, p in zip(self.weights, sites.patterns, strict=True)]
        return jnp.stack([*scales, *tapers])

    def in_space(self, sites: Sites) -> jax.Array:
        """Each term's covariance among the sites at one time, as [term, ..., site, site]."""
        scale, parts, tapers = self._terms(Square(sites.channels.shape), sites, None)
        return jnp.concatenate([jax.lax.map(scale, parts), *(each[None] for each in tapers)])

    def between(
        self,
        sites: Sites,
        times: Any = None,
        table: Any = None,
        products: Sequence[Any] | None = None,
        layout: type[Pairs] = Square,
    ) -> jax.Array:
        """The covariance [..., site, site] of sites at `times` [..., site], or all at one time.

        With a `table` [term, frame, frame] of covariances in time, the times are its frames.
        `products` may hold each taper's patterns · patternsᵀ, which no parameter changes.
        """
        pairs, count = layout(sites.channels.shape), len(self.links)
        scale, parts, tapers = self._terms(pairs, sites, products)
        if times is not None:
            left, right = pairs.ends(times)
            lags = left - right if table is None else left.astype(int) * table.shape[-1] + right

        courses = jnp.c_[self.paces, self.smooth] if table is None else table

        def in_time(course: jax.Array) -> Any:
            if times is None:
                return 1.0
            return _correlation(lags, course, jnp) if table is None else course.ravel()[lags]

        @partial(jax.checkpoint, prevent_cse=False)
        def add(total: jax.Array, own: tuple[Any, jax.Array]) -> jax.Array:
            return total + scale(own[0]) * in_time(own[1])

        zero = jnp.zeros(pairs.shape, sites.positions.dtype)
        start = sum(map(lambda each, course: each * in_time(course), tapers, courses[count:]), zero)
        return pairs.matrices(_fold(add, start, (parts, courses[:count])))

    def _terms(
        self, pairs: Pairs, sites: Sites, products: Sequence[Any] | None
    ) -> tuple[Any, Any, list[Any]]:
        """The function for a scale's pairs, its stacked arguments, and the tapers' pairs."""
        positions, count = jnp.unstack(sites.positions, axis=-1), len(self.links)
        lags = [
            separation(jnp.subtract(*pairs.ends(x)), boundary == "periodic")
            for x, boundary in zip(positions, self.boundaries, strict=True)
        ]

        curved, overlap = list(lags), 1.0
        if self.sphere is not None:
            x, widths = self.sphere.x, self.sphere.widening(positions[self.sphere.y], jnp)
            periodic = self.boundaries[x] == "periodic"
            curved[x], overlap = _widened(lags[x], *pairs.ends(widths), periodic)

        def bell(lags: Sequence[Separation], lengths: jax.Array) -> jax.Array:
            rates = -0.5 / lengths**2
            return jnp.exp(sum(lag.square * rates[d] for d, lag in enumerate(lags)))

        def scale(parts: tuple[jax.Array, jax.Array]) -> jax.Array:
            return overlap * bell(curved, parts[0]) * _link(pairs, parts[1], curved, parts[0])

        amplitudes = self.amplitudes(positions, sites.features)[:, None, None]
        mixes = amplitudes * jnp.moveaxis(self.links, 1, -1)[..., sites.channels]
        if products is None:
            products = [einsum("...ik,...jk->...ij", each, each) for each in sites.patterns]
        tapers = [
            self.weights[k] ** 2 * pairs.entries(product) * bell(lags, self.lengths[count + k])
            for k, product in enumerate(products)
        ]
        return scale, (self.lengths[:count], mixes), tapers


def _correlation(lags: Any, course: Any, xp: Any) -> Any:
    smooth, rough, share = course
    return share / (1 + (lags / smooth) ** 2) + (1 - share) * xp.exp(-xp.abs(lags) / rough)


def _fold(add: Callable[[Any, Any], Any], start: Any, stacked: Any) -> Any:
    """`functools.reduce` over a leading axis. One scale at a time stays in cache.

    Each slice is taken a turn early: a loop that slices as it computes is not vectorised on a CPU.
    """

    def turn(carry: tuple[Any, Any], coming: Any) -> tuple[tuple[Any, Any], None]:
        return (add(*carry), coming), None

    first = jax.tree.map(lambda leaf: leaf[0], stacked)
    rest = jax.tree.map(lambda leaf: jnp.roll(leaf, -1, 0), stacked)
    return jax.lax.scan(turn, (start, first), rest)[0][0]


class Separation(NamedTuple):
    """A squared distance along one axis, and the first two derivatives of half of it.

    `slope` is along the first point, and `other` against the second.
    """

    square: Any
    slope: Any
    other: Any
    bend: Any


def separation(lag: Any, periodic: bool, xp: Any = jnp) -> Separation:
    if not periodic:
        return Separation(lag**2, lag, lag, 1.0)
    sine, cosine = xp.sin(math.pi * lag), xp.cos(math.pi * lag)
    slope = sine * cosine / math.pi
    return Separation((sine / math.pi) ** 2, slope, slope, 1 - 2 * sine**2)


def _widened(lag: Separation, left: Any, right: Any, periodic: bool) -> tuple[Separation, Any]:
    """The separation of sites whose lengths have these factors, and their kernels' overlap.

    This is Paciorek and Schervish's covariance. A chord lies in a plane, so it takes the 2-D form.
    """
    inverse = 2 / (left**2 + right**2)
    overlap, slope = left * right * inverse, lag.slope * inverse
    widened = Separation(lag.square * inverse, slope * left, slope * right, lag.bend * overlap)
    return widened, overlap if periodic else jnp.sqrt(overlap)


def _link(
    pairs: Pairs, mix: jax.Array, lags: Sequence[Separation], lengths: jax.Array
) -> jax.Array:
    """The covariance of Σ mix · operator(field) over the kernel, for mix [operator, field, ...]."""
    total = jnp.zeros(())
    for value, *gradient in jnp.moveaxis(mix, 1, 0):
        left, right = pairs.ends(value)
        for axis, along in enumerate(gradient):
            (one, other), lag = pairs.ends(along), lags[axis]
            left = left - one * (lag.slope / lengths[axis])
            right = right + other * (lag.other / lengths[axis])
            total += one * other * lag.bend
        total += left * right
    return total
