"""Scattered observations, alone or with a grid of them: from the sources to a learned prior."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from physftm_jax.api import learn
from physftm_jax.api.adapt import adapt
from physftm_jax.api.driver import Driver
from physftm_jax.api.region import Region
from physftm_jax.api.reporting import Reporter
from physftm_jax.caching import cached_property
from physftm_jax.inference.learned import GridPrior, LearnedModel
from physftm_jax.inference.model import Channel
from physftm_jax.inference.scatter import Scatter, typical_step
from physftm_jax.io.options import Names
from physftm_jax.io.sources.observation_table import ObservationTable
from physftm_jax.io.sources.pairing import find_axes
from physftm_jax.io.sources.points import PointSource
from physftm_jax.settings import PriorSettings
from physftm_jax.training.patches import Patches
from physftm_jax.training.scatter_patches import scatter_patches


@dataclass(frozen=True, eq=False)
class NormalizedObservations:
    """The observations that a region keeps, and the `nodes` of the gridded ones among them."""

    region: Region
    table: ObservationTable
    channels: tuple[Channel, ...]
    nodes: list[np.ndarray] | None

    @classmethod
    def of(
        cls, point_source: PointSource, region: Region, positive: Names, reporter: Reporter
    ) -> "NormalizedObservations":
        table = region.place(point_source.table)
        for note in filter(None, [*table.notes, point_source.domain[1], table.describe()]):
            reporter.note(note)
        nodes = None
        if point_source.grid_axes is not None:
            first = point_source.source.point_datasets[0]
            pairs = enumerate(zip(find_axes(first, region.axes), region.axes, strict=True))
            nodes = [
                region.unit(i, first.read_positions(str(n), a).values.ravel())
                for i, (n, a) in pairs
            ]
            nodes = [np.unique(x.clip(0, 1)) for x in nodes]
        return cls(region, table, region.channels(table, positive), nodes)

    @cached_property
    def scatter(self) -> Scatter:
        return self.region.scatter(self.table, self.channels)

    @cached_property
    def step(self) -> float | None:
        return typical_step(self.scatter, np.array([axis.size for axis in self.region.axes]))

    def patches(self, model: LearnedModel, count: int) -> tuple[Patches, float]:
        grid = GridPrior(model, [axis.unit for axis in model.axes])
        return scatter_patches(grid, self.scatter, count)

    def prior(self, settings: PriorSettings, reporter: Reporter) -> LearnedModel:
        """The model fitted to these observations, or a prior that is learned from them alone."""
        region, clock = self.region, self.table.time_units.partition(" since ")[0]
        if isinstance(region.model, LearnedModel):
            return adapt(region.model, self.patches, self.step, clock, settings)
        domain = region.inside(np.ix_(*(axis.unit for axis in region.axes)))
        start = learn.first_model(region.axes, self.channels, self.step, clock, settings)
        model = learn.learn_scales(
            start, *self.patches(start, learn.PATCHES), Driver(None, reporter)
        )[0]
        return dataclasses.replace(learn.pruned(model), domain=None if domain.all() else domain)
