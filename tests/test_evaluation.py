import numpy as np
import pytest
from scipy import ndimage

import physftm_jax as pf
from physftm_jax.evaluation import protocols
from physftm_jax.evaluation.diagnostics import ResidualMetric, energy_spectrum, flow_errors
from physftm_jax.evaluation.metrics import Pool, ssim, subset_errors
from physftm_jax.inference.model import Channel
from physftm_jax.physics.laws import make_law

RANDOM = np.random.default_rng(0)


def test_splits_and_sensors_follow_the_published_seeds():
    splits = protocols.split_indices(200)
    assert [len(each) for each in splits.values()] == [160, 20, 20]
    order = np.random.RandomState(123).permutation(200)
    np.testing.assert_array_equal(np.concatenate(list(splits.values())), order)
    draws = np.random.RandomState(123003).uniform(size=(22, 9, 8)) < 0.03
    np.testing.assert_array_equal(
        [*protocols.sensor_masks((9, 8), 0.03, "test", 2, total=200)], draws[20:]
    )
    exact = protocols.sensor_masks((9, 8, 7), 0.15, "train", 3, total=200, exact=True)
    assert [mask.sum() for mask in exact] == [76] * 3


def test_missing_frames_follow_the_protocols():
    kept = protocols.support_frames("random_drop_half", 201, 0.15, "test", 50)
    assert kept[:, [0, -1]].all()
    np.testing.assert_array_equal(
        kept[0, 1:-1], np.random.RandomState(12300152).uniform(size=200)[1:] >= 0.5
    )
    kept = protocols.support_frames("interval", 50, 0.01, "test", 2000)
    assert ((~kept).sum(1) == 10).all()
    assert (np.diff(kept, axis=1).sum(1) == 2).all()
    assert set(kept.argmin(1)) == set(range(1, 40))
    np.testing.assert_array_equal(
        protocols.support_frames("interval", 50, 0.01, "test", 5), kept[:5]
    )


def test_off_grid_times_stay_near_their_frames():
    times, kept = protocols.off_grid_times(np.linspace(0, 2, 201))
    assert (times[0], times[-1], kept[0], kept[-1], (~kept).sum()) == (0, 2, True, True, 100)
    assert 0.0035 < np.abs(times - np.linspace(0, 2, 201)).max() <= 0.004


def test_subsets_pool_over_trajectories_and_skip_land():
    pool, picked = Pool(), {}
    for share in (0.2, 0.7):
        guess, truth = RANDOM.standard_normal((2, 6, 5, 2, 8))
        truth[0, 0] = np.nan
        sensors, support = RANDOM.random((6, 5)) < share, np.arange(8) < 8 * share
        for name, totals in subset_errors(guess, truth, sensors, support).items():
            pool.add(name, *totals)
            error = (guess - truth)[sensors == name.startswith("s_")][
                ..., support == ("sup" in name)
            ]
            picked.setdefault(name, []).extend(error.ravel())
    assert len(picked) == 4
    for name, errors in picked.items():
        assert pool.root(name) == pytest.approx(np.sqrt(np.nanmean(np.square(errors))), rel=1e-5)


@pytest.mark.parametrize("space", [(20, 17), (12, 13, 11)])
def test_ssim_matches_uniform_filters(space):
    truth = 300 + ndimage.gaussian_filter(RANDOM.standard_normal((*space, 2, 3)), 1)
    guess = truth + 0.05 * RANDOM.standard_normal(truth.shape)
    a, b, span = guess[..., 1, 2], truth[..., 1, 2], np.array([1.0, 0.6])

    def mean(x):
        return ndimage.uniform_filter(x, 11)[(slice(5, -5),) * len(space)]

    c1, c2, ma, mb = (0.01 * 0.6) ** 2, (0.03 * 0.6) ** 2, mean(a), mean(b)
    top = (2 * ma * mb + c1) * (2 * (mean(a * b) - ma * mb) + c2)
    bottom = (ma**2 + mb**2 + c1) * (mean(a * a) - ma**2 + mean(b * b) - mb**2 + c2)
    assert ssim(guess, truth, span)[1, 2] == pytest.approx((top / bottom).mean(), rel=1e-3)


def test_flow_errors_of_known_waves():
    x, y = np.meshgrid(*[2 * np.pi * np.arange(32) / 32] * 2, indexing="ij")
    truth = np.stack([1 + np.sin(3 * y), 0 * x], -1)[..., None]
    guess = np.stack([1 + 2 * np.sin(3 * y) + np.cos(x), 0 * x], -1)[..., None]
    np.testing.assert_allclose(energy_spectrum(truth)[:5, 0], [0, 0, 0, 0.25, 0], atol=1e-6)
    h = 2 * np.pi / 32
    errors = flow_errors(guess, truth, (h, h))
    expected = [(np.sin(h) / h) ** 2 / 2, (np.sin(3 * h) / h) ** 2 / 2, np.hypot(0.75, 0.25) / 0.25]
    np.testing.assert_allclose(np.ravel(errors), expected, rtol=1e-4)


def test_the_residual_metric_is_in_physical_units():
    axis = pf.Axis("x", tuple(np.linspace(0, 2, 400, endpoint=False)), "periodic")
    (factor,) = pf.init_factors([axis], [1], family="matern52", length_scale=0.1)
    wave = np.sin(2 * np.pi * axis.unit)
    factor = pf.Factor(
        factor.kernel, factor.nodes, np.float32(np.linalg.solve(factor.gram(), wave[:, None]))
    )
    times, forcing = np.linspace(0, 1, 5), 3 * 0.1 * np.pi**2 * wave - 0.5
    channels = (Channel("u", "", 7.0, 3.0),)
    model = pf.Model(
        axes=(axis,),
        channels=channels,
        factors=(factor,),
        mean_cores=None,
        frame_times=times,
        settings=pf.Settings(),
        law=make_law(pf.Heat(0.1)),
        forcing=forcing,
    )
    assert ResidualMetric(model)(np.ones((1, 1, 5)), times) == pytest.approx(0.25, rel=0.02)
