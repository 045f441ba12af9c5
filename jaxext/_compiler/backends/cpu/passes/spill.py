"""Keep the carries of a loop in buffers if it has many, and likewise the results of a branch.

The code that moves them is then made of plain loads and stores, which can go into small functions.
"""

import collections
from collections.abc import Iterable, Mapping

from jaxext._compiler.backends.cpu.passes.outline import is_large
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter

#: The most small values that a block yields. A large one stays, as its load might be a copy.
_MOST_YIELDED, _SMALL_BYTES = 32, 2**14


def _spilled(op: Op) -> list[int]:
    """The results that go through memory. The flag of a conditional loop cannot."""
    if not op.blocks:
        return []
    first = int(isinstance(op, nodes.LoopOp) and op.conditional)
    small = [k for k, x in enumerate(op.results) if k >= first and x.nbytes <= _SMALL_BYTES]
    return small if len(small) > _MOST_YIELDED else []


class _Spill(Rewriter):
    def visit(self, op: Op) -> Values:
        if not isinstance(op, nodes.ControlOp) or not (spilled := _spilled(op)):
            return super().visit(op)
        b, count = self.b, len(op.results)
        homes = {k: b.alloc("carry", *op.results[k].type, zeroed=False) for k in spilled}
        kept = [k for k in range(count) if k not in homes]

        def run(block: Block) -> Values:
            self._block(block, homes)
            return self.values(block.results[k] for k in kept)

        if isinstance(op, nodes.IfOp):
            predicate = self.env[op.predicate]
            found = b.branch(predicate, lambda: run(op.then), lambda: run(op.otherwise))
        else:
            params = [op.counter, *(op.params[k] for k in kept)]

            def step(i: Value, state: Values) -> Values:
                self.env.update(zip(params, [i, *state], strict=True))
                return run(op.blocks[0])

            for k, home in homes.items():
                b.store(b.whole(home), self.env[op.carries[k]])
            found = self.loop(op, self.values(op.carries[k] for k in kept), step)
        rest = iter(found)
        return [b.load(b.whole(homes[k])) if k in homes else next(rest) for k in range(count)]

    def _block(self, block: Block, homes: Mapping[int, Buffer]) -> None:
        """Load each carry at its first use, and store each result as soon as it is known."""
        b, carries = self.b, block.params[1:]
        unread = {x: homes[k] for k, x in enumerate(carries) if k in homes}
        unwritten: dict[Value, list[int]] = collections.defaultdict(list)
        for k in homes:
            unwritten[block.results[k]].append(k)

        def read(values: Iterable[Value]) -> None:
            for x in values:
                if x in unread:
                    self.env[x] = b.load(b.whole(unread.pop(x)))

        def write(values: Iterable[Value]) -> None:
            for x in values:
                for k in unwritten.pop(x, ()):
                    read([x, *carries[k : k + 1]])  # The old value may be needed later.
                    b.store(b.whole(homes[k]), self.env[x])

        for op in block.ops:
            read(op.operands)
            read(op.free_values if isinstance(op, nodes.ControlOp) else ())
            self.ops([op])
            write(op.results)
        write(list(unwritten))
        read(block.results)


@compiler_pass
def spill_carries(kernel: KernelIR) -> KernelIR:
    return _Spill(kernel).run() if any(map(_spilled, kernel.ops)) and is_large(kernel) else kernel
