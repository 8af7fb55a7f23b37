"""Observations as one table in physical units, with counts of what was dropped."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from physftm_jax.basis.axes import Axis
from physftm_jax.errors import InputError
from physftm_jax.inference.scatter import Scatter, labels
from physftm_jax.io.units import format_with_units, get_units


@dataclass(frozen=True, eq=False)
class ObservationTable:
    """Observations in physical units.

    Of the `axes`, only names, directions and units count. `variables` has each one's attributes.
    Times count from `origin`, which is None without any, in `time_units`.
    """

    axes: Sequence[Axis]
    variables: Mapping[str, dict[Any, Any]]
    rows: Scatter
    origin: Any
    time_units: str
    dtype: np.dtype
    dropped: Counter[str]
    notes: list[str]

    def filter_rows(self, keep_mask: np.ndarray, reason: str) -> "ObservationTable":
        """Return the rows of `keep_mask`. The other rows' values count as dropped for `reason`."""
        dropped = Counter({reason: int((~np.isnan(self.rows.values[~keep_mask])).sum())})
        return replace(self, rows=self.rows.take(keep_mask), dropped=self.dropped + dropped)

    def merge_repeats(self, point_labels: np.ndarray) -> "ObservationTable":
        """Return the rows in the order of `point_labels`, without exact repeats.

        The channels of one point share a row. A second value of a channel starts a second row.
        """
        rows = self.rows
        row, channel = np.nonzero(~np.isnan(rows.values))
        entries = np.c_[
            point_labels[row], channel, rows.values[row, channel], rows.errors[row, channel]
        ]
        distinct = np.unique(labels(entries), return_index=True)[1]
        row, channel, series = row[distinct], channel[distinct], labels(entries[distinct, :2])
        repeat_index = np.arange(len(series)) - np.searchsorted(series, series)
        new_row = labels(np.c_[point_labels[row], repeat_index])
        merged = rows.take(row[np.unique(new_row, return_index=True)[1]])
        merged.values[:], merged.errors[:] = np.nan, 0
        merged.values[new_row, channel], merged.errors[new_row, channel] = entries[distinct, 2:].T
        dropped = Counter({"that repeat others": len(entries) - len(distinct)})
        return replace(self, rows=merged, dropped=self.dropped + dropped)

    def check_observed(self) -> None:
        for name, values in zip(self.variables, self.rows.values.T, strict=True):
            if np.isnan(values).all():
                raise InputError(
                    f"{name} has no observations{describe_dropped(self.dropped)}; check its "
                    "values, and that the positions suit the grid, the mask and the model."
                )

    def _format_time(self, time: float) -> str:
        if self.time_units != "dates":
            return f"{self.origin + time:g}"
        start = pd.Timestamp(self.origin) if isinstance(self.origin, np.datetime64) else self.origin
        return f"{start + pd.Timedelta(seconds=round(time)).to_pytimedelta()} UTC"

    def describe(self) -> str:
        """Return a note on the variables, their extent, and the observations used and dropped."""
        rows = self.rows
        names = [
            format_with_units(name, get_units(xr.Variable((), 0, attrs)))
            for name, attrs in self.variables.items()
        ]
        spans = [
            f"{format_with_units(axis.name, axis.units)} {x.min():g} to {x.max():g}"
            for axis, x in zip(self.axes, rows.positions.T, strict=True)
        ]
        if self.origin is not None:
            first, last = map(self._format_time, (rows.times.min(), rows.times.max()))
            spans.append(f"time {first} to {last}")
        error_count = (rows.errors > 0).sum()
        errors = f", {error_count:,} with their own errors" if error_count else ""
        return (
            f"Read {', '.join(names)} at {labels(rows.positions).max() + 1:,} places and "
            f"{len(np.unique(rows.times)):,} times: {'; '.join(spans)}. Using "
            f"{(~np.isnan(rows.values)).sum():,} observations{errors}"
            f"{describe_dropped(self.dropped)}."
        )


def describe_dropped(dropped_counts: Counter[str]) -> str:
    reasons = [f"{count:,} {reason}" for reason, count in dropped_counts.items() if count]
    return f", and dropping {', '.join(reasons)}" if reasons else ""
