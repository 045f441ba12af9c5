"""`dot`, the hints, `when` and `cdiv`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxext.primitives as jx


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


@pytest.mark.parametrize("hint", [jx.multiple_of, jx.max_contiguous])
def test_hints_are_the_identity(hint):
    x = jnp.arange(8).reshape(2, 4)
    assert_array_equal(hint(x, (1, 4)), x)
    assert_array_equal(jax.jit(jax.vmap(lambda row: hint(row, 4)))(x), x)
    assert jax.grad(lambda y: hint(y, 2) ** 2)(3.0) == 6


def test_a_batch_axis_gets_no_promise():
    rows = jax.make_jaxpr(jax.vmap(lambda x: jx.max_contiguous(x, 4), 1))(np.zeros((4, 2), int))
    assert "max_contiguous[values=(4, 1)]" in str(rows)
    cells = jax.make_jaxpr(jax.vmap(lambda x: jx.multiple_of(x, 4)))(np.zeros(2, int))
    assert "multiple_of[values=(4,)]" in str(cells)


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["static", "traced"])
def test_when(flag, wrap):
    def double(x, flag):
        ref = jax.new_ref(x)
        jx.when(flag)(lambda: jx.store(ref, (), 2 * x))
        return ref[...]

    assert jax.value_and_grad(wrap(double))(3.0, flag) == ((6, 2) if flag else (3, 1))


def test_cdiv():
    assert [jx.cdiv(n, 4) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert jx.cdiv(jnp.int32(2**31 - 1), 4) == 2**29
    assert jx.cdiv(jnp.uint8(255), 2) == 128
