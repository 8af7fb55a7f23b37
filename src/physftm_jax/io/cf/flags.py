"""CF flag variables: recognising them, and testing their meanings."""

import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from physftm_jax.io.cf.names import classify_name, normalize_name

FLAG_ATTRIBUTES = {"flag_values", "flag_masks", "flag_meanings"}
FLAG_NAME_PATTERN = r"(qc|qa|quality|qual|qartod)(flags?|level|code|control)?|flags?|qf"
# The names of flags that apply to every variable.
GENERAL_FLAG_PATTERN = rf"(position|time|juld|pres|depth|l2p)?({FLAG_NAME_PATTERN}|qcagg)"

_FLAG_WORDS = {"qc", "qca", "qcr", "qf", "qual", "qartod", "flag", "flags"}
_DIMENSIONLESS_UNITS = ("", "1", "none", "na", "flag", "flags", "unitless", "dimensionless")
_CATEGORY_PATTERN = r"flag|mask|type|class|phase|quality|status|unknown"


class FlagMeaning(NamedTuple):
    """A flag has this meaning where `flag & mask == value` or, without a mask, `flag == value`."""

    name: str
    value: Any
    mask: int | None = None

    def match(self, codes: np.ndarray) -> np.ndarray:
        """Return where `codes`, from `normalize_codes`, have this meaning."""
        if self.mask is None:
            return np.asarray(codes == self.value)
        is_present = pd.notna(codes)
        bits = np.where(is_present, codes, 0).astype(np.int64)
        return is_present & ((bits ^ int(self.value)) & self.mask == 0)


def normalize_codes(values: np.ndarray) -> np.ndarray:
    """Return flags as numbers if they are or spell numbers, and otherwise as lower-case text."""
    if values.dtype.kind in "iufb":
        return values
    index, distinct = pd.factorize(values.ravel(), use_na_sentinel=False)
    texts = pd.Series([code.decode() if isinstance(code, bytes) else code for code in distinct])
    texts = texts.fillna("").astype(str).str.strip().str.lower()
    numbers = pd.to_numeric(texts, errors="coerce")
    codes = numbers.astype(object).where(numbers.notna() | (texts == ""), texts)
    return codes.to_numpy()[index].reshape(values.shape)


def read_flag_codes(attrs: Mapping[Any, Any], key: str) -> np.ndarray:
    """Return the attribute `key` as a 1-D array. Some producers write it as text."""
    codes = attrs.get(key, ())
    codes = re.findall(r"-?\d+", codes) if isinstance(codes, str) else codes
    return normalize_codes(np.atleast_1d(codes))


def read_flag_meanings(attrs: Mapping[Any, Any]) -> list[FlagMeaning]:
    """Return the meanings that `attrs` declare, or none if the attributes disagree in length."""
    names = " ".join(map(str, np.atleast_1d(attrs.get("flag_meanings", "")))).lower().split()
    values, masks = (read_flag_codes(attrs, key) for key in ("flag_values", "flag_masks"))
    if len(masks) != len(names):
        return list(map(FlagMeaning, names, values)) if len(values) == len(names) else []
    values = values if len(values) == len(names) else masks
    # The top bit of a signed mask is stored as a negative number.
    modulus = 256 ** min(masks.dtype.itemsize, 4)
    return list(map(FlagMeaning, names, values, (int(mask) % modulus for mask in masks)))


def _has_flag_name(name: Hashable) -> bool:
    words = {word.lower() for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", str(name))}
    return bool(words & _FLAG_WORDS or re.fullmatch(GENERAL_FLAG_PATTERN, normalize_name(name)))


def _is_dimensionless(attrs: Mapping[Any, Any]) -> bool:
    units = str(attrs.get("units", ""))
    return units != "%" and normalize_name(units) in _DIMENSIONLESS_UNITS


def has_embedded_codes(name: Hashable, attrs: Mapping[Any, Any]) -> bool:
    """Return whether a variable is a field in which `flag_values` mark cells without a value.

    Such a field has physical units or a physical standard name, or codes that do not enumerate
    categories from 0 or 1.
    """
    if "flag_values" not in attrs or "flag_masks" in attrs or _has_flag_name(name):
        return False
    standard_name = str(attrs.get("standard_name", "unknown"))
    is_physical = not (_is_dimensionless(attrs) and re.search(_CATEGORY_PATTERN, standard_name))
    is_category = classify_name(name) or re.search(_CATEGORY_PATTERN, normalize_name(name))
    return is_physical or not (is_category or {0, 1} & set(read_flag_codes(attrs, "flag_values")))


def is_flag(name: Hashable, attrs: Mapping[Any, Any]) -> bool:
    """Return whether a variable holds flags, and no measurements."""
    if FLAG_ATTRIBUTES & attrs.keys():
        return not has_embedded_codes(name, attrs)
    is_named = _has_flag_name(name) or str(attrs.get("standard_name")).endswith("_flag")
    return is_named and _is_dimensionless(attrs)
