"""Vertical coordinates: lengths, and the pressure of sea water."""

import numpy as np

from physftm_jax.io.units import are_convertible, are_same_units, get_conversion

# The UNESCO (1983) formula for depth in metres from pressure in decibars, at 45° of latitude.
# Gravity elsewhere changes it by under 0.3%.
_PRESSURES = np.linspace(0, 12_000, 1201)
_DEPTHS = np.polyval([-1.82e-15, 2.279e-10, -2.2512e-5, 9.72659, 0], _PRESSURES) / (
    9.80619 + 1.092e-6 * _PRESSURES
)


def _is_sea_pressure(units: str) -> bool:
    """Return whether `units` are those in which oceanographers, and no meteorologists, measure."""
    return any(are_same_units(units, candidate) for candidate in ("dbar", "bar", "MPa"))


def convert_vertical_units(
    name: str, values: np.ndarray, source_units: str, target_units: str
) -> np.ndarray:
    """Return `values` of the variable `name` in `target_units`. Sea pressure converts to depth."""
    if _is_sea_pressure(source_units) and are_convertible(target_units, "m"):
        from_units, to_units, table = "dbar", "m", (_PRESSURES, _DEPTHS)
    elif _is_sea_pressure(target_units) and are_convertible(source_units, "m"):
        from_units, to_units, table = "m", "dbar", (_DEPTHS, _PRESSURES)
    else:
        return values * get_conversion(name, source_units, target_units)[0]
    magnitudes = np.interp(
        np.abs(values) * get_conversion(name, source_units, from_units)[0], *table
    )
    return np.copysign(magnitudes, values) * get_conversion(name, to_units, target_units)[0]
