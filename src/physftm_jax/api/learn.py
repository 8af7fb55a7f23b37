"""Learning the default method's prior from a record."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from physftm_jax import devices
from physftm_jax.api.driver import Driver
from physftm_jax.api.sampling import BLOCK_VALUES, FOLDS, Reader, spread_out
from physftm_jax.basis.axes import Axis
from physftm_jax.caching import cached_property
from physftm_jax.errors import InputError
from physftm_jax.inference.learned import GridPrior, LearnedModel, Maps
from physftm_jax.inference.model import Channel
from physftm_jax.inference.posterior import condition
from physftm_jax.io.limits import MAX_CHANNEL_COUNT
from physftm_jax.settings import PriorSettings
from physftm_jax.solve.local import noise_floor
from physftm_jax.training import likelihood
from physftm_jax.training.likelihood import Fit, Guess
from physftm_jax.training.patches import Patch, Patches, describe, join
from physftm_jax.training.patterns import Snapshots, fit_history
from physftm_jax.training.progress import Progress
from physftm_jax.training.survey import Survey

PATCHES = 256
# Values in all snapshots together, and in the patterns.
_SNAPSHOT_VALUES, _PATTERN_VALUES = 2**24, 2**21
# Each gappy run costs a solve, so runs are taken until one frame of each makes this many values.
_FILLED_VALUES = 2**20
_MOST_SNAPSHOTS, _MOST_PATTERNS = 1024, 128
_LONGEST_HISTORY = 256
# The maps are kept if they make each held-out value likelier by this much, in log units.
_WORTHWHILE = 0.03
_TOO_SHORT = "Left out the mean field and patterns: there are too few frames to test them on."


def check_settings(settings: PriorSettings, axes: Sequence[Axis], channels: int) -> None:
    if settings.ranks is not None and len(settings.ranks) != len(axes):
        raise InputError(
            f"The ranks are {list(settings.ranks)}; give one for each space axis "
            f"({', '.join(axis.name for axis in axes)})."
        )
    if settings.noise is not None and len(settings.noise) not in (1, channels):
        raise InputError(f"The noise has {len(settings.noise)} values; give 1, or all {channels}.")


def run_fit(name: str, fit: Fit, epochs: int, driver: Driver) -> tuple[Guess, float]:
    def run_epoch(progress: Progress) -> Progress:
        if progress.best_epoch < progress.epoch:
            return progress._replace(epoch=epochs)
        steps, loss = fit.improve(progress.state if progress.epoch else fit.first())
        moving = progress.best_error - loss > 2e-3
        return Progress(progress.epoch + 1, steps, 0, progress.best_epoch + moving, loss)

    progress = driver.run(name, run_epoch, Progress(0, fit.origin, 0, 0, math.inf), epochs)
    return fit.result(progress.state), float(progress.best_error)


def first_model(
    axes: Sequence[Axis],
    channels: Sequence[Channel],
    step: float | None,
    clock: str,
    settings: PriorSettings,
) -> LearnedModel:
    """Where learning starts, for observations that come every `step`."""
    if len(channels) > MAX_CHANNEL_COUNT:
        raise InputError(
            f"The data have {len(channels)} variables, and the default method takes at most "
            f"{MAX_CHANNEL_COUNT} together; choose some, as --variables={channels[0].name}."
        )
    check_settings(settings, axes, len(channels))
    steps = None if settings.time_scale is None else settings.time_scale / (step or 1)
    return LearnedModel(
        axes=tuple(axes),
        channels=tuple(channels),
        frame_times=np.zeros(1),
        covariance=likelihood.first_guess(axes, channels, steps, settings).covariance,
        maps=Maps.blank([axis.size for axis in axes], len(channels)),
        time_step=step or (None if steps is None else 1.0),
        clock=clock,
        settings=settings,
    )


def learn_scales(
    start: LearnedModel, patches: Patches, evidence: float, driver: Driver
) -> tuple[LearnedModel, float]:
    """The prior that is the same everywhere, and its loss."""
    settings = start.settings
    fit = Fit(Guess(start.covariance), patches, likelihood.free_parts(settings), evidence)
    guess, loss = run_fit("Learning scales", fit, settings.epochs, driver)
    return dataclasses.replace(start, covariance=guess.covariance), loss


def pruned(model: LearnedModel) -> LearnedModel:
    """Without the scales that the least noise would drown, which are often the costliest."""
    variances, old = GridPrior(model, [a.unit for a in model.axes]).variances, model.covariance
    kept = (variances > noise_floor(variances.dtype) * variances.sum(0) / 2).mean(1) > 0.02
    kept[len(old.links) :] = kept[variances[: len(old.links)].mean(1).argmax()] = True
    if model.settings.length_scales is not None:
        return model
    names = ("lengths", "links", "tilts", "paces", "smooth")
    parts = {name: (part := getattr(old, name))[kept[: len(part)]] for name in names}
    return dataclasses.replace(model, covariance=dataclasses.replace(old, **parts))


@dataclass(frozen=True, eq=False)
class Learner:
    """The fits of one record, with its `survey`."""

    reader: Reader
    survey: Survey
    settings: PriorSettings
    driver: Driver

    @property
    def support(self) -> np.ndarray:
        """The frames that have observations, as [run, frame]."""
        return self.survey.support.reshape(self.reader.record.trajectory_count, -1)

    @cached_property
    def _blocks(self) -> list[tuple[int, np.ndarray]]:
        return self.reader.blocks(self.support)

    @cached_property
    def _patches(self) -> tuple[list[list[Patch]], float]:
        return self.reader.patches(self._blocks, PATCHES, self.reader.step, self.settings)

    @cached_property
    def _scales(self) -> tuple[LearnedModel, float]:
        reader, record = self.reader, self.reader.record
        start = first_model(
            record.axes, reader.channels, reader.step, record.time_units, self.settings
        )
        every = [patch for block in self._patches[0] for patch in block]
        patches = describe(every, start.maps, self._coordinates)
        start = dataclasses.replace(start, domain=reader.domain)
        return learn_scales(start, patches, self._patches[1], self.driver)

    @property
    def _coordinates(self) -> list[np.ndarray]:
        return [axis.unit for axis in self.reader.record.axes]

    def scales(self) -> LearnedModel:
        """The prior that is the same everywhere, which is all that a gappy record alone gets."""
        return pruned(self._scales[0])

    def everything(self) -> LearnedModel:
        """The scales, and whichever of the maps and the history help on held-out parts."""
        return pruned(self._with_history(self._with_maps()))

    def _place(self, run: int, frames: np.ndarray) -> np.ndarray:
        """Where frames lie in the record, from 0 to 1. Many runs each lie at one place."""
        runs, length = self.support.shape
        within = np.full(len(frames), 0.5) if runs >= FOLDS else (frames + 0.5) / length
        return (run + within) / runs

    def _snapshots(self, hidden: np.ndarray | None) -> tuple[Snapshots, np.ndarray]:
        """Frames from all over the record with their gaps filled, and their places."""
        reader, grid = self.reader, GridPrior(self.scales(), self._coordinates)
        runs = np.flatnonzero(self.support.any(1))
        if self.survey.counts[reader.inside].min() < self.survey.possible:
            runs = runs[spread_out(max(_FILLED_VALUES // reader.frame, 2 * FOLDS), len(runs))]
        pairs = np.argwhere(self.support[runs])
        count = min(_MOST_SNAPSHOTS, max(_SNAPSHOT_VALUES // reader.frame, 16))
        pairs, fields, places, room = pairs[spread_out(count, len(pairs))], [], [], None
        for index in np.unique(pairs[:, 0]):
            run, own = int(runs[index]), pairs[pairs[:, 0] == index, 1]
            for frames in np.array_split(
                own, math.ceil(len(own) * min(reader.frame / BLOCK_VALUES, 1))
            ):
                field, times = reader(run, frames), reader.record.times[frames]
                if hidden is not None:
                    field[hidden] = np.nan
                gaps = np.isnan(field)
                if gaps.all():
                    field = np.zeros_like(field)
                elif gaps[reader.inside].any():
                    posterior = condition(grid, field, times, room=room, tolerance=1e-2)
                    field, room = np.where(gaps, posterior(times), field), posterior.room
                fields.append(field)
                places.append(self._place(run, frames))
                self.driver.reporter.advance("Gathering fields", sum(map(len, places)), len(pairs))
        periodic = [axis.boundary == "periodic" for axis in reader.record.axes]
        return Snapshots(np.concatenate(fields, -1), reader.inside, periodic), np.concatenate(
            places
        )

    def _with_maps(self) -> LearnedModel:
        """Each patch is judged by maps from the other parts of the record."""
        (plain, plain_loss), reader, settings = self._scales, self.reader, self.settings
        if len(self._blocks) < 2:
            self.driver.reporter.note(_TOO_SHORT)
            return plain
        unseen, hidden = self.survey.counts == 0, None
        if unseen[reader.inside].mean() > 0.2:
            # Maps are exact at fixed sensors, so some are hidden to learn their worth elsewhere.
            hidden = unseen | (np.random.default_rng(settings.seed).random(unseen.shape) < 0.3)
        snapshots, places = self._snapshots(hidden)
        most = min(_MOST_PATTERNS, _PATTERN_VALUES // reader.frame)
        # On a grid with room for only a few patterns, they would slow CG several times.
        most = most if most >= _MOST_PATTERNS // 4 else 0
        count = min(most if settings.patterns is None else settings.patterns, len(places) - 1)
        parts = []
        for fold in np.array_split(np.arange(len(self._blocks)), min(FOLDS, len(self._blocks))):
            own = np.concatenate([self._place(*self._blocks[index]) for index in fold])
            margin = 0 if len(self.support) >= FOLDS else 0.03
            others = (places < own.min() - margin) | (places > own.max() + margin)
            if others.sum() < 2:
                self.driver.reporter.note(_TOO_SHORT)
                return plain
            maps = snapshots.maps(others, count, hidden)
            patches = [patch for index in fold for patch in self._patches[0][index]]
            parts.append(describe(patches, maps, self._coordinates))
        start = likelihood.with_maps(Guess(plain.covariance), maps)
        fit = Fit(start, join(parts), likelihood.free_parts(settings), self._patches[1])
        guess, loss = run_fit("Learning patterns", fit, settings.epochs, self.driver)
        if loss > plain_loss - _WORTHWHILE:
            self.driver.reporter.note("Left out the mean field and patterns, which did not help.")
            return plain
        if hidden is not None:
            snapshots, _ = self._snapshots(None)
        maps = snapshots.maps(np.ones(len(places), bool), count, None if hidden is None else unseen)
        maps = maps._replace(mean=guess.mean * maps.mean)
        return dataclasses.replace(plain, covariance=guess.covariance, maps=maps)

    def _with_history(self, model: LearnedModel) -> LearnedModel:
        (runs, length), times = self.support.shape, self.reader.record.times
        if (
            runs < FOLDS
            or not 3 <= length <= _LONGEST_HISTORY
            or self.settings.time_scale is not None
        ):
            return model
        products: list[np.ndarray | None] = [None] * runs
        for run in range(runs):
            if devices.owns(run):
                field = self.reader.read(run, np.arange(length))
                whole = ~np.isnan(field).any(-1)
                if whole.any():
                    series = field[whole].astype(np.float64) - model.maps.mean[whole, None]
                    products[run] = series.T @ series / len(series)
            self.driver.reporter.advance("Learning the course in time", run + 1, runs)
        found = [each for each in devices.merged(products) if each is not None]
        if len(found) < FOLDS:
            return model
        shares = GridPrior(model, self._coordinates).variances.mean(1)
        steady = np.tensordot(shares / shares.sum(), model.in_time(times, times, False), 1)
        history, weight = fit_history(found, steady)
        if not weight:
            return model
        return dataclasses.replace(
            model, frame_times=times, history=history, history_weight=float(weight)
        )


def describe_prior(model: LearnedModel) -> str:
    """The main scale and the noise, in physical units."""
    covariance = model.covariance
    main = np.square(covariance.links).sum((1, 2, 3)).argmax()
    lengths = ", ".join(
        f"{length * axis.extent:.3g} along {axis.name}"
        for length, axis in zip(covariance.lengths[main], model.axes, strict=True)
    )
    noise = ", ".join(
        f"{level:.2{'%' if channel.logarithm else 'g'}} in {channel.name}"
        for level, channel in zip(model.noise, model.channels, strict=True)
    )
    extra = f" and {model.maps.pattern_count} patterns" * (model.maps.pattern_count > 0)
    return (
        f"The prior has {len(covariance.links)} scales{extra}. The strongest is {lengths}; "
        f"the noise is {noise}."
    )
