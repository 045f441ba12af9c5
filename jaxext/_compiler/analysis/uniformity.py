"""Find what may differ from one program to the next."""

from collections.abc import Container, Iterable, Sequence

from jaxext._compiler.analysis.flows import Flows, joins
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Node, Site, Value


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
    sites = (site for part in (kernel, *kernel.functions) for site in part.sites)
    flows = _flows(sites, kernel.body.params, kernel.arguments, shared)
    return [flows.reach([id_]) for id_ in kernel.body.params]


def step_flows(loop: nodes.LoopOp) -> Flows:
    """How differences between the steps of a loop spread through its body."""
    level = loop.counter.level
    sites = [Site(op, (loop,) * level + parents) for op, parents in nodes.walk(loop.body.ops)]
    called = {op.function for op, _ in sites if isinstance(op, nodes.CallOp)}
    called.update(*(function.functions for function in list(called)))
    sites += (site for function in called for site in function.sites)
    return _flows(sites, [loop.counter], {x for x in loop.touches if x.level < level})


def _flows(
    sites: Iterable[Site],
    ids: Sequence[Value],
    arguments: Container[Buffer],
    shared: Container[Buffer] = (),
) -> Flows:
    flows = Flows()
    for op, parents in sites:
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
            flows.add(ids if op.fn == "first" else (), op.result)
            continue
        flows.add(op.operands, *op.results)
        if isinstance(op, nodes.LocalOp):
            flows.add(op.args, op.buffer)
        elif isinstance(op, nodes.MemoryOp) and (buffer := op.place.buffer) not in arguments:
            flows.add([buffer], *op.results)
            if isinstance(op, nodes.WriteOp) and buffer not in shared:
                flows.add([*op.operands, *parents[buffer.level :]], buffer)
        elif isinstance(op, nodes.WriteOp):  # Each program finds what the ones before it have left.
            flows.add(ids, *op.results)
    return flows
