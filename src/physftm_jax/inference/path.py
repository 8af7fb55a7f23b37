"""The paper's inference: solve around the mean core, then interpolate the frames with sensors."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.basis.observations import Observations
from physftm_jax.errors import InputError, NumericalError
from physftm_jax.inference import holdouts
from physftm_jax.inference.model import Model
from physftm_jax.settings import Settings
from physftm_jax.solve.cores import solve_cores
from physftm_jax.solve.priors import SmoothPrior
from physftm_jax.temporal.hermite import hermite
from physftm_jax.temporal.ode_rnn import CorrectedHermite


def paper_prior(settings: Settings, times: np.ndarray, mean: Any = None) -> SmoothPrior:
    """The published prior. Across n − 1 absent frames, the smoothing is n times weaker."""
    gaps = np.diff(times)
    steps = np.maximum(np.round(gaps / np.median(gaps)), 1) if gaps.size else gaps
    return SmoothPrior(settings.ridge, (settings.smoothing / steps).astype(np.float32), mean)


def network(model: Model) -> CorrectedHermite:
    return CorrectedHermite(model.settings.temporal_width, model.follows_time)


def window_time(model: Model, times: Any, origin: float) -> np.ndarray:
    """Time since `origin` in training windows, worked out before any rounding to float32."""
    return (np.asarray(times, np.float64) - origin) / (model.frame_times[-1] or 1)


@dataclass(frozen=True, eq=False)
class CorePath:
    """A trajectory's cores at any time.

    `anchors` [*rank, channel, anchor] are the cores of the frames that had observations, at
    `anchor_times`. `residual` is the solve's true relative residual, and `correction` holds the
    ODE-RNN's parameters if they apply to this record.
    """

    model: Model
    anchor_times: np.ndarray
    anchors: np.ndarray
    residual: float
    correction: Any
    slots: int

    def padded(self, slots: int) -> tuple[np.ndarray, np.ndarray, int]:
        """The arguments of `hermite`, with room for `slots` anchors so that few shapes compile."""
        count = len(self.anchor_times)
        times = window_time(self.model, self.anchor_times, self.anchor_times[0])
        room = [(0, 0)] * (self.anchors.ndim - 1) + [(0, slots - count)]
        return np.pad(times, room[-1], "edge"), np.pad(self.anchors, room), count

    def __call__(self, times: Any) -> jax.Array:
        """The cores [*rank, channel, time]. Outside the anchors' span they hold."""
        anchor_times, anchors, count = self.padded(self.slots)
        inside = np.clip(times, self.anchor_times[0], self.anchor_times[-1])
        queries = window_time(self.model, inside, self.anchor_times[0])
        if self.correction is None:
            return hermite(anchor_times, anchors, queries, count)
        return _corrected(
            network(self.model), self.correction, anchor_times, anchors, queries, count
        )


@partial(jax.jit, static_argnums=0)
def _corrected(module: CorrectedHermite, parameters: Any, *arguments: Any) -> Any:
    return module.apply({"params": parameters}, *arguments)


def infer(model: Model, observations: Observations, times: Any) -> CorePath:
    """The cores behind normalised observations [*sensor, channel, time] at ascending `times`."""
    times, settings = np.asarray(times, np.float64), model.settings
    seen = np.broadcast_to(observations.all_weights() > 0, np.shape(observations.values))
    support = holdouts.support(seen)
    if not support.any():
        raise InputError("There are no observations; give at least one value a positive weight.")
    lined_up = model.lines_up(times)
    mean = model.mean_cores if lined_up else jnp.mean(model.mean_cores, -1, keepdims=True)
    solution = solve_cores(
        paper_prior(settings, model.frame_times if lined_up else times, mean),
        model.factors,
        observations,
        tolerance=settings.inference_tolerance,
        max_iterations=settings.inference_iterations,
    )
    if not np.isfinite(solution.residual):
        raise NumericalError(
            "The core solve is not finite; check the data for huge values, such as an undeclared "
            "fill value, and set them to NaN."
        )
    applies = lined_up if model.follows_time else _same_pace(times, model.frame_times)
    correction = model.correction if applies else None
    anchors = np.asarray(solution.cores)[..., support]
    return CorePath(
        model, times[support], anchors, float(solution.residual), correction, len(times)
    )


def _same_pace(times: np.ndarray, others: np.ndarray) -> bool:
    """Whether frames come as often as in training: the ODE-RNN knows no other spacing."""
    if min(len(times), len(others)) < 2:
        return False
    return bool(np.isclose(np.median(np.diff(times)), np.median(np.diff(others)), 0.25, 0))
