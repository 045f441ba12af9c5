"""Grids that are larger than one chunk."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx

block = jx.BlockSpec((None, 8, 128), lambda b, i, j: (b, i, j))


@jx.kernel(
    out_shape=lambda x: (x, x[0, 0]),
    grid=lambda x: (len(x), jx.cdiv(x.shape[1], 8), jx.cdiv(x.shape[2], 128)),
    in_specs=[block],
    out_specs=[block, jx.BlockSpec((128,), lambda b, i, j: j)],
    backend="xla",
)
def shift_and_sum(x, out, total):
    out[...] = x[...] + jx.program_id(1)
    jx.atomic_add(total, ..., x[...].sum(0))


@pytest.mark.parametrize("shape", [(2, 8 * 37 - 3, 300), (37, 16, 128), (2, 9, 128 * 37 + 5)])
def test_chunks_with_remainders_and_ragged_edges(shape):
    x = np.random.default_rng(0).integers(0, 9, shape, np.int32)
    out, total = shift_and_sum(x)
    np.testing.assert_array_equal(out, x + np.arange(shape[1])[:, None] // 8)
    np.testing.assert_array_equal(total, x.sum((0, 1)))


def test_a_small_grid_has_no_loop():
    assert "while" not in shift_and_sum.source(jnp.ones((2, 16, 256)))


def test_memory_does_not_grow_with_the_grid():
    def temporaries(edges):
        x, ids = jnp.ones((100, 64)), jax.ShapeDtypeStruct((edges,), np.int32)
        with jx.use_backend("xla"):
            compiled = jax.jit(jx.ops.gather_scatter).lower(x, ids, ids).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(2**22) == temporaries(2**16) < 2**20
