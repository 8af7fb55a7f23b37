"""Complete real records, cut in time into a known 80% and a hidden 20%."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

import physftm_jax as pf
from physftm_jax.io.sources.datasets import open_dataset
from physftm_jax.io.sources.gridded import GriddedSource, open_gridded_source


@dataclass(frozen=True)
class Split:
    """Arrays are [node, channel, time], on the nodes of the sea."""

    past: GriddedSource
    future: GriddedSource

    @classmethod
    def read(cls, path: str) -> "Split":
        record = open_gridded_source(open_dataset(path))
        fields = record.dataset[list(record.variables)].load()
        parts = np.split(record.order, [int(0.8 * len(record.times))])
        return cls(*(open_gridded_source(fields.isel({record.time_dim: part})) for part in parts))

    @cached_property
    def sea(self) -> np.ndarray:
        return ~np.isnan(self.past.read(0, np.arange(1))).any((-2, -1))

    def values(self, record: GriddedSource) -> np.ndarray:
        return record.read(0, np.arange(len(record.times)))[self.sea].astype(np.float64)

    def gappy(self, sensors: np.ndarray, support: np.ndarray | bool = True) -> xr.Dataset:
        """The future, at a boolean grid of sensors and on the `support` frames."""
        dims = [axis.name for axis in self.future.axes] + [self.future.time_dim]
        seen = np.broadcast_to(
            sensors[..., None] & support, (*sensors.shape, len(self.future.times))
        )
        return self.future.dataset.where(xr.DataArray(seen, dims=dims))

    def layer(self, rebuilt: xr.Dataset, suffix: str = "") -> np.ndarray:
        """A result's field or error bar, which must be NaN exactly on the land."""
        record = open_gridded_source(rebuilt, [name + suffix for name in self.future.variables])
        missing = np.isnan(record.read(0, np.arange(len(record.times))))
        if missing[self.sea].any() or not missing[~self.sea].all():
            raise pf.NumericalError("The result is not NaN exactly on the land.")
        return self.values(record)
