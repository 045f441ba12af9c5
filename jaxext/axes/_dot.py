"""Contraction by name."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxext.axes._axis import as_selectors, describe, name_of, position, union
from jaxext.axes._named import N
from jaxext.axes._placement import by_name


def contract(
    operands: Sequence[N], axis: object, precision: lax.PrecisionLike, dtype: DTypeLike | None
) -> N:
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
        return jnp.einsum(*arguments, precision=precision, preferred_element_type=dtype)

    axes = sorted((a for a in every if a.name in kept), key=lambda a: kept.index(a.name))
    product = by_name(axes, operands, einsum, *(operand.array for operand in operands))
    return type(operands[0])(product, kept)
