"""Providers' text formats, tables without a header, split timestamps and sentinel values."""

import gzip
import re

import numpy as np
import pandas as pd
import pytest

import physftm_jax as pf
from physftm_jax.io.cf.sentinels import find_sentinel
from physftm_jax.io.csv.raw_table import MAX_COLUMN_COUNT, MAX_VARIABLE_COUNT
from physftm_jax.io.csv.reader import open_table
from physftm_jax.io.options import ReadOptions


@pytest.fixture
def read_table(tmp_path):
    def read_table(text, file_name="table.txt", **options):
        content = text.encode()
        path = tmp_path / file_name
        path.write_bytes(gzip.compress(content) if file_name.endswith(".gz") else content)
        return open_table(path, ReadOptions(**options))

    return read_table


def assert_columns(dataset, **expected):
    assert set(dataset) == set(expected)
    for name, values in expected.items():
        assert "problem" not in dataset[name].attrs
        expected_values = np.array(values, dataset[name].dtype)
        np.testing.assert_array_equal(dataset[name], expected_values, name)


def get_remedy(message, flag):
    return re.search(rf"--{flag}=(\S+?)[.,;)]?( |$)", str(message))[1]


POSITION = "Latitude: 44.5\nLongitude: -124.5\n"
NDBC_HISTORICAL = """\
#YY  MM DD hh mm WDIR WSPD  WVHT   PRES  WTMP
#yr  mo dy hr mn degT m/s      m    hPa  degC
2021 06 17 00 10   99 99.0  1.25  999.0 999.0
2021 06 17 00 20  999  3.0 99.00 9999.0  15.5
"""
NDBC_REALTIME = re.sub(
    r"9999\.0|999\.0$|99\.00|(?<= )99\.0|999(?= )", "MM", NDBC_HISTORICAL, flags=re.M
)
NDBC_VALUES = {
    "time": ["2021-06-17T00:10", "2021-06-17T00:20"],
    "lat": [44.5] * 2,
    "lon": [-124.5] * 2,
    "WDIR": [99, np.nan],
    "WSPD": [np.nan, 3],
    "WVHT": [1.25, np.nan],
    "PRES": [999, np.nan],
    "WTMP": [np.nan, 15.5],
}


@pytest.mark.parametrize(
    "text",
    [
        NDBC_HISTORICAL,
        NDBC_REALTIME,
        re.sub("#yr.*\n", "", NDBC_HISTORICAL).replace("#YY ", "YYYY"),
        NDBC_HISTORICAL.replace("hh mm", "hhmm").replace("hr mn", "hrmn").replace("7 00 ", "7 00"),
        NDBC_HISTORICAL.replace("\n2021 06 17 00 20", f"\n{NDBC_HISTORICAL[:92]}2021 06 17 00 20"),
    ],
    ids=["historical", "realtime", "no units", "drifter", "concatenated"],
)
def test_ndbc_sentinels_apply_column_by_column(text, read_table):
    dataset = read_table(POSITION + text, timezone="Asia/Tokyo")
    assert_columns(dataset, **NDBC_VALUES)
    assert [dataset[name].units for name in ("WSPD", "PRES", "WTMP")] == ["m/s", "hPa", "degC"]


def test_old_ndbc_files_have_short_years_no_minutes_and_short_rows(read_table):
    text = "YY MM DD hh WD  BAR    TIDE\n99 12 31 23 099 0999.0\n00 01 01 00 999 9999.0 1.50\n"
    dataset = read_table(POSITION + text, missing="99").drop_vars(["lat", "lon", "WDIR"])
    times = ["1999-12-31T23", "2000-01-01T00"]
    assert_columns(dataset, time=times, PRES=[999, np.nan], TIDE=[np.nan, 1.5])


def test_ndbc_latest_observations_list_their_stations(read_table):
    text = (
        "#STN   LAT  LON  YYYY MM DD hh mm WSPD\n#text  deg  deg  yr mo day hr mn m/s\n"
        "13001 12.5 -23.0 2020 02 03 13 00 MM\nCLKN7 34.5 -79.0 2020 02 03 13 06 4.5\n"
    )
    assert_columns(
        read_table(text),
        time=["2020-02-03T13:00", "2020-02-03T13:06"],
        station=["13001", "CLKN7"],
        LAT=[12.5, 34.5],
        LON=[-23, -79],
        WSPD=[np.nan, 4.5],
    )


@pytest.mark.parametrize("file_name", ["46050h2021.txt.gz", "46050.txt", "buoy 46050.txt"])
def test_ndbc_file_takes_its_position_from_the_station_in_its_name(file_name, read_table):
    with pytest.raises(pf.InputError, match=r"--stations=FILE.* a row for .*46050"):
        read_table(NDBC_HISTORICAL, file_name)
    stations = pd.DataFrame({"station": [46029, 46050], "lat": [46, 44.5], "lon": [-124, -124.5]})
    assert_columns(read_table(NDBC_HISTORICAL, file_name, stations=stations), **NDBC_VALUES)
    with pytest.raises(pf.InputError, match="names no station"):
        read_table(NDBC_HISTORICAL, file_name, stations=stations[:1])


POINTS = "0.5 1 2.5 -1\n1.5 1 3.5 0\n0.5 2 4.5 1\n"
POINT_VALUES = {"x": [0.5, 1.5, 0.5], "y": [1, 1, 2], "u": [2.5, 3.5, 4.5], "v": [-1, 0, 1]}
VARIABLES = 'VARIABLES = "x mm", "y [mm]", "u m/s", "v (m/s)"\n'
TECPLOT_FILES = {
    "one line": 'TITLE="ZONE 1" ' + VARIABLES[:-1] + ', DATASETAUXDATA A="B" ZONE I=3, F=POINT\n'
    + POINTS.replace(" ", ", "),
    "many lines": '# Run 4\nTITLE = "a"\n' + VARIABLES.replace(", ", "\n")
    + 'ZONE T="I=9"\n I=3, J=1, K=1, ZONETYPE=Ordered\n DATAPACKING=POINT\n DT=(SINGLE SINGLE)\n'
    + POINTS.replace("2.5 ", "0.25D+01\n"),
    "no zone": VARIABLES + POINTS,
    "block": VARIABLES + "zone i=3 datapacking=block\n0.5 1.5 0.5 2*1\n2 2.5 3.5 4.5 -1\n0 1\n",
    "mesh": VARIABLES + "ZONE N=3, E=1, F=FEPOINT, ET=TRIANGLE\n" + POINTS + "1 2 3\n",
    "two blocks": VARIABLES + "ZONE I=2\n" + POINTS.replace("0\n", "0\nZONE I=1\n"),
}  # fmt: skip


@pytest.mark.parametrize("form", TECPLOT_FILES)
def test_tecplot_files_give_their_nodes_and_units(form, read_table):
    dataset = read_table(TECPLOT_FILES[form])
    assert_columns(dataset, **POINT_VALUES)
    assert [column.units for column in dataset.values()] == ["mm", "mm", "m/s", "m/s"]


def test_tecplot_zones_are_frames_and_may_share_variables(read_table):
    text = (
        'VARIABLES="X" "Y" "X Velocity" "T"\nZONE I=2 F=POINT SOLUTIONTIME=0.5\n0 1 2 3\n1 1 4 5\n'
        "ZONE I=2 F=POINT\nSOLUTIONTIME=1.5E0, VARSHARELIST=([1-2]=1)\n6 7\n8 9\n"
    )
    expected = {"X": [0, 1] * 2, "Y": [1] * 4, "X Velocity": [2, 4, 6, 8], "T": [3, 5, 7, 9]}
    assert_columns(read_table(text), time=[0.5, 0.5, 1.5, 1.5], **expected)


def test_invalid_piv_vectors_are_reconstructed_from_their_neighbours(tmp_path):
    x, y = (values.ravel() for values in np.meshgrid(np.arange(8.0), np.arange(6.0)))
    expected = 2 + np.sin(x / 4) * np.cos(y / 4)
    codes = np.ones(x.size)
    codes[[10, 27]] = -1, -3
    rows = np.column_stack([x, y, np.where(codes > 0, expected, 9.99e9), codes])
    header = 'TITLE="a" VARIABLES="X mm", "Y mm", "U m/s", "CHC", ZONE I=8, J=6, F=POINT'
    np.savetxt(tmp_path / "a.vec", rows, delimiter=", ", header=header, comments="")
    result = pf.reconstruct(tmp_path / "a.vec", uncertainty=False)
    np.testing.assert_allclose(result.U.values.ravel(), expected, atol=0.05)


HEADERLESS_FILES = {
    "spaces": POINTS,
    "commas": POINTS.replace(" ", ", "),
    "tabs and decimal commas": POINTS.replace(" ", "\t").replace(".", ","),
    "spaces and decimal commas": POINTS.replace(".", ","),
    "a comment": "# velocity at time 3\n" + POINTS,
    "a comment of four words": "# smoothed PIV vector field\n" + POINTS,
    "a comment with a comma": "# run 3, time 0.5 s\n" + POINTS.replace(" ", ","),
    "a title": "Sensor,A7\n" + POINTS.replace(" ", ","),
    "an empty first row": ";;;\n" + POINTS.replace(" ", ";"),
}


@pytest.mark.parametrize("form", HEADERLESS_FILES)
def test_a_table_without_a_header_needs_the_header_option(form, read_table):
    with pytest.raises(pf.InputError, match="no header for the 4 columns") as caught:
        read_table(HEADERLESS_FILES[form])
    header = get_remedy(caught.value, "header")
    assert_columns(read_table(HEADERLESS_FILES[form], header=header), **POINT_VALUES)
    with pytest.raises(pf.InputError, match="--header has 3 names"):
        read_table(HEADERLESS_FILES[form], header="x,y,u")


@pytest.mark.parametrize("first_row", ["buoy,1,2,3", "2021-03-04,1,2,T", "A,1,NaN,3", ",1,2,3"])
def test_a_first_row_with_text_is_not_a_header(first_row, read_table):
    text = f"{first_row}\n" * 3
    with pytest.raises(pf.InputError, match="--header"):
        read_table(text)
    assert read_table(text, header="id,x,y,u").sizes["row"] == 3


def test_the_header_option_replaces_only_a_header_without_coordinates(read_table):
    for header in ("a b c d\n", "x y u v\n", "# x [mm] y [mm] u [m/s] v [m/s]\n"):
        assert_columns(read_table(header + POINTS, header="x,y,u,v"), **POINT_VALUES)
    assert list(read_table("y x v u\n" + POINTS, header="x,y,u,v")) == list("yxvu")


def test_davis_exports_have_units_and_disabled_vectors(read_table):
    title = '#DaVis 8.1.6 2D-vector 32 2 1 "position" "mm" "position" "mm" "velocity" "m/s"\n'
    text = title + "0,5\t1\t0\t-0\n1,5\t1\t3,5\t0\n"
    with pytest.raises(pf.InputError, match="--header=x,y,u,v"):
        read_table(text)
    dataset = read_table(text, header="x,y,u,v")
    assert_columns(dataset, x=[0.5, 1.5], y=[1, 1], u=[np.nan, 3.5], v=[np.nan, 0])
    assert (dataset.x.units, dataset.v.units) == ("mm", "m/s")
    assert read_table(text, header="x,y,u,v", missing="none").u[0] == 0


def test_thredds_headers_give_units(read_table):
    text = 'time,latitude[unit="degrees_north"],temp[unit="K"],aod[unit=""]\n2021-03-04,1,280,2\n'
    units = {name: column.attrs.get("units") for name, column in read_table(text).items()}
    assert units == {"time": None, "latitude": "degrees_north", "temp": "K", "aod": None}


@pytest.mark.parametrize("cells", [("1", "0"), ("True", "False")])
def test_a_mask_column_is_numeric(cells, read_table):
    assert_columns(read_table("x,mask\n0,{}\n1,{}\n".format(*cells)), x=[0, 1], mask=[1, 0])


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("YY,MM,DD,hh,mm", "21,03,04,06,30", "06:30"),
        ("YY,MM,DD,HH,MM,SS", "21,03,04,06,30,15", "06:30:15"),
        ("yr,mo,dy,hr,mn", "2021,3,4,6,30", "06:30"),
        ("YEAR,MO,DY,HR", "2021,3,4,6", "06:00"),
        ("dd,mon,yyyy,hhmm", "4,Mar,2021,0010", "00:10"),
        ("year,month,day,hhmm", "2021,3,4,10", "00:10"),
        ("year,doy,hh,mm", "2021,63,6,30", "06:30"),
        ("year,doy", "2021,63.27083", "06:30"),
        ("year,doy", "2021,63.27083912", "06:30:00.5"),
        ("year,month,day,doy", "2021,3,4,63.25", "06:00"),
        ("year,doy,hour,minute", "2021,63.27,6,30", "06:30"),
        ("year,month,day,hour,min,sec", "2021,3,4,6,30,15.125", "06:30:15.125"),
        ("date,hr,mn,sec,ms", "2021-03-04,6,30,15,250", "06:30:15.25"),
        ("date,hour,minute", "2021-03-04,6.5,30", "06:30"),
        ("date,hour", "2021-03-03,24", "00:00"),
        ("date,time", "2021-03-04,063015.25", "06:30:15.25"),
        ("date,time", "2021-03-04,000015", "00:00:15"),
        ("date,time (s)", "2021-03-04,90.5", "00:01:30.5"),
        ("date,time", "2021-03-04 00:00:00,6:30:15.5 PM", "18:30:15.5"),
        ("date,time,second", "2021-03-04,06:30,15", "06:30:15"),
        ("date,UTC", "2021-03-04,06:30", "06:30"),
        ("time,hour", "2021-03-04,6", "06:00"),
        ("day,time", "2021-03-04,06:30", "06:30"),
        ("sampled,hh", "2021-03-04,6", "06:00"),
        ("yyyymmdd,hhmmss", "20210304,63015", "06:30:15"),
        ("ddmmyy,hhmm", "40321,0630", "06:30"),
        ("time,yr,mo,dy,hr", "2021-03-04 06:30,21,3,4,6", "06:30"),
        ("time", "04.03.2021 06.30", "06:30"),
        ("time", "2021-03-04_06:30:15", "06:30:15"),
        ("time", "3 March 2021 24:00", "00:00"),
        ("date,time", "2021-03-04T00:00:00+01:00,07:30", "06:30"),
        ("time", "20210304063015.5", "06:30:15.5"),
        ("date", "44259.2708391204", "06:30:00.5"),
    ],
)
def test_every_part_of_a_timestamp_is_used(header, cells, expected, read_table):
    dataset = read_table(f"{header},x,u\n{cells},1,2\n")
    time_name = next(iter(dataset))
    assert_columns(dataset, **{time_name: [f"2021-03-04T{expected}"]}, x=[1], u=[2])


def test_a_timestamp_may_hold_a_space_where_spaces_are_the_delimiter(read_table):
    dataset = read_table("x\xa0time u\n1 2021-03-04 06:30 ２\n")
    assert_columns(dataset, time=["2021-03-04T06:30"], x=[1], u=[2])


def test_a_first_row_is_neither_units_nor_a_comment_if_it_holds_a_value(read_table):
    assert_columns(read_table("id,u,v\nA,,1\nB,2,3\n"), id=["A", "B"], u=[np.nan, 2], v=[1, 3])
    assert_columns(read_table("u,x,v\n#N/A,1,2\n3,4,5\n"), u=[np.nan, 3], x=[1, 4], v=[2, 5])


def test_numeric_date_parts_of_a_dataframe_are_used():
    frame = pd.DataFrame({"date": [20210304.0, np.nan], "hhmm": [10, 20], "x": 1, "u": 2})
    assert_columns(open_table(frame, ReadOptions()), time=["2021-03-04T00:10", "NaT"], x=1, u=2)


def test_a_timestamp_with_a_missing_part_is_missing_and_zero_is_no_marker(read_table):
    dataset = read_table("date,hour,x,u\n2021-03-04,0,1,0\n2021-03-04,,1,3\n", missing="0")
    assert_columns(dataset, time=["2021-03-04T00", "NaT"], x=1, u=[np.nan, 3])


def test_days_and_hours_without_a_year_are_elapsed_days(read_table):
    assert_columns(
        read_table("day,hour,x,u\n1,6,1,2\n1,18,1,3\n"), time=[1.25, 1.75], x=1, u=[2, 3]
    )


def test_abbreviations_out_of_context_are_variables(read_table):
    dataset = read_table("time,x,hr,mm,min,max\n2021-03-04,1,85,2,3,4\n")
    assert_columns(dataset, time=["2021-03-04"], x=1, hr=85, mm=2, min=3, max=4)


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        ("time,hour,x,u\n1,6,1,2\n1,18,1,3\n", "columns"),
        ("time,valid_time,x,u\n2021-03-04,2021-03-05,1,2\n2021-03-04,2021-03-06,1,3\n", "columns"),
        ("date,taken,x,u\n2021-03-04,06:00,1,2\n2021-03-04,07:00,1,3\n", "columns"),
        ("year,week,x,u\n2021,1,1,2\n2021,2,1,3\n", "columns"),
        ("date,hr,x,u\n2021-03-04,45,1,2\n2021-03-05,85,1,3\n", "columns"),
        ("year,mm,x,u\n2021,450,1,2\n2022,850,1,3\n", "columns"),
        ("date,time,x,u\n2021-03-04,0.25,1,2\n2021-03-04,0.75,1,3\n", "units"),
        ("date,time,x,u\n210304,06:00,1,2\n210305,06:00,1,3\n", "date_order"),
    ],
)
def test_unclear_times_raise_with_a_remedy_that_works(text, flag, read_table):
    with pytest.raises(pf.InputError) as caught:
        read_table(text)
    dataset = read_table(text, **{flag: get_remedy(caught.value, flag)})
    assert dataset.u.values.tolist() == [2, 3]


def test_the_remedy_for_sentinels_keeps_the_same_number_in_another_column(read_table):
    text = "x,wave height,dir,p\n0,1.5,99,1000\n1,99.00,250,9999999\n2,2,10,1010\n3,1,-1,1005\n"
    dataset = read_table(text, missing="dir=-1")
    assert "problem" not in dataset.dir.attrs
    missing = get_remedy(dataset["wave height"].problem, "missing")
    assert_columns(
        read_table(text, missing=missing),
        x=range(4),
        dir=[99, 250, 10, np.nan],
        p=[1000, np.nan, 1010, 1005],
        **{"wave height": [1.5, np.nan, 2, 1]},
    )
    assert read_table(text, missing="wave_height=none")["wave height"].attrs == {}


def test_sentinels_of_a_long_table_are_found_for_each_variable(read_table):
    rows = ["0,h,1,m", "1,h,99,m", "2,h,150,cm", "3,h,2,m", "0,d,99,deg", "1,d,300,deg"]
    text = "\n".join(["x,variable,value,unit", *rows]).replace("150,cm", "1.5,m")
    dataset = read_table(text, missing=get_remedy(read_table(text).h.problem, "missing"))
    assert dataset.h.dropna("row").values.tolist() == [1, 1.5, 2]
    assert dataset.d.dropna("row").values.tolist() == [99, 300]


def test_a_marker_matches_a_float32_column():
    frame = pd.DataFrame({"x": [0, 1, 2], "u": np.float32([1, 2, -999.9])})
    assert_columns(open_table(frame, ReadOptions(missing=-999.9)), x=[0, 1, 2], u=[1, 2, np.nan])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2, 99, np.nan], 99),
        ([*range(0, 360, 9), 999], 999),
        ([*range(-5, 36), 99.9, 99.9], 99.9),
        ([*range(101), -99, -99], -99),
        ([*range(99), 99, -9999], -9999),
        ([0.5, 9.96921e36, np.inf], 9.96921e36),
        ([-999, -999], -999),
        ([14, 16, 1e15], 1e15),
        ([14, 16, -1e9, 1e15], 1e15),
        ([14, 16, -9990], -9990),
        ([0, 2e7, 1e8], None),
        ([0, 0, 1e8], None),
        ([1e15, 1e15], None),
        (range(100), None),
        ([0, 10, 50, 99, 99], None),
        ([990, 995, 999, 999.9], None),
        (np.linspace(1e25, 2e25, 30), None),
        ([1, 2, np.inf], None),
        ([np.nan], None),
        ([], None),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sentinel_is_a_customary_number_far_from_the_others(values, expected, dtype):
    assert find_sentinel(np.array([values], dtype)) == pytest.approx(expected)


def make_wide_table(titles, first_title="x", first_cells=(0, 1)):
    rows = [[first_title, *titles], *([cell, *range(len(titles))] for cell in first_cells)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def test_wide_forms_may_have_thousands_of_columns(read_table):
    ids = [f"s{index}" for index in range(3000)]
    stations = pd.DataFrame({"id": ids, "x": np.arange(3000) / 2})[::-1]
    dataset = read_table(make_wide_table(ids, "time"), stations=stations)
    np.testing.assert_array_equal(dataset.x * 2, dataset.value)
    dates = pd.date_range("2000-01-01", periods=3000)
    dataset = read_table(make_wide_table(list(dates.astype(str))))
    np.testing.assert_array_equal(dataset.time, dates[dataset.value.values.astype(int)])


@pytest.mark.parametrize("limit", [MAX_VARIABLE_COUNT, MAX_COLUMN_COUNT])
def test_too_many_columns_raise(limit, read_table):
    with pytest.raises(pf.InputError, match=f"the limit is {limit:,}"):
        read_table(make_wide_table([f"v{index}" for index in range(limit)]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VARIABLES + "ZONE I=4 F=POINT\n" + POINTS, "zone 1 has 12 values.* need 16"),
        (VARIABLES + 2 * ("ZONE I=3 F=POINT\n" + POINTS), "different SOLUTIONTIME"),
        (VARIABLES + "ZONE I=3 VARLOCATION=([3]=CELLCENTERED)\n" + POINTS, "CELLCENTERED"),
        (VARIABLES + "ZONE I=3\n" + POINTS.replace("\n", " "), "add DATAPACKING"),
        (VARIABLES + "ZONE I=3 F=POINT\n" + POINTS.replace("1.5", "1.5.1"), "point 2: x is"),
        (POSITION + NDBC_HISTORICAL + NDBC_HISTORICAL.replace("WTMP", "ATMP"), "header changes"),
        (POSITION + "Latitude: 45\ntime,u\n0,1\n", "several positions"),
        ("month,day,x,u\n3,4,1,2\n", "month and day but no year"),
        ("year,month,day,x,u\n2021,2,29,1,2\n", "line 2: day is 29"),
        ("year,doy,x,u\n2021,366,1,2\n", "line 2: doy is 366"),
        ("lat,lon,u\n1,2,3\n2,3,4\n-999,-999,5\n", "line 4: lat is -999"),
    ],
)
def test_invalid_files_raise_in_one_line(text, message, read_table):
    with pytest.raises(pf.InputError, match=message) as caught:
        read_table(text)
    assert "\n" not in str(caught.value)


def test_tecplot_frames_with_one_solution_time_raise_with_a_working_remedy(read_table):
    zones = "ZONE I=2 F=POINT SOLUTIONTIME={}\n0 0 1\n1 0 2\nZONE I=2 F=POINT SOLUTIONTIME={}\n"
    text = 'VARIABLES="x" "y" "u"\n' + zones + "0 0 3\n1 0 4\n"
    with pytest.raises(pf.InputError, match="different SOLUTIONTIME"):
        read_table(text.format(0, 0))
    np.testing.assert_array_equal(read_table(text.format(0, 1)).time, [0, 0, 1, 1])


@pytest.mark.parametrize("variables", ["temperature", "x, y, u"])
@pytest.mark.parametrize("preamble", ["title = A\nvariables = {}\n", "variables = {}\ntitle = A\n"])
def test_a_preamble_that_lists_variables_is_not_tecplot(preamble, variables, read_table):
    dataset = read_table(preamble.format(variables) + "\nx,y,temp\n0,1,2\n3,4,5\n")
    assert_columns(dataset, x=[0, 3], y=[1, 4], temp=[2, 5])


@pytest.mark.parametrize("units", ["ug/L", "ppm", "%", "nM"])
def test_an_abbreviation_with_other_units_is_a_variable(units, read_table):
    dataset = read_table(f"date,hour,x,Mn ({units})\n2021-03-04,6,1,9\n2021-03-04,6,1,12\n")
    assert_columns(dataset, time=["2021-03-04T06"] * 2, x=[1, 1], Mn=[9, 12])
