"""Kernels that take a flat index apart, against NumPy's loops."""

import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings, strategies as st

import jaxext as jx
from tests.kernels.helpers import i32, run


@settings(max_examples=40)
@given(
    st.sampled_from([8, 16, 25, 200]),
    st.integers(1, 4),
    st.sampled_from([1, 1, 7, 16, 128]),
    st.sampled_from([0, 0, 3, -5]),
    st.booleans(),
)
def test_rows_and_columns_of_a_flat_index(width, height, block, excess, is_masked):
    size = 3 * height * width + excess
    programs, picks = jx.cdiv(size, block), np.array([2, 0, -1, 1, 0], np.int32)
    x = np.random.default_rng(size).integers(0, 99, (5, 4, width), np.int32)

    @jx.kernel(out_shape=(i32(3, width), i32(size + 200)), grid=programs)
    def kernel(x, picks, sums, flat):
        lane = jnp.arange(block) if block > 1 else 0
        i = jx.program_id(0) * block + lane
        mask = i < size if is_masked else None
        plane, row, column = i // (width * height) % 5, i // width % height, i % width
        y = x[plane, row, column] + i % (2 * width) + 3 * lane - jx.program_id(0)
        jx.atomic_add(sums, (picks[plane], column), y, mask=mask)
        jx.store(flat, i, y, mask=mask)

    sums, flat = np.zeros((3, width), np.int32), np.zeros(size + 200, np.int32)
    for i in range(size if is_masked else programs * block):
        plane, row, column = i // (width * height) % 5, i // width % height, i % width
        flat[i] = x[plane, row, column] + i % (2 * width) + 3 * (i % block) - i // block
        sums[picks[plane], column] += flat[i]
    np.testing.assert_equal([*map(np.asarray, run(kernel, x, picks))], [sums, flat])


def test_the_columns_become_the_lanes():
    @jx.kernel(out_shape=i32(100, 40), grid=jx.cdiv(4000, 256))
    def gather(x, rows, out):
        i = 256 * jx.program_id(0) + jnp.arange(256)
        row, column = divmod(i, 40)
        jx.store(out, (row, column), x[jx.load(rows, row, mask=i < 4000), column], mask=i < 4000)

    report = jx.explain(gather, np.zeros((9, 40), np.int32), np.zeros(100, np.int32))
    assert "along an axis of 40" in report.kernels[0].vectorised


def test_programs_that_draw_tickets_keep_their_order():
    @jx.kernel(out_shape=(i32(1), i32(5, 8)), grid=40)
    def tickets(counter, out):
        out[divmod(jx.program_id(0), 8)] = jx.atomic_add(counter, 0, 1)

    np.testing.assert_array_equal(tickets()[1].ravel(), range(40))


def test_the_last_position_of_a_block_wins_a_cell():
    @jx.kernel(out_shape=i32(4, 8), grid=4)
    def last(out):
        i = 4096 * jx.program_id(0) + jnp.arange(4096)
        out[jx.program_id(0), i % 8] = i

    np.testing.assert_array_equal(last(), np.arange(4 * 4096).reshape(4, -1)[:, -8:])
