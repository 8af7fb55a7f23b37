"""Converting a table's local times to UTC."""

import re
import zoneinfo
from datetime import UTC, timedelta, timezone, tzinfo

import pandas as pd

from physftm_jax.errors import InputError
from physftm_jax.io.csv.raw_table import RawTable

OFFSET_PATTERN = r"(?:UTC|GMT)?\s*([-+])(\d\d?)(?::?(\d\d))?"
# The abbreviations that have one meaning, in hours east of Greenwich.
_OFFSETS = {"UTC": 0, "GMT": 0, "Z": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2}
_OFFSETS |= {"EEST": 3, "JST": 9, "EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_HEADER_ZONE_PATTERN = (
    r"(?i:utc|gmt)\s*[-+]\d[\d:]*|(?<!\S)[-+]\d\d[\d:]*|\b(?i:utc|gmt)\b|\b[A-Z]{2,3}T\b"
    r"|\b[A-Z][a-z]+/[A-Z][a-z]\w+"
)


def _parse_zone(name: str) -> tzinfo | None:
    if match := re.fullmatch(OFFSET_PATTERN, name := name.strip(), re.IGNORECASE):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        if offset < timedelta(days=1):
            return timezone(-offset if match[1] == "-" else offset)
    if name.upper() in _OFFSETS:
        return timezone(timedelta(hours=_OFFSETS[name.upper()]))
    if "/" in name and name in zoneinfo.available_timezones():
        return zoneinfo.ZoneInfo(name)
    return None


def convert_to_utc(
    table: RawTable, times: pd.Series, zone_names: pd.Series, header: str, option: str | None
) -> pd.Series:
    """Return naive `times` in UTC.

    A row's zone is its entry in `zone_names`, or else the one in the `header` of the time columns,
    or else `option`, the value of `--timezone`.
    """
    if option and _parse_zone(option) is None:
        raise InputError(
            f"There is no time zone {option!r}; give one like Europe/Berlin or +01:00."
        )
    header_zones = re.findall(_HEADER_ZONE_PATTERN, header)
    default_zone = next(filter(None, map(_parse_zone, [*header_zones[:1], option or ""])), None)
    zones = {name: _parse_zone(name) if name else default_zone for name in zone_names.unique()}
    is_all_utc = all(zone in (None, UTC) for zone in zones.values())
    for name in [name for name, zone in zones.items() if zone is None]:
        if name or header_zones or not is_all_utc or "local" in header.lower():
            row = (zone_names == name).idxmax()
            remedy = "write it as an offset like +01:00" if name else "give it as --timezone"
            description = f"{times[row]} {name}".strip()
            raise table.make_error(row, f"the time zone of {description!r} is unclear; {remedy}.")
    groups = [_localize(table, times[zone_names == name], zones[name] or UTC) for name in zones]
    return pd.concat(groups or [times]).reindex(times.index)


def _localize(table: RawTable, times: pd.Series, zone: tzinfo) -> pd.Series:
    aware_times = times.dt.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    if (is_invalid := aware_times.isna() & times.notna()).any():
        raise table.make_error(
            is_invalid.idxmax(),
            f"{times[is_invalid].iloc[0]} occurs twice or never in {zone}, as the clocks change; "
            "add its offset, or give a fixed one as --timezone=+01:00.",
        )
    return aware_times.dt.tz_convert(None)
