"""A lane that reaches no output may hold NaN or infinity. None of it may reach a gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from tests.kernels.helpers import (
    assert_close,
    assert_same_function,
    compiled,
    everywhere,
    f32,
    gradient,
    normal,
    run,
)

X = np.abs(normal(6, 5)) + 0.5
W = np.float32(0.7)


def _branch(x, w):
    y = w / x
    return lax.cond(w > 0, lambda: y * w, lambda: y + w)


def _loops(x, w):
    y = w / x
    inner = lambda _, c: c * w / x + y
    return lax.fori_loop(0, 2, lambda _, c: lax.fori_loop(0, 2, inner, c), y)


#: Each is NaN or infinite on a row of zeros, and keeps rows apart.
ROWS = {
    "arithmetic": lambda x, w: jnp.log(x) * w + (w / x) ** 2,
    "reduction": lambda x, w: x / (w * x).sum(1, keepdims=True) + (w / x).max(1, keepdims=True),
    "dot": lambda x, w: (w / x) @ (w * X[:5]),
    "custom rule": lambda x, w: jax.nn.softplus(w * jnp.log(x) / x - 1 / x) + jax.nn.silu(w / x),
    "moves": lambda x, w: (
        jnp.cumsum(jnp.roll(w / x, 1, 1)[:, ::-1], 1).reshape(-1).reshape(x.shape)
    ),
    "branch": _branch,
    "loops": _loops,
}


def ragged(fn, backend):
    block = jx.BlockSpec((4, 5), lambda i: (i, 0))

    def body(x, w, out):
        out[...] = fn(x[...], w[...])

    return jx.kernel(
        body, out_shape=X, grid=2, in_specs=[block, None], out_specs=block, backend=backend
    )


@pytest.mark.sampled
@pytest.mark.parametrize("name, backend", [*((name, "cpu") for name in ROWS), ("loops", "xla")])
def test_overhanging_rows(backend, name):
    gradient = lambda fn: run(jax.grad(lambda x, w: (fn(x, w) * X).sum(), (0, 1)), X, W)
    assert_close(gradient(ragged(ROWS[name], backend)), gradient(ROWS[name]), 1e-4)


SQUARES = normal(5, 2, 2)
MATRICES = SQUARES @ SQUARES.transpose(0, 2, 1) + np.eye(2, dtype=np.float32)


def _unit(m, w):
    return w * m / jnp.sqrt((m * m).sum((1, 2), keepdims=True))


def _iterate(m, w):
    return lax.fori_loop(0, 2, lambda _, c: c * w / m + 1, m)


_with_jvp = jax.custom_jvp(_iterate)
_with_jvp.defjvp(lambda primals, tangents: jax.jvp(_iterate, primals, tangents))


def _two_results(m, w):
    return (w / m).sum(-1), w / m**2


def _clipped_backward(residuals, cts):
    return jax.vjp(_two_results, *residuals)[1]((jnp.clip(cts[0], -9, 9), cts[1]))


_with_vjp = jax.custom_vjp(_two_results)
_with_vjp.defvjp(lambda m, w: (_two_results(m, w), (m, w)), _clipped_backward)

#: Each keeps the matrices of a batch apart, and is NaN or has a NaN derivative on one of zeros.
BATCHED = {
    "cholesky": lambda m, w: jnp.linalg.cholesky(w * m),
    "solve": lambda m, w: jnp.linalg.solve(w * m, m + w),
    "shared matrix": lambda m, w: jnp.linalg.solve(w * MATRICES[0], _unit(m, w)[:, 0].T).T,
    "slogdet": lambda m, w: jnp.linalg.slogdet(w * m)[1],
    "eigh": lambda m, w: jnp.linalg.eigh(w * m + m * m)[1] ** 2,
    "svd": lambda m, w: jnp.linalg.pinv(_unit(m, w)),
    "qr": lambda m, w: jnp.linalg.qr(w * m)[1] ** 2,
    "cg": lambda m, w: jax.vmap(lambda a: jax.scipy.sparse.linalg.cg(a, a[0] ** 2)[0])(_unit(m, w)),
    "sorts": lambda m, w: lax.cummax(jnp.sort(_unit(m, w)), 1) * jnp.cumprod(_unit(m, w), 2),
    "fft": lambda m, w: jnp.fft.rfft(_unit(m, w)).real,
    "convolution": lambda m, w: lax.conv(_unit(m, w), w * MATRICES[:2], (1,), "SAME"),
    "custom_jvp": jax.jit(_with_jvp),
    "custom_vjp": lambda m, w: _with_vjp(m, w)[0],
}


def ragged_batch(fn, backend):
    def body(m, w, out):
        out[...] = fn(m[...], w[...])

    def spec(x):
        return jx.BlockSpec((4, *x.shape[1:]), lambda i: (i, *[0] * (x.ndim - 1)))

    out = jax.eval_shape(fn, MATRICES, W)
    specs = dict(in_specs=[spec(MATRICES), None], out_specs=spec(out))
    return jx.kernel(body, out_shape=out, grid=2, backend=backend, **specs)


SLOW = ("svd", "qr", "cg", "sorts", "fft", "convolution", "slogdet")


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in BATCHED]
)
def test_overhanging_matrices(name):
    backend = "cpu" if name == "cholesky" else "xla"

    def gradient(fn):
        return run(jax.grad(lambda m, w: jnp.sin(fn(m, w)).sum(), (0, 1)), MATRICES, W)

    assert_close(gradient(ragged_batch(BATCHED[name], backend)), gradient(BATCHED[name]), 1e-3)


def test_second_derivatives_of_a_factorisation():
    def second(fn):
        gradient = jax.grad(lambda w: fn(MATRICES, w).sum())
        return run(lambda w: (jax.grad(gradient)(w), jax.jvp(gradient, (w,), (w,))), W)

    fn = BATCHED["cholesky"]
    assert_close(second(ragged_batch(fn, "xla")), second(fn), 1e-3)


def test_a_live_matrix_keeps_its_nan():
    kernel = ragged_batch(BATCHED["cholesky"], "xla")
    indefinite = MATRICES * np.array([1, 1, 1, 1, -1], np.float32)[:, None, None]
    assert np.isnan(run(jax.grad(lambda w: kernel(indefinite, w).sum()), W))


@compiled
def test_second_derivatives(backend):
    def second(fn):
        return run(jax.grad(jax.grad(lambda w: fn(X, w).sum())), W)

    assert_close(second(ragged(ROWS["arithmetic"], backend)), second(ROWS["arithmetic"]), 1e-4)


@pytest.mark.sampled
@compiled
@pytest.mark.parametrize("way", ["mask", "where", "dropped", "when", "loop"])
def test_other_ways_to_be_dead(backend, way):
    @jx.kernel(out_shape=f32(5), grid=2, backend=backend)
    def kernel(x, w, out):
        lane = jx.program_id(0) * 4 + jnp.arange(4)
        y = w[...] / jx.load(x, lane, mask=lane < 5)
        if way == "mask":
            jx.atomic_add(out, lane, y, mask=lane < 5)
        elif way == "where":
            jx.atomic_add(out, lane % 5, jnp.where(lane < 5, y, 0))
        elif way == "dropped":
            out[lane] = y
        elif way == "when":
            jx.when(lane[0] < 5)(lambda: jx.store(out, lane, y, mask=lane < 5))
        else:
            step = lambda *_: jx.store(out, lane, y * 1.0, mask=lane < 5)
            lax.fori_loop(0, 2, step, None)

    assert_same_function(kernel, lambda x, w: w / x, X[0], W)


@compiled
def test_a_branch_that_is_not_taken(backend):
    row = jx.BlockSpec((None,), lambda i: i)

    @jx.kernel(out_shape=f32(2), grid=2, in_specs=row, out_specs=row, backend=backend)
    def root(x, out):
        x = x[...]
        out[...] = lax.cond(jnp.sqrt(x) > 0, lambda: jnp.sqrt(x), lambda: x)

    assert run(jax.grad(lambda x: root(x).sum()), np.array([0.0, 4.0])).tolist() == [1, 0.25]


@compiled
def test_a_live_nan_is_kept(backend):
    x = X.copy()
    x[5, 0] = np.nan
    gradient = run(jax.grad(lambda w: ragged(ROWS["arithmetic"], backend)(x, w).sum()), W)
    assert np.isnan(gradient)


@everywhere
def test_an_overwritten_write_passes_no_gradient(backend):
    @jx.kernel(out_shape=f32(2), backend=backend)
    def kernel(w, x, out):
        jx.store(out, jnp.array([0, 0, 1]), w[...] / x[...])

    assert gradient(kernel, 1.0, jnp.array([0.0, 2.0, 4.0])) == 0.75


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


@pytest.mark.sampled
@everywhere
@pytest.mark.parametrize("move", MOVES)
def test_a_dead_lane_passes_no_nan(backend, move):
    @jx.kernel(out_shape=f32(2), backend=backend)
    def kernel(w, x, out):
        out[...] = MOVES[move](w[...] / jx.load(x, ..., mask=jnp.arange(4) % 3 > 0))

    assert gradient(kernel, 1.0, jnp.array([1.0, 2.0, 4.0, 1.0])) == 0.75
