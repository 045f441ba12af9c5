"""Where the threads of a program must wait for each other.

Triton spreads a tile over threads as it likes, and orders nothing between them. So two operations
on one buffer need a barrier between them, unless both read or both accumulate in the same way.
"""

from collections.abc import Iterable
from typing import NamedTuple

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, Buffer, Op


def flat(op: nodes.MemoryOp) -> nodes.FlatPlace:
    assert isinstance(op.place, nodes.FlatPlace)
    return op.place


class _Touch(NamedTuple):
    """What matters of an access for barriers.

    Attributes:
        manner: Accesses in one manner commute: `"read"`, or the function that they accumulate with.
        synchronizes: It may take or release a lock, on behalf of all the program's threads.
        only: The operation, if it never touches a cell twice and so commutes with itself.
    """

    buffer: Buffer
    manner: str | None = None
    synchronizes: bool = False
    only: Op | None = None


def _touch(op: Op) -> _Touch | None:
    if isinstance(op, nodes.AllocOp):
        return _Touch(op.buffer)
    if not isinstance(op, nodes.MemoryOp):
        return None
    place = flat(op)
    signals = isinstance(op, nodes.AtomicOp | nodes.CasOp) or bool(dict(op.hints).get("volatile"))
    manner = "read" if isinstance(op, nodes.LoadOp) else None
    if isinstance(op, nodes.AtomicOp) and not op.results and not place.ordered and op.fn != "xchg":
        manner = op.fn
    only = op if place.once and not manner else None
    return _Touch(place.buffer, manner, signals and place.shared, only)


def _conflict(earlier: _Touch, later: _Touch) -> bool:
    if earlier.synchronizes or later.synchronizes:
        return True
    if earlier.buffer is not later.buffer or (earlier.only and earlier.only is later.only):
        return False
    return not earlier.manner or earlier.manner != later.manner


def _touches(ops: Iterable[Op]) -> set[_Touch]:
    return {touch for op, _ in nodes.walk(ops) if (touch := _touch(op))}


def place_barriers(body: Block, repeats: bool) -> set[Op]:
    """The operations that need a barrier before them. With `repeats`, the body runs in a loop."""
    marked: set[Op] = set()
    at_end: dict[Block, set[_Touch]] = {}

    def visit(block: Block, pending: set[_Touch]) -> set[_Touch]:
        for op in block.ops:
            coming = set() if isinstance(op, nodes.IfOp) else _touches([op])
            if op in marked or any(_conflict(a, b) for b in coming for a in pending):
                marked.add(op)
                pending = set()
            if isinstance(op, nodes.IfOp):
                pending = visit(op.then, pending) | visit(op.otherwise, pending)
            elif isinstance(op, nodes.LoopOp):
                pending = pending | repeatedly(op.body)
            elif not isinstance(op, nodes.AllocOp) or op.zeroed:
                pending = pending | coming
        return pending

    def repeatedly(block: Block) -> set[_Touch]:
        """What is pending after a loop's body. A barrier before the loop has cleared any conflict
        with earlier operations, so the answer does not depend on them."""
        if block not in at_end:
            at_end[block] = visit(block, visit(block, set()))
        return at_end[block]

    if repeats:
        repeatedly(body)
    else:
        visit(body, set())
    return marked


def can_prefetch(loop: nodes.LoopOp) -> bool:
    """Whether Triton may start a loop's loads early, which it does whatever the loop writes."""
    accesses = [op for op, _ in nodes.walk([loop]) if isinstance(op, nodes.MemoryOp)]
    rereads = any(op.results and loop.touches[op.place.buffer] for op in accesses)
    return not rereads and not any(touch.synchronizes for touch in _touches(accesses))
