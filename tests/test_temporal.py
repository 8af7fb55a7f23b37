import jax
import numpy as np
import pytest
from scipy.interpolate import CubicHermiteSpline

import physftm_jax as pf
from physftm_jax.inference.windows import plan_windows
from physftm_jax.temporal.ode_rnn import CorrectedHermite
from physftm_jax.training import temporal

RANDOM = np.random.default_rng(0)
TIMES, ANCHORS = np.array([0, 0.1, 0.45, 0.5, 1]), RANDOM.standard_normal((3, 2, 5))
QUERIES = np.linspace(-0.2, 1.2, 29)


def test_hermite_matches_scipy_and_holds_outside():
    before, after = np.maximum(np.arange(5) - 1, 0), np.minimum(np.arange(5) + 1, 4)
    tangents = (ANCHORS[..., after] - ANCHORS[..., before]) / (TIMES[after] - TIMES[before])
    expected = CubicHermiteSpline(TIMES, ANCHORS, tangents, axis=-1)(QUERIES.clip(0, 1))
    np.testing.assert_allclose(pf.hermite(TIMES, ANCHORS, QUERIES), expected, atol=1e-5)
    slope = jax.jacobian(lambda t: pf.hermite(TIMES, ANCHORS, t[None])[..., 0])(np.float32(0.45))
    np.testing.assert_allclose(slope, tangents[..., 2], atol=1e-4)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_padding_changes_nothing(count):
    plain = pf.hermite(TIMES[:count], ANCHORS[..., :count], QUERIES)
    np.testing.assert_allclose(pf.hermite(TIMES, ANCHORS, QUERIES, count), plain, atol=1e-6)
    np.testing.assert_allclose(plain[..., -1], ANCHORS[..., count - 1], atol=1e-6)


MODULE = CorrectedHermite(width=8)
APPLY = jax.jit(lambda parameters, *arguments: MODULE.apply({"params": parameters}, *arguments))


def test_the_network_starts_as_hermite():
    parameters = temporal.init(MODULE, (3, 2), 0).parameters
    expected = pf.hermite(TIMES, ANCHORS, QUERIES)
    np.testing.assert_allclose(APPLY(parameters, TIMES, ANCHORS, QUERIES), expected, atol=1e-6)
    assert jax.nn.sigmoid(parameters["gain"]) == pytest.approx(0.05)


def test_the_network_keeps_anchors_sees_both_ways_and_ignores_other_queries():
    start = temporal.init(MODULE, (3, 2), 0).parameters
    parameters = jax.tree.map(lambda leaf: 0.5 * RANDOM.standard_normal(leaf.shape), start)
    together = APPLY(parameters, TIMES, ANCHORS, QUERIES)
    assert np.abs(together - pf.hermite(TIMES, ANCHORS, QUERIES)).max() > 0.1
    np.testing.assert_allclose(APPLY(parameters, TIMES, ANCHORS, TIMES), ANCHORS, atol=1e-5)
    alone = APPLY(parameters, TIMES, ANCHORS, QUERIES[9:10])
    np.testing.assert_allclose(alone, together[..., 9:10], atol=1e-4)
    padded = APPLY(
        parameters, np.pad(TIMES, (0, 2)), np.pad(ANCHORS, [(0, 0), (0, 0), (0, 2)]), QUERIES, 5
    )
    np.testing.assert_allclose(padded, together, atol=1e-4)
    # Hermite at these times does not depend on the far anchor; each pass must carry it there.
    for anchor, time in ((0, 0.75), (4, 0.05)):
        moved, query = ANCHORS + 3 * np.eye(5)[anchor], np.array([time])
        change = APPLY(parameters, TIMES, moved, query) - APPLY(parameters, TIMES, ANCHORS, query)
        assert np.abs(change).max() > 1e-4


def test_the_network_learns_a_bump_that_hermite_cannot_see():
    times = np.array([0.05, 0.275, 0.475, 0.75])
    wanted = pf.hermite(TIMES, ANCHORS, times) + 0.02
    batch = pf.stack([temporal.Lesson(TIMES, ANCHORS, 5, times, wanted, np.ones(4))])
    state, losses = temporal.init(MODULE, (3, 2), 0), []
    for _ in range(200):
        state, loss = temporal.step(MODULE, state, batch)
        losses.append(float(loss))
    assert losses[0] == pytest.approx(0.02**2, rel=1e-3)
    assert losses[-1] < 0.1 * losses[0]


@pytest.mark.parametrize("seed", range(10))
def test_windows_cover_all_times_once_and_hold_the_anchors_that_hermite_needs(seed):
    random = np.random.default_rng(seed)
    times = np.cumsum(random.uniform(0.5, 2, random.integers(200, 3000)))
    support = random.random(len(times)) < random.choice([0.01, 0.1, 0.9])
    support[100], support[120:190] = True, False
    windows, anchors = plan_windows(times, support, 96), np.flatnonzero(support)
    for frame, time in enumerate(times):
        (window,) = (w for w in windows if w.start <= time < w.stop)
        after = np.searchsorted(anchors, frame, "right")
        assert len(window.frames) <= 96
        assert np.isin(anchors[max(after - 2, 0) : after + 2], window.frames).all()
