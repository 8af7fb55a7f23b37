"""Small groups of nearby observations, whose joint likelihood stands in for the whole record's.

Each patch is cut after thinning the sensors by a random factor, so that the patches together see
every scale from one cell to the whole domain. Half of them span several frames.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from physftm_jax.basis.axes import Axis
from physftm_jax.inference.learned import Maps
from physftm_jax.solve.covariance import Sites

_SIZE = 48
_REPEATS = 16
_FRAMES = (1, 2, 1, 4, 1, 8)
_COVERINGS, _FEWEST = 3, 48


class Patch(NamedTuple):
    """Flat `indices` into [*space, channel], with −1 for none, and their `times` in steps.

    `values` [site, repeat] are the same sites at other times, where `repeats` is true.
    """

    indices: np.ndarray
    times: np.ndarray
    values: np.ndarray
    repeats: np.ndarray


class Patches(NamedTuple):
    """Patches stacked along a first axis, with what the maps say of their sites.

    `repeats` are weights that add up to 1 in each patch. `products` stands in for `sites.patterns`.
    """

    sites: Sites
    products: tuple[Any, ...]
    mean: Any
    times: Any
    values: Any
    repeats: Any
    real: Any


def patch_size(channels: int) -> int:
    return max(_SIZE, 6 * channels)


def useful_patches(values: int, channels: int) -> int:
    """More patches than cover the observed `values` a few times only repeat each other."""
    return max(_FEWEST, _COVERINGS * values // patch_size(channels))


def cut_patches(
    field: np.ndarray,
    times: np.ndarray,
    axes: Sequence[Axis],
    count: int,
    densest: float,
    random: np.random.Generator,
) -> list[Patch]:
    """Patches of a field [*space, channel, time], at no more than `densest` of its nodes."""
    channels, size = field.shape[-2], patch_size(field.shape[-2])
    series = field.reshape(-1, *field.shape[-2:])
    seen = ~np.isnan(series).all(1)
    support, everywhere = np.flatnonzero(seen.any(0)), np.flatnonzero(seen.any(1))
    if not support.size:
        return []
    cells = np.stack(np.unravel_index(everywhere, field.shape[:-2]), -1)
    points = np.stack([a.unit[i] * a.size for a, i in zip(axes, cells.T, strict=True)], -1)
    points = points.round(3)  # or rounding would settle ties, and differently in other units
    periods = np.array([a.size if a.boundary == "periodic" else np.inf for a in axes])
    seen, order = seen[everywhere].T.copy(), random.permutation(len(everywhere))
    chances = np.sqrt(seen[support].sum(1))
    first, patches = random.integers(len(_FRAMES)), []
    for number in range(first, first + count):
        centre = random.choice(len(support), p=chances / chances.sum())
        stride = random.choice([1, 1, 1, 2, 4])
        nearby = np.argsort(np.abs(np.arange(len(support)) - centre), kind="stable")
        nearby = nearby[(nearby - centre) % stride == 0]
        frames = support[nearby[: min(_FRAMES[number % len(_FRAMES)], size // (3 * channels))]]
        each = size // (channels * len(frames))

        order = np.roll(order, random.integers(len(order)))
        present = np.flatnonzero(seen[frames[0]][order])
        most = min(len(present), max(densest * len(series), each))
        kept = round(np.exp(random.uniform(np.log(min(size // channels, most)), np.log(most))))
        pool = order[: present[kept - 1] + 1]
        lags = np.abs(points[pool] - points[order[present[0]]])
        distance = (np.minimum(lags, periods - lags) ** 2).sum(1)
        picks = []
        for frame in frames:
            there = np.flatnonzero(seen[frame][pool])
            there = (
                there[np.argpartition(distance[there], each)[:each]] if len(there) > each else there
            )
            nodes = everywhere[pool[there]]
            row, channel = np.nonzero(~np.isnan(series[nodes, :, frame]))
            picks.append((nodes[row], channel, np.full(len(row), frame)))
        nodes, channel, frame = map(np.concatenate, zip(*picks, strict=True))
        patches.append(_repeat(series, times, nodes, channel, frame, size, random))
    return patches


def _repeat(
    series: np.ndarray,
    times: np.ndarray,
    nodes: np.ndarray,
    channels: np.ndarray,
    frames: np.ndarray,
    size: int,
    random: np.random.Generator,
) -> Patch:
    """The patch, with shifts in time at which it has the same lags and is observed again."""
    shifts = random.permutation(np.arange(-frames.min(), len(times) - frames.max()))[: 8 * _REPEATS]
    moved = frames[:, None] + np.append(0, shifts[shifts != 0])
    values, lags = series[nodes[:, None], channels[:, None], moved], times[moved] - times[moved[0]]
    same = ~np.isnan(values).any(0) & (np.abs(lags - lags[:, :1]).max(0) < 0.02)
    values, room = values[:, same][:, :_REPEATS], (0, size - len(nodes))
    return Patch(
        np.pad(nodes * series.shape[1] + channels, room, constant_values=-1),
        np.pad(lags[:, 0], room).astype(values.dtype),
        np.pad(values, [room, (0, _REPEATS - values.shape[1])]),
        np.arange(_REPEATS) < values.shape[1],
    )


def describe(patches: Sequence[Patch], maps: Maps, coordinates: Sequence[np.ndarray]) -> Patches:
    indices, times, values, repeats = map(np.stack, zip(*patches, strict=True))
    real, indices = indices >= 0, np.maximum(indices, 0)
    sites = maps.sites(coordinates, indices)
    products = tuple(each @ each.mT for each in sites.patterns)
    weights = (repeats / repeats.sum(1, keepdims=True)).astype(values.dtype)
    mean = maps.mean.ravel()[indices] * real
    return Patches(sites._replace(patterns=()), products, mean, times, values, weights, real)


def join(parts: Sequence[Patches]) -> Patches:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
