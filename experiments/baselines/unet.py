"""SDIFT's denoiser: a U-Net over the ranks of a sequence of cores, with layers along time."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp


def _taps(x: jax.Array, axes: Sequence[int], step: int = 1) -> jax.Array:
    """Each entry's features, joined with its neighbours' along these axes.

    A dense layer then makes it a convolution, whose gradient is fast on a CPU in any dimension.
    """
    shifted = [
        jax.lax.pad(x, 0.0, [(s * (a == axis), -s * (a == axis), 0) for a in range(x.ndim)])
        for axis in axes
        for s in (step, -step)
    ]
    return jnp.concatenate([x, *shifted], -1)


def _dense(x: jax.Array, width: int, **options: object) -> jax.Array:
    return nn.Dense(width, **options)(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], width)


def _blocks(shape: Sequence[int]) -> tuple[int, ...]:
    """[time, *rank, feature] with each rank cut into pairs."""
    return (shape[0], *(n for size in shape[1:-1] for n in (size // 2, 2)), shape[-1])


class UNet(nn.Module):
    """From cores [time, *rank, channel] to the same. It starts at zero.

    Its three levels have 1, 2 and 2 times `width` features. Layers along time reach `step` frames.
    """

    width: int

    @nn.compact
    def __call__(
        self, cores: jax.Array, clock: jax.Array, level: jax.Array, step: int
    ) -> jax.Array:
        ranks, space = cores.shape[1:-1], range(1, cores.ndim - 1)
        x = jnp.pad(cores, [(0, 0), *((0, -rank % 4) for rank in ranks), (0, 0)])
        when = jnp.stack([clock, jnp.full_like(clock, level)], -1)
        context = nn.silu(nn.Dense(4 * self.width)(when))

        def block(x: jax.Array, width: int, in_time: bool) -> jax.Array:
            gain, shift = jnp.split(jnp.expand_dims(nn.Dense(2 * width)(context), space), 2, -1)
            x = nn.silu(_dense(_taps(x, space), width) * (1 + gain) + shift)
            return x + _dense(_taps(x, [0], step), width) if in_time else x

        # An entry's meaning depends on its place in the core, so each place learns features.
        places = self.param("places", nn.initializers.zeros, (*x.shape[1:-1], self.width))
        x, skips = block(x, self.width, False) + places, []
        for _ in range(2):
            skips.append(x)
            x = x.reshape(_blocks(x.shape)).mean([2 * axis for axis in space])
            x = block(x, 2 * self.width, True)
        for skip in reversed(skips):
            x = jnp.expand_dims(_dense(x, skip.shape[-1]), [2 * axis for axis in space])
            x = nn.silu(skip + jnp.broadcast_to(x, _blocks(skip.shape)).reshape(skip.shape))
        x = _dense(x, cores.shape[-1], kernel_init=nn.initializers.zeros)
        return x[(slice(None), *map(slice, ranks))]
