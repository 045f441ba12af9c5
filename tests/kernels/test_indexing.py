"""Which cells a kernel's indices and masks pick."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxext as jx
from tests.kernels.helpers import compiled, everywhere, f32, gradient, i32, in_place, run


@pytest.mark.sampled
@everywhere
@pytest.mark.parametrize("step", [2**30, -(2**30), 2**31 - 1, 2**29 + 2])
def test_index_arithmetic_that_wraps(backend, step):
    @jx.kernel(out_shape=(f32(8), f32(8)), backend=backend)
    def kernel(x, start, read, written):
        i = start[...] + jnp.arange(8) * step
        live = (i >= 0) & (i < 8)
        read[...] = jx.load(x, i, mask=live)
        jx.atomic_add(written, i, 1.0, mask=live)

    i = np.int32(3) + np.arange(8, dtype=np.int32) * np.int32(step)
    live = (i >= 0) & (i < 8)
    read, written = run(kernel, jnp.arange(8.0), 3)
    assert_array_equal(read, np.where(live, i, 0))
    assert_array_equal(written, np.bincount(i[live], minlength=8))


@compiled
@pytest.mark.parametrize("rounds, shared", [(30, True), (550, False)])
def test_long_and_shared_masks(backend, rounds, shared):
    @jx.kernel(out_shape=f32(8), backend=backend)
    def kernel(x, out):
        alive, a, b = x[...] > 0, x[...] < 6, jnp.arange(8) != 3
        for _ in range(rounds):
            alive = (alive & a) & (alive & b) if shared else alive & a & b
        jx.store(out, ..., jx.load(x, ..., mask=alive) ** 2, mask=alive)

    assert gradient(kernel, jnp.arange(8.0)).tolist() == [0, 2, 4, 0, 8, 10, 0, 0]


@compiled
@pytest.mark.parametrize("shape", [(2**24,), (2**13, 2**11), (2**8, 2**16)], ids=str)
def test_a_reshaped_ref_is_not_copied(backend, shape):
    @jx.kernel(out_shape=f32(), backend=backend)
    def kernel(x, i, out):
        out[...] = x.reshape(4096, 4096)[i[...], 1]

    x = np.arange(2**24, dtype=np.float32).reshape(shape)
    executable = jax.jit(kernel).lower(x, 7).compile()
    assert executable.memory_analysis().temp_size_in_bytes < 1024
    assert executable(x, 7) == 7 * 4096 + 1


X = np.array([1, 2, 3, 4], np.float32)


@everywhere
def test_strides_windows_and_negative_indices(backend):
    def body(starts, row, x, windows, last, evens):
        for k in range(2):
            at = starts[k] + jnp.arange(4)
            windows[k] = jx.load(x, jx.ds(starts[k], 4), mask=(at >= 0) & (at < 4))
        last[...] = jx.load(x, starts[0])
        evens[...] = jx.load(row, (slice(None), slice(None, None, 2)))
        jx.atomic_add(x, slice(None, None, 2), 10.0)

    kernel = in_place(body, backend, f32(2, 4), f32(), i32(1, 2))
    found = run(kernel, X, np.array([-1, 2]), np.array([[0, 1, 2]]))
    assert [x.tolist() for x in found] == [
        [11, 2, 13, 4],
        [[0, 1, 2, 3], [3, 4, 0, 0]],
        4,
        [[0, 2]],
    ]


@compiled
@pytest.mark.parametrize("index", [7, -5, 2**31 - 1, -(2**31)])
def test_out_of_range(backend, index):
    def body(at, x, number, integer):
        jx.store(x, at[0], 9.0)
        jx.atomic_add(x, jx.ds(at[0], 1), 9.0)
        number[...], integer[...] = x[at[0]], at[at[0]]

    x, number, integer = run(in_place(body, backend, f32(), i32()), X, np.array([index], np.int32))
    assert x.tolist() == X.tolist() and np.isnan(number) and integer == -(2**31)


@everywhere
def test_the_last_live_lane_of_a_store_wins(backend):
    def masked(at, x):
        jx.store(x, at[...], jnp.array([8.0, 9.0]), mask=jnp.array([True, False]))

    assert run(in_place(masked, backend), X, np.array([1, 1]))[0].tolist() == [1, 8, 3, 4]

    @jx.kernel(out_shape=f32(4), backend=backend)
    def scatter(x, at, out):
        jx.store(out, at[...], x[...])

    gradient = run(jax.grad(lambda x, at: scatter(x, at).sum()), X, np.array([0, 0, 1, 1]))
    assert gradient.tolist() == [0, 1, 0, 1]
