"""Combining a table's time columns into one timestamp for each row."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from physftm_jax.errors import InputError
from physftm_jax.io.csv.dates import find_date_order, parse_dates
from physftm_jax.io.csv.numbers import NumberParser
from physftm_jax.io.csv.raw_table import CLOCK_PATTERN, DATE_PATTERN
from physftm_jax.io.csv.time_columns import (
    COMPACT_DATE_PATTERN,
    SAMPLE_ROW_COUNT,
    is_date_name,
)
from physftm_jax.io.csv.time_names import DATE_PARTS
from physftm_jax.io.csv.time_parts import (
    SECONDS_PER_PART,
    assemble_dates,
    check_part,
    convert_time_of_day,
    convert_to_timedelta,
)
from physftm_jax.io.csv.time_zones import convert_to_utc

# The period that each part of a time of day subdivides.
_PERIODS = {"clock": "D", "hour": "D", "minute": "h", "second": "min", "millisecond": "s"}
_PART_LIMITS = {"minute": 60, "second": 61, "millisecond": 1000}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NUMBER_PATTERN = r"[-+−]?[\d.,]+([eE][-+]?\d+)?"
# A date without a time of day or at midnight, and its zone.
_MIDNIGHT_PATTERN = r"^([^:]*?)(?:[ T](?:0?0:00(?::00(?:\.0+)?)?|12:00(?::00)? AM)(Z|[-+].*)?)?$"
# Spreadsheets count days from the end of 1899. These are the years 1968 to 2050.
_SPREADSHEET_EPOCH, _SPREADSHEET_DAYS = "1899-12-30", (25_000, 55_000)


class Timestamps(NamedTuple):
    """`values` are dates in UTC, or numbers in `units`. They come from the columns `names`."""

    values: pd.Series
    units: str
    names: list[str]


@dataclass(frozen=True, eq=False)
class TimestampParser:
    """`columns` holds the column for each part of the time, and `units` those of each column."""

    parser: NumberParser
    columns: Mapping[str, str]
    units: Mapping[str, str]

    def parse(self, rows: pd.Index) -> Timestamps:
        """Return the timestamps of `rows`. One that lacks any of its parts is missing."""
        table = self.parser.table
        cells = {
            part: self.parser.drop_missing(table.cells[name][rows], self._get_markers(name))
            for part, name in self.columns.items()
        }
        empty_parts = [part for part in _PERIODS if part in cells and cells[part].empty]
        cells = {part: cells[part] for part in cells if part not in empty_parts}
        if "date" in cells:
            dates = self._parse_date_column(cells["date"], bool(cells.keys() & _PERIODS))
            if dates.dtype.kind == "f":
                name = self.columns["date"]
                return Timestamps(dates, self.units[name], [name])
        elif "year" in cells and cells.keys() & {"month", "day", "doy"}:
            parts = {part: self._parse_part(cells[part]) for part in DATE_PARTS if part in cells}
            dates = assemble_dates(table, parts).dropna()
            dates = dates.dt.floor("D") if cells.keys() & {"clock", "hour"} else dates
        else:
            return self._sum_parts(cells)

        used_parts = [part for part in cells if part not in _PERIODS] + empty_parts
        times, zone_names = self._add_time_of_day(dates, cells, used_parts)
        if "zone" in cells:
            zone_cells = cells["zone"].astype(str).reindex(times.index, fill_value="")
            zone_names = zone_names.mask(zone_names == "", zone_cells)
        names = [self.columns[part] for part in used_parts]
        # A name such as `time_utc` declares a zone too.
        zone_words = re.findall("(?i)utc|gmt|local", " ".join(names))
        header = " ".join([*(self.units[name] for name in names), *zone_words])
        option = self.parser.read_options.timezone
        return Timestamps(convert_to_utc(table, times, zone_names, header, option), "", names)

    def _get_markers(self, name: str) -> list[str]:
        """Return the markers of missing values, except those that are valid parts of a date."""
        markers = self.parser.get_markers(name)
        return [marker for marker in markers if not re.fullmatch(r"\d\d?(\.0*)?", marker)]

    def _get_header_order(self) -> str | None:
        name = self.columns.get("date", "")
        return find_date_order(f"{self.units.get(name, '')} {name}")

    def _parse_part(self, cells: pd.Series) -> pd.Series:
        name = str(cells.name)
        values = self.parser.parse_numbers(cells, markers=self._get_markers(name))
        if values is not None:
            return values
        months = _MONTHS if name == self.columns.get("month") else ()
        numbers = {month: number for number, month in enumerate(months, 1)}
        values = cells.astype(str).str[:3].str.lower().map(numbers).astype(float)
        if values.isna().any():
            row = values.isna().idxmax()
            raise self.parser.table.make_error(
                row, f"{name} is {cells[row]!r}; give a number, or --columns={name}=none."
            )
        return values

    def _sum_parts(self, cells: Mapping[str, pd.Series]) -> Timestamps:
        """Return parts without a year, such as days and hours, in the units of the largest."""
        parts = {"day" if part == "doy" else part: cells[part] for part in cells if part != "zone"}
        names = [str(column.name) for column in parts.values()]
        if not parts or not parts.keys() <= SECONDS_PER_PART.keys():
            absent_part = "day" if "year" in parts else "year"
            raise InputError(
                f"{self.parser.table.label} has {' and '.join(self.columns.values())} but no "
                f"{absent_part}; add the date's other columns, or write it in one column `time`."
            )
        unit_seconds = max(map(SECONDS_PER_PART.__getitem__, parts))
        terms = [
            self._parse_part(column) * (SECONDS_PER_PART[part] / unit_seconds)
            for part, column in parts.items()
        ]
        return Timestamps(sum(terms[1:], terms[0]), self.units[names[0]], names)

    def _parse_date_column(self, cells: pd.Series, has_clock: bool) -> pd.Series:
        """Return numbers as floats, and dates as datetimes or as text for `parse_dates`."""
        name = str(cells.name)
        if cells.dtype.kind in "mM":
            return cells.dt.total_seconds() if cells.dtype.kind == "m" else cells
        is_whole = cells.dtype.kind == "f" and ((cells % 1 == 0) & (cells.abs() < 1e15)).all()
        digits = cells.astype("int64") if is_whole and is_date_name(name) else cells
        sample = digits.head(SAMPLE_ROW_COUNT).astype(str)
        if len(sample) and " since " not in self.units[name]:
            is_compact = sample.str.fullmatch(COMPACT_DATE_PATTERN).all()
            width = sample.str.len().max()
            if sample.str.isdigit().all() and (is_date_name(name) or self._get_header_order()):
                has_order = self._get_header_order() or self.parser.read_options.date_order
                has_day = self._get_header_order() or has_clock or (has_order and not is_compact)
                if (width == 6 and has_day) or (width == 5 and self._get_header_order()):
                    return _hyphenate_digits(digits, 6)
                if width in (7, 8) and has_order and not is_compact:
                    return _hyphenate_digits(digits, 8)
            if is_compact:
                return digits.astype(str)
        is_number = sample.str.fullmatch(_NUMBER_PATTERN) & ~sample.str.match(DATE_PATTERN)
        if not is_number.all():
            return cells.astype(str)
        numbers = self._parse_part(cells).dropna()
        if self.units[name] or numbers.empty or not numbers.between(*_SPREADSHEET_DAYS).all():
            return numbers
        if not re.search("(?i)dat(e|um)", name):
            raise self.parser.table.make_error(
                numbers.index[0],
                f"{name} may count a spreadsheet's days; give --units='{name}=days since "
                f"{_SPREADSHEET_EPOCH}' if so, and otherwise its own units.",
            )
        durations = convert_to_timedelta(numbers, SECONDS_PER_PART["day"])
        return pd.Timestamp(_SPREADSHEET_EPOCH) + durations

    def _add_time_of_day(
        self, dates: pd.Series, cells: Mapping[str, pd.Series], used_parts: list[str]
    ) -> tuple[pd.Series, pd.Series]:
        """Return naive times and their zones' names, and append to `used_parts`.

        A part that the `dates` or a coarser part already resolve is redundant, and is not added.
        """
        text_parts = [
            part
            for part in ("clock", "hour")
            if part in cells and re.match(CLOCK_PATTERN, str(cells[part].iloc[0]))
        ]
        if text_parts:
            days = dates.astype(str).str.extract(_MIDNIGHT_PATTERN)
            if days[0].notna().all():
                clocks = cells[text_parts[0]].astype(str)
                zones = days[1].fillna("").where(clocks.str.fullmatch(r"[\d:.,]+"), "")
                dates = (days[0] + " " + clocks + zones).dropna()
                used_parts.append(text_parts[0])
        if dates.dtype.kind == "M":
            zone_names = pd.Series("" if dates.dt.tz is None else "UTC", dates.index, dtype=object)
            times = (dates if dates.dt.tz is None else dates.dt.tz_convert(None)).dt.as_unit("us")
        else:
            order = self.parser.read_options.date_order or self._get_header_order()
            times, zone_names = parse_dates(self.parser.table, dates, order)
        for part, period in _PERIODS.items():
            is_repeat = part in text_parts or (part == "hour" and "clock" in used_parts)
            if part in cells and not is_repeat and times.equals(times.dt.floor(period)):
                times = times + self._parse_duration(part, cells[part]).reindex(times.index)
                used_parts.append(part)
        return times, zone_names

    def _parse_duration(self, part: str, cells: pd.Series) -> pd.Series:
        if cells.dtype.kind == "m":
            return cells.dt.as_unit("us")
        table, values = self.parser.table, self._parse_part(cells)
        if part in _PART_LIMITS:
            check_part(table, values, (values >= 0) & (values < _PART_LIMITS[part]), part)
            return convert_to_timedelta(values, SECONDS_PER_PART[part])
        units = self.units[str(cells.name)]
        return convert_time_of_day(table, values, cells, units, is_hour=part == "hour")


def _hyphenate_digits(cells: pd.Series, width: int) -> pd.Series:
    """Return dates such as 140321 or 14032021 as 14-03-21 or 14-03-2021."""
    return cells.astype(str).str.zfill(width).str.replace(r"^(..)(..)", r"\1-\2-", regex=True)
