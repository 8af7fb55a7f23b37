"""A run is one model of one data set. Studies that need the same settings share it."""

import dataclasses
import math
import resource
import sys
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ledger import Ledger, environment, identity
from physftm_jax import PriorSettings, Reporter, Settings, devices, load, train
from physftm_jax.evaluation.protocols import SEED
from physftm_jax.io.outputs import read_json, write_json
from physftm_jax.io.serialization import AnyModel
from sources import VALIDATION_RATIO, Source

GUIDED = "default+equation"


class _Notes(Reporter):
    def __init__(self, inner: Reporter) -> None:
        self.inner, self.kept = inner, []

    def note(self, text: str) -> None:
        self.kept.append(text)
        self.inner.note(text)

    def advance(self, stage: str, done: int, total: int, **figures: float) -> None:
        self.inner.advance(stage, done, total, **figures)


def peak_memory() -> float:
    """This process's largest resident size so far, in GB."""
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9, 2)


@dataclass(eq=False)
class Run:
    """The model is trained when it is first needed, and kept in `folder` unless that is None."""

    source: Source
    method: str
    settings: Settings | PriorSettings
    folder: Path | None
    ledger: Ledger
    training: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def description(self) -> dict[str, Any]:
        return {
            "dataset": self.source.name,
            "method": self.method,
            "data": self.source.describe(),
            "protocol_seed": SEED,
            "validation_ratio": VALIDATION_RATIO,
            "settings": dataclasses.asdict(self.settings),
        }

    @property
    def name(self) -> str:
        return f"{self.source.name}-{identity(self.description)}"

    @cached_property
    def model(self) -> AnyModel:
        out = self.folder and self.folder / self.name
        log = out and out.with_suffix(".json")
        if log and devices.on_first(log.exists):
            model, self.training = self._load(out), devices.on_first(lambda: read_json(log))
        else:
            model = self._train(out)
            if log:
                devices.on_first(lambda: write_json(log, self.training))
        return model

    def record(self) -> None:
        """Put the run's settings, seeds, versions and hardware beside its results."""
        self.ledger.describe_run(self.name, self.description | {"training": self.training})

    @property
    def guided(self) -> bool:
        return self.method == GUIDED

    def figures(self) -> dict[str, float]:
        """What each of its rows says about the training."""
        return {"train_seconds": self.training["seconds"] or math.nan}

    def _load(self, out: Path) -> AnyModel:
        return load(out)

    def _train(self, out: Path | None) -> AnyModel:
        settings = self.settings
        if isinstance(settings, Settings):
            arguments = self.source.training_arguments(
                settings.sensor_ratio, settings.temporal_epochs > 0
            )
        else:
            arguments = self.source.training_arguments(Settings.sensor_ratio, False)
            if self.guided:
                arguments["zero_boundary"] = self.source.zero_boundary
            else:
                arguments = {k: arguments.get(k) for k in ("data", "sensors", "periodic")}
        notes, began = _Notes(self.source.reporter), time.perf_counter()
        options = dataclasses.asdict(settings)
        model = train(
            **arguments,
            **options,
            method=self.method.partition("+")[0],
            out=out,
            overwrite=True,
            reporter=notes,
        )
        resumed = any("resuming" in note for note in notes.kept)
        seconds = None if resumed else round(time.perf_counter() - began, 1)
        self.training = {
            "seconds": seconds,
            "peak_gb": peak_memory(),
            "notes": notes.kept,
            **environment(),
        }
        return model
