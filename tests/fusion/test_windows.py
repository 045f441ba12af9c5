"""Filters and pooling outside any loop, against XLA's own."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax

import jaxext as jx
from jaxext._compiler.frontend import patches, reader, windows
from tests.fusion.helpers import assert_same, check, normal, text_of, total
from tests.kernels.helpers import as_kernel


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


@pytest.mark.slow
@settings(max_examples=16)
@given(st.data())
def test_wide_convolutions_whole_and_in_bands(data):
    spatial = "HWD"[: data.draw(st.integers(1, 3))]

    def each(items):
        return data.draw(st.tuples(*[items] * len(spatial)))

    def layout(first, second):
        usual = st.sampled_from([first + spatial + second, first + second + spatial])
        return "".join(data.draw(usual | st.permutations(first + second + spatial)))

    strides, spread, dilation = (each(st.sampled_from([1, 1, 2])) for _ in range(3))
    padding, window = each(pairs(-1, 2)), dict(zip(spatial, each(st.integers(1, 3)), strict=True))
    numbers = layout("N", "C"), layout("O", "I"), layout("N", "C")
    channels, filters = (data.draw(st.sampled_from(n)) for n in ([1, 3, 9, 16], [9, 20]))
    sizes = {"N": data.draw(st.sampled_from([1, 5])), "H": 13, "W": 8, "D": 7, "C": channels}
    x = normal(*map(sizes.get, numbers[0]))
    w = normal(*map((window | {"I": channels, "O": filters}).get, numbers[1])) / 9

    def f(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, spread, dilation, numbers)

    def both(x, w):
        return f(x, w), jax.grad(total(f), (0, 1))(x, w)

    reader._trace.cache_clear()
    with mock.patch.object(patches, "_BAND_CELLS", data.draw(st.sampled_from([1, 2000, 2**16]))):
        assert_same(as_kernel(both, "cpu")(x, w), both(x, w))
    assert_same(jx.fuse(both)(x, w), both(x, w))


@pytest.mark.by_estimates
def test_a_convolutional_network_takes_each_image_through_all_its_layers():
    def loss(filters, x):
        for w in filters:
            x = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = lax.reduce_window(jnp.tanh(x), -jnp.inf, lax.max, *[(1, 2, 2, 1)] * 2, "VALID")
        return x.sum()

    args = [normal(3, 3, 3, 16) / 5, normal(3, 3, 16, 32) / 12], normal(32, 16, 16, 3)
    fused = jax.value_and_grad(jx.fuse(loss))
    assert_same(jax.jit(fused)(*args), jax.value_and_grad(loss)(*args))
    assert "stablehlo.convolution" not in text_of(fused, *args)


@pytest.mark.no_region
def test_a_convolution_whose_filters_leave_the_cache_stays_with_xla():
    x, w = normal(8, 256, 9, 9), normal(256, 256, 3, 3)
    check(lambda x, w: jnp.tanh(lax.conv(x, w, (1, 1), "SAME")), x, w / 50, programs=0)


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
