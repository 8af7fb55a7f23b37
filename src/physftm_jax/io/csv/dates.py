"""Parsing the dates that a table spells as text."""

import re
import warnings

import pandas as pd

from physftm_jax.io.csv.raw_table import RawTable
from physftm_jax.io.csv.time_zones import OFFSET_PATTERN

_ZONED_PATTERN = (
    r"(?i)^(.*\d:\d\d(?:[.,]\d+)?(?:\s*[ap]\.?m\.?)?|.*T\d+(?:\.\d+)?)\s*"
    rf"({OFFSET_PATTERN}|(?![ap]m)[a-z]{{1,4}})$"
)
_NUMERIC_PATTERN = r"^(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)(?!\d)"
_SEPARATED_CLOCK_PATTERN = r"(?<=\d)[ T_](\d\d?)[-.:](\d\d)[-.:](?=\d\d(?!\d))"
_END_OF_DAY_PATTERN = r"[ T]24:00(?::00)?$"
_FIRST_SHORT_YEAR = 1950


def expand_years(years: pd.Series) -> pd.Series:
    """Return `years` with those of two digits placed between 1950 and 2049."""
    return years.mask(years < 100, _FIRST_SHORT_YEAR + (years - _FIRST_SHORT_YEAR) % 100)


def find_date_order(header: str) -> str | None:
    """Return the order of a format such as `dd/mm/yyyy` in the `header` of the time columns."""
    match = re.search(r"(?<![a-z])(dd?\W?mm?\W?y|mm?\W?dd?\W?y|y+\W?mm?\W?d)", header.lower())
    return {"d": "dmy", "m": "mdy", "y": "ymd"}[match[1][0]] if match else None


def parse_dates(
    table: RawTable, cells: pd.Series, order: str | None
) -> tuple[pd.Series, pd.Series]:
    """Return the naive local time of each of the `cells`, and its zone's name or ''."""
    distinct_cells = cells.drop_duplicates()
    parts = distinct_cells.str.extract(_ZONED_PATTERN)
    times = _parse_local_times(table, parts[0].fillna(distinct_cells), order)
    indices = pd.Index(distinct_cells).get_indexer(cells)
    return (
        times.iloc[indices].set_axis(cells.index),
        parts[1].fillna("").iloc[indices].set_axis(cells.index),
    )


def _parse_local_times(table: RawTable, cells: pd.Series, order: str | None) -> pd.Series:
    texts = _convert_to_iso(table, cells, order)
    is_end_of_day = texts.str.contains(_END_OF_DAY_PATTERN)
    texts = texts.str.replace(_END_OF_DAY_PATTERN, "", regex=True)
    times = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    # Any other form must name its year, and not leave the day and month to a guess.
    texts = texts[times.isna()]
    is_unambiguous = (
        texts.str.contains(r"^\d{4}[-/.]\d|[A-Za-z]{3}.*\d\d|\d{4}.*[A-Za-z]{3}")
        & texts.str.contains(r"\d{4}|\d-\w+-\d")
        & ~texts.str.match(r"\d{4}[-/.](1[3-9]|[2-9]\d)")
    )
    with warnings.catch_warnings(action="ignore"):
        others = pd.to_datetime(texts[is_unambiguous], format="mixed", errors="coerce", utc=True)
    times = times.fillna(others.dt.as_unit("us"))
    if times.isna().any():
        row = times.isna().idxmax()
        raise table.make_error(
            row,
            f"{cells[row]!r} is no date; write it like 2024-03-31 14:00, or check --date_order.",
        )
    times = times.dt.tz_convert(None)
    return times.mask(is_end_of_day, times + pd.Timedelta(days=1))


def _convert_to_iso(table: RawTable, cells: pd.Series, order: str | None) -> pd.Series:
    """Return the cells with compact and numeric dates spelled as in ISO 8601."""
    cells = cells.str.lstrip("'").str.replace(r"(?<=:\d\d),(?=\d)", ".", regex=True)
    # A time of day may be written 6.30, 6h30 or 6-30-00.
    cells = cells.str.replace(r"(?<=\d[ T])(\d\d?)[.h](\d\d)$", r"\1:\2", regex=True)
    cells = cells.str.replace(_SEPARATED_CLOCK_PATTERN, r" \1:\2:", regex=True)
    cells = cells.str.replace(r"^(\d{8})_?((?:\d\d)+(?:\.\d+)?)$", r"\1T\2", regex=True)
    cells = cells.str.replace(r"^(\d{4})(\d\d)(\d\d)?(?!\d)", _hyphenate_date, regex=True)
    parts = cells.str.extract(_NUMERIC_PATTERN).dropna()
    if parts.empty:
        return cells
    order = order or _infer_order(table, cells, parts)
    year, month, day = (parts[(0, 2, 3)[order.index(letter)]] for letter in "ymd")
    year = year.where(year.str.len() == 4, expand_years(year.astype(int)).astype(str))
    clock = cells.str.replace(_NUMERIC_PATTERN, "", regex=True).str.lstrip(",")
    return (year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + clock).fillna(cells)


def _hyphenate_date(match: re.Match[str]) -> str:
    return f"{match[1]}-{match[2]}-{match[3] or '01'}"


def _infer_order(table: RawTable, cells: pd.Series, parts: pd.DataFrame) -> str:
    """Return whether the day or the month comes first, if a number above 12 decides it."""
    first, second, last = (parts[index].astype(int) for index in (0, 2, 3))
    # A two-digit year may come first. It would then change less often than the last number.
    may_be_ymd = (parts[3].str.len() == 2).all() and last.max() <= 31 and second.max() <= 12
    if not (may_be_ymd and ((parts[1] == "-").all() or last.nunique() > first.nunique())):
        if (first > 12).any() != (second > 12).any():
            return "dmy" if (first > 12).any() else "mdy"
        if (first == second).all() or (parts[1] == ".").all():
            return "dmy"
    row = (first != second).idxmax()
    raise table.make_error(
        row,
        f"the day and month of {cells[row]!r} are unclear; give --date_order=dmy, mdy or ymd.",
    )
