"""One more operation, of any kind, does not cost a loop its kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxext as jx
from jaxext._compiler.costs import choices
from tests.compiler.backends.routines import ROUTINES
from tests.compiler.backends.test_routines import compare
from tests.fusion.helpers import assert_same, check, is_compiled, normal, swings, total

CASES = ROUTINES | {
    "vectors with their signs": lambda a: (*jnp.linalg.eigh(a[:4, :4]), *jnp.linalg.svd(a[:3, :3]))
}
QUICK = ["least squares", "vectors with their signs", "fft", "gradient of pooling", "counts"]


@pytest.mark.sampled
@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_a_routine_in_a_batch_of_loops(name, monkeypatch):
    monkeypatch.setattr(choices, "_MOST_LIBRARY_SHARE", 1)
    f = jax.vmap(lambda a: lax.scan(lambda a, _: (a[::-1], CASES[name](a)), a, length=2)[1])
    with jax.enable_x64():
        a = np.random.default_rng(0).normal(size=(19, 20, 20))
        compare(jx.fuse(f)(a), jax.jit(f)(a), 1e-9)
        assert is_compiled(jx.fuse(f), a)


def test_a_dense_layer_that_is_a_small_part_of_the_step():
    def f(y, w):
        step = lambda y, _: (swings(1.0, y + jnp.tanh(y @ w[:2]) @ w @ w[:, :2] / 99)[0], None)
        return lax.scan(step, y, length=3)[0]

    check(f, normal(128, 2), normal(64, 64), programs=128, tolerance=1e-3)


def test_an_op_and_its_gradient():
    def f(x, scale):
        step = lambda x, _: (jx.ops.layer_norm(jnp.sin(x) + x[:, ::-1], scale, -scale), None)
        return lax.scan(step, x, length=4)[0]

    args = normal(40, 16), normal(16)
    check(f, *args, programs=40)
    assert is_compiled(jx.fuse(f), *args)
    check(jax.grad(total(f), (0, 1)), *args, tolerance=1e-3)


def logged(make, *args):
    """The results and the callbacks' arguments are those of `jit`."""
    found, expected = [], []
    results = jx.fuse(make(found.append))(*args), jax.jit(make(expected.append))(*args)
    jax.effects_barrier()
    assert_same(*results)
    assert_same(found, expected)
    return found


def now_and_then(log, i, y, period):
    def answer(y):
        log(y)
        return np.float32(0.5)

    ask = lambda: io_callback(answer, jnp.float32(0), y, ordered=True)
    return y * lax.cond(i % period == period - 1, ask, lambda: jnp.float32(1))


@pytest.mark.sampled
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("period", "width"), [(1, 2), (7, 2), (99, 2), (7, 2**14)])
def test_a_rare_callback_in_a_scan(period, width, reverse):
    def make(log):
        def step(y, i):
            y = now_and_then(log, i, 0.4 * (jnp.sin(y[::-1]) + y), period)
            return y + 0.1, (y, i * 2)

        return lambda y: lax.scan(step, y, jnp.arange(21), reverse=reverse)

    assert len(logged(make, normal(width))) == 21 // period


@pytest.mark.parametrize("stop", [0, 5, 12])
def test_a_rare_callback_that_steers_a_while_loop(stop):
    def make(log):
        step = lambda c: (c[0] + 1, now_and_then(log, c[0], jnp.cos(c[1][::-1]) + c[1], 5))
        return lambda y, n: lax.while_loop(lambda c: (c[0] < n) & (c[1][0] < 9), step, (0, y))

    assert len(logged(make, normal(3), jnp.int32(stop))) == stop // 5


def test_a_callback_in_each_step_leaves_the_rest_compiled():
    def make(log):
        def step(y, _):
            jax.debug.callback(log, y, ordered=True)
            return swings(1.0, y)[0], None

        return lambda y: lax.scan(step, y, length=3)[0]

    assert len(logged(make, normal(64, 2))) == 3


@pytest.mark.by_estimates
def test_a_batch_of_small_operations_with_no_loop():
    def chain(angles):
        pose = jnp.eye(3)
        for a in angles:
            c, s = jnp.cos(a), jnp.sin(a)
            pose = pose @ jnp.array([[c, -s, 1], [s, c, 0], [0, 0, 1]])
        return pose

    check(jax.vmap(chain), normal(4096, 7), programs=4096)
