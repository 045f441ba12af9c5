"""A ref as the body sees it: a whole buffer, or the block of one that a `BlockSpec` picks."""

import dataclasses
from collections.abc import Sequence

from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.nodes import Buffer, Place, Value
from jaxext._compiler.ir.types import I32
from jaxext.primitives._access import Access


@dataclasses.dataclass(frozen=True)
class BlockRef:
    """The box of `buffer` with the corner `starts`. A size of `None` drops its dimension."""

    buffer: Buffer
    starts: tuple[Value, ...]
    sizes: tuple[int | None, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size in self.sizes if size is not None)


Ref = Buffer | BlockRef


def row_of(b: Builder, ref: Ref, i: Value) -> BlockRef:
    """`ref.at[i]`, for an `i` that is in range."""
    if isinstance(ref, Buffer):
        ref = BlockRef(ref, (b.const(0, I32),) * len(ref.shape), ref.shape)
    starts, sizes = list(ref.starts), list(ref.sizes)
    d = next(d for d, size in enumerate(sizes) if size is not None)
    starts[d], sizes[d] = b.map("add", starts[d], b.convert(i, starts[d].dtype)), None
    return BlockRef(ref.buffer, tuple(starts), tuple(sizes))


def locate(
    b: Builder, ref: Ref, access: Access, indices: Sequence[Value], mask: Value | None
) -> tuple[Place, Place]:
    """The place that an access makes in the ref as the body sees it, and in its buffer.

    The second is masked off where the block hangs over the buffer's edge. A lane that is outside
    the block goes outside the buffer too, and stays live unless it overhangs in another dimension.
    """
    if isinstance(ref, Buffer):
        place = b.place(ref, access, indices, mask)
        return place, place
    buffer = ref.buffer
    seen = b.place(Buffer(buffer.name, ref.shape, buffer.dtype), access, indices, mask)
    inner, outer, present = iter(b.coordinates(seen)), [], None
    for start, size, length in zip(ref.starts, ref.sizes, buffer.shape, strict=True):
        position = b.const(0, start.dtype) if size is None else next(inner)
        dtype = max(start.dtype, position.dtype, key=lambda dtype: dtype.itemsize)
        coordinate = b.map("add", b.convert(start, dtype), b.convert(position, dtype))
        if start.bounds != (0, 0) or size != length:
            live = b.in_range([coordinate], [length])
            if size is not None and (valid := b.in_range([position], [size])):
                coordinate = b.select(valid, coordinate, -1)
                live = live and b.map("or", live, b.map("not", valid))
            present = b.both(present, live)
        outer.append(coordinate)
    return seen, b.explicit(buffer, access.shape, outer, b.both(seen.mask, present))
