"""Restoring coordinates to the form in which the input stores them."""

import xarray as xr

from physftm_jax.io.cf.times import decode_times
from physftm_jax.io.normalization.context import STORED_KEY


def _replace_variables(dataset: xr.Dataset, variables: dict[str, xr.Variable]) -> xr.Dataset:
    """Return a copy of `dataset` whose attributes and encodings can be modified."""
    loaded = {name: variable.to_base_variable().compute() for name, variable in variables.items()}
    merged = {name: loaded.get(str(name), v) for name, v in dataset.variables.items()}
    data_variables = {name: merged[name] for name in dataset.data_vars}
    coordinates = {name: merged[name] for name in dataset.coords}
    return xr.Dataset(data_variables, coordinates, dataset.attrs).copy()


def restore_stored_variables(
    template: xr.Dataset, source: xr.Dataset, includes_times: bool
) -> xr.Dataset:
    """Undo the normalisation of the variables of `template` that still equal those of `source`.

    Times that were stored as text are no CF times, and stay dates unless `includes_times`.
    """
    replacements = {}
    for name in template.variables.keys() & source.variables.keys():
        stored = source.variables[name].encoding.get(STORED_KEY)
        if (
            stored is not None
            and (includes_times or source.variables[name].dtype.kind != "M")
            and all(template.sizes.get(dim, size) == size for dim, size in stored.sizes.items())
            and template.variables[name].equals(source.variables[name])
        ):
            replacements[str(name)] = stored
    restored = _replace_variables(template, replacements)
    for variable in restored.variables.values():
        variable.encoding.pop(STORED_KEY, None)
    return restored


def restore_stored_times(template: xr.Dataset, undecoded: xr.Dataset) -> xr.Dataset:
    """Replace the dates of `template` by the numbers of `undecoded` that decode to them."""
    names = [
        str(name)
        for name, variable in template.variables.items()
        if variable.dtype.kind in "MO" and name in undecoded.variables
    ]
    if not names:
        return template
    decoded = decode_times([undecoded])[0].variables
    unchanged_names = [name for name in names if template.variables[name].equals(decoded[name])]
    return _replace_variables(template, {n: undecoded.variables[n] for n in unchanged_names})
