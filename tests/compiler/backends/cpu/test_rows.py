"""Tiles with short or odd rows, which are shuffled or turned to fill vectors, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax import lax

import jaxext as jx
from tests.kernels.helpers import as_kernel

DTYPES = st.sampled_from(["float32", "float64", "int32", "int16", "uint8", "bool"])
STEPS = {
    "reverse": lambda xp, x: x[..., ::-1],
    "interleave": lambda xp, x: xp.stack([x, x[::-1]], -1).reshape(*x.shape[:-1], -1),
    "repeat": lambda xp, x: xp.repeat(x, 3, -1),
    "flatten": lambda xp, x: xp.stack([x, x[::-1]], -1).reshape(-1),
    "turn": lambda xp, x: xp.swapaxes(x, 0, -1),
    "largest": lambda xp, x: x.max(-1),
    "first": lambda xp, x: (x > 3).argmax(-1),
    "first without": lambda xp, x: (x > 0).argmin(0),
    "among": lambda xp, x: (x[..., None] == xp.arange(0, 33, 3)).any(-1),
    "product": lambda xp, x: x.astype("float32") @ xp.arange(5.0 * x.shape[-1]).reshape(-1, 5),
}


def numbers(shape, dtype):
    return np.random.default_rng(shape).integers(0, 6, shape).astype(dtype)


@given(
    st.sampled_from([(37,), (64,), (33, 9), (50, 16), (3, 40)]),
    st.integers(2, 13),
    DTYPES,
    st.lists(st.sampled_from(list(STEPS)), min_size=3, max_size=3),
)
def test_one_program(outer, row, dtype, names):
    x = numbers((*outer, row), dtype)
    with jax.enable_x64():
        found = as_kernel(lambda x: [STEPS[name](jnp, x) for name in names], "cpu")(x)
    for name, y in zip(names, found, strict=True):
        np.testing.assert_array_equal(y, STEPS[name](np, x), name)


@given(st.sampled_from([(5,), (6,), (7,), (2, 3), (8,), (13,), (21,)]), DTYPES, st.integers(17, 99))
def test_a_row_for_each_program(row, dtype, count):
    @jx.kernel(out_shape=lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), grid=len, backend="cpu")
    def rising(x, out):
        own = x[jx.program_id(0)]
        out[jx.program_id(0)] = jnp.maximum(own[::-1], own[0])

    x = numbers((count, *row), dtype)
    with jax.enable_x64():
        np.testing.assert_array_equal(rising(x), np.maximum(x[:, ::-1], x[:, :1]))


@pytest.mark.sampled
@pytest.mark.parametrize("n", [256, 1025, 700, 1024, 5000, 257])
def test_the_running_totals_of_a_lone_series(n):
    def fn(x, k, spoiled):
        return (
            lax.cumsum(x),
            lax.cumsum(k[None], 1, reverse=True)[0],
            lax.cumprod(1 + x / 99),
            lax.cumlogsumexp(x),
            lax.cummax(spoiled),
            lax.cummin(k),
        )

    x, k = np.random.default_rng(n).normal(size=n), numbers((n,), "int32") - np.arange(n) // 9
    spoiled = np.where(np.arange(n) == n - 40, np.nan, x)
    expected = [np.cumsum(x), np.cumsum(k[::-1])[::-1], np.cumprod(1 + x / 99)]
    expected += [np.logaddexp.accumulate(x), np.maximum.accumulate(spoiled)]
    with jax.enable_x64():
        found = as_kernel(fn, "cpu")(x, k, spoiled)
    for a, b in zip(found, [*expected, np.minimum.accumulate(k)], strict=True):
        np.testing.assert_allclose(a, b, 1e-10, 1e-10)


@pytest.mark.sampled
@pytest.mark.parametrize("n", [12, 15, 29])
def test_totals_of_an_odd_width_that_spans_registers(n):
    a = expected = numbers((n, n), "float64") / n / 3
    for _ in range(4):
        expected = a @ expected[0] + expected.max(0) * a
    step = lambda a: lambda _, x: a @ x[0] + x.max(0) * a
    with jax.enable_x64():
        found = as_kernel(lambda a: lax.fori_loop(0, 4, step(a), a), "cpu")(a)
    np.testing.assert_allclose(found, expected, 1e-12)


@pytest.mark.parametrize("count", [32, 100])
def test_a_loop_of_each_program_reads_part_of_its_row(count):
    @jx.kernel(out_shape=jax.ShapeDtypeStruct((count,), np.int32), grid=count, backend="cpu")
    def steps(x, out):
        part = x[jx.program_id(0)][1:4]
        out[jx.program_id(0)] = lax.while_loop(lambda n: (n * part < 20).all(), lambda n: n + 1, 0)

    x = numbers((count, 8), "int32") + 1
    np.testing.assert_array_equal(steps(x), np.ceil(20 / x[:, 1:4].max(1)))


@given(st.integers(2, 70), st.integers(0, 69))
def test_any_and_all_see_each_lane(length, place):
    one = np.arange(length) == place
    fn = as_kernel(lambda x: (x.any(), (~x).all(), x.all(), (x | ~x).all()), "cpu")
    assert tuple(map(bool, fn(one))) == (one.any(), not one.any(), False, True)
