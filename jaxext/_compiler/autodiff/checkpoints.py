"""Visit the iterations of a loop backwards, with the carries that each one started from.

A short loop keeps every carry on a tape. A longer one is split into chunks whose tapes stay in
cache. It keeps the carries at the start of some chunks, and fills the tape again for each chunk.

If there is room, every chunk has a slot. Otherwise chunk `c` uses the slot `popcount(c)`, so 32
slots serve any count. When the walk reaches chunk `c`, the slots hold `c` with its low bits cleared
one by one, of which `c & (c + 1)` is the nearest. Running on from there restores that invariant,
and all the runs add up to `log2(chunks) / 2` passes.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

from jaxext._compiler.ir.builder import Builder, Values
from jaxext._compiler.ir.nodes import Buffer, Value
from jaxext._compiler.ir.types import Type
from jaxext._compiler.machine import GENERIC

_CACHE_BYTES = GENERIC.l2_bytes // 2
_SLOT_BYTES = 2**24


def _last(b: Builder, count: Value) -> Value:
    """The number of the last iteration, or 0. The count may be unsigned."""
    return b.map("sub", b.map("max", count, 1), 1)


@dataclasses.dataclass
class CarryStore:
    """The saved carries of one run of a loop. `chunk` is `None` if one tape holds them all."""

    b: Builder
    chunk: int | None
    sparse: bool
    tapes: list[Buffer]
    slots: list[Buffer]

    @staticmethod
    def allocate(b: Builder, most: int, types: Sequence[Type]) -> "CarryStore":
        """Allocate for a loop of at most `most` iterations."""

        def rows(name: str, count: int) -> list[Buffer]:
            return [b.alloc(name, (count, *shape), dtype, zeroed=False) for shape, dtype in types]

        nbytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in types)
        if most * nbytes <= _CACHE_BYTES or most <= 8:
            return CarryStore(b, None, False, rows("tape", most), [])
        root = math.isqrt(most)
        if most < 2**24 and root * nbytes <= _SLOT_BYTES:
            chunk = next((n for n in range(root, root // 2, -1) if most % n == 0), root)
            return CarryStore(b, chunk, False, rows("tape", chunk), rows("slot", -(-most // chunk)))
        chunk = 2 ** max(2, min(6, (_CACHE_BYTES // 8 // nbytes).bit_length()))
        slots = rows("slot", (most // chunk).bit_length() + 1)
        return CarryStore(b, chunk, True, rows("tape", chunk), slots)

    def _slot(self, chunk: Value) -> Value:
        return self.b.map("population_count", chunk) if self.sparse else chunk

    def _put(
        self, buffers: Sequence[Buffer], at: Value, carries: Values, when: Value | None
    ) -> None:
        for buffer, x in zip(buffers, carries, strict=True):
            self.b.store(self.b.row(buffer, [at], when), x)

    def _get(self, buffers: Sequence[Buffer], at: Value) -> list[Value]:
        return [self.b.load(self.b.row(buffer, [at]), poison=False) for buffer in buffers]

    def save(self, i: Value, carries: Values, first: Value | None = None) -> None:
        """Record the carries that iteration `i` starts from. `first` starts the chunk to tape."""
        b = self.b
        if self.chunk is None:
            self._put(self.tapes, i, carries, None)
            return
        row, chunk = b.map("rem", i, self.chunk), b.map("div", i, self.chunk)
        self._put(self.slots, self._slot(chunk), carries, b.map("eq", row, 0))
        self._put(self.tapes, row, carries, first and b.map("ge", i, first))

    def last_chunk(self, count: Value) -> Value | None:
        """The first iteration of the last chunk of a loop."""
        b = self.b
        if self.chunk is None:
            return None
        return b.map("mul", b.map("div", _last(b, count), self.chunk), self.chunk)

    def walk(
        self,
        count: Value,
        advance: Callable[[Value, Values], Values],
        state: Values,
        visit: Callable[[Value, Values, Values], Values],
    ) -> Values:
        """Thread `state` through `visit(i, carries, state)`, from the last iteration back."""
        b, size = self.b, self.chunk

        def backwards(first: Value, length: Value, state: Values) -> Values:
            def step(j: Value, state: Values) -> Values:
                row = b.map("sub", b.map("sub", length, 1), j)
                return visit(b.map("add", first, row), self._get(self.tapes, row), state)

            return b.loop(length, state, step)

        if size is None:
            return backwards(b.zeros(count), count, state)
        total = count.number
        chunks = b.map("div", _last(b, count), size)
        chunks = b.select(b.map("gt", count, 0), b.map("add", chunks, 1), b.zeros(count))

        def one_chunk(k: Value, state: Values) -> Values:
            chunk = b.map("sub", b.map("sub", chunks, 1), k)
            first, length = b.map("mul", chunk, size), b.const(size, count.dtype)
            if total is None or total.item() % size:
                length = b.map("min", b.map("sub", count, first), size)
            origin = b.map("and", chunk, b.map("add", chunk, 1)) if self.sparse else chunk
            start = b.map("mul", origin, size)

            def rerun(j: Value, carries: Values) -> Values:
                i = b.map("add", start, j)
                if self.sparse:
                    self.save(i, carries, first)
                else:
                    self._put(self.tapes, j, carries, None)
                return advance(i, carries)

            def refill() -> Values:
                steps = b.map("add", b.map("sub", first, start), size)
                b.loop(steps, self._get(self.slots, self._slot(origin)), rerun)
                return ()

            b.branch(b.map("gt", k, 0), refill, tuple)  # The first pass has taped the last chunk.
            return backwards(first, length, state)

        return b.loop(chunks, state, one_chunk)
