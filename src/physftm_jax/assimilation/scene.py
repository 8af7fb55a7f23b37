"""One run of a record, posed in a box. Everything is in physical units."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.assimilation.spectrum import Network, Spectrum, ladder, noise_bound
from physftm_jax.basis.axes import Axis
from physftm_jax.basis.layouts import Nodes, observe
from physftm_jax.caching import cached_property
from physftm_jax.inference.rows import bucket, pad
from physftm_jax.physics.boxes import Box, overhang
from physftm_jax.physics.dynamics import Dynamics, Start, make_clock
from physftm_jax.physics.equation import Equation
from physftm_jax.physics.stepping import Flow, Known

# The least noise, as a share of a channel's spread: what float32 stepping can match.
_LEAST_NOISE = 1e-4
_FEWEST_FOR_SPECTRUM = 64
_QUIET, _LOUD = 0.02, 0.1


@dataclass(frozen=True, eq=False)
class Scene:
    """Sensors' series, and the equation that they follow.

    Attributes:
        equation: it, with all coefficients at some value.
        box: where it is stepped.
        known: the given fields on the box's grid, for a span of times that count from its start.
        channels: the equation's channels that are observed.
        axes: the axes of the unit box.
        extents: their physical lengths.
        coordinates: the grid, on the unit box.
        nodes: the sensors' flat indices into it.
        values: [sensor, channel, frame], with NaN for gaps.
        times: the frames' times.
        noise: each channel's noise variance, if it was given.
    """

    equation: Equation
    box: Box
    known: Callable[[float, float], Known]
    channels: tuple[int, ...]
    axes: Sequence[Axis]
    extents: Sequence[float]
    coordinates: Sequence[np.ndarray]
    nodes: np.ndarray
    values: np.ndarray
    times: np.ndarray
    noise: np.ndarray | None = None

    def changed(self, **changes: Any) -> "Scene":
        """With other values, times or coefficients, and all that was measured from these values."""
        other = dataclasses.replace(self, **changes)
        shared = ("tables", "where", "network", "moments", "spectra", "squared", "gains")
        vars(other).update({name: getattr(self, name) for name in shared})
        return other

    @cached_property
    def readings(self) -> list["Scene"]:
        """The scene, and then one with little noise if it seems to have much.

        A field that changes faster than its frames looks like noise. Only a trial can tell.
        """
        quiet = np.minimum(self.noises, (_QUIET * self.moments[1]) ** 2)
        doubtful = self.noise is None and (self.noises > (_LOUD * self.moments[1]) ** 2).any()
        return [self, dataclasses.replace(self, noise=quiet)] if doubtful else [self]

    def without(self, hidden: np.ndarray) -> "Scene":
        return self.changed(values=np.where(hidden, np.nan, self.values))

    def flow(self, start: float, stop: float) -> Flow:
        return Flow(self.equation, self.box, self.known(start, stop))

    @cached_property
    def tables(self) -> tuple[jax.Array, ...]:
        pairs = zip(self.box.factors, self.coordinates, strict=True)
        return tuple(jnp.asarray(factor(x, 0, np)) for factor, x in pairs)

    @cached_property
    def where(self) -> Nodes:
        """The sensors' layout. It is padded, so that similar networks share compiled code."""
        indices = pad(self.nodes.astype(np.int32), bucket(len(self.nodes), 2))
        return Nodes(tuple(map(jnp.asarray, self.coordinates)), jnp.asarray(indices))

    def padded(self, array: np.ndarray, fill: float = 0) -> np.ndarray:
        """An array [sensor, ...] for `where`, in JAX's float type."""
        result = np.full((len(self.where.indices), *array.shape[1:]), fill, self.tables[0].dtype)
        result[: len(array)] = array
        return result

    def at_sensors(self, cores: Any) -> np.ndarray:
        """[sensor, channel, time] from cores."""
        return np.asarray(observe(self.tables, self.where, cores))[: len(self.nodes)]

    def series(self, frames: Iterable[np.ndarray]) -> np.ndarray:
        """The same from each frame's cores [*rank, channel]."""
        return np.concatenate([self.at_sensors(each[..., None]) for each in frames], -1)

    @cached_property
    def network(self) -> Network:
        extents = np.array(self.extents)
        index = np.unravel_index(self.nodes, [len(x) for x in self.coordinates])
        unit = [x[i] for x, i in zip(self.coordinates, index, strict=True)]
        periods = extents * [axis.boundary == "periodic" for axis in self.axes]
        lengths = ladder(float(min(self.box.cells)), extents.max())
        return Network(np.stack(unit, 1) * extents, periods, lengths)

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and spread. A constant one has its own size as its spread."""
        mean, std = (f(self.values, (0, 2), np.float64) for f in (np.nanmean, np.nanstd))
        return np.asarray(mean), np.where(std > 0, std, np.abs(mean) + (mean == 0))

    @property
    def least_noise(self) -> np.ndarray:
        mean, std = self.moments
        return (_LEAST_NOISE * std) ** 2 + (np.finfo(self.tables[0].dtype).eps * mean) ** 2

    def _first(self, channel: int, frame: int = 0) -> tuple[float, np.ndarray]:
        """A channel's mean and anomalies in just enough frames from this one on."""
        series = self.values[:, channel, frame:].astype(np.float64)
        counts = np.cumsum((~np.isnan(series)).sum(0))
        if frame and not counts[-1]:
            return self._first(channel)
        series = series[:, : np.searchsorted(counts, min(counts[-1], _FEWEST_FOR_SPECTRUM)) + 1]
        mean = 0.0 if self.box.lifts is not None else float(np.nanmean(series))
        return mean, series - mean

    @cached_property
    def spectra(self) -> list[Spectrum]:
        """Each channel's at the first frame."""
        result, given = [], self.noise
        for channel, (std, least) in enumerate(zip(self.moments[1], self.least_noise, strict=True)):
            series = self.values[:, channel]
            noise = noise_bound(series, self.times) if given is None else given[channel]
            noise = max((0.1 * std) ** 2 if noise is None else noise, least)
            fitted = self.network.fit(self._first(channel)[1], noise, given is not None)
            result.append(fitted._replace(noise=max(fitted.noise, least)))
        return result

    def spectra_at(self, frame: int) -> list[Spectrum]:
        return [
            self.network.fit(self._first(channel, frame)[1], first.noise)
            for channel, first in enumerate(self.spectra)
        ]

    @property
    def noises(self) -> np.ndarray:
        """Each channel's noise variance."""
        return np.array([each.noise for each in self.spectra])

    @cached_property
    def squared(self) -> np.ndarray:
        return np.asarray(self.box.squared, np.float64)

    @cached_property
    def _prior_waves(self) -> list[np.ndarray]:
        return [np.asarray(waves, np.float64) for waves in self.box.prior_waves]

    def unresolved(self, spectra: Sequence[Spectrum], spans: Any = 0.0) -> np.ndarray:
        """Each channel's covariance beyond the box's modes. `spans` are sums of two ages."""
        highest = np.array([waves.max() for waves in self._prior_waves])
        diffusivity = min(map(float, self.equation.diffusivities()))
        return np.stack([each.beyond(highest, diffusivity * spans) for each in spectra])

    @cached_property
    def gains(self) -> np.ndarray:
        """The squared response [evolving, channel, *rank] of the observed channels to each mode."""
        units = np.eye(len(self.equation.evolving))
        states = units.reshape(units.shape + (1,) * self.squared.ndim) * np.ones(self.box.ranks)
        responses = [self.equation.derive(jnp.asarray(state), self.box) for state in states]
        return np.array([[each[c] for c in self.channels] for each in responses], np.float64) ** 2

    def spread(self, spectra: Sequence[Spectrum]) -> Start:
        """The deviations of a state whose observed channels have these spectra."""
        sides = zip(self.box.factors, self.extents, strict=True)
        volume = math.prod(f.length * extent * overhang(f) for f, extent in sides)
        variances = np.stack([each.on_modes(self._prior_waves, volume) for each in spectra])
        state = []
        for channel, gains in zip(self.equation.evolving, self.gains, strict=True):
            if channel in self.channels:
                state.append(variances[self.channels.index(channel)])
            else:
                total = gains.sum(0)
                state.append(np.divide(variances.sum(0), total, 0 * total, where=total > 0))
        levels = np.zeros(len(self.equation.channels))
        for channel, each in zip(self.channels, spectra, strict=True):
            levels[channel] = 0.1 * each.weights.sum() * (channel not in self.equation.evolving)
        return Start(np.sqrt(state), np.sqrt(levels), {})

    def prior(self, spectra: Sequence[Spectrum], frame: int = 0) -> Dynamics:
        """The prior of a single frame, around each channel's mean there."""
        means = np.zeros(len(self.equation.channels))
        means[list(self.channels)] = [self._first(c, frame)[0] for c in range(len(self.channels))]
        evolving = list(self.equation.evolving)
        state = np.multiply.outer(means[evolving], self.squared == 0)
        means[evolving] = 0
        flow = self.flow(self.times[frame], self.times[frame])
        mean, clock = Start(state, means, {}), make_clock(np.zeros(1), np.zeros(1))
        return jax.device_put(Dynamics(flow, mean, self.spread(spectra), clock, self.channels))
