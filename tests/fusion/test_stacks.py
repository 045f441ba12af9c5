"""Gradients of loops whose steps work on all pairs of their carry."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxext as jx
from jaxext import _compat
from jaxext._jaxprs.tracing import trace
from jaxext.fusion._stacks import restacked
from tests.fusion.helpers import assert_same, normal, temporaries, total

SIDE, STEPS = 96, 80


def hidden_markov(moves, seen):
    step = lambda a, row: (jax.nn.logsumexp(a[:, None] + moves, 0) + row - a.max(), a.mean())
    return lax.scan(step, seen[0], seen)


def best_path(moves, seen):
    step = lambda a, row: (jnp.sin((0.9 * a[:, None] + moves).max(0) + row), a)
    return lax.scan(step, seen[0], seen, reverse=True)


def oscillators(coupling, drive):
    def step(state, row):
        count, phase = state
        pull = (coupling * jnp.sin(phase - phase[:, None])).mean(1)
        return (count + 1, phase + pull + row / count), None

    return jax.jit(lambda: lax.scan(step, (1, drive[0]), drive)[0][1])()


def beside_a_product(moves, seen):
    return hidden_markov(moves @ moves.T / SIDE, seen)


@pytest.mark.parametrize("f", [hidden_markov, best_path, oscillators, beside_a_product])
@pytest.mark.parametrize("is_inside", [False, True])
def test_the_pairs_of_each_step_are_not_stacked(f, is_inside):
    args = normal(SIDE, SIDE), normal(STEPS, SIDE)
    grad = lambda f: jax.grad(total(f), (0, 1))
    fused = jx.fuse(grad(f)) if is_inside else grad(jx.fuse(f))
    assert_same(jax.jit(fused)(*args), jax.jit(grad(f))(*args), 1e-3)
    assert temporaries(fused, *args) < SIDE * SIDE * STEPS


def test_a_batch_and_a_second_derivative():
    moves, seen = normal(SIDE, SIDE), normal(3, STEPS, SIDE)

    def curvature(f):
        slope = jax.grad(lambda m: total(jax.vmap(f, (None, 0)))(m, seen))
        return jax.jit(jax.grad(lambda m: (slope(m) ** 2).sum()))(moves)

    assert_same(curvature(jx.fuse(beside_a_product)), curvature(beside_a_product), 1e-3)


@pytest.mark.no_region
@pytest.mark.parametrize("looks_for_ties", [False, True])
def test_a_loop_that_looks_for_ties_reads_the_stacks_as_they_were(looks_for_ties):
    def f(moves, start):
        def forward(a, _):
            scores = 0.9 * a[:, None] + moves
            return scores.max(0), scores

        def backward(best, scores):
            return ((scores == best) if looks_for_ties else scores * best).mean(1), None

        best, stack = lax.scan(forward, start, length=STEPS)
        return [lax.scan(backward, best, stack, reverse=True)[0]]

    args = normal(SIDE, SIDE), normal(SIDE)
    assert (restacked(trace(f, args)) is None) == looks_for_ties


@pytest.mark.no_region
def test_a_step_that_calls_python_runs_once():
    def f(moves, seen):
        def step(a, row):
            row = jax.pure_callback(abs, row, row)
            return jnp.sin(a[:, None] * moves + row).mean(0), None

        return lax.scan(step, seen[0], seen)[0].sum()

    args = normal(SIDE, SIDE), normal(STEPS, SIDE)
    assert restacked(trace(lambda *args: [jax.grad(f)(*args)], args)) is None


def test_a_step_that_interpolates_its_carry_stacks_only_that():
    def advect(u):
        cells = jnp.indices(u.shape[1:], u.dtype)
        sample = lambda u, at: jax.scipy.ndimage.map_coordinates(u, at, 1, "wrap")
        step = lambda u, _: (jax.vmap(sample, (0, None))(u, cells - u), None)
        return lax.scan(step, u, length=10)[0]

    u, grad = 0.4 + normal(2, 80, 80) / 50, lambda f: jax.grad(total(f))
    assert_same(jax.jit(grad(jx.fuse(advect)))(u), jax.jit(grad(advect))(u), 1e-3)
    assert temporaries(grad(jx.fuse(advect)), u) < temporaries(grad(advect), u) / 3


def gated(scale, xs):
    def step(h, x):
        gate, new = jax.nn.sigmoid(scale * h + x), jnp.tanh(h - x)
        return gate * h + (1 - gate) * new, None

    return lax.scan(step, xs[0], xs)[0]


def linear(scale, xs):
    return lax.scan(lambda h, x: (new := 0.3 * scale * h + x, (new * scale).sum()), xs[0], xs)


def in_a_loop(scale, xs):
    return lax.scan(lambda s, _: (s - 0.1 * jax.grad(total(gated))(s, xs), None), scale, length=2)


def stacked_bytes(jaxpr):
    loops = [x for x in _compat.equations(jaxpr) if x.primitive.name == "scan"]
    return sum(_compat.nbytes(y.aval) for x in loops for y in x.outvars if y.aval.ndim > 1)


@pytest.mark.parametrize("f", [jax.grad(total(gated)), jax.grad(total(linear)), in_a_loop])
def test_stacks_that_follow_from_others_are_left_out(f):
    args = normal(128), normal(300, 128)
    jaxpr = trace(lambda *args: jax.tree.leaves(f(*args)), list(map(jax.typeof, args)))
    assert stacked_bytes(restacked(jaxpr)) <= stacked_bytes(jaxpr) - args[1].nbytes
    assert_same(jx.fuse(f)(*args), jax.jit(f)(*args))


def test_a_stack_that_the_caller_gets_too_stays():
    def f(xs):
        step = lambda h, x: (new := jnp.tanh(h + x), (new, new * x, 1 - new * new, h + new))
        _, stacks = lax.scan(step, xs[0], xs)
        back = lambda g, rows: (jnp.sin(g) * rows[2] + rows[0] * rows[1] - rows[3], None)
        return lax.scan(back, xs[0], stacks, reverse=True)[0], stacks[1]

    assert_same(jx.fuse(f)(normal(300, 128)), jax.jit(f)(normal(300, 128)))
