"""The core solve, which serves every prior and every layout of sensors:

    minimise over z:   penalty(z) + Σ weights · (observe(factors, where, cores(z)) − values)²

Each Gauss–Newton step linearises cores(z) and runs one `cg`. An affine prior needs one step. For
any other, a step is halved until it lowers the objective.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from optax import tree

from physftm_jax.basis.factors import Factors
from physftm_jax.basis.observations import Observations
from physftm_jax.solve.cg import Tree, TreeMap, conjugate_gradients, relative_norm
from physftm_jax.solve.misfit import Misfit, linear_misfit
from physftm_jax.solve.priors import PrecisionPrior, Prior

_HALVINGS = 6


class Solution(NamedTuple):
    """The result of `solve_cores`.

    `latent` is z, and warm-starts a later solve. `residual` is the norm of the objective's
    gradient, computed afresh, over its norm at z = 0. `converged` says that it is within twice the
    tolerance, which allows for rounding. If it is not finite, the cores are NaN.
    """

    cores: jax.Array
    latent: Any
    residual: jax.Array
    converged: jax.Array


class _Problem(NamedTuple):
    cores: Callable[[Tree], jax.Array]
    penalty: TreeMap
    misfit: Misfit
    pull: jax.Array  # Oᵀ W y
    linear: bool

    def gradient(self, latent: Tree) -> Tree:
        """Half the objective's gradient."""
        cores, transpose = jax.vjp(self.cores, latent)
        return tree.add(self.penalty(latent), transpose(self.misfit.normal(cores) - self.pull)[0])

    def objective(self, latent: Tree, cores: jax.Array) -> jax.Array:
        errors = self.misfit.forward(cores) - self.misfit.values
        return tree.vdot(latent, self.penalty(latent)) + (self.misfit.weights * errors**2).sum()


@partial(jax.jit, static_argnames=("max_iterations", "steps", "gradient_iterations"))
def solve_cores(
    prior: Prior,
    factors: Factors,
    observations: Observations,
    start: Any = None,
    *,
    tolerance: float = 1e-5,
    max_iterations: int = 1000,
    steps: int = 1,
    precondition: TreeMap | None = None,
    sensor_precondition: TreeMap | None = None,
    gradient_iterations: int = 1000,
) -> Solution:
    """The most probable cores [*rank, channel, time] of one trajectory.

    Derivatives are those of the exact minimiser, by one more `cg`. They hold once the solve has
    converged, and do not depend on `start`.

    Args:
        prior: a `PrecisionPrior` or a `LatentPrior`.
        factors: one for each space axis.
        observations: the layout, values and weights.
        start: a first guess at `Solution.latent`. The default is zero.
        tolerance: the relative residual at which `cg` stops.
        max_iterations: the most `cg` iterations in a step.
        steps: Gauss–Newton steps. Raise it for a prior that is not affine. Several steps, or
            those of a `curved` prior, are taken in z and with a line search.
        precondition: an approximate inverse of the normal operator on z, wrapped in
            `jax.tree_util.Partial`. Without one, a `LatentPrior` with more unknowns than there
            are values is solved in sensor space.
        sensor_precondition: an approximate inverse of I + W^½ O C Oᵀ W^½ on the values, with C the
            prior's covariance, wrapped likewise. It selects sensor space, and the residual is
            then that of the last step's system there.
        gradient_iterations: the most `cg` iterations for a derivative.
    """
    problem, origin = _pose(prior, factors, observations)
    cg = partial(conjugate_gradients, tolerance=tolerance, precondition=precondition)
    run = partial(cg, max_iterations=max_iterations)
    if problem.linear:
        descent = _linearise(problem, origin)[2](problem.pull)
    else:
        descent = tree.scale(-1, problem.gradient(origin))

    def step(latent: Tree) -> Tree:
        if isinstance(prior, PrecisionPrior):
            return run(lambda z: problem.penalty(z) + problem.misfit.normal(z), descent, latent)
        if steps > 1 or getattr(prior, "curved", False):
            return _searched_step(problem, latent, run)
        if precondition is None and problem.misfit.values.size < tree.size(origin):
            # This space's residual only bounds the reported one loosely, so it gets a margin.
            return _sensor_step(problem, latent, partial(run, tolerance=tolerance / 10))[0]
        return _latent_step(problem, latent, run)

    def minimise(gradient: TreeMap, latent: Tree) -> tuple[Tree, jax.Array]:
        if sensor_precondition is not None:
            dual = partial(run, precondition=sensor_precondition)
            for _ in range(steps):
                latent, residual = _sensor_step(problem, latent, dual)
            return latent, residual
        latent = jax.lax.fori_loop(0, steps, lambda _, latent: step(latent), latent)
        return latent, relative_norm(gradient(latent), descent)

    def differentiate(hessian: TreeMap, rhs: Tree) -> Tree:
        inverse = partial(cg, max_iterations=gradient_iterations)
        return jax.lax.custom_linear_solve(hessian, rhs, inverse, symmetric=True)

    guess = origin if start is None else tree.cast_like(start, origin)
    latent, residual = jax.lax.custom_root(
        problem.gradient, guess, minimise, differentiate, has_aux=True
    )
    cores = jnp.where(jnp.isfinite(residual), problem.cores(latent), jnp.nan)
    return Solution(cores, latent, residual, residual <= 2 * tolerance)


def _pose(prior: Prior, factors: Factors, observations: Observations) -> tuple[_Problem, Tree]:
    """Both kinds of prior in one form, and z = 0."""
    cores: Callable[[Tree], jax.Array]
    penalty: TreeMap
    dtype = jnp.result_type(float, *jax.tree.leaves((prior, factors, observations)))
    if isinstance(prior, PrecisionPrior):
        series = observations.where.series(jnp.shape(observations.values))
        tables = [jax.eval_shape(f, jnp.zeros(1)) if callable(f) else f for f in factors]
        origin, mean = jnp.zeros((*(t.shape[-1] for t in tables), *series), dtype), prior.mean
        cores, penalty = (lambda z: z if mean is None else mean + z), prior.precision
        linear = mean is None
    else:
        origin, cores, penalty = tree.cast(prior.origin(), dtype), prior.cores, lambda z: z
        linear = getattr(prior, "linear", False)
    misfit = linear_misfit(factors, observations, cores(origin))
    pull = misfit.backward(misfit.weights * misfit.values)
    return _Problem(cores, penalty, misfit, pull, linear), origin


def _linearise(problem: _Problem, latent: Tree) -> tuple[jax.Array, TreeMap, TreeMap]:
    """c, J and Jᵀ such that cores(z) ≈ c + J z near `latent`."""
    cores, jacobian = jax.linearize(problem.cores, latent)
    transpose = jax.linear_transpose(jacobian, latent)
    offset = jnp.zeros_like(cores) if problem.linear else cores - jacobian(latent)
    return offset, jacobian, lambda cores: transpose(cores)[0]


def _latent_step(problem: _Problem, latent: Tree, cg: Callable[..., Tree]) -> Tree:
    """(I + Jᵀ Oᵀ W O J) z = Jᵀ Oᵀ W (y − O c)."""
    offset, jacobian, transpose = _linearise(problem, latent)
    normal = problem.misfit.normal
    rhs = transpose(problem.pull - normal(offset))
    return cg(lambda z: tree.add(z, transpose(normal(jacobian(z)))), rhs, latent)


def _searched_step(problem: _Problem, latent: Tree, cg: Callable[..., Tree]) -> Tree:
    """The same step as a change of z, which keeps its digits, and shortened until it helps."""
    cores, jacobian = jax.linearize(problem.cores, latent)
    transpose, misfit = jax.linear_transpose(jacobian, latent), problem.misfit
    errors = misfit.values - misfit.forward(cores)
    descent = tree.sub(transpose(misfit.backward(misfit.weights * errors))[0], latent)
    change = cg(lambda z: tree.add(z, transpose(misfit.normal(jacobian(z)))[0]), descent)
    # Near the minimum, rounding would refuse steps that still lower the gradient.
    slack = 1 + 16 * jnp.finfo(errors.dtype).eps
    bound = slack * problem.objective(latent, cores)

    def fails(length: jax.Array) -> jax.Array:
        moved = tree.add_scale(latent, length, change)
        return (length > 0) & ~(problem.objective(moved, problem.cores(moved)) <= bound)

    def halve(length: jax.Array) -> jax.Array:
        return jnp.where(length > 0.5**_HALVINGS, length / 2, 0)

    length = jax.lax.while_loop(fails, halve, jnp.ones((), errors.dtype))
    return tree.where(length > 0, tree.add_scale(latent, length, change), latent)


def _sensor_step(
    problem: _Problem, latent: Tree, cg: Callable[..., Tree]
) -> tuple[Tree, jax.Array]:
    """The same step as z = Bᵀ (I + B Bᵀ)⁻¹ W^½ (y − O c), with B = W^½ O J, and its residual."""
    offset, jacobian, transpose = _linearise(problem, latent)
    misfit, root = problem.misfit, jnp.sqrt(problem.misfit.weights)

    def lift(values: jax.Array) -> Tree:
        return transpose(misfit.backward(root * values))

    rhs = root * (misfit.values - misfit.forward(offset))
    dual = cg(lambda values: values + root * misfit.forward(jacobian(lift(values))), rhs)
    latent = lift(dual)
    return latent, relative_norm(dual + root * misfit.forward(jacobian(latent)) - rhs, rhs)
