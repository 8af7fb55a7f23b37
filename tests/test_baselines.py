import jax
import jax.numpy as jnp
import numpy as np
import pytest

import physftm_jax as pf
from baselines import gappy_pod, kriging
from baselines.fitting import search
from baselines.interface import Budget
from baselines.recfno import convolve, fourier_tables
from baselines.sines import sine
from baselines.siren import point_residuals
from baselines.tuning import fill_frames
from helpers import random_field, relative
from scoring import grid_residual


@pytest.mark.parametrize("peer", [kriging, gappy_pod])
def test_a_peer_rebuilds_a_smooth_field_about_a_rough_mean(peer):
    random, field = np.random.default_rng(0), random_field(120, 0.25, pace=0.5).values
    field = (field + 3 * random.normal(size=field.shape[1:])).reshape(120, -1).T[:, None]
    known, truth = np.split(field, [100], -1)
    sensors, mean = random.random(len(field)) < 0.1, known.mean(-1, keepdims=True)
    predict = peer.fit(known, np.argwhere(np.ones((24, 28))), sensors)
    assert relative(predict(truth[sensors]) - mean, truth - mean) < 0.2


def test_smooth_series_choose_a_smooth_spline():
    times, support = np.arange(9.0), np.arange(9) % 2 == 0
    np.testing.assert_allclose(
        fill_frames(np.where(support, times**3, 0), times, support, times**3), times**3, atol=1e-9
    )


def test_kriging_wraps_around_a_periodic_axis():
    points, random = np.argwhere(np.ones((9, 7))), np.random.default_rng(0)
    sensors, field = random.random((9, 7)) < 0.3, random.normal(size=(9, 7, 1, 2))

    def krige(shift):
        seen, values = (
            np.roll(sensors, shift, 0).ravel(),
            np.roll(field, shift, 0).reshape(63, 1, 2),
        )
        kernel = "matern32", np.log([2, 3, 1e-9])
        predict = kriging.predictor(np.zeros((63, 1, 1)), [kernel], points, seen, [9, 0])
        return np.roll(predict(values[seen]).reshape(field.shape), -shift, 0)

    np.testing.assert_allclose(krige(0)[sensors], field[sensors], atol=1e-6)
    np.testing.assert_allclose(krige(4), krige(0), atol=1e-6)


def test_a_fourier_layer_is_the_fft_on_its_modes():
    random, shape = np.random.default_rng(0), (6, 5, 8)
    field, kernel = random.normal(size=(2, *shape)), random.normal(size=(2, 2, 2, 3, 4, 2))
    tables = fourier_tables(shape, (2, 1, 3))
    result = jax.jit(convolve)(tables, field.reshape(2, -1), kernel.reshape(2, 2, 2, -1))
    kept, modes = (..., *np.ix_(range(-2, 2), range(-1, 1), range(3))), np.zeros(field.shape, "D")
    spectrum = np.fft.fftn(field, axes=(1, 2, 3))[kept]
    modes[kept] = np.einsum("ixyz,iozxy->oxyz", spectrum, kernel[0] + 1j * kernel[1])
    assert relative(result, np.fft.ifftn(modes, axes=(1, 2, 3)).real) < 1e-5


def test_residuals_vanish_on_a_solution_and_measure_a_wrong_equation():
    def field(unit):  # on a box of sides 1 and 2, for 4 units of time
        x, y, t = unit.T
        return (sine(2 * np.pi * x) * sine(2 * np.pi * y + 1) * jnp.exp(-0.2 * np.pi**2 * t))[
            :, None
        ]

    lines = np.arange(32) / 32, np.arange(32) / 32, np.linspace(0, 1, 21)
    points = np.stack(np.meshgrid(*lines, indexing="ij"), -1)

    @jax.jit
    def mean_squares(equation, points):
        inner = points[:, :, 1:-1].reshape(-1, 3)
        (at_points,) = point_residuals(field, equation, inner, (1, 2, 4), 0.0)
        grid = field(points.reshape(-1, 3)).reshape(32, 32, 1, 21)
        on_grid = grid_residual(grid, equation, (1 / 32, 2 / 32), 4 * lines[2], 0.0)
        return jnp.stack([jnp.mean(at_points**2), on_grid])

    rate = np.mean((0.05 * np.pi**2 * np.exp(-0.2 * np.pi**2 * lines[2][1:-1])) ** 2) / 4
    assert (mean_squares(pf.Heat(0.01), points) < 1e-4 * rate).all()
    np.testing.assert_allclose(mean_squares(pf.Heat(0.02), points), rate, rtol=0.02)


def test_a_search_walks_both_ways_past_failures_and_keeps_to_its_budget():
    def error(options):
        a, b = np.log2([options["a"], options["b"]])
        return np.nan if b > 0 else (a - 3) ** 2 + (b + 2.5) ** 2

    start, factors = {"a": 1, "b": 1}, {"a": 2, "b": 2}
    assert search(error, start, factors, Budget(60))[0] == pytest.approx({"a": 8, "b": 2**-2.5})
    assert search(error, start, factors, Budget(60, trials=2))[0] == {"a": 2, "b": 1}
    assert search(error, start, factors, Budget(0))[0] == start
