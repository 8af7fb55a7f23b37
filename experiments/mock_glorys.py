"""Write yearly files in GLORYS12V1's layout, holding made-up waves and an island.

They let the Ocean3D path be tested and timed without the real record. Errors measured on them say
nothing about the ocean.

    python experiments/mock_glorys.py --out=DIR --years=3
"""

from pathlib import Path

import numpy as np
import xarray as xr
from absl import app, flags

_WAVES = 120


def write_year(folder: Path, year: int, days: int = 365, levels: int = 32, size: int = 64) -> Path:
    """One file over the paper's region, packed as int16. The waves run on from year to year."""
    random, unit = np.random.default_rng(0), np.linspace(0, 1, size)
    time = np.datetime64(f"{year}-01-01T12", "ns") + np.arange(days) * np.timedelta64(1, "D")
    depth = np.geomspace(0.494, 541.09, levels)
    # Enough frequencies that a 90-day sequence has full rank in time, as real currents nearly do.
    strength = 0.12 / np.sqrt(1 + np.arange(_WAVES))
    frequency = np.linspace(0.02, np.pi, _WAVES)
    ky, kx, kz = random.standard_normal((3, _WAVES, 1, 1, 1)) * 5
    phase = ky * unit[:, None] + kx * unit + kz * depth[:, None, None] / 1500
    day = (time - np.datetime64("1993-01-01")) / np.timedelta64(1, "D")
    clock = (strength * np.exp(1j * np.outer(day, frequency))).astype(np.complex64)
    flow = np.tensordot(clock, np.exp(1j * phase).astype(np.complex64), 1)
    flow[:, np.hypot(unit[:, None] - 0.3, unit - 0.7) < 0.1 + depth[:, None, None] / 5000] = (
        complex(np.nan, np.nan)
    )
    dims = ("time", "depth", "latitude", "longitude")
    dataset = xr.Dataset(
        {"uo": (dims, flow.real, {"units": "m s-1"}), "vo": (dims, flow.imag, {"units": "m s-1"})},
        {
            "time": time,
            "depth": ("depth", np.float32(depth), {"units": "m", "axis": "Z"}),
            "latitude": ("latitude", np.float32(-8 / 3 + 5.25 * unit), {"units": "degrees_north"}),
            "longitude": (
                "longitude",
                np.float32(502 / 3 + 5.25 * unit),
                {"units": "degrees_east"},
            ),
        },
    )
    packing = {"dtype": "int16", "scale_factor": 6.1037e-4, "add_offset": 0.0, "_FillValue": -32767}
    clock_units = {"units": "hours since 1950-01-01", "dtype": "float64"}
    path = folder / f"uv_{year}.nc"
    dataset.to_netcdf(path, encoding={"uo": packing, "vo": packing, "time": clock_units})
    return path


def main(_: list[str]) -> None:
    folder = Path(flags.FLAGS.out)
    if folder.exists():
        raise SystemExit(f"{folder} exists; give a new folder, so that no real file is replaced.")
    folder.mkdir(parents=True)
    for year in range(1993, 1993 + flags.FLAGS.years):
        print(write_year(folder, year))


if __name__ == "__main__":
    flags.DEFINE_string("out", None, "A new folder.", required=True)
    flags.DEFINE_integer("years", 3, "Yearly files, of 190 MB and four sequences each.")
    app.run(main)
