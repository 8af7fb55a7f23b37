"""The core solve's normal-operator product, as a share of this machine's float32 matmul rate.

An operation is a multiplication or an addition in a matrix product. The time covers everything
else too: building Gram matrices, gathers, weights and sums.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from optax import tree

import physftm_jax as pf
from physftm_jax import devices
from physftm_jax.basis.factors import matmul
from physftm_jax.datasets.simulators import SIMULATORS
from physftm_jax.evaluation.protocols import sensor_masks
from physftm_jax.solve.batch import map_trajectories
from physftm_jax.solve.misfit import linear_misfit
from physftm_jax.solve.terms import ScaleTerm, SumPrior

sys.path.append(str(Path(__file__).resolve().parent.parent / "experiments"))
from profiles import PUBLISHED

BATCH, SENSOR_RATIO = 8, 0.15
PRODUCTS = pf.Settings().inference_iterations


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """The median of five compiled calls."""
    compiled, seconds = jax.jit(function), []
    for _ in range(6):
        began = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def matmul_rate() -> float:
    """Operations a second, at the best of a few large sizes and the highest precision."""
    sizes = (1024, 2048, 3072) if jax.default_backend() == "cpu" else (4096, 8192)
    squares = (jax.random.normal(jax.random.key(0), (size, size)) for size in sizes)
    return max(2 * len(each) ** 3 / _seconds(matmul, each, each) for each in squares)


def _chained(product: Callable[[Any], Any], start: Any) -> Any:
    """Products that each wait for the last, as in CG. The weight keeps them from growing."""
    return jax.lax.fori_loop(0, PRODUCTS, lambda _, z: tree.add_scale(z, 1e-9, product(z)), start)


def _row(operations: float, seconds: float) -> dict[str, float]:
    rate, reached = matmul_rate(), operations * PRODUCTS / seconds
    return {
        "GFLOP": operations / 1e9,
        "ms": 1e3 * seconds / PRODUCTS,
        "GFLOP/s": reached / 1e9,
        "matmul GFLOP/s": rate / 1e9,
        "share": reached / rate,
    }


def needed(sensors: np.ndarray, ranks: Sequence[int]) -> int:
    """The operations for one channel and frame by the cheapest route, with no padding.

    Every axis but the last is decoded and projected back. Each row then takes its Gram matrix, or
    visits its sensors twice. Or else each sensor contracts the whole core, there and back.
    """
    sizes, rank = sensors.shape, ranks[-1]
    leading = sum(math.prod(sizes[: d + 1]) * math.prod(ranks[d:]) for d in range(len(sizes) - 1))
    counts = sensors.sum(-1)
    by_rows = 2 * leading + min(counts.size * rank**2, 2 * int(counts.sum()) * rank)
    return 2 * min(by_rows, 2 * int(counts.sum()) * math.prod(ranks))


def rows(dataset: str, tiny: bool) -> dict[str, float]:
    """The paper's product on a training batch of the published size, or on four of its frames."""
    simulator, ranks = SIMULATORS[dataset], PUBLISHED[dataset]["ranks"]
    series = (len(simulator.equation.channels), 4 if tiny else simulator.frames)
    shape, coordinates = (simulator.size,) * len(ranks), [axis.unit for axis in simulator.axes]
    masks = np.stack([*sensor_masks(shape, SENSOR_RATIO, "train", BATCH, total=200)])
    field, width = np.ones((*shape, *series), np.float32), int(masks.sum(-1).max())
    batch = pf.stack([pf.pack_rows(coordinates, field, mask, width) for mask in masks])
    cores = jax.random.normal(jax.random.key(0), (BATCH, *ranks, *series))

    def products(factors: Any, *pairs: Any) -> jax.Array:
        def one(pair: Any) -> jax.Array:
            return _chained(linear_misfit(factors, *pair).normal, pair[1])

        return map_trajectories(one, pairs, mesh=devices.mesh())

    seconds = _seconds(products, pf.init_factors(simulator.axes, ranks, norm=0.5), batch, cores)
    return _row(math.prod(series) * sum(needed(mask, ranks) for mask in masks), seconds)


def _operations(jaxpr: Jaxpr) -> int:
    total = 0
    for step in jaxpr.eqns:
        if step.primitive.name == "dot_general":
            (summed, _), _ = step.params["dimension_numbers"]
            depth = math.prod(step.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * step.outvars[0].aval.size * (depth > 1)
        total += step.params.get("length", 1) * sum(map(_operations, jaxprs_in_params(step.params)))
    return total


def default(model: pf.LearnedModel, frames: int, patterns: bool) -> dict[str, float]:
    """The default method's product C = J Jᵀ on a window, with J the prior's `cores`.

    It counts J's matrix products twice, at unpadded sizes. J knows one route: the whole grid.
    """
    terms = pf.GridPrior(model, [axis.unit for axis in model.axes]).prior.terms
    prior = SumPrior(tuple(term for term in terms if patterns or isinstance(term, ScaleTerm)))
    roots = jax.random.normal(jax.random.key(0), (len(prior.terms), frames, frames)) / frames
    prior = prior.with_times(roots)

    def products(prior: SumPrior, field: jax.Array) -> jax.Array:
        transpose = jax.linear_transpose(prior.cores, prior.origin())
        return _chained(lambda field: prior.cores(*transpose(field)), field)

    decoding = jax.make_jaxpr(prior.cores)(prior.origin())
    field = jax.random.normal(jax.random.key(1), decoding.out_avals[0].shape)
    return _row(2 * _operations(decoding.jaxpr), _seconds(products, prior, field))
