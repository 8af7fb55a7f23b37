"""The paper's Ocean3D data set, cut from yearly GLORYS12V1 files."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.coordinates import TRAJECTORY_DIM
from physftm_jax.io.cf.times import compute_elapsed_time
from physftm_jax.io.cf.values import mask_invalid_variables
from physftm_jax.io.formats import find_files
from physftm_jax.io.outputs import PathLike
from physftm_jax.io.sources.datasets import open_dataset

# The published crop's 64 × 64 nodes, with a margin for coordinates stored in float32.
REGION = {"latitude": (-2.67, 2.59), "longitude": (167.33, 172.59)}
_VARIABLES = ["uo", "vo"]
_DIMS = ("time", "depth", "latitude", "longitude")


def open_ocean3d(
    paths: PathLike | Sequence[PathLike],
    *,
    frames: int = 90,
    sequences: int = 100,
    levels: int = 32,
    crop: bool = True,
) -> xr.Dataset:
    """`uo` and `vo` as [trajectory, time, depth, latitude, longitude], read only when used.

    Files are taken in order of time. Each is cut into sequences from its first record, and what is
    left over is dropped, so no sequence spans two files. Land stays NaN. `time` counts frames and
    `depth` counts levels; `start` has each sequence's date and `depth_metres` each level's depth.

    Args:
        paths: the yearly files, as paths or globs.
        frames: the frames in a sequence.
        sequences: the most sequences to keep, earliest first.
        levels: the most depth levels to keep, from the surface.
        crop: whether to cut out the paper's region, or keep the files' own.
    """
    if min(frames, sequences, levels) < 1:
        raise InputError("Ocean3D needs at least one frame, sequence and level; raise them.")
    years = sorted(
        (_open_year(path, levels, crop, frames) for path in find_files(paths)),
        key=lambda year: year.time.values[0],
    )
    stamps = np.concatenate([year.time.values for year in years])
    if (np.diff(compute_elapsed_time(stamps, stamps[0])) <= 0).any():
        raise InputError("The files' times repeat or are out of order; give each day once.")
    cuts = [
        year.isel(time=slice(first, first + frames))
        for year in years
        for first in range(0, year.sizes["time"] - frames + 1, frames)
    ][:sequences]
    if not cuts:
        longest = max(year.sizes["time"] for year in years)
        raise InputError(
            f"A sequence needs {frames} frames and the longest file has {longest}; give yearly "
            "files, or lower `frames`."
        )
    try:
        joined = xr.concat([cut.drop_vars("time") for cut in cuts], TRAJECTORY_DIM, join="exact")
    except ValueError as error:
        raise InputError("The files are on different grids; download them alike.") from error
    return joined.assign_coords(
        start=(TRAJECTORY_DIM, [cut.time.values[0] for cut in cuts]),
        time=("time", np.arange(frames), {"axis": "T", "long_name": "frame"}),
        depth_metres=joined.depth.variable.to_base_variable(),
        depth=("depth", np.arange(joined.sizes["depth"]), {"axis": "Z", "long_name": "level"}),
    )


def _open_year(path: PathLike, levels: int, crop: bool, frames: int) -> xr.Dataset:
    dataset = open_dataset(path)
    if missing := [name for name in (*_VARIABLES, *_DIMS) if name not in dataset.variables]:
        raise InputError(
            f"{path} has no {', '.join(missing)}; give GLORYS12V1 files with uo and vo."
        )
    dataset = dataset[_VARIABLES].isel(depth=slice(levels))
    if crop:
        inside = {
            name: np.flatnonzero((dataset[name] >= low) & (dataset[name] <= high))
            for name, (low, high) in REGION.items()
        }
        if not all(map(len, inside.values())):
            raise InputError(
                f"{path} lies outside the paper's region {REGION}; download that region, or pass "
                "crop=False."
            )
        dataset = dataset.isel(inside)
    dataset = dataset.chunk({"time": frames} if "time" in dataset.dims else {})
    dataset = mask_invalid_variables(dataset).astype(np.float32)
    return (dataset if "time" in dataset.dims else dataset.expand_dims("time")).transpose(*_DIMS)
