"""JAX runs what depends on no input ahead of the rest, and takes `new_ref(zeros)` for that."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxext as jx

XS = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
BINS = np.array([0, 1, 1])


def histogram(x):
    ref = jax.new_ref(jnp.zeros(2))
    jx.atomic_add(ref, BINS, x)
    return ref[...]


def plain(x):
    return jnp.zeros(2).at[BINS].add(x)


def looped(function):
    return lambda xs: jax.lax.scan(lambda c, x: (c + (function(x) ** 2).sum(), None), 0.0, xs)[0]


def second(function):
    return jax.grad(lambda x: (jax.grad(function)(x) ** 2).sum())


TRANSFORMS = {
    "eager": lambda f: lambda x: np.append(*jax.value_and_grad(f)(x)),
    "jit": lambda f: jax.jit(jax.grad(f)),
    "vmap": lambda f: jax.jit(lambda x: jax.vmap(jax.grad(f))(jnp.stack([x, -x]))),
    "second": lambda f: jax.jit(second(f)),
    "checkpoint": lambda f: jax.jit(jax.grad(jax.checkpoint(f))),
}


@pytest.mark.sampled
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_fresh_ref_in_each_step_of_a_scan(transform):
    assert_allclose(transform(looped(histogram))(XS), transform(looped(plain))(XS))


def test_a_load_does_not_see_a_later_constant_store():
    def step(x):
        ref = jax.new_ref(jnp.ones(3))
        before = jx.load(ref, x.astype(int) % 3)
        jx.store(ref, ..., 5.0)
        return before * x

    assert_allclose(jax.grad(looped(step))(XS), 2 * XS)


def test_linear_transpose():
    transpose = lambda f: jax.linear_transpose(f, XS[0])(jnp.array([3.0, 5.0]))
    assert_allclose(transpose(histogram), transpose(plain))


def test_a_custom_jvp_that_uses_a_ref():
    function = jax.custom_jvp(plain)
    function.defjvp(lambda xs, dots: (plain(*xs), histogram(*dots)))
    assert_allclose(jax.jacrev(function)(XS[0]), jax.jacrev(plain)(XS[0]))


def test_a_write_from_an_inner_loop_is_refused_with_a_fix_that_works():
    def step(start):
        def run(x):
            ref = jax.new_ref(start(x))
            jax.lax.scan(lambda _, lane: (None, jx.atomic_add(ref, *lane)), None, (BINS, x))
            return ref[...]

        return looped(run)

    constant = jax.grad(step(lambda x: jnp.zeros(2)))
    if jax.__version_info__ >= (0, 12, 2):  # JAX no longer hoists such a ref.
        assert_allclose(constant(XS), jax.grad(looped(plain))(XS))
    else:
        with pytest.raises(NotImplementedError, match=r"inner loop.*jax.new_ref\(0 \* x\)"):
            constant(XS)
    assert_allclose(jax.grad(step(lambda x: 0 * x[:2]))(XS), jax.grad(looped(plain))(XS))
