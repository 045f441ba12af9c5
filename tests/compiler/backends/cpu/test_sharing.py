"""Large carries share tiles wherever the old values are dead, and nowhere else."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from jax import lax

import jaxext as jx

STEPS = [
    lambda x, y: x,
    lambda x, y: y,
    lambda x, y: 3 * x + y,
    lambda x, y: (x * x + 7 * y) % 1009 ^ (x >> 2),
    lambda x, y: x[::-1] + y,
    lambda x, y: jnp.roll(x, 1, 1) - y,
    lambda x, y: x.T,
    lambda x, y: (x // 3 + y // 5).T + x,
    lambda x, y: x - y.sum(0),
    lambda x, y: x + y[0, 1],
    lambda x, y: x @ y,
    lambda x, y: x[abs(y[0]) % len(x)] + 1,
    lambda x, y: x.at[abs(y[0, 0]) % len(x)].set(y[1]),
    lambda x, y: x.T.reshape(-1)[::-1].reshape(x.shape),
]


def random_block(rng, depth):
    """A function from three square integer matrices to three others."""

    def statement():
        kind, (a, b, c) = rng.randrange(9 if depth else 5), (rng.randrange(3) for _ in range(3))
        if kind < 5:
            step = rng.choice(STEPS)
            return lambda xs: [step(xs[a], xs[b]) if k == c else x for k, x in enumerate(xs)]
        first, second, count = *(random_block(rng, depth - 1) for _ in range(2)), rng.randrange(4)
        if kind == 5:
            return lambda xs: lax.cond(xs[a][0, 0] % 2 == 0, first, second, xs)
        if kind == 6:  # It reads a value from outside, which it may also start from.
            return lambda xs: lax.fori_loop(0, count, lambda i, ys: first([*ys[1:], xs[a] + i]), xs)
        return lambda xs: lax.fori_loop(
            0, abs(xs[a][0, 0]) % 2 + count, lambda i, ys: first(ys), xs
        )

    statements = [statement() for _ in range(rng.randint(1, 4))]
    kept = [rng.random() < 0.15 for _ in range(3)]

    def block(xs):
        ys = xs
        for run in statements:
            ys = run(ys)
        return [x + y if is_kept else y for x, y, is_kept in zip(xs, ys, kept, strict=True)]

    return block


def as_kernel(fn, like):
    @jx.kernel(
        out_shape=lambda *xs: [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like], backend="cpu"
    )
    def run(*refs):
        for out, y in zip(refs[len(like) :], fn([x[...] for x in refs[: len(like)]]), strict=True):
            out[...] = y

    return jax.jit(run)


def check(seed):
    rng = random.Random(seed)
    block, side = random_block(rng, 2), rng.choice([9, 16, 19])
    xs = list(np.random.default_rng(seed).integers(-50, 50, (3, side, side), np.int32))

    def fn(xs):
        return lax.fori_loop(0, 3, lambda i, ys: block(ys), xs)

    np.testing.assert_array_equal(as_kernel(fn, xs)(*xs), jax.jit(fn)(xs))


@given(st.integers(0, 2**32))
@settings(max_examples=12)
def test_random_nests_of_loops_and_branches(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_more_random_nests(seed):
    check(seed)


def test_nested_loops_and_branches_over_one_state_need_one_tile():
    def inner(i, x):
        return lax.cond(
            x[0, 0] > 0, lambda x: lax.fori_loop(0, i, lambda j, y: y / 2, x), jnp.exp, x
        )

    def fn(xs):
        return [lax.fori_loop(0, 4, lambda i, x: lax.fori_loop(0, 3, inner, jnp.sin(x)), xs[0])]

    x = jnp.linspace(-1, 1, 2**14).reshape(128, 128)
    compiled = as_kernel(fn, [x]).lower(x).compile()
    np.testing.assert_allclose(compiled(x), fn([x]), 1e-5, 1e-6)
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * x.nbytes


@pytest.mark.parametrize("count", [2, 3, 4, 5])
@pytest.mark.parametrize("adds", [False, True])
def test_writes_that_fill_short_rows_together(count, adds):
    """They become one run, under a mask too, and in whatever order they are written."""

    @jx.kernel(out_shape=lambda x: jax.ShapeDtypeStruct((len(x), count), x.dtype), backend="cpu")
    def columns(x, out):
        for k in reversed(range(count)):
            write = jx.atomic_add if adds else jx.store
            write(out, (slice(None), k), x[...] * (k + 1), mask=x[...] % 7 != 3)

    x = np.arange(45, dtype=np.float32)
    expected = np.where(x[:, None] % 7 != 3, np.outer(x, np.arange(1, count + 1)), 0)
    np.testing.assert_array_equal(columns(x), expected)
