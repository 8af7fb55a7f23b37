import dataclasses

import numpy as np
import pytest
import xarray as xr

import physftm_jax as pf
from helpers import QUICK, rmse, thin, waves
from physftm_jax.basis.layouts import Grid


def same(result, expected, tolerance=2e-3):
    for name in expected.data_vars:
        ours, theirs = xr.align(result[name], expected[name], join="exact")
        np.testing.assert_array_equal(ours.isnull().transpose(*theirs.dims), theirs.isnull())
        assert float(abs(ours - theirs).max()) < tolerance * float(theirs.std()) + 1e-4


def test_it_beats_climatology_and_keeps_land_names_and_coordinates(rebuilt, truth):
    climatology = waves(120).mean("time")
    for name in ("temp", "speed"):
        assert rmse(rebuilt[name], truth[name]) < 0.35 * rmse(climatology[name], truth[name])
        xr.testing.assert_identical(rebuilt[name].copy(data=truth[name].values), truth[name])
        np.testing.assert_array_equal(rebuilt[name].isnull(), truth[name].isnull())
        assert rebuilt[name].dtype == np.float32
    assert rebuilt.title == "waves"


def test_the_order_and_direction_of_axes_frames_and_variables_do_not_matter(model, gappy, rebuilt):
    order = {"lat": slice(None, None, -1), "time": np.random.default_rng(0).permutation(19)}
    untidy = (
        gappy[["speed", "temp"]].isel(order).transpose("lon", "time", "lat").expand_dims(depth=[5])
    )
    result = pf.reconstruct(untidy, model)
    assert result.temp.dims == ("depth", "lon", "time", "lat")
    same(result.squeeze("depth", drop=True), rebuilt.isel(order), 0.02)


def test_other_names_longitudes_and_calendars_give_the_same_field(model, gappy, rebuilt):
    names = {"lat": "latitude", "lon": "longitude", "time": "valid_time", "temp": "t2m"}
    other = gappy.convert_calendar("all_leap").assign_coords(lon=gappy.lon % 360).rename(names)
    other.speed.attrs = {"units": "m/s"}
    result = pf.reconstruct(other, model, variables="t2m,speed")
    np.testing.assert_allclose(result.t2m, rebuilt.temp, atol=0.02)


def test_a_grid_asks_for_other_places_and_times(model, gappy, rebuilt):
    half = np.timedelta64(12, "h")
    times = np.sort(np.concatenate([gappy.time[:6], gappy.time[:5] + half]))
    lon = np.linspace(-2, 2.5, 37)
    result = pf.reconstruct(gappy, model, grid=xr.Dataset(coords={"time": times, "lon": lon}))
    assert result.temp.shape == (11, 15, 37)
    np.testing.assert_allclose(result.temp[::2, :, ::2], rebuilt.temp[:6], atol=1e-3)
    between = rebuilt.temp[:6].interp(time=times, lon=lon)
    assert rmse(result.temp, between) < 0.05


def test_a_long_record_equals_one_solve_of_it_all(model):
    record = thin(waves(700, start=200))
    record["temp"][300:420] = record["speed"][300:420] = np.nan
    exact = dataclasses.replace(model.settings, inference_iterations=500, inference_tolerance=1e-6)
    model = dataclasses.replace(model, settings=exact)
    field = record.to_dataarray().transpose("lat", "lon", "variable", "time").values
    grid, days = [axis.unit for axis in model.axes], 86400.0 * np.arange(700)
    path = pf.infer(model, pf.on_grid(grid, pf.normalise(model.channels, field)), days)
    expected = pf.denormalise(model.channels, pf.observe(model.factors, Grid(grid), path(days)))
    result = pf.reconstruct(record, model).temp.transpose("lat", "lon", "time")
    assert np.nanmax(np.abs(result - expected[:, :, 0])) < 0.01


def test_single_frames_and_runs_are_solved_apart(model, gappy, rebuilt, truth):
    single = pf.reconstruct(gappy.isel(time=3), model)
    assert single.temp.dims == ("lat", "lon")
    assert rmse(single.temp, truth.temp[3]) < 0.3
    runs = xr.concat([thin(truth, seed=9), gappy], "trajectory")
    same(pf.reconstruct(runs, model).isel(trajectory=1), rebuilt)


def test_a_mask_replaces_the_models_land_and_drops_what_lies_outside(model, gappy):
    inside = (gappy.lon < 1.5).rename("sea")
    spoilt = gappy.where(inside, 1e6).assign(sea=inside.astype("i1"))
    result = pf.reconstruct(spoilt, model, mask="sea")
    np.testing.assert_array_equal(result.temp.notnull(), inside.broadcast_like(result.temp))
    assert float(result.temp.max()) < 290


@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int16", "scale_factor": 2e-4, "add_offset": 286.0, "_FillValue": -32767},
        {"_FillValue": -999.0, "zlib": True, "chunksizes": (19, 15, 19)},
    ],
)
def test_files_of_any_packing_join_and_stream_to_an_unpacked_file(
    model, gappy, rebuilt, tmp_path, encoding
):
    gappy.isel(time=slice(9, None)).to_netcdf(tmp_path / "a.nc")
    encoding = {
        key: (9, 15, 19) if key == "chunksizes" else value for key, value in encoding.items()
    }
    gappy.isel(time=slice(9)).to_netcdf(tmp_path / "b.nc", encoding={"temp": encoding})
    with pf.reconstruct(tmp_path / "?.nc", model, out=tmp_path / "out.nc") as result:
        same(result, rebuilt, 0.01)
        assert "scale_factor" not in result.temp.encoding
        assert result.temp.attrs == gappy.temp.attrs
        assert result.lat.values.tobytes() == gappy.lat.values.tobytes()


def test_invalid_values_are_gaps(model, gappy, rebuilt, tmp_path):
    filled = gappy.assign(
        temp=gappy.temp.fillna(9.969209968386869e36), speed=gappy.speed.fillna(-9)
    )
    filled.temp[1, 8, 8] = -np.inf
    filled.speed.attrs["valid_range"] = np.float32([-5, 5])
    filled.to_netcdf(tmp_path / "in.nc")
    same(pf.reconstruct(tmp_path / "in.nc", model), rebuilt)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.drop_vars("speed"), "no numeric variable 'speed'"),
        (lambda d: d.where(False), "temp has no observations"),
        (lambda d: d.assign(speed=d.speed.where(False)), "speed has no observations"),
        (lambda d: d.assign_coords(lat=d.lat + 2), "the model covers 10 to 13.5"),
        (lambda d: d.isel(lat=5), "The model has the axes lat, lon"),
        (
            lambda d: d.assign(temp=d.temp.assign_attrs(units="m")),
            "in m and the model's is in K",
        ),
        (lambda d: d.isel(time=[0, 2, 3]).assign_coords(time=d.time[[0, 2, 2]]), "comes twice"),
        (lambda d: d.isel(time=[]), "is empty"),
    ],
)
def test_data_that_do_not_fit_are_refused(model, gappy, change, message):
    with pytest.raises(pf.InputError, match=message):
        pf.reconstruct(change(gappy), model)


@pytest.mark.parametrize("dims", [("x",), ("z", "y", "x")])
def test_one_and_three_axes_at_any_scale(dims):
    grid = np.meshgrid(
        np.arange(60.0),
        *[np.linspace(0, 1, 30 if len(dims) == 1 else 7)] * len(dims),
        indexing="ij",
    )
    field = xr.DataArray(
        1e9 + 1e-3 * np.sin(3 * sum(grid[1:]) / len(dims) - 0.3 * grid[0]), dims=("time", *dims)
    )
    model = pf.train(field[:48], **QUICK | {"ranks": (5,) * len(dims), "sensor_ratio": 0.4})
    sensors = np.random.default_rng(0).random(field.shape[1:]) < 0.4
    result = pf.reconstruct(field[48:].where(sensors), model).field
    assert rmse(result, field[48:]) < 0.3 * float(field.std())


def test_a_zero_boundary_is_zero_and_whole_trajectories_keep_their_mean_core():
    runs = pf.simulate("heat3d", trajectories=5, size=8, frames=6)
    model = pf.train(
        runs.isel(trajectory=slice(4)), zero_boundary="x,y,z", **QUICK | {"ranks": (4, 4, 4)}
    )
    new = runs.isel(trajectory=4)
    result = pf.reconstruct(new.where(np.random.default_rng(0).random((8, 8, 8)) < 0.3), model).u
    assert float(abs(result.isel(y=[0, -1])).max()) < 1e-5
    assert rmse(result, new.u) < 0.6 * float(new.u.std())
    assert model.lines_up(new.time.values + 5) and not model.lines_up(2 * new.time.values)


def test_a_mask_and_a_grid_may_use_other_names_and_longitudes(model, gappy):
    grid = xr.Dataset(coords={"longitude": gappy.lon.values[8:] + 360, "latitude": [12.0]})
    mask = (gappy.lon < 1.4).rename(lon="longitude")
    result = pf.reconstruct(gappy, model, grid=grid, mask=mask).temp
    assert result.shape == (19, 1, 11)
    np.testing.assert_array_equal(result.notnull().all("time")[0], gappy.lon[8:] < 1.4)


@pytest.mark.parametrize(
    "coords",
    [
        {"lat": [11.0, 12], "band": [0.5, 1.5]},
        {"lat": ("station", [11.0, 12]), "lon": ("station", [1.0, 2])},
        {"lat": [11.0, 12], "depth": [500]},
        {"lon": (("y", "x"), np.ones((2, 2)))},
        {},
    ],
)
def test_a_grid_that_cannot_be_honoured_is_refused(model, gappy, coords):
    with pytest.raises(pf.InputError, match=r"The grid's|needs a grid to answer on"):
        pf.reconstruct(gappy.expand_dims(depth=[0]), model, grid=xr.Dataset(coords=coords))


def test_stored_times_and_static_positions_are_copied(model, gappy, tmp_path):
    hours = {"units": "hours since 1-1-1 00:00:0.0"}
    stored = gappy.assign_coords(time=("time", 17_700_000.1 + 24 * np.arange(19), hours))
    stored["nav_lon"] = (gappy.lon + 0 * gappy.lat).assign_attrs(units="degrees_east")
    stored.to_netcdf(tmp_path / "in.nc")
    pf.reconstruct(tmp_path / "in.nc", model, out=tmp_path / "out.nc").close()
    written = xr.load_dataset(tmp_path / "out.nc", decode_times=False)
    xr.testing.assert_identical(written.nav_lon, stored.nav_lon)
    xr.testing.assert_identical(written.time, stored.time)


def test_packed_data_read_alike_undecoded_after_where_and_frame_by_frame(
    model, gappy, rebuilt, tmp_path
):
    packing = {"dtype": "int16", "scale_factor": 2e-4, "add_offset": 286.0, "_FillValue": -32767}
    ranged = gappy.assign(temp=gappy.temp.assign_attrs(valid_range=np.int16([-30000, 30000])))
    ranged.to_netcdf(tmp_path / "in.nc", encoding={"temp": packing})
    for frame in range(19):
        ranged.isel(time=frame).to_netcdf(tmp_path / f"day{frame}.nc", encoding={"temp": packing})
    undecoded = xr.load_dataset(tmp_path / "in.nc", decode_cf=False)
    for data in (undecoded, xr.load_dataset(tmp_path / "in.nc").where(True), tmp_path / "day*.nc"):
        same(pf.reconstruct(data, model), rebuilt, 0.01)


def test_unwritten_unsigned_cells_are_gaps(model, gappy, rebuilt, tmp_path):
    counts = ((gappy.temp - 280) / 2e-4).round().fillna(65535).astype("u2")
    counts.attrs = {"scale_factor": 2e-4, "add_offset": 280.0}
    gappy.assign(temp=counts).to_netcdf(tmp_path / "in.nc")
    same(pf.reconstruct(tmp_path / "in.nc", model), rebuilt, 0.01)
