"""Batches of trajectories."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from physftm_jax import devices
from physftm_jax.basis.factors import Factors
from physftm_jax.basis.observations import Observations
from physftm_jax.solve.cores import Solution, solve_cores
from physftm_jax.solve.priors import Prior


def map_trajectories(
    function: Callable[[Any], Any], batch: Any, chunk: int | None = None, mesh: Mesh | None = None
) -> Any:
    """`vmap` over the leading axis of `batch`, `chunk` trajectories at a time on each device.

    The default is a device's whole share on an accelerator, and one at a time on a CPU, where a
    single trajectory stays in cache and runs about twice as fast. If the `mesh` does not divide
    the batch, copies of the last trajectory fill it up, and their results are dropped.
    """
    size = len(jax.tree.leaves(batch)[0])
    if mesh is not None:
        if extra := -size % mesh.size:
            filled = np.minimum(np.arange(size + extra), size - 1)
            batch = jax.tree.map(lambda leaf: leaf[filled], batch)
        # Each device's `cg` stops by itself. Its loop does not pass the check on varying axes.
        share, spec = (
            partial(map_trajectories, function, chunk=chunk),
            PartitionSpec(mesh.axis_names),
        )
        results = jax.shard_map(share, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(
            batch
        )
        return jax.tree.map(lambda leaf: leaf[:size], results)
    if chunk is None:
        chunk = 1 if jax.default_backend() == "cpu" else size
    return jax.lax.map(function, batch, batch_size=None if chunk == 1 else min(chunk, size))


@partial(
    jax.jit, static_argnames=("chunk", "mesh", "max_iterations", "steps", "gradient_iterations")
)
def solve_batch(
    prior: Prior,
    factors: Factors,
    observations: Observations,
    start: Any = None,
    *,
    chunk: int | None = None,
    mesh: Mesh | None = None,
    **options: Any,
) -> Solution:
    """`solve_cores` for trajectories that share a prior and factors, with the same options.

    Every leaf of `observations` and `start` has a leading trajectory axis; `stack` adds it. That
    axis is sharded over the `mesh`, by default over all of this process's devices.
    """
    return map_trajectories(
        lambda one: solve_cores(prior, factors, *one, **options),
        (observations, start),
        chunk,
        mesh or devices.mesh(jax.local_devices()),
    )


def stack(trees: list[Any]) -> Any:
    """Pytrees of equal shapes, joined along a new leading axis."""
    return jax.tree.map(lambda *leaves: jax.numpy.stack(leaves), *trees)
