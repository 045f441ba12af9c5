"""A grid whose size is known only at run time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import jaxext as jx

BACKENDS = ["cpu", "xla", "debug"]
X = np.linspace(0.5, 2, 1400, dtype=np.float32).reshape(700, 2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_the_programs_below_the_size_run(backend):
    shapes = X, jax.ShapeDtypeStruct((), jnp.int32)

    @jx.kernel(out_shape=shapes, grid=lambda x, n: (n, 2), backend=backend)
    def square(x, n, out, count):
        at = jx.program_id(0), jx.program_id(1)
        out[at] = x[at] ** 2 * jx.num_programs(0)
        jx.atomic_add(count, (), 1)

    run = jax.jit(square)
    slope = jax.jit(jax.grad(lambda x, n: square(x, n)[0].sum()))
    for n in (-3, 0, 1, 255, 256, 257, 700):
        live = np.arange(700)[:, None] < n
        out, count = run(X, n)
        np.testing.assert_allclose(out, live * X**2 * n, 1e-6)
        np.testing.assert_allclose(slope(X, n), live * 2 * X * n, 1e-6)
        assert count == 2 * max(n, 0)
    np.testing.assert_array_equal(jax.vmap(run, (None, 0))(X, jnp.array([3, 600]))[1], [6, 1200])


@pytest.mark.parametrize("backend", BACKENDS)
def test_scratch_lives_on_along_a_sequential_axis(backend):
    def body(x, out, total):
        at = jx.program_id(0), jx.program_id(1)
        total[...] += x[at]
        out[at] = total[...]

    @jax.jit
    def running(x, n, m):
        settings = dict(grid=(n, m), sequential=0, scratch_shapes=X[0, 0], backend=backend)
        return jx.kernel(body, out_shape=x, **settings)(x)

    expected = np.zeros_like(X)
    expected[:300, :1] = X[:300, :1].cumsum(0)
    np.testing.assert_allclose(running(X, 300, 1), expected, 1e-5)


def test_a_pallas_call_agrees_with_pallas():
    def body(x, out):
        out[...] = out[...] * 0.5 + x[...] / pl.num_programs(0)

    def run(call, x, n):
        specs = dict(in_specs=[pl.BlockSpec((1, 2), lambda i: (i, 0))], out_specs=pl.BlockSpec())
        start = lambda x, out: (
            pl.when(pl.program_id(0) == 0)(lambda: out.__setitem__(..., x[...])),
            body(x, out),
        )[1]
        return call(
            start, jax.ShapeDtypeStruct((1, 2), x.dtype), grid=(n,), interpret=True, **specs
        )(x)

    ours, theirs = (
        jax.jit(run, static_argnums=0)(call, X, 300) for call in (jx.pallas_call, pl.pallas_call)
    )
    np.testing.assert_allclose(ours, theirs, 1e-6)
