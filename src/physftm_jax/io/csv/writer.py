"""Writing CSV."""

from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from physftm_jax.io.cf.geometries import expand_ragged_arrays

# A spreadsheet would evaluate text that starts like a formula.
_FORMULA_START = r"^(?=\s*[=+\-@]|[\t\r])"


def is_csv_path(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write `table` with ISO 8601 dates, and with text escaped from spreadsheets."""
    table = table.copy()
    for name, column in table.items():
        if column.dtype.kind == "M":
            has_fractions = (column.dropna() != column.dropna().dt.floor("s")).any()
            table[name] = column.dt.strftime(
                "%Y-%m-%dT%H:%M:%S" + (".%fZ" if has_fractions else "Z")
            )
        elif column.dtype.kind not in "iufb":
            text = column.map(lambda x: x.decode(errors="replace") if isinstance(x, bytes) else x)
            table[name] = text.astype(str).str.replace(_FORMULA_START, "'", regex=True)
    table.columns = table.columns.astype(str).str.replace(_FORMULA_START, "'", regex=True)
    table.to_csv(path, index=False)


def write_result(result: xr.Dataset, field_names: list[str], path: Path) -> None:
    """Write a row for each cell of `field_names`, with the other variables on their dimensions."""
    dataset = expand_ragged_arrays(result)
    sizes, columns = dict(max((dataset[name] for name in field_names), key=np.ndim).sizes), {}
    other_names = [name for name in dataset.variables if name not in field_names]
    for name in [*sorted(other_names, key=lambda name: name not in dataset.coords), *field_names]:
        variable = dataset.variables[name]
        if set(variable.dims) <= set(sizes):
            columns[name] = variable.set_dims(sizes).values.ravel()
        if name in field_names and "flag_meanings" in variable.attrs:
            columns[name] = np.array(variable.attrs["flag_meanings"].split())[columns[name]]
    write_table(pd.DataFrame(columns), path)
