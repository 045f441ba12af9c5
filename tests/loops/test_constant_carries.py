"""Carries that start as Python numbers, or that a step sets to one, passes on or never reads."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxext as jx
from tests.loops.helpers import python_while


def step(carry):
    i, x, is_first, gain, offset, _, kept = carry
    return i + 1, jnp.where(is_first, 2.0, gain) * x + offset * kept, False, 1.5, 1, 0j, kept


def start(x):
    return 0, x, True, x, 0, 1j, x


def repeat(loop):
    return lambda x: loop(lambda carry: carry[0] < 4, step, start(x))


LOOPS = {
    "while": repeat(jx.while_loop),
    "fused while": jx.fuse(repeat(lax.while_loop)),
    "fused fori": jx.fuse(
        lambda x: lax.fori_loop(0, jnp.int32(x > 0) * 4, lambda _, c: step(c), start(x))
    ),
    "fold": lambda x: jx.fold(step, 4, remat="nested")(start(x)),
    "checkpoint": jx.checkpoint(repeat(lax.while_loop), memory_budget="1MiB"),
}


@pytest.mark.parametrize(
    "name",
    ["while", "fused while", "fold"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("fused fori", "checkpoint")],
)
def test_values_and_gradients_are_pythons(name):
    def derive(loop):
        def loss(x):
            carry = loop(x)
            return carry[1] * carry[3], carry

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss, has_aux=True))(1.0))

    assert derive(LOOPS[name]) == derive(repeat(python_while))
