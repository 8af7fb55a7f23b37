"""The time of a file that has no time variable: from its attributes or, on request, its name."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.channels import find_default_fields
from physftm_jax.io.cf.geometries import find_variable_types, is_table
from physftm_jax.io.cf.names import normalize_name
from physftm_jax.io.normalization.context import Context, get_label

# With `--columns=time=file`, each file's name gives its time.
FILE_COLUMN = "file"
_COVERAGE_ATTRIBUTES = ("time_coverage_start", "start_time", "start_date")
_DATE_PATTERN = (
    r"(?<!\d)((?:19|20)\d\d)[-_.]?(0[1-9]|1[012])[-_.]?([0-3]\d)"
    r"(?:[T_ -]?([012]\d)(?:[-_:]?([0-5]\d)(?:[-_:]?([0-5]\d))?)?)?(?!\d)"
)


def _assign_time(dataset: xr.Dataset, time: np.ndarray) -> xr.Dataset:
    """Return `dataset` at the one `time`, an array of length 1."""
    return dataset.assign_coords(time=time if dataset.sizes.get("time") == 1 else time[0])


def _drop_single_time(dataset: xr.Dataset) -> xr.Dataset:
    types = find_variable_types(dataset)
    names = [n for n in types if types[n] == "time" and dataset.variables[n].size == 1]
    return dataset if is_table(dataset) else dataset.drop_vars(names)


def _is_timeless(dataset: xr.Dataset) -> bool:
    return "time" not in find_variable_types(dataset).values()


def _read_times_from_names(labels: Sequence[str]) -> np.ndarray:
    """Return the date in each file name or, failing that, the one number in which they differ."""
    matches = [re.search(_DATE_PATTERN, label) for label in labels]
    if all(matches):
        texts = ["".join(match.groups("00")) for match in matches if match]
        dates = pd.to_datetime(texts, format="%Y%m%d%H%M%S", errors="coerce")
        if dates.notna().all() and dates.is_unique:
            return dates.to_numpy("M8[ns]")
    numbers = pd.DataFrame(re.findall(r"\d+(?:\.\d+)?", Path(label).stem) for label in labels)
    varying = numbers.loc[:, numbers.nunique() > 1].astype(float)
    if varying.shape[1] != 1 or varying.isna().any(axis=None):
        raise InputError(
            f"--columns=time={FILE_COLUMN} needs a date, or one number that changes, in each "
            f"file's name, and they are {', '.join(labels[:3])}; rename the files."
        )
    return varying.to_numpy()[:, 0]


def add_file_times(datasets: Sequence[xr.Dataset], context: Context) -> list[xr.Dataset]:
    """Give a time to the `datasets` that have none.

    `time_coverage_start` applies where a field comes in several files, or beside a table. Other
    files without a time are static.
    """
    is_named = len(datasets) > 1 and context.read_options.columns.get("time") == FILE_COLUMN
    datasets = list(map(_drop_single_time, datasets)) if is_named else datasets
    dated = list(datasets)
    timeless = [
        i for i, dataset in enumerate(datasets) if len(datasets) > 1 and _is_timeless(dataset)
    ]
    if timeless and is_named:
        times = _read_times_from_names([get_label(datasets[index]) for index in timeless])
        for index, time in zip(timeless, times[:, None], strict=True):
            dated[index] = _assign_time(datasets[index], time)
        return dated
    starts = {
        index: str(datasets[index].attrs[key])
        for index in timeless
        for key in reversed(_COVERAGE_ATTRIBUTES)
        if key in datasets[index].attrs
    }
    if not starts:
        return dated
    fields = [
        context.find_requested(dataset) or find_default_fields(dataset) for dataset in datasets
    ]
    file_counts = Counter(normalize_name(name) for names in fields for name in names)
    has_table = any(map(is_table, datasets))
    for index, start in starts.items():
        if has_table or any(file_counts[normalize_name(name)] > 1 for name in fields[index]):
            with suppress(ValueError):
                date = pd.to_datetime([start], utc=True).tz_convert(None).to_numpy("M8[ns]")
                dated[index] = _assign_time(datasets[index], date)
    return dated
