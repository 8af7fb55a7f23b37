"""One job of the suite, in a process of its own: `worker.py JOB.pickle` leaves rows in JOB.json.

A job imports only what it needs, so that its start-up and memory are those that a user would see.
"""

import json
import pickle
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import physftm_jax as pf
from cases import Case, Input, Size, as_flags
from meter import measure

Rows = Iterator[dict[str, Any]]


def prepare(case: Case, size: Size, on_files: bool, folder: Path) -> Rows:
    """One row, with the path of each of the case's inputs."""
    from inputs import Inputs

    def locate(given: Input) -> str:
        inputs = Inputs(folder, given.size or size)
        return str(inputs.file(given.name) if on_files else inputs.pickled(given.name))

    yield {name: locate(each) for name, each in case.options.items() if isinstance(each, Input)}


def _weight(result: Any) -> dict[str, float]:
    """An equation that does not fit takes another path, which its weight shows."""
    attrs = getattr(result, "attrs", {})
    return {"weight": float(attrs["equation_weight"])} if "equation_weight" in attrs else {}


def cli(case: Case, paths: dict[str, str], spawned: float) -> Rows:
    from physftm_jax.cli.main import main

    getattr(pf, case.command)
    start = {"start s": time.time() - spawned}
    options = case.options | paths | ({} if case.out is None else {"out": f"out{case.out}"})
    figures, status = measure(partial(main, [case.command, *as_flags(options)]))
    if status:
        raise SystemExit(status)
    if "equation" in options:
        import xarray as xr

        figures |= _weight(xr.open_dataset(options["out"]))
    yield start | figures


def python(case: Case, paths: dict[str, str], spawned: float) -> Rows:
    if case.python_only:
        import operations

    function = getattr(operations if case.python_only else pf, case.command)
    start = {"start s": time.time() - spawned}
    options = case.options | {
        name: path if case.on_files else pickle.loads(Path(path).read_bytes())
        for name, path in paths.items()
    }
    for call in ("first", "second"):
        out = {"out": Path(f"{call}{case.out}")} if case.on_files else {}
        figures, result = measure(partial(function, **options, **out))
        yield {"call": call} | start | figures | _weight(result)
        start, result = {}, None


def recompiles(model: str, size: Size, folder: Path) -> Rows:
    import numpy as np

    from inputs import Inputs, at_sensors

    inputs = Inputs(folder, size)
    flow, trained = inputs.value("flow"), inputs.value(model)
    sweep = np.unique(np.geomspace(0.05 * size.grid**2, 0.2 * size.grid**2, 21).astype(int))
    first, *later = (
        measure(partial(pf.reconstruct, at_sensors(flow, count), trained))[0]["compiled"]
        for count in sweep
    )
    yield {
        "sensors": f"{sweep[0]} to {sweep[-1]}",
        "compiled at first": first,
        "changes": len(later),
        "changes that compile": sum(map(bool, later)),
        "compiled later": sum(later),
    }


def rows_product(dataset: str, tiny: bool) -> Rows:
    import product

    yield product.rows(dataset, tiny)


def default_product(model: str, size: Size, patterns: bool, folder: Path) -> Rows:
    import product
    from inputs import Inputs

    yield product.default(Inputs(folder, size).value(model), size.frames, patterns)


def write_record(shape: tuple[int, int, int], truth: Path, cloudy: Path) -> Rows:
    import sst

    sst.write(shape, truth, cloudy)
    yield {}


def score_record(paths: list[Path]) -> Rows:
    import xarray as xr

    import sst

    yield sst.score(*map(xr.open_dataset, paths))


def record_in_memory(shape: tuple[int, int, int]) -> Rows:
    import sst

    truth, cloudy = sst.in_memory(shape)
    figures, filled = measure(partial(pf.reconstruct, cloudy, mask="mask"))
    yield figures | sst.score(truth, cloudy, filled)


if __name__ == "__main__":
    job = Path(sys.argv[1])
    name, arguments = pickle.loads(job.read_bytes())
    job.with_suffix(".json").write_text(json.dumps([*globals()[name](**arguments)]))
