import jax
import jax.numpy as jnp
import pytest


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """Call `body(ref, *args)`, and return the ref's final value and the result."""

    def call(body, array, *args):
        ref = jax.new_ref(jnp.asarray(array))
        out = (jax.jit(body) if request.param == "jit" else body)(ref, *map(jnp.asarray, args))
        return ref[...].tolist(), None if out is None else out.tolist()

    return call
