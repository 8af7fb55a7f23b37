"""Time every feature through the command line and Python, each in a fresh process.

    python benchmarks/suite.py --out=results.jsonl
    python benchmarks/suite.py --sections=features --cases=train,place --sizes=small

Rows are added to --out as they come, and those already there are not measured again. Run it on an
idle machine. This process imports no JAX, so it holds no accelerator and little memory.
"""

import json
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from absl import app, flags

import cases
from cases import SIZES, Case, Size
from launch import launch
from table import markdown

_SECTIONS = ("help", "features", "product", "recompiles", "scaling", "record")
_INTERFACES = ("cli", "python")

SECTIONS = flags.DEFINE_list("sections", list(_SECTIONS), "What to measure.")
CASES = flags.DEFINE_list("cases", None, "The only cases to run, named as in the tables.")
CHOSEN_SIZES = flags.DEFINE_list("sizes", "small,large", "Or tiny, to see that everything runs.")
INTERFACES = flags.DEFINE_list(
    "interfaces", list(_INTERFACES), "With python alone, `record` stays in memory."
)
THOROUGH = flags.DEFINE_bool(
    "thorough", False, "Give slow cases both interfaces, not Python if small and the CLI if large."
)
BASE = flags.DEFINE_list("base", "96,256,4", "The grid, frames and trajectories of `scaling`.")
RECORD = flags.DEFINE_list("record", "365,500,500", "The frames, rows and columns of `record`.")
OUT = flags.DEFINE_string("out", "benchmark.jsonl", "The rows so far.")
INPUTS = flags.DEFINE_string("inputs", None, "A folder that keeps the inputs between runs.")

flags.register_validator(SECTIONS, set(_SECTIONS).issuperset, f"use {', '.join(_SECTIONS)}")
flags.register_validator(INTERFACES, set(_INTERFACES).issuperset, "use cli, python or both")
flags.register_validator(CHOSEN_SIZES, set(SIZES).issuperset, f"use {', '.join(SIZES)}")

Row = dict[str, Any]
# What names a measurement, and the function that takes it in an empty folder.
Jobs = Iterator[tuple[Row, Callable[[Path], list[Row]]]]


def spawn(job: str, work: Path, cache: Path | None = None, **arguments: Any) -> list[Row]:
    """The rows of the function `job` in worker.py."""
    path = work / "job.pickle"
    path.write_bytes(pickle.dumps((job, arguments)))
    launch(Path(__file__).resolve().with_name("worker.py"), path, folder=work, cache=cache)
    return json.loads(path.with_suffix(".json").read_text())


def _prepare(case: Case, size: Size, on_files: bool, inputs: Path) -> Row:
    return spawn("prepare", inputs, case=case, size=size, on_files=on_files, folder=inputs)[0]


def _command(case: Case, paths: Row, work: Path, cache: Path) -> Row:
    work.mkdir(exist_ok=True)
    return spawn("cli", work, cache, case=case, paths=paths, spawned=time.time())[0]


def help_jobs(_: Path) -> Jobs:
    def run(words: list[str], work: Path) -> list[Row]:
        seconds = [launch("-m", "physftm_jax", *words, folder=work) for _ in range(7)]
        return [{"median s": statistics.median(seconds), "most s": max(seconds)}]

    for words in ("--help", "reconstruct --help"):
        yield {"case": words}, partial(run, words.split())


def feature_jobs(inputs: Path) -> Jobs:
    def run(case: Case, size: Size, interface: str, work: Path) -> list[Row]:
        paths = _prepare(case, size, interface == "cli" or case.on_files, inputs)
        if interface == "python":
            return spawn("python", work, case=case, paths=paths, spawned=time.time())
        return [
            {"call": call} | _command(case, paths, work / call, work / "cache")
            for call in ("cold", "warm")
        ]

    for size in CHOSEN_SIZES.value:
        for name, case in cases.features(SIZES[size]).items():
            wanted = [each for each in INTERFACES.value if each == "python" or not case.python_only]
            if case.slow and len(wanted) > 1 and not THOROUGH.value:
                wanted = ["cli" if size == "large" else "python"]
            for interface in wanted:
                key = {"case": name, "size": size, "interface": interface}
                yield key, partial(run, case, SIZES[size], interface)


def _with_model(job: str, model: str, size: Size, inputs: Path, work: Path, **more: Any) -> Any:
    """The model is trained in another process, which keeps its compiled code to itself."""
    _prepare(Case("", {name: cases.Input(name) for name in ("flow", model)}), size, False, inputs)
    return spawn(job, work, model=model, size=size, folder=inputs, **more)


def product_jobs(inputs: Path) -> Jobs:
    size = "tiny" if CHOSEN_SIZES.value == ["tiny"] else "large"
    for name in ("ac2d", "ns2d", "heat3d"):
        run = partial(spawn, "rows_product", dataset=name, tiny=size == "tiny")
        yield {"case": name, "size": size}, run
    for name, patterns in (("default_scales", False), ("default_with_patterns", True)):
        run = partial(_with_model, "default_product", "model", SIZES[size], inputs)
        yield {"case": name, "size": size}, partial(run, patterns=patterns)


def recompile_jobs(inputs: Path) -> Jobs:
    size = CHOSEN_SIZES.value[0]
    for name, model in (("reconstruct", "model"), ("paper", "paper_model")):
        run = partial(_with_model, "recompiles", model, SIZES[size], inputs)
        yield {"case": name, "size": size}, run


def scaling_jobs(inputs: Path) -> Jobs:
    """Cold commands, file to file. The ratio of run times leaves out start-up and compiling."""

    def run(case: Case, base: Size, work: Path) -> list[Row]:
        sizes = {
            "base": base,
            "10× frames": base._replace(frames=10 * base.frames),
            "10× trajectories": base._replace(runs=10 * base.runs),
        }
        rows: list[Row] = []
        for index, (label, size) in enumerate(sizes.items()):
            paths = _prepare(case, size, True, inputs)
            row = _command(case, paths, work / f"run{index}", work / f"cache{index}")
            row["whole s"] = row["start s"] + row["compile s"] + row["run s"]
            first = rows[0] if rows else row
            ratios = {"whole ratio": "whole s", "run ratio": "run s", "memory ratio": "peak MB"}
            row |= {name: row[figure] / first[figure] for name, figure in ratios.items()}
            rows.append({"input": label} | row)
        return rows

    for name, (case, size) in cases.scaling(Size(*map(int, BASE.value))).items():
        shape = f"{size.runs} × {size.frames} × {size.grid}²"
        yield {"case": name, "base": shape}, partial(run, case, size)


def record_jobs(_: Path) -> Jobs:
    shape = tuple(map(int, RECORD.value))

    def on_files(work: Path) -> list[Row]:
        truth, cloudy = work / "truth.nc", work / "cloudy.nc"
        spawn("write_record", work, shape=shape, truth=truth, cloudy=cloudy)
        case = Case("reconstruct", {"mask": "mask"})
        row = _command(case, {"data": str(cloudy)}, work, work / "cache")
        return [row | spawn("score_record", work, paths=[truth, cloudy, work / "out.nc"])[0]]

    key = {"case": "record", "shape": " × ".join(RECORD.value)}
    if "cli" in INTERFACES.value:
        yield key | {"interface": "cli"}, on_files
    else:
        yield key | {"interface": "python"}, partial(spawn, "record_in_memory", shape=shape)


_JOBS = (help_jobs, feature_jobs, product_jobs, recompile_jobs, scaling_jobs, record_jobs)


def _rows(section: str, key: Row, run: Callable[[Path], list[Row]]) -> list[Row]:
    """From --out if they are there, and otherwise measured and added to it."""
    ledger, entry = Path(OUT.value), {"section": section, "key": key}
    ledger.touch()
    for done in map(json.loads, ledger.read_text().splitlines()):
        if entry.items() <= done.items():
            return done["rows"]
    with tempfile.TemporaryDirectory() as work:
        rows = run(Path(work))
    with ledger.open("a") as file:
        print(json.dumps(entry | {"rows": rows}), file=file)
    return rows


def main(_: list[str]) -> int:
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Path(INPUTS.value or scratch).resolve()
        inputs.mkdir(parents=True, exist_ok=True)
        for section in SECTIONS.value:
            rows = []
            for key, run in _JOBS[_SECTIONS.index(section)](inputs):
                if CASES.value and key["case"] not in CASES.value:
                    continue
                print(section, *key.values(), file=sys.stderr)
                try:
                    rows += [key | row for row in _rows(section, key, run)]
                except subprocess.CalledProcessError as error:
                    print(error.stderr[-2000:], file=sys.stderr)
                    rows, failed = [*rows, key | {"failed with status": error.returncode}], True
            if rows:
                print(f"\n## {section}\n\n{markdown(rows)}", flush=True)
    return int(failed)


if __name__ == "__main__":
    app.run(main)
