"""Scattered observations as a gappy grid, which equations and the paper's method can take."""

import math

import numpy as np
import xarray as xr

from physftm_jax.api.plan_scattered import Plan
from physftm_jax.api.scattered import NormalizedObservations
from physftm_jax.api.targets import GridTarget
from physftm_jax.io.cf.coordinates import get_axis_points, snap_to_points
from physftm_jax.io.writers.resolution import AxisSpan

# The most values in a gridded copy of the observations, and in one of its frames if it adds nodes.
_MOST_VALUES, _MOST_ADDED = 2**27, 2**19
NEEDS = (
    "needs a grid to answer on, and observations without errors of their own that lie on its nodes "
    "or at up to a few hundred fixed places"
)


def as_gridded(
    plan: Plan, placed: NormalizedObservations, adding: bool
) -> tuple[xr.Dataset, bool] | None:
    """The observations as gridded data, and whether that added nodes to the output's grid.

    Only with `adding` may it add the observations' own coordinates, so that none of them moves.
    """
    target, table, scatter = plan.target, placed.table, placed.scatter
    if (
        not isinstance(target, GridTarget)
        or scatter.errors.any()
        or min(map(len, target.nodes)) < 2
    ):
        return None
    owns = [*target.nodes, target.times]
    givens = [
        snap_to_points(x, np.unique(own))
        for x, own in zip([*scatter.positions.T, scatter.times], owns, strict=True)
    ]
    lines = list(map(np.union1d, owns, givens))
    frames = np.unique(givens[-1])
    lines[-1] = frames if len(lines[-1]) > len(target.times) else lines[-1]
    shape, channels = tuple(map(len, lines)), len(placed.channels)
    added = shape[:-1] != tuple(map(len, target.nodes))
    if math.prod(shape) * channels > _MOST_VALUES or 2 * len(frames) > len(scatter.times):
        return None
    if added and (not adding or math.prod(shape[:-1]) * channels > _MOST_ADDED):
        return None
    cells = np.ravel_multi_index(tuple(map(np.searchsorted, lines, givens)), shape)
    if len(np.unique(cells)) < len(cells):
        return None

    values = np.full((channels, math.prod(shape)), np.nan, table.dtype)
    values[:, cells] = table.rows.values.T
    names, like, coords = plan.located, plan.points.dataset, {}
    for name, axis, line, nodes in zip(names, plan.region.axes, lines, target.nodes, strict=False):
        attrs = {key: value for key, value in like[name].attrs.items() if key != "bounds"}
        positions = plan.convert_positions(name, axis.origin + axis.extent * line, True)
        # The output's own nodes keep their exact coordinates, which the unit cube rounds.
        positions[np.searchsorted(line, nodes)] = snap_to_points(
            positions[np.searchsorted(line, nodes)], get_axis_points(like, name)
        )
        coords[name] = xr.Variable(name, positions, attrs)
    if table.origin is not None:
        attrs = {"axis": "T"} | {k: v for k, v in like[names[-1]].attrs.items() if k == "units"}
        coords[names[-1]] = AxisSpan(
            names[-1], "t", 0, 0, attrs, origin=table.origin
        ).make_coordinate(lines[-1])
    fields = values.reshape(channels, *shape[: len(coords)])
    pairs = zip(table.variables.items(), fields, strict=True)
    dataset = xr.Dataset(
        {name: (names, each, attrs) for (name, attrs), each in pairs}, coords, plan.attrs
    )
    return dataset.transpose(*(dim for dim in plan.sizes if dim in names), ...), added
