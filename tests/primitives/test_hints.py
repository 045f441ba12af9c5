"""`multiple_of` and `max_contiguous`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxext as jx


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
