"""Any dataset seen as a list of points: where and when each is, and what was measured there."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from physftm_jax.basis.axes import Axis
from physftm_jax.basis.sphere import in_degrees
from physftm_jax.caching import cached_property
from physftm_jax.errors import InputError
from physftm_jax.io.cf.channels import find_auxiliary_names, find_default_fields
from physftm_jax.io.cf.coordinates import find_bounds_names
from physftm_jax.io.cf.geometries import (
    expand_ragged_arrays,
    find_variable_types,
    is_scattered,
    is_table,
)
from physftm_jax.io.cf.names import (
    ERROR_NAME_PATTERN,
    TYPE_KEY,
    UNNAMED_VARIABLE,
    classify_name,
    find_name,
    get_ancillary_names,
    is_index_coordinate,
    normalize_name,
    strip_affixes,
)
from physftm_jax.io.cf.times import (
    compute_elapsed_time,
    convert_calendar,
    decode_times,
    get_timestamps,
    is_date_array,
)
from physftm_jax.io.cf.values import mask_invalid_values, mask_rejected_values
from physftm_jax.io.cf.vertical import convert_vertical_units
from physftm_jax.io.quality_control import find_quality_filters
from physftm_jax.io.units import get_conversion, get_units

_MAX_SAMPLED_POINT_COUNT = 2**18


@dataclass(frozen=True, eq=False)
class PointDataset:
    """`input_dataset` is a table, a CF geometry, a mesh or a grid.

    `label` is what messages call it.
    """

    input_dataset: xr.Dataset
    label: str

    @cached_property
    def dataset(self) -> xr.Dataset:
        """The dataset with ragged arrays expanded, times decoded and no bounds."""
        dataset = expand_ragged_arrays(self.input_dataset)
        dataset = dataset.drop_vars(find_bounds_names(dataset), errors="ignore")
        return decode_times([dataset])[0]

    @cached_property
    def _types(self) -> dict[Hashable, str]:
        return find_variable_types(self.dataset)

    @property
    def is_table(self) -> bool:
        return is_table(self.input_dataset)

    @cached_property
    def is_grid(self) -> bool:
        return not is_scattered(self.input_dataset)

    @cached_property
    def is_rectilinear(self) -> bool:
        """Whether it is a grid whose positions are its dimensions' own coordinates."""
        arrays = [self.dataset[name] for name in self.directions.values()]
        return self.is_grid and all(array.name in array.dims or array.size == 1 for array in arrays)

    def _find_by_type(self, *types: str) -> list[str]:
        """Return the variables of `types`: in that order, then the finest, then the best named."""
        variables = self.dataset.variables

        def get_rank(name: Hashable) -> tuple[Any, ...]:
            variable, variable_type = variables[name], self._types[name]
            is_declared = "axis" in variable.attrs or name in self.dataset.dims
            return (
                types.index(variable_type),
                not (is_declared or TYPE_KEY in variable.encoding),
                -variable.ndim,
                classify_name(name) != variable_type,
                "360" in str(name),
            )

        names = [
            name
            for name, variable_type in self._types.items()
            if variable_type in types
            and variables[name].dtype.kind in ("iufMO" if variable_type == "time" else "iuf")
        ]
        return [str(name) for name in sorted(names, key=get_rank)]

    @cached_property
    def time(self) -> str | None:
        """The variable that holds the times."""
        for name in self._find_by_type("time"):
            if self.dataset[name].dtype != object or is_date_array(self.dataset[name].values):
                return name
        return None

    @cached_property
    def horizontal(self) -> dict[str, str]:
        """The variable for each direction. Longitude and latitude go before x and y."""
        candidates = {"y": self._find_by_type("lat", "y"), "x": self._find_by_type("lon", "x")}
        return {direction: names[0] for direction, names in candidates.items() if names}

    @cached_property
    def projected(self) -> dict[str, str]:
        """The variable for each direction that is no angle."""
        return {
            direction: names[0] for direction in "yx" if (names := self._find_by_type(direction))
        }

    def _varies_within(self, name: str, keys: Sequence[str | None]) -> bool:
        """Return whether most points share their `keys` with others that differ in `name`."""
        names = [key for key in dict.fromkeys([*keys, name]) if key is not None]
        sizes = self.get_sizes(names)
        columns = (self.dataset.variables[key].set_dims(sizes).values for key in names)
        table = pd.DataFrame({i: x.flat[:_MAX_SAMPLED_POINT_COUNT] for i, x in enumerate(columns)})
        rows = table.dropna().drop_duplicates()
        return len(names) > 1 and rows.duplicated(rows.columns[:-1], keep=False).mean() > 0.5

    @cached_property
    def vertical(self) -> str | None:
        """A depth that varies or, in profiles, any level. A station's own height is no axis."""
        horizontal = list(self.horizontal.values())
        has_stations = normalize_name(self.input_dataset.attrs.get("featureType")) == "timeseries"
        # In a list of x, y and z alone, z may be what an earlier run measured.
        is_bare = not (self.is_grid or self.unexplained)
        for name in self._find_by_type("z"):
            array = self.dataset[name]
            is_height = (
                has_stations and name not in self.dataset.dims and classify_name(name) != "z"
            )
            if array.min() < array.max() and not (
                is_height or (is_bare and normalize_name(name) == "z")
            ):
                return name
        for name in self._find_by_type("level") if horizontal else ():
            is_field = self.is_grid and name in self.dataset.data_vars
            if not is_field and self._varies_within(name, [*horizontal, self.time]):
                return name
        return None

    @cached_property
    def level(self) -> float | None:
        """The one depth at which all the points lie, if they state one."""
        arrays = [self.dataset[name] for name in self._find_by_type("z")[:1]]
        return next(
            (abs(float(array.min())) for array in arrays if array.min() == array.max()), None
        )

    @property
    def directions(self) -> dict[str, str]:
        """The variable for each direction along which the points lie."""
        return ({"z": self.vertical} if self.vertical else {}) | self.horizontal

    def find_axis(self, name: str, direction: str) -> str | None:
        """Return the variable for an axis of this `name` or, failing that, of this `direction`."""
        match = find_name(name, self.dataset.variables)
        is_set_aside = match and self.dataset.variables[match].encoding.get(TYPE_KEY) == "label"
        if match and self.dataset[match].dtype.kind in "iuf" and not is_set_aside:
            is_index = match in self.dataset.dims and is_index_coordinate(self.dataset[match])
            return self.directions.get(direction, match) if is_index else match
        levels = self._find_by_type("z", "level") if direction == "z" else []
        return self.directions.get(direction, next(iter(levels), None))

    def is_angle(self, name: str) -> bool:
        return self._types[name] in ("lon", "lat")

    @cached_property
    def unexplained(self) -> list[str]:
        """The variables that might be measurements, for all that their names and attributes say."""
        auxiliary_names = find_auxiliary_names(self.dataset)
        return [
            str(name)
            for name in self.dataset.data_vars
            if self._types[name] in ("", "value", "level") and name not in auxiliary_names
        ]

    def list_measurements(self, axis_names: Sequence[str]) -> list[str]:
        """Return the numeric variables that describe no position, sensor or other variable."""
        variables, horizontal = self.dataset.variables, list(self.horizontal.values())
        names = [
            name
            for name in self.unexplained
            if name not in axis_names
            and (variables[name].dtype.kind in "iuf" or "problem" in variables[name].attrs)
            and not (self.vertical is not None and self._types[name] == "level")
        ]

        def is_station_height(name: str) -> bool:
            if self._types[name] != "level" or "pres" in normalize_name(name):
                return False
            if not variables[name].min() < variables[name].max():
                return True
            is_revisited = self.time is not None and self._varies_within(self.time, horizontal)
            return is_revisited and not self._varies_within(name, horizontal)

        names = [name for name in names if len(names) == 1 or not is_station_height(name)]
        if not self.is_grid:
            located_dims = self.get_sizes([*axis_names, self.time]).keys()
            names = [
                n for n in names if variables[n].squeeze().sizes.keys() <= located_dims
            ] or names
        if not self.is_table:
            fields = find_default_fields(self.dataset, set(variables) - set(names))
            names = [name for name in names if name in fields]
        return [
            name
            for name in names
            if "problem" in variables[name].attrs
            or variables[name].ndim > 2
            or variables[name].count()
        ]

    @cached_property
    def _names_by_key(self) -> dict[tuple[str, str], list[str]]:
        """The data variables by normalised name, by standard name, and by the name whose errors
        they hold."""
        names: dict[tuple[str, str], list[str]] = {}
        for name in map(str, self.dataset.data_vars):
            keys = [("name", normalize_name(name))]
            keys.append(
                ("standard_name", str(self.dataset.variables[name].attrs.get("standard_name", "")))
            )
            keys += [("errors", stem) for stem in strip_affixes(name, ERROR_NAME_PATTERN)]
            for key in keys:
                names.setdefault(key, []).append(name)
        return names

    def find_variable(
        self, name: str, attrs: Mapping[Any, Any], is_only_channel: bool
    ) -> str | None:
        """Return the variable of this `name` or standard name or, for the only channel,
        of no name."""
        if match := find_name(name, self._names_by_key.get(("name", normalize_name(name)), [])):
            return match
        matches = self._names_by_key.get(("standard_name", str(attrs.get("standard_name"))), [])
        matches = [match for match in matches if self._types[match] != "auxiliary"]
        if len(matches) == 1 and attrs["standard_name"] != "unknown":
            return matches[0]
        return find_name(UNNAMED_VARIABLE, self.dataset.data_vars) if is_only_channel else None

    def get_sizes(self, names: Sequence[str | None]) -> dict[Hashable, int]:
        """Return the dimensions of `names` together, in the order of the one that has the most."""
        variables = sorted((self.dataset.variables[n] for n in names if n), key=lambda v: -v.ndim)
        return {dim: size for variable in variables for dim, size in variable.sizes.items()}

    def read_positions(self, name: str, axis: Axis) -> xr.Variable:
        """Return the variable `name` in the units of `axis`, as float64."""
        array = self.dataset[name]
        values = mask_invalid_values(array.variable.to_base_variable(), array).astype(np.float64)
        if in_degrees(axis) and axis.direction in ("x", "y") and self.is_angle(name):
            self._check_angles(name, values, axis.direction)
        return values.copy(data=self.convert_positions(name, axis, values.values))

    def _check_angles(self, name: str, values: xr.Variable, direction: str) -> None:
        extreme, span = float(abs(values).max()), float(values.max() - values.min())
        if extreme > (90.001 if direction == "y" else 720 if span < 360 else 361):
            x_name, y_name = (self.horizontal.get(key, "COLUMN") for key in "xy")
            raise InputError(
                f"{name} reaches {extreme:g} in {self.label}, which is no "
                f"{'latitude' if direction == 'y' else 'longitude'}; declare any gaps with "
                f"--missing, or give --columns=x={x_name},y={y_name} if the positions are "
                "projected."
            )

    def convert_positions(
        self, name: str, axis: Axis, values: np.ndarray, is_inverse: bool = False
    ) -> np.ndarray:
        """Convert `values` from the units of the variable `name` to those of `axis`, or back.

        A depth and a height below zero differ by their sign.
        """
        array, units = self.dataset[name], [get_units(self.dataset.variables[name]), axis.units]
        if all(units) and not self.is_angle(name):
            source_units, target_units = reversed(units) if is_inverse else units
            if axis.direction == "z":
                values = convert_vertical_units(name, values, source_units, target_units)
            else:
                values = values * get_conversion(name, source_units, target_units)[0]
        is_plain_z = {normalize_name(name), normalize_name(axis.name)} == {"z"}
        if axis.direction == "z" and ("positive" in array.attrs or not is_plain_z):
            ends = np.outer(
                [array.min(), array.max()], [min(axis.coordinates), max(axis.coordinates)]
            )
            return -values if ends.min() < 0 >= ends.max() else values
        return values

    @cached_property
    def timestamps(self) -> xr.Variable:
        assert self.time is not None
        array = self.dataset[self.time]
        is_dim = self.time in self.dataset.dims
        return xr.Variable(
            array.dims, get_timestamps(self.dataset, self.time) if is_dim else array.values
        )

    def read_elapsed_time(self, origin: Any) -> xr.Variable:
        """Return the times since `origin`, with NaN for any missing or not in its calendar."""
        is_valid = np.array(pd.notna(self.timestamps.values))
        elapsed = np.full(self.timestamps.shape, np.nan)
        if is_valid.any():
            timestamps = convert_calendar(origin, self.timestamps.values[is_valid])
            is_valid[is_valid] = pd.notna(timestamps)
            elapsed[is_valid] = compute_elapsed_time(timestamps[pd.notna(timestamps)], origin)
        return xr.Variable(self.timestamps.dims, elapsed)

    def read_values(
        self, names: Sequence[str], quality: Any, dropped_counts: Counter[str] | None = None
    ) -> dict[str, xr.Variable]:
        """Return the variables `names`, with NaN for the values that are missing or rejected."""
        filters, arrays = find_quality_filters(self.dataset, names, quality), {}
        for name in names:
            array = self.dataset[name]
            if "problem" in array.attrs or array.dtype.kind not in "iuf":
                default = f"{name} is text in {self.label}; give numbers."
                raise InputError(array.attrs.get("problem", default))
            masks = [
                item.find_rejected(self.dataset.variables[item.flag]) for item in filters[name]
            ]
            values = array.variable.compute().astype(np.float64)
            arrays[name] = mask_rejected_values(values, array, masks, dropped_counts)
        return arrays

    @cached_property
    def _general_errors(self) -> list[str]:
        return [str(name) for name in self.dataset.data_vars if self._types[name] == "error"]

    def find_linked_errors(self, name: str) -> str | None:
        """Return the standard errors among the `ancillary_variables` of the variable `name`."""
        variables = self.dataset.variables
        for other in get_ancillary_names(variables[name].attrs):
            if other in variables and variables[other].dims:
                is_declared = str(variables[other].attrs.get("standard_name")).endswith(
                    "standard_error"
                )
                if self._types[other] == "error" or (
                    is_declared and self._types[other] != "auxiliary"
                ):
                    return other
        return None

    def _find_errors(self, name: str, is_only_channel: bool) -> str | None:
        variables = self.dataset.variables
        candidates = [
            *filter(None, [self.find_linked_errors(name)]),
            *self._names_by_key.get(("errors", normalize_name(name)), []),
            *(
                n
                for n in self._general_errors
                if is_only_channel and TYPE_KEY not in variables[n].encoding
            ),
        ]
        candidates = [other for other in candidates if self._types[other] != "auxiliary"]
        return next(
            (n for n in candidates if set(variables[n].dims) <= set(variables[name].dims)), None
        )

    def read_errors(self, name: str, is_only_channel: bool) -> xr.Variable | None:
        """Return the standard errors that come with the variable `name`, in its units."""
        if (error_name := self._find_errors(name, is_only_channel)) is None:
            return None
        errors = self.read_values([error_name], "none")[error_name]
        if (errors < 0).any():
            raise InputError(
                f"{error_name} is negative in {self.label}; give standard errors, or leave them "
                f"out with --columns={error_name}=none."
            )
        units = [get_units(self.dataset.variables[key]) for key in (error_name, name)]
        return errors * get_conversion(error_name, *units)[0] if all(units) else errors
