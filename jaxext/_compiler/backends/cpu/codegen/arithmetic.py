"""The elementwise functions, with XLA's results where LLVM's are undefined."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxext._compiler.analysis.work import ON_SIGN_BIT
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, index, literal, scalar_type
from jaxext._compiler.backends.cpu.codegen.vector_math import Math, maths
from jaxext._compiler.ir.types import BOOL, F32, is_narrow

_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_INTRINSICS = {
    **{name: name for name in ("ceil", "floor", "fma", "sqrt")},
    "abs": "fabs",
    "multiply_add": "fmuladd",
    "round": "roundeven",
    "max": "maximum",
    "min": "minimum",
}
_FLOAT_COMPARISONS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}


def apply(f: Function, fn: str, args: Sequence[Reg], dtype: np.dtype, result: np.dtype) -> Reg:
    """`dtype` is that of the last argument, and `result` that of the result."""
    if fn == "select":
        return f.select(*args)
    if fn == "convert":
        return convert(f, args[0], dtype, result)
    if fn == "bitcast":
        return f.cast("bitcast", args[0], scalar_type(result))
    if fn == "xchg":
        return args[1]
    if is_narrow(dtype):
        return _in_float32(f, fn, args, dtype, result)
    return _float(f, fn, *args) if dtype.kind == "f" else _integer(f, fn, dtype, *args)


def _in_float32(
    f: Function, fn: str, args: Sequence[Reg], dtype: np.dtype, result: np.dtype
) -> Reg:
    """A function of narrow floats."""
    if fn in ON_SIGN_BIT:
        instruction, bits = ("xor", 0x8000) if fn == "neg" else ("and", 0x7FFF)
        return f.binary(instruction, args[0], index(bits, "i16"))
    wide = _float(f, fn, *(convert(f, x, dtype, F32) for x in args))
    if result == jnp.bfloat16 and f.target.has("avx512bf16") and wide.width in (16, 32, 64):
        # It flushes subnormals, as the arithmetic does. A conversion alone must keep them.
        name, like = "llvm.x86.avx512bf16.cvtneps2bf16.512", Reg("", "bfloat", 16)
        parts = (f.pick([wide], range(k, k + 16)) for k in range(0, wide.width, 16))
        return f.pick(
            [f.cast("bitcast", f.call(name, like, x), "i16") for x in parts], range(wide.width)
        )
    return wide if result == BOOL else convert(f, wide, F32, result)


def _float(f: Function, fn: str, x: Reg, *rest: Reg) -> Reg:
    def c(value: float) -> Reg:
        return literal(value, np.float32 if x.scalar == "float" else np.float64)

    if fn in _FLOAT_INSTRUCTIONS:
        return f.binary(_FLOAT_INSTRUCTIONS[fn], x, *rest)
    if fn in ("max", "min") and f.target.is_x86:
        if all(z.uniform and z.text.startswith("%") for z in (x, *rest)):
            return _extreme(f, fn, x, *rest)
    if fn in _FLOAT_INTRINSICS:
        return f.intrinsic(_FLOAT_INTRINSICS[fn], x, *rest)
    if fn in _FLOAT_COMPARISONS:
        return f.compare(f"fcmp {_FLOAT_COMPARISONS[fn]}", x, *rest)
    if fn in Math.FUNCTIONS:
        return maths(f, fn, x, *rest)
    match fn:
        case "neg":
            return f.pure(f"fneg {x}", x.scalar, x.width)
        case "rsqrt":
            return f.binary("fdiv", c(1), f.intrinsic("sqrt", x))
        case "sign":
            return f.select(f.compare("fcmp ueq", x, c(0)), x, f.intrinsic("copysign", c(1), x))
    assert fn == "is_finite", fn
    return f.compare("fcmp olt", f.intrinsic("fabs", x), c(np.inf))


def _extreme(f: Function, fn: str, x: Reg, y: Reg) -> Reg:
    """LLVM's own form for two scalars branches on a sign, which is often mispredicted.

    The two orders differ only for zeros and NaN. The bits of either give -0 and NaN, and those of
    both give +0.
    """
    test, join = ("fcmp olt", "or") if fn == "min" else ("fcmp ogt", "and")
    orders = (f.select(f.compare(test, a, b), a, b) for a, b in ((x, y), (y, x)))
    bits = (f.cast("bitcast", z, "i32" if x.scalar == "float" else "i64") for z in orders)
    found = f.cast("bitcast", f.binary(join, *bits), x.scalar)
    if fn == "min":
        return found
    return f.select(f.compare("fcmp uno", x, y), f.binary("fadd", x, y), found)


def _integer(f: Function, fn: str, dtype: np.dtype, x: Reg, *rest: Reg) -> Reg:
    signed, bits = dtype.kind == "i", int(x.scalar[1:])
    sign, y = "s" if signed else "u", rest[0] if rest else x

    def c(value: int) -> Reg:
        return index(value, x.scalar)

    match fn:
        case "add" if dtype == BOOL:
            return f.binary("or", x, y)
        case "add":
            return f.add(x, y)
        case "sub" if not (x.uniform and y.uniform) and not y.width:
            return f.add(x, f.scale(y, -1))
        case "mul" if (x.step and y.uniform and y.number) or (y.step and x.uniform and x.number):
            return f.scale(x, y.number or 0) if x.step else f.scale(y, x.number or 0)
        case "sub" | "mul" | "and" | "or" | "xor":
            return f.binary(fn, x, y)
        case "not":
            return f.binary("xor", x, c(-1))
        case "neg":
            return f.scale(x, -1)
        case "max" | "min":
            return f.intrinsic(sign + fn, x, y)
        case "abs":
            return f.intrinsic("smax", x, f.scale(x, -1)) if signed else x
        case "sign":
            return f.intrinsic(f"{sign}min", f.intrinsic("smax", x, c(-1)) if signed else x, c(1))
        case "eq" | "ne":
            return f.compare(f"icmp {fn}", x, y)
        case "lt" | "le" | "gt" | "ge":
            return f.compare(f"icmp {sign}{fn}", x, y)
        case "population_count":
            return f.intrinsic("ctpop", x)
        case "clz":
            (x,) = f.align(x)
            return f.call(f"llvm.ctlz.{x.suffix}", x, x, index(0, "i1"))
        case "div" | "rem":
            by_zero = unsafe = f.compare("icmp eq", y, c(0))
            if signed:
                is_least = f.compare("icmp eq", x, c(1 << bits - 1))
                overflow = f.binary("and", is_least, f.compare("icmp eq", y, c(-1)))
                unsafe = f.binary("or", by_zero, overflow)
            divisor = f.select(unsafe, c(1), y)
            if bits > 32 or y.number is not None or (x.uniform and y.uniform):
                safe = f.binary(sign + fn, x, divisor)
            else:  # No processor divides vectors of integers. A wider float does it exactly.
                wide = (
                    f.cast(f"{sign}itofp", z, "double" if bits > 16 else "float")
                    for z in (x, divisor)
                )
                safe = f.cast(f"fpto{sign}i", f.binary("fdiv", *wide), x.scalar)
                safe = safe if fn == "div" else f.binary("sub", x, f.binary("mul", safe, divisor))
            return f.select(by_zero, c(-1) if fn == "div" else x, safe)
    fits = f.compare("icmp ult", y, c(bits))
    shifted = f.binary(_SHIFTS[fn], x, f.select(fits, y, c(bits - 1)))
    return shifted if fn == "shift_right_arithmetic" else f.select(fits, shifted, c(0))


def convert(f: Function, x: Reg, source: np.dtype, target: np.dtype) -> Reg:
    if source == target:
        return x
    if is_narrow(source):
        if source == jnp.bfloat16:
            bits = f.binary("shl", f.cast("zext", x, "i32"), index(16, "i32"))
            # Else LLVM would compare the bits, and a subnormal would not equal zero as in XLA.
            wide = f.opaque(f.cast("bitcast", bits, "float"))
        else:
            wide = f.cast("fpext", f.cast("bitcast", x, "half"), "float")
        return convert(f, wide, F32, target)
    if is_narrow(target):
        return _narrow(f, convert(f, x, source, F32), target)
    scalar, grows = scalar_type(target), source.itemsize < target.itemsize
    if target == BOOL:
        return f.compare("fcmp une" if source.kind == "f" else "icmp ne", x, literal(0, source))
    if source.kind == "f" and target.kind == "f":
        return f.cast("fpext" if grows else "fptrunc", x, scalar)
    if target.kind == "f":
        return f.cast("sitofp" if source.kind == "i" else "uitofp", x, scalar)
    if source.kind == "f":
        return _saturate(f, x, source, target)
    widen = "sext" if source.kind == "i" else "zext"
    return f.cast(widen if grows or source == BOOL else "trunc", x, scalar)


def _narrow(f: Function, x: Reg, target: np.dtype) -> Reg:
    if target != jnp.bfloat16:
        return f.cast("bitcast", f.cast("fptrunc", x, "half"), "i16")
    bits, sixteen = f.cast("bitcast", x, "i32"), index(16, "i32")
    odd = f.binary("and", f.binary("lshr", bits, sixteen), index(1, "i32"))
    rounded = f.binary("lshr", f.add(f.add(bits, odd), index(0x7FFF, "i32")), sixteen)
    is_nan = f.compare("fcmp uno", x, x)
    return f.cast("trunc", f.select(is_nan, index(0x7FC0, "i32"), rounded), "i16")


def _saturate(f: Function, x: Reg, source: np.dtype, target: np.dtype) -> Reg:
    """A float as an integer, with NaN as 0. LLVM's own intrinsic for it does not vectorise."""
    low, high = int(np.iinfo(target).min), int(np.iinfo(target).max)
    if target.itemsize < 4:  # Its limits are exact floats, so no mask has to be narrowed.
        x = f.select(f.compare("fcmp uno", x, x), literal(0, source), x)
        for test, limit in ("fcmp olt", literal(high, source)), ("fcmp ogt", literal(low, source)):
            x = f.select(f.compare(test, x, limit), x, limit)
        return f.cast("trunc", f.cast("fptosi", x, "i32"), scalar_type(target))
    result = f.cast("fptosi" if low else "fptoui", x, scalar_type(target))
    for test, edge, limit in ("fcmp oge", high + 1, high), ("fcmp ole", low, low):
        is_beyond = f.compare(test, x, literal(float(edge), source))
        result = f.select(is_beyond, literal(limit, target), result)
    return f.select(f.compare("fcmp uno", x, x), literal(0, target), result)
