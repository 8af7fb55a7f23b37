"""Other libraries' ways to fill a cloudy file: `peers.py PEER SETTINGS_JSON GAPPY.nc FILLED.nc`.

The file has `sst` [time, lat, lon] and `mask`. A peer predicts only the gaps, gives no error bars,
and imports only its own library. None of the three interpolators can take 100,000 values at once,
so they go a tile at a time, each with the nearest observations of its own and nearby days.
"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.spatial import KDTree

TILE = 16
# The share of a tile's observations that comes from a day at each distance.
_SHARES = {0: 0.5, -1: 0.17, 1: 0.17, -2: 0.08, 2: 0.08}


class Tile(NamedTuple):
    """Points are [point, (frame, row, column)]."""

    known: np.ndarray
    values: np.ndarray
    wanted: np.ndarray


def _tiles(data: xr.Dataset, neighbours: int, alone: bool = False) -> Iterator[Tile]:
    """With `alone`, a day that has observations uses no other day's."""
    field, random = data.sst.values, np.random.default_rng(0)
    seen = [np.argwhere(~np.isnan(frame)) for frame in field]
    trees = {day: KDTree(cells) for day, cells in enumerate(seen) if len(cells)}
    gaps = np.argwhere(np.isnan(field) & (data.mask.values > 0))
    labels = np.ravel_multi_index((gaps // [1, TILE, TILE]).T, field.shape)
    order = np.argsort(labels)
    for wanted in np.split(gaps[order], np.flatnonzero(np.diff(labels[order])) + 1):
        today, probes, parts = wanted[0, 0], random.permutation(wanted)[:32, 1:], []
        shares = {0: 1.0} if alone and today in trees else _SHARES
        for day in trees.keys() & {today + lag for lag in shares}:
            count = int(shares[day - today] * neighbours)
            ranks = np.arange(min(max(count // 2, 2), len(seen[day]))) + 1
            nearest = trees[day].query(probes, ranks)[1].T.ravel()
            chosen = nearest[np.sort(np.unique(nearest, return_index=True)[1])[:count]]
            parts.append(np.insert(seen[day][chosen], 0, day, 1))
        known = np.concatenate(parts)
        yield Tile(known, field[*known.T].astype(np.float64), wanted)


def _filled(data: xr.Dataset, tiles: Iterable[Tile], predict: Callable[[Tile], Any]) -> np.ndarray:
    field = data.sst.values.copy()
    for tile in tiles:
        field[*tile.wanted.T] = predict(tile)
    return field


def rbf(
    data: xr.Dataset, neighbours: int, smoothing: float, day: float = 0, kernel: str = "linear"
) -> np.ndarray:
    """`day` is the distance between frames in cells. Without it, each frame is filled alone."""
    from scipy.interpolate import RBFInterpolator

    scale = np.array([day, 1, 1])

    def predict(tile: Tile) -> np.ndarray:
        spline = RBFInterpolator(
            tile.known * scale, tile.values, smoothing=smoothing, kernel=kernel
        )
        return spline(tile.wanted * scale)

    return _filled(data, _tiles(data, neighbours, alone=not day), predict)


def pykrige(
    data: xr.Dataset, neighbours: int, day: float, reach: float, nugget: float
) -> np.ndarray:
    """Ordinary kriging with an exponential variogram, whose `reach` is in cells."""
    from pykrige import OrdinaryKriging3D

    scale, variogram = np.array([day, 1.0, 1.0]), {"psill": 1, "range": reach, "nugget": nugget}

    def predict(tile: Tile) -> np.ndarray:
        kriging = OrdinaryKriging3D(*(tile.known * scale).T, tile.values, "exponential", variogram)
        return kriging.execute("points", *(tile.wanted * scale).T)[0]

    return _filled(data, _tiles(data, neighbours), predict)


def gpytorch(data: xr.Dataset, neighbours: int, steps: int) -> np.ndarray:
    """Local exact GPs. They share three Matérn scales, fitted by likelihood on sampled tiles."""
    import gpytorch as gp
    import torch

    class Local(gp.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(None, None, gp.likelihoods.GaussianLikelihood(noise_constraint=_log()))
            scales = []
            for lengths, variance in (((0.5, 4, 4), 0.03), ((4, 15, 15), 0.1), ((2, 80, 80), 0.1)):
                matern = gp.kernels.MaternKernel(1.5, ard_num_dims=3, lengthscale_constraint=_log())
                scales.append(gp.kernels.ScaleKernel(matern, outputscale_constraint=_log()))
                matern.lengthscale, scales[-1].outputscale = torch.tensor(lengths), variance
            self.kernel, self.likelihood.noise = gp.kernels.AdditiveKernel(*scales), 0.01

        def forward(self, points: torch.Tensor) -> Any:
            mean = points.new_zeros(points.shape[:-1])
            return gp.distributions.MultivariateNormal(mean, self.kernel(points))

    def _log() -> Any:
        return gp.constraints.GreaterThan(1e-4, torch.exp, torch.log)

    model, spread, tiles = Local(), float(data.sst.std()), list(_tiles(data, neighbours))

    def condition(tile: Tile) -> tuple[torch.Tensor, torch.Tensor]:
        points = torch.tensor(tile.known - tile.wanted[0]).float()
        values = torch.tensor((tile.values - tile.values.mean()) / spread).float()
        model.set_train_data(points, values, strict=False)
        return points, values

    likelihood = gp.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimiser, random = torch.optim.Adam(model.parameters(), 0.15), np.random.default_rng(0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        for index in random.choice(len(tiles), 4):
            points, values = condition(tiles[index])
            (-likelihood(model(points), values)).backward()
        optimiser.step()
        schedule.step()
    model.eval()

    def predict(tile: Tile) -> np.ndarray:
        condition(tile)
        mean = model(torch.tensor(tile.wanted - tile.wanted[0]).float()).mean
        return tile.values.mean() + spread * mean.numpy()

    with torch.no_grad(), gp.settings.skip_posterior_variances(), gp.settings.debug(False):
        return _filled(data, tiles, predict)


def pydineof(data: xr.Dataset, modes: int, alpha: float, numit: int) -> np.ndarray:
    """`alpha` and `numit` set the filter in time. Pixels that it leaves get the nearest value."""
    from pydineof import run_2D
    from scipy.ndimage import distance_transform_edt

    # It works on logarithms, which are nearly linear this far from zero.
    offset, modes = 100 * float(data.sst.std()), min(modes, data.sizes["time"] - 7)
    options = {"nev": modes, "ncv": modes + 6, "alpha": alpha, "numit": numit, "seed": 0}
    # Given dates, it counts seconds in 16 bits, which turns its filter off.
    days = (data.time - data.time[0]) / np.timedelta64(1, "D")
    shifted = (data.sst + offset).assign_coords(time=days.values)
    field = run_2D(shifted, data.mask, **options).reindex_like(shifted).values - offset
    nearest = distance_transform_edt(np.isnan(field), (1e3, 1, 1), False, True)
    return np.where(data.mask > 0, field[*nearest], np.nan)


if __name__ == "__main__":
    peer, settings, gappy, out = sys.argv[1:]
    given = xr.load_dataset(gappy)
    given.sst.copy(data=globals()[peer](given, **json.loads(settings))).to_netcdf(out)
