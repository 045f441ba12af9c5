"""Each size that an error or a report offers is accepted when it is typed back."""

import re

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, strategies as st

import jaxext as jx
from jaxext._jaxprs.fit import format_bytes

X = jax.ShapeDtypeStruct((1237,), jnp.float32)


def step(x):
    return jnp.sin(x) * x


def counted_step(carry):
    return carry[0] + 1, step(carry[1])


LOOPS = {
    "fold": lambda size: jx.fold(step, 20, remat=size),
    "while": lambda size: (
        lambda x: jx.while_loop(lambda c: c[0] < 20, counted_step, (0, x), remat=size)[1]
    ),
    "checkpoint": lambda size: jx.checkpoint(
        lambda x: jnp.cumsum(step(jnp.cumsum(step(x)))), memory_budget=size
    ),
}


def trace_gradient(name, size):
    jax.eval_shape(jax.grad(lambda x: LOOPS[name](size)(x).sum()), X)


@given(st.integers(1, 2**50) | st.integers(1, 2**17))
def test_a_size_is_rounded_up(count):
    typed = jx.ScanCheckpointPolicy(memory_budget=format_bytes(count)).memory_budget
    assert count <= typed <= 1.1 * count


@pytest.mark.sampled
@pytest.mark.parametrize("name", LOOPS)
def test_the_smallest_budget(name):
    with pytest.raises(ValueError, match="smallest budget") as caught:
        trace_gradient(name, "1KiB")
    for size in re.search(r"would is (\d+ bytes) \((.*?)\)", str(caught.value)).groups():
        trace_gradient(name, size)


@pytest.mark.slow
def test_the_rows_of_a_report():
    for row in jx.remat_report(LOOPS["checkpoint"]("1GiB"), X).plans:
        trace_gradient("checkpoint", row.budget)
        if row.policy.memory_budget:
            trace_gradient("checkpoint", row.name.removeprefix("memory_budget="))
