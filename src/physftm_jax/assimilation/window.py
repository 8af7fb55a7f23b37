"""The core solve on a window of many frames, whose prior is one trajectory of the equation.

Each sensor's series is projected on a few components in time. Its errors there are

    noise + finer detail than the modes hold + `_SOFTNESS` · (the series' own prior covariance)

and are whitened sensor by sensor. The last term, model error, also bounds the condition number.
Gauss–Newton begins as if with far more noise, and lowers it while held-out sensors gain.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage

from physftm_jax.assimilation.cycle import check_finite, scaling
from physftm_jax.assimilation.scene import Scene
from physftm_jax.basis.layouts import Layout, Mixed
from physftm_jax.basis.observations import Observations
from physftm_jax.caching import cached_property
from physftm_jax.errors import NumericalError
from physftm_jax.inference.rows import bucket, pad
from physftm_jax.physics.dynamics import Clock, Dynamics, Start, make_clock
from physftm_jax.physics.stepping import TOLERANCE, Progress, advance, only_diffuses
from physftm_jax.solve.cores import solve_cores

_MOST_STEPS, _MOST_FRAMES = 32, 256
# Diffusion slows as it goes, so a step may be this share of the time so far.
_GROWTH = 0.4
_MOST_COMPONENTS = 24
_FADED, _FEWEST_FRAMES = 6, 6
_SOFTNESS = 1e-3
_MEMBERS, _PROBES = 32, 4
_ITERATIONS = 24
_FIRST_LEVEL, _FALL = 0.01, 10
_ROUNDS = 12


def horizon(scene: Scene) -> float:
    """How long later frames still tell of the first: until diffusion has left only what one frame's
    sensors see well."""
    ages, diffusivity = scene.times - scene.times[0], min(scene.equation.diffusivities())
    seen = min(np.isfinite(scene.values).sum(0).mean() / 4 / scene.squared.size, 1)
    faded = ages * float(diffusivity) * np.quantile(scene.squared, seen) > _FADED
    return ages[min(max(int((~faded).sum()), _FEWEST_FRAMES), len(ages)) - 1]


def plan_knots(scene: Scene, start: Start, tolerance: float = TOLERANCE) -> np.ndarray:
    """The ends of steps from the first frame: as many as the state needs, up to a limit."""
    span, dtype = horizon(scene), scene.tables[0].dtype
    knots, flow = [0.0], start.applied(scene.flow(scene.times[0], scene.times[0]))
    if span and only_diffuses(flow.equation, flow.known):
        return np.array([0, span])
    now = Progress(start.state, dtype.type(0), dtype.type(np.inf))
    fastest = max(float(-flow.decay.min()), 8 / (span or 1))
    # A stable step moves the field by under half its shortest wave, so in this many nothing that
    # leaves by an open boundary has come round again.
    outside = [(1 - 1 / each.length) * each.rank for each in scene.box.factors if each.length > 1]
    while knots[-1] < span and len(knots) <= min([_MOST_STEPS, *outside]):
        longest = min(0.5 / fastest + _GROWTH * knots[-1], span / 5, span - knots[-1])
        time = scene.times[0] + knots[-1]
        flow = start.applied(scene.flow(time, time + longest))
        now = advance(flow, now._replace(time=dtype.type(0)), dtype.type(longest), 1, tolerance)
        check_finite(now.state, knots[-1])
        knots.append(knots[-1] + (longest if now.time == dtype.type(longest) else float(now.time)))
        knots[-1] = span if knots[-1] > span * (1 - 1e-6) else knots[-1]
    if len(knots) > 2 and knots[-1] - knots[-2] < (knots[-2] - knots[-3]) / 2:
        knots[-2] = (knots[-1] + knots[-3]) / 2
    return np.array(knots)


@jax.jit
def _tangents(prior: Dynamics, latent: Start, draws: Start, tables: Any, where: Layout) -> Any:
    """How the sensors' values change with each of `draws`."""
    forward = where.operator(tables).forward
    return jax.lax.map(jax.linearize(lambda z: forward(prior.cores(z)), latent)[1], draws)


@jax.jit
def _diagonal(prior: Dynamics, latent: Start, probes: Any, tables: Any, where: Layout) -> Start:
    """The mean square of Jᵀ · probe, which estimates the diagonal of the data term's Hessian."""
    forward = where.operator(tables).forward
    transpose = jax.vjp(lambda z: forward(prior.cores(z)), latent)[1]
    return jax.tree.map(lambda each: (each**2).mean(0), jax.lax.map(transpose, probes)[0])


@jax.jit
def _tangent_cores(prior: Dynamics, latent: Start, draw: Start) -> jax.Array:
    return jax.jvp(prior.cores, (latent,), (draw,))[1]


_cores = jax.jit(Dynamics.cores)


class _Whitened(NamedTuple):
    """Observations whose errors are independent, with these `variances`."""

    where: Mixed
    values: np.ndarray
    variances: np.ndarray


@dataclass(frozen=True, eq=False)
class Window:
    """The scene's first `frames`, solved together.

    Attributes:
        scene: the whole run.
        prior: it has the knots, among which those frames lie.
        basis: the components in time, [frame, component].
        strength: the prior's variance in the first component, in spreads squared.
        dropped: its variance in a frame that no component holds.
    """

    scene: Scene
    prior: Dynamics
    basis: np.ndarray
    strength: float
    dropped: float

    @property
    def frames(self) -> int:
        return len(self.basis)

    def series(self, latent: Start) -> np.ndarray:
        """[sensor, channel, frame]."""
        return self.scene.at_sensors(_cores(self.prior, latent)) @ self.basis.T

    @cached_property
    def _fixed_errors(self) -> np.ndarray:
        """The finer detail's covariance among channels and components, in spreads."""
        scene, times = self.scene, self.scene.times[: self.frames] - self.scene.times[0]
        finer = self.basis.T @ scene.unresolved(scene.spectra, times[:, None] + times) @ self.basis
        return _blocks(finer / scene.moments[1][:, None, None] ** 2)

    def _whiten(self, values: np.ndarray, latent: Start, random: np.random.Generator) -> _Whitened:
        scene, std, size = self.scene, self.scene.moments[1], self.basis.shape[1]
        draws = _draws(latent, (_MEMBERS,), random)
        members = _tangents(self.prior, latent, draws, scene.tables, scene.where)
        members = np.moveaxis(np.asarray(members), 0, -1)[: len(values)] / std[:, None, None]
        if not np.isfinite(members).all():
            raise NumericalError("It blew up.")
        members = members.reshape(len(members), -1, _MEMBERS)
        own = members @ members.mT / _MEMBERS
        errors = _SOFTNESS * (own + 0.01 * own.mean(0)) + self._fixed_errors

        # A sensor with gaps sees the components through the root of their Gram matrix.
        values = values[..., : self.frames] / std[:, None]
        seen = ~np.isnan(values)
        masks, which = np.unique(
            np.packbits(seen, -1).reshape(-1, (self.frames + 7) // 8), axis=0, return_inverse=True
        )
        masks = np.unpackbits(masks, -1, self.frames)
        grams = np.tensordot(masks, self.basis[:, :, None] * self.basis[:, None], 1)
        shares, vectors = np.linalg.eigh(grams)
        shares = np.sqrt(np.where(shares > 1e-9, shares, 0))[:, None]
        inverse = np.divide(1, shares, np.zeros_like(shares), where=shares > 0)
        root, inverse = (
            (vectors * each @ vectors.mT)[which.reshape(seen.shape[:2])]
            for each in (shares, inverse)
        )
        root = _blocks(root)
        projected = inverse @ (np.where(seen, values, 0) @ self.basis)[..., None]
        projected = projected.reshape(len(root), -1, 1)

        noise = np.repeat(scene.noises / std**2 + self.dropped, size)
        variances, vectors = np.linalg.eigh(root @ errors @ root + np.diag(noise))
        mixes = vectors.mT @ root / np.repeat(std, size)
        shape = -1, len(std), size
        return _Whitened(
            Mixed(scene.where, jnp.asarray(scene.padded(mixes))),
            scene.padded(vectors.mT @ projected).reshape(shape),
            scene.padded(np.maximum(variances, noise.min()), np.inf).reshape(shape),
        )

    def _step(
        self, latent: Start, seen: _Whitened, level: float, random: np.random.Generator
    ) -> Start:
        """One Gauss–Newton step, with `level` more noise variance."""
        scene = self.scene
        weights = 1 / (seen.variances + np.float32(level))
        signs = 2 * random.integers(2, size=(_PROBES, *weights.shape), dtype=np.int8) - 1
        diagonal = jax.device_get(
            _diagonal(self.prior, latent, signs * np.sqrt(weights), scene.tables, seen.where)
        )
        smooth = ndimage.uniform_filter(diagonal.state, [1] + [3] * len(scene.axes))
        diagonal = diagonal._replace(state=np.maximum(smooth, diagonal.state / 2))
        return solve_cores(
            self.prior,
            scene.tables,
            Observations(seen.where, seen.values, weights),
            latent,
            tolerance=1e-2,
            max_iterations=_ITERATIONS,
            precondition=scaling(diagonal, len(scene.nodes) * len(scene.channels) // 2),
        ).latent

    def misfit(self, latent: Start, values: np.ndarray) -> float:
        """The mean square error in spreads, at the `values` that are not NaN."""
        values = values[..., : self.frames]
        errors = (self.series(latent) - values) / self.scene.moments[1][:, None]
        errors = errors[~np.isnan(values)]
        return float(np.nan_to_num(np.square(errors).sum(), nan=np.inf)) / max(errors.size, 1)

    def levels(self, latent: Start, values: np.ndarray) -> np.ndarray:
        """The falling variances of the noise that is added, from the present misfit on."""
        first = min(_FIRST_LEVEL * self.strength, self.misfit(latent, values) * self.frames)
        levels = first / _FALL ** np.arange(_ROUNDS)
        least = (self.scene.noises / self.scene.moments[1] ** 2).min() + self.dropped
        return np.maximum(levels[: np.count_nonzero(levels > least) + 2], least / 10)

    def descend(
        self, latent: Start, values: np.ndarray, levels: Iterable[float]
    ) -> Iterator[Start]:
        """z after a step at each level."""
        random = np.random.default_rng(0)
        for number, level in enumerate(levels):
            # The whitening follows the linearisation, which soon settles.
            if number in (0, 2, 5):
                seen = self._whiten(values, latent, random)
            latent = self._step(latent, seen, level, random)
            yield latent


def _blocks(matrices: np.ndarray) -> np.ndarray:
    """[..., channel, a, a] as one block-diagonal matrix."""
    *leading, channels, size, _ = matrices.shape
    spread = np.einsum("...cab,cd->...cadb", matrices, np.eye(channels))
    return spread.reshape(*leading, channels * size, channels * size)


def _draws(latent: Start, count: tuple[int, ...], random: np.random.Generator) -> Start:
    """Draws of z in which the coefficients stay as they are."""
    still = jax.tree.map(lambda each: np.zeros((*count, *each.shape), each.dtype), latent)
    return still._replace(state=random.standard_normal(still.state.shape, still.state.dtype))


def make_window(scene: Scene, prior: Dynamics, latent: Start, knots: np.ndarray) -> Window | None:
    """The window of the frames among these knots, or None if it would hold only the first."""
    times = scene.times[:_MOST_FRAMES] - scene.times[0]
    times = times[times <= knots[-1]]
    if len(times) < 2:
        return None
    clock, flow = make_clock(knots, times), scene.flow(scene.times[0], scene.times[0] + knots[-1])
    # Steps of no length, and frames of no weight, let similar windows share compiled code.
    steps, frames = len(knots) + -(len(knots) - 1) % 4 * (len(knots) > 2), bucket(len(times), 2)
    knots = np.pad(knots, (0, steps - len(knots)), "edge")

    def on(basis: np.ndarray, size: int) -> Dynamics:
        padded = pad(times, frames), pad(clock.weights, frames, steps), pad(basis, frames, size)
        return jax.device_put(dataclasses.replace(prior, flow=flow, clock=Clock(knots, *padded)))

    std, draw = scene.moments[1], _draws(latent, (), np.random.default_rng(0))
    change = np.asarray(_tangent_cores(on(clock.basis, frames), latent, draw))[..., : len(times)]
    change = (change / std[:, None]).reshape(-1, len(times))
    if not np.isfinite(change).all():
        raise NumericalError("It blew up.")
    strengths, basis = np.linalg.eigh(change.T @ change / len(std))
    strengths, basis = np.maximum(strengths[::-1], 0), basis[:, ::-1]
    telling = int((strengths > (scene.noises / std**2).min()).sum())
    size = min(4 * math.ceil(max(telling, 1) / 4), max(_MOST_COMPONENTS // len(std), 2), len(times))
    dropped = strengths[size:].sum() / len(times)
    return Window(scene, on(basis[:, :size], size), basis[:, :size], strengths[0], dropped)
