"""Random programs on refs that start from constants, in the places where JAX splits a program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import event, example, given, settings, strategies as st

import jaxext as jx

XS = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]], np.float32)
FLIP = np.s_[::-1]

# Each step takes a ref and a value, and returns a value.
STEPS = {
    "read": lambda ref, x: ref[...],
    "load": lambda ref, x: jx.load(ref, (x > 0).astype(int)),
    "swap": lambda ref, x: jx.swap(ref, FLIP, x),
    "add": lambda ref, x: jx.atomic_add(ref, FLIP, x),
    "loop": lambda ref, x: jax.lax.map(lambda i: x[i] * jx.load(ref, i), jnp.arange(3)),
    "inner write": lambda ref, x: jax.lax.map(lambda v: jx.atomic_add(ref, 0, v), x),
    "jit write": lambda ref, x: jax.jit(lambda r, v: jx.swap(r, ..., v))(ref, x),
}
steps = st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 1), st.integers(0, 7))


def scanned(function):
    return lambda xs: jax.lax.scan(lambda c, x: (c + function(x), None), 0.0, xs)[0]


def unrolled(function):
    return lambda xs: function(xs[0]) + function(xs[1])


PLACES = {
    "scan": scanned,
    "checkpoint": lambda f: unrolled(jax.checkpoint(f)),
    "checkpoint in scan": lambda f: scanned(jax.checkpoint(f)),
    "scan in checkpoint": lambda f: jax.checkpoint(scanned(f)),
}


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 6)
@given(st.lists(steps, min_size=2, max_size=5), st.sampled_from(list(PLACES)))
@example([("swap", 0, 1), ("swap", 0, 2), ("add", 0, 0)], "checkpoint")
def test_the_gradient_is_right_or_refused(program, place):
    def function(x):
        refs, values = [jax.new_ref(jnp.zeros(3)), jax.new_ref(jnp.ones(3))], [x, jnp.full(3, 0.5)]
        for name, ref, value in program:
            values.append(jnp.sin(STEPS[name](refs[ref], values[value % len(values)])))
        return sum(value @ x for value in [*values, *(ref[...] ** 2 for ref in refs)])

    wanted = jax.jit(jax.value_and_grad(unrolled(function)))(XS)
    try:
        found = jax.jit(jax.value_and_grad(PLACES[place](function)))(XS)
    except NotImplementedError as error:
        event("refused")
        assert "starts from a constant" in str(error)
        assert any(name.endswith("write") for name, _, _ in program)
        return
    for x, y in zip(found, wanted, strict=False):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)
