"""`plot`: one frame of a reconstruction, with its observations and error bars."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from physftm_jax import devices
from physftm_jax.api.reporting import QUIET, Reporter
from physftm_jax.errors import InputError
from physftm_jax.io import outputs
from physftm_jax.io.formats import Data, list_input_files
from physftm_jax.io.options import Names, parse_names
from physftm_jax.io.plots import Panels, draw_frames
from physftm_jax.io.sources.datasets import open_dataset
from physftm_jax.io.sources.gridded import GriddedSource, open_gridded_source
from physftm_jax.io.writers.schema import FLAG, FLAGS, STD

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".pdf", ".svg", ".jpg")


def plot(
    data: Data,
    *,
    observations: Data | None = None,
    variables: Names = None,
    frame: int | None = None,
    out: outputs.PathLike | None = None,
    overwrite: bool = False,
    reporter: Reporter = QUIET,
) -> "Figure":
    """A row for each variable: its observations, the field, and the error bar where it has one.

    It shows the first trajectory and, of three space axes, the middle of the shortest.

    Args:
        data: what `reconstruct` gave.
        observations: its input. Without it, the result's cells flagged as observed are shown.
        variables: the variables to draw. The default is all.
        frame: the frame's number in order of time, from 0. The default is the middle one.
        out: a `.png`, `.pdf`, `.svg` or `.jpg` file to write.
        overwrite: whether `out` may be replaced.
        reporter: receives notes.
    """
    record = open_gridded_source(open_dataset(data, parse_names(variables)), variables)
    if out is not None and Path(out).suffix.lower() not in _FORMATS:
        raise InputError(f"{out} is not a picture's name; end it in one of {', '.join(_FORMATS)}.")
    frame = len(record.times) // 2 if frame is None else frame
    if not -len(record.times) <= frame < len(record.times):
        raise InputError(f"There is no frame {frame}; give 0 to {len(record.times) - 1}.")
    shown = _slice(record, frame)
    given = None if observations is None else _slice(_same_grid(observations, record), frame)
    rows = []
    for name in record.variables:
        seen = None if given is None else given[name]
        if seen is None and name + FLAG in shown:
            seen = shown[name].where(shown[name + FLAG] == FLAGS.index("observed"))
        rows.append(Panels(shown[name], seen, shown.get(name + STD)))
    with (
        devices.alone(),
        outputs.reserve_output(
            out, overwrite, inputs=list_input_files(data, observations)
        ) as output_path,
    ):
        figure = draw_frames(rows)
        if output_path is not None:
            with outputs.write_atomically(output_path) as path:
                figure.savefig(path, dpi=110)
    reporter.note(f"Drew frame {frame} of {record.describe()}.")
    return figure


def _same_grid(observations: Data, record: GriddedSource) -> GriddedSource:
    other = open_gridded_source(open_dataset(observations, record.variables), record.variables)
    if other.axes != record.axes or not np.array_equal(other.times, record.times):
        raise InputError("The observations lie on another grid than the result; leave them out.")
    return other


def _slice(record: GriddedSource, frame: int) -> xr.Dataset:
    picks = {record.trajectory_dim: 0, record.time_dim: record.order[frame]}
    if len(record.axes) == 3:
        shortest = min(record.axes, key=lambda axis: axis.size)
        picks[shortest.name] = shortest.size // 2
    dataset = record.dataset.isel(picks, missing_dims="ignore").squeeze()
    across = [
        axis.name for axis in record.axes if axis.direction == "x" and axis.name in dataset.dims
    ]
    return dataset.transpose(..., *across)
