"""Flattening a jaxpr, and measuring it without doing so."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxext import _compat
from jaxext._jaxprs.calls import CUSTOM_CALLS, TRANSPARENT_CALLS, callee, inlined_size
from jaxext._jaxprs.flat import flatten, lookup, needed

X = jnp.arange(3.0)


def any_callee(eqn):
    return callee(eqn, TRANSPARENT_CALLS | CUSTOM_CALLS)


def nest(depth):
    """Each function calls the next twice."""
    if depth == 0:
        return jax.jit(lambda x: jax.lax.sin(x))
    inner = nest(depth - 1)
    return jax.jit(lambda x: inner(inner(x)))


def test_a_flat_jaxpr_computes_the_same_and_binds_no_variable_twice():
    table, square = np.float32([3, 1, 2]), jax.jit(lambda x: (x * x, x, 1.0))

    def f(x):
        y, same, one = square(jax.nn.relu(x - 1) * table)
        return jax.checkpoint(nest(2))(square(y)[0] + same + one), x

    flat = flatten(jax.make_jaxpr(f)(X), any_callee)
    env = flat.constants | {flat.inputs[0]: X}
    for eqn in flat.eqns:
        assert any_callee(eqn) is None and env.keys().isdisjoint(eqn.outvars)
        results = _compat.bind_again(eqn, lookup(env, eqn.invars), eqn.params)
        env.update(zip(eqn.outvars, results, strict=True))
    np.testing.assert_allclose(lookup(env, flat.outputs), f(X), atol=1e-5)
    assert [call.primitive.name for call in flat.callers[-1]] == ["remat2", "jit", "jit", "jit"]


def test_equations_that_need_no_change_are_not_copied():
    jaxpr = jax.make_jaxpr(lambda x: jax.lax.sin(x) * 2)(X)
    assert list(map(id, flatten(jaxpr, any_callee).eqns)) == list(map(id, jaxpr.eqns))


def test_side_effects_are_needed():
    def f(x):
        jax.lax.cos(x)
        jax.debug.callback(print, jax.lax.sin(x))
        return jax.lax.neg(x)

    flat = flatten(jax.make_jaxpr(f)(X), any_callee)
    assert needed(flat.eqns, flat.outputs) == [False, True, True, True]


def test_the_size_of_a_nest_is_found_without_inlining_it():
    # A full binary tree of calls, and a sine in each of its leaves.
    assert inlined_size(jax.make_jaxpr(nest(40))(X)) == 2**41 - 1 + 2**40
