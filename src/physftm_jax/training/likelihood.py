"""Learning a `Covariance` by maximising the marginal likelihood of patches.

A fit changes a starting covariance by standard normal `steps`. Their prior keeps a record with few
observations near the start, and lets the scales move together or apart.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree

from physftm_jax.basis.axes import Axis
from physftm_jax.basis.sphere import even_cells, sphere_of
from physftm_jax.inference.learned import Maps
from physftm_jax.inference.model import Channel
from physftm_jax.settings import PriorSettings
from physftm_jax.solve.covariance import Covariance
from physftm_jax.solve.local import factorise
from physftm_jax.solve.pairs import Listed
from physftm_jax.training.patches import Patches

_SCALES = 6
_ITERATIONS = 25
_CHUNK = 16
_FARTHEST = 5.0
_SMOOTHEST = 3
# A taper's cost grows with its rank, so its length has a floor, by the number of axes.
_SHORTEST_TAPER = {1: 0.03, 2: 0.08, 3: 0.3}

# The size of a step for all terms together, and for each on its own.
_WIDTHS = {
    "stretch": (0.0, 1.0),
    "lengths": (0.0, 0.5),
    "amplitudes": (1.0, 1.5),
    "links": (0.5, 0.3),
    "tilts": (0.5, 0.3),
    "weights": (0.0, 1.0),
    "paces": (1.5, 1.0),
    "smooth": (2.5, 1.5),
    "noise": (0.0, 4.0),
    "mean": (0.0, 0.5),
}


class Guess(NamedTuple):
    """A covariance, and the weight [1] of the mean field.

    With a `form` [channel, axis, field], each channel is that mix of the fields' derivatives on
    the unit box, and of the links only each field's size is free.
    """

    covariance: Covariance
    mean: Any = np.ones(1)
    form: Any = None


def noise_shares(noise: Sequence[float], channels: Sequence[Channel]) -> np.ndarray:
    """Standard deviations in physical units, as shares of each channel's variance."""
    return np.maximum((np.array(noise) / [channel.std for channel in channels]) ** 2, 1e-12)


def first_guess(
    axes: Sequence[Axis], known: Sequence[Channel], steps: float | None, settings: PriorSettings
) -> Guess:
    """Scales from one cell to half the domain. `steps` is the settings' time scale, in steps."""
    cells, channels, sphere = even_cells(axes), len(known), sphere_of(axes)
    lengths = np.geomspace(0.8, max(cells.max() / 2.5, 4), _SCALES)[:, None] / cells
    if settings.length_scales is not None:
        lengths = np.outer(settings.length_scales, np.ones(len(axes)))
    count, share = len(lengths), lengths[:, 0] ** 0.7
    operators = 1 + len(axes) if channels > 1 and settings.links == "gradients" else 1
    links = np.zeros((count, channels, operators, channels))
    # A link through gradients has no slope at zero, so it starts a little way off.
    links[:, :, 1:] = 0.15 * np.random.default_rng(0).standard_normal(links.shape[1:])[:, 1:]
    links[:, :, 0] = np.eye(channels)
    paces, smooth = np.outer(np.geomspace(2, 8, count), [1, 2]), np.full(count, 0.7)
    if steps is not None:
        paces = np.outer(np.ones(count), [1, 1 / np.log(2)]) * max(steps, 1e-9)
    noise = (
        np.full(channels, 1e-3) if settings.noise is None else noise_shares(settings.noise, known)
    )
    covariance = Covariance(
        lengths,
        links * (share / np.linalg.norm(share))[:, None, None, None],
        np.zeros((count, 0)),
        np.zeros(0),
        paces,
        smooth,
        noise,
        tuple(axis.boundary for axis in axes),
        sphere if sphere and sphere.curved else None,
    )
    return Guess(covariance)


def with_maps(guess: Guess, maps: Maps) -> Guess:
    """A start for a fit with these maps, from one without."""
    old, tapers = guess.covariance, len(maps.patterns)
    axes = old.lengths.shape[1]
    like = (
        np.linspace(len(old.links) - 2, 1, tapers).round().astype(int).clip(0, len(old.links) - 1)
    )
    lengths = np.outer(np.geomspace(5, 2, tapers) * _SHORTEST_TAPER[axes], np.ones(axes))
    covariance = dataclasses.replace(
        old,
        lengths=np.concatenate([old.lengths, lengths]),
        links=old.links * 0.6,
        tilts=np.zeros((len(old.links), maps.features.shape[-1])),
        weights=np.full(tapers, 0.5),
        paces=np.concatenate([old.paces, old.paces[like]]),
        smooth=np.concatenate([old.smooth, old.smooth[like]]),
    )
    return Guess(covariance)


def free_parts(settings: PriorSettings) -> frozenset[str]:
    """What a fit may change: all that the settings leave open."""
    given = {
        "stretch": settings.length_scales is not None,
        "lengths": settings.length_scales is not None,
        "paces": settings.time_scale is not None,
        "noise": settings.noise is not None,
        "links": settings.links == "none",
    }
    return frozenset(name for name in _WIDTHS if not given.get(name))


def no_steps(start: Guess, free: frozenset[str]) -> dict[str, np.ndarray]:
    """Each part has a first row for all terms, and then one for each."""
    covariance = start.covariance
    shapes = {name: np.shape(getattr(covariance, name, start.mean)) for name in _WIDTHS}
    shapes["amplitudes"] = covariance.links.shape[:2]
    shapes["stretch"] = 1, covariance.lengths.shape[1]
    return {name: np.zeros((shapes[name][0] + 1, *shapes[name][1:])) for name in sorted(free)}


def take_steps(start: Guess, steps: Mapping[str, Any]) -> Guess:
    old = start.covariance

    def move(name: str) -> Any:
        return (
            _WIDTHS[name][0] * steps[name][:1] + _WIDTHS[name][1] * steps[name][1:]
            if name in steps
            else 0.0
        )

    size = jnp.sqrt((old.links**2).sum((2, 3), keepdims=True))
    grown = jnp.exp(move("amplitudes") + jnp.zeros(size.shape[:2]))[..., None, None]
    lengths, scales = old.lengths * jnp.exp(move("stretch") + move("lengths")), len(old.links)
    odds = jnp.exp(move("smooth")) * old.smooth
    links = grown * (old.links + size * move("links"))
    if start.form is not None:
        slopes = start.form / lengths[:scales, None, :, None]
        sizes = jnp.sqrt((old.links**2).sum((1, 2)) / (slopes**2).sum((1, 2))) * grown[..., 0, 0]
        links = jnp.zeros_like(links).at[:, :, 1:].set(slopes * sizes[:, None, None])
    covariance = dataclasses.replace(
        old,
        lengths=lengths.at[scales:].max(_SHORTEST_TAPER[lengths.shape[1]]),
        links=links,
        tilts=old.tilts + move("tilts"),
        weights=old.weights * jnp.exp(move("weights")),
        paces=old.paces * jnp.exp(move("paces")),
        smooth=odds / (odds + 1 - old.smooth),
        noise=jnp.maximum(old.noise * jnp.exp(move("noise")), 1e-14),
    )
    return Guess(covariance, start.mean + move("mean"))


def _roughened(covariance: Covariance) -> Covariance:
    """No scale weaker than a longer one allows, if amplitudes fall with this power of the length.

    Patches can miss rare sharp features, and a prior that rules them out neither fits nor solves.
    """
    lengths = np.exp(np.log(covariance.lengths[: len(covariance.links)]).mean(1))
    sizes = np.sqrt(np.square(covariance.links).sum((1, 2, 3)))
    ratios = lengths[:, None] / lengths
    least = np.where(ratios < 0.5, sizes * ratios**_SMOOTHEST, 0).max(1)
    growth = np.maximum(least / sizes, 1)[:, None, None, None]
    return dataclasses.replace(covariance, links=covariance.links * growth)


def _loss(guess: Guess, patches: Patches) -> jax.Array:
    """The sum of the patches' negative log-likelihoods, up to a constant."""
    covariance = guess.covariance
    matrix = covariance.between(patches.sites, patches.times, None, patches.products, Listed)
    root = factorise(matrix, covariance.noise_at(patches.sites), patches.real)
    residual = patches.values - guess.mean * patches.mean[..., None]
    white = jax.lax.linalg.triangular_solve(root, residual, left_side=True, lower=True)
    size = jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
    return ((size[:, None] + 0.5 * (white**2).sum(1)) * patches.repeats).sum()


@jax.jit
def _chunk(steps: Any, start: Guess, patches: Patches) -> tuple[jax.Array, Any]:
    return jax.value_and_grad(lambda steps: _loss(take_steps(start, steps), patches))(steps)


class Fit:
    """One fit. `evidence` is about how many independent values the patches hold."""

    def __init__(
        self, start: Guess, patches: Patches, free: frozenset[str], evidence: float
    ) -> None:
        self.start, self._evidence = jax.device_put(start), min(evidence, patches.real.sum())
        self._values = patches.real.sum()
        steps = no_steps(start, free)
        origin, self._unravel = ravel_pytree(steps)
        self.origin = np.zeros(origin.size)
        count = len(patches.real)
        rows = np.arange(-(-count // _CHUNK) * _CHUNK).reshape(-1, _CHUNK)
        self._chunks = []
        for row in rows:
            chunk = jax.tree.map(partial(np.take, indices=row, axis=0, mode="clip"), patches)
            self._chunks.append(
                jax.device_put(chunk._replace(repeats=chunk.repeats * (row < count)[:, None]))
            )
        marks = [np.full(part.size, name == "noise") for name, part in steps.items()]
        self._noise = np.concatenate(marks, dtype=float)

    def objective(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log-posterior for each value, and its gradient."""
        steps = self._unravel(jnp.asarray(flat))
        parts = jax.device_get([_chunk(steps, self.start, chunk) for chunk in self._chunks])
        total = np.sum(
            [np.concatenate(jax.tree.leaves(part), axis=None) for part in parts], 0, np.float64
        )
        if not np.isfinite(total).all():
            return 1e30, np.zeros_like(flat)
        total /= self._values
        return total[0] + 0.5 * flat @ flat / self._evidence, total[1:] + flat / self._evidence

    def first(self) -> np.ndarray:
        """The best of a few levels of noise, which can be wrong by many orders of magnitude."""
        return min(
            (self._noise * step for step in (0, -1, 1, 2, 3, 4)), key=lambda x: self.objective(x)[0]
        )

    def improve(self, flat: np.ndarray, iterations: int = _ITERATIONS) -> tuple[np.ndarray, float]:
        """A round of L-BFGS, and the objective after it."""
        result = scipy.optimize.minimize(
            self.objective,
            flat,
            jac=True,
            method="L-BFGS-B",
            bounds=[(-_FARTHEST, _FARTHEST)] * len(flat),
            options={
                "maxiter": iterations,
                "maxfun": 2 * iterations,
                "maxcor": iterations,
                "ftol": 1e-5,
            },
        )
        return result.x, float(result.fun)

    def result(self, flat: np.ndarray) -> Guess:
        guess = jax.device_get(jax.jit(take_steps)(self.start, self._unravel(jnp.asarray(flat))))
        return guess._replace(covariance=_roughened(guess.covariance))
