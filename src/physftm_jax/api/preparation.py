"""From a record to training examples: windows, sensors and normalisation."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax import devices
from physftm_jax.api.reporting import Reporter
from physftm_jax.basis.axes import Axis
from physftm_jax.errors import InputError
from physftm_jax.inference.model import BaseModel, Channel, inside, normalise
from physftm_jax.io.cf.coordinates import get_unique_coordinates
from physftm_jax.io.cf.names import find_name
from physftm_jax.io.disk_backed_list import DiskBackedList
from physftm_jax.io.options import parse_names
from physftm_jax.io.sources.domain import DomainMask
from physftm_jax.io.sources.gridded import GriddedSource
from physftm_jax.io.sources.static_fields import (
    StaticField,
    find_static_field,
    read_complete_field,
)
from physftm_jax.settings import Settings
from physftm_jax.training.examples import common_shapes, leaf_shapes, make_example, pad_to
from physftm_jax.training.survey import Survey, is_steady, join, survey

_WINDOW = 32
_LONGEST_TRAJECTORY = 256
# Factors overfit a handful of sensor masks, so few windows are overlapped or repeated up to this.
_FEWEST_EXAMPLES = 32
_HELD_OUT = 0.1


def read_forcing(
    forcing: StaticField | None, record: GriddedSource, domain: np.ndarray | None
) -> np.ndarray | None:
    if forcing is None:
        return None
    dataset, names = record.dataset, [axis.name for axis in record.axes]
    return read_complete_field(
        find_static_field(forcing, dataset), dataset, names, inside(domain, record.shape)
    )


def survey_domain(
    record: GriddedSource,
    mask: DomainMask,
    reporter: Reporter,
    sensors: Sequence[np.ndarray] | None = None,
    positive: Any = None,
) -> tuple[Survey, np.ndarray | None]:
    """Return the survey of `record`, and the domain: that of `mask`, without any implied land."""
    domain = mask.read_on_grid(record.dataset, record.axis_names)
    statistics = survey_record(record, domain, reporter, sensors, positive)
    mask, note = mask.exclude_land(record, statistics.counts, int(statistics.support.sum()))
    if note:
        reporter.note(note)
    return statistics, mask.read_on_grid(record.dataset, record.axis_names)


def survey_training(
    record: GriddedSource,
    mask: DomainMask,
    reporter: Reporter,
    sensors: Sequence[np.ndarray] | None = None,
    positive: Any = None,
) -> tuple[Survey, np.ndarray | None]:
    """Return `survey_domain`, and report what was read."""
    statistics, domain = survey_domain(record, mask, reporter, sensors, positive)
    reporter.note(f"Read {record.describe()}, with {int(statistics.size.sum()):,} values.")
    return statistics, domain


def survey_record(
    record: GriddedSource,
    domain: np.ndarray | None,
    reporter: Reporter,
    sensors: Sequence[np.ndarray] | None = None,
    positive: Any = None,
) -> Survey:
    logarithms, counts = positive_channels(positive, record.variables), np.zeros((), np.int64)
    parts: list[Survey | None] = [None] * record.trajectory_count
    for run in range(record.trajectory_count):
        if devices.owns(run):
            used = domain if sensors is None else sensors[run] & inside(domain, record.shape)
            part = survey(record.iterate_blocks(run, domain=used), logarithms)
            # One grid of counts serves all runs, so that memory does not grow with them.
            counts, parts[run] = counts + part.counts, part._replace(counts=np.zeros((), np.int64))
        if record.trajectory_count > 1:
            reporter.advance("Reading", run + 1, record.trajectory_count)
    found = join(devices.merged(parts))._replace(counts=reduce(np.add, devices.gather(counts)))
    for name, size, std in zip(record.variables, found.size, found.std, strict=True):
        if not size:
            raise InputError(
                f"{name} has no observations{' above 0' * any(found.logarithms)}"
                f"{'' if domain is None else ' inside the mask'}; "
                "give values that are not NaN, or choose others with --variables."
            )
        if not np.isfinite(std):
            raise InputError(f"{name} has values too large to square; set fill values to NaN.")
    return found


def positive_channels(
    positive: Any, variables: Sequence[str], model: BaseModel | None = None
) -> list[bool]:
    """Whether each variable is among the `positive` ones. A model has its own."""
    asked = {name: find_name(name, variables) for name in parse_names(positive)}
    for name, found in asked.items():
        if found is None:
            raise InputError(f"--positive names {name}; choose among {', '.join(variables)}.")
        if model is not None and not model.channels[variables.index(found)].logarithm:
            raise InputError(
                f"The model does not keep {name} positive; give --positive to `train`."
            )
    if model is not None:
        return [channel.logarithm for channel in model.channels]
    return [name in asked.values() for name in variables]


def read_channels(record: GriddedSource, found: Survey) -> tuple[Channel, ...]:
    units = {name: record.get_units(name) for name in record.variables}
    return make_channels(units, found, record.axes, record.dtype)


def make_channels(
    units: Mapping[str, str], found: Survey, axes: Sequence[Axis], dtype: np.dtype
) -> tuple[Channel, ...]:
    mean, std, logarithms = found.mean, found.std, found.logarithms or [False] * len(units)
    if not found.size.all():
        raise InputError("A variable has no value above 0; leave it out of --positive.")
    if any(axis.boundary == "zero" for axis in axes):
        if any(logarithms):
            raise InputError("A positive field cannot be zero; drop --positive or --zero_boundary.")
        # The factors vanish on such a boundary, so a mean taken out here could not be undone there.
        mean, std = np.zeros_like(mean), np.hypot(mean, std)
    # A constant channel has no spread to divide by, so its own size stands in.
    flat = std <= np.finfo(dtype).eps * np.abs(mean)
    std = np.where(flat, np.where(mean == 0, 1, np.abs(mean)), std)
    return tuple(
        Channel(*named, float(centre), float(spread), logarithm)
        for named, centre, spread, logarithm in zip(
            units.items(), mean, std, logarithms, strict=True
        )
    )


def window_length(record: GriddedSource, settings: Settings) -> int:
    frames = len(record.times)
    whole = record.trajectory_count > 1 and frames <= _LONGEST_TRAJECTORY
    return min(settings.window or (frames if whole else _WINDOW), frames)


@dataclass(frozen=True)
class Packed:
    """A record's examples, padded to one shape, with their truths and a checksum of both.

    `origins` [example, 2] has each one's trajectory and first frame. The shelves have None for
    the trajectories of other processes.
    """

    examples: DiskBackedList
    truths: DiskBackedList
    origins: np.ndarray
    steady: bool
    checksum: int

    def split(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Examples to learn from, and the last tenth to judge by. They share no frame."""
        runs, firsts = self.origins.T
        run, first = self.origins[-math.ceil(_HELD_OUT * len(runs))]
        if runs.min() < runs.max():
            return np.flatnonzero(runs < run), np.flatnonzero(runs >= run)
        return np.flatnonzero(firsts + length <= first), np.flatnonzero(firsts >= first)


@dataclass(frozen=True)
class Packer:
    """Cuts records into windows of `length` frames and packs each one."""

    channels: Sequence[Channel]
    domain: np.ndarray | None
    length: int
    settings: Settings
    reporter: Reporter

    def pack(
        self,
        record: GriddedSource,
        sensors: Iterable[np.ndarray] | None,
        complete: bool,
        fewest: int = _FEWEST_EXAMPLES,
    ) -> Packed:
        """`sensors` has a boolean grid for each trajectory; without it each window draws one."""
        masks = None if sensors is None else check_sensors(record, sensors)
        spare = len(record.times) - self.length
        count = math.ceil(len(record.times) / self.length)
        count = count if masks else max(count, math.ceil(fewest / record.trajectory_count))
        starts = np.linspace(0, spare, count).round().astype(int)
        windows = [
            (run, s + np.arange(self.length))
            for run in range(record.trajectory_count)
            for s in starts
        ]
        own = [number for number, (run, _) in enumerate(windows) if devices.owns(run)]
        steady = complete or all(is_steady(self._read(record, *windows[n])) for n in own)
        steady = all(devices.gather(steady))

        scales = (np.array([c.std for c in self.channels]) / max(c.std for c in self.channels)) ** 2
        coordinates = [axis.unit for axis in record.axes]
        examples, truths = (
            DiskBackedList([None] * len(windows)),
            DiskBackedList([None] * len(windows)),
        )
        checksums: list[int | None] = [None] * len(windows)
        for done, number in enumerate(own, 1):
            run, frames = windows[number]
            field = normalise(self.channels, self._read(record, run, frames))
            random = np.random.default_rng([self.settings.seed, 0, number])
            chosen, checked = self._split(field, masks[run] if masks else None, random)
            if chosen.any():
                times, checksum = record.times[frames], 0
                examples[number], truths[number] = make_example(
                    coordinates, field, times, chosen, checked, scales, self.settings, steady
                )
                for array in (np.moveaxis(field, (-2, -1), (0, 1)), times, chosen):
                    checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
                checksums[number] = checksum
            self.reporter.advance("Packing", done, len(own))
        checksums = devices.merged(checksums)
        kept = [number for number, each in enumerate(checksums) if each is not None]
        if not kept:
            raise InputError(
                "No sensor has an observation; place the sensors where there are data."
            )
        for shelf in (examples, truths):
            shelf.keep(kept)
            own_shapes = common_shapes(leaf_shapes(item) for _, item in devices.held(shelf))
            shapes = common_shapes(filter(None, devices.gather(own_shapes)))
            for index, item in devices.held(shelf):
                shelf[index] = pad_to(item, shapes)
        origins = np.array([(windows[number][0], windows[number][1][0]) for number in kept])
        return Packed(examples, truths, origins, steady, zlib.crc32(repr(checksums).encode()))

    def _read(self, record: GriddedSource, run: int, frames: np.ndarray) -> np.ndarray:
        return record.read(run, frames, domain=self.domain)

    def _split(
        self, field: np.ndarray, sensors: np.ndarray | None, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The nodes to learn from, and those to score: all of a dense field, else the held-out."""
        share = 1 - np.isnan(field).mean((-2, -1))
        available = share > 0
        density = share.sum() / (share.size if self.domain is None else self.domain.sum())
        dense = density > 0.999
        if sensors is None:
            ratio = self.settings.sensor_ratio
            chance = ratio if dense else min(ratio / max(density, 1e-12), 1 - _HELD_OUT)
            draw = np.where(available, random.random(share.shape), np.inf)
            sensors = (draw < chance) | (draw == draw.min())
        held_out = available & ~sensors
        return sensors & available, available if dense or not held_out.any() else held_out


def check_sensors(record: GriddedSource, sensors: Iterable[np.ndarray]) -> list[np.ndarray]:
    """The grids, which are laid out as the data are stored, on the record's axes."""
    names = [axis.name for axis in record.axes]
    sizes = {
        dim: size for dim, size in record.dataset[record.variables[0]].sizes.items() if dim in names
    }
    masks, shape = [np.asarray(mask, bool) for mask in sensors], tuple(sizes.values())
    if len(masks) != record.trajectory_count or any(mask.shape != shape for mask in masks):
        raise InputError(
            f"The sensors do not fit the data; give {record.trajectory_count} boolean grids "
            f"of shape {shape}, one for each trajectory."
        )
    firsts = {
        name: np.unique(get_unique_coordinates(record.dataset, name)[1], return_index=True)[1]
        for name in names
    }
    return [xr.Variable(list(sizes), mask).isel(firsts).transpose(*names).values for mask in masks]
