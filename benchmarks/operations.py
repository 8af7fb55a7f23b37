"""Features that have no command of their own. Each takes its inputs, and a path to write to."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import physftm_jax as pf
from physftm_jax.io.options import ReadOptions
from physftm_jax.io.sources.datasets import open_dataset
from physftm_jax.io.sources.gridded import open_gridded_source
from physftm_jax.io.sources.opening import open_source
from physftm_jax.io.writers.gridded import plan_grid_output
from physftm_jax.io.writers.schema import OutputBlock


def read(data: Path, **_: Any) -> list[np.ndarray]:
    record = open_gridded_source(open_dataset(data))
    frames = np.arange(len(record.times))
    return [record.read(run, frames) for run in range(record.dataset.sizes["trajectory"])]


def read_table(data: Path, **_: Any) -> None:
    open_source(data, ReadOptions())


def write(data: Path, out: Path) -> None:
    """A result of the data's shape, streamed as `reconstruct` does."""
    record = open_gridded_source(open_dataset(data))
    frames, runs = np.arange(len(record.times)), range(record.dataset.sizes["trajectory"])
    field = np.ones((*record.shape, len(record.variables), len(frames)), record.dtype)
    blocks = (OutputBlock(run, frames, field) for run in runs)
    plan_grid_output(record, None).to_file(out, blocks, xr.Dataset())


def load_and_save(model: Path, out: Path) -> None:
    pf.save(pf.load(model), out.with_suffix(""))


@jax.jit
@jax.grad
def _slopes(positions: jax.Array, factors: Any, cores: jax.Array) -> jax.Array:
    seen = pf.Observations(pf.Points(positions), pf.decode_points(factors, cores, positions))
    return jnp.mean((pf.solve_cores(pf.SmoothPrior(), factors, seen).cores - cores) ** 2)


def gradient(data: xr.Dataset, **_: Any) -> jax.Array:
    """The derivative of a solve's error in the positions of its sensors."""
    axes = [pf.Axis(name, tuple(data[name].values)) for name in "xy"]
    random, rank = np.random.default_rng(0), data.sizes["x"] // 4
    factors = pf.init_factors(axes, (rank, rank), length_scale=0.1, norm=1.0)
    cores = random.standard_normal((rank, rank, 1, data.sizes["time"]), np.float32)
    positions = random.random((rank**2, 2), np.float32)
    return _slopes(positions, factors, cores).block_until_ready()
