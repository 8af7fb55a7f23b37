"""Reconstruction with an equation, against analytic solutions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import physftm_jax as pf
from helpers import QUICK_PRIOR, rmse
from physftm_jax.assimilation.spectrum import Network, ladder, noise_bound
from physftm_jax.cli.main import main
from physftm_jax.physics.boxes import make_box
from physftm_jax.physics.stepping import Flow, Progress, advance


class Burgers(pf.Equation):
    viscosity: float

    def diffusivities(self):
        return [self.viscosity]

    def source(self, fields):
        (u,) = fields
        return [-u.value * u.d(0)]


class Explosion(pf.Equation):
    rate: float

    def source(self, fields):
        return [self.rate * fields[0].value ** 2]


class Unlisted(Explosion):
    def source(self, fields):
        return self.rate * fields[0].value


class Notes(pf.Reporter):
    text = ""

    def note(self, text):
        self.text += text + "\n"


def axis(name, values):
    return xr.DataArray(values, {name: values}, name)


def sensors(field, ratio, seed=0):
    frame = field.isel(time=0, drop=True)
    return frame.copy(data=np.random.default_rng(seed).random(frame.shape) < ratio)


def cooling(times, y=None):
    """Sine modes on a plate of 2 km by 1.2 km, at a diffusivity of 0.3 m²/s."""
    y = axis("y", np.linspace(1200, 0, 20) if y is None else y)
    x, random, field = axis("x", np.linspace(0, 2000, 28)), np.random.default_rng(1), 0
    seconds = axis("time", np.datetime64("2024-03-01", "ns") + times * np.timedelta64(1, "s"))
    for m, n in np.ndindex(14, 9):
        k, q = np.pi * (m + 1) / 2000, np.pi * (n + 1) / 1200
        size = random.normal() / (1 + (k * k + q * q) * 150**2)
        fading = seconds.copy(data=np.exp(-0.3 * (k * k + q * q) * times))
        field = field + size * fading * np.sin(q * y) * np.sin(k * x)
    return field.astype("f4").rename("u")


TIMES = np.delete(np.arange(40) * 500, [5, 6, 20])
PLATE = cooling(TIMES)
PROBES = sensors(PLATE, 0.2)
OPTIONS = {"zero_boundary": "x,y", **QUICK_PRIOR}
HEAT = {"equation": "heat", "coefficients": {"diffusivity": 0.3}, **OPTIONS}


@pytest.fixture(scope="module")
def plain():
    return pf.reconstruct(PLATE.where(PROBES), uncertainty=False, **OPTIONS).u


def test_an_estimated_diffusivity_gives_the_field_at_any_place_and_time(plain):
    notes = Notes()
    rebuilt = pf.reconstruct(
        PLATE.where(PROBES), equation="heat", uncertainty=False, reporter=notes, **OPTIONS
    )
    assert rebuilt.attrs["coefficient_diffusivity"] == pytest.approx(0.3, rel=0.05)
    assert "Estimated diffusivity=" in notes.text
    assert "heat helps" in notes.text
    assert rmse(rebuilt.u, PLATE) < rmse(plain, PLATE) / 4

    other = cooling(np.array([25_000, 2750, -500]), np.linspace(10, 1100, 7))
    there = pf.reconstruct(PLATE.where(PROBES), grid=other, **HEAT)
    assert rmse(there.u[:2], other[:2]) < rmse(plain, PLATE) / 4
    assert np.isfinite(there.u_std).all()


@pytest.mark.slow
def test_probes_off_the_grid_follow_the_equation(plain):
    between = cooling(TIMES, np.linspace(1170, 30, 20))
    probes = between.where(PROBES.values).to_dataframe().dropna()
    rebuilt = pf.reconstruct(probes, grid=PLATE, uncertainty=False, **HEAT)
    assert rmse(rebuilt.u, PLATE) < rmse(plain, PLATE) / 4


def test_noise_is_found_and_the_error_bars_and_samples_hold_the_truth():
    noise = 0.05 * PLATE.std().item() * np.random.default_rng(2).standard_normal(PLATE.shape, "f4")
    noisy = (PLATE + noise).where(PROBES)
    rebuilt = pf.reconstruct(noisy, samples=2, **HEAT)
    assert rmse(rebuilt.u, PLATE) < rmse(pf.reconstruct(noisy, **OPTIONS).u, PLATE) / 1.3
    inner = {"x": slice(1, -1), "y": slice(1, -1)}
    assert 0.88 < (abs(rebuilt.u - PLATE) < 1.96 * rebuilt.u_std)[inner].mean() < 0.995
    assert rmse(rebuilt.u_samples, rebuilt.u) == pytest.approx(rmse(rebuilt.u_std, 0), rel=0.01)


def test_a_wrong_coefficient_does_no_harm_and_is_reported(plain):
    notes, wrong = Notes(), HEAT | {"coefficients": {"diffusivity": 6.0}}
    rebuilt = pf.reconstruct(PLATE.where(PROBES), reporter=notes, **wrong)
    assert rmse(rebuilt.u, PLATE) < 1.1 * rmse(plain, PLATE)
    assert rebuilt.attrs["equation_weight"] < 0.9
    assert "weakened" in notes.text


@pytest.mark.slow
def test_a_forecast_with_a_wrong_coefficient_keeps_honest_error_bars():
    later = cooling(np.array([25_000, 40_000, 10**6]))
    wrong = HEAT | {"coefficients": {"diffusivity": 0.4}}
    rebuilt = pf.reconstruct(PLATE.where(PROBES), grid=later, **wrong)
    assert (abs(rebuilt.u - later) < 1.96 * rebuilt.u_std)[:2, 1:-1, 1:-1].mean() > 0.85


@pytest.mark.slow
def test_a_model_carries_its_equation_to_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PLATE.where(PROBES).to_netcdf("probes.nc")
    PLATE.copy(data=PLATE.values[:, ::-1, ::-1]).where(PROBES).to_netcdf("earlier.nc")
    flags = "--zero_boundary=x,y --epochs=1 --patterns=0 --equation=heat"
    assert not main(
        f"train --data=earlier.nc {flags} --coefficients=diffusivity=0.3 --out=m".split()
    )
    for name, extra in (("with", []), ("without", ["--equation=none"])):
        assert not main(
            ["reconstruct", "--data=probes.nc", "--model=m", f"--out={name}.nc", *extra]
        )
    guided, unguided = (xr.load_dataset(f"{name}.nc") for name in ("with", "without"))
    assert (guided.attrs["equation"], guided.attrs["coefficient_diffusivity"]) == ("heat", 0.3)
    assert "equation" not in unguided.attrs
    assert rmse(guided.u, PLATE) < rmse(unguided.u, PLATE) / 4
    scores = [pf.validate("probes.nc", "m", equation=each).rmse[0] for each in (None, "none")]
    assert scores[0] < scores[1] / 2


@pytest.mark.slow
def test_a_model_of_exact_fields_adapts_to_a_noisy_record():
    model = pf.train(PLATE.where(PROBES), patterns=0, noise=1e-9, **OPTIONS)
    noisy = PLATE + 0.1 * np.random.default_rng(2).standard_normal(PLATE.shape, "f4")
    assert pf.reconstruct(noisy.where(PROBES), model).u_std.noise_std == pytest.approx(0.1, rel=0.3)


def shock(times):
    """The Cole–Hopf solution of Burgers' equation at a viscosity of 0.1."""
    x, fading = axis("x", np.arange(64) / 64 * 2 * np.pi), 0.95 * np.exp(-0.4 * axis("time", times))
    return (0.4 * fading * np.sin(2 * x) / (1 + fading * np.cos(2 * x))).rename("u")


SHOCK = shock(np.linspace(0, 3, 16))
GAUGES = np.isin(np.arange(64), np.random.default_rng(0).permutation(64)[:24])


@pytest.mark.slow
def test_a_users_own_equation_runs_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    SHOCK.where(GAUGES).to_netcdf("gauges.nc")
    own = "--equation=test_equations:Burgers"
    SHOCK.roll(x=7).where(GAUGES).to_netcdf("earlier.nc")
    flags = f"--periodic=x --epochs=1 {own} --coefficients=viscosity=0.1"
    assert not main(f"train --data=earlier.nc {flags} --out=m".split())
    command = "reconstruct --data=gauges.nc --model=m --nouncertainty --overwrite --out=u.nc"
    assert main(command.split()) == 1
    assert "may not import code" in capsys.readouterr().err
    errors = []
    for flag in ("--equation=none", own):
        assert not main([*command.split(), flag])
        errors.append(rmse(xr.load_dataset("u.nc").u, SHOCK))
    assert errors[1] < errors[0] / 3
    assert xr.load_dataset("u.nc").coefficient_viscosity == 0.1


def test_an_equation_that_blows_up_is_left_out():
    notes, options = Notes(), {"periodic": "x", "uncertainty": False, **QUICK_PRIOR}
    rebuilt = pf.reconstruct(SHOCK.where(GAUGES), equation=Explosion(50), reporter=notes, **options)
    assert "blew up" in notes.text
    assert rebuilt.attrs["equation_weight"] == 0
    xr.testing.assert_allclose(rebuilt.u, pf.reconstruct(SHOCK.where(GAUGES), **options).u)


@pytest.mark.slow
def test_a_changing_velocity_and_forcing_carry_a_tracer_through_open_ends():
    time, x = axis("time", np.linspace(0, 1.2, 7)), axis("x", np.linspace(0, 5, 80))
    random, moved = np.random.default_rng(0), time + 0.1 * time**2
    waves = (np.sin(k * (x - moved) + 7 * random.random()) for k in random.uniform(1, 12, 12))
    truth = (290 + sum(waves) + 0.1 * time**2).transpose("time", "x")
    data = xr.Dataset({"c": truth.where(sensors(truth, 0.2)), "U": 1 + 0.2 * time, "f": 0.2 * time})
    options = {"uncertainty": False, **QUICK_PRIOR}
    physics = {"velocity": "U", "forcing": "f", "coefficients": {"diffusivity": 0}}
    rebuilt = pf.reconstruct(data, equation="advection_diffusion", **physics, **options)
    assert rmse(rebuilt.c, truth) < rmse(pf.reconstruct(data.c, **options).c, truth) / 2


def vortices(size):
    """A sum of Taylor–Green waves of one length, carried by a mean flow, at a viscosity of 0.01."""
    time = axis("time", np.linspace(0, 2, 12))
    y, x = (axis(name, np.arange(n) / n * 2 * np.pi) for name, n in zip("yx", size, strict=True))
    u, v, random = 0.3, -0.2, np.random.default_rng(0)
    for k, q in ((1, 2), (2, -1), (2, 1), (1, -2)):
        wave = np.cos(q * (y + 0.2 * time) + k * (x - 0.3 * time) + 7 * random.random())
        wave = 0.1 * wave * np.exp(-0.05 * time)
        u, v = u + q * wave, v - k * wave
    return xr.Dataset({"v": v, "u": u}).transpose("time", "y", "x")


@pytest.mark.slow
def test_a_flow_is_rebuilt_from_its_velocity_alone():
    truth, options = vortices((20, 24)), {"periodic": "x,y", "uncertainty": False, **QUICK_PRIOR}
    gappy = truth.where(sensors(truth.u, 0.06))

    def error(**physics):
        rebuilt = pf.reconstruct(gappy, **options, **physics)
        weight = rebuilt.attrs.get("equation_weight")
        return rmse(rebuilt.to_dataarray(), truth.to_dataarray()), weight

    unlinked, _ = error(links="none")
    assert error(equation=pf.NavierStokes(0.01))[0] < unlinked / 10
    solenoidal, weight = error(equation="incompressible", links="none")
    assert solenoidal < unlinked / 1.3
    assert weight > 0.99

    spreading = gappy.assign(u=gappy.v, v=-gappy.u)
    rebuilt = pf.reconstruct(spreading, equation="incompressible", links="none", **options)
    assert rebuilt.equation_weight < 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"equation": "wave"}, "is unknown; use one of"),
        ({"equation": "nowhere:Wave"}, "cannot be imported"),
        ({"equation": "math:pi"}, "is no equation"),
        ({"equation": "heat", "coefficients": {"rate": 1}}, "has no coefficient rate"),
        ({"equation": "heat", "coefficients": {"diffusivity": -1}}, "negative diffusivity"),
        ({"equation": "heat", "coefficients": {"diffusivity": np.nan}}, "finite number"),
        ({"equation": "heat", "velocity": [PLATE, PLATE]}, "takes no velocity"),
        ({"equation": "advection_diffusion", "velocity": [PLATE]}, "give all 2"),
        ({"equation": Unlisted(1.0)}, "must each return a list"),
        ({"equation": "heat", "forcing": PLATE[0].where(PROBES)}, "gaps inside the domain"),
        ({"equation": "incompressible"}, "needs the channels u,v"),
        ({"coefficients": {"rate": 1}}, "add --equation"),
    ],
)
def test_bad_physics_is_refused(arguments, message):
    with pytest.raises(pf.InputError, match=message):
        pf.reconstruct(PLATE.where(PROBES), variables="u", **arguments, **OPTIONS)


def test_a_first_state_has_the_given_spectrum_and_size():
    axes, times = [pf.Axis("x", tuple(SHOCK.x.values), "periodic")], [0, 1]
    prior = pf.equation_prior(pf.Heat(1.0), axes, times, spectrum=lambda k: jnp.exp(-k), std=3)
    variances = np.float64(prior.spread.state[0]) ** 2
    expected = np.exp(-abs(prior.factors[0].waves) / (2 * np.pi))
    np.testing.assert_allclose(variances, variances.max() * expected, rtol=1e-4)
    assert prior.factors[0](np.array([0.3]), 0, np) ** 2 @ variances == pytest.approx(9, rel=1e-4)
    with pytest.raises(pf.InputError, match="either a length_scale or a spectrum"):
        pf.equation_prior(pf.Heat(1.0), axes, times)


@pytest.mark.slow
def test_gradients_match_finite_differences():
    axes = [pf.Axis("x", tuple(SHOCK.x.values), "periodic")]
    with jax.enable_x64():
        values = jnp.asarray(SHOCK.transpose("x", "time").values[::5, None])

        @jax.jit
        @partial(jax.value_and_grad, argnums=(0, 1))
        def answer(viscosity, gain):
            prior = pf.equation_prior(
                Burgers(viscosity), axes, SHOCK.time, length_scale=0.5, std=0.4, modes=32
            )
            seen = pf.Observations(
                pf.Points(jnp.arange(0, 64, 5)[:, None] / 64), gain * values, 1e3
            )
            solution = pf.solve_cores(prior, prior.factors, seen, steps=30, tolerance=1e-9)
            return pf.decode_points(prior.factors, solution.cores, jnp.array([[0.2]]))[0, 0, 7]

        (value, slopes), step = answer(*np.array([0.1, 1.0])), 1e-5
        assert value == pytest.approx(np.interp(0.4 * np.pi, SHOCK.x, SHOCK[7]), abs=0.02)
        for slope, (a, b) in zip(slopes, step * np.eye(2), strict=True):
            change = answer(0.1 + a, 1 + b)[0] - answer(0.1 - a, 1 - b)[0]
            assert float(slope) == pytest.approx(float(change) / (2 * step), rel=1e-4)


def test_steps_follow_the_state_up_to_a_singularity_and_report_it():
    box = make_box([pf.Axis("x", tuple(range(8)), "periodic")], 8)
    start = Progress(box.to_modes(jnp.ones(box.shape))[None], jnp.zeros(()), jnp.asarray(jnp.inf))
    near, past = (advance(Flow(Explosion(1.0), box), start, stop).state[0] for stop in (0.99, 1.5))
    np.testing.assert_allclose(box.to_grid(near), 100, rtol=1e-3)
    assert np.isnan(past).all()


def test_the_spectrum_and_the_noise_of_a_known_field_are_found():
    random, times = np.random.default_rng(0), np.sort(np.random.default_rng(1).random(30))
    points, waves = random.random((1500, 2)), random.normal(size=(2, 500)) / 0.05
    phases = (points @ waves)[..., None] + 7 * random.random((500, 1)) + times
    series = np.cos(phases).sum(1) / 250**0.5 + 0.03 * random.standard_normal((1500, 30))
    assert noise_bound(series, times) == pytest.approx(0.03**2, rel=0.1)
    found = Network(points, np.zeros(2), ladder(0.01, 1)).fit(series[:, :1], 0.3, fixed=False)
    assert found.noise == pytest.approx(0.03**2, rel=0.3)
    slope = (found.weights / found.lengths**2).sum()
    assert slope == pytest.approx(1 / 0.05**2, rel=0.3)
