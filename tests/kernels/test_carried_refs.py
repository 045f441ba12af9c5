"""Refs that pass through loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import jaxext as jx
from tests.kernels.helpers import everywhere

X = np.arange(6.0, dtype=np.float32).reshape(3, 2)


def added(x, out, i):
    out[...] += x[i] ** 2
    return out


def fori(x, out):
    lax.fori_loop(0, 3, lambda i, out: added(x, out, i), out)


def traced_fori(x, out):
    lax.fori_loop(0, x[1, 1].astype(int), lambda i, c: (c[0], added(*c, i)), (x, out))


def uncounted_while(x, out):
    step = lambda c: (c[0] + 1, jax.jit(added)(x, c[1], c[0]))
    lax.while_loop(lambda c: c[1][1] < 20, step, (0, out))


def nested(x, out):
    inner = lambda i, out: lax.fori_loop(i, i + 1, lambda j, out: added(x, out, j), out)
    lax.fori_loop(0, 3, inner, out)


def scanned(x, out):
    lax.scan(lambda out, row: (added(row, out, ...), None), out, x)


@pytest.mark.sampled
@pytest.mark.parametrize("body", [fori, traced_fori, uncounted_while, nested, scanned])
def test_a_carried_ref(body):
    for kernel in (jx.pallas_call(body, X[0]), jx.kernel(body, out_shape=X[0], backend="xla")):
        assert_array_equal(kernel(X), (X**2).sum(0))
    assert_array_equal(jax.grad(lambda x: kernel(x).sum())(X), 2 * X)


@everywhere
def test_a_scan_over_the_rows_of_blocks(backend):
    def body(x, out):
        def step(total, rows):
            rows[1][...] = total + rows[0][...]
            return rows[1][...], None

        lax.scan(step, jnp.zeros(2), (x, out))

    spec = jx.BlockSpec((2, 2), lambda i: (i, 0))
    kernel = jx.kernel(body, out_shape=X, grid=2, in_specs=spec, out_specs=spec, backend=backend)
    assert_array_equal(kernel(X), [X[0], X[0] + X[1], X[2]])


@pytest.mark.parametrize(
    "body",
    [
        lambda a, b: lax.fori_loop(0, 3, lambda i, c: c[::-1], (a, b)),
        lambda a, b: lax.while_loop(lambda c: c[0][0, 0] < 0, lambda c: c[::-1], (a, b)),
    ],
)
def test_a_ref_that_is_picked_at_run_time_is_refused(body):
    def kernel(a, b):
        body(a, b)

    with pytest.raises(NotImplementedError, match=r"test_carried_refs.py:\d+ picks a ref"):
        jx.pallas_call(kernel, X)(X)
