"""Holding out some of the scattered observations."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from physftm_jax.api import learn
from physftm_jax.api.equations import Statement
from physftm_jax.api.from_points import as_constraint, fill
from physftm_jax.api.region import choose_region
from physftm_jax.api.reporting import Reporter
from physftm_jax.api.request import Request
from physftm_jax.api.scattered import NormalizedObservations
from physftm_jax.api.scores import HIDDEN, OURS, USUAL, Trial, score
from physftm_jax.api.targets import PointTarget
from physftm_jax.errors import InputError
from physftm_jax.inference.learned import GridPrior
from physftm_jax.inference.model import Model
from physftm_jax.inference.scatter import labels
from physftm_jax.inference.scatter_spread import ScatterSpread, hide
from physftm_jax.io.csv.reader import ROW_DIM
from physftm_jax.io.writers.points import PointWriter
from physftm_jax.io.writers.schema import NOISE, STD, OutputVariable
from physftm_jax.solve.neighbours import nearest

_PROBES = 2000


def scattered_trials(request: Request, kinds: list[str], reporter: Reporter) -> Iterator[Trial]:
    point_source, settings = request.open_points(), request.settings
    placed = NormalizedObservations.of(
        point_source, choose_region(point_source), request.positive, reporter
    )
    axes, names, scatter = placed.region.axes, list(placed.table.variables), placed.scatter
    positive = [channel.logarithm for channel in placed.channels]
    statement = request.asked.statement(request.model, axes, names, any(positive))
    statement = as_constraint(request, statement)
    if isinstance(request.model, Model) or "clouds" in kinds:
        raise InputError("Clouds and the paper's method are validated on gridded data alone.")

    plain = learn.first_model(axes, placed.channels, placed.step, "", settings)
    spread = ScatterSpread(GridPrior(plain, [axis.unit for axis in axes]), scatter)
    for kind in kinds or ["sensors" if np.ptp(scatter.positions, axis=0).any() else "frames"]:
        hidden = hide(_groups(kind, spread), HIDDEN, settings.seed)
        if not hidden.any():
            raise InputError(f"There are too few {kind} to hold any out; choose another --holdout.")
        rest = dataclasses.replace(placed, table=placed.table.filter_rows(~hidden, "held out"))
        rest.table.check_observed()
        rebuilt = _rebuild(
            request, rest, scatter.positions[hidden], scatter.times[hidden], statement
        )
        points, places = spread.points(scatter.positions, scatter.times), labels(scatter.positions)
        rows, scores = placed.table.rows, []
        for channel, name in enumerate(names):
            values, seen = rows.values[:, channel], ~np.isnan(rows.values[:, channel])
            known, wanted = seen & ~hidden, seen & hidden
            if not wanted.any():
                continue
            means = pd.Series(values[known]).groupby(places[known]).mean().reindex(places[wanted])
            closest = nearest(points[known], points[wanted], 1, np.append(spread.grid.periods, 0))
            guesses = {
                OURS: rebuilt[name].values[seen[hidden]],
                USUAL: means.fillna(values[known].mean()).to_numpy(),
                "nearest": values[known][closest[:, 0]],
            }
            bars = np.sqrt(
                rebuilt[name + STD].values[seen[hidden]] ** 2 + rows.errors[wanted, channel]
            )
            noise = rebuilt[name + STD].attrs[NOISE]
            scores += score(name, values[wanted], guesses, bars, noise, positive[channel])
        yield kind, scores, rebuilt.attrs


def _groups(kind: str, spread: ScatterSpread) -> np.ndarray:
    """Stretches of time, or what leaves gaps like those in a map of the whole region."""
    scatter, random = spread.scatter, np.random.default_rng(0)
    if kind == "frames":
        return labels(np.floor(scatter.times / (spread.grid.model.time_step or 1) + 1e-6)[:, None])
    low, high = scatter.positions.min(0), scatter.positions.max(0)
    positions = random.uniform(low, high, (_PROBES, len(low)))
    return spread.groups(positions, random.choice(scatter.times, _PROBES))


def _rebuild(
    request: Request,
    placed: NormalizedObservations,
    positions: np.ndarray,
    times: np.ndarray,
    statement: Statement | None,
) -> xr.Dataset:
    own = dict.fromkeys(
        placed.table.variables, OutputVariable({ROW_DIM: len(times)}, np.dtype(float), {})
    )
    result = request.prepare(
        PointWriter(coordinate_template=xr.Dataset(), input_dataset=xr.Dataset(), point_fields=own)
    )
    result, blocks = fill(
        request, placed, PointTarget(placed.region, positions, times), result, statement
    )
    return result.in_memory(blocks)
