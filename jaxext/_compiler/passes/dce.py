"""Remove what no wanted output depends on."""

from collections.abc import Iterable, Sequence
from typing import Any

from jaxext._compiler.analysis.flows import Flows, joins
from jaxext._compiler.ir.nodes import PURE, WRITES, Block, Buffer, Kernel, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter, sweep

__all__ = ["live_set", "prune", "sweep", "waits"]


def waits(kernel: Kernel) -> list[Op]:
    """The loops in which a program may wait for another, as it does for a lock."""
    found = []
    for buffer in kernel.outputs if kernel.programs > 1 else ():
        uses = kernel.uses[buffer]
        if any(op.kind in ("atomic", "cas") for op, _ in uses):
            around = [parent for op, parents in uses if op.reads for parent in parents]
            found += [parent for parent in around if parent.attrs.get("conditional")]
    return found


def live_set(kernel: Kernel, wanted: Iterable[Buffer], effects: bool = True) -> set[Any]:
    """The operations, values and buffers that the wanted buffers and the effects depend on."""
    needs = Flows()

    def edge(node: Any, *needed: Any) -> None:
        needs.add([node], *needed)

    roots: list[Any] = list(wanted)
    for op, parents in kernel.body.walk():
        edge(op, *parents[-1:], *(op.operands[:1] if op.blocks else op.operands))
        for result in op.results:
            edge(result, op)
        if op.kind == "alloc":
            edge(op.attrs["buffer"], op)
        elif op.kind in ("print", "check"):
            roots += [op] * effects
        elif op.at:
            edge(op, op.at.buffer)
            edge(op.at.buffer, *[op] * (op.kind in WRITES))
        elif op.attrs.get("conditional"):
            edge(op, op.blocks[0].params[1])
        for sources, targets in joins(op):
            needs.add(targets, op, *sources, *targets[1:])
    # A lock guards its section by timing alone, so it stays for as long as anything does.
    return needs.reach(roots + waits(kernel)) if roots else set()


class _Prune(Rewriter):
    def __init__(self, kernel: Kernel, live: set[Any]) -> None:
        super().__init__(kernel)
        self.live = live

    def ops(self, ops: Iterable[Op]) -> None:
        super().ops([self._trim(op) for op in ops if op in self.live])

    def _trim(self, op: Op) -> Op:
        def pick(values: Sequence[Value], keys: Sequence[Value]) -> tuple[Value, ...]:
            return tuple(x for x, key in zip(values, keys) if key in self.live)

        args, results, blocks = op.args, op.results, op.blocks
        if op.kind == "atomic":
            results = pick(results, results)
        elif op.kind == "if":
            blocks = tuple(Block((), block.ops, pick(block.results, results)) for block in blocks)
            results = pick(results, results)
        elif op.kind == "loop":
            index, *params = blocks[0].params
            args, results = (args[0], *pick(args[1:], params)), pick(results, params)
            yields = pick(blocks[0].results, params)
            blocks = (Block((index, *pick(params, params)), blocks[0].ops, yields),)
        return Op(op.kind, args, results, op.attrs, op.at, blocks, op.source)


def prune(kernel: Kernel, wanted: Iterable[Buffer] | None = None, effects: bool = True) -> Kernel:
    """The kernel that computes the `wanted` outputs, and prints and checks if `effects`.

    It keeps any other output that it reads back, and only the inputs that it uses.
    """
    wanted = kernel.outputs if wanted is None else tuple(wanted)
    for _ in range(3):  # A round drops old values and folds, which frees more.
        live = live_set(kernel, wanted, effects)
        inputs, outputs = (
            tuple(b for b in group if b in live) for group in (kernel.inputs, kernel.outputs)
        )
        kernel = kernel.replace(inputs=inputs, outputs=outputs)
        if _is_tidy(kernel, live):
            break
        kernel = _Prune(kernel, live).run()
    return kernel


def _is_tidy(kernel: Kernel, live: set[Any]) -> bool:
    """Whether building a kernel again would change nothing."""
    if kernel.settled is None or set(kernel.inputs) - set(kernel.outputs) - kernel.settled:
        return False
    return all(
        op in live and (op.kind in PURE or op.kind == "cas" or live.issuperset(op.results))
        for op, _ in kernel.body.walk()
    )
