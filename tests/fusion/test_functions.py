"""Functions that fused code calls many times stay functions."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from jaxext._compiler.ir.values import ValueBuilder
from jaxext.fusion import _lowering
from tests.compiler.limits import small_functions
from tests.fusion.helpers import assert_same, check, normal, total


def nest(leaf, depth, wrap=jax.jit):
    def twice(inner):
        return wrap(lambda x, w: inner(0.9 * inner(x, w), w) + 0.05 * x)

    for _ in range(depth):
        leaf = twice(leaf)
    return leaf


def rollout(step, steps=3):
    def one(x, w):
        return lax.scan(lambda x, _: (step(x, w), None), x, length=steps)[0]

    return jax.vmap(one, (0, None))


@pytest.fixture
def functions(monkeypatch):
    """Those of every region's kernel."""
    found, assemble = [], _lowering.assemble

    def spy(*args):
        compiled = assemble(*args)
        found.extend(compiled.kernels[0].functions)
        return compiled

    monkeypatch.setattr(_lowering, "assemble", spy)
    return found


def test_the_work_grows_with_the_depth_of_a_nest_and_not_with_its_calls(monkeypatch):
    built, step = [], ValueBuilder.step
    monkeypatch.setattr(ValueBuilder, "step", lambda self: (built.append(1), step(self)))

    def work(depth):
        built.clear()
        x, leaf = normal(16), jax.jit(lambda x, w: w * jnp.sin(x))
        found = jx.fuse(rollout(nest(leaf, depth), 2))(x, 0.8)
        in_numpy = nest(lambda x, w: w * np.sin(x), depth, lambda f: f)
        assert_same(found, in_numpy(in_numpy(np.asarray(x), 0.8), 0.8))
        return len(built)

    assert work(13) < 1.5 * work(10)


LEAVES = {
    "product": lambda x, w: jnp.tanh(x @ w),
    "parts": lambda x, w: jnp.stack([x[1] * w[0, 0], -x[0], jnp.cos(x[2]), x.sum() / 4]),
    "loop": lambda x, w: lax.fori_loop(0, 3, lambda i, x: jnp.sin(x + w[i]), x),
    "branch": lambda x, w: lax.cond(w[0, 0] > 0, jnp.sin, jnp.cos, x),
    "index": lambda x, w: jnp.sin(x + w[jnp.argmax(x)]).at[jnp.argmin(x)].set(0.5),
    "unchanged": lambda x, w: x,
    "constant": lambda x, w: jnp.arange(4.0),
}


@pytest.mark.sampled
@pytest.mark.parametrize("backend", ["cpu", "debug"])
@pytest.mark.parametrize("leaf", LEAVES)
def test_a_function_gives_what_its_body_does(functions, leaf, backend):
    f, args = rollout(nest(jax.jit(LEAVES[leaf]), 2)), (normal(37, 4), normal(4, 4))
    with small_functions(), jx.use_backend(backend):
        check(f, *args, programs=37)
    assert functions


def test_a_function_is_cut_along_any_axis_and_may_use_the_position(functions):
    @jax.jit
    def tilt(x, w):
        return jnp.sin(x * w + jnp.arange(40.0)) + x[::-1] / 4

    def f(x, w):
        return lax.fori_loop(0, 5, lambda _, x: nest(tilt, 2)(x, w), x)

    with small_functions():
        check(f, normal(3, 40), 0.5, programs=40)
    assert functions


def test_one_function_serves_the_batch_and_what_the_batch_shares(functions):
    squash = jax.jit(lambda x: jnp.tanh(x) + x[::-1] / 3)

    def f(x, w):
        def step(_, state):
            x, w = state
            return squash(squash(x) + squash(w)[0]), squash(w)

        return lax.fori_loop(0, 5, step, (x, w))

    with small_functions():
        check(f, normal(3, 40), normal(3, 40, seed=1), programs=40)
    assert functions


@pytest.mark.parametrize("kind", ["typed", "raw"])
def test_random_numbers_share_their_hash_and_keep_their_bits(functions, kind):
    def one(key):
        def step(_, state):
            key, bits = state
            for k in range(3):
                key, other = jax.random.split(jax.random.fold_in(key, k))
                bits ^= jax.random.bits(other, (3,))
            return key, bits

        return lax.fori_loop(0, 2, step, (key, jnp.zeros(3, jnp.uint32)))[1]

    keys = jax.random.split(jax.random.key(0) if kind == "typed" else jax.random.PRNGKey(0), 19)
    with jax.disable_jit():
        expected = jax.vmap(one)(keys)
    np.testing.assert_array_equal(jx.fuse(jax.vmap(one))(keys), expected)
    assert 0 < len(functions) < 10


@pytest.mark.parametrize("argument", [0, 1])
def test_gradients_keep_the_batch_apart(argument):
    """That of the shared weights has a sum over the batch, for which the calls are inlined."""
    f = jax.grad(total(rollout(nest(jax.jit(LEAVES["product"]), 2))), argument)
    with small_functions():
        check(f, normal(37, 4), normal(4, 4), programs=37)


def test_a_function_that_may_not_end_is_inlined(functions):
    """On the zeros of idle lanes, this loop would go on for ever."""
    grow = jax.jit(lambda x, w: lax.while_loop(lambda x: x < w, lambda x: 2 * x, x) / w)
    with small_functions():
        check(rollout(nest(grow, 1)), 0.1 + jnp.abs(normal(37)), 5.0, programs=37)
    assert not functions


def test_a_check_in_a_function_is_raised():
    leaf = jax.jit(lambda x, w: eqx.error_if(x, x > w, "too large") + 1)
    f = jx.fuse(rollout(nest(leaf, 2)))
    with small_functions():
        assert np.isfinite(f(normal(8), jnp.float32(100))).all()
        with pytest.raises(Exception, match="too large"):
            jax.block_until_ready(f(normal(8), jnp.float32(3)))
