"""Delimited text as a raw table: its rows, its column names and its units."""

import csv
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from physftm_jax.errors import InputError
from physftm_jax.io.cf.names import classify_name, normalize_name
from physftm_jax.io.csv.header import (
    COMMENT_PATTERN,
    Header,
    find_first_row,
    find_header,
    is_prose,
    join_timestamp,
    split_rows,
    strip_comment_prefix,
)
from physftm_jax.io.csv.raw_table import (
    MISSING_PATTERN,
    RawTable,
    check_column_count,
    check_unique_names,
    split_units,
)
from physftm_jax.io.limits import check_memory
from physftm_jax.io.options import ReadOptions

_SEARCH_LINE_COUNT = 500
_DIGITS = frozenset("0123456789")
_BYTES_PER_CELL = 32
# The first cell of a row that holds no data. Stations may be called `#1` or `SUM`.
_NO_DATA_PATTERN = re.compile(rf"{COMMENT_PATTERN.pattern}|(?i:totals?|sum|mean|average):?$")
_NO_DATA_AMONG_STATIONS_PATTERN = re.compile(r"(?i)#\s|#$|totals?:?$")
_NUMERIC_UNITS_PATTERN = r"1|1e-\d+|0\.0*1|1/\D.*|10[-^ ]-?\d .*"


def parse_delimited(
    label: str, lines: list[str], read_options: ReadOptions, header_required: bool
) -> RawTable:
    """Parse `lines`. With `header_required`, `read_options.header` does not apply to them."""
    header = _choose_header(label, lines[:_SEARCH_LINE_COUNT], read_options, header_required)
    start, delimiter = header.body_start, header.delimiter
    try:
        rows = dict(enumerate(split_rows(lines[start:], delimiter, strict=True), start + 1))
    except csv.Error as error:
        raise InputError(f"{label} cannot be read ({error}); close any open quote.") from error
    preamble = "".join(lines[: start - bool(header.coordinate_count)])
    table = RawTable(label, pd.DataFrame(), preamble=preamble, delimiter=delimiter)

    names, units = map(list, zip(*map(split_units, header.titles), strict=True))
    if declared_units := _pop_units_row(rows, header, names):
        units = [first or second for first, second in zip(declared_units, units, strict=True)]
    table = replace(table, comments=_pop_comments(table, rows, header, names))
    if not rows:
        raise InputError(f"{label} has a header and no rows; give a table with values.")
    cells = _make_cells(table, rows, names)

    indices = [index for index, name in enumerate(names) if name or cells[:, index].any()]
    names = [_get_column_name(names, index) for index in indices]
    check_unique_names(label, names)
    return replace(
        table,
        cells=pd.DataFrame(cells[:, indices], list(rows), names, dtype=object),
        units={name: units[index] for name, index in zip(names, indices, strict=True)},
    )


def _choose_header(
    label: str, lines: list[str], read_options: ReadOptions, header_required: bool
) -> Header:
    """Return the table's header if it names coordinates, and otherwise that of `--header`."""
    check_column_count(label, max((line.rstrip(",\n").count(",") + 1 for line in lines), default=0))
    header = find_header(lines, list(read_options.columns.values()))
    titles = [] if header_required else read_options.header
    if header is not None and (not titles or header.coordinate_count > header.is_comment):
        return header
    if titles and (first_row := find_first_row(lines, len(titles))):
        return Header(titles, first_row[1], first_row[0])
    if (first_row := find_first_row(lines, None)) is None:
        raise InputError(
            f"{label} is neither netCDF nor a text table with a header; save it as one of those, "
            "or name its columns with --header."
        )
    index, delimiter = first_row
    width = max(map(len, split_rows(lines[index : index + 1], delimiter)))
    if header_required:
        remedy = "add a first line that names them"
    elif titles:
        remedy = f"--header has {len(titles)} names, so give it one for each column"
    else:
        remedy = "name them in order with --header, as in --header=x,y,u,v"
    raise InputError(
        f"{label} has no header for the {width} columns of line {index + 1}; {remedy}."
    )


def _pop_units_row(rows: dict[int, list[str]], header: Header, names: list[str]) -> list[str]:
    """Remove the row of units and its repeats from `rows`, and return a unit for each name."""
    filled_rows = (row for row in rows.values() if len(row) > 1)
    cells = row = next(filled_rows, [])
    if row and COMMENT_PATTERN.match(row[0]) and not (row[0] == "%" and row[1:]):
        cells = ["", *row[1:]] if len(row) == len(names) and row[0] == "#" else row
        cells = strip_comment_prefix(cells, header.delimiter) if cells[0] else cells
        if not header.is_comment or len(cells) != len(names) or is_prose(cells):
            return []
    if not (next_row := next(filled_rows, [])) or len(cells) > len(names):
        return []
    # `1` and `1e-3` are units too, if the row has a word where the next one has a number.
    has_word = any(
        _is_number(below) and not (_is_number(cell) or MISSING_PATTERN.fullmatch(cell))
        for cell, below in zip(cells, next_row, strict=False)
    )
    for name, cell in zip(names, cells, strict=False):
        allows_number = has_word and classify_name(name) not in ("time", "lon", "lat", "x", "y")
        if _is_number(cell) and not (allows_number and re.fullmatch(_NUMERIC_UNITS_PATTERN, cell)):
            return []
    for line_number in [line_number for line_number, other in rows.items() if other == row]:
        del rows[line_number]
    units = [re.sub(r"(?i)^(na|nan|n/a|-)$", "", _strip_brackets(cell)) for cell in cells]
    return units + [""] * (len(names) - len(units))


def _is_number(cell: str) -> bool:
    """Return whether `cell` starts as a number or a date does."""
    return re.match(r"[-+−]?[.,]?\d", cell) is not None


def _strip_brackets(cell: str) -> str:
    return cell[1:-1] if cell[:1] + cell[-1:] in ("()", "[]") else cell


def _pop_comments(
    table: RawTable, rows: dict[int, list[str]], header: Header, names: list[str]
) -> str:
    """Remove empty rows, comments, totals and repeated headers from `rows`; return their text."""
    has_stations = classify_name(names[0]) in ("station", "label")
    pattern = _NO_DATA_AMONG_STATIONS_PATTERN if has_stations else _NO_DATA_PATTERN
    comments = []
    for line_number in [
        number for number, row in rows.items() if not row or row[0][:1] not in _DIGITS
    ]:
        row = rows[line_number]
        cells = strip_comment_prefix(row, header.delimiter)
        if cells[:2] == header.titles[:2] and cells != header.titles:
            raise table.make_error(line_number, "the header changes; give each part its own file.")
        if len(row) - row.count("") < 2 or pattern.match(row[0]) or cells == header.titles:
            comments.append(header.delimiter.join(rows.pop(line_number)))
    return "\n".join(comments)


def _make_cells(table: RawTable, rows: dict[int, list[str]], names: Sequence[str]) -> np.ndarray:
    """Return the rows as an array [row, column], padded with empty cells."""
    width = len(names)
    check_column_count(table.label, width)
    check_memory(_BYTES_PER_CELL * width * len(rows), f"Reading {table.label}", "use netCDF")
    # NDBC added TIDE in the middle of a year.
    min_width = width - (names[-1] == "TIDE")
    for line_number, row in rows.items():
        if len(row) > width and table.delimiter == " ":
            row[:] = join_timestamp(row, width)
        if len(row) > width:
            raise table.make_error(
                line_number,
                f"there are more cells than the header's {width}; name every column, and put "
                f"quotes around any cell that holds {table.delimiter!r}.",
            )
        if len(row) < width:
            if table.delimiter == " " and len(row) < min_width:
                raise table.make_error(
                    line_number, "a cell is missing, and spaces do not show which; write NaN."
                )
            row.extend([""] * (width - len(row)))
    return np.array(list(rows.values()), object)


def _get_column_name(names: Sequence[str], index: int) -> str:
    is_minute = [normalize_name(name) for name in names[max(index - 1, 0) : index + 1]] == [
        "hh",
        "mm",
    ]
    if is_minute and names[index] in names[:index]:
        return "minute"
    return names[index] or f"unnamed {index + 1}"
