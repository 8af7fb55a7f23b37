"""Finding the header and the delimiter of a text table, or its first row if it has no header."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from physftm_jax.io.cf.names import classify_name, normalize_name
from physftm_jax.io.csv.raw_table import (
    CLOCK_PATTERN,
    DATE_PATTERN,
    MISSING_PATTERN,
    YEAR_PATTERN,
    split_units,
)
from physftm_jax.io.csv.time_names import find_time_parts

# A spreadsheet's errors, such as #N/A and #DIV/0!, start no comment.
COMMENT_PATTERN = re.compile(r"\s*(?:%|#(?!N/A\b|[A-Z/0]+[!?]))")
# In order of preference. A space stands for any run of spaces and tabs.
_DELIMITERS = "\t;|, "
_COORDINATE_TYPES = {"time", "lon", "lat", "x", "y", "z", "station"}
_VALUE_PATTERN = re.compile(r"[-+−]?[.,]?\d[-+−\d\s.,:/eETZ°'\"]*(?:[NSEW]|[AP]M|UTC)?")
_SPACED_DECIMAL_COMMAS_PATTERN = r"\s*(?:[-+]?\d+(?:,\d+)?(?:[eE][-+]?\d+)?\s+){2,}"
_UNITS_PATTERN = r"(?<=\w)\s*[\[(][^\[\]()]*[\])]"
_PROSE_WORDS = {"of", "the", "at", "for", "from", "and", "with", "by", "on", "is", "are"}
_LOOKAHEAD_ROW_COUNT = 4


class Header(NamedTuple):
    """The column `titles`, and the index of the first line below them."""

    titles: list[str]
    delimiter: str
    body_start: int
    coordinate_count: int = 0
    is_comment: bool = False


def split_rows(lines: Sequence[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    """Yield each row's stripped cells, without the empty ones at its end."""
    if delimiter == " ":
        lines = [line.strip().replace("\t", " ").replace("\xa0", " ") for line in lines]
    for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict):
        cells = list(map(str.strip, row))
        while cells and not cells[-1]:
            cells.pop()
        yield cells


def strip_comment_prefix(cells: list[str], delimiter: str) -> list[str]:
    if delimiter == " " and cells and not cells[0].strip("#%"):
        return cells[1:]
    return [cell.lstrip("#% ") for cell in cells[:1]] + cells[1:]


def join_timestamp(row: list[str], width: int) -> list[str]:
    """Return `row` with a date and its time of day as one cell, if it has `width` + 1 cells."""
    for index in range(width if len(row) == width + 1 else 0):
        if re.match(DATE_PATTERN, row[index]) and re.match(CLOCK_PATTERN, row[index + 1]):
            return [*row[:index], " ".join(row[index : index + 2]), *row[index + 2 :]]
    return row


def is_prose(cells: Sequence[str]) -> bool:
    return not _PROSE_WORDS.isdisjoint(cells)


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(split_rows([line], delimiter), [])
    except csv.Error:  # With the wrong delimiter, a long line exceeds the limit on one cell.
        return []


def _split_titles(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        # Units stay with their name, through thin spaces.
        line = re.sub(_UNITS_PATTERN, lambda match: "\u2009".join(match[0].split()), line)
    return strip_comment_prefix(_split_line(line, delimiter), delimiter)


def _is_value(cell: str) -> bool:
    return _VALUE_PATTERN.fullmatch(cell) is not None


def _is_value_or_missing(cell: str) -> bool:
    return _is_value(cell) or MISSING_PATTERN.fullmatch(cell) is not None


def find_header(lines: Sequence[str], extra_names: Sequence[str]) -> Header | None:
    """Return the line that names the most coordinates or `extra_names` and fits the rows below."""
    candidates = []
    extra_keys = set(map(normalize_name, extra_names))
    for delimiter in _DELIMITERS:
        rows = [_split_line(line, delimiter) for line in lines]
        indices = [index for index, row in enumerate(rows) if len(row) - row.count("") > 1]
        body_indices = [index for index in indices if not re.match(r"\s*[#%]\s", lines[index])]
        for index in indices:
            if _is_value(rows[index][0]) and index != indices[0]:
                continue
            titles = _split_titles(lines[index], delimiter)
            below = [rows[other] for other in body_indices if other > index][:_LOOKAHEAD_ROW_COUNT]
            below = [join_timestamp(row, len(titles)) if delimiter == " " else row for row in below]
            count, has_time = _count_coordinates(titles, extra_keys)
            is_comment = COMMENT_PATTERN.match(lines[index]) is not None
            header = Header(titles, delimiter, index + 1, count, is_comment)
            if (count or index in body_indices[:1]) and _is_header(header, below):
                fits = any(len(row) == len(titles) for row in below)
                # Any title has spaces, so another delimiter is better evidence.
                candidates.append(((count > 0, delimiter != " ", count, fits, has_time), header))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _count_coordinates(titles: Sequence[str], extra_keys: set[str]) -> tuple[int, bool]:
    """Return how many titles name coordinates, and whether one is a time. Date parts count once."""
    names = [split_units(title)[0] for title in dict.fromkeys(titles) if not _is_value(title)]
    types = list(map(classify_name, names))
    has_parts = bool(find_time_parts(names).keys() - {"zone"})
    count = sum(column_type in _COORDINATE_TYPES for column_type in types) + has_parts
    return count + len(extra_keys.intersection(map(normalize_name, names))), "time" in types


def _is_header(header: Header, rows: list[list[str]]) -> bool:
    """Return whether these titles name the `rows` below, and are neither data nor a comment."""
    titles, count = header.titles, header.coordinate_count
    values = list(filter(_is_value, titles))
    if not rows:
        return count > 0 and not values and not header.is_comment
    if header.delimiter == " " or header.is_comment:
        # NDBC's rows may lack their last cell.
        min_width = len(titles) - (titles[-1:] == ["TIDE"])
        fits = any(
            min_width <= len(row) <= len(titles) or (header.delimiter != " " and count > 1)
            for row in rows
            if not row[0].endswith(",") and any(map(_is_value, row))
        )
        if not fits or is_prose(titles) or (header.is_comment and not count):
            return False
    elif all(len(row) > len(titles) for row in rows) and (values or count < 2):
        return False
    if not values:
        return True
    if count and all(re.match(rf"{DATE_PATTERN}|{YEAR_PATTERN}$", value) for value in values):
        return True
    if len(titles) == 2 and classify_name(split_units(titles[0])[0]) in ("lon", "lat", "z"):
        return False
    if _is_value(titles[0]):
        return count > 1
    # Stations may be numbered, but the header then has a name where the rows have values.
    return any(
        _is_value(cell) and not _is_value_or_missing(title or "index")
        for row in rows
        for title, cell in zip(titles if count else titles[:1], row, strict=False)
    )


def find_first_row(lines: Sequence[str], column_count: int | None) -> tuple[int, str] | None:
    """Return the index and the delimiter of the first data row, if a row has `column_count` cells.

    Empty cells at a row's end may count or not. With `column_count` None, any count matches.
    """
    for delimiter in _DELIMITERS:
        widths = {}
        for index, line in enumerate(lines):
            row = [] if COMMENT_PATTERN.match(line) else _split_line(line, delimiter)
            if delimiter == "," and re.fullmatch(_SPACED_DECIMAL_COMMAS_PATTERN, line + " "):
                continue
            is_numeric = sum(map(_is_value_or_missing, row)) > len(row) / 2
            if any(map(_is_value, row)) and (is_numeric or len(row) == column_count):
                widths[index] = len(row)
        counts = [width for width in widths.values() if width > 1]
        if counts and len(counts) > len(widths) / 2:
            counts += [lines[index].count(delimiter) + 1 for index in widths if delimiter != " "]
            if column_count is None or column_count in counts:
                return min(index for index, width in widths.items() if width > 1), delimiter
            return None
    return None
