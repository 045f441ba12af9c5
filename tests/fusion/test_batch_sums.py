"""Sums over the batch inside loops: the partial sums of programs must not show in the results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from tests.fusion.helpers import check, normal, total

ONES = np.ones(1024, np.float32)
#: Its sum is 1 in any order, and each group of programs has a large part.
CANCELLING = np.float32([*[1000] * 511, 1, *[-1000] * 511, 0])


def in_scan(update, steps):
    step = lambda c, _: ((c[0][:, ::-1], update(c[1], c[0][:, 0])), None)
    return lambda x: lax.scan(step, (jnp.stack([x, x], 1), jnp.float32(0)), length=steps)[0][1]


def in_while(update, steps):
    def run(x):
        step = lambda c: (c[0][:, ::-1], update(c[1], c[0][:, 0]), c[2] + 1)
        start = jnp.stack([x, x], 1), jnp.float32(0), jnp.float32(0)
        return lax.while_loop(lambda c: c[2] < steps, step, start)[1]

    return run


def programs(f, *args):
    return jx.explain(jx.fuse(f), *args).kernels[0].programs


@pytest.mark.parametrize("loop", [in_scan, in_while])
@pytest.mark.parametrize(
    ("update", "x", "steps"),
    [
        (lambda acc, x: acc + (abs(x).sum() - 1023), ONES, 100_000),
        (lambda acc, x: acc + x.sum(), CANCELLING, 200_000),
        (lambda acc, x: acc - x.mean() * -1024, CANCELLING, 30_000),
    ],
)
def test_a_long_accumulation_is_cut_and_exact(loop, update, x, steps):
    assert jx.fuse(loop(update, steps))(x) == steps
    assert programs(loop(update, steps), x) == len(x)


@pytest.mark.sampled
@pytest.mark.parametrize("steps", [5, 1001, 4096, 5003])
def test_a_large_total_is_added_in_runs(steps):
    def f(x, xs):
        def step(state, scale):
            x, total = state
            return (x[:, ::-1], total + (x[:, :1] * jnp.ones(300)).sum(0)), scale * x[:, 0]

        return lax.scan(step, (jnp.stack([x, x], 1), jnp.ones(300)), xs)

    args = CANCELLING, normal(steps)
    np.testing.assert_array_equal(jx.fuse(f)(*args)[0][1], steps + 1)
    check(f, *args, programs=1024)


@pytest.mark.slow
def test_a_total_that_is_stacked_keeps_its_digits():
    def f(x):
        step = lambda c, _: ((c[0][:, ::-1], c[1] + c[0][:, :1].sum(0)), c[1])
        return lax.scan(step, (jnp.stack([x, x], 1), jnp.float32([0.3])), length=200_000)[1]

    np.testing.assert_array_equal(jx.fuse(f)(CANCELLING), jax.jit(f)(CANCELLING))
    assert programs(f, CANCELLING) == 1024


@pytest.mark.sampled
@pytest.mark.parametrize(("loop", "count"), [(in_scan, 1024), (in_while, 1)])
@pytest.mark.parametrize(
    "update",
    [
        lambda acc, x: 2 * acc + (x.sum() - 1),  # Partial sums would overflow.
        lambda acc, x: acc + acc + (x.sum() - 1),
        lambda acc, x: 0.999 * acc + x.sum(),
        lambda acc, x: acc + (x.sum() - 1) * 0.1,
        lambda acc, x: jnp.maximum(acc, jnp.log(x.sum() + 2)),
    ],
)
def test_other_arithmetic_is_done_on_complete_sums(loop, count, update):
    f = loop(update, 3000)
    np.testing.assert_allclose(jx.fuse(f)(CANCELLING), jax.jit(f)(CANCELLING), 1e-5)
    assert programs(f, CANCELLING) == count
    slow = [x.operation for x in jx.explain(jx.fuse(f), CANCELLING).slow_paths]
    assert ("a sum over the batch" in slow) == (count == 1)


@pytest.mark.parametrize("scale", [lambda x: x * 0.1, lambda x: -(x / 7)])
def test_the_rounding_of_scaled_partial_sums_does_not_show(scale):
    f = in_while(lambda acc, x: acc + scale(x.sum()), 100)
    x = CANCELLING + np.float32([*range(512), *range(-511, 1)])
    np.testing.assert_allclose(jx.fuse(f)(x), 100 * scale(1), 1e-6)
    assert programs(f, x) == 1024


@pytest.mark.parametrize("factor", [np.inf, 0.0, 1e35])
def test_a_factor_that_partial_sums_could_not_take(factor):
    def f(x, factor):
        step = lambda c, _: (c[:, ::-1], (c.sum() * factor, c.sum() / factor))
        return lax.scan(step, jnp.stack([x, x], 1), length=3)[1]

    args = CANCELLING, np.float32(factor)
    np.testing.assert_array_equal(jx.fuse(f)(*args), jax.jit(f)(*args))
    assert programs(f, *args) == 1024


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_other_types_are_compensated_too(dtype):
    x = np.float64([2**44 + 1 if dtype == "float64" else 1001] * 64 + [0] * 64)
    x[64:] = 1 - x[0]

    def f(x):
        step = lambda c: (c[0][:, ::-1], c[1] + c[0][:, 0].sum(), c[2] + 1)
        start = jnp.stack([x, x], 1), x[0] * 0, 0.0
        return lax.while_loop(lambda c: c[2] < 4096, step, start)[1]

    with jax.enable_x64():
        assert jx.fuse(f)(x.astype(dtype)) == 64 * 4096
        assert programs(f, x.astype(dtype)) == 128


def test_an_infinite_total_stays_infinite():
    f = in_while(lambda acc, x: acc + x.sum(), 5)
    assert jx.fuse(f)(np.where(np.arange(1024) == 700, np.inf, ONES)) == np.inf


def test_the_gradient_of_a_shared_parameter_with_terms_that_cancel():
    def loss(w, x):
        step = lambda c, _: (c * (x == x) + w * x, None)
        return lax.scan(step, jnp.zeros_like(x), length=50_000)[0].sum()

    w = jnp.float32(1)
    assert jx.fuse(jax.grad(loss))(w, CANCELLING) == 50_000
    assert jax.grad(jx.fuse(loss))(w, CANCELLING) == 50_000
    assert programs(jax.grad(loss), w, CANCELLING) == 1024


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "debug"])
def test_the_gradient_of_a_state_that_the_batch_shares(backend):
    def run(a, ys):
        def step(state, y):
            x, p = state
            p = jnp.tanh(a @ p @ a.T + jnp.eye(2))
            return (jnp.sin(x + p @ y), p), None

        return lax.scan(step, (jnp.zeros(2), jnp.eye(2)), ys)[0][0]

    f, args = jax.grad(total(jax.vmap(run, (None, 0)))), (normal(2, 2), normal(19, 4, 2))
    np.testing.assert_allclose(jx.fuse(f, backend=backend)(*args), f(*args), 1e-4, 1e-5)
    assert programs(f, *args) == 19


@pytest.mark.slow
def test_a_shared_parameter_of_a_while_loop_keeps_its_programs():
    def run(p, x):
        step = lambda x: x * jnp.exp(p[0]) + p[1] / p[0]
        return lax.while_loop(lambda x: x < 9, step, x)

    def unrolled(p, x):
        for _ in range(9):
            x = jnp.where(x < 9, x * jnp.exp(p[0]) + p[1] / p[0], x)
        return x

    found, expected = (jax.grad(total(jax.vmap(f, (None, 0)))) for f in (run, unrolled))
    args = jnp.float32([0.3, 0.2]), abs(normal(70))
    np.testing.assert_allclose(jx.fuse(found)(*args), expected(*args), 1e-3)
    assert programs(found, *args) == 70


def test_equal_loops_have_their_own_tapes():
    def f(x):
        step = lambda c, _: ((jnp.sin(c[0][:, ::-1]), jnp.cos(c[1]) + c[0].sum()), None)
        run = jax.jit(lambda x: lax.scan(step, (x, 0.0), length=5)[0])
        y, first = run(x)
        return first, run(y)

    check(f, normal(70, 3), programs=70)
