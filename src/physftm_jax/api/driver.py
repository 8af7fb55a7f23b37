"""Running a stage's epochs, with progress and checkpoints."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from physftm_jax import devices
from physftm_jax.api.reporting import Reporter
from physftm_jax.io.checkpoints import restore_checkpoint, save_checkpoint
from physftm_jax.io.disk_backed_list import DiskBackedList
from physftm_jax.training.progress import Progress


@dataclass(frozen=True)
class Driver:
    """Runs epochs. Checkpoints go into `folder`, if any, and take at most 5% of the time."""

    folder: Path | None
    reporter: Reporter

    @staticmethod
    def pause(seconds: float) -> float:
        """How long to train after a checkpoint that took this long to save."""
        return max(3.0, 20 * seconds)

    def run(
        self,
        name: str,
        run_epoch: Callable[[Progress], Progress],
        progress: Progress,
        epochs: int,
        shelves: Sequence[DiskBackedList] = (),
        sharded: bool = False,
    ) -> Progress:
        """All processes run a `sharded` epoch. Process 0 runs any other, so that they all agree."""
        path = self.folder and self.folder / name.lower().replace(" ", "_")
        if path and devices.on_first(path.exists):
            progress = restore_checkpoint(path, progress, shelves)
            self.reporter.note(f"{name}: resuming after epoch {progress.epoch}.")
        due = time.monotonic() + self.pause(0)
        while progress.epoch < epochs:
            epoch = partial(run_epoch, progress)
            progress = epoch() if sharded else devices.on_first(epoch)
            if path and (progress.epoch == epochs or devices.gather(time.monotonic() > due)[0]):
                began = time.monotonic()
                save_checkpoint(path, progress, shelves)
                ended = time.monotonic()
                due = ended + self.pause(ended - began)
            scored = {"error": float(progress.best_error)} if progress.best_error < math.inf else {}
            self.reporter.advance(name, int(progress.epoch), epochs, **scored)
        return progress
