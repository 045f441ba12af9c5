"""The forward pass of each workload in Pallas's interpreter, which is all it has on a CPU.

The interpreter's atomics lose repeated indices, so these accumulate one element at a time.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

call = functools.partial(pl.pallas_call, interpret=True)


def _accumulate(step, count, args, like):
    def body(*refs):
        refs[-1][...] = jnp.zeros_like(like)
        lax.fori_loop(0, count, lambda i, _: step(i, *refs), None)

    return call(body, jax.ShapeDtypeStruct(like.shape, like.dtype))(*args)


def _rows(block, x):
    return pl.BlockSpec((block, *x.shape[1:]), lambda i: (i, *[0] * (x.ndim - 1)))


def histogram(x, like):
    def step(i, x, out):
        out[x[i]] += 1

    return _accumulate(step, len(x), [x], like)


def message_passing(x, w, src, dst, like):
    def step(e, x, w, src, dst, out):
        out[dst[e]] += w[e] * x[src[e]]

    return _accumulate(step, len(w), [x, w, src, dst], like)


def splat(points, values, like):
    def step(k, points, values, image):
        (i, j), (u, v) = jnp.floor(points[k]).astype(int), points[k] % 1
        weights = jnp.outer(jnp.array([1 - u, u]), jnp.array([1 - v, v]))
        image[pl.ds(i, 2), pl.ds(j, 2)] += weights * values[k]

    return _accumulate(step, len(values), [points, values], like)


def csr_matvec(data, x, indices, indptr, row_of, like):
    def body(data, x, indices, indptr, out):
        row = pl.program_id(0)
        add = lambda k, total: total + data[k] * x[indices[k]]
        out[row] = lax.fori_loop(indptr[row], indptr[row + 1], add, 0.0)

    return call(body, like, grid=like.shape)(data, x, indices, indptr)


def selective_scan(x, delta, a, b, c, like):
    def body(x, delta, a, b, c, y):
        def step(t, h):
            dt = delta[0, t][:, None]
            h = jnp.exp(dt * a[...]) * h + dt * x[0, t][:, None] * b[0, t]
            y[0, t] = (h * c[0, t]).sum(1)
            return h

        lax.fori_loop(0, x.shape[1], step, jnp.zeros(a.shape))

    specs = [_rows(1, x), _rows(1, x), pl.BlockSpec(), _rows(1, b), _rows(1, c)]
    return call(body, like, grid=(len(x),), in_specs=specs, out_specs=specs[0])(x, delta, a, b, c)


def layer_norm(x, scale, bias, like):
    def body(x, scale, bias, out):
        out[...] = jax.nn.standardize(x[...]) * scale[...] + bias[...]

    specs = [_rows(4, x), pl.BlockSpec(), pl.BlockSpec()]
    return call(body, like, grid=(len(x) // 4,), in_specs=specs, out_specs=specs[0])(x, scale, bias)


def cross_entropy(logits, labels, like):
    def body(logits, labels, out):
        out[0] = jax.nn.logsumexp(logits[0]) - logits[0, labels[0]]

    specs = [_rows(1, logits), _rows(1, labels)]
    return call(body, like, grid=like.shape, in_specs=specs, out_specs=specs[1])(logits, labels)


def attention(q, k, v, like):
    length, heads, width = q.shape

    def body(q, k, v, out):
        row = pl.program_id(1) * 128 + jnp.arange(128)
        scores = jnp.where(jnp.arange(length) <= row[:, None], q[...] @ k[...].T, -np.inf)
        out[...] = jax.nn.softmax(scores * width**-0.5) @ v[...]

    rows = pl.BlockSpec((128, None, width), lambda h, i: (i, h, 0))
    keys = pl.BlockSpec((length, None, width), lambda h, i: (0, h, 0))
    grid = heads, length // 128
    return call(body, like, grid=grid, in_specs=[rows, keys, keys], out_specs=rows)(q, k, v)
