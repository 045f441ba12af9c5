"""Follow a property of values, such as having a derivative, through a kernel."""

from collections.abc import Container, Hashable, Iterable, Iterator
from typing import NamedTuple

from jaxext import _compat
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import KernelIR, Node, Op, Value


class Flows:
    """A directed graph of operations, values and buffers."""

    def __init__(self) -> None:
        self._targets: dict[Node, list[Node]] = {}

    def add(self, sources: Iterable[Node], *targets: Node) -> None:
        for source in sources:
            self._targets.setdefault(source, []).extend(targets)

    def reach(
        self, starts: Iterable[Node], stops: Container[Node] = (), barred: Container[Hashable] = ()
    ) -> set[Node]:
        """The starts and all that they lead to. Nothing flows out of `stops`, or into `barred`."""
        reached = set(starts)
        pending = list(reached)
        while pending:
            if (node := pending.pop()) not in stops:
                for target in self._targets.get(node, ()):
                    if target not in reached and target not in barred:
                        reached.add(target)
                        pending.append(target)
        return reached

    def cycles(self, starts: Iterable[Node]) -> list[set[Node]]:
        """The largest sets of nodes that all reach each other, by Kosaraju's two searches."""
        finished: list[Node] = []
        seen: set[Node] = set()
        backwards = Flows()
        pending: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(starts))]
        while pending:
            node, rest = pending[-1]
            if (target := next((x for x in rest if x not in seen), None)) is not None:
                seen.add(target)
                backwards.add(self._targets.get(target, ()), target)
                pending.append((target, iter(self._targets.get(target, ()))))
            else:
                pending.pop()
                finished += [] if node is None else [node]
        found, placed = [], set()
        for node in reversed(finished):
            if node not in placed:
                found.append(backwards.reach([node], barred=placed))
                placed |= found[-1]
        return [cycle for cycle in found if len(cycle) > 1]


class Join(NamedTuple):
    """The values that flow into a result of a branch or a loop, and what they become: the result
    and, in a loop, the carry."""

    sources: list[Value]
    targets: list[Value]


def joins(op: Op) -> Iterator[Join]:
    if isinstance(op, nodes.IfOp):
        for k, result in enumerate(op.results):
            yield Join([op.then.results[k], op.otherwise.results[k]], [result])
    elif isinstance(op, nodes.LoopOp):
        for k, (result, param) in enumerate(zip(op.results, op.params, strict=True)):
            yield Join([op.carries[k], op.body.results[k]], [result, param])


@_compat.weakref_lru_cache
def value_flows(kernel: KernelIR, control: bool, /) -> Flows:
    """How values reach others and, with `control`, those that they decide about."""
    flows = Flows()
    add = flows.add
    for op, parents in kernel.sites:
        if isinstance(op, nodes.ControlOp):
            flags = op.params[:1] if isinstance(op, nodes.LoopOp) and op.conditional else ()
            if control:
                add([op.args[0], *flags], op)
            for sources, targets in joins(op):
                add([op, *sources], *targets)
        elif isinstance(op, nodes.LocalOp):
            add(op.args, op.buffer)
        elif isinstance(op, nodes.MemoryOp):
            buffer = op.place.buffer
            add([buffer, *op.operands], *op.results)
            if isinstance(op, nodes.WriteOp):
                add([*op.operands, *parents[buffer.level :]], buffer)
        else:
            add(op.operands, *op.results)
    return flows
