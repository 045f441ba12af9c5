"""Ops that normalise each row, and read it from memory only once."""

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxext.kernels import BlockSpec, kernel
from jaxext.ops._blocks import block_rows
from jaxext.ops._common import checked, compiled, number, wide
from jaxext.ops._grid import Grid, row_grid, shape_of_grid
from jaxext.ops._pieces import pieces_of


def _rows(x: Array, *_: object, grid: Grid, block: int, **__: object) -> BlockSpec | None:
    return grid.spec(x, "rows", ("block", block))


@kernel(
    out_shape=lambda x, *_, **__: x,
    grid=shape_of_grid,
    in_specs=lambda x, *_, **static: [_rows(x, **static), None, None],
    out_specs=_rows,
)
def _norm(
    x: jax.Ref,
    scale: jax.Ref | None,
    bias: jax.Ref | None,
    out: jax.Ref,
    *,
    center: bool,
    epsilon: float,
    grid: Grid,
    block: int,
) -> None:
    rows = x[...].astype(wide(x.dtype))
    if center:
        rows -= rows.mean(1, keepdims=True)
    rows *= lax.rsqrt((rows * rows).mean(1, keepdims=True) + epsilon)
    if scale is not None:
        rows *= scale[...].astype(rows.dtype)[None]
    if bias is not None:
        rows += bias[...].astype(rows.dtype)[None]
    out[...] = rows.astype(out.dtype)


def _normalize(
    op: str,
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    center: bool,
    epsilon: float,
) -> Array:
    static = dict(center=center, epsilon=number(op, "epsilon", epsilon))
    x = checked(op, "x", x, np.floating, (..., "width"))
    scale, bias = (
        None if y is None else checked(op, name, y, np.floating, x.shape[-1:])
        for name, y in (("scale", scale), ("bias", bias))
    )
    rows = pieces_of([x], 0, x.ndim - 1).in_place(x.shape[-1])
    block = block_rows(x, rows.length, x.shape[-1])
    out = _norm(rows.split(x), scale, bias, grid=row_grid(rows, block), block=block, **static)
    return rows.join(out)


@compiled("epsilon")
def layer_norm(
    x: Float[ArrayLike, "*batch width"],
    scale: Float[ArrayLike, " width"] | None = None,
    bias: Float[ArrayLike, " width"] | None = None,
    *,
    epsilon: float = 1e-5,
) -> Float[Array, "*batch width"]:
    """`jax.nn.standardize(x, epsilon=epsilon) * scale + bias`, in the dtype of `x`."""
    return _normalize("layer_norm", x, scale, bias, center=True, epsilon=epsilon)


@compiled("epsilon")
def rms_norm(
    x: Float[ArrayLike, "*batch width"],
    scale: Float[ArrayLike, " width"] | None = None,
    *,
    epsilon: float = 1e-5,
) -> Float[Array, "*batch width"]:
    """`x / sqrt(mean(x**2) + epsilon) * scale` over the last axis, in the dtype of `x`."""
    return _normalize("rms_norm", x, scale, None, center=False, epsilon=epsilon)
