"""The functional Tucker model with networks of sines as factors, and no equation.

Like ours it trains on each trajectory's 15% sensors, with a stored core for each frame. Each step
first improves one trajectory's cores, by Adam or by the package's CG, and then the factors.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from baselines.fitting import ADAM, descend, initial, search
from baselines.interface import Budget, Method, Options, Task, Trained, framewise, scatter
from baselines.sines import SineFactors, space_inputs, wraps
from physftm_jax import DiagonalPrior, Observations, Settings, observe, pack_rows, solve_cores
from physftm_jax.basis.tucker import contract

_FRAMES = 8
_TRAINING_ITERATIONS = 5


def _misfit(tables: Any, seen: Observations, cores: jax.Array) -> jax.Array:
    return jnp.sum(seen.weights * (observe(tables, seen.where, cores) - seen.values) ** 2)


def _loss(network: SineFactors, weights: Any, batch: Any) -> jax.Array:
    inputs, seen, cores = batch
    return jnp.sqrt(_misfit(network.apply(weights, *inputs), seen, cores) / seen.weights.sum())


@partial(jax.jit, static_argnums=(0, 1))
def _improve(by_cg: bool, count: int, tables: Any, seen: Any, state: Any, options: Any) -> Any:
    """The cores and Adam's moments, after `count` iterations on the ridge problem."""
    if by_cg:
        prior = DiagonalPrior(options["ridge"])
        return solve_cores(prior, tables, seen, state[0], max_iterations=count).cores, state[1]

    def step(_: Any, state: Any) -> Any:
        cores, moments = state
        slope = jax.grad(_misfit, 2)(tables, seen, cores) + 2 * options["ridge"] * cores
        change, moments = ADAM.update(slope, moments)
        return cores - options["core_rate"] * change, moments

    return jax.lax.fori_loop(0, count, step, state)


def _pose(task: Task, sensors: np.ndarray, values: np.ndarray) -> tuple[Observations, Any]:
    seen = pack_rows([axis.unit for axis in task.axes], scatter(sensors, values), sensors)
    cores = np.zeros((*task.ranks, *values.shape[1:]), np.float32)
    return jax.device_put(seen._replace(frame_weights=None)), (cores, ADAM.init(cores))


def _predict(
    by_cg: bool, task: Task, trained: Trained, sensors: np.ndarray, values: np.ndarray
) -> np.ndarray:
    tables, options = trained["tables"], trained["options"]
    count = int(options["iterations"])
    cores, _ = _improve(by_cg, count, tables, *_pose(task, sensors, values), options)
    return np.asarray(jax.jit(contract)(tables, cores))


def _train(by_cg: bool, task: Task, options: Options, budget: Budget) -> Trained:
    network = SineFactors(wraps(task), task.ranks, int(options["width"]))
    inputs, random = space_inputs(task, options["frequency"]), np.random.default_rng(0)
    tabulate = jax.jit(network.apply)
    problems = [
        _pose(task, sensors, task.read("train", run, task.spread(_FRAMES, run))[sensors])
        for run, sensors in enumerate(task.masks("train", Settings.sensor_ratio))
    ]

    def draw(weights: Any) -> Any:
        seen, state = problems[run := random.integers(len(problems))]
        tables = tabulate(weights, *inputs)
        state = _improve(by_cg, _TRAINING_ITERATIONS, tables, seen, state, options)
        problems[run] = seen, state
        return inputs, seen, state[0]

    def error(weights: Any, options: Options) -> float:
        trained = {"tables": tabulate(weights, *inputs), "options": options}
        return task.still_error(partial(_predict, by_cg, task, trained))

    start, check = initial(network, *inputs), partial(error, options=options)
    descent = descend(_loss, network, start, draw, options["rate"], budget.share(0.4), check)
    factors = {"ridge": 4} if by_cg else {"core_rate": 3, "ridge": 4}
    options, _ = search(partial(error, descent.weights), options, factors, budget.share(0.1))
    tables = jax.device_get(tabulate(descent.weights, *inputs))
    return {"options": options, "tables": tables, "halving": descent.halving}


def _method(by_cg: bool, **options: float) -> Method:
    options |= {"width": 128, "frequency": 0.8, "rate": 1e-3, "ridge": 0.1}
    return Method(options, partial(_train, by_cg), framewise(partial(_predict, by_cg)))


MLP_FTM = _method(False, iterations=150, core_rate=0.1)
MLP_FTM_CG = _method(True, iterations=60)
