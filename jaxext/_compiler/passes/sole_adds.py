"""An addition that is the first write to its cells, which hold zeros, is a store."""

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.uniformity import pooled_tables
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import AtomicOp, Buffer, KernelIR, Use, WriteOp
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops

_MOST_WRITES = 64  # They are compared in pairs.


def _comes_first(kernel: KernelIR, use: Use, *later: Use) -> bool:
    """Whether a write is over before the others reach any of its cells."""
    buffer = use.op.place.buffer
    around = use.parents[buffer.level :][:1]
    is_apart = not around or all(around != parents[buffer.level :][:1] for _, parents in later)
    return is_apart and ownership.is_owned(kernel, buffer) and ownership.touches_once(kernel, use)


def _sole_adds(kernel: KernelIR, buffer: Buffer) -> list[AtomicOp]:
    writes = [use for use in kernel.uses[buffer] if isinstance(use.op, WriteOp)]
    atomics = (op for op, _ in writes if isinstance(op, AtomicOp))
    adds = [op for op in atomics if op.fn == "add" and not op.results]
    if not adds or buffer in kernel.inputs or len(writes) > _MOST_WRITES:
        return []
    found = adds[:1] if writes[0].op is adds[0] and _comes_first(kernel, *writes) else []
    if all(ownership.touches_once(kernel, use) for use in writes):
        for a in adds:
            if all(a is b or ownership.apart(a.place, b.place) for b, _ in writes):
                found.append(a)
    return found


def _store(rewriter: Rewriter, op: AtomicOp) -> Values:
    # The zero is still added, as that turns `-0.0` into `0.0`.
    rewriter.b.store(rewriter.place(op.place), rewriter.b.map("add", rewriter.env[op.x], 0))
    return ()


@compiler_pass
def store_sole_adds(kernel: KernelIR) -> KernelIR:
    pooled = set(pooled_tables(kernel).values())  # Other programs may come to add to these.
    adds = (op for x in kernel.uses if x not in pooled for op in _sole_adds(kernel, x))
    return replace_ops(kernel, adds, _store)
