"""Small kernels that are easy to get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from tests.kernels.helpers import assert_close, compiled, everywhere, f32, i32, run

X = np.array([1, 2, 3, 4], np.float32)


def in_place(body, backend, *out_shape):
    """A kernel whose first output starts as its first argument, which the body does not see."""
    return lambda x, *rest: jx.kernel(
        lambda _, *refs: body(*refs),
        out_shape=(x, *out_shape),
        input_output_aliases={0: 0},
        backend=backend,
    )(x, *rest)


@everywhere
def test_repeated_indices(backend):
    def body(at, lanes, counts, olds, cells):
        olds[...] = jx.atomic_add(counts, at[...], jnp.ones(3))
        cells[...] = jnp.full(3, 6.0)
        for k, atomic in enumerate([jx.atomic_add, jx.atomic_max, jx.atomic_min]):
            atomic(cells, jnp.full(3, k), lanes[...])

    kernel = jx.kernel(body, out_shape=(f32(4), f32(3), f32(3)), backend=backend)
    found = run(kernel, np.array([0, 1, 1]), np.array([3.0, 9, 5]))
    assert [x.tolist() for x in found] == [[1, 2, 0, 0], [0, 0, 1], [23, 9, 3]]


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


def test_cas_with_a_float_names_both_types():
    def body(out):
        jx.atomic_cas(out, 0, jnp.float32(1))

    with pytest.raises(TypeError, match="int32.*float32|float32.*int32"):
        jx.kernel(body, out_shape=i32())()


@everywhere
def test_dots(backend):
    @jx.kernel(out_shape=(i32(1, 1), f32(3, 1)), backend=backend)
    def dots(a, b, c, d, exact, narrow):
        exact[...], narrow[...] = jx.dot(a[...], b[...]), jx.dot(c[...], d[...])

    found = run(dots, np.array([[16777217]]), np.array([[1]]), np.ones((3, 3)), np.ones((3, 1)))
    assert [x.tolist() for x in found] == [[[16777217]], [[3], [3], [3]]]


@everywhere
def test_debug_print(backend, capfd):
    @jx.kernel(out_shape=f32(), grid=2, backend=backend)
    def talk(x, out):
        jx.debug_print("{{a}} {}", 3)

        @jx.when(jx.program_id(0) == 1)
        def _():
            jx.debug_print('%s %n "\\', x[...], x[0] > 0)
            lax.fori_loop(0, x[1].astype(int), lambda i, _: jx.debug_print("{:.1f}", x[i]), None)

    jax.block_until_ready(run(talk, X))
    jax.effects_barrier()
    lines = ["{a} 3", "{a} 3", '%s %n "\\ [1. 2. 3. 4.] True', "1.0", "2.0"]
    assert capfd.readouterr().out.splitlines() == lines


@everywhere
def test_both_modes_and_second_derivatives(backend):
    def elementwise(fn):
        body = lambda x, out: jx.store(out, ..., fn(x[...]))
        return jx.kernel(body, out_shape=lambda x: x, backend=backend)

    cube, double = elementwise(lambda x: x**3), elementwise(lambda x: 2 * x)

    def all_(x):
        return [
            jax.grad(lambda x: cube(x).sum())(x),
            jax.jvp(cube, (x,), (jnp.ones(4),))[1],
            jax.grad(jax.grad(cube))(x[1]),
            jax.linear_transpose(double, x)(jnp.ones(4))[0],
        ]

    assert [x.tolist() for x in run(all_, X)] == [[3, 12, 27, 48], [3, 12, 27, 48], 12, [2] * 4]


@everywhere
def test_a_product_of_run_time_length(backend):
    @jx.kernel(out_shape=f32(), backend=backend)
    def power(x, n, out):
        out[...] = lax.fori_loop(0, n[...], lambda _, p: p * x[...], 1.0)

    assert_close(run(jax.value_and_grad(power), 2.0, 3), (8, 12), 0)


@everywhere
def test_a_value_that_is_read_and_then_overwritten(backend):
    def body(x, b, out):
        out[...] = x[...] * b[...]
        b[...] += 100

    kernel = in_place(body, backend, f32())
    assert run(jax.grad(lambda x, b: kernel(b, x)[1]), 1.0, np.float32(10)) == 10


@everywhere
def test_gradients_of_atomics(backend):
    @jx.kernel(out_shape=(f32(1), f32(1), f32(3)), backend=backend)
    def atomics(x, at, best, total, olds):
        jx.atomic_max(best, at[...], x[...])
        olds[...] = jx.atomic_add(total, at[...], x[...])

    def gradients(x, at):
        return [jax.grad(lambda x, k=k: atomics(x, at)[k].sum())(x) for k in (0, 2)]

    found = run(gradients, np.array([5.0, 5, 1]), np.zeros(3, int))
    assert [x.tolist() for x in found] == [[0.5, 0.5, 0], [2, 1, 0]]
