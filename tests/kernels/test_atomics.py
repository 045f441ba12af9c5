"""Atomics in a kernel: their values, and their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxext as jx
from tests.kernels.helpers import everywhere, f32, gradient, i32, run


@pytest.mark.sampled
@everywhere
@pytest.mark.parametrize("name", ["atomic_max", "atomic_min"])
def test_ties_across_several_atomics(backend, name):
    @jx.kernel(out_shape=f32(), scratch_shapes=f32(), backend=backend)
    def kernel(x, out, cell):
        for i in range(3):
            getattr(jx, name)(cell, (), x[i])
        out[...] = cell[...]

    assert_allclose(
        gradient(kernel, jnp.full(3, 1.0 if name == "atomic_max" else -1.0)), 1 / 3, 1e-6
    )


@everywhere
def test_repeated_indices(backend):
    def body(at, lanes, counts, olds, cells):
        olds[...] = jx.atomic_add(counts, at[...], jnp.ones(3))
        cells[...] = jnp.full(3, 6.0)
        for k, atomic in enumerate([jx.atomic_add, jx.atomic_max, jx.atomic_min]):
            atomic(cells, jnp.full(3, k), lanes[...])

    kernel = jx.kernel(body, out_shape=(f32(4), f32(3), f32(3)), backend=backend)
    found = run(kernel, np.array([0, 1, 1]), np.array([3.0, 9, 5]))
    assert [x.tolist() for x in found] == [[1, 2, 0, 0], [0, 0, 1], [23, 9, 3]]


def test_cas_with_a_float_names_both_types():
    def body(out):
        jx.atomic_cas(out, 0, jnp.float32(1))

    with pytest.raises(TypeError, match="int32.*float32|float32.*int32"):
        jx.kernel(body, out_shape=i32())()


@everywhere
def test_gradients_of_atomics(backend):
    @jx.kernel(out_shape=(f32(1), f32(1), f32(3)), backend=backend)
    def atomics(x, at, best, total, olds):
        jx.atomic_max(best, at[...], x[...])
        olds[...] = jx.atomic_add(total, at[...], x[...])

    def gradients(x, at):
        return [jax.grad(lambda x, k=k: atomics(x, at)[k].sum())(x) for k in (0, 2)]

    found = run(gradients, np.array([5.0, 5, 1]), np.zeros(3, int))
    assert [x.tolist() for x in found] == [[0.5, 0.5, 0], [2, 1, 0]]
