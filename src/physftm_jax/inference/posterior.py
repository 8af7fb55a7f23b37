"""The default method's inference: the posterior of a gappy window, and draws from it."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np

from physftm_jax.errors import InputError, NumericalError
from physftm_jax.inference.bins import binned_rows
from physftm_jax.inference.holdouts import support
from physftm_jax.inference.learned import GridPrior
from physftm_jax.inference.rows import NEIGHBOURS, ObservedRows, Room, bucket, make_rows, pad
from physftm_jax.solve.cores import solve_cores
from physftm_jax.solve.terms import matrix_root

# For fixed sensors, and for gaps that change, which the preconditioner suits less well.
_MOST_ITERATIONS = 150, 400
# Rounding in float32 alone can leave a true residual of nearly this size.
_ROUNDING = 1e-2
_FLOORS = (1, 10, 100)
_LARGEST = 1e6


@dataclass(frozen=True, eq=False)
class Posterior:
    """The most probable normalised field, at any time.

    `carry` [term, time, rank] takes each term's covariance with `times`, the observed frames, to
    its root. `residual` is the solve's true relative residual.
    """

    grid: GridPrior
    times: np.ndarray
    lined_up: bool
    latent: tuple[jax.Array, ...]
    carry: np.ndarray
    residual: float
    room: Room

    def __call__(self, times: np.ndarray) -> np.ndarray:
        """The field [*space, channel, time]."""
        roots = self.grid.model.in_time(times, self.times, self.lined_up) @ self.carry
        size = bucket(len(times), 2)
        prior = self.grid.prior.with_times(pad(roots, len(roots), size, roots.shape[-1]))
        return (
            np.asarray(prior.cores(self.latent))[..., : len(times)] + self.grid.maps.mean[..., None]
        )


def condition(
    grid: GridPrior,
    field: np.ndarray,
    times: np.ndarray,
    lined_up: bool = False,
    *,
    room: Room | None = None,
    tolerance: float = 2e-3,
) -> Posterior:
    """The posterior given a normalised field [*space, channel, time] in which NaN is unobserved.

    With `lined_up`, `times` count from the start of a run like the model's training runs.
    """
    check_values(field)
    observed = support(~np.isnan(field))
    times = np.asarray(times, np.float64)[observed]
    series = (field[..., observed] - grid.maps.mean[..., None]).reshape(-1, len(times))
    time = grid.model.in_time(times, times, lined_up)
    rows = binned_rows(grid, series, time, room) or make_rows(grid, series, time)
    return solve_rows(rows, times, lined_up, room, tolerance)


def check_values(values: np.ndarray) -> None:
    if np.isnan(values).all():
        raise InputError("There are no observations; give at least one value that is not NaN.")
    if not np.nanmax(np.abs(values)) < _LARGEST:
        raise NumericalError(
            f"Some values lie over {_LARGEST:g} standard deviations from the model's mean; check "
            "the units, and set any undeclared fill value to NaN."
        )


def solve_rows(
    rows: ObservedRows, times: np.ndarray, lined_up: bool, room: Room | None, tolerance: float
) -> Posterior:
    """The posterior of rows whose frames are at `times`."""
    grid, tolerance = rows.grid, max(tolerance, rows.negligible())
    room, roots = rows.room(room or Room()), [matrix_root(each, 1e-13) for each in rows.time]
    prior = grid.prior.with_times(pad(root, room.columns, room.columns) for root in roots)
    # A solve that does not converge is repeated with more neighbours, and as if with more noise.
    for floor in _FLOORS:
        observations, inverse = rows.pose(room, floor)
        solution = solve_cores(
            prior,
            (),
            observations,
            tolerance=tolerance,
            max_iterations=_MOST_ITERATIONS[rows.frames is not None],
            sensor_precondition=inverse,
        )
        if solution.residual < 2 * tolerance + _ROUNDING:
            carry = [
                pad(rows.rotation @ np.linalg.pinv(root).T, len(times), room.columns)
                for root in roots
            ]
            return Posterior(
                grid,
                times,
                lined_up,
                solution.latent,
                np.stack(carry),
                float(solution.residual),
                room,
            )
        room = room._replace(neighbours=min(2 * room.neighbours, NEIGHBOURS[-1]))
    raise NumericalError(
        f"The core solve stopped at a relative residual of {solution.residual:.2g}; give a larger "
        "--noise, or leave out --ranks."
    )


class Deviation:
    """One draw of the posterior's error at `wanted` times: a solve with perturbed inputs.

    `rebuild` observes a draw from the prior at the posterior's frames, with noise, and solves.
    """

    def __init__(
        self,
        posterior: Posterior,
        rebuild: Callable[[np.ndarray], Posterior],
        wanted: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        grid, self._times = posterior.grid, np.union1d(posterior.times, wanted)
        time = grid.model.in_time(self._times, self._times, posterior.lined_up)
        self._grid, self._roots = grid, [matrix_root(each, 1e-9) for each in time]
        terms = grid.prior.with_times(self._roots).terms
        self._latent = [
            random.standard_normal(term.shape(), grid.maps.mean.dtype) for term in terms
        ]
        self._rebuilt = rebuild(self._draw(posterior.times))

    @classmethod
    def on_grid(
        cls, posterior: Posterior, seen: np.ndarray, wanted: np.ndarray, random: np.random.Generator
    ) -> "Deviation":
        """For observations at the nodes and frames where `seen` is true."""

        def rebuild(field: np.ndarray) -> Posterior:
            grid, times, lined_up = posterior.grid, posterior.times, posterior.lined_up
            noise = np.sqrt(np.asarray(grid.covariance.noise))[:, None]
            field += noise * random.standard_normal(field.shape, field.dtype)
            gappy = np.where(seen, field, np.nan)
            return condition(grid, gappy, times, lined_up, room=posterior.room)

        return cls(posterior, rebuild, wanted, random)

    def _draw(self, times: np.ndarray) -> np.ndarray:
        rows = np.searchsorted(self._times, times)
        prior = self._grid.prior.with_times([root[rows] for root in self._roots])
        return np.asarray(prior.cores(self._latent)) + self._grid.maps.mean[..., None]

    def __call__(self, times: np.ndarray) -> np.ndarray:
        return self._draw(times) - self._rebuilt(times)
