"""Find what a kernel's results depend on."""

from collections.abc import Iterable

from jaxext._compiler.analysis.flows import Flows, joins
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import KernelIR, LoopOp, Node, loops_among


def waits(kernel: KernelIR) -> list[LoopOp]:
    """The loops in which a program may wait for another, as it does for a lock."""
    found = []
    for buffer in kernel.outputs if kernel.programs > 1 else ():
        uses = kernel.uses[buffer]
        if any(isinstance(op, nodes.AtomicOp | nodes.CasOp) for op, _ in uses):
            around = [loop for op, parents in uses if op.results for loop in loops_among(parents)]
            found += [loop for loop in around if loop.conditional]
    return found


def dependencies(kernel: KernelIR) -> Flows:
    """From each operation, value and buffer to what it takes to compute it."""
    needs = Flows()
    for op, parents in kernel.sites:
        needs.add([op], *parents[-1:], *(op.operands[:1] if op.blocks else op.operands))
        needs.add(op.results, op)
        if isinstance(op, nodes.PureOp):
            continue
        if isinstance(op, nodes.LocalOp):
            needs.add([op.buffer], op)
        elif isinstance(op, nodes.MemoryOp):
            needs.add([op], op.place.buffer)
            if isinstance(op, nodes.WriteOp):
                needs.add([op.place.buffer], op)
        elif isinstance(op, nodes.ControlOp):
            if isinstance(op, LoopOp) and op.conditional:
                needs.add([op], op.params[0])
            for sources, targets in joins(op):
                needs.add(targets, op, *sources, *targets[1:])
    return needs


def live_set(kernel: KernelIR, wanted: Iterable[Node], effects: bool = True) -> set[Node]:
    """What the wanted buffers or values depend on and, with `effects`, the prints and checks."""
    roots = list(wanted)
    if effects:
        roots += [op for op in kernel.ops if isinstance(op, nodes.CheckOp | nodes.PrintOp)]
    # A lock guards its section by timing alone, so it stays for as long as anything does.
    return dependencies(kernel).reach([*roots, *waits(kernel)]) if roots else set()
