"""A common mistake in a body gets the user's line, and the corrected code."""

import jax.numpy as jnp
import pytest

import jaxext as jx
from tests.kernels.helpers import f32


def _unread(x, n, dt, out):
    out[0] = x[0] * dt


def _python_if(x, n, dt, out):
    if x[0] > 0:
        out[0] = 1.0


def _python_range(x, n, dt, out):
    for i in range(n[0]):
        out[i] = 1.0


def _traced_slice(x, n, dt, out):
    i = n[0]
    out[:2] = x[i : i + 2]


def _other_dtype(x, n, dt, out):
    out[0] = n[0] + 1


@pytest.mark.parametrize(
    "body, corrected",
    [
        (_unread, "`out[0] = x[0] * dt[...]`"),
        (_python_if, "`@jx.when(x[0] > 0)`"),
        (_python_range, "`jax.lax.fori_loop(0, n[0], lambda i"),
        (_traced_slice, "`out[:2] = x[jx.ds(i, 2)]`"),
        (_other_dtype, "`out[0] = (n[0] + 1).astype(out.dtype)`"),
    ],
)
def test_a_mistake_gets_its_line_and_the_corrected_code(body, corrected):
    with pytest.raises((TypeError, ValueError, IndexError), match=r"mistakes.py:\d+") as caught:
        jx.kernel(body, out_shape=f32(4))(jnp.ones(4), jnp.arange(4), jnp.float32(1))
    assert corrected in str(caught.value)
