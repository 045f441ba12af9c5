"""Reverse mode through loops of every length, under each way to keep their carries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jaxext as jx
from jaxext._compat import equations
from jaxext._compiler.autodiff import checkpoints
from jaxext._compiler.ir.nodes import LoopOp
from tests.kernels.helpers import (
    as_kernel,
    assert_close,
    compiled,
    everywhere,
    f32,
    gradient,
    normal,
    run,
)

ROW = jx.BlockSpec((None,), lambda i: i)


@pytest.fixture(autouse=True)
def x64(request):
    with jax.enable_x64(getattr(request, "param", True)):
        yield


both_widths = pytest.mark.parametrize("x64", [False, True], indirect=True)
in_32_bits = pytest.mark.parametrize("x64", [False], indirect=True)


@pytest.fixture
def schemes(monkeypatch):
    """The schemes that reverse mode plans, with so little cache that short loops get chunks."""
    found, allocate = set(), checkpoints.CarryStore.allocate

    def record(*args):
        made = allocate(*args)
        found.add("sparse" if made.sparse else "chunks" if made.chunk else "tape")
        return made

    monkeypatch.setattr(checkpoints.CarryStore, "allocate", record)
    monkeypatch.setattr(checkpoints, "_CACHE_BYTES", 64)
    return found


def step(i, pair, x):
    """A rotation, so that no iteration's part in the gradient fades."""
    angle = x * (i % 7 + 1) / 10 + pair[0] / 100
    c, s = jnp.cos(angle), jnp.sin(angle)
    return c * pair[0] - s * pair[1], s * pair[0] + c * pair[1]


def counted(n, x, start):
    return lax.fori_loop(0, n, lambda i, pair: step(i, pair, x), start)


def conditional(n, x, start):
    advance = lambda s: (s[0] + 1, step(s[0], s[1], x))
    return lax.while_loop(lambda s: s[0] != n, advance, (0, start))[1]


def nested(n, x, start):
    outer = lambda i, pair: lax.switch(
        i % 3, [lambda: counted(i, x, pair), lambda: conditional(n - i, x, pair), lambda: pair]
    )
    return lax.fori_loop(0, n, outer, start)


def in_a_ref(n, x, start):
    """The carry is in memory, and indexed at run time."""
    ref = jax.new_ref(jnp.stack(start))

    def one(i, _):
        ref[i % 2], ref[1 - i % 2] = step(i, (ref[i % 2], ref[1 - i % 2]), x)

    lax.fori_loop(0, n, one, None)
    return ref[0], ref[1]


def check(loop, counts, backend, most=None):
    """A program for each count, against JAX's forward mode, which needs no checkpoints."""
    fn = lambda x, n: loop(n, x, (x, x * x))[1]
    xs = normal(len(counts)).astype(float)

    @jx.kernel(out_shape=xs, grid=len(xs), in_specs=ROW, out_specs=ROW, backend=backend)
    def kernel(x, n, out):
        out[...] = fn(x[...], n[...] if most is None else jnp.clip(n[...], 0, most))

    found = run(jax.grad(lambda x, n: kernel(x, n).sum()), xs, counts)
    slope = lambda args: jax.jvp(lambda x: fn(x, args[1]), args[:1], (1.0,))[1]
    assert_close(found, run(lambda *args: lax.map(slope, args), xs, counts), 1e-8)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "loop, most, scheme, backend",
    [
        (counted, 8, "tape", "cpu"),
        (counted, 67, "chunks", "cpu"),
        (counted, 67, "chunks", "xla"),
        (counted, None, "sparse", "cpu"),
        (conditional, None, "sparse", "cpu"),
        (conditional, None, "sparse", "xla"),
        (in_a_ref, 40, None, "cpu"),
        (in_a_ref, 40, None, "xla"),
        (in_a_ref, None, "sparse", "cpu"),
    ],
)
def test_every_length(backend, schemes, loop, most, scheme):
    check(loop, np.arange((most or 140) + 1, dtype=np.int32), backend, most)
    assert scheme is None or scheme in schemes


@pytest.mark.sampled
@pytest.mark.parametrize("most, backend", [(20, "cpu"), (None, "cpu"), (None, "xla")])
def test_nested_loops(backend, schemes, most):
    check(nested, np.arange(21, dtype=np.int32), backend, most)


@pytest.mark.parametrize("length", [9, 36, 37])
def test_fixed_lengths(schemes, length):
    check(lambda n, x, start: counted(length, x, start), np.zeros(2, np.int32), "cpu")
    assert "chunks" in schemes


def test_long_loops_with_the_real_sizes():
    check(counted, np.array([0, 1, 63, 64, 65, 4097, 20_000], np.int64), "cpu")


def test_a_sum_keeps_no_carries():
    @jx.kernel(out_shape=f32())
    def total(x, n, out):
        out[...] = lax.fori_loop(0, n[...], lambda i, c: c + jnp.sin(x[i]), jnp.float32(0))

    text = str(jax.make_jaxpr(jax.grad(total))(normal(5), 3))
    assert "total_vjp" in text and "tape" not in text and "slot" not in text


@pytest.mark.slow
@compiled
def test_second_derivative_of_a_run_time_loop(backend):
    @jx.kernel(out_shape=lambda x, n: x, backend=backend)
    def power(x, n, out):
        out[...] = lax.fori_loop(0, n[...], lambda _, p: p * x[...], 1.0)

    found = run(jax.grad(jax.grad(power)), 1.01, np.int32(150))
    assert_close(found, 150 * 149 * 1.01**148, 1e-10)


@pytest.mark.slow
@compiled
def test_a_loop_of_unknown_length_does_not_copy_a_buffer_for_each_lane(backend):
    cells, x, ids = 4096, normal(2, 50), np.arange(100).reshape(2, 50) * 7 % 60

    @jx.kernel(out_shape=f32(cells), backend=backend)
    def largest(x, ids, count, out):
        def step(i, _):
            jx.atomic_max(out, ids[i], jnp.tanh(x[i]))

        lax.fori_loop(0, count[...], step, None)

    loss = lambda x: largest(x, ids, 2).sum()
    plain = lambda x: jnp.zeros(cells).at[ids].max(jnp.tanh(x)).sum()
    np.testing.assert_allclose(jax.grad(loss)(x), jax.grad(plain)(x), rtol=1e-5)
    derived = [
        e.params["kernel"]
        for e in equations(jax.make_jaxpr(jax.grad(loss))(x))
        if "kernel" in e.params
    ]
    loops = [op for kernel in derived for op in kernel.ops if isinstance(op, LoopOp)]
    over_lanes = [op for op in loops if op.args[0].bounds == (50, 50)]
    assert over_lanes and all(carry.size < cells for op in over_lanes for carry in op.results)


def derived_kernels(fn, *args):
    found = equations(jax.make_jaxpr(jax.grad(lambda *args: fn(*args).sum()))(*args))
    return [eqn.params["kernel"] for eqn in found if "kernel" in eqn.params]


def alignment(loop, backend):
    @jx.kernel(out_shape=f32(), scratch_shapes=f32(13, 13), backend=backend)
    def kernel(cost, sizes, out, table):
        def cell(i, j):
            table[i + 1, j + 1] = cost[i, j] + jnp.sin(table[i, j + 1]) * jnp.cos(table[i + 1, j])

        loop(sizes[0], lambda i: loop(sizes[1], lambda j: cell(i % 12, j % 12)))
        out[...] = table[...].sum()

    return kernel


def _counted(n, body):
    lax.fori_loop(0, n, lambda i, _: body(i), None)


def _conditional(n, body):
    lax.while_loop(lambda i: i <= n - 1, lambda i: (body(i), i + 1)[1], 0)


@pytest.mark.sampled
@compiled
@pytest.mark.parametrize("loop", [_counted, _conditional])
@both_widths
def test_a_table_with_run_time_bounds(backend, loop):
    """Within the table's size, the gradient uses tapes. Past it, it is still right."""
    kernel, cost, direction = alignment(loop, backend), normal(12, 12), normal(12, 12, seed=1)
    both = jax.jit(
        lambda n: (
            jax.grad(kernel)(cost, n),
            jax.jvp(lambda c: kernel(c, n), [cost], [direction])[1],
        )
    )
    for sizes in ([12, 7], [0, 3], [5, 20]):
        found, slope = both(jnp.array(sizes))
        assert_allclose(jnp.vdot(found, direction), slope, 1e-4, 1e-4)
    buffers = [b for k in derived_kernels(kernel, cost, jnp.array([1, 1])) for b in k.uses]
    assert any(b.name == "tape" and b.shape == (14, 14) for b in buffers)


@pytest.mark.parametrize("nest", ["cond", "loop"])
@in_32_bits
def test_a_gradient_grows_linearly_with_the_depth(nest):
    def nested(depth):
        def fn(x):
            if not depth:
                return jnp.sin(x)
            inner = lambda x: jnp.sin(nested(depth - 1)(x))
            if nest == "cond":
                return lax.cond(x > -5, inner, jnp.cos, x)
            return lax.fori_loop(0, 2, lambda i, x: inner(x), x)

        return fn

    size = lambda depth: sum(
        len(k.ops) for k in derived_kernels(as_kernel(nested(depth), None), 0.5)
    )
    assert size(14) < 2.6 * size(7)
    assert_allclose(gradient(as_kernel(nested(7), "cpu"), 0.5), gradient(nested(7), 0.5), 1e-4)


@everywhere
@in_32_bits
def test_a_product_of_run_time_length(backend):
    @jx.kernel(out_shape=f32(), backend=backend)
    def power(x, n, out):
        out[...] = lax.fori_loop(0, n[...], lambda _, p: p * x[...], 1.0)

    assert_close(run(jax.value_and_grad(power), 2.0, 3), (8, 12), 0)
