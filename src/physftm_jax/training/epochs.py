"""Epochs of the spatial stage, and the choice of the factors to keep.

Each epoch draws from its own seed, so a resumed run repeats an unbroken one exactly.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Protocol

import jax
import numpy as np

from physftm_jax import devices
from physftm_jax.errors import InputError, NumericalError
from physftm_jax.settings import Settings
from physftm_jax.training import spatial
from physftm_jax.training.examples import Example, Target, sensor_grid
from physftm_jax.training.losses import Constants, Losses, Matrices
from physftm_jax.training.progress import Progress


class Store(Protocol):
    """A list of pytrees, in memory or not. Those of another process are None."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...

    def __setitem__(self, index: int, item: Any, /) -> None: ...


def batches(count: int, size: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    order = random.permutation(count)
    return (order[first : first + size] for first in range(0, count, size))


def stack_host(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@dataclass(frozen=True)
class SpatialStage:
    """`slots` and `best_cores` hold one entry for each example, and change as it runs.

    `interior` marks the nodes where an equation may be asked to hold.
    """

    examples: Store
    truths: Store
    slots: Store
    best_cores: Store
    interior: np.ndarray
    constants: Constants
    settings: Settings

    def run_epoch(self, progress: Progress) -> Progress:
        settings, state, epoch = self.settings, progress.state, int(progress.epoch) + 1
        random = np.random.default_rng([settings.seed, 1, epoch])
        for indices in batches(len(self.examples), settings.batch_size, random):
            state, losses = self.run_step(state, indices, random)
        if not np.isfinite(losses).all():
            raise NumericalError(
                f"The training loss is not finite in epoch {epoch}; lower --learning_rate, "
                "or check the equation's coefficients and --pde_weight."
            )
        progress = progress._replace(epoch=epoch, state=state)
        if epoch % settings.check_every and epoch != settings.epochs:
            return progress
        error = self.error(state.coefficients)
        if not error < progress.best_error:
            return progress
        for index, slot in devices.held(self.slots):
            self.best_cores[index] = slot.cores
        return Progress(epoch, state, state.coefficients, epoch, error)

    def run_step(
        self, state: spatial.State, indices: Any, random: np.random.Generator
    ) -> tuple[spatial.State, Losses]:
        """One whole step on these examples, from gathering them to storing their cores."""
        own = [self.examples[index] for index in indices]
        # Every process gets the whole batch, so that batches and draws are those of one device.
        pairs = [each and (each, self.slots[i]) for i, each in zip(indices, own, strict=True)]
        pairs, nodes, mesh = devices.merged(pairs), None, devices.mesh()
        if self.constants.physics is not None:
            nodes = np.stack([self.collocation(example, random) for example, _ in pairs])
        batch, slots = stack_host(pairs)
        state, slots, losses = devices.localise(
            spatial.step(state, slots, batch, nodes, self.constants, self.settings, mesh), mesh
        )
        slots = jax.tree.map(np.asarray, slots)
        for position, index in enumerate(indices):
            if own[position] is not None:
                self.slots[index] = jax.tree.map(itemgetter(position), slots)
        return state, losses

    def error(self, coefficients: Matrices) -> float:
        """The RMSE of the stored cores against the truths, in units of the channels' spread."""
        tables, sums = self.constants.tables(coefficients), np.zeros(2)
        for index, truth in devices.held(self.truths):
            sums += float(_squared_error(truth, tables, self.slots[index].cores)), truth.count
        total, count = np.sum(devices.gather(sums), 0)
        return math.sqrt(total / count)

    def collocation(self, example: Example, random: np.random.Generator) -> np.ndarray:
        """Fresh flat grid indices at which to take the residual."""
        allowed, place = self.interior, self.settings.collocation
        if place != "anywhere":
            allowed = allowed & (sensor_grid(example) == (place == "sensors"))
        nodes = np.flatnonzero(allowed)
        if not nodes.size:
            raise InputError(f"No inner node suits --collocation={place}; use anywhere.")
        count = math.ceil(self.settings.collocation_ratio * allowed.size)
        return random.choice(nodes, count, replace=count > nodes.size, shuffle=False).astype(
            np.int32
        )


_squared_error = jax.jit(Target.squared_error)
