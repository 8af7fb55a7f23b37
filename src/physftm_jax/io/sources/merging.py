"""Merging the observations of all datasets into one table, on shared axes and in shared units."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from physftm_jax.basis.axes import Axis
from physftm_jax.errors import InputError
from physftm_jax.inference.model import BaseModel, Channel
from physftm_jax.inference.scatter import Scatter
from physftm_jax.io.cf.names import find_name
from physftm_jax.io.cf.values import check_sentinels
from physftm_jax.io.limits import check_memory
from physftm_jax.io.options import Names, ReadOptions
from physftm_jax.io.sources.conversion import MAX_TEMPERATURE_SHIFT, get_field_conversion
from physftm_jax.io.sources.domain import DomainMask
from physftm_jax.io.sources.observation_table import ObservationTable
from physftm_jax.io.sources.pairing import choose_variables, find_time_origin, require_axes
from physftm_jax.io.sources.point_dataset import PointDataset
from physftm_jax.io.units import are_same_units, get_units, is_temperature

# For each number in a row, with the copies that sorting and solving make.
_BYTES_PER_NUMBER = 8 * 8


class _Column(NamedTuple):
    """One dataset's values and error variances of a channel, as views that are converted
    in place."""

    label: str
    units: str
    values: np.ndarray
    variances: np.ndarray


def merge_sources(
    datasets: Sequence[PointDataset],
    axes: Sequence[Axis],
    variables: Names,
    model: BaseModel | None,
    read_options: ReadOptions,
    mask: DomainMask | None = None,
) -> ObservationTable:
    """Return all observations, in the units of `model` or of the first dataset that states any."""
    axis_names = [require_axes(points, axes) for points in datasets]
    channels = choose_variables(datasets, axis_names, variables, model)
    origin, time_units = find_time_origin(datasets)
    dropped_counts: Counter[str] = Counter()
    parts, units, notes, dtypes = [], [], [], {np.dtype(np.float32)}
    for points, position_names in zip(datasets, axis_names, strict=True):
        names = [
            points.find_variable(name, attrs, len(channels) == 1)
            for name, attrs in channels.items()
        ]
        if not any(names):
            raise InputError(
                f"{points.label} has none of {', '.join(channels)}; it holds "
                f"{', '.join(points.list_measurements(position_names)) or 'no numbers'}. Choose "
                f"with --variables, or pair them as --columns={next(iter(channels))}=COLUMN."
            )
        parts.append(
            _read_rows(
                points, axes, position_names, names, origin, read_options.quality, dropped_counts
            )
        )
        if not points.is_table:
            _check_sentinels(points, names, parts[-1], axes, mask or DomainMask())
        used_names = {*names, *position_names}
        unused_names = [name for name in points.unexplained if name not in used_names]
        if unused_names and not (variables or model or points.is_grid):
            notes.append(f"Left out {', '.join(unused_names)} of {points.label}.")
        units.append([get_units(points.dataset.variables[name]) if name else "" for name in names])
        dtypes |= {points.dataset.variables[name].dtype for name in names if name}
    if origin is None and "time" not in read_options.columns:
        _check_distinct_positions(datasets, parts)
    for index, (name, attrs) in enumerate(channels.items()):
        columns = [
            _Column(points.label, part_units[index], part.values[:, index], part.errors[:, index])
            for points, part_units, part in zip(datasets, units, parts, strict=True)
        ]
        trained = None if model is None else model.channels[index]
        candidates = [trained.units if trained else "", *(column.units for column in columns)]
        if target_units := next(filter(None, candidates), ""):
            attrs["units"] = target_units
            notes += _convert_columns(name, attrs, columns, target_units, trained)
        if not target_units or (
            find_name(name, read_options.units) and is_temperature(target_units)
        ):
            _check_temperature_scales(name, columns)
    rows = Scatter(*map(np.concatenate, zip(*parts, strict=True)))
    table = ObservationTable(
        axes, channels, rows, origin, time_units, np.result_type(*dtypes), dropped_counts, notes
    )
    table.check_observed()
    return table


def _read_rows(
    points: PointDataset,
    axes: Sequence[Axis],
    position_names: Sequence[str],
    names: Sequence[str | None],
    origin: Any,
    quality: Any,
    dropped_counts: Counter[str],
) -> Scatter:
    """Return a row for each point at which one of `names` is observed.

    None is an absent channel.
    """
    sizes = points.get_sizes([*names, *position_names, points.time])
    located_dims = points.get_sizes([*position_names, points.time])
    if free_dims := [dim for dim, size in sizes.items() if size > 1 and dim not in located_dims]:
        raise InputError(
            f"Nothing places {free_dims[0]} of {points.label} in space or time; select one "
            f"value of it, or give --columns=time={free_dims[0]} or --columns=z={free_dims[0]}."
        )
    task = f"Reading {points.label} as points", "crop it in space or in time"
    check_memory(8 * 3 * len(names) * np.prod([*sizes.values()], dtype=float), *task)
    absent, present_names = xr.Variable((), np.nan), list(filter(None, names))
    arrays = points.read_values(present_names, quality, dropped_counts)
    cells = np.nonzero(
        np.any([array.notnull().set_dims(sizes).values for array in arrays.values()], 0)
    )
    check_memory(_BYTES_PER_NUMBER * len(cells[0]) * (len(axes) + 1 + 2 * len(names)), *task)

    def stack_columns(variables: Sequence[xr.Variable | None]) -> np.ndarray:
        columns = [(absent if v is None else v).set_dims(sizes).values[cells] for v in variables]
        return np.stack(columns, -1, dtype=np.float64)

    positions = stack_columns(list(map(points.read_positions, position_names, axes)))
    times = stack_columns(
        [xr.Variable((), 0) if origin is None else points.read_elapsed_time(origin)]
    )[:, 0]
    is_only_channel = len(present_names) == 1
    errors = pd.DataFrame(
        stack_columns([points.read_errors(n, is_only_channel) if n else None for n in names])
    )
    # A value without an error, among others with one, gets their median.
    variances = errors.fillna(errors.median()).fillna(0).to_numpy() ** 2
    rows = Scatter(
        positions, times, stack_columns([arrays.get(name or "") for name in names]), variances
    )
    is_unlocated = np.isnan(positions).any(1) | np.isnan(times)
    dropped_counts["without a position or a time"] += int(
        (~np.isnan(rows.values[is_unlocated])).sum()
    )
    return rows.take(~is_unlocated)


def _check_sentinels(
    points: PointDataset,
    names: Sequence[str | None],
    rows: Scatter,
    axes: Sequence[Axis],
    mask: DomainMask,
) -> None:
    """Raise `InputError` for an undeclared fill value inside the domain."""
    for name, values in zip(names, rows.values.T, strict=True):
        if name is None:
            continue
        try:
            check_sentinels(values, points.dataset[name], points.label)
        except InputError:
            is_inside = np.broadcast_to(mask.sample(axes, list(rows.positions.T)), len(values))
            check_sentinels(values[is_inside], points.dataset[name], points.label)


def _check_distinct_positions(datasets: Sequence[PointDataset], parts: Sequence[Scatter]) -> None:
    """Raise `InputError` if files without times measure the same positions again, as frames do."""
    keys = list(range(parts[0].positions.shape[1]))
    for points, part in zip(datasets[1:], parts[1:], strict=True):
        first, second = (pd.DataFrame(np.c_[p.positions, p.values]) for p in (parts[0], part))
        first, second = (table.drop_duplicates(keys).set_index(keys) for table in (first, second))
        differences = first.sub(second).abs().max(axis=1)
        if (differences > 0).sum() > min(len(first), len(second)) / 2:
            raise InputError(
                f"{datasets[0].label} and {points.label} have no times, and other values at "
                "the same positions; give --columns=time=file if each file is a frame that "
                "its name dates or numbers, or --columns=time=none to merge them."
            )


def _check_temperature_scales(name: str, columns: Sequence[_Column]) -> None:
    """Raise `InputError` if columns without units of their own look like K and degrees Celsius."""
    if len(columns) < 2:
        return
    means = pd.Series(
        [pd.Series(column.values).mean() for column in columns], [c.label for c in columns]
    )
    celsius, kelvin = means[means.between(-60, 60)], means[means.between(215, 335)]
    if len(celsius) and len(kelvin):
        raise InputError(
            f"{name} averages {celsius.iloc[0]:.4g} in {celsius.index[0]} and "
            f"{kelvin.iloc[0]:.4g} in {kelvin.index[0]}, like °C and K; state each one's "
            f"units in its file, or as --units={name}=UNITS if they are one and no temperature."
        )


def _convert_columns(
    name: str,
    attrs: Mapping[Any, Any],
    columns: Sequence[_Column],
    target_units: str,
    trained: Channel | None,
) -> list[str]:
    """Convert `columns` to `target_units` in place, and return notes that say so.

    A column that states no units, or whose zero moves, must then resemble the others.
    """
    references = [column.values for column in columns if are_same_units(column.units, target_units)]
    reference = np.concatenate([*references, []])
    reference, notes = reference[~np.isnan(reference)], []
    expected_mean, expected_std = (
        (reference.mean(), reference.std()) if reference.size else (np.nan, np.nan)
    )
    if trained and not reference.size and not trained.logarithm:
        expected_mean, expected_std = trained.mean, trained.std
    for label, units, values, variances in columns:
        if are_same_units(units, target_units) or np.isnan(values).all():
            continue
        scale, offset = get_field_conversion(name, attrs, units, target_units) if units else (1, 0)
        values[:] = values * scale + offset
        variances *= scale**2
        mean, std = np.nanmean(values), np.nanstd(values)
        is_shifted = abs(mean - expected_mean) > (
            MAX_TEMPERATURE_SHIFT if units else 5 * max(expected_std, std)
        )
        is_rescaled = std > 8 * expected_std or (std < expected_std / 30 and len(values) > 30)
        if (offset and is_shifted) or (not units and (is_shifted or is_rescaled)):
            remedy = "convert it yourself" if units else f"state them as --units={name}=UNITS"
            raise InputError(
                f"{name} of {label} {'in ' + units if units else 'has no units, and'} would be "
                f"{mean:.4g} ± {std:.2g} {target_units}, and elsewhere it is {expected_mean:.4g} ± "
                f"{expected_std:.2g}; {remedy}."
            )
        notes.append(
            f"Converted {name} of {label} from {units} to {target_units}."
            if units
            else f"{name} of {label} has no units, and is taken to be in {target_units}."
        )
    return notes
