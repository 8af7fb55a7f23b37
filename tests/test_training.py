import dataclasses

import jax
import numpy as np
import pytest

import physftm_jax as pf
from helpers import QUICK, matern32, relative, rmse, thin, waves
from physftm_jax.api.train_paper import prepare
from physftm_jax.io.disk_backed_list import DiskBackedList
from physftm_jax.io.sources.gridded import open_gridded_source
from physftm_jax.physics.laws import make_law
from physftm_jax.training import spatial
from physftm_jax.training.epochs import stack_host
from physftm_jax.training.examples import expand, sensor_grid
from physftm_jax.training.losses import loss_gradients
from physftm_jax.training.progress import Progress

RUNS = pf.simulate("ac2d", trajectories=3, size=12, frames=9, coefficients={"diffusivity": 2e-3})
MASKS = np.random.default_rng(0).random((3, 12, 12)) < 0.4
EQUATION = pf.AllenCahn(2e-3, 5 / 6)
FIELD = RUNS.u.transpose("trajectory", "x", "y", "time").values.astype(float)
NORMAL = (FIELD - FIELD.mean()) / FIELD.std()


def make_job(**settings):
    options = {"ranks": (4, 5), "pde_weight": 0.7, "stencil_step": 1e-3, "collocation_ratio": 0.1}
    job = prepare(
        open_gridded_source(RUNS),
        pf.Settings(**options | settings),
        None,
        make_law(EQUATION),
        None,
        MASKS,
    )
    factors = [dataclasses.replace(f, coefficients=60 * f.coefficients) for f in job.factors]
    stage = job.stage
    return stage, spatial.init(factors, stage.settings), stack_host(list(stage.examples))


def table(matrix, shift=0.0):
    nodes = np.linspace(0, 1, 12)
    return matern32(nodes + shift, nodes, 1 / 11) @ np.float64(matrix)


def written_out(a, b, cores, nodes):
    """The loss terms, from the formulas, with the stencil applied to field values in float64."""

    def decoded(dx=0.0, dy=0.0):
        return np.einsum("ip,jq,bpqt->bijt", table(a, dx), table(b, dy), cores[:, :, :, 0])

    def physical(dx=0.0, dy=0.0):
        return FIELD.mean() + FIELD.std() * decoded(dx, dy)

    u, extent = physical(), 11 / 12
    around = sum(physical(*shift) for shift in 1e-3 * np.array([(1, 0), (-1, 0), (0, 1), (0, -1)]))
    tendency = 2e-3 * (around - 4 * u) / (1e-3 * extent) ** 2 + 5 / 6 * (u - u**3)
    residual = ((u[..., 2:] - u[..., :-2]) / 0.5 - tendency[..., 1:-1]).reshape(3, 144, 7)
    gram, t = table(np.eye(12)) + 1e-6 * np.eye(12), np.linspace(0, 1, 9)
    in_time = np.exp(-0.5 * (8 * (t[:, None] - t)) ** 2) + 1e-6 * np.eye(9)
    series = cores.reshape(-1, 9)
    return np.array(
        [
            np.sqrt(np.mean((decoded() - NORMAL)[MASKS] ** 2)),
            np.trace(a.T @ gram @ a) + np.trace(b.T @ gram @ b),
            np.mean(np.take_along_axis(residual, nodes[..., None], 1) ** 2),
            np.trace(series @ np.linalg.solve(in_time, series.T)) / 20,
        ]
    )


@pytest.mark.parametrize("points", [6, 100], ids=["one_by_one", "from_the_grid"])
def test_the_loss_and_its_gradients_match_the_formulas(points):
    stage, state, batch = make_job(updates="gradient_only", rkhs_weight=0.01, time_weight=0.003)
    random = np.random.default_rng(1)
    inputs = [*map(np.float64, state.coefficients), random.standard_normal((3, 4, 5, 1, 9))]
    nodes = random.integers(0, 144, (3, points))
    losses, by_factors, by_cores = jax.jit(loss_gradients, static_argnums=5)(
        state.coefficients, inputs[2], batch, nodes, stage.constants, stage.settings
    )
    np.testing.assert_allclose(losses, written_out(*inputs, nodes), rtol=1e-4)
    for index, gradient in enumerate([*by_factors, by_cores]):
        direction = random.standard_normal(gradient.shape)
        ahead, behind = (
            written_out(
                *(x + h * direction if i == index else x for i, x in enumerate(inputs)), nodes
            )
            for h in (1e-4, -1e-4)
        )
        expected = (ahead - behind) / 2e-4 @ [1, 0.01, 0.7, 0.003]
        assert (gradient * direction).sum() == pytest.approx(expected, rel=2e-3)


def test_the_gradient_is_multiplied_by_the_inverse_gram_before_adamw():
    stage, state, batch = make_job(pde_weight=0)
    arguments = (batch, None, stage.constants, stage.settings)
    new, slots, _ = spatial.step(state, stack_host(list(stage.slots)), *arguments)
    _, gradients, _ = jax.jit(loss_gradients, static_argnums=5)(
        state.coefficients, slots.cores, *arguments
    )
    for before, after, gradient in zip(
        state.coefficients, new.coefficients, gradients, strict=True
    ):
        natural = np.linalg.solve(table(np.eye(12)) + 1e-6 * np.eye(12), gradient)
        # AdamW's first step is the sign of what it is given.
        np.testing.assert_allclose(
            after, before - 2e-4 * (np.sign(natural) + 0.01 * before), atol=2e-6
        )


def test_time_components_give_the_plain_step_and_the_true_dense_error():
    results = []
    for compression in (1e-3, 0):
        stage, state, _ = make_job(compression=compression)
        tables = [table(matrix) for matrix in state.coefficients]
        for _ in range(4):
            _, losses = stage.run_step(state, range(3), np.random.default_rng(0))
        cores = np.stack(
            [expand(stage.slots[i].cores, stage.examples[i].components) for i in range(3)]
        )
        dense = np.einsum("ip,jq,bpqt->bijt", *tables, cores[:, :, :, 0])
        assert stage.error(state.coefficients) == pytest.approx(rmse(dense, NORMAL), rel=1e-4)
        results.append((stage.slots[0].cores.shape[-1], cores, np.array(losses)))
    (few, compressed, losses), (frames, plain, plain_losses) = results
    assert few < frames == 9
    assert relative(compressed, plain) < 0.01
    np.testing.assert_allclose(losses, plain_losses, rtol=0.01)


def test_solve_only_is_least_squares_for_the_first_factor():
    stage, state, batch = make_job(updates="solve_only", compression=0)
    new, slots, _ = spatial.step(
        state, stack_host(list(stage.slots)), batch, None, stage.constants, stage.settings
    )
    design = np.einsum("jq,bpqt->bjtp", table(state.coefficients[1]), slots.cores[:, :, :, 0])
    values = [
        np.linalg.lstsq(design[MASKS[:, i]].reshape(-1, 4), NORMAL[:, i][MASKS[:, i]].ravel())[0]
        for i in range(12)
    ]
    k = table(np.eye(12))
    expected = np.linalg.solve(k.T @ k + 1e-4 * k + 1e-6 * np.eye(12), k.T @ values)
    assert relative(new.coefficients[0], expected) < 2e-3


@pytest.mark.parametrize("place", ["off_sensor", "sensors", "anywhere"])
def test_collocation_points_lie_where_asked_and_off_the_faces(place):
    stage, _, _ = make_job(collocation=place)
    np.testing.assert_array_equal(sensor_grid(stage.examples[1]), MASKS[1])
    random = np.random.default_rng(0)
    drawn = np.zeros(144, bool)
    for _ in range(100):
        drawn[stage.collocation(stage.examples[1], random)] = True
    allowed = {"off_sensor": ~MASKS[1], "sensors": MASKS[1], "anywhere": True}[place]
    np.testing.assert_array_equal(
        drawn.reshape(12, 12), allowed & np.pad(np.ones((10, 10), bool), 1)
    )


def test_the_best_factors_are_kept_and_not_the_last():
    stage, state, _ = make_job(check_every=1)
    first = stage.run_epoch(Progress(0, state, None, 0, np.inf))
    kept = stage.best_cores[0].copy()
    spoilt = first.state._replace(coefficients=tuple(1e-3 * a for a in first.state.coefficients))
    second = stage.run_epoch(first._replace(state=spoilt))
    assert (second.epoch, second.best_epoch, second.best_error) == (2, 1, first.best_error)
    np.testing.assert_array_equal(stage.best_cores[0], kept)


@pytest.mark.parametrize("kind", ["clouds", "sensors"])
def test_gappy_fields_train_a_model_that_beats_the_mean(kind, truth, gappy):
    known = waves(120)
    if kind == "clouds":
        known = known.where(np.random.default_rng(0).random(known.temp.shape) < 0.5)
    else:
        known = thin(known, ratio=0.6, seed=5)
    model = pf.train(known, **QUICK | {"sensor_ratio": 0.3})
    assert (model.domain is None) == (kind == "sensors")
    error = rmse(pf.reconstruct(gappy, model).temp, truth.temp)
    assert error < 0.7 * rmse(waves(120).temp.mean("time"), truth.temp)


def test_a_disk_backed_list_past_its_budget_returns_the_stored_items():
    random = np.random.default_rng(0)
    items = [
        {"a": random.random((5, n)), "b": (np.float32(n), None, np.arange(n) > 2)} for n in range(8)
    ]
    stored_items = DiskBackedList(items, budget=200)
    for index, source in ((7, 1), (3, 6), (0, 5), (7, 6)):
        stored_items[index] = items[index] = items[source]
    for got, expected in zip(stored_items, items, strict=True):
        jax.tree.map(np.testing.assert_array_equal, got, expected)
    assert sum(item["a"].nbytes for item in stored_items._items if isinstance(item, dict)) <= 200


@pytest.mark.parametrize("data", [waves(60), RUNS], ids=["one_record", "repeated_runs"])
def test_the_windows_that_judge_the_correction_share_no_frame_with_its_lessons(data):
    job = prepare(open_gridded_source(data), pf.Settings(window=9, ranks=(4, 4)))
    taught, judged = (
        {(run, first + n) for run, first in job.packed.origins[part] for n in range(9)}
        for part in job.packed.split(9)
    )
    assert taught and judged and not taught & judged


def test_a_step_is_the_same_when_vmapped_as_on_an_accelerator(monkeypatch):
    stage, state, batch = make_job()
    nodes = np.random.default_rng(0).integers(0, 144, (3, 6))
    arguments = (
        state,
        stack_host(list(stage.slots)),
        batch,
        nodes,
        stage.constants,
        stage.settings,
    )
    one_by_one = spatial.step(*arguments)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    together = jax.jit(lambda *a: spatial.step.__wrapped__(*a, stage.settings))(*arguments[:-1])
    assert relative(together[1].cores, one_by_one[1].cores) < 1e-3
    np.testing.assert_allclose(together[2], one_by_one[2], rtol=1e-3)
