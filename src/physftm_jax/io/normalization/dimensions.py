"""Dimensions that are no space axes: time under other names, forecast steps and `expver`."""

import functools

import numpy as np
import xarray as xr

from physftm_jax.io.cf.geometries import find_variable_types, is_scattered
from physftm_jax.io.cf.names import TYPE_KEY, classify_name, set_variable_types
from physftm_jax.io.cf.times import find_time_dim, is_date_variable
from physftm_jax.io.cf.values import chunk_and_mask, replace_values
from physftm_jax.io.normalization.context import Context
from physftm_jax.io.units import get_conversion, get_units

_VALID_TIME = "valid_time"


def _find_standard_name(dataset: xr.Dataset, standard_name: str) -> str | None:
    names = (
        n for n, v in dataset.variables.items() if v.attrs.get("standard_name") == standard_name
    )
    return next(map(str, names), None)


def resolve_forecast_times(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Make the valid time of a forecast its time, and not the reference time or the step."""
    reference = _find_standard_name(dataset, "forecast_reference_time")
    step = _find_standard_name(dataset, "forecast_period")
    if reference is None or step is None or dataset[reference].dtype.kind != "M":
        return dataset
    if TYPE_KEY in dataset[reference].encoding or TYPE_KEY in dataset[step].encoding:
        return dataset
    lead = dataset.variables[step].to_base_variable()
    if lead.dtype.kind != "m":
        seconds = lead.values * get_conversion(step, get_units(lead), "s")[0]
        lead = xr.Variable(lead.dims, np.round(seconds).astype("m8[s]"))
    valid_time = _find_standard_name(dataset, "time")
    if valid_time is None:
        valid_time, times = _VALID_TIME, dataset.variables[reference].to_base_variable() + lead
        dataset[valid_time] = times.dims, times.values, {"standard_name": "time"}
    if lead.values.any() or reference not in dataset.dims:
        set_variable_types(dataset, [reference, step], "label")
    dataset = dataset.set_coords([valid_time, reference, step])
    dims = dataset[valid_time].dims
    if len(dims) < 2 or not set(dims) <= {reference, step}:
        return dataset
    stacked = chunk_and_mask(dataset, reference).stack(frame=dims, create_index=False)
    return stacked.swap_dims(frame=valid_time).transpose(valid_time, ...)


def resolve_time_dim(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Mark a grid's time where its dates are a plain variable, or its dimension is such
    as `month`."""
    if not dataset.dims or is_scattered(dataset):
        return dataset
    variables, types = dataset.variables, find_variable_types(dataset)
    dated = [
        name
        for name in dataset.data_vars
        if types[name] == "time" and variables[name].ndim == 1 and is_date_variable(variables[name])
    ]
    dataset = dataset.set_coords([n for n in dated if variables[n].dims[0] not in variables][:1])
    parts = [dim for dim in dataset.coords if dim in dataset.dims and classify_name(dim) == "part"]
    parts = [dim for dim in parts if TYPE_KEY not in variables[dim].encoding]
    if len(parts) == 1 and dataset.sizes.get(find_time_dim(dataset, dataset.dims), 1) == 1:
        set_variable_types(dataset, parts, "time")
    return dataset


def merge_experiment_versions(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Merge ERA5's final and preliminary data, which lie along `expver`.

    The lowest version wins.
    """
    if dataset.sizes.get("expver", 1) == 1:
        return dataset
    dataset = chunk_and_mask(dataset, find_time_dim(dataset, dataset.dims))
    order = np.argsort(dataset["expver"].values)
    merged = dataset.isel(expver=order[0], drop=True)
    for name in [name for name, array in dataset.data_vars.items() if "expver" in array.dims]:
        versions = (dataset.variables[name].isel(expver=index) for index in order)
        merged[name] = replace_values(merged[name], functools.reduce(xr.Variable.fillna, versions))
    return merged
