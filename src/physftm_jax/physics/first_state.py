"""A `Dynamics` prior from a few numbers, for composing with the pure functions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from physftm_jax.basis.axes import Axis
from physftm_jax.errors import InputError
from physftm_jax.physics.boxes import make_box, outer_sum
from physftm_jax.physics.dynamics import Dynamics, Start, make_clock
from physftm_jax.physics.equation import Equation
from physftm_jax.physics.stepping import Flow, Known

_SMOOTHNESS = 2.5


def equation_prior(
    equation: Equation,
    axes: Sequence[Axis],
    times: Any,
    *,
    length_scale: Any = None,
    spectrum: Callable[[jax.Array], jax.Array] | None = None,
    std: Any = 1.0,
    mean: Any = 0.0,
    steps: int = 16,
    modes: int = 1024,
    forcing: Callable[..., Any] | None = None,
) -> Dynamics:
    """The prior whose cores [*rank, channel, time], on its `factors`, solve the equation.

    It is differentiable in the coefficients and in `length_scale`, `std` and `mean`.

    Args:
        equation: it, with all of its coefficients.
        axes: the space axes. Fields are in physical units, and positions on their unit box.
        times: the frames' times, which ascend.
        length_scale: the physical length of the first state's Matérn-5/2 covariance.
        spectrum: in its place, a mode's variance, up to a factor, as a function of the size of
            its physical wavenumber. It must be positive wherever it is to be differentiated.
        std: the first state's standard deviation, for all evolving channels or for each.
        mean: likewise its mean.
        steps: equal time steps from the first frame to the last. Too few give NaN.
        modes: about how many each channel has.
        forcing: a steady source term, as a function of each axis's physical coordinate.
    """
    times = np.asarray(times, np.float64)
    if not equation.evolving or steps < 1 or len(times) < 2 or not (np.diff(times) > 0).all():
        raise InputError(
            "Give an equation that evolves, at least 1 step, and 2 or more rising times."
        )
    if (length_scale is None) == (spectrum is None):
        raise InputError("Give the first state either a length_scale or a spectrum.")
    count, states = len(equation.channels), len(equation.evolving)
    box, known = make_box(axes, modes, sines=states == count), Known()
    if forcing is not None:
        grid = zip(axes, box.factors, box.shape, strict=True)
        points = (axis.origin + axis.extent * factor.nodes(size) for axis, factor, size in grid)
        known = Known(forcing=jnp.asarray(forcing(*np.meshgrid(*points, indexing="ij")))[None])
    squared = outer_sum([k**2 for k in box.prior_waves])
    if spectrum is None:
        slope = _SMOOTHNESS + len(axes) / 2
        power = (1 + squared * length_scale**2 / (2 * _SMOOTHNESS)) ** -slope
    else:
        power = spectrum(jnp.sqrt(squared))
    # Columns that are zero everywhere hold no variance.
    used = outer_sum([1.0 * ~f(f.nodes(2 * f.rank), 0, np).any(0) for f in box.factors]) == 0
    each = jnp.ones(states)
    spread = jnp.tensordot(
        std * each, jnp.sqrt(power / (power * used).sum()), 0, precision="highest"
    )
    centre = jnp.tensordot(mean * each, box.squared == 0, 0, precision="highest")
    clock = make_clock(np.linspace(0, np.ptp(times), steps + 1), times - times[0])
    levels = jnp.zeros(count)
    return Dynamics(
        Flow(equation, box, known),
        Start(centre, levels, {}),
        Start(spread, levels, {}),
        jax.device_put(clock),
        tuple(range(count)),
    )
