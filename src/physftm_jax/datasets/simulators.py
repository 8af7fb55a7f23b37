"""AC2D, NS2D and Heat3D. A trajectory depends only on the seed and on its own index."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.basis.axes import Axis, Boundary
from physftm_jax.errors import InputError, NumericalError
from physftm_jax.physics.equation import Equation
from physftm_jax.physics.equations import AllenCahn, Heat, NavierStokes
from physftm_jax.physics.stencils import GridField
from physftm_jax.physics.stepping import integrate


@dataclass(frozen=True)
class Simulator(ABC):
    """A data set on the unit square or cube, with `size` points a side. Defaults are published."""

    size: int
    frames: int
    duration: float
    equation: Equation

    trajectories: ClassVar[int] = 200
    axis_names: ClassVar[str] = "xy"
    boundary: ClassVar[Boundary] = "periodic"

    def __post_init__(self) -> None:
        if self.size < 4 or self.frames < 2 or not 0 < self.duration < math.inf:
            raise InputError(
                f"A simulation of size {self.size}, {self.frames} frames and duration "
                f"{self.duration} is too small; use at least 4, 2 and a positive duration."
            )

    @property
    def axes(self) -> tuple[Axis, ...]:
        points = np.linspace(0, 1, self.size, endpoint=self.boundary != "periodic")
        return tuple(Axis(x, tuple(points), self.boundary, direction=x) for x in self.axis_names)

    @property
    def times(self) -> np.ndarray:
        return np.linspace(0, self.duration, self.frames)

    @property
    def forcing(self) -> np.ndarray | None:
        """The equation's source term on the saved grid."""
        return None

    def trajectory(self, index: int, seed: int = 0, times: np.ndarray | None = None) -> np.ndarray:
        """The fields [time, channel, *space] at `times`, which ascend from 0 or later."""
        times = self.times if times is None else np.asarray(times, np.float64)
        rising = times.size and np.isfinite(times).all() and (np.diff(times) > 0).all()
        if not rising or times[0] < 0:
            raise InputError("The times to save must rise strictly from 0 or later; sort them.")
        start = self.start(np.random.default_rng([seed, index]))
        fields = np.asarray(self.evolve(start, np.concatenate([[0], times])))[1:]
        if not np.isfinite(fields).all():
            raise NumericalError(
                f"Trajectory {index} blew up; use coefficients nearer to the defaults."
            )
        return fields

    @abstractmethod
    def start(self, random: np.random.Generator) -> np.ndarray:
        """A random first state, on the grid that is stepped."""

    @abstractmethod
    def evolve(self, start: np.ndarray, times: np.ndarray) -> jax.Array:
        """The fields [time, channel, *space], from the state at times[0]."""


def _squared_wavenumbers(size: int) -> np.ndarray:
    k = np.fft.fftfreq(size, 1 / size)
    return k[:, None] ** 2 + k**2


@dataclass(frozen=True)
class AC2D(Simulator):
    """Allen–Cahn from filtered noise. The published data follow a rate of 5/6, not the stated 1."""

    size: int = 256
    frames: int = 201
    duration: float = 2.0
    equation: AllenCahn = AllenCahn(1e-4, 5 / 6)  # noqa: RUF009

    def start(self, random: np.random.Generator) -> np.ndarray:
        alpha, tau = random.uniform(2, 3), random.uniform(12, 25)
        noise = np.fft.fft2(random.standard_normal((self.size, self.size)))
        amplitude = (_squared_wavenumbers(self.size) + tau**2) ** (-alpha / 2)
        field = np.fft.ifft2(noise * amplitude).real
        return 0.3 * (field - field.mean()) / field.std()

    def evolve(self, start: np.ndarray, times: np.ndarray) -> jax.Array:
        step = 0.02 / max(abs(self.equation.rate), 1)
        return integrate(self.equation, jnp.asarray(start[None]), times, step, dealias=False)


@dataclass(frozen=True)
class NS2D(Simulator):
    """Forced two-dimensional flow, stepped on a grid twice as fine as the one saved."""

    size: int = 128
    frames: int = 201
    duration: float = 20.0
    equation: NavierStokes = NavierStokes(1e-4)  # noqa: RUF009

    trajectories = 800

    @property
    def forcing(self) -> np.ndarray:
        return self._forcing(self.size)

    @staticmethod
    def _forcing(size: int) -> np.ndarray:
        phase = 2 * np.pi * np.add.outer(np.arange(size), np.arange(size)) / size
        return 0.1 * (np.sin(phase) + np.cos(phase))

    def start(self, random: np.random.Generator) -> np.ndarray:
        size = 2 * self.size
        squared = _squared_wavenumbers(size)
        amplitude = math.sqrt(2) * 7**1.5 * (4 * np.pi**2 * squared + 49) ** -1.25 * (squared > 0)
        real, imaginary = random.standard_normal((2, size, size))
        return np.fft.ifft2(amplitude * (real + 1j * imaginary), norm="forward").real

    def evolve(self, start: np.ndarray, times: np.ndarray) -> jax.Array:
        # 16 steps a frame at the published size, and the same Courant number at any other.
        size = len(start)
        state, forcing = jnp.asarray(start[None]), self._forcing(size)
        return integrate(self.equation, state, times, 1.6 / size, forcing=forcing, stride=2)


@dataclass(frozen=True)
class Heat3D(Simulator):
    """Three blobs cooling in a cube with faces at 0, by explicit Euler on a 7-point stencil."""

    size: int = 64
    frames: int = 50
    duration: float = 4.0
    equation: Heat = Heat(0.01)  # noqa: RUF009

    axis_names = "xyz"
    boundary = "zero"

    @property
    def step(self) -> float:
        """0.9 of the stable step, and no longer than a frame."""
        if self.equation.diffusivity <= 0:
            raise InputError("Heat3D needs a positive diffusivity; change --coefficients.")
        stable = 1 / (6 * self.equation.diffusivity * (self.size - 1) ** 2)
        return min(0.9 * stable, self.duration / (self.frames - 1))

    @property
    def times(self) -> np.ndarray:
        """The steps nearest to even times."""
        return np.round(super().times / self.step) * self.step

    def start(self, random: np.random.Generator) -> np.ndarray:
        grid = np.meshgrid(*(axis.unit for axis in self.axes), indexing="ij", sparse=True)
        field = np.zeros((self.size,) * 3)
        for _ in range(3):
            centre, width = random.uniform(0.25, 0.75, 3), random.uniform(0.005, 0.03)
            squared = sum((x - c) ** 2 for x, c in zip(grid, centre, strict=True))
            field += random.uniform(0.5, 1.5) * np.exp(-squared / width)
        return np.pad(field[1:-1, 1:-1, 1:-1], 1)

    def evolve(self, start: np.ndarray, times: np.ndarray) -> jax.Array:
        intervals = np.diff(times, prepend=times[0])
        counts = np.ceil(intervals / self.step - 1e-6).astype(np.int32)
        steps = intervals / np.maximum(counts, 1)
        return _euler(self.equation, jnp.asarray(start), counts, steps)[:, None]


@jax.jit
def _euler(equation: Heat, start: jax.Array, counts: jax.Array, steps: jax.Array) -> jax.Array:
    spacing = [1 / (size - 1) for size in start.shape]
    inside = jnp.pad(jnp.ones([size - 2 for size in start.shape], start.dtype), 1)

    def advance(u: jax.Array, interval: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, step = interval
        gain = step * equation.diffusivity
        u = jax.lax.fori_loop(
            0, count, lambda _, u: u + gain * inside * GridField(u, spacing).laplacian(), u
        )
        return u, u

    return jax.lax.scan(advance, start, (counts, steps))[1]


SIMULATORS: dict[str, Simulator] = {"ac2d": AC2D(), "ns2d": NS2D(), "heat3d": Heat3D()}
