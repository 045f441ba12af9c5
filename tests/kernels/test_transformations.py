"""A kernel under JAX's transformations, against the same function in `jax.numpy`."""

import contextlib
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from tests.kernels.helpers import everywhere, f32, gradient, in_place, run

X, W = np.linspace(0.2, 1.0, 5, dtype=np.float32), np.linspace(-1, 2, 5, dtype=np.float32)
TARGET = np.array([1, 0, 1, 4, 4])


@pytest.fixture(params=["cpu", "xla"])
def backend(request):
    with jx.use_backend(request.param):
        yield request.param


@jx.kernel(out_shape=lambda x, w: x, grid=3)
def spread(x, w, out):
    lane = jx.program_id(0) * 2 + jnp.arange(2)
    live = lane < 5
    values = jnp.sin(jx.load(x, lane, mask=live)) * jx.load(w, lane, mask=live)
    jx.atomic_add(out, jnp.asarray(TARGET)[lane], values, mask=live)


def plain(x, w):
    return jnp.zeros_like(x).at[TARGET].add(jnp.sin(x) * w)


def close(found, wanted):
    check = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-5, strict=True)
    jax.tree.map(check, found, wanted)


def calls(function, *args):
    """The kernels that are left in the lowered function, by their numbers of results."""
    lines = jax.jit(function).lower(*args).as_text().splitlines()
    return [line.split("->")[-1].count("xf32>") for line in lines if "@jaxext_" in line]


def linearized(f):
    return lambda x, w: jax.linearize(f, x, w)[1](w, x)


def scanned(f):
    return lambda x, w: jax.lax.scan(lambda x, _: (f(x, w), None), x, length=2)[0]


#: Each turns a function of two vectors into another.
STEPS = {
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (w, x))[1],
    "linearize": linearized,
    "vjp": lambda f: lambda x, w: sum(jax.vjp(f, x, w)[1](x * w)),
    "vmap": lambda f: lambda x, w: jax.vmap(f, (1, None))(jnp.stack([x, w], 1), w).sum(0),
    "checkpoint": jax.checkpoint,
    "scan": scanned,
}
CHAINS = [
    ("vjp", "vjp"),
    ("jvp", "jvp", "vmap"),
    ("scan", "jvp", "checkpoint", "vjp"),
    ("linearize", "vmap", "vjp"),
    ("checkpoint", "scan", "vjp", "vmap"),
    ("vmap", "vjp", "linearize", "scan"),
]


@pytest.mark.parametrize("chain", CHAINS, ids="-".join)
def test_compositions(chain):
    def transformed(f):
        return functools.reduce(lambda f, name: STEPS[name](f), chain, f)

    close(*jax.jit(lambda x, w: [transformed(f)(x, w) for f in (spread, plain)])(X, W))


def test_jacobians_and_hessians(backend):
    def all_of(f):
        loss = lambda x: (f(x, W) ** 2).sum()
        return jax.jacfwd(f, (0, 1))(X, W), jax.jacrev(f, 1)(X, W), jax.hessian(loss)(X)

    close(*jax.jit(lambda: [all_of(spread), all_of(plain)])())


def test_linear_transpose(backend):
    def all_of(f):
        transposed = jax.linear_transpose(lambda w: f(X, w), W)
        return transposed(X), jax.linear_transpose(transposed, X)((W,))

    close(*jax.jit(lambda: [all_of(spread), all_of(plain)])())
    with pytest.raises(TypeError, match="not linear in `x`"):
        jax.linear_transpose(lambda x: spread(x, W), X)(X)


@pytest.mark.parametrize("sizes", [(2, 3), (0, 3)])
def test_nested_vmap_on_any_axis(backend, sizes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(sizes[0], 5, sizes[1])).astype(np.float32)
    w = rng.normal(size=(5, sizes[0])).astype(np.float32)

    def all_of(f):
        mapped = jax.vmap(jax.vmap(f, (1, None), 1), (0, 1), 2)
        out, pull = jax.vjp(mapped, x, w)
        return out, pull(out)

    close(*jax.jit(lambda: [all_of(spread), all_of(plain)])())


def test_vmap_of_aliases_and_closures():
    def f(start, x, scale):
        def body(_, x, out):
            out[...] += x[...] * scale

        return jx.kernel(body, out_shape=start, input_output_aliases={0: 0})(start, x)

    for axes in [(1, None, None), (None, 1, None), (None, None, 1), (1, 1, 1)]:
        args = [X if axis is None else np.stack([X, W], 1) for axis in axes]
        close(jax.vmap(f, axes)(*args), jax.vmap(lambda a, b, c: a + b * c, axes)(*args))


def test_eager_and_disable_jit(backend):
    grad = lambda f: jax.value_and_grad(lambda x: f(x, W) @ X)(X)
    wanted = grad(plain)
    close(grad(spread), wanted)
    with jax.disable_jit():
        close(grad(spread), wanted)


def test_with_refs_accumulates_in_place(backend):
    def run(f):
        refs = jax.new_ref(jnp.ones(5)), jax.new_ref(jnp.full(5, 2.0))
        jax.vjp(f, X, W)[1].with_refs(*refs)(X)
        shared = jax.new_ref(jnp.ones(5))
        jax.vjp(lambda x: f(x, x), X)[1].with_refs(shared)(W)
        return [ref[...] for ref in (*refs, shared)]

    close(*jax.jit(lambda: [run(spread), run(plain)])())


def test_with_refs_makes_no_second_array():
    @jx.kernel(out_shape=jax.ShapeDtypeStruct((4,), jnp.float32))
    def take(table, rows, out):
        out[...] = table[rows[...]]

    def step(table, rows, total):
        jax.vjp(lambda table: take(table, rows), table)[1].with_refs(total)(jnp.ones(4))

    table, rows = jnp.zeros(2**20), jnp.array([5, 5, 7, 0])
    total = jax.new_ref(jnp.ones(2**20))
    compiled = jax.jit(step).lower(table, rows, total).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < table.nbytes // 16
    compiled(table, rows, total)
    close(total[:8], np.float32([2, 1, 1, 1, 1, 3, 1, 2]))


def test_what_is_not_differentiated_costs_nothing():
    assert calls(jax.grad(lambda x, w: spread(x, w).sum(), (0, 1)), X, W) == [2]
    assert calls(jax.grad(lambda x, w: spread(x, w).sum()), X, W) == [1]
    assert calls(jax.grad(lambda x, w: (x * spread(w, w)).sum()), X, W) == [1]

    @jx.kernel(out_shape=lambda x: (x, x))
    def both(x, sine, cosine):
        sine[...], cosine[...] = jnp.sin(x[...]), jnp.cos(x[...])

    assert calls(both, X) == [2] and calls(lambda x: both(x)[1], X) == [1]
    assert calls(lambda x: (both(x), x)[1], X) == []


def test_custom_vjp_around_a_kernel():
    @jx.kernel(out_shape=lambda x, ct: x)
    def backward(x, ct, out):
        out[...] = 7 * x[...] * ct[...]

    f = jax.custom_vjp(lambda x: spread(x, W))
    f.defvjp(lambda x: (f(x), x), lambda x, ct: (backward(x, ct),))
    grad = jax.grad(lambda x: f(x) @ W)
    close(jax.jit(jax.vmap(grad))(np.stack([X, W])), 7 * np.stack([X, W]) * W)
    close(jax.jit(jax.grad(lambda x: grad(x).sum()))(X), 7 * W)


def test_custom_vjp_inside_a_kernel(backend):
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(ct, -0.5, 0.5),))

    @jx.kernel(out_shape=lambda x: x)
    def f(x, out):
        out[...] = clipped(2 * x[...])

    grad = jax.grad(lambda x: f(x) @ W)
    close(grad(X), 2 * np.clip(W, -0.5, 0.5))
    close(jax.jit(jax.grad(lambda x: jax.vmap(f)(x[None])[0] @ W))(X), 2 * np.clip(W, -0.5, 0.5))


@jx.kernel(out_shape=lambda x: x, grid=2)
def noisy(x, out):
    i = jx.program_id(0)
    jx.debug_print("program {}", i)
    out[i] = jnp.sin(x[i])


@pytest.mark.parametrize(
    ("function", "times"),
    [
        (jax.grad(lambda x: (noisy(x) ** 2).sum()), 1),
        (jax.grad(jax.checkpoint(lambda x: (noisy(x) ** 2).sum())), 1),
        (jax.hessian(lambda x: (noisy(x) ** 2).sum()), 1),
        (lambda x: (noisy(x), x)[1], 1),
        (lambda x: jax.vmap(noisy)(jnp.stack([x, x, x])), 3),
        (lambda x: jax.vmap(lambda _: noisy(x))(jnp.arange(3)), 1),
    ],
    ids=["grad", "checkpoint", "hessian", "unused", "vmap", "vmap-unbatched"],
)
def test_debug_print_once_for_each_program(backend, function, times, capfd):
    jax.block_until_ready(jax.jit(function)(X[:2]))
    jax.effects_barrier()
    lines = sorted(capfd.readouterr().out.splitlines())
    assert lines == ["program 0"] * times + ["program 1"] * times


@contextlib.contextmanager
def every_check():
    gc.freeze()  # The check for leaks collects after each trace, and need not visit older objects.
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.checking_leaks(),
        jax.enable_checks(True),
        jax.debug_nans(True),
        jax.debug_key_reuse(True),
        jax.enable_x64(True),
    ):
        yield
    gc.unfreeze()


def test_with_every_check_of_jax_on(backend):
    def tiled(x, scale):
        def body(x, total, top):
            rows = jax.lax.fori_loop(0, 2, lambda _, x: jax.nn.relu(x) * scale, x[...])
            total[...] += rows.sum(0)
            jx.atomic_max(top, ..., rows.max())

        shapes, spec = (x[0], x[0, 0]), jx.BlockSpec((2, 5), lambda i: (i, 0))
        return jx.kernel(body, out_shape=shapes, grid=2, in_specs=spec, sequential=0)(x)

    def reference(x, scale):
        return (x * scale**2).sum(0), (x * scale**2).max()

    def all_of(f):
        loss = lambda x, scale: f(x, scale)[0] @ W + f(x, scale)[1]
        x = np.stack([X, 2 * X, 3 * X])
        return jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1)), (None, 0)))(x, X[:2])

    wanted = all_of(reference)
    with every_check():
        close(all_of(tiled), wanted)


bf16 = jnp.bfloat16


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


def test_python_scalars_under_batching():
    kernel = jx.kernel(lambda x, s, out: out.__setitem__(..., x[...] * s[...]), out_shape=f32())
    assert jax.vmap(lambda x: kernel(x, 2.0))(jnp.arange(3.0)).tolist() == [0, 2, 4]
    assert jax.jacfwd(lambda x: kernel(x, 2.0))(1.0) == 2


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

    found = run(all_, np.array([1, 2, 3, 4], np.float32))
    assert [x.tolist() for x in found] == [[3, 12, 27, 48], [3, 12, 27, 48], 12, [2] * 4]


@everywhere
def test_a_value_that_is_read_and_then_overwritten(backend):
    def body(x, b, out):
        out[...] = x[...] * b[...]
        b[...] += 100

    kernel = in_place(body, backend, f32())
    assert run(jax.grad(lambda x, b: kernel(b, x)[1]), 1.0, np.float32(10)) == 10
