"""`when`, outside a kernel."""

import jax
import pytest

import jaxext as jx


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["static", "traced"])
def test_when(flag, wrap):
    def double(x, flag):
        ref = jax.new_ref(x)
        jx.when(flag)(lambda: jx.store(ref, (), 2 * x))
        return ref[...]

    assert jax.value_and_grad(wrap(double))(3.0, flag) == ((6, 2) if flag else (3, 1))
