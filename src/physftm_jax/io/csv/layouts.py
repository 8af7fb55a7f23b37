"""Reshaping a table so that each row has its own position and time."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from physftm_jax.errors import InputError
from physftm_jax.io.cf.names import DIRECTIONS, UNNAMED_VARIABLE, classify_name
from physftm_jax.io.csv.loading import load_table
from physftm_jax.io.csv.raw_table import DATE_PATTERN, YEAR_PATTERN, RawTable, split_units
from physftm_jax.io.csv.time_names import find_time_parts
from physftm_jax.io.options import ReadOptions
from physftm_jax.io.outputs import expand_path

_POSITION_PATTERN = (
    r"(?im)\b(lat|lon)(?:(?:itude|gitude|g)? *[:=,;\t]|itude |gitude )[\s,;\"]*"
    r"([nsew]?\s*[-+−]?\d(?:[\d. °º'′\"″]|,\d|deg(?:rees?)?)*"
    r"(?:(?:north|south|east|west|[nsew])\b)?)"
)
_MAX_POSITION_ROW_COUNT = 8


def normalize_layout(table: RawTable, read_options: ReadOptions) -> RawTable:
    return _unpivot_dates(_add_positions(table, read_options))


def _add_positions(table: RawTable, read_options: ReadOptions) -> RawTable:
    """Add positions from rows under the header, from `--stations`, or from the preamble."""
    cells, stations = table.cells, read_options.stations
    position_count = sum(classify_name(name) in ("lon", "lat", "x", "y") for name in cells)
    if position_count > (stations is not None):
        return table
    is_position_row = cells.iloc[:_MAX_POSITION_ROW_COUNT, 0].map(
        lambda cell: classify_name(split_units(str(cell))[0]) in DIRECTIONS
    )
    if is_position_row.any():
        rows = is_position_row.index[is_position_row]
        positions = cells.loc[rows].set_index(cells.columns[0]).T
        stations = load_table(positions.rename_axis(index="station", columns=None), ReadOptions())
        return _join_stations(replace(table, cells=cells.drop(rows)), stations)
    if stations is not None:
        source = stations if isinstance(stations, pd.DataFrame) else expand_path(stations)
        return _join_stations(table, load_table(source, read_options, header_required=True))
    return _add_preamble_position(table)


def _add_preamble_position(table: RawTable) -> RawTable:
    matches = re.findall(_POSITION_PATTERN, f"{table.preamble}\n{table.comments}")
    pairs = dict.fromkeys(
        (name.lower(), value.strip().removesuffix('"')) for name, value in matches
    )
    position = dict(pairs.keys())
    if len(position) < len(pairs) or (pairs and not re.search(_POSITION_PATTERN, table.preamble)):
        raise InputError(f"{table.label} states several positions; give each station a file.")
    if table.position_required and len(position) < 2:
        raise InputError(
            f"{table.label} has no position; give --stations=FILE, a table with the columns "
            f"station,lat,lon and a row for {_list_file_ids(table.label)[0]}, or add lines such as "
            "`Latitude: 44.5` and `Longitude: -124.5` above the header."
        )
    columns = pd.DataFrame(position, table.cells.index, dtype=object)
    return replace(table, cells=pd.concat([table.cells, columns], axis=1))


def _list_file_ids(file_name: str) -> list[str]:
    """Return the station names that a file's name may hold, such as 46050 in 46050h2021.txt."""
    stem = re.sub(r"(\.[a-z]\w*)+$", "", file_name.casefold())
    ndbc_ids = re.findall(r"^([a-z\d]{5})[a-z\d]\d{4}$", stem)
    return [*ndbc_ids, stem, *re.split(r"[\W_]+", stem)]


def _normalize_ids(ids: pd.Series | pd.Index) -> pd.Series | pd.Index:
    return ids.astype(str).str.strip().str.normalize("NFC").str.casefold()


def _join_stations(table: RawTable, stations: RawTable) -> RawTable:
    """Add the positions of the stations that a column, the titles or the file's name identify."""
    types = {name: classify_name(name) for name in table.cells}
    position_names = [name for name in stations.cells if classify_name(name) in DIRECTIONS]
    id_names = [name for name in stations.cells if classify_name(name) == "station"]
    station_columns = [name for name in types if types[name] == "station"]
    for id_name in id_names or stations.cells.columns[:1]:
        ids = _normalize_ids(stations.cells[id_name])
        matching_columns = [
            name for name in station_columns if _normalize_ids(table.cells[name]).isin(ids).any()
        ]
        is_station = _normalize_ids(table.cells.columns).isin(ids)
        file_ids = set(ids).intersection(_list_file_ids(table.label))
        if matching_columns:
            row_ids = table.cells[matching_columns[0]]
        elif is_station.any():
            time_names = set(find_time_parts(types).values())
            names = [
                name
                for name, matches in zip(types, is_station, strict=True)
                if matches or not (types[name] or name in time_names or _has_dates(table, name))
            ]
            table = _unpivot(table, names, "station")
            row_ids = table.cells["station"]
        elif not station_columns and (
            len(file_ids) == 1 or (len(ids) == 1 and id_name in position_names)
        ):
            row_ids = pd.Series(next(iter(file_ids or ids)), table.cells.index)
        else:
            continue
        break
    else:
        raise InputError(
            f"{stations.label} names no station of {table.label}; use the same names or, for a "
            f"file of one station, call it {_list_file_ids(table.label)[0]}."
        )
    positions = stations.cells[position_names].assign(id=ids).drop_duplicates().set_index("id")
    if positions.index.has_duplicates:
        duplicate = positions.index[positions.index.duplicated()][0]
        raise InputError(f"{stations.label} has two positions for {duplicate!r}; keep one.")
    codes, distinct_ids = pd.factorize(row_ids, use_na_sentinel=False)
    indices = positions.index.get_indexer(_normalize_ids(distinct_ids))
    if (indices < 0).any():
        unknown_id = distinct_ids[indices.argmin()]
        raise InputError(f"{stations.label} has no position for {unknown_id!r}; add it.")
    positions = positions.drop(columns=table.cells.columns, errors="ignore")
    cells = pd.concat([table.cells, positions.iloc[indices[codes]].set_axis(row_ids.index)], axis=1)
    return replace(table, cells=cells, units={**stations.units, **table.units})


def _has_dates(table: RawTable, name: str) -> bool:
    return re.match(DATE_PATTERN, str(table.cells[name].iloc[0])) is not None


def _unpivot_dates(table: RawTable) -> RawTable:
    names = [name for name in table.cells if re.match(DATE_PATTERN, name)]
    years = [name for name in table.cells if re.fullmatch(YEAR_PATTERN, name)]
    if not names and len(years) > 1:
        names = years
    return _unpivot(table, names, "time") if names else table


def _unpivot(table: RawTable, names: list[str], key_name: str) -> RawTable:
    """Return a row for each cell of the columns `names`, with its column's name in `key_name`."""
    units = {table.units.get(name) or "" for name in names}
    if len(units) > 1:
        raise InputError(
            f"{table.label} has columns in {' and '.join(sorted(units))}; convert them."
        )
    index, other_cells = table.cells.index, table.cells.drop(columns=names)
    for name in other_cells.columns.intersection([key_name, UNNAMED_VARIABLE]):
        raise InputError(
            f"{table.label} has a column for each {key_name} and also one called {name}; drop it "
            f"with --columns={name}=none."
        )
    cells = other_cells.iloc[np.tile(np.arange(len(index)), len(names))].reset_index(drop=True)
    cells[key_name] = pd.Series(np.repeat(np.array(names, object), len(index)), dtype=object)
    cells[UNNAMED_VARIABLE] = table.cells[names].to_numpy().ravel("F")

    def locate_row(row: int) -> str:
        return f"{table.locate_row(index[row % len(index)])}, column {names[row // len(index)]}"

    units_by_name = {**table.units, UNNAMED_VARIABLE: units.pop()}
    return replace(table, cells=cells, units=units_by_name, locate_row=locate_row)
