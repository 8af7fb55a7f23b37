"""`demo`: training and reconstruction on a small simulated flow."""

from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import xarray as xr

from physftm_jax.api.reconstruct import reconstruct
from physftm_jax.api.reporting import QUIET, Reporter
from physftm_jax.api.simulate import simulate
from physftm_jax.api.train import train
from physftm_jax.errors import InputError
from physftm_jax.evaluation.protocols import support_frames
from physftm_jax.io import outputs, serialization
from physftm_jax.io.plots import plot_comparison

_SENSOR_RATIO = 0.1
_FILES = ("train.nc", "sensors.nc", "truth.nc", "reconstruction.nc")


def demo(
    out: outputs.PathLike, *, seed: int = 0, overwrite: bool = False, reporter: Reporter = QUIET
) -> float:
    """Train on 16 runs of a flow, and reconstruct another from 10% sensors on half its frames.

    Writes the data, the model, `reconstruction.nc` and the figure `demo.png` to the directory
    `out`. Returns the RMSE of the vorticity at the grid points that have no sensor.
    """
    directory = outputs.expand_path(out).resolve()
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{out} is a file; give a directory as --out.")
    with ExitStack() as stack:
        for path in (*reversed(directory.parents), directory):
            if not path.exists():
                path.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, path)
        for name in (*_FILES, "demo.png"):
            stack.enter_context(outputs.reserve_output(directory / name, overwrite))
        stack.enter_context(
            outputs.reserve_output(directory / "model", overwrite, entries=serialization.ENTRIES)
        )
        return _run_demo(directory, seed, overwrite, reporter)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _run_demo(directory: Path, seed: int, overwrite: bool, reporter: Reporter) -> float:
    runs = simulate(
        "ns2d", trajectories=17, size=48, frames=41, duration=8, seed=seed, reporter=reporter
    )
    training_data = runs.isel(trajectory=slice(16))
    truth = runs.isel(trajectory=16, drop=True).drop_vars("forcing")
    model = train(training_data, periodic="x,y", epochs=1, seed=seed, reporter=reporter)
    uniform = np.random.default_rng(seed).random((runs.x.size, runs.y.size))
    sensor_mask = xr.DataArray(uniform < _SENSOR_RATIO, dims=("x", "y"))
    frame_mask = support_frames("random_drop_half", runs.time.size, _SENSOR_RATIO, "test", 1)[0]
    observations = truth.where(sensor_mask & xr.DataArray(frame_mask, dims="time"))
    reconstruction = reconstruct(observations, model, reporter=reporter)

    def compute_rmse(estimate: xr.DataArray) -> float:
        return float(np.sqrt(((estimate - truth.vorticity).where(~sensor_mask) ** 2).mean()))

    rmse = compute_rmse(reconstruction.vorticity)
    baseline_rmse = compute_rmse(training_data.vorticity.mean("trajectory"))
    datasets = (training_data, observations, truth, reconstruction)
    for name, dataset in zip(_FILES, datasets, strict=True):
        with outputs.write_atomically(directory / name) as path:
            dataset.to_netcdf(path)
    serialization.save(model, directory / "model", overwrite=overwrite)
    frame = np.flatnonzero(frame_mask)[-2]
    title = f"A new run at t = {runs.time.values[frame]:g}, from {_SENSOR_RATIO:.0%} of the grid"
    with outputs.write_atomically(directory / "demo.png") as path:
        plot_comparison(
            truth.vorticity[frame],
            observations.vorticity[frame],
            reconstruction.vorticity[frame],
            title,
            path,
        )
    reporter.note(
        f"Off-sensor RMSE of the vorticity: {rmse:.4f}, against {baseline_rmse:.4f} for the "
        f"training runs' mean ({baseline_rmse / rmse:.1f}× better)."
    )
    return rmse
