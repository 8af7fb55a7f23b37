"""The learned correction to Hermite interpolation, a bidirectional ODE-RNN:

    Ĝ(τ) = B(τ) + sin²(π s) · σ(θ) · W_o silu(W_f [h_forward(τ), h_backward(τ), B(τ)])

B is the Hermite interpolant and s is τ's fraction of the way between its anchors. Each hidden state
is carried to τ from the nearest anchor on its side, so an answer never depends on which other times
are asked for.
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from physftm_jax.basis.factors import matmul
from physftm_jax.temporal.hermite import bracket, hermite

_EULER_STEPS = 2
_FIRST_GAIN = 0.05
_RANDOM = nn.initializers.lecun_normal()


def _layer(
    module: nn.Module, name: str, inputs: int, outputs: int, init: Any = _RANDOM
) -> Callable[[jax.Array], jax.Array]:
    """An affine map as a plain function, which unlike `nn.Dense` may be called inside a scan."""
    kernel = module.param(f"{name}_kernel", init, (inputs, outputs))
    bias = module.param(f"{name}_bias", nn.initializers.zeros, (outputs,))
    return lambda x: matmul(x, kernel) + bias


class _Pass(nn.Module):
    """One direction: a GRU cell at each anchor, and dh/dt = tanh(W₂ silu(W₁ [h, t])) between."""

    width: int
    clock: bool
    reverse: bool

    @nn.compact
    def __call__(
        self,
        inputs: jax.Array,
        anchor_times: jax.Array,
        arrivals: jax.Array,
        real: jax.Array,
        nearest: jax.Array,
        times: jax.Array,
    ) -> jax.Array:
        """Hidden states [time, width]. `arrivals` are the signed steps that lead to each anchor."""
        width = self.width
        read = _layer(self, "read", inputs.shape[-1], 3 * width)
        recur = _layer(self, "recur", width, 3 * width)
        inner, outer = _layer(self, "inner", width + 1, width), _layer(self, "outer", width, width)

        def flow(hidden: jax.Array, start: jax.Array, span: jax.Array) -> jax.Array:
            step = span / _EULER_STEPS
            for n in range(_EULER_STEPS):
                t = self.clock * (start + n * step)
                hidden += step * jnp.tanh(outer(nn.silu(inner(jnp.append(hidden, t)))))
            return hidden

        def visit(hidden: jax.Array, anchor: Any) -> tuple[jax.Array, jax.Array]:
            drive, time, span, is_real = anchor
            arrived = flow(hidden, time - span, span)
            (r, z, n), (hr, hz, hn) = jnp.split(drive, 3), jnp.split(recur(arrived), 3)
            keep = nn.sigmoid(z + hz)
            updated = keep * arrived + (1 - keep) * jnp.tanh(n + nn.sigmoid(r + hr) * hn)
            return (jnp.where(is_real, updated, hidden),) * 2

        anchors = (read(inputs), anchor_times, arrivals, real)
        _, states = jax.lax.scan(
            visit, jnp.zeros(width, inputs.dtype), anchors, reverse=self.reverse
        )
        return jax.vmap(flow)(states[nearest], anchor_times[nearest], times - anchor_times[nearest])


class CorrectedHermite(nn.Module):
    """Called like `hermite`, with times in units of a training window.

    Without `clock` the flow ignores t, as it should for windows cut anywhere from a long record.
    """

    width: int = 256
    clock: bool = True

    @nn.compact
    def __call__(
        self, anchor_times: jax.Array, anchors: jax.Array, times: jax.Array, count: Any = None
    ) -> jax.Array:
        slots = anchor_times.size
        count = slots if count is None else count
        real = jnp.arange(slots) < count
        steps = jnp.where(real[1:], jnp.diff(anchor_times), 0)
        before, after = jnp.pad(steps, (1, 0)), jnp.pad(steps, (0, 1))
        flat = anchors.reshape(-1, slots)
        inputs = jnp.column_stack([flat.T, before, after])
        left, right, fraction = bracket(anchor_times, times, count)
        base = hermite(anchor_times, flat, times, count).T

        forward = _Pass(self.width, self.clock, False, name="forward")
        backward = _Pass(self.width, self.clock, True, name="backward")
        features = jnp.column_stack(
            [
                forward(inputs, anchor_times, before, real, left, times),
                backward(inputs, anchor_times, -after, real, right, times),
                base,
            ]
        )
        fuse = _layer(self, "fuse", features.shape[-1], self.width)
        out = _layer(self, "out", self.width, len(flat), nn.initializers.zeros)
        logit = math.log(_FIRST_GAIN / (1 - _FIRST_GAIN))
        gain = nn.sigmoid(self.param("gain", nn.initializers.constant(logit), ()))
        gate = gain * jnp.sin(jnp.pi * fraction[:, None]) ** 2
        cores = base + gate * out(nn.silu(fuse(features)))
        return cores.T.reshape(*anchors.shape[:-1], times.size)
