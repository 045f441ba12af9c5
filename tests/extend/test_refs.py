"""Primitives of a user's own that take refs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxext import extend
from jaxext.extend import Primitive

X = np.float32([1, 2, 3])

copy_p = Primitive("copy", multiple_results=True)
copy_p.def_discharge(lambda source, target: ([None, source * X], []), reads=[0], writes=[1])

push_p = Primitive("push")
push_p.def_discharge(lambda a, x: ([jnp.append(x, a[:-1]), None], a[-1]), writes=[0])


@push_p.def_jvp
def _(primals, tangents):
    return push_p.bind(*primals), push_p.bind(tangents[0], extend.instantiate_zeros(tangents[1]))


@push_p.def_accumulating_transpose
def _(ct, queue, x):
    ref = extend.cotangent_ref(queue)
    held = ref[...]
    ref[...] = jnp.append(held[1:], extend.instantiate_zeros(ct))
    if extend.wants(x):
        x.accum(held[0])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_reads_and_writes(wrap):
    source, target = jax.new_ref(X), jax.new_ref(0 * X)
    assert wrap(copy_p.bind)(source, target) == []
    assert (source[...].tolist(), target[...].tolist()) == ([1, 2, 3], [1, 4, 9])


def test_a_discharge_rule_may_hold_constants_under_checkpoint():
    def squares(x):
        target = jax.new_ref(jnp.zeros(3))
        copy_p.bind(jax.new_ref(x), target)
        return target[...]

    assert_allclose(jax.jit(jax.checkpoint(squares))(X), [1, 4, 9])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_gradient(wrap):
    def function(x):
        queue = jax.new_ref(jnp.zeros(2))
        dropped = [push_p.bind(queue, value) for value in x]
        return dropped[2] ** 2 + queue[...] @ X[1:]

    assert_allclose(jax.grad(wrap(function))(X), [2, 3, 2])


def test_a_ref_with_no_tangent_skips_the_rule():
    queue = jax.new_ref(X)
    assert jax.grad(lambda x: x * push_p.bind(queue, np.float32(0)))(1.0) == 3
    assert queue[...].tolist() == [0, 1, 2]


def test_styles_that_cannot_follow_a_write_are_refused():
    halve_p = Primitive("halve")
    halve_p.def_discharge(lambda a: ([a / 2], a), writes=[0])
    total = jax.grad(lambda x: halve_p.bind(jax.new_ref(x)).sum())
    halve_p.defjvp_zero()
    with pytest.raises(TypeError, match="`halve` must update the tangents of its refs"):
        total(X)
    halve_p.deflinear(lambda ct, a: [ct])
    with pytest.raises(TypeError, match="`halve` must update the cotangents of its refs"):
        total(X)


def test_a_write_to_an_outside_ref_is_refused_under_checkpoint():
    function = lambda x: jax.checkpoint(push_p.bind)(jax.new_ref(x), x[0])
    with pytest.raises(NotImplementedError, match="a write to a ref from outside"):
        jax.grad(function)(X)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="jax_remat3 is unfinished in this JAX")
def test_remat3_differentiates_a_read_at_the_values_that_it_saw():
    energy_p = Primitive("energy")
    energy_p.def_discharge(lambda a: ([None], a @ a), reads=[0])
    energy_p.def_jvp(lambda xs, dots: (energy_p.bind(*xs), 2 * xs[0][...] @ dots[0][...]))

    def function(x):
        ref = jax.new_ref(x)
        out = jax.checkpoint(lambda: energy_p.bind(ref) ** 2)()
        ref[...] = jnp.zeros(3)
        return out

    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        assert_allclose(jax.grad(function)(X), 56 * X)
    finally:
        jax.config.update("jax_remat3", before)
