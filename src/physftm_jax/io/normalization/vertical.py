"""Which depths and heights are a vertical axis of the requested fields."""

import xarray as xr

from physftm_jax.io.cf.channels import find_default_fields
from physftm_jax.io.cf.geometries import find_variable_types, is_ragged, is_scattered
from physftm_jax.io.cf.names import HORIZONTAL_TYPES, TYPE_KEY, set_variable_types
from physftm_jax.io.normalization.context import Context
from physftm_jax.io.normalization.positions import is_mesh


def _find_measured_depths(dataset: xr.Dataset, context: Context) -> list[str]:
    """Return the depths that are fields: those requested, those of a mesh's or a grid's cells (its
    bathymetry or its surface), and the only measured quantity of a list of points."""
    variables, types = dataset.variables, find_variable_types(dataset)
    depths = [str(name) for name in types if types[name] == "z" and name not in dataset.dims]
    measured = [name for name in context.find_requested(dataset) if types[name] in ("z", "level")]
    if depths and (not is_scattered(dataset) or is_mesh(dataset)):
        surface_names = (name for name in types if types[name] in (*HORIZONTAL_TYPES, "time"))
        surface_dims = {dim for name in surface_names for dim in variables[name].dims}
        return measured + [
            name
            for name in depths
            if set() < set(variables[name].dims) <= surface_dims
            and TYPE_KEY not in variables[name].encoding
        ]
    if len(depths) == 1 and context.is_observed and not context.variables:
        others = [name for name in find_default_fields(dataset) if types[name] in ("", "value")]
        has_problem = any("problem" in variable.attrs for variable in variables.values())
        return [] if others or has_problem or "level" in types.values() else depths
    return measured


def resolve_vertical_variables(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Mark the depths that are fields, and set aside the vertical axes of other variables."""
    types = find_variable_types(dataset)
    if not {"z", "level"} & set(types.values()):
        return dataset
    measured = _find_measured_depths(dataset, context)
    set_variable_types(dataset, measured, "")
    dataset = dataset.reset_coords(dataset.coords.keys() & set(measured))
    if is_ragged(dataset):
        return dataset
    variables, fields = dataset.variables, context.find_requested(dataset)
    levels = [name for name in types if types[name] in ("z", "level") and name not in measured]
    if fields:
        field_dims = {dim for name in fields for dim in variables[name].dims}
        unused = [
            name for name in levels if not variables[name].squeeze().sizes.keys() <= field_dims
        ]
    else:
        # As an output grid, a mesh gives its horizontal positions, and not its moving layers.
        is_layered = not context.is_observed and is_mesh(dataset)
        unused = [name for name in levels if is_layered and variables[name].ndim > 1]
    set_variable_types(dataset, unused, "label")
    return dataset
