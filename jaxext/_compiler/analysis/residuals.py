"""Choose the values that the forward pass saves, so that the backward pass need not compute them.

The candidates are what the user marked, and the sums, products and loops of the outermost block.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxext._compiler.analysis.liveness import Dependencies
from jaxext._compiler.analysis.work import own_work, turns
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import KernelIR, LoopOp, MapOp, Node, Op, Value, loops_among
from jaxext._compiler.machine import GENERIC

#: What is saved unasked is at most this share of the bytes of the kernel's inputs and outputs.
SHARE = 0.5
#: The work of writing an element and reading it back.
WORK_PER_ELEMENT = 64
#: A smaller gain, over all programs, is not worth another result.
LEAST_GAIN = 2**20
#: Carries that take more than this are saved every few iterations, as their tape leaves the cache.
TAPE_BYTES = GENERIC.l2_bytes // 2
_MARK_BYTES = 2**31
_MOST_CANDIDATES = 32
_LINEAR = ("add", "sub", "neg", "convert", "keep", "recall", "untransposed")


class Residual(NamedTuple):
    """A value to save in every `period`-th iteration of each of the loops around it."""

    x: Value
    loops: Sequence[LoopOp] = ()
    period: int = 1

    @property
    def rows(self) -> list[int]:
        return [-(-loop.count.bounds[1] // self.period) for loop in self.loops]

    @property
    def size(self) -> int:
        return math.prod(self.rows) * self.x.size

    @property
    def nbytes(self) -> int:
        return self.size * self.x.dtype.itemsize


def _read_backwards(op: Op, active: set[Node]) -> Sequence[Value]:
    """The values that the transpose of an operation takes."""
    if isinstance(op, nodes.MemoryOp):
        return op.place.operands if op.place.buffer in active else ()
    if isinstance(op, nodes.ControlOp):
        return () if active.isdisjoint([*op.results, *op.touches]) else op.args[:1]
    if active.isdisjoint(op.results):
        return ()
    match op:
        case MapOp(fn="mul") | nodes.DotOp():
            return [x for x, other in (op.args, op.args[::-1]) if other in active]
        case MapOp(fn="select"):
            return op.args[:1]
        case MapOp(fn="div") if op.args[1] not in active:
            return op.args[1:]
        case MapOp():
            return () if op.fn in _LINEAR else op.args
        case nodes.ReduceOp():
            return () if op.fn == "add" else (op.x, op.result)
        case _:
            return op.args if isinstance(op, nodes.PrimitiveOp) else ()


class _Chooser:
    def __init__(self, kernel: KernelIR, active: set[Node]) -> None:
        self.needs, self.parents = Dependencies(kernel), dict(kernel.sites)
        self.roots = [x for op in kernel.ops for x in _read_backwards(op, active)]
        recalls = [op for op in kernel.ops if isinstance(op, MapOp) and op.fn == "recall"]
        self.known: set[Node] = {op.result for op in recalls}
        self.works = {op: own_work(op) * count for op, count in turns(kernel).items()}

    def recomputed(self, also_known: Iterable[Value] = ()) -> set[Node]:
        return self.needs.reach(self.roots, self.known.union(also_known))

    def work(self, found: set[Node]) -> int:
        return sum(work for op, work in self.works.items() if op in found)

    def options(self, op: Op) -> Iterator[tuple[list[Residual], int]]:
        """The ways to spare an operation, each with the work that it spares."""
        own = [*op.results, *(op.params if isinstance(op, LoopOp) else ())]
        before, after = self.recomputed(), self.recomputed(own)
        results = [Residual(x) for x in op.results if x in after]
        if not isinstance(op, LoopOp):
            yield results, self.work(before) - self.work(after)
            return
        if any(writes and buffer in after for buffer, writes in op.touches.items()):
            return  # The loop must run again all the same.
        carries = [x for x in op.params if x in after]
        again = self.needs.reach([*carries, *(r.x for r in results)], self.known)
        gain = self.work({inner for inner, _ in nodes.walk([op]) if inner in again})
        yield results + [Residual(x, [op]) for x in carries], gain
        carries, count = [x for x in op.params if x in before], op.count.bounds[1]
        if op.is_fixed and count * sum(x.nbytes for x in carries) > TAPE_BYTES:
            root = math.isqrt(count)
            while 1 < root < count:
                period = next((n for n in range(root, root // 2, -1) if count % n == 0), root)
                yield results + [Residual(x, [op], period) for x in carries], gain
                root *= 4


def marked(kernel: KernelIR) -> Iterator[tuple[Residual, bool]]:
    """What the user marked, and whether it has room. A loop with no bound has none."""
    for op, parents in kernel.sites:
        if isinstance(op, MapOp) and op.fn == "keep":
            residual = Residual(op.result, loops_among(parents))
            is_counted = not any(loop.conditional for loop in residual.loops)
            yield residual, is_counted and residual.nbytes * kernel.programs < _MARK_BYTES


def choose_residuals(kernel: KernelIR, active: set[Node]) -> list[Residual]:
    """`active` is what has a derivative."""
    chosen = [residual for residual, fits in marked(kernel) if fits]
    candidates = [
        op
        for op in kernel.body.ops
        if isinstance(op, nodes.ReduceOp | nodes.DotOp)
        or (isinstance(op, LoopOp) and not op.conditional)
    ]
    if not kernel.programs or not (chosen or candidates):
        return []
    chooser = _Chooser(kernel, active)
    chooser.known.update(residual.x for residual in chosen)
    room = SHARE * sum(buffer.nbytes for buffer in kernel.arguments) / kernel.programs
    for op in candidates[::-1][:_MOST_CANDIDATES]:
        for residuals, gain in chooser.options(op):
            gain -= WORK_PER_ELEMENT * sum(residual.size for residual in residuals)
            nbytes = sum(residual.nbytes for residual in residuals)
            if residuals and gain * kernel.programs >= LEAST_GAIN and nbytes <= room:
                chosen, room = chosen + residuals, room - nbytes
                chooser.known.update(r.x for r in residuals if r.period == 1)
                break
    return chosen
