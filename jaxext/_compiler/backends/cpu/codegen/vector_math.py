"""Inline `exp`, `log`, `sin` and their kin. They vectorise, which calls of libm do not.

Each reduces its argument to a small interval and evaluates a polynomial there. Lanes that a
formula does not cover, such as a huge angle, go to libm.
"""

import dataclasses
import decimal
import math
import struct
from collections.abc import Callable, Sequence

import numpy as np

from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, index, literal

_DIGITS = decimal.Context(prec=50)
_LN2 = _DIGITS.ln(2)
_HALF_PI = decimal.Decimal("1.5707963267948966192313216916397514420985846996876")


def _pieces(x: decimal.Decimal, bits: int, count: int) -> list[float]:
    """Floats that sum to `x`. All but the last are short, so products with them are exact."""
    if count == 1:
        return [float(x)]
    fraction, exponent = math.frexp(float(x))
    first = math.ldexp(round(fraction * 2**bits), exponent - bits)
    return [first, *_pieces(_DIGITS.subtract(x, decimal.Decimal(first)), bits, count - 1)]


def _economized(term: Callable[[int], float], low: float, high: float, count: int) -> list[float]:
    """So many coefficients of a power series, changed to stand in for the rest on an interval."""
    rest = np.polynomial.Polynomial([term(k) * (k >= count) for k in range(count + 12)])
    fit = np.polynomial.Chebyshev.interpolate(rest, count - 1, (low, high))
    return [term(k) + float(x) for k, x in enumerate(fit.convert(kind=np.polynomial.Polynomial))]


def _exp_series(count: int) -> list[float]:
    return _economized(lambda k: 1 / math.factorial(k + 2), -0.3467, 0.3467, count)


def _log_series(count: int) -> list[float]:
    return _economized(lambda k: 2 / (2 * k + 3), 0, 0.0295, count)


def _alternating(divisor: Callable[[int], int], largest: float, count: int) -> list[float]:
    """`1 - z / divisor(1) + z**2 / divisor(2) - ...`, for the square `z` of up to some number."""
    return [1, *_economized(lambda k: -((-1) ** k) / divisor(k + 1), 0, largest**2, count - 1)]


@dataclasses.dataclass(frozen=True)
class _Format:
    """`exp` approximates `(exp(r) - 1 - r) / r**2`. The other series are in a square: `log` is for
    `(2 * atanh(s) - 2 * s) / s**3`, and `sine` and `arctangent` are divided by their argument."""

    dtype: type
    integer: str
    mantissa: int
    bias: int
    ln2: list[float]
    exp: list[float]
    log: list[float]
    sine: list[float]
    cosine: list[float]
    arctangent: list[float]


_FORMATS = {
    "float": _Format(
        *(np.float32, "i32", 23, 127, _pieces(_LN2, 15, 2)),
        exp=_exp_series(5),
        log=_log_series(3),
        # A large angle may be reduced to a little more than an eighth of a turn.
        sine=_alternating(lambda k: math.factorial(2 * k + 1), 0.85, 4),
        cosine=_alternating(lambda k: math.factorial(2 * k), 0.85, 5),
        arctangent=_alternating(lambda k: 2 * k + 1, 0.4143, 5),
    ),
    "double": _Format(
        *(np.float64, "i64", 52, 1023, _pieces(_LN2, 32, 2)),
        exp=_exp_series(10),
        log=_log_series(8),
        sine=_alternating(lambda k: math.factorial(2 * k + 1), 0.7854, 7),
        cosine=_alternating(lambda k: math.factorial(2 * k), 0.7854, 8),
        arctangent=_alternating(lambda k: 2 * k + 1, 0.4143, 12),
    ),
}
#: Ten digits, which is enough for the powers of f32.
_FOR_POWERS = dataclasses.replace(_FORMATS["double"], exp=_exp_series(6), log=_log_series(4))
#: Two polynomials in `x**2`, whose ratio is a minimax fit of `tanh(x) / x` up to 8.7, by Lawson's
#: method. Later it is too large, so a clamp gives exactly 1.
_TANH = (
    (1, 1.3403215e-1, 3.5219386e-3, 2.1043757e-5, 1.3962077e-8),
    (1, 4.6736538e-1, 2.5977224e-2, 3.3287567e-4, 8.0238925e-7),
)


def libm(f: Function, name: str, *args: Reg) -> Reg:
    """The C library reads bits, so it is given the zeros that XLA's threads take subnormals for."""
    zero = literal(0, np.float32 if args[0].scalar == "float" else np.float64)
    tested = ((f.compare("fcmp oeq", x, zero), f.intrinsic("copysign", zero, x), x) for x in args)
    args = f.align(*(f.select(*choice) for choice in tested))
    x, name = args[0], name + "f" * (args[0].scalar == "float")
    if not x.width:
        return f.call(name, x, *args)
    slots = [f.variable(arg).slot for arg in args]

    def lane(k: Reg) -> None:
        cells = [f.element(x.scalar, slot, k) for slot in slots]
        scalars = [f.emit(f"load {x.scalar}, {cell}", x.scalar) for cell in cells]
        f.do(f"store {f.call(name, scalars[0], *scalars)}, {cells[0]}")

    f.times(x.width, lane)
    return f.emit(f"load {x.type}, {slots[0]}", x.scalar, x.width)


Operand = Reg | float


class Math:
    """The functions for one type of float. A Python number stands for a constant of that type."""

    FUNCTIONS = ("atan2", "cos", "exp", "expm1", "log", "log1p", "pow", "rem", "sin", "tanh")

    def __init__(self, f: Function, scalar: str) -> None:
        self.f, self.scalar, self.format = f, scalar, _FORMATS[scalar]

    def _regs(self, *args: Operand) -> list[Reg]:
        return [x if isinstance(x, Reg) else literal(x, self.format.dtype) for x in args]

    def _op(self, instruction: str, a: Operand, b: Operand) -> Reg:
        return self.f.binary(instruction, *self._regs(a, b))

    def _bits_op(self, instruction: str, a: Reg, b: Reg | int) -> Reg:
        return self.f.binary(instruction, a, b if isinstance(b, Reg) else index(b, a.scalar))

    def _is(self, comparison: str, a: Operand, b: Operand) -> Reg:
        return self.f.compare(f"fcmp {comparison}", *self._regs(a, b))

    def _where(self, predicate: Reg, a: Operand, b: Operand) -> Reg:
        return self.f.select(predicate, *self._regs(a, b))

    def _fma(self, a: Operand, b: Operand, c: Operand) -> Reg:
        return self.f.intrinsic("fmuladd", *self._regs(a, b, c))

    def _horner(self, x: Reg, coefficients: Sequence[float]) -> Reg:
        if x.uniform and len(coefficients) > 3:  # A scalar has idle units, and waits for latency.
            square = self._op("fmul", x, x)
            even, odd = (self._horner(square, coefficients[k::2]) for k in range(2))
            return self._fma(odd, x, even)
        (total,) = self._regs(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = self._fma(total, x, coefficient)
        return total

    def _clamp(self, x: Reg, low: float, high: float) -> Reg:
        """NaN passes through."""
        x = self._where(self._is("ogt", low, x), low, x)
        return self._where(self._is("olt", high, x), high, x)

    def _or_else(self, covered: Reg, result: Reg, slowly: Callable[[], Reg]) -> Reg:
        f = self.f
        variable = f.variable(result)

        def mend() -> None:
            variable.set(f.select(covered, result, slowly()))

        f.branch(f.every(covered), lambda: None, mend, likely=True)
        return variable.get()

    def _or_libm(self, covered: Reg, result: Reg, name: str, *args: Reg) -> Reg:
        return self._or_else(covered, result, lambda: libm(self.f, name, *args))

    def _reduce(
        self, x: Reg, period: Sequence[float], fma: str = "fmuladd", offset: int = 0
    ) -> tuple[Reg, Reg]:
        """The integer `n + offset` and the rest `x - n * sum(period)`. Adding `magic` rounds."""
        magic = 1.5 * 2**self.format.mantissa
        shifted = self._fma(x, 1 / sum(period), magic + offset)
        n = self._op("fsub", shifted, magic + offset)
        for piece in period:
            x = self.f.intrinsic(fma, *self._regs(n, -piece, x))
        bits = [self.f.cast("bitcast", y, self.format.integer) for y in self._regs(shifted, magic)]
        return self._bits_op("sub", *bits), x

    def _split(self, x: Reg, offset: int) -> tuple[Reg, Reg]:
        """`n + offset` and `q` with `exp(x) = 2**n * (1 + q)`."""
        n, r = self._reduce(x, self.format.ln2, offset=offset)
        return n, self._fma(self._horner(r, self.format.exp), self._op("fmul", r, r), r)

    def _power_of_two(self, biased: Reg) -> Reg:
        bits = self._bits_op("shl", biased, self.format.mantissa)
        return self.f.cast("bitcast", bits, self.scalar)

    @property
    def _overflow(self) -> float:
        return (self.format.bias + 1.4) * math.log(2)

    def exp(self, x: Reg) -> Reg:
        x = self._clamp(x, -1.2 * self._overflow, self._overflow)
        n, q = self._split(x, 2 * self.format.bias)
        half = self._bits_op("lshr", n, 1)  # Two factors reach both overflow and underflow.
        first, second = self._power_of_two(half), self._power_of_two(self._bits_op("sub", n, half))
        return self._op("fmul", self._fma(q, first, first), second)

    def expm1(self, x: Reg) -> Reg:
        n, q = self._split(self._clamp(x, -40, self._overflow), self.format.bias - 1)
        half = self._power_of_two(n)
        result = self._op("fmul", self._fma(q, half, self._op("fsub", half, 0.5)), 2)
        return self._where(self._is("olt", self.f.intrinsic("fabs", x), 1e-20), x, result)

    def tanh(self, x: Reg) -> Reg:
        if self.scalar == "float":
            x = self._clamp(x, -11, 11)
            above, below = (self._horner(self._op("fmul", x, x), series) for series in _TANH)
            return self._clamp(self._op("fdiv", self._op("fmul", x, above), below), -1, 1)
        twice = self._op("fmul", self.f.intrinsic("fabs", x), 2)
        n, q = self._split(self._clamp(twice, 0, 40), self.format.bias)
        scale = self._power_of_two(n)
        t = self._fma(q, scale, self._op("fsub", scale, 1))
        return self.f.intrinsic("copysign", self._op("fdiv", t, self._op("fadd", t, 2)), x)

    def _exponent_and_rest(self, x: Reg) -> tuple[Reg, Reg]:
        """`e` and `m` with `x = 2**e * m`, and `m` near 1."""
        f, form = self.f, self.format
        bits, root = (f.cast("bitcast", y, form.integer) for y in self._regs(x, math.sqrt(0.5)))
        e = self._bits_op("ashr", self._bits_op("sub", bits, root), form.mantissa)
        m = self._bits_op("sub", bits, self._bits_op("shl", e, form.mantissa))
        return f.cast("sitofp", f.resize(e, "i32"), self.scalar), f.cast("bitcast", m, self.scalar)

    def log(self, x: Reg) -> Reg:
        """`log(m) = 2 * atanh((m - 1) / (m + 1))`."""
        form, (exponent, m) = self.format, self._exponent_and_rest(x)
        d = self._op("fsub", m, 1)
        s = self._op("fdiv", d, self._op("fadd", m, 1))
        z = self._op("fmul", s, s)
        rest = self._op("fsub", self._op("fmul", z, self._horner(z, form.log)), d)
        result = self._fma(exponent, math.log(2), self._fma(s, rest, d))  # As 2 * s = d - s * d.
        result = self._where(self._is("olt", x, 2.0 ** (1 - form.bias)), -np.inf, result)
        result = self._where(self._is("ueq", x, np.inf), x, result)
        return self._where(self._is("olt", x, 0), np.nan, result)

    def log1p(self, x: Reg) -> Reg:
        """`log(u)` for `u = 1 + x`, corrected by what the sum rounded away."""
        u = self._op("fadd", x, 1)
        lost = self._op("fdiv", self._op("fsub", x, self._op("fsub", u, 1)), u)
        result = self._op("fadd", self.log(u), self._where(self._is("ord", lost, lost), lost, 0))
        return self._where(self._is("oeq", x, 0), x, result)

    def _wave(self, name: str, x: Reg) -> Reg:
        """The angle is reduced to a quarter turn. Without exact products, that takes f64.

        With them, f64 reaches much further, and so also takes the large angles of f32.
        """
        f = self.f
        if has_fma := f.target.has_fma:
            n, r = self._reduce(x, _pieces(_HALF_PI, self.format.mantissa + 1, 3), "fma")
        else:
            period = _pieces(_HALF_PI, 32, 3 if self.scalar == "double" else 2)
            n, r = Math(f, "double")._reduce(f.cast("fpext", x, "double"), period)
        n = self._bits_op("add", f.resize(n, "i32"), int(name == "cos"))
        r = f.cast("fptrunc", r, self.scalar)
        z = self._op("fmul", r, r)
        sine = self._op("fmul", r, self._horner(z, self.format.sine))
        odd, flipped = (f.cast("trunc", self._bits_op("lshr", n, k), "i1") for k in (0, 1))
        result = f.select(odd, self._horner(z, self.format.cosine), sine)
        result = f.select(flipped, f.pure(f"fneg {result}", result.scalar, result.width), result)
        result = self._where(self._is("oeq", x, 0), x if name == "sin" else 1, result)
        largest = 2**40 if has_fma and self.scalar == "double" else 2**20
        covered = self._is("ult", f.intrinsic("fabs", x), largest)
        if not has_fma or self.scalar == "double" or not x.width:
            return self._or_libm(covered, result, name, x)

        def in_f64() -> Reg:
            return f.cast("fptrunc", _shared(f, name, f.cast("fpext", x, "double")), "float")

        return self._or_else(covered, result, in_f64)

    def sin(self, x: Reg) -> Reg:
        return self._wave("sin", x)

    def cos(self, x: Reg) -> Reg:
        return self._wave("cos", x)

    def atan2(self, y: Reg, x: Reg) -> Reg:
        """By symmetry the angle is at most an eighth of a turn from an axis or a diagonal."""
        f = self.f
        a, b = f.intrinsic("fabs", y), f.intrinsic("fabs", x)
        steep = self._is("ogt", a, b)
        low, high = f.select(steep, b, a), f.select(steep, a, b)
        diagonal = self._is("ogt", self._op("fmul", low, 1 / math.tan(math.pi / 8)), high)
        rise = f.select(diagonal, self._op("fsub", low, high), low)
        run = f.select(diagonal, self._op("fadd", low, high), high)
        u = self._op("fdiv", rise, run)
        series = self._horner(self._op("fmul", u, u), self.format.arctangent)
        angle = self._fma(u, series, self._where(diagonal, math.pi / 4, 0))
        angle = f.select(steep, self._op("fsub", math.pi / 2, angle), angle)
        angle = f.select(self._is("olt", x, 0), self._op("fsub", math.pi, angle), angle)
        result = f.intrinsic("copysign", angle, y)
        # A difference of tiny numbers may be flushed to zero, and a sum of huge ones overflow.
        least = 2.0 ** (self.format.mantissa + 3 - self.format.bias)
        covered = f.binary("and", self._is("ogt", run, least), self._is("olt", run, math.inf))
        covered = f.binary("and", covered, self._is("ord", low, low))
        return self._or_libm(covered, result, "atan2", y, x)

    def rem(self, x: Reg, y: Reg) -> Reg:
        """The rounded quotient is right or one too large, and what it leaves is exact."""
        f, form = self.f, self.format
        if y.text.startswith("0x"):
            (divisor,) = struct.unpack(">d", bytes.fromhex(y.text[2:]))
            if 1 <= divisor <= 2**64 and math.frexp(divisor)[0] == 0.5:  # Each step is exact.
                whole = f.intrinsic("trunc", self._op("fmul", x, 1 / divisor))
                rest = self._op("fsub", x, self._op("fmul", whole, divisor))
                return f.intrinsic("copysign", rest, x)
        if not f.target.has_fma:
            return libm(f, "fmod", x, y)
        a, b = f.intrinsic("fabs", x), f.intrinsic("fabs", y)
        quotient = f.intrinsic("floor", self._op("fdiv", a, b))
        rest = f.intrinsic("fma", self._op("fmul", quotient, -1), b, a)
        rest = self._where(self._is("olt", rest, 0), self._op("fadd", rest, b), rest)
        least = 2.0 ** (form.mantissa + 3 - form.bias)  # So that no rest is subnormal.
        is_exact = self._is("olt", quotient, 2**form.mantissa)
        covered = f.binary("and", is_exact, self._is("ogt", b, least))
        covered = f.binary("and", covered, self._is("ord", rest, rest))
        return self._or_libm(covered, f.intrinsic("copysign", rest, x), "fmod", x, y)

    def _exact_sum(self, large: Operand, small: Operand) -> tuple[Reg, Reg]:
        """A sum and its rounding error. `large` is zero, or at least as large as `small`."""
        total = self._op("fadd", large, small)
        return total, self._op("fadd", self._op("fsub", large, total), small)

    def _exact_product(self, a: Reg, b: Reg) -> tuple[Reg, Reg]:
        product = self._op("fmul", a, b)
        return product, self.f.intrinsic("fma", a, b, self._op("fmul", product, -1))

    def _double_power(self, x: Reg, y: Reg) -> tuple[Reg, Reg]:
        """`exp(y * log(x))` with the logarithm as a pair of floats, and where that is enough."""
        f, (high, low) = self.f, self.format.ln2
        exponent, m = self._exponent_and_rest(x)
        d = self._op("fsub", m, 1)
        below, below_error = self._exact_sum(2, d)
        s = self._op("fdiv", d, below)
        left = f.intrinsic("fma", self._op("fmul", s, -1), below, d)
        left = self._fma(self._op("fmul", s, -1), below_error, left)
        z = self._op("fmul", s, s)
        # The derivative of `2 * atanh(s)` is `2 / (1 - z)`, and `1 / below` is `(1 - s) / 2`.
        tail = self._op("fmul", self._op("fmul", s, z), self._horner(z, self.format.log))
        tail = self._op("fadd", tail, self._op("fmul", left, self._horner(s, [1, -1, 1, -1])))
        log, error = self._exact_sum(self._op("fmul", exponent, high), self._op("fadd", s, s))
        log, error = self._exact_sum(log, self._op("fadd", self._fma(exponent, low, error), tail))
        t, t_error = self._exact_product(y, log)
        n, r = self._reduce(t, [high])
        turns = f.cast("sitofp", f.resize(n, "i32"), self.scalar)
        n = self._bits_op("add", n, self.format.bias)
        r, small = self._exact_sum(r, self._fma(turns, -low, self._fma(y, error, t_error)))
        one, rest = self._exact_sum(1, r)
        rest = self._fma(
            self._horner(r, self.format.exp), self._op("fmul", r, r), self._fma(small, one, rest)
        )
        result = self._op("fmul", self._op("fadd", one, rest), self._power_of_two(n))
        is_normal = f.binary("and", self._is("oge", x, 2.0**-1022), self._is("olt", x, np.inf))
        is_mild = f.binary(
            "and",
            self._is("olt", f.intrinsic("fabs", t), 700),
            self._is("olt", f.intrinsic("fabs", self._op("fmul", y, tail)), 0.5),
        )
        return result, f.binary("and", is_normal, is_mild)

    def pow(self, x: Reg, y: Reg) -> Reg:
        """In f32 it is `exp(y * log(x))`, whose digits f64 keeps."""
        f, size = self.f, self.f.intrinsic("fabs", x)
        if (x.uniform and y.uniform) or (not f.target.has_fma and self.scalar == "double"):
            return libm(f, "pow", x, y)  # One call is done sooner.
        if self.scalar == "double":
            result, covered = self._double_power(size, y)
        else:
            wide = Math(f, "double")
            wide.format = _FOR_POWERS
            factors = f.cast("fpext", y, "double"), wide.log(f.cast("fpext", size, "double"))
            exponent = wide._op("fmul", *factors)
            covered = wide._is("olt", f.intrinsic("fabs", exponent), np.inf)
            result = f.cast("fptrunc", wide.exp(exponent), "float")
        is_zero = f.binary("and", self._is("oeq", x, 0), self._is("ogt", y, 0))
        result, covered = self._where(is_zero, 0, result), f.binary("or", covered, is_zero)
        half, is_whole = self._op("fmul", y, 0.5), self._is("oeq", f.intrinsic("floor", y), y)
        is_odd = f.binary("and", is_whole, self._is("one", f.intrinsic("floor", half), half))
        result = f.select(is_odd, f.intrinsic("copysign", result, x), result)
        result = self._where(is_whole, result, self._where(self._is("olt", x, 0), np.nan, result))
        return self._or_libm(covered, result, "pow", x, y)


def maths(f: Function, name: str, *args: Reg) -> Reg:
    """One of `Math.FUNCTIONS`, written out in place or as a call of the module's one copy."""
    if f.module.inlines_maths:
        return getattr(Math(f, args[0].scalar), name)(*args)
    return _shared(f, name, *args)


def _shared(f: Function, name: str, *args: Reg) -> Reg:
    args = f.align(*args)
    symbol = f"{name}.{args[0].suffix}"
    if symbol not in f.module.functions:
        params = [x._replace(text=f"%x{k}") for k, x in enumerate(args)]
        callee = f.module.define(symbol, list(map(str, params)), "noinline")
        with callee.width(args[0].width or 1):
            callee.result = getattr(Math(callee, args[0].scalar), name)(*params)
    return f.call(symbol, args[0], *args)
