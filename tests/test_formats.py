"""netCDF, Zarr, GRIB and GeoTIFF files open lazily with the values that were written."""

import os
import pickle
import re
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import eccodes
import netCDF4
import numpy as np
import pytest
import rasterio.shutil
import xarray as xr
from rasterio.transform import Affine

from physftm_jax import InputError
from physftm_jax.io.formats import (
    find_files,
    is_dataset_path,
    list_input_files,
    open_file,
    open_files,
)
from physftm_jax.io.outputs import reserve_output
from readers import read_grid

VALUES = np.random.default_rng(0).integers(-400, 400, (6, 7, 9)) / 4
NORTH, EAST = {"units": "degrees_north"}, {"units": "degrees_east"}
CLASSIC_FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]


def make_dataset(values=VALUES):
    times, lat, lon = map(np.arange, values.shape)
    coords = {
        "time": ("time", times / 2, {"units": "days since 2021-03-01"}),
        "lat": ("lat", lat / 4, NORTH),
        "lon": ("lon", lon / 4, EAST),
    }
    return xr.Dataset({"sst": (("time", "lat", "lon"), values, {"units": "degC"})}, coords)


def run_script(script, *arguments):
    """Run `script` in a process of its own, so that a crash or a deadlock fails only this test."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("file_format", [*CLASSIC_FORMATS, "NETCDF4"])
@pytest.mark.parametrize("record_variable_count", [0, 1, 2])
def test_netcdf_opens_only_if_complete(file_format, record_variable_count, tmp_path):
    path, values = tmp_path / "in.nc", np.arange(1, 46, dtype="i1").reshape(3, 3, 5)
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        file.history = "x" * 3001
        for dim, size in {"time": None if record_variable_count else 3, "y": 3, "x": 5}.items():
            file.createDimension(dim, size)
        file.createVariable("x", "f8", ("x",)).units = "m"
        for name in "uv"[: record_variable_count or 2]:
            file.createVariable(name, "i1", ("time", "y", "x"))[:] = values
    np.testing.assert_array_equal(open_file(path).u, values)

    content = path.read_bytes()
    data_end = len(content) if file_format == "NETCDF4" else content.rindex(bytes([44, 45])) + 2
    for size in (data_end - 1, data_end - 20, 1500, 6, 0):
        path.write_bytes(content[:size])
        reason = "truncated" if file_format in CLASSIC_FORMATS and size else ""
        with pytest.raises(InputError, match=rf"in\.nc cannot be read \({reason}"):
            open_file(path)


@pytest.mark.parametrize("file_format", CLASSIC_FORMATS[1:])
def test_truncation_is_detected_beyond_four_gigabytes(file_format, tmp_path):
    path = tmp_path / "sparse.nc"
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        file.set_fill_off()
        file.createDimension("x", 2**15 + 1)
        file.createVariable("u", "f4", ("x",))
        file.createDimension("y", 2**15)
        file.createVariable("v", "f4", ("y", "x"))[-1, -1] = 7
    assert open_file(path).v[-1, -1] == 7
    os.truncate(path, path.stat().st_size - 4)
    with pytest.raises(InputError, match="truncated"):
        open_file(path)


def test_netcdf_is_not_copied_into_memory(tmp_path):
    make_dataset(np.ones((40, 100, 100))).assign(label="text").to_netcdf(tmp_path / "in.nc")
    open_file(tmp_path / "in.nc")
    tracemalloc.start()
    frame_sum = open_file(tmp_path / "in.nc").sst[3].sum()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert frame_sum == 10_000 and peak < (tmp_path / "in.nc").stat().st_size / 4


@pytest.mark.parametrize("encoding", [{}, {"zlib": True, "chunksizes": (4, 3, 9)}])
def test_lazy_indexing_matches_numpy(encoding, tmp_path):
    make_dataset().to_netcdf(tmp_path / "in.nc", encoding={"sst": encoding})
    lazy, expected = open_file(tmp_path / "in.nc").sst, make_dataset().sst
    for key in [2, ([5, 0, 0], 3), (slice(None, None, -2), [1, 6], -1), slice(0), (1, 2, 3), ...]:
        xr.testing.assert_identical(lazy[key], expected[key])


def test_text_variables_do_not_crash_while_the_caller_has_the_file_open(tmp_path):
    dataset = make_dataset().assign(name=("time", np.array([*"abcdef"], object)), note="c")
    dataset.to_netcdf(tmp_path / "in.nc")
    script = """
import sys, pathlib, xarray as xr
from physftm_jax.io.formats import open_file
path = pathlib.Path(sys.argv[1])
early = open_file(path)
with xr.open_dataset(path, decode_times=False) as held:
    for _ in range(5):
        with open_file(path) as again:
            xr.testing.assert_identical(again, held)
    xr.testing.assert_identical(xr.load_dataset(path, decode_times=False), open_file(path))
xr.testing.assert_identical(early, xr.load_dataset(path, decode_times=False))
print("".join(early.name.values))
"""
    assert run_script(script, tmp_path / "in.nc") == "abcdef\n"


def test_interrupts_leave_no_lock_held(tmp_path):
    make_dataset().to_netcdf(tmp_path / "in.nc")
    script = """
import pathlib, signal, sys, xarray as xr
from physftm_jax.io.formats import open_file
path = pathlib.Path(sys.argv[1])
open_file(path).load()
signal.signal(signal.SIGALRM, signal.default_int_handler)
for attempt in range(100):
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-4 * (attempt + 1), 0.05)
        while True:
            open_file(path).load()
    except KeyboardInterrupt:
        signal.setitimer(signal.ITIMER_REAL, 0)
print(xr.load_dataset(path).sst.size, open_file(path).sst.values.size)
"""
    assert run_script(script, tmp_path / "in.nc").split() == [str(VALUES.size)] * 2


def write_dataset(dataset, path):
    if path.suffix == ".zarr":
        dataset.to_zarr(path, mode="w", consolidated=False)
    else:
        dataset.to_netcdf(path)


@pytest.mark.parametrize("name", ["in.nc", "in.zarr"])
def test_open_dataset_can_be_pickled_and_read_in_threads(name, tmp_path):
    write_dataset(make_dataset(), tmp_path / name)
    dataset = pickle.loads(pickle.dumps(open_file(tmp_path / name)))
    with ThreadPoolExecutor(4) as executor:
        frames = list(executor.map(lambda index: dataset.sst[index % 6].values, range(24)))
    np.testing.assert_array_equal(frames, np.tile(VALUES, (4, 1, 1)))


@pytest.mark.parametrize("name", ["in.nc", "in.zarr"])
def test_open_file_can_be_rewritten_and_then_raises(name, tmp_path):
    write_dataset(make_dataset(), tmp_path / name)
    dataset = open_file(tmp_path / name)
    np.testing.assert_array_equal(dataset.sst, VALUES)
    write_dataset(make_dataset(-VALUES), tmp_path / name)
    with pytest.raises(InputError, match="changed or deleted after it was opened; open it again"):
        dataset.sst.load()
    np.testing.assert_array_equal(open_file(tmp_path / name).sst, -VALUES)


@pytest.mark.parametrize("name", ["swath.nc", "swath.zarr"])
def test_fields_in_groups_are_read(name, tmp_path):
    dims = ("number_of_lines", "pixels_per_line")
    lat, lon = np.indices(VALUES.shape[1:]) / 4
    attrs = {"coordinates": "/navigation_data/longitude /navigation_data/latitude"}
    groups = {
        "/": xr.Dataset(attrs={"title": "Level 2"}),
        "geophysical_data": xr.Dataset({"sst": (dims, VALUES[0], attrs)}),
        "navigation_data": xr.Dataset(
            {"latitude": (dims, lat, NORTH), "longitude": (dims, lon, EAST)}
        ),
        "scan_line_attributes": xr.Dataset({"slat": (dims[0], lat[:, 0], NORTH)}),
    }
    write_dataset(xr.DataTree.from_dict(groups), tmp_path / name)
    dataset = open_file(tmp_path / name)
    np.testing.assert_array_equal(dataset.sst, VALUES[0])
    np.testing.assert_array_equal(dataset.sst.longitude, lon)
    assert dataset.title == "Level 2" and "slat" not in dataset


def test_conflicting_groups_raise_with_a_working_remedy(tmp_path):
    groups = {"day": make_dataset(), "night": make_dataset(-VALUES)}
    xr.DataTree.from_dict(groups).to_netcdf(tmp_path / "in.nc")
    with pytest.raises(InputError, match=r"define sst differently.*group='/night'"):
        open_file(tmp_path / "in.nc")
    with xr.open_dataset(tmp_path / "in.nc", group="/night") as night:
        night.to_netcdf(tmp_path / "night.nc")
    np.testing.assert_array_equal(open_file(tmp_path / "night.nc").sst, -VALUES)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("consolidated", [False, True])
@pytest.mark.filterwarnings("error", "ignore:Consolidated metadata is currently not part")
def test_zarr_stores_open_by_glob(version, consolidated, tmp_path):
    expected = make_dataset(np.where(VALUES > 90, np.nan, VALUES))
    path = tmp_path / "day_1"
    packing = {"dtype": "i2", "scale_factor": 0.25, "_FillValue": -999}
    expected.to_zarr(
        path, zarr_format=version, consolidated=consolidated, encoding={"sst": packing}
    )
    (tmp_path / "day_notes").mkdir()
    assert find_files(tmp_path / "day_*") == [path] and is_dataset_path(path)
    xr.testing.assert_identical(open_file(path), expected)
    assert set(list_input_files(open_file(path).sst)) == {path}


def write_grib(path, *messages, edition=2):
    """Write one message for each mapping of GRIB keys. Message i holds `VALUES[i]`."""
    grid = {
        "Ni": 9,
        "Nj": 7,
        "latitudeOfFirstGridPointInDegrees": 56,
        "latitudeOfLastGridPointInDegrees": 50,
        "longitudeOfFirstGridPointInDegrees": 0,
        "longitudeOfLastGridPointInDegrees": 8,
        "iDirectionIncrementInDegrees": 1,
        "jDirectionIncrementInDegrees": 1,
        "dataDate": 20210301,
        "dataTime": 0,
        "bitsPerValue": 16,
        "bitmapPresent": 1,
    }
    with path.open("wb") as stream:
        for keys, values in zip(messages, VALUES, strict=False):
            handle = eccodes.codes_grib_new_from_samples(f"regular_ll_sfc_grib{edition}")
            for key, value in (grid | keys).items():
                eccodes.codes_set(handle, key, value)
            eccodes.codes_set_values(handle, np.where(values > 90, 9999, values).ravel())
            eccodes.codes_write(handle, stream)
            eccodes.codes_release(handle)
    return path


GRIB_VALUES = np.where(VALUES > 90, np.nan, VALUES)
MARCH_FIRST = np.datetime64("2021-03-01", "s").astype(int)


@pytest.mark.parametrize("edition", [1, 2])
@pytest.mark.filterwarnings("error")
def test_grib_opens_without_an_index_file(edition, tmp_path):
    messages = [{"shortName": "2t", "dataTime": 600 * index} for index in range(3)]
    path = write_grib(tmp_path / "download", *messages, edition=edition)
    dataset = pickle.loads(pickle.dumps(open_file(path)))
    np.testing.assert_array_equal(dataset.t2m, GRIB_VALUES[:3])
    np.testing.assert_array_equal(dataset.valid_time, MARCH_FIRST + 21600 * np.arange(3))
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.filterwarnings("error")
def test_grib_keeps_variables_on_different_levels(tmp_path):
    isobaric = {"typeOfLevel": "isobaricInhPa"}
    path = write_grib(
        tmp_path / "in.grib2",
        {"shortName": "2t"},
        {"shortName": "10u"},
        {"shortName": "t", "typeOfLevel": "surface"},
        {"shortName": "t", **isobaric, "level": 850},
        {"shortName": "t", **isobaric, "level": 500},
        {"shortName": "q", **isobaric, "level": 700},
    )
    dataset = open_file(path)
    indices = {"t2m": 0, "u10": 1, "t_surface": 2, "t_isobaricInhPa": [3, 4], "q": 5}
    assert set(dataset.data_vars) == set(indices)
    for name, index in indices.items():
        np.testing.assert_array_equal(dataset[name], GRIB_VALUES[index])
    assert dataset.u10.GRIB_heightAboveGround == 10


def test_grib_variables_on_different_steps_share_valid_times(tmp_path):
    analyses = [{"shortName": "2t", "dataTime": 100 * hour} for hour in (0, 1, 2)]
    forecasts = [{"shortName": "10u", "step": hour} for hour in (1, 2, 3)]
    dataset = open_file(write_grib(tmp_path / "in.grib", *analyses, *forecasts))
    np.testing.assert_array_equal(dataset.time, MARCH_FIRST + 3600 * np.arange(4))
    np.testing.assert_array_equal(dataset.t2m[:3], GRIB_VALUES[:3])
    np.testing.assert_array_equal(dataset.u10[1:], GRIB_VALUES[3:])
    assert dataset.t2m[3].isnull().all() and dataset.u10[0].isnull().all()


def test_grib_that_would_lose_messages_raises(tmp_path):
    messages = [{"shortName": "2t", "generatingProcessIdentifier": number} for number in (1, 2)]
    with pytest.raises(InputError, match=r"different values .* messages 1 and 2"):
        open_file(write_grib(tmp_path / "in.grib", *messages))
    keys = {"generatingProcessIdentifier": 2}
    xr.open_dataset(tmp_path / "in.grib", filter_by_keys=keys).to_netcdf(tmp_path / "one.nc")
    np.testing.assert_array_equal(open_file(tmp_path / "one.nc").t2m, GRIB_VALUES[1])


def test_overlapping_grib_forecasts_beside_an_analysis_raise(tmp_path):
    forecasts = [{"shortName": "10u", "dataTime": t, "step": s} for t in (0, 600) for s in (0, 6)]
    path = write_grib(tmp_path / "in.grib", *forecasts, {"shortName": "2t"})
    with pytest.raises(InputError, match="overlapping forecasts"):
        open_file(path)
    xr.open_dataset(path, filter_by_keys={"shortName": "2t"}).to_netcdf(tmp_path / "one.nc")
    np.testing.assert_array_equal(open_file(tmp_path / "one.nc").t2m, GRIB_VALUES[4])


def test_truncated_grib_raises(tmp_path, caplog):
    path = write_grib(tmp_path / "in.grib", {"shortName": "2t"}, {"shortName": "10u"})
    os.truncate(path, path.stat().st_size - 30)
    with pytest.raises(InputError, match="valid GRIB file"):
        open_file(path)
    assert not caplog.records


@pytest.mark.parametrize(
    "grid",
    [
        {"longitudeOfFirstGridPointInDegrees": 20, "longitudeOfLastGridPointInDegrees": 28},
        {
            "jScansPositively": 1,
            "latitudeOfFirstGridPointInDegrees": 50,
            "latitudeOfLastGridPointInDegrees": 56,
        },
    ],
)
def test_grib_parameter_on_two_grids_raises_with_a_working_remedy(grid, tmp_path):
    path = write_grib(tmp_path / "in.grib", {}, {"dataTime": 600, **grid})
    with pytest.raises(InputError, match="different grids") as error:
        open_file(path)
    key, _, value = re.findall(r"'(\w+)'", str(error.value))
    xr.open_dataset(path, filter_by_keys={key: value}).to_netcdf(tmp_path / "one.nc")
    np.testing.assert_array_equal(open_file(tmp_path / "one.nc").t, GRIB_VALUES[1])


def test_repeated_grib_messages_must_be_copies(tmp_path):
    path = write_grib(tmp_path / "in.grib", {})
    path.write_bytes(2 * path.read_bytes())
    np.testing.assert_array_equal(open_file(path).t, GRIB_VALUES[0])
    with pytest.raises(InputError, match="different values"):
        open_file(write_grib(path, {}, {}, {"dataTime": 600, "step": 1}))


def write_geotiff(path, counts, crs="EPSG:4326", tags=None, **band_metadata):
    band_count, height, width = counts.shape
    transform = Affine(0.5, 0, 10, 0, -0.5, 50)
    options = {"crs": crs, "transform": transform, "dtype": counts.dtype, "nodata": -999}
    with rasterio.open(path, "w", "GTiff", width, height, band_count, **options) as file:
        file.write(counts)
        file.update_tags(**tags or {})
        for key, value in band_metadata.items():
            setattr(file, key, value)
    return path


COUNTS = np.where(VALUES > 90, -999, 4 * VALUES).astype("i2")


@pytest.mark.filterwarnings("error::UserWarning")
def test_geotiff_bands_are_masked_and_scaled_variables(tmp_path):
    path = write_geotiff(
        tmp_path / "in.tif",
        COUNTS[:2],
        tags={"DATETIME": "2021:03:01 06:00:00"},
        descriptions=["sea temperature", None],
        units=["degC", "m"],
        scales=[0.25, 0.5],
        offsets=[0, 3],
    )
    dataset = pickle.loads(pickle.dumps(open_file(path)))
    assert list(dataset.data_vars) == ["sea_temperature", "band_2"]
    np.testing.assert_array_equal(dataset.sea_temperature, GRIB_VALUES[0])
    np.testing.assert_array_equal(dataset.band_2, 2 * GRIB_VALUES[1] + 3)
    np.testing.assert_array_equal(dataset.x, 10.25 + np.arange(9) / 2)
    assert (dataset.x.standard_name, dataset.y.units) == ("longitude", "degrees_north")
    assert (dataset.sea_temperature.units, dataset.band_2.units) == ("degC", "m")
    assert xr.decode_cf(dataset).coords["time"] == np.datetime64("2021-03-01T06")


def test_projected_geotiff_with_dated_bands_is_a_time_series(tmp_path):
    dates = ["2021-03-01", "2021-03-02", "2021-03-05"]
    path = write_geotiff(tmp_path / "in.tiff", COUNTS[:3], "EPSG:32631", descriptions=dates)
    dataset = xr.decode_cf(open_file(path))
    np.testing.assert_array_equal(dataset.band_1, 4 * GRIB_VALUES[:3])
    np.testing.assert_array_equal(dataset.time, np.array(dates, "M8[ns]"))
    assert dataset.x.standard_name == "projection_x_coordinate"
    assert dataset[dataset.band_1.grid_mapping].grid_mapping_name == "transverse_mercator"


@pytest.mark.parametrize(
    ("name", "library", "extra"),
    [("in.grib", "cfgrib", "grib"), ("in.tif", "rioxarray", "geotiff")],
)
def test_missing_extra_is_named(name, library, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"physftm_jax.io.{extra}", raising=False)
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=rf"needs {library}; run pip install .*\[{extra}\]"):
        open_file(tmp_path / name)


def test_geotiff_tags_give_the_packing_but_not_the_write_time(tmp_path):
    tags = {"scale_factor": "0.25", "valid_range": "{0,200}"}
    tags["TIFFTAG_DATETIME"] = "2023:05:05 10:00:00"
    path = write_geotiff(tmp_path / "in.tif", COUNTS[:1], tags=tags)
    assert "time" not in open_file(path).variables
    expected = np.where((VALUES[0] >= 0) & (VALUES[0] <= 50), VALUES[0], np.nan)
    np.testing.assert_array_equal(np.sort(read_grid(path)[1], None), np.sort(expected, None))


def test_geotiff_files_in_different_projections_are_not_joined(tmp_path):
    paths = [
        write_geotiff(tmp_path / f"{day}.tif", COUNTS[:1], crs, {"date": f"2021-03-0{day}"})
        for day, crs in enumerate(["EPSG:32632", "EPSG:32632", "EPSG:32633"], 1)
    ]
    assert len(read_grid(paths[:2])[0].times) == 2
    with pytest.raises(InputError, match="different coordinate reference systems"):
        read_grid(paths)


def test_a_table_is_not_netcdf_by_the_start_of_its_suffix(tmp_path):
    (tmp_path / "obs.ncei").write_text("x,y,u\n1,2,3\n")
    assert not is_dataset_path(tmp_path / "obs.ncei")


@pytest.mark.parametrize("version", [2, 3])
def test_truncated_zarr_chunk_raises(version, tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 32, 32))
    make_dataset(values).to_zarr(tmp_path / "in", zarr_format=version, consolidated=False)
    chunk_path = tmp_path / "in/sst" / ("0.0.0" if version == 2 else "c/0/0/0")
    os.truncate(chunk_path, chunk_path.stat().st_size - 100)
    with pytest.raises(InputError, match="in cannot be read"):
        open_file(tmp_path / "in").sst.load()


def test_damaged_values_raise_with_the_file_name(tmp_path):
    values = np.random.default_rng(0).normal(size=(1, 200, 200))
    make_dataset(values).to_netcdf(tmp_path / "in.nc", encoding={"sst": {"zlib": True}})
    with (tmp_path / "in.nc").open("r+b") as stream:
        stream.seek(values.nbytes // 2)
        stream.write(bytes(4000))
    rasterio.shutil.copy(write_geotiff(tmp_path / "complete.tif", values), tmp_path / "in.tif")
    os.truncate(tmp_path / "in.tif", values.nbytes // 2)
    for name in ("in.nc", "in.tif"):
        dataset = open_file(tmp_path / name)
        with pytest.raises(InputError, match=f"{name} cannot be read"):
            dataset.load()


@pytest.mark.parametrize(
    "select_input",
    [
        lambda path: xr.open_zarr(path).sst,
        lambda path: xr.open_zarr(path).sst.load(),
        lambda path: xr.open_zarr(path) + 273.15,
        lambda path: xr.open_dataset(path).sst[1:],
    ],
)
def test_zarr_store_behind_an_xarray_input_is_not_replaced(select_input, tmp_path):
    make_dataset().to_zarr(tmp_path / "in.zarr", zarr_format=2)
    make_dataset().chunk(time=1).to_zarr(tmp_path / "out.zarr", zarr_format=2)
    inputs = list_input_files(select_input(tmp_path / "in.zarr"))
    with reserve_output(tmp_path / "out.zarr", True, inputs=inputs) as output_path:
        assert output_path == tmp_path / "out.zarr"
    with pytest.raises(InputError, match="input"):
        reserve_output(tmp_path / "in.zarr", True, inputs=inputs).__enter__()


def test_netcdf_is_read_under_a_directory_with_a_backslash(tmp_path):
    (tmp_path / "data").mkdir()
    make_dataset().to_netcdf(tmp_path / "data/in.nc")
    directory = (tmp_path / "data").rename(tmp_path / "a\\b")
    np.testing.assert_array_equal(open_file(directory / "in.nc").sst, VALUES)


@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [
        (
            "i2",
            {
                "_FillValue": np.int16(-32768),
                "scale_factor": np.float32(0.01),
                "add_offset": np.float32(5),
            },
        ),
        ("i1", {"_FillValue": np.int8(-1), "_Unsigned": "true", "scale_factor": 0.5}),
        ("u2", {"missing_value": np.uint16(65535)}),
    ],
)
def test_a_large_packed_variable_decodes_as_xarray_decodes_it(dtype, attrs, tmp_path):
    codes = np.random.default_rng(0).integers(0, 2**16, (8, 256, 256)).astype(dtype)
    xr.Dataset({"u": (("t", "y", "x"), codes, attrs)}).to_netcdf(path := tmp_path / "packed.nc")
    (dataset,), expected = open_files([path]), xr.load_dataset(path)
    xr.testing.assert_identical(dataset.u, expected.u)
    xr.testing.assert_identical(dataset.u[[5, 2], 3], expected.u[[5, 2], 3])
    assert dataset.u.dtype == expected.u.dtype and dataset.u.encoding["dtype"] == dtype
