"""Fourier transforms of any kind and length, from complex ones of lengths with small factors.

Those are one primitive, for which `cpu` writes butterflies. Other back ends, and the shortest
transforms, multiply by DFT matrices.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex

from jaxext._compat import core, mlir
from jaxext._compiler.ir.types import Type

#: The real part and the imaginary part. With them swapped, a transform is its own inverse.
Parts = tuple[Array, Array]
#: The butterflies, in the order in which they are taken.
_RADICES = 8, 4, 2, 3, 5, 7, 11, 13
#: Transforms up to this long are one product, and so are longer ones of real numbers.
_SHORT, _SHORT_REAL = 8, 16
#: The same for one that has no butterflies, or no back end to write them.
_LONGEST_PRODUCT = 64


def radices(n: int) -> list[int]:
    """The butterflies whose product is a length. There are none if it has a large factor."""
    found: list[int] = []
    for radix in _RADICES:
        while n and n % radix == 0:
            found, n = [*found, radix], n // radix
    return found if n == 1 else []


def roots(steps: np.typing.ArrayLike, n: int) -> Complex[np.ndarray, "..."]:
    """`exp(-2j * pi * steps / n)`, with exact zeros."""
    turns = np.asarray(steps) % n / n
    cosine = np.where((turns == 0.25) | (turns == 0.75), 0, np.cos(2 * np.pi * turns))
    return cosine - 1j * np.where(turns == 0.5, 0, np.sin(2 * np.pi * turns))


def _constant(z: Complex[np.ndarray, "..."], like: Array) -> Parts:
    return jnp.asarray(np.real(z), like.dtype), jnp.asarray(np.imag(z), like.dtype)


def _times(x: Array, y: Array, z: Complex[np.ndarray, "..."], axis: int) -> Parts:
    """The product with constants, whose axes lie from some axis on."""
    a, b = _constant(z.reshape(z.shape + (1,) * (x.ndim - axis - z.ndim)), x)
    return x * a - y * b, x * b + y * a


def _product(x: Array, y: Array | None, axis: int, kept: int) -> Parts:
    """The first `kept` terms of a transform. With no `y`, it is of real numbers."""
    n, is_last = x.shape[axis], axis == x.ndim - 1
    a, b = _constant(roots(np.outer(range(n), range(kept)), n), x)

    def times(z: Array, matrix: Array) -> Array:
        if is_last:
            return z @ matrix
        left = jnp.broadcast_to(matrix.T, (*jnp.moveaxis(z, axis, -2).shape[:-2], kept, n))
        return jnp.moveaxis(left @ jnp.moveaxis(z, axis, -2), -2, axis)

    if y is None:
        return times(x, a), times(x, b)
    return times(x, a) - times(y, b), times(x, b) + times(y, a)


def in_two_steps(
    transform: Callable[..., Parts], x: Array, y: Array, axis: int, rows: int
) -> Parts:
    """Fold an axis into rows, and transform it down the columns twice (Cooley and Tukey, 1965)."""
    shape, n = x.shape, x.shape[axis]
    folded = *shape[:axis], rows, n // rows, *shape[axis + 1 :]
    x, y = transform(x.reshape(folded), y.reshape(folded), axis=axis)
    x, y = _times(x, y, roots(np.outer(range(rows), range(n // rows)), n), axis)
    x, y = transform(x.swapaxes(axis, axis + 1), y.swapaxes(axis, axis + 1), axis=axis)
    return x.reshape(shape), y.reshape(shape)


def by_products(x: Array, y: Array, *, axis: int, **_: object) -> Parts:
    if (n := x.shape[axis]) <= _LONGEST_PRODUCT:
        return _product(x, y, axis, n)
    return in_two_steps(by_products, x, y, axis, max(k for k in range(2, 17) if n % k == 0))


def _on_xla(x: Array, y: Array, *, axis: int) -> Parts:
    z = jnp.fft.fft(lax.complex(x, y), axis=axis)
    return z.real, z.imag


#: The transform of `x + iy` along an `axis`, whose length has `radices`.
butterflies_p = core.Primitive("butterflies")
butterflies_p.multiple_results = True
butterflies_p.def_abstract_eval(lambda x, y, axis: [x.update(weak_type=False)] * 2)
butterflies_p.def_impl(_on_xla)
mlir.register_lowering(butterflies_p, mlir.lower_fun(_on_xla))


def _by_chirps(x: Array, y: Array, axis: int) -> Parts:
    """A transform is a convolution between chirps, which may be padded (Bluestein, 1970)."""
    n = x.shape[axis]
    size = min(k << ((2 * n - 2) // k).bit_length() for k in (1, 3, 5))
    chirp, response = roots(np.arange(n, dtype=np.int64) ** 2, 2 * n), np.zeros(size, complex)
    response[:n] = response[-np.arange(n)] = chirp.conj() / size
    edges = [(0, (size - n) * (a == axis)) for a in range(x.ndim)]
    x, y = (jnp.pad(z, edges) for z in _times(x, y, chirp, axis))
    x, y = _times(*forward(x, y, axis), np.fft.fft(response), axis)
    y, x = (lax.slice_in_dim(z, 0, n, axis=axis) for z in forward(y, x, axis))
    return _times(x, y, chirp, axis)


def forward(x: Array, y: Array, axis: int) -> Parts:
    n = x.shape[axis]
    if n <= (_SHORT if radices(n) else _LONGEST_PRODUCT):
        return _product(x, y, axis, n)
    if not radices(n):
        return _by_chirps(x, y, axis)
    x, y = butterflies_p.bind(x, y, axis=axis)
    return x, y


def _unfolded(x: Array, y: Array, n: int, count: int) -> Parts:
    """Between the spectrum of a real series and that of its pairs, taken as complex numbers.

    Both ways mix each term with the mirror image of another. It gives `count` terms, twice over.
    """
    a, b, c, d = (z[..., :count] for z in (x, y, x[..., ::-1], y[..., ::-1]))
    odd = _times(b + d, c - a, roots(range(count), n), x.ndim - 1)
    return a + c + odd[0], b - d + odd[1]


def _of_real(x: Array, kept: int) -> Parts:
    """The first terms of the transform along the last axis."""
    n, last = x.shape[-1], x.ndim - 1
    if n <= (_SHORT_REAL if radices(n) else _LONGEST_PRODUCT):
        return _product(x, None, last, kept)
    if n % 2:
        x, y = forward(x, jnp.zeros_like(x), last)
        return x[..., :kept], y[..., :kept]
    even, odd = (lax.slice_in_dim(x, k, n, 2, last) * 0.5 for k in (0, 1))
    x, y = (jnp.concatenate([z, z[..., :1]], last) for z in forward(even, odd, last))
    return _unfolded(x, y, n, kept)


def _to_real(x: Array, y: Array, n: int) -> Array:
    """The inverse of that, times the length."""
    k, last = np.arange(x.shape[-1]), x.ndim - 1
    is_own_mirror = (k == 0) | (2 * k == n)
    y = jnp.where(is_own_mirror, 0, y)
    if n > (_SHORT_REAL if radices(n) else _LONGEST_PRODUCT) and n % 2 == 0:
        x, y = forward(*_unfolded(x, -y, n, n // 2), last)
        return jnp.stack([x, -y], -1).reshape(*x.shape[:-1], n)
    x, y = jnp.where(is_own_mirror, x, 2 * x), 2 * y  # The real part takes the others twice.
    if n <= _LONGEST_PRODUCT:
        a, b = _constant(roots(np.outer(k, range(n)), n), x)
        return x @ a + y @ b
    x, y = (jnp.pad(z, [(0, 0)] * last + [(0, n - len(k))]) for z in (x, y))
    return forward(y, x, last)[1]


def fft(
    z: Array, *, fft_type: lax.FftType, fft_lengths: Sequence[int], out: Type, **_: object
) -> Array:
    *axes, last = range(z.ndim - len(fft_lengths), z.ndim)
    is_inverse = fft_type in (lax.FftType.IFFT, lax.FftType.IRFFT)
    x, y = _of_real(z, out.shape[-1]) if fft_type == lax.FftType.RFFT else (z.real, z.imag)
    x, y = (y, x) if is_inverse else (x, y)
    for axis in [last] * (z.dtype == out.dtype) + axes:
        x, y = forward(x, y, axis)
    if not is_inverse:
        return lax.complex(x, y)
    scale = 1 / math.prod(map(int, fft_lengths))
    if fft_type == lax.FftType.IRFFT:
        return _to_real(y * scale, x * scale, fft_lengths[-1])
    return lax.complex(y * scale, x * scale)
