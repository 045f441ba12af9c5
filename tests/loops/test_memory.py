"""Memory as XLA assigns it, and runs of the step as counted, against targets and predictions."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from tests.loops.helpers import counted

Policy = jx.ScanCheckpointPolicy
CARRY = 64 * 256 * 4
MIB = 2**20


def spec(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def recurrent(remat, length=1009):
    def loss(w, init, xs):
        return jx.fold(lambda c, x: jnp.tanh(c @ w + x), "t", remat=remat)(init, xs).sum()

    return loss, (spec(256, 256), spec(64, 256), spec(length, 64, 256))


def mlp(c, w):
    return c + jax.nn.gelu(jx.checkpoint_name(c @ w[0], "hidden")) @ w[1]


def layers(remat):
    loss = lambda w, init: jx.fold(mlp, "layer", remat=remat)(init, w).sum()
    return loss, ((spec(24, 256, 1024), spec(24, 1024, 256)), spec(512, 256))


def stencil(remat):
    def loss(speed, init):
        def step(state):
            u, v = state
            v += speed * sum(jnp.roll(u, shift, axis) - u for shift in (1, -1) for axis in (0, 1))
            return u + v, v

        return (jx.fold(step, jx.Axis("t", 500), remat=remat)((init, init))[0] ** 2).sum()

    return loss, (spec(128, 128), spec(128, 128))


def temporaries(function, args):
    compiled = jax.jit(function).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@functools.cache
def measured(workload, remat, *size):
    loss, args = workload(remat, *size)
    return temporaries(jax.value_and_grad(loss), args)


@functools.cache
def report(workload, remat):
    loss, args = workload(remat)
    return jx.remat_report(loss, *args)


@pytest.mark.parametrize(
    ("remat", "length", "carries"),
    [
        (Policy(checkpoints=16), 1009, 26),
        (Policy(checkpoints=16), 10_000, 26),
        ("nested", 1009, 80),
        ("nested", 10_000, 220),
    ],
)
def test_recurrent_memory(remat, length, carries):
    assert measured(recurrent, remat, length) <= carries * CARRY


def test_no_policy_copies_stacked_weights():
    plain = lambda w, init: jax.lax.scan(lambda c, w: (mlp(c, w), None), init, w)[0].sum()
    assert measured(layers, False) <= temporaries(jax.value_and_grad(plain), layers(False)[1])
    assert round(measured(layers, True) / MIB, 1) <= 22
    assert measured(layers, "nested") <= 20 * MIB


def test_an_axis_in_the_middle_is_scanned_in_place():
    def loss(xs, init):
        step = lambda c, x: jnp.sin(c * x.array)
        xs = jx.named(xs, ("batch", "t", "embed"))
        return jx.fold(step, "t", remat=Policy(checkpoints=4))(init, xs).sum()

    assert temporaries(jax.grad(loss), (spec(64, 100, 256), spec(64, 256))) <= 14 * CARRY


def test_second_derivatives_stay_in_bounded_memory():
    loss, args = recurrent(Policy(checkpoints=8))
    gradient = jax.grad(loss)
    assert temporaries(jax.grad(lambda *a: (gradient(*a) ** 2).sum()), args) <= 80 * CARRY
    along = lambda w, *rest: jax.jvp(lambda w: gradient(w, *rest), (w,), (w,))[1]
    assert temporaries(along, args) <= 80 * CARRY


def test_forward_mode_keeps_no_checkpoints():
    loss, args = recurrent("nested")
    assert temporaries(lambda *args: jax.jvp(loss, args, args), args) <= 12 * CARRY


def test_program_does_not_grow_with_the_length():
    def size(length):
        loss, args = recurrent(Policy(checkpoints=16), length)
        return len(jax.jit(jax.grad(loss)).lower(*args).as_text())

    assert size(100_000) <= 1.1 * size(100)


def runs(remat, length):
    """The runs of a step under `value_and_grad`, as counted and as predicted."""
    count = []

    def loss(a):
        def step(c):
            return jnp.sin(a * counted(count, c))

        # The report is for the gradient in all of a loop's inputs, so the carry depends on `a`.
        return jx.fold(step, jx.Axis("t", length), remat=remat)(jnp.full(64, a)).sum()

    jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(1.0))
    jax.effects_barrier()
    return len(count), round(jx.remat_report(loss, spec()).chosen.work * length)


def test_binomial_work_is_the_optimum():
    # 4 * 1009 - C(20, 3) advances, a run to reverse each step, and the last step going forward.
    assert runs(Policy(checkpoints=16), 1009) == (2896 + 1009 + 1,) * 2


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("remat", "most"),
    [(False, 1), (True, 2), ("nested", 3), (Policy(memory_budget="12KiB"), 2.5)],
    ids=repr,
)
def test_work_is_as_predicted(remat, most):
    counted, predicted = runs(remat, 101)
    assert counted == predicted <= most * 101


def test_saved_internals_are_never_recomputed():
    def loss(w, init):
        step = lambda c: jnp.sin(jx.checkpoint_name(c @ w, "product"))
        remat = Policy(checkpoints=2, save_block_internals="product")
        return jx.fold(step, jx.Axis("t", 9), remat=remat)(init).sum()

    backward = jax.eval_shape(lambda *args: jax.vjp(loss, *args)[1], spec(3, 3), spec(3))
    jaxpr = jax.make_jaxpr(lambda pullback: pullback(jnp.float32(1)))(backward)
    assert str(jaxpr).count("dot_general") == 2  # One for each cotangent.


@pytest.mark.sampled
@pytest.mark.parametrize("remat", [False, True, "nested", "full", Policy(checkpoints=16)], ids=repr)
@pytest.mark.parametrize("workload", [recurrent, layers])
def test_prediction(workload, remat):
    name = "checkpoints=16" if isinstance(remat, Policy) else str(remat)
    ratio = report(workload, False)[name].memory / measured(workload, remat)
    assert 0.85 <= ratio <= 1.15


@pytest.mark.parametrize(
    ("workload", "budgets"), [(recurrent, [2, 20, 200]), (layers, [20, 100]), (stencil, [2])]
)
@pytest.mark.slow
def test_budget_is_met_and_more_of_it_buys_less_work(workload, budgets):
    works = []
    for budget in budgets:
        remat = Policy(memory_budget=budget * MIB)
        assert measured(workload, remat) <= budget * MIB
        plans = report(workload, remat)
        rivals = [p.work for p in plans.plans if p.budget <= budget * MIB and not p.host_memory]
        assert plans.chosen.work == min(rivals)
        works.append(plans.chosen.work)
    assert works == sorted(set(works), reverse=True)


def test_budget_saves_marked_values_when_that_pays():
    chosen = report(layers, Policy(memory_budget=100 * MIB)).chosen
    assert chosen.saved == ("hidden",) and chosen.work < 1.1


def test_budget_counts_a_batch_that_vmap_adds():
    loss, (w, _, xs) = recurrent(Policy(memory_budget="8MiB"), 200)
    total = lambda *args: jax.vmap(loss, (None, 0, None))(*args).sum()
    assert temporaries(jax.grad(total), (w, spec(4, 64, 256), xs)) <= 8 * MIB


def test_error_gives_the_smallest_budget():
    def gradient(budget):
        loss, args = recurrent(Policy(memory_budget=budget), 20)
        jax.eval_shape(lambda *args: jax.jvp(loss, args, args), *args)  # This needs no budget.
        return jax.eval_shape(jax.grad(loss), *args)

    with pytest.raises(ValueError, match="smallest budget") as caught:
        gradient(1000)
    smallest = int(re.search(r"(\d+) bytes", str(caught.value))[1])
    with pytest.raises(ValueError, match=f"{smallest} bytes"):
        gradient(smallest - 1)
    assert measured(recurrent, Policy(memory_budget=smallest), 20) <= smallest


def test_report_leaves_a_jitted_loop_as_it_was():
    loss, args = recurrent("nested")
    jitted = jax.jit(loss)
    assert jx.remat_report(jitted, *args).chosen.name == "nested"
    assert temporaries(jax.grad(jitted), args) <= 80 * CARRY


def test_report_reads_as_a_table():
    fold = jx.fold(mlp, "layer", remat=Policy(checkpoints=3))
    weights, init = layers(False)[1]
    found = jx.remat_report(fold, init, w=weights)
    lines = str(found).splitlines()
    assert lines[0] == "24 steps over 'layer', carry 512.0 KiB"
    assert lines[1].split()[:4] == ["remat", "memory", "host", "work"]
    assert [line.split()[1] for line in lines[2:-1] if line[0] == "*"] == ["checkpoints=3"]
    assert found["save_block_internals=('hidden',)"].saved == ("hidden",)
    assert found["offload"].host_memory == (12 + 48) * MIB
    assert "Nothing fits" in str(report(recurrent, Policy(memory_budget=1)))
    assert str(jx.remat_report(jnp.sin, 1.0)).startswith("The gradient of sin")


@pytest.mark.slow
def test_a_budget_holds_with_random_numbers_in_the_body():
    def loss(a, x, keys):
        step = lambda x, key: x - 0.01 * a * x + 0.1 * a * jax.random.normal(key, x.shape)
        return (jx.fold(step, "t", remat="512KiB")(x, keys) ** 2).sum()

    args = (spec(), spec(8192), jax.random.split(jax.random.key(0), 200))
    assert temporaries(jax.grad(loss), args) <= 512 * 1024


@pytest.mark.slow
def test_an_inner_budget_counts_at_what_it_uses():
    def loss(a, x):
        inner = jx.fold(lambda x: jnp.sin(a * x), 100, remat="1MiB")
        return jx.fold(lambda x: jnp.tanh(inner(x)), 50, remat="2MiB")(x).sum()

    assert temporaries(jax.grad(loss), (spec(), spec(8192))) <= 2 * MIB


def test_dropped_outputs_take_no_memory():
    def memory(length):
        def loss(a, x):
            step = lambda x: (jnp.sin(a * x), x * x)
            scan = jx.scan(step, length, remat=Policy(checkpoints=8), save_every=length // 4)
            return (scan(x)[1] ** 2).sum()

        return temporaries(jax.grad(loss), (spec(), spec(4096)))

    assert memory(10_000) == memory(100) < 40 * 4096 * 4


def test_a_running_total_takes_no_checkpoints():
    def loss(a, x, fold):
        step = lambda carry, _: (jnp.sin(a * carry[0]), carry[1] + carry[0][:, None] * x[:64])
        return fold(step, (x, jnp.zeros((len(x), 64))), jnp.arange(100))[1].sum()

    def ours(step, init, xs):
        return jx.fold(step, "t", remat=jx.ScanCheckpointPolicy(checkpoints=16))(init, xs)

    plain = lambda step, init, xs: jax.lax.scan(lambda *args: (step(*args), None), init, xs)[0]
    x = jnp.linspace(0, 1, 256)
    gradient = jax.jit(jax.value_and_grad(loss), static_argnums=2)
    compiled = gradient.lower(0.9, x, ours).compile()
    np.testing.assert_allclose(compiled(0.9, x), gradient(0.9, x, plain), rtol=1e-4)
    total = 64 * x.nbytes
    report = jx.remat_report(lambda a, x: loss(a, x, ours), jnp.float32(0.9), x)
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * total
    assert report.chosen.memory < 8 * total
