"""`train`: learn a model from complete or gappy fields."""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from physftm_jax import devices
from physftm_jax.api import equations, learn, preparation
from physftm_jax.api.driver import Driver
from physftm_jax.api.fill_default import check_size
from physftm_jax.api.region import choose_region
from physftm_jax.api.reporting import QUIET, Reporter
from physftm_jax.api.request import open_observations
from physftm_jax.api.sampling import Reader
from physftm_jax.api.scattered import NormalizedObservations
from physftm_jax.api.train_paper import prepare
from physftm_jax.errors import InputError, NumericalError, PhysFTMError
from physftm_jax.inference.learned import LearnedModel
from physftm_jax.io import outputs, serialization
from physftm_jax.io.formats import Data, list_input_files
from physftm_jax.io.options import Names, ReadOptions
from physftm_jax.io.sources.datasets import Inputs
from physftm_jax.io.sources.gridded import open_gridded_source
from physftm_jax.io.sources.opening import open_source
from physftm_jax.io.sources.points import PointSource
from physftm_jax.io.sources.static_fields import (
    StaticField,
    find_static_field,
    find_static_field_names,
)
from physftm_jax.physics.laws import Named
from physftm_jax.settings import PriorSettings, make_settings
from physftm_jax.training.survey import Survey


@devices.together()
def train(
    data: Inputs,
    *,
    variables: Names = None,
    mask: StaticField | None = None,
    periodic: Names = None,
    zero_boundary: Names = None,
    positive: Names = None,
    equation: Named | None = None,
    coefficients: Mapping[str, float] | None = None,
    forcing: StaticField | None = None,
    method: str = "default",
    sensors: Iterable[np.ndarray] | None = None,
    validation: Data | None = None,
    validation_sensors: Iterable[np.ndarray] | None = None,
    out: outputs.PathLike | None = None,
    overwrite: bool = False,
    reporter: Reporter = QUIET,
    **settings: Any,
) -> Any:
    """Learn a prior as a `LearnedModel` or, with `method="paper"`, the published `Model`.

    Args:
        data: as for `reconstruct`. A grid's dimension `trajectory` counts independent runs, and a
            long record is cut into windows. Scattered data give the scales, but no maps.
        variables: the channels, in the equation's order. The default is every field.
        mask: the domain, nonzero inside: `VAR`, `FILE:VAR` or a DataArray. The default is the
            data's own, and `none` is the whole grid.
        periodic: the periodic axes. A full circle of longitude is one unasked.
        zero_boundary: the axes at whose ends the field is zero.
        positive: the variables to keep positive, by working on their logarithms.
        equation: as for `reconstruct`. The model carries it. It joins the paper's loss.
        coefficients: the equation's, in the data's units. The paper's method needs them all.
        forcing: the equation's source term, constant in time, given like `mask`.
        method: `default` or `paper`.
        sensors: a boolean grid for each trajectory, which limits what is learned from.
        validation: data like `data`, on which the paper's temporal correction is chosen.
        validation_sensors: as `sensors`, for `validation`.
        out: a directory to save the model in. With it, a killed run resumes when it is run again.
        overwrite: whether `out`, or another run's unfinished work on it, may be replaced.
        reporter: receives notes and progress.
        **settings: any field of `PriorSettings` or, for the paper's method, of `Settings`.
            Also the options for reading that `reconstruct` has.
    """
    read_options, settings = ReadOptions.split(settings)
    options = make_settings(method, **settings)
    if method != "paper" and validation is not None:
        raise InputError(
            "Only the paper's method uses --validation; leave it out, or add --method=paper."
        )
    law = equations.choose_law(None, equation, coefficients, forcing)
    equations.check_not_positive(law and positive)
    inputs = [] if out is None else list_input_files(data, validation, read_options.stations)
    with outputs.reserve_output(
        out, overwrite, entries=serialization.ENTRIES, inputs=inputs
    ) as target:
        source = open_observations(data, read_options, reporter, variables, mask)
        if source.gridded is None or source.scattered:
            if method == "paper" or sensors is not None or law is not None:
                raise InputError(
                    "Training with the paper's method, sensors or an equation needs gridded data "
                    "alone; leave out the scattered files."
                )
            point_source = PointSource(
                source, None, variables, periodic, zero_boundary, read_options
            )
            region = choose_region(point_source)
            placed = NormalizedObservations.of(point_source, region, positive, reporter)
            return _finished(placed.prior(options, reporter), target, overwrite, reporter)
        dataset, layout = source.gridded, {"quality": read_options.quality}
        layout |= {"periodic": periodic, "zero_boundary": zero_boundary}
        fields = [None if forcing is None else find_static_field(forcing, dataset)]
        excluded = find_static_field_names(dataset, fields)
        record = open_gridded_source(dataset, variables, excluded=excluded, **layout)
        if method == "default":
            record = record.sort_axes()
            if law is not None:
                equations.observed_channels(law, record.axes, record.variables)
                law.unknown(len(record.axes))
            devices.on_first(lambda: check_size(record, dataset, options))
            masks = None if sensors is None else preparation.check_sensors(record, sensors)
            found, domain = preparation.survey_training(
                record, source.mask, reporter, masks, positive
            )
            physical = {"law": law, "forcing": preparation.read_forcing(forcing, record, domain)}
            reader = Reader(record, preparation.read_channels(record, found), domain, masks)
            return _train_prior(reader, found, options, physical, target, overwrite, reporter)
        others = None
        if validation is not None:
            validation_grid = open_source(
                validation, read_options, record.variables, "none"
            ).first_dataset
            others = open_gridded_source(validation_grid, record.variables, **layout)
        job = prepare(record, options, source.mask, law, forcing, sensors, reporter, positive)
        held_out = None if others is None else job.pack_validation(others, validation_sensors)

        label = {"data": job.fingerprint(held_out), "equation": repr(law), **vars(options)}
        with _open_checkpoint_directory(target, label, overwrite) as directory:
            model = job.run(held_out, Driver(directory, reporter))
            _save(model, target, overwrite)
        return model


def _train_prior(
    reader: Reader,
    found: Survey,
    settings: PriorSettings,
    physical: Mapping[str, Any],
    target: Path | None,
    overwrite: bool,
    reporter: Reporter,
) -> LearnedModel:
    record = reader.record
    described = repr((record.axes, reader.channels, record.time_units, found.checksum)).encode()
    arrays = (found.counts, found.support, record.times, reader.inside)
    label = {"data": zlib.crc32(b"".join([described, *(each.tobytes() for each in arrays)]))}
    with _open_checkpoint_directory(target, label | vars(settings), overwrite) as directory:
        model = learn.Learner(reader, found, settings, Driver(directory, reporter)).everything()
        return _finished(dataclasses.replace(model, **physical), target, overwrite, reporter)


def _finished(
    model: LearnedModel, target: Path | None, overwrite: bool, reporter: Reporter
) -> LearnedModel:
    reporter.note(learn.describe_prior(model))
    _save(model, target, overwrite)
    return model


def _save(model: serialization.AnyModel, target: Path | None, overwrite: bool) -> None:
    if target is not None:
        devices.on_first(lambda: serialization.save(model, target, overwrite=overwrite))


@contextmanager
def _open_checkpoint_directory(
    target: Path | None, label: Mapping[str, Any], restart: bool
) -> Iterator[Path | None]:
    """Yield the checkpoint directory. It outlives only a run that can usefully be resumed."""
    if target is None:
        yield None
        return
    directory = outputs.get_checkpoint_directory(target)
    devices.on_first(lambda: outputs.prepare_checkpoint_directory(directory, label, restart))
    if devices.process():
        yield directory
        return
    try:
        yield directory
    except PhysFTMError as error:
        if isinstance(error, NumericalError) or not any(map(Path.is_dir, directory.iterdir())):
            outputs.remove_checkpoint_directory(directory)
        raise
    outputs.remove_checkpoint_directory(directory)
