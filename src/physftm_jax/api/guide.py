"""One run under an equation: its trial, the trust that it earns, and its course at any time."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.api.equations import Statement, physical_extents
from physftm_jax.api.given import GivenFields
from physftm_jax.api.sampling import Reader
from physftm_jax.assimilation import trust
from physftm_jax.assimilation.coefficients import estimate
from physftm_jax.assimilation.course import Trial, final_course, forecast_growth, try_course
from physftm_jax.assimilation.scene import Scene
from physftm_jax.basis.axes import Axis
from physftm_jax.basis.tucker import transform
from physftm_jax.caching import cached_property
from physftm_jax.errors import NumericalError
from physftm_jax.inference import holdouts
from physftm_jax.inference.calibration import like_the_gaps
from physftm_jax.inference.learned import GridPrior
from physftm_jax.inference.model import moments, normalise
from physftm_jax.io.disk_backed_list import DiskBackedList
from physftm_jax.io.sources.counts import ObservationCounts
from physftm_jax.io.sources.gridded import GriddedSource
from physftm_jax.io.sources.matching import MaskedGrid
from physftm_jax.physics.boxes import Box, make_box
from physftm_jax.physics.equation import Equation
from physftm_jax.physics.stepping import Known, only_diffuses

# Modes for each sensor and channel, and in all. With diffusion alone, they cost far less.
_MODES_EACH, _FEWEST_MODES, _MOST_MODES, _MOST_DIFFUSING = 8, 2**11, 2**15, 2**17
_MOST_SENSORS, _MOST_VALUES = 2**16, 2**27
_TRIAL_VALUES, _TRIAL_FRAMES = 2**24, (16, 256)
# A forecast ends at this normalised variance, or after this many times the observed span.
_USELESS, _LONGEST_LEAD = 0.25, 10


@dataclass(frozen=True, eq=False)
class Guide:
    """`times` are those at which to answer. `grid` is the learned prior on the source's grid."""

    statement: Statement
    grid: GridPrior
    record: GriddedSource
    run: int
    source: MaskedGrid
    coverage: ObservationCounts
    times: np.ndarray
    window: tuple[int, int]

    @cached_property
    def _frames(self) -> np.ndarray:
        return np.flatnonzero(self.coverage.frames)

    @cached_property
    def _trial_frames(self) -> np.ndarray:
        count = np.clip(_TRIAL_VALUES // self.grid.maps.mean.size, *_TRIAL_FRAMES)
        return self._frames[:count]

    @cached_property
    def _nodes(self) -> np.ndarray:
        """The sensors that the equation is fitted to. One on a zero boundary says nothing."""
        nodes = self.coverage.nodes.copy()
        for index, x in enumerate(self.source.coordinates):
            if self.grid.model.axes[index].boundary == "zero":
                np.moveaxis(nodes, index, 0)[np.abs(x - 0.5) > 0.5 - 1e-6] = False
        most = min(_MOST_VALUES // (len(self._frames) * len(self.record.variables)), _MOST_SENSORS)
        return np.sort(np.random.default_rng(0).permutation(np.flatnonzero(nodes))[:most])

    def at_nodes(self, field: np.ndarray) -> np.ndarray:
        return field[np.unravel_index(self._nodes, self.record.shape)]

    @property
    def _unknown(self) -> list[str]:
        return self.statement.law.unknown(len(self.record.axes), bool(self.statement.velocity))

    def _box(self, equation: Equation) -> Box:
        axes, statement = self.grid.model.axes, self.statement
        modes = _MODES_EACH * len(self._nodes) * len(statement.channels)
        modes = min(max(modes, _FEWEST_MODES), _MOST_MODES)
        if only_diffuses(equation, Known(forcing=statement.forcing)):
            modes = _MOST_DIFFUSING
        fine = list(map(_as_fine, axes, self.source.coordinates))
        sines = len(equation.evolving) == len(equation.channels)
        return make_box(fine, modes, extents=physical_extents(axes), sines=sines)

    @cached_property
    def _posed(self) -> Scene:
        """The scene, with 1 for each unknown coefficient."""
        law, channels, forcing, velocity = self.statement
        model, record = self.grid.model, self.record
        equation = law.definition(**law.coefficients, **dict.fromkeys(self._unknown, 1.0))
        box = self._box(equation)
        coordinates, inside = self.source.coordinates, self.source.inside
        given = GivenFields(
            forcing, velocity, record, self.run, model.axes, coordinates, box, inside
        )
        values = np.concatenate(
            [
                self.at_nodes(block)
                for block in record.iterate_blocks(self.run, domain=self.source.domain)
            ],
            -1,
        )
        noise = model.settings.noise
        return Scene(
            equation,
            box,
            given,
            channels,
            model.axes,
            physical_extents(model.axes),
            coordinates,
            self._nodes,
            values[..., self._frames],
            record.times[self._frames],
            None if noise is None else np.broadcast_to(np.square(noise), len(channels)),
        )

    @cached_property
    def _field(self) -> np.ndarray:
        reader = Reader(self.record, self.grid.model.channels, self.source.domain)
        return reader(self.run, self._trial_frames)

    @cached_property
    def held_out(self) -> tuple[np.ndarray, np.ndarray]:
        """The trial's hidden values, and its blank frames."""
        seen, seed = ~np.isnan(self._field), self.grid.model.settings.seed
        hidden = next(
            iter(like_the_gaps(seen, self.source.inside, None, seed)), np.zeros_like(seen)
        )
        hidden, blank = holdouts.sparing(seen, hidden), np.zeros(seen.shape[-1], bool)
        observed = self.record.times[self._frames]
        if not np.isin(self.times, observed).all():
            gaps = holdouts.gap_lengths(observed, self.times)
            blank = holdouts.support(holdouts.frames(seen, np.random.default_rng([seed, 5]), gaps))
        return hidden, blank

    def shortened(self, scene: Scene) -> Scene:
        count = len(self._trial_frames)
        return scene.changed(values=scene.values[..., :count], times=scene.times[:count])

    @cached_property
    def problem(self) -> str | None:
        """Why the equation cannot be used on this run, if it cannot."""
        if len(self._frames) < 2:
            return "One frame cannot check it."
        hidden = self.at_nodes(self.held_out[0])
        seen = ~np.isnan(self.at_nodes(self._field))
        if not (hidden.any((0, 2)).all() and (seen & ~hidden).any((0, 2)).all()):
            return "There are too few sensors to check it on."
        try:
            if any(each.weights.any() for each in self.trusts):
                self.cores  # noqa: B018 (it may still blow up after the trial's frames)
        except NumericalError as error:
            return str(error)
        return None

    @cached_property
    def estimates(self) -> dict[str, float]:
        if not (unknown := self._unknown):
            return {}
        return estimate(
            self.shortened(self._posed.readings[-1]), unknown, self.at_nodes(self.held_out[0])
        )

    @cached_property
    def _best(self) -> tuple[Scene, Trial]:
        (hidden, blank), tried = self.held_out, []
        for scene in self._posed.readings:
            equation = dataclasses.replace(scene.equation, **self.estimates)  # type: ignore[type-var]
            scene = scene.changed(equation=equation)
            tried.append((scene, try_course(self.shortened(scene), self.at_nodes(hidden), blank)))
        return min(tried, key=lambda pair: pair[1].error)

    @property
    def scene(self) -> Scene:
        return self._best[0]

    @property
    def trial(self) -> Trial:
        return self._best[1]

    @cached_property
    def trusts(self) -> tuple[trust.Trust, trust.Trust]:
        """On observed frames, and on those between."""
        model, times = self.grid.model, self.record.times[self._trial_frames]
        course = np.empty_like(self._field, order="F")
        for frame, cores in enumerate(self.trial.cores):
            course[..., frame] = self.decode([cores], self.source)[..., 0]
        lined_up = model.lines_up(self.record.times)
        contest = trust.Contest(self.grid, self._field, course, times, *self.held_out, lined_up)
        observed, between = trust.weigh(
            contest,
            lambda: self.course(times, self.source),
            self.source.inside,
            self.noise_shares,
            *self.window,
        )
        # Frames that are too few to blank one say nothing of the times between them.
        if not (self.held_out[1].any() or np.isin(self.times, self.scene.times).all()):
            between = trust.Trust(False, 0 * between.weights, between.plain, between.plain)
        return observed, between

    @property
    def noise_shares(self) -> np.ndarray:
        return self.scene.noises / moments(self.grid.model.channels)[1][:, 0] ** 2

    @cached_property
    def stops(self) -> np.ndarray:
        observed = self.record.times[self._frames]
        reached = (self.times >= observed[0]) & (self.times <= self.last_time)
        return np.union1d(self.times[reached], observed)

    @cached_property
    def straying(self) -> np.ndarray:
        """How a forecast's normalised variance grows, for each channel, over the lead squared."""
        if self.times.max() <= self.scene.times[-1]:
            return np.zeros(len(self.record.variables))
        std = moments(self.grid.model.channels)[1][:, 0]
        return forecast_growth(self.shortened(self.scene), self.trial.plan) / std**2

    @cached_property
    def last_time(self) -> float:
        """Until when a forecast is of use."""
        first, last = self.scene.times[[0, -1]]
        useful = np.sqrt(_USELESS / max(self.straying.max(), 1e-300))
        return last + min(useful, _LONGEST_LEAD * (last - first))

    @cached_property
    def cores(self) -> DiskBackedList:
        return DiskBackedList(final_course(self.scene, self.trial.plan, self.stops))

    def decode(self, cores: Sequence[np.ndarray], place: MaskedGrid) -> np.ndarray:
        """The normalised field [*space, channel, time] of these frames' cores."""
        pairs = zip(self._posed.box.factors, place.coordinates, strict=True)
        tables = [factor(x, 0, np).astype(cores[0].dtype) for factor, x in pairs]
        frames = np.stack([_decode(tables, each) for each in cores])
        return normalise(self.grid.model.channels, np.moveaxis(frames, (0, 1), (-1, -2)))

    def at(self, shelf: DiskBackedList, times: np.ndarray, place: MaskedGrid) -> np.ndarray:
        return self.decode([shelf[index] for index in np.searchsorted(self.stops, times)], place)

    def course(self, times: np.ndarray, place: MaskedGrid) -> np.ndarray:
        return self.at(self.cores, times, place)


def _as_fine(axis: Axis, unit: np.ndarray) -> Axis:
    """A model's whole axis, with even nodes about as close as the data's."""
    cells, ends = max(round(1 / np.abs(np.diff(unit)).mean()), 2), axis.boundary != "periodic"
    nodes = np.linspace(axis.origin, axis.origin + axis.extent, cells + ends, endpoint=ends)
    return dataclasses.replace(axis, coordinates=tuple(nodes))


@jax.jit
def _decode(tables: Sequence[jax.Array], cores: np.ndarray) -> jax.Array:
    return transform(tables, jnp.moveaxis(cores, -1, 0))
