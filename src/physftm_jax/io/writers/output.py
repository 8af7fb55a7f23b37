"""Delivering a reconstruction: in memory, or in the format that the output path names."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import xarray as xr

from physftm_jax import devices
from physftm_jax.errors import InputError
from physftm_jax.io import outputs
from physftm_jax.io.cf.times import decode_times
from physftm_jax.io.csv.writer import is_csv_path, write_result
from physftm_jax.io.formats import open_file
from physftm_jax.io.limits import check_disk, check_memory
from physftm_jax.io.netcdf import has_literal_backslash
from physftm_jax.io.writers.base import OutputWriter
from physftm_jax.io.writers.schema import OutputBlock

NETCDF, ZARR, CSV = ".nc", ".zarr", ".csv"

# Suffixes that name a format which is never written. Any other, as in `run.v2`, is part of a name.
_UNWRITABLE_SUFFIXES = frozenset(
    """
    grib grib1 grib2 grb grb1 grb2 gb2 bufr pp tif tiff geotiff gtiff cog jp2 img asc
    h5 hdf hdf4 hdf5 h4 he5 mat npy npz pkl pickle pt rds rdata fits bin raw nc3
    txt tsv tab dat xls xlsx xlsm ods parquet pq feather arrow orc avro sqlite db
    json jsonl geojson xml yaml yml html cdl shp gpkg kml kmz vtk vti vtu vtr vts xdmf plt
    png jpg jpeg gif svg pdf mp4 gz bz2 xz zst zip tar tgz 7z
    """.split()  # noqa: SIM905
)
# The size of a result as a table, in memory and on disk, relative to its arrays.
_CSV_SIZE_FACTOR = 30


def check_output_format(
    path: outputs.PathLike, formats: Sequence[str] = (NETCDF, ZARR, CSV)
) -> str:
    """Return the one of `formats` that the suffix of `path` names, or else the first of them.

    Raise `InputError` if the suffix names any other format.
    """
    suffix = Path(path).suffix.lower()
    suffix = NETCDF if suffix in (".nc4", ".cdf", ".netcdf") else suffix
    names_format = suffix in (NETCDF, ZARR, CSV) or suffix[1:] in _UNWRITABLE_SUFFIXES
    if names_format and suffix not in formats:
        raise InputError(
            f"{path} ends in {Path(path).suffix}, a format that this command cannot write; end "
            f"--out in {' or '.join(formats)}."
        )
    output_format, output_path = suffix if names_format else formats[0], outputs.expand_path(path)
    if output_format in (NETCDF, ZARR) and has_literal_backslash(output_path.resolve()):
        raise InputError(
            f"{output_path.resolve()} contains a backslash, which netCDF and Zarr take for a path "
            "separator; choose another --out."
        )
    return output_format


def check_output_size(writer: OutputWriter, output_path: Path | None) -> None:
    """Raise `InputError` if the result does not fit in the free memory or on the disk."""
    is_csv = output_path is not None and is_csv_path(output_path)
    size = writer.nbytes * (_CSV_SIZE_FACTOR if is_csv else 1)
    if output_path is None or is_csv:
        check_memory(size, "The result", "write it to netCDF, or ask for a coarser one")
    if output_path is not None:
        check_disk(size, output_path)


def open_output(path: Path) -> xr.Dataset:
    """Open a finished output lazily. It is not normalised, and does not block an overwrite."""
    return decode_times([open_file(path, pin=True)])[0]


def write_output(
    writer: OutputWriter,
    blocks: Iterable[OutputBlock],
    output_path: Path | None,
    undecoded: xr.Dataset,
) -> xr.Dataset:
    """Consume `blocks` and return the result. `undecoded` has the input's times as stored."""
    if output_path is None:
        return writer.in_memory(blocks)
    if is_csv_path(output_path):
        result = writer.in_memory(blocks)

        def write_csv() -> None:
            with outputs.write_atomically(output_path) as path:
                write_result(result, list(writer.variables), path)

        devices.on_first(write_csv)
        return result

    def write_arrays(blocks: Iterable[OutputBlock]) -> None:
        with outputs.write_atomically(output_path) as path:
            writer.to_file(path, blocks, undecoded)

    devices.feed_first(write_arrays, blocks)
    return open_output(output_path)
