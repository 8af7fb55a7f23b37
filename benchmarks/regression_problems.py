"""Seeded inputs and true fields for the regression benchmark, built with the public API alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import physftm_jax as pf
import sst

SENSOR_RATIO = 0.03
TRAINING_SENSOR_RATIO = 0.15
# The noise's standard deviation, relative to that of each channel.
NOISE_RATIO = 0.05

_PHYSICS: dict[str, dict[str, Any]] = {
    "ac2d": {
        "equation": "allen_cahn",
        # Four times the published diffusivity resolves the interfaces at half the resolution.
        "coefficients": {"diffusivity": 4e-4, "rate": 5 / 6},
        "periodic": "x,y",
    },
    "ns2d": {
        "equation": "navier_stokes",
        "coefficients": {"viscosity": 1e-4},
        "forcing": "forcing",
        "periodic": "x,y",
    },
    "heat3d": {"equation": "heat", "coefficients": {"diffusivity": 0.01}, "zero_boundary": "x,y,z"},
}
# Shorter than published, and AC2D and Heat3D at half the resolution. AC2D is simulated twice as
# finely as it is observed, so that the solver's own integrator cannot reproduce it.
_SIMULATION_SIZES: dict[str, dict[str, Any]] = {
    "ac2d": {"size": 256, "frames": 61, "duration": 1.2},
    "ns2d": {"size": 128, "frames": 41, "duration": 8},
    "heat3d": {"size": 32, "frames": 16, "duration": 1.5},
}


@dataclass(frozen=True)
class Reconstruction:
    """The arguments of `pf.reconstruct`, and the true fields, which are NaN where not scored."""

    arguments: dict[str, Any]
    truth: xr.Dataset


@dataclass(frozen=True)
class Problem:
    """Reconstructions by step name. They share the model of `pf.train(**training_arguments)`."""

    reconstructions: dict[str, Reconstruction]
    training_arguments: dict[str, Any] = field(default_factory=dict)


def _get_channel_names(dataset: xr.Dataset) -> list[str]:
    return [str(name) for name, variable in dataset.items() if "time" in variable.dims]


def observe_at_sensors(
    dataset: xr.Dataset,
    sensor_ratio: float,
    *,
    frame_ratio: float = 0.5,
    noise_ratio: float = 0.0,
    **arguments: Any,
) -> Reconstruction:
    """Observe fixed random nodes on the first, the last and `frame_ratio` of the other frames.

    The score is off-sensor, on all frames. `arguments` are passed to `pf.reconstruct`.
    """
    rng = np.random.default_rng(0)
    channels = dataset[_get_channel_names(dataset)]
    space_dims = sorted(set(channels.dims) - {"time"}, key=str)
    space_shape = [dataset.sizes[dim] for dim in space_dims]
    sensor_mask = xr.DataArray(rng.random(space_shape) < sensor_ratio, dims=space_dims)
    frame_mask = xr.DataArray(rng.random(dataset.sizes["time"]) < frame_ratio, dims="time")
    frame_mask[[0, -1]] = True
    observations = dataset.copy()
    for name, channel in channels.items():
        noise = noise_ratio * float(channel.std()) * rng.standard_normal(channel.shape, np.float32)
        noisy_channel = channel.copy(data=channel.values + noise)
        observations[name] = noisy_channel.where(sensor_mask & frame_mask)
    return Reconstruction({"data": observations} | arguments, channels.where(~sensor_mask))


def build_sensor_problem(path: Path) -> Problem:
    """Train on the first 80% of a complete record, and reconstruct the rest from fixed sensors."""
    record = xr.load_dataset(path).reset_coords(drop=True).drop_encoding()
    split_index = int(0.8 * record.sizes["time"])
    test_record = record.isel(time=slice(split_index, None))
    return Problem(
        {
            f"{ratio:.0%}": observe_at_sensors(test_record, ratio, frame_ratio=1)
            for ratio in (0.03, 0.15)
        },
        {"data": record.isel(time=slice(split_index))},
    )


def _build_cloud_problem(cloudy: xr.Dataset, truth: xr.DataArray) -> Problem:
    held_out = truth.where(cloudy[truth.name].isnull()).to_dataset()
    return Problem({"reconstruct": Reconstruction({"data": cloudy, "mask": "mask"}, held_out)})


def build_real_cloud_problem(path: Path) -> Problem:
    record = xr.load_dataset(path).drop_encoding()
    cloudy = record.assign(SST=sst.hold_out_clouds(record.SST, record.mask, "time"))
    return _build_cloud_problem(cloudy, record.SST.where(record.mask > 0))


def build_simulated_cloud_problem() -> Problem:
    truth, cloudy = sst.in_memory((6, 500, 500))
    return _build_cloud_problem(cloudy, truth.sst)


def build_equation_problem(dataset_name: str) -> Problem:
    """One trajectory with its equation and no model, without noise and with it."""
    physics, sizes = _PHYSICS[dataset_name], _SIMULATION_SIZES[dataset_name]
    truth = pf.simulate(
        dataset_name, trajectories=1, coefficients=physics["coefficients"], **sizes
    ).squeeze(drop=True)
    if dataset_name == "ac2d":
        truth = truth.thin(2)
    elif dataset_name == "ns2d":
        # Observing the velocities too would triple the case's time.
        truth = truth[["vorticity", "forcing"]]
    return Problem(
        {
            "clean": observe_at_sensors(truth, SENSOR_RATIO, uncertainty=False, **physics),
            "noisy": observe_at_sensors(truth, SENSOR_RATIO, noise_ratio=NOISE_RATIO, **physics),
        }
    )


@cache
def _simulate_flows() -> tuple[xr.Dataset, xr.Dataset]:
    """Training trajectories of a coarse NS2D, and a test trajectory."""
    flows = pf.simulate("ns2d", trajectories=9, size=48, frames=21, duration=6)
    return flows.isel(trajectory=slice(-1)), flows.isel(trajectory=-1, drop=True)


def build_default_method_problem() -> Problem:
    """A model that is trained on sensors alone, as in the paper, and is given no equation."""
    training_flows, test_flow = _simulate_flows()
    channel_names = _get_channel_names(test_flow)
    shape = [training_flows.sizes[dim] for dim in ("trajectory", "x", "y")]
    sensor_masks = np.random.default_rng(1).random(shape) < TRAINING_SENSOR_RATIO
    return Problem(
        {"reconstruct": observe_at_sensors(test_flow[channel_names], SENSOR_RATIO)},
        {"data": training_flows[channel_names], "sensors": list(sensor_masks), "periodic": "x,y"},
    )


def build_paper_method_problem() -> Problem:
    """Both training stages, with the PDE loss."""
    training_flows, test_flow = _simulate_flows()
    test_flow = test_flow[_get_channel_names(test_flow)]
    settings = {"ranks": (24, 24), "epochs": 200, "learning_rate": 2e-3, "temporal_epochs": 1}
    return Problem(
        {"reconstruct": observe_at_sensors(test_flow, TRAINING_SENSOR_RATIO)},
        {"data": training_flows, "method": "paper", "pde_weight": 0.1}
        | _PHYSICS["ns2d"]
        | settings,
    )


def build_scattered_problem() -> Problem:
    """100 sensors between the nodes: fixed, and drifting with observation times of their own."""
    truth = _simulate_flows()[1].vorticity
    rng, shape = np.random.default_rng(0), (100, truth.sizes["time"])
    start, velocity = rng.random((2, shape[0], 1)), rng.normal(0, 0.03, (2, shape[0], 1))
    time_offsets, reconstructions = rng.uniform(-0.5, 0.5, shape), {}
    for name, speed in (("fixed", 0), ("moving", 1)):
        frames = (np.arange(shape[1]) + speed * time_offsets).clip(0, shape[1] - 1)
        # Positions are reflected at the boundaries.
        x, y = float(truth.x[-1]) * np.abs((start + speed * velocity * frames + 1) % 2 - 1)
        times = np.interp(frames, np.arange(shape[1]), truth.time)
        points = {"time": times.ravel(), "x": x.ravel(), "y": y.ravel()}
        values = truth.interp({dim: ("point", column) for dim, column in points.items()})
        table = pd.DataFrame(points).assign(vorticity=values.values)
        reconstructions[name] = Reconstruction({"data": table, "grid": truth}, truth.to_dataset())
    return Problem(reconstructions)


@dataclass(frozen=True)
class ReadingProblem:
    """Files for `pf.place`, which reads every value and then solves a negligible problem.

    The files observe all nodes of the model but one, which `pf.place` must therefore propose.
    """

    model_directory: Path
    data_pattern: str
    expected_position: dict[str, float]


_MODEL_SIZE = 8
_UNOBSERVED_NODE = {"lat": 2, "lon": 5}


def _get_reading_coordinates(frame_count: int, size: int) -> dict[str, Any]:
    """A grid on which the model's nodes lie at whole degrees."""
    degrees = np.linspace(0, _MODEL_SIZE - 1, size)
    return {
        "time": np.datetime64("2021-01-01", "ns") + np.arange(frame_count, dtype="m8[D]"),
        "lat": ("lat", degrees, {"units": "degrees_north"}),
        "lon": ("lon", degrees, {"units": "degrees_east"}),
    }


@cache
def _train_reading_model() -> Any:
    values = sst.in_memory((16, _MODEL_SIZE, _MODEL_SIZE))[0].sst.fillna(20).variable
    record = xr.Dataset({"sst": values}, _get_reading_coordinates(16, _MODEL_SIZE))
    return pf.train(record, epochs=1, patterns=0)


def _generate_reading_record(frame_count: int, size: int) -> xr.Dataset:
    """Random values, half of them missing. The last frame alone observes the node at (0, 0)."""
    rng, shape = np.random.default_rng(0), (frame_count, size, size)
    values = 20 + rng.random(shape, np.float32)
    values[rng.random(shape, np.float32) < 0.5] = np.nan
    values[-1, 0, 0] = 20
    record = xr.Dataset(
        {"sst": (sst.DIMS, values, {"units": "degC"})}, _get_reading_coordinates(frame_count, size)
    )

    def find_nearby_cells(lat: float, lon: float) -> np.ndarray:
        return ((abs(record.lat - lat) <= 0.6) & (abs(record.lon - lon) <= 0.6)).values

    values[:, find_nearby_cells(**_UNOBSERVED_NODE)] = np.nan
    values[:-1, find_nearby_cells(0, 0)] = np.nan
    return record


def write_large_file(directory: Path) -> str:
    """200 × 500 × 500 values, packed and compressed as satellite products are."""
    encoding = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -32768}
    encoding |= {"zlib": True, "complevel": 1, "chunksizes": (1, 500, 500)}
    _generate_reading_record(200, 500).to_netcdf(
        directory / "record.nc", encoding={"sst": encoding}
    )
    return "record.nc"


def write_daily_files(directory: Path) -> str:
    record = _generate_reading_record(120, 100)
    for index in range(record.sizes["time"]):
        record.isel(time=[index]).to_netcdf(directory / f"day_{index:03}.nc")
    return "day_*.nc"


def write_long_table(directory: Path) -> str:
    """About 250,000 rows with ISO dates."""
    table = _generate_reading_record(50, 100).to_dataframe().dropna().round(4)
    table.to_csv(directory / "table.csv", date_format="%Y-%m-%dT%H:%M:%SZ")
    return "table.csv"


def build_reading_problem(write_files: Callable[[Path], str]) -> ReadingProblem:
    """`write_files` writes into the working directory, and returns the files' glob pattern."""
    pf.save(_train_reading_model(), Path("model"))
    return ReadingProblem(Path("model"), write_files(Path.cwd()), dict(_UNOBSERVED_NODE))


@dataclass(frozen=True)
class CoreSolveProblem:
    """A field [x, y, channel, time] and sensor masks [trajectory, x, y]."""

    coordinates: np.ndarray
    values: np.ndarray
    sensor_masks: np.ndarray


def build_core_solve_problem() -> CoreSolveProblem:
    """A training batch of AC2D at the published size: one trajectory under 8 sensor masks."""
    simulation = pf.simulate("ac2d", trajectories=1).squeeze(drop=True)
    values = simulation.to_dataarray("channel").transpose("x", "y", "channel", "time").values
    sensor_masks = np.random.default_rng(0).random((8, *values.shape[:2])) < TRAINING_SENSOR_RATIO
    return CoreSolveProblem(simulation.x.values, values, sensor_masks)
