"""Follow a property of values, such as having a derivative, through a kernel."""

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from jaxext._compiler.ir.nodes import IfOp, LoopOp, Node, Op, Value


class Flows:
    """A directed graph of operations, values and buffers."""

    def __init__(self) -> None:
        self._targets: dict[Node, list[Node]] = {}

    def add(self, sources: Iterable[Node], *targets: Node) -> None:
        for source in sources:
            self._targets.setdefault(source, []).extend(targets)

    def reach(self, starts: Iterable[Node], stops: Container[Node] = ()) -> set[Node]:
        reached: set[Node] = set()
        pending = list(starts)
        while pending:
            if (node := pending.pop()) not in reached:
                reached.add(node)
                pending += () if node in stops else self._targets.get(node, ())
        return reached


class Join(NamedTuple):
    """The values that flow into a result of a branch or a loop, and what they become: the result
    and, in a loop, the carry."""

    sources: list[Value]
    targets: list[Value]


def joins(op: Op) -> Iterator[Join]:
    if isinstance(op, IfOp):
        for k, result in enumerate(op.results):
            yield Join([op.then.results[k], op.otherwise.results[k]], [result])
    elif isinstance(op, LoopOp):
        for k, (result, param) in enumerate(zip(op.results, op.params, strict=True)):
            yield Join([op.carries[k], op.body.results[k]], [result, param])
