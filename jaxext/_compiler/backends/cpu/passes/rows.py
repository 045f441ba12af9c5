"""Compute along the rows that are gathered or scattered, where that spares transposing each.

Lanes, and an outer `vmap`, put a row's axis before the vector axis. Interpolation then transposes
every row that it loads, only to add them up.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from jaxext._compiler.analysis.lanes import run_axis
from jaxext._compiler.analysis.work import LONG_ROW, own_cost, turns, vector_axis, vectors
from jaxext._compiler.costs import rates
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, LoadOp, MapOp, Op, Value, ViewOp
from jaxext._compiler.ir.rewrite import Rewriter, rebuild, rebuild_at, replace_ops
from jaxext._compiler.machine import GENERIC
from jaxext.primitives._access import Access

#: The instructions that transposing takes, for each vector.
TURN = 6


def _row_axis(op: Op | None) -> int | None:
    """That of a memory operation whose cells could be visited row by row, with the same effect."""
    is_blind = isinstance(op, nodes.AtomicOp) and not op.results
    if not isinstance(op, nodes.MemoryOp) or (axis := run_axis(op.place)) is None:
        return None
    if isinstance(op, LoadOp):
        return axis
    last = next(x for x in reversed(op.place.access.dims) if x.strides[axis])
    is_apart = not last.dynamic and sum(map(abs, last.strides)) == 1
    return axis if is_apart and (is_blind or isinstance(op, nodes.StoreOp)) else None


def _moves(view: ViewOp) -> dict[int, int]:
    """If it only reorders axes, where each long one goes."""
    dims, shape = list(enumerate(view.access.dims)), view.x.shape
    found = {d: x.strides.index(1) for d, x in dims if shape[d] > 1 and 1 in x.strides}
    is_whole = all(view.result.shape[a] == shape[d] for d, a in found.items())
    is_each = len({*found.values()}) == sum(n > 1 for n in shape)
    return found if is_whole and is_each and view.x.size == view.result.size else {}


def _order(rank: int, axis: int) -> list[int]:
    return [*range(axis), *range(axis + 1, rank), axis]


def _row_vectors(shape: Sequence[int], axis: int) -> int:
    return vectors([shape[a] for a in _order(len(shape), axis)], GENERIC.lanes)


class _Groups:
    """A group has the tiles that maps and transposes join, each with the axis of its rows."""

    def __init__(self, kernel: KernelIR) -> None:
        self.turns, self.seen = turns(kernel), set[Value]()
        self.users = collections.defaultdict[Value, list[Op | None]](list)
        for op in kernel.ops:
            for x in op.operands:
                self.users[x].append(op)
        for x in (x for block in kernel.blocks for x in block.results):
            self.users[x].append(None)

    def _neighbours(self, x: Value, axis: int) -> Iterator[tuple[Value, int]]:
        for op in (x.op, *self.users[x]):
            if isinstance(op, MapOp) and op.result.shape == x.shape:
                yield from ((y, axis) for y in (*op.args, op.result) if y.shape == x.shape)
            elif isinstance(op, ViewOp) and (moves := _moves(op)):
                if op.x is x:
                    yield op.result, moves[axis]
                else:
                    yield op.x, next(d for d, a in moves.items() if a == axis)

    def around(self, start: Value, axis: int) -> dict[Value, int]:
        """It is empty if the group has been seen, or its tiles disagree about the axis."""
        if start in self.seen:
            return {}
        group, pending, agrees = {start: axis}, [start], True
        while pending:
            x = pending.pop()
            for y, a in self._neighbours(x, group[x]):
                pending += [] if y in group else [y]
                agrees &= group.setdefault(y, a) == a
        self.seen.update(group)
        return group if agrees else {}

    def members(self, group: dict[Value, int]) -> dict[Op, int]:
        """The operations that can work on its tiles by rows."""
        found: dict[Op, int] = {}
        for x, axis in group.items():
            writes = (op for op in self.users[x] if isinstance(op, nodes.WriteOp) and op.x is x)
            found |= {op: axis for op in (x.op, *writes) if op and _row_axis(op) == axis}
            found |= {x.op: axis} if isinstance(x.op, MapOp) else {}
        return found

    def gain(self, group: dict[Value, int], members: dict[Op, int]) -> float:
        """The instructions that it would save to work by rows."""

        def is_inside(op: Op | None) -> bool:
            return op in members or (isinstance(op, ViewOp) and bool(_moves(op)))

        def is_turned(x: Value) -> bool:
            return vector_axis(x.shape) != group[x]

        total = 0.0
        for x, axis in group.items():
            turn = TURN * _row_vectors(x.shape, axis) * (self.turns[x.op] if x.op else 1)
            if isinstance(x.op, ViewOp) and _moves(x.op):
                total += turn * (is_turned(x) != is_turned(x.op.x))
            if is_turned(x) and not all(map(is_inside, (x.op, *self.users[x]))):
                total -= turn
        for op, axis in members.items():
            x = (op.results or op.args)[0]
            rows = _row_vectors(x.shape, axis)
            if isinstance(op, MapOp):
                saved = max(own_cost(op), 1) * (vectors(x.shape, GENERIC.lanes) - rows)
            else:
                saved = (x.size * rates.GATHER - rows) * is_turned(x)
            total += saved * self.turns[op]
        return total


def reordered(rewriter: Rewriter, op: Op, order: Sequence[int]) -> Values:
    """A map or a memory operation, done with its lanes transposed."""
    b, shape = rewriter.b, (op.results or op.args)[0].shape

    def turned(x: Value) -> Value:
        return b.transpose(x, order) if x.shape else x

    args = list(map(turned, rewriter.values(op.args)))
    if isinstance(op, nodes.MemoryOp):
        old = rewriter.place(op.place)
        dims = [
            dataclasses.replace(x, strides=tuple(x.strides[a] for a in order))
            for x in old.access.dims
        ]
        access = Access(tuple(shape[a] for a in order), tuple(dims))
        indices, mask = list(map(turned, old.indices)), old.mask and turned(old.mask)
        found = rebuild_at(b, op, args, b.place(old.buffer, access, indices, mask))
    else:
        assert isinstance(op, MapOp)
        found = rebuild(b, op, args)
    return [b.broadcast(x, shape, order if x.shape else None) for x in found]


@compiler_pass
def follow_rows(kernel: KernelIR) -> KernelIR:
    memory = (op for op in kernel.ops if isinstance(op, nodes.MemoryOp))
    picks = (op for op in memory if any(x.size >= LONG_ROW for x in op.place.indices))
    if not (seeds := {op: axis for op in picks if (axis := _row_axis(op)) is not None}):
        return kernel
    groups, chosen = _Groups(kernel), dict[Op, int]()
    for op, axis in seeds.items():
        members = groups.members(group := groups.around((op.results or op.args)[0], axis))
        chosen |= members if groups.gain(group, members) > 0 else {}

    def by_rows(rewriter: Rewriter, op: Op) -> Values:
        return reordered(rewriter, op, _order(len((op.results or op.args)[0].shape), chosen[op]))

    return replace_ops(kernel, chosen, by_rows)
