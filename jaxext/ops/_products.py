"""Products of blocks of large matrices, and the product of groups of rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Ref, lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxext.kernels import target_of
from jaxext.ops import _names
from jaxext.ops._blocks import LARGEST_TILE, Home, even, home_of, product, span
from jaxext.ops._common import checked, compiled, signed, sums, wide
from jaxext.ops._dispatch import with_names
from jaxext.ops._grid import Grid, on_grid
from jaxext.ops._pieces import pieces_of, replicated
from jaxext.primitives import atomic_add, cdiv, ds, load

#: How much of the summed axis one product of tiles takes.
_DEPTHS = {"cache": 1024, "registers": 32}
#: The rows and columns of that product. Rows are few, as they are multiplied once for each group.
_TILES = {"cache": (96, 512), "registers": (64, 64)}
#: With fewer, a product spends its time on reading the other factor.
FEWEST_ROWS = _FEWEST_COLUMNS = 64

#: An index along one axis, and which of its positions exist if not all do.
Lines = tuple[object, Array | None]


def deep_product(
    x: Ref, w: Ref, rows: Lines, columns: Lines, home: Home, *group: Array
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


@on_grid("rows", ": : columns", *["rows"] * 3, out="rows : columns", num_warps=8, num_stages=2)
def _grouped(
    x: Ref,
    w: Ref,
    edges: Ref,
    groups: Ref,
    firsts: Ref,
    out: Ref,
    grid: Grid,
    tile: tuple[int, int],
    home: Home,
    **_: object,
) -> None:
    """A visit multiplies one block of rows by the matrix of one of the `groups`, and keeps the rows
    between two `edges`."""
    height, width = tile
    (i,), (j,) = grid.ids("down"), grid.ids("across")
    columns = ds(j * width, width), span(j, width, w.shape[2])[1]

    def visit(block: Array, group: Array, low: Array, high: Array) -> None:
        row, exists = span(block, height, x.shape[0])
        rows = ds(block * height, height), exists
        found = deep_product(x, w, rows, columns, home, jnp.clip(group, 0, w.shape[0] - 1))
        mine = exists & (row >= low) & (row < high)
        if home == "arrays":  # XLA computes indices inside its scatter, but a mask apart.
            atomic_add(
                out, (jnp.where(mine, row, x.shape[0]), columns[0]), found, mask=columns[1][None]
            )
        else:
            atomic_add(out, (rows[0], columns[0]), found, mask=mine[:, None] & columns[1][None])

    def listed(v: Array | int, _: None) -> None:
        visit(i, groups[v], edges[v], jnp.where(groups[v] < w.shape[0], edges[v + 1], 0))

    if home == "arrays":  # XLA runs all visits at once, and needs no loop of unknown length.
        group = jnp.clip(groups[i], 0, w.shape[0] - 1)
        block = jnp.clip(i - group, 0, cdiv(x.shape[0], height) - 1)
        visit(block, group, edges[i, 0], edges[i, 1])
    else:
        first, last = (jnp.clip(firsts[k], 0, groups.shape[0]) for k in (i, i + 1))
        lax.fori_loop(first, last, listed, None)


def _visits(ends: Array, rows: int, height: int, home: Home) -> tuple[Array, Array, Array]:
    """The edges of the visits, the group of each, and the first visit of each block of rows.

    For whole arrays, each visit moves on by one block or by one group, so its number is the sum of
    the two, and it has a pair of edges of its own.
    """
    starts = jnp.arange(0, rows + height, height, dtype=np.int32)
    if home == "arrays":
        blocks, inner = len(starts) - 1, jnp.arange(len(ends) - 1, dtype=np.int32)
        lasts = inner + jnp.minimum(lax.div(ends[:-1], np.int32(height)), blocks - 1)
        visits = jnp.arange(blocks + len(inner), dtype=np.int32)
        is_past = lasts[None] < visits[:, None]
        low = jnp.where(is_past, ends[None, :-1], 0).max(1, initial=0)
        high = jnp.where(is_past, ends[None, 1:], 0).max(1, initial=0)
        edges = jnp.stack([low, jnp.maximum(high, ends[0])], 1)
        return edges, is_past.sum(1, dtype=np.int32), starts
    edges = jnp.concatenate([jnp.minimum(ends, rows), starts]).sort()
    # Empty groups get no visit.
    edges = jnp.where(jnp.diff(edges, prepend=-1) > 0, edges, starts[-1]).sort()
    groups = (ends[None] <= edges[:-1, None]).sum(1, dtype=np.int32)
    firsts = (edges[None] < jnp.minimum(starts, ends[-1])[:, None]).sum(1, dtype=np.int32)
    return edges, groups, firsts


@with_names(_names.grouped_matmul)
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
    shape = "groups", x.shape[1], "n"
    weights = checked("grouped_matmul", "weights", weights, np.floating, shape)
    sizes = checked("grouped_matmul", "group_sizes", group_sizes, np.integer, weights.shape[:1])
    (total, depth), count = x.shape, len(weights)
    dtype, home = jnp.result_type(x, weights), home_of(x)
    if not x.size or not weights.size:
        return jnp.zeros((total, weights.shape[2]), dtype)
    work = max(x.size, weights.size, total * weights.shape[2])
    down = pieces_of([x], 0, 1)
    across = pieces_of([weights], 2, 3, least=_FEWEST_COLUMNS, work=work)
    rows, width = down.length, across.length
    if home == "arrays":
        most = min(LARGEST_TILE // depth, 2**13)
        tile = even(rows, min(cdiv(rows, count), most)), even(width, most)
    else:
        height, most = _TILES[home]
        # Programs of different columns add to different cells of the weights' gradient.
        while most > _FEWEST_COLUMNS and 8 * cdiv(width, most) < target_of(x).processors:
            most //= 2
        tile = min(height, rows), min(most, width)

    sizes = jnp.clip(signed(replicated(sizes)), 0, total).astype(np.int32)
    if total * count < 2**31:
        ends = sizes.cumsum()
    else:  # The sums stop at `total`, so that they cannot wrap around.
        ends = lax.associative_scan(lambda a, b: a + jnp.minimum(b, total - a), sizes)
    visits = functools.partial(_visits, rows=rows, height=tile[0], home=home)
    if down.outer:  # Each piece counts from its own first row.
        offsets = jnp.arange(0, total, rows, dtype=np.int32)
        edges, groups, firsts = jax.vmap(visits)(jnp.maximum(ends[None] - offsets[:, None], 0))
    else:
        edges, groups, firsts = visits(ends)
    grid = Grid.of(
        rows=down.outer,
        columns=across.outer,
        down=[groups.shape[-1] if home == "arrays" else firsts.shape[-1] - 1],
        across=[cdiv(width, tile[1])],
    )
    like = sums((*down.split_shape, *across.split_shape), dtype)
    factors = down.split(x.astype(dtype)), across.split(weights.astype(dtype), 2)
    out = _grouped(*factors, edges, groups, firsts, like=like, grid=grid, tile=tile, home=home)
    return across.join(down.join(out.astype(dtype)), 1)
