"""Estimating the coefficients that were not given.

A regression of the change between frames on the tendency gives their size. They then join z in the
window's solve.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.assimilation.course import descend, first_guess
from physftm_jax.assimilation.cycle import solve_frame
from physftm_jax.assimilation.scene import Scene
from physftm_jax.assimilation.window import plan_knots
from physftm_jax.basis.layouts import observe
from physftm_jax.errors import InputError
from physftm_jax.physics.dynamics import Dynamics, Start, channel_modes
from physftm_jax.physics.stepping import Flow

_PAIRS = 6
_ROUNDS = 4
# A pair of frames is taken just far enough apart to change by this many times the noise.
_CLEAR = 3
# Another round follows while a coefficient still moves by this share of its deviation.
_SETTLED = 0.25


def _pairs(scene: Scene) -> list[tuple[int, int]]:
    last, pairs = len(scene.times) - 1, []
    for first in np.unique(np.linspace(0, min(last - 1, 0.7 * last), _PAIRS).astype(int)):
        later = scene.values[..., first + 1 : first + 2 + last // 4]
        changes = (later - scene.values[..., first, None]) ** 2 / (2 * scene.noises[:, None])
        counts = np.isfinite(changes).sum((0, 1))
        clear = np.nansum(changes, (0, 1)) >= _CLEAR**2 * counts
        pairs.append((first, first + 1 + (clear.argmax() if clear.any() else len(clear) - 1)))
    return pairs


@partial(jax.jit, static_argnames="channels")
def _rates(values: Any, flow: Flow, start: Start, tables: Any, where: Any, channels: Any) -> Any:
    """The tendency at the sensors, and its derivative with respect to each coefficient."""

    def rates(values: dict[str, jax.Array]) -> jax.Array:
        own = start._replace(coefficients=values).applied(flow)
        tendency = own.decay * start.state + own.source(start.state, 0.0)
        cores = channel_modes(own, tendency, 0 * start.levels, channels)
        return observe(tables, where, jnp.moveaxis(cores, 0, -1)[..., None])[..., 0]

    return rates(values), jax.jacfwd(rates)(values)


def _regress(scene: Scene, names: Sequence[str]) -> tuple[dict[str, float], dict[str, float]]:
    """Rough values by the trapezoid rule on frames rebuilt alone, and how far off they may be."""
    pairs, std, frames = _pairs(scene), scene.moments[1], {}
    for frame in np.unique(pairs):
        spectra = scene.spectra_at(frame)
        prior = scene.prior(spectra, frame)
        latent = solve_frame(scene, prior, spectra, frame)
        at_sensors = scene.at_sensors(prior.cores(latent))[..., 0]
        frames[frame] = prior.flow, prior.start(latent), at_sensors
    values = np.ones(len(names))
    for _ in range(_ROUNDS):
        now = dict(zip(names, jnp.asarray(values), strict=True))
        terms = {}
        for frame, (flow, start, _) in frames.items():
            rates, slopes = _rates(now, flow, start, scene.tables, scene.where, scene.channels)
            padded = np.stack([rates, *(slopes[name] for name in names)], -1)
            terms[frame] = padded[: len(scene.nodes)]
        rows = []
        for first, second in pairs:
            change = (frames[second][2] - frames[first][2]) / np.diff(scene.times[[first, second]])
            row = np.concatenate([change[..., None], (terms[first] + terms[second]) / 2], -1)
            row = (row / std[:, None])[np.isfinite(scene.values[..., second])]
            rows.append(row / (np.linalg.norm(row[:, 0]) or 1))
        change, rates, *slopes = np.concatenate(rows).T
        sizes = np.linalg.norm(slopes, axis=1)
        for name, size in zip(names, sizes, strict=True):
            if not 0 < size < np.inf:
                raise InputError(f"The data say nothing of {name}; give it in --coefficients.")
        values = values + np.linalg.lstsq(np.transpose(slopes) / sizes, change - rates)[0] / sizes
    deviations = np.abs(values) + 0.02 * np.linalg.norm(change) / sizes
    return dict(zip(names, values, strict=True)), dict(zip(names, deviations, strict=True))


def estimate(scene: Scene, names: Sequence[str], hidden: np.ndarray) -> dict[str, float]:
    """The coefficients of these names. `hidden` values say when to stop fitting."""
    if len(scene.times) < 2:
        raise InputError(f"One frame says nothing of {names[0]}; give it in --coefficients.")
    values, deviations = _regress(scene, names)
    for _ in range(_ROUNDS):
        scene = scene.changed(equation=with_values(scene, values))
        guess = first_guess(scene.without(hidden))
        descent = descend(
            scene, hidden, guess, plan_knots(scene, Dynamics.start(*guess)), deviations
        )
        if descent is None:
            break
        found = descent.window.prior.start(descent.latent).coefficients
        moved = max(abs(float(found[name]) - values[name]) / deviations[name] for name in names)
        values = {name: float(found[name]) for name in names}
        if moved < _SETTLED:
            break
    equation = with_values(scene, values)
    return {name: getattr(equation, name) for name in names}


def with_values(scene: Scene, values: dict[str, float]) -> Any:
    """The equation with these coefficients, and with any negative diffusivity turned round."""
    equation: Any = scene.equation
    for name, value in values.items():
        equation = dataclasses.replace(equation, **{name: float(value)})
        if min(equation.diffusivities()) < 0:
            equation = dataclasses.replace(equation, **{name: -float(value)})
    return equation
