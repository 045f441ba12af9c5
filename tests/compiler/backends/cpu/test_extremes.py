"""Maxima and minima of floats, which `cpu` may take of integers in the same order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from tests.kernels.helpers import as_kernel

CELLS = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.5, -1.5, 3e38, -3e38]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "shape, axis", [((4, 4), 1), ((8, 8), 1), ((5, 40), 0), ((9, 37), 1), ((70_000,), 0)]
)
def test_nan_wins_and_zeros_keep_their_order(shape, axis, dtype):
    with jax.enable_x64():
        run = jax.jit(as_kernel(lambda x: (x.max(axis), x.min(axis)), "cpu"))

        @settings(max_examples=25)
        @given(st.lists(st.sampled_from(CELLS), min_size=1, max_size=3), st.integers(0, 99))
        def check(cells, seed):
            x = np.random.default_rng(seed).choice(np.array(cells, dtype), shape)
            high, low = run(jnp.asarray(x))
            np.testing.assert_array_equal(high, x.max(axis))
            np.testing.assert_array_equal(low, x.min(axis))
            signs = np.signbit(x)
            np.testing.assert_array_equal(np.signbit(high)[high == 0], signs.all(axis)[high == 0])
            np.testing.assert_array_equal(np.signbit(low)[low == 0], signs.any(axis)[low == 0])

        check()
