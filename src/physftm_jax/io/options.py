"""The options that state what an input file leaves undeclared, and parsers for their syntax."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from physftm_jax.errors import InputError
from physftm_jax.io.cf.names import DIRECTIONS, classify_name, find_name, normalize_name

Names = str | Sequence[str] | None

_CHOICES = {"decimal": ("point", "comma"), "date_order": ("dmy", "mdy", "ymd")}


def parse_names(names: Names) -> list[str]:
    """Return the names of a sequence, or of comma-separated text."""
    parts = names.split(",") if isinstance(names, str) else names or ()
    return [name.strip() for name in parts if name.strip()]


def parse_pairs(value: Any, flag: str) -> dict[str, str]:
    """Return the NAME=VALUE pairs of a mapping, or of comma-separated text given as `--flag`."""
    if isinstance(value, Mapping) or not value:
        return {str(name): str(item) for name, item in (value or {}).items()}
    parts = [part.partition("=") for part in str(value).split(",") if part.strip()]
    if not all(name.strip() and item.strip() for name, _, item in parts):
        raise InputError(f"--{flag} is {value!r}; give NAME=VALUE pairs, separated by commas.")
    return {name.strip(): item.strip() for name, _, item in parts}


def _parse_markers(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{name}={marker}" for name in value for marker in _parse_markers(value[name])]
    markers = value.split(",") if isinstance(value, str) else [] if value is None else value
    markers = markers if isinstance(markers, list | tuple) else [markers]
    return [str(marker).strip() for marker in markers]


@dataclass(frozen=True)
class ReadOptions:
    """Each field is the flag of the same name."""

    quality: Any = None
    columns: Any = None
    header: Any = None
    units: Any = None
    missing: Any = None
    decimal: str | None = None
    date_order: str | None = None
    timezone: str | None = None
    stations: Any = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(f"--{name} is {value!r}; use {' or '.join(choices)}.")
        for name in ("columns", "units"):
            object.__setattr__(self, name, parse_pairs(getattr(self, name), name))
        object.__setattr__(self, "header", parse_names(self.header))
        object.__setattr__(self, "missing", _parse_markers(self.missing))

    @classmethod
    def split(cls, arguments: Mapping[str, Any]) -> tuple["ReadOptions", dict[str, Any]]:
        """Return the options among the keyword `arguments`, and the remaining arguments."""
        names = {field.name for field in dataclasses.fields(cls)}
        remaining = {name: value for name, value in arguments.items() if name not in names}
        return cls(**{name: arguments[name] for name in names & arguments.keys()}), remaining

    def get_missing_markers(self, name: Hashable) -> list[str]:
        """Return the markers of `--missing` for variable `name`: bare ones, and `name=MARKER`.

        The marker `none` says that sentinel values are data.
        """
        parts = [marker.rpartition("=") for marker in self.missing]
        return [
            marker.strip()
            for owner, _, marker in parts
            if not owner or normalize_name(owner) == normalize_name(name)
        ]


def resolve_column_names(
    names: Iterable[Hashable], read_options: ReadOptions
) -> dict[str, str | None]:
    """Return the new name that `--columns` gives each of `names`, or None for one that it drops.

    A column that is named as a coordinate replaces the others of that type.
    """
    labels = list(map(str, names))
    new_names: dict[str, str | None] = {}
    for new_name, old_name in read_options.columns.items():
        match = find_name(old_name, labels)
        if old_name == "none" or match:
            replaced = [*filter(None, [find_name(new_name, labels)])]
            if (column_type := classify_name(new_name)) in ("time", *DIRECTIONS):
                replaced += [label for label in labels if classify_name(label) == column_type]
            new_names = dict.fromkeys(replaced) | new_names
        if match:
            new_names[match] = new_name
    return new_names
