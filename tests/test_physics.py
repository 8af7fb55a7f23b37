import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import physftm_jax as pf
from helpers import make_axes, relative
from physftm_jax.api.physics import check_equation
from physftm_jax.basis.tucker import contract
from physftm_jax.datasets.simulators import AC2D, NS2D, SIMULATORS, Heat3D
from physftm_jax.physics.stencils import (
    decoded_residuals,
    directions_of,
    kernel_stencil,
    time_derivative,
)

N = 32
X, Y = np.meshgrid(*[2 * np.pi * np.arange(N) / N] * 2, indexing="ij")


def taylor_green(times, viscosity, scale):
    """u, v and ω [x, y, channel, time] of an exact solution whose wavenumber is `scale`."""
    fields = [np.sin(X) * np.cos(Y), -np.cos(X) * np.sin(Y), 2 * scale * np.sin(X) * np.sin(Y)]
    return np.stack(fields, -1)[..., None] * np.exp(-2 * viscosity * scale**2 * times)


def test_stepping_follows_a_taylor_green_vortex_to_any_times():
    times = np.array([0, 0.013, 0.4, 0.5])
    exact = np.moveaxis(taylor_green(times, 0.01, 2 * np.pi), (3, 2), (0, 1))
    assert (
        relative(
            pf.integrate(pf.NavierStokes(0.01), jnp.asarray(exact[0, 2:]), times, 0.005), exact
        )
        < 1e-5
    )


def test_advection_has_the_right_sign_and_size():
    # ψ = cos x + cos 2y gives −(u ω_x + v ω_y) = 6 sin x sin 2y.
    state = jnp.asarray((np.cos(X) + 4 * np.cos(2 * Y))[None])
    run = pf.integrate(pf.NavierStokes(0.0), state, np.array([0, 2e-3]), 1e-3, lengths=2 * np.pi)
    assert relative((run[1, 2] - run[0, 2]) / 2e-3, 6 * np.sin(X) * np.sin(2 * Y)) < 0.01


def test_a_forced_flow_from_rest_matches_its_closed_form():
    simulator = NS2D(size=16, frames=3, duration=2, equation=pf.NavierStokes(1e-2))
    run = simulator.evolve(np.zeros((32, 32)), simulator.times)
    decay = 1e-2 * 8 * np.pi**2
    expected = np.multiply.outer(-np.expm1(-decay * simulator.times) / decay, simulator.forcing)
    assert relative(run[:, 2], expected) < 1e-5
    assert simulator.forcing[1, 2] == pytest.approx(
        0.1 * (np.sin(3 * np.pi / 8) + np.cos(3 * np.pi / 8))
    )


def test_allen_cahn_matches_the_logistic_solution_to_fourth_order():
    start = np.linspace(-0.9, 0.9, N * N).reshape(1, N, N)
    exact = start / np.sqrt(start**2 + (1 - start**2) * np.exp(-2 * 1.5 * 2))
    steps, equation = np.array([0.5, 0.25, 0.125]), pf.AllenCahn(0.0, 1.5)
    runs = [pf.integrate(equation, start, np.array([0, 2.0]), h, dealias=False) for h in steps]
    errors = [relative(run[1], exact) for run in runs]
    assert np.polyfit(np.log(steps), np.log(errors), 1)[0] == pytest.approx(4, abs=0.5)


def test_a_viscous_flow_converges_to_fourth_order():
    state = jnp.asarray((np.cos(X) + 4 * np.cos(2 * Y) + np.sin(X + Y))[None])
    steps = np.array([0.1, 0.05, 0.005])
    *runs, fine = (
        pf.integrate(pf.NavierStokes(0.05), state, np.array([0, 1.0]), h, lengths=2 * np.pi)[1]
        for h in steps
    )
    assert np.log2(relative(runs[0], fine) / relative(runs[1], fine)) == pytest.approx(4, abs=0.5)


def test_heat3d_converges_on_a_sine_mode_to_second_order():
    errors, times = [], np.array([0, 1.7, 4])
    for size in (9, 17, 33):
        wave = np.sin(np.pi * np.linspace(0, 1, size))
        start = np.einsum("i,j,k->ijk", wave, wave, wave)
        exact = np.multiply.outer(np.exp(-0.03 * np.pi**2 * times), start)
        errors.append(relative(Heat3D(size=size, frames=2).evolve(start, times), exact))
    np.testing.assert_allclose(np.log2(np.divide(errors[:-1], errors[1:])), 2, atol=0.3)


@pytest.mark.parametrize("name", SIMULATORS)
def test_trajectories_depend_only_on_seed_and_index(name):
    simulator = dataclasses.replace(SIMULATORS[name], size=16, frames=5, duration=1.0)
    run = simulator.trajectory(3, seed=1)
    np.testing.assert_array_equal(simulator.trajectory(3, seed=1), run)
    assert relative(simulator.trajectory(4, seed=1), run) > 0.1
    assert relative(simulator.trajectory(3, seed=2), run) > 0.1
    assert relative(simulator.trajectory(3, 1, simulator.times[[2, 4]]), run[[2, 4]]) < 0.1


def test_starts_have_the_published_statistics():
    start = AC2D(size=64).start(np.random.default_rng(0))
    assert (start.mean(), start.std()) == pytest.approx((0, 0.3), abs=1e-9)
    k = np.arange(-16, 16)
    variance = 2 * 7**3 * (4 * np.pi**2 * np.add.outer(k**2, k**2) + 49) ** -2.5
    drawn = [NS2D(size=16).start(np.random.default_rng(i)).var() for i in range(400)]
    assert np.mean(drawn) == pytest.approx(variance.sum() - variance[16, 16], rel=0.08)
    cube = Heat3D(size=12).trajectory(0)[:, 0]
    assert not cube[:, [0, -1]].any() and not cube[..., [0, -1]].any()


def test_time_derivative_is_exact_for_parabolas_on_uneven_steps():
    times = np.array([0, 0.1, 0.4, 0.5, 1.2])
    np.testing.assert_allclose(
        time_derivative(3 * times**2 - times, times), 6 * times[1:-1] - 1, atol=1e-5
    )


def residuals_of(equation, field, times, length, order="xy", forcing=0.0):
    """The residuals of a periodic field [*space, channel, time], through factors that fit it."""
    axes = [pf.Axis(x, tuple(length * np.arange(N) / N), "periodic", direction=x) for x in order]
    factors = pf.init_factors(axes, (N, N), family="matern52", length_scale=0.2)
    waves = np.stack([f(k * X[:, 0]) for k in (0, 1, 2) for f in (np.cos, np.sin)], -1)
    stencils = [
        kernel_stencil(f, a, a.unit, 4e-4).times(np.linalg.solve(f.gram(), waves))
        for f, a in zip(factors, axes, strict=True)
    ]
    offset = np.full(field.shape[2], 0.3)
    cores = np.einsum("pi,qj,ijct->pqct", *[np.linalg.pinv(waves)] * 2, field - 0.3)

    def evaluate(terms):
        return sum(contract(tables, cores) for tables in terms).reshape(N * N, *cores.shape[2:])

    return decoded_residuals(
        equation, stencils, evaluate, offset, times, directions=directions_of(axes), forcing=forcing
    )


@pytest.mark.parametrize("order", ["xy", "yx"])
def test_navier_stokes_residuals_vanish_on_a_solution_in_either_axis_order(order):
    times = np.array([0, 0.05, 0.12, 0.2])
    field = taylor_green(times, 0.05, np.pi)
    field = field if order == "xy" else field.swapaxes(0, 1)
    right = residuals_of(pf.NavierStokes(0.05), field, times, 2.0, order)
    assert [np.abs(each).max() < 0.02 for each in right] == [True] * 3
    wrong = residuals_of(pf.NavierStokes(0.1), field, times, 2.0, order, forcing=0.5)[0]
    assert relative(wrong, 0.1 * np.pi**2 * field[:, :, 2, 1:-1] - 0.5) < 0.01


@pytest.mark.parametrize("names", ["V,U,vorticity", "u,v"])
def test_the_paper_s_loss_refuses_channels_that_are_swapped_or_too_few(names):
    check_equation(pf.NavierStokes(0.1), ["U", "V", "w"], make_axes([4, 4]), 3)
    with pytest.raises(pf.InputError, match="needs the channels u,v,vorticity"):
        check_equation(pf.NavierStokes(0.1), names.split(","), make_axes([4, 4]), 3)


def test_allen_cahn_and_heat_residuals_match_their_formulas():
    times = np.array([0, 0.1, 0.3])
    wave = (np.sin(X) * np.cos(2 * Y))[..., None, None]
    u = 0.2 + wave * (1 + times)
    diffusion = wave[..., 0] + 0.01 * 5 * (2 * np.pi) ** 2 * (u[..., 1] - 0.2)
    assert relative(residuals_of(pf.Heat(0.01), u, times, 1.0)[0], diffusion) < 2e-3
    expected = diffusion + 2 * (u[..., 1] ** 3 - u[..., 1])
    assert relative(residuals_of(pf.AllenCahn(0.01, 2.0), u, times, 1.0)[0], expected) < 2e-3
