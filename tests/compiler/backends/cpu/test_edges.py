"""Nests that treat the edges of a rolled or padded tile apart give NumPy's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax import lax

import jaxext as jx


def stepped(step, x, steps=3):
    @jx.kernel(out_shape=lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), backend="cpu")
    def run(x, out):
        out[...] = lax.fori_loop(0, steps, lambda i, x: step(jnp, x), x[...])

    return run


def check(step, shape, dtype):
    x = expected = np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
    for _ in range(3):
        expected = step(np, expected)
    np.testing.assert_array_equal(stepped(step, x)(x), expected)


@st.composite
def stencils(draw):
    shape = draw(st.sampled_from([(300,), (1027,), (9, 33), (16, 64), (70, 5), (6, 7, 40)]))
    shifts = st.tuples(*(st.integers(-3, 3) | st.integers(-n, n) for n in shape))
    terms = draw(st.lists(st.tuples(st.sampled_from("rpmf"), shifts), min_size=1, max_size=3))

    def term(xp, x, kind, shift):
        if kind == "m":
            return xp.where(xp.arange(shape[-1]) <= shape[-1] - 1 - abs(shift[-1]), x, 1)
        if kind == "p":
            padded = xp.pad(x, [(max(k, 0), max(-k, 0)) for k in shift], constant_values=2)
            return padded[
                tuple(slice(max(-k, 0), max(-k, 0) + n) for k, n in zip(shift, shape, strict=True))
            ]
        rolled = xp.roll(x, shift, tuple(range(len(shape))))
        return rolled[..., ::-1] if kind == "f" else rolled

    return lambda xp, x: sum((term(xp, x, *each) for each in terms), x), shape


@given(stencils(), st.sampled_from(["float32", "int32", "uint8", "int16"]))
def test_random_stencils(stencil, dtype):
    check(*stencil, dtype)


@pytest.mark.parametrize("cores", [1, 4])
def test_a_team_shares_the_rows_and_their_edges(cores, change_host):
    change_host(cores=cores)
    for shape in (400, 403), (1, 200_001):
        check(lambda xp, x: xp.roll(x, 1, 0) + xp.roll(x, -2, 1) - xp.roll(x, 1, 1), shape, "int32")


def test_an_update_of_the_interior_copies_its_value_and_not_each_neighbour():
    def step(xp, x):
        around = x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]
        return jnp.asarray(x).at[1:-1, 1:-1].set(around)

    check(step, (100, 100), "int32")
    x = np.ones((100, 100), np.int32)
    assert (
        jax.jit(stepped(step, x)).lower(x).compile().memory_analysis().temp_size_in_bytes
        < 2 * x.nbytes
    )
