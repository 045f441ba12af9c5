"""Each op at the size of a real model, beside the plain JAX that it replaces."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxext import ops
from tests.compiler.backends.programs import ints, spec


def cross_entropy(logits, labels):
    return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]


def csr_matvec(data, indices, indptr, x):
    count = len(indptr) - 1
    rows = jnp.repeat(jnp.arange(count), jnp.diff(indptr), total_repeat_length=len(data))
    return jax.ops.segment_sum(data * x[indices], rows, count)


def layer_norm(x, scale, bias):
    x = x - x.mean(1, keepdims=True)
    return x * lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-5) * scale + bias


def selective_scan(x, delta, a, b, c):
    def step(h, inputs):
        x, dt, b, c = inputs
        h = jnp.exp(dt[..., None] * a) * h + (dt * x)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    inputs = [z.swapaxes(0, 1) for z in (x, delta, b, c)]
    return lax.scan(step, jnp.zeros((len(x), *a.shape)), inputs)[1].swapaxes(0, 1)


def splat(points, values):
    cell = jnp.floor(points)
    (i, j), (u, v), image = cell.astype(np.int32).T, (points - cell).T, jnp.zeros((512, 512))
    for di, dj in np.ndindex(2, 2):
        weight = (u if di else 1 - u) * (v if dj else 1 - v)
        image = image.at[i + di, j + dj].add(weight * values, wrap_negative_indices=False)
    return image


def segment_softmax(x, ids):
    weights = jnp.exp(x - jax.ops.segment_max(lax.stop_gradient(x), ids, 50_000)[ids])
    return weights / jax.ops.segment_sum(weights, ids, 50_000)[ids]


def segments(name):
    pair = (functools.partial(getattr(m, name), num_segments=50_000) for m in (ops, jax.ops))
    return *pair, [spec(2**20, 64), ints(2**20)]


causal = functools.partial(jax.nn.dot_product_attention, is_causal=True)
RIVALS = {
    "attention": (ops.attention, causal, [spec(4, 2048, 8, 64)] * 3),
    "attention in bf16, with shared heads": (
        ops.attention,
        causal,
        [spec(4, 2048, heads, 128, dtype=jnp.bfloat16) for heads in (8, 2, 2)],
    ),
    "cross_entropy": (ops.cross_entropy, cross_entropy, [spec(4096, 32_000), ints(4096)]),
    "csr_matvec": (
        ops.csr_matvec,
        csr_matvec,
        [spec(4_000_000), ints(4_000_000), ints(200_001), spec(200_000)],
    ),
    "embedding_bag": (
        ops.embedding_bag,
        lambda table, ids: table[ids].sum(1),
        [spec(10**6, 64), ints(2**15, 32)],
    ),
    "gather_scatter": (
        ops.gather_scatter,
        lambda x, src, dst, w: jnp.zeros_like(x).at[dst].add(w[:, None] * x[src]),
        [spec(50_000, 64), ints(2**20), ints(2**20), spec(2**20)],
    ),
    "grouped_matmul": (
        ops.grouped_matmul,
        lax.ragged_dot,
        [spec(8192, 1024), spec(8, 1024, 2048), ints(8)],
    ),
    "histogram": (
        functools.partial(ops.histogram, num_bins=256),
        lambda x: jnp.zeros(256, np.int32).at[x].add(1, wrap_negative_indices=False),
        [ints(2**24)],
    ),
    "layer_norm": (ops.layer_norm, layer_norm, [spec(32_768, 1024), spec(1024), spec(1024)]),
    "linear_cross_entropy": (
        ops.linear_cross_entropy,
        lambda x, w, labels: cross_entropy(x @ w, labels),
        [spec(8192, 1024), spec(1024, 32_000), ints(8192)],
    ),
    "rms_norm": (
        ops.rms_norm,
        lambda x, scale: x * lax.rsqrt((x * x).mean(1, keepdims=True) + 1e-5) * scale,
        [spec(30_001, 768), spec(768)],
    ),
    "segment_max": segments("segment_max"),
    "segment_softmax": (
        functools.partial(ops.segment_softmax, num_segments=50_000),
        segment_softmax,
        [spec(2**20, 8), ints(2**20)],
    ),
    "segment_sum": segments("segment_sum"),
    "selective_scan": (
        ops.selective_scan,
        selective_scan,
        [*[spec(4, 2048, 1024)] * 2, spec(1024, 16), *[spec(4, 2048, 16)] * 2],
    ),
    "splat": (functools.partial(ops.splat, shape=(512, 512)), splat, [spec(2**22, 2), spec(2**22)]),
}
