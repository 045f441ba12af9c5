"""Which cells an index picks, on inputs small enough to check by eye."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxext as jx

X = np.array([1, 2, 3, 4], np.float32)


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


def test_cdiv():
    assert [jx.cdiv(n, 4) for n in (0, 1, 4, 5)] == [0, 1, 1, 2]
    assert jx.cdiv(jnp.int32(2**31 - 1), 4) == 2**29
    assert jx.cdiv(jnp.uint8(255), 2) == 128
