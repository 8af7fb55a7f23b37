"""What `reconstruct` and `validate` are asked, opened and checked."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr

from physftm_jax.api.equations import Asked
from physftm_jax.api.reporting import Reporter
from physftm_jax.errors import InputError
from physftm_jax.inference.learned import LearnedModel
from physftm_jax.inference.model import Model
from physftm_jax.io import outputs, serialization
from physftm_jax.io.options import Names, ReadOptions
from physftm_jax.io.sources.datasets import Inputs
from physftm_jax.io.sources.domain import DomainMask
from physftm_jax.io.sources.gridded import GriddedSource, open_gridded_source
from physftm_jax.io.sources.matching import (
    convert_model_units,
    get_model_variables,
    match_gridded_source,
)
from physftm_jax.io.sources.opening import ObservationSource, open_source
from physftm_jax.io.sources.point_dataset import PointDataset
from physftm_jax.io.sources.points import PointSource
from physftm_jax.io.sources.representation import list_resolution_names
from physftm_jax.io.sources.static_fields import StaticField, find_static_field_names
from physftm_jax.io.writers.resolution import Resolution
from physftm_jax.settings import PriorSettings, check_method, make_settings

# What may still be given once a prior has been learned.
_OPEN_SETTINGS = ("noise", "ranks", "window", "seed")


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """The arguments of `reconstruct`. `prepare` adds a result's layers, and checks that it fits."""

    source: ObservationSource
    model: serialization.AnyModel | None
    variables: Names
    mask: DomainMask
    periodic: Names
    zero_boundary: Names
    positive: Names
    read_options: ReadOptions
    asked: Asked
    settings: PriorSettings
    reporter: Reporter
    keep_observed: bool = False
    prepare: Callable[[Any], Any]

    def open_gridded(self, dataset: xr.Dataset) -> GriddedSource:
        boundaries = {"periodic": self.periodic, "zero_boundary": self.zero_boundary}
        quality = self.read_options.quality
        if self.model is not None:
            return match_gridded_source(
                self.model, dataset, self.variables, quality=quality, **boundaries
            )
        excluded = find_static_field_names(dataset, self.asked.fields)
        return open_gridded_source(
            dataset, self.variables, excluded=excluded, quality=quality, **boundaries
        ).sort_axes()

    def convert_model(self, gridded: GriddedSource) -> serialization.AnyModel | None:
        """Return the model in the units of `gridded`."""
        if (model := self.model) is None:
            return None
        has_equation = isinstance(model, LearnedModel) and model.law is not None
        return convert_model_units(model, gridded, has_equation and self.asked.equation != "none")

    def open_points(
        self, output_points: PointDataset | None = None, resolution: Resolution | None = None
    ) -> PointSource:
        return PointSource(
            *(self.source, self.model, self.variables, self.periodic, self.zero_boundary),
            *(self.read_options, output_points, list_resolution_names(resolution)),
        )


def open_observations(
    data: Inputs,
    read_options: ReadOptions,
    reporter: Reporter,
    variables: Names = None,
    mask: StaticField | None = None,
    model: serialization.AnyModel | None = None,
    output_grid: xr.Dataset | None = None,
) -> ObservationSource:
    """Open `data` for `variables` or the channels of `model`, and report how it was read."""
    names = variables if model is None else get_model_variables(model, variables)
    source = open_source(data, read_options, names, mask, output_grid)
    for note in source.notes:
        reporter.note(note)
    return source


def open_model(
    model: serialization.AnyModel | outputs.PathLike | None, method: str | None
) -> tuple[serialization.AnyModel | None, list[Path]]:
    """The model, which must be of this method, and the files that it came from."""
    check_method(method or "default")
    if model is None and method == "paper":
        raise InputError("The paper's method needs a model; run `physftm train`, and give --model.")
    files: list[Path] = []
    if not isinstance(model, Model | LearnedModel | None):
        files, model = list(outputs.expand_path(model).rglob("*")), serialization.load(model)
    if model is not None and method not in (None, model.method):
        raise InputError(
            f"The model is of method {model.method}; leave out --method, or train one with "
            f"--method={method}."
        )
    return model, files


def prior_settings(
    model: serialization.AnyModel | None, settings: Mapping[str, Any], **extras: Any
) -> PriorSettings:
    """`extras` are the options that only the default method has."""
    options = make_settings("default", **settings)
    if isinstance(model, Model):
        if names := [name for name in extras if extras[name]] + list(settings.keys() - {"seed"}):
            raise InputError(
                f"The paper's method has no --{names[0]}; leave it out, or use the default method."
            )
    elif model is not None:
        if fixed := [name for name in settings if name not in _OPEN_SETTINGS]:
            raise InputError(f"A model carries its own {fixed[0]}; give --{fixed[0]} to `train`.")
        return dataclasses.replace(dataclasses.replace(model.settings, noise=None), **settings)
    elif "patterns" in settings:
        raise InputError("Patterns come from training; give --patterns to `train`.")
    return options
