"""The compared methods as runs: trained once within a budget, kept, and scored like ours."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from flax import serialization

from baselines import classical, lrtfr, mlp_ftm, recfno, sdift, siren
from baselines.interface import Budget, Method, Sight, Task, Trained
from ledger import environment
from physftm_jax import Axis, InputError, denormalise, normalise
from physftm_jax.evaluation.protocols import PROTOCOLS
from physftm_jax.io.outputs import write_atomically
from runs import Run, peak_memory
from sources import VALIDATION_RATIO, Simulated, Source

PEERS: dict[str, Method] = {
    "sdift": sdift.SDIFT,
    "lrtfr": lrtfr.LRTFR,
    "recfno": recfno.RECFNO,
    "siren": siren.SIREN,
    "pinn": siren.PINN,
    "kriging": classical.KRIGING,
    "gappy_pod": classical.GAPPY_POD,
    "siren_once": siren.SIREN_ONCE,
    "pinn_once": siren.PINN_ONCE,
    "linear": classical.LINEAR,
    "cubic": classical.CUBIC,
    "mlp_ftm": mlp_ftm.MLP_FTM,
    "mlp_ftm_cg": mlp_ftm.MLP_FTM_CG,
}
# A fit is undertrained if half of it leaves a validation error this many times that of the whole.
UNDERTRAINED = 1.05


@dataclass(frozen=True)
class Effort:
    """The minutes for everything on one data set, the method's options, and the profile's caps."""

    minutes: float
    options: dict[str, float]
    caps: dict[str, int]


def make_effort(name: str, source: Source, minutes: float, given: Mapping[str, float]) -> Effort:
    options = dict(PEERS[name].options)
    if unknown := set(given) - set(options):
        raise InputError(
            f"{name} has no option {min(unknown)}; it has {', '.join(options) or 'none'}."
        )
    start = source.profile.peers.get(name, {})
    return Effort(minutes, options | start | dict(given), source.profile.caps)


def make_task(source: Source) -> Task:
    if not isinstance(source, Simulated):
        raise InputError(f"The compared methods need a simulated data set, and not {source.name}.")
    simulator = source.simulator
    return Task(
        simulator.axes,
        tuple(source.profile.settings["ranks"]),
        simulator.equation,
        simulator.forcing,
        source.record,
        source.sensors,
        VALIDATION_RATIO,
        len(PROTOCOLS) * source.profile.counts["test"],
    )


@dataclass(frozen=True)
class Peer:
    """A trained method, in physical units."""

    method: Method
    task: Task
    trained: Trained

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.task.axes

    def rebuild(self, readings: np.ndarray, sensors: np.ndarray, support: np.ndarray) -> np.ndarray:
        """The whole field, from the `support` frames of the readings [sensor, channel, time]."""
        task = self.task
        sight = Sight(sensors, support, np.where(support, normalise(task.channels, readings), 0))
        field = self.method.rebuild(task, self.trained, sight, np.arange(len(support)))
        return denormalise(task.channels, field)


class PeerRun(Run):
    settings: Effort

    def figures(self) -> dict[str, float]:
        halving = self.training["halving"] or math.nan
        marks = {"halving": halving, "undertrained": float(halving > UNDERTRAINED)}
        return super().figures() | {"minutes": self.settings.minutes} | marks

    def _load(self, out: Path) -> Peer:
        return self._peer(make_task(self.source), serialization.msgpack_restore(out.read_bytes()))

    def _train(self, out: Path | None) -> Peer:
        task, effort, began = make_task(self.source), self.settings, time.perf_counter()
        budget = Budget(60 * effort.minutes, **effort.caps)
        trained: dict[str, Any] = PEERS[self.method].train(task, effort.options, budget)
        self.training = {
            "seconds": time.perf_counter() - began,
            "peak_gb": peak_memory(),
            "tuned": trained["options"],
            "halving": trained.get("halving"),
            **environment(),
        }
        if out:
            with write_atomically(out) as path:
                path.write_bytes(serialization.msgpack_serialize(trained))
        return self._peer(task, trained)

    def _peer(self, task: Task, trained: Trained) -> Peer:
        # Read now, so that no reconstruction is timed with it.
        _ = task.trial
        return Peer(PEERS[self.method], task, trained)
