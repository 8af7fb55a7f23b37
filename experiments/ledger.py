"""The results folder: a CSV table for each study, and a JSON file on each run behind the rows."""

import csv
import hashlib
import json
import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from physftm_jax import devices
from physftm_jax.io.outputs import write_atomically, write_json

_PACKAGES = ("physftm-jax", "jax", "jaxlib", "flax", "optax", "numpy")


def identity(description: Mapping[str, Any]) -> str:
    """A short name that changes with any part of the description."""
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:10]


def environment() -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "hardware": {
            "machine": f"{platform.system()} {platform.machine()}",
            "cpu_cores": cores,
            "device": jax.devices()[0].device_kind,
            "devices": jax.device_count(),
        },
    }


@dataclass(frozen=True)
class Ledger:
    """A row is finished once it is in its table. With `redo`, finished rows are measured again.

    Process 0 alone reads and writes the folder.
    """

    folder: Path
    redo: bool = False

    def _rows(self, table: str) -> list[dict[str, str]]:
        path = self.folder / f"{table}.csv"
        return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []

    def has(self, table: str, key: Mapping[str, Any]) -> bool:
        return not self.redo and devices.on_first(
            lambda: any(_matches(row, key) for row in self._rows(table))
        )

    def add(self, table: str, key: Mapping[str, Any], figures: Mapping[str, float]) -> None:
        """The columns are the key's, then the figures', with the key's `run` last."""
        if devices.process():
            return
        row = {**key, **{name: f"{value:.5g}" for name, value in figures.items()}}
        frame = pd.DataFrame([*(old for old in self._rows(table) if not _matches(old, key)), row])
        self.folder.mkdir(parents=True, exist_ok=True)
        with write_atomically(self.folder / f"{table}.csv") as path:
            frame[[*frame.columns.drop("run"), "run"]].to_csv(path, index=False)

    def describe_run(self, name: str, description: Mapping[str, Any]) -> None:
        if devices.process():
            return
        (self.folder / "runs").mkdir(parents=True, exist_ok=True)
        write_json(self.folder / "runs" / f"{name}.json", description)


def _matches(row: Mapping[str, str], key: Mapping[str, Any]) -> bool:
    return all(row.get(name) == str(value) for name, value in key.items())
