"""Models that a release wrote load fully, give the same results, and are saved under its keys."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import physftm_jax as pf
from physftm_jax.inference.path import network
from physftm_jax.io.arrays import compute_checksums, read_arrays
from released_models.generate import predict_field

MODEL_DIRECTORY = Path(__file__).parent / "released_models" / "format_1"
MODEL_NAMES = ["sphere", "equation", "paper"]


def read_manifest(directory):
    return json.loads((directory / "physftm.json").read_text())


def test_released_models_keep_every_optional_part():
    sphere, equation, paper = (pf.load(MODEL_DIRECTORY / name) for name in MODEL_NAMES)
    assert (~sphere.domain).sum() == 16 and sphere.maps.pattern_count == 6
    assert sphere.covariance.sphere.span == pytest.approx(np.radians(60))
    assert equation.history.shape == (9, 9) and equation.forcing.shape == (12, 12)
    assert equation.law.coefficients == paper.law.coefficients == {"viscosity": 1e-4}
    assert paper.correction is not None


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_released_model_gives_the_released_result(name):
    model, stored = pf.load(MODEL_DIRECTORY / name), np.load(MODEL_DIRECTORY / f"{name}.npz")
    error = predict_field(model, stored["values"], stored["times"]) - stored["expected"]
    assert np.abs(error / [[channel.std] for channel in model.channels]).max() < 5e-3


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_saving_a_released_model_writes_the_released_keys_and_values(name, tmp_path):
    pf.save(pf.load(MODEL_DIRECTORY / name), tmp_path / name)
    expected, manifest = read_manifest(MODEL_DIRECTORY / name), read_manifest(tmp_path / name)
    assert {key: manifest[key] for key in expected} == expected
    expected_arrays = read_arrays(MODEL_DIRECTORY / name / "arrays")
    assert manifest["checksums"]["arrays"] == compute_checksums(expected_arrays)


def test_the_ode_rnn_has_the_released_parameter_names_and_shapes():
    model = pf.load(MODEL_DIRECTORY / "paper")
    times, cores = model.frame_times.astype("f4"), model.mean_cores
    variables = jax.eval_shape(network(model).init, jax.random.key(0), times, cores, times)
    assert jax.tree.map(np.shape, variables["params"]) == jax.tree.map(np.shape, model.correction)
