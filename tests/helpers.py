"""Independent answers in NumPy float64, and small inputs that several test files share."""

import numpy as np
import xarray as xr

import physftm_jax as pf


def make_axes(sizes, boundary="open"):
    return [pf.Axis(f"a{i}", tuple(np.linspace(0, 1, n)), boundary) for i, n in enumerate(sizes)]


def matern32(x, z, scale):
    a = np.sqrt(3) * np.abs(np.subtract.outer(np.float64(x), np.float64(z))) / np.float64(scale)
    return (1 + a) * np.exp(-a)


def features(factors, positions):
    """The feature matrix [point, flat rank] of open Matérn-3/2 factors."""
    matrix = np.ones((len(positions), 1))
    for factor, x in zip(factors, np.transpose(positions), strict=True):
        kernel = matern32(x, factor.nodes, factor.kernel.length_scale)
        table = kernel @ np.float64(factor.coefficients)
        matrix = (matrix[:, :, None] * table[:, None, :]).reshape(len(positions), -1)
    return matrix


def grid_points(axes):
    return np.stack(np.meshgrid(*[a.unit for a in axes], indexing="ij"), -1).reshape(-1, len(axes))


def time_precision(frames, ridge, smoothing):
    difference = np.diff(np.eye(frames), axis=0)
    return ridge * np.eye(frames) + difference.T @ (np.reshape(smoothing, (-1, 1)) * difference)


def dense_solve(operator, values, weights, precision, mean=0.0):
    """argmin (g − mean)ᵀ precision (g − mean) + Σ weights · (operator g − values)², all flat."""
    weights, values = np.ravel(weights), np.nan_to_num(np.ravel(values))
    mean = np.broadcast_to(np.ravel(mean), len(precision))
    normal = operator.T @ (weights[:, None] * operator) + precision
    return mean + np.linalg.solve(normal, operator.T @ (weights * (values - operator @ mean)))


def relative(guess, truth):
    return np.linalg.norm(np.ravel(guess) - np.ravel(truth)) / np.linalg.norm(np.ravel(truth))


def waves(frames, start=0):
    """Two channels of drifting waves on a latitude–longitude grid with a corner of land."""
    time = np.datetime64("2020-01-01", "ns") + np.arange(start, start + frames) * np.timedelta64(
        1, "D"
    )
    coords = {
        "time": time,
        "lat": ("lat", np.linspace(10, 13.5, 15).astype("f4"), {"units": "degrees_north"}),
        "lon": ("lon", np.linspace(-2, 2.5, 19).astype("f4"), {"units": "degrees_east"}),
    }
    t, y, x = np.meshgrid(
        np.arange(start, start + frames),
        np.linspace(0, 1, 15),
        np.linspace(0, 1, 19),
        indexing="ij",
    )
    land = np.where((x < 0.25) & (y < 0.3), np.nan, 0)
    temp = 285 + np.sin(4 * x - 0.23 * t) * np.cos(3 * y + 0.11 * t) + 2 * y + land
    speed = 0.1 * np.cos(3 * x + 2 * y - 0.17 * t) + land
    dims = ("time", "lat", "lon")
    fields = {
        "temp": (dims, temp.astype("f4"), {"units": "K", "long_name": "Température"}),
        "speed": (dims, speed.astype("f4"), {"units": "m s-1"}),
    }
    return xr.Dataset(fields, coords, {"title": "waves"})


def thin(dataset, ratio=0.25, seed=1):
    """Fixed sensors, with every third frame empty."""
    draw = np.random.default_rng(seed).random((dataset.lat.size, dataset.lon.size))
    kept = xr.DataArray(np.arange(dataset.time.size) % 3 != 1, dims="time")
    return dataset.where(xr.DataArray(draw < ratio, dims=("lat", "lon")) & kept)


def rmse(guess, truth):
    return float(np.sqrt(((guess - truth) ** 2).mean()))


QUICK = {
    "method": "paper",
    "ranks": (8, 8),
    "epochs": 40,
    "learning_rate": 1e-2,
    "window": 8,
    "temporal_epochs": 0,
}
QUICK_PRIOR = {"epochs": 1}


def random_waves(lengths, seed=0):
    """A sum of random waves of variance 1, whose covariance is Gaussian with these lengths."""
    random = np.random.default_rng(seed)
    numbers, phases = (
        random.normal(size=(len(lengths), 200)) / np.c_[lengths],
        7 * random.random(200),
    )
    return lambda *at: (
        np.cos(np.stack(np.broadcast_arrays(*at), -1) @ numbers + phases).sum(-1) / 10
    )


def random_field(frames, length, pace=3.0, seed=0, size=(24, 28)):
    coords = [np.arange(frames), *(np.linspace(0, 1, n) for n in size)]
    values = random_waves([pace, *[length] * len(size)], seed)(*np.ix_(*coords))
    return xr.DataArray(values.astype("f4"), coords, ["time", *"zyx"[-len(size) :]], "u")
