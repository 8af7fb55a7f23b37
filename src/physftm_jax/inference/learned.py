"""A model of the default method, and its prior on a given grid."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from physftm_jax.basis.axes import Axis
from physftm_jax.basis.taps import Taps, lagrange, tap_matrix
from physftm_jax.caching import cached_property
from physftm_jax.inference.model import BaseModel
from physftm_jax.settings import PriorSettings
from physftm_jax.solve.covariance import Covariance, Sites
from physftm_jax.solve.terms import ScaleTerm, SumPrior, TaperTerm, axis_table, wave_table


class Maps(NamedTuple):
    """What training fields add, on their grid.

    `mean` is [*space, channel], `features` [*space, map] are the logarithms of amplitude maps, and
    `patterns` has [*space, channel, pattern] for each taper.
    """

    mean: np.ndarray
    features: np.ndarray
    patterns: tuple[np.ndarray, ...] = ()

    @classmethod
    def blank(cls, shape: Sequence[int], channels: int) -> "Maps":
        dtype = jax.dtypes.canonicalize_dtype(float)
        return cls(np.zeros((*shape, channels), dtype), np.zeros((*shape, 0), dtype))

    @property
    def pattern_count(self) -> int:
        return sum(each.shape[-1] for each in self.patterns)

    def sites(self, coordinates: Sequence[np.ndarray], index: np.ndarray) -> Sites:
        """The sites at flat indices into [*space, channel]."""
        *nodes, channels = np.unravel_index(index, self.mean.shape)
        positions = np.stack([x[i] for x, i in zip(coordinates, nodes, strict=True)], -1)
        patterns = tuple(each[(*nodes, channels)] for each in self.patterns)
        features = self.features[tuple(nodes)]
        return Sites(
            positions.astype(self.mean.dtype), channels.astype(np.int32), features, patterns
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LearnedModel(BaseModel):
    """A Gaussian prior learned from data.

    Attributes:
        covariance: the terms' parameters.
        maps: the mean, amplitude maps and patterns.
        time_step: the time that the covariance counts as 1, or None if it never saw two frames.
        clock: the units of the training times: "dates", or the coordinate's own.
        history: the covariance among `frame_times` in runs that share their course, or None.
        history_weight: its share of each term's covariance in time, where frames line up.
        settings: what was given and not learned.
    """

    method = "default"
    covariance: Covariance
    maps: Maps
    time_step: float | None
    clock: str = ""
    history: np.ndarray | None = None
    history_weight: float = 0.0
    settings: PriorSettings = dataclasses.field(default_factory=PriorSettings)

    def __repr__(self) -> str:
        axes = ", ".join(f"{axis.name}: {axis.size} points" for axis in self.axes)
        return (
            f"LearnedModel({', '.join(channel.name for channel in self.channels)}; {axes}; "
            f"{len(self.covariance.links)} scales, {self.maps.pattern_count} patterns)"
        )

    @property
    def follows_time(self) -> bool:
        return self.history is not None

    @property
    def noise(self) -> list[float]:
        """Each channel's noise, as a standard deviation in its own units."""
        shares = np.sqrt(self.covariance.noise)
        return [float(share) * each.std for share, each in zip(shares, self.channels, strict=True)]

    def in_time(self, times: np.ndarray, others: np.ndarray, lined_up: bool) -> np.ndarray:
        """Each term's covariance [term, time, other] in float64.

        With `lined_up`, times count from the first of `frame_times`, and the history applies.
        """
        exact = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), self.covariance)

        def correlations(lags: np.ndarray) -> np.ndarray:
            steps = lags / (self.time_step or 1)
            return np.stack([exact.in_time(term, steps, np) for term in range(len(exact.paces))])

        steady = correlations(times[:, None] - others)
        if not lined_up or self.history is None:
            return steady
        left, right = (spline_weights(self.frame_times, each) for each in (times, others))
        # Beyond its frames the history holds its variance, and fades as the steady covariance does.
        past = [each - each.clip(0, self.frame_times[-1]) for each in (times, others)]
        fading = correlations(past[0][:, None] - past[1])
        weight = self.history_weight
        return (1 - weight) * steady + weight * fading * (left @ self.history @ right.T)


def spline_weights(
    nodes: np.ndarray, points: np.ndarray, period: float | None = None
) -> np.ndarray:
    """The cubic spline's weights [point, node]. Beyond the ends of an open axis it holds."""
    from scipy.interpolate import CubicSpline

    order = np.argsort(nodes)
    knots, values = nodes[order], np.eye(len(nodes))[order]
    if period is None:
        return CubicSpline(knots, values)(np.clip(points, knots[0], knots[-1]))
    closed = np.append(knots, knots[0] + period), np.vstack([values, values[:1]])
    return CubicSpline(*closed, bc_type="periodic")(points)


def _regrid(
    array: np.ndarray, axes: Sequence[Axis], coordinates: Sequence[np.ndarray]
) -> np.ndarray:
    for index, (axis, unit) in enumerate(zip(axes, coordinates, strict=True)):
        if not np.array_equal(axis.unit, unit):
            weights = spline_weights(axis.unit, unit, 1.0 if axis.boundary == "periodic" else None)
            array = np.moveaxis(
                np.tensordot(weights.astype(array.dtype), array, (1, index)), 0, index
            )
    return array


@dataclass(frozen=True, eq=False)
class GridPrior:
    """A model's prior at the nodes of a grid of unit coordinates. Its parts are built once."""

    model: LearnedModel
    coordinates: Sequence[np.ndarray]

    @cached_property
    def maps(self) -> Maps:
        return jax.tree.map(
            lambda a: _regrid(a, self.model.axes, self.coordinates), self.model.maps
        )

    @cached_property
    def sites(self) -> Sites:
        """Every site, in the order of a flat [*space, channel]."""
        return jax.device_put(self.maps.sites(self.coordinates, np.arange(self.maps.mean.size)))

    def sites_at(self, nodes: np.ndarray) -> np.ndarray:
        """The flat sites [node, channel] of flat nodes."""
        channels = len(self.model.channels)
        return (nodes[:, None] * channels + np.arange(channels)).astype(np.int32)

    @cached_property
    def variances(self) -> np.ndarray:
        """Each term's prior variance, as [term, site]."""
        return np.asarray(variances_at(self.model.covariance, self.sites))

    @cached_property
    def _factors(self) -> list[tuple[tuple[Any, ...], ...]]:
        """Each term's tables, and their `rows`."""
        terms, axes = np.shape(self.model.covariance.lengths)
        parts = ([self._factor(term, axis) for axis in range(axes)] for term in range(terms))
        return [tuple(zip(*each, strict=True)) for each in parts]

    def _factor(self, term: int, axis: int) -> tuple[np.ndarray, np.ndarray | None]:
        covariance, ranks, nodes = (
            self.model.covariance,
            self.model.settings.ranks,
            self.coordinates,
        )
        sphere, (scales, _, operators, _) = covariance.sphere, covariance.links.shape
        length, periodic = float(covariance.lengths[term, axis]), self.periodic[axis]
        options = periodic, term < scales and operators > 1, ranks[axis] if ranks else None
        if sphere is None or axis != sphere.x or term >= scales:
            return axis_table(nodes[axis], length, *options), None
        table, rows = wave_table(nodes[axis], length * sphere.widening(nodes[sphere.y]), *options)
        rows = rows.reshape(*rows.shape, *[1] * len(nodes))
        return table, np.moveaxis(rows, (0, 1), (sphere.y, sphere.x))

    @cached_property
    def covariance(self) -> Covariance:
        """The model's, with whatever `ranks` cut off counted as noise."""
        covariance = self.model.covariance
        if self.model.settings.ranks is not None:
            kept = [np.prod([(t**2).sum(-1).mean() for t in f[0]]) for f in self._factors]
            lost = np.maximum(1 - np.array(kept), 0) @ self.variances
            noise = covariance.noise + lost.reshape(-1, len(covariance.noise)).mean(0)
            covariance = dataclasses.replace(covariance, noise=noise)
        return jax.tree.map(jnp.asarray, covariance)

    @cached_property
    def prior(self) -> SumPrior:
        """The prior of a single frame; `with_times` gives it others."""
        covariance, one = self.covariance, np.ones((1, 1))
        amplitudes = np.asarray(_amplitudes(covariance, self.coordinates, self.maps.features))
        count = len(amplitudes)
        scales = zip(self._factors, np.asarray(covariance.links), amplitudes, strict=False)
        tapers = zip(
            self._factors[count:], np.asarray(covariance.weights), self.maps.patterns, strict=True
        )
        terms = [
            *(ScaleTerm(tables, one, links, size, rows) for (tables, rows), links, size in scales),
            *(TaperTerm(tables, one, weight * each) for (tables, _), weight, each in tapers),
        ]
        return jax.device_put(SumPrior(tuple(terms)))

    @property
    def periodic(self) -> list[bool]:
        return [axis.boundary == "periodic" for axis in self.model.axes]

    @cached_property
    def periods(self) -> np.ndarray:
        """Those of `points`, with 0 for none."""
        periods, sphere = self.periodic / self._metric, self.model.covariance.sphere
        if sphere is None:
            return periods
        return np.append(periods * (np.arange(len(periods)) != sphere.x), 0)

    @cached_property
    def _metric(self) -> np.ndarray:
        covariance = self.model.covariance
        return np.exp(
            np.log(np.asarray(covariance.lengths, np.float64)[: len(covariance.links)]).mean(0)
        )

    @property
    def reaches(self) -> np.ndarray:
        """Each term's length among `scaled` positions."""
        return np.exp(np.log(np.asarray(self.model.covariance.lengths) / self._metric).mean(1))

    def scaled(self, positions: np.ndarray) -> np.ndarray:
        """Positions [point, axis] in a space where correlation falls alike along every axis."""
        if (sphere := self.model.covariance.sphere) is None:
            return positions / self._metric
        return sphere.embed(positions) / np.append(self._metric, self._metric[sphere.x])

    @cached_property
    def points(self) -> np.ndarray:
        """The `untied` nodes."""
        mesh = np.stack(np.meshgrid(*self.coordinates, indexing="ij"), -1)
        nodes = mesh.reshape(-1, mesh.shape[-1])
        return self.untied(nodes, np.arange(len(nodes)))

    def untied(self, positions: np.ndarray, places: np.ndarray) -> np.ndarray:
        """`scaled`, with each of the numbered places moved a little so that no distances tie."""
        moves = np.random.default_rng(0).random((places.max() + 1, positions.shape[1]))
        return self.scaled(positions + 1e-7 * moves[places])

    def taps(self, positions: np.ndarray) -> list[Taps]:
        """Each axis's cubic interpolation from the nodes to positions [point, axis]."""
        parts = zip(self.coordinates, positions.T, self.periodic, strict=True)
        return [lagrange(nodes, x, 4, periodic) for nodes, x, periodic in parts]

    def sites_between(
        self, positions: np.ndarray, channels: np.ndarray
    ) -> tuple[Sites, np.ndarray]:
        """The sites of these channels at any positions, and the mean there."""
        mean, features, patterns = self.maps
        rows, dtype = np.arange(len(channels)), mean.dtype
        if features.size or mean.any():
            matrix = tap_matrix(self.taps(positions)).tocsr().astype(dtype)
        else:
            matrix = sparse.csr_array((len(rows), mean[..., 0].size), dtype=dtype)

        def at(array: np.ndarray) -> np.ndarray:
            flat = matrix @ array.reshape(matrix.shape[1], array.size // matrix.shape[1])
            return flat.reshape(len(rows), *array.shape[len(self.coordinates) :])

        own = tuple(at(each)[rows, channels] for each in patterns)
        sites = Sites(positions.astype(dtype), channels.astype(np.int32), at(features), own)
        return sites, at(mean)[rows, channels]


variances_at = jax.jit(Covariance.variances)


@jax.jit
def _amplitudes(covariance: Covariance, coordinates: Sequence[Any], features: Any) -> jax.Array:
    return covariance.amplitudes(jnp.meshgrid(*coordinates, indexing="ij"), features)
