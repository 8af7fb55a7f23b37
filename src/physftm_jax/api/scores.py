"""Scoring guesses at values that were held out."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from physftm_jax.inference.spread import Z95

OURS, USUAL = "reconstruction", "climatology"
# The share of the sensors that is held out.
HIDDEN = 0.2
# A variable, a method, its RMSE, its intervals' coverage, and the count of values.
Score = tuple[str, str, float, float, int]
# A kind of holdout, its scores, and the reconstruction's attributes.
Trial = tuple[str, list[Score], Mapping[str, Any]]


def score(
    name: str,
    truth: np.ndarray,
    guesses: Mapping[str, np.ndarray],
    bars: np.ndarray | None,
    noise: Any,
    relative: bool,
) -> list[Score]:
    """Where a method has no guess, the usual value stands in. `noise` may be `relative`."""
    rows = []
    for method, guess in guesses.items():
        if not np.isnan(guess).all():
            errors, coverage = np.where(np.isnan(guess), guesses[USUAL], guess) - truth, math.nan
            if method == OURS and bars is not None:
                width = np.hypot(bars, noise * (guess if relative else 1))
                coverage = np.mean(np.abs(errors) <= Z95 * width)
            rows.append((name, method, np.sqrt(np.mean(errors**2)), coverage, len(truth)))
    return rows
