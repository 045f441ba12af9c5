"""Dead-code elimination: remove what no wanted output depends on."""

from collections.abc import Iterable, Sequence

from jaxext._compiler.analysis.liveness import live_set
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Node, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter


def _unchanged(op: Op) -> set[int]:
    """The carries that each step passes on as they are."""
    if not isinstance(op, nodes.LoopOp):
        return set()
    return {k for k, x in enumerate(op.params) if x is op.body.results[k] and k >= op.conditional}


class _Eliminate(Rewriter):
    def __init__(self, kernel: KernelIR, live: set[Node]) -> None:
        super().__init__(kernel)
        self.live = live

    def ops(self, ops: Iterable[Op]) -> None:
        for op in filter(self.live.__contains__, ops):
            self.b.source = op.source
            if isinstance(op, nodes.ControlOp):
                self._control(op)
            elif isinstance(op, nodes.AtomicOp) and self.live.isdisjoint(op.results):
                self.b.accumulate(op.fn, self.place(op.place), self.env[op.x], op.reverse)
            else:
                super().ops([op])

    def _control(self, op: nodes.ControlOp) -> None:
        # A loop's result makes its carry live, and a carry may be live for the loop's own sake.
        fixed = _unchanged(op)
        kept = [k for k, x in enumerate(op.joined) if x in self.live and k not in fixed]
        for k in fixed:
            if op.joined[k] in self.live:
                self.env[op.joined[k]] = self.env[op.results[k]] = self.env[op.args[1 + k]]

        def pick(values: Values) -> tuple[Value, ...]:
            return tuple(values[k] for k in kept) if values else ()  # A branch has no carries.

        def run(block: Block, params: Values) -> Values:
            old = *block.params[:1], *pick(block.params[1:])
            return self.block(Block(old, block.ops, pick(block.results)), params)

        results = self.control(op, self.values(pick(op.args[1:])), run)
        self.env.update(zip(pick(op.results), results, strict=True))


def _is_tidy(kernel: KernelIR, live: set[Node]) -> bool:
    """Whether building a kernel again would change nothing."""
    constant = (set(kernel.inputs) - set(kernel.outputs)) & live
    if kernel.settled is None or not constant <= kernel.settled:
        return False
    if any(map(_unchanged, kernel.find(nodes.LoopOp))):
        return False
    # These operations can be built again without the results that nothing uses.
    droppable = [op.joined for op in kernel.ops if isinstance(op, nodes.ControlOp)]
    droppable += [op.results for op in kernel.find(nodes.AtomicOp)]
    return live.issuperset(kernel.ops) and all(map(live.issuperset, droppable))


def _slice(kernel: KernelIR, wanted: Sequence[Buffer], effects: bool) -> KernelIR:
    for _ in range(3):  # A round drops old values and folds, which frees more.
        live = live_set(kernel, wanted, effects)
        tidy = _is_tidy(kernel, live)
        used = (filter(live.__contains__, buffers) for buffers in (kernel.inputs, kernel.outputs))
        kernel = kernel.with_signature(*used)
        if tidy:
            break
        kernel = _Eliminate(kernel, live).run()
    return kernel


@compiler_pass
def slice_outputs(kernel: KernelIR, wanted: Iterable[Buffer], effects: bool = True) -> KernelIR:
    """The kernel that computes the `wanted` outputs, and prints and checks if `effects`.

    It keeps any other output that it reads back, and only the inputs that it uses.
    """
    return _slice(kernel, tuple(wanted), effects)


@compiler_pass
def eliminate_dead_code(kernel: KernelIR) -> KernelIR:
    """The kernel with the same inputs and outputs."""
    sliced = _slice(kernel, kernel.outputs, True)
    if sliced.body is kernel.body:
        return kernel
    return sliced.with_signature(kernel.inputs, kernel.outputs)
