"""A linear solve keeps nothing that only its derivatives would need."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxext as jx
from jaxext import _compat
from jaxext._jaxprs.tracing import trace
from jaxext.fusion._solves import with_bare_solves
from tests.fusion.helpers import assert_same, normal

SIDE, STEPS = 6, 11


def solved(x):
    return jnp.linalg.solve(jnp.outer(x, x) + 2 * jnp.eye(SIDE), x + 1)


def iterated(x):
    return jax.scipy.sparse.linalg.cg(lambda y: x * (x @ y) + 2 * y, x + 1, maxiter=9)[0]


def gradient(step):
    def loss(x):
        def branch(x, i):
            return lax.cond(i > 2, step, jnp.sin, x), None

        return lax.scan(branch, x, jnp.arange(STEPS))[0].sum()

    return jax.grad(loss)


@pytest.mark.parametrize("step", [solved, iterated])
def test_the_gradient_is_the_same(step):
    f, x = gradient(step), normal(SIDE)
    assert_same(jx.fuse(f)(x), jax.jit(f)(x))


@pytest.mark.no_region
def test_a_loop_stacks_the_factors_and_not_the_matrix_too():
    def stacks(jaxpr):
        eqns = _compat.equations(jaxpr)
        scans = (eqn for eqn in eqns if eqn.primitive.name == "scan")
        return sum(x.aval.shape == (STEPS, SIDE, SIDE) for eqn in scans for x in eqn.outvars)

    jaxpr = trace(lambda x: [gradient(solved)(x)], [jax.core.ShapedArray((SIDE,), np.float32)])
    assert (stacks(jaxpr), stacks(with_bare_solves(jaxpr))) == (2, 1)
