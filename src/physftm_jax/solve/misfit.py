"""The data term of the core solve, ‖O G − y‖²_W, as the linear maps that the solver needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from physftm_jax.basis.factors import Factors
from physftm_jax.basis.layouts import Linear
from physftm_jax.basis.observations import Observations


class Misfit(NamedTuple):
    """`forward` is O, `backward` is Oᵀ and `normal` is Oᵀ W O. `values` is y without its gaps."""

    forward: Linear
    backward: Linear
    normal: Linear
    values: jax.Array
    weights: jax.Array


def linear_misfit(factors: Factors, observations: Observations, like: jax.Array) -> Misfit:
    """The maps for cores shaped as `like`, by the fastest route that the layout offers."""
    operator = observations.where.operator(factors)
    weights = jnp.asarray(observations.all_weights(), like.dtype)
    values = jnp.asarray(observations.values, like.dtype)
    values = jnp.where(jnp.isnan(values) & (weights == 0), 0, values)

    def backward(values: jax.Array) -> jax.Array:
        if operator.backward is not None:
            return operator.backward(values)
        return jax.vjp(operator.forward, like)[1](values)[0]

    def normal(cores: jax.Array) -> jax.Array:
        return backward(weights * operator.forward(cores))

    by_sensor = jnp.asarray(observations.weights, like.dtype)
    if operator.normal is None or any(size != 1 for size in by_sensor.shape[-2:]):
        return Misfit(operator.forward, backward, normal, values, weights)

    spatial = operator.normal(jnp.broadcast_to(by_sensor, (*values.shape[:-2], 1, 1))[..., 0, 0])
    gate = 1 if observations.frame_weights is None else observations.frame_weights
    return Misfit(operator.forward, backward, lambda cores: gate * spatial(cores), values, weights)
