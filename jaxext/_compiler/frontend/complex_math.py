"""Complex functions on real and imaginary parts, with XLA's branch cuts, zeros and infinities.

The first argument is `a + bi`, and the second `c + di`.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

Parts = tuple[Array, Array]


def _where(condition: Array, x: tuple[Array | float, Array | float], y: Parts) -> Parts:
    return jnp.where(condition, x[0], y[0]), jnp.where(condition, x[1], y[1])


def _scaled(a: Array, b: Array) -> Parts:
    """The larger magnitude of the parts, and the squared ratio of the smaller one to it."""
    large, small = jnp.maximum(abs(a), abs(b)), jnp.minimum(abs(a), abs(b))
    return large, jnp.where(small == large, 1, small / large) ** 2


def absolute(a: Array, b: Array) -> Array:
    large, ratio = _scaled(a, b)
    return jnp.where(jnp.isinf(a) | jnp.isinf(b), np.inf, large * jnp.sqrt(1 + ratio))


def multiply(a: Array, b: Array, c: Array, d: Array) -> Parts:
    return a * c - b * d, a * d + b * c


def square(a: Array, b: Array) -> Parts:
    return jnp.where(jnp.isfinite(a) & (abs(a) == abs(b)), 0, (a - b) * (a + b)), a * b * 2


def divide(a: Array, b: Array, c: Array, d: Array) -> Parts:
    """Smith's method. Where it gives only NaN, the rules of C99 find the infinity or the zero."""
    steep = abs(c) < abs(d)
    large, small = _where(steep, (d, c), (c, d))
    ratio = small / large
    x, y = _where(steep, (ratio * a + b, ratio * b - a), (a + ratio * b, b - ratio * a))
    x, y = x / (large + ratio * small), y / (large + ratio * small)

    def direction(p: Array, q: Array, is_infinite: Array) -> Parts:
        unit_p, unit_q = (jnp.copysign(jnp.isinf(z).astype(z.dtype), z) for z in (p, q))
        return _where(is_infinite, (unit_p, unit_q), (p, q))

    is_large = (jnp.isinf(a) | jnp.isinf(b)) & jnp.isfinite(c) & jnp.isfinite(d)
    is_small = (jnp.isinf(c) | jnp.isinf(d)) & jnp.isfinite(a) & jnp.isfinite(b)
    (p, q), (r, s) = direction(a, b, is_large), direction(c, d, is_small)
    size = jnp.where(is_large, np.inf, jnp.where(is_small, 0, np.nan)).astype(a.dtype)
    pole = jnp.copysign(jnp.full_like(c, np.inf), c)
    limit = size * (p * r + q * s), size * (q * r - p * s)
    limit = _where((c == 0) & (d == 0), (pole * a, pole * b), limit)
    return _where((x != x) & (y != y), limit, (x, y))


def exp(a: Array, b: Array) -> Parts:
    """`exp(a)` alone may overflow where its products do not, and then goes in as two factors."""
    overflows = a > math.log(float(jnp.finfo(a.dtype).max))
    first = jnp.exp(jnp.where(overflows, a / 2, a))
    second = jnp.where(overflows, first, 1)
    x, y = first * jnp.cos(b) * second, first * jnp.sin(b) * second
    has_no_angle = jnp.isinf(a) & ~jnp.isfinite(b)
    return jnp.where(has_no_angle, first, x), jnp.where((b == 0) | (has_no_angle & (a < 0)), 0, y)


def expm1(a: Array, b: Array) -> Parts:
    grown, dip = jnp.expm1(a), -2 * jnp.sin(b / 2) ** 2
    return grown * (dip + 1) + dip + 0.0, jnp.where(b == 0, 0, (grown + 1) * jnp.sin(b))


def _log_of_size(a: Array, b: Array, excess: Array) -> Array:
    """`excess` is `a**2 + b**2 - 1`, which keeps the digits of a size near 1."""
    large, ratio = _scaled(a, b)
    is_near = abs(excess) < 0.5
    rest = jnp.log1p(jnp.where(is_near, excess, ratio)) / 2
    return jnp.where(is_near, rest, jnp.log(large) + rest)


def log(a: Array, b: Array) -> Parts:
    large, small = jnp.maximum(abs(a), abs(b)), jnp.minimum(abs(a), abs(b))
    return _log_of_size(a, b, (large - 1) * (large + 1) + small * small), jnp.arctan2(b, a)


def log1p(a: Array, b: Array) -> Parts:
    return _log_of_size(1 + a, b, a * (2 + a) + b * b), jnp.arctan2(b, 1 + a)


def power(a: Array, b: Array, c: Array, d: Array) -> Parts:
    size, angle = absolute(a, b), jnp.arctan2(b, a)
    length, turn = size**c * jnp.exp(-d * angle), c * angle + d * jnp.log(size)
    found = length * jnp.cos(turn), length * jnp.sin(turn)
    found = _where((size == 0) & (d == 0) & (c >= 0), (0, 0), found)
    found = _where((a == np.inf) & (b == 0) & (d == 0) & (c == c), (length, 0), found)
    return _where(((c == 0) & (d == 0)) | ((a == 1) & (b == 0)), (1, 0), found)


def sign(a: Array, b: Array) -> Parts:
    size = absolute(a, b)
    return _where(size == 0, (a, b), (a / size, b / size))


def sqrt(a: Array, b: Array) -> Parts:
    """Both sides of the cut along the negative axis, `b` = ±0, give the root above the axis."""
    size, ratio = _scaled(a, b)
    real = jnp.where(abs(a) == size, 1, abs(a) / size)
    large = jnp.sqrt(size) * jnp.sqrt((jnp.sqrt(1 + ratio) + real) / 2)
    small = jnp.where(large == 0, 0, abs(b) / (2 * large))
    large, small = _where(jnp.isinf(b) & (a == a), (np.inf, np.inf), (large, small))
    x, y = _where(a >= 0, (large, small), (small, large))
    return x, jnp.where(b < 0, -y, y)


def rsqrt(a: Array, b: Array) -> Parts:
    """Unlike `sqrt`, it follows the sign of a zero `b`."""
    x, y = sqrt(a, b)
    length = 1 / absolute(x, y)
    found = x * length * length, -jnp.copysign(y, b) * length * length
    zero = jnp.zeros_like(a)
    limit = jnp.where(jnp.isinf(a), jnp.copysign(zero, a), 0), -jnp.copysign(zero, b)
    found = _where(jnp.isinf(a) | jnp.isinf(b), limit, found)
    return _where((a == 0) & (b == 0), (np.inf, np.nan), found)


def _hyperbolic(x: Array) -> Parts:
    """`cosh` and `sinh`."""
    up, down = jnp.expm1(x), jnp.expm1(-x)
    return (up + down + 2) / 2, (up - down) / 2


def sin(a: Array, b: Array) -> Parts:
    even, odd = _hyperbolic(b)
    return jnp.where(a == 0, 0, jnp.sin(a) * even), jnp.cos(a) * odd


def cos(a: Array, b: Array) -> Parts:
    even, odd = _hyperbolic(b)
    return jnp.cos(a) * even, jnp.where(a == 0, 0, -jnp.sin(a) * odd)


def tanh(a: Array, b: Array) -> Parts:
    """Kahan's form, in which nothing cancels."""
    t, s = jnp.tan(b), jnp.sinh(a)
    stretch = 1 + t * t
    norm = 1 + stretch * s * s
    x = jnp.where(abs(a) > 20, jnp.sign(a), stretch * jnp.sqrt(1 + s * s) * s / norm)
    y = jnp.where((b == 0) | (jnp.isinf(a) & ~jnp.isfinite(b)), 0, t / norm)
    return jnp.where(jnp.isfinite(b) | jnp.isinf(a), x, np.nan), y


FUNCTIONS: dict[str, Callable[..., Array | Parts]] = {
    **{fn.__name__: fn for fn in (cos, exp, expm1, log, log1p, rsqrt, sign, sin, sqrt, tanh)},
    "abs": absolute,
    "add": lambda a, b, c, d: (a + c, b + d),
    "div": divide,
    "eq": lambda a, b, c, d: (a == c) & (b == d),
    "mul": multiply,
    "ne": lambda a, b, c, d: (a != c) | (b != d),
    "neg": lambda a, b: (-a, -b),
    "pow": power,
    "select": lambda p, a, b, c, d: _where(p, (a, b), (c, d)),
    "stop_gradient": lambda a, b: (a, b),
    "sub": lambda a, b, c, d: (a - c, b - d),
}
