"""Give out the memory of a program's tiles: the stack for a few small ones, else its arena."""

import math
from collections.abc import Sequence

import numpy as np

from jaxext._compiler.analysis.work import vector_axis
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg
from jaxext._compiler.backends.cpu.codegen.cells import Tile, row_major

SMALL_BYTES = 256
_STACK_BYTES = 2**14
_CROWDED_BYTES, _CROWDED_ROWS = 512, 32


def layout(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a tile, whose vector axis is contiguous."""
    order = sorted(range(len(shape)), key=lambda a: a == vector_axis(shape))
    strides = dict(zip(order, row_major([shape[a] for a in order]), strict=True))
    return tuple(strides[a] for a in range(len(shape)))


def spaced(shape: Sequence[int], itemsize: int, line_bytes: int) -> tuple[int, ...]:
    """The strides of a tile that is read down its columns. Rows a large power of two apart would
    crowd into a few sets of the cache, so they get a gap of one line."""
    if len(shape) < 2 or shape[-2] < _CROWDED_ROWS or shape[-1] * itemsize % _CROWDED_BYTES:
        return layout(shape)
    return row_major([*shape[:-1], shape[-1] + line_bytes // itemsize])


class Arena:
    """A tile's bytes are used again once its time is up, which keeps the arena in cache."""

    def __init__(self, f: Function, base: Reg) -> None:
        self.f, self.base = f, base
        self.size = self._stack = 0
        self._taken: list[tuple[int, int, int]] = []

    def tile(
        self,
        shape: Sequence[int],
        dtype: np.dtype,
        now: int,
        until: int,
        strides: Sequence[int] | None = None,
    ) -> Tile:
        strides = tuple(layout(shape) if strides is None else strides)
        cells = max([math.prod(shape), *(n * s for n, s in zip(shape, strides, strict=True))])
        nbytes = max(cells * dtype.itemsize, 1)
        nbytes += -nbytes % 64
        if nbytes <= SMALL_BYTES and self._stack + nbytes <= _STACK_BYTES:
            self._stack += nbytes
            return Tile(self.f.stack(f"[{nbytes} x i8]"), dtype, strides)
        self._taken = sorted(item for item in self._taken if item[2] >= now)
        start = 0
        for low, high, _ in self._taken:
            if start + nbytes > low:
                start = max(start, high)
        self._taken.append((start, start + nbytes, until))
        self.size = max(self.size, start + nbytes)
        pointer = Reg(self.f.fresh("%tile"), "ptr")
        self.f.entry.append(f"{pointer.text} = getelementptr inbounds i8, {self.base}, i64 {start}")
        return Tile(pointer, dtype, strides)
