"""The temporal stage: the ODE-RNN learns the stored cores of dropped frames from the others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from physftm_jax import devices
from physftm_jax.basis.factors import Factors
from physftm_jax.basis.layouts import observe
from physftm_jax.errors import NumericalError
from physftm_jax.inference.model import Model, moments
from physftm_jax.inference.path import CorePath, infer, network, window_time
from physftm_jax.temporal.ode_rnn import CorrectedHermite
from physftm_jax.training.epochs import Store, batches, stack_host
from physftm_jax.training.examples import Example, Target, expand
from physftm_jax.training.progress import Progress

_BATCH = 4
_ADAMW = optax.adamw(1e-3, weight_decay=1e-6, mask=lambda p: {name: name != "gain" for name in p})


class State(NamedTuple):
    parameters: Any
    optimiser: Any


class Lesson(NamedTuple):
    """The arguments of `hermite`, and the cores wanted at those `times` whose `weights` are 1."""

    anchor_times: Any
    anchors: Any
    count: Any
    times: Any
    cores: Any
    weights: Any


@partial(jax.jit, static_argnums=(0, 1))
def init(module: CorrectedHermite, shape: tuple[int, ...], seed: int) -> State:
    """A network for cores of `shape` [*rank, channel], which starts as plain Hermite."""
    times = jnp.arange(2.0)
    parameters = module.init(jax.random.key(seed), times, jnp.zeros((*shape, 2)), times)["params"]
    return State(parameters, _ADAMW.init(parameters))


@partial(jax.jit, static_argnums=(0, 3), donate_argnums=1)
def step(
    module: CorrectedHermite, state: State, batch: Lesson, mesh: Mesh | None = None
) -> tuple[State, jax.Array]:
    """One AdamW step on the cores' mean squared error. It consumes `state`, which is large."""
    batch = devices.constrain(batch, mesh, split=True)

    def loss(parameters: Any) -> jax.Array:
        predict = jax.vmap(partial(module.apply, {"params": parameters}))
        error = predict(batch.anchor_times, batch.anchors, batch.times, batch.count) - batch.cores
        by_frame = jnp.mean(error**2, range(1, error.ndim - 1))
        return (batch.weights * by_frame).sum() / batch.weights.sum()

    value, gradient = jax.value_and_grad(loss)(state.parameters)
    change, optimiser = _ADAMW.update(gradient, state.optimiser, state.parameters)
    state = State(optax.apply_updates(state.parameters, change), optimiser)
    return devices.constrain((state, value), mesh)


def _room(frames: int) -> int:
    """A bound on the kept frames, and on the dropped ones, that a draw hardly ever passes."""
    return min(frames, math.ceil(frames / 2 + 1.5 * math.sqrt(frames)))


def drop_half(frames: int, random: np.random.Generator) -> np.ndarray:
    """Which of at least three frames are kept: both ends, each other one by a coin, never all."""
    while True:
        kept = np.pad(random.random(frames - 2) < 0.5, 1, constant_values=True)
        if not kept.all() and max(kept.sum(), (~kept).sum()) <= _room(frames):
            return kept


def infer_kept(model: Model, example: Example, kept: np.ndarray) -> CorePath | None:
    """The path through the kept frames, or None if they have no observations."""
    observations = example.sensors.observations
    if not np.any(observations.weights * kept):
        return None
    values = expand(observations.values, example.components)
    gate = kept.astype(values.dtype)
    return infer(model, observations._replace(values=values, frame_weights=gate), example.times)


class Trial(NamedTuple):
    """A validation window: its path through the kept frames, and its truth."""

    path: CorePath
    example: Example
    truth: Target
    kept: np.ndarray


@jax.jit
def _dropped_errors(
    factors: Factors,
    cores: jax.Array,
    truth: Target,
    components: Any,
    weights: jax.Array,
    mean: Any,
) -> jax.Array:
    where, values, seen, _ = truth.observations
    values, weights = expand(values, components), seen * weights
    error = observe(factors, where, cores) - values
    return jnp.stack([(weights * error**2).sum(), (weights * (values + mean) ** 2).sum()])


@dataclass(frozen=True)
class TemporalStage:
    """Learns from the examples at `indices`, whose `cores` the spatial stage stored.

    Each process has the `trials` of its own trajectories.
    """

    model: Model
    examples: Store
    cores: Store
    indices: Sequence[int]
    trials: Sequence[Trial]

    def start(self, error: float) -> Progress:
        """Epoch 0, which is plain Hermite and has this error. Its `best` is only an outline."""
        model = self.model
        state = init(network(model), model.mean_cores.shape[:-1], model.settings.seed)
        return Progress(0, state, jax.tree.map(lambda _: 0, state.parameters), 0, error)

    def run_epoch(self, progress: Progress) -> Progress:
        mesh, epoch = devices.mesh(), int(progress.epoch) + 1
        state = devices.replicate(progress.state, mesh)
        size = _BATCH if mesh is None else _BATCH + -_BATCH % mesh.size
        random = np.random.default_rng([self.model.settings.seed, 2, epoch])
        for batch in batches(len(self.indices), _BATCH, random):
            kept = drop_half(len(self.model.frame_times), random)
            lessons = devices.merged(
                [self._lesson(self.indices[position], kept) for position in batch]
            )
            if found := [lesson for lesson in lessons if lesson is not None]:
                # A short batch is filled with lessons of no weight, so that one shape compiles.
                filler = found[0]._replace(weights=0 * found[0].weights)
                found += [filler] * (size - len(found))
                state, _ = step(network(self.model), state, stack_host(found), mesh)
        state = devices.localise(state, mesh)
        error = self.error(jax.device_put(state.parameters))
        if math.isnan(error):
            raise NumericalError("The ODE-RNN is not finite; train with --temporal_epochs=0.")
        if error < progress.best_error:
            return Progress(epoch, state, jax.tree.map(np.array, state.parameters), epoch, error)
        return progress._replace(epoch=epoch, state=state)

    def error(self, parameters: Any) -> float:
        """The relative ℓ2 error of the decoded dropped frames of the trials, in physical units."""
        mean, std = moments(self.model.channels)
        sums = np.zeros(2)
        for path, example, truth, kept in self.trials:
            cores = replace(path, correction=parameters)(example.times)
            weights = (std / std.max()) ** 2 * ~kept
            sums += _dropped_errors(
                self.model.factors, cores, truth, example.components, weights, mean / std
            )
        sums = np.sum(devices.gather(np.asarray(sums)), 0)
        return math.sqrt(sums[0] / sums[1]) if sums[1] else math.inf

    def _lesson(self, index: int, kept: np.ndarray) -> Lesson | None:
        example, room = self.examples[index], _room(len(kept))
        path = None if example is None else infer_kept(self.model, example, kept)
        if path is None:
            return None
        frames = np.argsort(kept, kind="stable")[:room]
        times = window_time(self.model, example.times[frames], path.anchor_times[0])
        cores = np.asarray(expand(self.cores[index], example.components))[..., frames]
        return Lesson(*path.padded(room), times, cores, (~kept[frames]).astype(cores.dtype))
