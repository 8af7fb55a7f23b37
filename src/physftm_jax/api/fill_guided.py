"""Filling a record with an equation, as far as held-out values bear it out."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from physftm_jax import devices
from physftm_jax.api.answers import Draw, Estimate
from physftm_jax.api.equations import Statement
from physftm_jax.api.fill_default import DefaultFiller, PriorEstimate, window_sizes
from physftm_jax.api.guide import Guide
from physftm_jax.api.guide_errors import CourseErrors
from physftm_jax.assimilation.trust import Trust
from physftm_jax.caching import cached_property
from physftm_jax.inference.learned import GridPrior
from physftm_jax.io.sources.matching import MaskedGrid


@dataclass(frozen=True, eq=False)
class _Alone:
    """The equation's own course."""

    errors: CourseErrors
    sink: MaskedGrid

    def field(self, times: np.ndarray) -> np.ndarray:
        return self.errors.guide.course(times, self.sink)

    def bars(self, times: np.ndarray) -> np.ndarray:
        return self.errors.bars(times, self.sink)

    def draw(self, sample: int) -> Draw:
        cores = self.errors.draw(sample)
        return lambda times: self.errors.deviation(cores, times, self.sink)


@dataclass(frozen=True, eq=False)
class _Blend:
    """A share of the course, and the learned prior's fit to what that leaves."""

    guide: Guide
    sink: MaskedGrid
    trust: Trust
    plain: PriorEstimate

    def _share(self, times: np.ndarray, place: MaskedGrid, mean: np.ndarray) -> np.ndarray:
        weights = self.trust.weights[:, None].astype(mean.dtype)
        return weights * (self.guide.course(times, place) - mean[..., None])

    @cached_property
    def _rest(self) -> PriorEstimate:
        filler = self.plain.filler
        share = self._share(self.plain.times, filler.source, self.guide.grid.maps.mean)
        return dataclasses.replace(self.plain, taken=filler.embed(share, 0))

    def field(self, times: np.ndarray) -> np.ndarray:
        filler = self.plain.filler
        return self._rest.field(times) + self._share(
            times, self.sink, filler.extract(filler.grid.maps.mean)
        )

    def bars(self, times: np.ndarray) -> np.ndarray:
        noise = self.guide.noise_shares
        gain = (self.trust.error - noise) / np.maximum(
            self.trust.plain - noise, 0.1 * self.trust.plain + 1e-30
        )
        plain = self._rest.bars(times)
        return plain * np.sqrt(gain.clip(0.02, 1), dtype=plain.dtype)[:, None]

    def draw(self, sample: int) -> Draw:
        return self._rest.draw(sample)


@dataclass(frozen=True, eq=False)
class _ByKind:
    """Estimates for the times that a course does not reach, those observed, and the others."""

    guide: Guide
    estimates: Sequence[Estimate]

    def _join(self, times: np.ndarray, answer: Callable[[Estimate], Draw]) -> np.ndarray:
        kinds = np.isin(times, self.guide.stops) * (2 - np.isin(times, self.guide.scene.times))
        owners = np.array([self.estimates.index(each) for each in self.estimates])[kinds]
        parts = {
            owner: answer(self.estimates[owner])(times[owners == owner]) for owner in set(owners)
        }
        if len(parts) == 1:
            return parts[owners[0]]
        joined = np.empty((*parts[owners[0]].shape[:-1], len(times)), parts[owners[0]].dtype)
        for owner, part in parts.items():
            joined[..., owners == owner] = part
        return joined

    def field(self, times: np.ndarray) -> np.ndarray:
        return self._join(times, lambda each: each.field)

    def bars(self, times: np.ndarray) -> np.ndarray:
        return self._join(times, lambda each: each.bars)

    def draw(self, sample: int) -> Draw:
        draws = cache(lambda each: each.draw(sample))
        return lambda times: self._join(times, draws)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class GuidedFiller(DefaultFiller):
    """Coefficients that are left out are estimated from the first run."""

    statement: Statement

    @cached_property
    def _source_grid(self) -> GridPrior:
        same = self.sink is self.source
        return self.grid if same else GridPrior(self.model, self.source.coordinates)

    def _guide(self, run: int, statement: Statement) -> Guide:
        record, times, seen = self.result.record, self.result.times, self.coverage[run]
        window = window_sizes(self.grid, record.times)[1:]
        return Guide(statement, self._source_grid, record, run, self.source, seen, times, window)

    @cached_property
    def _first(self) -> Guide:
        self.reporter.note(f"Trying equation {self.statement.law.name} on held-out values.")
        return self._guide(0, self.statement)

    @cached_property
    def _estimates(self) -> dict[str, float]:
        estimates = devices.on_first(lambda: {} if self._first.problem else self._first.estimates)
        if estimates and devices.owns(0):
            values = ", ".join(f"{name}={value:.4g}" for name, value in estimates.items())
            self.reporter.note(f"Estimated {values}.")
        return estimates

    @property
    def attributes(self) -> dict[str, Any]:
        """What the result records of the equation. Weights are those of the first run."""
        law = self.statement.law
        weights = devices.on_first(
            lambda: [0.0] if self._first.problem else [t.weights.min() for t in self._first.trusts]
        )
        values = {**law.coefficients, **self._estimates}
        return {
            "equation": law.name,
            "equation_weight": float(min(weights)),
            **{f"coefficient_{name}": value for name, value in values.items()},
        }

    def _improver(self, run: int) -> Callable[[PriorEstimate], Estimate]:
        law = self.statement.law
        law = dataclasses.replace(law, coefficients={**law.coefficients, **self._estimates})
        guide = self._guide(run, self.statement._replace(law=law)) if run else self._first
        where = f" in trajectory {run}" * (len(self.coverage) > 1)
        self.reporter.note(f"Equation {law.name}{where} {_verdict(guide)}")
        if guide.problem:
            return super()._improver(run)
        alone = _Alone(CourseErrors(guide), self.sink)

        def improve(plain: PriorEstimate) -> Estimate:
            def under(trust: Trust) -> Estimate:
                if trust.alone:
                    return alone
                return _Blend(guide, self.sink, trust, plain) if trust.weights.any() else plain

            return _ByKind(guide, [plain, *map(under, guide.trusts)])

        return improve


def _verdict(guide: Guide) -> str:
    if guide.problem:
        return f"is left out. {guide.problem}"
    observed, between = guide.trusts
    channels = guide.grid.model.channels
    errors = ", ".join(
        f"{own**0.5 * each.std:.2g} in {each.name} ({plain**0.5 * each.std:.2g} without it)"
        for each, own, plain in zip(channels, observed.error, observed.plain, strict=True)
    )
    weight = min(observed.weights.min(), between.weights.min())
    if weight > 0.9:
        return f"helps: on held-out values the RMSE is {errors}."
    return (
        f"adds little or does not fit, and is weakened to a weight of {weight:.2f}: on held-out "
        f"values the RMSE is {errors}. Check its coefficients, units, forcing and boundaries."
    )
