"""Find what depends differentiably on a kernel's differentiated inputs."""

from collections.abc import Iterable
from typing import Any

from jaxext.backends.ir.nodes import PURE, Buffer, Kernel, is_inexact

_FLAT = ("stop_gradient", "floor", "ceil", "round", "bitcast")


def active_set(kernel: Kernel, inputs: Iterable[Buffer]) -> set[Any]:
    """The values and buffers that may have a derivative other than zero."""
    flows: dict[Any, list[Any]] = {}

    def flow(sources: Iterable[Any], *targets: Any) -> None:
        for source in sources:
            flows.setdefault(source, []).extend(targets)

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
        elif op.kind == "if":
            for result, *yields in zip(op.results, *(block.results for block in op.blocks)):
                flow(yields, result)
        elif op.kind == "loop":
            (block,) = op.blocks
            for result, param, *sources in zip(
                op.results, block.params[1:], op.args[1:], block.results
            ):
                flow(sources, result, param)
    active, pending = set(), list(inputs)
    while pending:
        if (node := pending.pop()) not in active and is_inexact(node):
            active.add(node)
            pending += flows.get(node, ())
    return active
