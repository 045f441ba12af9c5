"""Keep a block of an output in registers while a loop works on it, as a matmul's loop over k does.

The loop then has no store and no barrier, so Triton can pipeline its loads.
"""

import dataclasses
from collections.abc import Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import I32
from jaxext._compiler.passes.mem2reg import mem2reg
from jaxext.primitives.functional import poison_of


def _fixed_place(loop: nodes.LoopOp, uses: Sequence[nodes.MemoryOp]) -> Place | None:
    """The one box that all these operations read and write in every iteration, if there is one."""
    plain = all(isinstance(op, nodes.LoadOp | nodes.StoreOp) and not op.hints for op in uses)
    if not plain or {type(op) for op in uses} != {nodes.LoadOp, nodes.StoreOp}:
        return None
    place, inside = uses[0].place, loop.counter.level
    affines = ownership.affines(place)
    steady = all(affine and all(x.level < inside for x, _ in affine.symbols) for affine in affines)
    same = all(
        (op.place.access.shape, ownership.affines(op.place)) == (place.access.shape, affines)
        for op in uses
    )
    unmasked = Place(place.buffer, place.access, place.indices)
    return unmasked if steady and same and ownership.lanes_differ(unmasked) else None


class _Hold(Rewriter):
    def __init__(self, kernel: KernelIR, buffer: Buffer) -> None:
        super().__init__(kernel)
        self.target = buffer
        self.held: tuple[Place, Value | None] | None = None
        self.changed = False

    def visit(self, op: Op) -> Sequence[Value]:
        if self.held and isinstance(op, nodes.MemoryOp) and op.place.buffer is self.target:
            return self._access(op, *self.held)
        if not isinstance(op, nodes.LoopOp) or self.held:
            return super().visit(op)
        inside = (o for o, _ in nodes.walk([op]) if isinstance(o, nodes.MemoryOp))
        uses = [o for o in inside if o.place.buffer is self.target]
        if not (old := _fixed_place(op, uses)):
            return super().visit(op)
        b, shape, coordinates = self.b, old.access.shape, []
        indices = old.access.spread(old.indices)
        for affine, index in zip(ownership.affines(old), indices, strict=True):
            assert affine is not None
            symbols = tuple((self.env[x], c) for x, c in affine.symbols)
            affine = dataclasses.replace(affine, symbols=symbols)
            coordinates.append(b.from_affine(affine, index.dtype if index else I32, shape))
        place = b.explicit(self.target, shape, coordinates, None)
        local = b.whole(b.alloc("held", shape, self.target.dtype, zeroed=False))
        b.store(local, b.load(place, poison=False))
        self.held, self.changed = (local, b.in_range(coordinates, self.target.shape)), True
        results, self.held = super().visit(op), None
        b.store(place, b.load(local))
        return results

    def _access(self, op: nodes.MemoryOp, local: Place, valid: Value | None) -> Sequence[Value]:
        b, x, mask = self.b, self.env[op.args[0]], op.place.mask and self.env[op.place.mask]
        if isinstance(op, nodes.StoreOp):
            b.store(local, b.broadcast(b.select(mask, x, b.load(local)), local.access.shape))
            return ()
        outside = poison_of(x.dtype) if op.poison else 0
        return [b.select(mask, b.select(valid, b.load(local), outside), x)]


@compiler_pass
def hold_in_registers(kernel: KernelIR) -> KernelIR:
    """The whole box is written back, so no other program may touch any of it."""
    for buffer in kernel.outputs:
        if any(isinstance(op, nodes.LoadOp) and parents for op, parents in kernel.uses[buffer]):
            rewriter = _Hold(kernel, buffer)
            rewritten = rewriter.run()
            if rewriter.changed and ownership.is_owned(rewritten, buffer):
                kernel = mem2reg(rewritten)
    return kernel
