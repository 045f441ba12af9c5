"""Turn a select between an array and an update of it into writes with a mask.

`where(p, x.at[i].set(v), x)` needs both arrays whole, so a loop would copy `x` at each step. Here
the update is made, and then undone where `p` is false. Other readers of the update see it as it
was, and each version of the array dies as the next is made, so all can lie in one buffer.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jaxext._compiler.analysis.updates import Updates
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter, rebuild_at
from jaxext.primitives._access import Access, Dim

#: The writes must touch at most this part of the array, and leave this many cells alone.
_SPARSITY, _LEAST_SPARED = 4, 32


class _Write(NamedTuple):
    """`before` is the array that the write changes a copy of."""

    op: nodes.StoreOp | nodes.AtomicOp
    before: Value


class _Fork(NamedTuple):
    """A select between two updates of one array. `kept` is its operand with the most writes."""

    kept: int
    undone: list[_Write]
    redone: list[_Write]


def _ancestors(
    kernel: KernelIR, updates: Updates, x: Value, level: int
) -> Iterator[tuple[Value, list[_Write]]]:
    """`x` and the arrays that it is an update of, each with the writes that lead from it to `x`."""
    since: list[_Write] = []
    while True:
        yield x, since
        if (buffer := updates.loads.get(x)) not in updates.copies or buffer.level != level:
            return
        x, writes = updates.copies[buffer].x, []
        for op, parents in kernel.uses[buffer][1:]:
            if isinstance(op, nodes.StoreOp | nodes.AtomicOp) and len(parents) == level:
                writes.append(_Write(op, x))
            elif not isinstance(op, nodes.LoadOp):
                return
        since = writes + since


def _forks(kernel: KernelIR) -> dict[Op, _Fork]:
    """Outside loops, a copy is made too seldom to matter."""
    selects = [
        op
        for op, parents in kernel.sites
        if isinstance(op, nodes.MapOp) and op.fn == "select" and nodes.loops_among(parents)
        if op.result.size > _LEAST_SPARED and any(isinstance(x.op, nodes.LoadOp) for x in op.args)
    ]
    if not selects:
        return {}
    updates, found = Updates(kernel), {}
    for op in selects:
        first, second = (dict(_ancestors(kernel, updates, x, op.result.level)) for x in op.args[1:])
        common = next((x for x in first if x in second and x.shape == op.result.shape), None)
        if common is None:
            continue
        sides = first[common], second[common]
        touched = sum(write.op.place.access.size for side in sides for write in side)
        if common.size >= max(_SPARSITY * touched, touched + _LEAST_SPARED):
            kept = int(len(sides[1]) > len(sides[0]))
            found[op] = _Fork(1 + kept, sides[kept], sides[1 - kept])
    return found


class _Mask(Rewriter):
    def __init__(self, kernel: KernelIR, forks: dict[Op, _Fork]) -> None:
        super().__init__(kernel)
        self.forks = forks
        self.undone = {op: before for fork in forks.values() for op, before in fork.undone}
        self.overwritten: dict[Op, Value] = {}

    def _where(self, holds: Value, op: nodes.MemoryOp, buffer: Buffer) -> Place:
        """The cells that an operation touches in another buffer, where a predicate holds."""
        b, place = self.b, self.place(op.place, buffer)
        if holds.shape:
            still = Dim(0, (0,) * len(place.access.shape))
            parts = place.access.dims, place.access.spread(place.indices), holds.shape
            along = [(d, x) if n > 1 else (still, None) for d, x, n in zip(*parts, strict=True)]
            access = Access(place.access.shape, tuple(dim for dim, _ in along))
            indices = [index for _, index in along if index]
            holds = b.load(b.place(b.snapshot(holds), access, indices), poison=False)
        return b.masked(place, holds)

    def visit(self, op: Op) -> Values:
        b = self.b
        if isinstance(op, nodes.StoreOp | nodes.AtomicOp) and op in self.undone:
            before = b.snapshot(self.env[self.undone[op]])
            self.overwritten[op] = b.load(self.place(op.place, before), poison=False)
        if not (fork := self.forks.get(op)):
            return super().visit(op)
        predicate = b.shrink(self.env[op.args[0]])
        is_other = b.map("not", predicate) if fork.kept == 1 else predicate
        result = b.copy("selected", self.env[op.args[fork.kept]])
        for write, _ in reversed(fork.undone):
            b.store(self._where(is_other, write, result), self.overwritten[write])
        for write, _ in fork.redone:
            rebuild_at(b, write, self.values(write.args), self._where(is_other, write, result))
        return [b.load(b.whole(result))]


@compiler_pass
def mask_selected_updates(kernel: KernelIR) -> KernelIR:
    while forks := _forks(kernel):  # Each round makes the updates that an outer select may take.
        kernel = _Mask(kernel, forks).run()
    return kernel
