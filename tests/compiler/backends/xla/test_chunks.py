"""Grids that are larger than one chunk."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxext as jx
from jaxext._compiler.backends import xla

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


def test_a_sum_of_gathered_rows_keeps_its_nan():
    @jx.kernel(out_shape=lambda x, ids: x[: len(ids)], grid=lambda x, ids: len(ids), backend="xla")
    def pool(x, ids, out):
        out[jx.program_id(0)] = x[ids[jx.program_id(0)]].sum(0)

    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    found = pool(x, np.array([[0, -1], [1, 3], [-4, 0]]))
    np.testing.assert_array_equal(found, [[4, 6], [np.nan] * 2, [np.nan] * 2])


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_loop_that_runs_to_its_bound(monkeypatch, on_cpu):
    @jx.kernel(out_shape=lambda x: x, grid=len, backend="xla", name=f"prefix_{on_cpu}")
    def prefix(x, out):
        i = jx.program_id(0)
        jax.lax.fori_loop(0, i, lambda j, _: [jx.atomic_add(out, i, x[j])] and None, None)

    run = xla.run
    monkeypatch.setattr(xla, "run", lambda kernel, arrays, _: run(kernel, arrays, on_cpu))
    x = np.arange(40, dtype=np.float32)
    np.testing.assert_array_equal(prefix(x), x.cumsum() - x)
