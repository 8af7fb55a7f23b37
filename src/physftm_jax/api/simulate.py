"""`simulate`: the paper's data sets, in memory or streamed to a file."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax import devices
from physftm_jax.api.reporting import QUIET, Reporter
from physftm_jax.datasets.simulators import SIMULATORS, Simulator
from physftm_jax.errors import InputError, NumericalError
from physftm_jax.io import outputs, simulations
from physftm_jax.io.formats import open_file
from physftm_jax.io.writers.output import NETCDF, ZARR, check_output_format
from physftm_jax.physics.laws import make_law


def make_simulator(
    dataset: str, coefficients: Mapping[str, float] | None = None, **sizes: Any
) -> Simulator:
    """Return the simulator of `dataset`, with `coefficients` and any non-None `sizes` applied."""
    if dataset not in SIMULATORS:
        raise InputError(f"Data set {dataset!r} is unknown; use one of {', '.join(SIMULATORS)}.")
    default_simulator = SIMULATORS[dataset]
    changes = {name: value for name, value in sizes.items() if value is not None}
    axis_count = len(default_simulator.axis_names)
    equation = make_law(default_simulator.equation, coefficients).complete(axis_count)
    return dataclasses.replace(default_simulator, equation=equation, **changes)


@devices.together()
def simulate(
    dataset: str,
    *,
    trajectories: int | Sequence[int] | None = None,
    size: int | None = None,
    frames: int | None = None,
    duration: float | None = None,
    times: Sequence[float] | np.ndarray | None = None,
    coefficients: Mapping[str, float] | None = None,
    seed: int = 0,
    out: outputs.PathLike | None = None,
    overwrite: bool = False,
    reporter: Reporter = QUIET,
) -> xr.Dataset:
    """Simulate `ac2d`, `ns2d` or `heat3d`. The defaults are the paper's settings.

    Args:
        dataset: the data set's name.
        trajectories: how many, or their indices. A trajectory depends only on its index and `seed`.
        size: grid points along each axis.
        frames: the number of saved frames.
        duration: the last frame's time.
        times: the times to save, in place of `frames` and `duration`.
        coefficients: the equation's coefficients that differ from the published ones.
        seed: the random seed.
        out: a netCDF file or a `.zarr` store, written a trajectory at a time and then opened
            lazily. A killed run resumes. Without it, the result is held in memory.
        overwrite: whether `out` may be replaced.
        reporter: receives the progress.
    """
    simulator = make_simulator(dataset, coefficients, size=size, frames=frames, duration=duration)
    if trajectories is None:
        trajectories = simulator.trajectories
    indices = [*range(trajectories)] if isinstance(trajectories, int) else [*map(int, trajectories)]
    if not indices or min(*indices, seed) < 0:
        raise InputError("Ask for at least one trajectory, with no negative index or seed.")
    output_times = simulator.times if times is None else np.asarray(times, np.float64)
    template = simulations.skeleton(simulator, indices, output_times, seed)
    if out is not None:
        check_output_format(out, (NETCDF, ZARR))
    with outputs.reserve_output(out, overwrite) as output_path:
        if output_path is None:
            return _simulate_in_memory(simulator, template, reporter)
        _simulate_to_path(simulator, template, output_path, overwrite, reporter)
        if outputs.is_zarr_path(output_path):
            return open_file(output_path)
        return xr.open_dataset(output_path, engine="netcdf4", cache=False)


def _generate_trajectories(
    simulator: Simulator, template: xr.Dataset, start: int = 0
) -> Iterator[np.ndarray]:
    indices, times = template.trajectory.values[start:].tolist(), template.time.values
    return devices.spread(
        lambda n: simulator.trajectory(indices[n], template.attrs["seed"], times), len(indices)
    )


def _simulate_in_memory(
    simulator: Simulator, template: xr.Dataset, reporter: Reporter
) -> xr.Dataset:
    dims, channels = simulations.frame_dims(simulator), simulator.equation.channels
    fields = np.empty([len(channels), *(template.sizes[dim] for dim in dims)], "f4")
    for index, trajectory in enumerate(_generate_trajectories(simulator, template)):
        fields[:, index] = trajectory.swapaxes(0, 1)
        reporter.advance("Simulating", index + 1, template.trajectory.size)
    return template.assign({name: (dims, fields[index]) for index, name in enumerate(channels)})


def _simulate_to_path(
    simulator: Simulator, template: xr.Dataset, output_path: Path, restart: bool, reporter: Reporter
) -> None:
    """Fill a netCDF file in the checkpoint directory, and then move it to `output_path`."""
    trajectory_count = template.trajectory.size
    checkpoint_directory = outputs.get_checkpoint_directory(output_path)
    data_path, count_path = checkpoint_directory / "data.nc", checkpoint_directory / "done.json"
    job = {
        "settings": repr(simulator),
        "trajectories": template.trajectory.values.tolist(),
        "times": template.time.values.tolist(),
        "seed": template.attrs["seed"],
    }

    def prepare_file() -> int:
        """Return the count of trajectories that an earlier run has written."""
        outputs.prepare_checkpoint_directory(checkpoint_directory, job, restart)
        if count_path.exists() and data_path.exists():
            completed_count = outputs.read_json(count_path)
            reporter.note(f"Resuming after {completed_count} trajectories.")
            return completed_count
        # A count that outlived its data would mark trajectories of the new file as written.
        count_path.unlink(missing_ok=True)
        with outputs.translate_write_errors(output_path):
            simulations.create_file(data_path, simulator, template)
        return 0

    def write_trajectories(trajectories: Iterable[np.ndarray]) -> None:
        reporter.advance("Simulating", start, trajectory_count)
        try:
            for index, fields in enumerate(trajectories, start):
                with outputs.translate_write_errors(output_path):
                    simulations.write_trajectory(data_path, simulator, index, fields)
                outputs.write_json(count_path, index + 1)
                reporter.advance("Simulating", index + 1, trajectory_count)
        except (InputError, NumericalError):
            outputs.remove_checkpoint_directory(checkpoint_directory)
            raise
        if outputs.is_zarr_path(output_path):
            with outputs.write_atomically(output_path) as store_path:
                simulations.convert_to_zarr(data_path, store_path)
        else:
            data_path.replace(output_path)
        outputs.remove_checkpoint_directory(checkpoint_directory)

    start = devices.on_first(prepare_file)
    devices.feed_first(write_trajectories, _generate_trajectories(simulator, template, start))
