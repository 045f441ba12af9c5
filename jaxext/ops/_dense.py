"""Ops that normalise each row, and read it from memory only once."""

import numpy as np
from jax import Ref, lax
from jaxtyping import Array, ArrayLike, Float

from jaxext.ops import _names
from jaxext.ops._blocks import block_rows
from jaxext.ops._common import checked, compiled, number, wide
from jaxext.ops._dispatch import with_names
from jaxext.ops._grid import on_grid, row_grid
from jaxext.ops._losses import cross_entropy  # noqa: F401  Pickles of 0.1.0 look for it here.
from jaxext.ops._pieces import pieces_of


@on_grid("rows block", ":", ":", out="rows block", like_input=0)
def _norm(
    x: Ref, scale: Ref | None, bias: Ref | None, out: Ref, center: bool, epsilon: float, **_: object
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
    op: str, x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, epsilon: float
) -> Array:
    static = dict(center=op == "layer_norm", epsilon=number(op, "epsilon", epsilon))
    x = checked(op, "x", x, np.floating, (..., "width"))
    scale, bias = (
        None if y is None else checked(op, name, y, np.floating, x.shape[-1:])
        for name, y in (("scale", scale), ("bias", bias))
    )
    rows = pieces_of([x], 0, x.ndim - 1).in_place(x.shape[-1])
    block = block_rows(x, rows.length, x.shape[-1])
    return rows.join(_norm(rows.split(x), scale, bias, grid=row_grid(rows, block), **static))


@with_names(_names.norm)
@compiled("epsilon")
def layer_norm(
    x: Float[ArrayLike, "*batch width"],
    scale: Float[ArrayLike, " width"] | None = None,
    bias: Float[ArrayLike, " width"] | None = None,
    *,
    epsilon: float = 1e-5,
) -> Float[Array, "*batch width"]:
    """`jax.nn.standardize(x, epsilon=epsilon) * scale + bias`, in the dtype of `x`."""
    return _normalize("layer_norm", x, scale, bias, epsilon)


@with_names(_names.norm)
@compiled("epsilon")
def rms_norm(
    x: Float[ArrayLike, "*batch width"],
    scale: Float[ArrayLike, " width"] | None = None,
    *,
    epsilon: float = 1e-5,
) -> Float[Array, "*batch width"]:
    """`x / sqrt(mean(x**2) + epsilon) * scale` over the last axis, in the dtype of `x`."""
    return _normalize("rms_norm", x, scale, None, epsilon)
