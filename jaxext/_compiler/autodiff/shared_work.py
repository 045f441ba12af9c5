"""Find the work that all programs share, and that reverse mode repeats in each.

A back end does such work once for many programs. Its cotangents differ between them, though.
"""

from collections.abc import Container, Iterator

from jaxext._compiler.analysis.uniformity import varying_sets
from jaxext._compiler.analysis.work import own_work, program_work, turns
from jaxext._compiler.ir.nodes import KernelIR, Node, PureOp
from jaxext._compiler.ir.source import SlowPath, source_line

#: With fewer programs or less of such work in all, it is not worth a remark.
_MANY_PROGRAMS, _NOTABLE = 16, 2**22


def repeated_work(kernel: KernelIR, active: Container[Node]) -> Iterator[SlowPath]:
    """A remark, if it is much of a program's work."""
    total = program_work(kernel)
    if kernel.programs < _MANY_PROGRAMS or total * kernel.programs < _NOTABLE:
        return
    varying = set[Node]().union(*varying_sets(kernel))
    shared = {
        op: own_work(op) * count
        for op, count in turns(kernel).items()
        if isinstance(op, PureOp) and any(x in active and x not in varying for x in op.results)
    }
    if 4 * sum(shared.values()) > total:
        line = source_line(max(shared, key=shared.__getitem__).source)
        reason = "it is the same in all programs, and each goes back through it for the gradient"
        yield SlowPath("a value", line, reason, "Compute it outside the kernel, and pass it in.")
