"""Ops that reduce each row, and read it from memory only once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxext.kernels import BlockSpec, kernel
from jaxext.ops._common import as_rows, block_rows, checked, number, row_grid, sums, wide
from jaxext.primitives import load


def _rows(x: Array, *_: object, block: int, **__: object) -> BlockSpec:
    return BlockSpec((block, x.shape[1]), lambda i: (i, 0))


@kernel(
    out_shape=lambda x, *_, **__: x,
    grid=row_grid,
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
    rows = as_rows(x, x.ndim - 1)
    return _norm(rows, scale, bias, block=block_rows(rows), **static).reshape(x.shape)


def layer_norm(
    x: Float[ArrayLike, "*batch width"],
    scale: Float[ArrayLike, " width"] | None = None,
    bias: Float[ArrayLike, " width"] | None = None,
    *,
    epsilon: float = 1e-5,
) -> Float[Array, "*batch width"]:
    """`jax.nn.standardize(x, epsilon=epsilon) * scale + bias`, in the dtype of `x`."""
    return _normalize("layer_norm", x, scale, bias, center=True, epsilon=epsilon)


def rms_norm(
    x: Float[ArrayLike, "*batch width"],
    scale: Float[ArrayLike, " width"] | None = None,
    *,
    epsilon: float = 1e-5,
) -> Float[Array, "*batch width"]:
    """`x / sqrt(mean(x**2) + epsilon) * scale` over the last axis, in the dtype of `x`."""
    return _normalize("rms_norm", x, scale, None, center=False, epsilon=epsilon)


def _labels(*_: object, block: int) -> BlockSpec:
    return BlockSpec((block,), lambda i: i)


@kernel(
    out_shape=lambda logits, labels, block: sums(labels.shape, logits.dtype),
    grid=row_grid,
    in_specs=lambda logits, labels, block: [_rows(logits, block=block), _labels(block=block)],
    out_specs=_labels,
)
def _cross_entropy(logits: jax.Ref, labels: jax.Ref, out: jax.Ref, *, block: int) -> None:
    rows = logits[...].astype(out.dtype)
    # The result does not depend on the shift.
    top = lax.stop_gradient(rows.max(1, initial=-np.inf))
    label = load(logits, (jnp.arange(block), labels[...])).astype(out.dtype)
    out[...] = jnp.log(jnp.exp(rows - top[:, None]).sum(1)) + (top - label)


def cross_entropy(
    logits: Float[ArrayLike, "*batch classes"], labels: Int[ArrayLike, "*batch"]
) -> Float[Array, "*batch"]:
    """The loss of each example: `-log_softmax(logits)[label]`, in at least 32 bits.

    A negative label counts from the end, and one out of range gives NaN.
    """
    logits = checked("cross_entropy", "logits", logits, np.floating, (..., "classes"))
    labels = checked("cross_entropy", "labels", labels, np.integer, logits.shape[:-1])
    rows = as_rows(logits, labels.ndim)
    return _cross_entropy(rows, labels.ravel(), block=block_rows(rows)).reshape(labels.shape)
