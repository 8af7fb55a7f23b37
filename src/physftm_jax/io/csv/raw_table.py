"""A table whose columns are named and whose cells are not yet converted."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from physftm_jax.errors import InputError

MAX_COLUMN_COUNT = 50_000
MAX_VARIABLE_COUNT = 1_000
# Text that stands for a missing value in any table.
MISSING_PATTERN = re.compile(
    r"(?i)|-+|[–—?.]|n/?a|n\.a\.|nan|nat|null|none|nil|missing|no data|#\S+[!?]|#n/a"
)
DATE_PATTERN = r"\d{4}[-/]\d\d?(?:[-/]\d|$)|\d{4}\.\d\d?\.\d|\d\d?[-/.]\d\d?[-/.]\d\d"
CLOCK_PATTERN = r"\d\d?:\d\d.*"
YEAR_PATTERN = r"(?:19|20)\d\d"


@dataclass(frozen=True, eq=False)
class RawTable:
    """Text or DataFrame `cells` with a unique index, which `locate_row` describes for messages.

    `preamble` is the text above the header, and `comments` the text among the rows. `units` and
    `missing_markers` are by column. `validity_column` is positive in the rows that are valid.
    """

    label: str
    cells: pd.DataFrame
    units: Mapping[str, str] = field(default_factory=dict)
    preamble: str = ""
    comments: str = ""
    delimiter: str = ","
    locate_row: Callable[[Any], str] = "line {}".format
    missing_markers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    validity_column: str | None = None
    position_required: bool = False

    def make_error(self, row: Any, problem: str) -> InputError:
        return InputError(f"{self.label}, {self.locate_row(row)}: {problem}")

    def rename_columns(self, new_names: Mapping[str, str | None]) -> "RawTable":
        """Return the table with these columns renamed, or dropped where the new name is None."""
        if not new_names:
            return self
        names = {old: new for old in self.cells if (new := new_names.get(old, old)) is not None}
        check_unique_names(self.label, list(names.values()))
        return replace(
            self,
            cells=self.cells[list(names)].rename(columns=names),
            units={new: self.units.get(old, "") for old, new in names.items()},
            missing_markers={new: self.missing_markers.get(old, ()) for old, new in names.items()},
            validity_column=names.get(self.validity_column or ""),
        )


def split_units(title: str) -> tuple[str, str]:
    """Return the name and the units of `sst (K)`, `sst [K]` or THREDDS' `sst[unit="K"]`."""
    title = " ".join(title.split())
    if not (match := re.fullmatch(r"(.+?) ?(?:\((.*)\)|\[(.*)\])", title)):
        return title, ""
    return match[1], re.sub(r"^units? ?=", "", (match[2] or match[3] or "").strip()).strip(' "')


def check_unique_names(label: str, names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{label} has two columns called {name!r}; rename one.")


def check_column_count(label: str, column_count: int) -> None:
    if column_count > MAX_COLUMN_COUNT:
        raise InputError(
            f"{label} has {column_count:,} columns, and the limit is {MAX_COLUMN_COUNT:,}; write "
            "one row for each observation, or split the columns among several files."
        )


def check_variable_count(label: str, variable_count: int) -> None:
    if variable_count > MAX_VARIABLE_COUNT:
        raise InputError(
            f"{label} has {variable_count:,} columns or variables, and the limit is "
            f"{MAX_VARIABLE_COUNT:,}; remove those that you don't need or, if each is a station, "
            "give their positions with --stations=FILE."
        )
