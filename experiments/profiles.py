"""The size and settings of each data set under each profile.

`paper` is as published. `cpu` keeps the grid, frames and ranks, with fewer trajectories and
epochs. `smoke` only shows that everything runs.
"""

from dataclasses import dataclass, field, replace
from typing import Any

PROFILES = ("paper", "cpu", "smoke")


@dataclass(frozen=True)
class Profile:
    """Trajectories in each split, `Settings` fields, and the data's sizes where they differ.

    `ablation` holds the settings that change for the variants of an ablation. `peers` holds
    the options from which the compared methods' tuning starts, and `caps` their `Budget`'s limits.
    """

    counts: dict[str, int]
    settings: dict[str, Any]
    ablation: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    peers: dict[str, dict[str, float]] = field(default_factory=dict)
    caps: dict[str, int] = field(default_factory=dict)


def _counts(train: int, validation: int, test: int) -> dict[str, int]:
    return {"train": train, "validation": validation, "test": test}


PUBLISHED: dict[str, dict[str, Any]] = {
    "ac2d": {"ranks": (48, 48), "pde_weight": 1, "collocation_ratio": 0.005, "stencil_step": 4e-4},
    "ns2d": {
        "ranks": (48, 48),
        "pde_weight": 0.1,
        "collocation_ratio": 0.001,
        "stencil_step": 7e-4,
    },
    "heat3d": {
        "ranks": (16,) * 3,
        "pde_weight": 1e-4,
        "collocation_ratio": 0.25,
        "stencil_step": 1.5e-3,
    },
    "ocean3d": {"ranks": (24, 48, 48)},
    "globcurrent": {"ranks": (48, 48), "window": 36},
}
DATASETS = tuple(PUBLISHED)

_PAPER = {
    "ac2d": Profile(_counts(160, 20, 20), {}),
    "ns2d": Profile(_counts(640, 80, 80), {}),
    "heat3d": Profile(_counts(160, 20, 20), {}),
    "ocean3d": Profile(_counts(80, 10, 10), {}),
    "globcurrent": Profile(_counts(1, 1, 10), {}),
}

# AdamW moves the factors by about its rate each step. At the published rate NS2D is still far from
# converged after these few steps, so it takes a higher one, as does Ocean3D.
_CPU = {
    "ac2d": Profile(_counts(64, 4, 10), {"epochs": 400}, {"epochs": 250}),
    "ns2d": Profile(_counts(48, 4, 10), {"epochs": 400, "learning_rate": 2e-3}, {"epochs": 200}),
    "heat3d": Profile(_counts(32, 4, 10), {"epochs": 300}),
    "ocean3d": Profile(
        _counts(8, 1, 1), {"epochs": 40, "learning_rate": 5e-3, "temporal_epochs": 2}
    ),
    "globcurrent": _PAPER["globcurrent"],
}


# Where the compared methods' tuning starts, from short trials on one validation trajectory.
_STARTS: dict[str, dict[str, dict[str, float]]] = {
    "ac2d": {
        "pinn": {"pde_weight": 0.5, "frequency": 0.6},
        "lrtfr": {
            "frequency": 0.5,
            "time_frequency": 1.0,
            "time_rank": 4.0,
            "ridge": 0.03,
            "rate": 1e-4,
        },
        "siren": {"frequency": 0.35},
        "recfno": {"width": 8, "modes": 32},
        "sdift": {"noise": 0.4},
    },
    "ns2d": {
        "siren": {"time_frequency": 6.0, "rate": 2e-3},
        "pinn": {"pde_weight": 2e-3, "frequency": 0.15, "time_frequency": 6.0},
        "lrtfr": {
            "frequency": 0.35,
            "time_frequency": 6.0,
            "time_rank": 16.0,
            "ridge": 3e-3,
            "rate": 3e-4,
        },
        "sdift": {"message_rate": 200.0},
    },
    "heat3d": {
        "siren": {"frequency": 0.15, "time_frequency": 2.0, "rate": 0.01},
        "pinn": {"pde_weight": 0.01, "frequency": 0.15, "time_frequency": 2.0, "rate": 0.01},
        "lrtfr": {"frequency": 0.25, "time_frequency": 4.0, "time_rank": 4.0, "ridge": 1e-3},
        "sdift": {"noise": 0.05},
    },
}


def _smoke(dataset: str) -> Profile:
    axes = len(PUBLISHED[dataset]["ranks"])
    settings = {"ranks": (6 if axes == 3 else 10,) * axes, "epochs": 40, "learning_rate": 1e-2}
    settings |= {"temporal_epochs": 1, "temporal_width": 8}
    sizes = {"size": {"ac2d": 64, "heat3d": 12}.get(dataset, 32), "frames": 11}
    network = {"width": 48, "depth": 2, "frequency": 0.5, "time_frequency": 6.0, "rate": 0.02}
    peers = dict.fromkeys(("siren", "pinn", "siren_once", "pinn_once"), network)
    peers |= {"recfno": {"depth": 2}, "sdift": {"width": 4, "sampling_steps": 5}}
    caps = {"steps": 200, "trials": 1}
    return Profile(_counts(8, 1, 2), settings, sizes=sizes, peers=peers, caps=caps)


def get_profile(dataset: str, name: str) -> Profile:
    profile = _smoke(dataset) if name == "smoke" else {"paper": _PAPER, "cpu": _CPU}[name][dataset]
    peers = profile.peers or _STARTS.get(dataset, {})
    return replace(profile, settings=PUBLISHED[dataset] | profile.settings, peers=peers)
