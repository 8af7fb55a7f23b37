"""Pseudo-spectral time stepping, by the exponential Runge–Kutta method of order 4 (ETDRK4).

Diffusion is integrated exactly. A state holds the modes of the evolving channels, [channel, *rank].
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from physftm_jax.physics.boxes import FourierBox, Transforms
from physftm_jax.physics.equation import Equation

# The error allowed in a step, as a share of the state's spread.
TOLERANCE = 1e-4
MOST_ATTEMPTS = 4096


@dataclass(frozen=True)
class _ModalField:
    modes: jax.Array
    box: Transforms
    level: Any = 0.0

    @property
    def value(self) -> jax.Array:
        return self.box.to_grid(self.modes) + self.level

    def d(self, direction: int) -> jax.Array:
        return self.box.to_grid(self.modes, direction)

    def laplacian(self) -> jax.Array:
        return self.box.to_grid(-self.box.squared * self.modes)


class _KnownField(NamedTuple):
    value: jax.Array
    box: Transforms

    def d(self, direction: int) -> jax.Array:
        return _ModalField(self.box.to_modes(self.value), self.box).d(direction)

    def laplacian(self) -> jax.Array:
        return _ModalField(self.box.to_modes(self.value), self.box).laplacian()


class Known(NamedTuple):
    """Given fields on a box's grid. They are linear between `times`, and hold beyond them.

    `forcing` is [time, *space] and `velocity` [time, direction, *space]. Either may be None, or
    have one frame if it is steady. No step is longer than `pace`.
    """

    times: Any = None
    forcing: Any = None
    velocity: Any = None
    pace: Any = math.inf

    def at(self, frames: Any, time: Any) -> Any:
        if len(frames) == 1:
            return frames[0]
        later = jnp.searchsorted(self.times, time).clip(1, len(frames) - 1)
        span = self.times[later] - self.times[later - 1]
        share = ((time - self.times[later - 1]) / jnp.where(span > 0, span, 1)).clip(0, 1)
        return (1 - share) * frames[later - 1] + share * frames[later]


class Flow(NamedTuple):
    """An equation in a box. `Start` describes `levels` and `dispersion`."""

    equation: Equation
    box: Any
    known: Known = Known()
    levels: Any = None
    dispersion: Any = None

    @property
    def decay(self) -> jax.Array:
        factor = 1 if self.dispersion is None else self.box.dispersion(self.dispersion)
        return jnp.stack(
            [-each * factor * self.box.squared for each in self.equation.diffusivities()]
        )

    def fields(self, state: jax.Array) -> list[_ModalField]:
        modes = self.equation.derive(state, self.box)
        levels = [0.0] * len(modes) if self.levels is None else self.levels
        return [_ModalField(m, self.box, level) for m, level in zip(modes, levels, strict=True)]

    def source(self, state: jax.Array, time: Any) -> jax.Array:
        """The tendency without the diffusion."""
        known, box = self.known, self.box
        velocity = () if known.velocity is None else known.at(known.velocity, time)
        terms = [
            *self.equation.source([*self.fields(state), *(_KnownField(v, box) for v in velocity)])
        ]
        if known.forcing is not None:
            terms[0] = terms[0] + known.at(known.forcing, time)
        return jnp.stack(
            [
                jnp.zeros_like(modes)
                if _absent(term)
                else box.to_modes(jnp.broadcast_to(term, box.shape))
                for term, modes in zip(terms, state, strict=True)
            ]
        )

    def step(
        self, state: jax.Array, slope: jax.Array, time: Any, length: Any
    ) -> tuple[jax.Array, jax.Array]:
        """The next state, and the last stage's source. `slope` is the source at `state`."""
        z = self.decay * length
        # Changes are added to the state, so float32 keeps the slight decay of long waves.
        half, (first, second, third) = jnp.expm1(z / 2), _phis(z)
        reach, middle = length * first / (2 + half), time + length / 2
        a = state + (half * state + reach * slope)
        at_a = self.source(a, middle)
        at_b = self.source(state + (half * state + reach * at_a), middle)
        at_c = self.source(a + (half * a + reach * (2 * at_b - slope)), time + length)
        change = (
            (first - 3 * second + 4 * third) * slope
            + (2 * second - 4 * third) * (at_a + at_b)
            + (4 * third - second) * at_c
        )
        return state + (z * first * state + length * change), at_c


def _absent(term: Any) -> bool:
    return isinstance(term, float | int) and term == 0


def only_diffuses(equation: Equation, known: Known) -> bool:
    """Whether there is no source at all, so that a step of any length is exact."""
    return type(equation).source is Equation.source and known.forcing is None


def _phis(z: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """φ_n(z) = Σ_j z^j / (j + n)! for n = 1, 2, 3. Near zero the closed forms would cancel."""
    near, terms = jnp.abs(z) < 1, 8 if z.dtype == jnp.float32 else 17
    small, large = jnp.where(near, z, 0), jnp.where(near, 1, z)
    third = jnp.zeros_like(z)
    for j in reversed(range(terms)):
        third = third * small + 1 / math.factorial(j + 3)
    second = 0.5 + small * third
    first = jnp.where(near, 1 + small * second, jnp.expm1(large) / large)
    second = jnp.where(near, second, (first - 1) / large)
    return first, second, jnp.where(near, third, (second - 0.5) / large)


class Progress(NamedTuple):
    """A state at `time`, and the step length to try next."""

    state: jax.Array
    time: jax.Array
    length: jax.Array


@jax.jit
def advance(
    flow: Flow, start: Progress, stop: Any, most: Any = MOST_ATTEMPTS, tolerance: Any = TOLERANCE
) -> Progress:
    """Step towards `stop` in a `Box`, for at `most` steps, and in constant memory.

    Each step's length follows its error estimate, which also finds the stable length. A state that
    blows up, or needs over `MOST_ATTEMPTS` steps, ends as NaN.
    """

    def unfinished(carry: tuple[Progress, Any, Any, Any]) -> jax.Array:
        now, _, taken, attempts = carry
        return (now.time < stop) & (taken < most) & (attempts < MOST_ATTEMPTS)

    def attempt(carry: tuple[Progress, Any, Any, Any]) -> tuple[Progress, Any, Any, Any]:
        now, slope, taken, attempts = carry
        count = jnp.ceil((stop - now.time) / jnp.minimum(now.length, flow.known.pace) * (1 - 1e-4))
        length = (stop - now.time) / jnp.maximum(count, 1)
        state, stage = flow.step(now.state, slope, now.time, length)
        later = flow.source(state, now.time + length)
        # With this source in place of the last stage's, the step would be of order 3.
        damping = 1 - flow.decay * length / 6
        error = _size(length / 6 * (later - stage) / damping)
        waves = flow.box.squared > 0
        spread = _size(waves * now.state) + _size(waves * state) + 1e-3 * _size(state)
        ratio = jnp.where(error == 0, 0, 2 * error / (tolerance * spread)).max()
        ratio = jnp.where(jnp.isfinite(ratio), ratio, jnp.inf)
        wanted = length * (0.9 * ratio**-0.25).clip(0.2, 4)
        good = (
            Progress(state, jnp.where(count > 1, now.time + length, stop), wanted),
            later,
            taken + 1,
        )
        kept = now._replace(length=wanted), slope, taken
        return *jax.tree.map(partial(jnp.where, ratio <= 1), good, kept), attempts + 1

    first = start, flow.source(start.state, start.time), 0, 0
    end, _, _, attempts = jax.lax.while_loop(unfinished, attempt, first)
    return end._replace(state=jnp.where(attempts < MOST_ATTEMPTS, end.state, jnp.nan))


def _size(state: jax.Array) -> jax.Array:
    return jnp.linalg.norm(state.reshape(len(state), -1), axis=1)


@partial(jax.jit, static_argnames=("dealias", "stride"))
def integrate(
    equation: Equation,
    state: jax.Array,
    times: jax.Array,
    max_step: float,
    *,
    forcing: Any = None,
    lengths: Any = 1.0,
    dealias: bool = True,
    stride: int = 1,
) -> jax.Array:
    """Every channel at `times` on a periodic box, as [time, channel, *space].

    `state` [evolving channel, *space] is at times[0], with the axes in the order x, y, z. Each
    interval is cut into equal steps of at most `max_step`. `lengths` are the box's sides,
    `dealias` applies the 2/3 rule to the source, and every `stride`-th point is kept.
    """
    state = state.astype(
        jnp.result_type(*jax.tree.leaves((state, times, forcing, lengths, equation)))
    )
    shape = state.shape[1:]
    box = FourierBox(shape, jnp.full(len(shape), lengths, state.dtype), dealias)
    flow = Flow(equation, box, Known(forcing=None if forcing is None else [forcing]))

    def cross(modes: jax.Array, interval: jax.Array) -> tuple[jax.Array, jax.Array]:
        # The margin keeps a rounded interval from taking one step more than its neighbours.
        count = jnp.ceil(interval / max_step * (1 - 1e-4)).astype(int)
        length = interval / jnp.maximum(count, 1)
        modes = jax.lax.fori_loop(
            0, count, lambda _, u: flow.step(u, flow.source(u, 0), 0, length)[0], modes
        )
        thin = (slice(None, None, stride),) * len(shape)
        return modes, jnp.stack([field.value[thin] for field in flow.fields(modes)])

    intervals = jnp.diff(times, prepend=times[0]).astype(state.dtype)
    return jax.lax.scan(cross, jnp.fft.rfftn(state, axes=range(1, state.ndim)), intervals)[1]
