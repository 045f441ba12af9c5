"""How a reduction combines its terms."""

from collections.abc import Sequence

import numpy as np

from jaxext._compiler.backends.cpu.codegen import arithmetic
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, index, literal, scalar_type
from jaxext._compiler.ir.nodes import Affine, ReduceOp, Value
from jaxext._compiler.ir.types import I32
from jaxext.primitives.functional import identity_of

#: So few terms do not repay their conversion.
_FEWEST_KEYED = 4


class Combiner:
    """Terms `enter` as values of `dtype`, are combined, and `leave`.

    On x86 a maximum of floats that keeps NaN and the sign of zero takes six instructions, which
    wait for each other. So the terms become integers in the same order, in which NaN wins.
    """

    def __init__(self, f: Function, op: ReduceOp) -> None:
        self.f, self.fn, self.own = f, op.fn, op.x.dtype
        is_extreme = op.fn in ("max", "min") and self.own in (np.float32, np.float64)
        has_instruction = f.target.is_x86 and (self.own == np.float32 or f.target.has("avx512f"))
        is_keyed = is_extreme and has_instruction and op.x.size >= _FEWEST_KEYED * op.result.size
        self.dtype = np.dtype(f"i{self.own.itemsize}") if is_keyed else self.own
        self.identity = literal(identity_of(op.fn, self.dtype), self.dtype)

    def __call__(self, a: Reg, b: Reg) -> Reg:
        return arithmetic.apply(self.f, self.fn, [a, b], self.dtype, self.dtype)

    def _flipped(self, x: Reg) -> Reg:
        """Negative numbers get the opposite order."""
        f, bits = self.f, 8 * self.dtype.itemsize
        sign = f.binary("ashr", x, index(bits - 1, x.scalar))
        return f.binary("xor", x, f.binary("and", sign, index(2 ** (bits - 1) - 1, x.scalar)))

    @property
    def _shift(self) -> Reg:
        """NaNs lie at both ends. This wraps those at the losing end round to the winning one."""
        count = 2 ** int(np.finfo(self.own).nmant) - 1
        return literal(-count if self.fn == "max" else count, self.dtype)

    def enter(self, x: Reg) -> Reg:
        if self.dtype == self.own:
            return x
        key = self._flipped(self.f.cast("bitcast", x, scalar_type(self.dtype)))
        return self.f.binary("add", key, self._shift)

    def leave(self, x: Reg) -> Reg:
        if self.dtype == self.own:
            return x
        key = self.f.binary("sub", x, self._shift)
        return self.f.cast("bitcast", self._flipped(key), scalar_type(self.own))


def searched_mask(op: ReduceOp) -> Value | None:
    """That of `min(where(mask, position, length))` along a short axis, as in `argmax`."""
    if op.fn != "min" or len(op.axes) != 1 or not (args := op.x.args_of("select")):
        return None
    (mask, position, miss), (axis,), shape = args, op.axes, op.x.shape
    is_search = position.affine == Affine(0, (), ((axis, 1),)) and miss.number == shape[axis] < 64
    return mask if is_search and op.x.dtype == I32 and mask.shape == shape else None


def first_hit(f: Function, masks: Sequence[Reg]) -> Reg:
    """The position of the first true lane in some vectors, or else the number of their lanes."""
    bits, length = index(0), 0
    with f.width(1):
        for mask in masks:
            own = f.binary("shl", f.cast("zext", f.bits(mask), "i64"), index(length))
            bits, length = f.binary("or", bits, own), length + (mask.width or 1)
        bits = f.binary("or", bits, index(1 << length))
        return f.cast("trunc", f.call("llvm.cttz.i64", bits, bits, index(1, "i1")), "i32")
