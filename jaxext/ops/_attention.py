"""Attention, a block of keys at a time."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxext.ops import _names
from jaxext.ops._blocks import Home, even, home_of, product, span
from jaxext.ops._common import checked, compiled, number, signed, size, wide
from jaxext.ops._dispatch import with_names
from jaxext.ops._grid import Grid, on_grid
from jaxext.ops._pieces import AxisPieces, pieces_of, replicated
from jaxext.primitives import cdiv, ds, load

_ARRAY_SCORES = 2**24  # For one head, so that XLA can take a long sequence in pieces.
_FEWEST_QUERIES = 128  # Each block of queries reads all the keys.
_FAR = 2**29  # No position is as large, and sums of a few of them do not overflow.

#: How far before and after its position a query sees, if there is a limit.
_Window = tuple[int | None, int | None]


class _Extras(NamedTuple):
    """What narrows or shifts the scores: arrays outside the kernel, and refs in it."""

    bias: PyTree
    mask: PyTree
    query_segments: PyTree
    key_segments: PyTree
    query_offset: PyTree
    query_lengths: PyTree
    key_lengths: PyTree


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """A query sees the keys from `before` positions before its own to `after` after it.

    A step takes `keys` keys, a piece has `length` queries, and `group` neighbouring heads share a
    key head.
    """

    scale: float
    before: int | None
    after: int | None
    home: Home
    keys: int
    length: int
    group: int


_QUERIES = "batch queries block key_heads heads"


def _specs(q: Array, k: Array, v: Array, extras: _Extras, *, grid: Grid, tiling: _Tiling) -> PyTree:
    heads = "key_heads" if "key_heads" in grid.names else "heads"
    keys = grid.spec(k, f"batch : {heads}", heads=tiling.group)
    layouts = ["batch key_heads heads queries block"] * 2 + ["batch queries block"] + ["batch"] * 4
    return [grid.spec(q, _QUERIES), keys, keys, _Extras(*map(grid.spec, extras, layouts))]


@on_grid(out=_QUERIES, like_input=0, in_specs=_specs, num_warps=8, num_stages=2)
def _attend(q: Ref, k: Ref, v: Ref, extras: _Extras, out: Ref, grid: Grid, tiling: _Tiling) -> None:
    """Each block of keys updates a running maximum, sum and result.

    On a CPU the queries lie along the last axis, so that reductions are sums of whole vectors.
    """
    dtype, step, blocks = wide(q.dtype), tiling.keys, cdiv(k.shape[0], tiling.keys)
    axis = 0 if tiling.home == "cache" else 1  # The axis of the keys in a tile of scores.

    def laid(x: Array) -> Array:
        """A tile with queries along its first axis, in this back end's orientation, or back."""
        return x if axis else x.T

    def times(a: Array, b: Array) -> Array:
        return product(*((a, b) if axis else (b, a)), q.dtype, tiling.home)

    queries = laid(q[...].astype(dtype) * tiling.scale if axis == 0 else q[...])

    offset = 0 if extras.query_offset is None else extras.query_offset[...]
    first_row = grid.ids("block")[0] * grid.block
    for piece in grid.ids("queries"):
        first_row += piece * tiling.length
    row = laid((first_row + jnp.arange(grid.block, dtype=np.int32))[:, None])
    position, least = row + offset, first_row + offset
    length = k.shape[0]
    if extras.key_lengths is not None:
        length = jnp.minimum(extras.key_lengths[...], length)

    def block_of(ref: Ref, j: Array | int) -> Array:
        if ref.shape[1] == 1:
            return laid(ref[...])
        exists = span(j, step, k.shape[0])[1][None]
        return laid(load(ref, (slice(None), ds(j * step, step)), mask=exists))

    def visible_in(j: Array | int) -> Array:
        key, exists = span(j, step, k.shape[0])
        key = laid(key[None])
        visible = key < length
        if tiling.after is not None:
            visible &= key <= position + tiling.after
        if tiling.before is not None:
            visible &= key >= position - tiling.before
        if extras.query_lengths is not None:
            visible &= row < extras.query_lengths[...]
        if extras.key_segments is not None:
            theirs = load(extras.key_segments, ds(j * step, step), mask=exists)
            visible &= laid(extras.query_segments[...][:, None]) == laid(theirs[None])
        return visible if extras.mask is None else visible & block_of(extras.mask, j)

    def update(j: Array | int, carry: PyTree = None) -> PyTree:
        live = span(j, step, k.shape[0])[0][:, None] < length
        k_j, v_j = (load(ref, ds(j * step, step), mask=live) for ref in (k, v))
        if axis:
            scores = times(queries, k_j.T) * tiling.scale
        else:
            scores, v_j = times(queries, k_j.astype(dtype)), v_j.astype(dtype).T
        if extras.bias is not None:
            scores += block_of(extras.bias, j).astype(dtype)
        visible, lowest = visible_in(j), np.finfo(dtype).min
        fixed, scores = lax.stop_gradient(scores), jnp.where(visible, scores, -np.inf)
        # No key may have been live so far, and the shift must be finite all the same. For XLA, a
        # step after the reduction would be one more launch.
        if tiling.home == "arrays":
            top = jnp.where(visible, jnp.maximum(fixed, lowest), lowest).max(axis, keepdims=True)
        else:
            top = jnp.maximum(lax.stop_gradient(scores).max(axis, keepdims=True), lowest)
        top = lax.stop_gradient(top if carry is None else jnp.maximum(carry[0], top))
        weights = jnp.exp(scores - top)
        total, result = weights.sum(axis, keepdims=True), times(weights, v_j)
        if carry is None:
            return top, total, result
        decay = jnp.exp(carry[0] - top)
        return top, carry[1] * decay + total, carry[2] * decay + result

    def update_if_live(j: Array | int, carry: PyTree) -> PyTree:
        return lax.cond(visible_in(j).any(), update, lambda j, carry: carry, j, carry)

    if blocks == 1:
        state = update(0)
    else:
        zeros = jnp.zeros(row.shape, dtype)
        state = zeros - np.inf, zeros, jnp.zeros(queries.shape, dtype)
        start = 0 if tiling.before is None else least - tiling.before
        end = length
        if tiling.after is not None:
            end = jnp.minimum(end, least + grid.block + tiling.after)
        if extras.query_lengths is not None:
            end = jnp.where(first_row < extras.query_lengths[...], end, 0)
        has_holes = extras.mask is not None or extras.key_segments is not None
        first = jnp.clip(lax.div(jnp.int32(start), np.int32(step)), 0, blocks)
        last = jnp.clip(lax.div(jnp.int32(end + step - 1), np.int32(step)), 0, blocks)
        state = lax.fori_loop(first, last, update_if_live if has_holes else update, state)
    _, total, result = state
    # A total is 0, where the result is too, or else at least 1, which this does not change.
    out[...] = laid(result / (total + np.finfo(dtype).eps / 4)).astype(out.dtype)


def _broadcastable(name: str, x: ArrayLike, kind: type, shape: tuple[int, ...]) -> Array:
    """An argument with the rank of `shape`, and each size equal to that one's or 1."""
    x = checked("attention", name, x, kind)
    extra = max(x.ndim - len(shape), 0)
    found = (1,) * (len(shape) - x.ndim) + x.shape
    if any(n not in (1, m) for n, m in zip(found, (1,) * extra + shape, strict=True)):
        raise ValueError(
            f"attention: `{name}` has the shape {x.shape}, which does not broadcast to {shape}."
        )
    return x.reshape(found[extra:])


def _integers(name: str, x: ArrayLike, batch: tuple[int, ...], *rest: int) -> Array:
    return jnp.broadcast_to(_broadcastable(name, x, np.integer, batch + rest), batch + rest)


def _positions(name: str, x: ArrayLike | None, batch: tuple[int, ...]) -> Array | None:
    if x is None:
        return None
    return jnp.clip(signed(_integers(name, x, batch)), -_FAR, _FAR).astype(np.int32)


def _segments(
    ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None,
    offset: Array | None,
    batch: tuple[int, ...],
    length: int,
    keys: int,
) -> tuple[Array | None, Array | None]:
    if ids is None:
        return None, None
    if isinstance(ids, tuple):
        if len(ids) != 2:
            raise ValueError(
                f"attention: `segment_ids` is a tuple of {len(ids)}. Pass one array, or a pair: "
                "the ids of the queries and those of the keys."
            )
        mine = _integers("segment_ids[0]", ids[0], batch, length)
        return mine, _integers("segment_ids[1]", ids[1], batch, keys)
    if length > keys:
        raise ValueError(
            f"attention: `segment_ids` gives the ids of {keys} keys, but there are {length} "
            "queries. Pass a pair: the ids of the queries and those of the keys."
        )
    theirs = replicated(_integers("segment_ids", ids, batch, keys))
    if offset is None:
        return theirs[..., :length], theirs
    at = offset[..., None] + jnp.arange(length, dtype=np.int32).reshape((1,) * len(batch) + (-1,))
    return jnp.take_along_axis(theirs, jnp.clip(at, 0, keys - 1), -1), theirs


def _window(sizes: int | tuple[int, int] | None, is_causal: bool) -> _Window:
    if sizes is None:
        return None, 0 if is_causal else None
    pair = sizes if isinstance(sizes, tuple | list) and len(sizes) == 2 else (sizes, sizes)
    before, after = (min(size("attention", "local_window_size", n), _FAR) for n in pair)
    return before, 0 if is_causal else after


def _blocks(home: Home, query: Array, length: int, keys: int) -> tuple[int, int]:
    """The queries of one program, and the keys of one step."""
    width = query.shape[-1]
    if home == "arrays":
        return even(length, max(_ARRAY_SCORES // keys, 128)), keys
    most = 128, 128
    if home == "registers":  # The largest blocks whose gradient does not spill.
        most = (32, 32) if width <= 128 else (16, 16)
        if width * query.dtype.itemsize <= 128:
            most = 64, 32
    return min(most[0], length), min(most[1], keys)


def _head_pieces(query: Array, key: Array) -> AxisPieces:
    """Where the key heads may be sharded, each gets a piece: the query heads that share it."""
    axis = query.ndim - 2
    heads, key_heads = (pieces_of([x], axis, axis + 1) for x in (query, key))
    is_split = key_heads.outer and key.shape[axis] < query.shape[axis]
    if is_split and heads.spec in (key_heads.spec, (None,)):
        return dataclasses.replace(heads, counts=key_heads.shape)
    return dataclasses.replace(heads, counts=(1,))


def _split_scores(x: Array | None, *groups: AxisPieces) -> Array | None:
    """Split the leading axes, a group at a time. A group along which `x` is broadcast stays so."""
    if x is None:
        return None
    axis = 0
    for group in groups:
        before, after = x.shape[:axis], x.shape[axis + len(group.shape) :]
        if math.prod(x.shape[axis : axis + len(group.shape)]) == 1:
            x = x.reshape(before + (1,) * (len(group.outer) + 1) + after)
        else:
            x = group.split(group.broadcast(x, axis), axis)
        axis += len(group.outer) + 1
    return x


def _run(q: Array, k: Array, v: Array, extras: _Extras, scale: float, window: _Window) -> Array:
    rank, home, keys = q.ndim - 3, home_of(q), k.shape[-3]
    batch, heads = pieces_of([q, k, v], 0, rank).in_place(), _head_pieces(q, k)
    work = max(math.prod(q.shape[:-1]) * keys, k.size)
    rows = pieces_of([q], rank, rank + 1, least=_FEWEST_QUERIES, work=work)
    block, step = _blocks(home, q, rows.length, keys)
    tiling = _Tiling(scale, *window, home, step, rows.length, q.shape[-2] // k.shape[-2])
    grid = Grid.of(
        batch=batch.split_shape, key_heads=heads.outer, heads=[heads.length], queries=rows.outer
    ).in_blocks(rows.length, block)
    bias, mask = (_split_scores(x, batch, heads, rows) for x in extras[:2])
    if (mine := extras.query_segments) is not None:
        mine = batch.split(rows.split(mine, rank))
    extras = _Extras(bias, mask, mine, *jax.tree.map(batch.split, extras[3:]))
    q = batch.split(rows.split(heads.split(q, rank + 1), rank))
    out = _attend(q, batch.split(k), batch.split(v), extras, grid=grid, tiling=tiling)
    return heads.join(rows.join(batch.join(out), rank), rank + 1)


@with_names(_names.attention)
@compiled("scale", "is_causal", "local_window_size")
def attention(
    query: Float[ArrayLike, "*batch length heads width"],
    key: Float[ArrayLike, "*batch keys key_heads width"],
    value: Float[ArrayLike, "*batch keys key_heads width"],
    *,
    bias: Float[ArrayLike, "..."] | None = None,
    mask: Bool[ArrayLike, "..."] | None = None,
    scale: float | None = None,
    is_causal: bool = True,
    segment_ids: Int[ArrayLike, "..."] | tuple[ArrayLike, ArrayLike] | None = None,
    query_offset: Int[ArrayLike, "..."] | None = None,
    query_seq_lengths: Int[ArrayLike, "..."] | None = None,
    key_value_seq_lengths: Int[ArrayLike, "..."] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
) -> Float[Array, "*batch length heads width"]:
    """Attention, laid out as `jax.nn.dot_product_attention` is, but causal by default.

    A query sees the keys that every option allows. One that sees none gives zeros.

    Args:
        bias: Added to the scaled scores. It broadcasts to `[*batch, heads, length, keys]`.
        mask: True where a query may see a key. It broadcasts in the same way.
        scale: `1 / sqrt(width)` by default.
        is_causal: A query sees no key after its own position.
        segment_ids: A query sees the keys with its own id. It is `[*batch, keys]`, where a query
            has the id at its position, or a pair of `[*batch, length]` and `[*batch, keys]`.
        query_offset: The position of the first query among the keys, for each of `[*batch]`.
        query_seq_lengths: How many queries are real, for each of `[*batch]`.
        key_value_seq_lengths: How many keys are real. The others are not read.
        local_window_size: How far before and after its position a query sees, as one number or two.
    """
    query = checked("attention", "query", query, np.floating, (..., "length", "heads", "width"))
    batch, (length, heads, width) = query.shape[:-3], query.shape[-3:]
    key = checked("attention", "key", key, np.floating, (*batch, "keys", "key_heads", width))
    value = checked("attention", "value", value, np.floating, key.shape)
    keys, window = key.shape[-3], _window(local_window_size, is_causal)
    offset = _positions("query_offset", query_offset, batch)
    scores = (*batch, heads, length, keys)
    extras = _Extras(
        None if bias is None else _broadcastable("bias", bias, np.floating, scores),
        None if mask is None else _broadcastable("mask", mask, np.bool_, scores),
        *_segments(segment_ids, offset, batch, length, keys),
        offset,
        _positions("query_seq_lengths", query_seq_lengths, batch),
        _positions("key_value_seq_lengths", key_value_seq_lengths, batch),
    )
    if not query.size or not key.size:
        return jnp.zeros_like(query)
    if heads % key.shape[-2]:
        raise ValueError(
            f"attention: `query` has {heads} heads, which is no multiple of the {key.shape[-2]} of "
            "`key`. Give each key head the same number of query heads."
        )
    if isinstance(scale, jax.core.Tracer):
        number("attention", "scale", scale)
    factor = 1 / math.sqrt(width) if scale is None else float(scale)
    return _run(query, key, value, extras, factor, window)
