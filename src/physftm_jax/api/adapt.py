"""Fitting a trained prior to a new record, whose noise and weather may differ from training's."""

import dataclasses

import numpy as np

from physftm_jax.api.learn import check_settings
from physftm_jax.api.sampling import Sampler
from physftm_jax.errors import InputError
from physftm_jax.inference.learned import LearnedModel
from physftm_jax.settings import PriorSettings
from physftm_jax.training import likelihood

_PATCHES = 96
_ITERATIONS = 12
# Training saw far more than a few sensors do, so their evidence counts this many times less.
_DISCOUNT = 30
# From less noise than this, as after training on exact fields, a fit cannot reach a noisy record's.
_QUIETEST = 1e-9


def adapt(
    model: LearnedModel, sample: Sampler, step: float | None, clock: str, settings: PriorSettings
) -> LearnedModel:
    """The model with new noise, amplitudes and stretch, for observations that come every `step`."""
    check_settings(settings, model.axes, len(model.channels))
    clocks = clock, model.clock
    if model.time_step and step and len(set(clocks)) > 1 and (all(clocks) or "dates" in clocks):
        data, trained = (clock or "plain numbers" for clock in clocks)
        raise InputError(
            f"The data's times are {data} and the model's are {trained}; convert them."
        )
    parts = {"amplitudes", "weights", "noise", "stretch"}
    if model.time_step is None:
        parts |= {"paces", "smooth"}
    covariance, step = model.covariance, model.time_step or step
    noise = np.maximum(covariance.noise, _QUIETEST)
    if settings.noise is not None:
        noise = likelihood.noise_shares(settings.noise, model.channels)
    covariance = dataclasses.replace(covariance, noise=noise)

    model = dataclasses.replace(model, time_step=step, settings=settings)
    patches, evidence = sample(model, _PATCHES)
    fit = likelihood.Fit(
        likelihood.Guess(covariance),
        patches,
        likelihood.free_parts(settings) & parts,
        evidence / _DISCOUNT,
    )
    fitted = fit.result(fit.improve(fit.first(), _ITERATIONS)[0]).covariance
    # Lengths set the ranks, so they move in coarse steps, and similar records share compiled code.
    stretch = 2 ** (np.round(3 * np.log2(fitted.lengths[0] / covariance.lengths[0])) / 3)
    fitted = dataclasses.replace(fitted, lengths=covariance.lengths * stretch)
    return dataclasses.replace(model, covariance=fitted)
