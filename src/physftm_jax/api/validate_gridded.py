"""Holding out parts of a gridded record."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from physftm_jax.api.from_grid import from_grid
from physftm_jax.api.preparation import positive_channels
from physftm_jax.api.reporting import Reporter
from physftm_jax.api.request import Request
from physftm_jax.api.scores import HIDDEN, OURS, USUAL, Score, Trial, score
from physftm_jax.errors import InputError
from physftm_jax.evaluation import interpolation
from physftm_jax.inference import holdouts
from physftm_jax.inference.learned import GridPrior, LearnedModel
from physftm_jax.inference.model import denormalise, inside
from physftm_jax.io import serialization
from physftm_jax.io.normalization.context import STORED_KEY
from physftm_jax.io.sources.counts import count_observations, count_values_per_cell
from physftm_jax.io.sources.domain import DomainMask
from physftm_jax.io.sources.gridded import GriddedSource, open_gridded_source
from physftm_jax.io.sources.matching import locate_grid
from physftm_jax.io.writers.schema import NOISE, STD

_MOST_VALUES = 2**24
# Triangulating is slow, so only some frames are scored once they hold this many observations.
_MOST_TRIANGULATED = 300_000


def gridded_trials(
    request: Request, dataset: xr.Dataset, kinds: list[str], reporter: Reporter
) -> Iterator[Trial]:
    whole, mask = request.open_gridded(dataset), request.mask
    model = request.convert_model(whole)
    if model is None:
        domain = mask.read_on_grid(dataset, whole.axis_names)
        if mask.infers_land:
            # The land is found before any values are held out, which would look like more of it.
            mask = mask.exclude_land(whole, *count_values_per_cell(whole, domain))[0]
            domain = mask.read_on_grid(dataset, whole.axis_names)
    else:
        domain = locate_grid(model, whole, dataset, mask).domain
    request = dataclasses.replace(request, variables=whole.variables, mask=mask)
    record = request.open_gridded(_part(whole, domain))
    field = record.read(0, np.arange(len(record.times)), domain=domain)
    domain = inside(domain, record.shape)
    seen = ~np.isnan(field)
    reporter.note(f"Validating on {record.describe()}, with {seen.sum():,} observations.")

    voids = holdouts.voids(seen, domain)
    for kind in kinds or _like_the_gaps(seen, voids, domain):
        hidden = _hide(kind, record, seen, voids, np.random.default_rng([request.settings.seed, 4]))
        gappy = np.where(hidden, np.nan, field)
        result, blocks = from_grid(
            request, _with_values(record, gappy).drop_attrs(deep=False), None
        )
        rebuilt, usual = result.in_memory(blocks), _climatology(model, record, gappy)
        logarithms = positive_channels(request.positive, record.variables, model)
        yield kind, _score(record, field, gappy, hidden, rebuilt, usual, logarithms), rebuilt.attrs


def _part(record: GriddedSource, domain: np.ndarray | None) -> xr.Dataset:
    """The first run's best observed stretch of frames that fits in memory."""
    frames = count_observations(record, 0, domain).frames
    length = min(
        max(_MOST_VALUES // (math.prod(record.shape) * len(record.variables)), 10), len(frames)
    )
    first = np.convolve(frames, np.ones(length), "valid").argmax()
    picks = {record.trajectory_dim: 0, record.time_dim: record.order[first : first + length]}
    return record.dataset.isel(picks, missing_dims="ignore")


def _with_values(record: GriddedSource, field: np.ndarray) -> xr.Dataset:
    dataset = record.dataset.copy()
    for variable in dataset.variables.values():
        variable.encoding.pop(STORED_KEY, None)
    for channel, name in enumerate(record.variables):
        dataset[name] = dataset[name].copy(
            data=record.arrange(field[..., channel, :], dataset[name].dims)
        )
    return dataset


def _like_the_gaps(seen: np.ndarray, voids: np.ndarray, domain: np.ndarray) -> list[str]:
    support = holdouts.support(seen)
    gaps = ~seen[domain][..., support]
    cloudy = (voids & seen.any(-1, keepdims=True)).sum() > gaps.sum() / 3
    kinds = ["clouds" if cloudy else "sensors"] * bool(seen.any((-2, -1)).sum() > 1)
    return kinds + ["frames"] * bool(not kinds or 2 < support.sum() < len(support))


def _hide(
    kind: str,
    record: GriddedSource,
    seen: np.ndarray,
    voids: np.ndarray,
    random: np.random.Generator,
) -> np.ndarray:
    if kind == "sensors":
        hidden, need = holdouts.sensors(seen, HIDDEN, random), "at least 2 sensors"
    elif kind == "clouds":
        hidden, need = holdouts.clouds(seen, voids, random), "wide gaps to lay over observations"
    else:
        observed = record.times[holdouts.support(seen)]
        gaps = holdouts.gap_lengths(observed, record.times)
        hidden, need = holdouts.frames(seen, random, gaps), "at least 3 observed frames"
    hidden = holdouts.sparing(seen, hidden)
    if not hidden.any():
        raise InputError(f"Holding out {kind} needs {need}; choose another --holdout.")
    return hidden


def _climatology(
    model: serialization.AnyModel | None, record: GriddedSource, gappy: np.ndarray
) -> np.ndarray:
    """The model's mean field if it has one, and else that of the observations that are left."""
    if not isinstance(model, LearnedModel) or not model.maps.mean.any():
        return interpolation.climatology(gappy)
    mean = GridPrior(
        model, locate_grid(model, record, record.dataset, DomainMask()).coordinates
    ).maps.mean
    return np.broadcast_to(denormalise(model.channels, mean[..., None], gappy.dtype), gappy.shape)


def _score(
    record: GriddedSource,
    field: np.ndarray,
    gappy: np.ndarray,
    hidden: np.ndarray,
    rebuilt: xr.Dataset,
    usual: np.ndarray,
    logarithms: Sequence[bool],
) -> list[Score]:
    frames = np.flatnonzero(holdouts.support(hidden))
    frames = frames[:: math.ceil((1 + np.isfinite(gappy[..., frames]).sum()) / _MOST_TRIANGULATED)]
    points = np.stack(np.meshgrid(*(a.unit * a.size for a in record.axes), indexing="ij"), -1)

    def read(name: str) -> np.ndarray:
        order = [axis.name for axis in record.axes]
        part = open_gridded_source(rebuilt, [name])
        turn = [[axis.name for axis in part.axes].index(each) for each in order]
        return part.read(0, np.arange(len(record.times)))[..., 0, :].transpose(*turn, len(turn))

    rows = []
    for channel, name in enumerate(record.variables):
        known, wanted = gappy[..., channel, :], hidden[..., channel, :]
        if not wanted[..., frames].any():
            continue

        def at_hidden(array: np.ndarray, wanted: np.ndarray = wanted) -> np.ndarray:
            return np.concatenate([array[..., t][wanted[..., t]] for t in frames], dtype=np.float64)

        truth = at_hidden(field[..., channel, :])
        guesses = {
            OURS: at_hidden(read(name)),
            USUAL: at_hidden(usual[..., channel, :]),
            "linear in space": np.concatenate(
                [interpolation.in_space(known[..., t], points, wanted[..., t]) for t in frames]
            ),
            "linear in time": at_hidden(interpolation.in_time(known, record.times)),
        }
        bars = at_hidden(read(name + STD)) if name + STD in rebuilt else None
        noise = None if bars is None else rebuilt[name + STD].attrs[NOISE]
        rows += score(name, truth, guesses, bars, noise, logarithms[channel])
    return rows
