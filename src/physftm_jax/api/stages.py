"""The two stages of the paper's training."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax import devices
from physftm_jax.api.driver import Driver
from physftm_jax.api.preparation import Packed
from physftm_jax.basis.factors import Factor
from physftm_jax.errors import InputError, NumericalError
from physftm_jax.inference.model import Model
from physftm_jax.io.disk_backed_list import DiskBackedList
from physftm_jax.settings import Settings
from physftm_jax.training import spatial
from physftm_jax.training.epochs import SpatialStage, Store
from physftm_jax.training.examples import expand
from physftm_jax.training.losses import Constants
from physftm_jax.training.progress import Progress
from physftm_jax.training.temporal import TemporalStage, Trial, drop_half, infer_kept

_MOST_TRIALS = 20


def spatial_stage(
    packed: Packed,
    factors: Sequence[Factor],
    interior: np.ndarray,
    constants: Constants,
    settings: Settings,
) -> SpatialStage:
    if settings.updates == "solve_only" and not packed.steady:
        raise InputError("--updates=solve_only needs sensors that never change; use hybrid.")
    slots = DiskBackedList(
        each and spatial.init_slot(factors, each, settings) for each in packed.examples
    )
    best = DiskBackedList(slot and slot.cores for slot in slots)
    return SpatialStage(packed.examples, packed.truths, slots, best, interior, constants, settings)


def fit_factors(
    stage: SpatialStage, factors: Sequence[Factor], driver: Driver
) -> tuple[tuple[Factor, ...], jax.Array]:
    """The kept factors, and the mean of the cores that were stored with them."""
    state = spatial.init(factors, stage.settings)
    progress = Progress(0, state, state.coefficients, 0, math.inf)
    shelves: list = [stage.slots, stage.best_cores]
    progress = driver.run(
        "Spatial stage", stage.run_epoch, progress, stage.settings.epochs, shelves, sharded=True
    )
    if not progress.best_epoch:
        raise NumericalError("The trained factors are not finite; lower --learning_rate.")
    driver.reporter.note(
        f"Kept the factors of epoch {progress.best_epoch}, with a training RMSE of "
        f"{progress.best_error:.3g} standard deviations."
    )
    kept = zip(factors, progress.best, strict=True)
    own = sum(
        expand(stage.best_cores[i], each.components) for i, each in devices.held(stage.examples)
    )
    return (
        tuple(dataclasses.replace(factor, coefficients=jnp.asarray(best)) for factor, best in kept),
        jnp.asarray(sum(devices.gather(own)) / len(stage.examples)),
    )


def fit_correction(
    model: Model, packed: Packed, cores: Store, validation: Packed | None, driver: Driver
) -> Model:
    """The model with an ODE-RNN, if one beats plain Hermite on windows that it has not learned."""
    settings, frames = model.settings, len(model.frame_times)
    if not settings.temporal_epochs or frames < 3:
        return model
    taught, judged = packed.split(frames)
    if validation is not None:
        taught, judged = np.arange(len(packed.examples)), np.arange(len(validation.examples))
    source, random = validation or packed, np.random.default_rng([settings.seed, 3])
    trials = []
    for index in judged[-_MOST_TRIALS:]:
        example, kept = source.examples[index], drop_half(frames, random)
        if path := example and infer_kept(model, example, kept):
            trials.append(Trial(path, example, source.truths[index], kept))
    temporal = TemporalStage(model, packed.examples, cores, taught.tolist(), trials)
    hermite = temporal.error(None)
    if not taught.size or hermite == math.inf:
        driver.reporter.note("Kept plain Hermite interpolation: too few frames to test another on.")
        return model
    progress = driver.run(
        "Temporal stage",
        temporal.run_epoch,
        temporal.start(hermite),
        settings.temporal_epochs,
        sharded=True,
    )
    if not progress.best_epoch:
        driver.reporter.note("Kept plain Hermite interpolation, which the ODE-RNN did not beat.")
        return model
    driver.reporter.note(
        f"Kept the ODE-RNN of epoch {progress.best_epoch}: relative error "
        f"{progress.best_error:.4g} on dropped frames, against {hermite:.4g} for Hermite."
    )
    return dataclasses.replace(model, correction=jax.tree.map(jnp.asarray, progress.best))
