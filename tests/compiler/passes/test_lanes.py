"""Programs that run as the lanes of a vector, against NumPy's loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax import lax

import jaxext as jx


def vectorised(kernel, *args):
    return jx.explain(kernel, *args).kernels[-1].vectorised


@jx.kernel(
    out_shape=lambda x: (x, x[:8]), grid=len, scratch_shapes=jax.ShapeDtypeStruct((8,), jnp.int32)
)
def collatz(x, steps, seen, own):
    def step(state):
        n, count = state
        own[n % 8] += 1
        jx.atomic_add(seen, n % 8, 1, mask=n % 4 == 0)
        return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    count = lax.while_loop(lambda s: s[0] > 1, step, (x[jx.program_id(0)], 0))[1]
    steps[jx.program_id(0)] = lax.fori_loop(0, count % 9, lambda i, total: total + own[i], count)


@pytest.fixture
def always_lanes(monkeypatch):
    """Without AVX-512, programs that scatter as they diverge are faster one by one."""
    monkeypatch.setattr("jaxext._compiler.costs.rates.LANES_GAIN", 0)


@pytest.mark.usefixtures("always_lanes")
@given(st.integers(0, 2**31), st.sampled_from([16, 37, 200]))
def test_lanes_that_diverge(seed, length):
    x = np.random.default_rng(seed).integers(-2, 99, length, np.int32)
    steps, seen = np.zeros_like(x), np.zeros(8, np.int32)
    for p, n in enumerate(x):
        own, count = np.zeros(8, int), 0
        while n > 1:
            own[n % 8] += 1
            seen[n % 8] += n % 4 == 0
            n, count = n // 2 if n % 2 == 0 else 3 * n + 1, count + 1
        steps[p] = count + own[: count % 9].sum()
    np.testing.assert_equal(jax.device_get(collatz(x)), (steps, seen))


@pytest.mark.usefixtures("always_lanes")
def test_the_report_names_the_masks():
    assert "with masks" in vectorised(collatz, np.zeros(200, np.int32))


@pytest.mark.parametrize("order", [1, -1])
def test_the_axis_is_the_one_that_is_contiguous(order):
    @jx.kernel(out_shape=lambda x: x, grid=(40, 50)[::order])
    def double(x, out):
        at = (jx.program_id(0), jx.program_id(1))[::order]
        out[at] = 2 * x[at]

    x = np.arange(2000.0, dtype=np.float32).reshape(40, 50)
    np.testing.assert_array_equal(double(x), 2 * x)
    assert "an axis of 50" in vectorised(double, x)


@pytest.mark.sampled
@pytest.mark.parametrize("shared", [(), (0,), (1,)])
def test_products_of_small_matrices(shared):
    @jx.kernel(out_shape=jax.ShapeDtypeStruct((37, 3, 9), jnp.float32), grid=37)
    def product(a, b, out):
        a, b = (x[0 if k in shared else jx.program_id(0)] for k, x in enumerate((a, b)))
        out[jx.program_id(0)] = lax.fori_loop(
            0,
            9,
            lambda i, c: jnp.sin(c + (a + i * (0 not in shared)) @ (b + i)),
            0 * out[jx.program_id(0)],
        )

    a, b = (
        np.random.default_rng(0).normal(size=s).astype(np.float32) / 9
        for s in ((37, 3, 2), (37, 2, 9))
    )
    with jx.use_backend("debug"):
        expected = product(a, b)
    np.testing.assert_allclose(product(a, b), expected, atol=1e-3)
    assert "programs at a time" in vectorised(product, a, b)


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(-2, 3), st.integers(0, 2)), min_size=2, max_size=4),
    st.booleans(),
)
def test_the_gradient_of_a_stencil(shifts, by_rows):
    n, m = 20, 30

    @jx.kernel(
        out_shape=jax.ShapeDtypeStruct((n, m), jnp.float32), grid=(n,) if by_rows else (n, m)
    )
    def stencil(u, out):
        i, j = jx.program_id(0), jnp.arange(m) if by_rows else jx.program_id(1)
        taps = (
            jx.load(u, (i + a, j + b), mask=(0 <= i + a) & (i + a < n), other=0.0)
            for a, b in shifts
        )
        out[i, j] = sum((k + 1) * x for k, x in enumerate(taps))

    seed, expected = (
        np.random.default_rng(0).normal(size=(n, m)).astype(np.float32),
        np.zeros((n + 5, m + 2)),
    )
    for k, (a, b) in enumerate(shifts):
        expected[2 + a :][:n, b : b + m] += (k + 1) * seed
    (found,) = jax.vjp(stencil, jnp.zeros((n, m + 2)))[1](seed)
    np.testing.assert_allclose(found, expected[2:-3], atol=1e-5)


@pytest.mark.usefixtures("always_lanes")
@given(
    st.sampled_from([(2, 2), (2, 3), (3, 3), (3, 1, 2), (4, 4), (2, 2, 2), (7, 5)]),
    st.sampled_from([16, 37, 300]),
    st.sampled_from([np.float32, np.int8, np.bool_]),
)
def test_small_matrices_that_move_as_rows(shape, length, dtype):
    x = np.random.default_rng(length).integers(0, 3, (length, *shape)).astype(dtype)

    @jx.kernel(out_shape=(x, jax.ShapeDtypeStruct((3, *shape), np.int32)), grid=length)
    def flipped(x, out, sums):
        i = jx.program_id(0)
        jx.store(out, i, jnp.flip(x[length - 1 - i]), mask=i % 5 > 0)
        jx.atomic_add(sums, i % 3, x[i].astype(np.int32))

    out = np.flip(x).copy()
    out[::5] = 0
    sums = np.stack([x[k::3].sum(0) for k in range(3)])
    np.testing.assert_equal(jax.device_get(flipped(x)), (out, sums))


@pytest.mark.sampled
@pytest.mark.usefixtures("always_lanes")
@pytest.mark.parametrize("batch, sides", [(7, (48, 40)), (8, (65, 64)), (6, (70, 50))])
def test_the_weights_gradient_sums_over_steps_and_lanes(batch, sides):
    def loss(w, xs):
        step = lambda h, x: (jnp.tanh(jnp.concatenate([h, x]) @ w), None)
        return jax.vmap(lambda xs: lax.scan(step, jnp.zeros(sides[1]), xs)[0])(xs).sum()

    rng = np.random.default_rng(batch)
    w, xs = (
        np.float32(rng.normal(size=shape)) for shape in (sides, (batch, 17, sides[0] - sides[1]))
    )
    found, expected = (jax.jit(jax.grad(f))(w / 20, xs) for f in (jx.fuse(loss), loss))
    np.testing.assert_allclose(found, expected, atol=1e-4)
