"""What known formats define but do not declare in their files: units and missing values."""

import re
from dataclasses import replace

import pandas as pd

from physftm_jax.io.cf.names import find_name
from physftm_jax.io.csv.raw_table import RawTable
from physftm_jax.io.options import ReadOptions

_NDBC_HEADER_PATTERN = r"(STN LAT LON )?YY(YY)? MM DD hh"
# The units, which files before 2007 omit, and the sentinels of the US National Data Buoy Center.
_NDBC_COLUMNS = {
    name: (units, sentinels.split())
    for names, units, sentinels in [
        ("WDIR WD DIR MWD GDR", "degT", "999 -99"),
        ("WSPD SPD GST GSP", "m/s", "99"),
        ("WVHT SwH WWH", "m", "99"),
        ("DPD APD SwP WWP", "sec", "99"),
        ("PRES BAR BARO", "hPa", "9999"),
        ("PTDY", "hPa", "99"),
        ("ATMP WTMP DEWP OTMP", "degC", "99 999"),
        ("VIS", "", "99"),
        ("TIDE", "ft", "99"),
        ("SAL", "psu", "99 999"),
        ("O2PPM PH", "", "99 999"),
        ("O2% COND", "", "999"),
        ("HEIGHT", "m", "9999"),
    ]
    for name in names.split()
}
# The times of gusts, and the measurement type of a tsunami buoy, are not measurements.
_NDBC_NEW_NAMES = {"STN": "station", "GTIME": None, "GMN": None, "T": None}
# The names of files before 2007.
_NDBC_NEW_NAMES |= {
    "WD": "WDIR",
    "DIR": "WDIR",
    "SPD": "WSPD",
    "GSP": "GST",
    "BAR": "PRES",
    "BARO": "PRES",
}
# Columns that are positive where a PIV vector is valid: TSI Insight's and DaVis'.
_VALIDITY_COLUMNS = ("CHC", "isValid")
_DAVIS_PATTERN = r'#DaVis .*vector.*"position" "(.*)" "position" "(.*)" "[^"]*" "(.*)"'


def apply_conventions(table: RawTable, read_options: ReadOptions) -> RawTable:
    names = list(table.cells)
    if re.match(_NDBC_HEADER_PATTERN, " ".join(names[:8])):
        return _apply_ndbc(table)
    if (match := re.match(_DAVIS_PATTERN, table.preamble)) and len(names) == 4:
        return _apply_davis(table, [match[1], match[2], match[3], match[3]], read_options)
    if find_name("x", names) and find_name("y", names):
        matches = (find_name(name, names) for name in _VALIDITY_COLUMNS)
        return replace(table, validity_column=next(filter(None, matches), None))
    return table


def _apply_ndbc(table: RawTable) -> RawTable:
    columns = {name: _NDBC_COLUMNS.get(name, ("", [])) for name in table.cells}
    has_ndbc_names = any(sentinels for _, sentinels in columns.values())
    if not has_ndbc_names and table.units.get("hh") != "hr":
        return table
    units = {name: table.units.get(name) or columns[name][0] for name in columns}
    table = replace(
        table,
        units=units | {"DD": "UTC"},
        missing_markers={name: ["MM", *columns[name][1]] for name in columns},
        position_required=True,
    )
    is_tsunami_buoy = "HEIGHT" in columns
    return table.rename_columns(
        {
            old: new
            for old, new in _NDBC_NEW_NAMES.items()
            if new not in columns and (old != "T" or is_tsunami_buoy)
        }
    )


def _apply_davis(table: RawTable, units: list[str], read_options: ReadOptions) -> RawTable:
    """Add the `units` of x, y, u and v, and blank the disabled vectors, which are written as 0."""
    cells, components = table.cells.copy(), table.cells.columns[2:]
    is_zero = pd.DataFrame({name: cells[name].str.fullmatch("[-0.,]+") for name in components})
    if "none" not in read_options.get_missing_markers(components[0]):
        cells.loc[is_zero.all(axis=1), components] = ""
    units_by_name = {
        name: table.units.get(name) or unit for name, unit in zip(cells, units, strict=True)
    }
    return replace(table, cells=cells, units=units_by_name)
