"""An addition that is the first write to its cells, which hold zeros, is a store."""

from collections.abc import Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import AtomicOp, Buffer, KernelIR, Op, Use, WriteOp
from jaxext._compiler.ir.rewrite import Rewriter

_MOST_WRITES = 64  # They are compared in pairs.


def _comes_first(kernel: KernelIR, use: Use, later: Sequence[Use]) -> bool:
    """Whether a write is over before the others reach any of its cells."""
    buffer = use.op.place.buffer
    around = use.parents[buffer.level :][:1]
    is_apart = not around or all(around != parents[buffer.level :][:1] for _, parents in later)
    return is_apart and ownership.is_owned(kernel, buffer) and ownership.touches_once(kernel, use)


def _sole_adds(kernel: KernelIR, buffer: Buffer) -> list[AtomicOp]:
    writes = [use for use in kernel.uses[buffer] if isinstance(use.op, WriteOp)]
    adds = [
        op for op, _ in writes if isinstance(op, AtomicOp) and op.fn == "add" and not op.results
    ]
    if not adds or buffer in kernel.inputs or len(writes) > _MOST_WRITES:
        return []
    if not all(ownership.touches_once(kernel, use) for use in writes):
        first = writes[0]
        return adds[:1] if first.op is adds[0] and _comes_first(kernel, first, writes[1:]) else []
    return [
        a
        for a in adds
        if all(a is b or ownership.apart(a.place, b.place) for b, _ in writes)
        or (a is writes[0].op and _comes_first(kernel, writes[0], writes[1:]))
    ]


class _Overwrite(Rewriter):
    def __init__(self, kernel: KernelIR, chosen: set[AtomicOp]) -> None:
        super().__init__(kernel)
        self.chosen = chosen

    def visit(self, op: Op) -> Values:
        if not (isinstance(op, AtomicOp) and op in self.chosen):
            return super().visit(op)
        # The zero is still added, as that turns `-0.0` into `0.0`.
        self.b.store(self.place(op.place), self.b.map("add", self.env[op.x], 0))
        return ()


@compiler_pass
def store_sole_adds(kernel: KernelIR) -> KernelIR:
    chosen = {op for buffer in kernel.uses for op in _sole_adds(kernel, buffer)}
    return _Overwrite(kernel, chosen).run() if chosen else kernel
