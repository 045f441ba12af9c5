"""Inline f32 `exp`, `log` and their kin. They vectorise, which calls of libm do not."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxext.backends.cpu.asm import Function, Reg, index, literal

_LN2_HIGH = 0.693145751953125  # Few enough bits that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH


def _c(value: float) -> Reg:
    return literal(value, np.float32)


def _polynomial(
    fn: Callable[[np.ndarray], np.ndarray], low: float, high: float, degree: int
) -> list[float]:
    fit = np.polynomial.Chebyshev.interpolate(fn, degree, (low, high))
    return fit.convert(kind=np.polynomial.Polynomial).coef.tolist()


# (exp(r) - 1 - r) / r**2, and (2 * atanh(s) - 2 * s) / s**3 as a function of s**2.
_EXP = _polynomial(lambda r: (np.expm1(r) - r) / r**2, -0.3466, 0.3467, 4)
_LOG = _polynomial(lambda z: 2 * (np.arctanh(np.sqrt(z)) / np.sqrt(z) - 1) / z, 0, 0.0295, 2)


def _horner(f: Function, x: Reg, coefficients: Sequence[float]) -> Reg:
    total = _c(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = f.intrinsic("fmuladd", total, x, _c(coefficient))
    return total


def _clamp(f: Function, x: Reg, low: float, high: float) -> Reg:
    """NaN passes through."""
    x = f.select(f.compare("fcmp ogt", _c(low), x), _c(low), x)
    return f.select(f.compare("fcmp olt", _c(high), x), _c(high), x)


def _split(f: Function, x: Reg) -> tuple[Reg, Reg]:
    """`n` and `q` with `exp(x) = 2**n * (1 + q)`. Adding 1.5 * 2**23 rounds to an integer."""
    shifted = f.intrinsic("fmuladd", x, _c(1 / math.log(2)), _c(1.5 * 2**23))
    n = f.binary("fsub", shifted, _c(1.5 * 2**23))
    r = f.intrinsic("fmuladd", n, _c(-_LN2_LOW), f.intrinsic("fmuladd", n, _c(-_LN2_HIGH), x))
    q = f.intrinsic("fmuladd", _horner(f, r, _EXP), f.binary("fmul", r, r), r)
    return f.binary("sub", f.cast("bitcast", shifted, "i32"), index(0x4B400000, "i32")), q


def _power_of_two(f: Function, n: Reg) -> Reg:
    return f.cast(
        "bitcast", f.binary("shl", f.binary("add", n, index(127, "i32")), index(23, "i32")), "float"
    )


def exp(f: Function, x: Reg) -> Reg:
    n, q = _split(f, _clamp(f, x, -104, 89))
    half = f.binary("ashr", n, index(1, "i32"))  # Two factors reach both overflow and underflow.
    first = _power_of_two(f, half)
    return f.binary(
        "fmul", f.intrinsic("fmuladd", q, first, first), _power_of_two(f, f.binary("sub", n, half))
    )


def expm1(f: Function, x: Reg) -> Reg:
    n, q = _split(f, _clamp(f, x, -20, 89))
    half = _power_of_two(f, f.binary("sub", n, index(1, "i32")))
    result = f.binary(
        "fmul", f.intrinsic("fmuladd", q, half, f.binary("fsub", half, _c(0.5))), _c(2)
    )
    return f.select(f.compare("fcmp olt", f.intrinsic("fabs", x), _c(1e-10)), x, result)


def tanh(f: Function, x: Reg) -> Reg:
    n, q = _split(f, _clamp(f, f.binary("fmul", f.intrinsic("fabs", x), _c(2)), 0, 20))
    scale = _power_of_two(f, n)
    t = f.intrinsic("fmuladd", q, scale, f.binary("fsub", scale, _c(1)))
    return f.intrinsic("copysign", f.binary("fdiv", t, f.binary("fadd", t, _c(2))), x)


def log(f: Function, x: Reg) -> Reg:
    """With `x = 2**e * m` and `m` near 1, `log(m) = 2 * atanh((m - 1) / (m + 1))`."""
    bits = f.cast("bitcast", x, "i32")
    e = f.binary("ashr", f.binary("sub", bits, index(0x3F3504F3, "i32")), index(23, "i32"))
    m = f.cast("bitcast", f.binary("sub", bits, f.binary("shl", e, index(23, "i32"))), "float")
    d = f.binary("fsub", m, _c(1))
    s = f.binary("fdiv", d, f.binary("fadd", m, _c(1)))
    z = f.binary("fmul", s, s)
    rest = f.binary("fsub", f.binary("fmul", z, _horner(f, z, _LOG)), d)  # As 2 * s = d - s * d.
    result = f.intrinsic(
        "fmuladd", f.cast("sitofp", e, "float"), _c(math.log(2)), f.intrinsic("fmuladd", s, rest, d)
    )
    result = f.select(f.compare("fcmp olt", x, _c(2.0**-126)), _c(-np.inf), result)
    result = f.select(f.compare("fcmp ueq", x, _c(np.inf)), x, result)
    return f.select(f.compare("fcmp olt", x, _c(0)), _c(np.nan), result)


def log1p(f: Function, x: Reg) -> Reg:
    """`log(u)` for `u = 1 + x`, corrected by what the sum rounded away."""
    u = f.binary("fadd", x, _c(1))
    correction = f.binary("fdiv", f.binary("fsub", x, f.binary("fsub", u, _c(1))), u)
    is_number = f.compare("fcmp ord", correction, correction)
    return f.binary("fadd", log(f, u), f.select(is_number, correction, _c(0)))


FUNCTIONS = {"exp": exp, "expm1": expm1, "log": log, "log1p": log1p, "tanh": tanh}
