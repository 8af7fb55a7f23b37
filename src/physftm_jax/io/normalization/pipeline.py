"""The steps of normalisation, in order."""

import xarray as xr

from physftm_jax.io.normalization import (
    dimensions,
    positions,
    products,
    text_times,
    user_options,
    vertical,
)
from physftm_jax.io.normalization.context import Context

_COORDINATE_STEPS = (
    user_options.apply_columns,
    user_options.apply_units_and_markers,
    positions.apply_mesh_conventions,
    positions.attach_track_positions,
    text_times.parse_text_times,
    dimensions.resolve_forecast_times,
    dimensions.resolve_time_dim,
    dimensions.merge_experiment_versions,
    positions.select_positions,
    positions.collapse_steady_positions,
    positions.convert_to_degrees,
    positions.add_unrotated_positions,
)
_PRODUCT_STEPS = (
    products.mask_earlier_reconstruction,
    products.apply_ghrsst_conventions,
    products.apply_argo_conventions,
)


def normalize_dataset(dataset: xr.Dataset, context: Context) -> xr.Dataset:
    """Return `dataset` with its names, axes, times and positions resolved. It stays lazy.

    Each step may modify the copy that it is given.
    """
    normalized = dataset.copy()
    product_steps = _PRODUCT_STEPS if context.is_observed else ()
    for step in (*_COORDINATE_STEPS, *product_steps, vertical.resolve_vertical_variables):
        normalized = step(normalized, context)
        normalized.encoding = dict(dataset.encoding)
    return normalized
