"""The data sets' splits and sensors. Each is made once, and serves every method and study."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax import InputError, Reporter, devices, open_ocean3d, simulate
from physftm_jax.api.simulate import make_simulator
from physftm_jax.datasets.simulators import SIMULATORS, Simulator
from physftm_jax.evaluation import protocols
from physftm_jax.io.cf.coordinates import TRAJECTORY_DIM
from physftm_jax.io.formats import find_files
from physftm_jax.io.outputs import write_atomically
from physftm_jax.io.sources.datasets import open_dataset
from physftm_jax.io.sources.gridded import GriddedSource, open_gridded_source
from physftm_jax.physics.laws import coefficients_of
from profiles import Profile

# One ODE-RNN serves all sensor ratios, so it is chosen at the middle one.
VALIDATION_RATIO = 0.03


@dataclass(frozen=True, eq=False)
class Source(ABC):
    """`folder` keeps simulated splits; if it is None they stay in memory."""

    name: str
    profile: Profile
    paths: Sequence[str]
    folder: Path | None
    reporter: Reporter

    @abstractmethod
    def make(self, split: str) -> xr.Dataset: ...

    @cache  # noqa: B019 (a source lives as long as the program)
    def record(self, split: str) -> GriddedSource:
        return open_gridded_source(self.make(split))

    def describe(self) -> dict[str, Any]:
        """What identifies the data."""
        files = {path.name: path.stat().st_size for path in find_files(self.paths)}
        return {"counts": self.profile.counts, "sizes": self.profile.sizes, "files": files}

    def draw(
        self, shape: tuple[int, ...], ratio: float, split: str, count: int
    ) -> list[np.ndarray]:
        return list(protocols.sensor_masks(shape, ratio, split, count, total=100))

    @cache  # noqa: B019
    def sensors(self, split: str, ratio: float) -> list[np.ndarray]:
        record = self.record(split)
        return self.draw(record.shape, ratio, split, record.trajectory_count)

    def training_arguments(self, ratio: float, validate: bool) -> dict[str, Any]:
        """The arguments of `train` that belong to the data."""
        arguments = {"data": self.record("train").dataset, "sensors": self.sensors("train", ratio)}
        if validate:
            arguments["validation"] = self.record("validation").dataset
            arguments["validation_sensors"] = self.sensors("validation", VALIDATION_RATIO)
        return arguments


class Simulated(Source):
    """The split `off_grid` is the test split, saved at uneven times.

    The split `fine` is a test split that no stepper on the saved grid can reproduce. That of NS2D
    and Heat3D already is one, and AC2D is solved twice as finely in space and time.
    """

    @property
    def simulator(self) -> Simulator:
        return make_simulator(self.name, **self.profile.sizes)

    @property
    def zero_boundary(self) -> list[str] | None:
        simulator = SIMULATORS[self.name]
        return list(simulator.axis_names) if simulator.boundary == "zero" else None

    def make(self, split: str) -> xr.Dataset:
        if split == "fine" and self.name != "ac2d":
            return self.record("test").dataset
        sizes = self.profile.sizes
        simulator, times = self.simulator, None
        part = split if split in protocols.SPLITS else "test"
        indices = protocols.split_indices(simulator.trajectories)[part][: self.profile.counts[part]]
        if len(indices) < self.profile.counts[part]:
            raise InputError(
                f"{self.name} has {len(indices)} {part} trajectories; ask for no more."
            )
        if split == "off_grid":
            times, _ = protocols.off_grid_times(simulator.times)
        name = f"{self.name}_{simulator.size}x{simulator.frames}_{split}_{len(indices)}.nc"
        out = self.folder and self.folder / name
        if out and devices.on_first(out.exists):
            return open_dataset(out)
        if split == "fine":
            sizes = {"size": 2 * simulator.size, "frames": 2 * simulator.frames - 1}
            every_second = dict.fromkeys(("time", *simulator.axis_names), slice(None, None, 2))

            def thinned(position: int) -> dict:
                run = simulate(self.name, trajectories=[indices[position]], **sizes)
                return run.isel(every_second).copy(deep=True).to_dict(data="array")

            runs = map(xr.Dataset.from_dict, devices.spread(thinned, len(indices)))
            dataset = xr.concat(list(runs), TRAJECTORY_DIM)
            if out and not devices.process():
                with write_atomically(out) as path:
                    dataset.to_netcdf(path)
            return dataset
        return simulate(
            self.name, trajectories=indices, times=times, out=out, reporter=self.reporter, **sizes
        )

    def describe(self) -> dict[str, Any]:
        simulator = repr(self.simulator)
        return {"counts": self.profile.counts, "simulator": simulator, "simulation_seed": 0}

    def draw(
        self, shape: tuple[int, ...], ratio: float, split: str, count: int
    ) -> list[np.ndarray]:
        total, exact = SIMULATORS[self.name].trajectories, self.name == "heat3d"
        return list(protocols.sensor_masks(shape, ratio, split, count, total=total, exact=exact))

    def training_arguments(self, ratio: float, validate: bool) -> dict[str, Any]:
        simulator = SIMULATORS[self.name]
        return super().training_arguments(ratio, validate) | {
            "periodic": list(simulator.axis_names) if simulator.boundary == "periodic" else None,
            "equation": simulator.equation.name,
            "coefficients": coefficients_of(simulator.equation),
            "forcing": None if simulator.forcing is None else "forcing",
        }


class Ocean3D(Source):
    """The splits follow one another in time, and a sensor is a whole water column."""

    def make(self, split: str) -> xr.Dataset:
        counts, frames = self.profile.counts, self.profile.sizes.get("frames", 90)
        needed = sum(counts.values())
        sequences = open_ocean3d(self.paths, frames=frames, sequences=needed)
        if sequences.sizes["trajectory"] < needed:
            raise InputError(
                f"This profile needs {needed} sequences and the files give "
                f"{sequences.sizes['trajectory']}; add years, or lower --trajectories."
            )
        first = sum(counts[each] for each in protocols.SPLITS[: protocols.SPLITS.index(split)])
        return sequences.isel(trajectory=slice(first, first + counts[split]))

    def draw(
        self, shape: tuple[int, ...], ratio: float, split: str, count: int
    ) -> list[np.ndarray]:
        return [
            np.broadcast_to(mask, shape) for mask in super().draw(shape[1:], ratio, split, count)
        ]


class OneRecord(Source):
    """One record, cut 80/10/10 in time. The test part is repeated, each time with new masks."""

    def make(self, split: str) -> xr.Dataset:
        whole = open_gridded_source(open_dataset(self.paths))
        frames = len(whole.times)
        cuts = np.split(whole.order, [int(0.8 * frames), int(0.9 * frames)])
        part = whole.dataset[list(whole.variables)].isel(
            {whole.time_dim: cuts[protocols.SPLITS.index(split)]}
        )
        return (
            part.load().expand_dims(trajectory=self.profile.counts["test"])
            if split == "test"
            else part
        )

    def training_arguments(self, ratio: float, validate: bool) -> dict[str, Any]:
        # Each window of the record draws sensors of its own.
        return super().training_arguments(ratio, validate) | {"sensors": None}


def source_class(dataset: str) -> type[Source]:
    return {"ocean3d": Ocean3D, "globcurrent": OneRecord}.get(dataset, Simulated)
