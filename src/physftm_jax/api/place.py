"""`place`: where to put more sensors."""

from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax import devices
from physftm_jax.api.region import Region
from physftm_jax.api.reporting import QUIET, Reporter
from physftm_jax.api.request import open_model, open_observations
from physftm_jax.errors import InputError
from physftm_jax.inference.learned import GridPrior, LearnedModel
from physftm_jax.inference.model import inside
from physftm_jax.inference.placement import MOST_SITES, place_sensors
from physftm_jax.io import outputs, serialization
from physftm_jax.io.cf.coordinates import make_axis_attributes
from physftm_jax.io.csv.writer import write_table
from physftm_jax.io.formats import list_input_files
from physftm_jax.io.options import Names, ReadOptions
from physftm_jax.io.sources.datasets import Inputs
from physftm_jax.io.sources.masks import decode_explicit_mask
from physftm_jax.io.sources.matching import locate_grid, match_gridded_source
from physftm_jax.io.sources.opening import ObservationSource
from physftm_jax.io.sources.pairing import require_axes
from physftm_jax.io.sources.static_fields import StaticField, find_static_field, read_static_field
from physftm_jax.io.writers.output import CSV, NETCDF, check_output_format
from physftm_jax.settings import make_settings


def place(
    model: serialization.AnyModel | outputs.PathLike,
    sensors: int,
    *,
    data: Inputs | None = None,
    variables: Names = None,
    mask: StaticField | None = None,
    seed: int = 0,
    out: outputs.PathLike | None = None,
    overwrite: bool = False,
    reporter: Reporter = QUIET,
    **options: Any,
) -> xr.Dataset:
    """The nodes of the model's grid that lower the posterior variance most, best first.

    The result has each axis's coordinate along `sensor`, and `variance_left`: the share of a
    frame's prior variance that remains with this sensor and all before it.

    Args:
        model: a model of the default method, or its folder.
        sensors: how many to propose.
        data: a record whose observed cells, or a table whose places, are the sensors already there.
        variables: the names in `data` of the model's channels, if they differ.
        mask: where sensors may go, nonzero inside: `FILE:VAR`, a `VAR` of `data`, or a DataArray.
        seed: draws the sample of nodes that stands for a large grid.
        out: a file to write: netCDF if it ends in `.nc`, and otherwise CSV.
        overwrite: whether `out` may be replaced.
        reporter: receives notes.
        **options: the options for reading `data`, as for `reconstruct`.
    """
    read_options, unknown = ReadOptions.split(options)
    if unknown:
        raise InputError(f"`place` has no option {min(unknown)!r}; see `help(place)`.")
    seed = make_settings("default", seed=seed).seed
    learned, files = open_model(model, None)
    if not isinstance(learned, LearnedModel):
        raise InputError("Placing sensors needs a learned prior; train without --method=paper.")
    if variables and data is None:
        raise InputError("--variables names the channels of --data; give both, or neither.")
    source = None
    if data is not None:
        source = open_observations(data, read_options, reporter, variables, None, learned)
    dataset = xr.Dataset() if source is None else source.first_dataset
    outline = None
    if mask is not None and not (isinstance(mask, str) and mask == "none"):
        outline = decode_explicit_mask(find_static_field(mask, dataset))
    is_text = out is None or Path(out).suffix.lower() == ".txt"
    output_format = CSV if is_text else check_output_format(str(out), (CSV, NETCDF))
    inputs = [*files, *list_input_files(data, read_options.stations, outline)]
    with devices.alone(), outputs.reserve_output(out, overwrite, inputs=inputs) as output_path:
        shape = [axis.size for axis in learned.axes]
        existing = np.zeros(shape, bool)
        if source is not None:
            existing = _find_observed_nodes(learned, source, variables, read_options)
        result = _choose_sensors(learned, sensors, outline, existing, seed, reporter)
        if output_path is not None:
            with outputs.write_atomically(output_path) as path:
                if output_format == NETCDF:
                    result.to_netcdf(path)
                else:
                    columns = [*(axis.name for axis in learned.axes), "variance_left"]
                    write_table(result.to_dataframe()[columns], path)
    return result


def _choose_sensors(
    learned: LearnedModel,
    sensors: int,
    outline: xr.DataArray | None,
    existing: np.ndarray,
    seed: int,
    reporter: Reporter,
) -> xr.Dataset:
    axes, names = learned.axes, [axis.name for axis in learned.axes]
    nodes = xr.Dataset(
        coords={a.name: (a.name, [*a.coordinates], make_axis_attributes(a)) for a in axes}
    )
    domain = inside(learned.domain, [axis.size for axis in axes])
    allowed = (
        domain if outline is None else domain & (read_static_field(outline, nodes, names) != 0)
    )
    existing = domain & existing
    free, most = int((allowed & ~existing).sum()), MOST_SITES // len(learned.channels)
    if not 1 <= sensors <= free or sensors != int(sensors):
        raise InputError(
            f"There are {free:,} free cells, and --sensors is {sensors}; "
            "ask for 1 or more but no more than that, or free some in --mask or --data."
        )
    if max(sensors, existing.sum()) > most:
        raise InputError(
            f"This model can place {most:,} sensors beside as many existing ones, and there are "
            f"{sensors:,} and {existing.sum():,}; use fewer, or a smaller region."
        )

    grid = GridPrior(learned, [axis.unit for axis in axes])
    chosen, left = place_sensors(grid, int(sensors), domain, allowed, existing, seed)
    cells = zip(names, np.unravel_index(chosen, domain.shape), strict=True)
    positions = nodes.isel({name: xr.Variable("sensor", index) for name, index in cells})
    result = positions.assign(variance_left=("sensor", left))
    reporter.note(
        f"Placed {sensors} sensors beside {existing.sum()} existing ones; "
        f"{left[-1]:.2%} of the variance is left."
    )
    return result


def _find_observed_nodes(
    model: LearnedModel, source: ObservationSource, variables: Names, read_options: ReadOptions
) -> np.ndarray:
    """The model's nodes that are nearest to the observed cells and to the listed places."""
    result = np.zeros([axis.size for axis in model.axes], bool)
    region = Region(model.axes, source.mask, model)
    for points in source.scattered:
        names = require_axes(points, model.axes)
        pairs, sizes = zip(names, model.axes, strict=True), points.get_sizes(names)
        places = [
            points.read_positions(name, a).set_dims(sizes).values.ravel() for name, a in pairs
        ]
        unit = [region.unit(index, x) for index, x in enumerate(places)]
        result[tuple(model.nearest_nodes([x[region.covers(unit)] for x in unit]))] = True
    if (dataset := source.gridded) is None:
        return result
    record = match_gridded_source(model, dataset, variables, None, None, read_options.quality)
    grid = locate_grid(model, record, dataset, source.mask)
    seen = np.zeros(record.shape, bool)
    for run in range(record.trajectory_count):
        for block in record.iterate_blocks(run, domain=grid.domain):
            seen |= ~np.isnan(block).all((-2, -1))
    nearest = model.nearest_nodes(grid.coordinates)
    result[tuple(near[index] for near, index in zip(nearest, np.nonzero(seen), strict=True))] = True
    return result
