"""The interface that grid and point outputs share: a schema, and blocks converted to regions."""

import dataclasses
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from physftm_jax.caching import cached_property
from physftm_jax.errors import InputError
from physftm_jax.io.outputs import is_zarr_path
from physftm_jax.io.writers.encoding import encode_schema, make_valid_name
from physftm_jax.io.writers.metadata import clean_references, complete_metadata
from physftm_jax.io.writers.netcdf import write_netcdf
from physftm_jax.io.writers.schema import (
    SAMPLE,
    SAMPLES,
    OutputBlock,
    OutputSchema,
    OutputVariable,
    Region,
    make_layers,
)
from physftm_jax.io.writers.stored import restore_stored_times, restore_stored_variables


@dataclass(frozen=True, eq=False, kw_only=True)
class OutputWriter(ABC):
    """The layout of a reconstruction.

    Attributes:
        coordinate_template: the output's normalised coordinates and its global attributes.
        input_dataset: the dataset from which `coordinate_template` derives.
        is_input_grid: whether the output is on the input's grid, whose attributes then stay as
            they are. The file of any other output gets the attributes that CF requires.
        uncertainty: whether each field has `NAME_std` and `NAME_flag`.
        samples: the number of posterior samples.
        noise: the standard deviation of each field's observation noise.
    """

    coordinate_template: xr.Dataset
    input_dataset: xr.Dataset
    is_input_grid: bool = False
    uncertainty: bool = False
    samples: int = 0
    noise: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @property
    @abstractmethod
    def fields(self) -> Mapping[str, OutputVariable]: ...

    @property
    def streamed_dims(self) -> tuple[str, ...]:
        return ()

    @abstractmethod
    def generate_regions(self, blocks: Iterable[OutputBlock]) -> Iterator[Region]: ...

    @property
    def dtype(self) -> np.dtype:
        return next(iter(self.fields.values())).dtype

    @property
    def nbytes(self) -> int:
        return sum(math.prod(v.shape) * v.dtype.itemsize for v in self.variables.values())

    @cached_property
    def variables(self) -> dict[str, OutputVariable]:
        """Each field and its ancillary variables."""
        variables: dict[str, OutputVariable] = {}
        template_names = {*self.coordinate_template.variables, *self.coordinate_template.dims}
        for name, field in self.fields.items():
            layers = make_layers(name, field, self.uncertainty, self.samples, self.noise.get(name))
            for suffix, variable in layers.items():
                new_names = {name + suffix, SAMPLE} if suffix == SAMPLES else {name + suffix}
                if conflicts := new_names & {*variables, *template_names}:
                    raise InputError(
                        f"The result needs the name {conflicts.pop()}, which the data use; rename "
                        "that, or leave it out of --variables."
                    )
                variables[name + suffix] = variable
        return variables

    def record_history(self, history: str) -> None:
        """Append `history` to the attribute of that name, and declare the conventions."""
        attrs = self.coordinate_template.attrs
        attrs["history"] = f"{attrs['history']}\n{history}" if attrs.get("history") else history
        acdd_versions = re.findall(r"ACDD-[\d.]+", str(attrs.get("Conventions")))
        attrs["Conventions"] = ", ".join(["CF-1.9", *acdd_versions])
        attrs["title"] = attrs.get("title") or f"Reconstruction of {', '.join(self.fields)}"

    def _make_schema(self, undecoded: xr.Dataset) -> OutputSchema:
        variables = {n: v._replace(attrs=dict(v.attrs)) for n, v in self.variables.items()}
        coordinates = restore_stored_variables(
            self.coordinate_template, self.input_dataset, self.is_input_grid
        )
        coordinates = restore_stored_times(coordinates, undecoded)
        schema = OutputSchema(coordinates, variables, self.streamed_dims)
        clean_references(schema, self.is_input_grid)
        return schema

    def in_memory(self, blocks: Iterable[OutputBlock]) -> xr.Dataset:
        """Consume `blocks`, and return the output."""
        arrays = {name: np.empty(v.shape, v.dtype) for name, v in self.variables.items()}
        for name, index, values in self.generate_regions(blocks):
            arrays[name][index] = values
        coordinates, variables, _ = self._make_schema(xr.Dataset())
        fields: dict[str, Any] = {
            name: (tuple(variable.sizes), arrays[name], variable.attrs)
            for name, variable in variables.items()
        }
        return coordinates.assign(fields)

    def to_file(self, path: Path, blocks: Iterable[OutputBlock], undecoded: xr.Dataset) -> None:
        """Stream `blocks` to netCDF, or to Zarr if `path` ends in `.zarr`.

        `undecoded` has the input's times as stored, since decoding dates is not reversible.
        """
        schema = self._make_schema(undecoded)
        if not self.is_input_grid:
            complete_metadata(schema)
        schema = encode_schema(schema)
        regions = (r._replace(name=make_valid_name(r.name)) for r in self.generate_regions(blocks))
        if is_zarr_path(path):
            from physftm_jax.io.writers.zarr import write_zarr  # Zarr is slow to import.

            write_zarr(path, schema, regions)
        else:
            write_netcdf(path, schema, regions)
