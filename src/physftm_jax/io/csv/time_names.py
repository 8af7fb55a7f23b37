"""The names of the columns that hold parts of a timestamp."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from physftm_jax.io.cf.names import normalize_name
from physftm_jax.io.units import are_convertible


class _Part(NamedTuple):
    """`abbreviations` have other meanings too, and count only beside one of the `context` parts."""

    names: str
    abbreviations: str = ""
    context: tuple[str, ...] = ()


_PARTS = {
    "date": _Part("(yy)?yymm(dd(hh(mm(ss)?)?)?)?|ddmm(yy)?yy|mmdd(yy)?yy|ymd"),
    "clock": _Part("hhmm(ss)?|hrmi?n|hourmin(ute)?|timeofday", "utc|gmt|hora|heure", ("date",)),
    "year": _Part("year|yr|yyyy|yy|jahr"),
    "month": _Part("month|monat", "mon|mo|mm|mth|mnth", ("year",)),
    "day": _Part("day|dayofmonth", "dd|dy|da|tag", ("year",)),
    "doy": _Part("doy|dayofyear", "julianday|jday|yday|yearday|yrday|jd", ("year",)),
    "hour": _Part("hour|stunde", "hr|hh", ("date", "day", "doy")),
    "minute": _Part("minute", "minutes|mins?|mn|mi|mm", ("hour",)),
    "second": _Part("second", "seconds|secs?|ss|sc", ("minute", "clock")),
    "millisecond": _Part("milliseconds?|millis", "msec|ms", ("second",)),
    "zone": _Part("tz|tzcd|timezone"),
}
DATE_PARTS = ("year", "month", "day", "doy")
_ZONE_SUFFIX = "(utc|gmt|local|lst)?"

# The "units" of a part can also be its name, its format, its range or its time zone.
_TIME_LABEL_PATTERN = (
    r"(?i)(?:[ymdhs:/. -]+|yr|mon?|dy|hr|mi?n|[\d .-]+|(?-i:[A-Z]{1,4}T|Z)|-*|none|n/a)"
    r"|.*(?:year|month|day|hour|minute|second|time|date|utc|gmt|local|unitless|dimensionless).*"
)
_ABBREVIATION_PATTERN = "|".join(part.abbreviations for part in _PARTS.values())


def is_measured_column(name: str, units: str) -> bool:
    """Return whether `units` show that an abbreviation is no part of a time, as in `Mn (ug/L)`."""
    if not units or not re.fullmatch(_ABBREVIATION_PATTERN, normalize_name(name)):
        return False
    if re.search(r"(?i)g ?/|mol|/ ?l\b|^[munµ](?-i:M)$", units):
        return True
    return not (re.fullmatch(_TIME_LABEL_PATTERN, units) or are_convertible(units, "s"))


def find_time_parts(names: Iterable[str], parts: dict[str, str] | None = None) -> dict[str, str]:
    """Return the column for each part of a timestamp, including the `parts` already assigned."""
    parts = dict(parts or {})
    keys = {name: normalize_name(name) for name in names if name not in parts.values()}
    previous_keys = dict(zip(keys, ["", *keys.values()], strict=False))
    # `mm` is the minute directly after the hour, and `min` is a minimum beside a maximum.
    minute_names = {name for name in keys if previous_keys[name] in ("hh", "hr", "hour")}
    has_maximum = "max" in keys.values()
    for part, (full_names, abbreviations, context) in _PARTS.items():
        has_context = any(other in parts for other in context)
        for pattern in (full_names, abbreviations) if has_context else (full_names,):
            expression = re.compile(f"({pattern}){_ZONE_SUFFIX}")
            for name in [name for name, key in keys.items() if expression.fullmatch(key)]:
                is_ambiguous = keys[name] == "mm" or (keys[name] == "min" and has_maximum)
                is_other = is_ambiguous and (name in minute_names) != (part == "minute")
                if part not in parts and not is_other:
                    parts[part] = name
                    del keys[name]
    return parts
