"""The answer does not depend on how a grid is stored, and distances follow the sphere."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import physftm_jax as pf
from helpers import random_field, random_waves, relative, rmse
from physftm_jax.api.learn import first_model
from physftm_jax.api.region import Region
from physftm_jax.api.targets import GridTarget, PointTarget
from physftm_jax.inference.model import Channel
from physftm_jax.inference.scatter import Scatter
from physftm_jax.io.sources.domain import DomainMask

QUICK = {"epochs": 1, "length_scales": (0.2,)}
FIELD = random_field(6, 0.25, size=(14, 17))
GAPPY = FIELD.where(np.random.default_rng(0).random(FIELD.shape) < 0.15)


@pytest.fixture(scope="module")
def filled():
    return pf.reconstruct(GAPPY, **QUICK)


@pytest.mark.parametrize("seed", range(3))
def test_order_flips_and_units_do_not_change_the_answer(filled, seed):
    random, other = np.random.default_rng(seed), GAPPY
    for dim, size in GAPPY.sizes.items():
        order = random.permutation(size) if random.random() < 0.5 else slice(None, None, -1)
        other = other.isel({dim: order})
    other = other.transpose(*random.permutation(GAPPY.dims))
    own, (scale, *stretches) = other.coords, 10 ** random.uniform(-3, 3, 4)
    moved = {
        d: k * (own[d] + random.normal(0, 50)) for d, k in zip(GAPPY.dims, stretches, strict=True)
    }
    shift = random.normal(0, 100)
    again = pf.reconstruct((scale * (other + shift)).assign_coords(moved), **QUICK).assign_coords(
        own
    )
    assert again.u.dims == other.dims
    assert abs(again.u / scale - shift - filled.u).max() < 0.01
    assert abs(again.u_std / scale - filled.u_std).max() < 0.01


def on_the_sphere(lat, lon, boundary="open", channels=1):
    axes = [
        pf.Axis("lon", tuple(lon), boundary, "degrees_east", "x"),
        pf.Axis("lat", tuple(lat), "open", "degrees_north", "y"),
    ]
    known = [Channel(str(each), "", 0, 1) for each in range(channels)]
    model = first_model(axes, known, 1.0, "", pf.PriorSettings(length_scales=(1,)))
    # 6° of a great circle along both axes.
    lengths = np.array([[6 / model.covariance.sphere.middle, 6]]) / [a.extent for a in axes]
    links = np.random.default_rng(0).normal(size=model.covariance.links.shape)
    covariance = dataclasses.replace(model.covariance, lengths=lengths, links=links)
    grid = pf.GridPrior(dataclasses.replace(model, covariance=covariance), [a.unit for a in axes])
    root = jax.jacobian(lambda z: grid.prior.cores(z).ravel())(grid.prior.origin())[0]
    root = np.reshape(root, (len(root), -1))
    return root @ root.T, grid.covariance.in_space(grid.sites)[0]


def unit_vectors(lat, lon):
    lat, lon = np.radians(np.broadcast_arrays(lat, lon))
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])


@pytest.mark.parametrize(("width", "boundary"), [(60, "open"), (360, "periodic")])
def test_correlation_falls_with_the_distance_on_the_sphere(width, boundary):
    lat, lon = np.arange(10, 76, 5), np.arange(0, width, width / 24)
    solved, closed = on_the_sphere(lat, lon, boundary)
    points = unit_vectors(lat, lon[:, None]).reshape(3, -1)
    expected = np.exp(-0.5 * (np.degrees(np.arccos((points.T @ points).clip(-1, 1))) / 6) ** 2)
    for matrix in (solved, closed):
        assert np.abs(matrix / matrix[0, 0] - expected).max() < 0.035


def test_gradient_links_agree_between_the_solver_and_the_covariance_on_the_sphere():
    assert relative(*on_the_sphere(np.arange(30, 71, 8), np.arange(0, 50, 7), channels=2)) < 1e-3


def test_a_wide_grid_is_rebuilt_as_by_kriging_on_the_sphere_which_a_model_keeps(tmp_path):
    lat, lon = np.linspace(10, 85, 26), np.arange(0, 360, 6.0)
    values = [random_waves([0.25] * 3, seed)(*unit_vectors(lat[:, None], lon)) for seed in range(6)]
    truth = xr.DataArray(np.float32(values), {"time": range(6), "lat": lat, "lon": lon}, name="u")
    gappy = truth.where(np.random.default_rng(0).random(truth.shape) < 0.1)
    points, kriged = unit_vectors(lat[:, None], lon).reshape(3, -1), []
    for frame in gappy.values.reshape(6, -1):
        seen = ~np.isnan(frame)
        cross = np.exp((points.T @ points[:, seen] - 1) / 0.25**2)
        kriged.append(cross @ np.linalg.solve(cross[seen] + 1e-5 * np.eye(seen.sum()), frame[seen]))
    rebuilt = pf.reconstruct(gappy, epochs=2, time_scale=0, uncertainty=False).u
    assert rmse(rebuilt, truth) < 1.15 * rmse(np.reshape(kriged, truth.shape), truth)
    # On a flat map it is about 0.1 there.
    assert rmse(rebuilt[:, -1], truth[:, -1]) < 0.02

    axes = [pf.Axis("lat", tuple(lat), direction="y"), pf.Axis("lon", tuple(lon), direction="x")]
    model = first_model(axes, [Channel("u", "", 0, 1)], 1.0, "", pf.PriorSettings())
    pf.save(model, tmp_path / "model")
    assert pf.load(tmp_path / "model").covariance.sphere == model.covariance.sphere is not None


def test_a_positive_field_stays_positive_and_is_rebuilt_better():
    truth = np.exp(2 * FIELD)
    gappy = truth.where(GAPPY.notnull())
    gappy = gappy.where(gappy != gappy.min(), 0)
    plain = pf.reconstruct(gappy, **QUICK)
    kept = pf.reconstruct(gappy, positive="u", samples=2, **QUICK)
    assert plain.u.min() < 0 < min(kept.u.min(), kept.u_samples.min())
    assert abs(kept.u / truth - 1).median() < 0.5 * abs(plain.u / truth - 1).median()
    assert (abs(kept.u - truth) < 1.96 * kept.u_std).mean() > 0.85


def test_a_resolution_regrids_a_record(filled):
    out = pf.reconstruct(GAPPY, resolution="x=0.125,time=0.5", uncertainty=False, **QUICK)
    assert out.u.shape == (11, 14, 9)
    np.testing.assert_allclose(out.u[::2], filled.u[..., ::2], atol=0.01)


def test_a_record_is_answered_at_points_and_as_a_table(filled, tmp_path):
    cells = filled.u[2:4, 3:9:2, 5].to_dataframe().reset_index()
    out = pf.reconstruct(GAPPY, grid=cells, uncertainty=False, **QUICK)
    np.testing.assert_allclose(out.u, cells.u, atol=0.1)
    pf.reconstruct(GAPPY, out=tmp_path / "out.csv", **QUICK)
    table = pd.read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(table.u, filled.u.values.ravel(), atol=1e-6)
    assert (table.u_flag == "observed").sum() == GAPPY.count()


def test_values_at_one_point_are_kept_as_their_mean():
    region = Region([pf.Axis("x", (0, 1))], DomainMask(), None)
    x, times = np.linspace(0, 1, 3), np.zeros(3)
    values = np.array([[1, 7], [2, np.nan], [5, np.nan], [9, 9]])
    rows = Scatter(np.c_[[0.5, 1, 0.5, 0.3]], np.zeros(4), values, np.zeros((4, 2)))
    for target in (GridTarget(region, [x], times[:1]), PointTarget(region, np.c_[x], times)):
        means, (cells, *_) = target.cells(rows)
        np.testing.assert_array_equal(np.c_[cells, means], [[1, 3, 7], [2, 2, np.nan]])
        assert target.cells(rows.take([3]))[0].shape == (0, 2)


def test_a_grid_past_the_limits_is_refused_before_it_is_read():
    def empty(*shape):
        return xr.DataArray(np.broadcast_to(np.float32(1), shape), dims=list("zyx"), name="u")

    with pytest.raises(pf.InputError, match=r"x has 5000 points.* 4096"):
        pf.reconstruct(empty(2, 2, 5000))
    with pytest.raises(
        pf.InputError, match=r"needs about [\d,.]+ GB of memory, and [\d,.]+ GB is free"
    ):
        pf.train(empty(4000, 4000, 4000))
