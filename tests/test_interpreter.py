"""NumPy's evaluation of a jaxpr against XLA's, for values and for first and second derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from compilations import counted, reference
from jax import lax
from jax.scipy import linalg, special, stats
from numpy.testing import assert_allclose

from mleap_jax.common import full_precision
from mleap_jax.execution.kernels import Kernels
from mleap_jax.execution.special import SPECIAL
from mleap_jax.plan import Engine
from mleap_jax.tracing.special import betaln

RNG = np.random.default_rng(0)
X = RNG.uniform(0.1, 0.9, (2, 6))  # two of each problem, so that the rules are also run on a stack
INDEX = np.array([4, 0, 9, -2, 4, -8])  # repeated, negative, and out of range on either side


def definite(x):
    return jnp.outer(x[:3], x[:3]) + jnp.diag(1 + x[3:])


def solved(x):
    a, b = jnp.outer(x[:3], x[3:]) + jnp.eye(3), jnp.outer(x[1:4], x[2:5]) ** 2 + x[:3]
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    forms = (dict(zip(names, map(bool, flags))) for flags in np.ndindex(2, 2, 2, 2))
    return [lax.linalg.triangular_solve(a, b, **form) for form in forms]


def scanned(x):
    def step(carry, value):
        return (carry[1], jnp.sin(carry[0] * value) + x[0]), carry[0] * x

    return [lax.scan(step, (x[1], x[2]), x, reverse=reverse) for reverse in (False, True)]


def written(x):
    matrix = jnp.outer(x, x)
    return [
        x.at[INDEX].add(x),
        x.at[INDEX].add(x, mode="clip"),
        x.at[INDEX[:3]].set(x[:3]),
        x.at[INDEX].max(2 * x),
        matrix.at[INDEX[:2], 1:3].multiply(x[:2], unique_indices=True),
        lax.dynamic_update_slice(matrix, matrix[:2, :3] ** 2, (5, 1)),
        jax.ops.segment_sum(matrix, INDEX, 5),
    ]


def read(x):
    matrix, place = jnp.outer(x, x**2), jnp.argmax(x)
    return [
        x[INDEX],
        x.at[INDEX].get(mode="fill", fill_value=7.0),
        matrix[INDEX[:, None], INDEX],
        matrix[1:4, INDEX],
        matrix[place],
        jnp.take_along_axis(matrix, jnp.argsort(matrix, axis=0), 1),
        lax.dynamic_slice(matrix, (place, 9), (2, 3)),
    ]


UNARY = "sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh exp exp2 expm1 log log2"
FUNCTIONS = {
    "elementary": lambda x: [getattr(jnp, name)(x) for name in UNARY.split()],
    "powers": lambda x: [
        x**-3,
        x**0,
        x**5,
        x ** x[0],
        x**INDEX,
        jnp.cbrt(-x),
        lax.rsqrt(x),
        x**0.5,
    ],
    "pieces": lambda x: [
        abs(x - 0.5) * jnp.sign(x - 0.4) + jnp.floor(5 * x) + jnp.round(5 * x) + x % -0.3,
        lax.clamp(0.3, x, 0.6) + jnp.arctan2(x, 1 - x) + jnp.logaddexp(x, 2 * x),
        lax.select_n(INDEX.astype(np.int32) % 3, x, x**2, x**3),
        jnp.where(
            ((x > 0.3) & ~(x > 0.7)) ^ jnp.isfinite(x), jax.nn.sigmoid(x), jax.nn.softplus(x)
        ),
    ],
    "integers": lambda x: [
        x * (lax.div(k := (20 * x - 10).astype(int), 3) + k // 3 + k % 3 + lax.rem(k, 3)),
        x * jnp.array([jnp.nan, jnp.inf, -jnp.inf, -2.7, 2.7, 0]).astype(jnp.int32),
    ],
    "special": lambda x: [
        special.gammaln(5 * x - 2) + special.gamma(6 * x - 3) + special.digamma(9 * x),
        special.erf(x) + special.log_ndtr(-9 * x) + special.erfinv(x) + special.ndtri(x),
        special.gammainc(2.0, x) + special.betainc(2.0, 3.0, x) + special.i0e(x),
    ],
    "shapes": lambda x: [
        jnp.stack(jnp.split(x, 3), 1).T[::-1, 1::2],
        jnp.tile(x.reshape(2, 1, 3), (2, 2, 1)) * jnp.arange(3) + jnp.unstack(x)[2],
        lax.pad(x**2, x[0], [(-1, 2, 1)]),
        lax.pad(x.reshape(2, 3) ** 2, 0.0, [(1, -1, 0), (0, -2, 2)]),
        jnp.broadcast_to(x[0] ** 2, (2, 3)).sum(0) * jnp.broadcast_to(x[:2, None], (2, 3)),
    ],
    "reductions": lambda x: [
        *(f(x.reshape(2, 3) ** 2, axis=1) for f in (jnp.max, jnp.min, jnp.prod, jnp.cumprod)),
        lax.cumsum(x**2, reverse=True) + lax.cumlogsumexp(x) + jnp.sort(x) ** 2,
        jax.nn.logsumexp(x) * (x > 0.2).all(),
    ],
    "products": lambda x: [
        jnp.einsum("abc,cbd->dba", cube := jnp.outer(x, x).reshape(2, 6, 3), cube.T**2),
        jnp.einsum("a,b->ab", x, x) @ x,
        jnp.convolve(x**2, np.arange(3.0)),
        linalg.toeplitz(x**2),
    ],
    "factors": lambda x: [
        stats.multivariate_normal.logpdf(x[:3], x[3:], definite(x)),
        jnp.linalg.solve(definite(x)[::-1], x[:3]) * jnp.linalg.slogdet(linalg.toeplitz(x))[1],
    ],
    "triangular": solved,
    "read": read,
    "written": written,
    "scan": scanned,
    "cond": lambda x: lax.switch(jnp.argmax(x), [jnp.sin, jnp.exp, jax.checkpoint(jnp.tanh)], x),
}


def flattened(function):
    return lambda x: jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(function(x))])


def with_derivatives(function):
    def total(x):
        return jnp.sin(values := flattened(function)(x)).sum(), values

    def everything(x):
        return jax.jvp(jax.grad(total, has_aux=True), (x,), (x[::-1],))

    return lambda x: (flattened(function)(x[0]), jax.vmap(everything)(x))


def assert_same_on_both_engines(function, x):
    with full_precision():
        with counted() as compilations:
            on_host = Kernels().run(Engine.HOST, function, (), x)
        compiled = reference(function)(x)
    for ours, theirs in zip(*map(jax.tree.leaves, (on_host, compiled)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert_allclose(ours, theirs, rtol=1e-9 if x.dtype == float else 1e-4, atol=1e-11)
    return len(compilations)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_rules_agree_with_xla_and_compile_nothing(name):
    assert assert_same_on_both_engines(with_derivatives(FUNCTIONS[name]), X) == 0


@pytest.mark.parametrize("name", ["powers", "special", "products"])
def test_float32_stays_float32(name):
    assert_same_on_both_engines(FUNCTIONS[name], X[0].astype(np.float32))


def test_what_has_no_rule_is_compiled_alone():
    def function(x):
        noise = jax.random.normal(jax.random.split(jax.random.key(0))[1], x.shape)
        halved = lax.while_loop(lambda v: v.sum() > 0.1, lambda v: v / 2, x)
        return (
            jnp.linalg.eigvalsh(definite(x)),
            x * noise + halved,
            abs(jnp.fft.rfft(x)),
            jnp.interp(x, np.arange(6) / 5, x**2),
        )

    assert assert_same_on_both_engines(function, X[0]) > 0


def test_failures_are_not_finite_and_do_not_raise():
    def function(x):
        matrices = jnp.stack([definite(x), -definite(x)])
        singular = linalg.solve_triangular(matrices * jnp.array([1, 0])[:, None, None], matrices)
        edges = special.gammaln(x[0] * jnp.array([0, jnp.inf, jnp.nan, 1e308]))
        return (
            jnp.isfinite(jnp.linalg.cholesky(matrices)),
            jnp.isfinite(singular),
            jnp.isfinite(edges),
        )

    assert_same_on_both_engines(function, X[0])


def test_special_functions_agree_with_scipy():
    x = np.concatenate([np.geomspace(1e-12, 1e15, 300), np.linspace(-4.05, 12, 300)])
    assert_allclose(SPECIAL["lgamma"](x), scipy.special.gammaln(x), rtol=1e-14, atol=2e-15)
    assert_allclose(SPECIAL["digamma"](x), scipy.special.digamma(x), rtol=1e-14, atol=2e-15)
    for order in np.arange(1.0, 3):
        expected = scipy.special.polygamma(order, x)
        assert_allclose(SPECIAL["polygamma"](order, x), expected, rtol=1e-14)


@pytest.mark.slow
@pytest.mark.each_jax
def test_the_short_log_beta_function_does_not_cancel():
    a = np.geomspace(1e-3, 1e14, 200)
    with jax.enable_x64(True):  # B(a, 2) = 1 / (a (a + 1)), whichever way round
        for function in (lambda a: betaln(a, 2.0), lambda a: betaln(2.0, a)):
            found = jax.jit(
                jax.vmap(lambda a, f=function: (f(a), jax.grad(f)(a), jax.hessian(f)(a)))
            )
            expected = -np.log(a * (a + 1)), -1 / a - 1 / (a + 1), a**-2 + (a + 1) ** -2
            assert_allclose(found(a), expected, rtol=1e-11)
        assert_allclose(betaln(a[:80], a[:80] - 0.4), scipy.special.betaln(a[:80], a[:80] - 0.4))
