"""Fill a cloudy file beside other libraries, each at a ladder of settings from fast to accurate.

    python benchmarks/gap_peers.py --data=alboranSST_small.nc --variable=SST --mask=mask

Every entry is a fresh process that reads the file, fills all of the sea and writes it. The errors
are on the hold-out of clouds.py, for that file and for a simulated one. A peer is credited with its
best entry as judged by the truth, and the search for it is not timed. Run it on an idle machine.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from absl import app, flags

import clouds
import sst
from launch import launch
from physftm_jax.io.sources.gridded import open_gridded_source
from table import markdown

LADDERS: dict[str, list[dict[str, Any]]] = {
    "rbf": [
        {"neighbours": 100, "kernel": "thin_plate_spline", "smoothing": 10, "day": 10},
        {"neighbours": 50, "smoothing": 0.3},
        {"neighbours": 100, "smoothing": 0.3, "day": 4},
        {"neighbours": 100, "smoothing": 0.3, "day": 10},
        {"neighbours": 400, "smoothing": 0.3, "day": 1.5},
        {"neighbours": 400, "smoothing": 0.3, "day": 4},
        {"neighbours": 400, "smoothing": 0.3, "day": 10},
        {"neighbours": 400, "smoothing": 2, "day": 10},
        {"neighbours": 800, "smoothing": 0.3, "day": 10},
    ],
    "pykrige": [
        {"neighbours": 100, "day": 10, "reach": 150, "nugget": 0.01},
        {"neighbours": 300, "day": 10, "reach": 150, "nugget": 0.01},
    ],
    "gpytorch": [{"neighbours": 100, "steps": 30}, {"neighbours": 400, "steps": 60}],
    "pydineof": [
        {"modes": 3, "alpha": 0, "numit": 0},
        {"modes": 10, "alpha": 0.01, "numit": 3},
        {"modes": 10, "alpha": 0.3, "numit": 3},
    ],
}

flags.adopt_module_key_flags(clouds)
METHODS = flags.DEFINE_list("methods", ["physftm", *LADDERS], "What to run.")
RECORDS = flags.DEFINE_list("records", "real,simulated", "Either or both.")
SHAPE = flags.DEFINE_list("shape", "20,128,128", "The simulated frames, rows and columns.")
LIMIT = flags.DEFINE_float("limit", 60, "A peer's seconds for an entry. One over ends its ladder.")

Row = dict[str, Any]


def _real() -> xr.Dataset:
    """The file under the names of the simulated record."""
    name, mask = clouds.VARIABLE.value, clouds.MASK.value
    given = xr.load_dataset(clouds.DATA.value)[[name, mask]].drop_encoding()
    record = open_gridded_source(given, [name])
    space = [dim for dim in given[name].dims if dim != record.time_dim]
    names = dict(
        zip((record.time_dim, *space, name, mask), (*sst.DIMS, "sst", "mask"), strict=True)
    )
    return given.rename({old: new for old, new in names.items() if old != new}).transpose(*sst.DIMS)


def _entries(folder: Path) -> Iterator[Row]:
    """Each entry's time. Its result is then in filled.nc, unless it has a `note`."""
    if "physftm" in METHODS.value:
        command = [
            "-m",
            "physftm_jax",
            "reconstruct",
            "--data=gappy.nc",
            "--out=filled.nc",
            "--mask=mask",
        ]
        for label, options in (("no bars", ["--nouncertainty"]), ("error bars", [])):
            for call in ("cold", "warm"):
                seconds = launch(*command, *options, folder=folder, cache=folder / label)
                yield {"method": "physftm", "settings": f"{label}, {call}", "seconds": seconds}
    script = Path(__file__).resolve().with_name("peers.py")
    for peer in (each for each in METHODS.value if each != "physftm"):
        for settings in LADDERS[peer]:
            row = {"method": peer, "settings": ", ".join(f"{k}={v}" for k, v in settings.items())}
            arguments = script, peer, json.dumps(settings), "gappy.nc", "filled.nc"
            try:
                yield row | {"seconds": launch(*arguments, folder=folder, limit=LIMIT.value)}
            except subprocess.TimeoutExpired:
                yield row | {"note": f"over {LIMIT.value:g} s"}
                break
            except subprocess.CalledProcessError as error:
                yield row | {"note": error.stderr.strip().rpartition("\n")[-1]}


def _verdict(ours: Row, peers: list[Row]) -> str:
    reaching = [row for row in peers if row["RMSE"] <= ours["RMSE"]]
    if not reaching:
        best = min(peers, key=lambda row: row["RMSE"])
        return f"no peer reaches {ours['RMSE']:.4f}; {best['method']} gets {best['RMSE']:.4f}"
    fastest = min(reaching, key=lambda row: row["seconds"])
    lead = fastest["seconds"] / ours["seconds"]
    return (
        f"{fastest['method']} reaches our error in {lead:.2f} times our time, "
        f"which {'meets' if lead >= 2 else 'misses'} the target of 2"
    )


def compare(given: xr.Dataset) -> None:
    sea, gappy = given.mask > 0, sst.hold_out_clouds(given.sst, given.mask, "time")
    hidden, rows = (gappy.isnull() & given.sst.notnull() & sea).values, []
    with tempfile.TemporaryDirectory() as folder:
        given.assign(sst=gappy).to_netcdf(Path(folder, "gappy.nc"))
        result = Path(folder, "filled.nc")
        for row in _entries(Path(folder)):
            if "note" not in row:
                filled = xr.load_dataset(result).sst.values
                row["RMSE"] = float(np.sqrt(np.mean((filled - given.sst.values)[hidden] ** 2)))
                row["share filled"] = float(np.isfinite(filled[:, sea.values]).mean())
            result.unlink(missing_ok=True)
            rows.append(row)
    print(f"{hidden.sum():,} hidden pixels of {given.sst.shape}\n\n{markdown(rows)}\n")
    peers = [row for row in rows if row["method"] != "physftm" and "RMSE" in row]
    for row in rows:
        if row["method"] == "physftm" and peers:
            print(f"- With {row['settings']}: {_verdict(row, peers)}.", flush=True)


def main(_: list[str]) -> None:
    shape = tuple(map(int, SHAPE.value))
    records = {"real": _real, "simulated": lambda: sst.in_memory(shape)[1]}
    for name in RECORDS.value:
        print(f"\n## {name}\n")
        compare(records[name]())


if __name__ == "__main__":
    app.run(main)
