"""Filters and pooling outside any loop, against XLA's own."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax

import jaxext as jx
from jaxext._compiler.frontend import reader, windows
from tests.fusion.helpers import assert_same, check, normal, total


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=12)
@given(
    window=st.tuples(st.integers(1, 6), st.integers(4, 6)),
    strides=pairs(1, 2),
    spread=pairs(1, 2),
    dilation=pairs(1, 2),
    padding=st.tuples(pairs(-1, 3), pairs(0, 3)),
    channels=pairs(1, 5),
    groups=st.integers(1, 3),
    layout=st.sampled_from(["NHWC", "NCHW"]),
    most=st.sampled_from([1, 20_000, windows.MAX_TILE]),
)
def test_thin_convolutions_whole_and_in_parts(
    window, strides, spread, dilation, padding, channels, groups, layout, most
):
    def f(x, w):
        numbers = layout, "HWIO", layout
        return lax.conv_general_dilated(x, w, strides, padding, spread, dilation, numbers, groups)

    sizes = {"N": 4, "H": 14, "W": 17, "C": channels[0] * groups}
    x, w = normal(*map(sizes.get, layout)), normal(*window, channels[0], channels[1] * groups) / 9
    reader._trace.cache_clear()  # An earlier trace may have had another limit.
    with mock.patch.object(windows, "MAX_TILE", most):
        check(f, x, w)
        assert_same(jax.grad(total(jx.fuse(f)), (0, 1))(x, w), jax.grad(total(f), (0, 1))(x, w))


@pytest.mark.no_region
def test_a_wide_convolution_stays_with_xla():
    check(
        lambda x, w: lax.conv(x, w, (1, 1), "SAME"),
        normal(2, 16, 9, 9),
        normal(16, 16, 3, 3),
        programs=0,
    )


def test_a_signal_with_no_axis_to_cut_is_one_program():
    check(jnp.convolve, normal(5000), normal(33), programs=1)


def test_the_gradient_of_a_filter_sums_a_long_signal_accurately():
    x = 1 + normal(400_000) / 100
    found = jax.grad(jx.fuse(lambda w: jnp.convolve(x, w, "valid").sum()))(normal(9))
    exact = [np.asarray(x, float)[8 - k : len(x) - k].sum() for k in range(9)]
    np.testing.assert_allclose(found, exact, 2e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize("fn", [lax.add, lax.max, lax.min])
@pytest.mark.parametrize(
    "layout",
    [
        ((7, 1, 9), (1, 1, 1), "SAME"),
        ((7, 1, 9), (1, 2, 1), [(3, 3), (1, 1), (4, 4)]),
        ((6, 2, 8), (2, 1, 1), [(3, 1), (0, 0), (-1, 4)], (1, 1, 2), (2, 1, 1)),
    ],
)
def test_large_windows_go_along_one_axis_at_a_time(layout, fn, dtype):
    x = (100 * normal(4, 30, 2, 40)).astype(dtype)
    ends = (-np.inf, np.inf) if dtype == "float32" else (-(2**15), 2**15 - 1)
    start = np.array({lax.add: 0, lax.max: ends[0], lax.min: ends[1]}[fn], dtype)
    check(jax.vmap(lambda x: lax.reduce_window(x, start, fn, *layout)), x)
