"""The default method on a gappy record alone."""

import numpy as np
import pytest
import xarray as xr

import physftm_jax as pf
from helpers import QUICK_PRIOR, random_field, rmse
from physftm_jax.cli.main import main
from physftm_jax.evaluation import interpolation
from physftm_jax.evaluation.metrics import interval_scores

TRUTH = random_field(12, 0.12) + 0.2 * random_field(12, 0.04, seed=2)
SENSORS = TRUTH.where(np.random.default_rng(0).random(TRUTH.shape[1:]) < 0.2)
CLOUDY = TRUTH.where(random_field(12, 0.15, pace=0.1, seed=1) < 0.4)


def fill(data, **options):
    return pf.reconstruct(data, **QUICK_PRIOR | options)


@pytest.fixture(scope="module")
def from_sensors():
    return fill(SENSORS)


@pytest.mark.parametrize(
    "gappy",
    [
        CLOUDY,
        SENSORS.where(SENSORS.time % 3 != 1),
        CLOUDY.isel(time=[0, 1, 4, 5, 6, 11]),
        SENSORS.where(np.random.default_rng(1).random(TRUTH.shape) > 0.03),
    ],
    ids=["clouds", "empty frames", "uneven times", "dropouts"],
)
def test_it_beats_interpolation_with_honest_error_bars(gappy):
    result, truth = fill(gappy), TRUTH.sel(time=gappy.time)
    plain = gappy.interpolate_na("x").interpolate_na("y").interpolate_na("time").fillna(0)
    assert rmse(result.u, truth) < rmse(plain, truth) / 1.5
    errors, bars = (
        each.values[..., None, None]
        for each in ((result.u - truth).where(gappy.isnull()), result.u_std)
    )
    coverage, wide_over_narrow = interval_scores(errors, bars)
    # So small a record has only a few independent gaps.
    assert 0.88 < coverage < 0.995
    assert wide_over_narrow > 2


def test_one_frame_with_a_hole_is_filled():
    frame = CLOUDY[3].drop_vars("time")
    result = fill(frame)
    assert result.u.dims == frame.dims
    points = np.stack(np.meshgrid(frame.y, frame.x, indexing="ij"), -1).reshape(-1, 2)
    squares, seen = ((points[:, None] - points) ** 2).sum(-1), frame.notnull().values.ravel()
    true = np.exp(-squares / 2 / 0.12**2) + 0.04 * np.exp(-squares / 2 / 0.04**2)
    best = true[:, seen] @ np.linalg.solve(true[seen][:, seen], frame.values.ravel()[seen])
    assert rmse(result.u, TRUTH[3]) < 1.3 * rmse(best.reshape(frame.shape), TRUTH[3])
    assert (
        result.u_std.where(frame.isnull()).mean() > 3 * result.u_std.where(frame.notnull()).mean()
    )


def test_a_grid_in_single_precision_keeps_the_observations():
    gappy = SENSORS.assign_coords(x=120 + 0.1 * np.arange(28), time=0.1 * SENSORS.time)
    grid = xr.Dataset(coords={name: gappy[name].values.astype("f4") for name in ("x", "time")})
    result = fill(gappy, grid=grid, keep_observed=True)
    np.testing.assert_array_equal(result.u.where(result.u_flag == 0), gappy)


def test_windows_agree_with_one_solve(from_sensors):
    assert rmse(fill(SENSORS, window=6).u, from_sensors.u) < rmse(from_sensors.u, TRUTH) / 5


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_the_size_of_the_values_does_not_matter(size, from_sensors):
    result = fill(SENSORS * size) / size
    assert rmse(result.u, from_sensors.u) < rmse(from_sensors.u, TRUTH) / 5
    assert float(result.u_std.mean()) == pytest.approx(float(from_sensors.u_std.mean()), rel=0.1)


def test_the_same_seed_gives_the_same_result(from_sensors):
    xr.testing.assert_identical(fill(SENSORS), from_sensors)


@pytest.mark.parametrize("value", [0.0, 287.5])
def test_a_constant_stays_constant(value):
    result = fill(SENSORS * 0 + value)
    assert (result.u == value).all()
    assert (result.u_std < 1e-3).all()


@pytest.mark.parametrize(
    "seen",
    [
        (TRUTH.x == TRUTH.x[9]) & (TRUTH.y == TRUTH.y[7]),
        TRUTH.y == TRUTH.y[7],
        TRUTH.x.isin(TRUTH.x[9:11]) & TRUTH.y.isin(TRUTH.y[7:9]),
    ],
    ids=["one sensor", "a line", "copies side by side"],
)
def test_poor_sensors_give_bounded_answers(seen):
    gappy = TRUTH.where(seen)
    gappy = gappy if seen.sum() != 4 else gappy * 0 + gappy.mean(("x", "y"))
    result = fill(gappy)
    assert abs(result.u).max() < 3 * abs(gappy).max()
    assert rmse(result.u, gappy) < 0.2 * gappy.std()
    assert result.u_std[:, -1, -1].min() > result.u_std.where(seen).max()
    assert (result.u_flag[:, -1, -1] == 2).all()


def test_given_settings_are_used():
    model = pf.train(
        SENSORS, length_scales=(0.05, 0.2), time_scale=3, noise=0.25, patterns=0, **QUICK_PRIOR
    )
    np.testing.assert_allclose(model.covariance.lengths, [[0.05, 0.05], [0.2, 0.2]])
    np.testing.assert_allclose(model.in_time(np.zeros(1), np.array([3.0]), False), 0.5, 1e-5)
    assert model.noise == [pytest.approx(0.25)]


@pytest.mark.slow
def test_channels_that_share_a_stream_function_help_each_other():
    stream = random_field(6, 0.1, pace=0.1, size=(40, 40))
    flow = xr.Dataset({"u": stream.differentiate("y"), "v": -stream.differentiate("x")})
    gappy = flow.where(
        xr.DataArray(np.random.default_rng(0).random((40, 40)) < 0.07, dims=("y", "x"))
    )
    linked, apart = (fill(gappy, links=each, uncertainty=False) for each in ("gradients", "none"))
    assert rmse(linked.u, flow.u) < rmse(apart.u, flow.u) / 1.3


@pytest.mark.parametrize("size", [(48,), (8, 9, 10)])
def test_one_and_three_axes_with_a_zero_boundary(size):
    truth = random_field(4, 0.25, size=size)
    truth = (truth * np.sin(np.pi * truth.x)).rename("u")
    result = fill(truth.where(np.random.default_rng(0).random(size) < 0.3), zero_boundary="x")
    assert rmse(result.u, truth) < 0.2 * truth.std()
    assert abs(result.u[..., [0, -1]]).max() < 1e-6
    assert pf.plot(result).axes[0].get_xlabel()


def test_validate_scores_the_gaps_own_shape(tmp_path, capsys):
    table = pf.validate(CLOUDY, **QUICK_PRIOR).set_index("method")
    assert set(table.holdout) == {"clouds"}
    assert table.rmse.idxmin() == "reconstruction"
    assert 0.8 < table.coverage["reconstruction"] <= 1

    # With its noise overstated, it loses to interpolation.
    SENSORS.to_netcdf(path := tmp_path / "in.nc")
    assert main(["validate", f"--data={path}", "--holdout=frames", "--noise=30", "--epochs=1"]) == 0
    assert "linear in time wins" in capsys.readouterr().out


def test_plain_interpolation_is_exact_on_a_plane():
    points = np.moveaxis(np.indices((6, 7)), 0, -1)
    times, plane = np.array([0.0, 1, 4]), points @ [2.0, -1.0]
    hole = np.pad(np.ones((2, 3), bool), 2)
    np.testing.assert_allclose(
        interpolation.in_space(np.where(hole, np.nan, plane), points, hole), plane[hole], atol=1e-12
    )
    series = np.array([[[1, np.nan, 9], [np.nan, 5, np.nan], [np.nan] * 3]])
    np.testing.assert_array_equal(
        interpolation.in_time(series, times), [[[1, 3, 9], [5, 5, 5], [np.nan] * 3]]
    )
    np.testing.assert_array_equal(
        interpolation.climatology(series.swapaxes(0, 1))[:, 0, 0], [5, 5, 5]
    )


def test_a_mask_that_is_made_from_the_field_leaves_it_a_field():
    sea = TRUTH[0].x.broadcast_like(TRUTH[0]).rename(TRUTH.name) > 0.1
    assert fill(SENSORS, mask=sea, uncertainty=False).u.notnull().mean() == sea.mean()


def test_a_mask_that_is_sliced_from_a_steady_variable_is_no_field():
    data = xr.Dataset({"u": SENSORS, "sea": (TRUTH.x > 0.1).broadcast_like(TRUTH).astype(float)})
    assert list(fill(data, mask=data.sea.isel(time=0), uncertainty=False)) == ["u"]


def test_training_refuses_a_forcing_with_gaps():
    with pytest.raises(pf.InputError, match="gaps inside the domain"):
        pf.train(TRUTH, equation="heat", forcing=CLOUDY[0])
