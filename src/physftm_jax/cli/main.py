"""The `physftm` command. It imports JAX only once its flags have been read."""

import logging
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import NamedTuple

import physftm_jax
from physftm_jax.api.reporting import Reporter
from physftm_jax.cli import flags, processes
from physftm_jax.cli.cache import keep_compiled_code
from physftm_jax.cli.progress import ProgressBars
from physftm_jax.errors import InputError, PhysFTMError


class Command(NamedTuple):
    """Its flags, separated by spaces, are keyword arguments of the function of the same name."""

    summary: str
    required: str
    optional: str


_FILES = "quality columns header units missing decimal date_order timezone stations"
_READING = (
    f"variables mask periodic zero_boundary positive {_FILES} method equation coefficients forcing"
)
_JOB = " ".join(processes.FLAGS)
COMMANDS = {
    "demo": Command(
        "Simulate a flow, train, rebuild a new run and draw it.", "out", "seed overwrite"
    ),
    "simulate": Command(
        "Simulate one of the paper's data sets. A killed run resumes.",
        "dataset out",
        f"trajectories size frames duration times coefficients seed overwrite {_JOB}",
    ),
    "train": Command(
        "Learn a model from complete or gappy fields. A killed run resumes.",
        "data out",
        f"{_READING} validation settings overwrite {_JOB}",
    ),
    "reconstruct": Command(
        "Fill the gaps of a record, or map scattered observations.",
        "data out",
        f"model grid resolution {_READING} velocity uncertainty samples keep_observed prior "
        f"overwrite {_JOB}",
    ),
    "validate": Command(
        "Hide some observations, and score their reconstruction beside plainer methods.",
        "data",
        f"model holdout {_READING} velocity prior",
    ),
    "place": Command(
        "Propose the sensors that lower the posterior variance most.",
        "model sensors out",
        f"mask data variables {_FILES} seed overwrite",
    ),
    "plot": Command(
        "Draw a frame of a reconstruction, with its observations and error bars.",
        "data out",
        "observations variables frame overwrite",
    ),
}


def _usage() -> str:
    lines = "\n".join(f"  {name:13}{command.summary}" for name, command in COMMANDS.items())
    return (
        "Rebuild physical fields in space and time from a few sensors.\n\n"
        f"usage: physftm COMMAND [--flag=value ...]\n\n{lines}\n\n"
        "`physftm COMMAND --help` lists its flags, and --flagfile=FILE reads them from a file."
    )


def _run(arguments: list[str], reporter: Reporter) -> None:
    name, *rest = arguments or ["--help"]
    if name in ("--help", "-h", "help", "--version"):
        print(version("physftm-jax") if name == "--version" else _usage())
        return
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}; use one of {', '.join(COMMANDS)}.")
    command, program = COMMANDS[name], f"physftm {name}"
    required = command.required.split()
    values = flags.make_flags([*required, *command.optional.split()])
    if {"--help", "-h", "--helpfull"} & set(rest):
        synopsis = " ".join(f"--{flag}=..." for flag in required)
        print(
            f"{command.summary}\n\nusage: {program} {synopsis}\n\n{flags.describe(values, values)}"
        )
        return
    flags.parse(values, rest, program)
    options = {
        flag: value for flag, value in values.flag_values_dict().items() if value is not None
    }
    if missing := [flag for flag in required if options.get(flag) in (None, "", [])]:
        raise InputError(f"--{missing[0]} is needed; see `{program} --help`.")
    keep_compiled_code()
    if name == "reconstruct":
        options["command"] = shlex.join(["physftm", *arguments])
    processes.join(**{flag: options.pop(flag, None) for flag in processes.FLAGS})
    getattr(physftm_jax, name)(**options, reporter=reporter)
    if "out" in options:
        reporter.note(f"Wrote {options['out']}")


def guarded(program: str, run: Callable[[Reporter], None]) -> int:
    """The exit status of `run`. What a user can mend is printed as one line."""
    bars = ProgressBars()
    # A scheduler's SIGTERM then unwinds like Ctrl-C, which removes half-written files.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    # When a read or write fails, orbax's threads and tasks each report it again, with a traceback.
    for logger in ("absl", "asyncio"):
        logging.getLogger(logger).addFilter(lambda record: record.levelno != logging.ERROR)
    sys.unraisablehook = lambda _: None
    try:
        run(bars)
    except KeyboardInterrupt:
        status, message = 130, "Stopped; run the same command to go on."
    except PhysFTMError as error:
        status, message = 1, str(error)
    except OSError as error:
        status, message = 1, f"{error}; check the path, its permissions and the free space."
    except MemoryError:
        status, message = 1, "Out of memory; use a smaller grid, --window or --ranks."
    else:
        return 0
    finally:
        signal.signal(signal.SIGTERM, previous)
        bars.close()
    print(f"{program}: {' '.join(message.split())}", file=sys.stderr)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if arguments is None else arguments)
    return guarded("physftm", lambda reporter: _run(given, reporter))
