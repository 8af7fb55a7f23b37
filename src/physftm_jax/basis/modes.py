"""Fourier and sine modes: the eigenfunctions of the periodic and the zero-boundary kernel."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_static
@dataclass(frozen=True)
class Modes:
    """A factor whose columns are orthonormal waves over `length`, in units of the unit interval.

    With `sine`, they are the first `rank` sines, which vanish at 0 and at `length`. Otherwise
    `length` is the period, and they are the cosines and then the sines of 0 … rank/2 − 1 turns; the
    sine of no turns is zero, and only keeps the halves alike.
    """

    rank: int
    length: float = 1.0
    sine: bool = False

    @property
    def waves(self) -> np.ndarray:
        """Each column's angular wavenumber."""
        if self.sine:
            return math.pi / self.length * np.arange(1, self.rank + 1)
        return 2 * math.pi / self.length * np.tile(np.arange(self.rank // 2), 2)

    def __call__(self, x: Any, derivative: int = 0, xp: Any = jnp) -> Any:
        """∂ⁿφ/∂xⁿ at positions x, as [point, rank]. With `xp=numpy` it is exact to float64."""
        waves = self.waves
        cosine = (np.arange(self.rank) < self.rank // 2) & (not self.sine)
        sizes = np.where(waves > 0, math.sqrt(2), cosine) * waves**derivative
        return sizes * xp.sin(x[:, None] * waves + math.pi / 2 * (cosine + derivative))

    def nodes(self, count: int) -> np.ndarray:
        """Even points at which the columns are orthonormal, if they outnumber the rank."""
        return (np.arange(count) + 0.5) / count * self.length
