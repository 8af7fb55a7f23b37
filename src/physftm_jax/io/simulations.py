"""The netCDF layout of simulated data: [trajectory, time, *space] for each channel."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax.datasets.simulators import Simulator
from physftm_jax.physics.laws import coefficients_of


def frame_dims(simulator: Simulator) -> tuple[str, ...]:
    return ("trajectory", "time", *simulator.axis_names)


def skeleton(
    simulator: Simulator, indices: Sequence[int], times: np.ndarray, seed: int
) -> xr.Dataset:
    """Return the dataset without its channels: coordinates, forcing and equation attributes."""
    coordinates = {
        "trajectory": ("trajectory", np.asarray(indices, np.int32)),
        "time": ("time", times, {"axis": "T"}),
        **{a.name: (a.name, list(a.coordinates), {"axis": a.name.upper()}) for a in simulator.axes},
    }
    coefficients = coefficients_of(simulator.equation)
    attributes = {
        "title": f"{type(simulator).__name__}, simulated by physftm_jax",
        "seed": seed,
        "equation": simulator.equation.name,
        "boundary": simulator.boundary,
        **{f"coefficient_{name}": value for name, value in coefficients.items()},
    }
    dataset = xr.Dataset(coords=coordinates, attrs=attributes)
    if simulator.forcing is not None:
        dataset["forcing"] = (tuple(simulator.axis_names), simulator.forcing)
    return dataset


def create_file(path: Path, simulator: Simulator, template: xr.Dataset) -> None:
    """Allocate the whole file, so that a kill during a later write cannot corrupt it."""
    import netCDF4

    template.to_netcdf(path, engine="netcdf4")
    with netCDF4.Dataset(path, "a") as file:
        for name in simulator.equation.channels:
            dims = frame_dims(simulator)
            variable = file.createVariable(name, "f4", dims, fill_value=False, contiguous=True)
            variable[(-1,) * len(dims)] = 0


def write_trajectory(path: Path, simulator: Simulator, index: int, fields: np.ndarray) -> None:
    import netCDF4

    with netCDF4.Dataset(path, "a") as file:
        for channel, name in enumerate(simulator.equation.channels):
            file[name][index] = fields[:, channel]


def convert_to_zarr(netcdf_path: Path, store_path: Path) -> None:
    """Copy a simulation to a Zarr store, with one chunk for each trajectory."""
    from zarr.storage import LocalStore

    store: Any = LocalStore(store_path)
    with xr.open_dataset(netcdf_path, engine="netcdf4", chunks={"trajectory": 1}) as dataset:
        dataset.drop_encoding().to_zarr(store, mode="w-", zarr_format=2)
