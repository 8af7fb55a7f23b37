import dataclasses
import json

import jax
import numpy as np
import pytest
import xarray as xr

import physftm_jax as pf
from helpers import QUICK, waves
from physftm_jax.api import stages
from physftm_jax.io import serialization


class InterruptingReporter(pf.Reporter):
    """Raises `KeyboardInterrupt` at `epoch` of `stage`, and records the notes."""

    def __init__(self, stage=None, epoch=None):
        self.interrupt_at, self.notes = (stage, epoch), []

    def note(self, text):
        self.notes.append(text)

    def advance(self, stage, done, total, **figures):
        if (stage, done) == self.interrupt_at:
            raise KeyboardInterrupt


def get_field_arrays(model):
    return jax.tree.map(
        np.asarray, [getattr(model, field.name) for field in dataclasses.fields(model)]
    )


def assert_models_equal(model, other):
    jax.tree.map(np.testing.assert_array_equal, get_field_arrays(model), get_field_arrays(other))


RUNS = pf.simulate("ns2d", trajectories=9, size=12, frames=9, duration=6)
FULL_OPTIONS = {
    **QUICK,
    **{"window": None, "ranks": (5, 5), "epochs": 12, "check_every": 2, "sensor_ratio": 0.4},
    **{"temporal_epochs": 3, "temporal_width": 8, "periodic": "x,y", "forcing": "forcing"},
    **{"equation": "navier_stokes", "coefficients": {"viscosity": 1e-4}},
    "mask": (RUNS.x + RUNS.y > 0.2),
}


@pytest.fixture(scope="module")
def full_model():
    return pf.train(RUNS, **FULL_OPTIONS)


def test_a_model_round_trips_with_every_field(full_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pf.save(full_model, "model")
    loaded = pf.load("model")
    assert all(getattr(loaded, field.name) is not None for field in dataclasses.fields(loaded))
    assert_models_equal(loaded, full_model)
    gappy = RUNS.isel(trajectory=0).where((RUNS.u[1, 0] < 0) & RUNS.time.isin(RUNS.time[::2]))
    xr.testing.assert_identical(pf.reconstruct(gappy, "model"), pf.reconstruct(gappy, full_model))


def test_an_interrupted_run_resumes_to_the_same_model(full_model, tmp_path, monkeypatch):
    monkeypatch.setattr(stages.Driver, "pause", staticmethod(lambda seconds: -1))
    out = tmp_path / "SST [2020]" / "model*"
    out.parent.mkdir()
    for reporter in (
        InterruptingReporter("Spatial stage", 5),
        InterruptingReporter("Temporal stage", 2),
    ):
        with pytest.raises(KeyboardInterrupt):
            pf.train(RUNS, out=out, reporter=reporter, **FULL_OPTIONS)
        assert not out.exists()
    assert "Spatial stage: resuming after epoch 5." in reporter.notes
    with pytest.raises(pf.InputError, match="unfinished run with other data"):
        pf.train(RUNS.roll(trajectory=1), out=out, **FULL_OPTIONS)
    pf.train(RUNS, out=out, reporter=(final_reporter := InterruptingReporter()), **FULL_OPTIONS)
    assert "Temporal stage: resuming after epoch 2." in final_reporter.notes
    assert_models_equal(pf.load(out), full_model)
    assert list(out.parent.iterdir()) == [out]


def test_a_failed_save_keeps_the_old_model(model, full_model, tmp_path, monkeypatch):
    pf.save(model, tmp_path / "model")
    with pytest.raises(pf.InputError, match="--overwrite"):
        pf.save(full_model, tmp_path / "model")

    def raise_disk_full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(serialization.outputs, "write_json", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            pf.save(full_model, tmp_path / "model", overwrite=True)
    assert_models_equal(pf.load(tmp_path / "model"), model)
    pf.save(full_model, tmp_path / "model", overwrite=True)
    assert_models_equal(pf.load(tmp_path / "model"), full_model)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_overwrite_never_removes_a_directory_that_is_not_a_model(model, tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(pf.InputError, match="is not a model"):
        pf.save(model, tmp_path, overwrite=True)
    assert (tmp_path / "thesis.tex").exists()


def test_newer_and_damaged_models_raise_input_error(model, tmp_path):
    pf.save(model, directory := tmp_path / "model")
    manifest = json.loads((directory / "physftm.json").read_text())
    (directory / "physftm.json").write_text(json.dumps(manifest | {"format_version": 2}))
    with pytest.raises(pf.InputError, match="upgrade"):
        pf.load(directory)
    (directory / "physftm.json").write_text(json.dumps(manifest))
    for path in (directory / "arrays").rglob("d/*"):
        path.write_bytes(b"")
    with pytest.raises(pf.InputError, match="cannot be read"):
        pf.load(directory)


def test_an_interrupted_simulation_resumes(tmp_path):
    options = {"trajectories": 4, "size": 8, "times": [0.1, 0.25, 1], "seed": 3}
    with pytest.raises(KeyboardInterrupt):
        pf.simulate(
            "ns2d",
            out=tmp_path / "runs.nc",
            reporter=InterruptingReporter("Simulating", 2),
            **options,
        )
    assert not (tmp_path / "runs.nc").exists()
    with pf.simulate(
        "ns2d",
        out=tmp_path / "runs.nc",
        reporter=(final_reporter := InterruptingReporter()),
        **options,
    ) as dataset:
        xr.testing.assert_identical(dataset, pf.simulate("ns2d", **options))
    assert final_reporter.notes == ["Resuming after 2 trajectories."]


def test_a_run_that_diverges_leaves_nothing(tmp_path):
    with pytest.raises(pf.NumericalError, match="learning_rate"):
        pf.train(waves(120), out=tmp_path / "model", **QUICK | {"learning_rate": 1e30})
    assert not list(tmp_path.iterdir())


def test_overwrite_keeps_a_model_directory_that_holds_other_files(model, tmp_path):
    pf.save(model, tmp_path / "model")
    (tmp_path / "model" / "notes.txt").write_text("mine")
    with pytest.raises(pf.InputError, match="so it is kept"):
        pf.save(model, tmp_path / "model", overwrite=True)


def test_a_selected_correction_applies_only_at_the_training_time_step(full_model):
    assert full_model.correction is not None
    uncorrected_model = dataclasses.replace(full_model, correction=None)
    gappy = RUNS.isel(trajectory=8).where(RUNS.time.isin(RUNS.time[::4]))

    def compute_difference(data):
        return abs(
            pf.reconstruct(data, full_model) - pf.reconstruct(data, uncorrected_model)
        ).u.max(("x", "y"))

    np.testing.assert_array_equal(compute_difference(gappy) > 1e-7, np.arange(9) % 4 != 0)
    assert not compute_difference(gappy.assign_coords(time=3 * gappy.time)).any()
