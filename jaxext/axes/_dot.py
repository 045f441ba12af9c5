"""Contraction by name."""

from typing import Any, cast

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from jaxext.axes._axis import AxisSelection, as_selectors, describe, name_of, position, union
from jaxext.axes._named import N, Named, as_named
from jaxext.axes._placement import by_name
from jaxext.axes._shapes import rearrange

_UNSET: Any = object()


def dot(
    *arrays: N | ArrayLike | AxisSelection | None,
    axis: object = _UNSET,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_axes: Any = None,
) -> N:
    """Multiply arrays by name and sum over `axis`: one axis, several, or all if it is None.

    Write `dot(x, w, axis="embed")` or `dot("embed", x, w)`. Other shared axes are batch axes. The
    result has its axes in order of first appearance, or as `out_axes` says (see `rearrange`).
    """
    if axis is _UNSET:
        if not arrays or isinstance(arrays[0], Named):
            raise TypeError("dot needs the axes to sum over, as in dot(x, w, axis='embed').")
        axis, arrays = arrays[0], arrays[1:]
    if not arrays:
        raise TypeError("dot needs at least one array, as in dot(x, w, axis='embed').")
    operands: list[N] = [as_named(cast(N, array)) for array in arrays]
    every = union(*(operand.axes for operand in operands))
    summed = every if axis is None else as_selectors(axis)
    for one in summed:
        if position(every, one, "the arrays") is None:
            raise ValueError(
                f"No array has the axis {name_of(one)!r} to sum over. They have {describe(every)}."
            )
    names = list(dict.fromkeys(name for operand in operands for name in operand.axis_names))
    kept = [name for name in names if name not in map(name_of, summed)]

    def einsum(*arrays: Array) -> Array:
        arguments: list[Any] = []
        for x, operand in zip(arrays, operands, strict=True):
            arguments += [x, list(map(names.index, operand.axis_names))]
        arguments.append(list(map(names.index, kept)))
        return jnp.einsum(
            *arguments, precision=precision, preferred_element_type=preferred_element_type
        )

    axes = sorted((a for a in every if a.name in kept), key=lambda a: kept.index(a.name))
    product = by_name(axes, operands, einsum, *(operand.array for operand in operands))
    result = type(operands[0])(product, kept)
    return result if out_axes is None else rearrange(result, out_axes)
