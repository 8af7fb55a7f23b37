"""The sphere, where a degree of longitude is cos(latitude) times as long as one of latitude."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from physftm_jax.basis.axes import Axis

# Circles of latitude shrink no further than at 87°, so that lengths in degrees stay finite.
_NARROWEST = 0.05
# Where the widest circle is within this factor of the narrowest, one length serves them all.
_NEARLY_FLAT = 1.3


class Sphere(NamedTuple):
    """The axes `x` of longitude and `y` of latitude.

    Latitude is `south` + `span` · position in radians. `turn` is the angle that longitude spans,
    and `middle` the mean radius of the circles of latitude.
    """

    x: int
    y: int
    south: float
    span: float
    turn: float
    middle: float

    def widening(self, y: Any, xp: Any = np) -> Any:
        """How many times more longitude a distance takes at these positions than on average."""
        return self.middle / xp.maximum(xp.cos(self.south + self.span * y), _NARROWEST)

    @property
    def curved(self) -> bool:
        widths = self.widening(np.linspace(0, 1, 33))
        return bool(widths.max() > _NEARLY_FLAT * widths.min())

    def embed(self, positions: np.ndarray) -> np.ndarray:
        """Positions [point, axis] with longitude as a place on its circle, which adds an axis."""
        radius = 1 / (self.widening(positions[:, self.y]) * self.turn)
        angle = self.turn * positions[:, self.x]
        result = np.c_[positions, radius * np.sin(angle)]
        result[:, self.x] = radius * np.cos(angle)
        return result


def in_degrees(axis: Axis) -> bool:
    return (axis.units or axis.name).lower().startswith(("deg", "°", "lon", "lat"))


def sphere_of(axes: Sequence[Axis]) -> Sphere | None:
    """None unless the axes include a longitude and a latitude."""
    angles = {axis.direction: index for index, axis in enumerate(axes) if in_degrees(axis)}
    if not {"x", "y"} <= set(angles) or np.abs(axes[angles["y"]].coordinates).max() > 90.01:
        return None
    x, y = (axes[angles[each]] for each in "xy")
    south, span = math.radians(y.origin), math.radians(y.extent)
    middle = np.maximum(np.cos(south + span * np.linspace(0, 1, 33)), _NARROWEST).mean()
    return Sphere(angles["x"], angles["y"], south, span, math.radians(x.extent), float(middle))


def even_cells(axes: Sequence[Axis]) -> np.ndarray:
    """Each axis's count of cells, shared between longitude and latitude so that they are square."""
    cells, sphere = np.array([axis.size for axis in axes], float), sphere_of(axes)
    if sphere is not None:
        aspect = sphere.turn * sphere.middle / sphere.span
        pair = [sphere.x, sphere.y]
        cells[pair] = np.sqrt(cells[pair].prod() * np.array([aspect, 1 / aspect]))
    return cells
