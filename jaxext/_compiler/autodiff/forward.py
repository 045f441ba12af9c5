"""Forward mode: a tangent beside each active value, and a tangent buffer beside each buffer."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxext._compiler.analysis.activity import active_set
from jaxext._compiler.autodiff.local import push_forward
from jaxext._compiler.ir.nodes import PURE, Block, Buffer, Kernel, Op, Value
from jaxext._compiler.ir.rewrite import Rewriter, rebuild
from jaxext._compiler.passes.dce import prune


class Derived(NamedTuple):
    """A derived kernel, and its (co)tangent buffer for each active buffer of the original."""

    kernel: Kernel
    partners: dict[Buffer, Buffer]


class _Forward(Rewriter):
    def __init__(self, kernel: Kernel, inputs: Sequence[Buffer]) -> None:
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

    def visit(self, op: Op) -> Sequence[Value]:
        if op.blocks:
            return self._control(op)
        results = super().visit(op)
        if op.kind in PURE:
            tangents = [self.dots.get(x) for x in op.args]
            dots = push_forward(
                self.b, op, self.values(op.args), tangents, self.active.__contains__
            )
            self.dots.update(zip(op.results, dots))
        elif op.kind == "alloc" and (buffer := op.attrs["buffer"]) in self.active:
            name = f"d_{buffer.name}"
            self.partners[buffer] = (
                self.b.snapshot(self.dot(op.args[0])) if op.args
                else self.b.alloc(name, buffer.shape, buffer.dtype, op.attrs["zeroed"])
            )  # fmt: skip
        elif op.at and op.at.buffer in self.active:
            attrs = {**op.attrs, "poison": False} if "poison" in op.attrs else op.attrs
            linear = Op(op.kind, op.args, op.results, attrs)
            place = self.place(op.at, self.partners[op.at.buffer])
            self.dots.update(
                zip(op.results, rebuild(self.b, linear, [self.dot(op.args[0])], place))
            )
        elif op.kind == "load" and (other := self.dots.get(op.args[0])):
            mask = self.place(op.place).mask
            self.dots[op.results[0]] = self.b.select(mask, self.b.zeros(op.results[0]), other)
        return results

    def _control(self, op: Op) -> Sequence[Value]:
        n = len(op.results)
        chosen = [k for k, x in enumerate(op.results) if x in self.active]

        def run(block: Block, params: Sequence[Value]) -> list[Value]:
            return self.block(block, params) + [self.dot(block.results[k]) for k in chosen]

        def step(i: Value, state: Sequence[Value]) -> list[Value]:
            self.dots.update((op.blocks[0].params[1 + k], dot) for k, dot in zip(chosen, state[n:]))
            return run(op.blocks[0], [i, *state[:n]])

        if op.kind == "if":
            then, otherwise = (lambda block=block: run(block, ()) for block in op.blocks)
            results = self.b.branch(self.env[op.args[0]], then, otherwise)
        else:
            start = self.values(op.args[1:]) + [self.dot(op.args[1 + k]) for k in chosen]
            results = self.loop(op, start, step)
        self.dots.update((op.results[k], dot) for k, dot in zip(chosen, results[n:]))
        return results[:n]


def forward(kernel: Kernel, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Derived:
    """The kernel that maps the tangents of `inputs` to those of `outputs`."""
    rewriter = _Forward(kernel, inputs)
    partners = dict(rewriter.partners)
    derived = rewriter.run(
        name=f"{kernel.name}_jvp",
        inputs=kernel.inputs + tuple(partners[buffer] for buffer in inputs),
        outputs=kernel.outputs + tuple(partners[b] for b in kernel.outputs if b in partners),
    )
    return Derived(prune(derived, [partners[buffer] for buffer in outputs]), partners)
