"""The constraint u_x + v_y = 0, as a form of the learned prior.

At each scale the velocity becomes the curl of a stream function, plus the gradient of a potential
whose size the data choose. That size is the constraint's weight.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from physftm_jax.api.driver import Driver
from physftm_jax.api.equations import physical_extents
from physftm_jax.api.learn import run_fit
from physftm_jax.api.reporting import Reporter
from physftm_jax.api.sampling import Sampler
from physftm_jax.inference.learned import LearnedModel
from physftm_jax.physics.stencils import directions_of
from physftm_jax.solve.covariance import Covariance
from physftm_jax.training import likelihood

_PATCHES = 256
# The potential's first size, beside the stream function's.
_LEAK = 0.05
# The constraint stays unless it makes each value less likely by this much, in log units.
_HARMLESS = 0.05


def constrain(
    model: LearnedModel,
    channels: Sequence[int],
    sample: Sampler,
    reporter: Reporter,
) -> tuple[LearnedModel, float]:
    """The constrained model and the share of its variance that is free of divergence.

    `channels` say which variable is u and which v. A constraint that fits the record worse than
    the model's own links is left out, and its share is 0.
    """
    old, settings = model.covariance, model.settings
    # [component, direction, field], for (ψ_y, −ψ_x) and (χ_x, χ_y).
    signs = np.array([[[0, 1], [1, 0]], [[-1, 0], [0, 1]]])
    form = signs[list(channels)][:, np.argsort(directions_of(model.axes))]
    form = form / np.outer([c.std for c in model.channels], physical_extents(model.axes))[..., None]
    links = np.zeros((len(old.links), 2, 3, 2))
    links[:, 0, 0] = np.outer(np.sqrt(np.square(old.links).sum((1, 2, 3))), [1, _LEAK])

    patches, evidence = sample(model, _PATCHES)
    free = likelihood.free_parts(settings) - {"links", "mean"}
    start = likelihood.Guess(dataclasses.replace(old, links=links), form=form / np.abs(form).max())
    fit = likelihood.Fit(start, patches, free, evidence)
    found = run_fit("Fitting the stream function", fit, settings.epochs, Driver(None, reporter))[0]

    def loss(covariance: Covariance) -> float:
        fit = likelihood.Fit(likelihood.Guess(covariance), patches, free, evidence)
        return fit.objective(fit.origin)[0]

    # Free links gain the last term by chance alone.
    if loss(found.covariance) > loss(old) + _HARMLESS + old.links.size / evidence:
        reporter.note(
            "Equation incompressible is left out: the links that were learned between the "
            "components fit the data better."
        )
        return model, 0.0
    powers = np.square(found.covariance.links).sum((0, 1, 2))
    share = float(powers[0] / powers.sum())
    verdict = "holds" if share > 0.99 else "holds only in part, and is weakened"
    reporter.note(
        f"Equation incompressible {verdict}: {share:.2%} of the variance is free of divergence."
    )
    return dataclasses.replace(model, covariance=found.covariance), share
