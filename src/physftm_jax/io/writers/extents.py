"""Removing the global attributes that describe the extent or the resolution of other data."""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from physftm_jax.io.cf.geometries import find_variable_types

# ACDD's names, and those of GHRSST, NASA and Copernicus Marine products.
_SPACE_ATTRIBUTES = re.compile(
    r"geospatial_.*|(north|south|east|west)(ernmost)?_(lat|lon|northing|easting).*|bbox"
    r"|(lat|lon|latitude|longitude|z)_(min|max|step|resolution)|(spatial_?)?resolution"
    r"|number_of_(lines|columns)|sw_point_.*",
    re.IGNORECASE,
)
_TIME_ATTRIBUTES = re.compile(
    r"time_coverage_.*|(start|stop|end)_(time|date)|time_(min|max)|temporal_(range|resolution)",
    re.IGNORECASE,
)


def remove_extent_attributes(attrs: dict[Hashable, Any], *, space: bool, time: bool) -> None:
    for key in list(attrs):
        is_space, is_time = (p.fullmatch(str(key)) for p in (_SPACE_ATTRIBUTES, _TIME_ATTRIBUTES))
        if (space and is_space) or (time and is_time):
            del attrs[key]


def _contradicts_range(values: np.ndarray, limits: np.ndarray) -> bool:
    """Return whether `limits` differ from the ends of `values` by more than their largest step.

    NaN limits contradict nothing, and neither does a single value, whose cell size is unknown.
    """
    points = np.unique(values[np.isfinite(values)])
    return len(points) > 1 and bool(
        (np.abs(points[[0, -1]] - limits) > 1.01 * np.diff(points).max()).any()
    )


def remove_contradicted_extents(template: xr.Dataset) -> None:
    """Remove the extents of `template` that its coordinates contradict, as after a crop."""
    attrs, is_space_stale, is_time_stale = template.attrs, False, False
    for name, role in find_variable_types(template).items():
        variable = template.variables[name]
        if variable.ndim != 1:
            continue
        if role in ("lon", "lat") and variable.dtype.kind in "iuf":
            texts = [str(attrs.get(f"geospatial_{role}_{end}")) for end in ("min", "max")]
            limits = np.asarray(pd.to_numeric(texts, errors="coerce"), float)
            is_space_stale |= _contradicts_range(variable.values, limits)
        elif variable.dtype.kind == "M" and name in template.dims:
            texts = [str(attrs.get(f"time_coverage_{end}")) for end in ("start", "end")]
            dates = pd.to_datetime(texts, errors="coerce", utc=True, format="mixed")
            start, second = variable.values[0], np.timedelta64(1, "s")
            limits = (dates.tz_localize(None).to_numpy() - start) / second
            is_time_stale |= _contradicts_range((variable.values - start) / second, limits)
    remove_extent_attributes(attrs, space=is_space_stale, time=is_time_stale)
