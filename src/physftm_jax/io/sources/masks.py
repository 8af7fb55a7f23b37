"""Finding the domain's mask: the one that `--mask` names, the file's own, or its constant zeros."""

import functools
import math
import re
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import xarray as xr

from physftm_jax.errors import InputError
from physftm_jax.io.cf.channels import DOMAIN_MASK_PATTERN, LAND_MASK_PATTERN
from physftm_jax.io.cf.coordinates import find_trajectory_dim
from physftm_jax.io.cf.flags import has_embedded_codes, normalize_codes, read_flag_meanings
from physftm_jax.io.cf.geometries import find_variable_types, is_scattered, is_table
from physftm_jax.io.cf.names import normalize_name
from physftm_jax.io.cf.times import find_time_dim
from physftm_jax.io.cf.values import (
    MARKERS_KEY,
    allows_sentinels,
    decode_stored_values,
    mask_invalid_values,
    match_value,
)
from physftm_jax.io.limits import check_memory
from physftm_jax.io.normalization.context import Context
from physftm_jax.io.sources.domain import DomainMask
from physftm_jax.io.sources.land import is_contiguous
from physftm_jax.io.sources.static_fields import get_located_variable

_LAND_MEANING_PATTERN = r"(\d+=)?(is_|over_)?land(_?(mask|flag|pixel|point))?s?[;,]?"
_WATER_MEANING_PATTERN = r"water|sea|ocean"
_SAMPLE_FRAME_COUNT, _SAMPLE_VALUE_COUNT = 16, 2**23
_BYTES_PER_VALUE, _MAX_FIELD_COUNT = 32, 8
# A side of a mask is empty if the other is observed this many times as densely.
_MIN_DENSITY_RATIO = 10
# Constant zeros are land if they lie this many standard deviations from the nearest other value.
_MIN_ZERO_DISTANCE = 2
# Fewer distinct values than this are codes, among which 0 is one more.
_MIN_DISTINCT_COUNT = 10


def _find_frame_dims(dataset: xr.Dataset, dims: Sequence[Hashable]) -> list[str]:
    """Return those of `dims` that count frames or runs. A track's time also counts its points."""
    if is_table(dataset) or len(dims) < 2:
        return []
    return list(filter(None, [find_time_dim(dataset, dims), find_trajectory_dim(dataset, dims)]))


def _sample_frames(
    array: xr.DataArray, frame_dims: Sequence[str], frame_count: int
) -> xr.DataArray:
    """Return up to `frame_count` frames of `array`, spread over the first of `frame_dims`."""
    dims = [dim for dim in frame_dims if dim in array.dims]
    frame_size = math.prod(size for dim, size in array.sizes.items() if dim not in dims)
    check_memory(_BYTES_PER_VALUE * frame_size, f"A frame of {array.name}", "crop or coarsen it")
    if not dims:
        return array.compute()
    count = min(
        frame_count, max(_SAMPLE_VALUE_COUNT // max(frame_size, 1), 2), array.sizes[dims[0]]
    )
    indices = np.linspace(0, array.sizes[dims[0]] - 1, count).round().astype(int)
    return array.isel({dims[0]: indices} | {dim: slice(1) for dim in dims[1:]}).compute()


def _find_flagged_land(array: xr.DataArray) -> xr.Variable | None:
    """Return where the flags of `array` mean land, or None if they have no such meaning."""
    meanings = read_flag_meanings(array.attrs)
    land = [meaning for meaning in meanings if re.fullmatch(_LAND_MEANING_PATTERN, meaning.name)]
    if not land:
        return None
    if has_embedded_codes(array.name, array.attrs):
        values = decode_stored_values([meaning.value for meaning in land], array)
        return functools.reduce(
            xr.Variable.__or__, (match_value(array.variable, v, array) for v in values)
        )
    codes = normalize_codes(array.values)
    is_land = np.any([meaning.match(codes) for meaning in land], 0)
    if any(m.mask and re.search(_WATER_MEANING_PATTERN, m.name) for m in meanings) and _is_mask(
        array
    ):
        is_land |= codes == 0
    return xr.Variable(array.dims, is_land)


def _is_mask(
    array: xr.DataArray, pattern: str = f"{DOMAIN_MASK_PATTERN}|{LAND_MASK_PATTERN}"
) -> bool:
    labels = (array.name, array.attrs.get("standard_name"))
    return any(re.fullmatch(pattern, normalize_name(label)) for label in labels)


def _read_water(array: xr.DataArray, frame_dims: Sequence[str]) -> xr.Variable | None:
    """Return the side of `array` that it declares inside, or None if it is no mask or it
    changes."""
    if not _is_mask(array) and "land" not in str(array.attrs.get("flag_meanings")).lower():
        return None
    sample = _sample_frames(array, frame_dims, _SAMPLE_FRAME_COUNT)
    dims = [dim for dim in frame_dims if dim in array.dims]
    if (is_land := _find_flagged_land(sample)) is not None:
        return ~is_land.any(dims)
    if not _is_mask(array) or array.dtype.kind not in "iufb":
        return None
    values = mask_invalid_values(sample.variable.astype(float), sample)
    if (values.max(dims) > values.min(dims)).any():
        return None
    values = values.max(dims).fillna(0)
    if _is_mask(array, LAND_MASK_PATTERN):
        return values <= values.max() / 2
    return values != 0


def _select_side(values: xr.Variable, side: xr.Variable) -> np.ndarray:
    return values.values[side.set_dims(values.sizes).values]


def _measure_densities(values: xr.Variable, water: xr.Variable, is_binding: bool) -> list[float]:
    """Return the fractions of the cells inside and outside of `water` that hold data.

    One constant is a fill, and no data, if the mask is binding or the other values lie far from it.
    """
    sides = [_select_side(values, side) for side in (water, ~water)]
    observed = [side[~np.isnan(side)] for side in sides]
    densities = []
    for side, data, others in zip(sides, observed, reversed(observed), strict=True):
        is_fill = data.size > 1 and others.size > 1 and np.ptp(data) == 0 < np.ptp(others)
        if is_fill and not is_binding:
            is_fill = np.abs(others - data[0]).min() > _MIN_ZERO_DISTANCE * others.std(dtype=float)
        densities.append(0 if is_fill else data.size / max(side.size, 1))
    return densities


def _choose_side(
    water: xr.Variable, samples: Sequence[xr.Variable], is_binding: bool
) -> tuple[xr.Variable | None, float]:
    """Return the side of a mask on which all `samples` lie, and the fraction of data beyond it.

    If both sides have data, a binding mask keeps `water`.
    """
    densities = [_measure_densities(values, water, is_binding) for values in samples]
    water_density, land_density = np.max(densities, 0)
    if land_density > _MIN_DENSITY_RATIO * water_density:
        return ~water, 0
    # Enough values must be missing on land for their absence to be no chance.
    water_count, land_count = int(water.sum()), int((~water).sum())
    if water_density > _MIN_DENSITY_RATIO * land_density and water_density * land_count > 5:
        return water, 0
    dropped_count = land_density * land_count
    fraction = dropped_count / max(dropped_count + water_density * water_count, 1e-30)
    return water if is_binding else None, fraction


def _locate(dataset: xr.Dataset, name: Hashable, is_inside: xr.Variable) -> xr.DataArray:
    indices = {
        dim: np.arange(dataset.sizes[dim]) for dim in is_inside.dims if dim not in dataset.coords
    }
    return get_located_variable(dataset.assign({name: is_inside}).assign_coords(indices), name)


def _sample_field(dataset: xr.Dataset, name: str, frame_count: int) -> xr.Variable:
    sample = _sample_frames(
        dataset[name], _find_frame_dims(dataset, dataset[name].dims), frame_count
    )
    return mask_invalid_values(sample.variable, sample)


def decode_explicit_mask(array: xr.DataArray) -> xr.DataArray:
    """Return the mask that `--mask` names as nonzero inside, if its flags say otherwise.

    Flags whose codes include 0 keep that meaning. Others, such as GHRSST's, are inside unless land.
    """
    meanings = read_flag_meanings(array.attrs)
    if any(meaning.mask is None and meaning.value == 0 for meaning in meanings):
        return array
    dataset = array.to_dataset(name="")
    frame_dims = _find_frame_dims(dataset, array.dims)
    is_land = _find_flagged_land(_sample_frames(array, frame_dims, _SAMPLE_FRAME_COUNT))
    if is_land is None:
        return array
    decoded = dataset.assign({"": ~is_land.any(frame_dims)})[""].rename(array.name)
    decoded.encoding = {key: array.encoding[key] for key in {"source"} & array.encoding.keys()}
    return decoded


def find_file_mask(
    dataset: xr.Dataset, fields: Sequence[str], context: Context
) -> DomainMask | None:
    """Return the mask that `dataset` has for `fields`, if the values bear it out.

    A mask of the domain, such as `mask`, is used unless it marks sensors. A mask of the land,
    such as `lsm`, is used if the field is marine or is missing on one side.
    """
    field, types = dataset[fields[0]], find_variable_types(dataset)
    frame_dims = _find_frame_dims(dataset, field.dims)
    candidates = [
        name
        for name, variable in dataset.variables.items()
        if set(variable.dims) <= set(field.dims)
        and set(variable.dims) - set(frame_dims)
        and types[name] in ("", "auxiliary")
        and (name not in context.variables or "flag_meanings" in variable.attrs)
    ]
    standard_names = (dataset.variables[name].attrs.get("standard_name") for name in fields)
    is_marine = all(str(name).startswith("sea_") for name in standard_names)
    arrays = sorted(map(dataset.__getitem__, candidates), key=lambda array: not _is_mask(array))
    for array in arrays:
        water = _read_water(array, frame_dims)
        if water is None or water.all() or not water.any():
            continue
        is_declared = "flag_meanings" in array.attrs or _is_mask(array, LAND_MASK_PATTERN)
        is_binding = is_marine or _is_mask(array, DOMAIN_MASK_PATTERN)
        names = [name for name in fields if set(water.dims) <= set(dataset.variables[name].dims)]
        samples = [
            _sample_field(dataset, name, _SAMPLE_FRAME_COUNT) for name in names[:_MAX_FIELD_COUNT]
        ]
        is_inside, dropped_fraction = _choose_side(water, samples, is_binding)
        if is_inside is None:
            continue
        if dropped_fraction > 0.5 and not is_declared and normalize_name(array.name) == "mask":
            raise InputError(
                f"Most values of {fields[0]} lie where {array.name} is 0, so it may mark what is "
                f"invalid; give --mask=none to use them all, or --mask={array.name} if "
                "nonzero is inside."
            )
        has_gaps = np.isnan(_select_side(samples[0], is_inside)).any()
        is_dense = is_inside.mean() > 0.9 and has_gaps
        if is_declared or is_scattered(dataset) or is_dense or is_contiguous(is_inside.values):
            context.add_note(
                f"Using {array.name} as the mask: {int((~is_inside).sum()):,} of its cells lie "
                "outside the domain; --mask=none fills them."
            )
            return DomainMask(_locate(dataset, array.name, is_inside))
    return None


def _iterate_blocks(array: xr.DataArray, frame_dims: Sequence[str]) -> Iterator[xr.Variable]:
    dim = frame_dims[0] if frame_dims else array.dims[0]
    step = (
        max(_SAMPLE_VALUE_COUNT * array.sizes[dim] // array.size, 1)
        if frame_dims
        else array.sizes[dim]
    )
    for start in range(0, array.sizes[dim], step):
        yield mask_invalid_values(
            array.variable.isel({dim: slice(start, start + step)}).compute(), array
        )


def _find_constant_zeros(dataset: xr.Dataset, name: str) -> xr.Variable | None:
    """Return the cells of a field that only ever hold 0, if its other values lie far from 0."""
    array, frame_dims = dataset[name], _find_frame_dims(dataset, dataset[name].dims)
    sample = _sample_field(dataset, name, 3)
    if allows_sentinels(array) or not (sample == 0).any():
        return None
    others = sample.values[np.abs(sample.values) > 0]
    if len(np.unique(others[:: 1 + others.size // 2**16])) < _MIN_DISTINCT_COUNT:
        return None
    if np.abs(others).min() <= _MIN_ZERO_DISTANCE * others.std(dtype=float):
        return None
    has_zero = has_other = xr.Variable((), False)
    for block in _iterate_blocks(array, frame_dims):
        has_zero = has_zero | (block == 0).any(frame_dims)
        has_other = has_other | (abs(block) > 0).any(frame_dims)
    return None if (has_zero & has_other).any() else has_zero


def find_zero_mask(
    dataset: xr.Dataset, fields: Sequence[str], context: Context
) -> DomainMask | None:
    """Return the mask of a grid that stores its land as 0, and mark those zeros as missing."""
    for name in fields:
        if (is_land := _find_constant_zeros(dataset, name)) is not None:
            encoding = dataset.variables[name].encoding
            encoding[MARKERS_KEY] = [*encoding.get(MARKERS_KEY, []), "0"]
            context.add_note(
                f"{int(is_land.sum()):,} cells in which {name} is always 0, far from its other "
                "values, are taken as land; --mask=none fills them, and --missing=none "
                "keeps the zeros."
            )
            return DomainMask(_locate(dataset, "", ~is_land), infers_land=True)
    return None
