"""Ops that gather rows which the data picks."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxext.kernels import kernel
from jaxext.ops._blocks import block_rows, home_of, my_rows, row_grid
from jaxext.ops._common import as_rows, checked, compiled, index_option, signed, size, sums
from jaxext.primitives import atomic_add, load, program_id, store


@kernel(
    out_shape=lambda src, dst, w, x, *, nodes, block: sums((nodes, x.shape[1]), x.dtype),
    grid=row_grid,
)
def _propagate(
    src: jax.Ref,
    dst: jax.Ref,
    w: jax.Ref | None,
    x: jax.Ref,
    out: jax.Ref,
    *,
    nodes: int,
    block: int,
) -> None:
    edge, live = my_rows(block, src.shape[0])
    rows = load(x, load(src, edge, mask=live), mask=live[:, None]).astype(out.dtype)
    if w is not None:
        rows *= load(w, edge, mask=live).astype(out.dtype)[:, None]
    atomic_add(out, load(dst, edge, mask=live), rows, mask=live[:, None])


@compiled("num_nodes")
def gather_scatter(
    x: Float[ArrayLike, " nodes *rest"],
    src: Int[ArrayLike, " edges"],
    dst: Int[ArrayLike, " edges"],
    weights: Float[ArrayLike, " edges"] | None = None,
    num_nodes: int | None = None,
) -> Float[Array, " num_nodes *rest"]:
    """Message passing: `out[dst] += weights * x[src]`, with no array of messages.

    `num_nodes` is `len(x)` by default. Negative indices count from the end. A `dst` out of range
    is dropped, and a `src` out of range reads NaN.
    """
    x = checked("gather_scatter", "x", x, np.floating, (..., "nodes"))
    src = checked("gather_scatter", "src", src, np.integer, ("edges",))
    dst = checked("gather_scatter", "dst", dst, np.integer, src.shape)
    if weights is not None:
        weights = checked("gather_scatter", "weights", weights, np.floating, src.shape)
        x = x.astype(jnp.result_type(x, weights))
    nodes = len(x) if num_nodes is None else size("gather_scatter", "num_nodes", num_nodes)
    rows = as_rows(x)
    out = _propagate(src, dst, weights, rows, nodes=nodes, block=block_rows(src, rows.shape[1]))
    return out.astype(x.dtype).reshape(nodes, *x.shape[1:])


@kernel(
    out_shape=lambda ids, w, table, **_: sums((len(ids), table.shape[1]), table.dtype),
    grid=row_grid,
)
def _bags(
    ids: jax.Ref,
    w: jax.Ref | None,
    table: jax.Ref,
    out: jax.Ref,
    *,
    mode: str,
    padding: int | None,
    block: int,
) -> None:
    bag, live = my_rows(block, ids.shape[0])
    members = load(ids, bag, mask=live[:, None])
    real = live[:, None] & (
        jnp.ones(members.shape, bool) if padding is None else members != padding
    )
    rows = load(table, members, mask=real[..., None]).astype(out.dtype)
    if w is not None:
        rows *= load(w, bag, mask=real).astype(out.dtype)[..., None]
    count = real.sum(1, keepdims=True).astype(out.dtype)
    if mode == "max":
        pooled = jnp.where(count > 0, rows.max(1, where=real[..., None], initial=-np.inf), 0)
    else:
        pooled = rows.sum(1) / (jnp.maximum(count, 1) if mode == "mean" else 1)
    store(out, bag, pooled, mask=live[:, None])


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
    ids = signed(as_rows(indices, indices.ndim - 1))
    padding = index_option("embedding_bag", "padding_idx", padding_idx, indices)
    if weights is not None:
        weights = checked("embedding_bag", "weights", weights, np.floating, indices.shape)
        table, weights = table.astype(jnp.result_type(table, weights)), weights.reshape(ids.shape)
    block = block_rows(ids, ids.shape[1] * table.shape[1])
    out = _bags(ids, weights, table, mode=mode, padding=padding, block=block)
    return out.astype(table.dtype).reshape(*indices.shape[:-1], table.shape[1])


@kernel(
    out_shape=lambda indptr, indices, data, x: sums((len(indptr) - 1, x.shape[1]), x.dtype),
    grid=lambda indptr, *_: len(indptr) - 1,
)
def _csr(indptr: jax.Ref, indices: jax.Ref, data: jax.Ref, x: jax.Ref, out: jax.Ref) -> None:
    row = program_id(0)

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
    dtype = jnp.result_type(data, x)
    rows, count = as_rows(x).astype(dtype), len(indptr) - 1
    if home_of(data) == "cache":
        out = _csr(signed(indptr), indices, data, rows)
    else:  # Rows of unequal length would wait for the longest, so each entry is an edge.
        starts = jnp.zeros(len(data), np.int32).at[signed(indptr)].add(1, mode="drop").cumsum()
        row = jnp.where(starts > 0, starts - 1, count)
        block = block_rows(data, rows.shape[1])
        out = _propagate(indices, row, data, rows, nodes=count, block=block)
    return out.astype(dtype).reshape(count, *x.shape[1:])
