"""Move a buffer nearer to the program, for the cases that reverse mode cannot take as they are."""

import dataclasses
from collections.abc import Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.autodiff.replay import fits_a_tape
from jaxext._compiler.ir.affine import Form
from jaxext._compiler.ir.builder import window
from jaxext._compiler.ir.nodes import I32, WRITES, Block, Buffer, Kernel, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter, sequence
from jaxext._compiler.passes.mem2reg import promote


def _box(kernel: Kernel, buffer: Buffer) -> list[tuple[Form, int]]:
    """The corner and the size of a box that holds all that a program touches of a buffer."""
    places, box = [op.place for op, _ in kernel.uses[buffer]], []
    for size, forms in zip(buffer.shape, zip(*map(ownership.forms, places))):
        corners, bounds = set(), []
        for form, place in zip(forms, places):
            ids = form and Form(0, tuple(t for t in form.symbols if t[0] in kernel.body.params))
            corners.add(ids)
            bounds += (form + ids * -1).bounds(place.access.shape) if form and ids else ()
        corner = corners.pop()
        if corners or not corner or max(bounds) - min(bounds) >= size:
            box.append((Form(), size))
        else:
            box.append((corner + Form(min(bounds)), max(bounds) - min(bounds) + 1))
    return box


class _Localize(Rewriter):
    def __init__(self, kernel: Kernel, target: Buffer) -> None:
        super().__init__(kernel)
        self.target = target

    def program(self, ids: Sequence[Value]) -> None:
        b, box = self.b, _box(self.kernel, self.target)
        renamed = dict(zip(self.kernel.body.params, ids))
        forms = [
            dataclasses.replace(f, symbols=tuple((renamed[x], c) for x, c in f.symbols))
            for f, _ in box
        ]
        self.corner = [b.from_form(form, I32) for form in forms]
        self.copy = b.alloc(self.target.name, [n for _, n in box], self.target.dtype, zeroed=False)
        home = b.place(self.target, window(self.copy.shape), self.corner)
        b.store(b.whole(self.copy), b.load(home, poison=False))
        super().program(ids)
        b.store(home, b.load(b.whole(self.copy)))

    def place(self, old: Place, buffer: Buffer | None = None) -> Place:
        b, place = self.b, super().place(old, buffer)
        if old.buffer is not self.target:
            return place
        moved = []
        for x, corner, size in zip(b.coordinates(place), self.corner, self.target.shape):
            inner = b.map("sub", x, b.convert(corner, x.dtype))
            moved.append(b.select(b.in_range([x], [size]), inner, -1))
        return b.explicit(self.copy, place.access.shape, moved, place.mask)


def localize(kernel: Kernel, buffer: Buffer) -> tuple[Kernel, Buffer]:
    """Let each program work on its own copy of its part of a buffer. Returns that copy too.

    If the parts are not disjoint boxes, the grid becomes one program.
    """
    if buffer not in kernel.outputs:
        return kernel, buffer
    rewriter = _Localize(kernel, buffer)
    local = rewriter.run()
    if ownership.is_owned(local, buffer):
        return local, rewriter.copy
    shared = ownership.shared_axes(local, buffer)
    return localize(sequence(kernel, sorted(shared)), buffer)


class _AsValue(Rewriter):
    """Each access works on a copy of the buffer. A loop whose reads fit on tapes needs only one."""

    def __init__(self, kernel: Kernel, target: Buffer) -> None:
        super().__init__(kernel)
        self.target = target

    def visit(self, op: Op) -> Sequence[Value]:
        uses = [(o, up) for o, up in Block((), [op]).walk() if o.at and o.at.buffer is self.target]
        loops = lambda parents: [parent for parent in parents if parent.kind == "loop"]
        if not uses or not all(fits_a_tape(o, loops(up)) for o, up in uses if o.reads and up):
            return super().visit(op)
        b, home = self.b, self.b.whole(self.buffer(self.target))
        copy = b.alloc(self.target.name, *self.target.type, zeroed=False)
        b.store(b.whole(copy), b.load(home))
        plain = Rewriter(self.kernel)
        plain.b, plain.env = b, self.env.new_child({self.target: copy})
        results = plain.visit(op)
        if any(o.kind in WRITES for o, _ in uses):
            b.store(home, b.load(b.whole(copy)))
        return results


def as_value(kernel: Kernel, buffer: Buffer) -> Kernel:
    """Turn a local buffer into a value, so that loops carry it and checkpoints hold it."""
    return promote(_AsValue(kernel, buffer).run())
