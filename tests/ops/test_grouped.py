import functools

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

from jaxext import ops
from tests.ops.helpers import HOMES, agree, blocks_of

rng = np.random.default_rng(0)
X, W = rng.normal(size=(400, 5)).astype(np.float32), rng.normal(size=(6, 5, 3)).astype(np.float32)


@functools.cache
def compiled(home):
    with blocks_of(home):
        fn = jax.jit(lambda *args: ops.grouped_matmul(*args))
        return fn.lower(X, W, np.zeros(6, np.int32)).compile()


@pytest.mark.parametrize("home", HOMES)
@given(
    st.lists(st.sampled_from([0, 0, 1, 64, 67, 128, 192, -4, 2**31 - 1]), min_size=6, max_size=6)
)
def test_any_sizes(home, sizes):
    expected, start = np.zeros((400, 3), np.float32), 0
    for w, size in zip(W, sizes, strict=True):
        rows = slice(start, start := start + max(size, 0))
        expected[rows] = X[rows] @ w
    found = compiled(home)(X, W, np.array(sizes, np.int32))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.sampled
@pytest.mark.parametrize("home", HOMES)
def test_it_is_ragged_dot(home):
    sizes = np.array([100, 0, 93, 2], np.int32)
    op, plain = (lambda x, w, f=f: f(x, w, sizes) for f in (ops.grouped_matmul, jax.lax.ragged_dot))
    agree(op, plain, [rng.normal(size=(200, 70)), rng.normal(size=(4, 70, 66))], home)


def test_a_group_does_not_see_another():
    x, w = X[:4].copy(), W[:3].copy()
    x[2:], w[1:] = np.nan, np.nan
    first = lambda x, w: ops.grouped_matmul(x, w, np.array([2, 0, 1]))[:2].sum()
    value, (dx, dw) = jax.value_and_grad(first, (0, 1))(x, w)
    np.testing.assert_allclose(value, (x[:2] @ w[0]).sum(), rtol=1e-5)
    assert np.isfinite(dx[:2]).all() and np.isfinite(dw[0]).all() and not dw[1].any()
