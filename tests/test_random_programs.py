"""Random programs over every NumPy rule and every rewrite, against `jax.jit` of the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilations import reference
from jax import lax
from jax.scipy import special
from numpy.testing import assert_allclose

from mleap_jax.common import classic_primitives
from mleap_jax.execution import elementwise, structural
from mleap_jax.execution import special as special_rules
from mleap_jax.execution.kernels import Kernels
from mleap_jax.plan import Engine
from mleap_jax.tracing.jaxprs import equations
from mleap_jax.tracing.mending import mended

SIZE, STEPS = 12, 12
AWKWARD = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, np.inf, -np.inf, np.nan]


class Draws:
    """Operands and settings for one operation. Each use of `x` or `k` picks an earlier result."""

    def __init__(self, seed, floats, integers):
        self.rng, self.floats, self.integers = np.random.default_rng(seed), floats, integers

    def of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    x = property(lambda self: self.of(*self.floats))
    k = property(lambda self: self.of(*self.integers))
    any = property(lambda self: self.of(self.x, self.k))
    other = property(lambda self: self.of(self.x, self.x[3], 0.375))
    flag = property(lambda self: self.of(False, True))
    axis = property(lambda self: self.of(0, 1))
    mode = property(lambda self: self.of("clip", "fill"))
    finite = property(lambda self: jnp.nan_to_num(self.x, posinf=2, neginf=-2))
    positive = property(lambda self: abs(self.finite) + 0.25)
    matrix = property(lambda self: self.x.reshape(3, 4))
    square = property(lambda self: self.finite[:9].reshape(3, 3) / 4 + 5 * jnp.eye(3))

    @property
    def places(self):
        """No two alike, as the order of writes is undefined."""
        return jnp.argsort(self.k)[:5] * 2


def unary(name):
    return lambda d: getattr(lax, name)(d.x)


def binary(name):
    return lambda d: getattr(lax, name)(*jnp.broadcast_arrays(d.x, jnp.asarray(d.other, float)))


def of_integers(name):
    return lambda d: getattr(lax, name)(d.k, d.k)


def reduction(name):
    return lambda d: getattr(jnp, name)(d.any.reshape(3, 4), axis=d.axis)


def cumulative(name):
    return lambda d: getattr(lax, name)(d.matrix, d.axis, reverse=d.flag)


def write(name):
    return lambda d: getattr(d.x.at[d.k], name)(d.x, mode=d.mode)


def scanned(d):
    offset = d.finite[0]

    def step(carry, value):
        return (carry[1], carry[0] + value * offset), carry[0]

    return lax.scan(step, (d.x[0], d.x[1]), d.x, reverse=d.flag, unroll=d.of(1, 2))


def solved(d):
    names = "left_side", "lower", "transpose_a", "unit_diagonal"
    form = {name: d.of(False, True) for name in names}
    return lax.linalg.triangular_solve(d.square, d.square, **form)


def slope(function):
    return lambda d: jax.grad(lambda x: function(x).sum())(d.positive)


UNARY = (
    "neg abs sign floor ceil square sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic is_finite "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma "
    "bessel_i0e bessel_i1e stop_gradient optimization_barrier"
)
BINARY = "add sub mul div rem pow atan2 max min eq ne lt le gt ge"
REDUCTIONS = "sum prod max min argmax argmin all any sort argsort"
OF_INTEGERS = (
    "add sub mul div rem max min eq lt bitwise_and bitwise_or bitwise_xor shift_left "
    "shift_right_logical shift_right_arithmetic"
)
OPERATIONS = [
    *map(unary, UNARY.split()),
    *map(binary, BINARY.split()),
    *map(of_integers, OF_INTEGERS.split()),
    *map(reduction, REDUCTIONS.split()),
    *map(cumulative, ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"]),
    *map(write, ["add", "subtract", "multiply", "min", "max"]),
    *map(slope, [lambda x: x * jnp.sin(x), lambda x: jnp.arctanh(x / 9), special.digamma]),
    lambda d: (jnp.log2(d.x), jnp.sinc(d.finite), jnp.polyval(d.finite[:3], d.finite)),
    lambda d: (d.x ** d.of(-3, -1, 0, 1, 2, 5), d.x**d.k, d.k**3, d.k ** (d.k % 4)),
    lambda d: (~d.k, -d.k, abs(d.k), jnp.sign(d.k), d.k // d.k, d.k % d.k, d.k @ d.k),
    # At a pole one version of JAX gives NaN, and another an infinity.
    lambda d: jnp.nan_to_num(lax.digamma(d.x), nan=9, posinf=9, neginf=9),
    lambda d: jnp.hamming(SIZE) * d.x,
    lambda d: lax.round(d.x, d.of(*lax.RoundingMethod)),
    lambda d: lax.nextafter(d.positive, d.x),
    lambda d: lax.clamp(d.x, d.x, d.x),
    lambda d: lax.select_n(d.k.astype(np.int32) % 3, d.x, d.x, d.x),
    lambda d: [d.any.astype(kind) for kind in (int, float, bool, np.int8, np.uint8)],
    lambda d: lax.bitcast_convert_type(d.positive.astype(np.float32), np.int32),
    lambda d: ((z := jnp.conj(d.finite + 1j * d.finite)).real, z.imag),
    lambda d: jnp.searchsorted(jnp.sort(d.x), d.x, side=d.of("left", "right")),
    lambda d: jnp.searchsorted(jnp.sort(d.x), d.x, side="right", method="compare_all"),
    lambda d: jnp.searchsorted(jnp.sort(d.x), d.x, side="left", method="compare_all"),
    lambda d: (lax.igamma(d.positive, d.positive), lax.igammac(d.positive, d.positive)),
    lambda d: (lax.betainc(d.positive, d.positive, d.positive / 9), lax.zeta(1 + d.positive, 2.0)),
    lambda d: (special.xlogy(d.k, d.x), special.xlog1py(d.k, d.x), special.log_ndtr(d.x)),
    lambda d: special.betaln(d.positive / 2, d.positive / 2),
    lambda d: lax.reshape(d.matrix, (2, 6), d.of(None, (1, 0))),
    lambda d: (d.matrix.T, d.matrix[::-1, 1::2], jnp.squeeze(d.matrix[:1]), jnp.copy(d.x)),
    lambda d: (jnp.split(d.x, [2, 7]), jnp.unstack(d.matrix, axis=d.axis), jnp.tile(d.matrix, 2)),
    lambda d: [join([d.matrix, d.matrix], d.axis) for join in (jnp.stack, jnp.concatenate)],
    lambda d: lax.broadcast_in_dim(d.x[:3], (3, 3), [d.axis]),
    lambda d: lax.pad(d.x, d.x[0], [(d.of(-2, 0, 3), d.of(-1, 2), d.of(0, 1))]),
    lambda d: lax.broadcasted_iota(float, (3, 4), d.axis) + jnp.empty((3, 4)) * 0,
    lambda d: lax.sort((d.k, d.x, d.x), num_keys=d.of(1, 2)),
    lambda d: jnp.einsum("abc,cbd->dba", d.finite.reshape(2, 3, 2), d.finite.reshape(2, 3, 2)),
    lambda d: lax.dot(d.k.astype(np.int8) * 9, d.k.astype(np.int8), preferred_element_type=int),
    lambda d: jnp.convolve(d.finite, d.finite[:3], d.of("full", "same", "valid")),
    lambda d: (jnp.linalg.cholesky(d.square), jnp.linalg.solve(d.square, d.finite[:3])),
    lambda d: (d.x[d.k], d.x.at[d.k].get(mode=d.mode), d.matrix[d.k[:, None], d.k]),
    lambda d: jnp.take_along_axis(d.matrix, d.k.reshape(3, 4), d.axis, mode=d.mode),
    lambda d: lax.dynamic_slice(d.matrix, d.k[:2], (2, 3)),
    lambda d: lax.dynamic_update_slice(d.matrix, d.matrix[:2, :2], d.k[:2]),
    lambda d: (d.x.at[d.places].set(d.x[:5]), d.x.at[d.places].apply(jnp.log)),
    lambda d: (d.k.at[d.places].apply(jnp.square), (d.k * d.k).at[d.places].apply(jnp.negative)),
    lambda d: lax.switch(d.k[0], [jnp.sin, jnp.negative, jax.checkpoint(jnp.tanh)], d.x),
    lambda d: lax.platform_dependent(d.x, cpu=jnp.cos, default=jnp.sin),
    lambda d: lax.fori_loop(0, d.k[0], lambda i, total: total + i * i, d.k),
    solved,
    scanned,
]


def program(operations, seed):
    def run(coarse, *inputs):
        floats, integers, results = list(inputs[:2]), list(inputs[2:]), []
        for step, operation in enumerate(operations):
            results.append(operation(Draws((seed, step), floats, integers)))
            for result in jax.tree.leaves(results[-1]):
                entries = jnp.resize(result, SIZE)
                if entries.dtype.kind == "f":
                    # Small multiples of 1/64 go on, so that last digits do not grow into errors.
                    small = jnp.where(abs(entries) < np.inf, entries.clip(-4, 4), entries)
                    floats.append(small + 0.00213 + coarse - coarse)
                else:
                    integers.append(entries.astype(int).clip(-14, 14))
        return jax.tree.leaves(results)

    return run


def programs(seed, dtype):
    """Between them, these use every operation once."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(OPERATIONS))
    for chosen in np.array_split(order, len(order) // STEPS):
        awkward = rng.permutation([*AWKWARD, *rng.integers(-64, 64, 2) / 64])
        floats = np.array([awkward, rng.integers(-192, 192, SIZE) / 64], dtype)
        integers = np.array([rng.integers(-14, 15, SIZE), rng.integers(-1, 4, SIZE)])
        coarse = np.array(1.5 / 64 / np.finfo(dtype).eps, dtype)
        arguments = coarse, *floats, *integers.astype(f"i{coarse.itemsize}")
        yield program([OPERATIONS[k] for k in chosen], rng.integers(2**31)), arguments


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2))])
def test_our_rules_and_rewrites_compute_what_jax_does(seed, dtype):
    tolerance = 2e-4 if dtype == np.float32 else 1e-10
    with jax.enable_x64(dtype == np.float64), classic_primitives(), np.errstate(all="ignore"):
        for function, arguments in programs(seed, dtype):
            traced = reference(function).trace(*arguments)
            expected = traced.lower().compile()(*arguments)
            rewritten = jax.extend.core.jaxpr_as_fun(mended(traced.jaxpr, parameters=3))
            found = Kernels().run(Engine.HOST, rewritten, (), *arguments)
            for ours, theirs in zip(found, expected, strict=True):
                assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
                assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10)


def test_the_programs_reach_every_rule():
    rules = {*elementwise._PLAIN, *elementwise._BY_EQUATION, *special_rules.SPECIAL}
    rules |= set(structural.STRUCTURAL)
    with classic_primitives():
        traces = [jax.make_jaxpr(f)(*arguments) for f, arguments in programs(0, np.float32)]
        traces += [mended(each, parameters=3) for each in traces]
    reached = {eqn.primitive.name for each in traces for eqn in equations(each.jaxpr)}
    in_this_jax = {name for name in rules if hasattr(lax, name.replace("-", "_") + "_p")}
    assert len(in_this_jax) > 100
    assert in_this_jax - reached == set()
