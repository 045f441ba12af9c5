"""Load only the parts of an argument that are used, such as one row of a large matrix."""

import collections

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, Value
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops

#: A smaller tile is soon loaded, and its parts are picked in registers.
_LEAST = 256


def _is_window(kernel: KernelIR, x: Value) -> bool:
    if not isinstance(op := x.op, nodes.LoadOp) or op.place.mask or not op.place.is_inside:
        return False
    is_constant = op.place.buffer in kernel.inputs and op.place.buffer not in kernel.outputs
    return is_constant and not any(index.shape for index in op.place.indices)


def _load_part(rewriter: Rewriter, view: nodes.ViewOp) -> Values:
    b = rewriter.b  # The builder reads through a snapshot to the memory that it was loaded from.
    return [b.load(b.place(b.snapshot(rewriter.env[view.x]), view.access))]


@compiler_pass
def narrow_loads(kernel: KernelIR) -> KernelIR:
    views: dict[Value, list[nodes.ViewOp]] = collections.defaultdict(list)
    for op in kernel.find(nodes.ViewOp):
        if op.x.size >= _LEAST and _is_window(kernel, op.x):
            views[op.x].append(op)
    chosen = (
        parts
        for x, parts in views.items()
        if len(parts) == kernel.readers[x] and 4 * sum(op.result.size for op in parts) <= x.size
    )
    return replace_ops(kernel, (op for parts in chosen for op in parts), _load_part)
