"""The shortcuts of large windows, against the exact answers of a window that is small enough."""

import jax
import numpy as np
import pytest

import physftm_jax as pf
from helpers import grid_points
from physftm_jax.inference import bins, calibration, spread
from physftm_jax.inference.learned import Maps
from physftm_jax.inference.model import Channel
from physftm_jax.inference.rows import Room, make_rows
from physftm_jax.solve.covariance import Covariance

AXES = (pf.Axis("y", tuple(range(36))), pf.Axis("x", tuple(range(36))))
TIMES, NOISE = np.arange(3.0), 0.01


def make_grid(length):
    parts = [[[length] * 2]], [[[[1]]]], np.zeros((1, 0)), [], [[2, 2]], [1], [NOISE]
    lengths, *others = (np.array(part, "f4") for part in parts)
    model = pf.LearnedModel(
        axes=AXES,
        channels=(Channel("a", "", 0, 1),),
        frame_times=np.zeros(1),
        covariance=Covariance(lengths[0], *others, ("open", "open")),
        maps=Maps.blank((36, 36), 1),
        time_step=1.0,
    )
    return pf.GridPrior(model, [axis.unit for axis in AXES])


GRID = make_grid(0.2)


@pytest.fixture(scope="module")
def cloudy():
    """A draw from the prior under moving holes, and the covariance of all its cells."""
    points, random = grid_points(AXES), np.random.default_rng(0)
    space = np.exp(-((points[:, None] - points) ** 2).sum(-1) / 2 / 0.2**2)
    time = 1 / (1 + ((TIMES[:, None] - TIMES) / 2) ** 2)
    left, right = (np.linalg.cholesky(each + 1e-8 * np.eye(len(each))) for each in (space, time))
    field = left @ random.normal(size=(36 * 36, 3)) @ right.T
    field += NOISE**0.5 * random.normal(size=field.shape)
    field[np.hypot(points[:, :1] - 0.5, points[:, 1:] - 0.3 * TIMES - 0.2) < 0.35] = np.nan
    return field.reshape(36, 36, 1, 3).astype("f4"), np.kron(space, time)


@pytest.fixture(scope="module")
def exact(cloudy):
    """The posterior's mean and variance."""
    field, matrix = cloudy
    seen = ~np.isnan(field.ravel())
    own = matrix[np.ix_(seen, seen)] + NOISE * np.eye(seen.sum())
    gain = np.linalg.solve(own, matrix[seen]).T
    return gain @ field.ravel()[seen], 1 - (gain * matrix[:, seen]).sum(1)


def test_bins_lose_little_of_a_smooth_field(cloudy, exact, monkeypatch):
    field, (mean, variance) = cloudy[0], exact
    monkeypatch.setattr(bins, "_FEWEST", 100)
    posterior = pf.condition(GRID, field, TIMES)
    assert posterior.room.rows < np.isfinite(field).sum() / 2
    misses = posterior(TIMES).ravel() - mean
    assert np.mean(misses**2 / variance) < 0.1


def test_a_rough_field_is_not_binned():
    assert bins.bin_widths(make_grid(0.03)) == [1, 1]


def test_shared_error_bars_follow_the_exact_ones_as_each_nodes_own_do(cloudy, exact, monkeypatch):
    seen, nodes = ~np.isnan(cloudy[0]).reshape(-1, 1, 3), np.arange(36 * 36)
    own = spread.Spread(GRID, seen, TIMES, False)(TIMES, nodes)
    monkeypatch.setattr(spread, "_LARGE", 0)
    shared = spread.Spread(GRID, seen, TIMES, False)(TIMES, nodes)
    assert len(np.unique(shared)) < 0.7 * len(np.unique(own))
    own, shared = (np.log(bars.ravel() / np.sqrt(exact[1])) for bars in (own, shared))
    assert abs(shared.mean() - own.mean()) < 0.05
    assert shared.std() < 1.35 * own.std()


def test_calibration_takes_frames_that_are_like_the_window(monkeypatch):
    monkeypatch.setattr(calibration, "_ENOUGH", 100)
    shares = np.where(np.abs(np.arange(32) - 16) < 4, 0.02, 0.5)
    seen = np.random.default_rng(0).random((20, 20, 2, 32)) < shares
    assert list(shares[calibration._typical_frames(seen)]).count(0.5) in range(6, 9)
    seen[..., 0, 16:] = seen[..., 1, :16] = False
    seen[..., 12:20] = False
    assert calibration._typical_frames(seen) == slice(None)


def test_the_preconditioner_gathers_the_spectrum(cloudy):
    field, matrix = cloudy
    field = np.where(np.random.default_rng(1).random(field.shape) < 0.25, field, np.nan)
    rows = make_rows(GRID, field.reshape(-1, 3), GRID.model.in_time(TIMES, TIMES, False))
    room, seen = rows.room(Room()), ~np.isnan(field.ravel())
    system = np.eye(seen.sum()) + matrix[np.ix_(seen, seen)] / NOISE
    units = np.eye(seen.sum(), room.rows, dtype="f4")[..., None]
    inverse = np.asarray(jax.vmap(rows.pose(room, 1)[1])(units), float)[:, : seen.sum(), 0]
    root = np.linalg.cholesky(inverse)
    assert np.linalg.cond(root.T @ system @ root) < np.linalg.cond(system) / 20
