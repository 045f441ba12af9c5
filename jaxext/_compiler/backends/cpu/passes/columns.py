"""Compute each column of a narrow tile by itself, where the body takes the tile apart.

In `floor(points)[:, 0]` all the work then has one shape, and so can share one loop nest.
"""

import dataclasses
from collections.abc import Sequence

from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, LoadOp, MapOp, Op, Value, ViewOp
from jaxext._compiler.ir.rewrite import Rewriter, rebuild, rebuild_at
from jaxext.primitives.access import Access

_NARROW = 4
_DEEPEST = 12


def _picked_axis(op: Op) -> int | None:
    """The short axis of which a view takes one position."""
    if not isinstance(op, ViewOp) or op.x.size <= _NARROW**2:
        return None
    pairs = enumerate(zip(op.access.dims, op.x.shape, strict=True))
    return next((a for a, (dim, n) in pairs if 1 < n <= _NARROW and not any(dim.strides)), None)


def _fixed(access: Access, axis: int, k: int) -> Access:
    """The lanes of an access at one position along an axis."""
    dims = (dataclasses.replace(d, offset=d.offset + k * d.strides[axis]) for d in access.dims)
    return Access((*access.shape[:axis], 1, *access.shape[axis + 1 :]), tuple(dims))


class _Columns(Rewriter):
    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, ViewOp) or (axis := _picked_axis(op)) is None:
            return super().visit(op)
        access = op.access
        dims = list(access.dims)
        column = self._column(op.x, axis, dims[axis].offset, {}, _DEEPEST)
        dims[axis] = dataclasses.replace(dims[axis], offset=0)
        return [self.b.view(column, Access(access.shape, tuple(dims)))]

    def _column(self, x: Value, axis: int, k: int, known: dict[Value, Value], depth: int) -> Value:
        b, op = self.b, x.op
        if not x.shape or x.shape[axis] == 1:
            return self.env[x]
        if x in known:
            return known[x]
        pick = lambda xs: [self._column(y, axis, k, known, depth - 1) for y in xs]
        if depth and isinstance(op, MapOp):
            known[x] = rebuild(b, op, pick(op.args))[0]
        elif depth and isinstance(op, LoadOp) and op.place.buffer in b.constant:
            at = op.place
            mask = at.mask and pick([at.mask])[0]
            place = b.place(
                self.buffer(at.buffer), _fixed(at.access, axis, k), pick(at.indices), mask
            )
            known[x] = rebuild_at(b, op, pick(op.args), place)[0]
        else:
            known[x] = b.view(self.env[x], _fixed(Access.whole(x.shape), axis, k))
        known[x] = b.broadcast(known[x], (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        return known[x]


@compiler_pass
def split_columns(kernel: KernelIR) -> KernelIR:
    is_whole = all(_picked_axis(op) is None for op in kernel.ops)
    return kernel if is_whole else _Columns(kernel).run()
