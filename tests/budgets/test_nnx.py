"""Flax NNX models, whose state changes as they run."""

import optax
import pytest

import jaxext as jx
from tests.budgets.helpers import assert_close, normal, run

# Flax 0.12.12 does not import on jax 0.12.2.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
X = normal(256, 16)


class NnxLayer(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(16, 64, rngs=rngs), nnx.Linear(64, 16, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(64, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return x + self.down(self.dropout(nnx.gelu(self.norm(self.up(x)))))


def test_nnx_state_changes_as_it_would_with_no_budget():
    rngs = nnx.Rngs(0)
    definition, state = nnx.split(nnx.Sequential(*(NnxLayer(rngs) for _ in range(4))))
    loss = lambda model, x: (model(x) ** 2).mean()

    def step(loss, state):
        model = nnx.merge(definition, state, copy=True)
        results = nnx.value_and_grad(loss)(model, X)
        return results, nnx.state(model, (nnx.BatchStat, nnx.RngCount))

    expected, plain = run(lambda state: step(loss, state), state)
    budgeted = jx.checkpoint(loss, memory_budget=int(0.7 * plain))
    found, memory = run(lambda state: step(budgeted, state), state)
    assert_close(found, expected)
    assert memory <= 0.7 * plain


def test_a_step_updates_its_model_and_its_optimiser_once():
    def step(model, optimiser, x):
        optimiser.update(model, nnx.grad(lambda model: (model(x) ** 2).mean())(model))

    def after(step):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(*(NnxLayer(rngs) for _ in range(4)))
        optimiser = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
        jitted = nnx.jit(step)
        memory = jitted.lower(model, optimiser, X).compile().memory_analysis().temp_size_in_bytes
        jitted(model, optimiser, X)
        return nnx.state((model, optimiser), nnx.Not(nnx.RngKey)), memory

    expected, plain = after(step)
    found, memory = after(jx.checkpoint(step, memory_budget=int(0.7 * plain)))
    assert_close(found, expected)
    assert memory <= 0.7 * plain


def test_a_change_of_state_in_a_loop_is_never_lost():
    norm = nnx.BatchNorm(16, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="changes its argument .* in place"):
        jx.fold(lambda x, norm: norm(x), 3, is_scanned=False)(X, norm)
    _, changed = jx.fold(lambda carry: (carry[1](carry[0]), carry[1]), 1)((X, norm))
    assert_close(changed.mean[...], 0.01 * X.mean(0))
