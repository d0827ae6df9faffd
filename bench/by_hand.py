"""The GPU's cases as a user would write them in plain JAX, with no checks. Use them in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import problems
from jax.scipy.sparse.linalg import cg

CLOSE = 1e-3  # standard errors, from where one more of Newton's steps is the last
row_losses = jax.vmap(problems.logistic, (None, 0, 0))


@jax.jit
@jax.default_matmul_precision("highest")
def _newton_step(beta, X, y):
    mean = jax.nn.sigmoid(X @ beta)
    gradient = (mean - y) @ X
    covariance = jnp.linalg.inv((X.T * (mean * (1 - mean))) @ X)
    step = covariance @ gradient
    return beta - step, covariance, jnp.sqrt(gradient @ step)


def newton(X, y):
    """A logistic regression's estimates and covariance."""
    X, y = jax.device_put((X, y))
    beta = jnp.zeros(X.shape[1], X.dtype)
    for _ in range(20):
        beta, covariance, distance = _newton_step(beta, X, y)
        if distance < max(CLOSE, 1e5 * jnp.finfo(X.dtype).eps):
            break
    return np.asarray(beta), np.asarray(covariance)


@partial(jax.jit, static_argnums=(0, 1))
def _epoch(optimizer, batch, carry, X, y, key):
    def step(carry, index):
        gradient = jax.grad(lambda b: len(y) * row_losses(b, X[index], y[index]).mean())(carry[0])
        updates, memory = optimizer.update(gradient, carry[1])
        return (carry[0] + updates, memory), None

    order = jax.random.permutation(key, len(y))[: len(y) // batch * batch]
    return jax.lax.scan(step, carry, order.reshape(-1, batch))[0]


def sgd(solver, X, y):
    X, y = jax.device_put((X, y))
    beta = jnp.zeros(X.shape[1], X.dtype)
    carry = beta, solver.optimizer.init(beta)
    for key in jax.random.split(jax.random.key(0), solver.epochs):
        carry = _epoch(solver.optimizer, solver.batch_size, carry, X, y, key)
    return np.asarray(carry[0])


@jax.jit
@jax.vmap
def weibulls(time, event):
    """The scale and the shape of each data set, by Newton's method from the exponential's fit."""

    def loss(logs):
        params = dict(zip(problems.SMALL_START, jnp.exp(logs)))
        return problems.plain_weibull(params, time, event).sum()

    def step(_, logs):
        return logs - jnp.linalg.solve(jax.hessian(loss)(logs), jax.grad(loss)(logs)).clip(
            -0.3, 0.3
        )

    start = jnp.array([jnp.log(time.sum() / event.sum()), 0.0])
    return jnp.exp(jax.lax.fori_loop(0, 8, step, start))


@jax.jit
def _truncated_step(beta, rows, columns, values, y):
    def loss(beta):
        eta = jax.ops.segment_sum(values * beta[columns], rows, len(y), indices_are_sorted=True)
        return (jnp.logaddexp(0, eta) - y * eta).sum() + beta @ beta / 2

    gradient, product = jax.linearize(jax.grad(loss), beta)
    step = cg(product, gradient, tol=0.01, maxiter=200)[0]
    return beta - step, jnp.sqrt(gradient @ step)


def sparse_newton(X, y):
    """A logistic regression under a standard Normal prior, with conjugate gradients."""
    entries = X.tocoo()
    data = jax.device_put((entries.row, entries.col, entries.data, y))
    beta = jnp.zeros(X.shape[1])
    for _ in range(50):
        beta, distance = _truncated_step(beta, *data)
        if distance < CLOSE:
            break
    return np.asarray(beta)


@partial(jax.jit, static_argnums=(4, 5))
def _chains(mode, root, X, y, chains, turns, leaps=3, length=0.5):
    energy = jax.vmap(jax.value_and_grad(lambda z: row_losses(mode + root @ z, X, y).sum()))

    def leap(_, state):
        z, momentum, _, slope = state
        z = z + length * (momentum := momentum - length / 2 * slope)
        value, slope = energy(z)
        return z, momentum - length / 2 * slope, value, slope

    def transition(state, key):
        z, value, slope = state
        kick, chance = jax.random.split(key)
        momentum = jax.random.normal(kick, z.shape)
        end, last, *there = jax.lax.fori_loop(0, leaps, leap, (z, momentum, value, slope))
        gain = value - there[0] + (momentum**2 - last**2).sum(axis=1) / 2
        accepted = jnp.log(jax.random.uniform(chance, gain.shape)) < gain
        state = jax.vmap(lambda a, new, old: jax.tree.map(partial(jnp.where, a), new, old))(
            accepted, (end, *there), state
        )
        return state, state[0]

    start = jax.random.normal(jax.random.key(1), (chains, len(mode)))
    draws = jax.lax.scan(
        transition, (start, *energy(start)), jax.random.split(jax.random.key(0), turns)
    )
    return mode + draws[1].reshape(-1, len(mode)) @ root.T


def posterior(X, y, draws=4000, chains=64):
    """Hamiltonian Monte Carlo, whitened by the Hessian at the mode and started from its Normal."""
    X, y = jax.device_put((X, y))
    mode, covariance = newton(X, y)
    return np.asarray(_chains(mode, np.linalg.cholesky(covariance), X, y, chains, draws // chains))
