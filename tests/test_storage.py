"""No model or output is lost to an unusual path, a second run, a kill or damaged storage."""

import errno
import getpass
import json
import math
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numcodecs
import numpy as np
import psutil
import pytest
import xarray as xr

import physftm_jax as pf
from physftm_jax.cli import cache
from physftm_jax.cli.main import main
from physftm_jax.io import arrays, checkpoints, limits, outputs, serialization
from physftm_jax.io.cgroups import get_cgroup_free_memory

RELEASED_MODEL = Path(__file__).parent / "released_models" / "format_1" / "sphere"
SIMULATE = ["simulate", "--dataset=heat3d", "--size=8", "--frames=3", "--trajectories=1"]
GLOB_NAMES = ["SST [2020]", "**", "a*b? {c,d} 5%20#"]


@pytest.fixture(scope="module")
def released_model():
    return pf.load(RELEASED_MODEL)


def assert_same_maps(model, expected):
    np.testing.assert_array_equal(model.maps.mean, expected.maps.mean)
    np.testing.assert_array_equal(model.maps.patterns[0], expected.maps.patterns[0])


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def check_reservation(path, overwrite=True, **options):
    with outputs.reserve_output(path, overwrite, **options) as output_path:
        return output_path


# Models


@pytest.mark.parametrize("name", [*GLOB_NAMES, os.fsdecode(b"latin-1 caf\xe9")], ids=ascii)
def test_models_save_and_load_under_any_directory(name, released_model, tmp_path, caplog):
    (directory := tmp_path / name).mkdir()
    pf.save(released_model, directory / name)
    shutil.copytree(RELEASED_MODEL, directory / "copy")
    for model_name in (name, "copy"):
        assert_same_maps(pf.load(directory / model_name), released_model)
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


def test_a_model_that_the_release_saved_under_brackets_loads(released_model, tmp_path, monkeypatch):
    path = shutil.copytree(RELEASED_MODEL, tmp_path / "SST [2020]" / "model")
    # Under brackets, orbax wrote everything but these two.
    shutil.rmtree(path / "arrays" / "d")
    (path / "arrays" / "manifest.ocdbt").unlink()
    monkeypatch.setattr(tempfile, "tempdir", str(path.parent))
    files = read_files(tmp_path)
    assert_same_maps(pf.load(path), released_model)
    assert read_files(tmp_path) == files


def test_a_model_holds_no_path_host_or_user_name(released_model, tmp_path):
    pf.save(released_model, tmp_path / "model")
    for path, content in read_files(tmp_path).items():
        assert tmp_path.name.encode() not in content
        if not {"d", "manifest.ocdbt"} & set(path.parts):
            words = content.decode().replace("/", '"').split('"')
            assert not {socket.gethostname(), getpass.getuser()} & set(words)


def test_changed_arrays_fail_their_checksum(released_model, tmp_path):
    pf.save(released_model, path := tmp_path / "model")
    stored = arrays.read_arrays(path / "arrays")
    stored["mean"][3, 3] += 1
    shutil.rmtree(path / "arrays")
    arrays.write_arrays(path / "arrays", stored)
    with pytest.raises(pf.InputError, match="damaged: array 'mean' does not match its checksum"):
        pf.load(path)


def test_a_changed_manifest_is_detected_and_a_reformatted_one_loads(released_model, tmp_path):
    pf.save(released_model, path := tmp_path / "model")
    manifest = json.loads((path / "physftm.json").read_text())
    text = json.dumps(manifest, sort_keys=True)
    (path / "physftm.json").write_text(text)
    assert pf.load(path).channels == released_model.channels
    manifest["channels"][0]["mean"] += 1
    for damaged_text in (json.dumps(manifest), text[:-9], "", "[]"):
        (path / "physftm.json").write_text(damaged_text)
        with pytest.raises(pf.InputError, match=r"damaged: physftm\.json"):
            pf.load(path)


def test_a_save_that_does_not_read_back_keeps_the_old_model(released_model, tmp_path, monkeypatch):
    shutil.copytree(RELEASED_MODEL, tmp_path / "model")
    files = read_files(tmp_path)

    def write_truncated_arrays(directory, tree):
        checksums = arrays.write_arrays(directory, tree)
        os.truncate(max(directory.rglob("d/*"), key=lambda path: path.stat().st_size), 100)
        return checksums

    monkeypatch.setattr(serialization, "write_arrays", write_truncated_arrays)
    with pytest.raises(OSError, match="on reading it back"):
        pf.save(released_model, tmp_path / "model", overwrite=True)
    assert read_files(tmp_path) == files


def test_a_changed_checkpoint_is_not_resumed(tmp_path):
    checkpoints.save_checkpoint(tmp_path / "stage", [np.arange(3.0)], [])
    shard_directory = tmp_path / "stage" / "progress" / "0"
    arrays.write_arrays(tmp_path / "other", {"0": np.zeros(3)})
    shutil.copytree(tmp_path / "other", shard_directory, dirs_exist_ok=True)
    with pytest.raises(pf.InputError, match=f"damaged; delete {tmp_path},"):
        checkpoints.restore_checkpoint(tmp_path / "stage", [0], [])


# Outputs


def test_a_second_run_is_rejected_until_the_first_is_killed(tmp_path, capfd):
    script = """
import sys
from physftm_jax.io import outputs
with outputs.reserve_output(sys.argv[1], False) as path, outputs.write_atomically(path) as staging:
    staging.write_text("partial")
    print("writing", flush=True)
    sys.stdin.read()
"""
    path, pipes = tmp_path / "runs.nc", dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as first_run:
        assert first_run.stdout.readline() == b"writing\n"
        files = read_files(tmp_path)
        assert main([*SIMULATE, f"--out={path}", "--overwrite"]) == 1
        assert "is locked by another run" in capfd.readouterr().err
        first_run.kill()
    assert first_run.returncode == -signal.SIGKILL and read_files(tmp_path) == files
    assert main([*SIMULATE, f"--out={path}"]) == 0
    assert list_names(tmp_path) == ["runs.nc"]


def test_only_a_save_in_the_reserving_thread_passes_the_lock(released_model, tmp_path):
    (tmp_path / "link").symlink_to(path := tmp_path / "model")
    with outputs.reserve_output(path, False, entries=serialization.ENTRIES):
        with ThreadPoolExecutor(1) as pool, pytest.raises(pf.InputError, match="locked"):
            pool.submit(pf.save, released_model, path).result()
        pf.save(released_model, path)
        with pytest.raises(pf.InputError, match="locked"):
            check_reservation(tmp_path / "link", entries=serialization.ENTRIES)
    assert list_names(tmp_path) == ["link", "model"]


def test_the_demo_reserves_its_outputs_and_removes_its_directories_on_failure(tmp_path):
    class SecondRun(pf.Reporter):
        def advance(self, *args, **kwargs):
            pf.demo(tmp_path / "new" / "demo")

    with pytest.raises(pf.InputError, match="locked"):
        pf.demo(tmp_path / "new" / "demo", reporter=SecondRun())
    assert list_names(tmp_path) == []


def leave_interrupted_replacement(path, monkeypatch):
    """Leave the directory `path` as a kill between the two renames of its replacement would."""
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *_: None)
        patch.setattr("physftm_jax.io.staging._remove_staging_directory", lambda *_: None)
        with outputs.write_atomically(path) as staging_path:
            staging_path.mkdir()
    assert not path.exists()


def test_a_model_is_recovered_after_a_kill_between_the_renames(
    released_model, tmp_path, monkeypatch
):
    path = shutil.copytree(RELEASED_MODEL, tmp_path / "model")
    leave_interrupted_replacement(path, monkeypatch)
    with pytest.raises(pf.InputError, match="--overwrite"):
        pf.save(released_model, path)
    leave_interrupted_replacement(path, monkeypatch)
    assert_same_maps(pf.load(path), released_model)
    assert list_names(tmp_path) == ["model"]


def test_a_checkpoint_is_recovered_after_a_kill_between_the_renames(tmp_path, monkeypatch):
    outputs.prepare_checkpoint_directory(directory := tmp_path / "model.resume", {"seed": 0}, False)
    checkpoints.save_checkpoint(directory / "stage", [np.arange(3)], [])
    leave_interrupted_replacement(directory / "stage", monkeypatch)
    outputs.prepare_checkpoint_directory(directory, {"seed": 0}, False)
    assert list_names(directory) == ["job.json", "stage"]
    assert checkpoints.restore_checkpoint(directory / "stage", [0], [])[0].tolist() == [0, 1, 2]


def test_cleanup_removes_only_the_staging_of_its_output(tmp_path):
    stale_files = [".a[1].nc.physftm-abcd1234/new.nc", ".a[1].nc.abcd1234/new.nc"]
    other_files = [".a[1].nc.previous/old", ".a[1].nc.20200101", ".a1.nc.physftm-abcd1234/new.nc"]
    other_files += [".a[1].nc.backup_1/new.nc", ".a[1].nc.backup_1/notes.txt"]
    for name in stale_files + other_files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    check_reservation(tmp_path / "a[1].nc")
    assert set(read_files(tmp_path)) == {tmp_path / name for name in other_files}


def test_an_unwritable_output_is_rejected_before_the_work(tmp_path, monkeypatch):
    # Permission bits do not restrict root, so the file system's refusal is simulated.
    def raise_read_only(*args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(os, "mkdir", raise_read_only)
    with pytest.raises(pf.InputError, match=r"cannot be written \(Read-only file system\)"):
        check_reservation(tmp_path / "runs.nc")
    assert list_names(tmp_path) == []


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_overwrite_replaces_only_a_zarr_store_that_is_no_input(zarr_format, tmp_path):
    store = tmp_path / "result.zarr"
    dataset = xr.Dataset({"u": (("y", "x"), np.ones((2, 2))), "scalar": 1})
    dataset.to_zarr(store, zarr_format=zarr_format, consolidated=zarr_format == 2)
    assert check_reservation(f"{store}/") == store
    with pytest.raises(pf.InputError, match="--overwrite"):
        check_reservation(store, overwrite=False)
    for path, input_path in [
        (store, store),
        (store, store / "u"),
        (store, tmp_path),
        (store / "inner.zarr", store),
    ]:
        with pytest.raises(pf.InputError, match="an input"):
            check_reservation(path, inputs=[input_path])
    (store / "u" / "notes.txt").touch()
    with pytest.raises(pf.InputError, match="not a Zarr store and nothing else"):
        check_reservation(store)


def test_simulate_writes_the_format_that_the_suffix_names(tmp_path):
    options = {"trajectories": 2, "size": 8, "frames": 3, "overwrite": True}
    with pytest.raises(pf.InputError, match=r"in \.nc or \.zarr"):
        pf.simulate("heat3d", out=tmp_path / "runs.csv", **options)
    for seed in (0, 1):
        pf.simulate("heat3d", out=f"{tmp_path}/runs.zarr/", seed=seed, **options)
    expected = pf.simulate("heat3d", seed=1, **options)
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "runs.zarr").load(), expected)
    assert list_names(tmp_path) == ["runs.zarr"]


# The compilation cache


def test_truncated_cache_entries_are_replaced_in_one_run(tmp_path):
    script = """
import jax, numpy as np
from physftm_jax.cli.cache import keep_compiled_code
keep_compiled_code()
for size in (1, 2, 3):
    jax.jit(lambda x: 2 * x)(np.ones(size))
"""
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment["JAX_COMPILATION_CACHE_DIR"] = str(directory := tmp_path / "cache [1]")

    def run_script():
        command = [sys.executable, "-c", script]
        return subprocess.run(command, env=environment, capture_output=True, check=True).stderr

    run_script()
    intact_path, truncated_path, empty_path = paths = list(directory.glob("*-cache"))
    modification_time = intact_path.stat().st_mtime_ns
    os.truncate(truncated_path, 200)
    os.truncate(empty_path, 0)
    assert b"Error reading" not in run_script()
    assert all(path.stat().st_size > 200 for path in paths)
    assert intact_path.stat().st_mtime_ns == modification_time


@pytest.mark.parametrize("compress", [zlib.compress, numcodecs.Zstd().encode], ids=["zlib", "zstd"])
def test_truncation_is_detected_with_either_compressor(compress):
    entry = compress(np.arange(5000).tobytes())
    assert not cache._is_corrupt(entry)
    assert all(cache._is_corrupt(entry[:size]) for size in (0, 4, 100, len(entry) - 1))


# Memory limits


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{content}\n")


def test_cgroup_v2_takes_the_tightest_ancestor_and_counts_cache_as_free(tmp_path):
    files = {
        "cgroup": "0::/job/step/task",
        "mountinfo": rf"30 25 0:26 / {tmp_path}/v\0402 rw shared:4 - cgroup2 cgroup2 rw",
        "v 2/job/memory.max": 1000,
        "v 2/job/memory.current": 900,
        "v 2/job/memory.stat": "file 500\nshmem 200\nactive_file 100\ninactive_file 200",
        "v 2/job/step/memory.max": 800,
        "v 2/job/step/memory.current": 100,
        "v 2/job/step/task/memory.max": "max",
    }
    write_files(tmp_path, files)
    assert get_cgroup_free_memory(tmp_path) == 400
    write_files(tmp_path, {"v 2/job/memory.max": "max"})
    assert get_cgroup_free_memory(tmp_path) == 700
    assert get_cgroup_free_memory(tmp_path / "missing") == math.inf


def test_cgroup_v1_in_a_container_honours_an_unmounted_ancestor(tmp_path):
    files = {
        "cgroup": "5:cpu,cpuacct:/\n4:memory:/docker/abc\n0::/",
        "mountinfo": f"40 36 0:36 /docker/abc {tmp_path}/memory rw - cgroup cgroup rw,memory",
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/memory.usage_in_bytes": 900,
        "memory/memory.stat": "hierarchical_memory_limit 1000\ntotal_inactive_file 250",
    }
    write_files(tmp_path, files)
    assert get_cgroup_free_memory(tmp_path) == 350


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has these limits.")
def test_the_memory_check_honours_the_address_space_and_cgroup_limits(monkeypatch):
    original_limits = resource.getrlimit(resource.RLIMIT_AS)
    soft_limit = psutil.Process().memory_info().vms + 200_000_000
    resource.setrlimit(resource.RLIMIT_AS, (soft_limit, original_limits[1]))
    try:
        available_bytes = limits.get_available_memory()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, original_limits)
    assert available_bytes == pytest.approx(2e8, rel=0.1)
    monkeypatch.setattr(limits, "get_cgroup_free_memory", lambda: 5e7)
    with pytest.raises(pf.InputError, match=r"0\.100 GB of memory, and 0\.050 GB is free"):
        limits.check_memory(1e8, "The result", "ask for a coarser one")
