"""Finding input files, detecting their formats, and opening the array formats lazily."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.decoding import make_read_error
from physftm_jax.io.netcdf import CLASSIC_SIGNATURES, HDF5_SIGNATURE, open_netcdf
from physftm_jax.io.outputs import InputOrigin, PathLike, expand_path
from physftm_jax.io.zarr_origin import find_zarr_origins

Data = xr.Dataset | xr.DataArray | PathLike | Sequence[PathLike]

_SIGNATURES = {
    "netCDF": (*CLASSIC_SIGNATURES, HDF5_SIGNATURE),
    "GRIB": (b"GRIB",),
    "GeoTIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
}
# A file without a signature is damaged, or has a prefix, as GRIB in a WMO bulletin does.
_SUFFIXES = {"netCDF": r"\.(nc[34]?|cdf)", "GRIB": r"\.gri?b[12]?", "GeoTIFF": r"\.tiff?"}
_EXTRAS = {"GRIB": "grib", "GeoTIFF": "geotiff"}
_ZARR_METADATA_NAMES = ("zarr.json", ".zgroup")


def _find_zarr_metadata(path: Path) -> Path | None:
    return next(filter(Path.is_file, (path / name for name in _ZARR_METADATA_NAMES)), None)


def _is_input_path(path: Path) -> bool:
    return path.is_file() or _find_zarr_metadata(path) is not None


def find_files(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    """Return the files and Zarr stores that these paths and globs name, without duplicates."""
    files: list[Path] = []
    for pattern in list_items(paths):
        if not isinstance(pattern, str | os.PathLike):
            raise InputError(
                f"A {type(pattern).__name__} is not data; give xarray objects, DataFrames or paths."
            )
        path = expand_path(pattern)
        matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path))))  # noqa: PTH207
        if not (matching_files := [match.resolve() for match in matches if _is_input_path(match)]):
            if path.is_dir():
                raise InputError(
                    f"No file matches {pattern}, a directory that is not a Zarr group; name its "
                    f"files with a glob, such as '{path / '*.nc'}'."
                )
            raise InputError(f"No file matches {pattern}; check the path.")
        files += matching_files
    if not files:
        raise InputError("No data file is named; give --data=FILE.")
    return list(dict.fromkeys(files))


def list_items(data: Any) -> list[Any]:
    """Return one input, or a list or tuple of them, as a list."""
    return list(data) if isinstance(data, list | tuple) else [data]


def list_input_files(*inputs: Any) -> list[InputOrigin]:
    """Return the files and Zarr stores behind `inputs`, which an output must not replace."""
    files: list[InputOrigin] = []
    for item in (item for data in inputs for item in list_items(data)):
        if isinstance(item, xr.Dataset | xr.DataArray):
            sources = (part.encoding.get("source") for part in (item, *item.coords.values()))
            files += [path for path in map(Path, filter(None, sources)) if _is_input_path(path)]
            files += find_zarr_origins(item)
        elif isinstance(item, str | os.PathLike):
            files += find_files(item)
    return files


def detect_format(path: Path) -> str | None:
    """Return "netCDF", "Zarr", "GRIB" or "GeoTIFF", by content and then by suffix, or None."""
    if _find_zarr_metadata(path):
        return "Zarr"
    try:
        with path.open("rb") as stream:
            signature = stream.read(4)
    except OSError:
        signature = b""  # The format's reader reports the error.
    by_content = (name for name, signatures in _SIGNATURES.items() if signature in signatures)
    by_suffix = (
        n for n, pattern in _SUFFIXES.items() if re.fullmatch(pattern, path.suffix.lower())
    )
    return next(by_content, None) or next(by_suffix, None)


def is_dataset_path(path: Path) -> bool:
    return detect_format(path) is not None


def _open_format(path: Path, format_name: str, pin: bool) -> xr.Dataset:
    # These libraries are optional, or slow to import.
    if metadata_path := _find_zarr_metadata(path):
        from physftm_jax.io.zarr import open_zarr

        return open_zarr(metadata_path)
    if format_name == "GRIB":
        from physftm_jax.io.grib import open_grib

        return open_grib(path)
    if format_name == "GeoTIFF":
        from physftm_jax.io.geotiff import open_geotiff

        return open_geotiff(path)
    return open_netcdf(path, pin=pin)


def open_file(path: Path, *, pin: bool = False) -> xr.Dataset:
    """Open `path` lazily, masked and scaled, with times as stored. See `open_netcdf` for `pin`."""
    format_name = detect_format(path) or "netCDF"
    try:
        dataset = _open_format(path, format_name, pin)
    except InputError:
        raise
    except ImportError as error:
        if format_name not in _EXTRAS:
            raise
        raise InputError(
            f"{path} is {format_name}, which needs {error.name}; run "
            f"pip install 'physftm-jax[{_EXTRAS[format_name]}]'."
        ) from error
    except (OSError, ValueError, OverflowError, KeyError, RuntimeError) as error:
        raise make_read_error(path, error, f"{format_name} file") from error
    for encoding in (dataset.encoding, *(v.encoding for v in dataset.variables.values())):
        encoding["source"] = str(path)
    return dataset


def open_files(paths: Sequence[Path]) -> list[xr.Dataset]:
    """Return one dataset for each of `paths`, as `open_file` does."""
    datasets = [open_file(path) for path in paths]
    if images := {
        p: d for p, d in zip(paths, datasets, strict=True) if detect_format(p) == "GeoTIFF"
    }:
        from physftm_jax.io.geotiff import check_same_crs

        check_same_crs(images)
    return datasets
