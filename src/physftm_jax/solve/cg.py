"""`jax.scipy.sparse.linalg.cg`, made safe at any scale of right-hand side."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Tree = Any
TreeMap = Callable[[Tree], Tree]


def largest(tree: Tree) -> jax.Array:
    """The largest magnitude in a pytree, or 1 if it is all zero."""
    peak = jnp.stack([jnp.abs(leaf).max() for leaf in jax.tree.leaves(tree)]).max()
    return jnp.where(peak == 0, 1, peak)


def relative_norm(tree: Tree, reference: Tree) -> jax.Array:
    """‖tree‖ / ‖reference‖ without overflow, or ‖tree‖ if the reference is zero."""
    scale = largest(reference)
    top, bottom = (
        sum(jnp.sum((leaf / scale) ** 2) for leaf in jax.tree.leaves(each))
        for each in (tree, reference)
    )
    return jnp.sqrt(top / jnp.where(bottom == 0, 1, bottom))


def conjugate_gradients(
    matvec: TreeMap,
    rhs: Tree,
    start: Tree | None = None,
    *,
    tolerance: Any,
    max_iterations: int,
    precondition: TreeMap | None = None,
) -> Tree:
    """Solve matvec(x) = rhs until ‖residual‖ ≤ tolerance · ‖rhs‖.

    The right-hand side is scaled to size one, since its squared norm overflows float32 from 10¹⁹
    and underflows from 10⁻¹⁹. `cg` returns its start when it meets a NaN, so callers check the
    true residual. They also supply the derivative: `cg`'s own would reuse the warm start.
    """
    scale = largest(rhs)
    rhs, start = jax.tree.map(lambda leaf: leaf / scale, (rhs, start))
    solution, _ = jax.scipy.sparse.linalg.cg(
        matvec, rhs, start, tol=tolerance, maxiter=max_iterations, M=precondition
    )
    return jax.tree.map(lambda leaf: leaf * scale, solution)
