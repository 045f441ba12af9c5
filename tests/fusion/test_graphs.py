"""Gathers and scatters along the edges of a graph, which are cut so that no edge is stored."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st
from jax.experimental import sparse

import jaxext as jx
from tests.fusion import random_graphs
from tests.fusion.helpers import assert_same, check, normal, temporaries, total

NODES, EDGES = 1500, 9001


@pytest.fixture
def every_region(monkeypatch):
    """Small graphs gain too little."""
    monkeypatch.setattr("jaxext._compiler.costs.rates.MARGIN", 0)


def ends(seed, low=0, high=NODES, count=EDGES):
    return jnp.asarray(np.random.default_rng(seed).integers(low, high, count), jnp.int32)


@pytest.mark.parametrize(
    ("fn", "row", "dtype"),
    [
        ("add", (), "float32"),
        ("add", (2,), "int32"),
        ("add", (3,), "float32"),
        ("max", (4,), "float32"),
        ("min", (3,), "int8"),
        ("add", (6,), "complex64"),
        ("max", (2, 20), "float32"),
    ],
)
@pytest.mark.usefixtures("every_region")
def test_a_scatter_is_cut_along_its_updates(fn, row, dtype):
    def f(table, x, sources, targets):
        return getattr(table.at[targets], fn)(x[sources] * 3)

    table, x = ((9 * normal(NODES, *row, seed=k)).astype(dtype) for k in range(2))
    sources, targets = ends(0, -NODES), ends(1, -NODES, NODES + 50)
    expected, is_inside = np.array(table), np.asarray(targets < NODES)
    ufunc = {"add": np.add, "max": np.maximum, "min": np.minimum}[fn]
    ufunc.at(expected, np.asarray(targets)[is_inside], np.asarray(x)[sources][is_inside] * 3)
    before = np.array(table)
    assert_same(jx.fuse(f)(table, x, sources, targets), expected)
    np.testing.assert_array_equal(table, before)
    check(f, table, x, sources, targets, programs=EDGES)


def forces(x, s, r):
    pull = jnp.tanh(x[s] - x[r])
    return jnp.zeros_like(x).at[s].add(-pull).at[r].add(pull)


def both_halves(x, s, r):
    first = jnp.zeros_like(x).at[s].add(jnp.sin(x[r]))
    return first, first.at[r].add(jnp.sin(x[r]))


GRAPHS = [
    forces,
    both_halves,
    lambda x, s, r: x.at[r].add(x[s]),
    lambda x, s, r: x.at[r].add(x[s]).at[s].max(x[s] + 1),
    lambda x, s, r: (x.at[r].add(x[s] ** 2), x.at[s].min(x[s] ** 2)),
    lambda x, s, r: x.at[r].add((y := x[s] * 2) - jax.ops.segment_sum(y, r, NODES)[r]),
    lambda x, s, r: sparse.BCOO((jnp.cos(s), jnp.stack([r, s], 1)), shape=(NODES, NODES)) @ x,
]


@pytest.mark.parametrize(("f", "width"), list(zip(GRAPHS, itertools.cycle([3, 16]))))
@pytest.mark.usefixtures("every_region")
def test_scatters_that_follow_or_read_one_another(f, width):
    check(f, normal(NODES, width), ends(0), ends(1))


@pytest.mark.usefixtures("every_region")
def test_two_scatters_into_one_table_share_a_kernel():
    assert len(check(forces, normal(NODES, 16), ends(0), ends(1)).kernels) == 1


def attend(x, s, r):
    score = (x[s] * x[r]).sum(-1) / 9
    peak = jax.ops.segment_max(score, r, NODES)
    weight = jnp.exp(score - peak[r])
    weight /= jax.ops.segment_sum(weight, r, NODES)[r]
    return jax.ops.segment_sum(x[s] * weight[:, None], r, NODES), peak


@pytest.mark.parametrize("is_complete", [True, False])
def test_a_gradient_stores_no_rows_of_edges(is_complete):
    def f(x, s, r):
        return attend(x if is_complete else x @ normal(64, 64) / 8, s, r)

    args = normal(NODES, 64), ends(0, count=40_000), ends(1, count=40_000)
    fused = jax.grad(total(jx.fuse(f)))
    assert_same(jax.jit(fused)(*args), jax.jit(jax.grad(total(f)))(*args))
    assert temporaries(fused, *args) < 40_000 * 64 * 4


@pytest.mark.usefixtures("every_region")
def test_the_gradient_of_a_segment_maximum_finds_each_tie():
    def f(x, s, r):
        rows = jnp.sin(x[s] * 1.1 + x[r]) * 0.7 + x[r] * x[s]
        return jax.ops.segment_max(rows, r, NODES), jax.ops.segment_sum(rows, s, NODES)

    args = normal(NODES, 32), ends(0, count=30_000), ends(1, count=30_000)
    expected = jax.jit(jax.grad(total(f)))(*args)
    for g in jax.grad(total(jx.fuse(f))), jx.fuse(jax.grad(total(f))):
        assert_same(jax.jit(g)(*args), expected)


@pytest.mark.no_region
@settings(max_examples=8)
@example(7, 32, 32)
@given(st.integers(1, 300), st.sampled_from([16, 32, 64]), st.sampled_from([32, 64]))
def test_counts_whose_indices_have_bits_that_are_known(factor, bins, lanes):
    @jx.kernel(out_shape=jax.ShapeDtypeStruct((bins, lanes), jnp.int32), backend="cpu")
    def count(x, out):
        jx.atomic_add(out, (jnp.abs(x[...]) * factor % bins, jnp.arange(lanes)), 1)

    x, expected = ends(factor, -99, 99, (32, lanes)), np.zeros((bins, lanes), np.int32)
    np.add.at(expected, (np.abs(x) * factor % bins, np.arange(lanes)), 1)
    np.testing.assert_array_equal(count(x), expected)


@settings(max_examples=10)
@given(st.integers(0, 2**31))
def test_random_gathers_and_scatters(seed):
    random_graphs.check(seed)
