"""Elementwise functions and reductions, with XLA's results where Triton's are undefined."""

from collections.abc import Sequence

import numpy as np

from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.nodes import BOOL, F32, I32, Op, Value, is_inexact, is_narrow
from jaxext._compiler.ir.rewrite import Rewriter

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMMON = {fn: f"{{}} {sign} {{}}" for fn, sign in _OPERATORS.items()}
_COMMON |= {"neg": "-{}", "not": "~{}", "abs": "tl.abs({})", "select": "tl.where({}, {}, {})"}
_INTEGER = _COMMON | {
    "div": "{} // {}",
    "rem": "{} % {}",
    "max": "tl.maximum({}, {})",
    "min": "tl.minimum({}, {})",
    "shift_left": "{} << {}",
    "shift_right_arithmetic": "{} >> {}",
    "shift_right_logical": "{} >> {}",
    "clz": "libdevice.clz({})",
    "population_count": "libdevice.popc({})",
}
_BOOLEAN = _COMMON | {"add": "{} | {}", "max": "{} | {}", "mul": "{} & {}", "min": "{} & {}"}
_DOUBLE = _COMMON | {
    **{fn: f"tl.{fn}({{}})" for fn in "ceil cos exp floor log rsqrt sin sqrt".split()},
    **{fn: f"libdevice.{fn}({{}})" for fn in ("expm1", "log1p", "tanh")},
    "atan2": "libdevice.atan2({}, {})",
    "div": "{} / {}",
    "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    "pow": "libdevice.pow({}, {})",
    "rem": "libdevice.fmod({}, {})",
    "round": "libdevice.rint({})",
}
_SINGLE = _DOUBLE | {"div": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}


def template(fn: str, dtype: np.dtype) -> str:
    """The text of a function that `Define` leaves, with `{}` for each operand."""
    if dtype.kind in "biu":
        return (_BOOLEAN if dtype == BOOL else _INTEGER)[fn]
    return (_SINGLE if dtype == F32 else _DOUBLE)[fn]


class Define(Rewriter):
    """Compute narrow floats in f32, reduce in 32 bits or more, and guard what is undefined."""

    def visit(self, op: Op) -> Sequence[Value]:
        if op.kind not in ("map", "reduce") or op.attrs["fn"] in ("select", "bitcast"):
            return super().visit(op)
        b, fn, dtype = self.b, op.attrs["fn"], op.results[0].dtype
        args = [b.convert(x, F32) if is_narrow(x.dtype) else x for x in self.values(op.args)]
        if op.kind == "reduce":
            wide = b.convert(args[0], I32) if dtype.itemsize < 4 else args[0]
            result = b.reduce(fn, wide, op.attrs["axes"])
        elif fn == "convert":
            result = _convert(b, args[0], F32 if is_narrow(dtype) else dtype)
        else:
            result = (_float if is_inexact(args[0]) else _integer)(b, fn, *args)
        return [b.broadcast(b.convert(result, dtype), op.results[0].shape)]


def _convert(b: Builder, x: Value, dtype: np.dtype) -> Value:
    if not is_inexact(x) or dtype.kind not in "iu":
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
            return b.map("sub", b.map(fn, wide), max(32 - bits, 0) * (fn == "clz"))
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
