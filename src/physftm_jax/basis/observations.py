"""Measured values with their layout and weights, and ways to build them from gappy grids."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.basis.layouts import Grid, Layout, Rows


class Observations(NamedTuple):
    """The data term Σ weights · frame_weights · (observe(cores) − values)².

    A weight is one over the noise variance, and zero where nothing was measured; a value may be
    NaN only there. `weights` broadcasts against `values`. Fixed sensors solve fastest with weights
    of shape [*sensor, 1, 1], and their missing frames or channels in `frame_weights`, which
    broadcasts against [channel, time].
    """

    where: Layout
    values: Any
    weights: Any = 1.0
    frame_weights: Any = None

    def all_weights(self) -> Any:
        return self.weights if self.frame_weights is None else self.weights * self.frame_weights


def on_grid(coordinates: Sequence[jax.Array], field: jax.Array) -> Observations:
    """Observations of a field [*space, channel, time] in which NaN is unobserved. Traceable."""
    return Observations(Grid(tuple(coordinates)), field, (~jnp.isnan(field)).astype(field.dtype))


def row_columns(sensors: np.ndarray, width: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The `Rows.columns` of a boolean grid, and which of them are sensors and not padding.

    The default width is the fullest row's, rounded up so that similar masks share compiled code.
    """
    if width is None:
        width = -(-max(int(sensors.sum(-1).max()), 1) // 8) * 8
    columns = np.argsort(~sensors, axis=-1, kind="stable")[..., :width].astype(np.int32)
    return columns, np.take_along_axis(sensors, columns, -1)


def take_rows(field: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A field [*space, ...] at `columns`, as [*row, width, ...]."""
    rows = np.indices(columns.shape, sparse=True)[:-1]
    return field[(*rows, columns)]


def pack_rows(
    coordinates: Sequence[Any],
    field: np.ndarray,
    sensors: np.ndarray | None = None,
    width: int | None = None,
) -> Observations:
    """Like `on_grid`, but keeps only the nodes that are observed, which solves faster.

    `sensors` [*space] limits the nodes that are used. It runs in NumPy, outside `jit`, because the
    shapes depend on the gaps.
    """
    field = np.asarray(field)
    if sensors is None:
        sensors = ~np.isnan(field).all((-2, -1))
    columns, real = row_columns(sensors, width)
    values = take_rows(field, columns)
    seen = real[..., None, None] & ~np.isnan(values)
    where = Rows(tuple(coordinates), columns)  # type: ignore[arg-type]
    values = np.where(seen, values, 0)
    nodes, frames = seen.any((-2, -1), keepdims=True), seen.any(tuple(range(columns.ndim)))
    if nodes.sum() * frames.sum() == np.count_nonzero(seen):
        return Observations(where, values, nodes.astype(values.dtype), frames.astype(values.dtype))
    return Observations(where, values, seen.astype(values.dtype))
