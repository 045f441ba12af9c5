"""Read and write the lanes of an access with the widest XLA operation that fits.

A regular pattern becomes slices and reshapes. Any other becomes a gather or a scatter of the
largest windows that it holds.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

from jaxext.primitives._access import Access, Dim, both, coordinate_of, in_range

Mask = Bool[Array, "..."] | None
Indices = Sequence[Int[Array, "..."]]


def _steps(dim: Dim, shape: Sequence[int]) -> list[tuple[int, int]]:
    """The axes that move a dimension, with the lengths of their strides, longest first."""
    moving = [(a, abs(s)) for a, s in enumerate(dim.strides) if s and shape[a] > 1]
    return sorted(moving, key=lambda step: -step[1])


def _extent(steps: Sequence[tuple[int, int]], shape: Sequence[int]) -> int:
    return 1 + sum(stride * (shape[axis] - 1) for axis, stride in steps)


def _nested(steps: Sequence[tuple[int, int]], shape: Sequence[int]) -> bool:
    return all(stride >= _extent(steps[i + 1 :], shape) for i, (_, stride) in enumerate(steps))


def is_injective(access: Access, indices: Indices) -> bool:
    """Whether the strides alone show that no two lanes share a cell."""
    told = set()
    for dim, index in zip(access.dims, access.spread(indices), strict=True):
        steps = _steps(dim, access.shape)
        if (index is None or index.size == 1) and _nested(steps, access.shape):
            told.update(axis for axis, _ in steps)
    return all(n == 1 or axis in told for axis, n in enumerate(access.shape))


def _resize(x: Shaped[Array, "..."], axis: int, size: int) -> Shaped[Array, "..."]:
    if x.shape[axis] >= size:
        return lax.slice_in_dim(x, 0, size, axis=axis)
    widths = [(0, size - x.shape[axis] if a == axis else 0, 0) for a in range(x.ndim)]
    return lax.pad(x, np.zeros((), x.dtype), widths)


@dataclasses.dataclass
class Box:
    """An access that is a regular pattern inside one box of the array."""

    shape: tuple[int, ...]
    starts: list[Any]
    steps: list[list[tuple[int, int]]]
    flipped: list[int]
    valid: Mask

    @staticmethod
    def find(sizes: Sequence[int], access: Access, indices: Indices) -> "Box | None":
        shape = access.shape
        steps = [_steps(dim, shape) for dim in access.dims]
        axes = [axis for along in steps for axis, _ in along]
        if len(axes) > len(set(axes)) or any(index.size > 1 for index in indices):
            return None
        for dim, along, size in zip(access.dims, steps, sizes, strict=True):
            if along and not (_nested(along, shape) and dim.inside(shape, size)):
                return None
        starts, valid = [], None
        for dim, index, size in zip(access.dims, access.spread(indices), sizes, strict=True):
            corner = dataclasses.replace(dim, offset=dim.span(shape)[0], strides=())
            start = coordinate_of(corner, (), None if index is None else index.reshape(()), size)
            if not dim.inside(shape, size):
                valid = both(valid, in_range(start, size))
            starts.append(start)
        dtype = np.result_type(np.int32, *[start.dtype for start in starts])
        flipped = [a for dim in access.dims for a in axes if dim.strides[a] < 0]
        return Box(shape, [start.astype(dtype) for start in starts], steps, flipped, valid)

    @property
    def axes(self) -> list[int]:
        """The lanes' axes that move, in the order of the array."""
        return [axis for along in self.steps for axis, _ in along]

    def region(self, array: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        extents = [_extent(along, self.shape) for along in self.steps]
        return lax.dynamic_slice(array, self.starts, extents, allow_negative_indices=False)

    def replace(self, array: Shaped[Array, "..."], region: Shaped[Array, "..."]) -> Array:
        return lax.dynamic_update_slice(array, region, self.starts, allow_negative_indices=False)

    def extract(self, x: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        """The lanes of a region, with length 1 on the axes that do not move."""
        at = 0
        for along in self.steps:
            for i, (axis, stride) in enumerate(along):
                n = self.shape[axis]
                x = _resize(x, at, n * stride).reshape(*x.shape[:at], n, stride, *x.shape[at + 1 :])
                at += 1
                x = _resize(x, at, _extent(along[i + 1 :], self.shape))
            x = x.squeeze(at)
        x = x.transpose(np.argsort(self.axes).tolist())
        x = x.reshape([n if a in self.axes else 1 for a, n in enumerate(self.shape)])
        return lax.rev(x, self.flipped) if self.flipped else x

    def embed(self, x: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        """The inverse of `extract`, with zeros between the lanes."""
        x = lax.rev(x, self.flipped) if self.flipped else x
        order = sorted(self.axes)
        x = x.reshape([self.shape[a] for a in order]).transpose([order.index(a) for a in self.axes])
        at = x.ndim
        for along in reversed(self.steps):
            x = jnp.expand_dims(x, at)
            for i, (_, stride) in reversed(list(enumerate(along))):
                x = _resize(x, at, stride)
                at -= 1
                x = x.reshape(*x.shape[:at], x.shape[at] * stride, *x.shape[at + 2 :])
                x = _resize(x, at, _extent(along[i:], self.shape))
        return x


@dataclasses.dataclass
class Windows:
    """An access as a list of windows. The axes in `along` run inside a window."""

    shape: tuple[int, ...]
    along: dict[int, int]
    starts: dict[int, Int[Array, "..."]]
    valid: Mask

    @staticmethod
    def find(
        sizes: Sequence[int], access: Access, indices: Indices, varying: Sequence[Any] = (),
        overlap: bool = True,
    ) -> "Windows":  # fmt: skip
        """Windows along the axes on which nothing in `varying` varies.

        Without `overlap`, any two windows are the same or disjoint.
        """
        shape, operands = access.shape, access.spread(indices)
        busy = {a for x in (*indices, *varying) for a, n in enumerate(x.shape) if n > 1}
        along: dict[int, int] = {}
        for d, dim in enumerate(access.dims):
            steps = _steps(dim, shape)
            if not steps or not dim.inside(shape, sizes[d]):
                continue
            axis = steps[-1][0]
            alone = sum(other.strides[axis] != 0 for other in access.dims) == 1
            aligned = len(steps) == 1 and (not dim.dynamic or operands[d].size == 1)
            if dim.strides[axis] == 1 and alone and axis not in busy and (overlap or aligned):
                along[d] = axis
        outer = tuple(1 if a in along.values() else n for a, n in enumerate(shape))
        starts, valid = {}, None
        for d, (dim, index, size) in enumerate(zip(access.dims, operands, sizes, strict=True)):
            if d in along and not dim.dynamic and dim.span(outer) == (0, 0):
                continue
            starts[d] = coordinate_of(dim, outer, index, size)
            if not dim.inside(shape, size):
                valid = both(valid, in_range(starts[d], size))
        if not starts and sizes:
            starts[0] = jnp.zeros((1,) * len(shape), np.int32)
        return Windows(shape, along, starts, valid)

    @property
    def outer(self) -> tuple[int, ...]:
        """The shape of the list of windows, with the lanes' rank."""
        return tuple(1 if a in self.along.values() else n for a, n in enumerate(self.shape))

    def _layout(self, rank: int) -> tuple[list[int], tuple[int, ...], tuple[int, ...]]:
        inner = list(self.along.values())
        order = [a for a in range(len(self.shape)) if a not in inner] + inner
        offsets = tuple(range(1, 1 + len(inner)))
        return order, offsets, tuple(d for d in range(rank) if d not in self.along)

    def _table(self, starts: Sequence[Int[Array, "..."]]) -> Int[Array, "windows dims"]:
        dtype = np.result_type(*[start.dtype for start in starts])
        return jnp.stack([jnp.broadcast_to(s, self.outer).astype(dtype).ravel() for s in starts], 1)

    def gather(self, array: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        order, offsets, collapsed = self._layout(array.ndim)
        sizes = [self.shape[self.along[d]] if d in self.along else 1 for d in range(array.ndim)]
        numbers = lax.GatherDimensionNumbers(offsets, collapsed, tuple(self.starts))
        table = self._table(list(self.starts.values()))
        rows = lax.gather(array, table, numbers, tuple(sizes), mode="clip")
        return rows.reshape([self.shape[a] for a in order]).transpose(np.argsort(order).tolist())

    def scatter(
        self, op: Callable[..., Array], array: Shaped[Array, "..."], values: Shaped[Array, "..."],
        live: Mask,
    ) -> Shaped[Array, "..."]:  # fmt: skip
        """Combine the live windows into the array. XLA drops a window that starts below 0."""
        order, offsets, collapsed = self._layout(array.ndim)
        first, *rest = self.starts.values()
        table = self._table([first if live is None else jnp.where(live, first, -1), *rest])
        rows = values.transpose(order).reshape(-1, *[self.shape[a] for a in self.along.values()])
        numbers = lax.ScatterDimensionNumbers(offsets, collapsed, tuple(self.starts))
        return op(array, table, rows, numbers, mode="drop")
