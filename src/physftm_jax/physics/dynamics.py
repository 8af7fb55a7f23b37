"""An equation as a prior: a Gaussian first state, which the equation carries through time."""

import dataclasses
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.basis.factors import einsum, matmul
from physftm_jax.basis.modes import Modes
from physftm_jax.basis.tucker import transform
from physftm_jax.physics.stepping import Flow, only_diffuses


class Start(NamedTuple):
    """What fixes a trajectory, or the standard normal z behind it.

    Attributes:
        state: the evolving channels' modes, [channel, *rank].
        levels: a constant for each channel. Those that do not evolve need one, as a mean flow.
        coefficients: values by name, in place of the equation's own.
        dispersion: None, or the sizes of `Box.dispersion`.
    """

    state: Any
    levels: Any
    coefficients: dict[str, Any]
    dispersion: Any = None

    def applied(self, flow: Flow) -> Flow:
        equation = dataclasses.replace(flow.equation, **self.coefficients)  # type: ignore[type-var]
        return flow._replace(equation=equation, levels=self.levels, dispersion=self.dispersion)


class Clock(NamedTuple):
    """Steps end at `knots`, which count from 0, and `weights` [time, knot] interpolate to `times`.

    The cores' time axis holds the components of the series on `basis` [time, component]. A clock
    is a constant: nothing is differentiated with respect to it.
    """

    knots: Any
    times: Any
    weights: Any
    basis: Any


def make_clock(knots: np.ndarray, times: np.ndarray) -> Clock:
    """A clock whose cores are the frames at `times`, by a spline of degree 5 through the knots."""
    weights = np.ones((len(times), 1))
    if len(knots) > 1:
        from scipy.interpolate import make_interp_spline  # slow, and only an equation needs it

        weights = make_interp_spline(knots, np.eye(len(knots)), min(5, len(knots) - 1))(times)
    return Clock(knots, times, weights, np.eye(len(times)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dynamics:
    """A `LatentPrior` whose cores, on its `factors`, solve the equation.

    Attributes:
        flow: the equation in its box.
        mean: the trajectory begins at `mean` + `spread` · z.
        spread: standard deviations.
        clock: the steps, and the times that the cores hold.
        channels: which of the equation's channels the cores hold.
    """

    flow: Flow
    mean: Start
    spread: Start
    clock: Clock
    channels: tuple[int, ...] = field(metadata={"static": True})

    @property
    def factors(self) -> tuple[Modes, ...]:
        return self.flow.box.factors

    @property
    def curved(self) -> bool:
        return len(self.clock.knots) > 1

    def origin(self) -> Start:
        return jax.tree.map(jnp.zeros_like, self.mean)

    def start(self, latent: Start) -> Start:
        change = jax.tree.map(jnp.multiply, self.spread, latent)
        if (lifts := self.flow.box.lifts) is not None:
            change = change._replace(state=transform(lifts, change.state))
        return jax.tree.map(jnp.add, self.mean, change)

    def cores(self, latent: Start) -> jax.Array:
        start = self.start(latent)
        flow = start.applied(self.flow)
        knots, times, weights, basis = jax.lax.stop_gradient(self.clock)

        def step(state: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Any]:
            state, _ = flow.step(state, flow.source(state, pair[0]), *pair)
            return state, state

        if not self.curved:
            blended = start.state[None]
        elif only_diffuses(flow.equation, flow.known):
            blended = _times(_fading(basis.T, times, flow.decay), start.state)
        else:
            later = jax.lax.scan(step, start.state, (knots[:-1], jnp.diff(knots)))[1]
            # The first state's diffusion is known at any time, so only the rest is interpolated.
            blend = matmul(basis.T, weights)[:, 1:]
            first = _fading(jnp.c_[basis.T, -blend], jnp.r_[times, knots[1:]], flow.decay)
            blended = _times(first, start.state) + _mix(blend, later)
        levels = basis.sum(0)[:, None] * start.levels
        cores = jax.vmap(partial(channel_modes, flow, channels=self.channels))(blended, levels)
        return jnp.moveaxis(cores, (0, 1), (-1, -2))


@jax.custom_jvp
def _fading(matrix: jax.Array, times: jax.Array, decay: jax.Array) -> jax.Array:
    """Σ_t matrix[j, t] · exp(times[t] · decay), whose derivative in `decay` is one product."""
    return _mix(matrix, jnp.exp(einsum("t,...->t...", times, decay)))


_fading.defjvps(
    None,
    None,
    lambda change, _, matrix, times, decay: _times(_fading(matrix * times, times, decay), change),
)


def _times(stack: jax.Array, factor: jax.Array) -> jax.Array:
    """stack · factor. A broadcast would do, but its transpose is 20 times slower on a CPU."""
    return jax.lax.map(lambda each: each * factor, stack)


def _mix(matrix: jax.Array, states: jax.Array) -> jax.Array:
    return einsum("jn,n...->j...", matrix, states)


def channel_modes(flow: Flow, state: jax.Array, levels: Any, channels: tuple[int, ...]) -> Any:
    """The modes [channel, *rank] of these channels."""
    modes = flow.equation.derive(state, flow.box)
    return jnp.stack([modes[c] + levels[c] * (flow.box.squared == 0) for c in channels])
