"""Give elementwise functions and reductions XLA's results where Triton's are undefined."""

from collections.abc import Sequence

import numpy as np

from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import KernelIR, MapOp, Op, ReduceOp, Value
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.ir.types import F32, I32, is_inexact, is_narrow


class _Define(Rewriter):
    """Compute narrow floats in f32, reduce in 32 bits or more, and guard what is undefined."""

    def visit(self, op: Op) -> Sequence[Value]:
        if not isinstance(op, MapOp | ReduceOp) or op.fn in ("select", "bitcast"):
            return super().visit(op)
        b, fn, dtype = self.b, op.fn, op.result.dtype
        args = [b.convert(x, F32) if is_narrow(x.dtype) else x for x in self.values(op.args)]
        if isinstance(op, ReduceOp):
            wide = b.convert(args[0], I32) if dtype.itemsize < 4 else args[0]
            result = b.reduce(fn, wide, op.axes)
        elif fn == "convert":
            # By way of f32, a double would be rounded twice. XLA does that only for bf16.
            is_direct = not is_narrow(dtype) or (args[0].dtype, dtype) == (np.float64, np.float16)
            result = _convert(b, args[0], dtype if is_direct else F32)
        else:
            result = (_float if is_inexact(args[0].dtype) else _integer)(b, fn, *args)
        return [b.broadcast(b.convert(result, dtype), op.result.shape)]


def _convert(b: Builder, x: Value, dtype: np.dtype) -> Value:
    if not is_inexact(x.dtype) or dtype.kind not in "iu":
        return b.convert(x, dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    above = b.map("ge", x, float(high + 1))
    inside = b.map("and", b.map("gt", x, float(low)), b.map("not", above))
    result = b.select(above, high, b.convert(b.select(inside, x, 0), dtype))
    return b.select(b.map("le", x, float(low)), low, result)


def _float(b: Builder, fn: str, x: Value, *rest: Value) -> Value:
    if fn == "sign":
        return b.select(b.map("gt", x, 0), 1, b.select(b.map("lt", x, 0), -1, x))
    if fn == "is_finite":
        return b.map("lt", b.map("abs", x), np.inf)
    return b.map(fn, x, *rest)


def _integer(b: Builder, fn: str, x: Value, *rest: Value) -> Value:
    size, is_signed = x.dtype.itemsize, x.dtype.kind == "i"
    bits, signed, unsigned = 8 * size, np.dtype(f"i{size}"), np.dtype(f"u{size}")
    match fn, rest:
        case "abs", _ if not is_signed:
            return x
        case "sign", _:
            return b.map("min", b.map("max", x, -1) if is_signed else x, 1)
        case "clz" | "population_count", _:
            wide = b.convert(b.convert(x, unsigned), I32 if size < 4 else signed)
            return b.map("sub", b.map(fn, wide), max(32 - bits, 0) if fn == "clz" else 0)
        case "div" | "rem", [y]:
            unsafe = by_zero = b.map("eq", y, 0)
            if is_signed:
                overflow = b.map("and", b.map("eq", x, np.iinfo(signed).min), b.map("eq", y, -1))
                unsafe = b.map("or", by_zero, overflow)
            all_ones = b.const(~np.zeros((), x.dtype), x.dtype)
            safe = b.map(fn, x, b.select(unsafe, 1, y))
            return b.select(by_zero, all_ones if fn == "div" else x, safe)
        case "shift_left" | "shift_right_logical" | "shift_right_arithmetic", [y]:
            dtype = {"shift_left": x.dtype, "shift_right_logical": unsigned}.get(fn, signed)
            fits = b.map("lt", b.convert(y, unsigned), bits)
            result = b.map(fn, b.convert(x, dtype), b.convert(b.select(fits, y, bits - 1), dtype))
            return result if fn == "shift_right_arithmetic" else b.select(fits, result, 0)
    return b.map(fn, x, *rest)


@compiler_pass
def define_arithmetic(kernel: KernelIR) -> KernelIR:
    computes = any(isinstance(op, MapOp | ReduceOp) for op in kernel.ops)
    return _Define(kernel).run() if computes else kernel
