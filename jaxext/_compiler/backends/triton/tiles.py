"""Tiles as Triton text. Each axis is padded to a power of two, and the padding holds anything."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxext._compiler.ir.nodes import BOOL, F32, I32
from jaxext.primitives.access import Access

Shape = Sequence[int]

#: Triton's limit on the elements of a tensor.
MAX_ELEMENTS = 2**20


def pad(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def padded(shape: Shape) -> list[int]:
    return [pad(n) for n in shape]


def padded_size(shape: Shape) -> int:
    return math.prod(padded(shape))


def type_name(dtype: np.dtype) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def number(value: Any) -> str:
    value = np.asarray(value)
    if value.dtype.kind in "biu":
        return str(value.item())
    return repr(float(value)) if math.isfinite(float(value)) else f'float("{float(value)}")'


def full(value: Any, dtype: np.dtype, shape: Shape = ()) -> str:
    return f"tl.full({padded(shape)}, {number(np.asarray(value, dtype))}, {type_name(dtype)})"


def literal(value: Any, dtype: np.dtype) -> str:
    """A scalar that stands beside a tensor: a bare number, if Triton reads that as this dtype."""
    plain = dtype == F32 and (abs(value) >= np.finfo(F32).tiny or number(value) == "0.0")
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


def positions(shape: Shape, axis: int) -> str:
    return expand(f"tl.arange(0, {pad(shape[axis])})", [axis], len(shape))


def conjunction(*masks: str | None) -> str | None:
    given = [mask for mask in masks if mask]
    return " & ".join(map(atom, given)) if len(given) > 1 else given[0] if given else None


def real_lanes(shape: Shape, axes: Sequence[int] | None = None) -> str | None:
    """The mask that leaves out the padding along these axes, if there is any."""
    axes = range(len(shape)) if axes is None else axes
    return conjunction(
        *(f"{positions(shape, a)} < {shape[a]}" for a in axes if pad(shape[a]) > shape[a])
    )


def filled(text: str, shape: Shape, fill: np.ndarray, axes: Sequence[int] | None = None) -> str:
    """A tile with `fill` in its padding."""
    real = real_lanes(shape, axes)
    return f"tl.where({real}, {text}, {literal(fill[()], fill.dtype)})" if real else text


def _moving_axes(access: Access) -> list[int | None]:
    return [next((a for a, s in enumerate(dim.strides) if s), None) for dim in access.dims]


def gathered_dims(shape: Shape, access: Access) -> list[int]:
    """The dimensions along which a view moves elements, which Triton cannot do by indexing."""
    return [
        d
        for d, (dim, axis) in enumerate(zip(access.dims, _moving_axes(access)))
        if shape[d] > 1
        and (
            axis is None
            or (dim.offset, dim.strides[axis], pad(access.shape[axis])) != (0, 1, pad(shape[d]))
        )
    ]


def view(text: str, shape: Shape, dtype: np.dtype, access: Access) -> tuple[str, list[int]]:
    """A view before it is broadcast, and its padded shape."""
    axes, now = _moving_axes(access), padded(shape)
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
        text = f"tl.reshape({text}, {[n for n, a in zip(now, axes) if a is not None]})"
    if moving != sorted(moving):
        text = f"tl.permute({text}, {np.argsort(moving).tolist()})"
    small = [pad(n) if a in moving else 1 for a, n in enumerate(access.shape)]
    return expand(text, sorted(moving), len(access.shape)), small


def reshapes_freely(old: Shape, new: Shape) -> bool:
    """Whether reshaping the padded tile puts each real element in its place."""

    def runs(shape: Shape) -> list[tuple[int, int]]:
        """The real and the padded lengths of the stretches that no padding interrupts."""
        found = [(1, 1)]
        for n in reversed([n for n in shape if n > 1]):
            if found[-1][0] != found[-1][1]:
                found.append((1, 1))
            found[-1] = found[-1][0] * n, found[-1][1] * pad(n)
        return found

    return runs(old) == runs(new)
