"""Sensors from `place` beside random ones and those of PySensors, on the last 20% of real records.

Each layout is scored by our reconstruction, and PySensors' also by its own, at the better of two
bases. A sensor measures every channel, and the RMSE is over the whole sea.

    python benchmarks/placement.py --data=FILE[,FILE...]
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pysensors
from absl import app, flags, logging

import physftm_jax as pf
from fields import Split

DATA = flags.DEFINE_list("data", None, "netCDF files of complete fields.", required=True)
COUNTS = flags.DEFINE_list("sensors", "20,60", "The numbers of sensors.")


def peer(
    known: np.ndarray, truth: np.ndarray, count: int, modes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The first `count` nodes in the ranking by QR pivoting, and the reconstruction from them."""
    mean, channels = known.mean(-1, keepdims=True), known.shape[1]
    past, future = ((each - mean).reshape(mean.size, -1).T for each in (known, truth))
    basis = pysensors.basis.SVD(min(modes, len(past) - 1), random_state=0)
    model = pysensors.SSPOR(basis).fit(past, seed=0, quiet=True)
    nodes = pd.unique(model.ranked_sensors_ // channels)[:count]
    sites = (nodes[:, None] * channels + np.arange(channels)).ravel()
    model.ranked_sensors_ = np.append(sites, np.setdiff1d(model.ranked_sensors_, sites))
    model.set_number_of_sensors(len(sites))
    return nodes, mean + model.predict(future[:, sites]).T.reshape(truth.shape)


def measure(path: str) -> Iterator[dict]:
    split = Split.read(path)
    known, truth, model = (
        split.values(split.past),
        split.values(split.future),
        pf.train(split.past.dataset),
    )
    sea = np.flatnonzero(split.sea)

    def rmse(guess: np.ndarray) -> float:
        return float(np.sqrt(np.square(guess - truth).mean()))

    def ours(cells: np.ndarray) -> float:
        mask = np.isin(np.arange(split.sea.size), cells).reshape(split.sea.shape)
        return rmse(split.layer(pf.reconstruct(split.gappy(mask), model, uncertainty=False)))

    for count in map(int, COUNTS.value):
        placed = pf.place(model, count)
        cells = [pd.Index(axis.coordinates).get_indexer(placed[axis.name]) for axis in model.axes]
        draws = [np.random.default_rng(seed).choice(sea, count, replace=False) for seed in range(3)]
        layouts = [peer(known, truth, count, modes) for modes in (count, 2 * count)]
        yield {
            "data": Path(path).stem,
            "sensors": count,
            "placed": ours(np.ravel_multi_index(cells, split.sea.shape)),
            "random": np.sqrt(np.mean([ours(draw) ** 2 for draw in draws])),
            "pysensors_layout": min(ours(sea[nodes]) for nodes, _ in layouts),
            "pysensors": min(rmse(guess) for _, guess in layouts),
        }


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    table = pd.DataFrame([row for path in DATA.value for row in measure(path)])
    print(table.to_string(index=False, float_format="{:.4g}".format))


if __name__ == "__main__":
    app.run(main)
