"""One small input for each kind of crash, wrong value, hang and waste, with its right result."""

import copy
import dataclasses
import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.pallas import primitives as pallas_primitives
from jax.experimental import pallas as pl
from numpy.testing import assert_allclose, assert_array_equal

import jaxext as jx
from jaxext._compat import equations
from jaxext._compiler.ir import values
from tests.kernels.helpers import as_kernel, compiled, everywhere, f32, i32, normal, run

bf16 = jnp.bfloat16


def gradient(fn, *args):
    return run(jax.grad(lambda *args: fn(*args).astype(np.float32).sum()), *args)


def derived_kernels(fn, *args):
    found = equations(jax.make_jaxpr(jax.grad(lambda *args: fn(*args).sum()))(*args))
    return [eqn.params["kernel"] for eqn in found if "kernel" in eqn.params]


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


def _looped(w, x, out, scratch):
    term = lambda i: (w[...] * x[i]).astype(np.float32)
    out[...] = lax.fori_loop(0, 4096, lambda i, total: total + term(i), 0.0)


def _hoisted(w, x, out, scratch):
    weight = jnp.abs(w[...])
    out[...] = lax.fori_loop(0, 4096, lambda i, s: s + (weight * x[i]).astype(np.float32), 0.0)


def _through_scratch(w, x, out, scratch):
    scratch[1] = w[...]
    out[...] = lax.fori_loop(0, 4096, lambda i, s: s + scratch[x[i].astype(int)].astype(float), 0.0)


def _gathered(w, x, out, scratch):
    out[...] = jnp.stack([w[...], -w[...]])[x[...].astype(int) - 1].astype(np.float32).sum()


@everywhere
@pytest.mark.parametrize("body", [_looped, _hoisted, _through_scratch, _gathered])
def test_cotangents_are_summed_in_a_wide_type(backend, body):
    scratch = jax.ShapeDtypeStruct((2,), bf16)
    kernel = jx.kernel(body, out_shape=f32(), scratch_shapes=scratch, backend=backend)
    assert gradient(kernel, jnp.ones((), bf16), jnp.ones(4096, bf16)) == 4096


@pytest.mark.parametrize("edges", [1024, 1025])
def test_a_dropped_write_passes_no_gradient(edges):
    at = np.zeros(edges, np.int32)
    at[-1] = 3
    found = gradient(lambda w: jx.ops.gather_scatter(jnp.ones((3, 2)), at, at, w), jnp.ones(edges))
    assert_array_equal(found, [2] * (edges - 1) + [0])


@everywhere
def test_an_overwritten_write_passes_no_gradient(backend):
    @jx.kernel(out_shape=f32(2), backend=backend)
    def kernel(w, x, out):
        jx.store(out, jnp.array([0, 0, 1]), w[...] / x[...])

    assert gradient(kernel, 1.0, jnp.array([0.0, 2.0, 4.0])) == 0.75


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "uint32", "int32"])
def test_an_option_is_not_cast_to_the_type_of_the_indices(dtype):
    table, top = jnp.arange(256.0)[:, None], min(np.iinfo(dtype).max, 255)
    ids = np.array([[top, 1]], dtype)
    for padding in (-1, 257, 2**32 + 1):
        assert jx.ops.embedding_bag(table, ids, padding_idx=padding) == top + 1


@everywhere
def test_a_python_scalar_stays_weak(backend):
    def body(x, s, out, other):
        out[...], other[...] = x[...] * s[...], x[...] * jx.load(s, ...)

    x = jnp.ones(2, bf16)
    for dtype in (bf16, np.float32):  # The second counts on the scalar's width.
        out = jax.ShapeDtypeStruct((2,), dtype)
        for found in run(jx.kernel(body, out_shape=(out, out), backend=backend), x, 2.0):
            assert found.dtype == dtype and found.tolist() == [2, 2]


@everywhere
@pytest.mark.parametrize("name", ["atomic_max", "atomic_min"])
def test_ties_across_several_atomics(backend, name):
    @jx.kernel(out_shape=f32(), scratch_shapes=f32(), backend=backend)
    def kernel(x, out, cell):
        for i in range(3):
            getattr(jx, name)(cell, (), x[i])
        out[...] = cell[...]

    assert_allclose(
        gradient(kernel, jnp.full(3, 1.0 if name == "atomic_max" else -1.0)), 1 / 3, 1e-6
    )


def test_attention_with_a_block_of_no_live_key():
    keys = jnp.where(jnp.arange(256) < 128, -np.inf, 0).reshape(256, 1, 1)
    attend = lambda v: jx.ops.attention(jnp.ones((1, 1, 1)), keys, v, is_causal=False)
    v = jnp.arange(256.0).reshape(256, 1, 1)
    assert attend(v).item() == 191.5
    assert_array_equal(gradient(attend, v).ravel(), [0] * 128 + [1 / 128] * 128)


@dataclasses.dataclass(frozen=True)
class Boxed:
    value: float


@pytest.mark.parametrize(
    "wrap", [np.float32, np.float16, bf16.dtype.type, float, Boxed, lambda x: (np.float32(x),)]
)
def test_keywords_that_are_equal_but_differ(wrap):
    @jx.kernel(out_shape=f32())
    def divide(x, out, *, by):
        out[...] = x[...] / np.float32(getattr(by, "value", by)).reshape(())

    assert [divide(1.0, by=wrap(zero)) for zero in (0.0, -0.0)] == [np.inf, -np.inf]


@pytest.mark.parametrize("low, high", [(-(2**30), 2**30), (-(2**31), 2**31 - 1), (5, -(2**31))])
def test_loop_bounds_far_apart(low, high):
    @jx.kernel(out_shape=i32(), backend="cpu")
    def last(low, high, out):
        out[...] = lax.fori_loop(low[...], high[...], lambda i, _: i, 7)

    assert last(low, high) == (high - 1 if high > low else 7)


def _via_scratch(y):
    ref = jax.new_ref(jnp.zeros(6))
    ref[1:5] = y
    return ref[2:4]


#: Each keeps only the live lanes 1 and 2, or puts dead ones where the mask `[1, 2]` hides them.
MOVES = {
    "gather": lambda y: y[jnp.array([2, 1])],
    "pad": lambda y: jnp.pad(y, 1)[2:4],
    "stack": lambda y: jnp.stack([y, 2 * y], 1)[1:3, 0],
    "concatenate": lambda y: jnp.where(jnp.arange(8) % 4 % 3 > 0, jnp.concatenate([y, y]), 0)[1:3],
    "flip": lambda y: jnp.where(jnp.arange(4) < 3, y[::-1], 0)[1:3],
    "dynamic slice": lambda y: lax.dynamic_slice(y, [jnp.isnan(y[1]) + 1], [2]),
    "update": lambda y: y.at[::3].set(0.0).reshape(2, 2).sum(0),
    "cumsum": lambda y: jnp.diff(jnp.cumsum(y[1:])[:2], prepend=0),
    "scratch": _via_scratch,
}


@everywhere
@pytest.mark.parametrize("move", MOVES)
def test_a_dead_lane_passes_no_nan(backend, move):
    @jx.kernel(out_shape=f32(2), backend=backend)
    def kernel(w, x, out):
        out[...] = MOVES[move](w[...] / jx.load(x, ..., mask=jnp.arange(4) % 3 > 0))

    assert gradient(kernel, 1.0, jnp.array([1.0, 2.0, 4.0, 1.0])) == 0.75


def test_a_masked_swap_of_pallas():
    def body(x, out, old):
        out[...] = x[...]
        mask = jnp.array([True, False])
        old[...] = pallas_primitives.swap(out, (slice(None),), jnp.array([10, 11]), mask=mask)

    out, old = jx.pallas_call(body, (i32(2), i32(2)))(jnp.array([1, 2]))
    assert (out.tolist(), old.tolist()) == ([10, 2], [1, 11])


def test_python_scalars_under_batching():
    kernel = jx.kernel(lambda x, s, out: out.__setitem__(..., x[...] * s[...]), out_shape=f32())
    assert jax.vmap(lambda x: kernel(x, 2.0))(jnp.arange(3.0)).tolist() == [0, 2, 4]
    assert jax.jacfwd(lambda x: kernel(x, 2.0))(1.0) == 2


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


def test_empty_axes_in_ops():
    x, ones, ids = normal(5, 3), jnp.ones, jnp.zeros(0, int)
    assert_allclose(
        jx.ops.selective_scan(x, x, ones((3, 0)), ones((5, 0)), ones((5, 0)), x[0]), x[0] * x
    )
    assert jx.ops.layer_norm(ones((4, 0))).shape == jx.ops.rms_norm(ones((4, 0))).shape == (4, 0)
    assert jnp.isnan(jx.ops.cross_entropy(ones((2, 0)), jnp.zeros(2, int))).all()
    for mode in ("sum", "mean", "max"):
        assert not jx.ops.embedding_bag(x, jnp.zeros((2, 0), int), mode=mode).any()
        assert jx.ops.embedding_bag(ones((5, 0)), jnp.zeros((2, 3), int), mode=mode).shape == (2, 0)
    assert not jx.ops.gather_scatter(x, ids, ids).any()
    assert jx.ops.gather_scatter(ones((5, 0)), jnp.arange(2), jnp.arange(2)).shape == (5, 0)
    assert not jx.ops.csr_matvec(ones(0), ids, jnp.zeros(3, int), x).any()
    assert jx.ops.splat(ones((4, 2)), ones((4, 0)), (3, 3)).shape == (3, 3, 0)
    assert jx.ops.splat(ones((4, 2)), ones(4), (0, 3)).shape == (0, 3)
    assert jx.ops.segment_max(ones((4, 0)), jnp.arange(4), 2).shape == (2, 0)
    assert jx.ops.histogram(jnp.arange(4), 0).shape == (0,)


def test_printing_a_ref_in_pallas(capsys):
    jx.pallas_call(lambda x, out: pl.debug_print("{}", x), f32(2))(jnp.arange(2.0))
    jax.effects_barrier()
    assert capsys.readouterr().out == "[0. 1.]\n"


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


@compiled
@pytest.mark.parametrize("loop", [_counted, _conditional])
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


def test_a_body_that_explodes_when_it_is_inlined(monkeypatch):
    monkeypatch.setattr(values, "MAX_STEPS", 5000)
    fn = jnp.sin
    for _ in range(40):
        fn = jax.jit(lambda x, fn=fn: fn(fn(x)))
    with pytest.raises(ValueError, match="body: compiling it takes more than 5,000.*fori_loop"):
        jax.eval_shape(as_kernel(fn, None), 1.0)


def test_nesting_past_the_stack_is_refused():
    def body(x, out, depth=400):
        jx.when(x[...] > depth)(lambda: body(x, out, depth - 1) if depth else None)

    with pytest.raises(ValueError, match="nested too deeply"):
        jx.kernel(lambda x, out: body(x, out), out_shape=f32())(1.0)


def test_too_many_large_values_at_once():
    def fn(x):
        tiles = [jnp.sin(x + k + lax.iota(np.float32, 2**26)) for k in range(40)]
        return sum(tiles[::-1]).sum()

    with pytest.raises(ValueError, match="bytes of values at once.*smaller blocks"):
        jax.eval_shape(as_kernel(fn, None), 1.0)


def _unread(x, n, dt, out):
    out[0] = x[0] * dt


def _python_if(x, n, dt, out):
    if x[0] > 0:
        out[0] = 1.0


def _python_range(x, n, dt, out):
    for i in range(n[0]):
        out[i] = 1.0


def _traced_slice(x, n, dt, out):
    i = n[0]
    out[:2] = x[i : i + 2]


def _other_dtype(x, n, dt, out):
    out[0] = n[0] + 1


@pytest.mark.parametrize(
    "body, corrected",
    [
        (_unread, "`out[0] = x[0] * dt[...]`"),
        (_python_if, "`@jx.when(x[0] > 0)`"),
        (_python_range, "`jax.lax.fori_loop(0, n[0], lambda i"),
        (_traced_slice, "`out[:2] = x[jx.ds(i, 2)]`"),
        (_other_dtype, "`out[0] = (n[0] + 1).astype(out.dtype)`"),
    ],
)
def test_a_mistake_gets_its_line_and_the_corrected_code(body, corrected):
    with pytest.raises((TypeError, ValueError, IndexError), match=r"test_faults.py:\d+") as caught:
        jx.kernel(body, out_shape=f32(4))(jnp.ones(4), jnp.arange(4), jnp.float32(1))
    assert corrected in str(caught.value)


def test_an_array_as_an_option():
    with pytest.raises(TypeError, match=r"^layer_norm: `epsilon`.*`float\(epsilon\)`"):
        jx.ops.layer_norm(jnp.ones(4), epsilon=jnp.float32(1e-5))
    with pytest.raises(TypeError, match=r"^embedding_bag: `padding_idx`.*`int\(padding_idx\)`"):
        jx.ops.embedding_bag(jnp.ones((4, 2)), jnp.zeros((1, 2), int), padding_idx=jnp.int32(0))


def test_importing_leaves_the_environment_alone():
    code = "import os; a = type(os.environ), os.environ._data; import jaxext; "
    code += "assert a[0] is type(os.environ) and a[1] is os.environ._data"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_copy_of_the_environment_is_plain(monkeypatch):
    kernel = lambda: jx.kernel(lambda out: None, out_shape=f32())
    kernel()()
    monkeypatch.setattr(os, "putenv", lambda *_: None)
    duplicate = copy.deepcopy(os.environ)
    duplicate["JAXEXT_BACKEND"] = "no such"
    assert kernel()() == 0 and type(duplicate) is os._Environ
    assert b"_Variables" not in pickle.dumps(os.environ._data)
