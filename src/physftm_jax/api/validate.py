"""`validate`: hide some observations, rebuild them, and compare with plainer ways to guess them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from physftm_jax.api.equations import Asked
from physftm_jax.api.reporting import QUIET, Reporter
from physftm_jax.api.request import Request, open_model, open_observations, prior_settings
from physftm_jax.api.scores import OURS
from physftm_jax.api.validate_gridded import gridded_trials
from physftm_jax.api.validate_scattered import scattered_trials
from physftm_jax.errors import InputError
from physftm_jax.inference.model import Model
from physftm_jax.io import outputs, serialization
from physftm_jax.io.options import Names, ReadOptions, parse_names
from physftm_jax.io.sources.datasets import Inputs
from physftm_jax.io.sources.static_fields import StaticField
from physftm_jax.physics.laws import Named

HOLDOUTS = ("sensors", "clouds", "frames")


def validate(
    data: Inputs,
    model: serialization.AnyModel | outputs.PathLike | None = None,
    *,
    holdout: Names = None,
    variables: Names = None,
    mask: StaticField | None = None,
    periodic: Names = None,
    zero_boundary: Names = None,
    positive: Names = None,
    equation: Named | None = None,
    coefficients: Mapping[str, float] | None = None,
    forcing: StaticField | None = None,
    velocity: StaticField | Sequence[StaticField] | None = None,
    method: str | None = None,
    reporter: Reporter = QUIET,
    **settings: Any,
) -> pd.DataFrame:
    """A table of RMSE and 95% interval coverage, with a row for each holdout, variable and method.

    `holdout` is any of `sensors`, `clouds` and `frames`; by default, those like the record's own
    gaps. The other arguments are those of `reconstruct`. Of a large record, one part is used.
    """
    read_options, settings = ReadOptions.split(settings)
    kinds, (model, _) = parse_names(holdout), open_model(model, method)
    if unknown := [kind for kind in kinds if kind not in HOLDOUTS]:
        raise InputError(f"There is no holdout {unknown[0]!r}; use any of {', '.join(HOLDOUTS)}.")
    source = open_observations(data, read_options, reporter, variables, mask, model)
    request = Request(
        source=source,
        model=model,
        variables=variables,
        mask=source.mask,
        periodic=periodic,
        zero_boundary=zero_boundary,
        positive=positive,
        read_options=read_options,
        asked=Asked(equation, coefficients, forcing, velocity).found_in(source.first_dataset),
        settings=prior_settings(model, settings),
        reporter=QUIET,
        prepare=partial(dataclasses.replace, uncertainty=not isinstance(model, Model)),
    )
    if source.gridded is None or source.scattered:
        trials = scattered_trials(request, kinds, reporter)
    else:
        trials = gridded_trials(request, source.gridded, kinds, reporter)
    rows = []
    for kind, scores, attrs in trials:
        table = pd.DataFrame(scores, columns=["variable", "method", "rmse", "coverage", "values"])
        reporter.note(_verdict(kind, table))
        if names := [name for name in attrs if name.startswith(("equation_", "coefficient_"))]:
            values = ", ".join(f"{name}={attrs[name]}" for name in names)
            reporter.note(f"  With equation {attrs['equation']}: {values}")
        rows.append(table.assign(holdout=kind))
    return pd.concat(rows, ignore_index=True)[["holdout", *table.columns]]


def _verdict(kind: str, table: pd.DataFrame) -> str:
    lines = []
    for name, part in table.groupby("variable", sort=False):
        ours, best = part.iloc[0], part.loc[part.rmse.idxmin()]
        lines.append(f"{name}, on {ours['values']:,} values hidden as {kind}:")
        for row in part.itertuples():
            coverage = (
                "" if math.isnan(row.coverage) else f"   95% interval coverage {row.coverage:.1%}"
            )
            lines.append(f"  {row.method:16} RMSE {row.rmse:<10.4g}{coverage}".rstrip())
        if best.method != OURS:
            lines.append(f"  Note: {best.method} wins here, and beats the reconstruction.")
    return "\n".join(lines)
