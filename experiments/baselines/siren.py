"""SIREN and the PINN: a network of sines from space and time to the channels.

The PINN adds the equation's mean squared residuals, by automatic differentiation, at random nodes
and times. `SIREN` and `PINN` are fitted to a trajectory's sensors. The `_ONCE` pair are the paper's
controls: trained on the training fields and blind to the sensors, they can learn only the mean.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from baselines.fitting import descend, fitted_to_each, initial
from baselines.interface import Budget, Method, Options, Sight, Task, Trained
from baselines.sines import SineNetwork, space_inputs, wraps
from physftm_jax.inference.model import moments
from physftm_jax.physics.equation import Equation, residuals
from physftm_jax.physics.stencils import Jet

# From a generator and a count to flat nodes, their frames, and the values [point, channel] there.
Sampler = Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray, np.ndarray]]

_CHUNK = 1024


class _Physics(NamedTuple):
    equation: Equation
    mean: Any
    std: Any
    extents: Any
    weight: Any


def point_residuals(
    field: Callable[[jax.Array], jax.Array],
    equation: Equation,
    points: jax.Array,
    extents: Any,
    forcing: Any,
) -> list[jax.Array]:
    """The residuals of a function from unit points [point, (*space, time)] to [point, channel]."""

    def along(function: Callable, axis: int, points: jax.Array) -> jax.Array:
        direction = jnp.zeros_like(points).at[:, axis].set(1 / extents[axis])
        return jax.jvp(function, (points,), (direction,))[1]

    axes = range(points.shape[1] - 1)
    slopes = [along(field, axis, points) for axis in axes]
    curvature = sum(along(partial(along, field, axis), axis, points) for axis in axes)
    jet = Jet(field(points), slopes, curvature)
    jets = [jet.take(..., channel) for channel in range(jet.value.shape[1])]
    return residuals(equation, jets, list(along(field, -1, points).T), forcing)


def _loss(network: SineNetwork, weights: Any, batch: Any) -> jax.Array:
    frequencies, points, values, physics, places, forcing = batch
    misfit = jnp.mean((network.apply(weights, points, frequencies) - values) ** 2)
    if physics is None:
        return misfit

    def field(points: jax.Array) -> jax.Array:
        return physics.mean + physics.std * network.apply(weights, points, frequencies)

    terms = point_residuals(field, physics.equation, places, physics.extents, forcing)
    return misfit + physics.weight * sum(jnp.mean(term**2) for term in terms)


def _network(task: Task, options: Options) -> tuple[SineNetwork, np.ndarray, np.ndarray]:
    """The network, its frequencies, and the nodes' coordinates [node, axis]."""
    sizes = int(options["width"]), int(options["depth"]), len(task.channels)
    coordinates, frequencies = space_inputs(task, options["frequency"])
    nodes = np.stack(np.meshgrid(*coordinates, indexing="ij"), -1).reshape(-1, len(coordinates))
    frequencies = np.float32([*frequencies, options["time_frequency"]])
    return SineNetwork((*wraps(task), False), *sizes), frequencies, nodes


def _physics(task: Task, weight: float) -> _Physics:
    """The weight counts in units of the evolving channels' mean square ∂/∂t."""
    mean, std = (each.astype(np.float32) for each in moments(task.channels))
    sight, _, truth = task.trial
    rates = std * np.diff(truth[sight.sensors]) / np.diff(task.times)
    scale = np.mean(rates[:, list(task.equation.evolving)] ** 2)
    extents = np.float32([*(axis.extent for axis in task.axes), task.times[-1]])
    return _Physics(task.equation, mean[:, 0], std[:, 0], extents, np.float32(weight / scale))


def _descend(task: Task, options: Options, budget: Budget, sample: Sampler, **more: Any) -> Any:
    network, frequencies, nodes = _network(task, options)
    random, size = np.random.default_rng(0), int(options["batch"])
    physics = _physics(task, options["pde_weight"]) if "pde_weight" in options else None
    frequencies, physics = jax.device_put((frequencies, physics))
    forcing = np.float32(np.zeros(len(nodes)) if task.forcing is None else task.forcing.ravel())

    def draw(_: Any) -> Any:
        seen, frames, values = sample(random, size)
        data = frequencies, np.column_stack([nodes[seen], task.clock[frames]]), values, physics
        if physics is None:
            return *data, None, None
        chosen = random.integers(len(nodes), size=size // 4)
        places = np.column_stack([nodes[chosen], random.random(len(chosen), np.float32)])
        return *data, places, forcing[chosen]

    weights = initial(network, draw(None)[1], frequencies)
    return descend(_loss, network, weights, draw, options["rate"], budget, **more)


@partial(jax.jit, static_argnums=0)
def _frame(
    network: SineNetwork, weights: Any, frequencies: Any, nodes: jax.Array, time: Any
) -> jax.Array:
    points = jnp.column_stack([nodes, jnp.full(len(nodes), time)])
    chunks = points.reshape(-1, math.gcd(len(nodes), _CHUNK), points.shape[1])
    return jax.lax.map(lambda chunk: network.apply(weights, chunk, frequencies), chunks)


def _decode(task: Task, options: Options, weights: Any, frames: np.ndarray) -> np.ndarray:
    network, *inputs = _network(task, options)
    inputs = jax.device_put((weights, *inputs))
    field = np.stack([_frame(network, *inputs, time) for time in task.clock[frames]])
    return np.moveaxis(field.reshape(len(frames), *task.shape, -1), 0, -1)


def _fit(
    task: Task, options: Options, budget: Budget, sight: Sight, frames: np.ndarray
) -> np.ndarray:
    nodes, support = np.flatnonzero(sight.sensors), np.flatnonzero(sight.support)

    def sample(random: np.random.Generator, size: int) -> tuple:
        sensors, times = (random.integers(len(each), size=size) for each in (nodes, support))
        return nodes[sensors], support[times], sight.values[sensors, :, support[times]]

    return _decode(task, options, _descend(task, options, budget, sample).weights, frames)


def _train_once(task: Task, options: Options, budget: Budget) -> Trained:
    fields, frames = task.snapshots(2**27)
    fields = fields.reshape(len(fields), -1, fields.shape[-1])

    def sample(random: np.random.Generator, size: int) -> tuple:
        chosen, nodes = (random.integers(count, size=size) for count in fields.shape[:2])
        return nodes, frames[chosen], fields[chosen, nodes]

    def check(weights: Any) -> float:
        return task.trial_error(lambda _, frames: _decode(task, options, weights, frames))

    descent = _descend(task, options, budget.share(1 / 2), sample, check=check)
    return {"options": options, "weights": descent.weights, "halving": descent.halving}


def _recall(task: Task, trained: Trained, _: Sight, frames: np.ndarray) -> np.ndarray:
    return _decode(task, trained["options"], trained["weights"], frames)


_OPTIONS = {"width": 96, "depth": 3, "batch": 512}
_OPTIONS |= {"frequency": 0.25, "time_frequency": 1.0, "rate": 5e-3}
_FACTORS = {"frequency": 2, "time_frequency": 3, "rate": 2.5}
_EQUATION = {"pde_weight": 0.03}

SIREN = fitted_to_each(_fit, _OPTIONS, _FACTORS)
PINN = fitted_to_each(_fit, _OPTIONS | _EQUATION, {"pde_weight": 5} | _FACTORS)
SIREN_ONCE = Method(_OPTIONS, _train_once, _recall)
PINN_ONCE = Method(_OPTIONS | _EQUATION, _train_once, _recall)
