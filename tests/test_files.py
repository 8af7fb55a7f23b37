"""Untidy files read as their tidy form does, and come back on their own coordinates."""

from collections import Counter

import netCDF4
import numpy as np
import pytest
import xarray as xr

import physftm_jax as pf
from physftm_jax.io import quality_control as flags
from physftm_jax.io.options import ReadOptions
from physftm_jax.io.sources.datasets import open_dataset
from physftm_jax.io.sources.gridded import open_gridded_source
from physftm_jax.io.sources.opening import open_output_grid
from physftm_jax.io.sources.static_fields import find_static_field, read_static_field
from physftm_jax.io.units import are_same_units
from physftm_jax.io.writers.gridded import plan_grid_output
from physftm_jax.io.writers.schema import OutputBlock

HOURS = np.array([0, 1, 2, 4, 7, 8])
LAT, LON = np.array([10, 10.5, 12, 15]), np.arange(-3, 4, 1.5)
VALUES = np.random.default_rng(0).integers(-400, 400, (6, 4, 5)) / 100
VALUES[0, 0, :2], VALUES[1, 2, 3], VALUES[3] = 0, np.nan, np.nan
NORTH, EAST = {"units": "degrees_north"}, {"units": "degrees_east"}
SPARSE = xr.DataArray(np.indices((4, 5)).sum(0) % 2 == 0, dims=("lat", "lon"))


def tidy(lon=LON):
    time = np.datetime64("2021-03-01", "ns") + HOURS * np.timedelta64(1, "h")
    coords = {"time": time, "lat": ("lat", LAT, NORTH), "lon": ("lon", lon, EAST)}
    return xr.Dataset({"sst": (("time", "lat", "lon"), VALUES.copy(), {"units": "degC"})}, coords)


def timed(times, units, **attrs):
    return tidy().assign_coords(time=("time", times, {"units": units, **attrs}))


def packed(dataset, scale, offset=0.0):
    dataset = dataset.copy()
    packing = {"scale_factor": scale, "add_offset": offset, "_FillValue": -32768}
    dataset.sst.encoding = {"dtype": "i2", **packing}
    return dataset


def write(folder, *parts):
    for number, part in enumerate(parts):
        part.to_netcdf(folder / f"in{number}.nc")
    return folder / "in*.nc"


def read(record):
    return record.read(0, np.arange(len(record.times)))


def check(data, lon=LON, times=3600 * HOURS, values=VALUES, name="sst", atol=1e-6):
    """The record, which must hold the tidy values at the tidy places and times."""
    record = open_gridded_source(open_dataset(data), name)
    turn = [[axis.direction for axis in record.axes].index(each) for each in "yx"]
    y, x = (np.array(record.axes[i].coordinates) for i in turn)
    field = read(record)[..., 0, :].transpose(2, *turn)[:, y.argsort()][..., x.argsort()]
    np.testing.assert_allclose(field, values, atol=atol)
    np.testing.assert_array_equal(record.times, times)
    np.testing.assert_array_equal(np.sort(y), LAT)
    np.testing.assert_array_equal(np.sort(x) - x.min(), lon - lon[0])
    assert (x.min() - lon[0]) % 360 == 0
    return record


def echo(data, out):
    """The output of a method that answers with the record's own values, as it is stored."""
    record = open_gridded_source(open_dataset(data))
    result = plan_grid_output(record, None)
    field = read(record)[..., np.searchsorted(record.times, result.times)]
    stored_times = open_output_grid(data, ReadOptions()).datasets.restore_stored_times()
    result.to_file(out, [OutputBlock(0, np.arange(len(result.times)), field)], stored_times)
    return xr.load_dataset(out, decode_times=False)


def on_a_mesh(dataset, turn=0.0):
    lat, lon = xr.broadcast(dataset.lat, dataset.lon)
    mesh = {
        "nav_lat": (("j", "i"), (lat + turn * lon).values, NORTH),
        "nav_lon": (("j", "i"), (lon - turn * lat).values, EAST),
    }
    return dataset.drop_vars(["lat", "lon"]).rename(lat="j", lon="i").assign_coords(mesh)


def with_frame_numbers(dataset):
    return dataset.assign_coords(centre=dataset.time.variable.to_base_variable(), time=[0] * 6)


FORMS = {
    "other names and order": tidy().rename(lat="a", lon="b", time="c").transpose("b", "c", "a"),
    "descending": tidy().isel({dim: slice(None, None, -1) for dim in ("time", "lat", "lon")}),
    "unsorted": tidy().isel(time=[3, 0, 5, 1, 4, 2], lat=[2, 0, 3, 1]),
    "one depth": tidy().expand_dims(depth=[0.5], axis=1),
    "0 to 360": tidy(LON % 360),
    "0 to 360, sorted": tidy(LON % 360).sortby("lon"),
    "0 to 360, falling": tidy(LON % 360).sortby("lon", ascending=False),
    "2-D coordinates": on_a_mesh(tidy()),
    "2-D variables": on_a_mesh(tidy(LON % 360)).reset_coords().assign_coords(i=np.arange(1, 6)),
    "1-D labels": tidy().swap_dims(lat="row", lon="column"),
    "dates beside frame numbers": with_frame_numbers(tidy()),
    "a repeated frame": tidy().isel(time=[0, 1, 1, 2, 3, 4, 1, 5, 0]),
    "360 days": timed(HOURS + 1430, "hours since 2001-01-01", calendar="360_day"),
    "no leap": timed(HOURS + 1410, "hours since 2000-01-01", calendar="noleap"),
    "year one": timed(HOURS + 17.7e6, "hours since 1-1-1 00:00:0.0", calendar="julian"),
    "float32 seconds": timed(np.float32(1614556800 + 3600 * HOURS), "seconds since 1970-01-01"),
    "float32 days": timed(np.float32(44254 + HOURS / 24), "days since 1900-01-01"),
    "packed": packed(tidy(), 0.01, 2.0),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_reads_as_the_tidy_one_and_comes_back_as_it_came(form, tmp_path):
    data = write(tmp_path, FORMS[form])
    check(data)
    given, out = (
        xr.load_dataset(tmp_path / "in0.nc", decode_times=False),
        echo(data, tmp_path / "o"),
    )
    xr.testing.assert_identical(
        out.drop_vars("sst"), given.drop_vars("sst").assign_attrs(out.attrs)
    )
    assert all(out[name].dtype == given[name].dtype for name in given.coords)
    assert (out.sst - given.sst).shape == given.sst.shape
    np.testing.assert_allclose(out.sst, given.sst, atol=1e-6)
    assert out.sst.units == "degC" and "scale_factor" not in out.sst.encoding


@pytest.mark.parametrize("order", [range(5), [3, 4, 0, 1, 2]])
def test_longitude_runs_on_across_the_date_line(order, tmp_path):
    data = write(tmp_path, tidy((LON + 360) % 360 - 180).isel(lon=list(order)))
    assert check(data, LON + 180).axes[1].boundary == "open"


@pytest.mark.parametrize(("start", "extra"), [(0, 1), (-180, 1), (36, 0)])
def test_a_full_circle_is_periodic_with_or_without_both_ends(start, extra, tmp_path):
    lon = start + 72.0 * np.arange(5 + extra)
    full = tidy().isel(lon=np.arange(len(lon)) % 5).assign_coords(lon=("lon", lon, EAST))
    gappy = full.copy(deep=True)
    gappy.sst[:2, :, :extra] = gappy.sst[2:, :, 5:] = np.nan
    data = write(tmp_path, gappy)
    axis = check(data, lon[:5]).axes[1]
    assert (axis.boundary, axis.extent) == ("periodic", 360)
    np.testing.assert_array_equal(echo(data, tmp_path / "o").sst, full.sst)


def test_a_scalar_time_is_one_frame_and_is_kept(tmp_path):
    data = write(tmp_path, tidy().isel(time=1))
    check(data, times=[0], values=VALUES[1:2])
    assert xr.decode_cf(echo(data, tmp_path / "o")).time == tidy().time[1]


@pytest.mark.parametrize("units", ["months since 1960-01-01", "years since 0000-01-01", "s"])
def test_times_that_are_no_dates_stay_numbers(units, tmp_path):
    given = timed(HOURS + 0.5, units).rename(time="T" if units == "s" else "step")
    data = write(tmp_path, given)
    record = check(data, times=HOURS)
    assert record.time_units == units.split()[0]
    xr.testing.assert_identical(echo(data, tmp_path / "o")[record.time_dim], given[record.time_dim])


def test_frames_at_one_time_fill_each_other(tmp_path):
    data = write(tmp_path, xr.concat([tidy().where(SPARSE), tidy().where(~SPARSE)], "time"))
    check(data)
    np.testing.assert_array_equal(echo(data, tmp_path / "o").sst, np.tile(VALUES, (2, 1, 1)))


def test_a_curved_grid_is_read_by_index_and_carried(tmp_path):
    given = on_a_mesh(tidy(), 0.1)
    data = write(tmp_path, given)
    assert open_gridded_source(open_dataset(data)).axes[0].coordinates == (0, 1, 2, 3)
    xr.testing.assert_identical(xr.decode_cf(echo(data, tmp_path / "o")).sst, given.sst)


@pytest.mark.parametrize(
    ("dtype", "gap", "attrs"),
    [
        ("i2", -999, {"_FillValue": np.int16(-999)}),
        ("i2", -999, {"missing_value": np.int16(-999)}),
        ("i2", 501, {"valid_range": np.int16([-500, 500])}),
        ("i2", -401, {"valid_min": np.int16(-400)}),
        ("i2", 900, {"valid_range": np.float32([-5, 5])}),
        ("i2", -32767, {}),
        ("i4", -2147483647, {}),
        ("f4", 9.969209968386869e36, {}),
        ("f4", 501, {"valid_max": np.float32(500)}),
        ("f4", 1e20, {"missing_value": 1e20}),
        ("f4", -999.9, {"missing_value": "-999.9"}),
        ("f4", -np.inf, {}),
    ],
)
@pytest.mark.parametrize("copies", [1, 2])
def test_marked_values_are_gaps_and_zero_is_data(dtype, gap, attrs, copies, tmp_path):
    for path in write(tmp_path, *[tidy().drop_vars("sst")] * copies).parent.iterdir():
        with netCDF4.Dataset(path, "a") as file:
            dims = ("time", "lat", "lon")
            sst = file.createVariable("sst", dtype, dims, fill_value=attrs.get("_FillValue"))
            sst[:] = np.where(np.isnan(VALUES), gap, np.round(100 * VALUES)).astype(dtype)
            others = {key: value for key, value in attrs.items() if key != "_FillValue"}
            sst.setncatts(others | {"scale_factor": np.float32(0.01)})
    check(tmp_path / "*.nc")


def test_unsigned_bytes_keep_their_upper_half(tmp_path):
    counts = np.arange(136, 256, dtype="u1").reshape(VALUES.shape)
    attrs = {"_Unsigned": "true", "valid_range": np.uint8([0, 250]).view("i1")}
    data = write(tmp_path, tidy().assign(sst=(tidy().sst.dims, counts.view("i1"), attrs)))
    check(data, values=np.where(counts > 250, np.nan, counts))


def spelt(dataset, units, key="units"):
    return dataset.assign(sst=dataset.sst.drop_attrs(deep=False).assign_attrs({key: units}))


def frames(*picks):
    return tidy().isel(time=list(picks))


SETS = {
    "interleaved": [packed(frames(5, 1, 3), 0.005, -1.0), frames(0, 2, 4)],
    "overlapping": [packed(frames(0, 1, 2, 3), 0.0007), packed(frames(2, 3, 4, 5), 0.0003, 1.0)],
    "two sensors": [tidy().where(SPARSE), tidy().where(~SPARSE)],
    "tiles": [frames(*t).isel(lat=y) for t in ([0, 2], [1, 3, 4, 5]) for y in ([0, 1], [2, 3])],
    "scalar times": [
        tidy().assign_coords(issued=tidy().time - np.timedelta64(1, "D")).isel(time=t)
        for t in (4, 0, 5, 2, 1, 3)
    ],
    "frames on a mesh": [on_a_mesh(tidy()).isel(time=t).reset_coords() for t in range(6)],
    "spellings": [frames(0, 1), spelt(frames(2, 3), "Celsius"), spelt(frames(4, 5), "degree_C")],
    "other origins": [
        timed(HOURS // 24, "days since 2021-03-01").isel(time=[0]),
        timed(HOURS + 24, "hours since 2021-02-28").isel(time=slice(1, None)),
    ],
    "with a static file": [frames(0, 1), frames(2, 3, 4, 5), xr.Dataset({"sea": SPARSE})],
}


@pytest.mark.parametrize("name", SETS)
def test_files_join_into_the_tidy_record(name, tmp_path):
    data = write(tmp_path, *SETS[name])
    check(data, atol=4e-4)
    out = xr.decode_cf(echo(data, tmp_path / "o"))
    np.testing.assert_array_equal(out.time, tidy().time)
    assert out.sst.units == "degC" and "scale_factor" not in out.sst.encoding


def test_files_split_by_variable_may_have_their_own_times(tmp_path):
    other = (-frames(0, 4)).rename(sst="skin")
    data = write(tmp_path, frames(1, 3, 5), other, frames(0, 2, 4))
    check(data)
    check(
        data, name="skin", values=np.where(np.isin(HOURS, (0, 7))[:, None, None], -VALUES, np.nan)
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_joined_files_keep_their_stored_times_and_bounds(dtype, tmp_path):
    times = (44254 + HOURS / 24).astype(dtype)
    whole = timed(times, "days since 1900-01-01", calendar="noleap", bounds="edges")
    whole["edges"] = ("time", "side"), np.c_[times, times + 1]
    data = write(tmp_path, whole.isel(time=[1, 3, 5]), whole.isel(time=[0, 2, 4]))
    out = echo(data, tmp_path / "o")
    np.testing.assert_allclose(
        open_gridded_source(open_dataset(data)).times, 3600 * HOURS, atol=1e-3
    )
    xr.testing.assert_identical(out.edges, whole.edges)
    assert out.time.dtype == dtype


@pytest.mark.filterwarnings("ignore:Unable to decode time axis")
def test_files_join_beyond_the_range_of_numpy_dates(tmp_path):
    whole = timed(HOURS * 36500, "days since 2000-01-01")
    data = write(tmp_path, whole.isel(time=[0, 1]), whole.isel(time=[2, 3, 4, 5]))
    check(data, times=HOURS * 36500 * 86400)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([timed([0, 1, 1, 2, 3, 4], "days since 2000-01-01")], "sst has two .* time is 2000-01-02"),
        ([timed(np.float32(1.6e9 + 30 * HOURS), "seconds since 1970-1-1")], "finer than float32"),
        ([tidy(90.0 * np.arange(5))], "sst has two different values where lon is 360"),
        ([tidy([0, 1, np.nan, 3, 4])], "coordinates of lon are missing"),
        (
            [tidy(), spelt(frames(2) + 0.01, "degC")],
            "sst has two different values where time is 2021-03-01T02",
        ),
        ([frames(0), spelt(frames(1), "m")], r"different units \(degC, m\)"),
        ([spelt(frames(0), "m", "Unit"), spelt(frames(1), "s", "Unit")], "different units"),
        ([timed(HOURS, f"months since {year}-01-01") for year in (1960, 1961)], "different units"),
        ([frames(0), frames(1).convert_calendar("noleap")], "different calendars"),
        ([frames(0), frames(1).rename(time="valid_time")], "time and valid_time"),
        ([frames(0), frames(1).assign_coords(lat=("lat", LAT + 0.1, NORTH))], "do not join"),
        ([frames(t).assign_coords(depth=t) for t in (0, 1)], "do not join"),
        ([tidy().where(s).expand_dims("trajectory") for s in (SPARSE, ~SPARSE)], "their runs"),
        ([frames(t).drop_vars("time") for t in (0, 1)], "no values for time"),
    ],
)
def test_ambiguous_files_are_refused_in_one_line(parts, message, tmp_path):
    with pytest.raises(pf.InputError, match=message) as caught:
        read(open_gridded_source(open_dataset(write(tmp_path, *parts))))
    assert "\n" not in str(caught.value)


def test_spellings_of_one_unit_agree_and_other_units_do_not():
    units = [
        ["degC", "Celsius", "degree_C", "degrees Celsius", "°C"],
        ["K", "kelvin", "degK"],
        ["m/s", "m s-1", "m s**-1", "m.s^-1", "meter second-1", "metres per second"],
        ["kg/m2/s", "kg m-2 s-1"],
        ["1e-3", "0.001", "PSU"],
        ["hPa", "millibar"],
        ["degrees_north", "degree_N", "degrees"],
        *([each] for each in ("degF", "cm/s", "m s-2", "m", "m s", "Pa", "1e-6", "degC/day")),
    ]
    labelled = [(each, number) for number, same in enumerate(units) for each in same]
    wrong = [(a, b) for a, i in labelled for b, j in labelled if are_same_units(a, b) != (i == j)]
    assert wrong == []


@pytest.mark.parametrize("form", ["0 to 360, sorted", "2-D coordinates", "2-D variables"])
def test_masks_and_grids_follow_the_axes(form, tmp_path):
    sea, given = VALUES[0] > 0, FORMS[form]
    dataset = open_dataset(write(tmp_path, given.assign(sea=(given.sst[0] > 0).drop_vars("time"))))
    record = open_gridded_source(dataset)
    names = [axis.name for axis in record.axes]
    for mask in ("sea", dataset.sea, tidy().sst[0] > 0):
        for holder in (dataset, plan_grid_output(record, None).space):
            np.testing.assert_array_equal(
                read_static_field(find_static_field(mask, dataset), holder, names), sea
            )
    space = plan_grid_output(record, dataset).space
    np.testing.assert_array_equal(
        read_static_field(find_static_field("sea", dataset), space, names), sea
    )
    space = plan_grid_output(record, xr.Dataset(coords={"longitude": LON[[1, 3]]})).space
    np.testing.assert_array_equal(
        read_static_field(find_static_field("sea", dataset), space, names), sea[:, [1, 3]]
    )


def test_an_untidy_file_is_rebuilt_as_the_tidy_one(model, gappy, rebuilt, tmp_path):
    def untidy(dataset):
        dataset = dataset.assign_coords(lon=dataset.lon.copy(data=dataset.lon % 360)).sortby("lon")
        return on_a_mesh(dataset.isel(time=[*range(19), 3]))

    given = untidy(gappy.assign(temp=gappy.temp.assign_attrs(units="kelvin")))
    with pf.reconstruct(write(tmp_path, given), model, out=tmp_path / "out.nc") as result:
        xr.testing.assert_identical(result.temp.copy(data=given.temp.values), given.temp)
        np.testing.assert_allclose(result.temp, untidy(rebuilt).temp, atol=2e-3)


BAD = np.isnan(VALUES)
GHRSST = "no_data bad_data worst_quality low_quality acceptable_quality best_quality"


@pytest.mark.parametrize(
    ("name", "codes", "attrs", "quality"),
    [
        ("quality_level", (5, 1), {"flag_values": [*range(6)], "flag_meanings": GHRSST}, None),
        (
            "quality_level",
            (5, 3),
            {"flag_values": [*range(6)], "flag_meanings": GHRSST},
            "quality_level:4,5",
        ),
        ("linked", (1, 5), {"flag_masks": [1, 2, 4], "flag_meanings": "day no_fail bad"}, None),
        ("SST_QC", (b"1", b"4"), {"conventions": "Argo reference table 2"}, None),
        ("sst_flag", (0, 7), {}, {"sst_flag": 0}),
    ],
)
@pytest.mark.parametrize("copies", [1, 2])
def test_flagged_values_are_gaps(name, codes, attrs, quality, copies, tmp_path):
    given = tidy().fillna(99).assign({name: (tidy().sst.dims, np.take(codes, BAD), attrs)})
    given.sst.attrs["ancillary_variables"] = "linked"
    parts = [given.isel(time=slice(first, None, copies)) for first in range(copies)]
    dataset, dropped = open_dataset(write(tmp_path, *parts)), Counter()
    field = open_gridded_source(dataset, quality=quality).read(0, np.arange(6), dropped)
    np.testing.assert_array_equal(field[..., 0, :].transpose(2, 0, 1), VALUES)
    assert +dropped == {"rejected by quality flags": BAD.sum()}
    assert not np.isnan(read(open_gridded_source(dataset, quality="none"))).any()


def test_unexplained_flags_count_in_every_frame_and_only_beside_values(monkeypatch):
    monkeypatch.setattr(flags, "_BLOCK_VALUE_COUNT", 40)
    given = tidy().assign(sst_qc=(tidy().sst.dims, 9 * BAD))
    check(given)
    given.sst_qc[-1, -1, -1] = 3
    with pytest.raises(pf.InputError, match="with 0, 3 and"):
        open_gridded_source(given)
