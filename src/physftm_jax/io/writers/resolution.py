"""`--resolution`: evenly spaced output coordinates."""

import math
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.names import DIRECTIONS, classify_name, find_name
from physftm_jax.io.cf.times import is_date_array
from physftm_jax.io.options import parse_pairs

_MAX_POINT_COUNT = 10**7
_ROUND_SECONDS = np.outer([1, 60, 3600], [1, 2, 3, 6, 12]).ravel().tolist()
Resolution = float | str | Mapping[str, Any]


class AxisSpan(NamedTuple):
    """The interval from `low` to `high` that an axis must cover. Time has the `direction` "t".

    With `within`, its points stay inside it. Times count from `origin`, in seconds if it
    is a date.
    """

    name: str
    direction: str
    low: float
    high: float
    attrs: Mapping[str, Any]
    within: bool = False
    origin: Any = 0.0

    @property
    def has_dates(self) -> bool:
        return is_date_array(np.asarray(self.origin))

    def round_step(self, step: float) -> float:
        """Return the largest round step that does not exceed `step`."""
        if self.has_dates and 1 <= step < 86400:
            return max(seconds for seconds in _ROUND_SECONDS if seconds <= step * 1.001)
        unit = 86400 if self.has_dates and step >= 1 else 1
        power = unit * 10.0 ** math.floor(math.log10(step / unit * 1.001))
        return max(digit * power for digit in (1, 2, 5) if digit * power <= step * 1.001)

    def make_timestamps(self, values: np.ndarray) -> np.ndarray:
        if not self.has_dates:
            return self.origin + values
        steps = np.round(values * 1e6).astype("timedelta64[us]")
        return self.origin + (
            steps if isinstance(self.origin, np.datetime64) else steps.astype(timedelta)
        )

    def make_coordinate(self, values: np.ndarray) -> xr.Variable:
        return xr.Variable(self.name, self.make_timestamps(values), self.attrs)

    def make_even_coordinate(self, step: float) -> xr.Variable:
        """Return the multiples of `step`. Dates count them from the first day's midnight."""
        start = self.origin
        if self.has_dates:
            date = pd.Timestamp(start) if isinstance(start, np.datetime64) else start
            start = 3600 * date.hour + 60 * date.minute + date.second + date.microsecond / 1e6
        low, high = ((start + limit) / step for limit in (self.low, self.high))
        if high - low > _MAX_POINT_COUNT:
            raise InputError(
                f"--resolution makes {high - low:.2g} points along {self.name}, and the limit is "
                f"{_MAX_POINT_COUNT:,}; give a longer step."
            )
        first, last = (math.ceil(low - 1e-4), math.floor(high + 1e-4))
        if not self.within:
            first, last = math.floor(low + 1e-6), math.ceil(high - 1e-6)
        if first > last:
            raise InputError(
                f"No multiple of {step:g} lies along {self.name}; give a finer --resolution."
            )
        values = np.arange(first, last + 1) * step
        # Remove the floating-point error of the product, so that 3 * 0.1 is 0.3.
        values = np.round(values, 12 - math.floor(math.log10(np.abs(values).max() or 1)))
        if self.has_dates:
            return self.make_coordinate(values - start)
        return xr.Variable(
            self.name,
            values[np.abs(values) <= 90] if classify_name(self.name) == "lat" else values,
            self.attrs,
        )


def parse_steps(resolution: Resolution | None, spans: Sequence[AxisSpan]) -> dict[str, float]:
    """Return the step of each axis that has one. A bare number is for the horizontal axes."""
    if resolution in (None, "auto"):
        return {}
    if not isinstance(resolution, Mapping):
        parts = [part.strip() for part in str(resolution).split(",")]
        horizontal_names = [span.name for span in spans if span.direction not in ("z", "t")]
        names = horizontal_names or [span.name for span in spans if span.direction == "z"]
        default_pairs = [f"{name}={part}" for part in parts if "=" not in part for name in names]
        resolution = ",".join(default_pairs + [part for part in parts if "=" in part])
    steps, spans_by_name = {}, {span.name: span for span in spans}
    for name, text in parse_pairs(resolution, "resolution").items():
        direction = (DIRECTIONS | {"time": "t"}).get(classify_name(name))
        span = spans_by_name.get(find_name(name, spans_by_name) or "") or next(
            (span for span in spans if span.direction == direction), None
        )
        if span is None:
            raise InputError(f"--resolution names {name}; use any of {', '.join(spans_by_name)}.")
        steps[span.name] = _parse_step(text, span)
    return steps


def _parse_step(text: str, span: AxisSpan) -> float:
    try:
        is_duration = span.has_dates and re.search("[a-zA-Z:]", text)
        step = (
            pd.Timedelta(re.sub(r"d$", "D", text)).total_seconds() if is_duration else float(text)
        )
    except ValueError:
        step = math.nan
    if not 0 < step < math.inf or (span.has_dates and not is_duration):
        example = "a duration, such as 30min, 6h or 1d" if span.has_dates else "a number above 0"
        raise InputError(f"--resolution has {text!r} for {span.name}; give {example}.")
    return step
