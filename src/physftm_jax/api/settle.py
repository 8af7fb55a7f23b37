"""The last step before a default solve, for gridded and scattered data alike."""

import dataclasses
from typing import TypeVar

from physftm_jax.api.equations import Statement
from physftm_jax.api.learn import describe_prior
from physftm_jax.api.reporting import Reporter
from physftm_jax.api.sampling import Sampler
from physftm_jax.api.solenoidal import constrain
from physftm_jax.inference.learned import LearnedModel
from physftm_jax.io.writers.base import OutputWriter

T = TypeVar("T", bound=OutputWriter)


def settle(
    model: LearnedModel,
    result: T,
    constraint: Statement | None,
    sample: Sampler,
    reporter: Reporter,
) -> tuple[LearnedModel, T]:
    """The prior under the constraint, and the result with its noise and the constraint's weight."""
    if constraint is not None:
        model, weight = constrain(model, constraint.channels, sample, reporter)
        result.coordinate_template.attrs |= {
            "equation": constraint.law.name,
            "equation_weight": weight,
        }
    reporter.note(describe_prior(model))
    noise = dict(zip(result.fields, model.noise, strict=True))
    return model, dataclasses.replace(result, noise=noise)
