"""A view that the builder simplifies must pick the same cells."""

import math

import numpy as np
from hypothesis import given, settings, strategies as st

from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.nodes import Buffer, ReshapeOp, ViewOp
from jaxext._compiler.ir.types import I32
from jaxext.primitives._access import Access, Dim

SHAPES = [(24,), (2, 12), (12, 2), (4, 6), (3, 8), (2, 3, 4), (4, 1, 6), (6, 2, 2)]


def cells(value):
    """The position in the loaded tile of each cell of a value."""
    if isinstance(value.op, ReshapeOp):
        return cells(value.op.x).reshape(value.shape)
    if isinstance(value.op, ViewOp):
        at = np.indices(value.shape)
        dims = value.op.access.dims
        assert all(np.count_nonzero(d.strides) <= 1 for d in dims)
        index = (d.offset + sum(s * i for s, i in zip(d.strides, at, strict=True)) for d in dims)
        return np.broadcast_to(cells(value.op.x)[tuple(index)], value.shape)
    return np.arange(math.prod(value.shape)).reshape(value.shape)


def sliced(old, new, slices):
    b = Builder([buffer := Buffer("x", old, I32)])
    runs = [range(n)[x] for n, x in zip(new, slices, strict=True)]
    steps = np.diag([run.step for run in runs]).tolist()
    dims = (Dim(run.start, tuple(row)) for run, row in zip(runs, steps, strict=True))
    with b.program(()):
        return b.view(b.reshape(b.load(b.whole(buffer)), new), Access((*map(len, runs),), (*dims,)))


@settings(max_examples=300)
@given(st.sampled_from(SHAPES), st.sampled_from(SHAPES), st.data())
def test_a_slice_of_a_reshape(old, new, data):
    slices = tuple(data.draw(st.slices(n).filter(lambda x, n=n: range(n)[x])) for n in new)
    np.testing.assert_array_equal(
        cells(sliced(old, new, slices)), np.arange(24).reshape(new)[slices]
    )


def test_a_slice_within_one_row_needs_no_reshape():
    assert sliced((4, 6), (24,), [slice(7, 11)]).op.x.shape == (4, 6)
    assert sliced((4, 6), (24,), [slice(1, None, 6)]).op.x.shape == (4, 6)
    assert sliced((4, 6), (24,), [slice(4, 8)]).op.x.shape == (24,)


def test_a_view_leaves_a_branch_only_to_leave_a_loop():
    b, levels = Builder(), []

    def turned(x):
        levels.append(b.transpose(x, [1, 0]).level)
        return []

    with b.program([2]):
        x = b.load(b.whole(Buffer("x", (3, 4), I32)))
        b.branch(b.map("eq", b.program_ids[0], 0), lambda: turned(x), list)
        b.loop(5, [], lambda i, _: b.branch(b.map("eq", i, 0), lambda: turned(x), list))
    assert levels == [x.level + 1, x.level]
