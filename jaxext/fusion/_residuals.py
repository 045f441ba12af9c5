"""Say what the backward pass of a kernel or of a region saves, and what it recomputes."""

from collections.abc import Iterator

from jaxext._compiler import pipeline
from jaxext._compiler.analysis.residuals import marked
from jaxext._compiler.autodiff.saving import SAVED
from jaxext._compiler.ir.nodes import KernelIR, LoadOp, WriteOp
from jaxext._compiler.ir.source import SlowPath, source_line
from jaxext.fusion._regions import Region


def _kept_bytes(kernel: KernelIR) -> int:
    """What a program writes in one loop and reads in a later one."""
    total = 0
    for buffer, uses in kernel.uses.items():
        if buffer.name in ("tape", "stack", "slot"):
            reads = {up[buffer.level :][:1] for op, up in uses if isinstance(op, LoadOp)}
            writes = {up[buffer.level :][:1] for op, up in uses if isinstance(op, WriteOp)}
            total += buffer.nbytes if reads != writes else 0
    return total


def recomputation(kernel: KernelIR) -> str:
    kernel = pipeline.DEBUG(kernel)
    kept = f"and saves {_kept_bytes(kernel):,} bytes in each program"
    if nbytes := sum(b.nbytes for b in kernel.inputs if b.name == SAVED and kernel.uses[b]):
        return f"reads {nbytes:,} bytes that the forward pass saved, recomputes the rest, {kept}"
    return f"recomputes the forward pass, {kept}"


def unsaved_marks(kernel: KernelIR) -> Iterator[SlowPath]:
    reason = "it would take 2 GiB or more, or its loop has no bound, so a gradient recomputes it"
    for residual, fits in marked(kernel):
        if not fits and residual.x.op:
            line = source_line(residual.x.op.source)
            yield SlowPath("`checkpoint_name`", line, reason, "Mark a smaller value, or none.")


def backward(region: Region, kernel: KernelIR) -> str | None:
    """What a region keeps, if it holds a backward pass that JAX derived inside the fused code."""
    stacks = (str(region.graph.eqns[k].source_info.name_stack) for k in region.members)
    if not any("transpose(" in stack for stack in stacks):
        return None
    return f"saves what JAX saves, of which {_kept_bytes(kernel):,} bytes stay in each program"
