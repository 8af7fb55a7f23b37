"""The suite's seeded inputs. Each is made once, and kept as a pickle and, if asked, as a file."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import physftm_jax as pf
import sst
from cases import FLOW, PAPER, Size

SEED = 2718
SENSOR_RATIO = 0.1


def at_sensors(field: xr.Dataset, count: int | None = None) -> xr.Dataset:
    """The fields that change in time, at fixed random nodes."""
    space = {dim: n for dim, n in field.sizes.items() if dim not in ("time", "trajectory")}
    order = np.random.default_rng(SEED).permutation(np.prod([*space.values()]))
    chosen = order.reshape(*space.values()) < (count or SENSOR_RATIO * len(order))
    sensors = xr.DataArray(chosen, dims=[*space])
    return field.assign({n: v.where(sensors) for n, v in field.items() if "time" in v.dims})


@dataclass(frozen=True)
class Inputs:
    folder: Path
    size: Size

    def _stem(self, name: str) -> Path:
        return self.folder / "-".join(map(str, (name, *self.size)))

    def pickled(self, name: str) -> Path:
        path = self._stem(name).with_suffix(".pickle")
        if not path.exists():
            draft = path.with_suffix(".draft")
            draft.write_bytes(pickle.dumps(getattr(self, name)()))
            draft.rename(path)
        return path

    def value(self, name: str) -> Any:
        return pickle.loads(self.pickled(name).read_bytes())

    def file(self, name: str) -> Path:
        folder = self._stem(name)
        if not folder.exists():
            value, draft = self.value(name), folder.with_suffix(".files")
            draft.mkdir(exist_ok=True)
            if isinstance(value, xr.Dataset):
                value.to_netcdf(draft / "data.nc")
            elif isinstance(value, pd.DataFrame):
                value.to_csv(draft / "data.csv", index=False)
            else:
                pf.save(value, draft / "model", overwrite=True)
            draft.rename(folder)
        return next(folder.iterdir())

    def _simulated(self, dataset: str, trajectories: Any, **options: Any) -> xr.Dataset:
        options = {"size": self.size.grid, "frames": self.size.frames, "seed": SEED} | options
        return pf.simulate(dataset, trajectories=trajectories, **options)

    def runs(self) -> xr.Dataset:
        return self._simulated("ns2d", self.size.runs, duration=self.size.frames / 10)

    def flow(self) -> xr.Dataset:
        """A run that the models have not seen."""
        run = self._simulated("ns2d", [self.size.runs], duration=self.size.frames / 10)
        return run.squeeze(drop=True)

    def sensors(self) -> xr.Dataset:
        return at_sensors(self.value("flow"))

    def model(self) -> Any:
        return pf.train(self.value("runs"), **FLOW, epochs=2)

    def paper_model(self) -> Any:
        return pf.train(self.value("runs"), **FLOW, **PAPER)

    def heat(self) -> xr.Dataset:
        run = self._simulated("heat3d", 1, size=max(self.size.grid // 4, 12), duration=2)
        return at_sensors(run.squeeze(drop=True))

    def phases(self) -> xr.Dataset:
        run = self._simulated("ac2d", 1, coefficients={"diffusivity": 1e-3})
        return at_sensors(run.squeeze(drop=True))

    def tracer(self) -> xr.Dataset:
        """The flow's first frame, carried and diffused exactly."""
        field = self.value("flow").vorticity.transpose("time", "x", "y")
        waves = 2 * np.pi * np.fft.fftfreq(self.size.grid, float(field.x[1] - field.x[0]))
        x, y = waves[:, None], waves
        rates = -2e-4 * (x**2 + y**2) - 1j * (0.3 * x - 0.2 * y)
        spectra = np.fft.fft2(field[0].values) * np.exp(field.time.values[:, None, None] * rates)
        moved = field.copy(data=np.fft.ifft2(spectra).real.astype(np.float32))
        return at_sensors(moved.to_dataset(name="tracer"))

    def _places(self, shares: np.ndarray) -> pd.DataFrame:
        flow = self.value("flow")
        columns = zip(("time", "x", "y"), shares, strict=True)
        return pd.DataFrame({name: float(flow[name][-1]) * share for name, share in columns})

    def queries(self) -> pd.DataFrame:
        return self._places(np.random.default_rng(SEED).random((3, 2 * self.size.grid**2)))

    def drifters(self) -> pd.DataFrame:
        """Random walks, each of which reports at its own times."""
        random, shape = np.random.default_rng(SEED), (2 * self.size.grid, self.size.frames)
        tracks = random.random((2, shape[0], 1)) + random.normal(0, 0.02, (2, *shape)).cumsum(-1)
        table = self._places(np.stack([np.sort(random.random(shape)), *tracks % 1]).reshape(3, -1))
        places = {name: ("point", column.to_numpy()) for name, column in table.items()}
        return table.assign(vorticity=self.value("flow").vorticity.interp(places).values)

    def seas(self) -> xr.Dataset:
        """Runs whose statistics stay the same however long they are."""
        shape = (self.size.frames, self.size.grid, self.size.grid)
        runs = [sst.in_memory(shape, seed)[0][["sst"]] for seed in range(self.size.runs)]
        return xr.concat(runs, "trajectory")

    def buoys(self) -> xr.Dataset:
        return at_sensors(self.value("seas"))

    def _other_sea(self) -> xr.Dataset:
        return sst.in_memory((64, self.size.grid, self.size.grid), SEED)[0][["sst"]]

    def sea_model(self) -> Any:
        return pf.train(self._other_sea(), epochs=2)

    def sea_paper_model(self) -> Any:
        return pf.train(self._other_sea(), **PAPER, ranks=(min(self.size.grid, 24),) * 2)
