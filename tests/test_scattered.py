"""Observations anywhere in space and time, and answers anywhere."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import physftm_jax as pf
from helpers import random_waves, relative, rmse
from physftm_jax.basis.taps import lagrange
from physftm_jax.cli.main import main
from physftm_jax.inference.mesh import choose_frames, choose_nodes
from physftm_jax.inference.scatter import Scatter
from physftm_jax.inference.scatter_rows import condition_scatter, read_at
from physftm_jax.inference.scatter_spread import ScatterSpread

FIELD = random_waves([4, 0.25, 0.25])
START, DAYS, SENSORS = np.datetime64("2020-01-01", "ns"), np.arange(12.0), 24
LAT, LON = np.linspace(10, 11, 14), np.linspace(-0.5, 0.5, 17)
# One scale that is given compiles and solves fastest.
QUICK = {"epochs": 1, "length_scales": (0.25,)}


def dates(days):
    return START + np.round(days * 86400).astype("m8[s]")


def table(days, lat, lon):
    days, lat, lon = (each.ravel() for each in np.broadcast_arrays(days, lat, lon))
    return pd.DataFrame({"time": dates(days), "lat": lat, "lon": lon, "u": FIELD(days, lat, lon)})


def sensors(speed, jitter=0.0, seed=0):
    """Sensors that bounce around the box, each reporting once a day."""
    random = np.random.default_rng(seed)
    start, velocity = random.random((2, SENSORS, 1)), random.normal(size=(2, SENSORS, 1))
    days = DAYS + random.uniform(-jitter, jitter, (SENSORS, len(DAYS)))
    y, x = np.abs((start + speed * velocity * days + 1) % 2 - 1)
    return table(days, 10 + y, x - 0.5)


TRUTH = xr.DataArray(
    FIELD(DAYS[:, None, None], LAT[:, None], LON).astype("f4"),
    {
        "time": dates(DAYS),
        "latitude": ("latitude", LAT, {"units": "degrees_north"}),
        "longitude": ("longitude", LON, {"units": "degrees_east"}),
    },
    name="u",
).isel(latitude=slice(None, None, -1))
MOVING = sensors(0.1, 0.4)


@pytest.fixture(scope="module")
def mapped():
    return pf.reconstruct(MOVING, grid=TRUTH, samples=2, **QUICK)


@pytest.fixture(scope="module")
def prior():
    return pf.train(MOVING, **QUICK)


@pytest.mark.parametrize("periodic", [False, True])
def test_taps_converge_with_the_fourth_power_of_the_spacing(periodic):
    points, errors = np.random.default_rng(0).random(400), []
    for size in (20, 40):
        nodes = np.linspace(0, 1, size, endpoint=not periodic)[::-1] ** 1.1
        taps = lagrange(nodes, points, 4, periodic)
        guess = (taps.weights * np.sin(2 * np.pi * nodes)[taps.nodes]).sum(1)
        errors.append(relative(guess, np.sin(2 * np.pi * points)))
    assert np.log2(errors[0] / errors[1]) == pytest.approx(4, abs=0.5)


def test_the_posterior_and_its_variance_match_exact_kriging(prior):
    known = dataclasses.replace(prior.covariance, noise=np.float32([1e-3]))
    model, random = (
        dataclasses.replace(prior, covariance=known, time_step=1.0),
        np.random.default_rng(1),
    )
    points = random.random((388, 3)) * [1, 1, 12]
    points = np.r_[
        points[:288][np.argsort(points[:288, 2])], points[288:] * [1, 1, 0.9] + [0, 0, 0.5]
    ]
    values, errors = FIELD(*points[:288].T[::-1]), random.choice([0, 0.1], 288)

    lags = points[:, None] - points
    (smooth, rough), share, delay = known.paces[0], known.smooth[0], np.abs(lags[..., 2])
    matrix = known.links.item() ** 2 * np.exp(-0.5 * ((lags[..., :2] / known.lengths) ** 2).sum(-1))
    matrix *= share / (1 + (delay / smooth) ** 2) + (1 - share) * np.exp(-delay / rough)
    gain = np.linalg.solve(matrix[:288, :288] + np.diag(1e-3 + errors), matrix[:288, 288:]).T
    variance = matrix[0, 0] - (gain * matrix[288:, :288]).sum(1)

    scatter = Scatter(points[:288, :2], points[:288, 2], values[:, None], errors[:, None])
    frames = choose_frames(model, scatter.times)
    grid = pf.GridPrior(model, choose_nodes(model, len(frames)))
    posterior = condition_scatter(grid, scatter, frames)
    assert len(frames) < 288
    assert (
        relative(
            read_at(
                posterior.grid,
                posterior(posterior.times),
                posterior.times,
                points[288:, :2],
                points[288:, 2],
            ),
            gain @ values,
        )
        < 0.01
    )
    ratios = ScatterSpread(grid, scatter)(points[288:, :2], points[288:, 2])[:, 0] / variance
    assert ratios.min() > 0.99 and np.median(ratios) < 2.5


def test_moving_sensors_do_at_least_as_well_as_fixed_ones(mapped):
    fixed = pf.reconstruct(sensors(0), grid=TRUTH, uncertainty=False, **QUICK)
    assert rmse(mapped.u, TRUTH) <= rmse(fixed.u, TRUTH) < 0.5


def test_a_map_has_the_grid_s_coordinates_and_honest_bars(mapped):
    xr.testing.assert_identical(mapped.u.coords.to_dataset(), TRUTH.coords.to_dataset())
    assert 0.85 < (abs(mapped.u - TRUTH) < 1.96 * mapped.u_std).mean() < 0.995
    assert rmse(mapped.u_samples, mapped.u) == pytest.approx(rmse(mapped.u_std, 0), rel=0.05)
    assert set(np.unique(mapped.u_flag)) == {1, 2} and mapped.Conventions.startswith("CF-")


def test_rows_flips_and_units_do_not_change_a_scattered_answer(mapped):
    random = np.random.default_rng(2)
    scale, shift, delay = (
        10 ** random.uniform(-3, 3),
        random.normal(0, 300),
        np.timedelta64(777, "m"),
    )
    other = MOVING.sample(frac=1, random_state=random)[["u", "lon", "time", "lat"]]
    other = other.assign(u=scale * (other.u + shift), lon=other.lon % 360, time=other.time + delay)
    grid = TRUTH.transpose("longitude", "time", "latitude").sortby("latitude")
    again = pf.reconstruct(other, grid=grid.assign_coords(time=grid.time + delay), **QUICK)
    again = again.assign_coords(time=TRUTH.time)
    assert again.u.dims == grid.dims
    assert abs(again.u / scale - shift - mapped.u).max() < 0.01
    assert abs(again.u_std / scale - mapped.u_std).max() < 0.01

    grid = TRUTH.assign_coords(longitude=-TRUTH.longitude)
    mirrored = pf.reconstruct(MOVING.assign(lon=-MOVING.lon), grid=grid, uncertainty=False, **QUICK)
    np.testing.assert_allclose(mirrored.u, mapped.u, atol=0.01)


def test_new_sensors_avoid_the_listed_ones(prior):
    first = pf.place(prior, 1)
    second = pf.place(prior, 1, data=first.to_dataframe()[["lat", "lon"]])
    xr.testing.assert_allclose(second.lat[0], pf.place(prior, 2).lat[1])
    assert second.variance_left < first.variance_left


def test_a_table_of_points_is_answered_in_place_and_its_text_stays_text(prior, tmp_path, capsys):
    MOVING.to_csv(tmp_path / "in.csv")
    pf.save(prior, tmp_path / "model")
    wanted = table(np.array([3.3, 8, 5, 1]), np.array([10.5, 10.2, 10.7, 40]), 0.1)
    wanted.assign(site=["007", "=1+1", "Köln", "-"]).to_csv(tmp_path / "at.csv", index=False)
    flags = {"data": "in.csv", "grid": "at.csv", "model": "model", "out": "out.csv"}
    assert (
        main(["reconstruct", *(f"--{key}={tmp_path / name}" for key, name in flags.items())]) == 0
    )
    assert "Using 288 observations" in capsys.readouterr().out
    out = pd.read_csv(tmp_path / "out.csv", dtype={"site": str})
    assert (
        list(out.site) == ["007", "'=1+1", "Köln", "'-"] and out.time[0] == "2020-01-04T07:12:00Z"
    )
    np.testing.assert_allclose(out.u[:3], wanted.u[:3], atol=0.1)
    assert list(out.u_flag) == ["filled"] * 3 + ["outside_domain"] and np.isnan(out.u[3])


def test_a_resolution_gives_round_coordinates_and_a_mask_its_land(tmp_path):
    sea = TRUTH[0].drop_vars("time").longitude < 0.3
    options = {"resolution": "0.1,time=36h", "uncertainty": False, **QUICK}
    with pf.reconstruct(MOVING, mask=sea, out=tmp_path / "out.nc", **options) as out:
        assert list(out.lat) == [each / 10 for each in range(100, 111)]
        assert (out.time.diff("time") == np.timedelta64(36, "h")).all()
        assert (out.u.isnull() == (out.lon > 0.29)).all()
        days = (out.time - START) / np.timedelta64(1, "D")
        assert rmse(out.u, xr.apply_ufunc(FIELD, days, out.lat, out.lon)) < 0.35


def test_a_geometry_comes_back_with_its_gaps_filled(prior, tmp_path):
    whole = sensors(0).assign(station=np.repeat(np.arange(SENSORS), len(DAYS)))
    whole = whole.set_index(["station", "time"]).to_xarray()
    whole = whole.assign_coords(lat=whole.lat[:, 0].variable, lon=whole.lon[:, 0].variable)
    gappy = whole.where((whole.station + whole.time.dt.day) % 9 > 0).assign_attrs(
        featureType="timeSeries"
    )
    gappy.to_netcdf(tmp_path / "in.nc")
    options = {"keep_observed": True, "uncertainty": False, **QUICK}
    with pf.reconstruct(tmp_path / "in.nc", out=tmp_path / "out.nc", **options) as out:
        xr.testing.assert_equal(out.u.where(gappy.u.notnull()), gappy.u)
        assert out.featureType == "timeSeries" and abs(out.u - whole.u).max() < 0.2


def test_one_station_s_empty_rows_are_filled(tmp_path):
    rows = [f"2020-01-{day:02},{'' if day == 9 else np.sin(day / 4)}" for day in range(1, 21)]
    (tmp_path / "in.csv").write_text("\n".join(["Latitude: 54.2", "Longitude: 7", "date,u", *rows]))
    out = pf.reconstruct(tmp_path / "in.csv", uncertainty=False, **QUICK)
    np.testing.assert_allclose(out.u, np.sin(np.arange(1, 21) / 4), atol=0.02)


def test_several_tables_are_all_answered(prior):
    out = pf.reconstruct([MOVING[:100], MOVING[100:]], prior, uncertainty=False)
    np.testing.assert_array_equal(out.time, MOVING.time)
    np.testing.assert_allclose(out.u, MOVING.u, atol=0.1)


def test_points_fill_what_a_grid_misses_and_a_wrong_one_with_a_large_error_does_no_harm():
    corner = TRUTH.where((TRUTH.longitude < -0.3) & (TRUTH.latitude < 10.3)) + 273.15
    points = MOVING.assign(
        u=MOVING.u + 20 * (MOVING.index == 100), error=0.01 + 30 * (MOVING.index == 100)
    )
    options = {"uncertainty": False, **QUICK}
    both = pf.reconstruct([corner.assign_attrs(units="K"), points], units="u=degC", **options)
    assert both.u.units == "K" and rmse(both.u - 273.15, TRUTH) < 0.2


def test_a_curvilinear_grid_is_placed_by_its_longitudes_and_so_is_its_mask():
    j, i = np.indices((12, 12)) / 14
    mesh = {"lat": (("j", "i"), 10 + j + 0.2 * i), "lon": (("j", "i"), i - 0.2 * j - 0.35)}
    curved = xr.Dataset({"u": (("j", "i"), FIELD(0, mesh["lat"][1], mesh["lon"][1]))}, mesh)
    inner = TRUTH[0, 4:10, 5:11].drop_vars("time")
    out = pf.reconstruct(curved, grid=inner, mask=curved.lat < 10.5, uncertainty=False, **QUICK)
    assert rmse(out.u, inner) < 0.05
    assert out.u[0].isnull().all() and out.u[-1].notnull().all()


def test_validation_beats_the_plain_guesses():
    scores = pf.validate(MOVING, **QUICK).set_index("method").rmse
    assert scores["reconstruction"] < 0.5 * scores["nearest"] < scores["climatology"]


def test_a_table_on_the_grid_is_the_gridded_record_and_probes_may_lie_off_it(
    model, truth, gappy, rebuilt
):
    rows = gappy.to_dataframe().dropna().reset_index()
    xr.testing.assert_allclose(pf.reconstruct(rows, model, grid=truth), rebuilt, atol=2e-3)
    places = rows[["lat", "lon"]].drop_duplicates().query("lat < 13 and lon < 2") + 0.1
    probes = truth.interp({name: xr.Variable("probe", places[name]) for name in places}).dropna(
        "probe"
    )
    assert rmse(pf.reconstruct(probes, model, grid=truth).temp, truth.temp) < 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resolution": 1e-6}, r"needs about [\d,.]+ GB of memory"),
        ({"resolution": "lat=1e-9"}, "points along lat, and the limit"),
        ({"resolution": "time=6"}, "a duration"),
        ({"resolution": "depth=1"}, "use any of lat, lon, time"),
        ({"grid": TRUTH, "resolution": 1}, "Both --grid and --resolution"),
        ({"grid": TRUTH.expand_dims(depth=[1, 2])}, "depth matches no axis"),
        ({"grid": TRUTH, "equation": "heat", "coefficients": {"diffusivity": 1}}, "fixed places"),
        ({"grid": MOVING.assign(depth=MOVING.index)}, "--columns=depth=none"),
        ({"periodic": "lat"}, "where lat ends"),
        ({"positive": "v"}, "choose among u"),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_work(options, message):
    with pytest.raises(pf.InputError, match=message):
        pf.reconstruct(MOVING, **options)
