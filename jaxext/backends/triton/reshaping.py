"""Rewrite the constants, views, reshapes, products and swaps that Triton has no form for."""

import math
from collections.abc import Sequence

import numpy as np

from jaxext.backends.ir.builder import window
from jaxext.backends.ir.nodes import F32, Buffer, Kernel, Op, Place, Value, is_inexact, is_narrow
from jaxext.backends.ir.rewrite import Rewriter
from jaxext.backends.triton import tiles
from jaxext.primitives.access import Access, Dim

#: A gather passes through shared memory. A larger tile goes through the workspace.
_GATHER_BYTES = 2**14
#: The most terms of a product that is written as a multiplication and a sum.
_TERMS = 2**13
#: The shortest axis that `tl.dot` takes on every GPU.
_DOT_SIDE = 16


class _Reshape(Rewriter):
    """`tables` collects the new inputs that hold constant arrays."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.tables: dict[Buffer, np.ndarray] = {}

    def visit(self, op: Op) -> Sequence[Value]:
        b, args = self.b, self.values(op.args)
        if op.kind == "cas" and op.place.access.shape:
            return [self._swap_lanes(self.place(op.place), *args)]
        if op.kind == "dot" and not _is_native(*args):
            return [self._dot(*args)]
        if op.kind == "dot" and args[0].dtype == F32:
            x, y = map(self._narrow, args)  # Products of 16-bit floats are exact in f32.
            x, y = (x, y) if x.dtype == y.dtype else args
            return [b.dot(x, y, F32, op.attrs["precision"])]
        if op.kind not in ("const", "view", "reshape") or not self._moves(op, args):
            return super().visit(op)
        (out,) = op.results
        if out.form and not out.form.symbols:
            return [b.from_form(out.form, out.dtype, out.shape)]
        if op.kind == "const":
            table = Buffer("table", *out.type)
            self.tables[table] = op.attrs["value"].array
            b.constant.add(table)
            return [b.load(b.whole(table))]
        if op.kind == "reshape":
            flat = b.alloc("reshaped", [out.size], out.dtype, zeroed=False)
            b.store(b.place(flat, _row_major(args[0].shape)), args[0])
            return [b.load(b.place(flat, _row_major(out.shape)))]
        if tiles.padded_size(args[0].shape) * out.dtype.itemsize <= _GATHER_BYTES:
            return super().visit(op)
        return [b.load(b.place(b.snapshot(args[0]), op.attrs["access"]))]

    def _moves(self, op: Op, args: Sequence[Value]) -> bool:
        """Whether an operation does more than rename or broadcast a thread's registers."""
        if op.kind == "const" or not op.results[0].size:
            return op.results[0].size > 1
        if op.kind == "view":
            return bool(tiles.gathered_dims(args[0].shape, op.attrs["access"]))
        return not tiles.reshapes_freely(args[0].shape, op.results[0].shape)

    def _narrow(self, x: Value) -> Value:
        """The 16-bit floats that a tile was widened from, or else the tile."""
        if view := x.made_by("view"):
            return self.b.view(self._narrow(view.args[0]), view.attrs["access"])
        wider = x.made_by("map", "convert")
        return wider.args[0] if wider and is_narrow(wider.args[0].dtype) else x

    def _dot(self, x: Value, y: Value) -> Value:
        b, (*batch, m, k), n = self.b, x.shape, y.shape[-1]
        if tiles.padded_size([*x.shape, n]) <= _TERMS:
            terms = b.map("mul", b.reshape(x, [*x.shape, 1]), b.reshape(y, [*batch, 1, k, n]))
            return b.reduce("add", terms, [len(batch) + 1])
        left, right, zero = b.snapshot(x), b.snapshot(y), b.const(0, np.int32)
        corner = [zero] * len(batch)

        def step(i: Value, total: Sequence[Value]) -> list[Value]:
            column = b.load(b.place(left, window([*batch, m, 1]), [*corner, zero, i]))
            row = b.load(b.place(right, window([*batch, 1, n]), [*corner, i, zero]))
            return [b.map("add", total[0], b.map("mul", column, row))]

        return b.loop(k, [b.const(0, x.dtype, [*batch, m, n])], step)[0]

    def _swap_lanes(self, place: Place, expected: Value, x: Value) -> Value:
        """`tl.atomic_cas` has no mask, so each lane becomes a scalar, which a branch can skip."""
        b, shape = self.b, place.access.shape
        old = b.alloc("old", shape, x.dtype, zeroed=False)
        operands = [expected, x, place.mask or b.const(True, bool), *b.coordinates(place)]
        saved = [b.snapshot(b.broadcast(operand, shape)) for operand in operands]

        def lane(i: Value, _: Sequence[Value]) -> Sequence[Value]:
            at = [
                b.map("rem", b.map("div", i, math.prod(shape[a + 1 :])), n)
                for a, n in enumerate(shape)
            ]
            expected, x, live, *cell = (b.load(b.row(buffer, at)) for buffer in saved)
            b.store(b.row(old, at), b.cas(b.explicit(place.buffer, (), cell, live), expected, x))
            return ()

        b.loop(place.access.size, (), lane)
        return b.load(b.whole(old))


def _is_native(x: Value, y: Value) -> bool:
    (m, k), n = tiles.padded(x.shape[-2:]), tiles.pad(y.shape[-1])
    return is_inexact(x) and k >= _DOT_SIDE and (min(m, n) >= _DOT_SIDE or m * k * n > _TERMS)


def _row_major(shape: tuple[int, ...]) -> Access:
    return Access(shape, (Dim(0, tuple(math.prod(shape[a + 1 :]) for a in range(len(shape)))),))


def reshape(kernel: Kernel) -> tuple[Kernel, dict[Buffer, np.ndarray]]:
    """The rewritten kernel, and the arrays of the inputs that it gains."""
    rewriter = _Reshape(kernel)
    kernel = rewriter.run()
    return kernel.replace(inputs=(*kernel.inputs, *rewriter.tables)), rewriter.tables
