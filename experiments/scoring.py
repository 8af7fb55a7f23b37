"""Scoring a model on the test trajectories, one at a time on each device."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from scipy.interpolate import CubicSpline, make_interp_spline

from peers import Peer
from physftm_jax import (
    CorePath,
    LearnedModel,
    Model,
    NavierStokes,
    decode,
    denormalise,
    devices,
    infer,
    normalise,
    pack_rows,
    reconstruct,
)
from physftm_jax.datasets.simulators import Simulator
from physftm_jax.evaluation.diagnostics import ResidualMetric, flow_errors
from physftm_jax.evaluation.metrics import SUBSETS, Pool, interval_scores, ssim, subset_errors
from physftm_jax.io.sources.gridded import GriddedSource
from physftm_jax.physics.equation import Equation, residuals
from physftm_jax.physics.stencils import GridField, time_derivative


class Case(NamedTuple):
    """A test trajectory, and what the paper's model inferred in `seconds`."""

    truth: jax.Array
    path: CorePath
    seconds: float


def infer_case(
    model: Model, record: GriddedSource, run: int, sensors: np.ndarray, support: np.ndarray
) -> Case:
    truth = record.read(run, np.arange(len(record.times)))
    began = time.perf_counter()
    rows = pack_rows([axis.unit for axis in model.axes], truth, sensors)
    values = np.where(support, normalise(model.channels, rows.values), 0)
    gate = support * (1 if rows.frame_weights is None else rows.frame_weights)
    seen = rows._replace(values=values, frame_weights=gate.astype(values.dtype))
    path = infer(model, seen, record.times)
    seconds = time.perf_counter() - began
    return Case(jax.device_put(truth), path, seconds)


def _pooled(terms: Callable[[int], Iterator[tuple[str, Any, Any]]], runs: int) -> Pool:
    """The pool of each trajectory's named totals and counts."""
    pool = Pool()
    for own in devices.spread(lambda run: jax.device_get(list(terms(run))), runs):
        for term in own:
            pool.add(*term)
    return pool


def field(model: Model, cores: jax.Array) -> np.ndarray:
    return denormalise(model.channels, decode(model.factors, cores, [a.unit for a in model.axes]))


class Rebuilt(NamedTuple):
    """A trajectory's truth, and what `reconstruct` made of it in `seconds`."""

    truth: np.ndarray
    guess: np.ndarray
    std: np.ndarray | None
    attributes: dict[str, Any]
    seconds: float


def rebuild(
    model: LearnedModel | None,
    record: GriddedSource,
    run: int,
    seen: np.ndarray,
    uncertainty: bool = False,
    noise_share: float = 0.0,
    **options: Any,
) -> Rebuilt:
    """From the `seen` part, with noise of this share of each channel's standard deviation."""
    truth, dims = record.read(run, np.arange(len(record.times))), [a.name for a in record.axes]
    gappy, dims = np.where(seen, truth, np.nan), (*dims, record.time_dim)
    if noise_share:
        spread = truth.std((*range(len(record.axes)), -1))[:, None]
        gappy += (
            noise_share * spread * np.random.default_rng(run).standard_normal(truth.shape, "f4")
        )
    data = xr.Dataset(
        {name: (dims, gappy[..., c, :]) for c, name in enumerate(record.variables)},
        {dim: record.dataset[dim].variable for dim in dims},
    )
    began = time.perf_counter()
    rebuilt = reconstruct(data, model, uncertainty=uncertainty, **options)
    seconds = time.perf_counter() - began

    def layer(suffix: str) -> np.ndarray:
        return np.stack([rebuilt[name + suffix].values for name in record.variables], -2)

    return Rebuilt(truth, layer(""), layer("_std") if uncertainty else None, rebuilt.attrs, seconds)


def _guess(
    model: Model | LearnedModel | Peer,
    record: GriddedSource,
    run: int,
    sensors: np.ndarray,
    support: np.ndarray,
) -> tuple[jax.Array, jax.Array, jax.Array | None, float]:
    """A trajectory's truth and reconstruction, the paper's cores, and the seconds taken."""
    if isinstance(model, Peer):
        truth = record.read(run, np.arange(len(record.times)))
        began = time.perf_counter()
        guess = model.rebuild(truth[sensors], sensors, support)
        seconds = time.perf_counter() - began
        return jax.device_put(truth), jax.device_put(guess), None, seconds
    if isinstance(model, LearnedModel):
        truth, guess, *_, seconds = rebuild(model, record, run, sensors[..., None, None] & support)
        return jax.device_put(truth), jax.device_put(guess), None, seconds
    case = infer_case(model, record, run, sensors, support)
    began = time.perf_counter()
    cores = case.path(record.times)
    guess = jax.device_put(field(model, cores))
    return case.truth, guess, cores, case.seconds + time.perf_counter() - began


def score_intervals(
    model: LearnedModel, record: GriddedSource, masks: Sequence[np.ndarray], supports: np.ndarray
) -> dict[str, float]:
    """`interval_scores` of the unobserved values, averaged over the first few trajectories."""

    def one(run: int) -> tuple[float, ...]:
        seen = masks[run][..., None, None] & supports[run]
        truth, guess, std, _, seconds = rebuild(model, record, run, seen, True)
        hidden = np.broadcast_to(~seen, truth.shape)
        errors, bars = (np.where(hidden, each, np.nan)[::3, ::3] for each in (guess - truth, std))
        return *interval_scores(errors, bars), seconds

    scores = list(devices.spread(one, len(supports)))
    names = ("coverage", "wide_over_narrow", "seconds")
    return dict(zip(names, np.mean(scores, 0), strict=True)) | {"trajectories": len(scores)}


def value_range(record: GriddedSource) -> np.ndarray:
    """Each channel's range over the whole split."""
    others = (*range(len(record.shape)), -1)

    def extremes(run: int) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(block.min(others), block.max(others)) for block in record.iterate_blocks(run)]

    ends = np.concatenate(list(devices.spread(extremes, record.trajectory_count)))
    return ends[:, 1].max(0) - ends[:, 0].min(0)


@jax.jit
def grid_residual(
    field: jax.Array, equation: Equation, spacing: Sequence[float], times: jax.Array, forcing: Any
) -> jax.Array:
    """The first residual's mean square on the inner frames, by differences on a periodic grid."""
    channels = jnp.moveaxis(field, -2, 0)
    fields = [GridField(channel[..., 1:-1], spacing) for channel in channels]
    return jnp.mean(residuals(equation, fields, time_derivative(channels, times), forcing)[0] ** 2)


def score(
    model: Model | LearnedModel | Peer,
    record: GriddedSource,
    masks: Sequence[np.ndarray],
    supports: np.ndarray,
    *,
    structure: bool = False,
    simulator: Simulator | None = None,
) -> dict[str, float]:
    """The RMSE on each subset and overall, and a flow's diagnostics on the missing frames.

    `structure` adds SSIM and the equation's residual. That is the decoder's own, or with a
    `simulator` that of its equation on the grid, which any method can be scored by.
    """
    spacing = [axis.extent / axis.size for axis in model.axes]
    flow = record.variables == NavierStokes.channels and not supports.all()
    if structure:
        residual, data_range = None if simulator else ResidualMetric(model), value_range(record)

    def terms(run: int) -> Iterator[tuple[str, Any, Any]]:
        sensors, support = masks[run], supports[run]
        truth, guess, cores, seconds = _guess(model, record, run, sensors, support)
        yield "seconds", seconds, 1
        for name, totals in subset_errors(guess, truth, sensors, support).items():
            yield name, *totals
        if structure:
            yield "ssim", ssim(guess, truth, data_range).mean(), 1
            if simulator:
                forcing = 0.0 if simulator.forcing is None else simulator.forcing[..., None]
                pde = grid_residual(guess, simulator.equation, spacing, record.times, forcing)
            else:
                pde = residual(cores, record.times)
            yield "pde", pde, 1
        if flow:
            errors = jax.device_get(flow_errors(guess[:, :, :2], truth[:, :, :2], spacing))
            yield "divergence", errors.divergence[~support].sum(), (~support).sum()
            yield "vorticity", errors.vorticity[~support].sum(), (~support).sum()
            yield "spectrum", errors.spectrum[~support].mean(), 1

    # A compared method's fits are budgeted by the clock, so they run one after another.
    with devices.alone(jax.local_devices()[:1]) if isinstance(model, Peer) else nullcontext():
        pool = _pooled(terms, record.trajectory_count)
    figures = {name: pool.root(name) for name in SUBSETS} | {"full": pool.root(*SUBSETS)}
    figures |= {name: pool.root(name) for name in ("divergence", "vorticity") if flow}
    means = [name for name in ("spectrum", "ssim", "pde", "seconds") if name in pool.totals]
    return (
        figures
        | {name: pool.mean(name) for name in means}
        | {"trajectories": record.trajectory_count}
    )


def score_interpolants(
    model: Model, record: GriddedSource, masks: Sequence[np.ndarray], support: np.ndarray
) -> dict[str, float]:
    """The RMSE on the withheld frames of each way to interpolate the same anchors."""
    times = record.times[~support]

    def terms(run: int) -> Iterator[tuple[str, Any, Any]]:
        case = infer_case(model, record, run, masks[run], support)
        path, truth = case.path, np.asarray(case.truth)[..., ~support]
        interpolants = {
            "learned": path,
            "hermite": dataclasses.replace(path, correction=None),
            "linear": make_interp_spline(path.anchor_times, path.anchors, k=1, axis=-1),
            "cubic": CubicSpline(path.anchor_times, path.anchors, axis=-1),
        }
        for name, interpolant in interpolants.items():
            error = field(model, interpolant(times)) - truth
            yield name, np.square(error).sum(dtype=np.float64), error.size

    pool = _pooled(terms, record.trajectory_count)
    return {name: pool.root(name) for name in pool.totals} | {
        "trajectories": record.trajectory_count
    }
