"""Forward mode: a tangent beside each active value, and a tangent buffer beside each buffer."""

from collections.abc import Sequence
from typing import NamedTuple, assert_never

from jaxext._compiler.analysis.activity import active_set
from jaxext._compiler.autodiff.local import Maybe, push_forward
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import record, within_limits
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter, rebuild_at
from jaxext._compiler.passes.dce import slice_outputs


class Derived(NamedTuple):
    """A derived kernel, and its (co)tangent buffer for each active buffer of the original."""

    kernel: KernelIR
    partners: dict[Buffer, Buffer]


class _Forward(Rewriter):
    def __init__(self, kernel: KernelIR, inputs: Sequence[Buffer]) -> None:
        super().__init__(kernel)
        self.active = active_set(kernel, inputs)
        self.dots: dict[Value, Value | None] = {}
        self.partners = {
            buffer: Buffer(f"d_{buffer.name}", buffer.shape, buffer.dtype)
            for buffer in kernel.inputs + kernel.outputs
            if buffer in self.active
        }

    def dot(self, x: Value) -> Value:
        return self.dots.get(x) or self.b.zeros(x)

    def visit(self, op: Op) -> Values:
        if isinstance(op, nodes.ControlOp):
            return self._control(op)
        results = super().visit(op)
        if dots := self._tangents(op):
            self.dots.update(zip(op.results, dots, strict=True))
        return results

    def _tangents(self, op: Op) -> Maybe:
        assert not isinstance(op, nodes.ControlOp)
        b = self.b
        if isinstance(op, nodes.PureOp):
            tangents = [self.dots.get(x) for x in op.args]
            return push_forward(b, op, self.values(op.args), tangents, self.active.__contains__)
        if isinstance(op, nodes.MemoryOp):
            if op.place.buffer in self.active:
                place = self.place(op.place, self.partners[op.place.buffer])
                return rebuild_at(b, op, [self.dot(x) for x in op.args], place, linear=True)
            if isinstance(op, nodes.LoadOp) and (other := self.dots.get(op.other)):
                return [b.select(self.place(op.place).mask, b.zeros(op.result), other)]
            return ()
        match op:
            case nodes.AllocOp(buffer=old) if old in self.active:
                self.partners[old] = b.alloc(f"d_{old.name}", *old.type, op.zeroed)
            case nodes.SnapshotOp(buffer=old) if old in self.active:
                self.partners[old] = b.snapshot(self.dot(op.x))
            case (
                nodes.AllocOp()
                | nodes.SnapshotOp()
                | nodes.CheckOp()
                | nodes.PrintOp()
                | nodes.CallOp()
            ):
                pass
            case _:
                assert_never(op)
        return ()

    def _control(self, op: nodes.ControlOp) -> Values:
        n = len(op.results)
        chosen = [k for k, x in enumerate(op.results) if x in self.active]

        def run(block: Block, params: Values = ()) -> Values:
            return self.block(block, params) + [self.dot(block.results[k]) for k in chosen]

        if isinstance(op, nodes.IfOp):
            predicate = self.env[op.predicate]
            results = self.b.branch(predicate, lambda: run(op.then), lambda: run(op.otherwise))
        else:

            def step(i: Value, state: Values) -> Values:
                self.dots.update(zip((op.params[k] for k in chosen), state[n:], strict=True))
                return run(op.body, [i, *state[:n]])

            start = self.values(op.carries) + [self.dot(op.carries[k]) for k in chosen]
            results = self.loop(op, start, step)
        self.dots.update(zip((op.results[k] for k in chosen), results[n:], strict=True))
        return results[:n]


def forward(kernel: KernelIR, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Derived:
    """The kernel that maps the tangents of `inputs` to those of `outputs`."""
    rewriter = _Forward(kernel, inputs)
    partners = dict(rewriter.partners)
    with within_limits(kernel.name):
        derived = rewriter.run(
            name=f"{kernel.name}_jvp",
            inputs=kernel.inputs + tuple(partners[buffer] for buffer in inputs),
            outputs=kernel.outputs + tuple(partners[b] for b in kernel.outputs if b in partners),
        )
    wanted = [partners[buffer] for buffer in outputs]
    return Derived(slice_outputs(record("forward", derived), wanted), partners)
