"""Linear algebra of any size, FFTs, windows, sorts, samplers and special functions, against XLA."""

import jax
import numpy as np
import pytest

from tests.compiler.backends.routines import ROUTINES
from tests.compiler.backends.test_linalg import as_kernel

QUICK = ["cholesky", "complex solve", "real fft", "convolution", "long sort", "gamma"]


def compare(found, expected, tolerance):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        scale = np.abs(np.nan_to_num(np.asarray(y), posinf=0, neginf=0)).max()
        np.testing.assert_allclose(x, y, 0, tolerance * scale if y.dtype.kind in "fc" else 0)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in ROUTINES]
)
def test_in_a_kernel(name):
    with jax.enable_x64():
        a = np.random.default_rng(0).normal(size=(19, 20, 20))
        compare(as_kernel(ROUTINES[name])(a), jax.jit(jax.vmap(ROUTINES[name]))(a), 1e-9)


@pytest.mark.parametrize("length", [5, 32, 35, 384, 385])
def test_each_method_of_sorting_keeps_equal_items_in_order(length):
    items = np.array([-np.inf, -1, -0.0, 0.0, 0.5, 2, np.inf, np.nan, -np.nan], np.float32)
    a = np.random.default_rng(length).choice(items, (19, length))
    values, order = as_kernel(lambda x: (jax.numpy.sort(x), jax.numpy.argsort(x)))(a)
    np.testing.assert_array_equal(order, np.argsort(a, stable=True))
    np.testing.assert_array_equal(values.view("u4"), np.sort(a, stable=True).view("u4"))
