"""A budget on a whole step, against the same step with none."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jaxext as jx
from tests.budgets import random_steps
from tests.budgets.helpers import assert_close, normal, run, smallest_in

W, X = [normal(16, 64, scale=0.1) + k / 99 for k in range(5)], normal(512, 16)


def loss(weights, x):
    for w in weights:
        x = x + jnp.sin(jnp.tanh(x @ w)) @ w.T
    return (x**2).mean()


def descend(weights, gradients):
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients)


def step(weights, x):
    return descend(weights, jax.grad(loss)(weights, x))


def by_vjp(loss):
    return lambda weights, x: descend(weights, jax.vjp(lambda w: loss(w, x), weights)[1](1.0)[0])


def check(step, reference=None, share=0.6):
    expected, plain = run(reference or step, W, X)
    found, memory = run(jx.checkpoint(step, memory_budget=int(share * plain)), W, X)
    assert_close(found, expected)
    assert memory <= share * plain


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [1, 7, *(pytest.param(k, marks=pytest.mark.slow) for k in range(14, 17))]
)
def test_random_steps(seed):
    random_steps.check(seed)


STEPS = {
    "unmarked": step,
    "marked": lambda w, x: descend(w, jax.grad(jx.checkpoint(loss))(w, x)),
    "marked, by vjp": by_vjp(jx.checkpoint(loss)),
    "under jit": jax.jit(step),
    "equinox": lambda w, x: descend(w, eqx.filter_grad(loss)(w, x)),
    "for each example": lambda w, x: jax.vmap(step, (None, 0))(w, x.reshape(2, -1, 16)),
    "second order": lambda w, x: jax.grad(lambda w: loss(step(w, x), x))(w),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", STEPS)
def test_ways_to_take_the_gradient(name):
    check(STEPS[name], step if name.startswith("marked") else None)


def test_a_step_that_fits_is_left_alone():
    flops = lambda f: jax.jit(f).lower(W, X).compile().cost_analysis()["flops"]
    assert flops(jx.checkpoint(STEPS["marked"], memory_budget="1GiB")) <= flops(step)


@pytest.mark.slow
def test_the_refusal_gives_a_budget_that_does():
    with pytest.raises(ValueError, match="No plan for `step` fits") as caught:
        run(jx.checkpoint(step, memory_budget=1000), W, X)
    smallest = smallest_in(caught.value)
    assert run(jx.checkpoint(step, memory_budget=smallest), W, X)[1] <= smallest
    assert_close(jx.checkpoint(step, memory_budget=smallest)(W, X), step(W, X))


def test_a_gradient_that_cannot_be_planned_is_named():
    with pytest.raises(ValueError, match=r"test_steps.py:\d+ .*jax.vjp\(jx.checkpoint\(loss\)"):
        run(jx.checkpoint(by_vjp(loss), memory_budget="300KiB"), W, X)


def test_a_mark_with_no_step_around_it_recomputes():
    (found, memory), (expected, plain) = (
        run(jax.grad(f), W, X) for f in (jx.checkpoint(loss), loss)
    )
    assert_close(found, expected)
    if jax.__version_info__ < (0, 11):
        pytest.xfail("On a CPU, this JAX undoes its own `checkpoint` outside loops.")
    assert memory < 0.6 * plain


def test_a_side_effect_happens_once():
    seen = []

    def noisy(weights, x):
        jax.debug.callback(lambda: seen.append(1))
        return loss(weights, x)

    check(lambda w, x: descend(w, jax.grad(noisy)(w, x)))
    jax.effects_barrier()
    assert seen == [1, 1]


@pytest.mark.sampled
@pytest.mark.parametrize("on", ["step", "loss"])
@pytest.mark.parametrize("way", ["automatic", "explicit", "shard_map"])
def test_sizes_are_those_of_one_device(way, on):
    kind = AxisType.Explicit if way == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    weights = jax.device_put(W, jax.NamedSharding(mesh, jax.P()))
    x = jax.device_put(normal(2048, 16), jax.NamedSharding(mesh, jax.P("data")))

    def program(budget):
        wrap = jx.checkpoint(memory_budget=budget) if budget else lambda f: f
        fn = wrap(step) if on == "step" else jax.grad(wrap(loss))
        specs = dict(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
        return jax.shard_map(fn, **specs) if way == "shard_map" else fn

    with jax.set_mesh(mesh if way == "explicit" else None):
        expected, plain = run(program(None), weights, x)
        found, memory = run(program(int(0.6 * plain)), weights, x)
        assert_close(found, expected)
        assert memory <= 0.6 * plain
        with pytest.raises(ValueError, match="smallest budget") as caught:
            run(program(1000), weights, x)
        smallest = smallest_in(caught.value)
        assert 0.9 * smallest <= run(program(smallest), weights, x)[1] <= smallest


def rollout_step(rate, x):
    def loss(rate):
        return lax.fori_loop(0, 200, lambda _, x: x + 0.01 * jnp.sin(rate * x), x).mean()

    return rate - jax.grad(loss)(rate)


@pytest.mark.sampled
@pytest.mark.parametrize("order", ["inside", "outside", "apart", "switch"])
def test_with_kernels(order):
    args, budget = (jnp.float32(1.3), normal(4096)), 400 * 1024
    within = jx.checkpoint(memory_budget=budget)
    fn = {
        "inside": within(jx.fuse(rollout_step)),
        "outside": jx.fuse(within(rollout_step)),
        "apart": jx.fuse(lambda *args: 1 * within(rollout_step)(*args)),
        "switch": within(rollout_step),
    }[order]
    with jx.fuse_all(order == "switch"):
        found, memory = run(fn, *args)
        assert "jaxext_kernel" in jax.jit(fn).lower(*args).as_text()
    np.testing.assert_allclose(found, jax.jit(rollout_step)(*args), 1e-4)
    assert memory <= budget


def test_bad_donations():
    with pytest.raises(TypeError, match="`donate_argnums` is 'params'"):
        jx.checkpoint(memory_budget=1, donate_argnums="params")
    with pytest.raises(ValueError, match="Give it a `memory_budget`"):
        jx.checkpoint(donate_argnums=0)
    with pytest.raises(ValueError, match="`donate_argnums` has 2, but `step` got 2"):
        jx.checkpoint(step, memory_budget="1GiB", donate_argnums=2)(W, X)
