"""The keys of model format 1, and the attribute that each one stores.

The keys are released and never change. When an attribute is renamed, change only its entry's value.
"""

from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 1

AXIS_KEYS = {
    "name": "name",
    "coordinates": "coordinates",
    "boundary": "boundary",
    "units": "units",
    "direction": "direction",
}
CHANNEL_KEYS = {
    "name": "name",
    "units": "units",
    "mean": "mean",
    "std": "std",
    "logarithm": "logarithm",
}
EQUATION_KEYS = {"name": "name", "coefficients": "coefficients"}
COVARIANCE_KEYS = {
    "lengths": "lengths",
    "links": "links",
    "tilts": "tilts",
    "weights": "weights",
    "paces": "paces",
    "smooth": "smooth",
    "noise": "noise",
}
SPHERE_KEYS = {
    "x": "x",
    "y": "y",
    "south": "south",
    "span": "span",
    "turn": "turn",
    "middle": "middle",
}
DEFAULT_MODEL_KEYS = {
    "time_step": "time_step",
    "clock": "clock",
    "history_weight": "history_weight",
}
# Settings are released flags, so each key is also its attribute's name.
SETTINGS_KEYS = {
    "default": (
        *("ranks", "length_scales", "time_scale", "noise", "links", "patterns", "epochs"),
        *("sensor_ratio", "window", "seed"),
    ),
    "paper": (
        *("ranks", "epochs", "sensor_ratio", "window", "batch_size", "kernel", "length_scale"),
        *("ridge", "smoothing", "learning_rate", "weight_decay", "rkhs_weight", "pde_weight"),
        *("time_weight", "collocation", "collocation_ratio", "stencil_step", "updates"),
        *("cg_iterations", "cg_tolerance", "compression", "check_every", "temporal_epochs"),
        *("temporal_width", "inference_iterations", "inference_tolerance", "seed"),
    ),
}


def encode_attributes(instance: Any, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the attributes of `instance` under their stored `keys`."""
    return {key: getattr(instance, attribute) for key, attribute in keys.items()}


def decode_attributes(stored: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the values of `stored` as keyword arguments, under their attributes' names."""
    return {attribute: stored[key] for key, attribute in keys.items()}
