"""Fourier transforms as products with small DFT matrices, after Cooley and Tukey (1965)."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext._compiler.ir.types import Type

#: The real part, and the imaginary part unless it is zero.
_Parts = tuple[Array, Array | None]
#: A transform up to this long is one product. A prime one may be longer.
_RADIX, _LARGEST_PRIME = 16, 128


def _roots(rows: int, columns: int, n: int, sign: int, like: Array) -> tuple[Array, Array]:
    """`exp(sign * 2j * pi * row * column / n)`, with exact zeros."""
    turns = np.outer(range(rows), range(columns)) % n / n
    cosine = np.where((turns == 0.25) | (turns == 0.75), 0, np.cos(2 * np.pi * turns))
    sine = np.where(turns == 0.5, 0, sign * np.sin(2 * np.pi * turns))
    return jnp.asarray(cosine, like.dtype), jnp.asarray(sine, like.dtype)


def _direct(x: Array, y: Array | None, axis: int, sign: int, kept: int) -> tuple[Array, Array]:
    """The first `kept` terms of the transform along the last axis, or the one before it."""
    cosine, sine = _roots(x.shape[axis], kept, x.shape[axis], sign, x)

    def times(z: Array, matrix: Array) -> Array:
        if axis == -1:
            return z @ matrix
        return jnp.broadcast_to(matrix.T, (*z.shape[:-2], *matrix.T.shape)) @ z

    if y is None:
        return times(x, cosine), times(x, sine)
    return times(x, cosine) - times(y, sine), times(x, sine) + times(y, cosine)


def _last_axis(x: Array, y: Array | None, sign: int, kept: int) -> tuple[Array, Array]:
    *batch, n = x.shape
    factors = [k for k in range(2, min(n, _LARGEST_PRIME + 1)) if n % k == 0]
    if n <= 2 * _RADIX or (not factors and n <= _LARGEST_PRIME):
        return _direct(x, y, -1, sign, kept)
    if not factors:
        raise NotImplementedError(f"its length has a prime factor above {_LARGEST_PRIME}")
    # What is left should fill a vector.
    rows = max((k for k in factors if k <= min(_RADIX, n // _RADIX)), default=factors[0])
    x, y = x.reshape(*batch, rows, -1), None if y is None else y.reshape(*batch, rows, -1)
    x, y = _direct(x, y, -2, sign, rows)
    cosine, sine = _roots(rows, n // rows, n, sign, x)
    x, y = _last_axis(x * cosine - y * sine, x * sine + y * cosine, sign, -(-kept // rows))
    return x.mT.reshape(*batch, -1)[..., :kept], y.mT.reshape(*batch, -1)[..., :kept]


def _along(axis: int, x: Array, y: Array | None, sign: int) -> tuple[Array, Array]:
    x, y = jnp.moveaxis(x, axis, -1), None if y is None else jnp.moveaxis(y, axis, -1)
    x, y = _last_axis(x, y, sign, x.shape[-1])
    return jnp.moveaxis(x, -1, axis), jnp.moveaxis(y, -1, axis)


def _to_real(x: Array, y: Array, n: int) -> Array:
    """The inverse transform of half a spectrum. Its real part takes each mirrored term twice."""
    k = np.arange(x.shape[-1])
    is_own_mirror = (k == 0) | (2 * k == n)
    x, y = jnp.where(is_own_mirror, x, 2 * x), jnp.where(is_own_mirror, 0, 2 * y)
    if n <= 4 * _RADIX:
        cosine, sine = _roots(len(k), n, n, 1, x)
        return x @ cosine - y @ sine
    x, y = (jnp.pad(z, [(0, 0)] * (x.ndim - 1) + [(0, n - len(k))]) for z in (x, y))
    return _last_axis(x, y, 1, n)[0]


def fft(
    z: Array, *, fft_type: lax.FftType, fft_lengths: Sequence[int], out: Type, **_: object
) -> Array:
    sign = 1 if fft_type in (lax.FftType.IFFT, lax.FftType.IRFFT) else -1
    x, y = (z.real, z.imag) if z.dtype.kind == "c" else (z, None)
    if fft_type != lax.FftType.IRFFT:
        x, y = _last_axis(x, y, sign, out.shape[-1])
    for axis in range(-len(fft_lengths), -1):
        x, y = _along(axis, x, y, sign)
    assert y is not None
    scale = 1 / float(np.prod(fft_lengths)) if sign == 1 else 1
    if fft_type == lax.FftType.IRFFT:
        return _to_real(x, y, fft_lengths[-1]) * scale
    return lax.complex(x * scale, y * scale)
