"""Where the threads of a program must wait for each other.

Triton spreads a tile over threads as it likes, and orders nothing between them. So two operations
on one buffer need a barrier between them, unless both read or both accumulate in the same way.
"""

from jaxext._compiler.ir.nodes import WRITES, Block, Buffer, Op


def _buffer(op: Op) -> Buffer | None:
    return op.at.buffer if op.at else op.attrs.get("buffer")


def _accumulates(op: Op) -> str | None:
    free = op.kind == "atomic" and not op.results and not op.attrs["ordered"]
    return op.attrs["fn"] if free and op.attrs["fn"] != "xchg" else None


def _synchronizes(op: Op) -> bool:
    """Whether it may take or release a lock, on behalf of all the program's threads."""
    signals = op.kind in ("atomic", "cas") or dict(op.attrs.get("hints", ())).get("volatile")
    return bool(signals and op.attrs["shared"])


def _conflict(earlier: Op, later: Op) -> bool:
    if _synchronizes(earlier) or _synchronizes(later):
        return True
    if _buffer(earlier) is not _buffer(later) or earlier.kind == later.kind == "load":
        return False
    if earlier is later and earlier.attrs.get("once"):
        return False
    return not _accumulates(earlier) or _accumulates(earlier) != _accumulates(later)


def _accesses(op: Op) -> list[Op]:
    return [inner for inner, _ in Block((), [op]).walk() if _buffer(inner)]


def place_barriers(body: Block, repeats: bool) -> set[Op]:
    """The operations that need a barrier before them. With `repeats`, the body runs in a loop."""
    marked: set[Op] = set()

    def visit(block: Block, pending: set[Op]) -> set[Op]:
        for op in block.ops:
            coming = [] if op.kind == "if" else _accesses(op)
            if op in marked or any(_conflict(a, b) for b in coming for a in pending):
                marked.add(op)
                pending = set()
            if op.kind == "if":
                pending = visit(op.blocks[0], pending) | visit(op.blocks[1], pending)
            elif op.kind == "loop":
                pending = pending | twice(op.blocks[0], pending)
            elif op.at or op.attrs.get("zeroed"):
                pending = pending | {op}
        return pending

    def twice(block: Block, pending: set[Op]) -> set[Op]:
        return visit(block, pending | visit(block, pending))

    (twice if repeats else visit)(body, set())
    return marked


def can_prefetch(loop: Op) -> bool:
    """Whether Triton may start a loop's loads early, which it does whatever the loop writes."""
    accesses = _accesses(loop)
    written = {_buffer(op) for op in accesses if op.kind in WRITES}
    return not any(_synchronizes(op) or (op.reads and _buffer(op) in written) for op in accesses)
