"""Fill a cloudy record with no training set, through the command line.

The days are ranked by coverage, and the clouds of the 5th to 7th are laid over the 1st to 3rd.

    python benchmarks/clouds.py --data=alboranSST_small.nc --variable=SST --mask=mask
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import xarray as xr
from absl import app, flags

import sst
from physftm_jax.evaluation import interpolation
from physftm_jax.evaluation.metrics import interval_scores
from physftm_jax.io.sources.gridded import open_gridded_source

DATA = flags.DEFINE_string(
    "data", None, "A netCDF file of at least 7 cloudy frames.", required=True
)
VARIABLE = flags.DEFINE_string("variable", "SST", "The field.")
MASK = flags.DEFINE_string("mask", "mask", "The variable that is nonzero on the sea.")


def fill(gappy: Path, *options: str) -> tuple[xr.Dataset, float]:
    out = gappy.with_name("filled.nc")
    command = [
        sys.executable,
        "-m",
        "physftm_jax",
        "reconstruct",
        f"--data={gappy}",
        f"--out={out}",
    ]
    began = time.perf_counter()
    subprocess.run(
        [*command, f"--mask={MASK.value}", "--overwrite", *options],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    seconds = time.perf_counter() - began
    return xr.load_dataset(out), seconds


def main(_: list[str]) -> None:
    name = VARIABLE.value
    dataset = xr.load_dataset(DATA.value)[[name, MASK.value]].drop_encoding()
    record = open_gridded_source(dataset, [name])
    dims = [*(axis.name for axis in record.axes), record.time_dim]
    sea = dataset[MASK.value].transpose(*dims[:-1]).values > 0
    truth = np.where(sea[..., None], dataset[name].transpose(*dims), np.nan)
    dataset[name] = sst.hold_out_clouds(dataset[name], dataset[MASK.value], record.time_dim)
    gappy = dataset[name].transpose(*dims).values
    hidden = np.isnan(gappy) & ~np.isnan(truth)
    with tempfile.TemporaryDirectory() as folder:
        dataset.to_netcdf(path := Path(folder, "gappy.nc"))
        (filled, seconds), (_, bare) = fill(path), fill(path, "--nouncertainty")

    ours, std = (filled[each].transpose(*dims).values for each in (name, name + "_std"))
    points, in_space = np.moveaxis(np.indices(sea.shape), 0, -1), np.full_like(truth, np.nan)
    for day in np.flatnonzero(hidden.any((0, 1))):
        in_space[hidden[..., day], day] = interpolation.in_space(
            gappy[..., day], points, hidden[..., day]
        )
    in_time = interpolation.in_time(gappy, record.times)
    print(
        f"{hidden.sum():,} hidden pixels; {np.isfinite(ours[sea]).mean():.1%} of the sea is filled"
    )
    for label, guess in (
        ("default", ours),
        ("linear in space", in_space),
        ("linear in time", in_time),
    ):
        print(f"  {label:16} RMSE {np.sqrt(np.nanmean((guess - truth)[hidden] ** 2)):.4f}")
    coverage, ratio = interval_scores(*(each[hidden][None] for each in (ours - truth, std)))
    print(f"  coverage {coverage:.1%}; wide bars have {ratio:.1f}× the error of narrow ones")
    print(f"  the command takes {seconds:.1f} s, and {bare:.1f} s without error bars")


if __name__ == "__main__":
    app.run(main)
