"""A seeded record like satellite sea surface temperature, and the scores of its reconstruction.

Eddies of all sizes are advected across two meandering fronts, and the smallest decorrelate fastest.
Clouds cover about half of the sea, and a tenth of the grid is land.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray as xr
from scipy import fft

NOISE = 0.05
SAMPLED_FRAMES = 6
DIMS = ("time", "lat", "lon")
Shape = tuple[int, int, int]


def _generate_random_fields(
    shape: tuple[int, ...],
    length_scale: float,
    slope: float,
    time_scale: float,
    rng: np.random.Generator,
) -> Iterator[np.ndarray]:
    """Yield Gaussian frames of unit variance, each Fourier mode an advected AR(1) process.

    Amplitudes follow a power law below `length_scale` cells, and modes of that length decorrelate
    in `time_scale` frames. The domain is padded, so that opposite edges are not correlated.
    """
    padded_shape = [fft.next_fast_len(int(1.2 * size), real=True) for size in shape]
    ky, kx = fft.fftfreq(padded_shape[0])[:, None], fft.rfftfreq(padded_shape[1])
    wavenumber = np.hypot(1, length_scale * np.hypot(ky, kx))
    amplitude = wavenumber**-slope
    amplitude /= np.sqrt(4 * (amplitude**2).sum())
    correlation, velocity = np.exp(-(wavenumber ** (2 / 3)) / time_scale), rng.normal(0, 0.7, 2)
    transition = correlation * np.exp(-2j * np.pi * (velocity[0] * ky + velocity[1] * kx))

    def draw_spectrum() -> np.ndarray:
        return amplitude * (rng.standard_normal((*amplitude.shape, 2)) @ [1, 1j])

    spectrum = draw_spectrum()
    while True:
        yield fft.irfft2(spectrum, padded_shape, norm="forward")[: shape[0], : shape[1]]
        spectrum = transition * spectrum + np.sqrt(1 - correlation**2) * draw_spectrum()


def _build_sea_mask(shape: Shape) -> np.ndarray:
    terrain = next(_generate_random_fields(shape[1:], 150, 2.2, 1, np.random.default_rng(0)))
    height = terrain + 4 * np.linspace(0, 1, shape[2]) ** 4
    return height < np.quantile(height, 0.9)


def _generate_frames(shape: Shape, seed: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each day's truth and its noisy observations. Both are NaN on land."""
    rng, sea_mask = np.random.default_rng(seed), _build_sea_mask(shape)
    eddies = _generate_random_fields(shape[1:], 120, 2.0, 30, rng)
    meanders = _generate_random_fields(shape[1:], 200, 3.0, 60, rng)
    clouds = _generate_random_fields(shape[1:], 0.3 * min(shape[1:]), 1.9, 0.7, rng)
    y = np.linspace(0, 1, shape[1])[:, None]
    for day in range(shape[0]):
        eddy = next(eddies)
        displaced_y = y + 0.06 * next(meanders) + 0.01 * eddy
        fronts = np.tanh((displaced_y - 0.35) / 0.015) + 0.6 * np.tanh((displaced_y - 0.7) / 0.01)
        season = 3 * np.cos(2 * np.pi * (day - 220) / 365)
        truth = np.where(sea_mask, 21 + season - 5 * y - fronts + 0.6 * eddy, np.nan)
        cloudy = np.where(next(clouds) < 0, truth + rng.normal(0, NOISE, sea_mask.shape), np.nan)
        yield truth.astype(np.float32), cloudy.astype(np.float32)


def _build_template(shape: Shape) -> xr.Dataset:
    return xr.Dataset(
        {"mask": (DIMS[1:], _build_sea_mask(shape).astype(np.int8))},
        {
            "time": np.datetime64("2021-01-01", "ns") + np.arange(shape[0], dtype="m8[D]"),
            "lat": ("lat", 25 + 0.04 * np.arange(shape[1]), {"units": "degrees_north"}),
            "lon": ("lon", -70 + 0.04 * np.arange(shape[2]), {"units": "degrees_east"}),
        },
    )


def in_memory(shape: Shape, seed: int = 0) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the truth and the cloudy record, each with the variables `sst` and `mask`."""
    arrays, template = np.empty((2, *shape), np.float32), _build_template(shape)
    for day, frames in enumerate(_generate_frames(shape, seed)):
        arrays[:, day] = frames
    truth, cloudy = (template.assign(sst=(DIMS, values, {"units": "degC"})) for values in arrays)
    return truth, cloudy


def write(shape: Shape, truth: Path, cloudy: Path, seed: int = 0) -> None:
    """Write the records of `in_memory` to the netCDF files `truth` and `cloudy`, frame by frame."""
    import netCDF4

    for path in (truth, cloudy):
        _build_template(shape).to_netcdf(path)
    with netCDF4.Dataset(truth, "a") as truth_file, netCDF4.Dataset(cloudy, "a") as cloudy_file:
        variables = [
            file.createVariable("sst", "f4", DIMS, fill_value=np.nan)
            for file in (truth_file, cloudy_file)
        ]
        for variable in variables:
            variable.units = "degC"
        for day, frames in enumerate(_generate_frames(shape, seed)):
            variables[0][day], variables[1][day] = frames


def hold_out_clouds(field: xr.DataArray, sea: xr.DataArray, time_dim: str) -> xr.DataArray:
    """Mask the land, and apply the gaps of the 5th to 7th clearest frames to the 1st to 3rd."""
    sea_field = field.where(sea > 0).transpose(time_dim, ...)
    gap_mask, values = sea_field.isnull().values, sea_field.values.copy()
    order = np.argsort(gap_mask.sum((1, 2)))
    values[order[:3]] = np.where(gap_mask[order[4:7]], np.nan, values[order[:3]])
    return sea_field.copy(data=values).transpose(*field.dims)


def _compute_rmse(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(errors), dtype=np.float64)))


def score(truth: xr.Dataset, cloudy: xr.Dataset, filled: xr.Dataset) -> dict[str, float]:
    """Return the errors of `filled` and of linear interpolation under the clouds.

    Interpolation in space is slow, so it is scored on SAMPLED_FRAMES frames. Interpolation in time
    is not scored on pixels that are never observed.
    """
    # Imported here so that the regression benchmark, which uses this module, needs no internals.
    from physftm_jax.evaluation import interpolation

    expected, observations = truth.sst.values, cloudy.sst.values
    cloud_mask, days = np.isnan(observations) & ~np.isnan(expected), np.arange(len(expected))
    errors = filled.sst.values - expected
    temporal_errors = np.concatenate(
        [
            (interpolation.in_time(observations[:, row].T, days).T - expected[:, row])[row_mask]
            for row, row_mask in enumerate(cloud_mask.swapaxes(0, 1))
        ]
    )
    sample = np.unique(((np.arange(SAMPLED_FRAMES) + 0.5) * len(days) / SAMPLED_FRAMES).astype(int))
    sample = sample[~np.isnan(observations[sample]).all((1, 2))]
    points = np.moveaxis(np.indices(expected.shape[1:]), 0, -1)
    spatial_estimates = np.concatenate(
        [interpolation.in_space(observations[day], points, cloud_mask[day]) for day in sample]
    )
    is_covered = np.abs(errors[cloud_mask]) <= 1.96 * filled.sst_std.values[cloud_mask]
    return {
        "hidden share": float(cloud_mask.sum() / np.isfinite(expected).sum()),
        "RMSE": _compute_rmse(errors[cloud_mask]),
        "95% coverage": float(is_covered.mean()),
        "linear in time": _compute_rmse(temporal_errors[~np.isnan(temporal_errors)]),
        "RMSE, sampled frames": _compute_rmse(errors[sample][cloud_mask[sample]]),
        "linear in space, sampled frames": _compute_rmse(
            spatial_estimates - expected[sample][cloud_mask[sample]]
        ),
    }
