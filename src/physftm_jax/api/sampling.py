"""Reading bounded samples of a record, from which a prior is learned."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from physftm_jax import devices
from physftm_jax.inference.learned import GridPrior, LearnedModel
from physftm_jax.inference.model import Channel, inside, normalise
from physftm_jax.io.sources.gridded import GriddedSource
from physftm_jax.settings import PriorSettings
from physftm_jax.training.patches import Patch, Patches, cut_patches, describe, useful_patches

FOLDS = 4
BLOCK_VALUES = 2**22
_BLOCKS = 16

# This many patches as a model sees them, and about how many independent values they are drawn from.
Sampler = Callable[[LearnedModel, int], tuple[Patches, float]]


def spread_out(count: int, total: int) -> np.ndarray:
    """One index from each of `count` equal parts. Even steps could hit one phase of every run."""
    steps = np.arange(min(count, total))
    offsets = steps * (math.sqrt(5) - 1) / 2 % 1
    return np.unique(((steps + offsets * (count < total)) * total / len(steps)).astype(int))


@dataclass(frozen=True, eq=False)
class Reader:
    """A record as normalised fields, without what lies outside the domain or off the sensors."""

    record: GriddedSource
    channels: Sequence[Channel]
    domain: np.ndarray | None
    sensors: Sequence[np.ndarray] | None = None

    def __call__(self, run: int, frames: np.ndarray) -> np.ndarray:
        """The run's own process reads these frames, and sends them to the others."""
        return devices.on_owner(run, lambda: self.read(run, frames))

    def read(self, run: int, frames: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            field = normalise(self.channels, self.record.read(run, frames, domain=self.domain))
        if self.sensors is not None:
            field[~self.sensors[run]] = np.nan
        return field

    @property
    def frame(self) -> int:
        return math.prod(self.record.shape) * len(self.channels)

    @property
    def inside(self) -> np.ndarray:
        return inside(self.domain, self.record.shape)

    @property
    def step(self) -> float | None:
        times = self.record.times
        return float(np.median(np.diff(times))) if len(times) > 1 else None

    def blocks(self, support: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Runs and frames that sample the record, where `support` [run, frame] has observations."""
        length = int(np.clip(min(BLOCK_VALUES // self.frame, support.sum() // FOLDS), 6, 128))
        blocks = [
            (run, frames)
            for run, seen in enumerate(support)
            if seen.any()
            for frames in np.array_split(np.flatnonzero(seen), math.ceil(seen.sum() / length))
        ]
        return [blocks[index] for index in spread_out(_BLOCKS, len(blocks))]

    def patches(
        self,
        blocks: Sequence[tuple[int, np.ndarray]],
        count: int,
        step: float | None,
        settings: PriorSettings,
    ) -> tuple[list[list[Patch]], float]:
        """Each block's patches, and about how many independent values they are drawn from."""
        random, patches, values = np.random.default_rng(settings.seed), [], 0
        nodes, each = np.zeros(self.record.shape, bool), math.ceil(count / len(blocks))
        for run, frames in blocks:
            field, times = self(run, frames), self.record.times[frames] / (step or 1)
            patches.append(
                cut_patches(field, times, self.record.axes, each, settings.sensor_ratio, random)
            )
            seen = ~np.isnan(field)
            nodes, values = nodes | seen.any((-2, -1)), values + int(seen.sum())
        useful = math.ceil(useful_patches(values, len(self.channels)) / len(blocks))
        evidence = min(values, 10 * int(nodes.sum()) * len(self.channels))
        return [block[:useful] for block in patches], evidence

    def sampler(self, support: np.ndarray, coordinates: Sequence[np.ndarray]) -> Sampler:
        """For a record at these unit coordinates."""

        def sample(model: LearnedModel, count: int) -> tuple[Patches, float]:
            blocks, evidence = self.patches(
                self.blocks(support), count, model.time_step, model.settings
            )
            every = [patch for block in blocks for patch in block]
            return describe(every, GridPrior(model, coordinates).maps, coordinates), evidence

        return sample
