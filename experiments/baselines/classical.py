"""Kriging, gappy POD and plain interpolation, as methods for data sets of many trajectories."""

from functools import partial

import numpy as np
from scipy.interpolate import griddata

from baselines import gappy_pod, kriging
from baselines.fitting import search
from baselines.interface import Budget, Method, Options, Task, Trained, framewise
from baselines.sines import wraps

_SNAPSHOT_VALUES = 2**27
# Kriging is tuned in the middle of the grid, on no more sensors than this.
_TUNING_SENSORS = 2000
# Interpolation sees this share of a periodic axis again beyond each end.
_MARGIN = 0.15


def _nodes(task: Task) -> tuple[np.ndarray, list[int]]:
    """The nodes [node, axis] in cells, and each axis's period, which is 0 if it has none."""
    periods = [size * wrap for size, wrap in zip(task.shape, wraps(task), strict=True)]
    return np.argwhere(np.ones(task.shape)), periods


def _flat(field: np.ndarray) -> np.ndarray:
    return field.reshape(-1, *field.shape[-2:])


def _train_kriging(task: Task, options: Options, budget: Budget) -> Trained:
    mean = _flat(task.snapshots(_SNAPSHOT_VALUES)[0].mean(0)[..., None])
    (points, periods), (sensors, stills) = _nodes(task), task.stills
    order = np.argsort(np.abs(points - points.mean(0)).max(1), kind="stable")
    middle = order[np.cumsum(sensors.ravel()[order]) <= _TUNING_SENSORS]
    kernels = [
        kriging.tune(points[middle], sensors.ravel()[middle], each[middle], periods)
        for each in (_flat(stills) - mean).swapaxes(0, 1)
    ]
    options = {"kernels": [[family, logs.tolist()] for family, logs in kernels]}
    return {"options": options, "mean": mean}


def _krige(task: Task, trained: Trained, sensors: np.ndarray, values: np.ndarray) -> np.ndarray:
    (points, periods), kernels = _nodes(task), trained["options"]["kernels"]
    predict = kriging.predictor(trained["mean"], kernels, points, sensors.ravel(), periods)
    return np.float32(predict(values)).reshape(*task.shape, *values.shape[1:])


def _train_pod(task: Task, options: Options, budget: Budget) -> Trained:
    frames, _ = task.snapshots(_SNAPSHOT_VALUES)
    mean, modes = gappy_pod.decompose(_flat(np.moveaxis(frames, 0, -1)))
    trained = {"mean": mean, "modes": modes}
    options, _ = search(
        lambda each: task.still_error(partial(_fit_modes, task, trained | {"options": each})),
        {"rank": float(len(frames)), **options},
        {"ridge": 10, "rank": 1 / 2},
        budget.share(1 / 3),
    )
    return {"options": options, "mean": mean, "modes": modes[..., : int(options["rank"])]}


def _fit_modes(task: Task, trained: Trained, sensors: np.ndarray, values: np.ndarray) -> np.ndarray:
    rank, ridge = int(trained["options"]["rank"]), trained["options"]["ridge"]
    predict = gappy_pod.predictor(trained["mean"], trained["modes"], sensors.ravel(), rank, ridge)
    return predict(values).reshape(*task.shape, *values.shape[1:])


def _interpolate(
    kind: str, task: Task, _: Trained, sensors: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """scipy's interpolant on a triangulation, and the nearest sensor's values outside it."""
    (nodes, periods), known = _nodes(task), np.argwhere(sensors)
    for axis in np.flatnonzero(periods):
        period = periods[axis]
        edge = np.minimum(known[:, axis], period - known[:, axis]) < _MARGIN * period
        copies = known[edge]
        copies[:, axis] += np.where(copies[:, axis] < period / 2, period, -period)
        known, values = np.vstack([known, copies]), np.vstack([values, values[edge]])
    field = np.float32(griddata(known, values, nodes, kind))
    outside = np.isnan(field[:, 0, 0])
    field[outside] = griddata(known, values, nodes[outside], "nearest")
    return field.reshape(*task.shape, *values.shape[1:])


KRIGING = Method({}, _train_kriging, framewise(_krige))
GAPPY_POD = Method({"ridge": 1e-2}, _train_pod, framewise(_fit_modes))
LINEAR, CUBIC = (
    Method({}, lambda *_: {"options": {}}, framewise(partial(_interpolate, kind)))
    for kind in ("linear", "cubic")
)
