"""Find the grid axes along which devices can split a kernel's programs and its arrays."""

from collections.abc import Mapping

from jaxext._compiler.analysis.ownership import accumulation, dimension_in_blocks
from jaxext._compiler.ir.nodes import Buffer, KernelIR, LoadOp

#: For some grid axes: the arguments that are split along with it, each with its dimension.
Splits = Mapping[int, Mapping[Buffer, int]]


def written(kernel: KernelIR) -> list[Buffer]:
    """The outputs that programs change. The others end the same on every device."""
    uses = kernel.uses
    return [x for x in kernel.outputs if not all(isinstance(op, LoadOp) for op, _ in uses[x])]


def _merges(kernel: KernelIR, buffer: Buffer) -> bool:
    """Whether each device can fill a copy of an output, and a collective combine them."""
    fn = accumulation(kernel, buffer)
    return fn in ("add", "max", "min") and buffer.dtype.kind != "b"


def splits(kernel: KernelIR) -> Splits:
    """Each device needs all of an input that is not split, and merges an output that is not."""
    found = {}
    for axis in (axis for axis, n in enumerate(kernel.grid) if n > 1):
        dims = {
            buffer: dim
            for buffer in (*kernel.inputs, *kernel.outputs)
            if (dim := dimension_in_blocks(kernel, buffer, axis)) is not None
        }
        if dims and all(buffer in dims or _merges(kernel, buffer) for buffer in written(kernel)):
            found[axis] = dims
    return found
