"""Write the models of this directory and their expected results.

Run it with a release on the path, once for each model format: `python generate.py format_1`. Models
that are committed are never written again.
"""

import sys
from pathlib import Path

import numpy as np
import xarray as xr

import physftm_jax as pf


def make_ocean(frame_count, first_frame=0):
    """Return two fixed patterns with oscillating amplitudes, on a wide region with land."""
    latitudes, longitudes = np.linspace(10, 70, 10), np.linspace(-40, 30, 12)
    frames = first_frame + np.arange(frame_count)
    patterns = np.random.default_rng(0).normal(size=(2, 10, 12)) * np.linspace(0.2, 2, 12)
    amplitudes = np.stack([np.sin(0.37 * frames), np.cos(0.23 * frames)], -1)
    values = 285 + np.tensordot(amplitudes, patterns, 1) - 0.1 * latitudes[:, None]
    values += 0.05 * np.random.default_rng(first_frame).normal(size=values.shape)
    values[:, :4, :4] = np.nan
    coordinates = {
        "time": np.datetime64("2020-01-01", "ns") + frames * np.timedelta64(1, "D"),
        "lat": ("lat", latitudes, {"units": "degrees_north"}),
        "lon": ("lon", longitudes, {"units": "degrees_east"}),
    }
    return xr.Dataset(
        {"sst": (list(coordinates), values.astype("f4"), {"units": "K"})}, coordinates
    )


def train_models():
    """Return each model by name, with a complete field that it has not seen."""
    flow = pf.simulate("ns2d", trajectories=10, size=12, frames=9, duration=6)
    training, test = flow.isel(trajectory=slice(9)), flow.isel(trajectory=9, drop=True)
    equation = {
        "periodic": "x,y",
        "equation": "navier_stokes",
        "coefficients": {"viscosity": 1e-4},
        "forcing": "forcing",
    }
    paper = {"ranks": (5, 5), "epochs": 12, "check_every": 2, "sensor_ratio": 0.4}
    paper |= {"learning_rate": 1e-2, "temporal_epochs": 3, "temporal_width": 8}
    return {
        "sphere": (pf.train(make_ocean(96), patterns=4, epochs=2), make_ocean(9, 200)),
        "equation": (
            pf.train(training, variables="vorticity", patterns=4, epochs=2, **equation),
            test,
        ),
        "paper": (pf.train(training, method="paper", **paper, **equation), test),
    }


def predict_field(model, values, times):
    """Return the physical field at all `times`, from `values` [*space, channel, time]."""
    normalized, nodes = pf.normalise(model.channels, values), [axis.unit for axis in model.axes]
    if model.method == "paper":
        path = pf.infer(model, pf.pack_rows(nodes, normalized), times)
        field = pf.decode(model.factors, path(times), nodes)
    else:
        field = pf.condition(pf.GridPrior(model, nodes), normalized, times)(times)
    return pf.denormalise(model.channels, field)


def main(directory):
    directory.mkdir()
    for name, (model, truth) in train_models().items():
        channels = truth[[channel.name for channel in model.channels]].to_dataarray()
        values = channels.transpose(*(axis.name for axis in model.axes), "variable", "time").values
        values[np.random.default_rng(1).random(values.shape[:2]) > 0.4] = np.nan
        values[..., 1::2] = np.nan
        times = truth.time.values - truth.time.values[0]
        times = times / np.timedelta64(1, "s") if times.dtype.kind == "m" else times
        pf.save(model, directory / name)
        expected = predict_field(model, values, times)
        np.savez_compressed(directory / name, values=values, times=times, expected=expected)
        # orbax records the absolute path in this file, and reads the arrays without it.
        for marker in (directory / name).rglob("commit_success.txt"):
            marker.write_text("")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
