"""Skip the work behind one side of a select while no lane chooses that side.

`jnp.where` and a batched `cond` compute both sides, though one is often rare: the reset of an
episode, or what a special function does outside its usual range.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxext._compiler.analysis.work import LONG_ROW, own_work
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Block, KernelIR, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter

#: The instructions that repay a branch, which the processor may predict wrongly.
_LEAST_WORK = 32
#: The work must be so many times the cells that the branch reads and gives, which go to memory.
_WORK_PER_CELL = 4
#: Selects may be nested without end. Only the outermost few are followed.
_DEEPEST = 4


class _Side(NamedTuple):
    """What selects give where a `predicate`, or a view of it, has some `truth`."""

    predicate: Value
    truth: bool


class _Skipped(NamedTuple):
    """Operations that serve only one side. They move down to the `first` select that takes it."""

    side: _Side
    first: Op
    ops: list[Op]
    results: list[Value]


def _can_move(op: Op) -> bool:
    if isinstance(op, nodes.CallOp):
        return op.function.is_pure
    return isinstance(
        op, nodes.MapOp | nodes.ViewOp | nodes.ReshapeOp | nodes.ReduceOp | nodes.DotOp
    )


def _usual_truth(predicate: Value, depth: int = _DEEPEST) -> bool | None:
    """That of a test for special floats, such as NaN or an exact zero, which are rare."""
    if not isinstance(op := predicate.as_view()[0].op, nodes.MapOp) or not depth:
        return None
    if op.fn in ("and", "or"):
        found, decisive = {_usual_truth(x, depth - 1) for x in op.args}, op.fn == "or"
        return decisive if decisive in found else None if None in found else not decisive
    if op.fn in ("eq", "ne") and op.args[0].dtype.kind == "f":
        return (op.fn == "eq") == (op.args[0] is op.args[1])
    return True if op.fn == "is_finite" else None


def _candidates(block: Block) -> Iterator[_Skipped]:
    none = frozenset[_Side]()
    behind = dict.fromkeys(block.results, none)  # The sides through which all uses of a value go.
    served: dict[_Side, list[Op]] = collections.defaultdict(list)
    firsts: dict[_Side, Op] = {}
    read_from: dict[Value, int] = {}  # The position of each value's last reader.
    for k, op in reversed(list(enumerate(block.ops))):
        known = [behind[x] for x in op.results if x in behind]
        sides = frozenset.intersection(*known) if known and _can_move(op) else none
        for side in sides:
            served[side].append(op)
        reads = [(x, sides) for x in nodes.values_read_by(op)]
        if isinstance(op, nodes.MapOp) and op.fn == "select" and len(sides) < _DEEPEST:
            predicate = op.args[0].as_view()[0]
            reads[1:], usual = [(predicate, sides)], _usual_truth(predicate)
            for x, truth in zip(op.args[1:], (True, False), strict=True):
                side = _Side(predicate, truth)
                reads.append((x, sides if truth == usual else sides | {side}))
                firsts[side] = op
        for x, through in reads:
            behind[x] = behind.get(x, through) & through
            read_from.setdefault(x, k)
    order = {op: k for k, op in enumerate(block.ops)}
    for side, ops in served.items():
        start = order[firsts[side]]
        ops = [op for op in reversed(ops) if order[op] < start]
        results = [x for op in ops for x in op.results if read_from.get(x, -1) >= start]
        yield _Skipped(side, firsts[side], ops, results)


def _gain(skipped: _Skipped) -> int:
    made = {x for op in skipped.ops for x in op.results}
    read = {x for op in skipped.ops for x in op.operands if x.number is None} - made
    edges = [*read, *skipped.results, skipped.side.predicate]
    cells = sum(max(x.size, LONG_ROW) for x in edges)
    return sum(map(own_work, skipped.ops)) - max(_WORK_PER_CELL * cells, _LEAST_WORK * LONG_ROW)


def _chosen(block: Block, certain: set[_Side]) -> Iterator[_Skipped]:
    """From the one that gains most, those that share no operation."""
    taken: set[Op] = set()
    gains = ((_gain(x), x) for x in _candidates(block) if x.side not in certain)
    for gain, skipped in sorted(gains, key=lambda pair: -pair[0]):
        if gain > 0 and taken.isdisjoint(own := [skipped.first, *skipped.ops]):
            taken.update(own)
            yield skipped


class _Skip(Rewriter):
    def __init__(self, kernel: KernelIR, chosen: list[_Skipped]) -> None:
        super().__init__(kernel)
        self.before = {x.first: x for x in chosen}
        self.moved = {op for x in chosen for op in x.ops}

    def ops(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if op in self.before:
                self._branch(self.before[op])
            if op not in self.moved:
                super().ops([op])

    def _branch(self, skipped: _Skipped) -> None:
        b, predicate = self.b, self.env[skipped.side.predicate]
        lanes = predicate if skipped.side.truth else b.map("not", predicate)

        def compute() -> Values:
            self.plain().ops(skipped.ops)
            return self.values(skipped.results)

        is_wanted = b.reduce("or", lanes, range(len(lanes.shape)))
        found = b.branch(is_wanted, compute, lambda: [b.zeros(x) for x in skipped.results])
        self.env.update(zip(skipped.results, found, strict=True))


@compiler_pass
def skip_unchosen(kernel: KernelIR) -> KernelIR:
    # A batched `while` selects by a carry, and goes on only while some lane of that is true.
    loops = (op for op in kernel.find(nodes.LoopOp) if op.conditional)
    certain = {_Side(x, True) for op in loops for x in op.params}
    chosen = [x for block in kernel.blocks for x in _chosen(block, certain)]
    return _Skip(kernel, chosen).run() if chosen else kernel
