"""Decide whether two programs touch one cell by listing the cells, for indices of any form.

The integers that indices, masks and branches depend on are computed with NumPy, for every program,
iteration and lane. A mask or a branch that depends on data counts as taken, so a cell may be listed
that is not touched, but none is missed. If an index depends on data, there is no answer.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.types import I32

#: The elements of one value over all its runs, of all values, and the cells that may be listed.
_MOST_ELEMENTS, _MOST_IN_ALL, _MOST_CELLS = 2**21, 2**25, 2**22


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """As XLA does: it rounds towards zero, and a division by zero sets every bit."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _shift(fn: np.ufunc, kind: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def shift(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        dtype = f"{kind}{a.itemsize}"
        return fn(a.astype(dtype), b.astype(dtype)).astype(a.dtype)

    return shift


_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{fn: getattr(operator, fn) for fn in "abs add eq ge gt le lt mul ne neg sub xor".split()},
    "and": np.bitwise_and,
    "div": _divide,
    "max": np.maximum,
    "min": np.minimum,
    "not": np.invert,
    "or": np.bitwise_or,
    "rem": lambda a, b: np.where(b == 0, a, np.fmod(a, b)),
    "select": np.where,
    "shift_left": _shift(np.left_shift, "u"),
    "shift_right_arithmetic": _shift(np.right_shift, "i"),
    "shift_right_logical": _shift(np.right_shift, "u"),
    "sign": np.sign,
}


class Touches(NamedTuple):
    """Pairs of a flat cell and the number of a program, in row-major order, that touches it."""

    cells: np.ndarray
    programs: np.ndarray


class _Undecided(Exception):
    """The cells depend on data, or are too many to list."""


class _Runs:
    """Each time that a block runs, in any program. A known value is an array whose last axis goes
    over those runs. `picks` gives, for each run, the run of the outer block that it is part of."""

    def __init__(
        self, programs: np.ndarray, outer: "_Runs | None" = None, picks: np.ndarray | None = None
    ) -> None:
        self.programs, self.outer, self.picks = programs, outer, picks
        self.known: dict[Value, np.ndarray | None] = {}

    def get(self, x: Value) -> np.ndarray | None:
        if x not in self.known:
            found = self.outer.get(x) if self.outer else None
            if found is not None and found.shape[-1] != 1:
                found = found[..., self.picks]
            self.known[x] = found
        return self.known[x]

    def each(self, x: Value) -> np.ndarray | None:
        found = self.get(x)
        return None if found is None else np.broadcast_to(found, self.programs.shape)

    def at(self, x: Value, lanes: Sequence[np.ndarray]) -> np.ndarray | None:
        """A value at some lanes, with a row for each lane."""
        if (found := self.get(x)) is None or not x.shape:
            return None if found is None else found[None]
        return found[tuple(lanes[a] if n > 1 else lanes[a] * 0 for a, n in enumerate(x.shape))]

    def cells(self, place: Place) -> np.ndarray | None:
        """The flat cell for each lane and run, or -1 where it touches none."""
        lanes = [positions.ravel() for positions in np.indices(place.access.shape)]
        live = place.mask and self.at(place.mask, lanes)
        live = np.True_ if live is None else live
        flat = np.zeros((place.access.size, len(self.programs)), np.int64)
        indices = place.access.spread(place.indices)
        for dim, index, size in zip(place.access.dims, indices, place.buffer.shape, strict=True):
            x = np.int64(0) if index is None else self.at(index, lanes)
            if x is None:
                return None
            x = x.astype(np.int64) + dim.offset
            for stride, position in zip(dim.strides, lanes, strict=True):
                x = x + stride * position[:, None]
            x = np.where(x < 0, x + size, x) if dim.wraps else x
            flat, live = flat * size + x, live & (x >= 0) & (x < size)
        return np.where(live, flat, -1)


class _Listing:
    def __init__(self, buffers: Collection[Buffer]) -> None:
        self.found: dict[Buffer, list[Touches]] = {buffer: [] for buffer in buffers}
        self.tables: dict[Buffer, Value] = {}
        self.cells = self.elements = 0

    def block(self, block: Block, runs: _Runs) -> None:
        for op in block.ops:
            if isinstance(op, nodes.ControlOp):
                if not self.found.keys().isdisjoint(op.touches):
                    self._enter(op, runs)
            elif isinstance(op, nodes.SnapshotOp):
                self.tables[op.buffer] = op.x
            elif isinstance(op, nodes.MemoryOp) and op.place.buffer in self.found:
                self._list(op.place, runs)
            elif len(op.results) == 1 and op.result.dtype.kind in "iub":
                size = op.result.size * len(runs.programs)
                if 0 < size <= min(_MOST_ELEMENTS, _MOST_IN_ALL - self.elements):
                    self.elements += size
                    runs.known[op.result] = self._evaluate(op, runs)

    def _list(self, place: Place, runs: _Runs) -> None:
        self.cells += place.access.size * len(runs.programs)
        if self.cells > _MOST_CELLS or (cells := runs.cells(place)) is None:
            raise _Undecided
        programs = np.broadcast_to(runs.programs, cells.shape)
        self.found[place.buffer].append(Touches(cells[cells >= 0], programs[cells >= 0]))

    def _enter(self, op: nodes.ControlOp, runs: _Runs) -> None:
        decider, everywhere = runs.each(op.args[0]), np.ones(len(runs.programs), bool)
        if isinstance(op, nodes.IfOp):
            sides = (everywhere, everywhere) if decider is None else (decider, ~decider)
            for block, taken in zip(op.blocks, sides, strict=True):
                if len(picks := np.flatnonzero(taken)):
                    self.block(block, _Runs(runs.programs[picks], runs, picks))
            return
        assert isinstance(op, nodes.LoopOp)
        counts = np.full(len(everywhere), op.count.bounds[1]) if decider is None else decider
        if int(counts.max()) * len(counts) > _MOST_ELEMENTS:
            self.block(op.body, runs)  # With no counter, one pass stands for every iteration.
            return
        picks, turns = np.nonzero(np.arange(counts.max()) < counts[:, None])
        if len(picks):
            inner = _Runs(runs.programs[picks], runs, picks)
            inner.known[op.counter] = turns.astype(op.counter.dtype)
            self.block(op.body, inner)

    def _evaluate(self, op: Op, runs: _Runs) -> np.ndarray | None:
        out, args = op.result, [x for x in map(runs.get, op.args) if x is not None]
        if len(args) < len(op.args):
            return None
        match op:
            case nodes.ConstOp():
                return op.value.array[..., None]
            case nodes.IotaOp():
                return np.arange(out.size, dtype=out.dtype)[:, None]
            case nodes.HintOp() | nodes.ReshapeOp():
                return args[0].reshape(*out.shape, -1)
            case nodes.MapOp(fn="convert"):
                return args[0].astype(out.dtype)
            case nodes.MapOp() if op.fn in _FUNCTIONS:
                found = _FUNCTIONS[op.fn](*args)
                return np.broadcast_to(found, (*out.shape, found.shape[-1]))
            case nodes.ReduceOp(fn="or"):
                return args[0].any(op.axes)
            case nodes.ViewOp():
                return self._read(op.x, Place(Buffer("", *op.x.type), op.access), runs)
            case nodes.LoadOp(place=place) if place.buffer in self.tables:
                return self._read(self.tables[place.buffer], place, runs)
        return None

    def _read(self, x: Value, place: Place, runs: _Runs) -> np.ndarray | None:
        table, shape = runs.get(x), place.access.shape
        if table is None or (place.mask and runs.get(place.mask) is None):
            return None
        if (cells := runs.cells(place)) is None or (cells < 0).any():
            return None
        return np.take_along_axis(table.reshape(x.size, -1), cells, 0).reshape(*shape, -1)


def list_touches(kernel: KernelIR, buffers: Collection[Buffer]) -> Mapping[Buffer, Touches] | None:
    """The cells of some buffers that each program may touch, if they can be listed."""
    if not 0 < kernel.programs <= _MOST_ELEMENTS or any(b.size >= 2**62 for b in buffers):
        return None
    runs, listing = _Runs(np.arange(kernel.programs)), _Listing(buffers)
    ids = np.unravel_index(runs.programs, kernel.grid)
    runs.known.update(zip(kernel.body.params, (x.astype(I32) for x in ids), strict=True))
    with contextlib.suppress(_Undecided), np.errstate(all="ignore"):
        listing.block(kernel.body, runs)
        nothing = Touches(np.zeros(0, np.int64), np.zeros(0, np.int64))
        return {
            buffer: Touches(*map(np.concatenate, zip(nothing, *parts, strict=True)))
            for buffer, parts in listing.found.items()
        }
    return None


def meet(kernel: KernelIR, writes: Touches, touches: Touches, axis: int) -> bool:
    """Whether a program touches a cell that another writes, whose id differs along an axis."""
    if not len(writes.cells):
        return False
    step, count = math.prod(kernel.grid[axis + 1 :]), kernel.grid[axis]
    # The writes are among the touches. So if two ids write a cell, one differs from the first.
    cells, first = np.unique(writes.cells, return_index=True)
    match = first[np.minimum(np.searchsorted(cells, touches.cells), len(cells) - 1)]
    differ = writes.programs[match] // step % count != touches.programs // step % count
    return bool(((writes.cells[match] == touches.cells) & differ).any())
