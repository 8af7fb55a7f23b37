"""Networks of sines: one of all coordinates, or one for each axis of a Tucker model."""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from baselines.interface import Task

_CIRCLE = (0.0, math.pi / 2)


@jax.custom_jvp
def sine(x: jax.Array) -> jax.Array:
    """sin x to 10⁻⁵, by a polynomial: on a CPU, `jnp.sin` costs more than a layer's product."""
    turns = x / (2 * math.pi) + 0.25
    angle = 2 * math.pi * (jnp.abs(turns - jnp.floor(turns + 0.5)) - 0.25)
    series = 1.0
    for n in (8, 6, 4, 2):
        series = 1 - series * angle * angle * (1 / (n * (n + 1)))
    return angle * series


sine.defjvps(lambda change, _, x: change * sine(x + math.pi / 2))


def _uniform(bound: float) -> nn.initializers.Initializer:
    return lambda key, shape, dtype: jax.random.uniform(key, shape, dtype, -bound, bound)


class SineNetwork(nn.Module):
    """SIREN on unit coordinates [point, axis]. A `periodic` axis enters as a point on a circle.

    `frequencies` [axis] bound the first layer's angular frequencies at the start.
    """

    periodic: tuple[bool, ...]
    width: int
    depth: int
    outputs: int

    @nn.compact
    def __call__(self, points: jax.Array, frequencies: Any) -> jax.Array:
        features = []
        for axis, periodic in enumerate(self.periodic):
            x, frequency = points[:, axis], frequencies[axis]
            if periodic:
                features += [frequency / (2 * math.pi) * sine(2 * math.pi * x + s) for s in _CIRCLE]
            else:
                features.append(frequency * (x - 0.5))
        hidden = jnp.stack(features, -1)
        for layer in range(self.depth):
            bound = math.sqrt(6 / self.width) if layer else 1.0
            dense = nn.Dense(self.width, kernel_init=_uniform(bound), bias_init=_uniform(math.pi))
            hidden = sine(dense(hidden))
        return nn.Dense(self.outputs, kernel_init=_uniform(self.width**-0.5))(hidden)


class SineFactors(nn.Module):
    """A table [point, rank] for each axis, whose rows have a mean square norm of 1."""

    periodic: tuple[bool, ...]
    ranks: tuple[int, ...]
    width: int

    @nn.compact
    def __call__(self, coordinates: Sequence[jax.Array], frequencies: Any) -> list[jax.Array]:
        tables = [
            SineNetwork((periodic,), self.width, 2, rank)(x[:, None], [frequency])
            for periodic, rank, x, frequency in zip(
                self.periodic, self.ranks, coordinates, frequencies, strict=True
            )
        ]
        return [table / jnp.sqrt(jnp.sum(table**2) / len(table)) for table in tables]


def space_inputs(task: Task, frequency: float) -> tuple[list[np.ndarray], list[float]]:
    """Each space axis's coordinates, and its frequency: this multiple of its rank."""
    return [a.unit.astype(np.float32) for a in task.axes], [frequency * r for r in task.ranks]


def wraps(task: Task) -> tuple[bool, ...]:
    return tuple(axis.boundary == "periodic" for axis in task.axes)
