"""Edges at which a formula that is right for real numbers would not give JAX's floats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from tests.fusion.helpers import check, is_compiled

SIZES = [0.0, 1e-3, 0.5, 1, 4, 89, 1e4, 1e20, 3e38, np.inf]
PARTS = np.float32([*SIZES, *(-x for x in SIZES), np.nan])
GRID = np.stack(np.meshgrid(PARTS, PARTS), -1).view(np.complex64).ravel()
#: The versions of JAX disagree with each other where both parts are not finite.
GRID = GRID[np.isfinite(GRID.real) | np.isfinite(GRID.imag)]


def in_loop(f):
    """`f` of each row of its arguments, in a scan."""
    return lambda *xs: lax.map(lambda row: f(*row), [jnp.stack([x, x]) for x in xs])


def assert_same_parts(found, expected):
    """Each part to a rounding of the larger one, with the same infinities, NaN and zeros."""
    found, expected = np.asarray(found), np.asarray(expected)
    size = np.maximum(*(np.nan_to_num(abs(y), posinf=0) for y in (expected.real, expected.imag)))
    for x, y in ((found.real, expected.real), (found.imag, expected.imag)):
        is_finite = np.isfinite(y)
        np.testing.assert_array_equal(x[~is_finite], y[~is_finite])
        assert (abs(x[is_finite] - y[is_finite]) <= 2e-5 * size[is_finite] + 1e-37).all()
        np.testing.assert_array_equal(np.signbit(x[y == 0]), np.signbit(y[y == 0]))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name", "abs cos exp log reciprocal rsqrt sign sin sqrt square tan tanh".split()
)
def test_the_cuts_and_edges_of_a_complex_function(name):
    f = in_loop(getattr(lax, name))
    assert is_compiled(jx.fuse(f), GRID)
    assert_same_parts(jx.fuse(f)(GRID), jax.jit(f)(GRID))


@pytest.mark.parametrize("op", [lax.div, lax.pow])
def test_complex_quotients_and_powers(op):
    others = np.complex64([0, 0.5, -1, 2j, 1 - 1j, np.inf, complex(-0.0, -0.0)])
    z = GRID[~(abs(GRID) > 100) | np.isinf(GRID)]
    args, f = (np.repeat(z, len(others)), np.tile(others, len(z))), in_loop(op)
    assert is_compiled(jx.fuse(f), *args)
    np.testing.assert_allclose(jx.fuse(f)(*args), jax.jit(f)(*args), 1e-4)


def test_the_root_of_a_negated_real_number():
    f = in_loop(lambda k: jnp.sqrt(-k.astype(jnp.complex64)))
    check(f, jnp.full(3, 4.0))
    np.testing.assert_allclose(jx.fuse(f)(jnp.full(3, 4.0)), 2j, 1e-6)


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="this version of JAX lacks it")
def test_fma_rounds_once():
    f, x = in_loop(lax.fma), np.full(9, 1 + 2**-12, np.float32)
    assert is_compiled(jx.fuse(f), x, x, -x * x)
    np.testing.assert_array_equal(jx.fuse(f)(x, x, -x * x), 2**-24)


def test_a_reversed_scan_adds_in_its_own_order():
    def f(xs):
        return lax.scan(lambda h, x: (h.at[:2].add(x), None), jnp.zeros(40), xs, reverse=True)[0]

    xs = np.float32([1, 1e8, -1e8])
    check(f, xs)
    assert jx.fuse(f)(xs)[0] == 1


def test_a_long_cumlogsumexp_keeps_its_small_terms():
    f, x = in_loop(lax.cumlogsumexp), jnp.zeros(100_000)
    assert is_compiled(jx.fuse(f), x)
    np.testing.assert_allclose(jx.fuse(f)(x)[0], np.log(np.arange(1, len(x) + 1)), 0, 2e-5)


@pytest.mark.parametrize("divisor", [3.0, 0.1, -7e-30, 0.0, np.inf])
def test_a_division_by_a_constant_rounds_as_under_jit(divisor):
    def f(x):
        y = in_loop(lambda x: x / divisor)(x)
        return y, jnp.floor(y) / divisor

    x = np.arange(-500, 500, dtype=np.float32) * np.float32(0.3)
    np.testing.assert_array_equal(jx.fuse(f)(x), jax.jit(f)(x))


@pytest.mark.parametrize("name", ["maximum", "minimum"])
def test_the_extremes_of_two_scalars_keep_nan_and_the_signs_of_zeros(name):
    def f(x, y):  # XLA would keep a loop that had only scalars.
        return lax.scan(
            lambda c, xy: (jnp.roll(c, 1), getattr(jnp, name)(*xy)), jnp.ones(9), (x, y)
        )

    x, y = (z.ravel() for z in np.meshgrid(PARTS, PARTS))
    found, expected = np.asarray(jx.fuse(f)(x, y)[1]), getattr(np, name)(x, y)
    np.testing.assert_array_equal(found, expected)
    signs = (np.logical_and if name == "maximum" else np.logical_or)(np.signbit(x), np.signbit(y))
    np.testing.assert_array_equal(*(z[(x == 0) & (y == 0)] for z in (np.signbit(found), signs)))
