"""What the suite times. A case is a command with its flags, which are also Python's arguments."""

from typing import Any, NamedTuple


class Size(NamedTuple):
    """Nodes along each of two axes, frames, and trajectories to train on."""

    grid: int
    frames: int
    runs: int


SIZES = {"tiny": Size(16, 8, 3), "small": Size(32, 16, 8), "large": Size(96, 40, 12)}


class Input(NamedTuple):
    """The result of the function `name` in inputs.py, at the case's size unless it has its own."""

    name: str
    size: Size | None = None


class Case(NamedTuple):
    """`command` is a command of the package or, if `python_only`, a function in operations.py.

    `out` is the suffix of what the command line writes. With `on_files`, Python gets paths too.
    A `slow` case takes one interface at each size, unless the suite is told to be thorough.
    """

    command: str
    options: dict[str, Any]
    out: str | None = ".nc"
    python_only: bool = False
    on_files: bool = False
    slow: bool = False


FLOW = {"variables": "vorticity", "periodic": "x,y"}
PAPER = {"method": "paper", "epochs": 20, "temporal_epochs": 1}
_DATA, _MODEL, _RUNS = Input("sensors"), Input("model"), Input("runs")


def _fill(data: str = "sensors", slow: bool = False, **options: Any) -> Case:
    return Case("reconstruct", {"data": Input(data), "uncertainty": False} | options, slow=slow)


def _equation(name: str, data: str, **options: Any) -> Case:
    return _fill(data, slow=True, equation=name, **options)


def _operation(name: str, on_files: bool = True, **options: Any) -> Case:
    return Case(name, options, python_only=True, on_files=on_files)


def features(size: Size) -> dict[str, Case]:
    paper = {"data": _DATA, "model": Input("paper_model")}
    sizes = {"size": size.grid, "frames": size.frames, "trajectories": size.runs}
    drift = {"diffusivity": 2e-4, "velocity_x": 0.3, "velocity_y": -0.2}
    return {
        "simulate": Case("simulate", {"dataset": "ns2d", "duration": size.frames / 10} | sizes),
        "train": Case("train", {"data": _RUNS} | FLOW, out="", slow=True),
        "train_paper": Case("train", {"data": _RUNS} | FLOW | PAPER, out="", slow=True),
        "reconstruct": _fill(model=_MODEL),
        "error_bars": _fill(model=_MODEL, uncertainty=True),
        "no_model": _fill(slow=True, **FLOW),
        "paper": Case("reconstruct", paper),
        "heat": _equation(
            "heat", "heat", coefficients={"diffusivity": 0.01}, zero_boundary="x,y,z"
        ),
        "allen_cahn": _equation(
            "allen_cahn",
            "phases",
            coefficients={"diffusivity": 1e-3, "rate": 0.8333},
            periodic="x,y",
        ),
        "advection_diffusion": _equation(
            "advection_diffusion", "tracer", coefficients=drift, periodic="x,y"
        ),
        "navier_stokes": _equation(
            "navier_stokes",
            "sensors",
            model=_MODEL,
            coefficients={"viscosity": 1e-4},
            forcing="forcing",
        ),
        "incompressible": _equation("incompressible", "sensors", variables="u,v", periodic="x,y"),
        "point_queries": _fill(slow=True, model=_MODEL, grid=Input("queries")),
        "scattered": _fill("drifters", slow=True, model=_MODEL, resolution="auto"),
        "validate": Case("validate", {"data": _DATA, "model": _MODEL}, out=None, slow=True),
        "place": Case("place", {"model": _MODEL, "sensors": size.grid}, out=".csv"),
        "write_table": Case("reconstruct", paper, out=".csv", on_files=True, slow=True),
        "read": _operation("read", data=_RUNS),
        "read_table": _operation("read_table", data=Input("drifters")),
        "write": _operation("write", data=_RUNS),
        "load_and_save": _operation("load_and_save", model=_MODEL),
        "gradient": _operation("gradient", on_files=False, data=Input("flow")),
    }


def scaling(base: Size) -> dict[str, tuple[Case, Size]]:
    """Each case, and the size to multiply. The default method costs most, so it gets less."""
    one = Size(base.grid // 2, base.frames, 1)
    paper = PAPER | {"epochs": 10, "window": 32, "ranks": (min(base.grid, 24),) * 2}
    seas, buoys = {"data": Input("seas")}, {"data": Input("buoys")}
    return {
        "reconstruct": (Case("reconstruct", buoys | {"model": Input("sea_model", one)}), one),
        "paper": (Case("reconstruct", buoys | {"model": Input("sea_paper_model", base)}), base),
        "train": (Case("train", seas, out=""), one._replace(runs=base.runs)),
        "train_paper": (Case("train", seas | paper, out=""), base),
    }


def as_flags(options: dict[str, Any]) -> list[str]:
    def flag(name: str, value: Any) -> str:
        if isinstance(value, bool):
            return f"--{'' if value else 'no'}{name}"
        if isinstance(value, dict):
            value = [f"{key}={each}" for key, each in value.items()]
        listed = isinstance(value, list | tuple)
        return f"--{name}={','.join(map(str, value)) if listed else value}"

    return [flag(*pair) for pair in options.items()]
