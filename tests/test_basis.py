import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import physftm_jax as pf
from helpers import features, grid_points, make_axes, relative

ORDERS = {"matern12": 0.5, "matern32": 1.5, "matern52": 2.5, "rbf": None}
X, Z = np.array([0, 0.13, 0.5, 0.77, 1]), np.array([0.05, 0.5, 0.9])


def bessel_kernel(family, lag, scale):
    if (order := ORDERS[family]) is None:
        return np.exp(-0.5 * (lag / scale) ** 2)
    a = np.maximum(np.sqrt(2 * order) * np.abs(lag) / scale, 1e-30)
    return 2 ** (1 - order) / special.gamma(order) * a**order * special.kv(order, a)


def by_images(family, boundary, scale, x=X):
    def summed(lag, period):
        return sum(bessel_kernel(family, lag + n * period, scale) for n in range(-80, 81))

    if boundary == "open":
        return bessel_kernel(family, x[:, None] - Z, scale)
    if boundary == "periodic":
        return summed(x[:, None] - Z, 1)
    return summed(x[:, None] - Z, 2) - summed(x[:, None] + Z, 2)


@pytest.mark.parametrize("boundary", ["open", "periodic", "zero"])
@pytest.mark.parametrize("family", ORDERS)
def test_kernel_is_the_sum_of_its_images(family, boundary):
    for scale in (0.01, 0.39, 0.41, 2.0):
        kernel, expected = pf.Kernel(scale, family, boundary), by_images(family, boundary, scale)
        np.testing.assert_allclose(kernel.exact(X, Z), expected, atol=1e-11)
        np.testing.assert_allclose(kernel(X, Z), expected, atol=3e-5)


@pytest.mark.parametrize("boundary", ["open", "periodic", "zero"])
@pytest.mark.parametrize("family", ["matern32", "rbf"])
def test_derivatives_match_differences_even_on_a_node(family, boundary):
    kernel, h = pf.Kernel(0.3, family, boundary), 1e-5
    below, at, above = (by_images(family, boundary, 0.3, X + s * h) for s in (-1, 0, 1))
    np.testing.assert_allclose(kernel(X, Z, 1), (above - below) / (2 * h), atol=1e-4)
    np.testing.assert_allclose(kernel(X, Z, 2), (above - 2 * at + below) / h**2, atol=1e-2)


def test_axes_map_to_the_unit_interval():
    np.testing.assert_allclose(pf.Axis("x", (0, 90, 180, 270), "periodic").unit, np.arange(4) / 4)
    np.testing.assert_allclose(pf.Axis("depth", (10, 4, 2)).unit, [1, 0.25, 0])
    with pytest.raises(pf.InputError, match="rise or fall"):
        pf.Axis("x", (0, 2, 1))


def test_factors_start_orthogonal_with_capped_ranks():
    axes = [pf.Axis("x", tuple(np.geomspace(1, 50, 12))), pf.Axis("y", tuple(range(7)), "zero")]
    factors = pf.init_factors(axes, (5, 48))
    assert [factor.rank for factor in factors] == [5, 5]
    for factor in factors:
        a = np.float64(factor.coefficients)
        np.testing.assert_allclose(a.T @ factor.gram() @ a, 1e-4 * np.eye(5), atol=1e-9)
    np.testing.assert_allclose(factors[1](jnp.array([0.0, 1.0])), 0, atol=1e-8)


class Brownian(pf.BaseKernel):
    variance: float

    def matrix(self, x, z, xp):
        return self.variance * xp.minimum(x[:, None], z)


def test_a_kernel_of_ones_own_gives_its_eigenfunctions_and_random_factors():
    kernel, nodes = Brownian(2.0), (np.arange(200) + 0.5) / 200
    factor, waves = pf.eigen_factor(kernel, nodes, 3), np.pi * (np.arange(3) + 0.5)
    np.testing.assert_allclose(abs(factor(X)), abs(2 * np.sin(np.c_[X] * waves) / waves), atol=1e-3)
    np.testing.assert_allclose(abs(factor(X, 1)), abs(2 * np.cos(np.c_[X] * waves)), atol=0.04)
    assert pf.eigen_factor(kernel, [0, 0.5, 1], 9).rank == 2

    (random,) = pf.init_factors(make_axes([6]), [2], norm=1, kernels=[kernel])
    a, nodes = np.float64(random.coefficients), np.linspace(0, 1, 6)
    np.testing.assert_allclose(a.T @ (2 * np.minimum.outer(nodes, nodes)) @ a, np.eye(2), atol=1e-4)
    with pytest.raises(pf.InputError, match="no covariance"):
        pf.eigen_factor(Brownian(-1.0), nodes, 3)
    with pytest.raises(pf.InputError, match="1 kernels for 2 axes"):
        pf.init_factors(make_axes([6, 6]), [2, 2], kernels=[kernel])


@pytest.mark.parametrize("sizes", [(9,), (7, 6), (5, 4, 6)])
def test_decoding_matches_the_feature_matrix(sizes):
    random, axes = np.random.default_rng(0), make_axes(sizes)
    factors = pf.init_factors(axes, (4, 3, 2)[: len(sizes)], norm=1)
    cores = random.standard_normal((*[f.rank for f in factors], 2, 5))
    flat = cores.reshape(-1, 10)
    on_grid = pf.decode(factors, cores, [axis.unit for axis in axes])
    assert on_grid.shape == (*sizes, 2, 5)
    assert relative(on_grid, features(factors, grid_points(axes)) @ flat) < 1e-5
    points = random.random((11, len(sizes)))
    assert (
        relative(pf.decode_points(factors, cores, points), features(factors, points) @ flat) < 1e-5
    )


def test_many_points_go_in_chunks_and_never_form_the_feature_matrix():
    random = np.random.default_rng(0)
    factors = pf.init_factors(make_axes((40, 40)), (40, 40), norm=1)
    cores, points = random.standard_normal((40, 40, 1, 30)), random.random((20_001, 2))
    compiled = pf.decode_points.lower(factors, cores, points).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.25 * 4 * len(points) * 40 * 40
    expected = features(factors, points[-2000:]) @ cores.reshape(-1, 30)
    assert relative(compiled(factors, cores, points)[-2000:], expected) < 1e-5


def test_samples_read_the_cores_at_their_own_times():
    random = np.random.default_rng(0)
    factors = pf.init_factors(make_axes((7, 6)), (4, 3), norm=1)
    frame_times, times = np.array([0, 0.5, 2, 3]), 3 * random.random(9)
    level, slope = random.standard_normal((2, 4, 3, 2, 1))
    points = random.random((9, 2))
    values = pf.observe(
        factors, pf.samples_at(points, times, frame_times), level + slope * frame_times
    )
    matrix = features(factors, points)
    expected = matrix @ level.reshape(12, 2) + times[:, None] * (matrix @ slope.reshape(12, 2))
    assert relative(values, expected) < 1e-5


def test_every_product_asks_for_full_precision():
    factors = pf.init_factors(make_axes((7, 6)), (4, 3))
    rows = pf.pack_rows([np.linspace(0, 1, n) for n in (7, 6)], np.ones((7, 6, 1, 3), "f4"))
    lowered = jax.jit(pf.solve_cores).lower(pf.SmoothPrior(), factors, rows).as_text()
    products = [line for line in lowered.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
