"""Posing scattered observations to the core solve. Each reads the nodes and frames around it."""

import numpy as np

from physftm_jax.basis.taps import Taps, lagrange, tap_matrix
from physftm_jax.inference.blended import BlendedRows, term_variances
from physftm_jax.inference.learned import GridPrior
from physftm_jax.inference.mesh import missed_shares
from physftm_jax.inference.posterior import Posterior, check_values, solve_rows
from physftm_jax.inference.rows import Room, coarse_order, step_spacings
from physftm_jax.inference.scatter import Scatter, step_length


def in_space_and_time(grid: GridPrior, scatter: Scatter) -> tuple[np.ndarray, np.ndarray, float]:
    """The rows as points in which to find neighbours, their periods, and a step's length there."""
    points, steps = grid.scaled(scatter.positions), scatter.times / (grid.model.time_step or 1)
    length = step_length(points, steps, grid.periods)
    return np.c_[points, length * steps], np.append(grid.periods, 0), length


def read_at(
    grid: GridPrior, field: np.ndarray, frames: np.ndarray, positions: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """The values [point, channel] of a field [*node, channel, frame] at points within `frames`."""
    matrix = tap_matrix([*grid.taps(positions), lagrange(frames, times, 2)]).tocsr()
    return matrix @ field.swapaxes(-1, -2).reshape(-1, field.shape[-2])


def condition_scatter(
    grid: GridPrior,
    scatter: Scatter,
    frames: np.ndarray,
    *,
    room: Room | None = None,
    tolerance: float = 2e-3,
) -> Posterior:
    """The posterior given these observations, with cores at the times `frames`, which span them."""
    check_values(scatter.values)
    points, periods, spacing = in_space_and_time(grid, scatter)
    step = np.array([grid.model.time_step or 1.0])
    changes = 1 - grid.model.in_time(step, 0 * step, False).ravel()
    points[:, -1] *= step_spacings(grid, spacing, changes)
    (rows, channels), model = np.nonzero(~np.isnan(scatter.values)), grid.model
    positions, times = scatter.positions[rows], scatter.times[rows]

    sites, mean = grid.sites_between(positions, channels)
    variances = term_variances(grid, sites, room)
    space, time = grid.taps(positions), lagrange(frames, times, 2)
    # What lies between the nodes and frames is noise to this solve.
    missed = (missed_shares(grid, space, time) * variances).sum(0)
    errors = (scatter.errors[rows, channels] + missed).astype(variances.dtype)
    one = np.ones((len(rows), 1))
    own = Taps(channels[:, None], one, 0 * one, len(model.channels))
    posed = BlendedRows(
        grid=grid,
        sites=np.arange(len(rows)),
        frames=time.nodes[:, 0],
        values=(scatter.values[rows, channels] - mean)[:, None],
        rotation=np.eye(len(frames)),
        time=model.in_time(frames, frames, False),
        points=points[rows],
        periods=periods,
        order=coarse_order(points[rows], rows),
        table=sites._replace(errors=errors),
        steps=times / (model.time_step or 1),
        matrix=tap_matrix([*space, own, time]),
        variances=variances,
    )
    return solve_rows(posed, frames, False, room, tolerance)
