"""SDIFT: diffusion on sequences of Tucker cores, guided by the sensors.

1. Networks of sines are trained as factors of the whole training frames.
2. An EDM denoiser learns the training trajectories' cores, under noise that is a Gaussian process
   in time.
3. Sampling corrects each denoised estimate on the frames with sensors, and passes the corrections
   to the other frames by Gaussian-process regression.

Three choices make up for a short training. The factors are rotated to their principal directions
and each entry of the cores is standardised, so that an untrained denoiser is already the best for
independent Gaussian entries. A correction is solved by CG, where the authors take one gradient
step. And the first noise is scaled by a tuned `spread`, as a sample has twice the mean's squared
error.
"""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from baselines.fitting import descend, initial, search
from baselines.interface import Budget, Method, Options, Sight, Task, Trained, scatter
from baselines.sines import SineFactors, space_inputs, wraps
from baselines.unet import UNet
from physftm_jax import DiagonalPrior, pack_rows, solve_cores
from physftm_jax.basis.tucker import contract, project

_NOISE_RATE = 50.0
_HIGHEST, _LOWEST, _RHO = 80.0, 0.002, 7
_WINDOW = 12
_ITERATIONS = 8

_contract, _project = jax.jit(contract), jax.jit(project)


def _kernel(clock: np.ndarray, rate: float) -> np.ndarray:
    return np.exp(-rate * np.subtract.outer(clock, clock, dtype=float) ** 2)


def _noise(random: np.random.Generator, clock: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """[time, *shape], with the covariance exp(−50 Δt²)."""
    root = np.linalg.cholesky(_kernel(clock, _NOISE_RATE) + 1e-6 * np.eye(len(clock)))
    return np.tensordot(np.float32(root), random.standard_normal((len(clock), *shape), "f4"), 1)


def _stride(task: Task) -> int:
    """Training sees every so many frames, so that is how far the layers along time reach."""
    return max(len(task.times) // _WINDOW, 1)


@partial(jax.jit, static_argnums=0)
def _orthonormal(network: SineFactors, weights: Any, inputs: Any) -> list[jax.Array]:
    return [jnp.linalg.qr(table)[0] for table in network.apply(weights, *inputs)]


def _factor_loss(network: SineFactors, weights: Any, batch: Any) -> jax.Array:
    """With orthonormal factors the best cores are projections, and the loss is what they miss."""
    tables, frames = _orthonormal(network, weights, batch[0]), batch[1]
    return jnp.log(jnp.mean((contract(tables, project(tables, frames)) - frames) ** 2) + 1e-12)


def _train_factors(task: Task, options: Options, budget: Budget) -> list[np.ndarray]:
    network = SineFactors(wraps(task), task.ranks, int(options["factor_width"]))
    inputs, random = space_inputs(task, 1.0), np.random.default_rng(0)
    frames, _ = task.snapshots(2**26)

    def some(count: int) -> np.ndarray:
        return np.concatenate([frames[i] for i in random.integers(len(frames), size=count)], -1)

    start = initial(network, *inputs)
    fit = descend(_factor_loss, network, start, lambda _: (inputs, some(4)), 1e-3, budget)
    tables = _orthonormal(network, fit.weights, inputs)
    cores, rotated = np.float64(_project(tables, some(128))), []
    for axis, table in enumerate(tables):
        rows = np.moveaxis(cores, axis, 0).reshape(table.shape[1], -1)
        rotated.append(np.float32(table) @ np.float32(np.linalg.eigh(rows @ rows.T)[1][:, ::-1]))
    return rotated


def _cores(task: Task, tables: list[np.ndarray], split: str) -> np.ndarray:
    """[trajectory, time, *rank, channel]."""
    runs = range(task.record(split).trajectory_count)
    cores = (np.asarray(_project(tables, task.read(split, run))) for run in runs)
    return np.stack([np.moveaxis(each, -1, 0) for each in cores])


@partial(jax.jit, static_argnums=(0, 5))
def _denoise(
    network: UNet, weights: Any, noisy: Any, clock: Any, sigma: Any, step: int = 1
) -> jax.Array:
    """EDM's preconditioning, for data of variance 1."""
    shrink = jax.lax.rsqrt(1 + sigma**2)
    learned = network.apply(weights, shrink * noisy, clock, jnp.log(sigma) / 4, step)
    return shrink**2 * noisy + sigma * shrink * learned


@partial(jax.jit, static_argnums=0)
def _denoising_loss(network: UNet, weights: Any, batch: Any) -> jax.Array:
    clean, noise, clock, sigma = batch
    error = _denoise(network, weights, clean + sigma * noise, clock, sigma) - clean
    return (1 + sigma**-2) * jnp.mean(error**2)


def _train(task: Task, options: Options, budget: Budget) -> Trained:
    tables = _train_factors(task, options, budget.share(0.06))
    cores = _cores(task, tables, "train")
    mean, std = cores.mean(0), cores.std(0)
    std += 1e-4 * std.max()
    held = (_cores(task, tables, "validation") - mean) / std
    cores -= mean
    cores /= std
    network, random = UNet(int(options["width"])), np.random.default_rng(0)

    def draw(cores: np.ndarray) -> Any:
        frames = task.spread(_WINDOW, random.integers(len(task.times)))
        clean, clock = cores[random.integers(len(cores)), frames], task.clock[frames]
        sigma = np.float32(random.lognormal(-0.5, 1.2))  # EDM's, for data twice as large
        return clean, _noise(random, clock, clean.shape[1:]), clock, sigma

    checks = [draw(held) for _ in range(16)]

    def check(weights: Any) -> float:
        return float(np.sqrt(np.mean([_denoising_loss(network, weights, b) for b in checks])))

    start = jax.jit(network.init, static_argnums=4)(
        jax.random.key(0, impl="rbg"), checks[0][0], *checks[0][2:], 1
    )
    descent = descend(
        _denoising_loss, network, start, lambda _: draw(cores), 3e-3, budget.share(0.55), check
    )
    trained = {"tables": tables, "mean": mean, "std": std, "weights": descent.weights}
    options, _ = search(
        lambda each: task.trial_error(partial(_sample, task, trained | {"options": each})),
        options,
        {"noise": 4, "message_rate": 4, "spread": 1 / 4},
        budget.share(0.15),
    )
    return trained | {"options": options, "halving": descent.halving}


@jax.jit
def _correct(
    estimate: Any, earlier: Any, tables: Any, seen: Any, moments: Any, messages: Any, ratio: Any
) -> tuple[jax.Array, jax.Array]:
    """Standardised cores [time, *rank, channel] that fit the sensors, and the solve's own cores."""
    mean, std, penalty = moments
    prior = DiagonalPrior(penalty, mean + std * jnp.moveaxis(estimate, 0, -1))
    # Orthonormal factors under a random mask have nearly this normal operator.
    precondition = Partial(jnp.multiply, 1 / (penalty + ratio * seen.frame_weights))
    solution = solve_cores(
        prior, tables, seen, earlier, max_iterations=_ITERATIONS, precondition=precondition
    )
    change = jnp.moveaxis((solution.latent / std) @ messages, -1, 0)
    return estimate + change, solution.latent


def _sample(task: Task, trained: Trained, sight: Sight, frames: np.ndarray) -> np.ndarray:
    options, network = trained["options"], UNet(int(trained["options"]["width"]))
    seen = pack_rows(
        [a.unit for a in task.axes], scatter(sight.sensors, sight.values), sight.sensors
    )
    seen = seen._replace(frame_weights=np.float32(sight.support))
    mean, std = (np.moveaxis(trained[name], 0, -1) for name in ("mean", "std"))

    kernel, kept = _kernel(task.clock, options["message_rate"]), sight.support
    messages = np.diag(np.float32(kept))
    gram = kernel[np.ix_(kept, kept)] + 1e-3 * np.eye(kept.sum())
    messages[np.ix_(kept, ~kept)] = np.linalg.solve(gram, kernel[np.ix_(kept, ~kept)])

    moments = mean, std, (options["noise"] / std) ** 2
    given = jax.device_put((trained["tables"], seen, moments, messages, sight.sensors.mean()))
    ends = _HIGHEST ** (1 / _RHO), _LOWEST ** (1 / _RHO)
    sigmas = np.float32([*np.linspace(*ends, int(options["sampling_steps"])) ** _RHO, 0])
    noise = _noise(np.random.default_rng(0), task.clock, mean.shape[:-1])
    x, latent = np.float32(options["spread"] * _HIGHEST) * noise, np.zeros_like(mean)
    for sigma, following in itertools.pairwise(sigmas):
        estimate = _denoise(network, trained["weights"], x, task.clock, sigma, _stride(task))
        estimate, latent = map(np.asarray, _correct(estimate, latent, *given))
        x = estimate + following / sigma * (x - estimate)
        latent = latent * (following / sigma)
    cores = mean + std * np.moveaxis(x, 0, -1)
    return np.asarray(_contract(trained["tables"], cores[..., frames]))


_OPTIONS = {"factor_width": 128, "width": 16, "sampling_steps": 20}
_OPTIONS |= {"noise": 0.2, "message_rate": 50.0, "spread": 0.02}

SDIFT = Method(_OPTIONS, _train, _sample)
