"""Observation operators: linear maps from cores to the values at a layout of sensors.

Positions are on the unit interval of each axis. No operator forms the feature matrix.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from physftm_jax.basis.factors import Factors, matmul, tabulate
from physftm_jax.basis.tucker import (
    contract,
    contract_point,
    contract_points,
    map_points,
    project,
    transform,
)
from physftm_jax.errors import InputError

Linear = Callable[[jax.Array], jax.Array]
Shape = tuple[int, ...]


class Operator(NamedTuple):
    """A layout with the factors evaluated at it.

    `forward` maps cores to values. A layout may add faster routes: `backward` is the transpose,
    and `normal(w)` is G ↦ backward(w · forward(G)) for weights [*sensor] that are the same for
    every channel and frame.
    """

    forward: Linear
    backward: Linear | None = None
    normal: Callable[[jax.Array], Linear] | None = None


class Layout(Protocol):
    """A pytree that says where values are taken."""

    def operator(self, factors: Factors) -> Operator: ...

    def series(self, values: Shape) -> Shape:
        """The cores' (channel, time) sizes, given the shape of the values."""


class _EveryFrame:
    def series(self, values: Shape) -> Shape:
        return values[-2:]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Grid(_EveryFrame):
    """Every node of a grid. Values are [*space, channel, time]."""

    coordinates: tuple[jax.Array, ...]

    def operator(self, factors: Factors) -> Operator:
        tables = tabulate(factors, self.coordinates)
        *leading, last = tables
        return Operator(
            lambda cores: contract(tables, cores),
            lambda values: project(tables, values),
            lambda weights: _row_normal(leading, last, weights),
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows(_EveryFrame):
    """Some nodes of each row of a grid, a row being a line along the last space axis.

    `columns` [*row, width] indexes the last axis, and values are [*row, width, channel, time].
    Rows with fewer sensors than `width` are padded with nodes of weight zero.
    """

    coordinates: tuple[jax.Array, ...]
    columns: jax.Array

    def operator(self, factors: Factors) -> Operator:
        *leading, last = tabulate(factors, self.coordinates)
        picked = last[self.columns]
        width, rank = picked.shape[-2:]
        return Operator(
            lambda cores: _per_row(picked, contract(leading, cores)),
            lambda values: project(leading, _per_row(_transposed(picked), values)),
            # Very sparse rows are cheaper to visit twice than to replace by their Gram matrices.
            (lambda weights: _row_normal(leading, picked, weights)) if rank <= 4 * width else None,
        )


def _transposed(matrices: jax.Array) -> jax.Array:
    """A transpose that is carried out: folded into a batched product, it is 2 to 3 times slower."""
    return jax.lax.optimization_barrier(matrices.mT)


def _per_row(matrices: jax.Array, array: jax.Array) -> jax.Array:
    """[*row, a, b] times [*row, b, ...], row by row."""
    head, tail = array.shape[: matrices.ndim - 1], array.shape[matrices.ndim - 1 :]
    product = matmul(matrices, array.reshape(*head, math.prod(tail)))
    return product.reshape(matrices.shape[:-1] + tail)


def _row_normal(leading: list[jax.Array], last: jax.Array, weights: jax.Array) -> Linear:
    """Fold each row's sensors into one rank × rank matrix; a product then never visits them."""
    grams = matmul(_transposed(weights[..., None] * last), last)

    def product(tables: list[jax.Array], grams: jax.Array, cores: jax.Array) -> jax.Array:
        return project(tables, _per_row(grams, contract(tables, cores)))

    if len(leading) < 2 or jax.default_backend() != "cpu":
        return partial(product, leading, grams)

    # A volume's rows overflow a CPU's cache, and those of one slab do not.
    def by_slab(cores: jax.Array) -> jax.Array:
        slabs = grams, contract(leading[:1], cores)
        return project(leading[:1], jax.lax.map(lambda slab: product(leading[1:], *slab), slabs))

    return by_slab


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Nodes(_EveryFrame):
    """The nodes of a grid at flat `indices`. Values are [node, channel, time].

    It decodes one frame at a time, which beats `Rows` where frames are few and ranks are high.
    """

    coordinates: tuple[jax.Array, ...]
    indices: jax.Array

    def operator(self, factors: Factors) -> Operator:
        tables = tabulate(factors, self.coordinates)

        def forward(cores: jax.Array) -> jax.Array:
            frames = jnp.moveaxis(cores.reshape(*cores.shape[:-2], -1), -1, 0)
            values = jax.lax.map(lambda core: transform(tables, core).ravel()[self.indices], frames)
            return values.T.reshape(-1, *cores.shape[-2:])

        return Operator(forward)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mixed(_EveryFrame):
    """Another layout, each of whose sensors mixes its own channels and frames.

    `mixes` is [*sensor, channel · time, channel · time]. It whitens errors that are correlated.
    """

    inner: Layout
    mixes: jax.Array

    def operator(self, factors: Factors) -> Operator:
        forward = self.inner.operator(factors).forward

        def mixed(cores: jax.Array) -> jax.Array:
            values = forward(cores)
            flat = values.reshape(*values.shape[:-2], 1, -1)
            return (self.mixes * flat).sum(-1).reshape(values.shape)

        return Operator(mixed)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Entries:
    """Entries of cores that are the field at the nodes of a grid, and so need no factors.

    The cores are read as rows of `width` values, and values are [index, width]. Fixed sensors take
    whole time series, and changing gaps a width of 1.
    """

    indices: jax.Array
    width: int = field(metadata={"static": True})

    def series(self, values: Shape) -> Shape:
        raise InputError("`Entries` do not give the cores' shape; use them with a `LatentPrior`.")

    def operator(self, factors: Factors) -> Operator:
        return Operator(lambda cores: cores.reshape(-1, self.width)[self.indices])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Blends:
    """Weighted sums of the entries of such cores, for sensors between their nodes and frames.

    Value `rows[k]` takes `weights[k]` times the flat entry `columns[k]`. The rows ascend, and
    values are [count, 1].
    """

    rows: jax.Array
    columns: jax.Array
    weights: jax.Array
    count: int = field(metadata={"static": True})

    def series(self, values: Shape) -> Shape:
        raise InputError("`Blends` do not give the cores' shape; use them with a `LatentPrior`.")

    def operator(self, factors: Factors) -> Operator:
        def forward(cores: jax.Array) -> jax.Array:
            parts = self.weights * cores.ravel()[self.columns]
            return jax.ops.segment_sum(parts, self.rows, self.count, True)[:, None]

        return Operator(forward)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Points(_EveryFrame):
    """Fixed sensors anywhere: `positions` is [point, axis], values are [point, channel, time]."""

    positions: jax.Array

    def operator(self, factors: Factors) -> Operator:
        tables = tabulate(factors, list(self.positions.T))
        return Operator(lambda cores: contract_points(tables, cores))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Samples:
    """Points that each have their own time. Values are [point, channel].

    Point n sees the core Σ_k blend[n, k] · G[..., frames[n, k]], where the cores G lie at
    `frame_times`. `samples_at` builds the layout from the points' times.
    """

    positions: jax.Array
    frames: jax.Array
    blend: jax.Array
    frame_times: jax.Array

    def series(self, values: Shape) -> Shape:
        return values[-1], len(self.frame_times)

    def operator(self, factors: Factors) -> Operator:
        tables = tabulate(factors, list(self.positions.T))

        def forward(cores: jax.Array) -> jax.Array:
            by_frame = jnp.moveaxis(cores, -1, 0)

            def one(point: tuple[tuple[jax.Array, ...], jax.Array, jax.Array]) -> jax.Array:
                rows, frames, blend = point
                return contract_point((blend, *rows), by_frame[frames])

            cost = self.frames.shape[-1] * math.prod(by_frame.shape[1:])
            return map_points(one, (tables, self.frames, self.blend), cost)

        return Operator(forward)


@jax.jit
def observe(factors: Factors, where: Layout, cores: jax.Array) -> jax.Array:
    """The values that the sensors of `where` read from these cores."""
    return where.operator(factors).forward(cores)
