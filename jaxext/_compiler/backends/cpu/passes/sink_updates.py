"""Make updates such as `x.at[i].set(v)` as late as possible, and turn sparse sums into them.

Other reads of `x` then come first, so that the update can be made in place. The gradient of `x[i]`
is `total + zeros.at[i].set(g)`, which becomes `total.at[i].add(g)`.
"""

import collections
from collections.abc import Iterable

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.updates import LEAST_IN_PLACE, final_loads
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter

#: To clear a tile of so many cells costs more than to add to the total, however many terms it has.
_LARGE = 2**11


class _Sink(Rewriter):
    """`sunk` are the buffers that are written, and then only loaded whole, all in one block."""

    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.results: dict[Value, Buffer] = {}
        for x, buffer in final_loads(kernel).items():
            *writes, last = kernel.uses[buffer]
            is_flat = all(len(use.parents) == buffer.level for use in writes)
            if writes and is_flat and not any(use.op.results for use in writes):
                if x.size >= LEAST_IN_PLACE and last.op is x.op:
                    self.results[x] = buffer
        self.sunk = set(self.results.values())
        self.pending: dict[Buffer, list[Op]] = collections.defaultdict(list)
        self.allocs = {op.buffer: op for op in kernel.find(nodes.AllocOp)}

    def sparse_writes(self, x: Value) -> list[nodes.StoreOp | nodes.AtomicOp]:
        """The writes that put some terms into zeros to make `x`, if nothing else needs it."""
        buffer = self.results.get(x)
        if buffer is None or self.kernel.readers[x] > 1 or not self.allocs[buffer].zeroed:
            return []
        writes = [op for op, _ in self.kernel.uses[buffer][:-1]]
        found = [op for op in writes if isinstance(op, nodes.StoreOp | nodes.AtomicOp)]
        adds = all(isinstance(op, nodes.AtomicOp) and op.fn == "add" for op in writes)
        is_sole = len(writes) == 1 and isinstance(writes[0], nodes.StoreOp)
        is_sum = adds or (is_sole and ownership.lanes_differ(writes[0].place))
        # Several terms for one cell now meet the total one by one. XLA folds such a sum into the
        # scatter too, so the error is JAX's. In a narrow type, each of those steps would round.
        is_sum = is_sum and x.dtype.itemsize >= 4
        most = x.size if x.size >= _LARGE else x.size // 4
        return found if is_sum and sum(op.x.size for op in found) <= most else []

    def _waiting(self, values: Iterable[Value]) -> list[Buffer]:
        buffers = filter(None, map(self.results.get, values))
        return [buffer for buffer in buffers if buffer in self.pending]

    def _flush(self, values: Iterable[Value]) -> None:
        """Build the updates that give these values, each after those that it needs."""
        stack = self._waiting(values)
        while stack:
            ops = self.pending.get(stack[-1], [])
            if needed := self._waiting(x for op in ops for x in op.operands):
                stack += needed
            else:
                super().ops(self.pending.pop(stack.pop(), []))

    def ops(self, ops: Iterable[Op]) -> None:
        own = []
        for op in ops:
            buffer = op.buffer if isinstance(op, nodes.AllocOp) else None
            buffer = op.place.buffer if isinstance(op, nodes.MemoryOp) else buffer
            if buffer in self.sunk:
                self.pending[buffer].append(op)
                own += op.results
            elif not self._add_sparsely(op):
                self._flush(nodes.values_read_by(op))
                super().ops([op])
        self._flush(own)

    def _add_sparsely(self, op: Op) -> bool:
        if not isinstance(op, nodes.MapOp) or op.fn != "add":
            return False
        for x, total in (op.args, op.args[::-1]):
            writes = self.sparse_writes(x) if x.level == op.result.level else []
            if writes and x.shape == total.shape and self.results[x] in self.pending:
                b, self.b.source = self.b, op.source
                del self.pending[self.results[x]]
                self._flush([total, *(y for write in writes for y in write.operands)])
                buffer = b.copy("sum", self.env[total])
                for write in writes:
                    b.accumulate("add", self.place(write.place, buffer), self.env[write.x])
                self.env[op.result] = b.load(b.whole(buffer))
                return True
        return False


def _effects(kernel: KernelIR) -> list[type]:
    return [type(op) for op in kernel.ops if not isinstance(op, nodes.PureOp)]


@compiler_pass
def sink_updates(kernel: KernelIR) -> KernelIR:
    rewriter = _Sink(kernel)
    # Outside loops, a copy is made too seldom to matter.
    if not any(b.level or rewriter.sparse_writes(x) for x, b in rewriter.results.items()):
        return kernel
    result = rewriter.run()
    return kernel if _effects(result) == _effects(kernel) else result
