"""Find the values that are copies of others with a few cells changed, as `x.at[i].set(v)` is.

The front end writes one as a new buffer, a store of all of `x`, some writes, and a load of it all.
"""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, Buffer, ControlOp, KernelIR, Op, Value

#: What holds a value and all its views: a buffer, or else the value itself.
Root = Value | Buffer
#: The fewest cells that are worth updating in place. Fewer are in registers, where a copy is free.
LEAST_IN_PLACE = 17


class Point(NamedTuple):
    """A position in the text. `path` has each loop or branch around it, with the block it is in."""

    time: int
    path: tuple[tuple[ControlOp, Block], ...]


def first_stores(kernel: KernelIR) -> dict[Buffer, nodes.StoreOp]:
    """For each local buffer that starts as a copy of a value, the store that makes it one."""
    found = {}
    for buffer, uses in kernel.uses.items():
        if uses and buffer not in kernel.arguments and len(uses[0].parents) == buffer.level:
            if isinstance(first := uses[0].op, nodes.StoreOp) and first.place.is_whole:
                found[buffer] = first
    return found


def final_loads(kernel: KernelIR) -> dict[Value, Buffer]:
    """The loads of all of a local buffer that nothing writes afterwards."""
    found = {}
    for buffer, uses in kernel.uses.items():
        for op, parents in reversed(uses) if buffer not in kernel.arguments else ():
            if isinstance(op, nodes.WriteOp):
                break
            if op.place.is_whole and len(parents) == buffer.level:
                found[op.result] = buffer
    return found


def only_viewed(kernel: KernelIR) -> dict[Value, list[nodes.ViewOp]]:
    """The values that nothing but views read, each with those."""
    views: dict[Value, list[nodes.ViewOp]] = collections.defaultdict(list)
    for op in kernel.find(nodes.ViewOp):
        views[op.x].append(op)
    return {x: parts for x, parts in views.items() if len(parts) == kernel.readers[x]}


def is_excerpt(op: Op) -> bool:
    """Whether a view is so small that it is read at once, which lets its source be updated."""
    return isinstance(op, nodes.ViewOp) and 8 * op.result.size <= op.x.size


class Updates:
    """Where values come from, and when they are needed."""

    def __init__(self, kernel: KernelIR) -> None:
        self.loads, self.copies = final_loads(kernel), first_stores(kernel)
        self.points: dict[Op | Block, Point] = {}
        self._roots: dict[Value | Buffer, Root] = dict(self.loads.items())
        self._reads: dict[Root, list[Point]] = collections.defaultdict(list)
        self._origins: dict[tuple[Value, int], Value | None] = {}
        self._number(kernel.body, ())

    def _number(self, block: Block, path: tuple[tuple[ControlOp, Block], ...]) -> None:
        for op in block.ops:
            point = self.points[op] = Point(len(self.points), path)
            if isinstance(op, nodes.ViewOp | nodes.SnapshotOp) and not is_excerpt(op):
                alias = op.result if isinstance(op, nodes.ViewOp) else op.buffer
                self._roots[alias] = self.root(op.x)
            buffers = [op.place.buffer] if isinstance(op, nodes.MemoryOp) else []
            for x in (*op.operands, *buffers):
                self._reads[self.root(x)].append(point)
            if isinstance(op, ControlOp):
                for inner in op.blocks:
                    self._number(inner, (*path, (op, inner)))
        self.points[block] = Point(len(self.points), path)
        for x in block.results:
            self._reads[self.root(x)].append(self.points[block])

    def root(self, x: Value | Buffer) -> Root:
        return self._roots.get(x, x)

    def _later(self, x: Value, op: Op, since: int) -> Iterator[Point]:
        sides = dict(self.points[op].path)
        for point in self._reads[self.root(x)]:
            # A read in the other side of a branch does not follow.
            if point.time >= since and all(sides.get(p, side) is side for p, side in point.path):
                yield point

    def dies_at(self, x: Value, op: Op) -> bool:
        """Whether the memory of `x` is free once an operation has read it.

        A loop must be its only reader from there on. A branch may read it in its blocks.
        """
        time, path = self.points[op]
        if any(isinstance(parent, nodes.LoopOp) for parent, _ in path[self.root(x).level :]):
            return False
        if isinstance(op, nodes.IfOp):
            return not any(self._later(x, op, self.points[op.otherwise].time + 1))
        return len(list(self._later(x, op, time))) == 1

    def origin(self, x: Value, level: int) -> Value | None:
        """The value from outside the block at some depth, or its parameter, that `x` updates."""
        chain = []
        while (x, level) not in self._origins:
            chain.append((x, level))
            op, buffer = x.op, self.loads.get(x)
            if x.level < level or op is None:
                self._origins[x, level] = x
            elif buffer in self.copies:
                x = self.copies[buffer].x
            elif isinstance(op, nodes.LoopOp) and self.is_updated(op, op.results.index(x)):
                x = op.carries[op.results.index(x)]
            elif isinstance(op, nodes.IfOp) and (start := self.branch_origin(op, x)):
                x = start
            else:
                self._origins[x, level] = None
        self._origins.update(dict.fromkeys(chain, self._origins[x, level]))
        return self._origins[x, level]

    def branch_origin(self, op: nodes.IfOp, result: Value) -> Value | None:
        """The value that both sides of a branch update, or leave as it is, to give a result."""
        k = op.results.index(result)
        a, b = (self.origin(block.results[k], result.level + 1) for block in op.blocks)
        return a if a is b else None

    def is_updated(self, loop: nodes.LoopOp, k: int) -> bool:
        """Whether each turn of a loop only updates a carry."""
        param = loop.params[k]
        return param.size > 1 and self.origin(loop.body.results[k], param.level) is param
