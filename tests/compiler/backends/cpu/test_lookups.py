"""Lookups in small tables, which permute registers, against NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax import lax

import jaxext as jx
from jaxext._compiler import machine
from tests.kernels.helpers import as_kernel

DTYPES = st.sampled_from(["float32", "float64", "int64", "int16", "bfloat16", "uint8", "bool"])
AVX2 = {"cpu": "haswell", "features": "+avx,+avx2,+f16c,+fma"}
TARGETS = st.sampled_from([{}, AVX2] if machine.host().has("avx2") else [{}])


def run(fn, target, *args):
    with jax.enable_x64(), machine.substitute(dataclasses.replace(machine.host(), **target)):
        return as_kernel(fn, "cpu")(*args)


def numbers(shape, dtype):
    return (
        np.random.default_rng(shape).integers(0, 2 if dtype == "bool" else 99, shape).astype(dtype)
    )


@given(st.integers(2, 140), st.sampled_from([(3,), (16,), (21,), (100,), (3, 5)]), DTYPES, TARGETS)
def test_one_table(size, shape, dtype, target):
    table = numbers((size,), dtype)
    at = np.random.default_rng(size).integers(-2 * size, 2 * size, shape)
    at.flat[:2] = 0, size - 1

    def fn(table, at):
        return table[jnp.clip(at, 0, size - 1)], table.at[at].get(mode="fill", fill_value=1)

    clipped, filled = run(fn, target, table, at)
    np.testing.assert_array_equal(clipped, table[at.clip(0, size - 1)])
    expected = np.where((-size <= at) & (at < size), table[at % size], table.dtype.type(1))
    np.testing.assert_array_equal(filled, expected)


@given(st.integers(1, 9), st.integers(2, 20), st.integers(2, 40), DTYPES, TARGETS)
def test_rows_columns_and_cells_of_a_matrix(rows, columns, count, dtype, target):
    def fn(xp, table, i, j):
        i, j = i % rows, j % columns
        return table[i], table[:, j[0]], table[i, j[0]], xp.take_along_axis(table, j, 1)

    args = numbers((rows, columns), dtype), numbers((count,), "int32"), numbers((rows, count), "i4")
    for x, y in zip(run(lambda *xs: fn(jnp, *xs), target, *args), fn(np, *args), strict=True):
        np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize("size", [6, 20, 48])
def test_a_carry_that_is_its_own_table(size):
    def fn(x):
        return lax.fori_loop(0, 7, lambda _, x: x[(x * 5 + 1) % size] + 1, x)

    expected = x = numbers((size,), "int32")
    for _ in range(7):
        expected = expected[(expected * 5 + 1) % size] + 1
    np.testing.assert_array_equal(run(fn, {}, x), expected)


@pytest.mark.parametrize(("size", "permutes"), [(12, True), (128, True), (129, False)])
def test_only_a_small_table_is_permuted(size, permutes):
    @jx.kernel(out_shape=jax.ShapeDtypeStruct((256,), np.float32))
    def look_up(table, at, out):
        out[...] = table[at[...]]

    with machine.substitute(machine.GENERIC):
        text = look_up.source(numbers((size,), "float32"), np.zeros(256, "i4"), backend="cpu")
    assert ("vpermi2var" in text) == permutes
