"""Equations on windows cut from larger simulations, and `incompressible` on real currents.

python benchmarks/open_boundaries.py [--data=FILE]
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from absl import app, flags, logging

import physftm_jax as pf
from physftm_jax.physics.boxes import FourierBox
from physftm_jax.physics.stepping import Flow, Known

SEEDS = (0, 1, 2)
_DIFFUSIVITY, _VELOCITY = 2e-4, (0.4, -0.25)
_SIZE, _WINDOW = 192, {"x": slice(40, 112), "y": slice(90, 146)}


def _tracer(seed: int, swirl: float) -> xr.Dataset:
    """Filtered noise on a periodic box of side 3, carried by a mean flow and steady eddies."""
    x, times = np.arange(_SIZE) * 3 / _SIZE, np.linspace(0, 2, 31)
    phase_x, phase_y = np.meshgrid(*[2 * np.pi * x] * 2, indexing="ij")
    u = _VELOCITY[0] + swirl * np.sin(phase_x) * np.cos(phase_y)
    v = _VELOCITY[1] - swirl * np.cos(phase_x) * np.sin(phase_y)
    box = FourierBox((_SIZE, _SIZE), np.full(2, 3, "f4"), True)
    noise = np.random.default_rng(seed).standard_normal(box.shape)
    state = (box.to_modes(noise) * (box.squared + 15**2) ** -1.5)[None]
    flow = Flow(pf.AdvectionDiffusion(_DIFFUSIVITY), box, Known(velocity=np.stack([u, v])[None]))
    frames = []
    for _ in times:
        frames.append(box.to_grid(state[0]))
        for _ in range(10):
            state, _ = flow.step(state, flow.source(state, 0), 0, times[1] / 10)
    fields = {"c": (("time", "x", "y"), frames / np.std(frames))}
    fields |= {"u": (("x", "y"), u), "v": (("x", "y"), v)}
    return xr.Dataset(fields, {"time": times, "x": x, "y": x}).isel(_WINDOW)


def cases(path: str | None) -> Iterator[tuple[str, xr.Dataset, list[dict[str, Any]]]]:
    """A name, a truth, and the options with the equation and then without."""
    for seed in SEEDS:
        constant = dict(zip(("velocity_x", "velocity_y"), _VELOCITY, strict=True))
        physics: dict[str, Any] = {"equation": "advection_diffusion"}
        physics["coefficients"] = {"diffusivity": _DIFFUSIVITY}
        given = _tracer(seed, 0.3)
        yield "given velocity", given[["c"]], [physics | {"velocity": [given.u, given.v]}, {}]
        physics["coefficients"] = physics["coefficients"] | constant
        yield "constant velocity", _tracer(seed, 0)[["c"]], [physics, {}]

        flow = pf.simulate("ns2d", trajectories=1, seed=seed + 1, times=np.linspace(10, 20, 26))
        window = flow[["u", "v"]].isel(trajectory=0, x=slice(20, 92), y=slice(30, 86))
        solenoidal = [{"equation": "incompressible"}, {}, {"links": "values"}]
        yield "incompressible", window, solenoidal
        if path:
            record = xr.open_dataset(path).isel(time=slice(100 * seed, 100 * seed + 40)).load()
            land = {"mask": record.to_array().notnull().all(("variable", "time"))}
            yield "currents", record, [land | each for each in solenoidal]


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    errors: dict[str, list[list[float]]] = {}
    for name, truth, options in cases(flags.FLAGS.data):
        frame = truth.to_array().isel(variable=0, time=0, drop=True)
        random = np.random.default_rng(len(errors.setdefault(name, [])))
        sensors = frame.copy(data=random.random(frame.shape) < flags.FLAGS.sensor_ratio)
        results = (pf.reconstruct(truth.where(sensors), uncertainty=False, **o) for o in options)
        squares = [((each - truth) ** 2).to_array().where(~sensors).mean() for each in results]
        errors[name].append([float(each) for each in squares])
        print(name, np.sqrt(errors[name][-1]), flush=True)
    for name, squares in errors.items():
        own, *others = np.sqrt(np.mean(squares, 0))
        print(f"{name}: {own:.3g}", *(f"against {each:.3g} ({each / own:.2f}x)" for each in others))


if __name__ == "__main__":
    flags.DEFINE_string("data", None, "A netCDF record of u and v, with land.")
    flags.DEFINE_float("sensor_ratio", 0.03, "The sensors' share of the grid.")
    app.run(main)
