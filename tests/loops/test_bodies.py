"""Bodies that hold refs, JAX's high-level primitives or their inputs, and JAX's next defaults."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx

Policy = jx.ScanCheckpointPolicy
POLICIES = [
    False, True, "nested", "full", "offload", "save_all", Policy(checkpoints=2),
    Policy(memory_budget="1MiB"), Policy(save_block_internals=["h"]),
    Policy(save_block_internals=["h"], checkpoints=2), Policy(offload_block_internals=["h"]),
]  # fmt: skip
Time = jx.Axis("time", 5)


def unrolled(step):
    def run(c):
        for _ in range(Time.size):
            c = step(c)
        return c

    return run


def assert_same_derivatives(step, reference, remat, second=False):
    def both(fn):
        results = jax.value_and_grad(fn)
        return jax.jit(lambda c: (results(c), jax.hessian(fn)(c) if second else None))(0.7)

    found, expected = both(jx.fold(step, Time, remat=remat)), both(unrolled(reference))
    np.testing.assert_allclose(jax.tree.leaves(found), jax.tree.leaves(expected), rtol=1e-4)


@jax.custom_jvp
def with_a_false_slope(x):
    ref = jax.new_ref(jnp.zeros(()))
    ref[...] = x
    return ref[...]


with_a_false_slope.defjvp(lambda xs, dots: (xs[0], 0.5 * dots[0]))


@pytest.mark.sampled
@pytest.mark.parametrize("remat", POLICIES, ids=str)
def test_a_ref_made_in_the_body(remat):
    def step(c):
        ref = jax.new_ref(jnp.ones(2))
        ref[0] = jx.checkpoint_name(jnp.sin(c), "h") + 2
        jax.jit(lambda ref: jx.atomic_add(ref, 1, with_a_false_slope(c)))(ref)
        return c * ref[0] / ref[1]

    plain = lambda c: c * (jnp.sin(c) + 2) / (1 + 0.5 * c + lax.stop_gradient(0.5 * c))
    assert_same_derivatives(step, plain, remat)


def looked_up(c):
    table = jnp.linspace(0, 3, 7)
    h = jx.checkpoint_name(jnp.interp(c, table, jnp.cos(table)), "h")
    return (
        jax.checkpoint(jax.nn.softplus)(h * h) + jnp.searchsorted(table, c) / 8 + jax.nn.relu(c) / 4
    )


@pytest.mark.sampled
@pytest.mark.parametrize("remat", POLICIES, ids=str)
def test_high_level_primitives(remat):
    assert_same_derivatives(looked_up, looked_up, remat)


@contextlib.contextmanager
def flagged(name):
    if name not in jax.config.values:
        pytest.skip("this JAX lacks the flag")
    before = jax.config.values[name]
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, before)


FLAGS = ["jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"]


@pytest.mark.parametrize("flag", FLAGS)
@pytest.mark.parametrize("remat", POLICIES[1:], ids=str)
@pytest.mark.slow
def test_coming_defaults(flag, remat):
    def step(c):
        double = jax.custom_jvp(lambda x: 2 * x)
        double.defjvp(lambda xs, dots: (double(xs[0]), 3 * dots[0]))
        return jnp.sin(double(jx.checkpoint_name(jnp.tanh(c), "h")) ** 2) + looked_up(c) / 4

    with flagged(flag):
        assert_same_derivatives(step, step, remat, second=remat == POLICIES[-2])


@pytest.mark.sampled
@pytest.mark.parametrize("flag", FLAGS)
@pytest.mark.parametrize("checkpoints", [None, 2])
def test_coming_defaults_still_save_names(flag, checkpoints, request):
    if flag == "jax_remat3" and checkpoints and jax.__version_info__ < (0, 12):
        reason = "The name is saved, but as a copy, so a replay of the step cannot skip it."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))

    def products(names):
        policy = Policy(save_block_internals=names, checkpoints=checkpoints)
        step = lambda w, c: jnp.sin(jx.checkpoint_name(c @ w, "h"))
        loss = lambda w: jx.fold(lambda c: step(w, c), Time, remat=policy)(w).sum()
        report = jx.remat_report(loss, jnp.eye(3))
        assert report.chosen.saved == tuple(names)
        return jax.jit(jax.grad(loss)).lower(jnp.eye(3)).as_text().count("dot_general")

    with flagged(flag):
        assert products(["h"]) < products([])


@pytest.mark.parametrize("wrap", [jax.checkpoint, jax.jit])
def test_a_report_of_code_that_jax_has_cached(wrap):
    fold = wrap(jx.fold(jnp.sin, Time, remat="nested"))
    fold(jnp.ones(3))
    assert [jx.remat_report(fold, jnp.ones(3)).length for _ in range(2)] == [5, 5]


@pytest.mark.sampled
@pytest.mark.parametrize("remat", [False, True, "nested", Policy(checkpoints=4)], ids=str)
def test_returned_inputs_take_no_memory(remat):
    layers = jnp.full((64, 128, 128), 0.01)

    def temporaries(returns):
        def loss(ws):
            step = lambda c, w: (jnp.tanh(c @ w), w if returns else None)
            carry, same = jx.scan(step, "layer", remat=remat)(jnp.ones(128), ws)
            return carry.sum(), same

        compiled = jax.jit(jax.grad(loss, has_aux=True)).lower(layers).compile()
        assert not returns or (compiled(layers)[1] == layers).all()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(True) <= temporaries(False)
