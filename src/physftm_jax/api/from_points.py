"""Reconstructing from scattered observations, or at listed points."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from physftm_jax.api.as_gridded import NEEDS, as_gridded
from physftm_jax.api.equations import Statement
from physftm_jax.api.fill_scattered import ScatterFiller
from physftm_jax.api.from_grid import from_grid
from physftm_jax.api.plan_scattered import Plan
from physftm_jax.api.reporting import Reporter
from physftm_jax.api.request import Request
from physftm_jax.api.scattered import NormalizedObservations
from physftm_jax.api.settle import settle
from physftm_jax.api.targets import Target
from physftm_jax.errors import InputError
from physftm_jax.inference.model import Model
from physftm_jax.io.sources.point_dataset import PointDataset
from physftm_jax.io.writers.base import OutputWriter
from physftm_jax.io.writers.resolution import Resolution
from physftm_jax.io.writers.schema import OutputBlock


def from_points(
    request: Request, given: PointDataset | None, resolution: Resolution | None
) -> tuple[OutputWriter, Iterator[OutputBlock]]:
    """The result's layout, and its blocks, which are solved as they are taken."""
    point_source, model, reporter = (
        request.open_points(given, resolution),
        request.model,
        request.reporter,
    )
    plan = Plan(point_source, given, resolution)
    result = request.prepare(plan.result())
    placed = NormalizedObservations.of(point_source, plan.region, request.positive, reporter)
    axes, positive = plan.region.axes, any(each.logarithm for each in placed.channels)
    statement = request.asked.statement(model, axes, list(result.fields), positive)
    _check_output(plan, placed, reporter)

    stepped = statement is not None and bool(statement.law.definition.evolving)
    if (copy := as_gridded(plan, placed, stepped or isinstance(model, Model))) is not None:
        (dataset, added), names = copy, list(result.fields)
        kinds = {name: axis.boundary for name, axis in zip(plan.located, axes, strict=False)}
        periodic, zero = ([n for n in kinds if kinds[n] == kind] for kind in ("periodic", "zero"))
        if added and model is None:
            model = placed.prior(request.settings, reporter)
        request = dataclasses.replace(
            request,
            model=model,
            mask=plan.region.mask,
            variables=names,
            periodic=periodic,
            zero_boundary=zero,
        )
        return from_grid(request, dataset, result.coordinate_template[plan.located])
    if isinstance(model, Model):
        raise InputError(f"The paper's method {NEEDS}; use the default method.")
    constraint = as_constraint(request, statement)
    if stepped:
        reporter.note(f"The model's equation is left out, as it {NEEDS}.")
    return fill(request, placed, plan.target, result, constraint)


def as_constraint(request: Request, statement: Statement | None) -> Statement | None:
    """What points can use. An evolving equation is dropped if the model's, and else refused."""
    if statement is None or not statement.law.definition.evolving:
        return statement
    if request.asked.equation is not None:
        raise InputError(f"Equation {statement.law.name} {NEEDS}; leave out --equation.")
    return None


def fill(
    request: Request,
    placed: NormalizedObservations,
    target: Target,
    result: OutputWriter,
    constraint: Statement | None,
) -> tuple[OutputWriter, Iterator[OutputBlock]]:
    reporter = request.reporter
    model, values = placed.prior(request.settings, reporter), placed.table.rows.values
    model, result = settle(model, result, constraint, placed.patches, reporter)
    filler = ScatterFiller(model, placed.scatter, values, placed.nodes, target, reporter)
    return result, filler.blocks(result, request.keep_observed)


def _check_output(plan: Plan, placed: NormalizedObservations, reporter: Reporter) -> None:
    target, region = plan.target, plan.region
    keys = np.arange(1 if plan.is_grid else len(target.times))
    inside = target.inside(keys)
    if not inside.any():
        spans = (f"{a.name} {a.origin:g} to {a.origin + a.extent:g}" for a in region.axes)
        raise InputError(
            f"None of the output lies in the domain, which spans {', '.join(spans)}; check its "
            "coordinates and the mask."
        )
    if not inside.all():
        reporter.note(
            f"{(~inside).sum():,} places of the output lie outside the domain, and stay empty."
        )
    elif (
        plan.is_grid
        and region.mask.field is None
        and not region.mask.is_explicit
        and plan.point_source.source.scattered
    ):
        reporter.note(f"All {inside.size:,} cells will be filled; give --mask if some are land.")
    for axis, x, own in zip(
        region.axes, target.coordinates(keys), placed.scatter.positions.T, strict=True
    ):
        if max(x.min() - own.max(), own.min() - x.max()) > np.ptp(own) > 0:
            reporter.note(f"The output lies far from the observations along {axis.name}.")
    if plan.given is None and plan.resolution is None and not plan.is_grid:
        reporter.note("Answering at the data's own points; give --grid or --resolution for a map.")
