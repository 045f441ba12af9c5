"""Work on the parts of a concatenation, so that it need not be built."""

import dataclasses
from collections.abc import Mapping

from jaxext._compiler.analysis.ownership import is_overwritten
from jaxext._compiler.analysis.parts import boxes, shifted_tiles
from jaxext._compiler.analysis.updates import final_loads, only_viewed
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter, rebuild, replace_ops
from jaxext.primitives._access import Access

#: A smaller tile stays in the first cache. Each part gets a copy of the arithmetic.
_LEAST_MAPPED, _MOST_COPIES = 2**14, 48


def _holder(view: nodes.ViewOp, stores: list[nodes.StoreOp]) -> nodes.StoreOp | None:
    """The last store that reaches the cells of a view, if it has them all."""
    spans = [dim.span(view.result.shape) for dim in view.access.dims]
    for store in reversed(stores):
        box = store.place.access
        pairs = list(zip(spans, (dim.span(box.shape) for dim in box.dims), strict=True))
        if all(low <= last and first <= high for (low, high), (first, last) in pairs):
            holds = all(first <= low and high <= last for (low, high), (first, last) in pairs)
            return store if holds else None
    return None


@compiler_pass
def forward_parts(kernel: KernelIR) -> KernelIR:
    """Only where every reader can, as the concatenation then goes."""
    loads, holders = final_loads(kernel), {}
    for x, parts in only_viewed(kernel).items():
        if x in loads and (stores := boxes(kernel, loads[x])):
            found = {op: store for op in parts if (store := _holder(op, stores))}
            holders |= found if len(found) == len(parts) else {}

    def read(rewriter: Rewriter, view: nodes.ViewOp) -> Values:
        pairs = zip(view.access.dims, holders[view].place.access.dims, strict=True)
        dims = (dataclasses.replace(dim, offset=dim.offset - box.offset) for dim, box in pairs)
        access = Access(view.access.shape, tuple(dims))
        return [rewriter.b.view(rewriter.env[holders[view].x], access)]

    return replace_ops(kernel, holders, read)


def _chain(readers: Mapping[Value, Op], x: Value) -> list[Value]:
    """The arithmetic that follows a value, each step of which alone reads the one before."""
    found: list[Value] = []
    while isinstance(op := readers.get(x), nodes.MapOp) and op.result.shape == x.shape:
        found.append(x := op.result)
    return [] if isinstance(readers.get(x), nodes.ReduceOp) else found


@compiler_pass
def map_parts(kernel: KernelIR) -> KernelIR:
    """Move a large concatenation to the end of the arithmetic on it, which is stored anyway."""
    large = {x: buffer for x, buffer in final_loads(kernel).items() if x.size >= _LEAST_MAPPED}
    if not large:
        return kernel
    readers = {x: op for op in kernel.ops for x in op.operands if kernel.readers[x] == 1}
    shifted, ends = shifted_tiles(kernel), dict[Op, list[Access]]()
    for x, buffer in large.items():
        parts, chain = [op.place.access for op in boxes(kernel, buffer)], _chain(readers, x)
        is_filled = sum(part.size for part in parts) == x.size and is_overwritten(kernel, buffer)
        is_short = 0 < len(chain) * len(parts) <= _MOST_COPIES
        if is_filled and is_short and buffer not in shifted and (end := chain[-1].op):
            ends[end] = parts

    def by_parts(rewriter: Rewriter, end: Op) -> Values:
        b, shape = rewriter.b, end.result.shape

        def part(x: Value, box: Access, depth: int) -> Value:
            op = x.op
            is_own = op is end or (x in readers and x.shape == shape and op not in ends)
            if isinstance(op, nodes.MapOp) and is_own and depth < _MOST_COPIES:
                return rebuild(b, op, [part(y, box, depth + 1) for y in op.args])[0]
            return b.view(b.broadcast(rewriter.env[x], shape), box)

        buffer = b.alloc("joined", shape, end.result.dtype, zeroed=False)
        for box in ends[end]:
            b.store(b.place(buffer, box), part(end.result, box, 0))
        return [b.load(b.whole(buffer))]

    return replace_ops(kernel, ends, by_parts)
