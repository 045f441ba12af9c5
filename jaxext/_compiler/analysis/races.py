"""Look for two programs that touch one cell, where the indices alone show it.

The integers that indices, masks and branches depend on are computed with NumPy, for a sample of
the programs, iterations and lanes. What depends on data stays unknown, and its accesses are left
out. So a race that is found is certain, and one that is missed is left to the `debug` back end.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.liveness import live_set, waits
from jaxext._compiler.ir.nodes import (
    Block,
    Buffer,
    ConstOp,
    ControlOp,
    HintOp,
    IfOp,
    IotaOp,
    KernelIR,
    LoadOp,
    LoopOp,
    MapOp,
    MemoryOp,
    Node,
    Op,
    Place,
    ReshapeOp,
    SnapshotOp,
    StoreOp,
    Value,
    ViewOp,
)
from jaxext._compiler.ir.types import I32

#: Many programs with a few lanes each, and then a few programs with many lanes.
_SAMPLES = ((2**16, 4), (2**6, 2**12), (4, 2**16))
_MOST_ELEMENTS = 2**21


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _shift(fn: np.ufunc, kind: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    def shift(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        dtype = f"{kind}{a.itemsize}"
        return fn(a.astype(dtype), b.astype(dtype)).astype(a.dtype)

    return shift


_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "div": _divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rem": lambda a, b: np.where(b == 0, a, np.fmod(a, b)),
    "select": np.where,
    "shift_left": _shift(np.left_shift, "u"),
    "shift_right_arithmetic": _shift(np.right_shift, "i"),
    "shift_right_logical": _shift(np.right_shift, "u"),
    "sign": np.sign,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}


class Race(NamedTuple):
    """The first operation writes the cell, and one of the two is no atomic."""

    cell: tuple[int, ...]
    ops: tuple[MemoryOp, MemoryOp]
    programs: tuple[tuple[int, ...], tuple[int, ...]]


class _Touches(NamedTuple):
    op: MemoryOp
    cells: np.ndarray
    programs: np.ndarray


def _spread(count: int, most: int) -> np.ndarray:
    """Up to `most` of the numbers below `count`: mainly the first, and also the last."""
    if count <= most:
        return np.arange(count)
    last = max(most // 4, 1)
    return np.concatenate([np.arange(most - last), np.arange(count - last, count)])


def _points(shape: Sequence[int], most: int) -> list[np.ndarray]:
    """The coordinates of about `most` points of a box, with at least two along each axis."""
    lines, room = {}, most
    for done, axis in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        lines[axis] = _spread(shape[axis], max(round(room ** (1 / (len(shape) - done))), 2))
        room = max(room // len(lines[axis]), 1)
    return [x.ravel() for x in np.meshgrid(*(lines[a] for a in range(len(shape))), indexing="ij")]


class _Sample:
    """Some runs of a block. A known value is an array whose last axis goes over those runs."""

    def __init__(
        self, programs: np.ndarray, outer: "_Sample | None" = None, picks: np.ndarray | None = None
    ) -> None:
        self.programs, self.outer, self.picks = programs, outer, picks
        self.known: dict[Value, np.ndarray | None] = {}

    def get(self, x: Value) -> np.ndarray | None:
        if x not in self.known:
            found = self.outer.get(x) if self.outer else None
            self.known[x] = (
                found if found is None or found.shape[-1] == 1 else found[..., self.picks]
            )
        return self.known[x]

    def each(self, x: Value) -> np.ndarray | None:
        found = self.get(x)
        return None if found is None else np.broadcast_to(found, self.programs.shape)

    def at(self, x: Value, lanes: Sequence[np.ndarray]) -> np.ndarray | None:
        """A value at some lanes, with a row for each lane."""
        if (found := self.get(x)) is None or not x.shape:
            return None if found is None else found[None]
        return found[tuple(lanes[a] if n > 1 else lanes[a] * 0 for a, n in enumerate(x.shape))]

    def cells(self, place: Place, lanes: Sequence[np.ndarray]) -> np.ndarray | None:
        """The flat cell for each lane and run, or -1 where it touches none."""
        live = np.True_ if place.mask is None else self.at(place.mask, lanes)
        flat = np.zeros((len(lanes[0]) if lanes else 1, len(self.programs)), np.int64)
        indices = place.access.spread(place.indices)
        for dim, index, size in zip(place.access.dims, indices, place.buffer.shape, strict=True):
            x = np.int64(0) if index is None else self.at(index, lanes)
            if x is None or live is None:
                return None
            x = x.astype(np.int64) + dim.offset
            for stride, position in zip(dim.strides, lanes, strict=True):
                x = x + stride * position[:, None]
            x = np.where(x < 0, x + size, x) if dim.wraps else x
            flat, live = flat * size + x, live & (x >= 0) & (x < size)
        return None if live is None else np.where(live, flat, -1)


class _Search:
    def __init__(self, accesses: Collection[MemoryOp], needed: set[Node], lanes: int) -> None:
        self.accesses, self.needed, self.lanes = accesses, needed, lanes
        self.found: dict[Buffer, list[_Touches]] = {}
        self.tables: dict[Buffer, Value] = {}
        self.room = 4 * _MOST_ELEMENTS

    def block(self, block: Block, sample: _Sample, runs: int) -> None:
        for op in filter(self.needed.__contains__, block.ops):
            if isinstance(op, ControlOp):
                self._enter(op, sample, runs)
            elif isinstance(op, SnapshotOp):
                self.tables[op.buffer] = op.x
            elif isinstance(op, MemoryOp) and op in self.accesses:
                lanes = _points(op.place.access.shape, self.lanes)
                if self.room > 0 and (cells := sample.cells(op.place, lanes)) is not None:
                    self.room -= cells.size
                    programs = np.broadcast_to(sample.programs, cells.shape)
                    touches = _Touches(op, cells[cells >= 0], programs[cells >= 0])
                    self.found.setdefault(op.place.buffer, []).append(touches)
            elif len(op.results) == 1 and op.result.dtype.kind in "iub":
                if 0 < op.result.size * len(sample.programs) <= _MOST_ELEMENTS:
                    sample.known[op.result] = self._evaluate(op, sample)

    def _enter(self, op: ControlOp, sample: _Sample, runs: int) -> None:
        decider = sample.each(op.args[0])
        if decider is None or (isinstance(op, LoopOp) and op.conditional):
            return
        if isinstance(op, IfOp):
            for block, taken in ((op.then, decider), (op.otherwise, ~decider)):
                if len(picks := np.flatnonzero(taken)):
                    self.block(block, _Sample(sample.programs[picks], sample, picks), runs)
            return
        turns = _spread(int(decider.max()), max(min(runs // len(decider), 64), 1))
        picks, which = np.nonzero(turns < decider[:, None])
        if len(picks):
            inner = _Sample(sample.programs[picks], sample, picks)
            inner.known[op.counter] = turns[which].astype(op.counter.dtype)
            self.block(op.body, inner, runs)

    def _evaluate(self, op: Op, sample: _Sample) -> np.ndarray | None:
        out, args = op.result, [x for x in map(sample.get, op.args) if x is not None]
        if len(args) < len(op.args):
            return None
        match op:
            case ConstOp():
                return op.value.array[..., None]
            case IotaOp():
                return np.arange(out.size, dtype=out.dtype)[:, None]
            case HintOp() | ReshapeOp():
                return args[0].reshape(*out.shape, -1)
            case MapOp(fn="convert"):
                return args[0].astype(out.dtype)
            case MapOp() if op.fn in _FUNCTIONS:
                found = _FUNCTIONS[op.fn](*args)
                return np.broadcast_to(found, (*out.shape, found.shape[-1]))
            case ViewOp():
                return self._read(op.x, Place(Buffer("", *op.x.type), op.access), sample)
            case LoadOp(place=place) if place.buffer in self.tables:
                return self._read(self.tables[place.buffer], place, sample)
        return None

    def _read(self, x: Value, place: Place, sample: _Sample) -> np.ndarray | None:
        table, shape = sample.get(x), place.access.shape
        cells = sample.cells(place, [lanes.ravel() for lanes in np.indices(shape)])
        if table is None or cells is None or (cells < 0).any():
            return None
        return np.take_along_axis(table.reshape(x.size, -1), cells, 0).reshape(*shape, -1)


def _clash(
    writes: Sequence[_Touches], others: Sequence[_Touches], groups: np.ndarray
) -> tuple[int, list[tuple[MemoryOp, int]]] | None:
    """A cell that programs of different groups touch in these two ways, and who they are."""
    if not writes or not others:
        return None
    join = lambda parts: (
        np.concatenate([part.cells for part in parts]),
        np.concatenate([part.programs for part in parts]),
        np.repeat(np.arange(len(parts)), [len(part.cells) for part in parts]),
    )
    (cells, writers, write_ops), (wanted, visitors, other_ops) = join(writes), join(others)
    if not len(cells):
        return None
    # If two groups write a cell, either differs from the first. So the first stands for them all.
    unique, first = np.unique(cells, return_index=True)
    match = first[np.minimum(np.searchsorted(unique, wanted), len(unique) - 1)]
    bad = np.flatnonzero((cells[match] == wanted) & (groups[writers[match]] != groups[visitors]))
    if not len(bad):
        return None
    k, j = int(bad[0]), int(match[bad[0]])
    return int(wanted[k]), [
        (writes[int(write_ops[j])].op, int(writers[j])),
        (others[int(other_ops[k])].op, int(visitors[k])),
    ]


def find_race(kernel: KernelIR, sequential: Collection[int]) -> Race | None:
    """A race between programs that differ along an axis other than the `sequential` ones."""
    buffers = [
        buffer
        for buffer in kernel.outputs
        if any(isinstance(op, StoreOp) for op, _ in kernel.uses[buffer])
        and not ownership.shared_axes(kernel, buffer) <= set(sequential)
    ]
    if not buffers or not kernel.programs or waits(kernel):  # A lock may order the accesses.
        return None
    live = live_set(kernel, kernel.outputs)
    ops = [op for buffer in buffers for op, _ in kernel.uses[buffer] if op in live]
    accesses = {op for op in ops if not (isinstance(op, LoadOp) and dict(op.hints).get("volatile"))}
    around = [p for op, parents in kernel.sites if op in accesses for p in parents[-1:]]
    roots = [*around, *(x for op in accesses for x in op.place.operands)]
    needed = live_set(kernel, roots, effects=False) | accesses
    integers = [x for x in needed if isinstance(x, Value) and x.dtype.kind in "iub"]
    largest = max((x.size for x in integers), default=1) or 1

    for programs, lanes in _SAMPLES:
        ids = _points(kernel.grid, max(min(programs, _MOST_ELEMENTS // largest), 2))
        groups = np.zeros(len(ids[0]), np.int64)
        for axis in set(range(len(ids))) - set(sequential):
            groups = groups * kernel.grid[axis] + ids[axis]
        sample, search = _Sample(np.arange(len(groups))), _Search(accesses, needed, lanes)
        sample.known.update(zip(kernel.body.params, (x.astype(I32) for x in ids), strict=True))
        with np.errstate(all="ignore"):
            search.block(kernel.body, sample, min(2**18 // lanes, _MOST_ELEMENTS // largest))
        for buffer, touches in search.found.items():
            stores = [part for part in touches if isinstance(part.op, StoreOp)]
            rest = [part for part in touches if not isinstance(part.op, StoreOp)]
            if clash := _clash(stores, stores, groups) or _clash(stores, rest, groups):
                cell, ((first, i), (second, j)) = clash
                index = tuple(map(int, np.unravel_index(cell, buffer.shape)))
                who = (tuple(int(x[i]) for x in ids), tuple(int(x[j]) for x in ids))
                return Race(index, (first, second), who)
    return None
