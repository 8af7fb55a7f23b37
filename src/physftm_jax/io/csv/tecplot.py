"""Tecplot's ASCII format as a raw table, with a row for each node of each zone."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from physftm_jax.errors import InputError
from physftm_jax.io.cf.names import classify_name
from physftm_jax.io.csv.raw_table import (
    RawTable,
    check_column_count,
    check_unique_names,
    split_units,
)
from physftm_jax.io.limits import check_memory

_QUOTED = r'"[^"\n]*"'
_KEYWORD_PATTERN = re.compile(
    rf"(?i){_QUOTED}|(?<![^\s,])(VARIABLES(?=\s*=)|(?:TITLE|FILETYPE)(?=\s*=)|"
    r"(?:ZONE|TEXT|GEOMETRY|CUSTOMLABELS|DATASETAUXDATA|VARAUXDATA)(?![^\s,]))"
)
_DATA_LINE_PATTERN = re.compile(r"(?i)\s*[-+]?(?:\.?\d|(?:nan|inf)\b)")
_PARAMETER_PATTERN = rf'(\w+)\s*=\s*({_QUOTED}|\([^)]*\)|[^\s,"]+)'
# The last word of a name such as "U m/s", but not of "X Velocity".
_UNITS_PATTERN = r"[mcuµk]?m|m?s|pix(?:els?)?|px|[hkM]?Pa|K|deg\w*|°\w*|\S+/\S+"
_BYTES_PER_VALUE = 32


def is_tecplot(lines: Sequence[str]) -> bool:
    text = "".join(line for line in lines[:100] if not line.lstrip().startswith("#"))
    starts_with_record = re.match(r"(?i)\s*(TITLE|FILETYPE|VARIABLES)\s*=", text)
    if not (starts_with_record and re.search(r"(?i)\bVARIABLES\s*=", text)):
        return False
    # A delimited table can have such lines above its header, which then reads as further titles.
    title_count = 0
    for keyword, text, data_lines in _split_records(lines):
        if keyword == "ZONE" and re.match(r"[\s,]*\w+\s*=", text):
            return True
        title_count = len(_parse_titles(text)) if keyword == "VARIABLES" else title_count
        if data_lines:
            row_width = len(data_lines[0].replace(",", " ").split())
            return title_count == row_width and (keyword == "VARIABLES" or text.count("\n") < 2)
    return not any(re.match(r"[^=\"]*[,;\t][^=]*$", line) for line in lines[:100])


def _parse_titles(text: str) -> list[str]:
    return ["".join(groups) for groups in re.findall(r'"([^"]*)"|\'([^\']*)\'|([^\s,="]+)', text)]


def parse_tecplot(label: str, lines: list[str]) -> RawTable:
    """Parse ordered and finite-element zones. SOLUTIONTIME becomes the column `time`."""
    titles: list[str] = []
    zones: list[np.ndarray] = []
    times: list[str | None] = []
    for keyword, text, data_lines in _split_records(lines):
        if keyword == "VARIABLES":
            new_titles = _parse_titles(text)
            if titles not in ([], new_titles):
                raise InputError(f"{label} changes its VARIABLES; give each part its own file.")
            check_column_count(label, len(titles := new_titles))
        if titles and (keyword == "ZONE" or (data_lines and keyword != "GEOMETRY")):
            pairs = re.findall(_PARAMETER_PATTERN, text) if keyword == "ZONE" else []
            parameters = {key.upper(): value.strip('"').upper() for key, value in pairs}
            zone_label = f"{label}, zone {len(zones) + 1}"
            zones.append(_parse_zone(zone_label, parameters, data_lines, len(titles), zones))
            times.append(parameters.get("SOLUTIONTIME"))
    if not sum(map(len, zones)):
        raise InputError(f"{label} has a header and no rows; give a table with values.")
    names, units = zip(*map(_split_title, titles), strict=True)
    check_unique_names(label, names)
    cells = pd.DataFrame(np.concatenate(zones), columns=names, dtype=object)
    _insert_times(label, cells, times, list(map(len, zones)))
    return RawTable(
        label,
        cells,
        dict(zip(names, units, strict=True)),
        preamble="".join(line for line in lines[:100] if line.startswith("#")),
        locate_row=lambda row: f"point {row + 1}",
    )


def _split_title(title: str) -> tuple[str, str]:
    match = re.fullmatch(rf"([^\[(]+?),? +(?![\[(])({_UNITS_PATTERN})", title.strip())
    return (match[1], match[2]) if match else split_units(title)


def _split_records(lines: Sequence[str]) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each record's keyword, its text, and the lines of numbers that follow it."""
    keyword, text, data_lines = "", "", []
    for line in lines:
        if _DATA_LINE_PATTERN.match(line) and not text.rstrip().endswith("="):
            data_lines.append(line)
        elif not line.lstrip().startswith("#"):
            start = 0
            for match in _KEYWORD_PATTERN.finditer(line):
                if match[1]:
                    yield keyword, text + line[start : match.start()], data_lines
                    keyword, text, data_lines, start = match[1].upper(), "", [], match.end()
            text += line[start:]
    yield keyword, text, data_lines


def _parse_zone(
    label: str,
    parameters: dict[str, str],
    lines: list[str],
    variable_count: int,
    previous_zones: list[np.ndarray],
) -> np.ndarray:
    """Return the zone's cells [node, variable]."""
    for key in ("VARLOCATION", "PASSIVEVARLIST", "D"):
        if key in parameters and (key != "VARLOCATION" or "CELL" in parameters[key]):
            raise InputError(
                f"{label} has {key}={parameters[key]}, which is not supported; export every "
                "variable at the nodes, with DATAPACKING=POINT."
            )
    columns = _get_shared_columns(label, parameters.get("VARSHARELIST", ""), previous_zones)
    indices = [index for index in range(variable_count) if index not in columns]
    width = max(len(indices), 1)
    values = _split_values(label, lines)
    packing = parameters.get("DATAPACKING", parameters.get("F", ""))
    if not packing and len(_split_values(label, lines[:1])) != len(indices):
        raise InputError(f"{label} has no packing; add DATAPACKING=POINT or DATAPACKING=BLOCK.")

    mesh_size = parameters.get("NODES", parameters.get("N"))
    sizes = [mesh_size] if mesh_size else [parameters[key] for key in "IJK" if key in parameters]
    if not all(map(str.isdecimal, sizes)):
        raise InputError(f"{label} has the size {' × '.join(sizes)}; give whole numbers.")
    node_count = math.prod(map(int, sizes)) if sizes else math.ceil(len(values) / width)
    value_count = node_count * len(indices)
    # A finite-element zone's connectivity follows its values.
    is_complete = len(values) >= value_count if mesh_size else len(values) == value_count
    if not is_complete or any(len(column) != node_count for column in columns.values()):
        raise InputError(
            f"{label} has {len(values):,} values, and {node_count:,} nodes of {len(indices)} "
            f"variables need {value_count:,}; export the file again."
        )
    array = np.array(values[:value_count], object)
    array = array.reshape((node_count, len(indices)), order="F" if "BLOCK" in packing else "C")
    columns |= dict(zip(indices, array.T, strict=True))
    return np.column_stack([columns[index] for index in range(variable_count)])


def _split_values(label: str, lines: list[str]) -> list[str]:
    """Return the values, with Fortran's exponents (`1D3`) and repeats (`4*0.5`) resolved."""
    text = " ".join(lines).replace(",", " ").replace("D", "E").replace("d", "e")
    if "*" in text:
        pattern = r"(?<!\S)(\d{1,12})\*(\S+)"
        size = sum(int(count) * len(value) for count, value in re.findall(pattern, text))
        check_memory(_BYTES_PER_VALUE * size, f"Reading {label}", "use netCDF")
        text = re.sub(pattern, lambda match: " ".join([match[2]] * int(match[1])), text)
    return text.split()


def _get_shared_columns(label: str, text: str, zones: list[np.ndarray]) -> dict[int, np.ndarray]:
    """Return the columns by index that a VARSHARELIST such as `([1-2,4]=1)` takes from `zones`."""
    columns: dict[int, np.ndarray] = {}
    for ranges, zone_number in re.findall(r"\[([^\]]*)\](?:\s*=\s*(\d+))?", text):
        zone_index = int(zone_number or len(zones)) - 1
        if not 0 <= zone_index < len(zones):
            raise InputError(f"{label} shares variables with a zone that it lacks; export both.")
        for first, last in re.findall(r"(\d+)(?:\s*-\s*(\d+))?", ranges):
            indices = range(zones[zone_index].shape[1])[int(first) - 1 : int(last or first)]
            columns |= {index: zones[zone_index][:, index] for index in indices}
    return columns


def _insert_times(
    label: str, cells: pd.DataFrame, times: list[str | None], node_counts: list[int]
) -> None:
    types = {name: classify_name(name) for name in cells}
    position_names = [name for name in cells if types[name] in ("lon", "lat", "x", "y", "z")]
    # A `T` that follows the position is a temperature, as it is in any table that has a `time`.
    has_temperature = "T" in cells.columns[1:] and len(position_names) > 1
    if any(types[name] == "time" and not (name == "T" and has_temperature) for name in cells):
        return
    if None in times and any(times):
        raise InputError(
            f"{label} has several frames, and zone {times.index(None) + 1} has no time; add "
            "SOLUTIONTIME=VALUE to every ZONE."
        )
    time_cells = np.repeat([(time or "0").replace("D", "E") for time in times], node_counts)
    keys = cells[position_names or list(cells.columns[:2])].assign(time=time_cells)
    # The blocks of one frame share their edges at most, and a boundary zone repeats their values.
    is_repeat, is_copy = keys.duplicated(), cells.assign(time=time_cells).duplicated()
    for index, (start, stop) in enumerate(itertools.pairwise(np.cumsum(node_counts))):
        is_boundary = any(times) and is_copy.iloc[start:stop].all()
        if stop > start and is_repeat.iloc[start:stop].all() and not is_boundary:
            raise InputError(
                f"{label} has several frames, and zone {index + 2} has no time of its own; give "
                "the ZONE of each frame a different SOLUTIONTIME=VALUE."
            )
    if any(times) or has_temperature:
        cells.insert(0, "time", pd.Series(time_cells, dtype=object))
