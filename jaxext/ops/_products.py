"""Products of blocks of large matrices, and the product of groups of rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxext.kernels import kernel, target_of
from jaxext.ops._blocks import LARGEST_TILE, Home, even, home_of, product, span
from jaxext.ops._common import checked, compiled, signed, sums, wide
from jaxext.primitives import atomic_add, cdiv, ds, load, program_id

#: The depth of one product.
_DEPTHS = {"cache": 1024, "registers": 32}
#: Its rows and columns. A block of rows is multiplied once for each group in it, so it is short.
_TILES = {"cache": (96, 512), "registers": (64, 64)}
_FEWEST_COLUMNS = 64

#: An index along one axis, and which of its positions exist if not all do.
Lines = tuple[object, Array | None]


def deep_product(
    x: jax.Ref, w: jax.Ref, rows: Lines, columns: Lines, home: Home, *group: Array
) -> Float[Array, "rows columns"]:
    """`x[rows] @ w[*group, :, columns]`, summed a piece of the depth at a time."""
    depth, dtype = x.shape[1], wide(x.dtype)
    step = max(min(depth, _DEPTHS.get(home, depth)), 1)

    def piece(k: Array | int) -> Array:
        deep, exists = ds(k * step, step), span(k, step, depth)[1]
        live = exists[None] if rows[1] is None else rows[1][:, None] & exists[None]
        a = load(x, (rows[0], deep), mask=live)
        live = exists[:, None] if columns[1] is None else exists[:, None] & columns[1][None]
        b = load(w, (*group, deep, columns[0]), mask=live)
        return product(a, b, x.dtype, home).astype(dtype)

    if depth <= step:
        return piece(0)
    zeros = jnp.zeros_like(jax.eval_shape(piece, 0))
    return lax.fori_loop(0, cdiv(depth, step), lambda k, total: total + piece(k), zeros)


@kernel(
    out_shape=lambda x, w, *_, **__: sums((len(x), w.shape[2]), x.dtype),
    grid=lambda x, w, edges, groups, firsts, *, tile, home: (
        len(groups) if home == "arrays" else len(firsts) - 1,
        cdiv(w.shape[2], tile[1]),
    ),
    num_warps=8,
    num_stages=2,
)
def _grouped(
    x: jax.Ref,
    w: jax.Ref,
    edges: jax.Ref,
    groups: jax.Ref,
    firsts: jax.Ref,
    out: jax.Ref,
    *,
    tile: tuple[int, int],
    home: Home,
) -> None:
    """Visit `v` takes the rows from `edges[v]` to `edges[v + 1]`, of one block and one group."""
    height, width = tile
    columns = ds(program_id(1) * width, width), span(program_id(1), width, w.shape[2])[1]

    def visit(v: Array | int, block: Array) -> None:
        row, exists = span(block, height, x.shape[0])
        rows = ds(block * height, height), exists
        group = jnp.clip(groups[v], 0, w.shape[0] - 1)
        found = deep_product(x, w, rows, columns, home, group)
        mine = exists & (row >= edges[v]) & (row < edges[v + 1]) & (groups[v] < w.shape[0])
        atomic_add(out, (rows[0], columns[0]), found, mask=mine[:, None] & columns[1][None])

    i = program_id(0)
    if home == "arrays":  # XLA runs all visits at once, and needs no loop of unknown length.
        visit(i, jnp.clip(lax.div(edges[i], np.int32(height)), 0, firsts.shape[0] - 2))
    else:
        first, last = (jnp.clip(firsts[k], 0, groups.shape[0]) for k in (i, i + 1))
        lax.fori_loop(first, last, lambda v, _: visit(v, i), None)


@compiled()
def grouped_matmul(
    x: Float[ArrayLike, "rows depth"],
    weights: Float[ArrayLike, "groups depth width"],
    group_sizes: Int[ArrayLike, " groups"],
) -> Float[Array, "rows width"]:
    """Multiply consecutive groups of rows each by its own matrix, as `lax.ragged_dot` does.

    Rows after the last group give zeros. A negative size counts as 0.
    """
    x = checked("grouped_matmul", "x", x, np.floating, ("rows", "depth"))
    weights = checked(
        "grouped_matmul", "weights", weights, np.floating, ("groups", x.shape[1], "n")
    )
    sizes = checked("grouped_matmul", "group_sizes", group_sizes, np.integer, weights.shape[:1])
    (rows, _), (count, _, width) = x.shape, weights.shape
    dtype, home = jnp.result_type(x, weights), home_of(x)
    if not x.size or not weights.size:
        return jnp.zeros((rows, width), dtype)
    if home == "arrays":
        most = min(LARGEST_TILE // x.shape[1], 2**13)
        tile = even(rows, min(cdiv(rows, count), most)), even(width, most)
    else:
        height, most = _TILES[home]
        # Programs of different columns add to different cells of the weights' gradient.
        while most > _FEWEST_COLUMNS and 8 * cdiv(width, most) < target_of(x).processors:
            most //= 2
        tile = min(height, rows), min(most, width)

    add = lambda a, b: a + jnp.minimum(b, rows - a)  # No sum may wrap around.
    sizes = jnp.clip(signed(sizes), 0, rows).astype(np.int32)
    ends = sizes.cumsum() if rows * count < 2**31 else lax.associative_scan(add, sizes)
    starts = jnp.arange(0, rows + tile[0], tile[0], dtype=np.int32)
    edges = jnp.concatenate([jnp.minimum(ends, rows), starts]).sort()
    if home != "arrays":  # Empty groups get no visit.
        edges = jnp.where(jnp.diff(edges, prepend=-1) > 0, edges, starts[-1]).sort()
    groups = (ends[None] <= edges[:-1, None]).sum(1, dtype=np.int32)
    firsts = (edges[None] < jnp.minimum(starts, ends[-1])[:, None]).sum(1, dtype=np.int32)
    arrays = x.astype(dtype), weights.astype(dtype), edges, groups, firsts
    return _grouped(*arrays, tile=tile, home=home).astype(dtype)
