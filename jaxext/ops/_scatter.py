"""Ops that accumulate into cells which the data picks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref
from jaxtyping import Array, ArrayLike, Float, Int, Num

from jaxext.ops._blocks import NARROWEST, block_rows
from jaxext.ops._common import checked, compiled, signed, size, sums
from jaxext.ops._grid import Grid, on_grid, row_grid
from jaxext.ops._pieces import pieces_of
from jaxext.primitives import atomic_add, atomic_max, load


@on_grid("rows", out=":")
def _count(ids: Ref, out: Ref, grid: Grid, **_: object) -> None:
    row, live = grid.my_rows(ids.shape[0])
    bin_ = load(ids, row, mask=live, other=-1)
    atomic_add(out, bin_, 1, mask=(bin_ >= 0) & (bin_ < out.shape[0]))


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
            atomic_add(image, (i, j), (weight_i * weight_j)[:, None] * value, mask=inside[:, None])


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
