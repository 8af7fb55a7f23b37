"""Choosing sensors one at a time, each where it lowers a frame's total posterior variance most."""

import jax
import numpy as np
import scipy.linalg

from physftm_jax.inference.learned import GridPrior
from physftm_jax.solve.covariance import Covariance
from physftm_jax.solve.local import noise_floor

# A larger grid is represented by a random sample of about this many sites.
_SAMPLE = 4096
MOST_SITES = 2048


_matrix = jax.jit(Covariance.between)


def place_sensors(
    grid: GridPrior,
    count: int,
    domain: np.ndarray,
    allowed: np.ndarray,
    existing: np.ndarray,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """The flat nodes in order of choice, and the share of the prior variance left after each.

    `domain` marks the nodes whose variance counts, `allowed` those to choose from, and `existing`
    the sensors already there. A sensor measures every channel.
    """
    channels = len(grid.model.channels)
    order = np.random.default_rng(seed).permutation(domain.size)
    targets = order[domain.flat[order]][: _SAMPLE // channels]
    options = order[(allowed & ~existing).flat[order]][: max(_SAMPLE // channels, 2 * count)]
    known = np.flatnonzero(existing)
    nodes, index = np.unique(np.concatenate([targets, options, known]), return_inverse=True)

    single = np.asarray(_matrix(grid.covariance, grid.sites.take(grid.sites_at(nodes).ravel())))
    matrix = single.astype(np.float64)
    noise = (
        np.tile(grid.covariance.noise, len(nodes)) + noise_floor(single.dtype) * matrix.diagonal()
    )
    parts = np.split(index, np.cumsum([len(targets), len(options)]))
    target, option, there = (grid.sites_at(part).ravel() for part in parts)
    prior = matrix.diagonal()[target].sum()
    if there.size:
        root = np.linalg.cholesky(matrix[np.ix_(there, there)] + np.diag(noise[there]))
        explained = scipy.linalg.solve_triangular(root, matrix[there], lower=True)
        matrix -= explained.T @ explained
    among = matrix[np.ix_(option, option)] + np.diag(noise[option])
    picks, gains = _greedy(matrix[np.ix_(option, target)], among, channels, count)
    return options[picks], (matrix.diagonal()[target].sum() - np.cumsum(gains)) / prior


def _greedy(
    cross: np.ndarray, among: np.ndarray, channels: int, count: int
) -> tuple[list[int], list[float]]:
    """Option i lowers the variance by tr(among_ii⁻¹ cross_i cross_iᵀ). Choices update both blocks.

    `cross` is [option site, target], and `among` is the options' covariance with their noise.
    """
    by_option = cross.reshape(-1, channels, cross.shape[1])
    reach = by_option @ by_option.mT
    own = np.einsum("iaib->iab", among.reshape(2 * by_option.shape[:2])).copy()
    # What the choices explain is options.T @ options among the options, and options.T @ targets.
    options, targets = (np.zeros((count * channels, size)) for size in cross.shape)
    picks: list[int] = []
    gains: list[float] = []
    for done in range(0, count * channels, channels):
        own[picks] = np.eye(channels)
        gain = np.einsum("iaa->i", np.linalg.solve(own, reach))
        gain[picks] = -np.inf
        picks.append(int(gain.argmax()))
        gains.append(gain[picks[-1]])
        rows = slice(picks[-1] * channels, (picks[-1] + 1) * channels)
        whiten, earlier = np.linalg.inv(np.linalg.cholesky(own[picks[-1]])), options[:done, rows].T
        option = whiten @ (among[rows] - earlier @ options[:done])
        target = whiten @ (cross[rows] - earlier @ targets[:done])
        overlap = cross @ target.T - options[:done].T @ (targets[:done] @ target.T)
        new, overlap = (each.reshape(-1, channels, channels) for each in (option.T, overlap))
        reach += new @ (target @ target.T) @ new.mT - overlap @ new.mT - new @ overlap.mT
        own -= new @ new.mT
        options[done : done + channels], targets[done : done + channels] = option, target
    return picks, gains
