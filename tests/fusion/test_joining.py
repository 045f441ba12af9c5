"""The forward and backward halves of fused code, which a whole program joins again."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxext as jx
from tests.fusion.helpers import assert_same, normal, temporaries, text_of

BATCH, STEPS = 4096, 100
#: The residuals of one operation of the loop.
STACK = 4 * BATCH * STEPS
WEIGHTS = np.linspace(0.5, 1, BATCH, dtype=np.float32)
RATE, X = jnp.float32(0.05), normal(BATCH)


def decay(rate, x):
    return lax.fori_loop(0, STEPS, lambda _, x: x - rate * WEIGHTS * jnp.sin(x), x)


def kernels(f, *args):
    return text_of(f, *args).count("custom_call @jaxext_kernel")


def both(program, *args):
    """Compare a program around fused code with the same one around plain code."""
    fused = program(jx.fuse(decay))
    assert_same(jax.jit(fused)(*args), jax.jit(program(decay))(*args), 1e-3)
    return fused


LOSSES = {
    "squares": lambda y: ((y - WEIGHTS) ** 2).mean(),
    "a rule": lambda y: jax.nn.softplus(y).sum(),
    "a sum": jnp.sum,
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_the_forward_pass_runs_once(loss):
    program = lambda f: jax.value_and_grad(lambda x: loss(f(RATE, x)))
    fused = both(program, X)
    assert kernels(fused, X) == len(jx.explain(fused, X).kernels) == 1
    assert temporaries(fused, X) < STACK / 4


def test_straight_code_stores_nothing_for_its_loss():
    f = lambda x: jnp.tanh(jax.nn.standardize(x))
    program = lambda f: jax.grad(lambda x: (f(x) ** 3).sum())
    x = normal(8192, 32)
    assert_same(jax.jit(program(jx.fuse(f)))(x), jax.jit(program(f))(x), 1e-3)
    assert temporaries(program(jx.fuse(f)), x) < x.nbytes / 4


@pytest.mark.parametrize("loss", [jnp.std, lambda y: (y.reshape(64, -1) @ y[:64]).var()])
def test_a_loss_that_mixes_the_batch_leaves_the_residuals_unstored(loss):
    fused = both(lambda f: jax.value_and_grad(lambda x: loss(f(RATE, x))), X)
    assert temporaries(fused, X) < STACK / 4


def test_a_call_with_other_arguments_is_not_taken_for_the_forward_pass():
    def program(f):
        def run(rate, x):
            _, pull = jax.vjp(f, rate, x)
            return jax.vjp(f, 2 * rate, x)[0], pull(x), jax.vjp(f, 0.01, x)[0], pull(x * x)

        return run

    both(program, RATE, X)


def test_calls_that_differ_in_a_literal():
    def program(f):
        def run(x):
            _, pull = jax.vjp(lambda x: f(RATE.dtype.type(0.02), x), x)
            return jax.vjp(lambda x: f(RATE.dtype.type(0.07), x), x)[0], pull(x)

        return run

    both(program, X)


def _in_scan(step, x):
    return lax.scan(lambda x, _: step(x)[::-1], x, length=3)


def _in_shards(step, x):
    mesh, specs = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,)), P("a")
    shard = lambda x: jax.tree.map(lambda y: y[None], step(x[0]))
    return jax.shard_map(shard, mesh=mesh, in_specs=specs, out_specs=specs)(jnp.stack([x, -x]))


SCOPES = {
    "scan": _in_scan,
    "while": lambda step, x: lax.while_loop(lambda c: c[0] < 0, lambda c: step(c[1]), (-1.0, x)),
    "cond": lambda step, x: lax.cond(x[0] < 9, step, lambda x: (x[0], x), x),
    "jit": lambda step, x: jax.jit(step)(x),
    "checkpoint": lambda step, x: jax.checkpoint(step)(x),
    "fuse": lambda step, x: jx.fuse(step)(x),
    "shard_map": _in_shards,
}


@pytest.mark.parametrize("scope", SCOPES.values(), ids=SCOPES)
def test_a_training_step_inside(scope):
    step = lambda f: jax.value_and_grad(jax.jit(lambda x: LOSSES["squares"](f(RATE, x))))
    assert kernels(both(lambda f: lambda x: scope(step(f), x), X), X) == 1


def test_under_the_switch():
    program = lambda f: jax.value_and_grad(lambda x: f(RATE, x).sum())
    with jx.fuse_all():
        found = jax.jit(program(jx.fuse(decay)))(X)
        assert kernels(program(jx.fuse(decay)), X) == 1
    assert_same(found, jax.jit(program(decay))(X))


def test_side_effects_between_the_halves_keep_their_order():
    seen = []
    note = lambda k, x: jax.debug.callback(lambda _: seen.append(k), x, ordered=True)

    def run(x):
        note(0, x)
        y, pull = jax.vjp(lambda x: jx.fuse(decay)(RATE, x), x)
        note(1, x), note(2, y), note(3, x)
        return note(4, pull(y)[0])

    jax.jit(run)(X)
    jax.effects_barrier()
    assert seen == [0, 1, 2, 3, 4] and kernels(run, X) == 1


def test_a_ref_between_the_halves():
    def program(f):
        def run(x):
            ref = jax.new_ref(x)
            y, pull = jax.vjp(lambda x: f(RATE, x), x)
            old = jax.ref.swap(ref, ..., y)
            return pull(ref[...] + old)

        return run

    both(program, X)


TRANSFORMS = {
    "a second derivative": lambda g: jax.grad(lambda r, x: g(r, x)[1][0]),
    "forward over reverse": lambda g: lambda r, x: jax.jvp(g, (r, x), (r, x)),
    "a batch": lambda g: lambda r, x: jax.vmap(g, (0, None))(jnp.stack([r, r / 2]), x),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transformations_of_the_gradient(transform):
    step = lambda f: jax.value_and_grad(lambda r, x: LOSSES["squares"](f(r, x)), (0, 1))
    both(lambda f: transform(step(f)), RATE, X)


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 3), st.integers(0, 3)), max_size=7))
def test_any_order_of_passes_and_of_code_between_them(moves):
    def program(f):
        def run(rate, x):
            values, pulls = [x], []
            for move, i, j in [(0, 0, 0), *moves, (1, 0, 0)]:
                a, b = values[-1 - i % len(values)], values[-1 - j % len(values)]
                if move == 0:
                    y, pull = jax.vjp(f, rate / (1 + j % 2), a)
                    pulls.append(pull)
                elif move == 1:
                    slope, y = pulls[-1 - j % len(pulls)](jnp.tanh(a))
                    y = y + slope / BATCH**2 * (i == 3)
                else:
                    y = [a * b, a - b.mean(), jnp.cumsum(a) / BATCH][move - 2]
                values.append(y)
            return values[-3:]

        return run

    both(program, RATE, X)
