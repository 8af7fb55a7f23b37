"""The regression benchmark's cases, and their measurement through the public API.

`python regression_cases.py` measures the case that `prepare_case` left in the working directory.
JAX is imported on first use, because a child process inherits its parent's peak memory.
"""

import json
import os
import pickle
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import physftm_jax as pf
import regression_problems as problems

INPUT_FILE_NAME, RESULT_FILE_NAME = "case.pickle", "result.json"
_Z_95 = 1.959964

Metrics = dict[str, float]
Steps = Iterator[tuple[str, Metrics]]


def _measure_call(call: Callable[[], Any], call_count: int = 1) -> tuple[Metrics, Any]:
    """Return the median time and the total compilation count of the calls, and the last result."""
    from meter import measure

    measurements = []
    for _ in range(call_count):
        figures, result = measure(call)
        measurements.append(figures)
    metrics = {
        "seconds": statistics.median(row["compile s"] + row["run s"] for row in measurements),
        "compilation_count": sum(row["compiled"] for row in measurements),
        "peak_megabytes": measurements[-1]["peak MB"],
    }
    return metrics, result


def compute_scores(result: xr.Dataset, truth: xr.Dataset) -> Metrics:
    """Return the RMSE over all channels where `truth` is not NaN, and the 95% intervals' coverage.

    A cell that `result` leaves empty makes the RMSE NaN. Coverage needs the variables `NAME_std`.
    """

    def select_scored_values(dataset: xr.Dataset, suffix: str = "") -> np.ndarray:
        return np.concatenate(
            [
                dataset[f"{name}{suffix}"].transpose(*channel.dims).values[channel.notnull()]
                for name, channel in truth.items()
            ],
            dtype=np.float64,
        )

    errors = select_scored_values(result) - select_scored_values(truth)
    scores = {"rmse": float(np.sqrt(np.mean(errors**2)))}
    if all(f"{name}_std" in result for name in truth):
        is_covered = np.abs(errors) <= _Z_95 * select_scored_values(result, "_std")
        scores["coverage"] = float(is_covered.mean())
    return scores


def measure_reconstructions(problem: problems.Problem) -> Steps:
    train, reconstruct, model = pf.train, pf.reconstruct, None
    if problem.training_arguments:
        metrics, model = _measure_call(partial(train, **problem.training_arguments))
        yield "train", metrics
    for step_name, step in problem.reconstructions.items():
        metrics, result = _measure_call(partial(reconstruct, model=model, **step.arguments))
        yield step_name, compute_scores(result, step.truth) | metrics


def measure_reading(problem: problems.ReadingProblem) -> Steps:
    read_files = partial(pf.place, pf.load(problem.model_directory), 1, data=problem.data_pattern)
    for step_name, call_count in (("first", 1), ("repeat", 3)):
        metrics, sensors = _measure_call(read_files, call_count)
        position = {name: sensors[name].item() for name in problem.expected_position}
        if position != problem.expected_position:
            raise ValueError(
                f"{problem.data_pattern} was misread: the proposed sensor is at {position}, "
                f"and the only unobserved node is at {problem.expected_position}."
            )
        yield step_name, metrics


def measure_core_solve(problem: problems.CoreSolveProblem) -> Steps:
    """Five CG iterations at rank 48. The RMSE is the first trajectory's misfit at its sensors."""
    import jax

    axes = [pf.Axis(name, tuple(problem.coordinates), "periodic") for name in "xy"]
    coordinates, width = [axis.unit for axis in axes], int(problem.sensor_masks.sum(-1).max())
    factors = pf.init_factors(axes, (48, 48), norm=0.5)
    batch = pf.stack(
        [pf.pack_rows(coordinates, problem.values, mask, width) for mask in problem.sensor_masks]
    )

    def solve() -> Any:
        solution = pf.solve_batch(pf.SmoothPrior(), factors, batch, tolerance=0.0, max_iterations=5)
        return jax.block_until_ready(solution)

    yield "first", _measure_call(solve)[0]
    metrics, solution = _measure_call(solve, 7)
    errors = np.asarray(pf.decode(factors, solution.cores[0], coordinates)) - problem.values
    yield (
        "repeat",
        {"rmse": float(np.sqrt(np.mean(errors[problem.sensor_masks[0]] ** 2)))} | metrics,
    )


@dataclass(frozen=True)
class Case:
    """`build_problem` takes the path of `data_file_name`, if there is one."""

    build_problem: Callable[..., Any]
    measure_steps: Callable[[Any], Steps] = measure_reconstructions
    data_file_name: str | None = None


def _define_reading_case(write_files: Callable[[Path], str]) -> Case:
    return Case(partial(problems.build_reading_problem, write_files), measure_reading)


CASES = {
    "sensors_currents": Case(
        problems.build_sensor_problem, data_file_name="globcurrent_agulhas_2002.nc"
    ),
    "sensors_temperature": Case(
        problems.build_sensor_problem, data_file_name="era5_t2m_uk_2019-03.nc"
    ),
    "clouds_real": Case(problems.build_real_cloud_problem, data_file_name="alboranSST_small.nc"),
    "clouds_simulated": Case(problems.build_simulated_cloud_problem),
    "equation_ac2d": Case(partial(problems.build_equation_problem, "ac2d")),
    "equation_ns2d": Case(partial(problems.build_equation_problem, "ns2d")),
    "equation_heat3d": Case(partial(problems.build_equation_problem, "heat3d")),
    "default_method": Case(problems.build_default_method_problem),
    "paper_method": Case(problems.build_paper_method_problem),
    "core_solve": Case(problems.build_core_solve_problem, measure_core_solve),
    "scattered": Case(problems.build_scattered_problem),
    "read_large_file": _define_reading_case(problems.write_large_file),
    "read_daily_files": _define_reading_case(problems.write_daily_files),
    "read_long_table": _define_reading_case(problems.write_long_table),
}


def prepare_case(case_name: str, directory: Path, data_path: Path | None) -> None:
    """Write the case's inputs to `directory`. They are computed on the CPU on any machine."""
    import jax

    jax.config.update("jax_platforms", "cpu")
    os.chdir(directory)
    build_problem = CASES[case_name].build_problem
    problem = build_problem() if data_path is None else build_problem(data_path)
    Path(INPUT_FILE_NAME).write_bytes(pickle.dumps((case_name, problem)))


def main() -> None:
    import jax

    jax.config.update("jax_enable_compilation_cache", False)
    devices = jax.local_devices()
    case_name, problem = pickle.loads(Path(INPUT_FILE_NAME).read_bytes())
    result = {
        "devices": f"{len(devices)} x {devices[0].device_kind}",
        "steps": dict(CASES[case_name].measure_steps(problem)),
    }
    Path(RESULT_FILE_NAME).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
