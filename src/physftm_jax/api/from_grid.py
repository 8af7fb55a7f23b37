"""Reconstructing from gridded data."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

import numpy as np
import xarray as xr

from physftm_jax import devices
from physftm_jax.api import learn, preparation
from physftm_jax.api.adapt import adapt
from physftm_jax.api.driver import Driver
from physftm_jax.api.fill_default import DefaultFiller, check_size
from physftm_jax.api.fill_guided import GuidedFiller
from physftm_jax.api.fill_paper import PaperFiller
from physftm_jax.api.reporting import Reporter
from physftm_jax.api.request import Request
from physftm_jax.api.sampling import Reader
from physftm_jax.api.settle import settle
from physftm_jax.inference.learned import LearnedModel
from physftm_jax.inference.model import Model
from physftm_jax.io.sources.counts import ObservationCounts, count_observations
from physftm_jax.io.sources.gridded import GriddedSource
from physftm_jax.io.sources.matching import locate_grid
from physftm_jax.io.sources.observation_table import describe_dropped
from physftm_jax.io.sources.representation import check_resolution
from physftm_jax.io.writers.gridded import GridWriter, plan_grid_output
from physftm_jax.io.writers.output_grid import apply_resolution
from physftm_jax.io.writers.resolution import Resolution
from physftm_jax.io.writers.schema import OutputBlock


def from_grid(
    request: Request,
    dataset: xr.Dataset,
    grid: xr.Dataset | None,
    resolution: Resolution | None = None,
) -> tuple[GridWriter, Iterator[OutputBlock]]:
    """The result's layout, and its blocks, which are solved as they are taken."""
    reporter, record = request.reporter, request.open_gridded(dataset)
    model = request.convert_model(record)
    check_resolution(record, resolution)
    positive = preparation.positive_channels(request.positive, record.variables, model)
    statement = request.asked.statement(model, record.axes, record.variables, any(positive))
    grid = apply_resolution(record, grid, resolution)
    result = request.prepare(plan_grid_output(record, grid))
    if not isinstance(model, Model):
        devices.on_first(lambda: check_size(record, result.space, request.settings))
    model, mask = model or _learn_from(record, request), request.mask
    source = locate_grid(model, record, dataset, mask)
    sink = source if grid is None else locate_grid(model, record, result.space, mask)
    coverage: list[ObservationCounts] = devices.merged(
        [
            count_observations(record, run, source.domain) if devices.owns(run) else None
            for run in range(record.trajectory_count)
        ]
    )
    used, dropped = (
        sum(each.used for each in coverage),
        sum((c.dropped for c in coverage), Counter()),
    )
    reporter.note(
        f"Read {record.describe()}, using {used:,} observations{describe_dropped(dropped)}."
    )
    if isinstance(model, Model):
        return result, PaperFiller(model, result, source, sink, reporter).blocks(coverage)

    reader = Reader(record, model.channels, source.domain)
    sample = reader.sampler(np.array([each.frames for each in coverage]), source.coordinates)
    if request.model is not None:
        model = adapt(model, sample, reader.step, record.time_units, request.settings)
    stepped = statement if statement and statement.law.definition.evolving else None
    model, result = settle(model, result, None if stepped else statement, sample, reporter)
    relay = _Relay(reporter)
    shared = model, result, source, sink, coverage, request.keep_observed, relay
    filler = GuidedFiller(*shared, stepped) if stepped else DefaultFiller(*shared)
    result.coordinate_template.attrs |= filler.attributes
    return result, relay.after(filler.blocks())


class _Relay(Reporter):
    """Keeps what other processes note about their runs, for process 0 to say at the end."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._kept = reporter, list[str]()
        self._note = self._kept.append if devices.process() else reporter.note

    def note(self, text: str) -> None:
        self._note(text)

    def advance(self, stage: str, done: int, total: int, **figures: float) -> None:
        self._reporter.advance(stage, done, total, **figures)

    def after(self, blocks: Iterator[OutputBlock]) -> Iterator[OutputBlock]:
        yield from blocks
        for text in dict.fromkeys(chain(*devices.gather(self._kept))):
            self._reporter.note(text)


def _learn_from(record: GriddedSource, request: Request) -> LearnedModel:
    reporter = request.reporter
    found, domain = preparation.survey_domain(
        record, request.mask, reporter, None, request.positive
    )
    reader = Reader(record, preparation.read_channels(record, found), domain)
    return learn.Learner(reader, found, request.settings, Driver(None, reporter)).scales()
