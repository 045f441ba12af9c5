"""Follow a property of values, such as having a derivative, through a kernel."""

from collections.abc import Iterable, Iterator
from typing import Any

from jaxext._compiler.ir.nodes import Op, Value


class Flows:
    """A directed graph of operations, values and buffers."""

    def __init__(self) -> None:
        self._targets: dict[Any, list[Any]] = {}

    def add(self, sources: Iterable[Any], *targets: Any) -> None:
        for source in sources:
            self._targets.setdefault(source, []).extend(targets)

    def reach(self, starts: Iterable[Any]) -> set[Any]:
        reached, pending = set(), list(starts)
        while pending:
            if (node := pending.pop()) not in reached:
                reached.add(node)
                pending += self._targets.get(node, ())
        return reached


def joins(op: Op) -> Iterator[tuple[list[Value], list[Value]]]:
    """For each result of a branch or a loop, the values that flow into it, and what they become:
    the result and, in a loop, the carry."""
    if op.kind == "if":
        for result, *yields in zip(op.results, *(block.results for block in op.blocks)):
            yield yields, [result]
    elif op.kind == "loop":
        (block,) = op.blocks
        for result, param, *sources in zip(
            op.results, block.params[1:], op.args[1:], block.results
        ):
            yield sources, [result, param]
