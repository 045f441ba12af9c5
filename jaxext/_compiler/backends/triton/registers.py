"""Keep a block of an output in registers while a loop works on it, as a matmul's loop over k does.

The loop then has no store and no barrier, so Triton can pipeline its loads.
"""

import dataclasses
from collections.abc import Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir.nodes import I32, Block, Buffer, Kernel, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.passes.mem2reg import promote
from jaxext.primitives.functional import poison_of


def _fixed_place(loop: Op, uses: Sequence[Op]) -> Place | None:
    """The one box that all these operations read and write in every iteration, if there is one."""
    if {op.kind for op in uses} != {"load", "store"} or any(op.attrs["hints"] for op in uses):
        return None
    place, inside = uses[0].place, loop.blocks[0].params[0].level
    forms = ownership.forms(place)
    steady = all(form and all(x.level < inside for x, _ in form.symbols) for form in forms)
    same = all(
        (op.place.access.shape, ownership.forms(op.place)) == (place.access.shape, forms)
        for op in uses
    )
    unmasked = Place(place.buffer, place.access, place.indices)
    return unmasked if steady and same and ownership.lanes_differ(unmasked) else None


class _Hold(Rewriter):
    def __init__(self, kernel: Kernel, buffer: Buffer) -> None:
        super().__init__(kernel)
        self.target = buffer
        self.held: tuple[Place, Value | None] | None = None
        self.changed = False

    def visit(self, op: Op) -> Sequence[Value]:
        if self.held and op.at and op.at.buffer is self.target:
            return self._access(op, *self.held)
        if op.kind != "loop" or self.held:
            return super().visit(op)
        uses = [o for o, _ in Block((), [op]).walk() if o.at and o.at.buffer is self.target]
        if not (old := _fixed_place(op, uses)):
            return super().visit(op)
        b, shape, coordinates = self.b, old.access.shape, []
        for form, index in zip(ownership.forms(old), old.access.spread(old.indices)):
            assert form is not None
            symbols = tuple((self.env[x], c) for x, c in form.symbols)
            form = dataclasses.replace(form, symbols=symbols)
            coordinates.append(b.from_form(form, index.dtype if index else I32, shape))
        place = b.explicit(self.target, shape, coordinates, None)
        local = b.whole(b.alloc("held", shape, self.target.dtype, zeroed=False))
        b.store(local, b.load(place, poison=False))
        self.held, self.changed = (local, b.in_range(coordinates, self.target.shape)), True
        results, self.held = super().visit(op), None
        b.store(place, b.load(local))
        return results

    def _access(self, op: Op, local: Place, valid: Value | None) -> Sequence[Value]:
        b, x, mask = self.b, self.env[op.args[0]], op.place.mask and self.env[op.place.mask]
        if op.kind == "store":
            b.store(local, b.broadcast(b.select(mask, x, b.load(local)), local.access.shape))
            return ()
        outside = poison_of(x.dtype) if op.attrs["poison"] else 0
        return [b.select(mask, b.select(valid, b.load(local), outside), x)]


def hold(kernel: Kernel) -> Kernel:
    """The whole box is written back, so no other program may touch any of it."""
    for buffer in kernel.outputs:
        if any(op.kind == "load" and parents for op, parents in kernel.uses[buffer]):
            rewriter = _Hold(kernel, buffer)
            rewritten = rewriter.run()
            if rewriter.changed and ownership.is_owned(rewritten, buffer):
                kernel = promote(rewritten)
    return kernel
