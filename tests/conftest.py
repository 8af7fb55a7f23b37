import gc
import os
from importlib.metadata import version

import pytest

import physftm_jax as pf
from helpers import QUICK, thin, waves


def pytest_configure(config):
    """Make tracing and compiling cheap, for they take most of the tests' time."""
    gc.set_threshold(100_000)
    # The older code generator compiles far faster. Releases without it abort on its flag.
    if version("jaxlib").startswith("0.10."):
        os.environ["XLA_FLAGS"] = (
            f"--xla_cpu_use_fusion_emitters=false {os.getenv('XLA_FLAGS', '')}"
        )
    # Each parallel worker gets a core of its own: XLA's threads are far slower when they share.
    worker = getattr(config, "workerinput", None)
    if worker and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(
            0, cores[int(worker["workerid"][2:]) :: worker["workercount"]] or cores
        )


@pytest.fixture(scope="session")
def model():
    return pf.train(waves(120), **QUICK)


@pytest.fixture(scope="session")
def truth():
    return waves(19, start=200)


@pytest.fixture(scope="session")
def gappy(truth):
    return thin(truth)


@pytest.fixture(scope="session")
def rebuilt(model, gappy):
    return pf.reconstruct(gappy, model)
