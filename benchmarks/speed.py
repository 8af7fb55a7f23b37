"""Time the core solve and a whole training step beside the PyTorch baseline.

All of them work on one training batch at the published size: 8 trajectories, 15% sensors, five CG
iterations. Where JAX finds a GPU, both use it. Run it on an idle machine:

    python benchmarks/speed.py --datasets=ac2d,ns2d,heat3d
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags, logging

import baseline
import physftm_jax as pf
from physftm_jax.api.train_paper import prepare
from physftm_jax.datasets.simulators import SIMULATORS
from physftm_jax.evaluation.protocols import sensor_masks
from physftm_jax.io.sources.gridded import open_gridded_source
from physftm_jax.physics.laws import make_law
from physftm_jax.training import spatial

sys.path.append(str(Path(__file__).resolve().parent.parent / "experiments"))
from profiles import PUBLISHED

DATASETS = flags.DEFINE_list("datasets", "ac2d", "Any of ac2d, ns2d and heat3d.")
REPEATS = flags.DEFINE_integer("repeats", 2, "Timed runs of the baseline; the fastest counts.")

BATCH, ITERATIONS = 8, 5


def timed(function: Callable[[], Any], repeats: int) -> tuple[list[float], Any]:
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = jax.block_until_ready(function())
        seconds.append(time.perf_counter() - began)
    return seconds, result


def measure(name: str) -> None:
    simulator = SIMULATORS[name]
    periodic = list(simulator.axis_names) if simulator.boundary == "periodic" else None
    record = open_gridded_source(pf.simulate(name, trajectories=BATCH), periodic=periodic)
    masks = np.stack([*sensor_masks(record.shape, 0.15, "train", BATCH, total=200)])
    # With no tolerance, nothing stops before its fifth iteration.
    settings = pf.Settings(**PUBLISHED[name], cg_tolerance=0, cg_iterations=ITERATIONS)
    forcing = None if simulator.forcing is None else "forcing"
    job = prepare(record, settings, None, make_law(simulator.equation), forcing, masks)
    # Factors of about the size that training gives them, so that the sensors outweigh the prior.
    factors = pf.init_factors(record.axes, settings.ranks, norm=0.5)
    coordinates, frames = [axis.unit for axis in record.axes], np.arange(len(record.times))
    fields = np.stack(
        [pf.normalise(job.packer.channels, record.read(i, frames)) for i in range(BATCH)]
    )
    start = np.full((BATCH, *settings.ranks, *fields.shape[-2:]), 0.5, np.float32)

    width = int(masks.sum(-1).max())
    rows = pf.stack(
        [pf.pack_rows(coordinates, *each, width) for each in zip(fields, masks, strict=True)]
    )
    prior, options = pf.SmoothPrior(), {"tolerance": 0.0, "max_iterations": ITERATIONS}
    guess = jax.device_put(start)
    (first, *solves), solution = timed(
        lambda: pf.solve_batch(prior, factors, rows, guess, **options), 11
    )
    state, random = spatial.init(factors, settings), np.random.default_rng(0)
    (first_step, *steps), _ = timed(lambda: job.stage.run_step(state, range(BATCH), random), 31)
    solve, step = statistics.median(solves), statistics.median(steps)
    components = len(job.stage.examples[0].components)
    print(f"{name} on {jax.devices()[0].device_kind}; a step has {components} time components")
    print(f"  our core solve         {solve:8.3f} s   ({first:.1f} s with compiling)")
    print(f"  our whole step         {step:8.3f} s   ({first_step:.1f} s with compiling)")

    tables = [np.asarray(factor(x)) for factor, x in zip(factors, coordinates, strict=True)]
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    for label, size in (("batch of 8", BATCH), ("one by one", 1)):
        parts = [slice(i, i + size) for i in range(0, BATCH, size)]
        solvers = [
            baseline.make_solver(
                tables, fields[part], masks[part], start[part], prior.ridge, prior.smoothing, device
            )
            for part in parts
        ]
        seconds, cores = timed(lambda s=solvers: [each(ITERATIONS) for each in s], REPEATS.value)
        cores = np.concatenate([each.cpu() for each in cores])
        gap = np.linalg.norm(cores - solution.cores) / np.linalg.norm(solution.cores)
        best = min(seconds)
        print(
            f"  baseline, {label}   {best:8.3f} s   {best / solve:.0f}× our solve, "
            f"{best / step:.0f}× our step; the cores differ by {gap:.0e}"
        )
        if not gap < 1e-3:
            raise SystemExit("The two solves disagree, so their times cannot be compared.")


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    for name in DATASETS.value:
        measure(name)


if __name__ == "__main__":
    app.run(main)
