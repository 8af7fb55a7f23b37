"""The default method as users call it."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import physftm_jax as pf
from helpers import QUICK_PRIOR, random_field, rmse, thin, waves
from physftm_jax.cli.main import main


@pytest.fixture(scope="module")
def learned():
    return pf.train(waves(120), **QUICK_PRIOR)


@pytest.fixture(scope="module")
def filled(learned, gappy):
    return pf.reconstruct(gappy, learned, samples=3)


def test_training_beats_the_paper_and_keeps_the_land(filled, rebuilt, truth):
    for name in ("temp", "speed"):
        assert rmse(filled[name], truth[name]) < rmse(rebuilt[name], truth[name]) / 2
        for layer in ("", "_std", "_samples"):
            assert (filled[name + layer].isnull() == truth[name].isnull()).all()


def test_the_result_describes_itself(filled, gappy, truth):
    assert filled.temp.ancillary_variables == "temp_std temp_flag temp_samples"
    assert filled.temp_std.units == "K"
    meanings = np.array(filled.temp_flag.flag_meanings.split())[filled.temp_flag]
    np.testing.assert_array_equal(meanings == "observed", gappy.temp.notnull())
    np.testing.assert_array_equal(meanings == "outside_domain", truth.temp.isnull())
    assert filled.temp_samples.dims == ("sample", *gappy.temp.dims)
    assert rmse(filled.temp_samples, filled.temp) == pytest.approx(rmse(filled.temp_std, 0), 0.02)


def test_samples_are_independent(learned, gappy):
    """The mean of 16 then errs by a quarter of the bars. One pair can be alike by chance."""
    filled = pf.reconstruct(gappy, learned, samples=16)
    assert rmse(filled.temp_samples.mean("sample"), filled.temp) < 0.5 * rmse(filled.temp_std, 0)


def test_a_saved_model_gives_the_same_file_from_the_command_line(
    learned, gappy, filled, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    pf.save(learned, "model")
    gappy.to_netcdf("in.nc")
    assert (
        main(["reconstruct", "--data=in.nc", "--model=model", "--out=out.nc", "--samples=3"]) == 0
    )
    written = xr.load_dataset("out.nc")
    xr.testing.assert_identical(written.drop_attrs(deep=False), filled.drop_attrs(deep=False))
    assert main(["plot", "--data=out.nc", "--observations=in.nc", "--out=out.png"]) == 0
    titles = [panel.get_title() for panel in pf.plot(filled, variables="temp").axes]
    assert titles[:3] == ["Observations", "Reconstruction", "Standard error"]


def test_other_places_and_times_and_kept_observations(learned, gappy, filled):
    times = np.append(gappy.time[:3], gappy.time[-1].values + np.timedelta64(2, "D"))
    lon = np.sort(np.append(gappy.lon[::2], np.float64(2.1)))
    grid = xr.Dataset(coords={"time": times, "lon": lon})
    result = pf.reconstruct(gappy, learned, grid=grid, keep_observed=True)
    ours, given, whole = xr.align(result, gappy, filled)
    xr.testing.assert_equal(ours.temp.where(given.temp.notnull()), given.temp)
    assert rmse(ours.temp, whole.temp) < 2e-3
    between = result.temp.sel(lon=2.1)[:3] - filled.temp[:3].interp(lon=2.1)
    assert abs(between).max() < 0.03
    assert set(np.unique(result.temp_flag[-1])) == {2, 3}
    assert result.temp_std[-1].mean() > 2 * result.temp_std[0].mean()


def test_a_model_of_clean_fields_finds_the_noise_of_new_sensors(learned, truth):
    noise = np.random.default_rng(0).normal(0, 0.1, truth.temp.shape)
    result = pf.reconstruct(thin(truth.assign(temp=truth.temp + noise.astype("f4"))), learned)
    assert result.temp_std.noise_std == pytest.approx(0.1, rel=0.25)
    assert rmse(result.temp, truth.temp) < 0.07


def test_a_model_refuses_what_it_cannot_honour(learned, gappy):
    with pytest.raises(pf.InputError, match="times are plain numbers and the model's are dates"):
        pf.reconstruct(gappy.assign_coords(time=np.arange(19)), learned)
    with pytest.raises(pf.InputError, match="give --time_scale to `train`"):
        pf.reconstruct(gappy, learned, time_scale=3)
    with pytest.raises(pf.InputError, match="needs the name temp_std"):
        pf.reconstruct(gappy.rename(speed="temp_std"), variables="temp,temp_std")


def test_placed_sensors_beat_random_ones_and_respect_the_mask(learned, truth, tmp_path):
    # Almost any 8 sensors rebuild these few waves to the noise, so layouts differ only with fewer.
    noisy = truth + 0.01 * np.random.default_rng(1).standard_normal(truth.temp.shape, "f4")

    def error(sensors):
        result = pf.reconstruct(noisy.where(sensors), learned, uncertainty=False)
        assert list(result) == ["temp", "speed"]
        return rmse(result.temp, truth.temp)

    placed = pf.place(learned, 4, out=tmp_path / "sensors.csv")
    assert (placed.variance_left.diff("sensor") < 0).all()
    sensors = ((truth.lat == placed.lat.variable) & (truth.lon == placed.lon.variable)).any(
        "sensor"
    )
    sea = 0 * truth.temp.isel(time=0, drop=True)
    orders = [sea + np.random.default_rng(seed).random(sea.shape) for seed in range(8)]
    drawn = [error(order <= np.sort(order, None)[3]) for order in orders]
    assert error(sensors) < 0.8 * np.sqrt(np.mean(np.square(drawn)))
    assert pd.read_csv(tmp_path / "sensors.csv").lon.tolist() == placed.lon.values.tolist()

    more = pf.place(learned, 5, data=truth.where(sensors), mask=truth.lon > 1)
    assert (more.lon > 1).all()
    assert more.variance_left[0] < placed.variance_left[-1]
    with pytest.raises(pf.InputError, match="free cells"):
        pf.place(learned, 1000)


@pytest.mark.slow
def test_sparse_training_fields_add_their_mean():
    relief = 2 * random_field(1, 0.06, seed=5)[0].drop_vars("time")
    field, random = random_field(60, 0.2, seed=6) + relief, np.random.default_rng(0)
    known = field[:52].where(random.random(field[:52].shape) < 0.3)
    gappy = field[52:].where(random.random(relief.shape) < 0.08)
    trained = pf.reconstruct(gappy, pf.train(known, **QUICK_PRIOR), uncertainty=False)
    alone = pf.reconstruct(gappy, uncertainty=False, **QUICK_PRIOR)
    assert rmse(trained.u, field[52:]) < rmse(alone.u, field[52:]) / 2


@pytest.mark.slow
def test_runs_that_share_their_course_bridge_a_long_gap():
    runs = pf.simulate("ac2d", trajectories=9, size=32, frames=16)
    model = pf.train(runs.isel(trajectory=slice(8)), periodic="x,y", patterns=0, **QUICK_PRIOR)
    truth = runs.u[8].drop_vars("trajectory", errors="ignore")
    kept = (truth.time < 0.6) | (truth.time > 1.5)
    result = pf.reconstruct(truth.where(kept), model, uncertainty=False).u
    assert rmse(result, truth) < rmse(truth.where(kept).interpolate_na("time"), truth) / 5
    far = pf.reconstruct(truth, model, grid=xr.Dataset(coords={"time": [1e5]}))
    assert far.u.std() < truth.std() / 10 < far.u_std.min()
