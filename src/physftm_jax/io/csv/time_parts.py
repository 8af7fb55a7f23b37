"""Assembling dates and times of day from columns of numbers."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from physftm_jax.errors import InputError
from physftm_jax.io.cf.names import normalize_name
from physftm_jax.io.csv.dates import expand_years
from physftm_jax.io.csv.raw_table import RawTable
from physftm_jax.io.units import are_convertible, get_conversion

SECONDS_PER_PART = {"day": 86400, "hour": 3600, "minute": 60, "second": 1, "millisecond": 1e-3}
_MAX_DECIMAL_COUNT = 12


def convert_to_timedelta(values: pd.Series, unit_seconds: float) -> pd.Series:
    """Return durations, in whole seconds or milliseconds if `values` are those rounded to print."""
    numbers = values.dropna().unique()
    decimal_counts = range(_MAX_DECIMAL_COUNT + 1)
    decimal_count = next(
        (count for count in decimal_counts if (numbers.round(count) == numbers).all()),
        _MAX_DECIMAL_COUNT,
    )
    tolerance = unit_seconds * 0.5 * 10.0**-decimal_count + 1e-6
    seconds = values * unit_seconds
    for digit_count in (0, 3):
        if not ((seconds.round(digit_count) - seconds).abs() > tolerance).any():
            seconds = seconds.round(digit_count)
            break
    microseconds = (seconds * 1e6).round().to_numpy()
    return pd.Series(microseconds.astype("m8[us]"), values.index)


def check_part(table: RawTable, values: pd.Series, is_valid: pd.Series, part: str) -> None:
    if (is_invalid := values.notna() & ~is_valid).any():
        raise _make_part_error(table, values, is_invalid.idxmax(), part)


def _make_part_error(table: RawTable, values: pd.Series, row: int, part: str) -> InputError:
    name = values.name
    return table.make_error(
        row,
        f"{name} is {values[row]:g}, which is no {part}; correct it or, if {name} is no part of "
        f"the date, give --columns={normalize_name(name)}_value={name}.",
    )


def assemble_dates(table: RawTable, parts: Mapping[str, pd.Series]) -> pd.Series:
    """Return the dates of a `year` with a `month`, a `day` or a `doy`. Days may have fractions."""
    year, month, day, doy = map(parts.get, ("year", "month", "day", "doy"))
    assert year is not None
    check_part(table, year, (year % 1 == 0) & year.between(0, 9999), "year")
    if doy is not None and (month is None or day is None or (doy % 1 > 0).any()):
        month, day = None, doy
    month_count = (expand_years(year) - 1970) * 12
    if month is not None:
        check_part(table, month, month.isin(range(1, 13)), "month")
        month_count = month_count + month - 1
    months = month_count.to_numpy().astype("m8[M]") + np.datetime64("1970-01")
    dates = pd.Series(months.astype("M8[us]"), month_count.index)
    if day is None:
        return dates
    day = day.reindex(dates.index)
    day_count = dates.dt.is_leap_year + 365 if month is None else dates.dt.days_in_month
    is_valid = ((day >= 1) & (day < day_count + 1)) | dates.isna()
    check_part(table, day, is_valid, f"day of its {'year' if month is None else 'month'}")
    return dates + convert_to_timedelta(day - 1, SECONDS_PER_PART["day"])


def convert_time_of_day(
    table: RawTable, values: pd.Series, cells: pd.Series, units: str, is_hour: bool
) -> pd.Series:
    """Return the durations since midnight of hours, of `hhmm` or `hhmmss`, or of values in `units`.

    `cells` are the `values` as written, whose leading zeros show the format.
    """
    name, maximum = values.name, values.max()
    header = normalize_name(f"{name} {units}")
    padded_width = cells.astype(str).str.extract(r"^(0\d{3,})")[0].str.len().max()
    has_seconds = "hhmmss" in header or padded_width > 4 or maximum > 2400
    is_packed = re.search("hhmm|hrmi?n|hourmin", header) or padded_width > 2
    if not is_packed and units and not is_hour and are_convertible(units, "s"):
        unit_seconds = get_conversion(str(name), units, "s")[0]
        is_valid = values * unit_seconds <= SECONDS_PER_PART["day"]
    elif is_packed or maximum >= (100 if is_hour else 25):
        packed = values if has_seconds else 100 * values
        minutes, seconds = packed // 100 % 100, packed % 100
        is_valid = (minutes < 60) & (seconds < 61) & (packed <= 240000)
        is_valid &= has_seconds | (values % 1 == 0)
        values, unit_seconds = (packed // 10000 * 3600 + minutes * 60 + seconds).round(6), 1
    else:
        # A spreadsheet's times of day are fractions of a day.
        is_valid = (values <= 24) & (is_hour or not 0 < maximum < 1 or values == 0)
        unit_seconds = SECONDS_PER_PART["hour"]
    if (is_invalid := values.notna() & ~(is_valid & (values >= 0))).any():
        row = is_invalid.idxmax()
        if is_hour:
            raise _make_part_error(table, pd.to_numeric(cells, errors="coerce"), row, "hour")
        raise table.make_error(
            row,
            f"{name} is {cells[row]}, which is no clear time of day; give its units, as in "
            f"--units={name}=days or --units={name}=s, or drop it with --columns={name}=none.",
        )
    return convert_to_timedelta(values, unit_seconds)
