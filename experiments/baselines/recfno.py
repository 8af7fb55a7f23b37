"""RecFNO: a Fourier neural operator from a frame's sensors to the whole frame.

Its input is the nearest sensor's values at each node, the masked field, the mask and the
coordinates. It is trained on whole frames under an L1 loss, with masks at all three sensor ratios,
half of them at the tuning ratio.
"""

import math
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage

from baselines.fitting import Descent, descend, initial, search
from baselines.interface import Budget, Method, Options, Task, Trained, framewise

_MASKS = 128


def fourier_tables(shape: tuple[int, ...], modes: tuple[int, ...]) -> list[np.ndarray]:
    """Each axis's unitary transform to its lowest modes, as a real matrix, last axis first.

    Rows are (mode, real or imaginary) and columns (real or imaginary, node). The last axis takes
    real values, so it needs no negative modes. With few modes, this is cheaper than an FFT.
    """
    tables = []
    for axis in (-1, *range(len(shape) - 1)):
        size, both = shape[axis], axis >= 0
        count = min(modes[axis], size // 2)
        angles = np.outer(np.arange(-count * both, count), np.arange(size)) * 2 * np.pi / size
        cos, sin = np.cos(angles), np.sin(angles)
        table = np.stack([np.hstack([cos, sin]), np.hstack([-sin, cos])], 1) / math.sqrt(size)
        tables.append(np.float32(table.reshape(-1, 2 * size)[:, : size * (1 + both)]))
    return tables


def convolve(tables: list[np.ndarray], field: jax.Array, kernel: jax.Array) -> jax.Array:
    """Mix the channels of each mode of a field [channel, flat node].

    `kernel` is [real or imaginary, channel in, channel out, mode].
    """
    first, *others = tables

    def transform(field: jax.Array) -> jax.Array:
        modes = (field.reshape(-1, first.shape[1]) @ first.T).reshape(len(field), -1, len(first))
        modes, lead = jax.lax.optimization_barrier(modes.T), len(first) // 2
        for table in others:
            modes = jnp.einsum("kn,bnr->bkr", table, modes.reshape(lead, table.shape[1], -1))
            lead *= len(table) // 2
        return jax.lax.optimization_barrier(modes.reshape(lead, 2, -1).transpose(1, 2, 0))

    (a, b), (c, d) = transform(field)[:, :, None], kernel
    mixed = jnp.stack([sum(a * c - b * d), sum(a * d + b * c)])
    return jax.linear_transpose(transform, field)(mixed)[0]


class Operator(nn.Module):
    """From features [feature, *space] to a frame [channel, *space].

    Channels come first so that a CPU works along long rows.
    """

    modes: tuple[int, ...]
    width: int
    depth: int
    channels: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        def mix(name: str, x: jax.Array, width: int) -> jax.Array:
            matrix = self.param(name, nn.initializers.normal(len(x) ** -0.5), (width, len(x)))
            return matrix @ x + self.param(f"{name}_bias", nn.initializers.zeros, (width, 1))

        shape = features.shape[1:]
        tables = fourier_tables(shape, self.modes)
        size = 2, self.width, self.width, math.prod(len(table) // 2 for table in tables)
        hidden = mix("lift", features.reshape(len(features), -1), self.width)
        for layer in range(self.depth):
            kernel = self.param(f"kernel_{layer}", nn.initializers.zeros, size)
            spread = convolve(tables, hidden, kernel)
            hidden = nn.gelu(mix(f"local_{layer}", hidden, self.width) + spread)
        return mix("readout", hidden, self.channels).reshape(-1, *shape)


def _features(values: jax.Array, nearest: jax.Array, sensors: jax.Array) -> jax.Array:
    lines = [jnp.linspace(-1, 1, size) for size in sensors.shape]
    filled = [each.ravel()[nearest] for each in jnp.moveaxis(values, -1, 0)]
    spikes = sensors / jnp.sqrt(sensors.mean())
    masked = [spikes * each for each in filled]
    return jnp.stack([*filled, *masked, spikes, *jnp.meshgrid(*lines, indexing="ij")])


def _nearest(sensors: np.ndarray) -> np.ndarray:
    """The flat node of the sensor that is nearest to each node."""
    indices = ndimage.distance_transform_edt(~sensors, return_distances=False, return_indices=True)
    return np.ravel_multi_index(tuple(indices), sensors.shape).astype(np.int32)


@partial(jax.jit, static_argnums=0)
def _apply(network: Operator, weights: Any, *inputs: Any) -> jax.Array:
    return jnp.moveaxis(network.apply(weights, _features(*inputs)), 0, -1)


def _loss(network: Operator, weights: Any, batch: Any) -> jax.Array:
    return jnp.mean(jnp.abs(_apply(network, weights, *batch) - batch[0]))


def _network(task: Task, options: Options) -> Operator:
    modes = tuple(int(options["modes"]) or rank // 2 for rank in task.ranks)
    return Operator(modes, int(options["width"]), int(options["depth"]), len(task.channels))


def _predict(task: Task, trained: Trained, sensors: np.ndarray, values: np.ndarray) -> np.ndarray:
    network, weights = _network(task, trained["options"]), jax.device_put(trained["weights"])
    frame, frames = np.zeros((*task.shape, len(task.channels)), np.float32), []
    layout = jax.device_put((_nearest(sensors), sensors))
    for seen in np.moveaxis(values, -1, 0):
        frame[sensors] = seen
        frames.append(np.asarray(_apply(network, weights, frame, *layout)))
    return np.moveaxis(np.stack(frames), 0, -1)


def _train(task: Task, options: Options, budget: Budget) -> Trained:
    network, random = _network(task, options), np.random.default_rng(0)
    frames, _ = task.snapshots(2**28)
    ratios = np.resize([task.ratio, 0.01, task.ratio, 0.15], _MASKS)
    masks = [random.random(task.shape) < ratio for ratio in ratios]
    layouts = [(_nearest(mask), mask) for mask in masks if mask.any()]
    start = initial(network, _features(frames[0], *layouts[0]))

    def draw(_: Any) -> Any:
        return frames[random.integers(len(frames))], *layouts[random.integers(len(layouts))]

    def check(weights: Any) -> float:
        return task.still_error(partial(_predict, task, {"options": options, "weights": weights}))

    def fit(rate: float, budget: Budget, **more: Any) -> Descent:
        return descend(_loss, network, start, draw, rate, budget, **more)

    if budget.trials > 1:
        options, _ = search(
            lambda each: check(fit(each["rate"], budget.share(0.03)).weights),
            options,
            {"rate": 2},
            budget.share(0.08),
        )
    descent = fit(options["rate"], budget.share(0.75), check=check)
    return {"options": options, "weights": descent.weights, "halving": descent.halving}


# With `modes` at 0, each axis takes half of its Tucker rank: as many waves as ours can hold.
RECFNO = Method({"width": 12, "depth": 4, "modes": 0, "rate": 8e-3}, _train, framewise(_predict))
