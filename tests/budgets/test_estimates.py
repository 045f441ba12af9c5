"""What a plan is expected to hold, against XLA's count and `jax.checkpoint` on each layer."""

import jax
import jax.numpy as jnp
import pytest

import jaxext as jx
from jaxext._compat import keeps_barriers
from jaxext.budgets._planner import FunctionPlanner
from tests.budgets.helpers import assert_close, normal, run

WEIGHTS, X = [normal(32, 128, scale=0.1) + k / 99 for k in range(6)], normal(1024, 32)


def network(activation, wrap=lambda layer: layer):
    def layer(w, x):
        return x + activation(jax.nn.standardize(x) @ w + 0.1) @ w.T

    def loss(weights, x):
        for w in weights:
            x = wrap(layer)(w, x)
        return (x**2).mean()

    return loss


@pytest.mark.parametrize("activation", [jax.nn.gelu, jax.nn.relu, jnp.tanh, lambda x: x**3])
def test_residuals_that_xla_computes_again_take_no_memory(activation):
    loss = network(activation)
    planner = FunctionPlanner(jax.make_jaxpr(loss)(WEIGHTS, X), [True] * len(WEIGHTS) + [False])
    counted = run(jax.grad(loss), WEIGHTS, X)[1]
    assert planner.chain.plain.memory == pytest.approx(counted, rel=0.25)


@pytest.mark.skipif(not keeps_barriers(), reason="This XLA undoes the hand placement.")
def test_a_plan_does_no_more_work_than_a_hand_placement_in_its_memory():
    def compiled(loss):
        return jax.jit(jax.grad(loss)).lower(WEIGHTS, X).compile()

    hand = compiled(network(jax.nn.gelu, jax.checkpoint))
    budget = hand.memory_analysis().temp_size_in_bytes
    planned = compiled(jx.checkpoint(network(jax.nn.gelu), memory_budget=budget))
    assert planned.memory_analysis().temp_size_in_bytes <= budget
    assert planned.cost_analysis()["flops"] <= hand.cost_analysis()["flops"]
    assert_close(planned(WEIGHTS, X), hand(WEIGHTS, X))
