"""Training windows, packed for fast steps.

With fixed sensors the core solve splits into a spatial operator and a matrix in time, so it can be
posed on a few leading time components of the sensors' data in place of the frames. The cores are
then [*rank, 1, component], and `components` [component, channel, time] turns them back into
frames. The components are orthonormal, each lies in one channel, and they diagonalise the prior.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from physftm_jax.basis.factors import Factors, matmul
from physftm_jax.basis.layouts import Grid, Rows, observe
from physftm_jax.basis.observations import Observations, pack_rows
from physftm_jax.inference.path import paper_prior
from physftm_jax.settings import Settings
from physftm_jax.solve.priors import DiagonalPrior, Prior, SmoothPrior


class Target(NamedTuple):
    """`count` values to fit, of which a sum of squares `leftover` lies outside the components."""

    observations: Observations
    leftover: Any
    count: Any

    def squared_error(self, factors: Factors, cores: jax.Array) -> jax.Array:
        error = observe(factors, self.observations.where, cores) - self.observations.values
        return (self.observations.all_weights() * error**2).sum() + self.leftover


class Example(NamedTuple):
    """One window's sensors. `times` count from its first frame; `components` may be None."""

    sensors: Target
    prior: Prior
    components: Any
    times: Any


def expand(array: Any, components: Any) -> Any:
    """[..., 1, component] as [..., channel, time]."""
    if components is None:
        return array
    flat = matmul(array.reshape(-1, len(components)), components.reshape(len(components), -1))
    return flat.reshape(*array.shape[:-2], *components.shape[1:])


def time_components(
    series: np.ndarray, prior: SmoothPrior, error: float
) -> tuple[np.ndarray, np.ndarray]:
    """The components of `series` [sensor, channel, time], and the prior's precision along each.

    A channel gets the fewest components that leave at most a relative `error`.
    """
    _, channels, frames = series.shape
    precision = np.asarray(prior.precision(jax.numpy.eye(frames)), np.float64)
    blocks, weights = [], []
    for channel in range(channels):
        values = series[:, channel].astype(np.float64)
        energies, vectors = np.linalg.eigh(values.T @ values)
        dropped = np.searchsorted(np.cumsum(energies.clip(0)), error**2 * energies.sum(), "right")
        kept = vectors[:, min(dropped, frames - 1) :]
        weight, rotation = np.linalg.eigh(kept.T @ precision @ kept)
        blocks.append(np.eye(channels)[channel][:, None] * (kept @ rotation).T[:, None])
        weights.append(weight)
    return np.concatenate(blocks).astype(series.dtype), np.concatenate(weights).astype(series.dtype)


def _target(observations: Observations, components: Any, scales: np.ndarray) -> Target:
    """`observations` along the components, with channel c's squared errors times `scales[c]`."""
    where, values, weights, _ = observations
    count = np.float32(np.count_nonzero(weights) * (values.size // weights.size))
    if components is None:
        return Target(Observations(where, values, weights, scales[:, None]), np.float32(0), count)
    series = np.moveaxis(values, (-2, -1), (0, 1)).reshape(*components.shape[1:], -1)
    reduced = np.tensordot(components, series, 2)
    missed = np.tensordot(components, reduced, (0, 0)) - series
    leftover = scales @ np.einsum("ctn,ctn->ct", missed, missed).sum(1)
    reduced = np.ascontiguousarray(reduced.T).reshape(*values.shape[:-2], 1, -1)
    along = (components**2).sum(-1) @ scales
    return Target(Observations(where, reduced, weights, along[None]), leftover, count)


def make_example(
    coordinates: Sequence[np.ndarray],
    field: np.ndarray,
    times: np.ndarray,
    sensors: np.ndarray,
    checked: np.ndarray,
    scales: np.ndarray,
    settings: Settings,
    steady: bool,
) -> tuple[Example, Target]:
    """A window's example, and the truth against which its cores are scored.

    Args:
        coordinates: the grid's unit coordinates.
        field: the normalised window [*space, channel, time], NaN where unobserved.
        times: its frames' times.
        sensors: the nodes that the factors learn from, a boolean grid.
        checked: the nodes that are scored.
        scales: the weight of each channel's squared error in the score.
        settings: the settings.
        steady: whether a node that is observed at all is so in every frame and channel.
    """
    dtype = field.dtype
    grid = tuple(np.asarray(each, dtype) for each in coordinates)
    rows = pack_rows(grid, field, sensors)
    if steady:
        seen = checked[..., None, None] & ~np.isnan(field[..., :1, :1])
    else:
        seen = checked[..., None, None] & ~np.isnan(field)
        rows = rows._replace(weights=np.broadcast_to(rows.all_weights(), rows.values.shape))
    truth = Observations(Grid(grid), np.where(seen, field, 0), seen)  # type: ignore[arg-type]

    smooth = paper_prior(settings, times)
    prior: Prior = smooth
    components = None
    # AdamW is not invariant under a rotation of the time axis, so its cores stay frames.
    if steady and settings.compression > 0 and settings.updates != "gradient_only":
        series = rows.values[rows.weights[..., 0, 0] > 0]
        components, weights = time_components(series, smooth, settings.compression)
        prior = DiagonalPrior(weights)
    fitted = _target(rows, components, np.ones(len(scales), dtype))
    fitted = fitted._replace(observations=fitted.observations._replace(frame_weights=None))
    example = Example(fitted, prior, components, (times - times[0]).astype(dtype))
    return example, _target(truth, components, scales.astype(dtype))


def leaf_shapes(tree: Any) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def common_shapes(trees: Iterable[Sequence[tuple[int, ...]]]) -> list[tuple[int, ...]]:
    """For each leaf, the smallest shape that holds it in every one of these `leaf_shapes`."""
    by_leaf = zip(*trees, strict=True)
    return [tuple(map(max, zip(*shapes, strict=True))) for shapes in by_leaf]


def pad_to(tree: Any, shapes: Sequence[tuple[int, ...]]) -> Any:
    """The tree with zeros after each leaf: sensors of no weight, and components that stay zero."""
    leaves, structure = jax.tree.flatten(tree)
    extras = [
        np.subtract(shape, np.shape(leaf)) for leaf, shape in zip(leaves, shapes, strict=True)
    ]
    padded = [
        np.pad(leaf, [(0, n) for n in extra]) if extra.any() else leaf
        for leaf, extra in zip(leaves, extras, strict=True)
    ]
    return jax.tree.unflatten(structure, padded)


def sensor_grid(example: Example) -> np.ndarray:
    """The nodes that have a sensor in any frame or channel, as a boolean grid."""
    where, _, weights, _ = example.sensors.observations
    assert isinstance(where, Rows)
    grid = np.zeros([len(each) for each in where.coordinates], np.bool_)
    *rows, slots = np.nonzero(weights.any((-2, -1)))
    grid[(*rows, np.asarray(where.columns)[(*rows, slots)])] = True
    return grid
