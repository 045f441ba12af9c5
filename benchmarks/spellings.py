"""The workloads as other users might write them: with `BlockSpec`s where the op uses `program_id`
and index arrays, the reverse, and with other block sizes and layouts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads import Workload

import jaxext as jx

Spellings = dict[str, Callable[..., Any]]


def _lanes(block: int, n: int, axis: int = 0) -> Any:
    lane = jx.program_id(axis) * block + jnp.arange(block)
    return lane, lane < n


def _blocks(block: int, *rest: int) -> jx.BlockSpec:
    return jx.BlockSpec((block, *rest), lambda i: (i, *[0] * len(rest)))


def _result(w: Workload) -> Any:
    return jax.eval_shape(w.kernel, *w.args)


def histogram(w: Workload) -> Spellings:
    n = len(w.args[0])

    @jx.kernel(out_shape=_result(w), grid=jx.cdiv(n, 1000), in_specs=_blocks(1000))
    def blocked(x, out):
        jx.atomic_add(out, x[...], 1, mask=_lanes(1000, n)[1])

    @jx.kernel(out_shape=_result(w), grid=n)
    def scalar(x, out):
        jx.atomic_add(out, x[jx.program_id(0)], 1)

    return {"blocks of 1000": blocked, "one a program": scalar}


def message_passing(w: Workload) -> Spellings:
    n = len(w.args[1])

    @jx.kernel(out_shape=w.args[0], grid=jx.cdiv(n, 500), in_specs=[None, *[_blocks(500)] * 3])
    def blocked(x, weight, src, dst, out):
        jx.atomic_add(out, dst[...], x[src[...]] * weight[...][:, None])

    @jx.kernel(out_shape=w.args[0], grid=n)
    def scalar(x, weight, src, dst, out):
        edge = jx.program_id(0)
        jx.atomic_add(out, dst[edge], x[src[edge]] * weight[edge])

    @jx.kernel(out_shape=w.args[0], grid=n)
    def looped(x, weight, src, dst, out):
        def add(k, _):
            jx.atomic_add(out, (dst[edge], k), x[src[edge], k] * weight[edge])

        edge = jx.program_id(0)
        lax.fori_loop(0, x.shape[1], add, None)

    width = w.args[0].shape[1]

    @jx.kernel(out_shape=w.args[0], grid=jx.cdiv(n * width, 1024))
    def flat(x, weight, src, dst, out):
        cell, live = _lanes(1024, n * width)
        edge, k = divmod(cell, width)
        source, target, scale = (jx.load(ref, edge, mask=live) for ref in (src, dst, weight))
        jx.atomic_add(out, (target, k), jx.load(x, (source, k), mask=live) * scale, mask=live)

    others = {"a loop along each row": looped, "a flat index": flat}
    return {"blocks of 500": blocked, "one a program": scalar} | others


def splat(w: Workload) -> Spellings:
    n = len(w.args[1])
    specs = dict(grid=jx.cdiv(n, 1000), in_specs=[_blocks(1000, 2), _blocks(1000)])

    @jx.kernel(out_shape=_result(w), **specs)
    def blocked(points, values, image):
        cell = jnp.floor(points[...])
        (i, j), (u, v) = cell.astype(int).T, (points[...] - cell).T
        for di, dj in np.ndindex(2, 2):
            weight = (u if di else 1 - u) * (v if dj else 1 - v)
            jx.atomic_add(image, (i + di, j + dj), weight * values[...])

    @jx.kernel(out_shape=_result(w), grid=n)
    def scalar(points, values, image):
        k = jx.program_id(0)
        x, y = points[k, 0], points[k, 1]
        u, v = x - jnp.floor(x), y - jnp.floor(y)
        for di, dj in np.ndindex(2, 2):
            at = jnp.floor(x).astype(int) + di, jnp.floor(y).astype(int) + dj
            jx.atomic_add(image, at, (u if di else 1 - u) * (v if dj else 1 - v) * values[k])

    return {"blocks of 1000": blocked, "one a program": scalar}


def csr_matvec(w: Workload) -> Spellings:
    rows = len(w.args[1])

    @jx.kernel(out_shape=_result(w), grid=rows, out_specs=jx.BlockSpec((None,), lambda i: i))
    def chunked(data, x, indices, indptr, _, out):
        start, end = indptr[jx.program_id(0)], indptr[jx.program_id(0) + 1]

        def add(chunk, total):
            k = start + chunk * 8 + jnp.arange(8)
            column = jx.load(indices, k, mask=k < end)
            return total + jx.load(data, k, mask=k < end) * jx.load(x, column, mask=k < end)

        out[...] = lax.fori_loop(0, jx.cdiv(end - start, 8), add, jnp.zeros(8)).sum()

    @jx.kernel(out_shape=_result(w), grid=rows)
    def with_while(data, x, indices, indptr, _, out):
        row = jx.program_id(0)
        add = lambda s: (s[0] + 1, s[1] + data[s[0]] * x[indices[s[0]]])
        out[row] = lax.while_loop(lambda s: s[0] < indptr[row + 1], add, (indptr[row], 0.0))[1]

    return {"masked chunks of 8": chunked, "while_loop": with_while}


def selective_scan(w: Workload) -> Spellings:
    (batch, length, width), state = w.args[0].shape, w.args[2].shape[1]

    @jx.kernel(out_shape=w.args[0], grid=(batch, jx.cdiv(width, 32)))
    def indexed(x, delta, a, b, c, y):
        i, (channel, live) = jx.program_id(0), _lanes(32, width, 1)
        rate = jx.load(a, channel, mask=live[:, None])

        def step(t, h):
            x_t, dt = (jx.load(ref, (i, t, channel), mask=live)[:, None] for ref in (x, delta))
            h = jnp.exp(dt * rate) * h + dt * x_t * b[i, t]
            jx.store(y, (i, t, channel), (h * c[i, t]).sum(1), mask=live)
            return h

        lax.fori_loop(0, length, step, jnp.zeros((32, state)))

    channels = jx.BlockSpec((None, length, 16), lambda i, j: (i, 0, j))
    shared = jx.BlockSpec((None, length, state), lambda i, j: (i, 0, 0))
    specs = [channels, channels, jx.BlockSpec((16, state), lambda i, j: (j, 0)), shared, shared]

    @jx.kernel(
        out_shape=w.args[0], grid=(batch, jx.cdiv(width, 16)), in_specs=specs, out_specs=channels
    )
    def scanned(x, delta, a, b, c, y):
        def step(h, inputs):
            x_t, dt, b_t, c_t = inputs
            h = jnp.exp(dt[:, None] * a[...]) * h + (dt * x_t)[:, None] * b_t
            return h, h @ c_t

        y[...] = lax.scan(step, jnp.zeros((16, state)), (x[...], delta[...], b[...], c[...]))[1]

    return {"index arrays": indexed, "lax.scan": scanned}


def layer_norm(w: Workload) -> Spellings:
    rows, width = w.args[0].shape

    @jx.kernel(out_shape=w.args[0], grid=rows)
    def masked(x, scale, bias, out):
        row, column = jx.program_id(0), jnp.arange(1 << (width - 1).bit_length())
        live = column < width
        values = jx.load(x, (row, column), mask=live)
        centered = jnp.where(live, values - values.sum() / width, 0)
        normal = centered * lax.rsqrt((centered**2).sum() / width + 1e-5)
        y = normal * jx.load(scale, column, mask=live) + jx.load(bias, column, mask=live)
        jx.store(out, (row, column), y, mask=live)

    block = _blocks(24, width)

    @jx.kernel(
        out_shape=w.args[0], grid=jx.cdiv(rows, 24), in_specs=[block, None, None], out_specs=block
    )
    def blocked(x, scale, bias, out):
        mean, variance = x[...].mean(1, keepdims=True), x[...].var(1, keepdims=True)
        out[...] = (x[...] - mean) / jnp.sqrt(variance + 1e-5) * scale[...] + bias[...]

    return {"a masked row": masked, "blocks of 24": blocked}


def cross_entropy(w: Workload) -> Spellings:
    rows, classes = w.args[0].shape

    @jx.kernel(out_shape=_result(w), grid=jx.cdiv(rows, 4))
    def indexed(logits, labels, out):
        row, live = _lanes(4, rows)
        picked = jx.load(logits, (row, jx.load(labels, row, mask=live)), mask=live)
        total = jax.nn.logsumexp(jx.load(logits, row, mask=live[:, None]), 1)
        jx.store(out, row, total - picked, mask=live)

    @jx.kernel(out_shape=_result(w), grid=rows)
    def online(logits, labels, out):
        row = jx.program_id(0)

        def step(j, carry):
            column = j * 2048 + jnp.arange(2048)
            x = jx.load(logits, (row, column), mask=column < classes, other=-np.inf)
            top = jnp.maximum(carry[0], x.max())
            return top, carry[1] * jnp.exp(carry[0] - top) + jnp.exp(x - top).sum()

        top, total = lax.fori_loop(0, jx.cdiv(classes, 2048), step, (-np.inf, 0.0))
        out[row] = top + jnp.log(total) - logits[row, labels[row]]

    return {"index arrays": indexed, "online softmax": online}


def attention(w: Workload) -> Spellings:
    length, heads, width = w.args[0].shape

    def update(q, k, v, visible, top, total, result):
        scores = jnp.where(visible, jx.dot(q, k, trans_b=True) * width**-0.5, -1e30)
        new = jnp.maximum(top, scores.max(1))
        p, decay = jnp.exp(scores - new[:, None]), jnp.exp(top - new)
        return new, total * decay + p.sum(1), result * decay[:, None] + jx.dot(p, v)

    @jx.kernel(out_shape=w.args[0], grid=(heads, jx.cdiv(length, 64)))
    def indexed(q, k, v, out):
        head, (row, live) = jx.program_id(0), _lanes(64, length, 1)
        queries = jx.load(q, (row, head), mask=live[:, None])

        def step(j, carry):
            key = j * 64 + jnp.arange(64)
            k_j, v_j = (jx.load(ref, (key, head), mask=(key < length)[:, None]) for ref in (k, v))
            return update(queries, k_j, v_j, key <= row[:, None], *carry)

        start = jnp.full(64, -1e30), jnp.zeros(64), jnp.zeros((64, width))
        _, total, result = lax.fori_loop(0, jx.program_id(1) + 1, step, start)
        jx.store(out, (row, head), result / total[:, None], mask=live[:, None])

    count, vector = jx.cdiv(length, 128), functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    rows = jx.BlockSpec((128, None, width), lambda h, i, j: (i, h, 0))
    keys = jx.BlockSpec((128, None, width), lambda h, i, j: (j, h, 0))

    @jx.kernel(
        out_shape=w.args[0],
        grid=(heads, count, count),
        in_specs=[rows, keys, keys],
        out_specs=rows,
        scratch_shapes=[vector((128,)), vector((128,)), vector((128, width))],
        sequential=2,
    )
    def blocked(q, k, v, out, top, total, result):
        i, j = jx.program_id(1), jx.program_id(2)

        @jx.when(j == 0)
        def _():
            top[...] = jnp.full(128, -1e30)

        @jx.when(j <= i)
        def _():
            visible = j * 128 + jnp.arange(128) <= i * 128 + jnp.arange(128)[:, None]
            state = update(q[...], k[...], v[...], visible, top[...], total[...], result[...])
            top[...], total[...], result[...] = state

        @jx.when(j == count - 1)
        def _():
            out[...] = result[...] / total[...][:, None]

    return {"index arrays": indexed, "scratch": blocked}


SPELLINGS = {
    fn.__name__: fn
    for fn in (
        *(histogram, message_passing, splat, csr_matvec),
        *(selective_scan, layer_norm, cross_entropy, attention),
    )
}
