"""The paper's splits, sensors and missing frames. Every draw uses NumPy's `RandomState`.

A function that takes `count` gives the first `count` trajectories of the published draw, so a
smaller experiment is a subset of the full one.
"""

from collections.abc import Iterator

import numpy as np

from physftm_jax.errors import InputError

SPLITS = ("train", "validation", "test")
PROTOCOLS = ("random_drop_half", "interval")
SEED = 123


def split_sizes(total: int) -> dict[str, int]:
    train, validation = int(0.8 * total), int(0.1 * total)
    return dict(zip(SPLITS, (train, validation, total - train - validation), strict=True))


def split_indices(total: int) -> dict[str, np.ndarray]:
    """The trajectories of each split: a permutation, cut 80/10/10."""
    cuts = np.cumsum(list(split_sizes(total).values()))[:-1]
    order = np.random.RandomState(SEED).permutation(total)
    return dict(zip(SPLITS, np.split(order, cuts), strict=True))


def _percent(ratio: float) -> int:
    return round(100 * ratio)


def sensor_masks(
    shape: tuple[int, ...], ratio: float, split: str, count: int, *, total: int, exact: bool = False
) -> Iterator[np.ndarray]:
    """Each trajectory's fixed sensors, as a boolean grid.

    A node is a sensor with probability `ratio`, or, with `exact`, that share of the nodes is drawn.
    The test masks continue the stream of the validation masks, of which a data set of `total`
    trajectories has a tenth.
    """
    random = np.random.RandomState(SEED if split == "train" else 1000 * SEED + _percent(ratio))
    skipped = split_sizes(total)["validation"] if split == "test" else 0
    size = int(np.prod(shape))
    for index in range(skipped + count):
        if exact:
            mask = np.zeros(size, bool)
            mask[random.choice(size, round(ratio * size), replace=False)] = True
        else:
            mask = random.uniform(size=size) < ratio
        if index >= skipped:
            yield mask.reshape(shape)


def support_frames(protocol: str, frames: int, ratio: float, split: str, count: int) -> np.ndarray:
    """Which frames keep their sensors, as [trajectory, time]. Both ends always do.

    `random_drop_half` keeps each other frame with probability one half, and `interval` drops one
    block of a fifth of the frames.
    """
    offset = SPLITS.index(split)
    if protocol == "random_drop_half":
        random = np.random.RandomState(10**5 * SEED + 10 * _percent(ratio) + offset)
        kept = random.uniform(size=(count, frames)) >= 0.5
        kept[:, [0, -1]] = True
        return kept
    if protocol == "interval":
        random = np.random.RandomState(10**6 * SEED + 10 * round(1e4 * ratio) + offset)
        length = round(0.2 * frames)
        lag = np.arange(frames) - random.randint(1, frames - length, size=(count, 1))
        return (lag < 0) | (lag >= length)
    raise InputError(f"Protocol {protocol!r} is unknown; use one of {', '.join(PROTOCOLS)}.")


def off_grid_times(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Even `times` with each inner one moved by up to 0.4 of a step, and which keep their sensors.

    Half of the frames, all inner ones, are withheld. Every trajectory shares both results.
    """
    random, inner = np.random.RandomState(SEED), len(times) - 2
    shifts = np.pad(random.uniform(-0.4, 0.4, inner), 1)
    kept = np.ones(len(times), bool)
    kept[1 + random.choice(inner, (len(times) - 1) // 2, replace=False)] = False
    return times + shifts * (times[1] - times[0]), kept
