"""Reporting the sentinel values that a table leaves undeclared, with a `--missing` that works."""

import re
from collections.abc import Mapping

import pandas as pd

from physftm_jax.errors import InputError
from physftm_jax.io.cf.sentinels import find_sentinel
from physftm_jax.io.csv.raw_table import RawTable
from physftm_jax.io.options import ReadOptions

_MAX_LISTED_COLUMN_COUNT = 10
# No other column is likely to hold a valid number at or below this one.
_MAX_SHARED_MARKER = -999


def find_undeclared_markers(
    table: RawTable, columns: Mapping[str, pd.Series], read_options: ReadOptions
) -> dict[str, InputError]:
    """Return an error for each of the numeric `columns` that holds a sentinel.

    A column whose format defines its sentinels has no others.
    """
    sentinels = {
        name: sentinel
        for name, values in columns.items()
        if "none" not in read_options.get_missing_markers(name)
        and all(map(str.isalpha, table.missing_markers.get(name, ())))
        and (sentinel := find_sentinel(values.to_numpy())) is not None
    }
    texts = {name: repr(sentinel).removesuffix(".0") for name, sentinel in sentinels.items()}
    first_names = list(sentinels)[:_MAX_LISTED_COLUMN_COUNT]
    errors = {}
    for name, sentinel in sentinels.items():
        markers = {listed_name: texts[listed_name] for listed_name in [name, *first_names]}
        remedy = _format_flag(read_options, markers)
        if sentinel <= _MAX_SHARED_MARKER:
            remedy += f" (or {_format_flag(read_options, {'': texts[name]})} for all columns)"
        errors[name] = table.make_error(
            (columns[name] == sentinel).idxmax(),
            f"{name} is {texts[name]}, far from its other values; give {remedy} if that marks a "
            f"gap, or {_format_flag(read_options, {name: 'none'})} if it was measured.",
        )
    return errors


def _format_flag(read_options: ReadOptions, markers: Mapping[str, str]) -> str:
    """Return `--missing` with its present value and a marker for each column name."""
    pairs = [
        re.sub(r"\W+", "_", name) + f"={marker}" if name else marker
        for name, marker in markers.items()
    ]
    return f"--missing={','.join([*read_options.missing, *pairs])}"
