"""The CF attributes that name other variables or dimensions."""

import re
from collections.abc import Hashable, Iterable, Set
from typing import Any

import xarray as xr

# These hold names, each of which is meaningful without the others.
_NAME_LISTS = ("coordinates", "ancillary_variables")
# These are valid only if all their names exist. Words that end in a colon are keywords.
_COMPLETE_REFERENCES = (
    *("bounds", "climatology", "formula_terms", "geometry", "mesh"),
    *("sample_dimension", "instance_dimension"),
)
LINK_ATTRIBUTES = ("grid_mapping", "cell_measures", *_COMPLETE_REFERENCES)
# `name: [name: ...] method [qualifiers] [(comment)]`
_CELL_METHOD = re.compile(r"((?:[^\s:()]+:\s*)+)(?:\([^)]*\)|\s+|[^\s:()]+(?=[\s(]|$))*")


def get_link(variable: Any, key: str) -> str:
    """Return the attribute `key`, which xarray moves to `encoding` with `decode_coords="all"`."""
    link = variable.attrs.get(key, getattr(variable, "encoding", {}).get(key))
    return link if isinstance(link, str) else ""


def _parse_names(key: str, link: str) -> list[str]:
    return (link.replace(":", " ") if key == "grid_mapping" else re.sub(r"\S+:", " ", link)).split()


def find_linked_names(
    variables: Iterable[xr.Variable], keys: Iterable[str] = LINK_ATTRIBUTES
) -> set[str]:
    """Return the names that the attributes `keys` of `variables` refer to."""
    links = [(key, get_link(variable, key)) for variable in variables for key in keys]
    return {name for key, link in links for name in _parse_names(key, link)}


def _filter_link(key: str, link: str, names: Set[Hashable]) -> str:
    """Return the entries of `link` whose names all exist."""
    if key in _NAME_LISTS:
        entries = link.split()
    elif key in _COMPLETE_REFERENCES:
        entries = [link]
    else:
        entries = re.split(r"\s+(?=\S+:)", link)
    valid_entries = [entry for entry in entries if set(_parse_names(key, entry)) <= names]
    return link if valid_entries == entries else " ".join(valid_entries)


def remove_dangling_references(attrs: dict[Any, Any], names: Set[Hashable]) -> None:
    """Remove from `attrs` the references to anything but the variables and dimensions `names`."""
    for key in attrs.keys() & {*LINK_ATTRIBUTES, *_NAME_LISTS}:
        if link := _filter_link(key, str(attrs[key]), names):
            attrs[key] = link
            continue
        del attrs[key]
        if key == "mesh":
            attrs.pop("location", None)
        if key == "formula_terms" and "standard_name" in attrs:
            # A parametric vertical coordinate's standard name requires its formula.
            attrs.setdefault("long_name", attrs.pop("standard_name"))
            attrs.pop("computed_standard_name", None)


def remove_dangling_cell_methods(attrs: dict[Any, Any], names: Set[Hashable]) -> None:
    """Keep the entries of `cell_methods` that apply to the area or to the coordinates `names`."""
    entries = list(_CELL_METHOD.finditer(str(attrs.get("cell_methods", ""))))
    valid_entries = [e for e in entries if set(e[1].replace(":", " ").split()) <= {*names, "area"}]
    if not valid_entries:
        attrs.pop("cell_methods", None)
    elif valid_entries != entries:
        attrs["cell_methods"] = " ".join(entry[0].strip() for entry in valid_entries)
