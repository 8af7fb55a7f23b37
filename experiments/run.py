"""Run one of the paper's experiments. Finished rows are skipped, and a killed run resumes.

python experiments/run.py --flagfile=experiments/configs/rmse.flags --profile=cpu
"""

import dataclasses
import itertools
import sys
from functools import cache
from pathlib import Path
from typing import Any

from absl import app, flags, logging

from ledger import Ledger
from peers import PEERS, PeerRun, make_effort
from physftm_jax import InputError, Reporter, devices
from physftm_jax.cli import processes
from physftm_jax.cli.cache import keep_compiled_code
from physftm_jax.cli.flags import define_settings, define_shared
from physftm_jax.cli.main import guarded
from physftm_jax.evaluation.protocols import PROTOCOLS, SPLITS
from physftm_jax.settings import METHODS, SETTINGS, make_settings
from profiles import DATASETS, PROFILES, get_profile
from robustness import VARIANTS
from runs import GUIDED, Run
from sources import Simulated, source_class
from studies import METHODS_OF, STUDIES, Plan

HERE = Path(__file__).resolve().parent
FLAGS = flags.FLAGS
ALL_METHODS = (*METHODS, GUIDED, *PEERS)

flags.DEFINE_enum("study", "rmse", list(STUDIES), "The table to measure.")
flags.DEFINE_list("datasets", "ac2d,ns2d,heat3d", f"Any of {', '.join(DATASETS)}.")
flags.DEFINE_enum(
    "profile", "cpu", PROFILES, "paper: published sizes. cpu: minutes. smoke: seconds."
)
flags.DEFINE_list("method", "paper", f"Any of {', '.join(ALL_METHODS)}.")
flags.DEFINE_float("minutes", 7, "A compared method's time on one data set.", lower_bound=0.01)
flags.DEFINE_list("options", "", "A compared method's options, such as width=32,depth=4.")
flags.DEFINE_list("protocols", ",".join(PROTOCOLS), "The missing-frame protocols.")
flags.DEFINE_list("sensor_ratios", "0.01,0.03,0.15", "The test sensors' shares of the grid.")
flags.DEFINE_list("variants", ",".join(VARIANTS), "The variants of the robustness study.")
flags.DEFINE_list("data", "", "The netCDF files or globs of ocean3d or globcurrent.")
flags.DEFINE_list(
    "trajectories", "", "Train, validation and test counts, in place of the profile's."
)
flags.DEFINE_string("work_dir", None, "Keeps simulations and models. Default: experiments/work.")
flags.DEFINE_string(
    "results_dir", None, "Default: experiments/results; smoke uses the work folder."
)
flags.DEFINE_boolean("in_memory", False, "Keep simulations and models in memory, and not in files.")
flags.DEFINE_boolean("overwrite", False, "Measure finished rows again.")
define_settings(FLAGS)
define_shared(FLAGS, processes.FLAGS)

flags.register_validator(
    "method", lambda names: set(names) <= set(ALL_METHODS), f"use {ALL_METHODS}"
)
flags.register_validator("variants", lambda names: set(names) <= set(VARIANTS), f"use {VARIANTS}")
flags.register_validator("datasets", lambda names: set(names) <= set(DATASETS), f"use {DATASETS}")
flags.register_validator(
    "protocols", lambda names: set(names) <= set(PROTOCOLS), f"use {PROTOCOLS}"
)


def _numbers(flag: str, kind: type, high: float) -> list[Any]:
    try:
        numbers = [kind(text) for text in FLAGS[flag].value]
        if all(0 < number <= high for number in numbers):
            return numbers
    except ValueError:
        pass
    raise InputError(f"--{flag} is {FLAGS[flag].value}; give numbers above 0 and up to {high}.")


def _given() -> dict[str, Any]:
    names = [name for kind in SETTINGS.values() for name in kind.__dataclass_fields__]
    return {name: FLAGS[name].value for name in names if FLAGS[name].present}


def _options() -> dict[str, float]:
    try:
        return {name: float(value) for name, value in (each.split("=") for each in FLAGS.options)}
    except ValueError:
        raise InputError(f"--options is {FLAGS.options}; give NAME=NUMBER for each.") from None


def _plan(dataset: str, method: str, work: Path, ledger: Ledger, reporter: Reporter) -> Plan:
    kind, profile = source_class(dataset), get_profile(dataset, FLAGS.profile)
    if kind is not Simulated and not FLAGS.data:
        raise InputError(f"{dataset} is read from files; give --data.")
    if counts := _numbers("trajectories", int, 10**6):
        if len(counts) != len(SPLITS):
            raise InputError("--trajectories needs three counts, such as 64,4,10.")
        profile = dataclasses.replace(profile, counts=dict(zip(SPLITS, counts, strict=True)))
    data, models = (None if FLAGS.in_memory else work / name for name in ("data", "models"))
    for folder in filter(None, (data, models)):
        folder.mkdir(parents=True, exist_ok=True)
    given = _given()
    # A setting given as a flag wins over the profile's, the ablations' budget included.
    budget = {name: given.get(name, value) for name, value in profile.ablation.items()}
    source = kind(
        dataset, dataclasses.replace(profile, ablation=budget), FLAGS.data, data, reporter
    )
    shared = cache(lambda settings: Run(source, method, settings, models, ledger))

    @cache
    def peer(name: str) -> Run:
        if devices.processes() > 1:
            raise InputError(f"{name} trains in one process; leave out --coordinator.")
        effort = make_effort(name, source, FLAGS.minutes, _options())
        return PeerRun(source, name, effort, models, ledger)

    def run(**changes: Any) -> Run:
        if method in PEERS:
            return peer(method)
        # The profiles hold the paper's settings; the default method has none to tune.
        published = profile.settings if method == "paper" else {}
        return shared(make_settings(method.partition("+")[0], **published | given | changes))

    ratios = _numbers("sensor_ratios", float, 1)
    return Plan(source, run, peer, FLAGS.protocols, ratios, FLAGS.variants)


def run_study(reporter: Reporter) -> None:
    keep_compiled_code()
    processes.join(*(FLAGS[name].value for name in processes.FLAGS))
    with devices.together():
        _measure_rows(reporter)


def _measure_rows(reporter: Reporter) -> None:
    work = Path(FLAGS.work_dir or HERE / "work").resolve()
    results = FLAGS.results_dir or (work if FLAGS.profile == "smoke" else HERE) / "results"
    if not set(FLAGS.method) <= set(methods := METHODS_OF.get(FLAGS.study, ALL_METHODS)):
        raise InputError(f"The study {FLAGS.study} needs --method={methods[0]}.")
    ledger = Ledger(Path(results).resolve(), FLAGS.overwrite)
    # Trials with other settings get a label of their own, so that they never pass for the profile.
    # The compared methods' flag files give the `paper` profile its options.
    changed = _given() or FLAGS.trajectories or (FLAGS.options and FLAGS.profile != "paper")
    profile = FLAGS.profile + "-changed" * bool(changed)
    for method, dataset in itertools.product(FLAGS.method, FLAGS.datasets):
        for row in STUDIES[FLAGS.study](_plan(dataset, method, work, ledger, reporter)):
            key = {"dataset": dataset, **row.key, "method": method, "profile": profile}
            label = " ".join(map(str, key.values()))
            key["run"] = row.run.name
            if ledger.has(FLAGS.study, key):
                reporter.note(f"{label}: already finished")
                continue
            figures = row.measure(row.run.model)
            row.run.record()
            ledger.add(FLAGS.study, key, figures | row.run.figures())
            reporter.note(f"{label}: " + ", ".join(f"{k} {v:.4g}" for k, v in figures.items()))


def main(arguments: list[str]) -> None:
    if arguments[1:]:
        raise app.UsageError(f"{arguments[1]!r} is not a flag.")
    logging.set_verbosity(logging.WARNING)
    sys.exit(guarded("run.py", run_study))


if __name__ == "__main__":
    app.run(main)
