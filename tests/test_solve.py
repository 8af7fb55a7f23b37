from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import physftm_jax as pf
from helpers import dense_solve, features, grid_points, make_axes, relative, time_precision

C, T, RIDGE, SMOOTHING = 2, 5, 0.05, 0.2
PRIOR = pf.SmoothPrior(RIDGE, SMOOTHING)


def problem(sizes=(7, 6), seed=0):
    random, axes = np.random.default_rng(seed), make_axes(sizes)
    factors = pf.init_factors(axes, (4, 3, 2)[: len(sizes)], norm=1, length_scale=0.3)
    return random, axes, factors, (*(f.rank for f in factors), C, T)


def operator(factors, points):
    return np.kron(features(factors, points), np.eye(C * T))


def precision(shape, smoothing=SMOOTHING):
    return np.kron(np.eye(np.prod(shape[:-1])), time_precision(T, RIDGE, smoothing))


def gaps(kind, random, sizes):
    sensors = (random.random(sizes) < 0.5)[..., None, None]
    frames = {"fixed": True, "dropped": np.arange(T) % 2 == 0}.get(kind)
    return ~sensors | ~np.asarray(random.random((*sizes, C, T)) < 0.6 if frames is None else frames)


@pytest.mark.parametrize("build", [pf.on_grid, pf.pack_rows])
@pytest.mark.parametrize(
    ("sizes", "kind"),
    [
        ((9,), "fixed"),
        ((7, 6), "fixed"),
        ((7, 6), "dropped"),
        ((7, 6), "clouds"),
        ((5, 4, 6), "dropped"),
    ],
)
def test_grid_masks_agree_with_a_dense_solve(build, sizes, kind):
    random, axes, factors, shape = problem(sizes)
    field = np.where(gaps(kind, random, sizes), np.nan, random.standard_normal((*sizes, C, T)))
    mean, smoothing = random.standard_normal(shape), random.random(T - 1)
    observations = build([axis.unit for axis in axes], field.astype("f4"))
    solution = pf.solve_cores(pf.SmoothPrior(RIDGE, smoothing, mean), factors, observations)
    matrix = operator(factors, grid_points(axes))
    expected = dense_solve(matrix, field, ~np.isnan(field), precision(shape, smoothing), mean)
    assert solution.converged
    assert relative(solution.cores, expected) < 5e-4


def test_sensor_weights_on_a_whole_grid_agree_with_a_dense_solve():
    random, axes, factors, shape = problem()
    field, weights = random.standard_normal((7, 6, C, T)), random.random((7, 6, 1, 1))
    gate = random.random((C, T))
    observations = pf.Observations(pf.Grid(tuple(a.unit for a in axes)), field, weights, gate)
    matrix = operator(factors, grid_points(axes))
    expected = dense_solve(matrix, field, weights * gate, precision(shape))
    assert relative(pf.solve_cores(PRIOR, factors, observations).cores, expected) < 5e-4


def scattered(random, count=20):
    values, weights = random.standard_normal((count, C, T)), 0.5 + random.random((count, C, T))
    return pf.Observations(pf.Points(random.random((count, 2))), values, weights)


def test_points_agree_with_a_dense_solve():
    random, _, factors, shape = problem()
    seen = scattered(random)
    matrix = operator(factors, seen.where.positions)
    expected = dense_solve(matrix, seen.values, seen.weights, precision(shape))
    assert relative(pf.solve_cores(PRIOR, factors, seen).cores, expected) < 5e-4


def test_samples_at_frame_times_agree_with_a_dense_solve():
    random, _, factors, shape = problem()
    points, frames, values = (
        random.random((40, 2)),
        random.integers(0, T, 40),
        random.random((40, C)),
    )
    where = pf.samples_at(points, frames.astype(float), np.arange(float(T)))
    matrix = operator(factors, points).reshape(40, C, T, -1)[np.arange(40), :, frames]
    expected = dense_solve(matrix.reshape(40 * C, -1), values, np.ones(40 * C), precision(shape))
    assert (
        relative(pf.solve_cores(PRIOR, factors, pf.Observations(where, values)).cores, expected)
        < 5e-4
    )


@pytest.mark.parametrize("count", [4, 30], ids=["sensor_space", "core_space"])
def test_a_square_root_prior_agrees_with_kriging(count):
    random, _, factors, shape = problem()
    roots = tuple(np.eye(n) + 0.2 * random.standard_normal((n, n)) for n in shape)
    seen, mean = scattered(random, count), random.standard_normal(shape)
    root = np.kron(np.kron(roots[0], roots[1]), np.kron(roots[2], roots[3]))
    matrix, covariance = operator(factors, seen.where.positions), root @ root.T
    gram = matrix @ covariance @ matrix.T + np.diag(1 / seen.weights.ravel())
    gain = covariance @ matrix.T @ np.linalg.inv(gram)
    expected = mean.ravel() + gain @ (seen.values.ravel() - matrix @ mean.ravel())
    solution = pf.solve_cores(pf.KroneckerPrior(roots, mean), factors, seen)
    assert solution.converged
    assert relative(solution.cores, expected) < 5e-4


class Bent(NamedTuple):
    bend: jax.Array

    def origin(self):
        return {"z": jnp.zeros((4, 3, C, T))}

    def cores(self, latent):
        return latent["z"] + self.bend * jnp.tanh(latent["z"])


def test_gauss_newton_reaches_a_nonlinear_minimum_and_its_gradient():
    random, _, factors, _ = problem()
    seen = scattered(random)
    matrix, root = operator(factors, seen.where.positions), np.sqrt(seen.weights).ravel()

    def reference(bend):
        def cores(z):
            return z + bend * np.tanh(z)

        def errors(z):
            return np.concatenate([z, root * (matrix @ cores(z) - seen.values.ravel())])

        fit = optimize.least_squares(
            errors, np.zeros(120), jac="3-point", ftol=1e-15, xtol=1e-15, gtol=1e-15
        )
        return cores(fit.x)

    def solve(bend):
        return pf.solve_cores(Bent(bend), factors, seen, steps=20).cores

    cores, slope = jax.jvp(solve, (0.3,), (1.0,))
    assert relative(cores, reference(0.3)) < 1e-3
    assert relative(slope, (reference(0.31) - reference(0.29)) / 0.02) < 5e-3
    assert not pf.solve_cores(Bent(0.3), factors, seen, steps=1).converged


def test_a_few_iterations_are_textbook_cg_and_report_their_true_residual():
    random, _, factors, shape = problem()
    seen = scattered(random)
    matrix, weights = operator(factors, seen.where.positions), seen.weights.ravel()
    normal = matrix.T @ (weights[:, None] * matrix) + precision(shape)
    rhs, start = matrix.T @ (weights * seen.values.ravel()), np.full(shape, 0.5)
    # CG's iterate is the Galerkin solution in the Krylov space of the first residual.
    first = rhs - normal @ start.ravel()
    basis = np.linalg.qr(
        np.transpose([np.linalg.matrix_power(normal, k) @ first for k in range(3)])
    ).Q
    expected = start.ravel() + basis @ np.linalg.solve(basis.T @ normal @ basis, basis.T @ first)
    solution = pf.solve_cores(PRIOR, factors, seen, start, max_iterations=3)
    assert relative(solution.cores, expected) < 1e-4
    assert solution.residual == pytest.approx(relative(normal @ expected, rhs), rel=1e-3)
    assert not solution.converged


def test_an_exact_preconditioner_solves_in_one_iteration():
    random, _, factors, shape = problem()
    seen = scattered(random)
    matrix = operator(factors, seen.where.positions)
    inverse = np.linalg.inv(matrix.T @ (seen.weights.reshape(-1, 1) * matrix) + precision(shape))
    apply = jax.tree_util.Partial(lambda m, z: (m @ z.ravel()).reshape(z.shape), inverse)
    assert (
        pf.solve_cores(PRIOR, factors, seen, max_iterations=1, precondition=apply).residual < 1e-4
    )


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_any_scale_of_values_solves(scale):
    random, _, factors, _ = problem()
    seen = scattered(random)
    scaled = pf.solve_cores(PRIOR, factors, seen._replace(values=scale * seen.values))
    assert scaled.converged
    assert (
        relative(np.float64(scaled.cores) / scale, pf.solve_cores(PRIOR, factors, seen).cores)
        < 1e-3
    )


def test_nan_is_never_silent_and_zero_data_give_zero():
    random, _, factors, _ = problem()
    seen = scattered(random)
    empty = pf.solve_cores(PRIOR, factors, seen._replace(values=0 * seen.values))
    assert empty.converged
    assert not np.any(empty.cores)
    seen.values[0, 0, 0] = np.nan
    failed = pf.solve_cores(PRIOR, factors, seen)
    assert not failed.converged
    assert np.isnan(failed.cores).all()


@pytest.mark.parametrize("chunk", [None, 2, 3])
def test_a_batch_equals_its_trajectories(chunk):
    random, _, factors, _ = problem()
    each = [scattered(random) for _ in range(3)]
    batch = pf.solve_batch(PRIOR, factors, pf.stack(each), chunk=chunk)
    for cores, seen in zip(batch.cores, each, strict=True):
        assert relative(cores, pf.solve_cores(PRIOR, factors, seen).cores) < 5e-4


def test_mixed_precision_is_promoted_under_x64():
    random, _, factors, shape = problem()
    seen = scattered(random)
    expected = dense_solve(
        operator(factors, seen.where.positions), seen.values, seen.weights, precision(shape)
    )
    with jax.enable_x64(True):
        assert (
            relative(pf.solve_cores(PRIOR, factors, seen, tolerance=1e-12).cores, expected) < 1e-6
        )
        single = jax.tree.map(np.float32, seen)
        assert pf.solve_cores(pf.SmoothPrior(mean=np.ones(shape)), factors, single).converged
        roots = tuple(np.eye(n, dtype="f4") for n in shape)
        assert pf.solve_cores(pf.KroneckerPrior(roots), factors, seen).cores.dtype == np.float64
