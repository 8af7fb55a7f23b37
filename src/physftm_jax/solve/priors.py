"""Gaussian priors on cores [*rank, channel, time]. A prior is a pytree of one of two kinds."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp

from physftm_jax.basis.tucker import contract


class LatentPrior(Protocol):
    """Cores as a function of a standard normal pytree z. The penalty is ‖z‖².

    One whose cores are linear in z may say `linear = True`, which saves three evaluations. One
    that is not affine may say `curved = True`, to have a line search even in a single step.
    """

    def origin(self) -> Any:
        """z = 0."""

    def cores(self, latent: Any, /) -> jax.Array: ...


@runtime_checkable
class PrecisionPrior(Protocol):
    """Cores as `mean` + z, or z alone if the mean is None. The penalty is zᵀ precision(z)."""

    @property
    def mean(self) -> jax.Array | None: ...

    def precision(self, deviation: jax.Array, /) -> jax.Array: ...


Prior = LatentPrior | PrecisionPrior


class SmoothPrior(NamedTuple):
    """The paper's prior: ridge · Σ_t ‖z_t‖² + Σ_t smoothing_t · ‖z_t+1 − z_t‖².

    `smoothing` is one number, or one for each pair of neighbouring frames.
    """

    ridge: Any = 0.01
    smoothing: Any = 0.01
    mean: jax.Array | None = None

    def precision(self, deviation: jax.Array) -> jax.Array:
        pull = self.smoothing * jnp.diff(deviation, axis=-1)
        others = [(0, 0)] * (deviation.ndim - 1)
        bend = jnp.pad(pull, [*others, (1, 0)]) - jnp.pad(pull, [*others, (0, 1)])
        return self.ridge * deviation + bend


class DiagonalPrior(NamedTuple):
    """Independent entries: Σ weights · z², with `weights` broadcast against the cores."""

    weights: Any
    mean: jax.Array | None = None

    def precision(self, deviation: jax.Array) -> jax.Array:
        return self.weights * deviation


class KroneckerPrior(NamedTuple):
    """A separable covariance ⊗_d R_d R_dᵀ, from one root R_d for every axis of the cores.

    The roots are in the cores' order: each space axis, then channel, then time. A root with fewer
    columns than rows gives a covariance of low rank.
    """

    roots: tuple[jax.Array, ...]
    mean: Any = 0.0

    def origin(self) -> jax.Array:
        return jnp.zeros([root.shape[1] for root in self.roots], self.roots[0].dtype)

    def cores(self, latent: jax.Array) -> jax.Array:
        return self.mean + contract(self.roots, latent)
