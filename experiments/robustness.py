"""Reconstruction with an equation under noise, unknown or wrong physics, and on other problems."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax import LearnedModel
from physftm_jax.api.simulate import make_simulator
from physftm_jax.datasets.simulators import NS2D, Simulator
from physftm_jax.evaluation.metrics import Pool, interval_scores, subset_errors
from physftm_jax.evaluation.protocols import support_frames
from physftm_jax.io import simulations
from physftm_jax.io.sources.gridded import GriddedSource, open_gridded_source
from physftm_jax.physics.laws import coefficients_of
from scoring import rebuild
from sources import Simulated

TRAJECTORIES = 3
NOISE = 0.05
VARIANTS = (
    "clean",
    "noisy",
    "no_coefficients",
    "doubled_coefficients",
    "halved_coefficients",
    "wrong_equation",
    "no_model",
    "other_problem",
)
# No other built-in equation has the flow's channels, so that one loses its forcing.
_WRONG: dict[str, dict[str, Any]] = {
    "ac2d": {"equation": "heat", "coefficients": {"diffusivity": 1e-4}},
    "ns2d": {"forcing": xr.DataArray(0.0)},
    "heat3d": {"equation": "allen_cahn", "coefficients": {"diffusivity": 0.01, "rate": 1.0}},
}
_OTHER = {
    "ac2d": {"diffusivity": 2.5e-4, "rate": 1.5},
    "ns2d": {"viscosity": 3e-4},
    "heat3d": {"diffusivity": 0.004},
}


@dataclasses.dataclass(frozen=True)
class _Sheared(NS2D):
    """Driven by two crossed shear waves."""

    @staticmethod
    def _forcing(size: int) -> np.ndarray:
        x = 2 * np.pi * np.arange(size) / size
        return np.add.outer(0.1 * np.sin(x), 0.2 * np.cos(2 * x))


def _other_problem(source: Simulated) -> tuple[Simulator, GriddedSource]:
    """Other coefficients, forcing and size, on a grid half as fine along y as along x."""
    usual = make_simulator(source.name, _OTHER[source.name], **source.profile.sizes)
    size, steps = usual.size * 3 // 4, {"y": 2}
    if source.name == "ac2d":
        size, steps = 2 * size, {"x": 2, "y": 4}
    kind: Callable[..., Simulator] = _Sheared if isinstance(usual, NS2D) else type(usual)
    size += usual.boundary == "zero" and size % 2 == 0
    simulator = kind(size, usual.frames, usual.duration, usual.equation)
    dataset = simulations.skeleton(simulator, range(TRAJECTORIES), simulator.times, 1)
    fields = np.stack([simulator.trajectory(index, 1) for index in range(TRAJECTORIES)])
    for channel, name in enumerate(simulator.equation.channels):
        dataset[name] = simulations.frame_dims(simulator), fields[:, :, channel]
    thinned = dataset.isel({name: slice(None, None, step) for name, step in steps.items()})
    return simulator, open_gridded_source(thinned)


def score_variant(
    source: Simulated, variant: str, protocol: str, ratio: float, model: LearnedModel
) -> dict[str, float]:
    """Off-sensor RMSE with the equation and, as `plain_`, without it."""
    simulator, record = make_simulator(source.name, **source.profile.sizes), source.record("fine")
    if variant == "other_problem":
        simulator, record = _other_problem(source)
    runs, truth = min(TRAJECTORIES, record.trajectory_count), coefficients_of(simulator.equation)
    masks = source.draw(record.shape, ratio, "test", runs)
    supports = support_frames(protocol, len(record.times), ratio, "test", runs)

    factor = {"doubled_coefficients": 2, "halved_coefficients": 0.5}.get(variant, 1)
    physics = {
        "equation": simulator.equation.name,
        "coefficients": {name: factor * value for name, value in truth.items()},
        "forcing": record.dataset.get("forcing"),
    }
    physics |= {"no_coefficients": {"coefficients": {}}, "wrong_equation": _WRONG[source.name]}.get(
        variant, {}
    )
    shared: dict[str, Any] = {"noise_share": NOISE * (variant == "noisy")}
    untrained = variant in ("no_model", "other_problem")
    if untrained:
        shared["periodic" if simulator.boundary == "periodic" else "zero_boundary"] = [
            *simulator.axis_names
        ]

    pool, figures = Pool(), []
    for run, (sensors, support) in enumerate(zip(masks, supports, strict=True)):
        seen = sensors[..., None, None] & support
        common = None if untrained else model, record, run, seen
        results = {"": rebuild(*common, variant == "noisy", **shared, **physics)}
        # The others' plain errors are those of the clean run.
        if untrained or variant in ("clean", "noisy"):
            results["plain_"] = rebuild(*common, **shared, equation="none")
        for prefix, each in results.items():
            for name, totals in subset_errors(each.guess, each.truth, sensors, support).items():
                pool.add(prefix + name, *totals)
        own = results[""]
        found = {"weight": own.attributes["equation_weight"], "seconds": own.seconds}
        if own.std is not None:
            hidden = np.broadcast_to(~seen, own.truth.shape)
            errors, bars = (
                np.where(hidden, each, np.nan)[::3, ::3]
                for each in (own.guess - own.truth, own.std)
            )
            found["coverage"] = interval_scores(errors, bars)[0]
        if variant == "no_coefficients":
            misses = [
                own.attributes[f"coefficient_{name}"] / value - 1 for name, value in truth.items()
            ]
            found["coefficient_error"] = np.abs(misses).max()
        figures.append(found)
    summary = {name: pool.root(name) for name in pool.totals if "off_" in name}
    for name in figures[0]:
        summary[name] = (np.max if name == "coefficient_error" else np.mean)(
            [f[name] for f in figures]
        )
    return summary | {"trajectories": runs}
