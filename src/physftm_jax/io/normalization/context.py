"""What the steps of normalisation share."""

from dataclasses import dataclass, field
from pathlib import Path

import xarray as xr

from physftm_jax.io.cf.names import find_name
from physftm_jax.io.options import ReadOptions

# The encoding key under which a step that replaces a coordinate keeps the stored one for the
# output.
STORED_KEY = "stored_variable"


@dataclass(frozen=True)
class Context:
    """The user's options, the requested `variables`, and the `notes` that the steps append to.

    With `is_observed` the values are observations, and product conventions apply to them. An output
    grid, a mask or a forcing keeps its values.
    """

    read_options: ReadOptions = field(default_factory=ReadOptions)
    variables: tuple[str, ...] = ()
    is_observed: bool = False
    notes: list[str] = field(default_factory=list)

    def find_requested(self, dataset: xr.Dataset) -> list[str]:
        """Return the variables of `dataset` that were requested, under its own names."""
        matches = (find_name(name, dataset.variables) for name in self.variables)
        return [name for name in matches if name is not None and name not in dataset.dims]

    def add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def get_label(dataset: xr.Dataset) -> str:
    """Return what messages call `dataset`: its file's name, if it has one."""
    return dataset.encoding.get("label") or Path(dataset.encoding.get("source", "the data")).name
