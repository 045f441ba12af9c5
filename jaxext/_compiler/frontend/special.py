"""Special functions in terms of `exp`, `log` and arithmetic, for the compiled back ends."""

import math
import statistics
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext._compat import core

#: `x * y + z` for real floats of one shape, with one rounding where that is faster.
_multiply_add_p = core.Primitive("multiply_add")
_multiply_add_p.def_impl(lambda x, y, z: x * y + z)
_multiply_add_p.def_abstract_eval(lambda x, y, z: core.ShapedArray(x.shape, x.dtype))
#: Each step of Horner's rule waits for the last, so a longer interpolant is split into two.
_LONGEST_CHAIN = 16


def horner(x: Array, coefficients: Sequence[Array | float]) -> Array:
    """The polynomial with these coefficients, the constant first."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        if x.dtype in (np.float32, np.float64):
            total = _multiply_add_p.bind(total, x, jnp.full_like(x, coefficient))
        else:
            total = total * x + coefficient
    return total


def _fit(
    fn: Callable[[float], float], low: float, high: float, degree: int
) -> Callable[[Array], Array]:
    """The Chebyshev interpolant of `fn` on an interval, as a JAX function."""
    exact, interpolate = np.vectorize(fn), np.polynomial.Chebyshev.interpolate
    series = interpolate(exact, degree, (low, high))
    series += interpolate(lambda x: exact(x) - series(x), degree, (low, high))  # Its own rounding.
    coefficients = np.polynomial.chebyshev.cheb2poly(series.coef).tolist()

    def evaluate(x: Array) -> Array:
        t = x * (2 / (high - low)) - (high + low) / (high - low)
        if len(coefficients) <= _LONGEST_CHAIN:
            return horner(t, coefficients)
        return horner(t, [horner(t * t, coefficients[k::2]) for k in range(2)])

    return evaluate


def _is_double(x: Array) -> bool:
    return x.dtype.itemsize == 8


def _erfcx(x: float) -> float:
    """`exp(x**2) * erfc(x)`, by its continued fraction where the factors leave the range."""
    if x < 4:
        return math.exp(x * x) * math.erfc(x)
    tail = x
    for k in range(60, 0, -1):
        tail = x + k / 2 / tail
    return 1 / (math.sqrt(math.pi) * tail)


def _scaled_tail(x: Array) -> Array:
    """`exp(x**2) * erfc(x)` for `x >= 0`. It is `t = 2 / (2 + x)` times a smooth function."""
    t = 2 / (2 + x)
    return t * _fit(lambda t: _erfcx(2 / t - 2) / t, 0, 1, 26 if _is_double(x) else 10)(t)


def _erfc_far(x: Array) -> Array:
    return jnp.exp(-x * x) * _scaled_tail(jnp.abs(x))


def _erf_near(x: Array) -> Array:
    terms = range(18 if _is_double(x) else 10)
    series = [(-1) ** k * 2 / math.sqrt(math.pi) / math.factorial(k) / (2 * k + 1) for k in terms]
    return x * horner(x * x, series)


def erf(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < 1, _erf_near(x), jnp.sign(x) * (1 - _erfc_far(x)))


def erfc(x: Array) -> Array:
    far = jnp.where(x < 0, 2 - _erfc_far(x), _erfc_far(x))
    return jnp.where(jnp.abs(x) < 0.5, 1 - _erf_near(x), far)


def _inverse_ratio(w: float) -> float:
    """`erf_inv(y) / y` for `w = -log(1 - y**2)`."""
    y = math.sqrt(-math.expm1(-w))
    x = -statistics.NormalDist().inv_cdf(math.exp(-w) / (1 + y) / 2) / math.sqrt(2)
    if y < 0.5:  # The tail's probability has lost the digits of a small `y`.
        x -= (math.erf(x) - y) * math.exp(x * x) * math.sqrt(math.pi) / 2
    return x / y


def erf_inv(y: Array) -> Array:
    """`y` times a polynomial in `w`, or in its root for the tails, after Giles (2011)."""
    w = jnp.maximum(-jnp.log((1 - y) * (1 + y)), 0)
    middle, far, degree = (5, 6.1, 30) if _is_double(y) else (5, 4.1, 9)
    tail = _fit(lambda root: _inverse_ratio(root * root), math.sqrt(middle), far, degree)
    ratio = jnp.where(w < middle, _fit(_inverse_ratio, 0, middle, degree)(w), tail(jnp.sqrt(w)))
    return y * jnp.where(jnp.abs(y) == 1, np.inf, ratio)


_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


def _shift(x: Array) -> int:
    """How far to move up by the recurrence before the asymptotic series holds."""
    return 12 if _is_double(x) else 4


def lgamma(x: Array) -> Array:
    """Stirling's series, with the reflection formula below one half."""
    z = jnp.where(x < 0.5, 1 - x, x)
    small = z < _shift(x)
    product = jnp.where(small, math.prod(z + k for k in range(_shift(x))), 1)
    z = jnp.where(small, z + _shift(x), z)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    series = horner(1 / (z * z), terms) / z
    value = (z - 0.5) * (jnp.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2
    value = value + series - jnp.log(product)
    sine = jnp.abs(jnp.sin(math.pi * (x - jnp.round(x))))
    reflected = jnp.where(sine == 0, np.inf, math.log(math.pi) - jnp.log(sine) - value)
    value = jnp.where(x < 0.5, reflected, value)
    # The series cancels near the roots 1 and 2, so there they are factors of the result.
    degree = 27 if _is_double(x) else 11
    rest = _fit(lambda x: math.lgamma(x) / ((x - 1) * (x - 2)), 0.75, 2.3, degree)
    value = jnp.where((x > 0.75) & (x < 2.3), (x - 1) * (x - 2) * rest(x) + 0.0, value)
    return jnp.where(jnp.isinf(x), np.inf, value)


def digamma(x: Array) -> Array:
    z = jnp.where(x < 0.5, 1 - x, x)
    steps = sum(1 / (z + k) for k in range(_shift(x)))
    z = z + _shift(x)
    series = horner(1 / (z * z), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    value = jnp.log(z) - 0.5 / z - series - steps
    angle = math.pi * (x - jnp.round(x))
    value = jnp.where(x < 0.5, value - math.pi * jnp.cos(angle) / jnp.sin(angle), value)
    return jnp.where(x == 0, -1 / x, jnp.where((x < 0) & (x == jnp.floor(x)), np.nan, value))


def zeta(s: Array, q: Array) -> Array:
    """Hurwitz's function, by the Euler-Maclaurin formula after its first terms."""
    count = 12 if _is_double(s) else 9
    first = sum(lax.pow(q + k, -s) for k in range(count))
    z = q + count
    series = jnp.zeros_like(z)
    for k in range(len(_BERNOULLI), 0, -1):
        growth = (s + 2 * k - 1) * (s + 2 * k) / (z * z)
        series = _BERNOULLI[k - 1] / math.factorial(2 * k) + series * growth
    power = lax.pow(z, -s)
    value = first + jnp.where(power == 0, 0, power * (z / (s - 1) + 0.5 + s / z * series))
    is_whole = s == jnp.floor(s)
    pole = jnp.where(is_whole & (s % 2 == 0), np.inf, np.nan)
    value = jnp.where((q <= 0) & ~is_whole, np.nan, jnp.where(s < 1, np.nan, value))
    return jnp.where(s == 1, np.inf, jnp.where((q <= 0) & (q == jnp.floor(q)), pole, value))


def polygamma(n: Array, x: Array) -> Array:
    value = (2 * (n % 2) - 1) * jnp.exp(lgamma(n + 1)) * zeta(n + 1, x)
    return jnp.where((n != jnp.floor(n)) | (n < 0), np.nan, jnp.where(n == 0, digamma(x), value))


def _half_turns(x: Array, is_cosine: bool) -> Array:
    """The sine or cosine of `pi * x`, whose argument is reduced exactly."""
    whole = jnp.round(x)
    rest, sign = x - whole, jnp.where(whole % 2 == 0, 1, -1)
    if is_cosine:
        return sign * jnp.sin(math.pi * (0.5 - jnp.abs(rest))) + 0.0
    return jnp.where(rest == 0, 0 * x, sign * jnp.sin(math.pi * rest))


def sinh(x: Array) -> Array:
    a = jnp.abs(x)
    t, half = jnp.expm1(a), jnp.exp(a / 2)
    return jnp.sign(x) * jnp.where(a < 20, (t + t / (t + 1)) / 2, half / 2 * half)


def cosh(x: Array) -> Array:
    half = jnp.exp(jnp.abs(x) / 2)
    return half / 2 * half + 0.5 / half / half


def asinh(x: Array) -> Array:
    a = jnp.abs(x)
    near = jnp.log1p(a + a * a / (1 + jnp.sqrt(1 + a * a)))
    return jnp.sign(x) * jnp.where(a < 1e9, near, jnp.log(a) + math.log(2))


def acosh(x: Array) -> Array:
    near = jnp.log1p(x - 1 + jnp.sqrt(x - 1) * jnp.sqrt(x + 1))
    return jnp.where(x < 1e9, near, jnp.log(x) + math.log(2))


def cbrt(x: Array) -> Array:
    y = jnp.sign(x) * lax.pow(jnp.abs(x), jnp.full_like(x, 1 / 3))
    return jnp.where(jnp.isfinite(x) & (y * y > 0), y + (x / (y * y) - y) / 3, y)


def _cosine(x: Array) -> Array:
    return jnp.sqrt((1 - x) * (1 + x))


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    **{fn.__name__: fn for fn in (acosh, asinh, cbrt, cosh, sinh)},
    **{fn.__name__: fn for fn in (digamma, erf, erf_inv, erfc, lgamma)},
    "acos": lambda x: jnp.arctan2(_cosine(x), x),
    "asin": lambda x: jnp.arctan2(x, _cosine(x)),
    "atan": lambda x: jnp.arctan2(x, jnp.ones_like(x)),
    "atanh": lambda x: (jnp.log1p(x) - jnp.log1p(-x)) / 2,
    "cospi": lambda x: _half_turns(x, is_cosine=True),
    "sinpi": lambda x: _half_turns(x, is_cosine=False),
    "tanpi": lambda x: _half_turns(x, is_cosine=False) / _half_turns(x, is_cosine=True),
    "acospi": lambda x: jnp.arctan2(_cosine(x), x) / math.pi,
    "asinpi": lambda x: jnp.arctan2(x, _cosine(x)) / math.pi,
    "atanpi": lambda x: jnp.arctan2(x, jnp.ones_like(x)) / math.pi,
    "exp2m1": lambda x: jnp.where(abs(x) < 1, jnp.expm1(x * math.log(2)), jnp.exp2(x) - 1),
    "log2p1": lambda x: jnp.log1p(x) / math.log(2),
    "exp2": lambda x: lax.pow(jnp.full_like(x, 2), x),
    "log2": lambda x: jnp.log(x) / math.log(2),
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "tan": lambda x: jnp.sin(x) / jnp.cos(x),
}


def _complex_tan(z: Array) -> Array:
    """`-i * tanh(i * z)`, with no product that would turn an infinite part into NaN."""
    w = jnp.tanh(lax.complex(-z.imag, z.real))
    return lax.complex(w.imag, -w.real)


def _half_exp(z: Array) -> Array:
    return jnp.exp(z + math.log(0.5))


def _complex_sinh(z: Array) -> Array:
    """The difference of the exponentials cancels near the imaginary axis."""
    parts = jnp.sinh(z.real) * jnp.cos(z.imag), jnp.cosh(z.real) * jnp.sin(z.imag)
    near = lax.complex(*(x + 0.0 for x in parts))  # The difference never gives `-0.0`.
    return jnp.where(abs(z.real) < 1, near, _half_exp(z) - _half_exp(-z))


OF_COMPLEX: dict[str, Callable[[Array], Array]] = {
    "cosh": lambda z: _half_exp(z) + _half_exp(-z),
    "exp2": lambda z: jnp.exp(z * math.log(2)),
    "log2": FUNCTIONS["log2"],
    "logistic": FUNCTIONS["logistic"],
    "sinh": _complex_sinh,
    "tan": _complex_tan,
}
