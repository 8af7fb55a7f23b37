"""Train on the first 80% of real records and rebuild the rest, beside kriging and gappy POD.

Every method gets the same fixed random sensors, with every frame and with half of them dropped.
Errors are off-sensor, and pooled over the masks.

    python benchmarks/real_data.py --data=FILE[,FILE...]
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from absl import app, flags, logging

import physftm_jax as pf
from fields import Split
from physftm_jax.evaluation.metrics import interval_scores
from physftm_jax.evaluation.protocols import sensor_masks, support_frames

sys.path.append(str(Path(__file__).resolve().parent.parent / "experiments"))
from baselines import gappy_pod, kriging
from baselines.tuning import fill_frames

PEERS = {"kriging": kriging, "gappy_pod": gappy_pod}
DATA = flags.DEFINE_list("data", None, "netCDF files of complete fields.", required=True)
RATIOS = flags.DEFINE_list("sensor_ratios", "0.03,0.15", "The sensors' shares of the grid.")
MASKS = flags.DEFINE_integer("masks", 3, "Draws of sensors and frames.")
METHODS = flags.DEFINE_list("methods", ["default", "paper", *PEERS], "The methods to run.")


def measure(path: str) -> Iterator[dict]:
    split, models = Split.read(path), {}
    known, truth, times = split.values(split.past), split.values(split.future), split.future.times
    for method in (each for each in METHODS.value if each not in PEERS):
        began = time.perf_counter()
        models[method] = pf.train(split.past.dataset, method=method)
        print(
            f"{Path(path).name}: {method} trains in {time.perf_counter() - began:.0f} s", flush=True
        )
    for ratio in map(float, RATIOS.value):
        masks = sensor_masks(split.sea.shape, ratio, "test", MASKS.value, total=0)
        halves = support_frames("random_drop_half", len(times), ratio, "test", MASKS.value)
        for mask, half in zip(masks, halves, strict=True):
            sensors = mask[split.sea]
            peers = {
                n: PEERS[n].fit(known, np.argwhere(split.sea), sensors)
                for n in PEERS
                if n in METHODS.value
            }
            for frames, support in (("all", np.ones_like(half)), ("half", half)):
                series = fill_frames(truth[sensors], times, support, known[sensors])
                guesses = {"climatology": known.mean(-1, keepdims=True)} | {
                    n: p(series) for n, p in peers.items()
                }
                row = {"data": Path(path).stem, "sensors": ratio, "frames": frames}
                for method, model in models.items():
                    rebuilt = pf.reconstruct(split.gappy(mask, support), model)
                    guesses[method] = split.layer(rebuilt)
                    if method == "default":
                        scores = interval_scores(
                            (guesses[method] - truth)[~sensors],
                            split.layer(rebuilt, "_std")[~sensors],
                        )
                        row |= dict(zip(("coverage", "wide_over_narrow"), scores, strict=True))
                yield row | {
                    name: np.square(guess - truth)[~sensors].mean()
                    for name, guess in guesses.items()
                }


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    rows = pd.DataFrame([row for path in DATA.value for row in measure(path)])
    table = rows.groupby(["frames", "data", "sensors"]).mean()
    table[["climatology", *METHODS.value]] **= 0.5
    if {"default", *PEERS} <= set(table):
        table["lead"] = table[list(PEERS)].min(axis=1) / table["default"]
    print(table.to_string(float_format="{:.4g}".format))
    if "lead" in table:
        print(
            "Geometric mean of the lead:",
            np.exp(np.log(table.lead).groupby("frames").mean()).round(3).to_dict(),
        )


if __name__ == "__main__":
    app.run(main)
