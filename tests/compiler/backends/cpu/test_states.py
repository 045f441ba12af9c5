"""Loops that carry a matrix and sum along its rows, which are compiled transposed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax

import jaxext as jx
from jaxext._compiler.backends.cpu.passes import states
from tests.kernels.helpers import as_kernel

READOUTS = {
    "sum": lambda h, c: (h * c).sum(-1),
    "product": lambda h, c: h @ c,
    "largest": lambda h, c: h.max(-1) + h.sum(-2)[..., :1],
    "picked row": lambda h, c: h.sum(-1) + jnp.take(h, c.argmax(), -2)[..., :1],
}
UPDATES = {
    "plain": lambda h, u: h,
    "branch": lambda h, u: lax.cond(u.ravel()[0] > 0, jnp.tanh, lambda h: h[..., ::-1], h),
    "cell": lambda h, u: h.at[..., 3, u.argmax() % 8].set(1.0),
    "reshaped": lambda h, u: h + 0.1 * jnp.swapaxes(h, -1, -2).reshape(h.shape),
}


def recurrence(readout, update, a, us, bs):
    def step(h, row):
        u, b = row
        h = UPDATES[update](jnp.exp(-a * a) * h + u[..., None] * b, u)
        return h, READOUTS[readout](h, b)

    h, ys = lax.scan(step, jnp.zeros_like(a), (us, bs))
    return h, ys


@pytest.fixture(autouse=True, scope="module")
def always_turned():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(states, "_GAIN", 0)
        yield


@settings(max_examples=12)
@given(
    st.sampled_from([(16, 8), (16, 16), (37, 9), (2, 32, 8), (1, 20, 24)]),
    st.sampled_from(list(READOUTS)),
    st.sampled_from(list(UPDATES)),
    st.sampled_from([5, 16, 70]),
)
def test_values_and_gradients(shape, readout, update, steps):
    rng, shapes = np.random.default_rng(0), (shape, (steps, *shape[:-1]), (steps, shape[-1]))
    args = [rng.uniform(-1, 1, x) for x in shapes]
    fn = lambda *xs: recurrence(readout, update, *xs)

    def both(fn):
        results, pull = jax.vjp(fn, *args)
        return *results, *pull(results)

    with jax.enable_x64():
        for x, y in zip(both(lambda *xs: tuple(as_kernel(fn, "cpu")(*xs))), both(fn), strict=True):
            np.testing.assert_allclose(x, y, 1e-9, 1e-9)


def test_a_state_in_scratch_memory():
    x = np.random.default_rng(0).integers(0, 9, (2, 12, 32, 8)).astype(np.float32)
    like = jax.ShapeDtypeStruct((2, 12, 32), x.dtype)

    @jx.kernel(out_shape=like, grid=2, scratch_shapes=[jax.ShapeDtypeStruct((32, 8), x.dtype)])
    def totals(x, out, state):
        def step(t, _):
            state[...] += x[jx.program_id(0), t]
            out[jx.program_id(0), t] = state[...].sum(1)

        state[...] = jnp.zeros((32, 8))
        lax.fori_loop(0, 12, step, None)

    np.testing.assert_array_equal(totals(x), x.cumsum(1).sum(-1))
