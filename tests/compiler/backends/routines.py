"""What XLA leaves to libraries or writes with loops. Each case is a function of one matrix."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as sl
from jax import lax, random
from jax.scipy import special

from jaxext._compat import geqp3, geqrf

la = jnp.linalg
#: Primitives that an older JAX lacks.
NEWER = "acospi asinpi atan2pi atanpi cospi exp2m1 log2p1 sinpi tanpi mulhi".split()


def as_complex(a):
    return lax.complex(a, jnp.sin(3 * a))


def definite(a):
    return a @ a.conj().T / len(a) + jnp.eye(len(a), dtype=a.dtype)


def key_of(a):
    return random.fold_in(random.key(0), (a[0, 0] * 1000).astype(jnp.int32))


def _convolve(a, **options):
    x, w = a.reshape(2, 4, 5, 10), jnp.cos(a[:12, :4]).reshape(4, -1, 3, 2)
    return lax.conv_general_dilated(x, w, **{"feature_group_count": 2} | options)


def _pool(fn, start):
    return lambda a: lax.reduce_window(a, start, fn, (3, 2), (2, 1), "SAME")


def _slope(fn):
    return jax.grad(lambda a: jnp.sin(fn(a)).sum())


def _largest(a):
    pick = lambda x, y: tuple(jnp.where(x[0] > y[0], p, q) for p, q in zip(x, y, strict=True))
    return lax.reduce((a, a.T), (jnp.array(-jnp.inf, a.dtype), jnp.zeros((), a.dtype)), pick, (1,))


def _pivoted(a):
    q, r, order = sl.qr(a, pivoting=True)
    return abs(q), abs(r), order


def _spectrum(a):
    w, v = la.eig(a)
    return jnp.sort(w.real), (v * w) @ la.inv(v)


def _rebuilt(a):
    u, s, vt = la.svd(a, full_matrices=False)
    return s, (u * s) @ vt


MATRICES = {
    "cholesky": lambda a: la.cholesky(definite(a)),
    "not definite": lambda a: la.cholesky(-definite(a)),
    "solve": lambda a: la.solve(definite(a), a[:, :3]),
    "slogdet": lambda a: tuple(la.slogdet(a)),
    "triangular": lambda a: [
        sl.solve_triangular(definite(a), b, trans=t, lower=t == 1)
        for t in range(3)
        for b in (a, a[0])
    ],
    "qr": lambda a: [tuple(la.qr(x)) for x in (a, a[:, :3], a[:4])],
    "pivoted qr": _pivoted,
    "pivots": lambda a: geqp3(a, jnp.zeros(len(a), jnp.int32))[1],
    "product of reflections": lambda a: [
        lax.linalg.householder_product(*geqrf(x)) for x in (a, a[:, :3])
    ],
    "least squares": lambda a: la.lstsq(a[:, :5], a[:, 6])[0],
    "reflections": lambda a: lax.linalg.ormqr(*geqrf(a[:, :4]), a[:, 5:7]),
    "eigh": lambda a: [abs(x) for x in la.eigh(definite(a))],
    "eig": lambda a: _spectrum(a[:5, :5]),
    "svd": lambda a: [_rebuilt(x) for x in (a, a[:, :3])],
    "tridiagonal": lambda a: lax.linalg.tridiagonal_solve(
        a[0].at[0].set(0), a[1] + 9, a[2].at[-1].set(0), a[:, :2]
    ),
}
#: Each takes a real matrix of 20 × 20.
ROUTINES = {
    **MATRICES,
    **{f"complex {name}": lambda a, fn=fn: fn(as_complex(a)) for name, fn in MATRICES.items()},
    "fft": lambda a: [jnp.fft.fft(a.ravel()[:n]) for n in (1, 7, 64, 97, 360)],
    "fft of two axes": lambda a: jnp.fft.ifft2(as_complex(a[:6])),
    "real fft": lambda a: [
        jnp.fft.irfft(jnp.fft.rfft(a.ravel()[:n]) ** 2, n) for n in (9, 16, 200)
    ],
    "real fft of two axes": lambda a: jnp.fft.irfft2(as_complex(a[:5, :8])),
    "convolve": lambda a: [jnp.convolve(a[0], a[1, :5], mode) for mode in ("same", "full")],
    "convolution": lambda a: _convolve(a, window_strides=(1, 2), padding=[(1, 2), (-1, 3)]),
    "dilated convolution": lambda a: _convolve(
        a, window_strides=(1, 1), padding=[(2, 2), (0, 0)], lhs_dilation=(2, 1), rhs_dilation=(1, 3)
    ),
    "gradient of a convolution": _slope(
        lambda a: _convolve(a, window_strides=(2, 1), padding="SAME")
    ),
    "gradient of a wide convolution": _slope(
        lambda a: lax.conv(a.reshape(2, 4, 5, 10), a[:12].reshape(10, 4, 3, 2), (1, 2), "SAME")
    ),
    "pooling": lambda a: [
        _pool(*pair)(a) for pair in ((lax.max, -jnp.inf), (lax.min, jnp.inf), (lax.add, 0.0))
    ],
    "gradient of pooling": _slope(lambda a: _pool(lax.max, -jnp.inf)(jnp.maximum(a, 1))),
    "a window with a function": _pool(jnp.logaddexp, -jnp.inf),
    "a reduction with a function": _largest,
    "long sort": lambda a: [
        jnp.argsort(x.ravel()) for x in (jnp.round(a), jnp.log(a), (a * 99).astype(jnp.int8), a > 0)
    ],
    "long sort of integers": lambda a: [
        jnp.sort((a * 99).astype("int32").astype(dtype).reshape(-1, columns), 0)
        for dtype, columns in (("int32", 1), ("int8", 2), ("uint8", 4), ("uint16", 1))
    ],
    "short sorts": lambda a: [
        (jnp.argsort(x, axis), jnp.sort(x, axis), lax.top_k(x.T if not axis else x, 2))
        for x in (jnp.round(a[:6, :2]), jnp.log(a[:3, :5]))
        for axis in (0, 1)
    ],
    "sort by two keys": lambda a: lax.sort([jnp.round(a).ravel(), a.T.ravel()], num_keys=2),
    "long top_k": lambda a: lax.top_k(jnp.round(a, 1).ravel(), 9),
    "gamma": lambda a: [f(key_of(a), abs(a[:2])) for f in (random.gamma, random.loggamma)],
    "gradient of gamma": _slope(lambda a: random.gamma(key_of(a), 0.5 + abs(a[0]))),
    "samplers on gamma": lambda a: (
        random.beta(key_of(a), 2.0, abs(a[0])),
        random.dirichlet(key_of(a), 1 + abs(a[1])),
        random.t(key_of(a), 4.0, (3,)),
    ),
    "counts": lambda a: (
        # Where rates on both sides of 10 mix, the draws of jax 0.10 hang on the last bit of a sum.
        [random.poisson(key_of(a), low + 9 * jax.nn.sigmoid(a[0])) for low in (0, 11)],
        random.binomial(key_of(a), 40.0, jax.nn.sigmoid(a[0])),
        random.geometric(key_of(a), 0.3, (5,)),
    ),
    "incomplete functions": lambda a: (
        special.gammainc(abs(a[0]), 3 * abs(a[1])),
        special.gammaincc(abs(a[0]), 3 * abs(a[1])),
        special.betainc(abs(a[0]), abs(a[1]), jax.nn.sigmoid(a[2])),
    ),
    "gradient of gammainc": _slope(lambda a: special.gammainc(abs(a[0]), 3 * abs(a[1]))),
    "half turns": lambda a: (
        [
            getattr(lax, name)(jnp.tanh(a[0]), *[a[1]][: name == "atan2pi"])
            for name in NEWER[:-1]
            if hasattr(lax, name)
        ]
        or a
    ),
    "high bits": lambda a: [
        lax.mulhi(*(a[:2] * 3e8).astype(t)) for t in ("int32", "uint16") if hasattr(lax, "mulhi")
    ],
    "Bessel": lambda a: (special.i0e(9 * a[0]), special.i1e(9 * a[0])),
    "zeta": lambda a: (special.zeta(1.5 + abs(a[0]), 0.5 + abs(a[1])),),
    "polygamma": lambda a: [special.polygamma(n, 0.5 + abs(a[0])) for n in range(4)],
}
