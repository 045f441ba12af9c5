"""What Pallas's grid keeps in order beyond that of `jx.kernel`: the scratch, and the atomics."""

from collections.abc import Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import I32
from jaxext._compiler.passes.dce import eliminate_dead_code


class _FirstProgram(Rewriter):
    """The kernel where every program id from `axis` on is 0."""

    def __init__(self, kernel: KernelIR, axis: int) -> None:
        super().__init__(kernel)
        self.axis = axis

    def program(self, ids: Values) -> None:
        zeros = [self.b.const(0, I32) for _ in ids[self.axis :]]
        self.block(self.kernel.body, [*ids[: self.axis], *zeros])


def _restarts(kernel: KernelIR, scratch: Sequence[Buffer], axis: int) -> bool:
    """Whether the first program along the axes from `axis` on overwrites all the scratch."""
    rewriter = _FirstProgram(kernel, axis)
    first = rewriter.run()
    return all(ownership.is_overwritten(first, rewriter.buffer(buffer)) for buffer in scratch)


def sequential_axes(kernel: KernelIR, scratch: Sequence[Buffer]) -> set[int]:
    """The axes along which a program may see another's scratch, or the order of its atomics."""
    rank = len(kernel.grid)
    scratch = [buffer for buffer in scratch if kernel.uses[buffer]]
    outer = next((a for a in range(rank, 0, -1) if not scratch or _restarts(kernel, scratch, a)), 0)
    return set(range(outer, rank)) | ownership.ordered_axes(eliminate_dead_code(kernel))
