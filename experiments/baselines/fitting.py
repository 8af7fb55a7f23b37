"""Gradient descent and the search for options, both against the clock."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

from baselines.interface import Budget, Method, Options, Sight, Task, Trained

Loss = Callable[[Any, Any, Any], jax.Array]

ADAM = optax.scale_by_adam(b2=0.99)
_CHECKS = 10
_WARM_UP = 0.03
# A method fitted to each trajectory is tuned for as long as this many of its fits take.
_TUNING_FITS = 9
# The share of such a method's budget that is left for compiling and for filling the grids.
_OVERHEAD = 0.17
_LOGGER = logging.getLogger("baselines")


@partial(jax.jit, static_argnums=0)
def initial(network: nn.Module, *inputs: Any) -> Any:
    return network.init(jax.random.key(0, impl="rbg"), *inputs)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3))
def _step(
    loss: Loss, network: nn.Module, weights: Any, moments: Any, rate: float, batch: Any
) -> tuple[Any, Any]:
    change, moments = ADAM.update(jax.grad(loss, 1)(network, weights, batch), moments)
    return optax.tree.add_scale(weights, -rate, change), moments


class Descent(NamedTuple):
    weights: Any
    error: float = math.nan
    halving: float = math.nan


def descend(
    loss: Loss,
    network: nn.Module,
    weights: Any,
    draw: Callable[[Any], Any],
    rate: float,
    budget: Budget,
    check: Callable[[Any], float] | None = None,
) -> Descent:
    """Adam on `loss(network, weights, draw(weights))`, at a rate that falls to 0 with the budget.

    The clock starts after the first step, which compiles. `check` gives a validation error, and
    the weights with the lowest of ten are kept.
    """
    weights = jax.tree.map(np.array, weights)
    moments = jax.jit(ADAM.init)(weights)
    weights, moments = jax.block_until_ready(
        _step(loss, network, weights, moments, 0.0, draw(weights))
    )
    began, steps, progress = time.perf_counter(), 0, 0.0
    best, halfway, checked = Descent(None, math.inf), math.inf, 0
    while progress < 1:
        pace = min(progress / _WARM_UP, 1) * (1 + math.cos(math.pi * progress)) / 2
        weights, moments = jax.block_until_ready(
            _step(loss, network, weights, moments, float(rate * pace), draw(weights))
        )
        steps += 1
        progress = max((time.perf_counter() - began) / budget.seconds, steps / budget.steps)
        if check and int(progress * _CHECKS) > checked:
            checked, error = int(progress * _CHECKS), check(weights)
            _LOGGER.info("step %d: validation error %.4g", steps, error)
            if best.weights is None or error < best.error:
                best = Descent(jax.tree.map(np.array, weights), error)
            if checked <= _CHECKS // 2:
                halfway = best.error
    _LOGGER.info("%d steps", steps)
    return best._replace(halving=halfway / best.error) if check else Descent(weights)


def search(
    error: Callable[[Options], float], start: Options, factors: Mapping[str, float], budget: Budget
) -> tuple[Options, float]:
    """The best options found, and their error.

    Each option in turn is multiplied, or else divided, by its factor for as long as that helps.
    A second round takes the factors' square roots.
    """
    deadline, tried = time.perf_counter() + budget.seconds, {}

    def score(options: Options) -> float:
        key = tuple(f"{options[name]:.6g}" for name in factors)
        if key not in tried:
            if tried and (time.perf_counter() > deadline or len(tried) >= budget.trials):
                return math.inf
            tried[key] = float(np.nan_to_num(error(options), nan=math.inf))
            _LOGGER.info("%s: %.4g", dict(zip(factors, key, strict=True)), tried[key])
        return tried[key]

    best = dict(start)
    for power in (1, 0.5):
        for name, factor in factors.items():
            for change in (factor**power, factor**-power):
                while score(best) > score(moved := best | {name: best[name] * change}):
                    best = moved
    return best, score(best)


def fitted_to_each(
    fit: Callable[[Task, Options, Budget, Sight, np.ndarray], np.ndarray],
    options: Options,
    factors: Mapping[str, float],
) -> Method:
    """A method that starts afresh on each trajectory. Its options are tuned on half-length fits."""

    def train(task: Task, options: Options, budget: Budget) -> Trained:
        each = budget.share((1 - _OVERHEAD) / (task.fits + _TUNING_FITS))
        half = Budget(each.seconds / 2, each.steps // 2)

        def error(budget: Budget, options: Options) -> float:
            return task.trial_error(partial(fit, task, options, budget))

        best, short = search(partial(error, half), options, factors, each.share(_TUNING_FITS - 1))
        return {"options": best, "each": each._asdict(), "halving": short / error(each, best)}

    def rebuild(task: Task, trained: Trained, sight: Sight, frames: np.ndarray) -> np.ndarray:
        return fit(task, trained["options"], Budget(**trained["each"]), sight, frames)

    return Method(options, train, rebuild)
