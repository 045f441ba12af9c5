"""Give out the memory of a program's tiles: the stack for a few small ones, else its arena."""

import bisect
import heapq
import math
from collections.abc import Sequence

from jaxext._compiler.analysis.work import vector_axis
from jaxext._compiler.backends.cpu.codegen.addresses import ARENA, IN_ARENA
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg
from jaxext._compiler.backends.cpu.codegen.cells import Tile
from jaxext._compiler.ir.types import Shape, Type, row_major

SMALL_BYTES = 256
_STACK_BYTES = 2**14
_CROWDED_BYTES, _CROWDED_ROWS = 512, 32


def layout(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a tile, whose vector axis is contiguous."""
    order = sorted(range(len(shape)), key=lambda a: a == vector_axis(shape))
    strides = dict(zip(order, row_major([shape[a] for a in order]), strict=True))
    return tuple(strides[a] for a in range(len(shape)))


def is_crowded(shape: Sequence[int], itemsize: int) -> bool:
    """Whether many rows are a large power of two apart, and so fall in a few sets of the cache."""
    return (
        len(shape) > 1 and shape[-2] >= _CROWDED_ROWS and not shape[-1] * itemsize % _CROWDED_BYTES
    )


def spaced(shape: Sequence[int], itemsize: int, line_bytes: int) -> tuple[int, ...]:
    """The strides of a tile that is read down its columns. Crowded rows get a gap of one line."""
    if not is_crowded(shape, itemsize):
        return layout(shape)
    return row_major([*shape[:-1], shape[-1] + line_bytes // itemsize])


class Arena:
    """A tile's bytes are used again once `now` is past its time, which keeps the arena in cache."""

    def __init__(self, f: Function, uses_stack: bool) -> None:
        self.f, self.size, self.now = f, 0, 0
        self._stack = 0 if uses_stack else _STACK_BYTES
        self._taken: list[tuple[int, int, int]] = []  # A heap of times, each with a range.
        self._edges = [0, 2**62]  # Where the gaps start and end, in order.

    def _take(self, nbytes: int, until: int) -> int:
        """The start of the first gap that is large enough."""
        edges = self._edges
        while self._taken and self._taken[0][0] < self.now:
            for edge in heapq.heappop(self._taken)[1:]:
                self._flip(edge)
        start = next(edges[k] for k in range(0, len(edges), 2) if edges[k + 1] - edges[k] >= nbytes)
        self._flip(start)
        self._flip(start + nbytes)
        heapq.heappush(self._taken, (until, start, start + nbytes))
        self.size = max(self.size, start + nbytes)
        return start

    def _flip(self, edge: int) -> None:
        """A range changes sides: each of its ends becomes an edge, or stops being one."""
        k = bisect.bisect_left(self._edges, edge)
        if self._edges[k] == edge:
            del self._edges[k]
        else:
            self._edges.insert(k, edge)

    def tile(self, like: Type, until: int, strides: Shape | None = None) -> Tile:
        shape, dtype = like
        strides = layout(shape) if strides is None else strides
        cells = max([math.prod(shape), *(n * s for n, s in zip(shape, strides, strict=True))])
        nbytes = max(cells * dtype.itemsize, 1)
        nbytes += -nbytes % 64
        if nbytes <= SMALL_BYTES and self._stack + nbytes <= _STACK_BYTES:
            self._stack += nbytes
            return Tile(self.f.stack(f"[{nbytes} x i8]"), dtype, strides)
        start = self._take(nbytes, until)
        pointer = Reg(self.f.fresh("%tile"), "ptr")
        self.f.entry.append(f"{pointer.text} = getelementptr inbounds i8, {ARENA}, i64 {start}")
        self.f.origins[pointer] = IN_ARENA, start
        return Tile(pointer, dtype, strides)
