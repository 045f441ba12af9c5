import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxext as jx
from jaxext.ops import _blocks

#: The blocks of each kind of device, and a back end that can run them here.
HOMES = {
    "cpu": (jx.Target("cpu", "cpu", 2), "cpu"),
    "xla": (jx.Target("xla", "gpu", 132), "xla"),
    "triton": (jx.Target("triton", "gpu", 132), "cpu"),
}


@contextlib.contextmanager
def blocks_of(home):
    target, backend = HOMES[home]
    with mock.patch.object(_blocks, "target_of", lambda *_: target), jx.use_backend(backend):
        yield


def value_and_gradients(fn, args):
    out, pull_back = jax.vjp(fn, *args)
    weights = np.cos(np.arange(out.size)).reshape(out.shape).round(1)
    return out, *pull_back(jnp.asarray(weights, jnp.bfloat16).astype(out.dtype))


def agree(op, plain, args, home="cpu", tolerance=2e-5):
    """The value and every gradient."""
    args = [jnp.asarray(x, np.float32) for x in args]
    with blocks_of(home):
        found = jax.jit(lambda args: value_and_gradients(op, args))(args)
    expected = jax.jit(lambda args: value_and_gradients(plain, args))(args)
    for k, (x, y) in enumerate(zip(found, expected, strict=True)):
        assert np.isfinite(y).all()
        scale = np.abs(y).max(initial=1)
        np.testing.assert_allclose(x, y, 0, tolerance * scale, err_msg=f"result {k}")
