"""The regression benchmark's scores, tolerances and exit status."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

BENCHMARK_DIRECTORY = Path(__file__).parent.parent / "benchmarks"
sys.path.append(str(BENCHMARK_DIRECTORY))
from regression_cases import compute_scores  # noqa: E402
from regression_comparison import compare_runs  # noqa: E402

METRICS = {
    "rmse": 0.2,
    "coverage": 0.94,
    "seconds": 10.0,
    "compilation_count": 20,
    "peak_megabytes": 1000.0,
}
ENVIRONMENT = {"processor": "EPYC", "core_count": 2, "devices": "1 x cpu", "jax": "0.10.2"}


def make_record(environment=None, background_load=0.0, **metrics):
    return {
        "environment": ENVIRONMENT | (environment or {}),
        "background_load": background_load,
        "steps": {"reconstruct": METRICS | metrics},
    }


def find_losses(record, baseline=None, case_count=1):
    records, baseline_records = (
        {f"case_{index}": case_record for index in range(case_count)}
        for case_record in (record, baseline or make_record())
    )
    return [row.metric for row in compare_runs(records, baseline_records) if row.is_loss]


@pytest.mark.parametrize(
    ("metric", "accepted_values", "rejected_values"),
    [
        ("rmse", [0.1, 0.205], [0.207, math.nan, math.inf]),
        ("coverage", [0.931, 0.95, 0.969], [0.929, 0.971, math.nan]),
        ("seconds", [1, 12.5], [12.6]),
        ("compilation_count", [0, 24], [25]),
        ("peak_megabytes", [1290], [1310]),
    ],
)
def test_each_metric_has_its_documented_tolerance(metric, accepted_values, rejected_values):
    for value in accepted_values:
        assert find_losses(make_record(**{metric: value})) == []
    for value in rejected_values:
        assert find_losses(make_record(**{metric: value})) == [metric]


def test_a_small_loss_in_many_steps_exceeds_the_limit_on_the_mean():
    record = make_record(rmse=0.204, seconds=11.5)
    assert find_losses(record, case_count=7) == []
    assert find_losses(record, case_count=8) == ["rmse", "seconds"]
    assert find_losses(make_record(rmse=0.201, seconds=10.5), case_count=8) == []


def test_a_metric_that_disappears_is_a_loss():
    record = make_record()
    del record["steps"]["reconstruct"]["coverage"]
    assert find_losses(record) == ["coverage"]
    assert find_losses(make_record(), baseline=record) == []


@pytest.mark.parametrize(
    ("conditions", "expected_losses"),
    [
        ({"environment": {"processor": "Xeon"}}, ["rmse", "compilation_count"]),
        ({"environment": {"core_count": 16}}, ["rmse", "compilation_count"]),
        ({"environment": {"devices": "1 x NVIDIA H200"}}, ["rmse"]),
        ({"environment": {"jax": "0.11.0"}}, ["rmse", "seconds"]),
        ({"background_load": 0.5}, ["rmse", "compilation_count"]),
    ],
)
def test_costs_are_compared_only_under_equal_conditions(conditions, expected_losses):
    metrics = {"rmse": 0.4, "seconds": 20, "compilation_count": 40}
    assert find_losses(make_record(**conditions, **metrics)) == expected_losses
    assert find_losses(make_record(**metrics), make_record(**conditions)) == expected_losses


def test_scores_pool_the_channels_where_the_truth_is_not_nan():
    dims = ("time", "x")
    truth = xr.Dataset({"u": (dims, [[0, np.nan], [0, 0]]), "v": (dims, [[np.nan, 1], [1, 1]])})
    result = xr.Dataset(
        {"u": (dims, [[1, 99], [1, 1.0]]), "v": (dims, [[99, 4], [1, 1.0]])}
    ).transpose()
    assert compute_scores(result, truth) == {"rmse": pytest.approx(math.sqrt(12 / 6))}
    result["u_std"] = result["v_std"] = xr.ones_like(result.u)
    assert compute_scores(result, truth)["coverage"] == pytest.approx(5 / 6)
    result.u[0, 0] = np.nan
    assert math.isnan(compute_scores(result, truth)["rmse"])


def run_benchmark(directory, *arguments):
    """Run the script in a process that can import neither netCDF4 nor JAX."""
    script = (
        "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); "
        "sys.modules['netCDF4'] = sys.modules['jax'] = None; "
        "runpy.run_module('regression', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, BENCHMARK_DIRECTORY, "--out=run.json", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_the_script_skips_resumes_and_exits_with_status_1_on_a_loss(tmp_path):
    run_path, baseline_path = tmp_path / "run.json", tmp_path / "baseline.json"
    process = run_benchmark(tmp_path, "--cases=clouds_real", "--baseline=")
    assert process.returncode == 0, process.stderr
    assert "Cases measured: 0" in process.stdout and "Skipped: clouds_real" in process.stdout

    run = json.loads(run_path.read_text())
    run_path.write_text(json.dumps(run | {"cases": {"scattered": make_record()}}))
    for baseline_rmse, expected_status in ((0.2, 0), (0.1, 1)):
        baseline = run | {"cases": {"scattered": make_record(rmse=baseline_rmse)}}
        baseline_path.write_text(json.dumps(baseline))
        process = run_benchmark(tmp_path, "--cases=scattered", f"--baseline={baseline_path}")
        assert process.returncode == expected_status, process.stderr
        assert ("Loss: rmse of scattered" in process.stdout) == bool(expected_status)

    run_path.write_text(json.dumps(run | {"source_digest": "0"}))
    process = run_benchmark(tmp_path, "--cases=clouds_real", "--baseline=")
    assert process.returncode == 1 and "other code" in process.stderr
