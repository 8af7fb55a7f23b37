"""Outputs hold their blocks in every format, with metadata that follows CF."""

import dataclasses
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import iris_sample_data
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from compliance_checker.cf.cf_base import CFBaseCheck
from compliance_checker.suite import CheckSuite

import physftm_jax as pf
from physftm_jax.io.formats import open_file
from physftm_jax.io.writers.base import OutputWriter
from physftm_jax.io.writers.chunks import choose_chunks
from physftm_jax.io.writers.output import CSV, NETCDF, ZARR, check_output_format, write_output
from physftm_jax.io.writers.references import remove_dangling_cell_methods
from physftm_jax.io.writers.schema import FLAG, SAMPLES, STD, OutputBlock, OutputVariable

IRIS = Path(iris_sample_data.path)
VALUES = np.random.default_rng(0).normal(size=(6, 4, 5)).astype("f4")
TIMES = pd.date_range("2021-03-01", periods=6)
STATIONS = pd.DataFrame({"station": [*"abc"], "lat": [10.5, 11, 12.5], "lon": [0.5, 3, 2]})
TABLE = STATIONS.merge(pd.DataFrame({"time": TIMES}), "cross").assign(
    **{"sst (deg C)": VALUES.ravel()[:18], "salinity (psu)": 35 + VALUES.ravel()[18:36]}
)


def make_grid():
    """Return a compliant dataset whose field refers to bounds, a cell measure and a CRS."""
    lat, lon = 10.0 + np.arange(4), np.arange(5.0)
    lat_attrs = {"standard_name": "latitude", "units": "degrees_north", "bounds": "lat_bounds"}
    coords = {
        "time": ("time", TIMES, {"standard_name": "time"}),
        "lat": ("lat", lat, lat_attrs | {"actual_range": lat[[0, -1]]}),
        "lon": ("lon", lon, {"standard_name": "longitude", "units": "degrees_east"}),
    }
    field_attrs = {
        "standard_name": "sea_surface_temperature",
        "units": "degC",
        "grid_mapping": "crs",
        "cell_measures": "area: cell_area",
        "cell_methods": "time: point area: mean",
    }
    variables = {
        "sst": (("time", "lat", "lon"), VALUES, field_attrs),
        "lat_bounds": (("lat", "side"), np.c_[lat - 0.5, lat + 0.5]),
        "cell_area": (
            ("lat", "lon"),
            np.ones((4, 5)),
            {"standard_name": "cell_area", "units": "m2"},
        ),
        "crs": ((), np.int32(0), {"grid_mapping_name": "latitude_longitude"}),
    }
    attrs = {
        "geospatial_lat_min": 9.5,
        "geospatial_lat_max": 13.5,
        "time_coverage_start": "2021-03-01T00:00:00Z",
        "time_coverage_end": "2021-03-07T00:00:00Z",
    }
    return xr.Dataset(variables, coords, attrs)


def make_ragged_stations():
    coords = {
        "name": ("station", [*"abc"], {"cf_role": "timeseries_id"}),
        "lat": ("station", STATIONS.lat, {"units": "degrees_north"}),
        "lon": ("station", STATIONS.lon, {"units": "degrees_east"}),
        "time": ("obs", TABLE.time),
    }
    variables = {
        "count": ("station", np.int32([6, 6, 6]), {"sample_dimension": "obs"}),
        "sst": ("obs", VALUES.ravel()[:18], {"units": "degC", "ancillary_variables": "sst_qc"}),
    }
    attrs = {"featureType": "timeSeries", "geospatial_lat_min": 10.5, "geospatial_lat_max": 12.5}
    return xr.Dataset(variables, coords, attrs)


def make_named_stations():
    """Return stations with a text index, and with attributes that CF forbids."""
    coords = {
        "time": TIMES,
        "station": ["Ålesund", "b", "c"],
        "lat": (
            "station",
            np.float32(STATIONS.lat),
            {"units": "degrees_north", "valid_min": -90.0},
        ),
        "lon": ("station", STATIONS.lon, {"units": "degrees_east"}),
    }
    sst = (("time", "station"), VALUES[:, 0, :3], {"units": "C", "sensor-type": "CTD"})
    return xr.Dataset({"sst": sst}, coords, {"subset:date": "2021-04-01"})


def make_radar_grid():
    coords = {
        name: (
            name,
            np.arange(size),
            {"standard_name": f"projection_{name}_coordinate", "units": "km"},
        )
        for name, size in (("y", 4.0), ("x", 5.0))
    }
    return xr.Dataset({"rain": (("time", "y", "x"), VALUES)}, coords | {"time": TIMES})


def make_analyses():
    """Return a grid with the time coordinates that cfgrib gives to analyses."""
    times = ("time", TIMES, {"standard_name": "forecast_reference_time"})
    valid_times = ("time", TIMES, {"standard_name": "time"})
    return make_grid().assign_coords(time=times, valid_time=valid_times)


class PlanningComplete(BaseException):
    """Carries the writer out of `reconstruct` before anything is solved."""


def plan_output(data, **options):
    def raise_writer(writer):
        raise PlanningComplete(writer)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(PlanningComplete) as caught:
        patch.setattr(OutputWriter, "nbytes", property(raise_writer))
        pf.reconstruct(data, **options)
    (writer,) = caught.value.args
    writer.record_history("test")
    return dataclasses.replace(writer, noise=dict.fromkeys(writer.fields, 0.1))


def generate_blocks(values=VALUES):
    """Yield blocks of two interleaved frames, with another multiple of `values` in each layer."""
    for indices in np.arange(6).reshape(2, 3).T:
        field = np.moveaxis(values[indices], 0, -1)[:, :, None]
        yield OutputBlock(0, indices, field)
        yield OutputBlock(0, indices, 2 * field, STD)
        yield OutputBlock(0, indices, (field > 0).astype("i1"), FLAG)
        for sample in range(2):
            yield OutputBlock(0, indices, (3 + sample) * field, SAMPLES, sample)


@pytest.fixture(scope="module")
def writer():
    return plan_output(make_grid(), samples=2)


@pytest.mark.parametrize("name", [None, "out.nc", "out.zarr", "out.v2"])
@pytest.mark.filterwarnings("error")
def test_every_format_holds_the_blocks(name, writer, tmp_path):
    results = [write_output(writer, generate_blocks(), name and tmp_path / name, xr.Dataset())]
    if name is not None:
        results.append((xr.open_zarr if "zarr" in name else xr.load_dataset)(tmp_path / name))
    for result in results:
        xr.testing.assert_equal(result[list(make_grid())], make_grid())
        np.testing.assert_array_equal(result.sst_std, 2 * VALUES)
        np.testing.assert_array_equal(result.sst_flag, (VALUES > 0).astype("i1"), strict=True)
        np.testing.assert_array_equal(result.sst_samples, [3 * VALUES, 4 * VALUES])
        assert result.sst_flag.flag_meanings == "observed filled extrapolated outside_domain"
        assert (result.sst_std.units, result.history) == ("degC", "test")


def test_zarr_is_written_as_blocks_arrive(writer, tmp_path):
    def generate_and_check_blocks():
        yield next(generate_blocks())
        written = xr.open_zarr(tmp_path / "out.zarr").sst.values
        np.testing.assert_array_equal(written[[0, 3]], VALUES[[0, 3]])
        assert np.isnan(written[[1, 2, 4, 5]]).all()

    writer.to_file(tmp_path / "out.zarr", generate_and_check_blocks(), xr.Dataset())


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((5, 9000, 32, 32), (1, 256, 32, 32)), ((5, 9000, 4096, 8192), (1, 1, 1024, 1024))],
)
def test_chunks_hold_one_to_four_megabytes(shape, expected):
    sizes = dict(zip(("sample", "time", "y", "x"), shape, strict=True))
    assert choose_chunks(OutputVariable(sizes, np.dtype("f4"), {}), ("time", "sample")) == expected


def test_netcdf_result_keeps_its_values_after_an_overwrite(writer, tmp_path):
    path = tmp_path / "out.nc"
    first = write_output(writer, generate_blocks(), path, xr.Dataset())
    second = write_output(writer, generate_blocks(-VALUES), path, xr.Dataset())
    np.testing.assert_array_equal(second.sst, -VALUES)
    path.unlink()
    np.testing.assert_array_equal(first.copy(deep=True).sst, VALUES)


def test_zarr_result_raises_after_an_overwrite(writer, tmp_path):
    path = tmp_path / "out.zarr"
    first = write_output(writer, generate_blocks(), path, xr.Dataset())
    second = write_output(writer, generate_blocks(-VALUES), path, xr.Dataset())
    np.testing.assert_array_equal(second.sst, -VALUES)
    with pytest.raises(pf.InputError, match="changed or deleted"):
        first.sst.load()
    shutil.rmtree(path)
    with pytest.raises(pf.InputError, match="changed or deleted"):
        second.sst_std.load()


def test_threads_can_read_while_netcdf_is_written(writer, tmp_path):
    make_grid().to_netcdf(tmp_path / "in.nc", encoding={"sst": {"zlib": True}})
    is_finished = threading.Event()

    def read_until_finished(dataset):
        while not is_finished.is_set():
            np.testing.assert_array_equal(dataset.sst, VALUES)

    with (
        xr.open_dataset(tmp_path / "in.nc", cache=False) as held,
        ThreadPoolExecutor(2) as executor,
    ):
        readers = [
            executor.submit(read_until_finished, d) for d in (held, open_file(tmp_path / "in.nc"))
        ]
        try:
            result = write_output(writer, generate_blocks(), tmp_path / "out.nc", xr.Dataset())
        finally:
            is_finished.set()
        for reader in readers:
            reader.result()
    np.testing.assert_array_equal(result.sst, VALUES)


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_interrupted_write_leaves_nothing_behind(name, writer, tmp_path):
    def generate_until_interrupt():
        yield next(generate_blocks())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_output(writer, generate_until_interrupt(), tmp_path / name, xr.Dataset())
    assert list(tmp_path.iterdir()) == []
    result = write_output(writer, generate_blocks(), tmp_path / name, xr.Dataset())
    np.testing.assert_array_equal(result.sst, VALUES)


def test_output_suffix_selects_the_format():
    for name in ("a.nc", "a.NC", "a.nc4", "a.cdf", "a", "run.v2", "sst_0.25", "a.nc.tmp"):
        assert check_output_format(name) == NETCDF
    assert (check_output_format("a.zarr/"), check_output_format("a.CSV")) == (ZARR, CSV)
    assert [check_output_format(n, (CSV, NETCDF)) for n in ("a", "a.nc4")] == [CSV, NETCDF]
    for name in ("a.grib", "a.TIF", "a.xlsx", "a.h5", "a.txt", "a.parquet", "a.csv.gz"):
        with pytest.raises(pf.InputError, match=r"end --out in \.nc or \.zarr or \.csv\.$"):
            check_output_format(name)
    with pytest.raises(pf.InputError, match=r"end --out in \.csv or \.nc\.$"):
        check_output_format("a.zarr", (CSV, NETCDF))


def list_cf_violations(path):
    """Return the errors and warnings of the checker for the CF version that `path` declares."""
    suite = CheckSuite()
    suite.load_all_available_checkers()
    with netCDF4.Dataset(path) as file, pytest.MonkeyPatch.context() as patch:
        # Use the packaged standard names: the checker would download the file's version of them.
        patch.setattr(CFBaseCheck, "_find_cf_standard_name_table", lambda *_: False)
        name = file.Conventions.replace("CF-", "cf:")
        # This check raises on any point or ragged file, and no output has a domain variable.
        skipped = ["check_domain_variables"]
        results, exceptions = suite.run_all(file, [name], skip_checks=skipped)[name]
    assert not exceptions and len(results) > 15
    failures = [result for result in results if result.value[0] < result.value[1]]
    return [message for failure in failures if failure.weight > 1 for message in failure.msgs]


LAYOUTS = {
    "input grid": (make_grid(), {"samples": 1}),
    "resolution": (make_grid(), {"resolution": "0.5,time=6h"}),
    "grid": (make_grid(), {"grid": xr.Dataset(coords={"lat": [10.2, 11.7], "lon": [1.5, 2.1]})}),
    "grid at stations": (make_grid(), {"grid": STATIONS, "samples": 1}),
    "grid at unnamed points": (make_grid(), {"grid": STATIONS[["lat", "lon"]]}),
    "table": (TABLE, {}),
    "table on a grid": (TABLE, {"resolution": 0.5}),
    "profiles on a grid": (TABLE.assign(depth=[*range(18)]), {"resolution": 1, "units": "depth=m"}),
    "ragged stations": (make_ragged_stations(), {}),
    "ragged stations on a grid": (make_ragged_stations(), {"resolution": 0.5}),
    "named stations": (make_named_stations(), {}),
    "radar": (make_radar_grid(), {"resolution": 2}),
    "analyses": (make_analyses(), {"resolution": 0.5}),
    "analyses at other times": (make_analyses(), {"resolution": "time=12h"}),
    "projected file": (IRIS / "toa_brightness_stereographic.nc", {"resolution": 50000}),
    "curvilinear file": (IRIS / "orca2_votemper.nc", {"resolution": 5}),
    "file with time bounds": (IRIS / "ostia_monthly.nc", {"resolution": "5,time=30d"}),
    "GRIB": (IRIS / "polar_stereo.grib2", {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_output_passes_the_compliance_checker(layout, tmp_path):
    data, options = LAYOUTS[layout]
    plan_output(data, **options).to_file(tmp_path / "out.nc", [], xr.Dataset())
    assert list_cf_violations(tmp_path / "out.nc") == []


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_station_file_keeps_its_names_and_respells_misread_units(name, tmp_path):
    plan_output(make_named_stations()).to_file(tmp_path / name, [], xr.Dataset())
    for result in (xr.load_dataset(tmp_path / name), open_file(tmp_path / name)):
        assert result.sel(station="Ålesund").lat == 10.5
        assert (result.sst.units, result.sst.original_units) == ("degC", "C")
        assert result.subset_date == "2021-04-01"


def test_input_grid_keeps_its_references_and_extents():
    expected = make_grid()
    result = plan_output(expected, uncertainty=False).in_memory([])
    xr.testing.assert_identical(
        result.drop_vars("sst"), expected.drop_vars("sst").assign_attrs(result.attrs)
    )
    assert result.sst.attrs == expected.sst.attrs


def test_resampled_result_has_no_stale_metadata():
    result = plan_output(make_grid(), resolution=0.5).in_memory([])
    assert set(result.data_vars) == {"sst", "sst_std", "sst_flag", "crs"}
    assert "cell_measures" not in result.sst.attrs and result.sst_std.grid_mapping == "crs"
    assert result.lat.attrs == {"standard_name": "latitude", "units": "degrees_north"}
    assert "geospatial_lat_min" not in result.attrs and "time_coverage_start" in result.attrs

    at_stations = plan_output(make_grid(), grid=STATIONS).in_memory([])
    assert not at_stations.sst.attrs.keys() & {"cell_measures", "grid_mapping"}
    from_stations = plan_output(make_ragged_stations(), resolution=0.5).in_memory([])
    assert not from_stations.attrs.keys() & {"featureType", "geospatial_lat_min"}
    cropped = plan_output(make_grid().isel(time=slice(3))).in_memory([])
    assert "geospatial_lat_min" in cropped.attrs and "time_coverage_end" not in cropped.attrs


def test_formula_terms_are_complete_or_absent():
    result = plan_output(IRIS / "hybrid_height.nc").in_memory([])
    assert {"sigma", "surface_altitude"} <= set(result.level_height.formula_terms.split()) & set(
        result.variables
    )
    resampled = plan_output(IRIS / "hybrid_height.nc", resolution=0.01).in_memory([])
    assert (
        "surface_altitude" not in resampled and "formula_terms" not in resampled.level_height.attrs
    )


def test_cell_methods_of_absent_coordinates_are_removed():
    attrs = {"cell_methods": "lat: lon: mean (interval: 1 km) time: mean over years depth: point"}
    remove_dangling_cell_methods(attrs, {"time"})
    assert attrs == {"cell_methods": "time: mean over years"}


def test_flag_values_of_a_field_are_not_copied(tmp_path):
    dataset = make_grid()
    dataset.sst.attrs |= {"flag_values": [251, 254], "flag_meanings": "pole_hole land"}
    ice_writer = plan_output(dataset, variables="sst", samples=2)
    result = write_output(ice_writer, generate_blocks(), tmp_path / "out.csv", xr.Dataset())
    assert not result.sst.attrs.keys() & {"flag_values", "flag_meanings"}
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").sst[:120], VALUES.ravel(), 1e-6)


@pytest.mark.parametrize("name", [None, "out.nc", "out.zarr"])
def test_stored_variables_replace_unchanged_coordinates(name, tmp_path):
    dataset = make_grid().drop_vars("lat_bounds")
    radians = xr.Variable("lon", np.radians(dataset.lon.values), {"units": "radians"})
    text = xr.Variable("time", TIMES.strftime("%Y-%m-%d").to_numpy(str))
    dataset.lon.encoding["stored_variable"], dataset.time.encoding["stored_variable"] = (
        radians,
        text,
    )
    path = name and tmp_path / name
    result = write_output(plan_output(dataset, samples=2), generate_blocks(), path, xr.Dataset())
    xr.testing.assert_identical(result.lon.variable.to_base_variable(), radians)
    np.testing.assert_array_equal(result.time, text)
    np.testing.assert_array_equal(result.sst, VALUES)

    resampled = plan_output(dataset, resolution="lon=2").in_memory([])
    np.testing.assert_array_equal(resampled.lon, [0, 2, 4])
    np.testing.assert_array_equal(resampled.time, TIMES)


@pytest.mark.parametrize("name", ["out.nc", "out.zarr"])
def test_attributes_of_any_type_can_be_written(name, tmp_path):
    attrs = {"nested": {"a": 1}, "valid": True, "empty": None, "names": ["a", "b"], "size": (1, 2)}
    odd_writer = plan_output(make_grid().assign_attrs(attrs), samples=2)
    result = write_output(odd_writer, generate_blocks(), tmp_path / name, xr.Dataset())
    assert (result.nested, result.valid, result.names) == ('{"a": 1}', "true", ["a", "b"])


def test_zarr_round_trip(model, gappy, rebuilt, tmp_path):
    gappy.to_zarr(tmp_path / "in.zarr", zarr_format=2)
    pf.reconstruct(tmp_path / "in.zarr", model, out=tmp_path / "out.zarr")
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "out.zarr"), rebuilt)


def test_zarr_path_with_a_double_colon_is_no_url(writer, tmp_path):
    for name in ("sst", "sst::v2"):
        (tmp_path / name).mkdir()
    (tmp_path / "sst/raw.txt").touch()
    result = write_output(writer, generate_blocks(), tmp_path / "sst::v2/out.zarr", xr.Dataset())
    simulation = pf.simulate(
        "ac2d", trajectories=1, size=8, frames=2, out=tmp_path / "sst::v2/runs.zarr"
    )
    assert list((tmp_path / "sst").iterdir()) == [tmp_path / "sst/raw.txt"]
    for index, dataset in enumerate((result, simulation)):
        dataset.to_zarr(tmp_path / f"{index}.zarr", consolidated=False)
        xr.testing.assert_equal(
            xr.open_zarr(tmp_path / f"{index}.zarr", consolidated=False), dataset
        )


def test_backslash_is_refused_for_arrays_and_accepted_for_a_model(tmp_path):
    directory = tmp_path / "a\\b"
    directory.mkdir()
    for name in ("out.nc", "out.zarr"):
        with pytest.raises(pf.InputError, match="backslash"):
            check_output_format(directory / name)
    model = pf.load(Path(__file__).parent / "released_models/format_1/sphere")
    pf.save(model, directory / "model")
    assert type(pf.load(directory / "model")) is type(model)
