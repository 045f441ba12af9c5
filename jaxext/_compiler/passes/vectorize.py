"""Run tiny programs as the lanes of one larger program, so that they fill the vectors."""

import dataclasses
from collections.abc import Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir.nodes import I32, Buffer, Kernel, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter, rebuild
from jaxext._compiler.passes.dce import prune
from jaxext.primitives.access import Access, Dim, unit

_PROGRAMS = 256
_TINY = 4
_KINDS = ("const", "iota", "view", "map", "reduce", "load", "store", "atomic")


class _Widen(Rewriter):
    """Every value gets a first axis, along which the last program id runs."""

    def program(self, ids: Sequence[Value]) -> None:
        b, (*outer, last) = self.b, self.known_ids(ids)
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
        if not op.operands and op.at is None:
            return [b.broadcast(x, (_PROGRAMS, *x.shape)) for x in rebuild(b, op, ())]
        if op.kind == "view":
            access = _wider(op.attrs["access"])
            first = Dim(0, unit(len(access.shape), 0))
            return [b.view(args[0], Access(access.shape, (first, *access.dims)))]
        if op.kind == "reduce":
            return [b.reduce(op.attrs["fn"], args[0], [a + 1 for a in op.attrs["axes"]])]
        rank = len(op.at.access.shape if op.at else op.results[0].shape)
        return rebuild(b, op, [self._ranked(x, rank) for x in args], op.at and self.place(op.at))


def _wider(access: Access) -> Access:
    dims = (dataclasses.replace(dim, strides=(0, *dim.strides)) for dim in access.dims)
    return Access((_PROGRAMS, *access.shape), tuple(dims))


def widen(kernel: Kernel) -> Kernel:
    ops = kernel.body.ops
    if not kernel.grid or not _PROGRAMS <= kernel.grid[-1] < 2**31 - _PROGRAMS:
        return kernel
    tiny = all(x.size <= _TINY for op in ops for x in (*op.args, *op.results))
    if not tiny or any(op.kind not in _KINDS for op in ops) or ownership.ordered_axes(kernel):
        return kernel
    grid = (*kernel.grid[:-1], -(-kernel.grid[-1] // _PROGRAMS))
    return prune(_Widen(kernel).run(grid=grid)).replace(inputs=kernel.inputs)
