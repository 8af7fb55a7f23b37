"""The error bars and posterior draws of an equation's course, as normalised fields."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import numpy as np

from physftm_jax.api.guide import Guide
from physftm_jax.assimilation import bars
from physftm_jax.assimilation.course import perturbed_course
from physftm_jax.assimilation.scene import Scene
from physftm_jax.caching import cached_property
from physftm_jax.errors import NumericalError
from physftm_jax.inference.model import moments
from physftm_jax.io.disk_backed_list import DiskBackedList
from physftm_jax.io.sources.matching import MaskedGrid

_ATTEMPTS = 4
# The bytes of each draw that stay in memory.
_BUDGET = 2**25


@dataclass(frozen=True, eq=False)
class CourseErrors:
    """The bars come from the first draw."""

    guide: Guide

    def _random(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([self.guide.grid.model.settings.seed, self.guide.run, *key])

    def _draw(self, number: int) -> DiskBackedList:
        guide, scene = self.guide, self.guide.scene
        series = scene.series(guide.cores[i] for i in np.searchsorted(guide.stops, scene.times))
        return self._perturbed(scene, series, guide.stops, 6, number)

    def _perturbed(
        self, scene: Scene, series: np.ndarray, stops: np.ndarray, *key: int
    ) -> DiskBackedList:
        """A random first state can blow up where the data's did not, so it is drawn again."""
        plan = self.guide.trial.plan
        for attempt in range(_ATTEMPTS):
            with suppress(NumericalError):
                random = self._random(*key, attempt)
                return DiskBackedList(perturbed_course(scene, plan, series, stops, random), _BUDGET)
        raise NumericalError("The equation blows up from random states; give --nouncertainty.")

    @cached_property
    def draw(self) -> Callable[[int], DiskBackedList]:
        """A numbered draw's cores at the guide's stops."""
        return cache(self._draw)

    def deviation(self, draw: DiskBackedList, times: np.ndarray, place: MaskedGrid) -> np.ndarray:
        return self.guide.at(draw, times, place) - self.guide.course(times, place)

    def _undrawn(self, times: np.ndarray) -> np.ndarray:
        """The variance [channel, time] of what is finer than the modes, or than rounding."""
        scene = self.guide.scene
        finer = scene.unresolved(scene.spectra, 2 * (times - scene.times[0]))
        if self.guide.trial.plan.descent is None:
            # Cycling has locked on, so that detail has gone.
            finer = finer * (times == scene.times[0])
        return finer + 0.01 * scene.least_noise[:, None]

    @cached_property
    def _calibration(self) -> tuple[np.ndarray, np.ndarray]:
        """The trial's errors on what it went without, against a draw that went without the same."""
        guide, trial = self.guide, self.guide.trial
        scene, (hidden, blank) = guide.shortened(guide.scene), guide.held_out
        hidden = guide.at_nodes(hidden)
        draw = self._perturbed(scene.without(hidden | blank), trial.series, scene.times, 7)
        squares = np.where(hidden, scene.series(draw) - trial.series, 0).astype(np.float64) ** 2
        modelled = squares.sum(0) / np.maximum(hidden.sum(0), 1) + self._undrawn(scene.times)
        errors = np.where(hidden, trial.series - scene.values, np.nan)
        return bars.calibrate(errors, modelled, scene.noises - scene.least_noise, scene.times)

    def bars(self, times: np.ndarray, place: MaskedGrid) -> np.ndarray:
        """The standard error [*space, channel, time]."""
        deviation, (centres, logs) = self.deviation(self.draw(0), times, place), self._calibration
        if not place.inside.any():
            return np.zeros_like(deviation)
        model, inside = self.guide.grid.model, place.inside
        spacing = (inside.sum() / len(self.guide.scene.nodes)) ** (1 / inside.ndim)
        periodic = [axis.boundary == "periodic" for axis in model.axes]
        shares = bars.local_shares(deviation, inside, max(spacing, 2), periodic)
        levels = np.square(deviation[inside]).mean(0)
        levels = levels + self._undrawn(times) / moments(model.channels)[1] ** 2
        levels *= np.exp([np.interp(times, centres, each) for each in logs])
        leads = np.maximum(times - self.guide.scene.times[-1], 0)
        levels += np.outer(self.guide.straying, leads**2)
        return np.sqrt(shares, dtype=deviation.dtype) * np.sqrt(levels, dtype=deviation.dtype)
