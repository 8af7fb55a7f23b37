"""LRTFR: a Tucker model of one trajectory, with a network of sines for each axis, time included.

The networks and the core are fitted together to the sensors by Adam, with a ridge on the core.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from baselines.fitting import descend, fitted_to_each, initial
from baselines.interface import Budget, Options, Sight, Task
from baselines.sines import SineFactors, space_inputs, wraps
from physftm_jax.basis.tucker import contract

# The sensors are padded to a multiple of this, so that trajectories share compiled code.
_PADDING = 256
# The core is stored this much smaller, so that it learns this much faster than the networks.
_GAIN = 100


def _field(network: SineFactors, weights: Any, inputs: Any, nodes: Any, frames: Any) -> jax.Array:
    *space, time = network.apply(weights["factors"], *inputs)
    components = contract(space, _GAIN * weights["core"])
    components = components.reshape(-1, *components.shape[-2:])[nodes]
    return components @ time[frames].T


def _loss(network: SineFactors, weights: Any, batch: Any) -> jax.Array:
    inputs, nodes, values, real, support, ridge = batch
    error = _field(network, weights, inputs, nodes, slice(None)) - values
    misfit = jnp.sum(real[:, None, None] * support * error**2) / support.sum()
    return misfit + ridge * jnp.sum((_GAIN * weights["core"]) ** 2)


@partial(jax.jit, static_argnums=0)
def _decode(network: SineFactors, weights: Any, inputs: Any, frames: Any) -> jax.Array:
    return _field(network, weights, inputs, slice(None), frames)


def _fit(
    task: Task, options: Options, budget: Budget, sight: Sight, frames: np.ndarray
) -> np.ndarray:
    time_rank = max(min(round(options["time_rank"]), len(task.times)), 1)
    network = SineFactors((*wraps(task), False), (*task.ranks, time_rank), int(options["width"]))
    coordinates, frequencies = space_inputs(task, options["frequency"])
    inputs = [*coordinates, task.clock], [*frequencies, options["time_frequency"]]
    core = np.zeros((*task.ranks, len(task.channels), time_rank), np.float32)
    nodes = np.flatnonzero(sight.sensors)
    sensors = (
        np.pad(each, [(0, -len(nodes) % _PADDING)] + [(0, 0)] * (each.ndim - 1))
        for each in (nodes, sight.values, np.ones(len(nodes), np.float32))
    )
    batch = jax.device_put((inputs, *sensors, np.float32(sight.support), options["ridge"]))
    weights = {"factors": initial(network, *inputs), "core": core}
    weights = descend(_loss, network, weights, lambda _: batch, options["rate"], budget).weights
    return np.reshape(_decode(network, weights, inputs, frames), (*task.shape, -1, len(frames)))


_OPTIONS = {"width": 96, "time_rank": 8.0, "frequency": 0.5, "time_frequency": 2.0}
_OPTIONS |= {"ridge": 0.01, "rate": 1e-3}
_FACTORS = {"frequency": 2, "ridge": 5, "rate": 3, "time_frequency": 3, "time_rank": 2}

LRTFR = fitted_to_each(_fit, _OPTIONS, _FACTORS)
