"""Kernels on the unit interval. The built-in ones have open, periodic or zero boundaries.

A periodic kernel is the sum of the open one over all its periodic images, which stays positive
definite where a wrapped distance does not. A zero-boundary kernel is k₂(x − z) − k₂(x + z), with k₂
the kernel of period 2, so it vanishes at 0 and 1. The sums are exact at any length scale.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, dataclass_transform, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from physftm_jax.basis.axes import Boundary
from physftm_jax.errors import InputError


@dataclass(frozen=True)
class _Matern:
    """k = (1 + linear·a + quadratic·a²) e^(−a), with a = rate·|lag| / ℓ."""

    rate: float
    linear: float
    quadratic: float

    def _polynomial(self, a: Any) -> Any:
        return 1 + a * (self.linear + a * self.quadratic)

    def open(self, lag: Any, scale: Any, xp: Any) -> Any:
        a = xp.abs(lag) * (self.rate / scale)
        return self._polynomial(a) * xp.exp(-a)

    def periodic(self, lag: Any, scale: Any, xp: Any) -> Any:
        # The images on one side lie at a + n·h, and Σ nᵏ e^(−n·h) has a closed form.
        h = self.rate / scale
        ratio, plain = xp.exp(-h), -1 / xp.expm1(-h)
        first = h * ratio * plain**2
        second = h * first * (1 + ratio) * plain

        def one_side(a: Any) -> Any:
            slope = self.linear + 2 * self.quadratic * a
            sums = self._polynomial(a) * plain + slope * first + self.quadratic * second
            return sums * xp.exp(-a)

        near = xp.abs(lag) * h
        return one_side(near) + one_side(h - near)


class _Gaussian:
    """k = exp(−lag² / 2ℓ²)."""

    def open(self, lag: Any, scale: Any, xp: Any) -> Any:
        return xp.exp(-0.5 * (lag / scale) ** 2)

    def periodic(self, lag: Any, scale: Any, xp: Any) -> Any:
        # Either series is within rounding of the whole sum on its side of ℓ = 0.4.
        images = sum(self.open(lag + n, scale, xp) for n in range(-3, 4))
        waves = sum(
            xp.exp(-2 * (math.pi * n * scale) ** 2) * xp.cos(2 * math.pi * n * lag)
            for n in range(1, 4)
        )
        return xp.where(scale < 0.4, images, math.sqrt(2 * math.pi) * scale * (1 + 2 * waves))


FAMILIES: dict[str, _Matern | _Gaussian] = {
    "matern12": _Matern(1.0, 0.0, 0.0),
    "matern32": _Matern(math.sqrt(3), 1.0, 0.0),
    "matern52": _Matern(math.sqrt(5), 1.0, 1 / 3),
    "rbf": _Gaussian(),
}


@dataclass_transform(frozen_default=True)
class BaseKernel:
    """A subclass gives `matrix`, and becomes a frozen dataclass and a pytree of its fields."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))

    def matrix(self, x: Any, z: Any, xp: Any) -> Any:
        """k(x_i, z_j) for unit positions x and z, written with `xp`: `jax.numpy` or `numpy`."""
        raise NotImplementedError(f"Give {type(self).__name__} a method matrix(x, z, xp).")

    @partial(jax.jit, static_argnames="derivative")
    def __call__(self, x: jax.Array, z: jax.Array, derivative: int = 0) -> jax.Array:
        """The matrix ∂ⁿk(x_i, z_j)/∂xⁿ, with n = `derivative`."""
        if derivative == 0:
            return self.matrix(x, z, jnp)
        return jax.jvp(lambda x: self(x, z, derivative - 1), (x,), (jnp.ones_like(x),))[1]

    def exact(self, x: ArrayLike, z: ArrayLike) -> np.ndarray:
        """k(x_i, z_j) in NumPy float64, for constants that float32 would spoil."""
        double = partial(np.asarray, dtype=np.float64)
        return jax.tree.map(double, self).matrix(double(x), double(z), np)


class Kernel(BaseKernel):
    """A kernel of one of the `FAMILIES`. Its length scale is a leaf, so it can be learned."""

    length_scale: ArrayLike
    family: str = field(default="matern32", metadata={"static": True})
    boundary: Boundary = field(default="open", metadata={"static": True})

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise InputError(f"Kernel {self.family!r} is unknown; use {', '.join(FAMILIES)}.")
        if self.boundary not in get_args(Boundary):
            raise InputError(f"Boundary {self.boundary!r} is unknown; use {get_args(Boundary)}.")

    def matrix(self, x: Any, z: Any, xp: Any) -> Any:
        family = FAMILIES[self.family]
        scale: Any = self.length_scale

        def wrapped(lag: Any, period: float) -> Any:
            turns = lag / period
            return family.periodic(turns - xp.round(turns), scale / period, xp)

        lag = x[:, None] - z
        if self.boundary == "periodic":
            return wrapped(lag, 1.0)
        if self.boundary == "zero":
            return wrapped(lag, 2.0) - wrapped(x[:, None] + z, 2.0)
        return family.open(lag, scale, xp)
