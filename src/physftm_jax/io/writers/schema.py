"""The variables of a reconstruction, and the blocks in which their values arrive."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from physftm_jax.io.cf.values import RANGE_ATTRIBUTES

STD, FLAG, SAMPLES = "_std", "_flag", "_samples"
SAMPLE, NOISE = "sample", "noise_std"
FLAGS = ("observed", "filled", "extrapolated", "outside_domain")

# These describe the input's stored values, and would misdescribe or mask the output's.
_STORAGE_ATTRIBUTES = {
    *RANGE_ATTRIBUTES,
    *("actual_range", "_ChunkSizes", "_FillValue", "missing_value", "ancillary_variables"),
    *("flag_values", "flag_masks", "flag_meanings", "GRIB_missingValue", "coordinates"),
    *("scale_factor", "add_offset", "_Unsigned", "least_significant_digit", "quantization"),
}
# These locate a field, and apply to its ancillary variables too.
_LOCATION_ATTRIBUTES = ("grid_mapping", "mesh", "location")


class OutputBlock(NamedTuple):
    """`field` [*space, channel, time] of trajectory `run`, at ascending time indices `positions`.

    It belongs to the variables with the suffix `layer`, and to `sample` if that is `SAMPLES`.
    """

    run: int
    positions: np.ndarray
    field: np.ndarray
    layer: str = ""
    sample: int = 0


class OutputVariable(NamedTuple):
    sizes: dict[str, int]
    dtype: np.dtype
    attrs: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())


class Region(NamedTuple):
    """`values` for variable `name` at `key`, which has a slice or an array for each dimension."""

    name: str
    key: tuple[Any, ...]
    values: np.ndarray


class OutputSchema(NamedTuple):
    """An output without its values. A region covers only part of each of `streamed_dims`."""

    coordinates: xr.Dataset
    variables: dict[str, OutputVariable]
    streamed_dims: tuple[str, ...] = ()


def make_layers(
    name: str, field: OutputVariable, uncertainty: bool, sample_count: int, noise_std: float | None
) -> dict[str, OutputVariable]:
    """Return the reconstruction of `field` and its ancillary variables, by suffix."""
    attrs = {key: value for key, value in field.attrs.items() if key not in _STORAGE_ATTRIBUTES}
    # ECMWF's converters write this for a parameter that has no standard name.
    if attrs.get("standard_name") == "unknown":
        del attrs["standard_name"]
    location = {key: attrs[key] for key in _LOCATION_ATTRIBUTES if key in attrs}
    units = {"units": attrs["units"]} if "units" in attrs else {}
    label, layers = attrs.get("long_name", name), {}
    if uncertainty:
        std_attrs = units | location | {"long_name": f"standard error of {label}", NOISE: noise_std}
        # A standard name takes at most one modifier.
        if len(str(attrs.get("standard_name", "")).split()) == 1:
            std_attrs["standard_name"] = f"{attrs['standard_name']} standard_error"
        flag_attrs = location | {
            "long_name": f"source of {label}",
            "flag_values": np.arange(len(FLAGS), dtype=np.int8),
            "flag_meanings": " ".join(FLAGS),
        }
        layers[STD] = field._replace(attrs=std_attrs)
        layers[FLAG] = OutputVariable(field.sizes, np.dtype(np.int8), flag_attrs)
    if sample_count:
        sample_attrs = units | location | {"long_name": f"posterior samples of {label}"}
        sizes = {SAMPLE: sample_count, **field.sizes}
        layers[SAMPLES] = OutputVariable(sizes, field.dtype, sample_attrs)
    if layers:
        attrs["ancillary_variables"] = " ".join(name + suffix for suffix in layers)
    return {"": field._replace(attrs=attrs), **layers}
