"""The inline functions against NumPy in the next wider precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx

SPECIAL = [0.0, -0.0, 1, -1, 2, 0.5, np.inf, -np.inf, np.nan, 88.7, 88.8, 709.7, 709.8, -87, -708]


def samples(seed, dtype):
    rng = np.random.default_rng(seed)
    wide = rng.choice([-1, 1], 3000) * 10 ** rng.uniform(-30, 30, 3000)
    special = np.tile(SPECIAL, len(SPECIAL)) if seed else np.repeat(SPECIAL, len(SPECIAL))
    near = [rng.normal(size=3000) * scale for scale in (0.1, 1, 30, 1e4)]
    return np.concatenate([special, wide, *near, np.arange(100) * np.pi / 2]).astype(dtype)


@pytest.mark.parametrize("dtype, wider", [(np.float32, np.float64), (np.float64, np.longdouble)])
@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "arctan2", "power"]
)
def test_within_four_ulps(name, dtype, wider):
    args = [samples(seed, dtype) for seed in range(getattr(np, name).nin)]

    @jx.kernel(out_shape=lambda x, *_: x, backend="cpu")
    def apply(*refs):
        refs[-1][...] = getattr(jnp, name)(*(ref[...] for ref in refs[:-1]))

    with jax.enable_x64():
        found = np.asarray(apply(*args))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*(x.astype(wider) for x in args)).astype(dtype)
    limits = np.finfo(dtype)
    np.testing.assert_allclose(found, expected, rtol=4 * limits.eps, atol=limits.tiny)
    np.testing.assert_array_equal(*(np.signbit(x[expected == 0]) for x in (found, expected)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_large_angles_close_to_a_quarter_turn(name, dtype):
    """They are sorted, so that most vectors hold none that is left to the C library."""
    turns = np.sort(np.round(2 ** np.random.default_rng(0).uniform(0, 44, 200_000)))
    x = (turns[:, None] + [0, 0.5, 0.3]).ravel() * (np.pi / 2)
    x = np.concatenate([x, -x]).astype(dtype)

    @jx.kernel(out_shape=lambda x: x, backend="cpu")
    def apply(x, out):
        out[...] = getattr(jnp, name)(x[...])

    with jax.enable_x64():
        found = np.asarray(apply(x))
    np.testing.assert_allclose(found, getattr(np, name)(x.astype(float)), 4 * np.finfo(dtype).eps)


def test_tanh_reaches_one_and_never_passes_it():
    @jx.kernel(out_shape=lambda x: x, backend="cpu")
    def apply(x, out):
        out[...] = jnp.tanh(x[...])

    x = np.linspace(-20, 20, 400_001, dtype=np.float32)
    found = np.asarray(apply(x))
    np.testing.assert_allclose(found, np.tanh(x.astype(float)), 4 * np.finfo(np.float32).eps)
    assert np.abs(found).max() == 1
    np.testing.assert_array_equal(found[np.abs(x) > 9.5], np.sign(x[np.abs(x) > 9.5]))


@pytest.mark.parametrize("divisor", [None, 1, 64])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_remainder_is_exact(dtype, divisor):
    x, y = samples(0, dtype), samples(1, dtype)

    @jx.kernel(out_shape=lambda x, y: x, backend="cpu")
    def apply(x, y, out):
        out[...] = jax.lax.rem(x[...], dtype(divisor) if divisor else y[...])

    with jax.enable_x64(), np.errstate(all="ignore"):
        found, expected = np.asarray(apply(x, y)), np.fmod(x, dtype(divisor) if divisor else y)
    np.testing.assert_allclose(found, expected, 0, np.finfo(dtype).tiny)
    np.testing.assert_array_equal(*(np.signbit(z[expected == 0]) for z in (found, expected)))


@pytest.mark.parametrize("dtype, wider", [(np.float32, np.float64), (np.float64, np.longdouble)])
def test_small_constant_powers(dtype, wider):
    x, exponents = samples(0, dtype), np.arange(-3, 3.5, 0.5)
    x = np.concatenate([x, np.float32([3e38, -3e38, 2e-38, 7e-20])])

    @jx.kernel(out_shape=lambda x: [x] * len(exponents), backend="cpu")
    def apply(x, *outs):
        for out, exponent in zip(outs, exponents, strict=True):
            out[...] = x[...] ** float(exponent)

    with jax.enable_x64(), np.errstate(all="ignore"):
        found = np.asarray(apply(x))
        # NumPy takes a scalar exponent of one half for a square root, which differs at -inf.
        expected = np.power(*(z.astype(wider) for z in np.meshgrid(x, exponents))).astype(dtype)
    limits = np.finfo(dtype)
    np.testing.assert_allclose(found, expected, rtol=4 * limits.eps, atol=limits.tiny)
    np.testing.assert_array_equal(*(np.signbit(z[expected == 0]) for z in (found, expected)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_every_narrow_float_rounds_as_in_numpy(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = x.astype(np.float32)
        is_normal = (wide == 0) | ~(np.abs(wide) < 2.0**-120)  # XLA too flushes the others.
        rounded = (wide * np.float32(dtype(1.3))).astype(dtype)

    @jx.kernel(out_shape=(x, x, x), backend="cpu")
    def apply(x, negated, size, product):
        negated[...], size[...], product[...] = -x[...], abs(x[...]), x[...] * dtype(1.3)

    negated, size, product = (np.asarray(y).astype(np.float32) for y in apply(x))
    np.testing.assert_array_equal(negated, -wide)
    np.testing.assert_array_equal(size, np.abs(wide))
    np.testing.assert_array_equal(product[is_normal], rounded.astype(np.float32)[is_normal])
