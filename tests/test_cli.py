import os
import signal
import subprocess
import sys
import time

import pytest
import xarray as xr

import physftm_jax as pf
from helpers import waves
from physftm_jax.cli.main import main

QUICK = "--method=paper --ranks=8,8 --epochs=40 --learning_rate=0.01 --window=8 --temporal_epochs=0"


@pytest.fixture
def folder(tmp_path, monkeypatch, model, gappy):
    monkeypatch.chdir(tmp_path)
    waves(120).to_netcdf("known.nc")
    gappy.to_netcdf("gappy.nc")
    gappy.where(False).to_netcdf("empty.nc")
    gappy.assign(speed=gappy.speed.fillna(-3e38)).to_netcdf("huge.nc")
    gappy.assign_coords(lat=gappy.lat + 40).to_netcdf("elsewhere.nc")
    (tmp_path / "text.nc").write_text("not netCDF")
    pf.save(model, "model")
    return tmp_path


def test_the_commands_do_what_the_python_calls_do(folder, rebuilt, capsys):
    (folder / "quick.flags").write_text(QUICK.replace(" ", "\n"))
    assert main(["train", "--data", "known.nc", "--out=new", "--flagfile=quick.flags"]) == 0
    command = "reconstruct --data=gappy.nc --model=new --out=out.nc --method=paper --nouncertainty"
    assert main(command.split()) == 0
    written = xr.load_dataset("out.nc")
    xr.testing.assert_allclose(written, rebuilt)
    assert written.history.startswith(f"physftm {command}")
    printed = capsys.readouterr()
    assert "Spatial stage: 100%" in printed.out
    assert "Reconstructing: 100%" in printed.out
    assert not printed.err
    assert main(command.split()) == 1
    assert main([*command.split(), "--overwrite"]) == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fill", "no command"),
        ("train --out=new", "--data is needed"),
        ("train --data=known.nc --out=new --epoch=3", "Did you mean: epochs"),
        ("train --data=known.nc --out=new --epochs=0", "at least 1"),
        ("train --data=known.nc --out=new --ranks=8", "one for each space axis"),
        ("train --data=known.nc --out=new --ranks=8 --method=paper", "one positive rank for each"),
        ("train --data=known.nc --out=new --ridge=1", "use --method=paper"),
        ("train --data=known.nc --out=new --noise=1,2,3", "give 1, or all 2"),
        ("train --data=known.nc --out=new --equation=heat", "needs the channels u and got"),
        ("train --data=known.nc --out=new --validation=known.nc", "add --method=paper"),
        ("train --data=known.nc --out=new --periodic=x", "space axes (lat, lon)"),
        ("train --data=known.nc --out=new --variables=sst", "they hold temp, speed"),
        ("train --data=known.nc --out=new --mask=sea", "no variable 'sea'"),
        (
            "train --data=known.nc --out=new --equation=heat --method=paper",
            "--coefficients=diffusivity=",
        ),
        ("train --data=known.nc --out=model", "--overwrite"),
        ("train --data=empty.nc --out=new", "no observations"),
        ("reconstruct --data=missing.nc --model=model --out=out.nc", "No file matches"),
        ("reconstruct --data=text.nc --model=model --out=out.nc", "cannot be read"),
        ("reconstruct --data=empty.nc --model=model --out=out.nc", "no observations"),
        ("reconstruct --data=elsewhere.nc --model=model --out=out.nc", "the model covers"),
        ("reconstruct --data=huge.nc --model=model --out=out.nc", "--missing=speed=-3e+38"),
        ("reconstruct --data=huge.nc --model=model --missing=none --out=out.nc", "not finite"),
        ("reconstruct --data=gappy.nc --out=out.nc --method=paper", "needs a model"),
        (
            "reconstruct --data=gappy.nc --model=model --out=o.nc --method=default",
            "of method paper",
        ),
        ("reconstruct --data=gappy.nc --model=model --out=o.nc --samples=2", "no --samples"),
        ("reconstruct --data=empty.nc --out=out.nc", "no observations"),
        ("validate --data=gappy.nc --holdout=all", "sensors, clouds, frames"),
        ("place --model=model --sensors=3 --out=new.csv", "needs a learned prior"),
        ("plot --data=gappy.nc --out=new.txt", "picture's name"),
        ("plot --data=gappy.nc --out=new.png --frame=19", "give 0 to 18"),
        ("reconstruct --data=gappy.nc --model=known.nc --out=out.nc", "is not a model"),
        ("reconstruct --data=gappy.nc --model=model --out=known.nc", "--overwrite"),
        ("reconstruct --data=gappy.nc --model=model --out=gappy.nc --overwrite", "also an input"),
        ("reconstruct --data=gappy.nc --model=model --out=no/out.nc", "create it first"),
        (
            "reconstruct --data=gappy.nc --model=model --out=model/arrays/_METADATA --overwrite",
            "an input",
        ),
        ("reconstruct --data=gappy.nc --data=known.nc --model=model --out=out.nc", "given twice"),
        ("reconstruct --data=gappy.nc --model=model --out=new/", "is a directory"),
        ("simulate --dataset=ac2d --size=8 --times=2,1 --out=out.nc", "must rise"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(folder, capfd, command, message):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before = files()
    assert main(command.split()) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert files() == before


@pytest.mark.parametrize(
    "command", ["reconstruct --data=gappy.nc --model=model", f"train --data=known.nc {QUICK}"]
)
def test_a_full_disk_gets_one_line_and_no_output(folder, command):
    script = (
        "import resource, sys; from physftm_jax.cli.main import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); sys.exit(main())"
    )
    run = subprocess.run(
        [sys.executable, "-Bc", script, *command.split(), "--out=new"],
        # The tests' compilation cache would meet the full disk too, and warn of it.
        env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 1
    (line,) = run.stderr.splitlines()
    assert "free space" in line
    assert not (folder / "new").exists()


def test_a_killed_training_run_resumes(folder):
    command = [
        sys.executable,
        "-m",
        "physftm_jax",
        "train",
        "--data=known.nc",
        "--out=new",
        *QUICK.split(),
    ]
    checkpoint = folder / "new.resume" / "spatial_stage"
    for signal_number in (signal.SIGKILL, signal.SIGTERM):
        with subprocess.Popen(
            [*command, "--epochs=1000000"], stdout=subprocess.PIPE, text=True
        ) as run:
            try:
                if signal_number == signal.SIGKILL:
                    while not checkpoint.exists() and run.poll() is None:
                        time.sleep(0.05)
                else:
                    assert any("resuming after epoch" in line for line in run.stdout)
            finally:
                run.send_signal(signal_number)
                run.stdout.read()
        assert not (folder / "new").exists()
    assert run.returncode == 130


def test_importing_defines_no_flags_changes_no_setting_and_the_numerics_need_no_netcdf():
    script = """
import sys, jax, optax, flax.linen, orbax.checkpoint
from absl import flags
before = dict(jax.config.values), set(flags.FLAGS)
import physftm_jax, physftm_jax.cli.main
physftm_jax.solve_batch, physftm_jax.infer, physftm_jax.integrate
assert "xarray" not in sys.modules
for name in physftm_jax.__all__:
    getattr(physftm_jax, name)
assert before == (dict(jax.config.values), set(flags.FLAGS))
assert not {"netCDF4", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_second_command_compiles_nothing(tmp_path):
    environment = {name: text for name, text in os.environ.items() if "CACHE" not in name}
    environment |= {"HOME": str(tmp_path), "JAX_EXPLAIN_CACHE_MISSES": "1"}
    command = (
        "simulate --dataset=heat3d --size=8 --frames=3 --trajectories=1 --out=a.nc --overwrite"
    )
    first, second = (
        subprocess.run(
            [sys.executable, "-m", "physftm_jax", *command.split()],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        )
        for _ in range(2)
    )
    assert "COMPILATION CACHE MISS" in first.stderr
    assert "COMPILATION CACHE MISS" not in second.stderr
