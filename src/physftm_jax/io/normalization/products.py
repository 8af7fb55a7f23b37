"""Product conventions that say which values are observations, and how to correct them."""

import re
from collections.abc import Hashable

import numpy as np
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.flags import normalize_codes, read_flag_meanings
from physftm_jax.io.cf.geometries import is_scattered, is_table
from physftm_jax.io.cf.names import (
    TYPE_KEY,
    find_name,
    get_ancillary_names,
    normalize_name,
    set_variable_types,
)
from physftm_jax.io.cf.times import find_time_dim
from physftm_jax.io.cf.values import chunk_frames, mask_invalid_values, replace_values
from physftm_jax.io.normalization.context import Context, get_label
from physftm_jax.io.units import get_units
from physftm_jax.io.writers.schema import FLAG, FLAGS, SAMPLES, STD

_HISTORY_PATTERN = r"\(physftm_jax \S+\)"
_GHRSST_FIELDS = ("sea_surface_temperature", "analysed_sst")
_GHRSST_MARKERS = {
    "sses_bias",
    "sses_standard_deviation",
    "l2p_flags",
    "sst_dtime",
    "analysis_error",
}


def _read_valid(dataset: xr.Dataset, name: Hashable) -> xr.Variable:
    """Return a variable without its invalid values. A grid's stays lazy."""
    array = dataset[name]
    if not is_scattered(dataset):
        array = chunk_frames(dataset[[name]], find_time_dim(dataset, array.dims))[name]
    return (
        mask_invalid_values(array.variable, array) if array.dtype.kind in "iuf" else array.variable
    )


def _find_observed(dataset: xr.Dataset, flag: str) -> xr.Variable | None:
    """Return where the source flag of a reconstruction says observed, or None for another flag."""
    flags = dataset.variables[flag]
    if tuple(meaning.name for meaning in read_flag_meanings(flags.attrs)) == FLAGS:
        return _read_valid(dataset, flag) == FLAGS.index("observed")
    if is_table(dataset) and {*flags.values} <= {*FLAGS}:
        return flags == "observed"
    return None


def mask_earlier_reconstruction(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Keep only the values that a result of ours flags as observed, and drop its other layers."""
    if context.read_options.quality == "none":
        return dataset
    flagged = [str(name) for name in dataset.data_vars if f"{name}{FLAG}" in dataset.variables]
    masks = {name: _find_observed(dataset, name + FLAG) for name in flagged}
    observed_masks = {name: mask for name, mask in masks.items() if mask is not None}
    # A result's variable, taken out of its dataset, still names the layers that it has lost.
    has_lost_flag = any(
        get_ancillary_names(dataset.variables[name].attrs)[:2] == [f"{name}{STD}", f"{name}{FLAG}"]
        for name in dataset.data_vars.keys() - set(flagged)
    )
    is_result = has_lost_flag or re.search(_HISTORY_PATTERN, str(dataset.attrs.get("history")))
    if is_result and not observed_masks:
        raise InputError(
            f"{get_label(dataset)} is a reconstruction without NAME{FLAG}, so its filled values "
            "cannot be told from observed ones; give the original observations, or --quality=none "
            "to take all of its values as data."
        )
    for name, observed_mask in observed_masks.items():
        if not observed_mask.any():
            raise InputError(
                f"{get_label(dataset)} is a reconstruction with no observed value of {name}; give "
                "the original observations, or --quality=none to take all of its values as data."
            )
        values = replace_values(dataset[name], _read_valid(dataset, name).where(observed_mask))
        values.attrs.pop("ancillary_variables", None)
        layers = [name + suffix for suffix in (STD, FLAG, SAMPLES)]
        dataset = dataset.assign({name: values}).drop_vars(layers, errors="ignore")
        context.add_note(f"{name} is an earlier reconstruction: only its observed cells are used.")
    return dataset


def _link_errors(dataset: xr.Dataset, name: str, error_name: str) -> None:
    attrs = dataset.variables[name].attrs
    attrs["ancillary_variables"] = " ".join(
        {error_name: 0} | dict.fromkeys(get_ancillary_names(attrs))
    )
    set_variable_types(dataset, [error_name], "error")


def apply_ghrsst_conventions(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Subtract `sses_bias`, link `sses_standard_deviation`, and mark all but the SST as
    auxiliary."""
    variables = dataset.variables
    is_ghrsst = _GHRSST_MARKERS & variables.keys() or "gds_version_id" in dataset.attrs
    names = [name for name in dataset.data_vars if name in _GHRSST_FIELDS or name == "sst"]
    if not (is_ghrsst and names):
        return dataset
    name, requested = str(names[0]), context.find_requested(dataset)
    others = [
        other
        for other in dataset.data_vars
        if other not in (name, *requested)
        and set(variables[other].dims) == set(variables[name].dims)
        and not is_table(dataset)
        and not re.search("flags|quality|^l(at|on)", str(other))
    ]
    set_variable_types(dataset, others, "auxiliary")
    if "sses_standard_deviation" in variables and "sses_standard_deviation" not in requested:
        _link_errors(dataset, name, "sses_standard_deviation")
    if "sses_bias" in variables and "sses_bias" not in requested:
        corrected = _read_valid(dataset, name) - _read_valid(dataset, "sses_bias").fillna(0)
        dataset = dataset.assign({name: replace_values(dataset[name], corrected)})
        context.add_note(f"Subtracted sses_bias from {name}; --columns=sses_bias=none keeps it.")
        return dataset.drop_vars("sses_bias")
    return dataset


def add_pixel_times(dataset: xr.Dataset) -> xr.Dataset:
    """Give each pixel of a GHRSST swath its own time, which is `time` plus `sst_dtime` seconds."""
    if (
        "sst_dtime" not in dataset
        or "time" not in dataset.variables
        or dataset["time"].dtype.kind != "M"
    ):
        return dataset
    array = dataset["sst_dtime"]
    offsets = mask_invalid_values(array.variable, array).fillna(0)
    if offsets.dtype.kind != "m":
        offsets = (1e3 * offsets).round().astype("int64") * np.timedelta64(1, "ms")
    times = dataset.variables["time"].to_base_variable() + offsets
    timed = dataset.assign_coords(
        pixel_time=(times.dims, times.data, {}, {TYPE_KEY: "time"})
    ).copy()
    set_variable_types(timed, ["time"], "label")
    return timed


def _find_adjusted_profiles(dataset: xr.Dataset, parameter: str) -> xr.Variable | None:
    """Return where the data mode of `parameter` is A (adjusted) or D (delayed), if it is stated."""

    def get_variable(name: str) -> xr.Variable | None:
        return dataset.variables.get(find_name(name, dataset.variables))

    modes, parameters = get_variable("PARAMETER_DATA_MODE"), get_variable("STATION_PARAMETERS")
    if modes is not None and parameters is not None:
        # Each profile has one mode for each parameter, which xarray may have joined into a string.
        names = normalize_codes(parameters.values)
        letters = np.array(
            modes.fillna("").values, f"S{names.shape[1]}" if modes.ndim == 1 else "S1"
        )
        letters = normalize_codes(letters.view("S1").reshape(names.shape))
        is_adjusted = (names == parameter.lower()) & ((letters == "a") | (letters == "d"))
        return xr.Variable(parameters.dims[0], is_adjusted.any(1))
    modes = get_variable(f"{parameter}_DATA_MODE")
    modes = get_variable("DATA_MODE") if modes is None else modes
    if modes is None:
        return None
    letters = normalize_codes(modes.values)
    return xr.Variable(modes.dims, (letters == "a") | (letters == "d"))


def apply_argo_conventions(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Replace each parameter and its flag by their `_ADJUSTED` versions, as `DATA_MODE` says."""
    adjusted_names = [str(n) for n in dataset.data_vars if normalize_name(n).endswith("adjusted")]
    for adjusted in set(adjusted_names) - set(context.find_requested(dataset)):
        name = find_name(adjusted[: -len("adjusted")], dataset.variables)
        if name is None or (is_adjusted := _find_adjusted_profiles(dataset, name)) is None:
            continue
        flag, adjusted_flag, error_name = (
            find_name(label, dataset.variables)
            for label in (f"{name}_QC", f"{adjusted}_QC", f"{adjusted}_ERROR")
        )
        if {dataset[name].dtype.kind, dataset[adjusted].dtype.kind} - set("iuf"):
            continue
        values = _read_valid(dataset, adjusted).where(is_adjusted, _read_valid(dataset, name))
        dataset[name] = replace_values(dataset[name], values)
        if flag and adjusted_flag:
            codes, new_codes = (dataset.variables[key] for key in (flag, adjusted_flag))
            values = new_codes.where(is_adjusted, codes).transpose(*codes.dims)
            dataset[flag] = codes.copy(data=values.values)
            dataset[flag].attrs.setdefault("conventions", "Argo reference table 2")
        set_variable_types(dataset, filter(None, [adjusted, adjusted_flag]), "auxiliary")
        if error_name and get_units(dataset[error_name]) in ("", get_units(dataset[name])):
            _link_errors(dataset, name, error_name)
        if is_adjusted.values.any():
            context.add_note(f"Using {adjusted} for {name} where DATA_MODE is A or D.")
    return dataset
