"""Ops that accumulate into cells which the data picks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref
from jaxtyping import Array, ArrayLike, Float, Int, Num

from jaxext.ops import _names
from jaxext.ops._blocks import NARROWEST, block_rows
from jaxext.ops._common import checked, compiled, signed, size, sums, wide
from jaxext.ops._dispatch import with_names
from jaxext.ops._grid import Grid, on_grid, row_grid
from jaxext.ops._pieces import pieces_of
from jaxext.primitives import atomic_add, atomic_max, load, store


@on_grid("rows", out=":")
def _count(ids: Ref, out: Ref, grid: Grid, **_: object) -> None:
    row, live = grid.my_rows(ids.shape[0])
    bin_ = load(ids, row, mask=live, other=-1)
    atomic_add(out, bin_, 1, mask=(bin_ >= 0) & (bin_ < out.shape[0]))


@with_names(_names.histogram)
@compiled("num_bins")
def histogram(
    indices: Int[ArrayLike, "*shape"],
    num_bins: int,
    weights: Num[ArrayLike, "*shape"] | None = None,
) -> Num[Array, " num_bins"]:
    """Count each integer in `[0, num_bins)`, or sum its `weights`. Others are dropped."""
    indices = checked("histogram", "indices", indices, np.integer)
    bins = size("histogram", "num_bins", num_bins)
    if weights is not None:
        weights = checked("histogram", "weights", weights, np.number, indices.shape)
        return _reduce_segments(atomic_add, weights, indices, bins)
    rows = pieces_of([indices], 0, indices.ndim).in_place(1)
    block = block_rows(indices, rows.length, most=2048)
    ids = rows.split(signed(indices))
    return _count(ids, like=sums((bins,), ids.dtype), grid=row_grid(rows, block))


_TABLE = ": columns"


@on_grid("rows : columns", "rows", _TABLE, out=_TABLE, like_input=2, input_output_aliases={2: 0})
def _segments(data: Ref, ids: Ref, start: Ref, out: Ref, atomic: Callable, grid: Grid) -> None:
    row, live = grid.my_rows(data.shape[0])
    segment = load(ids, row, mask=live)
    rows = load(data, row, mask=live[:, None]).astype(out.dtype)
    atomic(out, segment, rows, mask=(live & (segment >= 0) & (segment < out.shape[0]))[:, None])


def _count_segments(op: str, ids: ArrayLike, count: int | None) -> int:
    if count is not None:
        return count
    try:
        ids = np.asarray(ids)
    except jax.errors.TracerArrayConversionError:
        raise ValueError(f"{op}: `segment_ids` is traced, so pass `num_segments`.") from None
    return int(ids.astype(np.int64).max(initial=-1)) + 1 if ids.dtype.kind in "iu" else 0


@compiled("op", "count")
def _segment(op: str, data: ArrayLike, ids: ArrayLike, count: int) -> Array:
    data = checked(op, "data", data, np.number, (..., "rows"))
    ids = checked(op, "segment_ids", ids, np.integer, data.shape[:1])
    atomic = atomic_add if op == "segment_sum" else atomic_max
    return _reduce_segments(atomic, data, ids, size(op, "num_segments", count))


def _reduce_segments(atomic: Callable, data: Array, ids: Array, count: int) -> Array:
    """`ids` has the leading axes of `data`."""
    rows = pieces_of([data, ids], 0, ids.ndim).in_place(1)
    columns = pieces_of([data], ids.ndim, data.ndim, least=NARROWEST)
    like = sums((count, *columns.shape), data.dtype)
    least = np.iinfo(like.dtype).min if like.dtype.kind in "iu" else -np.inf
    start = jnp.zeros_like(like) if atomic is atomic_add else jnp.full_like(like, least)
    block = block_rows(data, rows.length, columns.length)
    arrays = rows.split(columns.split(data, ids.ndim)), rows.split(signed(ids))
    grid = row_grid(rows, block, columns)
    out = _segments(*arrays, columns.split(start, 1), atomic=atomic, grid=grid)
    return columns.join(out.astype(data.dtype), 1)


@with_names(_names.segments)
def segment_sum(
    data: Num[ArrayLike, " rows *rest"],
    segment_ids: Int[ArrayLike, " rows"],
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
) -> Num[Array, " segments *rest"]:
    """Sum the rows of each segment, as `jax.ops.segment_sum` does.

    Ids outside `[0, num_segments)` are dropped. The two promises are accepted and not needed.
    """
    count = _count_segments("segment_sum", segment_ids, num_segments)
    return _segment("segment_sum", data, segment_ids, count)


@with_names(_names.segments)
def segment_max(
    data: Num[ArrayLike, " rows *rest"],
    segment_ids: Int[ArrayLike, " rows"],
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
) -> Num[Array, " segments *rest"]:
    """The greatest row of each segment, as `jax.ops.segment_max` gives it.

    An empty segment holds the dtype's least value. Ties share the gradient evenly.
    """
    count = _count_segments("segment_max", segment_ids, num_segments)
    return _segment("segment_max", data, segment_ids, count)


def _exponentials(data: Ref, ids: Ref, tops: Ref, grid: Grid) -> tuple[Array, Array, Array]:
    """For a program's rows: their segments, which of them have one, and their weights."""
    row, live = grid.my_rows(data.shape[0])
    segment = load(ids, row, mask=live)
    kept = (live & (segment >= 0) & (segment < tops.shape[0]))[:, None]
    segment = jnp.clip(segment, 0, tops.shape[0] - 1)
    x = load(data, row, mask=live[:, None]).astype(tops.dtype)
    top = tops[segment]
    return segment, kept, jnp.exp(x - jnp.where(top == -np.inf, 0, top))


@on_grid("rows : columns", "rows", _TABLE, out=_TABLE, like_input=2)
def _total_weights(data: Ref, ids: Ref, tops: Ref, out: Ref, grid: Grid) -> None:
    segment, kept, weights = _exponentials(data, ids, tops, grid)
    atomic_add(out, segment, weights, mask=kept)


@on_grid("rows : columns", "rows", _TABLE, _TABLE, out="rows : columns", like_input=0)
def _normalise(data: Ref, ids: Ref, tops: Ref, totals: Ref, out: Ref, grid: Grid) -> None:
    segment, kept, weights = _exponentials(data, ids, tops, grid)
    row, live = grid.my_rows(data.shape[0])
    total = totals[segment]
    found = jnp.where(kept, weights / jnp.where(total == 0, 1, total), 0)
    store(out, row, found.astype(out.dtype), mask=live[:, None])


@compiled("count")
def _softmax(data: ArrayLike, ids: ArrayLike, count: int) -> Array:
    data = checked("segment_softmax", "data", data, np.floating, (..., "rows"))
    ids = checked("segment_softmax", "segment_ids", ids, np.integer, data.shape[:1])
    if not size("segment_softmax", "num_segments", count) or not data.size:
        return jnp.zeros_like(data)
    tops = _reduce_segments(atomic_max, jax.lax.stop_gradient(data), ids, count)
    tops = tops.astype(wide(data.dtype))
    rows = pieces_of([data, ids], 0, 1).in_place(1)
    columns = pieces_of([data], 1, data.ndim, least=NARROWEST)
    grid = row_grid(rows, block_rows(data, rows.length, columns.length), columns)
    arrays = rows.split(columns.split(data, 1)), rows.split(signed(ids)), columns.split(tops, 1)
    totals = _total_weights(*arrays, grid=grid)
    return columns.join(rows.join(_normalise(*arrays, totals, grid=grid)), 1)


@with_names(_names.segment_softmax)
def segment_softmax(
    data: Float[ArrayLike, " rows *rest"],
    segment_ids: Int[ArrayLike, " rows"],
    num_segments: int | None = None,
) -> Float[Array, " rows *rest"]:
    """The softmax over the rows of each segment, as attention over a graph's edges needs it.

    A row whose id is outside `[0, num_segments)` gets 0, as does a segment that is all `-inf`.
    """
    count = _count_segments("segment_softmax", segment_ids, num_segments)
    return _softmax(data, segment_ids, count)


@on_grid("rows", "rows : columns", out=": : columns")
def _splat(points: Ref, values: Ref, image: Ref, grid: Grid, **_: object) -> None:
    shape, (row, live) = image.shape, grid.my_rows(points.shape[0])
    value = load(values, row, mask=live[:, None]).astype(image.dtype)
    corners = []
    for axis in range(2):
        x = load(points, (row, axis), mask=live).astype(image.dtype)
        cell, part = jnp.floor(x).astype(np.int32), x - jnp.floor(x)
        corners.append([(cell, 1 - part), (cell + 1, part)])
    for i, weight_i in corners[0]:
        for j, weight_j in corners[1]:
            inside = live & (i >= 0) & (i < shape[0]) & (j >= 0) & (j < shape[1])
            # The clip changes no live lane, and spares the access a range check of its own.
            pixel = jnp.clip(i, 0, max(shape[0] - 1, 0)), jnp.clip(j, 0, max(shape[1] - 1, 0))
            atomic_add(image, pixel, (weight_i * weight_j)[:, None] * value, mask=inside[:, None])


@compiled("shape")
def splat(
    points: Float[ArrayLike, "n 2"],
    values: Float[ArrayLike, " n *channels"],
    shape: tuple[int, int],
) -> Float[Array, "height width *channels"]:
    """Spread each value bilinearly over the four pixels around its point.

    A point is (row, column), and pixel `[i, j]` lies at `(i, j)`. What falls outside is dropped.
    """
    points = checked("splat", "points", points, np.floating, ("n", 2))
    values = checked("splat", "values", values, np.floating)
    checked("splat", "values", values, shape=(len(points), *values.shape[1:]))
    if np.shape(shape) != (2,):
        raise ValueError(f"splat: `shape` must be (height, width), but it is {shape!r}.")
    shape = size("splat", "shape[0]", shape[0]), size("splat", "shape[1]", shape[1])
    dtype = jnp.result_type(points, values)
    rows = pieces_of([points, values], 0, 1)
    columns = pieces_of([values], 1, values.ndim, least=NARROWEST)
    block = block_rows(values, rows.length, columns.length, most=256)
    like = sums((*shape, *columns.split_shape), dtype)
    arrays = rows.split(points), rows.split(columns.split(values.astype(dtype), 1))
    image = _splat(*arrays, like=like, grid=row_grid(rows, block, columns))
    return columns.join(image.astype(dtype), 2)
