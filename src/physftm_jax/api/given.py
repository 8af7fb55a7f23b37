"""The fields that an equation is given: a forcing and a velocity."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from physftm_jax.basis.axes import Axis
from physftm_jax.caching import cached_property
from physftm_jax.errors import InputError
from physftm_jax.inference.learned import spline_weights
from physftm_jax.inference.rows import bucket
from physftm_jax.io.cf.times import compute_elapsed_time, find_time_dim, get_timestamps
from physftm_jax.io.sources.gridded import GriddedSource
from physftm_jax.io.sources.static_fields import read_complete_field
from physftm_jax.physics.boxes import Box
from physftm_jax.physics.stepping import Known


def _onto_box(unit: np.ndarray, axis: Axis, nodes: np.ndarray, length: float) -> np.ndarray:
    """Weights [node, point]. Outside an open axis, its two ends fade into one another."""
    if axis.boundary == "periodic":
        return spline_weights(unit, nodes, 1.0)
    outside = np.clip((nodes - 1) / (length - 1), 0, 1)[:, None] if length > 1 else 0
    share = np.sin(np.pi / 2 * outside) ** 2
    return (1 - share) * spline_weights(unit, nodes) + share * spline_weights(unit, np.zeros(1))


class _Timed(NamedTuple):
    """A field, its dimension of time if it changes, and its times on the record's clock."""

    array: xr.DataArray
    dim: str | None
    times: np.ndarray


@dataclass(frozen=True, eq=False)
class GivenFields:
    """One run's forcing and velocity on a box's grid, read as they are needed.

    The record's grid lies at the unit `coordinates` of `axes`. A forcing that is a plain array is a
    model's, on the axes' own grid.
    """

    forcing: xr.DataArray | np.ndarray | None
    velocity: Sequence[xr.DataArray]
    record: GriddedSource
    run: int
    axes: Sequence[Axis]
    coordinates: Sequence[np.ndarray]
    box: Box
    inside: np.ndarray

    def __call__(self, start: float, stop: float) -> Known:
        times = self._times
        if len(times) == 1:
            return self._steady
        first = np.clip(np.searchsorted(times, start, "right") - 1, 0, len(times) - 2)
        count = bucket(max(int(np.searchsorted(times, stop) + 1 - first), 2), 1)
        frames = np.minimum(first + np.arange(count), len(times) - 1)
        forcing, velocity = jax.tree.map(
            lambda *each: np.concatenate(each), *map(self._frame, times[frames])
        )
        return jax.device_put(Known(times[frames] - start, forcing, velocity, np.diff(times).min()))

    @cached_property
    def _steady(self) -> Known:
        return jax.device_put(Known(None, *self._frame(0.0)))

    def _timed(self, array: xr.DataArray) -> _Timed:
        holder = array.to_dataset(name="")
        dim = find_time_dim(holder, [each for each in array.dims if array.sizes[each] > 1])
        times = (
            np.zeros(1)
            if dim is None
            else compute_elapsed_time(get_timestamps(holder, dim), self.record.origin)
        )
        return _Timed(array, dim, times)

    @cached_property
    def _fields(self) -> list[_Timed | np.ndarray]:
        """The velocity's components, and then any forcing."""
        given = [each for each in (*self.velocity, self.forcing) if each is not None]
        return [self._timed(each) if isinstance(each, xr.DataArray) else each for each in given]

    @cached_property
    def _times(self) -> np.ndarray:
        changing = [each for each in self._fields if isinstance(each, _Timed) and each.dim]
        for array, _, times in changing:
            step = np.ptp(times) / (len(times) - 1)
            if times.min() > step or times.max() < self.record.times[-1] - step:
                raise InputError(
                    f"{array.name} does not span the data's times; give one that does."
                )
            if not np.array_equal(np.sort(times), np.sort(changing[0].times)):
                raise InputError(
                    f"{array.name} and {changing[0].array.name} differ in their times; align them."
                )
        return np.unique(changing[0].times) if changing else np.zeros(1)

    @cached_property
    def _frame(self) -> Callable[[float], tuple[Any, Any]]:
        return lru_cache(maxsize=4)(self._read_frame)

    def _read_frame(self, time: float) -> tuple[Any, Any]:
        """The forcing [1, *space] and the velocity [1, direction, *space]."""
        fields = [self._read(each, time) for each in self._fields]
        forcing = None if self.forcing is None else fields.pop()[None]
        return forcing, np.stack(fields)[None] if fields else None

    def _read(self, field: _Timed | np.ndarray, time: float) -> np.ndarray:
        if isinstance(field, np.ndarray):
            values, matrices = field, self._matrices([axis.unit for axis in self.axes])
        else:
            picks = {
                self.record.trajectory_dim: self.run,
                field.dim: np.abs(field.times - time).argmin(),
            }
            array, names = (
                field.array.isel(picks, missing_dims="ignore"),
                [a.name for a in self.record.axes],
            )
            values = read_complete_field(array, self.record.dataset, names, self.inside)
            matrices = self._from_record
        for matrix in matrices:
            values = np.tensordot(values, matrix, (0, 1))
        return values.astype(self.box.waves[0].dtype)

    @cached_property
    def _from_record(self) -> list[np.ndarray]:
        return self._matrices(self.coordinates)

    def _matrices(self, coordinates: Sequence[np.ndarray]) -> list[np.ndarray]:
        parts = zip(coordinates, self.axes, self.box.factors, self.box.shape, strict=True)
        return [_onto_box(x, axis, f.nodes(count), f.length) for x, axis, f, count in parts]
