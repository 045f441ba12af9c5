"""Set one cell of a small tile with a select, so that the tile stays in registers.

A vector that is loaded just after one of its cells was stored has to wait for the cache.
"""

from jaxext._compiler.analysis.updates import LEAST_IN_PLACE
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, Op
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops
from jaxext._compiler.ir.types import I32
from jaxext._compiler.passes.mem2reg import mem2reg


def _is_cell_update(op: Op) -> bool:
    is_write = isinstance(op, nodes.StoreOp | nodes.AtomicOp) and not op.results
    return is_write and op.place.access.size == 1 and op.place.is_inside


def _select(rewriter: Rewriter, op: nodes.StoreOp | nodes.AtomicOp) -> Values:
    b, place = rewriter.b, rewriter.place(op.place)
    hit, old = place.mask and b.reshape(place.mask, ()), b.load(b.whole(place.buffer))
    for axis, at in enumerate(b.coordinates(place)):
        at = b.convert(b.reshape(at, ()), I32)
        hit = b.both(hit, b.map("eq", b.iota(I32, old.shape, axis), at))
    x = b.reshape(rewriter.env[op.x], ())
    new = b.select(hit, x if op.fn == "xchg" else b.map(op.fn, old, x), old)
    b.store(b.whole(place.buffer), new)
    return ()


@compiler_pass
def select_small_updates(kernel: KernelIR) -> KernelIR:
    chosen = []
    for buffer, uses in kernel.uses.items():
        if buffer not in kernel.arguments and 1 < buffer.size < LEAST_IN_PLACE and uses:
            parts = [op for op, _ in uses if not op.place.is_whole]
            is_copy = isinstance(uses[0].op, nodes.StoreOp) and uses[0].op.place.is_whole
            is_picked = any(op.place.operands for op in parts)
            if (is_copy or is_picked) and len(parts) <= 2 and all(map(_is_cell_update, parts)):
                chosen += parts
    return mem2reg(replace_ops(kernel, chosen, _select)) if chosen else kernel
