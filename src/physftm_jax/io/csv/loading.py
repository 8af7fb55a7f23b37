"""Loading a text file or a DataFrame as a raw table."""

import gzip
import io
import re
import zlib
from pathlib import Path

import pandas as pd

from physftm_jax.errors import InputError
from physftm_jax.io.cf.names import classify_name
from physftm_jax.io.csv.conventions import apply_conventions
from physftm_jax.io.csv.delimited import parse_delimited
from physftm_jax.io.csv.raw_table import RawTable, check_column_count, split_units
from physftm_jax.io.csv.tecplot import is_tecplot, parse_tecplot
from physftm_jax.io.limits import check_memory
from physftm_jax.io.options import ReadOptions, resolve_column_names

_MEMORY_PER_BYTE = 25
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]


def load_table(
    source: Path | pd.DataFrame, read_options: ReadOptions, header_required: bool = False
) -> RawTable:
    """Return the table with its format's conventions applied, and the names of `--columns`."""
    if isinstance(source, pd.DataFrame):
        table = _convert_frame(source)
    elif is_tecplot(lines := _read_lines(source)):
        table = parse_tecplot(source.name, lines)
    else:
        table = parse_delimited(source.name, lines, read_options, header_required)
    table = apply_conventions(table, read_options)
    return table.rename_columns(resolve_column_names(table.cells.columns, read_options))


def _read_lines(path: Path) -> list[str]:
    from bs4 import UnicodeDammit  # Slow to import, and only text needs it.

    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            size = file.seek(0, io.SEEK_END)
            check_memory(_MEMORY_PER_BYTE * size, f"Reading {path.name}", "use netCDF")
            file.seek(0)
            content = file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}); give a complete file.") from error
    text = (UnicodeDammit(content, user_encodings=_ENCODINGS).unicode_markup or "") if size else ""
    if re.search("[\x01-\x08]", text[:4096]):
        raise InputError(f"{path} is neither netCDF nor a text table; save it as one of those.")
    return io.StringIO(re.sub("[\0\x1a\ufeff]", "", text), newline=None).readlines()


def _convert_frame(frame: pd.DataFrame) -> RawTable:
    """Return the frame with its named or dated index as columns."""
    label = "the table"
    check_column_count(label, frame.shape[1])
    has_dates = frame.index.dtype.kind == "M"
    levels = [
        name if name is None or classify_name(name) else f"{name} id" for name in frame.index.names
    ]
    frame = frame.rename_axis(levels).reset_index(drop=not any(levels) and not has_dates)
    if has_dates:
        frame = frame.rename(columns={"index": "time"})
    units = dict(split_units(re.sub("^#(?=YY|STN)", "", str(title))) for title in frame)
    if len(units) < frame.shape[1] or frame.empty:
        raise InputError("The table is empty or has two columns of one name; correct it.")
    frame = frame.set_axis(list(units), axis=1)
    if categorical_names := list(frame.select_dtypes("category")):
        frame = frame.astype(dict.fromkeys(categorical_names, object))
    return RawTable(label, frame, units, locate_row="row {}".format)
