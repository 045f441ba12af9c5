"""Turn a shared buffer into a local one, or a local one into a value, for derivatives."""

import dataclasses

from jaxext._compiler.analysis import ownership
from jaxext._compiler.autodiff.replay import fits_a_tape
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values, window
from jaxext._compiler.ir.manager import compiler_pass, record
from jaxext._compiler.ir.nodes import Affine, Buffer, KernelIR, Op, Place
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import I32
from jaxext._compiler.passes.mem2reg import mem2reg
from jaxext._compiler.passes.serialize import serialize


def _box(kernel: KernelIR, buffer: Buffer) -> list[tuple[Affine, int]]:
    """The corner and the size of a box that holds all that a program touches of a buffer."""
    places, box = [op.place for op, _ in kernel.uses[buffer]], []
    for size, *affines in zip(buffer.shape, *map(ownership.affines, places), strict=True):
        corners, bounds = set(), []
        for affine, place in zip(affines, places, strict=True):
            if affine is None:
                corners.add(None)
                continue
            ids = Affine(0, tuple(t for t in affine.symbols if t[0] in kernel.body.params))
            corners.add(ids)
            bounds += (affine + ids * -1).bounds(place.access.shape)
        corner = corners.pop()
        if corners or not corner or max(bounds) - min(bounds) >= size:
            box.append((Affine(), size))
        else:
            box.append((corner + Affine(min(bounds)), max(bounds) - min(bounds) + 1))
    return box


class _Localize(Rewriter):
    def __init__(self, kernel: KernelIR, target: Buffer) -> None:
        super().__init__(kernel)
        self.target = target

    def program(self, ids: Values) -> None:
        b, box = self.b, _box(self.kernel, self.target)
        renamed = dict(zip(self.kernel.body.params, ids, strict=True))
        affines = [
            dataclasses.replace(f, symbols=tuple((renamed[x], c) for x, c in f.symbols))
            for f, _ in box
        ]
        self.corner = [b.from_affine(affine, I32) for affine in affines]
        self.copy = b.alloc(self.target.name, [n for _, n in box], self.target.dtype, zeroed=False)
        home = b.place(self.target, window(self.copy.shape), self.corner)
        b.store(b.whole(self.copy), b.load(home, poison=False))
        super().program(ids)
        b.store(home, b.load(b.whole(self.copy)))

    def place(self, old: Place, buffer: Buffer | None = None) -> Place:
        b, place = self.b, super().place(old, buffer)
        if old.buffer is not self.target:
            return place
        moved, coordinates = [], b.coordinates(place)
        for x, corner, size in zip(coordinates, self.corner, self.target.shape, strict=True):
            inner = b.map("sub", x, b.convert(corner, x.dtype))
            moved.append(b.select(b.in_range([x], [size]), inner, -1))
        return b.explicit(self.copy, place.access.shape, moved, place.mask)


def localize(kernel: KernelIR, buffer: Buffer) -> tuple[KernelIR, Buffer]:
    """Let each program work on its own copy of its part of a buffer. Returns that copy too.

    If the parts are not disjoint boxes, the grid becomes one program.
    """
    if buffer not in kernel.outputs:
        return kernel, buffer
    rewriter = _Localize(kernel, buffer)
    local = record("localize", rewriter.run())
    if ownership.is_owned(local, buffer):
        return local, rewriter.copy
    shared = ownership.shared_axes(local, buffer)
    return localize(serialize(kernel, shared), buffer)


class _AsValue(Rewriter):
    """Each access works on a copy of the buffer. A loop whose reads fit on tapes needs only one."""

    def __init__(self, kernel: KernelIR, target: Buffer) -> None:
        super().__init__(kernel)
        self.target = target

    def visit(self, op: Op) -> Values:
        if self.target not in nodes.touched_by(op):
            return super().visit(op)
        for inner, parents in nodes.walk([op]):
            is_access = isinstance(inner, nodes.MemoryOp) and inner.place.buffer is self.target
            if is_access and parents and not fits_a_tape(inner, nodes.loops_among(parents)):
                return super().visit(op)
        b, home = self.b, self.b.whole(self.buffer(self.target))
        copy = b.alloc(self.target.name, *self.target.type, zeroed=False)
        self.buffers[self.target] = copy
        b.store(b.whole(copy), b.load(home))
        results = self.plain().visit(op)
        self.buffers[self.target] = home.buffer
        if nodes.touched_by(op)[self.target]:
            b.store(home, b.load(b.whole(copy)))
        return results


@compiler_pass
def as_value(kernel: KernelIR, buffer: Buffer) -> KernelIR:
    """Turn a local buffer into a value, so that loops carry it and checkpoints hold it."""
    return mem2reg(_AsValue(kernel, buffer).run())
