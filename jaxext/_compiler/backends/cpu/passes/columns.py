"""Compute each column of a narrow tile by itself, where the body takes the tile apart.

In `floor(points)[:, 0]` all the work then has one shape, and so can share one loop nest.
"""

import dataclasses

from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, LoadOp, MapOp, Value, ViewOp, moved
from jaxext._compiler.ir.rewrite import Rewriter, rebuild, rebuild_at, replace_ops
from jaxext.primitives._access import Access, unit

_NARROW = 4
_DEEPEST = 12


def _picked_axis(op: ViewOp) -> int | None:
    """The short axis of which a view takes one position."""
    if op.x.size <= _NARROW**2:
        return None
    pairs = enumerate(zip(op.access.dims, op.x.shape, strict=True))
    return next((a for a, (dim, n) in pairs if 1 < n <= _NARROW and not any(dim.strides)), None)


def _fixed(access: Access, axis: int, k: int) -> Access:
    """The lanes of an access at one position along an axis."""
    shape = access.shape
    return moved(access, unit(len(shape), axis, k), (*shape[:axis], 1, *shape[axis + 1 :]))


def _pick_column(rewriter: Rewriter, view: ViewOp) -> Values:
    b, axis, dims = rewriter.b, _picked_axis(view), list(view.access.dims)
    assert axis is not None
    k, known = dims[axis].offset, dict[Value, Value]()

    def column(x: Value, depth: int) -> Value:
        if not x.shape or x.shape[axis] == 1:
            return rewriter.env[x]
        if x not in known:
            known[x] = b.broadcast(compute(x, depth), (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        return known[x]

    def compute(x: Value, depth: int) -> Value:
        op = x.op
        if depth and isinstance(op, MapOp):
            return rebuild(b, op, [column(y, depth - 1) for y in op.args])[0]
        if depth and isinstance(op, LoadOp) and (at := op.place).buffer in b.constant:
            mask = at.mask and column(at.mask, depth - 1)
            indices = [column(y, depth - 1) for y in at.indices]
            place = b.place(rewriter.buffer(at.buffer), _fixed(at.access, axis, k), indices, mask)
            return rebuild_at(b, op, [column(op.other, depth - 1)], place)[0]
        return b.view(rewriter.env[x], _fixed(Access.whole(x.shape), axis, k))

    dims[axis] = dataclasses.replace(dims[axis], offset=0)
    return [b.view(column(view.x, _DEEPEST), Access(view.access.shape, tuple(dims)))]


@compiler_pass
def split_columns(kernel: KernelIR) -> KernelIR:
    views = (op for op in kernel.find(ViewOp) if _picked_axis(op) is not None)
    return replace_ops(kernel, views, _pick_column)
