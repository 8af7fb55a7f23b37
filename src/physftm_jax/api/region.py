"""The box that table observations are solved in, and their places on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from physftm_jax.api.preparation import make_channels, positive_channels
from physftm_jax.basis.axes import Axis, Boundary
from physftm_jax.errors import InputError
from physftm_jax.inference.model import BaseModel, Channel, normalise
from physftm_jax.inference.scatter import Scatter, labels
from physftm_jax.io.cf.coordinates import is_longitude_axis, unwrap_longitudes, wrap_longitudes
from physftm_jax.io.sources.domain import DomainMask
from physftm_jax.io.sources.observation_table import ObservationTable
from physftm_jax.io.sources.points import PointSource
from physftm_jax.training.survey import survey

# Longitudes with no gap as wide as this go all the way round.
_WIDEST_GAP = 30
# Observations are kept this many of a grid's widths around it, or as far as there are enough.
_MARGIN, _ENOUGH = 0.25, 200
_CELLS, _LEVELS = (6, 192), (8, 48)


def choose_box(
    table: ObservationTable,
    outputs: Sequence[np.ndarray],
    grid: Sequence[Axis | None],
    boundaries: dict[str, Boundary],
) -> list[Axis]:
    """Axes around the `outputs` and the observations near them, with cells as close as those are.

    `grid` has the axes of the output, where it is a grid. They fix any boundaries.
    """
    positions, reach = table.rows.positions.copy(), np.zeros(len(table.rows.times))
    wanted = [each[~np.isnan(each)] for each in outputs]
    for index, (axis, own) in enumerate(zip(table.axes, grid, strict=True)):
        x = positions[:, index]
        if is_longitude_axis(axis) and own is None:
            x[:], wanted[index] = np.split(unwrap_longitudes(np.append(x, wanted[index])), [len(x)])
        elif own is not None:
            centre = own.origin + own.extent / 2
            x[:] = wrap_longitudes(x, centre) if is_longitude_axis(axis) else x
            if axis.direction != "z" and own.boundary == "open":
                reach = np.maximum(reach, np.abs(x - centre) / own.extent - 0.5)
    places = labels(positions)
    reaches = np.sort(reach[np.unique(places, return_index=True)[1]])
    positions = positions[reach <= max(_MARGIN, reaches[:_ENOUGH][-1])]

    axes, counts = [], _cells(table.axes, positions)
    for axis, own, x, more, cells in zip(
        table.axes, grid, positions.T, wanted, counts, strict=True
    ):
        both, boundary = np.append(x, more), boundaries.get(axis.name, "open")
        low, high = both.min(), both.max()
        if own is not None and own.boundary != "open":
            low, high, boundary = own.origin, own.origin + own.extent, own.boundary
        elif is_longitude_axis(axis) and (boundary == "periodic" or high - low > 360 - _WIDEST_GAP):
            high, boundary = low + 360, "periodic"
        elif boundary != "open":
            raise InputError(f"Points do not say where {axis.name} ends; give a --grid that does.")
        elif low == high:
            low, high = low - 0.5, high + 0.5
        cells = min(cells * (high - low) / (np.ptp(x) or np.inf), _CELLS[1])
        nodes = np.linspace(low, high, max(round(cells), 3), endpoint=boundary != "periodic")
        axes.append(replace(axis, coordinates=tuple(nodes), boundary=boundary))
    return axes


def _cells(axes: Sequence[Axis], positions: np.ndarray) -> np.ndarray:
    """Two to each distance between neighbouring places. Profiles count their levels apart."""
    spread = np.ptp(positions, axis=0) > 0
    level = spread & [axis.direction != "z" for axis in axes]
    places, profiles = (labels(each).max() + 1 for each in (positions, positions[:, level]))
    if places < 3 * profiles or not level.any():
        level, profiles = spread, places
    cells = np.clip(2 * profiles ** (1 / max(level.sum(), 1)), *_CELLS)
    return np.where(level, cells, np.clip(places / profiles, *_LEVELS))


@dataclass(frozen=True, eq=False)
class Region:
    """The box with its domain, which is the `mask`'s, or else the model's."""

    axes: Sequence[Axis]
    mask: DomainMask
    model: BaseModel | None

    def unit(self, index: int, values: np.ndarray) -> np.ndarray:
        axis = self.axes[index]
        values = (
            wrap_longitudes(values, axis.origin + axis.extent / 2)
            if is_longitude_axis(axis)
            else values
        )
        # Rounded, so that a place is one place in any units.
        unit = axis.to_unit(values).round(10)
        return unit % 1 if axis.boundary == "periodic" else unit

    def covers(self, unit: Sequence[np.ndarray]) -> np.ndarray:
        """Whether these coordinates, which broadcast, are within half a cell of the box."""
        result = np.ones((), bool)
        for axis, x in zip(self.axes, unit, strict=True):
            result = result & (np.abs(x - 0.5) <= 0.5 + 0.5 / (axis.size - 1))
        return result

    def inside(self, unit: Sequence[np.ndarray]) -> np.ndarray:
        """Whether they are in the domain."""
        covered, unit = self.covers(unit), [np.nan_to_num(x) for x in unit]
        model, model_domain = self.model, None
        if model is not None and model.domain is not None:
            model_domain = model.domain[tuple(model.nearest_nodes(unit))]
        positions = [a.origin + a.extent * x for a, x in zip(self.axes, unit, strict=True)]
        return covered & self.mask.sample(self.axes, positions, model_domain)

    def place(self, table: ObservationTable) -> ObservationTable:
        """The observations in the domain, each once, in an order of their own."""
        for reason, test in (
            ("beyond the region", self.covers),
            ("outside the domain", self.inside),
        ):
            table = table.filter_rows(test(self._units(table.rows)), reason)
        table.check_observed()
        rows = table.rows
        # Each axis runs the way that the points lean, so that mirroring it keeps their order.
        keys = [x * np.copysign(1, ((x - x.mean()) ** 3).sum()) for x in self._units(rows)]
        return table.merge_repeats(labels(np.c_[rows.times, *keys]))

    def _units(self, rows: Scatter) -> list[np.ndarray]:
        return [self.unit(index, x) for index, x in enumerate(rows.positions.T)]

    def scatter(self, table: ObservationTable, channels: Sequence[Channel]) -> Scatter:
        rows = table.rows
        with np.errstate(over="ignore"):
            values = normalise(channels, rows.values[..., None])[..., 0]
        sizes = np.where([c.logarithm for c in channels] & (rows.values > 0), rows.values, 1)
        errors = rows.errors / np.square(sizes * [channel.std for channel in channels])
        return Scatter(np.stack(self._units(rows), -1), rows.times, values, errors.clip(0, 1e6))

    def channels(self, table: ObservationTable, positive: object) -> tuple[Channel, ...]:
        logarithms = positive_channels(positive, list(table.variables), self.model)
        if self.model is not None:
            return self.model.channels
        found = survey([table.rows.values[..., None]], logarithms)
        units = {name: str(attrs.get("units", "")) for name, attrs in table.variables.items()}
        return make_channels(units, found, self.axes, table.dtype)


def choose_region(
    point_source: PointSource, outputs: Sequence[np.ndarray] = (), grid: Sequence[Axis | None] = ()
) -> Region:
    """Return the model's box or the gridded source's, or else one around the observations.

    `outputs` are each axis's output positions, and `grid` has those axes that are a grid's.
    """
    boundaries, model = point_source.boundaries, point_source.model
    if model is not None:
        axes = list(model.axes)
    elif (grid_axes := point_source.grid_axes) is not None:
        axes = [replace(a, boundary=boundaries.get(a.name, a.boundary)) for a in grid_axes]
    else:
        count = len(point_source.axes)
        outputs, grid = outputs or [np.zeros(0)] * count, grid or [None] * count
        axes = choose_box(point_source.table, outputs, grid, boundaries)
    return Region(axes, point_source.domain[0], model)
