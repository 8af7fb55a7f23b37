"""Tables and CF geometries in every form read as the tidy table does."""

import numpy as np
import pytest
import xarray as xr

import physftm_jax as pf
from physftm_jax.io.options import ReadOptions
from physftm_jax.io.sources.datasets import open_dataset
from physftm_jax.io.sources.merging import merge_sources
from physftm_jax.io.sources.opening import open_source
from physftm_jax.io.sources.pairing import make_point_axes
from physftm_jax.io.units import get_conversion

TIDY = """time,lat,lon,sst
2021-03-04 06:00,44.5,-2.25,13.5
2021-03-04 06:00,45.125,3.5,0
2021-03-14 18:30,44.5,-2.25,-1.25
2021-03-14 18:30,45.125,3.5,
"""
TIMES = np.array(["2021-03-04T06:00", "2021-03-14T18:30"], "M8[ns]")
LAT, LON, SST = [44.5, 45.125], [-2.25, 3.5], np.array([[13.5, -1.25], [0, np.nan]])
EXPECTED_ROWS = [[0, 44.5, -2.25, 13.5], [0, 45.125, 3.5, 0], [909000, 44.5, -2.25, -1.25]]
STATION_POSITIONS = "Station,Latitude,Longitude\nKöln,44.5,-2.25\n007,45.125,3.5\n"


def read_sources(directory, *parts, variables=None, **options):
    """Return the observations of these texts, bytes or datasets."""
    paths = []
    for index, part in enumerate(parts):
        paths.append(directory / f"in{index}.{'nc' if isinstance(part, xr.Dataset) else 'csv'}")
        if isinstance(part, xr.Dataset):
            part.to_netcdf(paths[-1])
        else:
            paths[-1].write_bytes(part.encode() if isinstance(part, str) else part)
    if "stations" in options:
        (directory / "stations.csv").write_text(options["stations"], "utf-8")
        options["stations"] = directory / "stations.csv"
    sources = open_source(paths, read_options := ReadOptions(**options)).point_datasets
    return merge_sources(sources, make_point_axes(sources[0]), variables, None, read_options)


def get_sorted_rows(observations):
    table = np.c_[observations.rows.times, observations.rows.positions, observations.rows.values]
    return table[np.lexsort(table.T[::-1])]


def assert_tidy_rows(observations):
    np.testing.assert_allclose(get_sorted_rows(observations), EXPECTED_ROWS, atol=1e-9)
    assert observations.origin == TIMES[0]


def replace_times(first, second, title="time"):
    text = TIDY.replace("2021-03-04 06:00", first).replace("2021-03-14 18:30", second)
    return text.replace("time", title)


def append_column(title, *cells, text=TIDY):
    return "".join(
        f"{line},{cell}\n" for line, cell in zip(text.split("\n"), [title, *cells], strict=False)
    )


DECIMAL_COMMAS = TIDY.replace(",", ";").replace(".", ",")
WIDE = "time,Köln,007\n2021-03-04 06:00,13.5,0\n2021-03-14 18:30,-1.25,\n"
TABLES = {
    "tidy": TIDY,
    "ERDDAP": replace_times("2021-03-04T06:00:00Z", "2021-03-14T18:30:00Z").replace(
        "sst\n", "sst\nUTC,degrees_north,degrees_east,degree_C\n"
    ),
    "units in the header": TIDY.replace(
        "time,lat,lon,sst", "time (UTC),lat [°N],lon (°E),sst (°C)"
    ),
    "semicolons and decimal commas": DECIMAL_COMMAS,
    "quoted decimal commas": '"' + DECIMAL_COMMAS.replace(";", '","').replace("\n", '"\n"')[:-1],
    "a spreadsheet": ("Buoys, by time;;;\n;;;\n" + DECIMAL_COMMAS + ";;;\nTotal;179;2;12\n")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "UTF-16 with tabs": TIDY.replace(",", "\t").encode("utf-16"),
    "Windows text": TIDY.replace("sst", "sst (°C)").encode("cp1252"),
    "spaces": replace_times("2021-03-04T06:00", "2021-03-14T18:30")
    .replace(",\n", ",NaN\n")
    .replace(",", "   "),
    "letter case": TIDY.replace("time,lat,lon", "Date_Time, LATITUDE ,Long").replace("-1.", "−1."),
    "day first": replace_times("04/03/2021 06:00", "14/03/2021 18:30"),
    "month first": replace_times("3/4/21 6:00 AM", "3/14/21 6:30 PM"),
    "mixed spellings": replace_times("4 March 2021 6:00", "14.03.2021 18:30:00"),
    "compact": replace_times("202103040600", "202103141830"),
    "spreadsheet days": replace_times("44259.25", "44269.7708333333", "date"),
    "time zones": replace_times("2021-03-04 07:00 CET", "2021-03-14T13:30-05:00"),
    "a zone in the header": replace_times("2021-03-04 08:00", "2021-03-14 20:30", "time (UTC+2)"),
    "date and time": replace_times("2021-03-04,06:00", "2021-03-14,18:30", "date,time"),
    "parts": replace_times("2021,3,4,6,0", "2021,3,14,18,30", "Year,Month,Day,Hour,Minute"),
    "a day of the year": replace_times("21,63,600", "21,73,1830", "yr,doy,time"),
    "a named month": replace_times("2021,Mar,4,6", "2021,March,14,18.5", "year,mon,day,hr"),
    "dates under any name": replace_times("2021-03-04 06:00", "2021-03-14 18:30", "sampled_at"),
    "a column of zones": replace_times("2021-03-04 01:00,EST", "2021-03-14 11:30,PDT", "time,tz"),
    "a zone for the hours": replace_times(
        "04.03.2021,7:00", "14.03.2021,19:30", "date,time (hh:mm CET)"
    ),
    "hemispheres": TIDY.replace("lon", "lon,side")
    .replace("-2.25", "2.25,W")
    .replace("3.5,0", "3.5,E,0")
    .replace("3.5,\n", "3.5,E,\n"),
    "a title with a number": "Landfill 0, missing data: 0 rows\n" + TIDY,
    "stations named like comments": "".join(
        f"{a},{b}\n"
        for a, b in zip(["id", "#1", "SUM", "#1", "SUM"], TIDY.split("\n"), strict=False)
    ),
    "CF time units": replace_times("6", "258.5", "time (hours since 2021-03-04)"),
    "compass": TIDY.replace("44.5,-2.25", "44°30'N,2.25 W"),
    "a marker in the preamble": "# missing_value = -999\n" + TIDY.replace(",\n", ",-999.0\n"),
    "words for missing values": TIDY.replace(",\n", ",N/A\n") + "2021-03-15,,,7\n",
    "labels": append_column("buoy_id,note,lon360", *["17,calm,357.75"] * 4),
    "long": TIDY.replace("sst", "variable,value")
    .replace("25,1", "25,sst,1")
    .replace("25,-1", "25,SST,-1")
    .replace("3.5,0", "3.5,sst,0")
    .replace("3.5,\n", "3.5,sst,\n"),
    "a station a column": WIDE.replace("007\n", "007\nlat,44.5,45.125\nlon,-2.25,3.5\n"),
    "a date a column": "lat,lon,2021-03-04 06:00,2021-03-14 18:30\n"
    "44.5,-2.25,13.5,-1.25\n45.125,3.5,0,\n",
    "flags in words": append_column("sst_qc", "good", "ok", "good", "Bad", text=TIDY[:-1] + "9\n"),
}
WITH_OPTIONS = {
    "a declared marker": (TIDY.replace(",\n", ",-999\n"), {"missing": "-999"}),
    "other names": (TIDY.replace("time,lat,lon", "a,b,c"), {"columns": "time=a,lat=B,lon=c"}),
    "a zone": (
        replace_times("2021-03-04 01:00", "2021-03-14 14:30"),
        {"timezone": "America/New_York"},
    ),
    "an order": (replace_times("21/03/04 6:00", "21/03/14 18:30"), {"date_order": "ymd"}),
    "wide, with a table of stations": (WIDE, {"stations": STATION_POSITIONS}),
    "long, with a table of stations": (
        TIDY.replace("lat,lon", "site").replace("44.5,-2.25", "KÖLN").replace("45.125,3.5", "007"),
        {"stations": STATION_POSITIONS},
    ),
    "codes to keep": (
        append_column("qc", 1, 2, 1, 4, text=TIDY[:-1] + "9\n"),
        {"quality": "qc:1,2"},
    ),
}


@pytest.mark.parametrize("form", [*TABLES, *WITH_OPTIONS])
def test_a_table_reads_as_the_tidy_one(form, tmp_path):
    text, options = WITH_OPTIONS.get(form) or (TABLES[form], {})
    assert_tidy_rows(read_sources(tmp_path, text, **options))


def test_a_file_for_each_station_and_a_dataframe_read_as_the_tidy_table(tmp_path):
    first = (
        "Latitude: 44.5\nLongitude: 2.25 W\ntime,sst\n2021-03-04 6:00,13.5\n2021-03-14 18:30,-1.25"
    )
    assert_tidy_rows(
        read_sources(tmp_path, first, "lon,lat,SST,time\n3.5,45.125,0,2021-03-04 06:00")
    )
    frame = (
        STATIONS.to_dataframe()
        .tz_localize("UTC", level="time")
        .tz_convert("Asia/Tokyo", level="time")
    )
    sources = open_source(frame, ReadOptions()).point_datasets
    assert_tidy_rows(merge_sources(sources, make_point_axes(sources[0]), None, None, ReadOptions()))


def test_a_column_t_is_a_temperature_beside_a_time_and_z_is_a_value_alone(tmp_path):
    assert_tidy_rows(observations := read_sources(tmp_path, TIDY.replace("sst", "T")))
    assert list(observations.variables) == ["T"]
    assert get_sorted_rows(read_sources(tmp_path, "x,y,z\n1,2,3\n4,5,6\n")).tolist() == [
        [0, 2, 1, 3],
        [0, 5, 4, 6],
    ]


def test_dates_take_the_first_source_s_calendar_and_heights_its_sign(tmp_path):
    model = STATIONS.isel(time=[0]).expand_dims(depth=[5.0, 9]).convert_calendar("noleap")
    table = "time,z,lat,lon,sst\n2024-02-29,-7,44,0,1\n2024-03-04 06:00,-7,44,0,2\n"
    observations = read_sources(tmp_path, model, table)
    assert (
        get_sorted_rows(observations)[-1].tolist() == [3 * 365 * 86400, 7, 44, 0, 2]
        and observations.dropped.total() == 1
    )


def make_geometry(dims, station, time, sst, feature_type=None, **variables):
    """Return a CF geometry, with the stations and times at these indices."""
    coords = {
        "la": (dims[0], np.take(LAT, station), {"standard_name": "latitude"}),
        "lo": (dims[0], np.take(LON, station), {"units": "degrees_east"}),
        "time": (dims[1], TIMES[time]),
    }
    attrs = {"featureType": feature_type} if feature_type else {}
    return xr.Dataset({"sst": (dims[2], sst, {"units": "degC"}), **variables}, coords, attrs)


STATIONS = make_geometry(["s", "time", ("s", "time")], [0, 1], [0, 1], SST).rename(
    la="lat", lo="lon"
)
QARTOD = {"flag_values": [1, 2, 4], "flag_meanings": "PASS NOT_EVALUATED FAIL"}
GEOMETRIES = {
    "point": make_geometry(["obs"] * 3, [0, 0, 1], [1, 0, 0], [-1.25, 13.5, 0], "point"),
    "stations without a type": STATIONS,
    "stations with heights": STATIONS.assign(
        alt=("s", [3.0, 90], {"axis": "Z"}), name=("s", ["a", "b"], {"cf_role": "timeseries_id"})
    ).assign_attrs(featureType="timeSeries"),
    "contiguous": make_geometry(
        ["s", "obs", "obs"], [0, 1], [0, 1, 0], [13.5, -1.25, 0], "timeSeries",
        size=("s", [2, 1], {"sample_dimension": "obs"}),
    ),
    "indexed": make_geometry(
        ["s", "obs", "obs"], [0, 1], [0, 0, 1], [13.5, 0, -1.25], "timeSeries",
        owner=("obs", [0, 1, 0], {"instance_dimension": "s"}),
    ),
    "trajectories": make_geometry(
        [("trajectory", "obs")] * 3, [[0, 0], [1, 1]], np.array([[0, 1], [0, 1]]), SST, "trajectory"
    ),
    "flags": STATIONS.assign(
        sst=STATIONS.sst.fillna(30).assign_attrs(ancillary_variables="test"),
        test=(("s", "time"), [[1, 2], [1, 4]], QARTOD),
    ),
}  # fmt: skip


@pytest.mark.parametrize("form", GEOMETRIES)
def test_a_geometry_reads_as_the_tidy_table(form, tmp_path):
    assert_tidy_rows(read_sources(tmp_path, GEOMETRIES[form]))


def test_a_file_with_text_can_be_read_again_while_it_is_open(tmp_path):
    STATIONS.assign(name=("s", np.array(["a", "b"], object)), note="c").to_netcdf(
        tmp_path / "in.nc"
    )
    with xr.open_dataset(tmp_path / "in.nc") as open_handle:
        for _ in range(3):
            with open_dataset(tmp_path / "in.nc") as reopened:
                xr.testing.assert_identical(reopened, open_handle)


def test_profiles_have_a_vertical_axis_in_every_form(tmp_path):
    pressure = np.array([[5.0, 50], [7, 60]])
    casts = make_geometry(["cast", "cast", ("cast", "n")], [0, 1], [1, 0], SST + 1)
    casts["PRES"] = ("cast", "n"), pressure, {"units": "decibar", "axis": "Z"}
    ragged = make_geometry(["cast", "cast", "n"], [0, 1], [1, 0], (SST + 1).ravel(), "profile")
    ragged = ragged.assign(
        count=("cast", [2, 2], {"sample_dimension": "n"}), depth=("n", pressure.ravel())
    )
    table = casts.rename(la="lat", lo="lon").to_dataframe().to_csv(index=False)
    expected = [
        [0, 7, 45.125, 3.5, 1],
        [909000, 5, 44.5, -2.25, 14.5],
        [909000, 50, 44.5, -2.25, -0.25],
    ]
    for form in (casts, ragged, table):
        np.testing.assert_array_equal(get_sorted_rows(read_sources(tmp_path, form)), expected)


def test_sources_are_converted_to_the_first_one_s_units_with_their_errors(tmp_path):
    fahrenheit = "time,lat,lon,sst (°F),sst_error\n2021-03-14 18:30,44.5,-2.25,29.75,0.9\n"
    kelvin = (STATIONS.isel(time=[0]) + 273.15).assign_coords(time=TIMES[:1])
    kelvin.sst.attrs["units"] = "K"
    observations = read_sources(tmp_path, fahrenheit, kelvin)
    assert (
        observations.variables["sst"]["units"] == "°F" and "from K to °F" in observations.notes[0]
    )
    np.testing.assert_allclose(get_sorted_rows(observations)[:, -1], [56.3, 32, 29.75])
    np.testing.assert_allclose(
        read_sources(tmp_path, kelvin, fahrenheit).rows.errors[:, 0], [0, 0, 0.5**2]
    )
    assert get_conversion("u", "knots", "cm/s") == pytest.approx((51.4444, 0), 1e-5)
    assert get_conversion("p", "mbar", "Pa") == (100, 0)


def test_the_summary_gives_the_axes_the_units_and_the_dropped_counts(tmp_path):
    text = append_column("flag", "ok", "ok", "ok", "bad", "ok", text=TIDY[:-1] + "9\n,1,1,1\n")
    assert read_sources(tmp_path, text, units="sst=degC").describe() == (
        "Read sst [degC] at 2 places and 2 times: lat [degrees_north] 44.5 to 45.125; lon "
        "[degrees_east] -2.25 to 3.5; time 2021-03-04 06:00:00 UTC to 2021-03-14 18:30:00 UTC. "
        "Using 3 observations, and dropping 1 rejected by quality flags, 1 without a position or a "
        "time."
    )


KELVIN_STATIONS = STATIONS.assign(sst=(STATIONS.sst + 273.15).assign_attrs(units="K"))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([replace_times("04/03/2021", "05/03/2021")], "line 2: .*'04/03/2021'.* --date_order"),
        ([replace_times("2021-03-04 06:00+02:00", "2021-03-14 18:30")], "line 4: .* --timezone"),
        ([replace_times("2021-03-04 06:00 IST", "2021-03-14 18:30 IST")], "line 2: the time zone"),
        ([replace_times("2021-03-04", "2021-02-30")], "line 4: '2021-02-30' is no date"),
        ([replace_times("06:00", "18:30")], "line 2: '06:00' is no date"),
        ([TIDY.replace(",\n", ",-999\n")], "line 5: sst is -999.* --missing=-999"),
        ([TIDY.replace(",0\n", ",<0.1\n")], "line 3: sst is '<0.1'"),
        (['t,x,u\n0,1,"1,250"\n1,2,"2,500"\n'], "line 2: u is '1,250'.* --decimal"),
        ([TIDY.replace("13.5", "13,5")], "line 2: there are more cells"),
        ([TIDY.replace("44.5", "144.5")], "no latitude"),
        ([TIDY.replace("lat,lon", "a,b")], "--columns=lon=COLUMN"),
        ([TIDY.replace("lon", "sst")], "two columns called 'sst'"),
        ([append_column("sst_qc", 0, 1, 0, 1)], "sst_qc flags sst with 0, 1 .* --quality=sst_qc:"),
        ([append_column("error", 1, -1, 1, 1)], "error is negative"),
        ([KELVIN_STATIONS, TIDY], "has no units.* --units=sst="),
        ([KELVIN_STATIONS, TIDY.replace("sst", "sst (m)")], "comes in m and is needed in K"),
        ([KELVIN_STATIONS, TIDY.replace("sst", "temp")], "--columns=sst=COLUMN"),
        ([STATIONS, TIDY.replace("sst", "sst (K)")], "convert it yourself"),
        ([STATIONS, append_column("depth", 1, 2, 3, 4)], "depth varies.* --columns=depth=none"),
        ([STATIONS.expand_dims(member=2)], "Nothing places member"),
        ([TIDY, TIDY.replace("13.5", "586").replace("-1.25", "271")], "like °C and K"),
        ([append_column("note", '"calm', "", "", "")], "close any open quote"),
        ([replace_times("24/03/14", "24/03/15")], "--date_order"),
        ([TIDY.replace("time", "time (AEST)")], "--timezone"),
        (["Lat: 1\nLon: 2\nt,u\n0,1\nLat: 3\nLon: 4\nt,u\n0,2\n"], "several positions"),
        (["t x u v\n0 1 2 3\n0 2   3\n"], "line 3: a cell is missing"),
        ([b"\x89PNG\r\n\x1a\n\0\0\x01,\x02"], "neither netCDF nor a text table"),
        (["time,x,u\n"], "no rows"),
    ],
)
def test_ambiguous_tables_raise_in_one_line_with_the_remedy(parts, message, tmp_path):
    with pytest.raises(pf.InputError, match=message) as caught:
        read_sources(tmp_path, *parts)
    assert "\n" not in str(caught.value)
