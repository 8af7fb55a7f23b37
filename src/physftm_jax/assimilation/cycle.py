"""Cycling: step to each frame, and correct the forecast by the core solve on that frame alone.

The forecast's error is a Gaussian field whose spectrum is fitted to recent misses at the sensors.
That is what allows for model error and for whatever enters through an open boundary.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.assimilation.scene import Scene
from physftm_jax.assimilation.spectrum import Spectrum
from physftm_jax.basis.layouts import Layout, Mixed
from physftm_jax.basis.observations import Observations
from physftm_jax.caching import cached_property
from physftm_jax.errors import NumericalError
from physftm_jax.physics.dynamics import Dynamics, Start, channel_modes
from physftm_jax.physics.stepping import Progress, advance
from physftm_jax.solve.cores import solve_cores

# A share of a frame's variance counts as noise, which bounds the condition number.
_FLOOR, _FIRST_FLOOR = 3e-3, 1e-5
_TOLERANCE, _FIRST_TOLERANCE = 2e-2, 1e-4
_ITERATIONS = 200
_MEMORY = 8
_REFITS = 64


def scaling(diagonal: Start, count: int) -> Any:
    """A preconditioner from the data term's diagonal, for the `count` best observed modes.

    The sensors cannot tell the others apart, and scaling those would slow `cg`.
    """
    flat = np.ravel(diagonal.state)
    level = np.quantile(flat, max(1 - count / flat.size, 0))
    weights = jax.tree.map(lambda each: 1 / (1 + np.maximum(each, level)), diagonal)
    return jax.tree_util.Partial(_scale, jax.device_put(weights))


def _scale(weights: Start, latent: Start) -> Start:
    return jax.tree.map(jnp.multiply, weights, latent)


class _Errors(NamedTuple):
    """What a correction assumes: the prior's spread, and each channel's `variance` from it. Sensors
    differ from the modes by `finer` detail, which grows with that variance, and by `noise`."""

    spread: Start
    variance: Any
    finer: Any
    noise: Any
    precondition: Any


def _errors(scene: Scene, spectra: Sequence[Spectrum], floor: float) -> _Errors:
    spread, variance = scene.spread(spectra), np.array([each.weights.sum() for each in spectra])
    finer = scene.unresolved(spectra) + floor * variance
    noise = np.maximum([each.noise for each in spectra], scene.least_noise)
    counts = np.isfinite(scene.values[..., :: len(scene.times) // 8 + 1]).sum(0).mean(-1)
    weights, levels = counts / (finer + noise), np.zeros_like(spread.levels)
    levels[list(scene.channels)] = weights
    state = np.tensordot(weights, scene.gains, (0, 1)) * spread.state**2
    precondition = scaling(Start(state, levels * spread.levels**2, {}), int(counts.sum() / 4))
    return jax.device_put(_Errors(spread, variance, finer, noise, precondition))


@jax.jit
def _correct(
    prior: Dynamics, errors: _Errors, tables: Any, nodes: Layout, frame: Any, tolerance: float
) -> tuple[Start, jax.Array]:
    """The z that corrects a one-frame prior's mean, and its misses of `frame` [sensor, channel]."""
    seen = ~jnp.isnan(frame)
    misses = frame - nodes.operator(tables).forward(prior.cores(prior.origin()))[..., 0]
    power = jnp.nan_to_num(jnp.nanmean(misses**2, 0))
    # A forecast that misses by more than usual, as after a gap, is trusted less.
    excess = (power - errors.noise) / (errors.variance + errors.noise / 2)
    growth = jnp.maximum(excess.mean(), 1)
    weights = seen / jnp.sqrt(errors.noise + growth * errors.finer)
    where = Mixed(nodes, weights[..., None] * jnp.eye(frame.shape[-1], dtype=frame.dtype))
    widen = partial(jnp.multiply, jnp.sqrt(growth))
    spread = jax.tree.map(widen, errors.spread)
    change = dataclasses.replace(prior, mean=prior.origin(), spread=spread)
    solution = solve_cores(
        change,
        tables,
        Observations(where, jnp.where(seen, weights * misses, 0)[..., None]),
        tolerance=tolerance,
        max_iterations=_ITERATIONS,
        precondition=errors.precondition,
    )
    return jax.tree.map(widen, solution.latent), misses


def _analyse(
    scene: Scene, prior: Dynamics, errors: _Errors, frame: int, tolerance: float
) -> tuple[Start, np.ndarray]:
    values = scene.padded(scene.values[..., frame], np.nan)
    latent, misses = _correct(prior, errors, scene.tables, scene.where, values, tolerance)
    return latent, np.asarray(misses)[: len(scene.nodes)]


def solve_frame(scene: Scene, prior: Dynamics, spectra: Sequence[Spectrum], frame: int) -> Start:
    """The z that one frame's sensors alone give, for the prior of these `spectra`."""
    return _analyse(scene, prior, _errors(scene, spectra, _FIRST_FLOOR), frame, _FIRST_TOLERANCE)[0]


_start = jax.jit(Dynamics.start)


@partial(jax.jit, static_argnames="channels")
def _cores(flow: Any, start: Start, channels: tuple[int, ...]) -> jax.Array:
    return jnp.moveaxis(channel_modes(flow, start.state, start.levels, channels), 0, -1)


def forecast(
    scene: Scene, start: Start, now: float, stop: float, length: float
) -> tuple[Start, float]:
    """The state at `stop`, by steps that begin with this `length`, and the length to go on with."""
    flow, number = start.applied(scene.flow(now, stop)), scene.tables[0].dtype.type
    end = advance(flow, Progress(start.state, number(0), number(length)), number(stop - now))
    return start._replace(state=end.state), float(end.length)


def check_finite(state: Any, age: float) -> None:
    if not np.isfinite(state).all():
        raise NumericalError(f"It blew up or needed too many steps, {age:g} after the start.")


class _Corrector:
    """Corrects one forecast after another, and refits their errors to its recent misses."""

    def __init__(self, scene: Scene) -> None:
        self.scene, self.count = scene, 0
        self.recent: deque[np.ndarray] = deque(maxlen=_MEMORY)

    @cached_property
    def prior(self) -> Dynamics:
        return self.scene.prior(self.scene.spectra)

    @cached_property
    def errors(self) -> _Errors:
        return _errors(self.scene, self.scene.spectra, _FLOOR)

    def __call__(self, start: Start, frame: int) -> Start:
        mean = start._replace(dispersion=None)
        expected = dataclasses.replace(self.prior, mean=mean, spread=self.errors.spread)
        latent, misses = _analyse(self.scene, expected, self.errors, frame, _TOLERANCE)
        self.recent.append(misses)
        self.count += 1
        if self.count in (2, 8, 24) or self.count % _REFITS == 0:
            self._refit(np.stack(self.recent, -1)[..., -self.count // 2 :])
        return _start(expected, latent)._replace(dispersion=start.dispersion)

    def _refit(self, misses: np.ndarray) -> None:
        if np.isfinite(misses).any((0, 2)).all():
            spectra = [
                self.scene.network.fit(misses[:, channel].astype(np.float64), noise)
                for channel, noise in enumerate(self.scene.noises)
            ]
            self.errors = _errors(self.scene, spectra, _FLOOR)


def cycle(scene: Scene, start: Start, solved: int, stops: np.ndarray) -> Iterator[np.ndarray]:
    """The cores [*rank, channel] at each of `stops`, which ascend from the first frame or later.

    `start` is the state at the first frame, and already fits the first `solved` frames.
    """
    frames = solved + np.flatnonzero(np.isfinite(scene.values[..., solved:]).any((0, 1)))
    due = dict(zip(scene.times[frames], frames.tolist(), strict=True))
    wanted, last = set(stops), stops.max(initial=-np.inf)
    now, length, correct = scene.times[0], np.inf, _Corrector(scene)
    flow = jax.device_put(scene.flow(now, now))
    for stop in np.union1d(stops, [time for time in due if time < last]):
        if stop > now:
            (start, length), now = forecast(scene, start, now, stop, length), stop
        if stop in due:
            start = correct(start, due[stop])
        cores = np.asarray(_cores(flow, start, scene.channels))
        check_finite(cores, stop - scene.times[0])
        if stop in wanted:
            yield cores
