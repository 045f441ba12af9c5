"""Load only the parts of an argument that are used, such as one row of a large matrix, and only
when they are, such as the rows that a scan goes through."""

import itertools

from jaxext._compiler.analysis.lanes import STAGED_BYTES, run_axis
from jaxext._compiler.analysis.updates import only_viewed
from jaxext._compiler.analysis.work import vector_axis, vector_stride
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops

#: A smaller tile is soon loaded, and its parts are picked in registers.
_LEAST = 256


def _window(kernel: KernelIR, x: Value) -> Place | None:
    """Where a value lies, if it is a plain window of an input."""
    if not isinstance(op := x.op, nodes.LoadOp) or op.place.mask or not op.place.is_inside:
        return None
    is_constant = op.place.buffer in kernel.inputs and op.place.buffer not in kernel.outputs
    return op.place if is_constant and not any(index.shape for index in op.place.indices) else None


def _is_read_by_rows(kernel: KernelIR, op: nodes.SnapshotOp) -> bool:
    """Whether a large copy of a view has long rows, which are as good where they lie."""
    source, view = op.x.as_view()
    if source is op.x or op.x.nbytes <= STAGED_BYTES or not (window := _window(kernel, source)):
        return False
    if not 1 <= vector_stride(window) <= 2:  # The parts of complex numbers lie two apart.
        return False
    own, theirs = vector_axis(op.x.shape), vector_axis(source.shape)
    places = (use.op.place for use in kernel.uses[op.buffer])
    return view.dims[theirs].strides[own] == 1 and all(
        x.is_inside and run_axis(x) is not None for x in places
    )


def _load_part(rewriter: Rewriter, op: nodes.ViewOp | nodes.SnapshotOp) -> Values:
    b = rewriter.b  # The builder reads through a snapshot to the memory that it was loaded from.
    source, view = (op.result if isinstance(op, nodes.ViewOp) else op.x).as_view()
    part = b.load(b.place(b.snapshot(rewriter.env[source]), view))
    if isinstance(op, nodes.SnapshotOp):
        rewriter.buffers[op.buffer] = b.snapshot(part)
    return [part]


@compiler_pass
def narrow_loads(kernel: KernelIR) -> KernelIR:
    chosen = (
        parts
        for x, parts in only_viewed(kernel).items()
        if x.size >= max(_LEAST, 4 * sum(op.result.size for op in parts)) and _window(kernel, x)
    )
    copies = (op for op in kernel.find(nodes.SnapshotOp) if _is_read_by_rows(kernel, op))
    return replace_ops(kernel, itertools.chain(*chosen, copies), _load_part)
