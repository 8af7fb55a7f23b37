"""Choosing the columns that hold a table's timestamps."""

import re
from collections.abc import Mapping

import pandas as pd

from physftm_jax.errors import InputError
from physftm_jax.io.cf.names import normalize_name
from physftm_jax.io.csv.numbers import NumberParser
from physftm_jax.io.csv.raw_table import CLOCK_PATTERN, DATE_PATTERN
from physftm_jax.io.csv.time_names import DATE_PARTS, find_time_parts, is_measured_column

COMPACT_DATE_PATTERN = r"(19|20)\d\d(0\d|1[012])([0-3]\d([012]\d([0-5]\d){0,2}(\.\d+)?)?)?"
SAMPLE_ROW_COUNT = 200
_HOUR_PATTERN = rf"([01]?\d|2[0-4])([.,]\d*)?|\d{{4}}|{CLOCK_PATTERN}"
_PERIOD_PATTERN = r"week|wk|weekofyear|quarter|season|pentad|dekad"


def is_date_name(name: str) -> bool:
    key = normalize_name(name)
    return bool(re.search("dat(e|um)|fecha|yymm|mmyy|ddyy|ymd", key)) and "time" not in key


def choose_time_columns(
    parser: NumberParser, column_types: Mapping[str, str], units: Mapping[str, str]
) -> dict[str, str]:
    """Return the column for each part of the time. `date` may be a timestamp or a number too."""
    time_names = [name for name in column_types if column_types[name] == "time"]
    time_names.sort(key=lambda name: not re.search("utc|gmt", normalize_name(name)))
    other_names = [name for name in column_types if column_types[name] != "time"]
    other_names = [name for name in other_names if not is_measured_column(name, units[name])]
    named_parts: dict[str, str] = {}
    for name in time_names:
        sample = _get_sample(parser, name)
        is_clock = sample.str.fullmatch(rf"{CLOCK_PATTERN}|\d{{1,6}}([.,]\d*)?").all()
        is_clock = is_clock or parser.table.cells[name].dtype.kind == "m"
        part = "clock" if is_clock and " since " not in units[name] else "timestamp"
        named_parts.setdefault("date" if is_date_name(name) else part, name)
    if timestamp_name := named_parts.pop("timestamp", None):
        named_parts["date"] = timestamp_name

    parts = find_time_parts(other_names, named_parts)
    if "date" not in parts and not ("year" in parts and parts.keys() & {"day", "doy"}):
        clock_name = named_parts.get("clock")
        if clock_name and not _matches(parser, clock_name, CLOCK_PATTERN):
            parts = {"date": clock_name}
        elif date_name := _find_date_column(parser, parts):
            parts = find_time_parts(other_names, named_parts | {"date": date_name})
        elif len(names := [parts[part] for part in parts if part != "zone"]) == 1:
            parts = {"date": names[0]}
    if timestamp_name and "hour" in parts and not _matches(parser, parts["hour"], _HOUR_PATTERN):
        other_names.remove(parts["hour"])
        parts = find_time_parts(other_names, named_parts)
    if "date" in parts:
        return {part: name for part, name in parts.items() if part not in DATE_PARTS}
    return parts if parts.keys() - {"zone"} else {}


def _get_sample(parser: NumberParser, name: str) -> pd.Series:
    return parser.drop_missing(parser.table.cells[name].head(SAMPLE_ROW_COUNT)).astype(str)


def _matches(parser: NumberParser, name: str, pattern: str) -> bool:
    sample = _get_sample(parser, name)
    return len(sample) > 0 and bool(sample.str.fullmatch(pattern).all())


def _find_columns(parser: NumberParser, pattern: str) -> list[str]:
    """Return the columns whose first cells match `pattern`."""
    cells = parser.table.cells.head(10)
    return [
        name
        for name, column in zip(cells, cells.to_numpy(object).T, strict=True)
        if any(re.fullmatch(pattern, str(cell)) for cell in column)
        and _matches(parser, name, pattern)
    ]


def _find_date_column(parser: NumberParser, parts: Mapping[str, str]) -> str | None:
    """Return the one column whose cells are dates, whatever its name."""
    names = _find_columns(parser, f"(?:{DATE_PATTERN}).*")
    if len(names) > 1:
        raise InputError(
            f"{parser.table.label} has dates in {' and '.join(names[:5])}; choose one as "
            f"--columns=time={names[0]}."
        )
    if "day" in parts and _matches(parser, parts["day"], COMPACT_DATE_PATTERN):
        names.append(parts["day"])
    return next(iter(names), None)


def check_distinct_times(
    parser: NumberParser,
    column_types: Mapping[str, str],
    units: Mapping[str, str],
    used_names: list[str],
    keys: pd.DataFrame,
) -> None:
    """Raise if a time column other than `used_names` tells apart rows with the same `keys`."""
    column_types = {n: t for n, t in column_types.items() if not is_measured_column(n, units[n])}
    names = [
        name
        for name, column_type in column_types.items()
        if column_type in ("time", "part") or re.fullmatch(_PERIOD_PATTERN, normalize_name(name))
    ]
    parts = find_time_parts(column_types, {"year": ""} if used_names else {})
    names += [name for part, name in parts.items() if name and part != "zone"]
    names += _find_columns(parser, CLOCK_PATTERN)
    if not (names := [name for name in dict.fromkeys(names) if name not in used_names]):
        return
    keys = keys.dropna()
    keys = keys[keys.duplicated(keep=False)]
    groups = keys.groupby(list(keys.columns)).ngroup()
    for name in names:
        counts = parser.drop_missing(parser.table.cells[name][keys.index]).groupby(groups).nunique()
        if (counts > 1).any():
            shared = " and ".join(["position", *used_names])
            raise parser.table.make_error(
                (groups == counts.idxmax()).idxmax(),
                f"{name} differs among rows that have the same {shared}; write each whole "
                f"timestamp in one column `time`, or give --columns={name}=none if they have one "
                "time.",
            )
