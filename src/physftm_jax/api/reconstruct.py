"""`reconstruct`: the whole field from a gappy record of any length, or from scattered points."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xarray as xr

from physftm_jax import devices
from physftm_jax.api.equations import Asked
from physftm_jax.api.from_grid import from_grid
from physftm_jax.api.from_points import from_points
from physftm_jax.api.reporting import QUIET, Reporter
from physftm_jax.api.request import Request, open_model, open_observations, prior_settings
from physftm_jax.errors import InputError
from physftm_jax.inference.model import Model
from physftm_jax.io import outputs, serialization
from physftm_jax.io.formats import list_input_files
from physftm_jax.io.options import Names, ReadOptions, parse_names
from physftm_jax.io.sources.datasets import Inputs
from physftm_jax.io.sources.opening import open_output_grid
from physftm_jax.io.sources.point_dataset import PointDataset
from physftm_jax.io.sources.representation import has_uneven_errors, requires_points
from physftm_jax.io.sources.static_fields import StaticField
from physftm_jax.io.writers.base import OutputWriter
from physftm_jax.io.writers.output import check_output_format, check_output_size, write_output
from physftm_jax.io.writers.resolution import Resolution
from physftm_jax.physics.laws import Named


@devices.together()
def reconstruct(
    data: Inputs,
    model: serialization.AnyModel | outputs.PathLike | None = None,
    *,
    grid: Inputs | None = None,
    resolution: Resolution | None = None,
    variables: Names = None,
    mask: StaticField | None = None,
    periodic: Names = None,
    zero_boundary: Names = None,
    positive: Names = None,
    equation: Named | None = None,
    coefficients: Mapping[str, float] | None = None,
    forcing: StaticField | None = None,
    velocity: StaticField | Sequence[StaticField] | None = None,
    method: str | None = None,
    uncertainty: bool | None = None,
    samples: int = 0,
    keep_observed: bool = False,
    out: outputs.PathLike | None = None,
    overwrite: bool = False,
    command: str = "physftm_jax.reconstruct",
    reporter: Reporter = QUIET,
    **settings: Any,
) -> xr.Dataset:
    """Fill every gap and empty frame. The result has the input's names and coordinates.

    Args:
        data: an xarray object, a DataFrame, paths or globs of array files or text tables, or a
            list of these. NaN is unobserved. A grid may differ from the model's
            as long as it lies within it.
        model: a model, or the folder of a saved one. Without one, a prior is learned from `data`.
        grid: coordinates or a table of points at which to answer, in place of the data's own.
        resolution: steps at which to answer: `0.25`, `"lon=0.5,time=6h"`, a mapping, or `"auto"`.
        variables: the channels or, with a model, the data's names for its channels.
        mask: the domain, nonzero inside, in place of the model's: `VAR`, `FILE:VAR` or a DataArray.
            The default is the data's own, and `none` fills everything.
        periodic: the periodic axes. With a model, they must agree with its own.
        zero_boundary: likewise, the axes at whose ends the field is zero.
        positive: the variables to keep positive, by working on their logarithms.
        equation: a built-in one's name, `module:object`, or an `Equation` or its class. The default
            is the model's, and `none` turns that off.
        coefficients: the equation's, in the data's units. Those left out are estimated.
        forcing: the equation's source term, steady or not: `VAR`, `FILE:VAR` or a DataArray.
        velocity: likewise its x, y and z components, for `advection_diffusion`.
        method: `default` or `paper`. With a model, it must be the model's.
        uncertainty: whether to add `NAME_std` and `NAME_flag`, as the default method does unasked.
        samples: how many posterior samples to add as `NAME_samples`.
        keep_observed: whether observed values stay as they came, and are not replaced by the fit.
        out: a netCDF file or a `.zarr` store, written a window at a time and then opened lazily, or
            a `.csv` file. Without it, the result is held in memory.
        overwrite: whether `out` may be replaced.
        command: what the result's `history` attribute records.
        reporter: receives notes and progress.
        **settings: any field of `PriorSettings`; with a model, `noise`, `ranks`, `window`, `seed`.
            Also the options for reading: `quality`, `columns`, `header`, `units`, `missing`,
            `decimal`, `date_order`, `timezone` and `stations`.
    """
    read_options, settings = ReadOptions.split(settings)
    if samples < 0 or samples != int(samples):
        raise InputError(f"samples is {samples}; give a whole number of at least 0.")
    model, files = open_model(model, method)
    extras = {"uncertainty": uncertainty, "samples": samples, "keep_observed": keep_observed}
    options = prior_settings(model, settings, **extras)
    output_source = open_output_grid(grid, read_options, variables)
    output_points = None if output_source is None else output_source.point_datasets[0]
    output_grid = None if output_source is None else output_source.first_dataset
    source = open_observations(data, read_options, reporter, variables, mask, model, output_grid)
    holder = (
        source.first_dataset if source.gridded is not None or output_grid is None else output_grid
    )
    asked = Asked(equation, coefficients, forcing, velocity).found_in(holder)
    fields = [source.mask.field, *asked.fields]
    inputs = [*list_input_files(data, grid, read_options.stations, *fields), *files]
    if out is not None:
        check_output_format(out)
    with outputs.reserve_output(out, overwrite, inputs=inputs) as output_path:
        has_std = not isinstance(model, Model) and uncertainty is not False
        request = Request(
            source=source,
            model=model,
            variables=variables,
            mask=source.mask,
            periodic=periodic,
            zero_boundary=zero_boundary,
            positive=positive,
            read_options=read_options,
            asked=asked,
            settings=options,
            reporter=reporter,
            keep_observed=keep_observed,
            prepare=partial(
                _prepared, target=output_path, uncertainty=has_std, samples=int(samples)
            ),
        )
        writer: OutputWriter
        if source.gridded is None or _is_read_as_points(request, output_points, resolution):
            writer, blocks = from_points(request, output_points, resolution)
            coordinate_source = output_source or source
        else:
            writer, blocks = from_grid(request, source.gridded, output_grid, resolution)
            coordinate_source = source
        writer.record_history(f"{command} (physftm_jax {version('physftm-jax')})")
        stored_times = coordinate_source.datasets.restore_stored_times()
        return write_output(writer, blocks, output_path, stored_times)


def _is_read_as_points(
    request: Request, output_points: PointDataset | None, resolution: Resolution | None
) -> bool:
    """Return whether a gridded input needs points. Only they carry errors of their own."""
    if requires_points(request.source, output_points, resolution):
        return True
    model, names = request.model, parse_names(request.variables)
    needs_grid = request.asked.equation or isinstance(model, Model) or (model and model.law)
    names = names or [channel.name for channel in getattr(model, "channels", ())]
    return not needs_grid and has_uneven_errors(request.source.point_datasets[0], names)


def _prepared(result: OutputWriter, target: Path | None, **layers: Any) -> OutputWriter:
    """The result with its layers. One that has a clash of names or no room is refused early."""
    result = dataclasses.replace(result, **layers)
    check_output_size(result, target)
    return result
