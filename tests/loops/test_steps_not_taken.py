"""An element that takes no step, or has finished, passes no derivative through the body."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from tests.loops.helpers import python_while

# The second element takes no step. The others end on a carry of zero. The body's derivative is
# not finite at either.
W = np.float32([[1, 0.3], [0.2, 0.9]])
A, X = np.float32([1.5, 0, 2, 0.7]), np.float32([[1, 2], [0, 0], [3, 1], [0.5, 0.6]])
STEPS = np.int32([3, 0, 1, 2])
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@jax.custom_vjp
def unit_gradient(x):
    return x


unit_gradient.defvjp(lambda x: (x, None), lambda _, ct: (ct / jnp.linalg.norm(ct),))


def plain(w, a, x):
    return jnp.sqrt(w[0, 0] * a) * w[1] + (w * w).T @ jnp.log1p(1 / x)


def nested(w, a, x):
    inner = jax.checkpoint(lambda i, y: jnp.sqrt(w @ y * a) + w[i] / x)
    return lax.fori_loop(0, 2, inner, x) + unit_gradient(w[0] * x)


def solve(loop, body, w, a, x, steps):
    def step(carry):
        i, x, total = carry
        x = body(w, a, x)
        return i + 1, jnp.where(i + 1 < steps, x, 0), total + jnp.sin(x)

    return (loop(lambda carry: carry[0] < steps, step, (0, x, x))[2] ** 2).sum()


def batch(f):
    return jax.vmap(f, (None, 0, 0, 0))


def rows(f):
    """Each row is one element twice, so a whole row takes no step."""
    twice = jax.vmap(f, (None, None, None, 0))
    return lambda w, a, x, steps: batch(twice)(w, a, x, jnp.stack([steps] * 2, 1)) / 2


def devices(f):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    one = lambda w, a, x, steps: f(w, a[0], x[0], steps[0])[None]
    return jax.shard_map(
        one, mesh=mesh, in_specs=(jax.P(), *[jax.P("d")] * 3), out_specs=jax.P("d")
    )


def gradient(f):
    return jax.grad(f, (0, 1, 2))


def one_by_one(body, w, a, x):
    return sum(solve(python_while, body, w, *own) for own in zip(a, x, STEPS, strict=True))


@functools.cache
def expected_gradient(body):
    return jax.jit(gradient(functools.partial(one_by_one, body)))(W, A, X)


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-3, atol=1e-5, equal_nan=False)


def test_a_square_root_of_zero():
    def root(a):
        return jx.while_loop(lambda r: abs(r * r - a) > 1e-5, lambda r: (r + a / r) / 2, a)

    found = jax.jit(jax.grad(lambda s: jax.vmap(root)(s * jnp.array([4.0, 0.0])).sum()))(1.0)
    np.testing.assert_allclose(found, 1, 1e-5)


@pytest.mark.parametrize(
    ("body", "loop", "over_batch"),
    [
        (plain, jx.while_loop, rows),
        (plain, lax.while_loop, lambda f: jx.fuse(batch(f))),
        slow(plain, lax.while_loop, lambda f: batch(jx.fuse(f))),
        slow(plain, lax.while_loop, lambda f: jx.checkpoint(batch(f), memory_budget="1MiB")),
        slow(plain, jx.while_loop, devices),
        slow(plain, lax.while_loop, lambda f: devices(jx.fuse(f))),
        slow(nested, jx.while_loop, batch),
    ],
)
def test_the_gradient_of_a_batch(body, loop, over_batch):
    f = over_batch(functools.partial(solve, loop, body))
    found = jax.jit(gradient(lambda *args: f(*args, STEPS).sum()))(W, A, X)
    assert_same(found, expected_gradient(body))


@pytest.mark.slow
def test_the_gradient_of_a_batch_of_gradients():
    squares = lambda arrays: sum((x**2).sum() for x in arrays)

    def penalty(*args):
        each = batch(gradient(functools.partial(solve, jx.while_loop, plain)))
        of_w, *others = each(*args, STEPS)
        return squares([of_w.sum(0), *others])

    reference = lambda *args: squares(gradient(functools.partial(one_by_one, plain))(*args))
    assert_same(jax.jit(gradient(penalty))(W, A, X), jax.jit(gradient(reference))(W, A, X))


def decay(loop, w, x):
    return loop(lambda x: x.sum() > 1, lambda x: jnp.tanh(w @ x) / 2, x).sum()


def test_a_shared_matrix_is_not_copied_for_each_element():
    each = jax.vmap(functools.partial(decay, jx.while_loop), (None, 0))
    traced = jax.jit(jax.grad(lambda w, x: each(w, x).sum())).trace(np.eye(7), np.ones((13, 7)))
    assert "13,7]" in str(traced.jaxpr) and "13,7,7]" not in str(traced.jaxpr)


def test_the_fused_gradient_is_one_kernel_of_many_programs():
    each = jx.fuse(jax.vmap(functools.partial(decay, lax.while_loop), (None, 0)))
    loss = lambda w, x: each(w, x).sum()
    (kernel,) = jx.explain(jax.grad(loss), W, np.ones((512, 2), np.float32)).kernels[-1:]
    assert kernel.programs > 1 and kernel.gradient


@pytest.mark.parametrize(
    "run",
    [jx.while_loop, lambda *loop: jx.fuse(functools.partial(lax.while_loop, *loop[:2]))(loop[2])],
)
def test_a_carry_that_only_the_test_reads_passes_no_gradient(run):
    def step(state):
        new = jnp.where(state[0] > state[1] / 3, state[0] / 2, state[0])
        return new, state[1], jnp.sqrt((new - state[0]) ** 2)  # It ends where this has no slope.

    f = lambda x: run(lambda state: state[2] > 0, step, (x, x, 1.0 + 0 * x))[0]
    assert jax.grad(f)(3.0) == 0.25
    assert (jax.grad(lambda x: jax.vmap(f)(x).sum())(jnp.array([3.0, 1.0])) == 0.25).all()
