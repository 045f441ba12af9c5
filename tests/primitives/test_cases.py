"""Small inputs that are easy to get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxext.primitives as jx

X = np.array([1, 2, 3, 4], np.float32)


@pytest.fixture(params=["eager", "jit"])
def run(request):
    """Call `body(ref, *args)`, and return the ref's final value and the result."""

    def call(body, array, *args):
        ref = jax.new_ref(jnp.asarray(array))
        out = (jax.jit(body) if request.param == "jit" else body)(ref, *map(jnp.asarray, args))
        return ref[...].tolist(), None if out is None else out.tolist()

    return call


def after(body, array):
    ref = jax.new_ref(array)
    body(ref)
    return ref[...]


def test_repeated_indices_all_apply(run):
    add = lambda ref, i: jx.atomic_add(ref, i, 1.0)
    assert run(add, 0 * X, [0, 1, 1]) == ([1, 2, 0, 0], [0, 0, 1])


@pytest.mark.parametrize("op, end", [(jx.atomic_add, 23), (jx.atomic_max, 9), (jx.atomic_min, 3)])
def test_three_lanes_on_one_cell(run, op, end):
    assert run(op, [6], [0, 0, 0], [3, 9, 5])[0] == [end]


def test_strided_slices(run):
    assert run(lambda ref: jx.atomic_add(ref, np.s_[::2], 10), X)[0] == [11, 2, 13, 4]
    assert run(lambda ref: jx.load(ref, np.s_[:, ::2]), [[0, 1, 2]])[1] == [[0, 2]]


@pytest.mark.parametrize("start, wanted", [(-1, [0, 1, 2, 3]), (2, [3, 4, 0, 0])])
def test_window_over_the_edge(run, start, wanted):
    lanes = start + np.arange(4)
    load = lambda ref, at=start: jx.load(ref, jx.ds(at, 4), mask=(lanes >= 0) & (lanes < 4))
    assert run(load, X)[1] == run(load, X, start)[1] == wanted


def test_traced_scalars(run):
    assert run(jx.load, X, -1)[1] == 4
    assert run(jx.store, X, 7, 9.0)[0] == [1, 2, 3, 4]


def test_a_masked_lane_does_not_undo_a_write(run):
    store = lambda ref, i, val, mask: jx.store(ref, i, val, mask=mask)
    assert run(store, X, [1, 1], [8.0, 9.0], [True, False])[0] == [1, 8, 3, 4]


def test_a_stride_does_not_overflow_into_range(run):
    assert_array_equal(run(lambda r: jx.load(r, jx.ds(0, 5, 2**30)), X)[1], [1] + [np.nan] * 4)
    assert run(lambda ref: jx.store(ref, 10**30, 9), X)[0] == [1, 2, 3, 4]


def test_an_empty_list_is_an_index(run):
    assert run(lambda ref: jx.load(ref, []), X)[1] == []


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


def test_only_the_last_store_gets_the_gradient():
    total = lambda x: after(lambda r: jx.store(r, jnp.array([0, 0, 1, 1]), x), 0 * X).sum()
    assert_array_equal(jax.jit(jax.grad(total))(X), [0, 1, 0, 1])


def test_a_tie_shares_the_gradient():
    top = lambda x: after(lambda r: jx.atomic_max(r, jnp.zeros(3, int), x), jnp.zeros(1)).sum()
    assert_array_equal(jax.jit(jax.grad(top))(jnp.array([5.0, 5, 1])), [0.5, 0.5, 0])


def test_old_values_have_gradients():
    olds = lambda x: jx.atomic_add(jax.new_ref(jnp.zeros(1)), jnp.zeros(3, int), x).sum()
    assert_array_equal(jax.jit(jax.grad(olds))(X[:3]), [2, 1, 0])


@pytest.mark.parametrize(
    "op, idx", [(jx.swap, [1, 1]), (jx.atomic_add, np.s_[:2]), (jx.atomic_max, [1, 1])]
)
def test_a_masked_lane_passes_no_nan(op, idx):
    mask, poisoned = np.array([True, False]), np.array([1, np.nan], np.float32)

    def both(x, values):
        ref = jax.new_ref(x)
        loaded = jx.load(ref, idx, mask=mask)
        return loaded, op(ref, idx, values, mask=mask), ref[...]

    @jax.jit
    def derivatives():
        pulled = jax.vjp(both, X, poisoned)[1]((poisoned, poisoned, X))
        return pulled, jax.jvp(both, (X, poisoned), (X, poisoned))

    assert all(np.isfinite(x).all() for x in jax.tree.leaves(derivatives()))


@pytest.mark.parametrize("cmp, wanted", [(2.0, ([1, 10, 1, 1], 1)), (5.0, ([1, 11, 1, 1], 0))])
def test_gradient_of_compare_and_swap_through_a_view(cmp, wanted):
    def total(x, value):
        ref = jax.new_ref(x)
        return 10 * jx.atomic_cas(ref.at[1], cmp, value) + ref[...].sum()

    x_ct, value_ct = jax.jit(jax.grad(total, (0, 1)))(X, 7.0)
    assert (x_ct.tolist(), value_ct) == wanted


def test_one_element_of_a_vmap_takes_the_lock():
    lock = jax.new_ref(jnp.int32(0))
    assert jax.vmap(lambda me: jx.atomic_cas(lock, 0, me))(jnp.arange(1, 4)).tolist() == [0, 1, 1]
    assert lock[...] == 1


def test_vmap_counts_each_element_even_if_nothing_is_batched():
    counter = jax.new_ref(jnp.int32(0))
    assert jax.vmap(lambda _: jx.atomic_add(counter, (), 1))(X).tolist() == [0, 1, 2, 3]
    assert counter[...] == 4


def test_per_example_gradients_and_jacobians():
    pick = lambda x, i: jx.load(jax.new_ref(x), i) ** 2
    assert_array_equal(
        jax.jit(jax.vmap(jax.grad(pick), (None, 0)))(X, jnp.arange(4)), np.diag(2 * X)
    )
    assert_array_equal(jax.jit(jax.jacrev(pick))(X, jnp.arange(4)), np.diag(2 * X))
