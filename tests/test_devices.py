"""Four CPU devices, and two processes on loopback, beside this process's one device."""

import os
import pickle
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import device_job as job
import physftm_jax as pf
from helpers import make_axes, relative
from physftm_jax.cli import processes
from physftm_jax.cli.main import main


def launch_job(directory, devices, *flags):
    """Each process's standard output and error."""
    env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    env["XLA_FLAGS"] = (
        f"{env.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count={devices}"
    )
    env |= {"JAX_PLATFORMS": "cpu", "JAX_DEFAULT_MATMUL_PRECISION": "bfloat16"}
    env["JAX_DUMP_IR_TO"] = str(directory / f"programs_{devices}")
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    children = [
        subprocess.Popen(
            [sys.executable, job.__file__, directory, *process_flags], env=env, text=True, **pipes
        )
        for process_flags in flags
    ]
    try:
        streams = [child.communicate(timeout=600) for child in children]
    finally:
        for child in children:
            child.kill()
    assert not any(child.returncode for child in children), "\n".join(e for _, e in streams)
    return streams


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The inputs, and one device's results."""
    directory = tmp_path_factory.mktemp("devices")
    assert main([*job.SIMULATE, f"--out={directory}/runs.nc"]) == 0
    runs = xr.load_dataset(directory / "runs.nc").isel(trajectory=slice(5))
    sensors = np.random.default_rng(0).random((5, 1, 8, 8)).argsort(-1) < 5
    runs.where(np.broadcast_to(sensors, runs.u.shape)).to_netcdf(directory / "gappy.nc")
    _, state = job.train_to_temporal_checkpoint(directory / "runs.nc", directory / "paper")
    (directory / "temporal_1").write_bytes(pickle.dumps(state))
    job.train(directory / "runs.nc", directory / "paper")
    pf.train(directory / "runs.nc", out=directory / "default", epochs=1)
    for method in ("paper", "default"):
        assert job.reconstruct(directory, method, f"{method}_1.nc") == 0
    return directory


@pytest.fixture(scope="module")
def four_device_job(directory):
    launch_job(directory, 4, [])


@pytest.fixture(scope="module")
def two_process_job(directory, four_device_job):
    """It also checks that each process reads all of its own trajectories and no other."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        job_flags = [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--processes=2"]
    return launch_job(directory, 1, *([*job_flags, f"--process={number}"] for number in range(2)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("simulated_4", "runs"),
        ("simulated_2", "runs"),
        ("paper_4", "paper_1"),
        ("paper_2", "paper_1"),
        ("default_2", "default_1"),
    ],
)
def test_files_are_those_of_one_device(name, expected, directory, two_process_job):
    distributed, single_device = (
        xr.load_dataset(directory / f"{stem}.nc") for stem in (name, expected)
    )
    assert np.isfinite(single_device.u).all()
    xr.testing.assert_allclose(distributed, single_device, atol=1e-5)


def test_a_sharded_solve_and_its_gradient_are_those_of_one_device(directory, four_device_job):
    sharded = pickle.loads((directory / "solved_4").read_bytes())
    for actual, expected in zip(sharded, job.solve_with_gradient(), strict=True):
        assert relative(actual, expected) < 1e-4


def test_a_run_passes_from_four_devices_to_two_processes_to_one_device(directory, two_process_job):
    notes, state = job.train_to_temporal_checkpoint(directory / "runs.nc", directory / "relay")
    assert "Temporal stage: resuming after epoch 1." in notes
    for key, expected in pickle.loads((directory / "temporal_1").read_bytes()).items():
        assert np.abs(state[key] - expected).max() <= 0.01 * np.abs(expected).max()
    job.train(directory / "runs.nc", directory / "relay")
    resumed, uninterrupted = (pf.load(directory / name) for name in ("relay", "paper"))
    assert relative(resumed.mean_cores, uninterrupted.mean_cores) < 1e-3
    for actual, expected in zip(resumed.factors, uninterrupted.factors, strict=True):
        assert relative(actual.coefficients, expected.coefficients) < 1e-3


@pytest.mark.slow
def test_solving_for_the_factors_on_two_cpu_devices_ends(tmp_path):
    # Smaller batches of systems are not shared among threads, and so never wait.
    pf.simulate("ac2d", trajectories=5, size=24, frames=16, out=tmp_path / "runs.nc")
    flags = ["train", f"--data={tmp_path}/runs.nc", "--method=paper", "--updates=solve_only"]
    flags += ["--epochs=20", "--temporal_epochs=0", "--sensor_ratio=1"]
    subprocess.run(
        [Path(sys.executable).with_name("physftm"), *flags, f"--out={tmp_path}/two"],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
        timeout=120,
        check=True,
    )
    assert np.isfinite(pf.load(tmp_path / "two").mean_cores).all()


def test_two_processes_learn_the_prior_of_one(directory, two_process_job):
    distributed, single_device = (pf.load(directory / name) for name in ("default_2", "default"))
    assert single_device.history is not None
    for name in ("covariance", "maps", "history"):
        jax.tree.map(
            lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-5),
            *(getattr(model, name) for model in (distributed, single_device)),
        )


def test_only_process_0_prints(two_process_job):
    (first, _), (second, _) = two_process_job
    assert "Reconstructing" in first and "Wrote" in first
    assert [line for line in second.splitlines() if not line.startswith("[Gloo]")] == []


def test_an_error_in_one_process_ends_both_and_leaves_no_output(directory, two_process_job):
    assert all("physftm: Trajectory 3 is corrupt." in errors for _, errors in two_process_job)
    assert not list(directory.glob("*broken*"))


def test_a_locked_output_is_rejected_in_both_processes(directory, two_process_job):
    assert all("locked.nc is locked by another run" in errors for _, errors in two_process_job)
    assert not list(directory.glob("*lock*"))


def find_imprecise_lines(program):
    """The lines of StableHLO that a GPU or TPU would round, or could not run."""
    return [
        line
        for line in program.splitlines()
        if re.search(r"[<x]f64>", line)
        or (re.search(r"stablehlo\.(dot|convolution)", line) and line.count("HIGHEST") != 2)
    ]


def test_training_and_reconstruction_ask_for_full_precision(directory, two_process_job):
    programs = {path.name: path.read_text() for path in directory.glob("programs_*/*.mlir")}
    assert sum("stablehlo.dot_general" in text for text in programs.values()) > 10
    assert {
        name: lines for name, text in programs.items() if (lines := find_imprecise_lines(text))
    } == {}


def test_a_solve_with_an_equation_asks_for_full_precision():
    axes, equation = make_axes([6, 6]), pf.AllenCahn(0.1, 1.0)
    prior = pf.equation_prior(equation, axes, [0, 1], length_scale=0.3, steps=2, modes=16)
    values = np.ones((6, 6, 1, 2), "f4")
    observations = pf.pack_rows([axis.unit for axis in axes], values)
    with jax.default_matmul_precision("bfloat16"):
        assert find_imprecise_lines(jax.jit(jax.numpy.matmul).lower(values.mT, values).as_text())
        program = pf.solve_cores.lower(prior, prior.factors, observations, steps=2).as_text()
    assert "stablehlo.dot_general" in program
    assert find_imprecise_lines(program) == []


def test_only_the_flags_start_a_job(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    processes.join()
    for invalid_flags in [
        (None, 2, 0),
        ("127.0.0.1", 2, 0),
        ("127.0.0.1:1", 2, 2),
        ("127.0.0.1:1", 2),
    ]:
        with pytest.raises(pf.InputError, match="give all three"):
            processes.join(*invalid_flags)
    assert calls == []
    processes.join("auto")
    assert calls == [{"num_processes": None, "process_id": None}]


def test_the_default_method_does_not_resume_on_other_values(directory, tmp_path):
    runs, out = xr.load_dataset(directory / "runs.nc"), tmp_path / "model"
    # Integers of mean zero keep their moments exactly, in any order.
    runs = (8 * runs).round()
    runs.u[..., 4:] = -runs.u[..., :4].values
    with pytest.raises(KeyboardInterrupt):
        pf.train(runs, out=out, epochs=1, reporter=job.InterruptingReporter("Learning scales", 1))
    runs.u[0, 0, 0] = runs.u[0, 0, 0, ::-1].values.copy()
    with pytest.raises(pf.InputError, match="unfinished run with other data"):
        pf.train(runs, out=out, epochs=1)
