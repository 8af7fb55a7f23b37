"""Measure a sample of every headline figure, and compare it with a stored run.

    python benchmarks/regression.py --data=DIRECTORY --out=run.json

The exit status is 1 if a case fails or a metric is worse than its tolerance allows. Only the public
API is used, so PYTHONPATH can select any version of the package.
"""

import hashlib
import json
import multiprocessing
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
from absl import app, flags

import physftm_jax as pf
import regression_cases
from launch import launch
from regression_cases import CASES
from regression_comparison import CaseRecord, Comparison, compare_runs
from table import markdown

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
PACKAGE_DIRECTORY = Path(pf.__file__).resolve().parent
_CASE_FILE_NAMES = ("regression_cases.py", "regression_problems.py", "sst.py")

DATA = flags.DEFINE_string("data", None, "The directory of the real data files.")
CASE_NAMES = flags.DEFINE_list("cases", list(CASES), "The cases to run.")
OUT = flags.DEFINE_string("out", None, "A JSON file for the run. Cases already in it are reused.")
BASELINE = flags.DEFINE_string(
    "baseline", str(BENCHMARK_DIRECTORY / "regression.json"), "The stored run; empty for none."
)
COMMIT = flags.DEFINE_string("commit", None, "The package's commit, if git cannot determine it.")
flags.register_validator(CASE_NAMES, set(CASES).issuperset, f"use any of {', '.join(CASES)}")


def find_commit() -> str:
    """Return the package's commit, with the suffix -dirty if the checkout has changes."""
    command = ["git", "describe", "--always", "--dirty"]
    process = subprocess.run(command, cwd=PACKAGE_DIRECTORY, capture_output=True, text=True)
    return process.stdout.strip() or "unknown"


def compute_source_digest() -> str:
    """Hash the package and the cases, so that a run is not resumed with different code."""
    case_paths = [BENCHMARK_DIRECTORY / name for name in _CASE_FILE_NAMES]
    paths = [*sorted(PACKAGE_DIRECTORY.rglob("*.py")), *case_paths]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def describe_environment() -> dict[str, Any]:
    if sys.platform == "linux":
        names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        core_count = len(os.sched_getaffinity(0))
    else:
        names, core_count = [platform.processor()], os.cpu_count()
    return {
        "processor": names[0] if names else platform.machine(),
        "core_count": core_count,
        "python": platform.python_version(),
        "jax": version("jax"),
    }


def get_background_cpu_seconds() -> float:
    """Return the machine's cumulative CPU time, less that of this process's ended children."""
    machine_times, process_times = psutil.cpu_times(), os.times()
    busy_seconds = sum(
        getattr(machine_times, name, 0) for name in ("user", "nice", "system", "steal")
    )
    return busy_seconds - process_times.children_user - process_times.children_system


def run_case(case_name: str, data_path: Path | None, preparation_pool: Executor) -> CaseRecord:
    """Build the inputs in `preparation_pool`, and measure the case in a new process."""
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        preparation_pool.submit(
            regression_cases.prepare_case, case_name, directory, data_path
        ).result()
        initial_cpu_seconds = get_background_cpu_seconds()
        seconds = launch(BENCHMARK_DIRECTORY / "regression_cases.py", folder=directory)
        background_seconds = get_background_cpu_seconds() - initial_cpu_seconds
        result = json.loads((directory / regression_cases.RESULT_FILE_NAME).read_text())
    return {
        "environment": describe_environment() | {"devices": result["devices"]},
        "background_load": round(max(background_seconds, 0) / seconds / psutil.cpu_count(), 3),
        "steps": result["steps"],
    }


def open_run(output_path: Path | None) -> dict[str, Any]:
    """Return the run in `output_path`, or an empty run if there is no such file."""
    source_digest = compute_source_digest()
    if output_path is None or not output_path.exists():
        return {
            "commit": COMMIT.value or find_commit(),
            "source_digest": source_digest,
            "cases": {},
        }
    run = json.loads(output_path.read_text())
    if run["source_digest"] != source_digest:
        raise SystemExit(f"{output_path} is a run of other code; delete it, or change --out.")
    return run


def save_run(run: dict[str, Any], output_path: Path | None) -> None:
    if output_path is not None:
        temporary_path = output_path.with_name(f"{output_path.name}.partial")
        temporary_path.write_text(json.dumps(run, indent=1) + "\n")
        temporary_path.replace(output_path)


def load_baseline() -> dict[str, Any]:
    if not BASELINE.value:
        return {"commit": "none", "cases": {}}
    if not Path(BASELINE.value).is_file():
        raise SystemExit(f"{BASELINE.value} does not exist; give --baseline= to compare nothing.")
    return json.loads(Path(BASELINE.value).read_text())


def format_report(comparisons: list[Comparison]) -> Iterator[str]:
    """Yield a table of `baseline -> value` for each step, then the exclusions and the losses."""
    rows, exclusions = defaultdict(dict), defaultdict(dict)
    for row in comparisons:
        text = f"{row.value:.4g}"
        if row.baseline is not None:
            text = f"{row.baseline:.4g} -> {text}"
        if row.exclusion_reason:
            exclusions[row.exclusion_reason][row.metric] = None
            text = f"({text})"
        rows[row.case_name, row.step_name][row.metric] = f"**{text}**" if row.is_loss else text
    columns = dict.fromkeys(("rmse", "coverage", "seconds", "compilation_count"), "")
    yield markdown([{"case": key[0], "step": key[1]} | columns | row for key, row in rows.items()])
    for reason, metrics in exclusions.items():
        yield f"Not compared, in parentheses: {', '.join(metrics)}, where {reason}."
    for row in comparisons:
        if row.is_loss:
            yield f"Loss: {row.metric} of {row.case_name}, {row.step_name}."


def main(_: list[str]) -> int:
    output_path = Path(OUT.value) if OUT.value else None
    baseline, run = load_baseline(), open_run(output_path)
    save_run(run, output_path)
    skipped_names, failed_names = [], []
    # Each case has its own working directory, so a relative PYTHONPATH would not find the package.
    search_paths = [str(PACKAGE_DIRECTORY.parent), *filter(None, [os.getenv("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(search_paths)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as preparation_pool:
        for name in (name for name in CASE_NAMES.value if name not in run["cases"]):
            file_name, start_time = CASES[name].data_file_name, time.perf_counter()
            data_path = Path(DATA.value or "", file_name).resolve() if file_name else None
            if data_path and not data_path.is_file():
                print(f"{name}: skipped, as --data has no {file_name}", file=sys.stderr)
                skipped_names.append(name)
                continue
            try:
                run["cases"][name] = run_case(name, data_path, preparation_pool)
            except Exception as error:
                details = getattr(error, "stderr", None) or traceback.format_exc()
                print(f"{name}: failed\n{details[-2000:]}", file=sys.stderr)
                failed_names.append(name)
                continue
            save_run(run, output_path)
            print(f"{name}: {time.perf_counter() - start_time:.0f} s", file=sys.stderr)

    records = {name: run["cases"][name] for name in CASE_NAMES.value if name in run["cases"]}
    comparisons = compare_runs(records, baseline["cases"])
    loss_count = sum(row.is_loss for row in comparisons)
    print(f"Baseline: {baseline['commit']}. This run: {run['commit']}, in {PACKAGE_DIRECTORY}.")
    print(*format_report(comparisons), sep="\n\n")
    print(
        f"\nCases measured: {len(records)}. Losses: {loss_count}. "
        f"Failed: {', '.join(failed_names) or 'none'}. "
        f"Skipped: {', '.join(skipped_names) or 'none'}."
    )
    return int(bool(loss_count or failed_names))


if __name__ == "__main__":
    app.run(main)
