"""What tests/test_devices.py runs on several devices: `python device_job.py DIRECTORY [flags]`."""

import contextlib
import pickle
import sys
from pathlib import Path

import jax
import numpy as np

import physftm_jax as pf
from helpers import make_axes
from physftm_jax.api.driver import Driver
from physftm_jax.cli.main import main
from physftm_jax.io.arrays import read_arrays
from physftm_jax.io.outputs import reserve_output
from physftm_jax.io.sources.gridded import GriddedSource

SIMULATE = ["simulate", "--dataset=ac2d", "--trajectories=7", "--size=8", "--frames=5"]
# 35 windows in batches of 5, which neither 2 nor 4 devices divide.
PAPER = {
    "method": "paper",
    "periodic": "x,y",
    "equation": "allen_cahn",
    "coefficients": {"diffusivity": 1e-4, "rate": 5 / 6},
    "ranks": (3, 3),
    "sensor_ratio": 0.6,
    "batch_size": 5,
    "epochs": 4,
    "learning_rate": 1e-2,
    "temporal_epochs": 2,
    "temporal_width": 4,
}


class InterruptingReporter(pf.Reporter):
    """Records the notes, and raises `KeyboardInterrupt` at a stage name and epoch."""

    def __init__(self, *at):
        self.at, self.notes = at, []

    def note(self, text):
        self.notes.append(text)

    def advance(self, stage, done, total, **figures):
        if (stage, done) == self.at:
            raise KeyboardInterrupt


def train(data, out, *interrupt_at):
    with contextlib.suppress(KeyboardInterrupt):
        pf.train(data, out=out, reporter=(reporter := InterruptingReporter(*interrupt_at)), **PAPER)
    return reporter


def train_to_temporal_checkpoint(data, out):
    """The notes of a run up to its last checkpoint, and the network and moments in that."""
    notes = train(data, out, "Temporal stage", PAPER["temporal_epochs"]).notes
    return notes, read_arrays(out.with_suffix(".resume") / "temporal_stage" / "progress" / "0")


def solve_with_gradient():
    """The cores of five trajectories, and the gradient of their squared norm in the ridge."""
    axes, rng = make_axes([9]), np.random.default_rng(0)
    factors = pf.init_factors(axes, (4,))
    observations = [
        pf.pack_rows([axes[0].unit], values) for values in rng.random((5, 9, 1, 3), "f4")
    ]

    def compute_squared_norm(ridge):
        cores = pf.solve_batch(pf.SmoothPrior(ridge, 1e-3), factors, pf.stack(observations)).cores
        return (cores**2).sum(), cores

    return jax.jit(jax.grad(compute_squared_norm, has_aux=True))(1e-3)


def reconstruct(directory, method, out):
    files = [
        f"--data={directory}/gappy.nc",
        f"--model={directory}/{method}",
        f"--out={directory}/{out}",
    ]
    return main(["reconstruct", *files, "--nouncertainty"])


def run_on_four_devices(directory):
    assert jax.device_count() == 4
    assert main([*SIMULATE, f"--out={directory}/simulated_4.nc"]) == 0
    train(directory / "runs.nc", directory / "relay", "Spatial stage", 2)
    assert reconstruct(directory, "paper", "paper_4.nc") == 0
    pickle.dump(jax.device_get(solve_with_gradient()), (directory / "solved_4").open("wb"))


def run_in_two_processes(directory, flags):
    assert main([*SIMULATE, f"--out={directory}/simulated_2.nc", *flags]) == 0
    process_index, read, runs = jax.process_index(), GriddedSource.read, set()

    def read_and_record(record, run, *args, **kwargs):
        runs.add(run)
        return read(record, run, *args, **kwargs)

    GriddedSource.read = read_and_record
    notes = train(directory / "runs.nc", directory / "relay", "Temporal stage", 1).notes
    assert "Spatial stage: resuming after epoch 2." in notes
    assert reconstruct(directory, "paper", "paper_2.nc") == 0
    assert (
        main(["train", f"--data={directory}/runs.nc", f"--out={directory}/default_2", "--epochs=1"])
        == 0
    )
    assert reconstruct(directory, "default", "default_2.nc") == 0
    assert runs == set(range(process_index, 7, 2))

    # Process 0 holds the lock for the job, and its error reaches every process.
    with reserve_output(directory / "locked.nc", False):
        assert main([*SIMULATE, f"--out={directory}/locked.nc"]) == 1

    def read_or_raise(record, run, frames, *args):
        # Only the solves read without counting what is dropped, so the output is partly written.
        if run == 3 and not args:
            raise pf.InputError("Trajectory 3 is corrupt.")
        return read(record, run, frames, *args)

    GriddedSource.read = read_or_raise
    assert reconstruct(directory, "paper", "broken.nc") == 1


if __name__ == "__main__":
    Driver.pause = staticmethod(lambda seconds: -1)
    directory, flags = Path(sys.argv[1]), sys.argv[2:]
    run_in_two_processes(directory, flags) if flags else run_on_four_devices(directory)
