"""Keep the carries of a loop in buffers if it has many, and likewise the results of a branch.

The code that moves them is then made of plain loads and stores, which can go into small functions.
"""

import collections
import functools
from collections.abc import Iterable, Mapping

from jaxext._compiler.backends.cpu.passes.outline import is_large
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Value
from jaxext._compiler.ir.rewrite import Rewriter, replace_ops

#: Results are spilled if more than so many are small. To load a large one might take a copy.
_MOST_YIELDED, _SMALL_BYTES = 32, 2**14


def _spilled(op: nodes.ControlOp) -> list[int]:
    """The results that go through memory. The flag of a conditional loop cannot."""
    first = int(isinstance(op, nodes.LoopOp) and op.conditional)
    small = [k for k, x in enumerate(op.results) if k >= first and x.nbytes <= _SMALL_BYTES]
    return small if len(small) > _MOST_YIELDED else []


def _spill(rewriter: Rewriter, op: nodes.ControlOp) -> Values:
    b, start = rewriter.b, []
    homes = {k: b.alloc("carry", *op.results[k].type, zeroed=False) for k in _spilled(op)}
    for k, x in enumerate(rewriter.values(op.args[1:])):
        if k in homes:
            b.store(b.whole(homes[k]), x)
        else:
            start.append(x)
    kept = iter(rewriter.control(op, start, functools.partial(_block, rewriter, homes)))
    return [b.load(b.whole(homes[k])) if k in homes else next(kept) for k in range(len(op.results))]


def _block(rewriter: Rewriter, homes: Mapping[int, Buffer], block: Block, params: Values) -> Values:
    """Load each carry at its first use, and store each result as soon as it is known."""
    b, env, carries = rewriter.b, rewriter.env, block.params[1:]
    unread = {x: homes[k] for k, x in enumerate(carries) if k in homes}
    env.update(zip([x for x in block.params if x not in unread], params, strict=True))
    unwritten: dict[Value, list[int]] = collections.defaultdict(list)
    for k in homes:
        unwritten[block.results[k]].append(k)

    def read(values: Iterable[Value]) -> None:
        for x in values:
            if x in unread:
                env[x] = b.load(b.whole(unread.pop(x)))

    def write(values: Iterable[Value]) -> None:
        for x in values:
            for k in unwritten.pop(x, ()):
                read([x, *carries[k : k + 1]])  # The old value may be needed later.
                b.store(b.whole(homes[k]), env[x])

    for op in block.ops:
        read(nodes.values_read_by(op))
        rewriter.ops([op])
        write(op.results)
    write(list(unwritten))
    read(block.results)
    return [env[x] for k, x in enumerate(block.results) if k not in homes]


@compiler_pass
def spill_carries(kernel: KernelIR) -> KernelIR:
    crowded = [op for op in kernel.ops if isinstance(op, nodes.ControlOp) and _spilled(op)]
    return replace_ops(kernel, crowded, _spill) if crowded and is_large(kernel) else kernel
