"""Find what a kernel's results depend on."""

import collections
from collections.abc import Container, Iterable

from jaxext._compiler.analysis.flows import joins
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Buffer, KernelIR, LoopOp, Node, Value, loops_among


def waits(kernel: KernelIR) -> list[LoopOp]:
    """The loops in which a program may wait for another, as it does for a lock."""
    found = []
    for buffer in kernel.outputs if kernel.programs > 1 else ():
        uses = kernel.uses[buffer]
        if any(isinstance(op, nodes.AtomicOp | nodes.CasOp) for op, _ in uses):
            around = [loop for op, parents in uses if op.results for loop in loops_among(parents)]
            found += [loop for loop in around if loop.conditional]
    return found


class Dependencies:
    """What it takes to compute each operation, value and buffer of a kernel."""

    def __init__(self, kernel: KernelIR) -> None:
        # A value needs its operation, and that its operands. Only the other needs are listed.
        self._needs: dict[Node, list[Node]] = collections.defaultdict(list)
        needs = self._needs
        for op, parents in kernel.sites:
            if parents:
                needs[op].append(parents[-1])
            if isinstance(op, nodes.MapOp):
                continue
            if isinstance(op, nodes.LocalOp):
                needs[op.buffer].append(op)
            elif isinstance(op, nodes.MemoryOp):
                needs[op].append(op.place.buffer)
                if isinstance(op, nodes.WriteOp):
                    needs[op.place.buffer].append(op)
            elif isinstance(op, nodes.ControlOp):
                if isinstance(op, LoopOp) and op.conditional:
                    needs[op].append(op.params[0])
                for sources, targets in joins(op):
                    for x in targets:
                        needs[x] += op, *sources, *targets[1:]

    def reach(self, starts: Iterable[Node], stops: Container[Node] = ()) -> set[Node]:
        """Some nodes and all that they need, but not what the `stops` need."""
        reached, pending, needs = set(), list(starts), self._needs
        while pending:
            if (node := pending.pop()) in reached:
                continue
            reached.add(node)
            if node in stops:
                continue
            pending += needs.get(node, ())
            if isinstance(node, Value):
                pending += [node.op] if node.op else ()
            elif not isinstance(node, Buffer):  # A loop needs only those carries that are needed.
                pending += node.operands[:1] if node.blocks else node.operands
        return reached


def live_set(kernel: KernelIR, wanted: Iterable[Node], effects: bool = True) -> set[Node]:
    """What the wanted buffers or values depend on and, with `effects`, the prints and checks."""
    roots = [*wanted, *kernel.body.results]
    if effects:
        roots += [op for op in kernel.ops if type(op) in (nodes.CheckOp, nodes.PrintOp)]
    # A lock guards its section by timing alone, so it stays for as long as anything does.
    return Dependencies(kernel).reach([*roots, *waits(kernel)]) if roots else set()
