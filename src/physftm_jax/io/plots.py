"""Pictures. matplotlib is imported only when one is drawn, and needs no display."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xarray as xr

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_comparison(
    truth: xr.DataArray, sensors: xr.DataArray, rebuilt: xr.DataArray, title: str, path: Path
) -> None:
    """Draw one frame [x, y] of a signed field: truth, sensors, reconstruction and error."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.7), layout="constrained")
    panels = figure.subplots(1, 4, sharex=True, sharey=True)
    x, y = truth.dims
    limit = float(np.abs(truth).max())
    fields = {
        "Truth": truth,
        "Sensors": sensors,
        "Reconstruction": rebuilt,
        "Error": rebuilt - truth,
    }
    for panel, (name, field) in zip(panels, fields.items(), strict=True):
        image = panel.pcolormesh(
            field[x], field[y], field.T, cmap="RdBu_r", vmin=-limit, vmax=limit
        )
        panel.set(title=name, xlabel=x, aspect="equal", facecolor="0.75")
    panels[0].set_ylabel(str(y))
    figure.colorbar(image, ax=panels, label=str(truth.name), shrink=0.85, pad=0.01)
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


class Panels(NamedTuple):
    """A frame of one variable, as [y, x] or [x]."""

    field: xr.DataArray
    observations: xr.DataArray | None
    std: xr.DataArray | None


def draw_frames(rows: Sequence[Panels]) -> "Figure":
    import matplotlib
    from matplotlib.figure import Figure

    line = rows[0].field.ndim == 1
    columns = 1 if line else max(sum(each is not None for each in row) for row in rows)
    # Dollar signs in a user's labels are text.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(
            figsize=(9 if line else 4.8 * columns, 3.5 * len(rows)), layout="constrained"
        )
        for row, panels in zip(
            rows, figure.subplots(len(rows), columns, squeeze=False), strict=True
        ):
            (_draw_line if line else _draw_maps)(row, panels)
        fixed = {name: at.values for name, at in rows[0].field.coords.items() if not at.ndim}
        figure.suptitle(", ".join(f"{name} = {_short(at)}" for name, at in fixed.items()))
    return figure


def _short(value: np.ndarray) -> str:
    if value.dtype.kind == "M":
        return str(value.astype("datetime64[s]"))
    return f"{value:g}" if value.dtype.kind == "f" else str(value)


def _label(array: xr.DataArray) -> str:
    return f"{array.name} [{array.attrs['units']}]" if "units" in array.attrs else str(array.name)


def _draw_line(row: Panels, panels: Any) -> None:
    field, panel = row.field, panels[0]
    x = field[field.dims[0]]
    panel.plot(x, field, label="Reconstruction")
    if row.std is not None:
        panel.fill_between(
            x, field - 2 * row.std, field + 2 * row.std, alpha=0.3, label="± 2 standard errors"
        )
    if row.observations is not None:
        panel.plot(x, row.observations, "k.", label="Observations")
    panel.set(xlabel=_label(x), ylabel=_label(field))
    panel.legend()


def _draw_maps(row: Panels, panels: Any) -> None:
    field = row.field
    limits = {"vmin": float(field.min()), "vmax": float(field.max())}
    maps: list[tuple[str, Any, dict[str, Any]]] = [
        ("Observations", row.observations, limits),
        ("Reconstruction", field, limits),
        ("Standard error", row.std, {"vmin": 0, "cmap": "magma"}),
    ]
    y, x = (field[dim] for dim in field.dims)
    present = [(title, array, style) for title, array, style in maps if array is not None]
    for panel, (title, array, style) in zip(panels, present, strict=False):
        image = panel.pcolormesh(x, y, array.transpose(*field.dims), **style)
        panel.set(title=title, xlabel=_label(x), ylabel=_label(y), facecolor="0.85")
        panel.figure.colorbar(image, ax=panel, label=_label(field))
