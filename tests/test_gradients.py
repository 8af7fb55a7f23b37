"""Float32 gradients through the core solve, against finite differences of a dense float64 solve."""

import jax
import numpy as np
import pytest

import physftm_jax as pf
from helpers import dense_solve, features, time_precision

RANDOM = np.random.default_rng(0)
NODES, SHAPE = (np.linspace(0, 1, 7), np.linspace(0, 1, 6)), (4, 3, 2, 5)
PROBE, COLUMNS = RANDOM.standard_normal(SHAPE), RANDOM.integers(0, 6, (7, 3))
INPUTS = {
    "values": RANDOM.standard_normal((21, 2, 5)),
    "weights": 0.5 + RANDOM.random((21, 1, 1)),
    "x": RANDOM.random(21),
    "y": RANDOM.random(21),
    "first_factor": 0.3 * RANDOM.standard_normal((7, 4)),
    "second_factor": 0.3 * RANDOM.standard_normal((6, 3)),
    "length_scale": np.array([0.3, 0.2]),
    "ridge": np.array(0.1),
    "smoothing": np.array(0.2),
    "mean": RANDOM.standard_normal(SHAPE),
}


def factors_of(p):
    matrices = p["first_factor"], p["second_factor"]
    return [pf.Factor(pf.Kernel(p["length_scale"][i]), NODES[i], matrices[i]) for i in range(2)]


def reference(p, layout):
    rows = np.repeat(p["x"][:7], 3), p["y"][COLUMNS.ravel()]
    points = np.transpose(rows if layout == "rows" else (p["x"], p["y"]))
    matrix = np.kron(features(factors_of(p), points), np.eye(10))
    precision = np.kron(np.eye(24), time_precision(5, p["ridge"], p["smoothing"]))
    weights = np.broadcast_to(p["weights"], (21, 2, 5))
    return PROBE.ravel() @ dense_solve(matrix, p["values"], weights, precision, p["mean"])


def solve(p, layout, start=None):
    if layout == "rows":
        where = pf.Rows((p["x"][:7], p["y"][:6]), COLUMNS)
        seen = pf.Observations(
            where, p["values"].reshape(7, 3, 2, 5), p["weights"].reshape(7, 3, 1, 1)
        )
    else:
        where = pf.Points(jax.numpy.stack([p["x"], p["y"]], -1))
        seen = pf.Observations(where, p["values"], p["weights"])
    prior = pf.SmoothPrior(p["ridge"], p["smoothing"], p["mean"])
    return pf.solve_cores(prior, factors_of(p), seen, start, tolerance=1e-6)


def probe(p, layout, start=None):
    return (PROBE * solve(p, layout, start).cores).sum()


def check(gradient, inputs, layout):
    random = np.random.default_rng(1)
    for name, value in inputs.items():
        direction = random.standard_normal(value.shape)
        ahead, behind = (
            reference(inputs | {name: value + h * direction}, layout) for h in (1e-6, -1e-6)
        )
        expected = (ahead - behind) / 2e-6
        assert (gradient[name] * direction).sum() == pytest.approx(expected, rel=2e-3), name


@pytest.mark.parametrize("layout", ["points", "rows"])
def test_cold_and_warm_gradients_match_finite_differences(layout):
    gradient = jax.jit(jax.grad(probe), static_argnums=1)
    check(jax.grad(probe)(INPUTS, layout), INPUTS, layout)
    for start in (solve(INPUTS, layout).latent, 3 * PROBE):
        check(gradient(INPUTS, layout, start), INPUTS, layout)


@pytest.mark.parametrize("layout", ["points", "rows"])
def test_gradients_hold_under_jit_and_vmap_and_trace_once(layout):
    traces = []

    def total(batch, starts):
        traces.append(None)
        return jax.vmap(lambda p, start: probe(p, layout, start))(batch, starts).sum()

    each = [INPUTS, jax.tree.map(lambda leaf: 0.8 * leaf, INPUTS)]
    gradient = jax.jit(jax.grad(total))
    for starts in (np.zeros((2, *SHAPE)), np.stack([PROBE, -PROBE])):
        batch = gradient(pf.stack(each), starts)
        for index, inputs in enumerate(each):
            check({name: leaf[index] for name, leaf in batch.items()}, inputs, layout)
    assert len(traces) == 1


def test_tiny_cotangents_and_gaps_leave_gradients_right():
    def loss(field, scale):
        seen = pf.on_grid(NODES, field)
        return (
            scale * (PROBE * pf.solve_cores(pf.SmoothPrior(), factors_of(INPUTS), seen).cores).sum()
        )

    field = np.where(RANDOM.random((7, 6, 2, 5)) < 0.5, np.nan, 1).astype("f4")
    plain, tiny = (np.float64(jax.grad(loss)(field, scale)) for scale in (1.0, 1e-24))
    assert not plain[np.isnan(field)].any()
    assert plain[~np.isnan(field)].all()
    np.testing.assert_allclose(tiny * 1e24, plain, atol=1e-3 * np.abs(plain).max())
