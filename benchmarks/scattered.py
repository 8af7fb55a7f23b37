"""Fixed and moving sensors off the grid, on a simulated flow and on any real records.

python benchmarks/scattered.py [--data=FILES]
"""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr
from absl import app, flags, logging
from scipy import ndimage
from scipy.interpolate import RBFInterpolator

import physftm_jax as pf
from physftm_jax.inference.spread import Z95
from physftm_jax.io.sources.gridded import open_gridded_source

DATA = flags.DEFINE_list("data", "", "Complete netCDF records with two space axes.")
SENSORS = flags.DEFINE_integer("sensors", 100, "How many sensors there are.")
SEEDS, FRAMES = (0, 1, 2), 30
# A moving sensor goes about this share of each axis in a frame.
_SPEED = 0.03
_SCORED = 4000


def fields(seed: int) -> Iterator[tuple[str, xr.DataArray]]:
    """Each is [time, *space], with time in frames."""
    flow = pf.simulate(
        "ns2d", trajectories=1, size=64, seed=seed, times=10 + 0.2 * np.arange(FRAMES)
    )
    yield "NS2D", flow.vorticity[0].assign_coords(time=np.arange(FRAMES))
    for path in DATA.value:
        record = open_gridded_source(xr.open_dataset(path))
        values = record.read(0, FRAMES * seed + np.arange(FRAMES))[..., 0, :]
        coords = {"time": np.arange(FRAMES)} | {a.name: list(a.coordinates) for a in record.axes}
        yield record.variables[0], xr.DataArray(np.moveaxis(values, -1, 0), coords, name="u")


def layout(shape: tuple[int, ...], moving: bool, seed: int) -> np.ndarray:
    """Indices [axis, reading] between the nodes. Moving sensors bounce, and keep their own time."""
    random = np.random.default_rng(seed)
    start, velocity = (
        random.random((2, SENSORS.value, 1)),
        random.normal(size=(2, SENSORS.value, 1)),
    )
    times = np.arange(FRAMES) + moving * random.uniform(-0.5, 0.5, (SENSORS.value, FRAMES))
    places = np.abs((start + moving * _SPEED * velocity * times + 1) % 2 - 1)
    places *= np.reshape(shape[1:], (2, 1, 1)) - 1
    return np.stack([times.clip(0, FRAMES - 1), *places]).reshape(3, -1)


def squares(truth: xr.DataArray, index: np.ndarray) -> dict[str, float]:
    """The peer is a thin-plate spline in space and time, at the scales that suit the truth best."""
    values = ndimage.map_coordinates(truth.values, index, order=3, mode="mirror")
    pairs = zip(truth.dims, index, strict=True)
    table = pd.DataFrame(
        {dim: np.interp(i, range(truth[dim].size), truth[dim]) for dim, i in pairs}
    )
    rebuilt = pf.reconstruct(table.assign(u=values), grid=truth)
    cells = np.random.default_rng(0).integers(truth.shape, size=(_SCORED, 3))
    wanted, errors = truth.values[*cells.T], (rebuilt.u - truth).values[*cells.T]
    peers = []
    for pace, stretch in itertools.product((0.5, 1.5, 4, 12, 40), (0.6, 1, 1.6)):
        scale = [pace, stretch, 1]
        spline = RBFInterpolator(index.T * scale, values, smoothing=1e-6)
        peers.append(np.mean((spline(cells * scale) - wanted) ** 2))
    covered = np.abs(errors) <= Z95 * rebuilt.u_std.values[*cells.T]
    return {"ours": np.mean(errors**2), "spline": min(peers), "coverage": covered.mean()}


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    rows = []
    for seed, moving in itertools.product(SEEDS, (False, True)):
        for name, truth in fields(seed):
            scores = squares(truth, layout(truth.shape, moving, seed))
            rows.append({"field": name, "moving": moving, **scores})
    table = pd.DataFrame(rows).groupby(["field", "moving"]).mean()
    table[["ours", "spline"]] **= 0.5
    print(table.to_string(float_format="{:.3g}".format))


if __name__ == "__main__":
    app.run(main)
