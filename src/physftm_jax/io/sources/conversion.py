"""Converting a field's units. A difference of temperatures has no offset."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.values import check_sentinels, mask_invalid_values
from physftm_jax.io.units import get_conversion

_DIFFERENCE_PATTERN = (
    r"anom|difference|bias|error|uncertainty|deviation|increment|perturbation|departure|"
    r"(?<![a-z])(std|stdev|err|diff|ssta)(?![a-z])"
)
# After a conversion that moves the zero, two records of one field lie closer than this.
MAX_TEMPERATURE_SHIFT = 100


def get_field_conversion(
    name: str, attrs: Mapping[Any, Any], source_units: str, target_units: str
) -> tuple[float, float]:
    """Return the scale and offset for the field `name`, which `attrs` may declare a difference."""
    scale, offset = get_conversion(name, source_units, target_units)
    labels = [name, *(attrs.get(key) for key in ("standard_name", "long_name", "units_metadata"))]
    is_difference = re.search(_DIFFERENCE_PATTERN, " ".join(map(str, labels)).lower())
    return scale, 0.0 if is_difference else offset


def estimate_level(array: xr.DataArray, time_dim: str | None) -> float:
    """Return the median of the first frame of `array`, or NaN if that is empty."""
    frame = array.isel({time_dim: 0}, missing_dims="ignore").compute()
    values = mask_invalid_values(frame.variable, frame).values
    return float(np.median(values[~np.isnan(values)])) if (~np.isnan(values)).any() else np.nan


def check_shift(name: str, level: float, expected_level: float, units: str) -> None:
    """Raise `InputError` if a converted temperature lies as far off as a difference would."""
    if abs(level - expected_level) > MAX_TEMPERATURE_SHIFT:
        raise InputError(
            f"{name} would be about {level:.4g} {units} in one input and {expected_level:.4g} in "
            "another; if it is a difference of temperatures, give all the same `units`."
        )


def convert_lazily(array: xr.DataArray, scale: float, offset: float, label: str) -> xr.Variable:
    """Return the converted values of `array`, from the file `label`. Undeclared fills raise
    `InputError` when they are read, since they could not be recognised afterwards."""

    def convert_block(values: np.ndarray) -> np.ndarray:
        check_sentinels(values, array, label)
        return values * scale + offset

    variable = array.variable.to_base_variable()
    dtype = np.result_type(np.float32, variable.dtype)
    return xr.apply_ufunc(
        convert_block, variable.astype(dtype), dask="parallelized", output_dtypes=[dtype]
    )
