"""Cubic Hermite interpolation in time, through anchors at uneven times.

An anchor's tangent is the secant through its two neighbours, and one-sided at the ends. Before the
first anchor and after the last, the value holds.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from physftm_jax.basis.factors import matmul
from physftm_jax.basis.layouts import Samples


class Bracket(NamedTuple):
    """For each time: the anchors before and after it, and its fraction of the way between them."""

    left: jax.Array
    right: jax.Array
    fraction: jax.Array


def bracket(anchor_times: jax.Array, times: jax.Array, count: Any) -> Bracket:
    """Place `times` among the first `count` anchor times, which ascend."""
    real = jnp.where(jnp.arange(anchor_times.size) < count, anchor_times, jnp.inf)
    left = jnp.clip(jnp.searchsorted(real, times, side="right") - 1, 0, jnp.maximum(count - 2, 0))
    right = jnp.minimum(left + 1, count - 1)
    fraction = (times - anchor_times[left]) / _span(anchor_times, left, right)
    # Not `clip`: its derivative is halved at the bounds, which are the anchors themselves.
    return Bracket(left, right, jnp.where(fraction < 0, 0, jnp.where(fraction > 1, 1, fraction)))


def _span(anchor_times: jax.Array, first: jax.Array, last: jax.Array) -> jax.Array:
    return jnp.where(last > first, anchor_times[last] - anchor_times[first], 1)


def _taps(anchor_times: jax.Array, times: jax.Array, count: Any) -> tuple[jax.Array, jax.Array]:
    """The four anchors that each time depends on, and their weights: both are [time, 4]."""
    left, right, s = bracket(anchor_times, times, count)
    before, after = jnp.maximum(left - 1, 0), jnp.minimum(right + 1, count - 1)
    width = _span(anchor_times, left, right)
    leave = s * (1 - s) ** 2 * width / _span(anchor_times, before, right)
    arrive = s**2 * (s - 1) * width / _span(anchor_times, left, after)
    rise = s**2 * (3 - 2 * s)
    weights = [-leave, 1 - rise - arrive, rise + leave, arrive]
    return jnp.stack([before, left, right, after], -1), jnp.stack(weights, -1)


@jax.jit
def hermite(
    anchor_times: jax.Array, anchors: jax.Array, times: jax.Array, count: Any = None
) -> jax.Array:
    """Interpolate `anchors` [..., anchor] to [..., time].

    With `count`, only that many anchors are real and the rest are finite padding, so that one
    compiled function serves any number of them.
    """
    frames, blend = _taps(anchor_times, times, anchor_times.size if count is None else count)
    matrix = (jax.nn.one_hot(frames, anchor_times.size, dtype=blend.dtype) * blend[..., None]).sum(
        1
    )
    return matmul(anchors, matrix.T)


def samples_at(positions: jax.Array, times: jax.Array, frame_times: jax.Array) -> Samples:
    """The layout of points [point, axis] at their own `times`, for cores at `frame_times`."""
    frames, blend = _taps(jnp.asarray(frame_times), jnp.asarray(times), len(frame_times))
    return Samples(positions, frames, blend, frame_times)
