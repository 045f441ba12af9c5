"""Find what may differ from one program to the next."""

from collections.abc import Container

from jaxext._compiler.analysis.flows import Flows, joins
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Node


def pooled_tables(kernel: KernelIR) -> dict[nodes.Op, Buffer]:
    """The sums over programs of a table that each only adds to. One table can serve them all."""
    found: dict[nodes.Op, Buffer] = {}
    for op in kernel.find(nodes.PoolOp):
        load = op.x.op
        if op.fn == "add" and isinstance(load, nodes.LoadOp) and load.place.is_whole:
            buffer, (*writes, last) = load.place.buffer, kernel.uses[load.place.buffer]
            adds = (isinstance(x, nodes.AtomicOp) and x.fn == "add" for x, _ in writes)
            is_unread = last.op is load and not any(x.results for x, _ in writes)
            is_here = op.result.level == op.x.level == buffer.level and kernel.readers[op.x] == 1
            if writes and all(adds) and is_unread and is_here and buffer not in kernel.arguments:
                found[op] = buffer
    return found


def varying_sets(kernel: KernelIR, shared: Container[Buffer] = ()) -> list[set[Node]]:
    """For each grid axis, the values, local buffers, loops and branches that differ along it.

    A loop differs if its number of iterations does, and a branch if its predicate does. The
    programs may have one copy of some `pooled_tables`, which are then `shared`.
    """
    flows = Flows()
    for op, parents in (site for part in (kernel, *kernel.functions) for site in part.sites):
        if isinstance(op, nodes.CallOp):  # What differs in any call of a function does so in all.
            body = op.function.body
            for x, y in zip((*op.args, *body.results), (*body.params, *op.results), strict=True):
                flows.add([x], y)
            continue
        if isinstance(op, nodes.ControlOp):
            flag = op.params[0] if isinstance(op, nodes.LoopOp) and op.conditional else op.args[0]
            flows.add([flag], op)
            for sources, targets in joins(op):
                flows.add([op, *sources], *targets)
            continue
        if isinstance(op, nodes.PoolOp):  # It is the same in all the programs that run together.
            flows.add(kernel.body.params if op.fn == "first" else (), op.result)
            continue
        flows.add(op.operands, *op.results)
        if isinstance(op, nodes.LocalOp):
            flows.add(op.args, op.buffer)
        elif isinstance(op, nodes.MemoryOp) and (buffer := op.place.buffer) not in kernel.arguments:
            flows.add([buffer], *op.results)
            if isinstance(op, nodes.WriteOp) and buffer not in shared:
                flows.add([*op.operands, *parents[buffer.level :]], buffer)
        elif isinstance(op, nodes.WriteOp):  # Each program finds what the ones before it have left.
            flows.add(kernel.body.params, *op.results)
    return [flows.reach([id_]) for id_ in kernel.body.params]
