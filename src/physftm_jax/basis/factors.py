"""RKHS factors: the functions of one space axis that a Tucker core combines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from physftm_jax.basis.axes import Axis
from physftm_jax.basis.kernels import BaseKernel, Kernel
from physftm_jax.errors import InputError

JITTER = 1e-6

# Accelerators round float32 products to TF32 or bfloat16 unless told otherwise.
matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
einsum = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)

# One entry for each space axis: a pytree function from positions [point] to values [point, rank],
# such as a `Factor`, or those values themselves.
Factors = Sequence[Callable[[jax.Array], jax.Array] | jax.Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Factor:
    """φ(x) = k(x, nodes) A on the unit interval, with A = `coefficients` [node, rank].

    The kernel is any `BaseKernel`, but a `Model` can be saved only with the built-in `Kernel`.
    """

    kernel: Any
    nodes: jax.Array
    coefficients: jax.Array

    @property
    def rank(self) -> int:
        return self.coefficients.shape[-1]

    @partial(jax.jit, static_argnames="derivative")
    def __call__(self, x: jax.Array, derivative: int = 0) -> jax.Array:
        """∂ⁿφ/∂xⁿ at unit positions x, as [point, rank]."""
        return matmul(self.kernel(x, self.nodes, derivative), self.coefficients)

    def gram(self) -> np.ndarray:
        """K = k(nodes, nodes) + 10⁻⁶ I, in NumPy float64."""
        return _gram(self.kernel, np.asarray(self.nodes))


def _gram(kernel: BaseKernel, nodes: np.ndarray) -> np.ndarray:
    return kernel.exact(nodes, nodes) + JITTER * np.eye(nodes.size)


def eigen_factor(kernel: BaseKernel, nodes: ArrayLike, rank: int) -> Factor:
    """The kernel's leading eigenfunctions on these unit nodes, scaled so that φ(x) φ(z)ᵀ ≈ k(x, z).

    Independent standard normal cores then give a Gaussian field with that covariance. The rank is
    capped at the number of eigenvalues that float32 resolves. It runs in NumPy, outside `jit`.
    """
    nodes = np.asarray(nodes, np.float64)
    if nodes.ndim != 1 or rank < 1:
        raise InputError("Give the nodes of one axis, and a rank of at least 1.")
    gram = kernel.exact(nodes, nodes)
    values, vectors = np.linalg.eigh(gram)
    least = JITTER * values[-1]
    if not (values[0] > -least and np.abs(gram - gram.T).max() < least):
        raise InputError(f"{kernel} is no covariance; make it symmetric and positive definite.")
    kept = np.flatnonzero(values > least)[::-1][:rank]
    return Factor(kernel, jnp.asarray(nodes), jnp.asarray(vectors[:, kept] / np.sqrt(values[kept])))


def init_factors(
    axes: Sequence[Axis],
    ranks: Sequence[int],
    *,
    seed: int = 0,
    family: str = "matern32",
    length_scale: float | None = None,
    norm: float | None = None,
    kernels: Sequence[BaseKernel] | None = None,
) -> tuple[Factor, ...]:
    """Random factors with AᵀKA = norm² I, whose nodes are the grid points.

    A rank is capped at the number of nodes; the ends of a zero-boundary axis are not nodes. The
    defaults are the paper's: ℓ = max(1/(M − 1), 0.01) on an axis of M points, and a norm of 0.01,
    or its cube root with three axes. `kernels`, one for each axis, replace the family and ℓ.
    """
    if len(ranks) != len(axes) or min(ranks) < 1:
        raise InputError(
            f"The ranks are {list(ranks)}; give one positive rank for each space axis "
            f"({', '.join(axis.name for axis in axes)})."
        )
    if kernels is None:
        scales = (np.float64(length_scale or max(1 / (axis.size - 1), 0.01)) for axis in axes)
        kernels = [
            Kernel(jnp.asarray(scale), family, axis.boundary)
            for scale, axis in zip(scales, axes, strict=True)
        ]
    if len(kernels) != len(axes):
        raise InputError(f"There are {len(kernels)} kernels for {len(axes)} axes; give one each.")
    if norm is None:
        norm = 0.01 ** (1 / 3) if len(axes) == 3 else 0.01
    random = np.random.default_rng(seed)
    factors = []
    for axis, rank, kernel in zip(axes, ranks, kernels, strict=True):
        nodes = axis.unit[1:-1] if axis.boundary == "zero" else axis.unit
        draw = np.linalg.qr(random.standard_normal((nodes.size, min(rank, nodes.size)))).Q
        root = np.linalg.cholesky(draw.T @ _gram(kernel, nodes) @ draw)
        coefficients = norm * np.linalg.solve(root, draw.T).T
        factors.append(Factor(kernel, jnp.asarray(nodes), jnp.asarray(coefficients)))
    return tuple(factors)


def tabulate(factors: Factors, coordinates: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """Each factor's values [point, rank] at its own axis's unit coordinates."""
    if len(factors) != len(coordinates):
        raise InputError(
            f"There are {len(factors)} factors for {len(coordinates)} space axes; give one each."
        )
    return tuple(f(x) if callable(f) else f for f, x in zip(factors, coordinates, strict=True))
