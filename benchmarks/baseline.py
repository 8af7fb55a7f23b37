"""The stated baseline: the paper's core solve with its authors' contraction, in PyTorch.

Each product evaluates every trajectory of a batch at the union of the batch's sensors, by
einsum("nr,ns,btrs->btn") and its transpose.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch


def make_solver(
    tables: Sequence[np.ndarray],
    fields: np.ndarray,
    masks: np.ndarray,
    start: np.ndarray,
    ridge: float,
    smoothing: float,
    device: str = "cpu",
) -> Callable[[int], torch.Tensor]:
    """A function from a number of CG iterations to the cores [trajectory, *rank, channel, time].

    `fields` is [trajectory, *space, channel, time] and `masks` is [trajectory, *space]. Gathering
    the sensors happens here, so it is not timed.
    """

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(device)

    union = np.nonzero(masks.any(0))
    rows = [tensor(table[index]) for table, index in zip(tables, union, strict=True)]
    weights = tensor(masks[(slice(None), *union)].astype(np.float32))[:, None, None]
    values, first = (
        tensor(np.moveaxis(each, (-2, -1), (1, 2)))
        for each in (fields[(slice(None), *union)], start)
    )
    ranks = "rsq"[: len(rows)]
    factors = ",".join(f"n{rank}" for rank in ranks)

    def adjoint(values: torch.Tensor) -> torch.Tensor:
        return torch.einsum(f"{factors},bctn->bct{ranks}", *rows, weights * values)

    def product(cores: torch.Tensor) -> torch.Tensor:
        result = adjoint(torch.einsum(f"{factors},bct{ranks}->bctn", *rows, cores)) + ridge * cores
        steps = smoothing * cores.diff(dim=2)
        result[:, :, 1:] += steps
        result[:, :, :-1] -= steps
        return result

    def dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (a * b).sum(tuple(range(1, a.ndim)), keepdim=True)

    def solve(iterations: int) -> torch.Tensor:
        cores, residual = first, adjoint(values) - product(first)
        direction, size = residual, dot(residual, residual)
        for _ in range(iterations):
            image = product(direction)
            length = size / dot(direction, image)
            cores, residual = cores + length * direction, residual - length * image
            size, previous = dot(residual, residual), size
            direction = residual + size / previous * direction
        torch.get_device_module(device).synchronize()
        return cores.movedim((1, 2), (-2, -1))

    return solve
