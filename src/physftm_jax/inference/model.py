"""What training leaves behind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from physftm_jax.basis.axes import Axis
from physftm_jax.basis.factors import Factor
from physftm_jax.basis.taps import lagrange
from physftm_jax.physics.equation import Equation
from physftm_jax.physics.laws import Law
from physftm_jax.settings import Settings


class Channel(NamedTuple):
    """A variable, with its mean and standard deviation in the training data.

    With `logarithm`, it is kept positive, and these are the moments of its logarithm.
    """

    name: str
    units: str
    mean: float
    std: float
    logarithm: bool = False


# A value of zero or less has no logarithm, and counts as this many standard deviations.
_NOT_POSITIVE = -3


def logarithms(field: np.ndarray, chosen: Sequence[bool]) -> np.ndarray:
    """[..., channel, time] with the `chosen` channels as logarithms, or −∞ for none."""
    if any(chosen):
        field, index = field.copy(), np.flatnonzero(chosen)
        with np.errstate(divide="ignore"):
            field[..., index, :] = np.log(np.maximum(field[..., index, :], 0))
    return field


def moments(channels: Sequence[Channel]) -> tuple[np.ndarray, np.ndarray]:
    """The means and standard deviations, as float64 [channel, 1]."""
    return np.array([[c.mean] for c in channels]), np.array([[c.std] for c in channels])


def normalise(channels: Sequence[Channel], field: np.ndarray) -> np.ndarray:
    """[..., channel, time] in standard deviations, as JAX's float type.

    The mean goes first, in the field's own precision, so that a large offset costs no digits.
    """
    mean, std = (each.astype(field.dtype) for each in moments(channels))
    chosen = [channel.logarithm for channel in channels]
    field = (logarithms(field, chosen) - mean) / std
    if any(chosen):
        field[np.isneginf(field)] = _NOT_POSITIVE
    return field.astype(jax.dtypes.canonicalize_dtype(float), copy=False)


def denormalise(channels: Sequence[Channel], field: Any, dtype: Any = np.float32) -> np.ndarray:
    mean, std = (each.astype(dtype) for each in moments(channels))
    field = np.asarray(field) * std + mean
    for index in np.flatnonzero([channel.logarithm for channel in channels]):
        field[..., index, :] = np.exp(field[..., index, :]).clip(np.finfo(dtype).tiny)
    return field


def physical_errors(channels: Sequence[Channel], field: np.ndarray, bars: np.ndarray) -> np.ndarray:
    """The root mean square errors of a normalised field with these bars, in its own units."""
    bars = bars * moments(channels)[1]
    for index, channel in enumerate(channels):
        if channel.logarithm:
            square = np.minimum(bars[..., index, :] ** 2, 9)
            value = denormalise([channel], field[..., [index], :], np.float64)[..., 0, :]
            bars[..., index, :] = value * np.sqrt(np.expm1(2 * square) - 2 * np.expm1(square / 2))
    return bars


def inside(domain: np.ndarray | None, shape: Sequence[int]) -> np.ndarray:
    """The domain as a boolean grid, where None is the whole of it."""
    return np.ones(shape, bool) if domain is None else domain


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BaseModel(ABC):
    """What the models of both methods know. They describe normalised fields on the unit box.

    Attributes:
        axes: the training grid, with its boundaries.
        channels: the variables.
        frame_times: the times of a training window, from its first frame.
        domain: a boolean grid that is false on land, or None.
        law: the equation that the fields follow, or None.
        forcing: that equation's source term on the grid, or None.
    """

    method: ClassVar[str]
    axes: tuple[Axis, ...]
    channels: tuple[Channel, ...]
    frame_times: np.ndarray
    domain: np.ndarray | None = None
    law: Law | None = None
    forcing: np.ndarray | None = None

    @property
    @abstractmethod
    def follows_time(self) -> bool:
        """Whether it learned from whole trajectories, so that frame t meant the same in each."""

    def lines_up(self, times: np.ndarray) -> bool:
        """Whether these frames are the training frames, each to within half a step."""
        if not self.follows_time or len(times) != len(self.frame_times):
            return False
        drift = np.abs(times - times[0] - self.frame_times).max()
        return bool(drift < np.median(np.diff(self.frame_times)) / 2)

    def domain_at(self, coordinates: Sequence[np.ndarray]) -> np.ndarray | None:
        """The domain on a grid of unit coordinates, from the nearest training node."""
        if self.domain is None:
            return None
        return self.domain[np.ix_(*self.nearest_nodes(coordinates))]

    def nearest_nodes(self, coordinates: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The index along each axis, for its unit coordinates of any shape."""
        nearest = []
        for axis, x in zip(self.axes, coordinates, strict=True):
            taps = lagrange(axis.unit, x.ravel(), 2, axis.boundary == "periodic")
            nearest.append(taps.nodes[np.arange(x.size), taps.weights.argmax(1)].reshape(x.shape))
        return nearest


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model(BaseModel):
    """A model of the paper's method.

    Attributes:
        factors: one for each axis.
        mean_cores: the mean training cores [*rank, channel, time]. There is one frame if the
            training windows were cut from a longer record.
        settings: what it was trained with.
        correction: the ODE-RNN's parameters, or None where plain Hermite did as well.
    """

    method = "paper"
    factors: tuple[Factor, ...]
    mean_cores: jax.Array
    settings: Settings
    correction: Any = None

    def __repr__(self) -> str:
        pairs = zip(self.axes, self.factors, strict=True)
        axes = ", ".join(f"{a.name}: {a.size} points, rank {f.rank}" for a, f in pairs)
        return f"Model({', '.join(channel.name for channel in self.channels)}; {axes})"

    @property
    def equation(self) -> Equation | None:
        """The equation that shaped the factors."""
        return None if self.law is None else self.law.complete(len(self.axes))

    @property
    def follows_time(self) -> bool:
        return self.mean_cores.shape[-1] > 1
