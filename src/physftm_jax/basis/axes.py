"""Space axes, and the map from their physical coordinates to the unit interval."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from physftm_jax.errors import InputError

Boundary = Literal["open", "periodic", "zero"]


@dataclass(frozen=True)
class Axis:
    """One space axis of a grid, ascending or descending, evenly spaced or not.

    On an `open` or `zero` axis the smallest coordinate maps to 0 and the largest to 1; a `zero`
    axis holds the field at 0 there. A `periodic` axis lists each point once: its period is its
    span plus one mean spacing, so node i of an even axis lies at i/n. `direction` is "x", "y" or
    "z" where that is known.
    """

    name: str
    coordinates: tuple[float, ...]
    boundary: Boundary = "open"
    units: str = ""
    direction: str = ""

    def __post_init__(self) -> None:
        values = np.asarray(self.coordinates, np.float64)
        object.__setattr__(self, "coordinates", tuple(values.tolist()))
        if self.boundary not in get_args(Boundary):
            raise InputError(f"Boundary {self.boundary!r} is unknown; use {get_args(Boundary)}.")
        fewest = 3 if self.boundary == "zero" else 2
        if values.size < fewest:
            raise InputError(
                f"Axis {self.name!r} needs at least {fewest} points and has {values.size}; "
                "drop the axis or use a finer grid."
            )
        steps = np.diff(values)
        if not (np.isfinite(values).all() and ((steps > 0).all() or (steps < 0).all())):
            raise InputError(
                f"The coordinates of {self.name!r} must rise or fall strictly; "
                "sort them, and drop repeated and missing ones."
            )

    @property
    def size(self) -> int:
        return len(self.coordinates)

    @property
    def origin(self) -> float:
        """The physical coordinate that maps to 0."""
        return min(self.coordinates)

    @property
    def extent(self) -> float:
        """The physical length that maps to 1."""
        span = max(self.coordinates) - self.origin
        return span * self.size / (self.size - 1) if self.boundary == "periodic" else span

    @property
    def unit(self) -> np.ndarray:
        """The axis's own points on the unit interval."""
        return self.to_unit(self.coordinates)

    def to_unit(self, coordinates: ArrayLike) -> np.ndarray:
        return (np.asarray(coordinates, np.float64) - self.origin) / self.extent
