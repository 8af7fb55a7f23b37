"""The type of a variable or column, from its CF attributes and its name.

| Type | Meaning |
|---|---|
| `time`, `part` | A time, or one component of a date |
| `lon`, `lat`, `x`, `y`, `z` | A position |
| `level` | A height or pressure, which is a vertical axis only in profiles |
| `trajectory` | The index of independent runs |
| `station`, `label`, `auxiliary` | An identifier, or metadata that is never a channel |
| `variable`, `value`, `unit`, `error` | The columns of a long table |
| `""` | A measurement |
"""

import re
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr
from cf_xarray.criteria import coordinate_criteria

from physftm_jax.io.units import get_units

# The encoding key under which normalisation records a type that overrides attributes and names.
TYPE_KEY = "variable_type"
DIRECTIONS = {"lon": "x", "lat": "y", "x": "x", "y": "y", "z": "z"}
HORIZONTAL_TYPES = ("lon", "lat", "x", "y")
ERROR_NAME_PATTERN = r"std|stddev|stdev|sigma|err|error|uncertainty|stderr|standarderror|sd"
# The name of the variable of a table that names none.
UNNAMED_VARIABLE = "value"

_ANGLE_PREFIX = r"(decimal|gps|station|site|obs|nav|[cetuvx])?"
_ANGLE_SUFFIX = (
    r"(c|m|u|v|rho|psi|cell|edge|vertex|"
    r"(deg|degrees?|dd|decimal|dec|wgs84|[nesw]|east|north|west|south|180|360)*)"
)
_ZONE = r"(utc|gmt|local|iso|iso8601|z)?"
_NAME_PATTERNS = {
    "time": rf"t|juld|zeit|uhrzeit|datum|fecha|(obs|observation|valid|sample)?{_ZONE}"
    rf"(date|time|dateandtime|datetime|timestamp|datetimestamp){_ZONE}",
    "lon": rf"{_ANGLE_PREFIX}(lon|long|lng|longitude){_ANGLE_SUFFIX}",
    "lat": rf"{_ANGLE_PREFIX}(lat|latitude){_ANGLE_SUFFIX}",
    "x": r"x|xc|xrho|easting",
    "y": r"y|yc|yrho|northing",
    "z": r"z|deph|depth(m|meters?|metres?|cm|km|ft)?",
    "station": r"(station|site|sensor|probe|buoy|platform|float|drifter|location)"
    r"(id|name|code|no|nr|number)?|name|id|wmo",
    "variable": r"(variable|parameter|quantity|channel)(name)?|var|param",
    "value": r"values?|measurement|reading|result",
    "unit": r"units?",
    "error": ERROR_NAME_PATTERN.removesuffix("|sd"),
    "level": r"alt|altitude|height|elevation|elev|lev|level|pres|pressure",
    "part": r"year|yyyy|month|day|hour|minute|second|doy",
    "label": r"|index|row|unnamed\d*|cast|haul|cycle|pass|track|orbit|profile|trajectory|crs",
}
_IDENTIFIER_PATTERN = r"(?i:[\W_](id|no|nr|number|code|index))$|[a-z]I[dD]$"
_TIME_UNITS_PATTERN = r"(?i)(m?s|sec|min|h|hour|d|day|year|utc)s?\b"
_CF_TYPES = {"T": "time", "longitude": "lon", "latitude": "lat", "X": "x", "Y": "y", "Z": "z"}
_LEVEL_NAMES = ("air_pressure", "sea_water_pressure", "height", "altitude")


@lru_cache(maxsize=2**16)
def _normalize_text(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


def normalize_name(name: Any) -> str:
    """Return `name` without its case, spaces and punctuation."""
    return _normalize_text(str(name))


# Each type's pairs of an attribute and a normalised value, in order of precedence.
_TYPE_ATTRIBUTES = {
    variable_type: {
        (key, normalize_name(value))
        for key, values in coordinate_criteria[cf_name].items()
        for value in values
        if key != "long_name" or variable_type in ("lon", "lat")
    }
    for cf_name, variable_type in _CF_TYPES.items()
}
_TYPE_ATTRIBUTES["z"] |= {("standard_name", "depth"), ("positive", "up"), ("positive", "down")}
_TYPE_ATTRIBUTES["level"] = {("standard_name", normalize_name(name)) for name in _LEVEL_NAMES}
_ATTRIBUTE_KEYS = {key for pairs in _TYPE_ATTRIBUTES.values() for key, _ in pairs}


@lru_cache(maxsize=2**16)
def classify_name(name: Hashable) -> str:
    """Return the type that `name` implies."""
    for variable_type, pattern in _NAME_PATTERNS.items():
        if re.fullmatch(pattern, normalize_name(name)):
            return variable_type
    return "label" if re.search(_IDENTIFIER_PATTERN, str(name)) else ""


def classify_variable(name: Hashable, attrs: Mapping[Any, Any]) -> str:
    """Return the type that `attrs` declare or, failing that, the one that `name` implies."""
    if {"cf_role", "sample_dimension", "instance_dimension"} & attrs.keys():
        return "label"
    pairs = {(key, normalize_name(attrs[key])) for key in _ATTRIBUTE_KEYS & attrs.keys()}
    pairs |= {("units", normalize_name(attrs[key])) for key in {"Unit", "Units"} & attrs.keys()}
    declared_type = next((key for key, known in _TYPE_ATTRIBUTES.items() if pairs & known), "")
    named_type = classify_name(name)
    return named_type if named_type in ("lon", "lat") else declared_type or named_type


def classify_variables(attributes: Mapping[Any, Mapping[Any, Any]]) -> dict[Hashable, str]:
    """Return the type of each variable in `attributes`. A bare `T` may be a temperature."""
    types = {name: classify_variable(name, attrs) for name, attrs in attributes.items()}
    for name, attrs in attributes.items():
        if normalize_name(name) == "t" and normalize_name(attrs.get("axis")) != "t":
            other_types = {types[other] for other in types if other != name}
            units = str(attrs.get("units", ""))
            is_temperature = units or (name == "T" and "lat" in other_types)
            if "time" in other_types or (
                is_temperature and not re.match(_TIME_UNITS_PATTERN, units)
            ):
                types[name] = ""
    return types


def get_variable_type(name: Hashable, variable: xr.Variable | xr.DataArray) -> str:
    """Return the type that normalisation recorded for `variable`, or else classify it."""
    if TYPE_KEY in variable.encoding:
        return variable.encoding[TYPE_KEY]
    return classify_variable(name, variable.attrs)


def set_variable_types(dataset: xr.Dataset, names: Iterable[Hashable], variable_type: str) -> None:
    """Record `variable_type` for `names`, in place."""
    for name in names:
        dataset.variables[name].encoding[TYPE_KEY] = variable_type


def find_name(name: str, names: Iterable[Hashable]) -> str | None:
    """Return the one of `names` that equals `name`, or differs only in case and punctuation."""
    labels = list(map(str, names))
    if name in labels:
        return name
    matches = [label for label in labels if _normalize_text(label) == normalize_name(name)]
    return matches[0] if len(matches) == 1 else None


@lru_cache(maxsize=2**16)
def strip_affixes(name: Hashable, pattern: str, optional_pattern: str = "$^") -> tuple[str, ...]:
    """Return what can remain of the normalised `name` without affixes, longest first.

    The affixes include a word of `pattern`, and may include words of `optional_pattern`.
    """
    text, affix = normalize_name(name), re.compile(f"({pattern}|{optional_pattern})*")
    if not re.search(pattern, text):
        return ()
    starts = [index for index in range(len(text) + 1) if affix.fullmatch(text[:index])]
    stops = [index for index in range(len(text) + 1) if affix.fullmatch(text[index:])]
    stems = {
        text[start:stop]
        for start in starts
        for stop in stops
        if start <= stop and re.search(pattern, f"{text[:start]} {text[stop:]}")
    }
    return tuple(sorted(stems, key=lambda stem: (-len(stem), stem)))


def is_ancillary_name(name: str, other_name: Hashable, pattern: str) -> bool:
    """Return whether `other_name` is `name` with a prefix or suffix that matches `pattern`."""
    return normalize_name(name) in strip_affixes(other_name, pattern)


def get_ancillary_names(attrs: Mapping[Any, Any]) -> list[str]:
    """Return the variables that describe the one with `attrs`."""
    return str(attrs.get("ancillary_variables", "")).replace(",", " ").split()


def is_index_coordinate(array: xr.DataArray) -> bool:
    """Return whether a coordinate only numbers its cells."""
    is_numeric = array.dtype.kind in "iuf" and array.ndim == 1 and not get_units(array)
    return is_numeric and bool(np.isin(np.diff(array.values), (0, 1)).all())
