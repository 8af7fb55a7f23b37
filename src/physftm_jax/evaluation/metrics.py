"""Errors of one trajectory [*space, channel, time], as totals that pool over trajectories."""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.inference.spread import Z95

SUBSETS = ("s_sup", "off_sup", "s_miss", "off_miss")
_SSIM_WINDOW = 11


@dataclass
class Pool:
    """Running means by name. Each `add` brings a total, and the count of what it sums."""

    totals: dict[str, np.ndarray] = field(default_factory=dict)

    def add(self, name: str, total: object, count: object) -> None:
        self.totals[name] = self.totals.get(name, 0) + np.array([total, count], np.float64)

    def mean(self, *names: str) -> float:
        """The mean over these names together, or NaN if they are empty."""
        total, count = np.sum([self.totals[name] for name in names], 0)
        return float(total / count) if count else float("nan")

    def root(self, *names: str) -> float:
        return self.mean(*names) ** 0.5


@jax.jit
def subset_errors(
    guess: jax.Array, truth: jax.Array, sensors: jax.Array, support: jax.Array
) -> dict[str, tuple[jax.Array, jax.Array]]:
    """The sum of squared errors, and their count, on each of the four `SUBSETS`.

    These cross the sensors [*space] and the other nodes with the `support` frames [time] and the
    missing ones. Cells where the truth is NaN are left out.
    """
    known = ~jnp.isnan(truth)
    squares = jnp.where(known, guess - truth, 0) ** 2
    nodes = tuple(range(truth.ndim - 2))
    result = {}
    for place, chosen in (("s", sensors), ("off", ~sensors)):
        total, count = (
            jnp.where(chosen[..., None, None], each, 0).sum(nodes).sum(0)
            for each in (squares, known)
        )
        for when, frames in (("sup", support), ("miss", ~support)):
            result[f"{place}_{when}"] = (total * frames).sum(), (count * frames).sum()
    return result


@jax.jit
def ssim(guess: jax.Array, truth: jax.Array, data_range: jax.Array) -> jax.Array:
    """The structural similarity [channel, time], with `data_range` [channel].

    It is the mean over all uniform windows of 11 points a side that lie inside the grid.
    """
    pair = jnp.moveaxis(jnp.stack([guess, truth]), -1, 0)
    return jax.lax.map(partial(_frame_ssim, data_range), pair).T


def _frame_ssim(data_range: jax.Array, pair: jax.Array) -> jax.Array:
    pair = jnp.moveaxis(pair / data_range, -1, 1)
    space = range(2, pair.ndim)
    # Variances are taken about the frame's mean, since float32 would lose them under an offset.
    centre = pair[1].mean(tuple(axis - 1 for axis in space), keepdims=True)
    a, b = pair - centre
    means = jnp.stack([a, b, a * a + b * b, a * b])
    for axis in space:
        size = min(_SSIM_WINDOW, means.shape[axis])
        length = means.shape[axis] - size + 1
        shifted = [jax.lax.slice_in_dim(means, n, n + length, axis=axis) for n in range(size)]
        means = jax.lax.optimization_barrier(sum(shifted[1:], shifted[0]) / size)
    a, b, squares, product = means
    spread, covariance = squares - a * a - b * b, product - a * b
    a, b = a + centre, b + centre
    brightness = (2 * a * b + 0.01**2) / (a * a + b * b + 0.01**2)
    structure = (2 * covariance + 0.03**2) / (spread + 0.03**2)
    return (brightness * structure).mean(tuple(range(1, a.ndim)))


def interval_scores(errors: np.ndarray, stds: np.ndarray) -> tuple[float, float]:
    """The coverage of 95% intervals, and the RMSE under the widest quarter over the narrowest's.

    Both arrays are [..., channel, time], with NaN where a value is not scored. The ratio is taken
    for each channel, and averaged.
    """
    scored, ratios = ~np.isnan(errors), []
    for error, std, kept in zip(
        *(np.moveaxis(a, -2, 0) for a in (errors, stds, scored)), strict=True
    ):
        narrow, *_, wide = np.array_split(error[kept][np.argsort(std[kept])].astype(np.float64), 4)
        ratios.append(np.sqrt(np.mean(wide**2) / np.mean(narrow**2)))
    return float(np.mean(np.abs(errors[scored]) <= Z95 * stds[scored])), float(np.mean(ratios))
