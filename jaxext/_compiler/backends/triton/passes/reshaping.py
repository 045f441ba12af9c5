"""Rewrite the constants, views, reshapes, products and swaps that Triton has no form for."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxext._compiler.backends.triton.passes import shapes
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import window
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import F32, is_inexact, is_narrow, row_major
from jaxext.primitives._access import Access, Dim

#: A gather passes through shared memory. A larger tile goes through the workspace.
_GATHER_BYTES = 2**14
#: The most terms of a product that is written as a multiplication and a sum.
_TERMS = 2**13
#: The shortest axis that `tl.dot` takes on every GPU.
_DOT_SIDE = 16
#: The bytes of operands that one product, and all those of a block, may have and stay whole.
_DOT_BYTES, _BLOCK_BYTES = 2**16, 3 * 2**15
#: The bytes of operands in each step of a product that does not.
_STEP_BYTES = 2**15
#: The precisions that round a product's operands to 16 bits.
_OPERANDS: dict[lax.PrecisionLike, DTypeLike] = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: jnp.bfloat16,
    lax.DotAlgorithmPreset.F16_F16_F32: np.float16,
}


class Table(Buffer):
    """A new input, which holds a constant."""

    def __init__(self, array: np.ndarray) -> None:
        super().__init__("table", array.shape, array.dtype)
        self.array = array


class _Reshape(Rewriter):
    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.tables: list[Table] = []
        self.crowded = _crowded(kernel)

    def visit(self, op: Op) -> Sequence[Value]:
        b, args = self.b, self.values(op.args)
        if isinstance(op, nodes.CasOp) and op.place.access.shape:
            return [self._swap_lanes(self.place(op.place), *args)]
        if isinstance(op, nodes.DotOp):
            return [self._dot(op, *args)]
        if not isinstance(op, nodes.ConstOp | nodes.ViewOp | nodes.ReshapeOp) or not self.moves(
            op, args
        ):
            return super().visit(op)
        (out,) = op.results
        if out.affine and not out.affine.symbols:
            return [b.from_affine(out.affine, out.dtype, out.shape)]
        if isinstance(op, nodes.ConstOp):
            self.tables.append(table := Table(op.value.array))
            b.constant.add(table)
            return [b.load(b.whole(table))]
        if isinstance(op, nodes.ReshapeOp):
            flat = b.alloc("reshaped", [out.size], out.dtype, zeroed=False)
            b.store(b.place(flat, _row_major(args[0].shape)), args[0])
            return [b.load(b.place(flat, _row_major(out.shape)))]
        if _bytes(args[0]) <= _GATHER_BYTES:
            return super().visit(op)
        return [b.load(b.place(b.snapshot(args[0]), op.access))]

    def moves(self, op: Op, args: Sequence[Value]) -> bool:
        """Whether an operation does more than rename or broadcast a thread's registers."""
        if isinstance(op, nodes.ConstOp) or not op.results[0].size:
            return op.results[0].size > 1
        if isinstance(op, nodes.ViewOp):
            return bool(shapes.gathered_dims(args[0].shape, op.access))
        return not shapes.reshapes_freely(args[0].shape, op.results[0].shape)

    def _narrow(self, x: Value) -> Value:
        """The 16-bit floats that a tile was widened from, or else the tile."""
        if isinstance(x.op, nodes.ViewOp):
            return self.b.view(self._narrow(x.op.x), x.op.access)
        return _before_widening(x)

    def _dot(self, op: nodes.DotOp, x: Value, y: Value) -> Value:
        b, (*batch, _, k), n, dtype = self.b, x.shape, y.shape[-1], x.dtype
        if not _is_native(x, y):
            if shapes.padded_size([*x.shape, n]) > _TERMS:
                return self._in_steps(x, y, 1, dtype, lambda x, y: b.map("mul", x, y))
            terms = b.map("mul", b.reshape(x, [*x.shape, 1]), b.reshape(y, [*batch, 1, k, n]))
            return b.reduce("add", terms, [len(batch) + 1])
        narrow = self._narrow(x), self._narrow(y)  # Products of 16-bit floats are exact in f32.
        if allowed := _OPERANDS.get(op.precision):
            narrow = [b.convert(z, allowed) for z in narrow]
        x, y = narrow if dtype == F32 and narrow[0].dtype == narrow[1].dtype else (x, y)
        product = functools.partial(b.dot, dtype=dtype, precision=op.precision)
        each = (_bytes(x) + _bytes(y)) // shapes.pad(k)
        step = max(shapes.pad(_STEP_BYTES // each + 1) // 2, _DOT_SIDE)
        if op in self.crowded and step < k:
            return self._in_steps(x, y, step, dtype, product)
        return product(x, y)

    def _in_steps(
        self, x: Value, y: Value, step: int, dtype: np.dtype, product: Callable[..., Value]
    ) -> Value:
        """A product as a loop over stretches of the summed axis, which come from memory."""
        b, (*batch, m, k), n = self.b, x.shape, y.shape[-1]
        left, right, zero = b.snapshot(x), b.snapshot(y), b.const(0, np.int32)

        def add(i: Value, total: Sequence[Value]) -> list[Value]:
            corner, start = [zero] * len(batch), b.map("mul", i, step)
            columns = b.place(left, window([*batch, m, step]), [*corner, zero, start])
            rows = b.place(right, window([*batch, step, n]), [*corner, start, zero])
            part = product(b.load(columns, poison=False), b.load(rows, poison=False))
            return [b.map("add", total[0], part)]

        return b.loop(-(-k // step), [b.const(0, dtype, [*batch, m, n])], add)[0]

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
    (m, k), n = shapes.padded(x.shape[-2:]), shapes.pad(y.shape[-1])
    return is_inexact(x.dtype) and k >= _DOT_SIDE and (min(m, n) >= _DOT_SIDE or m * k * n > _TERMS)


def _before_widening(x: Value) -> Value:
    before = x.args_of("convert")
    return before[0] if before and is_narrow(before[0].dtype) else x


def _origin(x: Value) -> Value:
    return _before_widening(x.op.x if isinstance(x.op, nodes.ViewOp) else x)


def _bytes(x: Value) -> int:
    return shapes.padded_size(x.shape) * x.dtype.itemsize


def _crowded(kernel: KernelIR) -> set[Op]:
    """The products whose operands may not fit in shared memory, where `tl.dot` puts them.

    Whoever sets `num_stages` has taken charge of that memory, and gets the products as written.
    """
    found: set[Op] = set()
    for block in kernel.blocks if "num_stages" not in dict(kernel.options) else ():
        dots = {op: set(map(_origin, op.args)) for op in block.ops if isinstance(op, nodes.DotOp)}
        together = sum(map(_bytes, set().union(*dots.values())))
        for op, operands in dots.items():
            if together > _BLOCK_BYTES or sum(map(_bytes, operands)) > _DOT_BYTES:
                found.add(op)
    return found


def _row_major(shape: tuple[int, ...]) -> Access:
    return Access(shape, (Dim(0, row_major(shape)),))


@compiler_pass
def lower_reshapes(kernel: KernelIR) -> KernelIR:
    """The kernel may gain inputs, each of which is a `Table`."""
    rewriter = _Reshape(kernel)
    moving = (
        op for op in kernel.ops if isinstance(op, nodes.ConstOp | nodes.ViewOp | nodes.ReshapeOp)
    )
    if not any(isinstance(op, nodes.CasOp | nodes.DotOp) for op in kernel.ops):
        if not any(rewriter.moves(op, op.args) for op in moving):
            return kernel
    kernel = rewriter.run()
    return kernel.with_signature((*kernel.inputs, *rewriter.tables), kernel.outputs)
