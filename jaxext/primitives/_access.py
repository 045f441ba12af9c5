"""The one normal form of every index: which cell of an array each lane touches."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int


@dataclasses.dataclass(frozen=True)
class Dim:
    """A lane's coordinate along one dimension of an array.

    The lane at position `p` has the coordinate `offset + sum(strides * p) + index[p]`, where the
    operand `index` exists if `dynamic`. It is a scalar, or has the lanes' rank and broadcasts.

    Attributes:
        wraps: A coordinate in `[-n, 0)` counts from the end. Only a bare operand wraps.
        limits: The least and greatest value of the operand, where they are known.
    """

    offset: int
    strides: tuple[int, ...]
    dynamic: bool = False
    wraps: bool = False
    limits: tuple[int, int] | None = None

    def span(self, shape: Sequence[int]) -> tuple[int, int]:
        """The least and greatest coordinate without the operand."""
        steps = [stride * max(n - 1, 0) for stride, n in zip(self.strides, shape, strict=False)]
        low, high = sum(min(s, 0) for s in steps), sum(max(s, 0) for s in steps)
        return self.offset + low, self.offset + high

    def reach(self, shape: Sequence[int]) -> tuple[int, int] | None:
        """The least and greatest coordinate, if known."""
        low, high = self.span(shape)
        if not self.dynamic:
            return low, high
        return self.limits and (low + self.limits[0], high + self.limits[1])

    def inside(self, shape: Sequence[int], size: int) -> bool:
        """Whether every lane is known to lie in `[0, size)`."""
        reach = self.reach(shape)
        return reach is not None and reach[0] >= 0 and reach[1] < size


@dataclasses.dataclass(frozen=True)
class Access:
    """The shape of the lanes, and a `Dim` for each dimension of the array."""

    shape: tuple[int, ...]
    dims: tuple[Dim, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "Access":
        """Every cell of an array, in order."""
        return _whole(tuple(shape))

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.dims))

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    def spread(self, indices: Sequence[Any]) -> list[Any]:
        """The operand of each dimension, or `None`, from the operands of the dynamic ones."""
        rest = iter(indices)
        return [next(rest) if dim.dynamic else None for dim in self.dims]

    def still_axes(self, indices: Sequence[Any]) -> tuple[int, ...]:
        """The axes along which several lanes lie, and no coordinate moves."""
        moving = {a for index in indices for a, n in enumerate(index.shape) if n > 1}
        moving |= {a for dim in self.dims for a, stride in enumerate(dim.strides) if stride}
        return tuple(a for a, n in enumerate(self.shape) if n > 1 and a not in moving)

    def coordinates(
        self, sizes: Sequence[int], indices: Sequence[Int[Array, "..."]]
    ) -> tuple[list[Int[Array, "..."]], Bool[Array, "..."] | None]:
        """Each lane's coordinates, and which lanes are in range (`None` if all are known to be)."""
        coordinates, valid = [], None
        for dim, index, size in zip(self.dims, self.spread(indices), sizes, strict=True):
            coordinate = coordinate_of(dim, self.shape, index, size)
            if not dim.inside(self.shape, size):
                valid = both(valid, in_range(coordinate, size))
            coordinates.append(coordinate)
        return coordinates, valid

    def describe(self, names: Sequence[str]) -> str:
        """The access as an index expression, given the names of its operands."""
        return ",".join(
            self._describe(d, name) for d, name in zip(self.dims, self.spread(names), strict=True)
        )

    def _describe(self, dim: Dim, name: str | None) -> str:
        def start(offset: int) -> str:
            if name is None:
                return str(offset)
            return f"{name}{offset:+}" if offset else name

        steps = [(axis, stride) for axis, stride in enumerate(dim.strides) if stride]
        if len(steps) != 1:
            return start(dim.offset) + "".join(f"{s:+}*lane{axis}" for axis, s in steps)
        ((axis, stride),) = steps
        window = f"{start(dim.offset)}:{start(dim.offset + stride * self.shape[axis])}"
        return window if stride == 1 else f"{window}:{stride}"


@functools.lru_cache(maxsize=2**12)
def _whole(shape: tuple[int, ...]) -> Access:
    return Access(shape, tuple(Dim(0, unit(len(shape), d)) for d in range(len(shape))))


def unit(rank: int, axis: int, stride: int = 1) -> tuple[int, ...]:
    """Strides that move along one axis alone."""
    return tuple(stride if a == axis else 0 for a in range(rank))


def both(a: Any, b: Any) -> Any:
    """The conjunction of two masks, where `None` is all true."""
    if a is None:
        return b
    return a if b is None else a & b


def in_range(coordinate: Int[Array, "..."], size: int) -> Bool[Array, "..."]:
    return (coordinate >= 0) & (coordinate <= min(size - 1, np.iinfo(coordinate.dtype).max))


def coordinate_of(
    dim: Dim, shape: Sequence[int], index: Int[Array, "..."] | None, size: int
) -> Int[Array, "..."]:
    """The coordinates along one dimension, with the lanes' rank."""
    rank = len(shape)
    wide = size >= 2**31 or (index is not None and index.dtype == np.int64)
    dtype = np.dtype(np.int64 if wide else np.int32)
    total = jnp.full((1,) * rank, dim.offset, dtype)
    if index is not None:
        index = lax.convert_element_type(index, dtype)
        index = index.reshape(index.shape or (1,) * rank)
        if dim.wraps:
            return jnp.where(index < 0, index + size, index)
        total = total + index if dim.offset else index
    for axis, stride in enumerate(dim.strides):
        if stride:
            along = tuple(n if a == axis else 1 for a, n in enumerate(shape))
            total = total + lax.broadcasted_iota(dtype, along, axis) * stride
    return total
