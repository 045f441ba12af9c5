"""Print the memory operations of a kernel, whose places are flat."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import assert_never

import numpy as np

from jaxext._compiler.backends.triton import tiles
from jaxext._compiler.backends.triton.barriers import flat
from jaxext._compiler.backends.triton.passes.shapes import pad, padded, padded_size
from jaxext._compiler.backends.triton.storage import Storage
from jaxext._compiler.backends.triton.tiles import atom, conjunction, type_name
from jaxext._compiler.backends.triton.writer import Writer
from jaxext._compiler.ir.nodes import AllocOp, AtomicOp, Buffer, CasOp, LoadOp, MemoryOp, StoreOp
from jaxext._compiler.ir.types import BOOL, I32

#: Up to this many lanes are compared in pairs, to find those that can go at the same time.
_PAIRED_LANES = 128
#: The cells of a local buffer that are zeroed at once.
_STRETCH = 1024
#: The range of the bins that `tl.histogram` counts well.
_WARP, _MOST_BINS = 32, 1024


def _word(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


def _bits(text: str, dtype: np.dtype) -> str:
    if dtype.kind in "biu":
        return text
    return f"{atom(text)}.to({type_name(_word(dtype))}, bitcast=True)"


def _hints(op: LoadOp | StoreOp) -> str:
    """PTX allows only one of them on an instruction, so the strongest stays."""
    hints = dict(op.hints)
    given = [key for key in ("volatile", "cache_modifier", "eviction_policy") if key in hints]
    return f", {given[0]}={hints[given[0]]!r}".replace("'", '"') if given else ""


def _lane_list(text: str, shape: Sequence[int]) -> str:
    """A tile that broadcasts to this shape, as a vector with an element for each lane."""
    return f"tl.reshape(tl.broadcast_to({text}, {padded(shape)}), [{padded_size(shape)}])"


class MemoryWriter(Writer):
    pointers: dict[Buffer, str]
    storage: dict[Buffer, Storage]
    threads: int

    def memory(self, op: AllocOp | MemoryOp) -> str | None:
        match op:
            case AllocOp():
                return self.do_alloc(op)
            case LoadOp():
                return self.do_load(op)
            case StoreOp():
                return self.do_store(op)
            case AtomicOp():
                return self.do_atomic(op)
            case CasOp():
                return self.do_cas(op)
            case _:
                assert_never(op)

    def _address(self, op: MemoryOp) -> str:
        return f"{self.pointers[op.place.buffer]} + {atom(self.exact(op.place.indices[0]))}"

    def _mask(self, op: MemoryOp) -> str | None:
        mask = op.place.mask and self.loose(op.place.mask)
        return conjunction(mask, tiles.real_lanes(op.place.access.shape))

    def do_alloc(self, op: AllocOp) -> None:
        buffer = op.buffer
        if op.zeroed and buffer.size:
            step, start = min(pad(buffer.size), _STRETCH), self.fresh("start")
            with self.suite(f"for {start} in tl.range(0, {buffer.size}, {step})"):
                at = self.let(f"{start} + tl.arange(0, {step})", "offset")
                zero = tiles.full(0, self.storage[buffer].cell)
                self.line(f"tl.store({self.pointers[buffer]} + {at}, {zero}, {at} < {buffer.size})")

    def do_load(self, op: LoadOp) -> str:
        storage, other, masked = self.storage[op.place.buffer], op.other, ""
        if mask := self._mask(op):
            plain = storage.cell == storage.dtype
            masked = f", {mask}, {self.bare(other) if plain else storage.encode(self.loose(other))}"
        text = f"tl.load({self._address(op)}{masked}{_hints(op)})"
        if flat(op).shared and "volatile" in dict(op.hints) and op.result.size == 1:
            text = f"agreed({text}, {self.threads})"
            if shape := padded(op.result.shape):
                text = f"tl.broadcast_to({text}, {shape})"
        return storage.decode(text)

    def do_store(self, op: StoreOp) -> None:
        storage, mask = self.storage[op.place.buffer], self._mask(op)
        address, text = self._address(op), storage.encode(self.loose(op.x))
        if not flat(op).ordered:
            self.line(f"tl.store({address}, {text}{f', {mask}' if mask else ''}{_hints(op)})")
            return
        address, text = self.let(address, "cell"), self.let(text)
        live = self.let(mask or tiles.full(True, BOOL), "live")
        self.line(
            "# Lanes may share a cell. If one does not find its value there, redo it in order."
        )
        self.line(f"tl.store({address}, {text}, {live}{_hints(op)})")
        self.line("tl.debug_barrier()")
        found = _bits(f"tl.load({address}, {live}, {text})", storage.cell)
        lost = self.let(f"{found} != {_bits(text, storage.cell)}", "lost")
        with self.suite(f"if tl.max({lost}.to(tl.int32)) > 0"), self._in_order(op, live) as now:
            self.line(f"tl.store({address}, {text}, {now})")

    @contextlib.contextmanager
    def _in_order(self, op: StoreOp | AtomicOp, live: str) -> Iterator[str]:
        """A loop in which lanes that share a cell take turns. It yields the mask of a turn."""
        shape, axes = op.place.access.shape, flat(op).ordered
        if padded_size(shape) <= _PAIRED_LANES:
            cells, lives = (_lane_list(x, shape) for x in (self.loose(op.place.indices[0]), live))
            turn = f"tl.reshape(turns({cells}, {lives}, {op.reverse}), {padded(shape)})"
            turn = self.let(turn, "turn")
            count = f"tl.max({turn}) + 1"
        else:
            count = math.prod(shape[a] for a in axes)
            turn = " + ".join(
                f"{tiles.positions(shape, a)} * {math.prod(shape[b] for b in axes if b > a)}"
                for a in axes
            )
            turn = self.let(f"{count - 1} - ({turn})" if op.reverse else turn, "turn")
        step = self.fresh("step")
        with self.suite(f"for {step} in tl.range(0, {count}, num_stages=1)"):
            self.line("tl.debug_barrier()")
            yield self.let(f"{live} & ({turn} == {step})", "now")

    def _atomic(self, op: AtomicOp, address: str, text: str, mask: str | None) -> str:
        fn, cell = op.fn, self.storage[op.place.buffer].cell
        fn = "or" if fn == "add" and op.place.buffer.dtype == BOOL else fn
        sem = '"acq_rel"' if flat(op).shared else '"relaxed"'
        if cell.kind == "f" and fn in ("max", "min"):
            nan = tiles.full(np.iinfo(_word(cell)).max if fn == "max" else -1, _word(cell))
            nan = f"{nan}.to({type_name(cell)}, bitcast=True)"
            mask = mask or tiles.full(True, BOOL)
            return f"float_atomic_{fn}({address}, {text}, {mask}, {nan}, {sem})"
        rest = f"{f', {mask}' if mask else ''}, sem={sem}"
        if cell.kind == "f" and fn == "xchg":
            word = f"{atom(address)}.to(tl.pointer_type({type_name(_word(cell))}))"
            old = f"tl.atomic_xchg({word}, {_bits(text, cell)}{rest})"
            return f"{old}.to({type_name(cell)}, bitcast=True)"
        return f"tl.atomic_{fn}({address}, {text}{rest})"

    def _count_on_chip(self, op: AtomicOp, step: np.generic, mask: str | None) -> None:
        """Many lanes add one number to a few cells: one atomic for each cell will do."""
        buffer, shape = op.place.buffer, op.place.access.shape
        bins = max(pad(buffer.size), _WARP)
        at = _lane_list(self.loose(op.place.indices[0]), shape)
        live = self.let(_lane_list(mask or tiles.full(True, BOOL), shape), "live")
        counts = self.let(f"tl.histogram(tl.where({live}, {at}, 0), {bins}, {live})", "counts")
        address = f"{self.pointers[buffer]} + tl.arange(0, {bins})"
        self.line(self._atomic(op, address, f"{counts} * {step}", f"{counts} > 0"))

    def do_atomic(self, op: AtomicOp) -> str | None:
        x, storage, mask = op.x, self.storage[op.place.buffer], self._mask(op)
        is_count = op.fn == "add" and x.dtype == I32 and not op.results
        is_crowded = 4 * max(op.place.buffer.size, _WARP) <= min(x.size, 4 * _MOST_BINS)
        if is_count and is_crowded and (step := x.number) is not None:
            return self._count_on_chip(op, step, mask)
        address, text = self._address(op), storage.encode(self.loose(x))
        if not flat(op).ordered:
            call = self._atomic(op, address, text, mask)
            return storage.decode(call) if op.results else self.line(call)
        address, text = self.let(address, "cell"), self.let(text)
        live = self.let(mask or tiles.full(True, BOOL), "live")
        old = self.let(tiles.full(0, storage.cell, x.shape), "old") if op.results else None
        with self._in_order(op, live) as now:
            call = self._atomic(op, address, text, now)
            self.line(f"{old} = tl.where({now}, {call}, {old})" if old else call)
        return storage.decode(old) if old else None

    def do_cas(self, op: CasOp) -> str:
        storage, mask, address = self.storage[op.place.buffer], self._mask(op), self._address(op)
        wanted, new = self.exact(op.expected), storage.encode(self.exact(op.x))
        if storage.cell.kind == "f":
            call = f"float_atomic_cas({address}, {wanted}, {new}, {type_name(_word(storage.cell))})"
        else:
            call = f"tl.atomic_cas({address}, {storage.encode(wanted)}, {new})"
        old = self.let(tiles.full(0, storage.cell) if mask else call, "old")
        if mask:
            with self.suite(f"if {mask}"):
                self.line(f"{old} = {call}")
        return storage.decode(old)
