"""Lazy reading of GeoTIFF files through rioxarray, with a variable for each band."""

import itertools
import re
import warnings
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import rasterio
import rioxarray
import xarray as xr
from rasterio.enums import ColorInterp

from physftm_jax.errors import InputError
from physftm_jax.io.decoding import Variables, decode_variables

# In order of preference. TIFFTAG_DATETIME is the time at which the file was written.
_DATE_TAGS = (
    *("time", "datetime", "date", "acquisition_date", "acquisitiondatetime"),
    "time_coverage_start",
)
_BAND_TAGS = ("standard_name", "long_name", "units")
_NUMERIC_TAGS = (
    *("scale_factor", "add_offset", "missing_value"),
    *("valid_range", "valid_min", "valid_max"),
)
_VARIABLE_TAGS = (*_BAND_TAGS, *_NUMERIC_TAGS, "coordinates", "grid_mapping")
_TIME_ATTRS = {"standard_name": "time", "units": "seconds since 1970-01-01", "axis": "T"}


def _parse_date(text: Any) -> float:
    """Return the seconds since 1970 of an ISO 8601 or TIFF date, or NaN for other text."""
    iso_text = re.sub(r"^(\d{4})[:_](\d\d)[:_](\d\d)", r"\1-\2-\3", str(text).strip())
    if not re.match(r"\d{4}-\d\d|\d{8}", iso_text):
        return np.nan
    date = pd.to_datetime(iso_text, format="ISO8601", utc=True, errors="coerce")
    return np.nan if pd.isna(date) else date.timestamp()


def _find_date(tags: Mapping[str, str]) -> float:
    lowercase_tags = {key.lower(): value for key, value in tags.items()}
    dates = (_parse_date(lowercase_tags.get(key)) for key in _DATE_TAGS)
    return next((date for date in dates if np.isfinite(date)), np.nan)


def _make_band_names(descriptions: Sequence[str | None]) -> list[str]:
    names = [re.sub(r"\W+", "_", description or "").strip("_") for description in descriptions]
    return [
        name
        if name[:1].isalpha() and names.count(name) == 1 and name not in ("x", "y", "time")
        else f"band_{number}"
        for number, name in enumerate(names, 1)
    ]


def _parse_numeric_tags(tags: Mapping[str, str], dtype: np.dtype) -> dict[str, Any]:
    """Return the CF attributes among `tags`. GDAL writes a list as `0, 100` or `{0,100}`."""
    attrs = {}
    for key in (key for key in _NUMERIC_TAGS if key in tags):
        numbers = list(map(float, re.findall(r"[-+]?\d*\.?\d+(?:[eE][-+]?\d+)?", tags[key])))
        if len(numbers) != (2 if key == "valid_range" else 1):
            continue
        # Limits and markers apply to the stored values, and so have their type.
        if key not in ("scale_factor", "add_offset"):
            with np.errstate(all="ignore"):
                stored = np.array(numbers).astype(dtype)
            numbers = list(stored) if np.allclose(stored, numbers, atol=0) else numbers
        attrs[key] = numbers if len(numbers) > 1 else numbers[0]
    return attrs


def _make_band_attributes(metadata: Any, index: int) -> dict[str, Any]:
    tags = metadata.tags() | metadata.tags(index + 1)
    attrs = {"long_name": f"band {index + 1}"} | {k: tags[k] for k in _BAND_TAGS if k in tags}
    attrs |= _parse_numeric_tags(tags, np.dtype(metadata.dtypes[index]))
    if description := metadata.descriptions[index]:
        attrs["long_name"] = description
    if units := metadata.units[index]:
        attrs["units"] = units
    if (metadata.scales[index], metadata.offsets[index]) != (1, 0):
        attrs |= {"scale_factor": metadata.scales[index], "add_offset": metadata.offsets[index]}
    if metadata.crs:
        attrs["grid_mapping"] = "spatial_ref"
    return attrs


def _make_coordinates(raster: xr.DataArray, metadata: Any) -> dict[Hashable, xr.Variable]:
    """Return the positions, with the CF attributes of the CRS, and the grid mapping."""
    names = ("xc", "yc") if "xc" in raster.coords else ("x", "y")
    if metadata.transform.is_identity:
        return {}
    coordinates: dict[Hashable, xr.Variable] = {n: raster[n].variable for n in names}
    if metadata.crs:
        axes = xr.Dataset(coords={"x": [0], "y": [0]}).rio.write_crs(metadata.crs)
        axes = axes.rio.write_coordinate_system()
        for name, axis in zip(names, "xy", strict=True):
            coordinates[name].attrs = axes[axis].attrs
        crs_attrs = raster.spatial_ref.attrs | {"long_name": "coordinate reference system"}
        coordinates["spatial_ref"] = xr.Variable((), np.int32(0), crs_attrs)
    return coordinates


def _find_band_dates(metadata: Any, indices: Sequence[int]) -> np.ndarray:
    """Return the date of each band, from its tags or its description, or else NaN."""
    dates = np.array([_find_date(metadata.tags(index + 1)) for index in indices])
    descriptions = [_parse_date(metadata.descriptions[index]) for index in indices]
    return np.where(np.isnan(dates), descriptions, dates)


def _make_variables(raster: xr.DataArray, metadata: Any) -> tuple[Variables, Variables]:
    """Return the undecoded fields of `raster`, and the time or other coordinate of its bands."""
    indices = [i for i, role in enumerate(metadata.colorinterp) if role != ColorInterp.alpha]
    descriptions = [metadata.descriptions[index] for index in indices]
    band_attrs = [_make_band_attributes(metadata, index) for index in indices]
    frame_attrs = [{k: v for k, v in attrs.items() if k != "long_name"} for attrs in band_attrs]
    dates = _find_band_dates(metadata, indices)
    date_count = len(set(dates)) if np.isfinite(dates).all() else 0

    def select_bands(key: Any, attrs: dict[str, Any]) -> xr.Variable:
        field = raster.variable[key]
        field.attrs, field.encoding = attrs, {"dtype": np.dtype(metadata.dtypes[0])}
        return field

    # GDAL keeps the third dimension of a converted netCDF variable in tags.
    if (dim := raster.dims[0]) != "band":
        field = select_bands(indices, band_attrs[0])
        return {raster.name or "band_1": field}, {dim: raster[dim].variable}
    if date_count == len(indices) > 1 and all(attrs == frame_attrs[0] for attrs in frame_attrs):
        field = select_bands(indices, frame_attrs[0])
        field.dims = ("time", "y", "x")
        (name,) = _make_band_names(descriptions[:1])
        return {name: field}, {"time": xr.Variable("time", dates, _TIME_ATTRS)}
    bands = zip(_make_band_names(descriptions), indices, band_attrs, strict=True)
    fields: Variables = {name: select_bands(index, attrs) for name, index, attrs in bands}
    date = dates[0] if date_count == 1 else _find_date(metadata.tags())
    return fields, {"time": xr.Variable((), date, _TIME_ATTRS)} if np.isfinite(date) else {}


def open_geotiff(path: Path) -> xr.Dataset:
    """Open `path` lazily. Bands that all have different dates are the frames of one variable."""
    with warnings.catch_warnings():
        # Scales and offsets are applied per band, and a plain TIFF is read by pixel number.
        warnings.filterwarnings("ignore", "(Scales|Offsets) differ|Dataset has no geotransform")
        raster = rioxarray.open_rasterio(path, masked=True, cache=False, decode_times=False)
        if not isinstance(raster, xr.DataArray):
            raise ValueError("it holds several images")
        with rasterio.open(path) as metadata:
            fields, band_coordinates = _make_variables(raster, metadata)
            coordinates = {**_make_coordinates(raster, metadata), **band_coordinates}
            attrs = {
                key: value
                for key, value in metadata.tags().items()
                if re.fullmatch(r"[A-Za-z]\w*", key) and key not in _VARIABLE_TAGS
            }
    return decode_variables({**coordinates, **fields}, attrs, path).set_coords(list(coordinates))


def check_same_crs(datasets: Mapping[Path, xr.Dataset]) -> None:
    """Raise `InputError` unless the positions of all these images are in one CRS."""
    paths = {d.spatial_ref.crs_wkt: path for path, d in datasets.items() if "spatial_ref" in d}
    for first_wkt, second_wkt in itertools.pairwise(paths):
        if rasterio.CRS.from_wkt(first_wkt) != rasterio.CRS.from_wkt(second_wkt):
            raise InputError(
                f"{paths[first_wkt]} and {paths[second_wkt]} are in different coordinate reference "
                "systems; reproject them to one grid, or run them separately."
            )
