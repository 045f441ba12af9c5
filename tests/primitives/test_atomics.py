"""What atomics leave and return, on inputs small enough to check by eye."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxext as jx

X = np.array([1, 2, 3, 4], np.float32)


def test_repeated_indices_all_apply(run):
    add = lambda ref, i: jx.atomic_add(ref, i, 1.0)
    assert run(add, 0 * X, [0, 1, 1]) == ([1, 2, 0, 0], [0, 0, 1])


@pytest.mark.parametrize("op, end", [(jx.atomic_add, 23), (jx.atomic_max, 9), (jx.atomic_min, 3)])
def test_three_lanes_on_one_cell(run, op, end):
    assert run(op, [6], [0, 0, 0], [3, 9, 5])[0] == [end]


@pytest.mark.parametrize(
    "held, cmp, end", [(2.0, 2.0, 7.0), (2.0, 3.0, 2.0), (np.nan, np.nan, 7.0), (0.0, -0.0, 7.0)]
)
def test_compare_and_swap(run, held, cmp, end):
    assert_array_equal(run(jx.atomic_cas, held, cmp, 7.0), (end, held))


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn"])
def test_very_narrow_types(dtype):
    ref, values = jax.new_ref(jnp.array([1, 2], dtype)), jnp.array([3, 5, 4], dtype)
    old = jx.atomic_max(ref, jnp.array([0, 0, 1]), values, mask=jnp.array([True, False, True]))
    assert (ref[...].tolist(), old.tolist()) == ([3, 4], [1, 0, 2])
    assert jx.swap(ref, 0, 1) == 3


def test_a_weakly_typed_ref_keeps_its_type_in_a_loop():
    def total(x):
        ref = jax.new_ref(0.0)
        jax.lax.scan(lambda _, v: (None, jx.atomic_add(ref, (), v)), None, x)
        return ref[...]

    assert jax.jit(total)(X) == 10


def test_one_element_of_a_vmap_takes_the_lock():
    lock = jax.new_ref(jnp.int32(0))
    assert jax.vmap(lambda me: jx.atomic_cas(lock, 0, me))(jnp.arange(1, 4)).tolist() == [0, 1, 1]
    assert lock[...] == 1


def test_vmap_counts_each_element_even_if_nothing_is_batched():
    counter = jax.new_ref(jnp.int32(0))
    assert jax.vmap(lambda _: jx.atomic_add(counter, (), 1))(X).tolist() == [0, 1, 2, 3]
    assert counter[...] == 4
