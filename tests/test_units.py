"""Units compare and convert as scientists mean them."""

import itertools
import subprocess
import sys

import pytest

import physftm_jax as pf
from physftm_jax.io.units import are_convertible, are_same_units, get_conversion, is_temperature

SPELLINGS = [
    ["degC", "C", "°C", "ºC", "℃", "deg C", "Deg. C", "degrees C", "DEGREES_CELSIUS", "celcius"],
    ["degF", "F", "°F", "degrees F", "Fahrenheit"],
    ["K", "degrees Kelvin", "deg K", "KELVIN"],
    ["K/day", "deg C/day", "°C day-1", "C/day"],
    ["m", "M", "METERS", "metres"],
    ["mm", "MM"],
    ["Mm"],
    ["m/s", "M/S", "M S-1", "ms-1", "m s⁻¹", "m_s-1", "meters_per_second", "m / sec"],
    ["knots", "kt", "KTS", "kn"],
    ["km/h", "kph", "KM/H", "km hr-1"],
    ["m/a", "m yr-1"],
    ["hPa", "mb", "MB", "HPA", "mbar"],
    ["dbar", "db", "DBAR", "decibars"],
    ["dB"],
    ["mPa"],
    ["MPa"],
    ["S/m", "S m-1"],
    ["s/m"],
    ["W m-2", "w/m2", "Wm-2", "W/m²"],
    ["kg m-2 s-1", "kg/m^2 s", "kg/(m2 s)"],
    ["ug/m3", "µg/m³", "μg m-3"],
    ["s-1", "1/s", "/s", "Hz"],
    ["degrees", "degrees north", "deg", "°", "°E", "degT", "degrees_true"],
    ["1", "", "fraction", "(0 - 1)"],
    ["%", "percent"],
    ["psu", "PSU", "PSS-78", "1e-3"],
    ["ppm", "PPM", "umol/mol", "1e-6"],
    ["days since 2000-01-01", "DAYS since 2000-1-1 00:00:00", "days since 2000-01-01T00:00:00Z"],
    ["days since 2000-01-02"],
    ["NTU", " NTU"],
    ["unknown"],
]


def test_spellings_are_equal_within_a_group_and_differ_between_groups():
    labelled = [(units, index) for index, group in enumerate(SPELLINGS) for units in group]
    mismatches = [
        (first, second)
        for (first, first_index), (second, second_index) in itertools.product(labelled, repeat=2)
        if are_same_units(first, second) != (first_index == second_index)
    ]
    assert mismatches == []


@pytest.mark.parametrize(
    ("source_units", "target_units", "expected"),
    [
        ("C", "K", (1, 273.15)),
        ("degrees C", "F", (1.8, 32)),
        ("MPa", "kPa", (1e3, 0)),
        ("Mg/ha", "kg/ha", (1e3, 0)),
        ("0.1 degC", "degC", (0.1, 0)),
        ("0.01 °C", "K", (0.01, 273.15)),
        ("0.1 degF", "degC", (1 / 18, -160 / 9)),
        ("db", "mb", (100, 0)),
        ("kt", "cm/s", (185200 / 3600, 0)),
        ("mph", "m/s", (0.44704, 0)),
        ("nmi", "km", (1.852, 0)),
        ("rad", "degrees_east", (57.29577951308232, 0)),
        ("degrees west", "degrees_east", (-1, 0)),
        ("%", "1", (0.01, 0)),
        ("kg kg**-1", "g/kg", (1000, 0)),
        ("ppb", "ppm", (0.001, 0)),
        ("mg C m-3", "g C m-3", (0.001, 0)),
        ("degF/h", "K/day", (24 / 1.8, 0)),
        ("cm/month", "mm/month", (10, 0)),
    ],
)
def test_conversion_matches_the_definition_of_the_units(source_units, target_units, expected):
    assert get_conversion("u", source_units, target_units) == pytest.approx(expected, rel=1e-12)
    assert are_convertible(target_units, source_units)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Hz", "s"),
        ("m/s", "s/m"),
        ("rad/s", "Hz"),
        ("dB", "dbar"),
        ("MPA", "Pa"),
        ("MPa", "mPa"),
        ("Mg/L", "mg/L"),
        ("Mg/L", "ug/L"),
        ("ML/L", "ml/l"),
        ("Mg/m3", "mg m-3"),
        ("degC/10", "degC"),
        ("degC*10", "K"),
        ("psu", "1"),
        ("1e-3", "1"),
        ("psu", "%"),
        ("psu", "g/kg"),
        ("ppt", "ppb"),
        ("ppm", "mg/kg"),
        ("degrees", "1"),
        ("rad", "%"),
        ("", "%"),
        ("dBZ", "mm6 m-3"),
        ("mm/month", "mm/day"),
        ("months since 1960-01-01", "months since 1961-01-01"),
        ("days since 2000-01-01", "days"),
        ("NTU", "FTU"),
        ("unknown", "?"),
        ("m^999", "m/0"),
    ],
)
def test_unrelated_units_raise_without_printing(first, second, capfd):
    assert not are_convertible(first, second) and not are_convertible(second, first)
    with pytest.raises(pf.InputError, match="u comes in"):
        get_conversion("u", first, second)
    assert capfd.readouterr() == ("", "")


def test_only_temperatures_are_temperatures():
    candidates = ["C", "°F", "K", "K/day", "degrees", "1/K", ""]
    assert list(filter(is_temperature, candidates)) == ["C", "°F", "K"]


def test_equal_spellings_do_not_import_cf_units():
    code = (
        "import sys; from physftm_jax.io.units import get_conversion; "
        "print(get_conversion('u', 'm', 'm'), 'cf_units' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.strip() == "(1.0, 0.0) False"
