"""Find what depends differentiably on a kernel's differentiated inputs."""

from collections.abc import Iterable
from typing import assert_never

from jaxext._compiler.analysis.flows import Flows, joins
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Node, Value
from jaxext._compiler.ir.types import is_inexact

_FLAT = ("stop_gradient", "floor", "ceil", "round", "bitcast")


def active_set(kernel: KernelIR, inputs: Iterable[Buffer]) -> set[Node]:
    """The values and buffers that may have a derivative other than zero."""
    flows = Flows()

    def flow(sources: Iterable[Node], *targets: Value | Buffer) -> None:
        flows.add(sources, *(x for x in targets if is_inexact(x.dtype)))

    for op in kernel.ops:
        if isinstance(op, nodes.PureOp):
            if not (isinstance(op, nodes.MapOp) and op.fn in _FLAT):
                flow(op.args, *op.results)
        elif isinstance(op, nodes.LocalOp):
            flow(op.args, op.buffer)
        elif isinstance(op, nodes.LoadOp):
            flow([op.place.buffer, op.other], op.result)
        elif isinstance(op, nodes.WriteOp):
            flow([op.x], op.place.buffer)
            flow([op.place.buffer], *op.results)
        elif isinstance(op, nodes.ControlOp):
            for sources, targets in joins(op):
                flow(sources, *targets)
        elif not isinstance(op, nodes.CheckOp | nodes.PrintOp | nodes.CallOp):
            assert_never(op)
    return flows.reach(buffer for buffer in inputs if is_inexact(buffer.dtype))
