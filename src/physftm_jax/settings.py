"""The settings of each method. Each field is also a flag, with the same help text."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from physftm_jax.errors import InputError

METHODS = ("default", "paper")


def check_method(method: str) -> None:
    if method not in METHODS:
        raise InputError(f"Method {method!r} is unknown; use {' or '.join(METHODS)}.")


def _setting(default: Any, kind: Any, text: str, low: float = 0, high: float = math.inf) -> Any:
    """`kind` is a type, a 1-tuple of a type for several values, or a list of choices."""
    return field(default=default, metadata={"kind": kind, "help": text, "bounds": (low, high)})


_POSITIVE = 1e-30


class _Checked:
    def __post_init__(self) -> None:
        for each in fields(self):  # type: ignore[arg-type]
            value = getattr(self, each.name)
            if value is not None or each.default is not None:
                object.__setattr__(self, each.name, _checked(each.name, value, **each.metadata))


def _checked(name: str, value: Any, kind: Any, bounds: tuple[float, float], **_: Any) -> Any:
    """The value as plain Python, so that the settings can be saved as JSON."""
    if isinstance(kind, list):
        if value not in kind:
            raise InputError(f"{name} is {value!r}; use one of {', '.join(kind)}.")
        return value
    (low, high), several = bounds, isinstance(kind, tuple)
    number = kind[0] if several else kind
    values = list(value) if several and isinstance(value, Iterable) else [value]
    if not values or not all(
        isinstance(x, Real)
        and low <= float(x) <= high
        and math.isfinite(x)
        and (number is float or x == int(x))  # type: ignore[call-overload]
        for x in values
    ):
        bound = "above 0" if low == _POSITIVE else f"of at least {low:g}"
        raise InputError(
            f"{name} is {value}; give a {'' if number is float else 'whole '}number "
            f"{bound}{f' and at most {high}' if high < math.inf else ''}."
        )
    return tuple(map(number, values)) if several else number(value)


@dataclass(frozen=True)
class Settings(_Checked):
    """The paper's method, as published except for `compression`. None follows the data."""

    ranks: tuple[int, ...] | None = _setting(
        None, (int,), "Rank of each space axis, in the file's order: 48, or 24 with three axes.", 1
    )
    epochs: int = _setting(500, int, "Passes over the windows in the spatial stage.", 1)
    sensor_ratio: float = _setting(
        0.15, float, "Share of the grid that acts as sensors in training.", _POSITIVE, 1
    )
    window: int | None = _setting(
        None, int, "Frames in a window: 32, or whole trajectories of up to 256 frames.", 1
    )
    batch_size: int = _setting(8, int, "Windows in a step of the spatial stage.", 1)
    kernel: str = _setting(
        "matern32", ["matern12", "matern32", "matern52", "rbf"], "The factors' kernel."
    )
    length_scale: float | None = _setting(
        None, float, "Kernel length as a share of each axis: one cell, and at least 0.01.", 1e-6
    )
    ridge: float = _setting(0.01, float, "Weight of the cores' squared size.", _POSITIVE)
    smoothing: float = _setting(0.01, float, "Weight of the cores' squared steps in time.")
    learning_rate: float = _setting(2e-4, float, "AdamW rate of the spatial stage.", _POSITIVE)
    weight_decay: float = _setting(1e-2, float, "AdamW decay of the spatial stage.")
    rkhs_weight: float = _setting(1e-4, float, "Weight of the factors' RKHS norm.")
    pde_weight: float | None = _setting(
        None, float, "Weight of the equation's residual: 0.02 over the mean square of du/dt."
    )
    time_weight: float = _setting(
        1e-5, float, "Weight of the time-kernel term, which moves only gradient_only cores."
    )
    collocation: str = _setting(
        "off_sensor", ["off_sensor", "sensors", "anywhere"], "Where the residual is taken."
    )
    collocation_ratio: float = _setting(
        0.005, float, "Collocation points, as a share of the grid.", _POSITIVE, 1
    )
    stencil_step: float | None = _setting(
        None, float, "Finite-difference step as a share of each axis: a tenth of a cell.", 1e-6, 0.5
    )
    updates: str = _setting(
        "hybrid",
        ["hybrid", "gradient_only", "solve_only"],
        "Solve for cores and learn factors (hybrid), learn both, or solve for both.",
    )
    cg_iterations: int = _setting(5, int, "CG iterations on the cores in a training step.", 1)
    cg_tolerance: float = _setting(1e-3, float, "CG tolerance in a training step.")
    compression: float = _setting(
        1e-3, float, "Relative error allowed in compressing time in training; 0 is none.", 0, 0.5
    )
    check_every: int = _setting(10, int, "Epochs between candidates for the kept factors.", 1)
    temporal_epochs: int = _setting(20, int, "Epochs of the ODE-RNN; 0 keeps plain Hermite.")
    temporal_width: int = _setting(256, int, "Hidden width of the ODE-RNN.", 1)
    inference_iterations: int = _setting(30, int, "CG iterations when reconstructing.", 1)
    inference_tolerance: float = _setting(1e-4, float, "CG tolerance when reconstructing.")
    seed: int = _setting(0, int, "The random seed.", 0, 2**31 - 1)


@dataclass(frozen=True)
class PriorSettings(_Checked):
    """The default method. Whatever is None is learned from the data."""

    ranks: tuple[int, ...] | None = _setting(
        None, (int,), "The highest rank of each space axis, in the order of their names.", 1
    )
    length_scales: tuple[float, ...] | None = _setting(
        None, (float,), "The scales' lengths, each as a share of every axis.", 1e-6, 100
    )
    time_scale: float | None = _setting(
        None, float, "Time in which correlation halves, in the file's units; seconds for dates."
    )
    noise: tuple[float, ...] | None = _setting(
        None, (float,), "The noise's standard deviation in physical units, for all or each channel."
    )
    links: str = _setting(
        "gradients",
        ["gradients", "values", "none"],
        "Link channels through shared fields and their gradients, the fields alone, or not at all.",
    )
    patterns: int | None = _setting(None, int, "The most training patterns to keep; 0 is none.")
    epochs: int = _setting(8, int, "The most rounds of 25 L-BFGS steps in each fit.", 1)
    sensor_ratio: float = _setting(
        1.0, float, "The densest sensors that the prior is fitted for.", _POSITIVE, 1
    )
    window: int | None = _setting(None, int, "Frames solved together: as many as fit.", 1)
    seed: int = _setting(0, int, "The random seed.", 0, 2**31 - 1)


SETTINGS: dict[str, Any] = dict(zip(METHODS, (PriorSettings, Settings), strict=True))


def make_settings(method: str, **values: Any) -> Any:
    check_method(method)
    for name in values:
        owners = [each for each, kind in SETTINGS.items() if name in kind.__dataclass_fields__]
        if not owners:
            raise InputError(
                f"There is no setting {name!r}; see `help({SETTINGS[method].__name__})`."
            )
        if method not in owners:
            raise InputError(
                f"{name} is no setting of method {method}; leave it out, "
                f"or use --method={owners[0]}."
            )
    return SETTINGS[method](**values)
