"""The built-in equations."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from physftm_jax.physics.equation import Calculus, Equation, Field


class Heat(Equation):
    """u_t = diffusivity · ∇²u."""

    name = "heat"
    diffusivity: Any

    def diffusivities(self) -> Sequence[Any]:
        return (self.diffusivity,)


class AllenCahn(Heat):
    """u_t = diffusivity · ∇²u + rate · (u − u³)."""

    name = "allen_cahn"
    rate: Any

    def source(self, fields: Sequence[Field]) -> Sequence[Any]:
        u = fields[0].value
        return (self.rate * (u - u**3),)


class AdvectionDiffusion(Heat):
    """u_t + velocity · ∇u = diffusivity · ∇²u, for a velocity that is constant or a given field."""

    name = "advection_diffusion"
    velocity_x: Any = None
    velocity_y: Any = None
    velocity_z: Any = None

    @classmethod
    def coefficient_names(cls, directions: int, carried: bool = False) -> list[str]:
        return super().coefficient_names(directions)[: 1 + directions * (not carried)]

    def source(self, fields: Sequence[Field]) -> Sequence[Any]:
        u, *given = fields
        constant = (self.velocity_x, self.velocity_y, self.velocity_z)
        velocity = [each.value for each in given] or constant
        return (-sum(v * u.d(i) for i, v in enumerate(velocity) if v is not None),)


class NavierStokes(Equation):
    """ω_t + u ω_x + v ω_y = viscosity · ∇²ω + forcing, with u_x + v_y = 0 and ω = v_x − u_y."""

    name = "navier_stokes"
    channels = ("u", "v", "vorticity")
    evolving = (2,)
    partial = ((0, 1), (2,))
    directions = 2
    viscosity: Any

    def diffusivities(self) -> Sequence[Any]:
        return (self.viscosity,)

    def source(self, fields: Sequence[Field]) -> Sequence[Any]:
        u, v, vorticity = fields
        return (-u.value * vorticity.d(0) - v.value * vorticity.d(1),)

    def constraints(self, fields: Sequence[Field]) -> Sequence[jax.Array]:
        u, v, vorticity = fields
        return divergence(u, v), vorticity.value - curl(u, v)

    def derive(self, state: jax.Array, calculus: Calculus) -> Sequence[jax.Array]:
        # −∇²ψ = ω and (u, v) = (ψ_y, −ψ_x).
        stream = state[0] * (1 / jnp.where(calculus.squared == 0, 1, calculus.squared))
        return calculus.along(stream, 1), -calculus.along(stream, 0), state[0]


class Incompressible(Equation):
    """u_x + v_y = 0. Nothing evolves, so it only constrains each frame."""

    name = "incompressible"
    channels = ("u", "v")
    evolving = ()
    directions = 2

    def constraints(self, fields: Sequence[Field]) -> Sequence[jax.Array]:
        return (divergence(*fields),)


def divergence(u: Field, v: Field) -> jax.Array:
    return u.d(0) + v.d(1)


def curl(u: Field, v: Field) -> jax.Array:
    return v.d(0) - u.d(1)


EQUATIONS: dict[str, type[Equation]] = {
    kind.name: kind for kind in (AllenCahn, Heat, NavierStokes, AdvectionDiffusion, Incompressible)
}
