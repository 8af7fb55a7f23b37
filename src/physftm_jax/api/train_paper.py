"""Training by the paper's method: the checks, the packing, and its two stages."""

import dataclasses
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from physftm_jax import devices
from physftm_jax.api import physics, preparation, stages
from physftm_jax.api.driver import Driver
from physftm_jax.api.reporting import QUIET, Reporter
from physftm_jax.basis.factors import Factor, init_factors
from physftm_jax.errors import InputError
from physftm_jax.inference.model import Model
from physftm_jax.io.options import Names
from physftm_jax.io.sources.domain import DomainMask
from physftm_jax.io.sources.gridded import GriddedSource
from physftm_jax.io.sources.matching import convert_channel
from physftm_jax.io.sources.static_fields import StaticField
from physftm_jax.physics.laws import Law
from physftm_jax.settings import Settings
from physftm_jax.training.epochs import SpatialStage
from physftm_jax.training.spatial import make_constants


@dataclass(frozen=True)
class Job:
    """A training run that is ready to start."""

    record: GriddedSource
    packer: preparation.Packer
    packed: preparation.Packed
    factors: tuple[Factor, ...]
    stage: SpatialStage
    law: Law | None
    forcing: np.ndarray | None

    def pack_validation(self, record: GriddedSource, sensors: Any) -> preparation.Packed:
        if record.axes != self.record.axes or len(record.times) < self.packer.length:
            raise InputError(
                "The validation data do not fit the training data; give the same grid, and at "
                f"least {self.packer.length} frames."
            )
        channels = [convert_channel(c, c.name, record) for c in self.packer.channels]
        return dataclasses.replace(self.packer, channels=channels).pack(
            record, sensors, complete=False, fewest=1
        )

    def fingerprint(self, validation: preparation.Packed | None) -> list[Any]:
        """Changes whenever the data that are learned from do."""
        forcing = b"" if self.forcing is None else self.forcing.tobytes()
        others = zlib.crc32(repr((self.record.axes, self.packer.channels)).encode() + forcing)
        return [self.packed.checksum, validation and validation.checksum, others]

    def run(self, validation: preparation.Packed | None, driver: Driver) -> Model:
        record, packer = self.record, self.packer
        factors, mean_cores = stages.fit_factors(self.stage, self.factors, driver)
        whole = record.trajectory_count > 1 and packer.length == len(record.times)
        model = Model(
            axes=record.axes,
            channels=tuple(packer.channels),
            factors=factors,
            mean_cores=mean_cores if whole else mean_cores.mean(-1, keepdims=True),
            frame_times=record.times[: packer.length],
            settings=packer.settings,
            domain=packer.domain,
            law=self.law,
            forcing=self.forcing,
        )
        return stages.fit_correction(model, self.packed, self.stage.best_cores, validation, driver)


def prepare(
    record: GriddedSource,
    settings: Settings,
    mask: DomainMask | None = None,
    law: Law | None = None,
    forcing: StaticField | None = None,
    sensors: Iterable[np.ndarray] | None = None,
    reporter: Reporter = QUIET,
    positive: Names = None,
) -> Job:
    """Check the inputs, read the record and pack its windows."""
    axes = record.axes
    equation = None if law is None else law.complete(len(axes))
    length = preparation.window_length(record, settings)
    ranks = settings.ranks or (24 if len(axes) == 3 else 48,) * len(axes)
    settings = dataclasses.replace(settings, ranks=ranks, window=length)
    factors = init_factors(
        axes, ranks, seed=settings.seed, family=settings.kernel, length_scale=settings.length_scale
    )
    if equation is not None:
        physics.check_equation(equation, record.variables, axes, length)
    found, domain = preparation.survey_training(
        record, mask or DomainMask(infers_land=True), reporter, positive=positive
    )
    source = preparation.read_forcing(forcing, record, domain)
    channels = preparation.read_channels(record, found)
    packer = preparation.Packer(channels, domain, length, settings, reporter)
    packed = packer.pack(record, sensors, found.complete)

    loss = None
    if equation is not None and settings.pde_weight != 0 and settings.updates != "solve_only":
        weight = settings.pde_weight
        examples = (devices.merged([each])[0] for each in packed.examples)
        loss = physics.make_physics(equation, weight, source, axes, channels, examples)
    constants = make_constants(axes, factors, length, loss, settings)
    stage = stages.spatial_stage(
        packed, factors, physics.interior(axes, domain), constants, settings
    )
    return Job(record, packer, packed, factors, stage, law, source)
