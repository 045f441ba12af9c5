"""The second kernel of a cut, which does the arithmetic that follows the sums over the programs."""

from collections.abc import Mapping

from jaxext._compiler.cutting.batch_sums import BatchSums
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.passes.dce import slice_outputs


class _ReadTapes(Rewriter):
    def __init__(self, kernel: KernelIR, sums: BatchSums) -> None:
        super().__init__(kernel)
        self.tapes = sums.tapes

    def visit(self, op: Op) -> Values:
        if not (tape := self.tapes.get(op)):
            return super().visit(op)
        b, step = self.b, self.values(loop.counter for loop in tape.loops)
        total = b.load(b.row(self.buffer(tape.buffer), step))
        if not isinstance(op, nodes.WriteOp):
            return [total]
        b.accumulate("add", b.whole(self.buffer(op.place.buffer)), total)
        return ()


def deferred_part(kernel: KernelIR, sums: BatchSums, names: Mapping[Buffer, Buffer]) -> KernelIR:
    """The part of a gridless kernel that follows its sums, which it reads from their tapes.

    `names` has the buffer that stands for each input, each tape and each output that is wanted.
    """
    rewriter = _ReadTapes(kernel, sums)
    inputs = [*kernel.inputs, *(tape.buffer for tape in sums.tapes.values())]
    rewriter.buffers.update(names)
    rewriter.b.constant.update(names[x] for x in inputs)
    whole = rewriter.run(inputs=dict.fromkeys(names[x] for x in inputs))
    return slice_outputs(whole, [names[y] for y in kernel.outputs if y in names])
