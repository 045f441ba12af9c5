"""`dot`, the product of two tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxext as jx


@pytest.mark.parametrize(
    "a, b, dtype, result",
    [
        (16777217, 1, "int32", "int32"),
        (100, -100, "int8", "int32"),
        (65535, 65535, "uint16", "uint32"),
        (1, 1, "bool", "int32"),
        (255, 255, "bfloat16", "float32"),
        (2047, 2047, "float16", "float32"),
        (2**53 - 1, 1, "float64", "float64"),
        (2**60 + 1, 3, "int64", "int64"),
        (1j, 2 + 1j, "complex64", "complex64"),
    ],
)
def test_dot_is_exact(a, b, dtype, result):
    with jax.enable_x64(dtype in ("float64", "int64")):
        out = jx.dot(jnp.array([[a]], dtype), jnp.array([[b]], dtype))
        assert (out.item(), out.dtype) == (a * b, result)


@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_dot_transposes(trans_a, trans_b):
    a, b = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)
    out = jx.dot(a.T if trans_a else a, b.T if trans_b else b, trans_a, trans_b, allow_tf32=False)
    assert_array_equal(out, a @ b)
