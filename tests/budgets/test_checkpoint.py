"""`jx.checkpoint` on plain JAX, against the same function with no budget."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxext as jx
from tests.budgets.helpers import assert_close, check, normal, run, smallest_in
from tests.budgets.random_functions import softsign

W, X = normal(32, 32, scale=0.2), normal(128, 32)


def layer(w, x):
    return x + jnp.sin(jnp.tanh(x @ w) @ w.T)


def repeated(step, x, count):
    return lax.scan(lambda x, _: (step(x), None), x, length=count)[0]


def unrolled(w, x, layer=layer, count=8):
    for _ in range(count):
        x = layer(w, x)
    return (x**2).mean()


def skipping(w, x):
    skips = []
    for _ in range(4):
        skips.append(x := layer(w, x))
    for _ in range(4):
        x = layer(w, x * jnp.cos(skips.pop()))
    return (x**2).mean()


def scanned(w, x):
    return (repeated(lambda x: layer(w, x), x, 20) ** 2).mean()


def in_sequence(w, x):
    return scanned(w, jnp.tanh(repeated(lambda x: jnp.sin(x @ w), x, 30)))


def nested(w, x):
    return repeated(lambda x: jnp.tanh(repeated(lambda x: layer(w, x), x, 10)), x, 3).mean()


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("loss", "share"),
    [(unrolled, 0.5), (skipping, 0.6), (scanned, 0.2), (in_sequence, 0.2), (nested, 0.15)],
)
def test_shapes_of_program(loss, share):
    check(loss, (W, X), share)


@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x: softsign(softsign(x @ w) @ w),
        lambda w, x: jx.ops.layer_norm(jnp.tanh(x @ w), w[0], w[1]),
        lambda w, x: jx.fold(lambda x: layer(w, x), 3, remat=True)(x),
        jx.checkpoint(lambda w, x: layer(w, layer(w, x)), memory_budget="1MiB"),
    ],
    ids=["custom_vjp", "kernel", "policy", "budget"],
)
@pytest.mark.slow
def test_what_a_layer_may_hold(layer):
    check(lambda w, x: repeated(lambda x: layer(w, x), x, 16).mean(), (W, X), 0.4)


def test_a_while_loop_gains_reverse_mode():
    def loss(w, x):
        step = lambda state: (state[0] + 1, layer(w, state[1]))
        return (lax.while_loop(lambda state: state[0] < 20, step, (0, x))[1] ** 2).mean()

    check(loss, (W, X), 0.3, scanned)


@pytest.mark.slow
def test_with_fuse():
    def loss(rate, x):
        rollout = lambda x: repeated(lambda x: x + 0.01 * jnp.sin(rate * x), x, 200)
        return jax.vmap(rollout)(x).mean()

    args = (jnp.float32(1.3), normal(4096))
    check(jx.fuse(loss), args, 0.1, loss)
    budgeted = jx.checkpoint(loss, memory_budget="640KiB")
    found, memory = run(jax.grad(jx.fuse(budgeted)), *args)
    assert_close(found, jax.grad(loss)(*args))
    assert memory <= 640 * 1024


def test_nothing_is_recomputed_if_everything_fits():
    short = functools.partial(unrolled, count=3)
    flops = lambda loss: jax.jit(jax.grad(loss)).lower(W, X).compile().cost_analysis()["flops"]
    assert flops(jx.checkpoint(short, memory_budget="1GiB")) <= flops(short)


@pytest.mark.slow
def test_cheap_operations_are_recomputed_first():
    def wide(w, x):
        y = x @ w
        return jnp.sin(y) * jnp.cos(y) * jnp.tanh(y) * jnp.exp(-y * y)

    loss, args = functools.partial(unrolled, layer=wide), (normal(256, 256), normal(64, 256))
    plain = run(jax.grad(loss), *args)[1]
    report = jx.remat_report(jx.checkpoint(loss, memory_budget=int(0.8 * plain)), *args)
    assert 1 < report.chosen.work < 1.2


def small(w, x):
    return repeated(lambda x: jnp.sin(x @ w), jnp.tanh(x @ w), 100).sum()


TRANSFORMATIONS = {
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w, x)),
    "linearize": lambda f: lambda w, x: jax.linearize(f, w, x)[1](w, x),
    "hessian": jax.hessian,
    "grad of grad": lambda f: jax.grad(lambda w, x: (jax.grad(f)(w, x) ** 2).sum()),
    "grad of jit": lambda f: jax.grad(jax.jit(f), (0, 1)),
    "grad of checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "vmap of grad": lambda f: lambda w, x: jax.vmap(jax.grad(f), (0, None))(jnp.stack([w, -w]), x),
    "grad of vmap": lambda f: jax.grad(lambda w, x: jax.vmap(f, (None, 0))(w, x).sum()),
    "grad of scan": lambda f: jax.grad(lambda w, x: repeated(lambda s: f(w, x + s / 99), 0.0, 2)),
    "shard_map": lambda f: jax.shard_map(
        jax.grad(f),
        mesh=jax.sharding.Mesh(jax.devices()[:2], "i"),
        in_specs=(jax.P(), jax.P("i")),
        out_specs=jax.P(),
    ),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name):
    args, apply = (normal(3, 3, scale=0.7), normal(64, 3)), TRANSFORMATIONS[name]
    budgeted = jx.checkpoint(small, memory_budget="24KiB")
    assert_close(jax.jit(apply(budgeted))(*args), jax.jit(apply(small))(*args), 1e-3)


@pytest.mark.slow
def test_it_takes_any_arguments_and_results():
    @jx.checkpoint(memory_budget="200KiB")
    def loss(params, name, *, count):
        """Its documentation."""
        return unrolled(params["w"], X, count=count), {"name": name, "top": X.argmax(), "count": 3}

    gradient, aux = jax.grad(loss, has_aux=True)({"w": W}, "text", count=6)
    assert_close(gradient["w"], jax.grad(unrolled)(W, X, count=6))
    assert (aux["name"], aux["top"], aux["count"]) == ("text", X.argmax(), 3)
    assert (loss.__name__, loss.__doc__) == ("loss", "Its documentation.")


@pytest.mark.parametrize("fn", [lambda x: x, lambda x: 1.0, lambda x: lax.stop_gradient(x) ** 2])
def test_functions_with_nothing_to_plan(fn):
    assert jax.grad(jx.checkpoint(fn, memory_budget=1024))(2.0) == jax.grad(fn)(2.0)


@pytest.mark.slow
def test_the_error_gives_the_smallest_budget():
    tight = jx.checkpoint(scanned, memory_budget=1000)
    assert_close(jax.jvp(tight, (W, X), (W, X)), jax.jvp(scanned, (W, X), (W, X)))
    with pytest.raises(ValueError, match="gradient of `scanned` fits") as caught:
        jax.grad(tight)(W, X)
    smallest = smallest_in(caught.value)
    assert run(jax.grad(jx.checkpoint(scanned, memory_budget=smallest)), W, X)[1] <= smallest


@pytest.mark.parametrize("budget", ["lots", 0, -1, True, float("nan"), "2 parsecs"])
def test_bad_budgets(budget):
    with pytest.raises(ValueError, match="`memory_budget` must be"):
        jx.checkpoint(memory_budget=budget)


def test_what_cannot_run_again_is_refused_before_it_runs():
    calls = []

    @jx.checkpoint(memory_budget="1MiB")
    def loss(x):
        return jnp.sin(x) * io_callback(lambda: calls.append(1) or np.float32(1), np.float32(0))

    with pytest.raises(NotImplementedError, match="`loss` uses the result of a side effect"):
        jax.jit(jax.grad(loss))(1.0)
    assert not calls and loss(1.0) == jnp.sin(1.0) and calls == [1]
    with pytest.raises(TypeError, match="must be a function"):
        jx.checkpoint("1MiB", memory_budget="1MiB")


@pytest.mark.slow
def test_the_report(tmp_path):
    report = jx.remat_report(jx.checkpoint(in_sequence, memory_budget="400KiB"), W, X)
    assert report.chosen.memory <= 400 * 1024 < report["False"].memory
    assert [plan.work for plan in report.plans] == sorted(plan.work for plan in report.plans)
    line = f"test_checkpoint.py:{repeated.__code__.co_firstlineno + 1}"
    assert any(line in found for part in report.parts for found in part.recomputed)
    assert "recomputes test_checkpoint.py:" in str(report)
    figure = report.plot(tmp_path / "plans.png")
    np.testing.assert_array_equal(figure.axes[0].lines[1].get_ydata(), [report.chosen.work])
    assert (tmp_path / "plans.png").stat().st_size
