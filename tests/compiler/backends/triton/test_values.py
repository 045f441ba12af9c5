"""Generated kernels against `debug`: on a GPU if there is one, and else in the interpreter."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext import ops
from jaxext._compiler.backends.triton import module
from jaxext._compiler.backends.triton.passes import logs
from tests.compiler.backends.programs import matmul, spec, with_gradient
from tests.compiler.backends.triton.kernels import CASES, integers, normal
from tests.kernels.random_kernels import check, generate
from tests.kernels.random_kernels.checks import QUICK

pytestmark = pytest.mark.usefixtures("gpu")


def run(backend, fn, *args):
    with jx.use_backend(backend):
        return jax.tree.leaves(jax.jit(lambda *args: fn(*args), compiler_options=QUICK)(*args))


def agree(fn, *args):
    found, expected = run("triton", fn, *args), run("debug", fn, *args)
    for k, (x, y) in enumerate(zip(found, expected, strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if not jnp.issubdtype(y.dtype, np.inexact):
            np.testing.assert_array_equal(x, y, f"result {k}")
            continue
        tolerance = float(jnp.finfo(y.dtype).eps) * (2 if y.dtype.itemsize < 4 else 64)
        x, y = (
            np.asarray(z).astype(np.complex128 if z.dtype.kind == "c" else float) for z in (x, y)
        )
        sizes = np.abs(y[np.isfinite(y) & (y != 0)])  # A sum that cancels errs as the others do.
        typical = np.median(sizes) if sizes.size else 0
        np.testing.assert_allclose(x, y, tolerance, tolerance * typical, err_msg=f"result {k}")


@pytest.mark.parametrize("name", CASES)
def test_small_kernels(name):
    fn, args = CASES[name]
    with jax.enable_x64(name.endswith("64")):
        agree(fn, *args)


OPS = {
    "attention": (ops.attention, [normal(140, 2, 10), normal(140, 1, 10), normal(140, 1, 10)]),
    "cross_entropy": (ops.cross_entropy, [normal(21, 300), integers(300, 21)]),
    "csr_matvec": (ops.csr_matvec, [normal(9), integers(6, 9), np.array([0, 3, 3, 9]), normal(6)]),
    "embedding_bag": (ops.embedding_bag, [normal(5, 21), integers(5, 70, 3), normal(70, 3)]),
    "gather_scatter": (ops.gather_scatter, [normal(9, 19), *integers(9, 2, 150), normal(150)]),
    "grouped_matmul": (
        ops.grouped_matmul,
        [normal(90, 40), normal(3, 40, 70), np.array([70, 0, 9])],
    ),
    "histogram": (lambda x: ops.histogram(x, 10), [integers(10, 1100)]),
    "layer_norm": (ops.layer_norm, [normal(21, 300), normal(300), normal(300)]),
    "linear_cross_entropy": (
        ops.linear_cross_entropy,
        [normal(70, 40) / 4, normal(40, 90), integers(90, 70)],
    ),
    "rms_norm": (ops.rms_norm, [normal(21, 300, dtype=jnp.bfloat16), normal(300)]),
    "segment_softmax": (lambda *a: ops.segment_softmax(*a, 6), [normal(700, 5), integers(5, 700)]),
    "segment_max": (lambda *a: ops.segment_max(*a, 6), [normal(700, 5).round(), integers(5, 700)]),
    "segment_sum": (lambda *a: ops.segment_sum(*a, 60), [normal(700, 5), integers(50, 700)]),
    "selective_scan": (
        ops.selective_scan,
        [normal(5, 70), normal(5, 70) ** 2, -(normal(70, 3) ** 2), *normal(2, 5, 3)],
    ),
    "splat": (lambda *a: ops.splat(*a, (12, 13)), [5.5 + normal(300, 2), normal(300)]),
}


@pytest.mark.parametrize("name", ops.__all__)
def test_ops_and_their_gradients(name):
    fn, args = OPS[name]
    agree(with_gradient(fn), *args)


def test_attention_with_options():
    ids = np.arange(70) // 30

    def fn(q, k, bias):
        options = dict(segment_ids=ids, query_offset=20, local_window_size=25)
        return ops.attention(q, k, k, bias=bias, key_value_seq_lengths=66, **options)

    q, k, bias = normal(40, 1, 16), normal(70, 1, 16), normal(40, 70)
    # Query 10 sees this key alone, so its bias's gradient is a difference of two equal products.
    # With a unit vector they are exact, in whichever order the processor adds.
    k[30] = np.eye(16)[3]
    agree(with_gradient(fn), q, k, bias)


def test_tf32_rounds_to_nearest():
    a = np.full((16, 16), 1 + 2**-10 - 2**-20, np.float32)
    with jax.default_matmul_precision("tensorfloat32"):
        (found,) = run("triton", matmul, a, np.eye(16, dtype=np.float32))
    np.testing.assert_array_equal(found, np.float32(1 + 2**-10))


def test_a_fused_scatter(monkeypatch):
    monkeypatch.setattr("jaxext._compiler.costs.rates.MARGIN", 0)
    monkeypatch.setattr("jaxext._compiler.costs.rates.LEAST_SECONDS", 0)

    def plain(table, ends):
        return table.at[ends].add(jnp.sin(table[ends // 2]))

    args = jnp.arange(3000.0).reshape(1000, 3), jnp.arange(200) * 37 % 90
    fused = jx.fuse(plain, backend="triton")
    assert [kernel.programs for kernel in jx.explain(fused, *args).kernels] == [200]
    np.testing.assert_allclose(fused(*args), plain(*args), 1e-5, 1e-5)


def test_fused_code():
    def rollout(state, rate):
        step = lambda s, _: (jnp.stack([s[0] + rate * s[1], s[1] - rate * jnp.sin(s[0])]), s[0])
        return jax.lax.scan(step, state, length=20)[1]

    plain, args = jax.vmap(rollout, (0, None)), (normal(70, 2), np.float32(0.1))
    fused = with_gradient(jx.fuse(plain, backend="triton"))
    assert {kernel.backend for kernel in jx.explain(fused, *args).kernels} == {"triton"}
    for x, y in zip(jax.jit(fused)(*args), with_gradient(plain)(*args), strict=True):
        np.testing.assert_allclose(x, y, 1e-4, 1e-4)


def test_blocked_matmul():
    agree(with_gradient(matmul), normal(130, 70), normal(70, 20))


@pytest.mark.parametrize("number", [0, 1, 3, 5, 8, 9, 10, 11])
def test_random_kernels(number):
    """The model is NumPy's. `python -m tests.compiler.backends.triton` runs many more."""
    assert "values" in check(generate(random.Random(number)), ["triton"])


@pytest.mark.parametrize("number", [1, 61])
def test_programs_that_depend_on_earlier_ones(number):
    assert "values" in check(generate(random.Random(number), dependent=True), ["triton"], False)


def test_lanes_out_of_range():
    @jx.kernel(out_shape=lambda x, at: (x, spec(5), spec(5)))
    def stray(x, at, out, seen, old):
        seen[...] = x[at[...]]
        out[at[...]] = jnp.arange(1.0, 6.0)
        old[...] = jx.atomic_add(out, at[...], 10.0)

    at = np.array([-1, 4, -5, 2**31 - 1, 1], np.int32)
    out, seen, old = run("triton", stray, np.arange(4, dtype=np.float32), at)
    np.testing.assert_array_equal(out, [0, 15, 0, 11])
    np.testing.assert_array_equal(seen, [3, np.nan, np.nan, np.nan, 1])
    np.testing.assert_array_equal(old, [1, np.nan, np.nan, np.nan, 5])


@pytest.mark.parametrize(("limit", "value"), [("MAX_LAUNCHED", 2), ("MAX_WORKSPACE", 128)])
def test_programs_take_turns_in_a_folded_grid(monkeypatch, limit, value):
    @jx.kernel(out_shape=lambda x: x, grid=7, scratch_shapes=[spec(5)], num_warps=1)
    def shift(x, out, local):
        local[jx.program_id(0) % 5] += x[jx.program_id(0), 0]
        out[jx.program_id(0)] = jx.load(local, slice(None, None, -1))

    monkeypatch.setattr(module, limit, value)
    assert "launched as (2,)" in shift.source(spec(7, 5), backend="triton")
    agree(shift, normal(7, 5))


@pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="it tests the interpreter")
def test_the_interpreter_notices_a_missing_barrier(monkeypatch):
    @jx.kernel(out_shape=lambda x: x)
    def twice(x, out):
        out[...] = x[...]
        out[:2] = out[2:]

    monkeypatch.setattr(module, "place_barriers", lambda body, repeats: set())
    with pytest.raises(Exception, match="no barrier from store to load"):
        jax.block_until_ready(run("triton", twice, normal(4)))


def test_swaps_of_many_lanes():
    @jx.kernel(out_shape=lambda x: (spec(dtype=np.int32), x))
    def claim(x, cell, old):
        old[...] = jax.vmap(lambda x: jx.atomic_cas(cell, x - 1, x))(x[...])

    agree(claim, np.array([2, 1, 2, 2, 3], np.int32))


def test_empty_arrays():
    @jx.kernel(out_shape=lambda x, y: (x, y), grid=2)
    def copy(x, y, empty, out):
        empty[...] = x[...]
        jx.atomic_add(out, ..., y[...] + x[...].sum())

    agree(copy, normal(0, 3), normal(2))


@jx.kernel(out_shape=lambda x: x, grid=lambda x: len(x))
def loud(x, out):
    i = jx.program_id(0)
    jx.debug_print('%s é """\n{{}} {} {:.1f}', i, x[i])
    jax.lax.fori_loop(0, i, lambda k, _: jx.debug_print("step", k, k > 0, k * 1j), None)
    out[i] = x[i] ** 2


def test_printing(capsys):
    run("triton", with_gradient(loud), np.arange(6, dtype=np.float32).reshape(3, 2))
    jax.effects_barrier()
    head = '%s é """\n{}'
    assert capsys.readouterr().out == (
        f"{head} 0 [0.0 1.0]\n{head} 1 [2.0 3.0]\nstep 0 False 0j\n"
        f"{head} 2 [4.0 5.0]\nstep 0 False 0j\nstep 1 True 1j\n"
    )


def test_a_full_log_says_so(capsys, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LINES", 4)
    run("triton", loud, normal(4, 2))
    jax.effects_barrier()
    printed = capsys.readouterr().out
    assert printed.count("step") == 4 and "2 more lines did not fit" in printed
