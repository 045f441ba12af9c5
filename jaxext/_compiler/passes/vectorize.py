"""Run tiny programs as the lanes of one larger program, so that they fill the vectors."""

import dataclasses
from collections.abc import Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import (
    AtomicOp,
    Buffer,
    ConstOp,
    IotaOp,
    KernelIR,
    LoadOp,
    MapOp,
    MemoryOp,
    Op,
    Place,
    ReduceOp,
    StoreOp,
    Value,
    ViewOp,
)
from jaxext._compiler.ir.rewrite import Rewriter, rebuild, rebuild_at
from jaxext._compiler.ir.types import I32
from jaxext.primitives.access import Access, Dim, unit

_PROGRAMS = 256
_TINY = 4
_KINDS = ConstOp | IotaOp | ViewOp | MapOp | ReduceOp | LoadOp | StoreOp | AtomicOp


class _Widen(Rewriter):
    """Every value gets a first axis, along which the last program id runs."""

    def program(self, ids: Sequence[Value]) -> None:
        b, (*outer, last) = self.b, ids
        id_ = b.map("add", b.map("mul", last, _PROGRAMS), b.iota(I32, [_PROGRAMS], 0))
        self.exists = b.map("lt", id_, self.kernel.grid[-1])
        self.block(self.kernel.body, [*(b.broadcast(x, [_PROGRAMS]) for x in outer), id_])

    def _ranked(self, x: Value, rank: int) -> Value:
        return self.b.reshape(x, x.shape + (1,) * (rank + 1 - len(x.shape)))

    def place(self, old: Place, buffer: Buffer | None = None) -> Place:
        rank = len(old.access.shape)
        indices = [self._ranked(x, rank) for x in self.values(old.indices)]
        mask = old.mask and self._ranked(self.env[old.mask], rank)
        mask = self.b.both(mask, self._ranked(self.exists, rank))
        return self.b.place(old.buffer, _wider(old.access), indices, mask)

    def visit(self, op: Op) -> Sequence[Value]:
        b, args = self.b, self.values(op.args)
        if isinstance(op, ConstOp | IotaOp):
            return [b.broadcast(x, (_PROGRAMS, *x.shape)) for x in rebuild(b, op, ())]
        if isinstance(op, ViewOp):
            access = _wider(op.access)
            first = Dim(0, unit(len(access.shape), 0))
            return [b.view(args[0], Access(access.shape, (first, *access.dims)))]
        if isinstance(op, ReduceOp):
            return [b.reduce(op.fn, args[0], [a + 1 for a in op.axes])]
        if isinstance(op, MemoryOp):
            rank = len(op.place.access.shape)
            return rebuild_at(b, op, [self._ranked(x, rank) for x in args], self.place(op.place))
        assert isinstance(op, MapOp)
        return rebuild(b, op, [self._ranked(x, len(op.result.shape)) for x in args])


def _wider(access: Access) -> Access:
    dims = (dataclasses.replace(dim, strides=(0, *dim.strides)) for dim in access.dims)
    return Access((_PROGRAMS, *access.shape), tuple(dims))


@compiler_pass
def vectorize(kernel: KernelIR) -> KernelIR:
    ops = kernel.body.ops
    if not kernel.grid or not _PROGRAMS <= kernel.grid[-1] < 2**31 - _PROGRAMS:
        return kernel
    tiny = all(x.size <= _TINY for op in ops for x in (*op.args, *op.results))
    if not tiny or any(not isinstance(op, _KINDS) for op in ops) or ownership.ordered_axes(kernel):
        return kernel
    grid = (*kernel.grid[:-1], -(-kernel.grid[-1] // _PROGRAMS))
    return _Widen(kernel).run(grid)
