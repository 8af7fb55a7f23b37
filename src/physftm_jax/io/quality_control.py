"""Quality flags: which variable each one describes, and which of its values it rejects."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.flags import (
    FLAG_NAME_PATTERN,
    GENERAL_FLAG_PATTERN,
    FlagMeaning,
    is_flag,
    normalize_codes,
    read_flag_meanings,
)
from physftm_jax.io.cf.names import (
    TYPE_KEY,
    classify_name,
    find_name,
    get_ancillary_names,
    normalize_name,
    strip_affixes,
)

# The encoding key under which a join records that only some of its files have a variable.
PARTIAL_KEY = "is_partial"

_BAD_PATTERN = (
    r"(?<!not_)(?<!no_)(?<![a-z])(bad|fail|suspect|worst|missing|invalid|no_data|reject|doubtful)"
    r"(?!.*applied)"
)
_GOOD_PATTERN = r"good|ok|pass|valid|best|observed|filled|extrapolated"
# Words that name a QARTOD test or its summary, around the name of the variable.
_TEST_PATTERN = (
    r"primary|agg|aggregate|rollup|results?|test|grossrange|spike|flatline|rateofchange|roc|gap|"
    r"climatology|climatological|attenuatedsignal|syntax|location|neighbor|multivariate|status"
)
_BLOCK_VALUE_COUNT = 2**22


class _FlagConvention(NamedTuple):
    """A published set of flags, recognised by `pattern` in a flag's name or attributes.

    `attrs` apply if the flag declares no meanings. Meanings that match `rejected_pattern` are bad.
    """

    pattern: str
    attrs: Mapping[str, Any]
    rejected_pattern: str = _BAD_PATTERN


_CONVENTIONS = {
    "Argo and OceanSITES": _FlagConvention(
        r"referencetable2",
        {
            "flag_values": range(10),
            "flag_meanings": "no_qc good probably_good probably_bad bad changed unused unused "
            "estimated missing",
        },
    ),
    "QARTOD": _FlagConvention(
        r"qartod|qcagg|(primary|aggregate|rollup|test)(quality|qc)?flag|qc(primary|rollup)|"
        r"(qc|flag).*(grossrange|spike|flatline|rateofchange)|(grossrange|spike|flatline).*(qc|flag)",
        {"flag_values": [1, 2, 3, 4, 9], "flag_meanings": "pass unknown suspect fail missing"},
    ),
    "NASA ocean colour": _FlagConvention(
        r"^qualsst", {"flag_values": range(5), "flag_meanings": "best good suspect bad missing"}
    ),
    "GHRSST": _FlagConvention(
        r"l2pflags",
        {"flag_masks": [1, 2, 4], "flag_meanings": "microwave land ice"},
        rf"{_BAD_PATTERN}|^(land|(sea_)?ice|cloudy?)(_flag)?$",
    ),
}


class QualityFilter(NamedTuple):
    """The flag variable `flag`, which rejects its `meanings` or, if `is_allowlist`, all others."""

    flag: str
    meanings: tuple[FlagMeaning, ...]
    is_allowlist: bool = False

    def find_rejected(self, flags: xr.Variable) -> xr.Variable:
        codes = normalize_codes(flags.values)
        matches = np.zeros(codes.shape, bool)
        for meaning in self.meanings:
            matches |= meaning.match(codes)
        if self.is_allowlist and flags.encoding.get(PARTIAL_KEY):
            matches |= pd.isna(codes)
        return xr.Variable(flags.dims, matches != self.is_allowlist)


def parse_allowed_codes(quality: Any) -> dict[str, list[str]]:
    """Return the codes to keep of each flag variable, from `FLAG:1,2,OTHER:5` or a mapping."""
    if isinstance(quality, Mapping):
        return {str(name): list(map(str, np.atleast_1d(codes))) for name, codes in quality.items()}
    allowed_codes: dict[str, list[str]] = {}
    for part in [] if quality in (None, "none") else str(quality).split(","):
        name, _, code = part.rpartition(":")
        name = name.strip() or next(reversed(allowed_codes), "")
        if not name or not code.strip():
            raise InputError(f"--quality is {quality!r}; give FLAG:CODE,CODE to keep, or none.")
        allowed_codes.setdefault(name, []).append(code)
    return allowed_codes


def check_quality(quality: Any, *datasets: xr.Dataset) -> None:
    for flag in parse_allowed_codes(quality):
        if not any(find_name(flag, dataset.variables) for dataset in datasets):
            raise InputError(f"The data have no flag {flag!r}; correct --quality.")


def find_flag_owners(dataset: xr.Dataset) -> dict[str, set[str]]:
    """Return the variables that each flag describes. A flag that applies to all has none."""
    variables = dataset.variables
    names = {
        normalize_name(name): str(name)
        for name in dataset.data_vars
        if not is_flag(name, variables[name].attrs)
    }
    owners: dict[str, set[str]] = {}
    for name, variable in variables.items():
        for flag in get_ancillary_names(variable.attrs):
            if flag in variables and is_flag(flag, variables[flag].attrs):
                owners.setdefault(flag, set()).add(str(name))
    for flag in map(str, variables):
        stems = strip_affixes(flag, FLAG_NAME_PATTERN, _TEST_PATTERN)
        matches = [names[stem] for stem in stems if stem in names]
        if (
            stems
            and not matches
            and flag not in owners
            and len(stems[-1]) > 2
            and is_flag(flag, variables[flag].attrs)
        ):
            # A flag may abbreviate its variable, as `temp_qc` does `temperature`.
            matches = [name for stem, name in names.items() if stems[-1] in stem]
            matches = matches if len(matches) == 1 else []
        is_general = stems and (not stems[-1] or classify_name(stems[-1]) in ("time", "lon", "lat"))
        if re.fullmatch(GENERAL_FLAG_PATTERN, normalize_name(flag)):
            owners.setdefault(flag, set())
        elif matches and classify_name(matches[0]) not in ("time", "lon", "lat"):
            owners.setdefault(flag, set()).add(matches[0])
        elif is_general and is_flag(flag, variables[flag].attrs):
            owners.setdefault(flag, set())
    return {flag: owners[flag] for flag in owners if TYPE_KEY not in variables[flag].encoding}


def find_quality_filters(
    dataset: xr.Dataset, names: Sequence[str], quality: Any
) -> dict[str, list[QualityFilter]]:
    """Return the filters of each variable in `names`.

    A flag keeps the codes that `quality` lists for it, and otherwise rejects its bad meanings.
    """
    filters: dict[str, list[QualityFilter]] = {name: [] for name in names}
    if quality == "none":
        return filters
    variables, owners = dataset.variables, find_flag_owners(dataset)
    allowed_codes = {
        find_name(flag, variables): codes for flag, codes in parse_allowed_codes(quality).items()
    }
    for flag in dict.fromkeys([*owners, *filter(None, allowed_codes)]):
        for name in filters.keys() & (owners.get(flag) or names):
            if name == flag or not set(variables[flag].dims) <= set(variables[name].dims):
                continue
            if flag in allowed_codes:
                codes = normalize_codes(np.array(allowed_codes[flag]))
                filters[name].append(
                    QualityFilter(flag, tuple(FlagMeaning("", c) for c in codes), True)
                )
            elif meanings := _find_bad_meanings(flag, variables[flag], name, variables[name]):
                filters[name].append(QualityFilter(flag, meanings))
    return filters


def _list_used_codes(flags: xr.Variable, variable: xr.Variable) -> np.ndarray:
    """Return the distinct codes of `flags` where `variable` has a value, reading it in blocks."""
    dim, size = next(iter(flags.sizes.items()), ("", 1))
    step, used_codes = max(_BLOCK_VALUE_COUNT * size // max(variable.size, 1), 1), []
    for start in range(0, size, step):
        indexers = {dim: slice(start, start + step)}
        codes, values = (part.isel(indexers, missing_dims="ignore") for part in (flags, variable))
        observed_mask = values.notnull().any(set(values.dims) - set(flags.dims))
        observed_codes = normalize_codes(codes.values)[observed_mask.transpose(*flags.dims).values]
        used_codes += list(pd.unique(observed_codes))
    return pd.Series(used_codes).dropna().unique()


def _find_bad_meanings(
    flag: str, flags: xr.Variable, name: str, variable: xr.Variable
) -> tuple[FlagMeaning, ...]:
    attrs, rejected_pattern = flags.attrs, _BAD_PATTERN
    labels = [flag, *(attrs.get(key) for key in ("conventions", "convention", "standard_name"))]
    meanings = read_flag_meanings(attrs)
    for convention in _CONVENTIONS.values():
        if any(re.search(convention.pattern, normalize_name(label)) for label in labels):
            meanings = meanings or read_flag_meanings(convention.attrs)
            rejected_pattern = convention.rejected_pattern
    is_declared = bool(meanings)
    if not is_declared:
        codes = _list_used_codes(flags, variable)
        meanings = [FlagMeaning(f"{c}".replace(" ", "_").removesuffix(".0"), c) for c in codes]
    bad_meanings = tuple(item for item in meanings if re.search(rejected_pattern, item.name))
    other_names = sorted(meaning.name for meaning in meanings if meaning not in bad_meanings)
    are_good = all(re.search(_GOOD_PATTERN, other_name) for other_name in other_names)
    if not is_declared and len(other_names) > 1 and not are_good:
        raise InputError(
            f"{flag} flags {name} with {', '.join(other_names)[:60]} and does not say what they "
            f"mean; give those to keep as --quality={flag}:CODE,CODE, or --quality=none."
        )
    return bad_meanings
