"""Let all the programs of a cut scatter into one table, which is an output of the kernel.

A segment sum can then be cut along its terms, which need never be stored. The back end gives the
threads their own copies of the table, or their own rows.
"""

from collections.abc import Container
from typing import NamedTuple

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import BOOL, is_narrow
from jaxext._compiler.passes.dce import eliminate_dead_code


class OutputTable(NamedTuple):
    """An output that only `fn` updates. It starts as the input `start`, or else as zeros."""

    output: Buffer
    fn: str
    start: Buffer | None


class _IntoOutput(Rewriter):
    def __init__(self, kernel: KernelIR, local: Buffer, edges: Container[Op]) -> None:
        super().__init__(kernel)
        self.buffers[local], self.local, self.edges = kernel.outputs[0], local, edges

    def visit(self, op: Op) -> Values:
        if op in self.edges or (isinstance(op, nodes.AllocOp) and op.buffer is self.local):
            return list(map(self.b.zeros, op.results))
        return super().visit(op)


def _copied(store: Op) -> nodes.LoadOp | None:
    """The load of a whole buffer that a store copies to all of another."""
    if not isinstance(store, nodes.StoreOp) or not store.place.is_whole:
        return None
    load = store.x.op
    return load if isinstance(load, nodes.LoadOp) and load.place.is_whole else None


def scattering_to_output(kernel: KernelIR) -> tuple[KernelIR, OutputTable] | None:
    """A gridless kernel without the local buffer in which it builds its one output by scatters."""
    if len(kernel.outputs) != 1 or len(stores := kernel.uses[output := kernel.outputs[0]]) != 1:
        return None
    if not (last := _copied(stores[0].op)) or kernel.readers[last.result] > 1:
        return None
    local, uses = last.place.buffer, kernel.uses[last.place.buffer]
    if local in kernel.arguments or uses[-1].op is not last or any(x.parents for x in uses):
        return None
    first = _copied(uses[0].op)
    start = first.place.buffer if first and first.place.buffer in kernel.inputs else None
    scatters = [op for op, _ in uses[start is not None : -1]]
    fns = {op.fn if isinstance(op, nodes.AtomicOp) and not op.results else None for op in scatters}
    # A narrow type would round each thread's copy.
    if len(fns) != 1 or output.dtype == BOOL or is_narrow(output.dtype):
        return None
    is_cleared = any(op.buffer is local and op.zeroed for op in kernel.find(nodes.AllocOp))
    if (fn := fns.pop()) not in ("add", "max", "min") or not (start or is_cleared):
        return None
    edges = {op for op, _ in (*uses, *stores)}.difference(scatters)
    return eliminate_dead_code(_IntoOutput(kernel, local, edges).run()), OutputTable(
        output, fn, start
    )
