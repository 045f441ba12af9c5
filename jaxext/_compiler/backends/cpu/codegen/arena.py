"""Give out the memory of a program's tiles: the stack for a few small ones, else its arena."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from jaxext._compiler.analysis.work import is_small_tile, vector_axis
from jaxext._compiler.backends.cpu.codegen.addresses import ARENA, IN_ARENA, write_list
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg
from jaxext._compiler.backends.cpu.codegen.cells import Tile
from jaxext._compiler.ir.types import I64, Shape, Type, row_major

SMALL_BYTES = 256
_STACK_BYTES = 2**14
_CROWDED_BYTES, _CROWDED_ROWS = 512, 32
#: A load waits for a store to the same place in another page. Between tiles that lie a multiple of
#: a page apart, that makes a shift several times slower. So such tiles get a gap after them.
_ALIASED_BYTES, _STAGGER = 2048, 192


def layout(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a tile, whose vector axis is contiguous unless all of it is in registers."""
    if is_small_tile(tuple(shape)):
        return row_major(shape)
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


def _starts(spans: Int[np.ndarray, "tiles 3"]) -> Int[np.ndarray, " tiles"]:
    """Where each tile lies, given its bytes and its first and last time.

    From the largest, each takes the first gap among those that live at the same time.
    """
    order = np.argsort(-spans[:, 0], kind="stable")
    (sizes, first, last), starts = spans[order].T.copy(), np.zeros(len(spans), int)
    for k in range(1, len(spans)):
        (others,) = np.nonzero((first[:k] <= last[k]) & (last[:k] >= first[k]))
        others = others[np.argsort(starts[others], kind="stable")]
        gaps = np.maximum.accumulate(np.append(0, starts[others] + sizes[others]))
        starts[k] = gaps[np.append(starts[others] - gaps[:-1] >= sizes[k], True).argmax()]
    return starts[np.argsort(order)]


class Arena:
    """A tile lives from `now` until some time. Others then use its bytes, which stay in cache."""

    def __init__(self, f: Function, uses_stack: bool) -> None:
        self.f, self.now = f, 0
        self._stack = 0 if uses_stack else _STACK_BYTES
        self._spans: dict[Reg, tuple[int, int, int]] = {}
        self._lists: dict[Reg, list[tuple[int, int]]] = {}

    def tile(self, like: Type, until: int, strides: Shape | None = None) -> Tile:
        shape, dtype = like
        strides = layout(shape) if strides is None else strides
        cells = max([math.prod(shape), *(n * s for n, s in zip(shape, strides, strict=True))])
        nbytes = max(cells * dtype.itemsize, 1)
        nbytes += -nbytes % 64
        nbytes += 0 if nbytes % _ALIASED_BYTES else _STAGGER
        if nbytes <= SMALL_BYTES and self._stack + nbytes <= _STACK_BYTES:
            self._stack += nbytes
            return Tile(self.f.stack(f"[{nbytes} x i8]"), dtype, strides)
        pointer = Reg(self.f.fresh("%tile"), "ptr")
        self.f.origins[pointer] = IN_ARENA - 1 - len(self._spans), 0
        self._spans[pointer] = nbytes, self.now, max(until, self.now)
        return Tile(pointer, dtype, strides)

    def listed(self, pointers: Sequence[Reg]) -> Reg:
        """The address of a list of some addresses, which lasts for now."""
        target, where = (
            self.tile(Type((len(pointers),), I64), self.now).base,
            self.f.fresh("%where"),
        )
        self._lists[Reg(where, "ptr")] = write_list(self.f, target, Reg(where, "ptr"), pointers)
        return target

    def close(self) -> int:
        """Place the tiles, now that all are known. It returns the bytes of the arena."""
        f, spans = self.f, np.array([*self._spans.values()], int).reshape(-1, 3)
        starts = _starts(spans).tolist()
        for pointer, start in zip(self._spans, starts, strict=True):
            f.entry.append(f"{pointer.text} = getelementptr inbounds i8, {ARENA}, i64 {start}")
        for where, origins in self._lists.items():
            rows = [
                (slot, offset)
                if slot >= IN_ARENA
                else (IN_ARENA, starts[IN_ARENA - 1 - slot] + offset)
                for slot, offset in origins
            ]
            table = f.module.table(np.array(rows, np.int64).tobytes())
            f.entry.append(f"{where.text} = getelementptr i8, {table}, i64 0")
        return int((spans[:, 0] + starts).max(initial=0))
