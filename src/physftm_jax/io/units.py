"""Comparison and conversion of units, by UDUNITS-2 after a table of aliases."""

import functools
import math
import re
import unicodedata
from typing import Any, NamedTuple

import xarray as xr

from physftm_jax.errors import InputError

_DEGREE = r"(?:deg(?:rees?)?\.?|°)[ _]?"
# Spellings that UDUNITS-2 rejects, or reads otherwise than scientists do: to it, `C` is a coulomb,
# `mb` a millibarn and `mph` a milliphot. Each pattern matches whole words, in any case unless it
# is within (?-i:...). The first match applies.
_ALIASES = {
    rf"{_DEGREE}c|(?:{_DEGREE})?(?:cel[sc]ius|centigrade)|^o?c(?=$|/)": "degC",
    rf"{_DEGREE}f|(?:{_DEGREE})?fahrenheit|^f$": "degF",
    rf"(?:{_DEGREE})?(?:k|kelvins?)": "K",
    rf"{_DEGREE}(?:south|w|west|(?<!degree)s)": "degree_west",
    rf"{_DEGREE}(?:n|north|e|east|t|true)|deg(?:rees?)?|°": "degree",
    r"(?-i:mb|MB)|mbar": "mbar",
    r"(?-i:db)|dbar": "dbar",
    r"(?-i:pa|PA)": "Pa",
    r"hpa": "hPa",
    r"kpa": "kPa",
    r"(?-i:M)": "m",
    r"(?-i:MM)": "mm",
    r"cm": "cm",
    r"km": "km",
    r"kg": "kg",
    r"ft": "ft",
    r"nmi": "nautical_mile",
    r"(?<=/)s|s(?=\^?-\d)": "s",
    r"(?<=/)h|hrs?": "h",
    r"mins?": "min",
    r"(?<=/)a|a(?=\^?-1)": "year",
    r"kts?|(?-i:kn)": "knot",
    r"mph": "mile/h",
    r"kph|kmh": "km/h",
    r"ms(?=\^?-[12])": "m s",
    r"cms(?=\^?-1)": "cm s",
    r"wm(?=\^?-2)": "W m",
    r"w": "W",
    r"ppmv?": "umol/mol",
    r"ppbv?": "nmol/mol",
    r"^(?:fraction|dimensionless|unitless|\(0 ?- ?1\))$": "1",
    r"^percent$": "%",
}
_ALIAS_PATTERN = re.compile(
    rf"(?<![^\W\d])(?:{'|'.join(f'({pattern})' for pattern in _ALIASES)})(?![^\W\d])", re.IGNORECASE
)
_REPLACEMENTS = list(_ALIASES.values())
_SALINITY_PATTERN = r"(?i)psu|pss(-?78)?|practical[ _]salinity[ _]units?"
# `ppt` is parts per thousand in the ocean, and parts per trillion in the air. `Mg/L` and `ML/L`
# are capitalised milligrams and millilitres more often than megagrams and megalitres.
_AMBIGUOUS_PATTERN = r"(?i)\bppt\b|\b(?-i:M)(?:g|l|mol)\b.*\bl\b"
_TEMPERATURE_PATTERN = r"(?:(\d*\.?\d+(?:e-?\d+)?)[ *]?)?(deg[CF])"
_NUMBER, _PERCENT = "number", "percent"


class _Unit(NamedTuple):
    """A `cf_units.Unit`, and the kind of quantity where its dimensions leave that open."""

    udunit: Any
    kind: str


def get_units(variable: xr.DataArray | xr.Variable) -> str:
    """Return the `units` attribute, which some producers call `Units` or `Unit`."""
    keys = (key for key in ("units", "Units", "UNITS", "unit", "Unit") if key in variable.attrs)
    return next((str(variable.attrs[key]) for key in keys), "")


def format_with_units(name: str, units: str) -> str:
    return f"{name} [{units}]" if units else name


def are_same_units(first: str, second: str) -> bool:
    """Return whether two spellings denote one unit. An empty string equals `1`."""
    return _find_conversion(first, second) == (1, 0)


def are_convertible(first: str, second: str) -> bool:
    """Return whether `get_conversion` succeeds for these units."""
    return _find_conversion(first, second) is not None


def is_temperature(units: str) -> bool:
    return are_convertible(units, "K")


def get_conversion(name: str, source_units: str, target_units: str) -> tuple[float, float]:
    """Return (scale, offset) for variable `name`: target = scale * source + offset."""
    if (conversion := _find_conversion(source_units, target_units)) is None:
        raise InputError(
            f"{name} comes in {source_units or 'no units'} and is needed in "
            f"{target_units or 'no units'}; convert it, or correct its units."
        )
    return conversion


@functools.lru_cache(1024)
def _find_conversion(source_units: str, target_units: str) -> tuple[float, float] | None:
    """Return (scale, offset), or None. Units that can't be parsed equal only their own spelling."""
    if source_units.split() == target_units.split():
        return 1.0, 0.0
    import cf_units  # Loads the UDUNITS-2 database, which equal spellings don't need.

    with cf_units.suppress_errors():
        try:
            source, target = _parse_units(source_units), _parse_units(target_units)
            conversion = _compute_conversion(source, target)
            if conversion != (1, 0) and _differ_only_in_case(source_units, target_units):
                return None
        except ValueError:
            return None
    return conversion if (source_units and target_units) or conversion == (1, 0) else None


def _differ_only_in_case(first: str, second: str) -> bool:
    """Return whether two spellings are one unit in lower case, as `Mg/m3` and `mg m-3` are."""
    if (first, second) == (first.lower(), second.lower()):
        return False
    return are_same_units(first.lower(), second.lower())


def _compute_conversion(source: _Unit, target: _Unit) -> tuple[float, float] | None:
    # Reference times depend on the calendar, and logarithmic units have no linear conversion.
    if any(re.search(r"UTC|\(re ", unit.udunit.definition) for unit in (source, target)):
        return (1.0, 0.0) if source.udunit.definition == target.udunit.definition else None
    # `Unit.is_convertible` also accepts reciprocal units, and takes a radian for 1.
    ratio = source.udunit / target.udunit
    if not ratio.is_dimensionless() or "rad" in ratio.definition:
        return None
    scale, offset = ratio.convert(1.0, "1"), source.udunit.convert(0.0, target.udunit)
    scale, offset = float(f"{scale:.14g}"), round(offset, 11) + 0.0
    kinds = {source.kind, target.kind}
    if _NUMBER in kinds:
        # Salinities of 35 are labelled both `1` and `1e-3`, so a bare number is not rescaled.
        is_fraction = _PERCENT in kinds and scale in (100, 0.01)
        return (scale, offset) if scale == 1 or is_fraction else None
    return (scale, offset) if len(kinds) == 1 and math.isfinite(scale) else None


def _parse_units(units: str) -> _Unit:
    """Raise ValueError for a spelling that is unknown or ambiguous."""
    from cf_units import Unit

    if re.fullmatch(_SALINITY_PATTERN, units.strip()):
        return _Unit(Unit("1e-3"), "salinity")
    udunit = Unit(spelling := _normalize_spelling(units))
    if not udunit.is_udunits() or re.search(_AMBIGUOUS_PATTERN, spelling):
        raise ValueError(f"{units!r} has no single definition.")
    if re.search("deg[CF]", spelling) and (udunit / Unit("K")).is_dimensionless():
        return _Unit(_parse_temperature(spelling), "")
    if not udunit.is_dimensionless() or "rad" in udunit.definition:
        # Calendar months differ in length, whereas UDUNITS-2 defines one mean month.
        return _Unit(udunit, "monthly" if "month" in spelling.lower() else "")
    if symbol := re.search(r"(?<![\d.])[^\W\d]+", spelling):
        # A ratio of masses is not a ratio of moles: the kind is the numerator's dimension.
        return _Unit(udunit, Unit(symbol[0]).definition.split()[-1])
    return _Unit(udunit, _PERCENT if "%" in spelling else _NUMBER)


def _parse_temperature(spelling: str) -> Any:
    """Return a multiple of degC or degF with its origin, which UDUNITS-2 drops from a product."""
    from cf_units import Unit

    if not (match := re.fullmatch(_TEMPERATURE_PATTERN, spelling)) or not float(match[1] or 1):
        raise ValueError(f"{spelling!r} has no single definition.")
    unit = Unit(match[2])
    if match[1] is None:
        return unit
    step = float(match[1]) * (unit / Unit("K")).convert(1.0, "1")
    return Unit(f"({step!r} K) @ {unit.convert(0.0, 'K') / step!r}")


def _normalize_spelling(units: str) -> str:
    spelling = unicodedata.normalize("NFKC", re.sub("[º˚]", "°", units)).replace("−", "-")
    spelling = " ".join(spelling.replace("**", "^").split())
    if " since " in spelling.lower():
        period, origin = re.split(" since ", spelling, maxsplit=1, flags=re.IGNORECASE)
        return f"{_normalize_spelling(period)} since {origin}"
    spelling = re.sub(r"(?i)[ _]per[ _]| ?/ ?", "/", spelling)
    spelling = re.sub(r"_(?=[A-Za-z]+\^?-\d)", " ", spelling)
    spelling = _ALIAS_PATTERN.sub(lambda match: _REPLACEMENTS[(match.lastindex or 1) - 1], spelling)
    if "(" in spelling or "/" not in spelling:
        return spelling or "1"
    # In `kg/m2 s`, both factors divide.
    return "/".join(f"({factor or 1})" for factor in spelling.split("/"))
