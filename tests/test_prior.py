"""The learned prior's numerics, against dense float64 answers built from finite differences."""

import dataclasses

import jax
import numpy as np
import pytest

import physftm_jax as pf
from helpers import grid_points, relative
from physftm_jax.inference import holdouts
from physftm_jax.inference.learned import Maps
from physftm_jax.inference.model import Channel
from physftm_jax.inference.placement import place_sensors
from physftm_jax.inference.posterior import Deviation
from physftm_jax.inference.spread import Spread
from physftm_jax.solve.covariance import Covariance
from physftm_jax.solve.neighbours import earlier_neighbours
from physftm_jax.training.patterns import fit_history

AXES = (pf.Axis("y", tuple(np.linspace(0, 1, 7) ** 1.3)), pf.Axis("x", tuple(range(8)), "periodic"))
TIMES = np.array([0, 1, 2, 3.5, 4, 6])


def make_model():
    random = np.random.default_rng(0)
    covariance = Covariance(
        lengths=np.array([[0.15, 0.1], [0.5, 0.4], [0.6, 0.3]]),
        links=random.normal(size=(2, 2, 3, 2)) * [[[[0.1]]], [[[0.4]]]],
        tilts=np.array([[0.5], [-0.3]]),
        weights=np.array([0.7]),
        paces=np.array([[1.0, 2.0], [4.0, 3.0], [2.0, 9.0]]),
        smooth=np.array([0.3, 0.9, 0.6]),
        noise=np.array([0.01, 0.02]),
        boundaries=("open", "periodic"),
    )
    mean, features, patterns = (
        random.normal(size=(7, 8, *shape)).astype("f4") / 2 for shape in ((2,), (1,), (2, 3))
    )
    return pf.LearnedModel(
        axes=AXES,
        channels=(Channel("a", "", 0, 1), Channel("b", "", 0, 1)),
        frame_times=np.zeros(1),
        covariance=jax.tree.map(np.float32, covariance),
        maps=Maps(mean, features, (patterns,)),
        time_step=1.0,
    )


MODEL = make_model()
GRID = pf.GridPrior(MODEL, [axis.unit for axis in AXES])


def dense_terms():
    """Each term's covariance over flat [*space, channel]."""
    points, known, step = grid_points(AXES), jax.tree.map(np.float64, MODEL.covariance), 1e-4

    def kernel(left, right, lengths):
        lag = left[:, None] - right
        lag[..., 1] = np.sin(np.pi * lag[..., 1]) / np.pi
        return np.exp(-0.5 * ((lag / lengths) ** 2).sum(-1))

    terms = []
    for lengths, links, tilt in zip(known.lengths, known.links, known.tilts, strict=False):
        stencils = [[(1, 0)]] + [
            [(sign * length / (2 * step), sign * step * unit) for sign in (1, -1)]
            for length, unit in zip(lengths, np.eye(2), strict=True)
        ]
        blocks = [
            [
                sum(
                    a * b * kernel(points + s, points + t, lengths)
                    for a, s in one
                    for b, t in other
                )
                for other in stencils
            ]
            for one in stencils
        ]
        size = np.exp(MODEL.maps.features.reshape(-1, 1) @ tilt)
        terms.append(np.einsum("abij,caf,dbf,i,j->icjd", blocks, links, links, size, size))
    patterns = np.float64(MODEL.maps.patterns[0]).reshape(-1, 2, 3) * known.weights
    taper = kernel(points, points, known.lengths[2])
    terms.append(np.einsum("ick,jdk,ij->icjd", patterns, patterns, taper))
    return np.reshape(terms, (3, 112, 112))


def dense_posterior(field, times):
    """The mean and variance [*space, channel, time] at `times`, which start with `TIMES`."""
    lag, known = np.abs(times[:, None] - times), MODEL.covariance
    matrix = sum(
        np.kron(space, share / (1 + (lag / smooth) ** 2) + (1 - share) * np.exp(-lag / rough))
        for space, (smooth, rough), share in zip(
            dense_terms(), known.paces, known.smooth, strict=True
        )
    )
    padded = np.pad(field, [(0, 0)] * 3 + [(0, len(times) - len(TIMES))], constant_values=np.nan)
    values, seen = (padded - MODEL.maps.mean[..., None]).ravel(), ~np.isnan(padded).ravel()
    noise = np.broadcast_to(known.noise[:, None], padded.shape).ravel()[seen]
    gain = np.linalg.solve(matrix[np.ix_(seen, seen)] + np.diag(noise), matrix[seen]).T
    variance = matrix.diagonal() - (gain * matrix[:, seen]).sum(1)
    mean = (gain @ values[seen]).reshape(padded.shape) + MODEL.maps.mean[..., None]
    return mean, variance.reshape(padded.shape)


def gappy_field(fixed):
    random = np.random.default_rng(1)
    shape = (7, 8, 2, 1 if fixed else len(TIMES))
    field = np.where(random.random(shape) < 0.3, random.normal(size=(7, 8, 2, len(TIMES))), np.nan)
    field[..., 2] = np.nan
    return field.astype("f4")


def test_the_covariance_and_the_prior_agree_with_finite_differences():
    expected = dense_terms()
    assert relative(GRID.covariance.in_space(GRID.sites), expected) < 1e-5
    assert relative(GRID.variances, np.einsum("tii->ti", expected)) < 1e-5
    roots = jax.jacobian(lambda z: GRID.prior.cores(z).ravel())(GRID.prior.origin())
    for root, term in zip(roots, expected, strict=True):
        assert relative(root.reshape(112, -1) @ root.reshape(112, -1).T, term) < 1e-4


@pytest.mark.parametrize("fixed", [True, False])
def test_the_posterior_matches_a_dense_one(fixed):
    field, times = gappy_field(fixed), np.append(TIMES, [0.4, 8.0])
    mean, variance = dense_posterior(field, times)
    posterior = pf.condition(GRID, field, TIMES, tolerance=1e-5)
    assert relative(posterior(times), mean) < 2e-3

    seen = ~np.isnan(field[..., TIMES != 2])
    spread = Spread(GRID, seen.reshape(56, 2, -1), posterior.times, False)
    ratios = spread(times, np.arange(56)).ravel() / np.sqrt(variance).ravel()
    assert 0.95 < np.median(ratios) < 1.25
    assert np.corrcoef(ratios * np.sqrt(variance).ravel(), np.sqrt(variance).ravel())[0, 1] > 0.9

    random = np.random.default_rng(2)
    draws = np.array([Deviation.on_grid(posterior, seen, times, random)(times) for _ in range(30)])
    assert np.mean(draws**2 / variance) == pytest.approx(1, abs=0.08)


def test_placement_makes_the_greedy_choices_of_a_dense_search():
    matrix, noise = dense_terms().sum(0), np.tile(MODEL.covariance.noise, 56)
    domain, allowed, existing = np.arange(56) != 3, np.arange(56) % 3 > 0, np.arange(56) % 20 == 1

    def left(nodes):
        sites = (2 * np.array(nodes)[:, None] + [0, 1]).ravel()
        own = matrix[np.ix_(sites, sites)] + np.diag(noise[sites])
        variance = matrix.diagonal() - (matrix[sites] * np.linalg.solve(own, matrix[sites])).sum(0)
        return variance[domain.repeat(2)].sum() / matrix.diagonal()[domain.repeat(2)].sum()

    chosen = list(np.flatnonzero(existing))
    nodes, shares = place_sensors(GRID, 6, *(m.reshape(7, 8) for m in (domain, allowed, existing)))
    for node, share in zip(nodes, shares, strict=True):
        chosen.append(
            min(np.setdiff1d(np.flatnonzero(allowed), chosen), key=lambda n: left([*chosen, n]))
        )
        assert (node, share) == (chosen[-1], pytest.approx(left(chosen), rel=1e-3))


def test_capped_ranks_count_what_they_cut_as_noise():
    capped = dataclasses.replace(MODEL, settings=pf.PriorSettings(ranks=(2, 3)))
    grid = pf.GridPrior(capped, GRID.coordinates)
    assert {term.shape()[:2] for term in grid.prior.terms} == {(2, 3)}
    assert (grid.covariance.noise > 2 * MODEL.covariance.noise).all()


def test_earlier_neighbours_are_earlier_and_wrap_around():
    points = np.random.default_rng(0).random((300, 2))
    order = np.random.default_rng(1).permutation(300)
    found = earlier_neighbours(points[np.argsort(order)], order, 8, np.array([1.0, 0.0]))[order]
    found = np.where(found < 0, -1, np.argsort(order)[found])
    assert (found < np.arange(300)[:, None]).all()
    lag = np.abs(points[:, None] - points)
    distance = np.hypot(np.minimum(lag[..., 0], 1 - lag[..., 0]), lag[..., 1])
    closest = np.where(np.tri(300, k=-1), distance, np.inf).argmin(1)
    np.testing.assert_array_equal(found[1:, 0], closest[1:])


def test_clouds_are_voids_and_the_space_between_sensors_is_not():
    seen = np.ones((40, 40, 1, 6), bool)
    for frame in range(6):
        seen[5 * frame : 5 * frame + 12, 10:30, :, frame] = False
    np.testing.assert_array_equal(holdouts.voids(seen, np.ones((40, 40), bool)), ~seen)
    hidden = holdouts.clouds(seen, ~seen, np.random.default_rng(0))
    assert holdouts.support(hidden).sum() == 2
    assert not (hidden & ~seen).any()
    scattered = np.random.default_rng(0).random((60, 60, 1, 1)) < 0.1
    assert holdouts.voids(scattered, np.ones((60, 60), bool)).mean() < 0.1


def test_history_is_trusted_only_when_runs_share_their_course():
    random, times = np.random.default_rng(0), np.arange(20.0)
    steady = np.exp(-np.abs(times[:, None] - times) / 3)

    def weight(root):
        runs = [random.normal(size=(6, root.shape[1])) @ root.T for _ in range(6)]
        return fit_history([each.T @ each / 6 for each in runs], steady)[1]

    assert weight(np.exp(-np.outer(times, [0.1, 0.5]))) > 0.999
    assert weight(np.linalg.cholesky(steady)) <= 0.5
