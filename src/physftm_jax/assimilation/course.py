"""Finding a run's course: its first state by a window where that pays, and the rest by cycling.

A trial without some of the observations makes every choice, and the final solve repeats them.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.assimilation.cycle import cycle, forecast, solve_frame
from physftm_jax.assimilation.scene import Scene
from physftm_jax.assimilation.window import Window, horizon, make_window, plan_knots
from physftm_jax.errors import NumericalError
from physftm_jax.physics.dynamics import Dynamics, Start
from physftm_jax.physics.stepping import TOLERANCE, only_diffuses

# Cycling has locked on to the field if it misses by less than this share of the spread.
_LOCKED = 0.02
_PATIENCE = 2
# Chained windows are tried if the mean square error after the first stays above this share of that
# within it, and if the windows times their grid's values stay within this number.
_LOST, _MOST_WORK = 0.5, 2**20


class Descent(NamedTuple):
    """A window, the `levels` that helped, and z after the last of them."""

    window: Window
    levels: np.ndarray
    latent: Start


class Plan(NamedTuple):
    """How to find a course.

    Attributes:
        descent: how a window gives its first state, or None if the first frame alone does.
        solved: the number of leading frames that cycling leaves uncorrected.
        chained: whether more windows follow the first, in place of cycling.
        tolerance: that of their steps.
    """

    descent: Descent | None = None
    solved: int = 1
    chained: bool = False
    tolerance: float = TOLERANCE


class Trial(NamedTuple):
    """A course without some observations.

    Attributes:
        plan: how it was found.
        cores: each frame's.
        series: its values at the sensors.
        squares: their squared errors in spreads, with NaN where they were not held out.
    """

    plan: Plan
    cores: list[np.ndarray]
    series: np.ndarray
    squares: np.ndarray

    @property
    def error(self) -> float:
        return float(np.nanmean(self.squares))


def first_guess(scene: Scene) -> tuple[Dynamics, Start]:
    """The first frame's prior, and the z that its sensors give."""
    prior = scene.prior(scene.spectra)
    return prior, solve_frame(scene, prior, scene.spectra, 0)


def descend(
    scene: Scene,
    hidden: np.ndarray,
    guess: tuple[Dynamics, Start],
    knots: np.ndarray,
    unknown: Mapping[str, float] | None = None,
) -> Descent | None:
    """The window's solve, stopped where the `hidden` values are best predicted.

    `unknown` has the prior deviations of the coefficients that join z.
    """
    (prior, latent), spreads = guess, dict(unknown or {})
    values = {name: getattr(scene.equation, name) for name in spreads}
    # With diffusion alone, the scheme that simulated the data would be the largest error.
    dispersed = only_diffuses(scene.equation, prior.flow.known)
    mean = prior.mean._replace(coefficients=values, dispersion=np.zeros(2) if dispersed else None)
    spread = prior.spread._replace(
        coefficients=spreads, dispersion=np.ones(2) if dispersed else None
    )
    mean, spread = jax.tree.map(lambda each: jnp.asarray(each, latent.state.dtype), (mean, spread))
    prior = dataclasses.replace(prior, mean=mean, spread=spread)
    latent = prior.origin()._replace(state=latent.state, levels=latent.levels)
    window = make_window(scene, prior, latent, knots)
    if window is None:
        return None
    shown, checks = (np.where(each, np.nan, scene.values) for each in (hidden, ~hidden))
    levels, best, least = window.levels(latent, shown), None, np.inf
    for count, found in enumerate(window.descend(latent, shown, levels), 1):
        error = window.misfit(found, checks)
        if error <= least:
            best, least = Descent(window, levels[:count], found), error
        elif best is None or count - len(best.levels) == _PATIENCE:
            break
    return best


def _follow(scene: Scene, start: Start, plan: Plan, stops: np.ndarray) -> Iterator[np.ndarray]:
    """The cores at `stops`, from the state at the first frame."""
    if plan.descent is None or not plan.chained:
        yield from cycle(scene, start, plan.solved, stops)
        return
    prior, frames = scene.prior(scene.spectra), plan.descent.window.frames
    while frames < len(scene.times):
        # The next window begins before this one ends, from this one's forecast.
        kept = max(2 * frames // 3, 1)
        early, stops = np.split(stops, [np.searchsorted(stops, scene.times[kept])])
        yield from cycle(scene, start, len(scene.times), early)
        start, _ = forecast(scene, start, scene.times[0], scene.times[kept], np.inf)
        scene = scene.changed(values=scene.values[..., kept:], times=scene.times[kept:])
        prior = dataclasses.replace(prior, mean=start)
        window = make_window(scene, prior, prior.origin(), plan_knots(scene, start, plan.tolerance))
        if window is None:
            latent, frames = solve_frame(scene, prior, scene.spectra, 0), 1
        else:
            *_, latent = window.descend(prior.origin(), scene.values, plan.descent.levels)
            frames = window.frames
        start = prior.start(latent)
    yield from cycle(scene, start, frames, stops)


def try_course(scene: Scene, hidden: np.ndarray, blank: np.ndarray) -> Trial:
    """The best course without the `hidden` values, and cycled without the `blank` frames too."""
    shown, std = scene.without(hidden | blank), scene.moments[1][:, None]

    def follow(start: Start, plan: Plan) -> Trial:
        cores = list(_follow(shown, start, plan, scene.times))
        series = scene.series(cores)
        squares = np.where(hidden, ((series - scene.values) / std) ** 2, np.nan)
        return Trial(plan, cores, series, squares)

    def error(trial: Trial, frames: slice = slice(None)) -> float:
        """The mean square in spreads, as far as it stands out from the noise."""
        excess = trial.squares - 2 * scene.noises[:, None] / std**2
        chosen = excess[..., frames][hidden[..., frames]]
        return float(chosen.mean()) if chosen.size else 0.0

    guess, trials, tolerance = first_guess(shown), [], TOLERANCE
    first = Dynamics.start(*guess)
    knots = plan_knots(scene, first)
    whole = 0 < horizon(scene) <= knots[-1]
    if not whole:
        trials.append(follow(first, Plan()))
        if error(trials[0]) < _LOCKED**2:
            return trials[0]
        # Steps need be no more exact than the result can be.
        tolerance = float(np.clip(0.01 * error(trials[0]) ** 0.5, TOLERANCE, 30 * TOLERANCE))
        knots = plan_knots(scene, first, tolerance)
    # A window that blows up leaves the trials so far.
    with suppress(NumericalError):
        if descent := descend(scene, hidden, guess, knots):
            start, frames = descent.window.prior.start(descent.latent), descent.window.frames
            # Where the equation is inexact, it is better to correct the window's frames too.
            trials += [follow(start, Plan(descent, solved)) for solved in (1, frames)]
            within, after = error(trials[-1], slice(frames)), error(trials[-1], slice(frames, None))
            work = len(scene.times) / frames * math.prod(scene.box.shape)
            affordable = work * len(scene.equation.channels) < _MOST_WORK
            if not whole and affordable and after > max(_LOST * within, _LOCKED**2):
                trials.append(follow(start, Plan(descent, frames, True, tolerance)))
    trials = trials or [follow(first, Plan())]
    return min(trials, key=lambda trial: trial.error)


def final_course(scene: Scene, plan: Plan, stops: np.ndarray) -> Iterator[np.ndarray]:
    """The cores [*rank, channel] at `stops`, from all observations."""
    if plan.descent is None:
        return _follow(scene, Dynamics.start(*first_guess(scene)), plan, stops)
    window, levels, latent = plan.descent
    # The new sensors disagree at first, so the noise is raised again.
    levels = np.geomspace(levels[len(levels) // 2], levels[-1], 3)
    *_, latent = window.descend(latent, scene.values, levels)
    return _follow(scene, window.prior.start(latent), plan, stops)


def forecast_growth(scene: Scene, plan: Plan) -> np.ndarray:
    """Each channel's variance over the lead squared, in a forecast of the frames' last third."""
    # The solve starts from a z that has seen those frames, and its steps forget them.
    kept = max(2 * len(scene.times) // 3, 1)
    shown = scene.without(np.arange(len(scene.times)) >= kept)
    series = scene.series(final_course(shown, plan._replace(chained=False), scene.times[kept:]))
    squares = (series - scene.values[..., kept:]) ** 2 - scene.noises[:, None]
    leads = np.isfinite(squares) * (scene.times[kept:] - scene.times[kept - 1]) ** 2
    return np.maximum(np.nansum(squares, (0, 2)), 0) / np.maximum(leads.sum((0, 2)), 1e-300)


def perturbed_course(
    scene: Scene, plan: Plan, series: np.ndarray, stops: np.ndarray, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """A posterior draw: the same solve from a random prior mean, and on other values.

    Those are the course's own `series` at the sensors, with fresh noise.
    """
    sizes = np.sqrt(scene.noises, dtype=series.dtype)[:, None]
    noise = sizes * random.standard_normal(series.shape, series.dtype)
    values = np.where(np.isnan(scene.values), np.nan, series + noise)
    scene = scene.changed(values=values)
    prior = scene.prior(scene.spectra)
    draw = jax.tree.map(lambda each: random.standard_normal(each.shape, each.dtype), prior.mean)
    prior = dataclasses.replace(prior, mean=prior.start(draw))
    latent = solve_frame(scene, prior, scene.spectra, 0)
    if plan.descent is not None:
        window, levels, found = plan.descent
        mean = window.prior.mean._replace(state=prior.mean.state, levels=prior.mean.levels)
        prior = dataclasses.replace(window.prior, mean=mean)
        latent = latent._replace(dispersion=found.dispersion)
        window = dataclasses.replace(window, prior=prior)
        *_, latent = window.descend(latent, scene.values, [*levels, levels[-1]])
    return _follow(scene, prior.start(latent), plan, stops)
