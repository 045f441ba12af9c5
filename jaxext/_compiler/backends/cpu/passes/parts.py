"""Take a slice of a concatenation from the part that holds it."""

import dataclasses

from jaxext._compiler.analysis.parts import boxes
from jaxext._compiler.analysis.updates import final_loads, only_viewed
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops
from jaxext.primitives._access import Access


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
