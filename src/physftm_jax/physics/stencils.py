"""Finite differences: of the continuous decoder in space, of frames in time, and of grids.

A stencil is linear, so in space it is applied to each kernel once, in float64. Second differences
of float32 field values at steps near 10⁻⁴ would be mostly rounding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.basis.axes import Axis
from physftm_jax.basis.factors import Factor, matmul
from physftm_jax.physics.equation import Equation, residuals


class Stencil(NamedTuple):
    """One axis's values and central differences at some points, in physical units.

    The entries are [point, node] for a kernel, and [point, rank] for a factor.
    """

    value: Any
    first: Any
    second: Any

    def times(self, coefficients: jax.Array) -> "Stencil":
        return Stencil(*(matmul(matrix, coefficients) for matrix in self))


def kernel_stencil(factor: Factor, axis: Axis, unit: np.ndarray, step: float | None) -> Stencil:
    """The factor's kernel at unit positions. `step` is a share of the axis, or else 0.1 cell."""
    step = step or 0.1 / axis.size
    below, at, above = (factor.kernel.exact(unit + s * step, factor.nodes) for s in (-1, 0, 1))
    h = step * axis.extent
    exact = (at, (above - below) / (2 * h), (above - 2 * at + below) / h**2)
    return Stencil(*(jnp.asarray(matrix.astype(factor.coefficients.dtype)) for matrix in exact))


def directions_of(axes: Sequence[Axis]) -> tuple[int, ...]:
    """The axes in the order x, y, z if they all say which they are, and otherwise as they come."""
    known = all(axis.direction for axis in axes)
    return tuple(sorted(range(len(axes)), key=lambda i: axes[i].direction if known else ""))


@jax.jit
def time_derivative(values: jax.Array, times: jax.Array) -> jax.Array:
    """∂/∂t along the last axis at the inner frames, by the three-point formula for uneven steps."""
    steps = jnp.diff(times)
    slopes = jnp.diff(values, axis=-1) / steps
    share = steps[1:] / (steps[:-1] + steps[1:])
    return share * slopes[..., :-1] + (1 - share) * slopes[..., 1:]


class Jet(NamedTuple):
    """A `Field` from its derivatives. Under `jit`, only those that are used are computed."""

    value: jax.Array
    slopes: Sequence[jax.Array]
    curvature: jax.Array

    def d(self, direction: int) -> jax.Array:
        return self.slopes[direction]

    def laplacian(self) -> jax.Array:
        return self.curvature

    def take(self, *index: Any) -> "Jet":
        return jax.tree.map(lambda each: each[index], self)


def decoded_residuals(
    equation: Equation,
    stencils: Sequence[Stencil],
    evaluate: Callable[[list[list[jax.Array]]], jax.Array],
    offset: jax.Array,
    times: jax.Array,
    *,
    directions: Sequence[int],
    forcing: Any = 0.0,
) -> list[jax.Array]:
    """The equation's residuals [point, inner frame] for a decoded field.

    Args:
        equation: the equation.
        stencils: each space axis's factor stencil.
        evaluate: given several lists of tables, the sum of the fields that they decode, as
            [point, channel, time] in physical units but without `offset`.
        offset: each channel's mean.
        times: the frames' times.
        directions: the axes that are x, y and z.
        forcing: the forcing at the points, [point, 1].
    """

    def tables(axis: int, derivative: Any) -> list[jax.Array]:
        return [derivative if i == axis else each.value for i, each in enumerate(stencils)]

    anomalies = evaluate([[each.value for each in stencils]])
    slopes = [evaluate([tables(axis, stencils[axis].first)]) for axis in directions]
    curvature = evaluate([tables(axis, each.second) for axis, each in enumerate(stencils)])
    jet = Jet(anomalies + offset[:, None], slopes, curvature)
    fields = [jet.take(..., channel, slice(1, -1)) for channel in range(len(offset))]
    rates = time_derivative(anomalies, times)
    return residuals(equation, fields, [rates[..., c, :] for c in range(len(offset))], forcing)


@dataclass(frozen=True)
class GridField:
    """Values [*space, ...] on an even periodic grid, with central differences between nodes."""

    value: jax.Array
    spacing: Sequence[Any]

    def d(self, direction: int) -> jax.Array:
        ahead, behind = (jnp.roll(self.value, shift, direction) for shift in (-1, 1))
        return (ahead - behind) / (2 * self.spacing[direction])

    def laplacian(self) -> jax.Array:
        terms = [
            (jnp.roll(self.value, 1, axis) - 2 * self.value + jnp.roll(self.value, -1, axis)) / h**2
            for axis, h in enumerate(self.spacing)
        ]
        return sum(terms[1:], terms[0])
