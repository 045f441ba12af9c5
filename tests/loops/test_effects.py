"""Each side effect happens once and in order, as in a Python loop with nothing recomputed."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxext as jx
from tests.budgets.helpers import smallest_in
from tests.loops.helpers import Log

Policy = jx.ScanCheckpointPolicy
N = 5
LOG = Log()


def plain(step, x):
    """Not `lax.scan`, whose gradient moves or drops some effects on jax 0.10."""
    return functools.reduce(lambda x, _: step(x), range(N), x)


def fold(remat):
    return lambda step, x: jx.fold(step, N, remat=remat)(x)


def repeat(loop, step, x):
    return loop(lambda c: c[0] < N, lambda c: (c[0] + 1, step(c[1])), (0, x))[1]


def within(budget, step, x):
    return jx.checkpoint(functools.partial(plain, step), memory_budget=budget)(x)


LOOPS = {
    "carries": fold(True),
    "names": fold(Policy(save_block_internals="h", checkpoints=2)),
    "while": functools.partial(repeat, functools.partial(jx.while_loop, remat="full")),
    "fused": lambda step, x: jx.fuse(functools.partial(repeat, lax.while_loop, step))(x),
    "layers": lambda step, x: jx.nn.BlockSeq([step] * N, jx.Axis("layer", N), "nested").fold(x),
}


@jax.custom_vjp
def watched(x):
    return x


watched.defvjp(lambda x: (x, LOG.callback(x)), lambda _, ct: (LOG.callback(ct) or ct,))


@jax.custom_jvp
def sine(x):
    LOG.callback(x)
    return jnp.sin(x)


sine.defjvp(lambda primals, tangents: (sine(*primals), tangents[0] * jnp.cos(*primals)))


def everything(count, x):
    count[...] += 1
    LOG.callback(1)
    lax.cond(x[0] > 0.5, jax.jit(LOG.callback), lambda _: None, x)
    return sine(watched(x) * count[...])


def sent(count, x):
    LOG.io(x)
    return jnp.sin(x)


def outcome(loop, body, derive=jax.value_and_grad):
    count = jax.new_ref(0.0)

    def loss(a):
        return loop(lambda x: body(count, jx.checkpoint_name(a * x, "h")), jnp.ones(512)).sum()

    result, entries = LOG.of(jax.jit(derive(loss)), 0.9)
    return [*np.ravel(result), count[...], *entries]


expected = functools.cache(functools.partial(outcome, plain))


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.sampled
@pytest.mark.parametrize("name", LOOPS)
def test_callbacks_and_refs(name):
    assert_same(outcome(LOOPS[name], everything), expected(everything))


@pytest.mark.parametrize("name", ["names", "fused"])
def test_an_io_callback(name):
    assert_same(outcome(LOOPS[name], sent), expected(sent))


@pytest.mark.slow
def test_the_tightest_budget():
    with pytest.raises(ValueError, match="smallest budget") as caught:
        outcome(functools.partial(within, 1), everything)
    found = outcome(functools.partial(within, smallest_in(caught.value)), everything)
    assert_same(found, expected(everything))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["names", "while", "fused"])
def test_higher_derivatives(name):
    body = lambda _, x: sine(x)
    derive = lambda f: jax.grad(lambda a: jax.jvp(f, (a,), (a,))[1])
    assert_same(outcome(LOOPS[name], body, derive), outcome(plain, body, derive))


def test_prints(capsys):
    @jx.kernel(out_shape=lambda x: x)
    def loud_sine(x, out):
        jx.debug_print("kernel")
        out[...] = jnp.sin(x[...])

    def step(x):
        jax.debug.print("step")
        return loud_sine(x)

    LOG.of(jax.grad(jx.fold(step, 64, remat=Policy(checkpoints=3))), 1.0)
    assert sorted(capsys.readouterr().out.split()) == ["kernel"] * 64 + ["step"] * 64


@pytest.mark.parametrize("name", ["names", "while"])
def test_checkify_finds_the_first_failure(name):
    def step(x):
        checkify.check(x < 4, "reached {}", x)
        return jx.checkpoint_name(2 * x, "h")

    error, _ = jax.jit(checkify.checkify(jax.grad(functools.partial(LOOPS[name], step))))(1.0)
    assert "reached 4.0" in error.get()


def test_a_checked_loop_keeps_its_reverse_mode():
    step = lambda x: checkify.check(x < 4, "reached {}", x) or 2 * x
    checked = checkify.checkify(functools.partial(LOOPS["while"], step))
    gradient, error = jax.jit(jax.grad(lambda x: checked(x)[::-1], has_aux=True))(1.0)
    assert gradient == 2**N and "reached 4.0" in error.get()


def test_a_failed_check_of_equinox_is_raised():
    step = lambda x: eqx.error_if(x, x > 10, "too large") ** 2
    with pytest.raises(Exception, match="too large"):
        LOG.of(jax.jit(jax.grad(functools.partial(LOOPS["while"], step))), 2.0)
