"""What the classical peers share. Fields are [node, channel, time], on the nodes of the domain."""

from collections.abc import Callable

import numpy as np
from scipy.interpolate import make_interp_spline

# From the sensors' values [sensor, channel, time] to the whole field.
Predictor = Callable[[np.ndarray], np.ndarray]


def split(known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Frames to learn from, and the last fifth to tune on."""
    cut = int(0.8 * known.shape[-1])
    return known[..., :cut], known[..., cut:]


def across_time(
    values: np.ndarray, times: np.ndarray, support: np.ndarray, degree: int
) -> np.ndarray:
    return make_interp_spline(times[support], values[..., support], degree, axis=-1)(times)


def fill_frames(
    values: np.ndarray, times: np.ndarray, support: np.ndarray, known: np.ndarray
) -> np.ndarray:
    """The sensors' series on every frame, by whichever spline does best on their `known` past."""
    if support.all():
        return values
    past = known[..., -len(times) :]

    def error(degree: int) -> float:
        return float(np.square(across_time(past, times, support, degree) - past).mean())

    return across_time(values, times, support, min((1, 2, 3), key=error))
