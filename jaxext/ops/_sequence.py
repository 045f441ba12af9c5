"""Ops that walk along a sequence."""

import math
from typing import Any

import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxext.kernels import BlockSpec, kernel
from jaxext.ops._common import checked, number, wide
from jaxext.primitives import cdiv, dot, ds, load, program_id

_CHANNELS = 64
_QUERIES = _KEYS = 128


def _channels(x: Array, *_: object, block: int) -> BlockSpec:
    return BlockSpec((None, x.shape[1], block), lambda batch, j: (batch, 0, j))


def _scan_specs(
    x: Array, delta: Array, a: Array, b: Array, c: Array, *, block: int
) -> list[BlockSpec]:
    channels, shared = (
        _channels(x, block=block),
        BlockSpec((None, *b.shape[1:]), lambda i, j: (i, 0, 0)),
    )
    return [channels, channels, BlockSpec((len(a), block), lambda i, j: (0, j)), shared, shared]


@kernel(
    out_shape=lambda x, *_, block: x,
    grid=lambda x, *_, block: (len(x), cdiv(x.shape[2], block)),
    in_specs=_scan_specs,
    out_specs=_channels,
)
def _scan(
    x: jax.Ref, delta: jax.Ref, a: jax.Ref, b: jax.Ref, c: jax.Ref, y: jax.Ref, *, block: int
) -> None:
    dtype = wide(y.dtype)
    rate = a[...].astype(dtype)

    def step(t: Array | int, state: PyTree) -> PyTree:
        x_t, dt, b_t, c_t = (ref[t].astype(dtype) for ref in (x, delta, b, c))
        state = jnp.exp(dt[None] * rate) * state + b_t[:, None] * (dt * x_t)[None]
        y[t] = (c_t[:, None] * state).sum(0).astype(y.dtype)
        return state

    lax.fori_loop(0, x.shape[0], step, jnp.zeros_like(rate))


def selective_scan(
    x: Float[ArrayLike, "*batch length width"],
    delta: Float[ArrayLike, "*batch length width"],
    A: Float[ArrayLike, "width state"],
    B: Float[ArrayLike, "*batch length state"],
    C: Float[ArrayLike, "*batch length state"],
    D: Float[ArrayLike, " width"] | None = None,
) -> Float[Array, "*batch length width"]:
    """Mamba's recurrence from a zero state, which never goes to memory.

    For each channel, `h = exp(delta[t] * A) * h + delta[t] * x[t] * B[t]` and
    `y[t] = h @ C[t] + D * x[t]`. The result has the dtype of `x`.
    """
    x = checked("selective_scan", "x", x, np.floating, (..., "length", "width"))
    delta = checked("selective_scan", "delta", delta, np.floating, x.shape)
    A = checked("selective_scan", "A", A, np.floating, (x.shape[-1], "state"))
    B = checked("selective_scan", "B", B, np.floating, (*x.shape[:-1], A.shape[1]))
    C = checked("selective_scan", "C", C, np.floating, B.shape)
    flat = lambda z: z.reshape(math.prod(z.shape[:-2]), *z.shape[-2:])
    block = max(min(x.shape[-1], _CHANNELS), 1)
    if x.size and A.size:
        y = _scan(flat(x), flat(delta), A.T, flat(B), flat(C), block=block).reshape(x.shape)
    else:
        y = jnp.zeros_like(x)
    if D is None:
        return y
    D = checked("selective_scan", "D", D, np.floating, x.shape[-1:])
    return y + jnp.broadcast_to(D.astype(x.dtype), x.shape) * x


def _queries(q: Array, *_: object, block: int, **__: object) -> BlockSpec:
    return BlockSpec((None, block, None, q.shape[3]), lambda batch, head, i: (batch, i, head, 0))


def _attention_specs(q: Array, k: Array, v: Array, **static: Any) -> list[BlockSpec]:
    group = q.shape[2] // k.shape[2]
    index = lambda batch, head, i: (batch, 0, head if group == 1 else head // group, 0)
    return [_queries(q, **static), *[BlockSpec((None, k.shape[1], None, k.shape[3]), index)] * 2]


@kernel(
    out_shape=lambda q, k, v, **_: q,
    grid=lambda q, k, v, *, block, **_: (len(q), q.shape[2], cdiv(q.shape[1], block)),
    in_specs=_attention_specs,
    out_specs=_queries,
)
def _attend(
    q: jax.Ref, k: jax.Ref, v: jax.Ref, out: jax.Ref, *, scale: float, causal: bool, block: int
) -> None:
    """Each block of keys updates a running maximum, sum and result. Queries lie along the last
    axis, so that the softmax's reductions are sums of whole vectors."""
    dtype, keys = wide(q.dtype), min(_KEYS, k.shape[0])
    queries = (q[...].astype(dtype) * scale).T
    position = program_id(2) * block + jnp.arange(block, dtype=np.int32)

    def step(j: Array | int, carry: PyTree) -> PyTree:
        top, total, result = carry
        key = (j * keys + jnp.arange(keys, dtype=np.int32))[:, None]
        exists = key < k.shape[0]
        k_j, v_j = (load(ref, ds(j * keys, keys), mask=exists).astype(dtype) for ref in (k, v))
        visible = exists & (key <= position[None]) if causal else exists
        scores = jnp.where(visible, dot(k_j, queries), -np.inf)
        new_top = lax.stop_gradient(jnp.maximum(top, scores.max(0, keepdims=True)))
        shift = jnp.where(new_top == -np.inf, 0, new_top)  # No key may have been live so far.
        weights, decay = jnp.exp(scores - shift), jnp.exp(top - shift)
        total = total * decay + weights.sum(0, keepdims=True)
        return new_top, total, result * decay + dot(v_j, weights, trans_a=True)

    count = cdiv(k.shape[0], keys)
    if causal:
        count = jnp.minimum(count, lax.div(program_id(2) * block + block - 1, np.int32(keys)) + 1)
    start = (
        jnp.full((1, block), -np.inf, dtype),
        jnp.zeros((1, block), dtype),
        jnp.zeros_like(queries),
    )
    _, total, result = lax.fori_loop(np.int32(0), count, step, start)
    out[...] = (result / total).T.astype(out.dtype)


def attention(
    query: Float[ArrayLike, "*batch length heads width"],
    key: Float[ArrayLike, "*batch keys key_heads width"],
    value: Float[ArrayLike, "*batch keys key_heads width"],
    *,
    scale: float | None = None,
    is_causal: bool = True,
) -> Float[Array, "*batch length heads width"]:
    """Attention with no matrix of scores in memory, laid out as `jax.nn.dot_product_attention` is.

    It is causal unless `is_causal=False`. Heads may share a key head, in equal groups. `scale` is
    `1 / sqrt(width)` by default.
    """
    query = checked("attention", "query", query, np.floating, (..., "length", "heads", "width"))
    *batch, length, heads, width = query.shape
    key = checked("attention", "key", key, np.floating, (*batch, "keys", "key_heads", width))
    value = checked("attention", "value", value, np.floating, key.shape)
    if not query.size or not key.size:
        return jnp.zeros_like(query)
    if heads % key.shape[-2]:
        raise ValueError(
            f"attention: `query` has {heads} heads, which is no multiple of the {key.shape[-2]} of "
            "`key`. Give each key head the same number of query heads."
        )
    flat = (x.reshape(-1, *x.shape[-3:]) for x in (query, key, value))
    if isinstance(scale, jax.core.Tracer):
        number("attention", "scale", scale)
    scale = width**-0.5 if scale is None else float(scale)
    return _attend(*flat, scale=scale, causal=is_causal, block=min(_QUERIES, length)).reshape(
        query.shape
    )
