"""Ops that gather rows which the data picks."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxext.ops import _names
from jaxext.ops._blocks import NARROWEST, block_rows, home_of
from jaxext.ops._common import checked, compiled, differs, index_option, signed, size, sums
from jaxext.ops._dispatch import with_names
from jaxext.ops._grid import Grid, on_grid, row_grid
from jaxext.ops._pieces import AxisPieces, pieces_of, replicated
from jaxext.primitives import atomic_add, load, store


def _columns_of(table: Array, reads: int) -> AxisPieces:
    work = reads * math.prod(table.shape[1:])
    return pieces_of([table], 1, table.ndim, least=NARROWEST, work=work)


@on_grid("rows", "rows", "rows", ": columns", out=": columns")
def _propagate(
    src: Ref, dst: Ref, w: Ref | None, x: Ref, out: Ref, grid: Grid, **_: object
) -> None:
    edge, exists = grid.my_rows(src.shape[0])
    node = load(dst, edge, mask=exists)
    # A dropped edge reads the first row and adds nothing, so it may have any `src` and weight.
    live = exists & (node >= 0) & (node < out.shape[0])
    source = jnp.where(live, load(src, edge, mask=exists), 0)
    rows = load(x, source, mask=exists[:, None]).astype(out.dtype)
    if w is not None:
        rows *= load(w, edge, mask=exists).astype(out.dtype)[:, None]
    # The clip changes no live lane, and spares the access a range check of its own.
    atomic_add(out, jnp.clip(node, 0, max(out.shape[0] - 1, 0)), rows, mask=live[:, None])


def _pass_messages(x: Array, src: Array, dst: Array, weights: Array | None, nodes: int) -> Array:
    edges, columns = pieces_of([src, dst, weights], 0, 1), _columns_of(x, len(src))
    block = block_rows(src, edges.length, columns.length)
    lists = jax.tree.map(edges.split, (src, signed(dst), weights))
    like = sums((nodes, *columns.split_shape), x.dtype)
    out = _propagate(*lists, columns.split(x, 1), like=like, grid=row_grid(edges, block, columns))
    return columns.join(out.astype(x.dtype), 1)


@with_names(_names.gather_scatter)
@compiled("num_nodes")
def gather_scatter(
    x: Float[ArrayLike, " nodes *rest"],
    src: Int[ArrayLike, " edges"],
    dst: Int[ArrayLike, " edges"],
    weights: Float[ArrayLike, " edges"] | None = None,
    num_nodes: int | None = None,
) -> Float[Array, " num_nodes *rest"]:
    """Message passing: `out[dst] += weights * x[src]`, with no array of messages.

    `num_nodes` is `len(x)` by default. An edge whose `dst` is outside `[0, num_nodes)` is dropped,
    as in `segment_sum`. A negative `src` counts from the end, and one out of range reads NaN.
    """
    x = checked("gather_scatter", "x", x, np.floating, (..., "nodes"))
    src = checked("gather_scatter", "src", src, np.integer, ("edges",))
    dst = checked("gather_scatter", "dst", dst, np.integer, src.shape)
    if weights is not None:
        weights = checked("gather_scatter", "weights", weights, np.floating, src.shape)
        x = x.astype(jnp.result_type(x, weights))
    nodes = len(x) if num_nodes is None else size("gather_scatter", "num_nodes", num_nodes)
    return _pass_messages(x, src, dst, weights, nodes)


@on_grid("rows", "rows", ": columns", out="rows : columns")
def _bags(
    ids: Ref,
    w: Ref | None,
    table: Ref,
    out: Ref,
    mode: str,
    padding: int | None,
    grid: Grid,
    **_: object,
) -> None:
    bag, live = grid.my_rows(ids.shape[0])
    members = load(ids, bag, mask=live[:, None])
    real = live[:, None] & differs(members, padding)
    rows = load(table, members, mask=real[..., None]).astype(out.dtype)
    if w is not None:
        rows *= load(w, bag, mask=real).astype(out.dtype)[..., None]
    count = real.sum(1, keepdims=True).astype(out.dtype)
    if mode == "max":
        pooled = jnp.where(count > 0, rows.max(1, where=real[..., None], initial=-np.inf), 0)
    else:
        pooled = rows.sum(1) / (jnp.maximum(count, 1) if mode == "mean" else 1)
    store(out, bag, pooled, mask=live[:, None])


@with_names(_names.embedding_bag)
@compiled("mode", "padding_idx")
def embedding_bag(
    table: Float[ArrayLike, "vocabulary width"],
    indices: Int[ArrayLike, "*batch bag"],
    weights: Float[ArrayLike, "*batch bag"] | None = None,
    *,
    mode: str = "sum",
    padding_idx: int | None = None,
) -> Float[Array, "*batch width"]:
    """Pool the rows `weights * table[indices]` of each bag by `"sum"`, `"mean"` or `"max"`.

    Indices equal to `padding_idx` do not count, and a bag with no others gives zeros.
    """
    table = checked("embedding_bag", "table", table, np.floating, ("vocabulary", "width"))
    indices = checked("embedding_bag", "indices", indices, np.integer, (..., "bag"))
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"embedding_bag: `mode` is {mode!r}. Use 'sum', 'mean' or 'max'.")
    padding = index_option("embedding_bag", "padding_idx", padding_idx, indices)
    if weights is not None:
        weights = checked("embedding_bag", "weights", weights, np.floating, indices.shape)
        table = table.astype(jnp.result_type(table, weights))
    columns = _columns_of(table, indices.size)
    width = indices.shape[-1] * columns.length
    bags = pieces_of([indices, weights], 0, indices.ndim - 1).in_place(width)
    block = block_rows(indices, bags.length, width)
    lists = jax.tree.map(bags.split, (signed(indices), weights))
    like = sums((*bags.split_shape, *columns.split_shape), table.dtype)
    grid = row_grid(bags, block, columns)
    out = _bags(*lists, columns.split(table, 1), mode=mode, padding=padding, like=like, grid=grid)
    return columns.join(bags.join(out.astype(table.dtype)), indices.ndim - 1)


@on_grid(":", ":", ":", ": columns", out=": columns")
def _csr(indptr: Ref, indices: Ref, data: Ref, x: Ref, out: Ref, grid: Grid, **_: object) -> None:
    (row,) = grid.ids("row")

    def add(k: Array | int, total: Array) -> Array:
        return total + data[k].astype(out.dtype) * x[indices[k]].astype(out.dtype)

    out[row] = lax.fori_loop(indptr[row], indptr[row + 1], add, jnp.zeros(x.shape[1], out.dtype))


@compiled()
def csr_matvec(
    data: Float[ArrayLike, " nonzeros"],
    indices: Int[ArrayLike, " nonzeros"],
    indptr: Int[ArrayLike, " rows_plus_1"],
    x: Float[ArrayLike, " columns *rest"],
) -> Float[Array, " rows *rest"]:
    """A sparse matrix in SciPy's CSR layout, times a vector or a matrix."""
    data = checked("csr_matvec", "data", data, np.floating, ("nonzeros",))
    indices = checked("csr_matvec", "indices", indices, np.integer, data.shape)
    indptr = checked("csr_matvec", "indptr", indptr, np.integer, ("rows + 1",))
    x = checked("csr_matvec", "x", x, np.floating, (..., "columns"))
    if not len(indptr):
        raise ValueError("csr_matvec: `indptr` is empty. A matrix with no rows has `indptr=[0]`.")
    x, count, indptr = x.astype(jnp.result_type(data, x)), len(indptr) - 1, signed(indptr)
    # The next two cases pass a message from each entry's column to its row. An entry that lies
    # before the first row gets the row -1, which drops it.
    if pieces_of([data, indices], 0, 1).outer:  # A shard of the entries may start within a row.
        at = jnp.arange(len(data), dtype=indptr.dtype)
        starts = jnp.searchsorted(replicated(indptr), at, side="right")
        return _pass_messages(x, indices, starts - 1, data, count)
    if home_of(data) != "cache":  # Rows of unequal length would wait for the longest.
        starts = jnp.zeros(len(data), np.int32).at[replicated(indptr)].add(1, mode="drop").cumsum()
        return _pass_messages(x, indices, starts - 1, data, count)
    columns = _columns_of(x, len(data))
    like = sums((count, *columns.split_shape), x.dtype)
    grid = Grid.of(columns=columns.outer, row=[count])
    out = _csr(indptr, indices, data, columns.split(x, 1), like=like, grid=grid)
    return columns.join(out.astype(x.dtype), 1)
