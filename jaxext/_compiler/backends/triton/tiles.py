"""Tiles as Triton text. Each axis is padded to a power of two, and the padding holds anything."""

import math
from collections.abc import Sequence

import numpy as np

from jaxext._compiler.backends.triton.passes.shapes import gathered_dims, moving_axes, pad, padded
from jaxext._compiler.ir.types import BOOL, F32, I32
from jaxext.primitives._access import Access


def type_name(dtype: np.dtype) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def number(value: np.typing.ArrayLike) -> str:
    value = np.asarray(value)
    if value.dtype.kind in "biu":
        return str(value.item())
    return repr(float(value)) if math.isfinite(float(value)) else f'float("{float(value)}")'


def full(value: np.typing.ArrayLike, dtype: np.dtype, shape: Sequence[int] = ()) -> str:
    text = number(np.asarray(value, dtype))
    if text == "-0.0":  # Triton 3.6 would drop its sign.
        bits = full(-(2 ** (8 * dtype.itemsize - 1)), np.dtype(f"i{dtype.itemsize}"), shape)
        return f"{bits}.to({type_name(dtype)}, bitcast=True)"
    return f"tl.full({padded(shape)}, {text}, {type_name(dtype)})"


def literal(value: np.typing.ArrayLike, dtype: np.dtype) -> str:
    """A scalar that stands beside a tensor: a bare number, if Triton reads that as this dtype."""
    value = np.asarray(value)
    plain = dtype == F32 and (np.abs(value) >= np.finfo(F32).tiny or number(value) == "0.0")
    return number(np.asarray(value, dtype)) if plain or dtype == I32 else full(value, dtype)


def atom(text: str) -> str:
    """An expression, in parentheses unless it binds as tightly as a call."""
    depth = 0
    for char in text:
        depth += (char in "([") - (char in ")]")
        if not depth and char in " -~":
            return f"({text})"
    return text


def expand(text: str, axes: Sequence[int], rank: int) -> str:
    """Give a tensor this rank, with its own axes at `axes`."""
    if len(axes) == rank:
        return text
    return f"{atom(text)}[{', '.join(':' if a in axes else 'None' for a in range(rank))}]"


def positions(shape: Sequence[int], axis: int) -> str:
    return expand(f"tl.arange(0, {pad(shape[axis])})", [axis], len(shape))


def conjunction(*masks: str | None) -> str | None:
    given = [mask for mask in masks if mask]
    return " & ".join(map(atom, given)) if len(given) > 1 else next(iter(given), None)


def real_lanes(shape: Sequence[int], axes: Sequence[int] | None = None) -> str | None:
    """The mask that leaves out the padding along these axes, if there is any."""
    axes = range(len(shape)) if axes is None else axes
    return conjunction(
        *(f"{positions(shape, a)} < {shape[a]}" for a in axes if pad(shape[a]) > shape[a])
    )


def filled(
    text: str, shape: Sequence[int], fill: np.ndarray, axes: Sequence[int] | None = None
) -> str:
    """A tile with `fill` in its padding."""
    real = real_lanes(shape, axes)
    return f"tl.where({real}, {text}, {literal(fill[()], fill.dtype)})" if real else text


def view(text: str, shape: Sequence[int], dtype: np.dtype, access: Access) -> tuple[str, list[int]]:
    """A view before it is broadcast, and its padded shape."""
    axes, now = moving_axes(access), padded(shape)
    for d in gathered_dims(shape, access):
        dim, axis = access.dims[d], axes[d]
        now[d] = 1 if axis is None else pad(access.shape[axis])
        if axis is None:
            index = full(dim.offset, I32, now)
        else:
            lane = f"tl.minimum({positions(now, d)}, {access.shape[axis] - 1})"
            index = f"tl.broadcast_to({dim.offset} + {dim.strides[axis]} * {lane}, {now})"
        if dtype == BOOL:
            text = f"tl.gather({atom(text)}.to(tl.int8), {index}, {d}) != 0"
        else:
            text = f"tl.gather({text}, {index}, {d})"
    moving = [a for a in axes if a is not None]
    if not moving:
        return f"{atom(text)}.item()" if shape else text, []
    if len(moving) < len(axes):
        text = f"tl.reshape({text}, {[n for n, a in zip(now, axes, strict=True) if a is not None]})"
    if moving != sorted(moving):
        text = f"tl.permute({text}, {np.argsort(moving).tolist()})"
    small = [pad(n) if a in moving else 1 for a, n in enumerate(access.shape)]
    return expand(text, sorted(moving), len(access.shape)), small
