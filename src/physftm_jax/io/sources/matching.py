"""Fitting gridded data to a model: its variables, its units, and its axes on the unit cube."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.inference.learned import LearnedModel
from physftm_jax.inference.model import BaseModel, Channel, inside
from physftm_jax.io.cf.coordinates import (
    find_matching_axis,
    get_axis_coordinate,
    get_axis_points,
    is_longitude,
    wrap_longitudes,
)
from physftm_jax.io.cf.vertical import convert_vertical_units
from physftm_jax.io.options import Names, parse_names
from physftm_jax.io.sources.conversion import check_shift, estimate_level, get_field_conversion
from physftm_jax.io.sources.domain import DomainMask
from physftm_jax.io.sources.gridded import GriddedSource, open_gridded_source, parse_boundaries
from physftm_jax.io.units import are_convertible, are_same_units, get_conversion, get_units

ModelType = TypeVar("ModelType", bound=BaseModel)


class MaskedGrid(NamedTuple):
    """A grid on the model's unit cube, and its domain if it has land."""

    coordinates: list[np.ndarray]
    domain: np.ndarray | None

    @property
    def inside(self) -> np.ndarray:
        return inside(self.domain, [len(x) for x in self.coordinates])


def get_model_variables(model: BaseModel, variables: Names) -> list[str]:
    """Return the data's name for each of the channels of `model`."""
    channel_names = [channel.name for channel in model.channels]
    names = parse_names(variables) or channel_names
    if len(names) != len(channel_names):
        raise InputError(
            f"The model needs {len(channel_names)} variables ({', '.join(channel_names)}) and got "
            f"{', '.join(names)}; give --variables in that order, or train another model."
        )
    return channel_names if sorted(names) == sorted(channel_names) else names


def check_boundaries(model: BaseModel, names: Sequence[str], boundaries: Mapping[str, str]) -> None:
    for name, axis in zip(names, model.axes, strict=True):
        if boundaries.get(name, axis.boundary) != axis.boundary:
            raise InputError(
                f"The model's {axis.name} is {axis.boundary}, not {boundaries[name]}; a "
                "model carries its boundaries, so train again to change them."
            )


def match_gridded_source(
    model: BaseModel,
    dataset: xr.Dataset,
    variables: Names,
    periodic: Names,
    zero_boundary: Names,
    quality: object = None,
) -> GriddedSource:
    """Return the source of the model's variables, with channels and axes in the model's order."""
    source = open_gridded_source(dataset, get_model_variables(model, variables), quality=quality)
    axes = {axis.name: axis for axis in source.axes}
    names = [
        str(find_matching_axis(dataset, axes, axis.name, axis.direction)) for axis in model.axes
    ]
    if sorted(names) != sorted(axes):
        raise InputError(
            f"The model has the axes {', '.join(axis.name for axis in model.axes)} and the "
            f"data have {', '.join(axes)}; rename them, or train on data like these."
        )
    check_boundaries(model, names, parse_boundaries(names, periodic, zero_boundary))
    return dataclasses.replace(source, axes=tuple(axes[name] for name in names))


def convert_channel(channel: Channel, name: str, source: GriddedSource) -> Channel:
    """Return `channel` in the units of the variable `name`, so that it normalises the same."""
    units, array = source.get_units(name), source.dataset[name]
    if not (units and channel.units) or are_same_units(units, channel.units):
        return channel
    is_convertible = are_convertible(channel.units, units)
    scale, offset = (
        get_field_conversion(name, array.attrs, channel.units, units) if is_convertible else (1, 0)
    )
    if not is_convertible or (channel.logarithm and offset):
        raise InputError(
            f"{name} is in {units} and the model's is in {channel.units}; convert it, or correct "
            "its `units` attribute."
        )
    if offset:
        check_shift(
            name, estimate_level(array, source.time_dim), channel.mean * scale + offset, units
        )
    if channel.logarithm:
        return channel._replace(units=units, mean=channel.mean + math.log(scale))
    return channel._replace(
        units=units, mean=channel.mean * scale + offset, std=channel.std * scale
    )


def convert_model_units(model: ModelType, source: GriddedSource, has_equation: bool) -> ModelType:
    """Return `model` in the units of `source`, whose result then has the input's units.

    An equation's coefficients hold in the units that they were stated for. With `has_equation`,
    which says that the model's own is in use, the units must therefore be the same.
    """
    pairs = zip(model.channels, source.variables, strict=True)
    changes: dict[str, Any] = {
        "channels": tuple(convert_channel(channel, name, source) for channel, name in pairs)
    }
    if has_equation:
        for name, old, new in zip(
            source.variables, model.channels, changes["channels"], strict=True
        ):
            if old != new:
                raise InputError(
                    f"{name} is in {new.units}, and the model's equation holds in {old.units}; "
                    "convert it, or give --equation=none."
                )
    elif isinstance(model, LearnedModel) and model.time_step and model.clock and source.time_units:
        old_units, new_units = (
            "s" if u == "dates" else u for u in (model.clock, source.time_units)
        )
        if are_convertible(old_units, new_units):
            scale = get_conversion("time", old_units, new_units)[0]
            changes |= {
                "time_step": scale * model.time_step,
                "frame_times": scale * model.frame_times,
            }
            changes["clock"] = source.time_units
    return dataclasses.replace(model, **changes)


def _get_unit_coordinates(
    model: BaseModel, source: GriddedSource, grid: xr.Dataset
) -> list[np.ndarray]:
    coordinates = []
    for name, axis in zip(source.axis_names, model.axes, strict=True):
        values, units = get_axis_points(grid, name), get_units(get_axis_coordinate(grid, name))
        if units and axis.units and axis.direction == "z":
            values = convert_vertical_units(name, values, units, axis.units)
        elif units and axis.units:
            values = values * get_conversion(name, units, axis.units)[0]
        if is_longitude(source.dataset, name):
            values = wrap_longitudes(values, axis.origin + axis.extent / 2)
        unit, margin = axis.to_unit(values), 0.5 / (axis.size - 1)
        if not (np.abs(unit - 0.5) <= (1 if axis.boundary == "periodic" else 0.5) + margin).all():
            raise InputError(
                f"{name} runs from {values.min():g} to {values.max():g}, and the model covers "
                f"{axis.origin:g} to {axis.origin + axis.extent:g}; crop it, or train on "
                "that region."
            )
        coordinates.append(unit)
    return coordinates


def locate_grid(
    model: BaseModel, source: GriddedSource, grid: xr.Dataset, mask: DomainMask
) -> MaskedGrid:
    """Return the coordinates that `grid` has for the axes of `source`, on the model's unit cube."""
    coordinates = _get_unit_coordinates(model, source, grid)
    return MaskedGrid(
        coordinates, mask.read_on_grid(grid, source.axis_names, model.domain_at(coordinates))
    )
