"""Flag definitions. Each command has flags of its own, and none touches absl's global set."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from absl import flags

from physftm_jax.errors import InputError
from physftm_jax.settings import METHODS, SETTINGS


def _numbers(kind: type) -> Callable[[str], tuple[Any, ...]]:
    return lambda text: tuple(kind(part) for part in text.split(","))


def _coefficients(text: str) -> dict[str, float]:
    pairs = [part.split("=") for part in text.split(",") if part.strip()]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("give NAME=VALUE pairs, separated by commas")
    return {name.strip(): float(value) for name, value in pairs}


class _Parser(flags.ArgumentParser):
    def __init__(self, convert: Callable[[str], Any]) -> None:
        self._convert = convert

    def parse(self, argument: Any) -> Any:
        return self._convert(argument) if isinstance(argument, str) else argument


def define(values: flags.FlagValues, name: str, kind: Any, text: str, default: Any = None) -> None:
    """`kind` is `bool`, a list of choices, or a function from the flag's text to its value."""
    if kind is bool:
        flags.DEFINE_boolean(name, default, text, flag_values=values)
    elif isinstance(kind, list):
        flags.DEFINE_enum(name, default, kind, text, flag_values=values)
    else:
        flags.DEFINE(_Parser(kind), name, default, text, values, flags.ArgumentSerializer())


def define_settings(values: flags.FlagValues, methods: Sequence[str] = METHODS) -> None:
    """A flag for each setting of these methods. Defaults are left to the method that runs."""
    for name in dict.fromkeys(n for each in methods for n in SETTINGS[each].__dataclass_fields__):
        texts = []
        for method in methods:
            if field := SETTINGS[method].__dataclass_fields__.get(name):
                kind, default = (
                    field.metadata["kind"],
                    f" [{field.default}]" * (field.default is not None),
                )
                texts.append(f"({method}) " * (len(methods) > 1) + field.metadata["help"] + default)
        define(values, name, _numbers(*kind) if isinstance(kind, tuple) else kind, " ".join(texts))


def _names(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


_FLAGS: dict[str, tuple[Any, ...]] = {
    "data": (
        _names,
        "netCDF, Zarr, GRIB, GeoTIFF or text tables: paths or globs, separated by commas.",
    ),
    "model": (str, "The folder that `physftm train` wrote."),
    "grid": (str, "A netCDF file or a table of points that says where and when to answer."),
    "resolution": (str, "Steps at which to answer: 0.25, or lon=0.5,depth=10,time=6h, or auto."),
    "positive": (str, "The variables to keep positive, by working on their logarithms."),
    "quality": (str, "The codes to keep, as FLAG:1,2, or none. By default, bad ones are dropped."),
    "columns": (
        str,
        "Other names for columns or dimensions, as time=when,sst=temp. z=none drops one.",
    ),
    "header": (str, "The names of a table's columns, in order, where the file has no header."),
    "units": (str, "The units of variables that state none, as sst=degC."),
    "missing": (str, "More markers of gaps, as -999 or NAME=99. With none, such numbers are data."),
    "decimal": (["point", "comma"], "A table's decimal mark, where its numbers leave that open."),
    "date_order": (["dmy", "mdy", "ymd"], "How to read a date such as 01/02/2024."),
    "timezone": (str, "That of a table's times that state none, such as Europe/Berlin. [UTC]"),
    "stations": (str, "A table of the places of the stations that a table of data only names."),
    "variables": (str, "The channels, in the order that the equation or the model expects."),
    "mask": (
        str,
        "The domain, nonzero inside, as VAR or FILE:VAR. By default, the file's own; none "
        "fills all.",
    ),
    "periodic": (str, "The periodic axes, by name. A full circle of longitude is one unasked."),
    "zero_boundary": (str, "The axes at whose ends the field is zero, by name."),
    "equation": (
        str,
        "allen_cahn, heat, navier_stokes, advection_diffusion, incompressible, or module:object. "
        "A model carries its own, and none turns that off.",
    ),
    "coefficients": (
        _coefficients,
        "Such as diffusivity=1e-4,rate=1. Reconstruction estimates those that are left out.",
    ),
    "forcing": (str, "The equation's source term, as VAR or FILE:VAR. A model's is steady."),
    "velocity": (str, "The x, y and z components for advection_diffusion, each like --forcing."),
    "validation": (_names, "netCDF files like --data, on which the ODE-RNN is chosen."),
    "method": (
        list(METHODS),
        "default, a prior learned from the data, or paper. A model has its own.",
    ),
    "uncertainty": (bool, "Add NAME_std and NAME_flag, as the default method does unasked."),
    "samples": (int, "Posterior samples to add as NAME_samples."),
    "keep_observed": (bool, "Keep observed values as they came, and not as fitted."),
    "holdout": (str, "Any of sensors, clouds and frames. By default, those like the data's gaps."),
    "sensors": (
        int,
        "How many to propose. --mask says where they may go, and --data where some are.",
    ),
    "observations": (_names, "The files that were reconstructed."),
    "frame": (int, "The frame to draw, from 0. By default, the middle one."),
    "dataset": (str, "ac2d, ns2d or heat3d."),
    "trajectories": (int, "How many to simulate: 200, or 800 of ns2d."),
    "size": (int, "Grid points along each axis: 256, 128 or 64."),
    "frames": (int, "Saved frames: 201, or 50 of heat3d."),
    "duration": (float, "The last frame's time: 2, 20 or 4."),
    "times": (_numbers(float), "The times to save, in place of --frames and --duration."),
    "seed": (int, "The random seed.", 0),
    "coordinator": (
        str,
        "HOST:PORT of process 0 in a job of several, or auto under Slurm or on a TPU pod.",
    ),
    "processes": (int, "How many processes share the job."),
    "process": (int, "This one's number, from 0."),
    "out": (str, "Where to write."),
    "overwrite": (bool, "Replace what is at --out.", False),
}


def define_shared(values: flags.FlagValues, names: Iterable[str]) -> None:
    for name in names:
        define(values, name, *_FLAGS[name])


def make_flags(names: Iterable[str]) -> flags.FlagValues:
    """These shared flags. `settings` stands for both methods' settings, `prior` the default's."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for name in names:
        if name in ("settings", "prior"):
            define_settings(values, METHODS if name == "settings" else ["default"])
        else:
            define_shared(values, [name])
    return values


def parse(values: flags.FlagValues, arguments: list[str], program: str) -> None:
    try:
        extra = values([program, *arguments])[1:]
    except flags.Error as error:
        raise InputError(f"{str(error).rstrip('.')}; see `{program} --help`.") from error
    if "data" in values and values["data"].present > 1:
        raise InputError("--data is given twice; give it once, with commas between the files.")
    if extra:
        raise InputError(
            f"{extra[0]!r} is not a flag; write --name=value, with commas and no spaces in a list."
        )


def describe(values: flags.FlagValues, names: Iterable[str]) -> str:
    """The help text of these flags."""
    lines = []
    for name in names:
        flag = values[name]
        default = "" if flag.default is None or flag.default is False else f" [{flag.default}]"
        text = flags.text_wrap(f"{flag.help}{default}", 100, " " * 26, f"  --{name} ".ljust(26))
        lines.append(text)
    return "\n".join(lines)
