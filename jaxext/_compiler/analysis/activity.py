"""Find what depends differentiably on a kernel's differentiated inputs."""

from collections.abc import Iterable
from typing import Any

from jaxext._compiler.analysis.flows import Flows, joins
from jaxext._compiler.ir.nodes import PURE, Buffer, Kernel, is_inexact

_FLAT = ("stop_gradient", "floor", "ceil", "round", "bitcast")


def active_set(kernel: Kernel, inputs: Iterable[Buffer]) -> set[Any]:
    """The values and buffers that may have a derivative other than zero."""
    flows = Flows()

    def flow(sources: Iterable[Any], *targets: Any) -> None:
        flows.add(sources, *filter(is_inexact, targets))

    for op, _ in kernel.body.walk():
        if op.kind in PURE:
            flow(() if op.attrs.get("fn") in _FLAT else op.args, *op.results)
        elif op.kind == "alloc":
            flow(op.args, op.attrs["buffer"])
        elif op.kind == "load":
            flow([op.place.buffer, *op.args], *op.results)
        elif op.at and op.kind != "check":
            flow(op.args[-1:], op.at.buffer)
            flow([op.at.buffer], *op.results)
        for sources, targets in joins(op):
            flow(sources, *targets)
    return flows.reach(filter(is_inexact, inputs))
