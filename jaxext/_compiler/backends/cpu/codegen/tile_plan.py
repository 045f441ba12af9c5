"""Decide which tiles go to memory. Every other tile is computed inside the loops that use it."""

import bisect
import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.work import (
    INSTRUCTIONS,
    LONG_ROW,
    SMALL_CELLS,
    is_occasional,
    is_small_tile,
    own_cost,
    turns_rows,
    vector_axis,
    vector_stride,
)
from jaxext._compiler.backends.cpu.codegen import edges
from jaxext._compiler.backends.cpu.passes.joins import join_p
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.types import Shape

FusibleOp = nodes.ConstOp | nodes.IotaOp | nodes.ViewOp | nodes.MapOp | nodes.LoadOp | nodes.HintOp
_MAX_DEPTH, _ROWS = 48, 32
#: A transpose writes the code of its source once for each row of a block, so that must be short.
_MOST_TURNED = 12
#: A stencil reads a padded tile from its source at up to so many places, and else builds it.
_MOST_SHIFTS = 9
_SHORT_KERNEL = 1500


def crossed_axis(x: Value) -> int | None:
    """If `x` is a large transpose, its axis along which the source is contiguous."""
    if not isinstance(view := x.op, nodes.ViewOp) or view.x.size == 1:
        return None
    dims, own = view.access.dims, vector_axis(x.shape)
    strides = dims[vector_axis(view.x.shape)].strides
    if 1 not in strides or strides.index(1) == own or not any(dim.strides[own] for dim in dims):
        return None
    return strides.index(1) if min(x.shape[own], x.shape[strides.index(1)]) >= 8 else None


def has_fixed_offsets(place: Place) -> bool:
    """Whether its cells lie at constant offsets from one address."""
    is_plain = all(x.size == 1 for x in place.operands) and place.is_inside
    return is_plain and not any(dim.wraps for dim in place.access.dims)


def is_block_of_buffer(place: Place) -> bool:
    """Whether a pointer and strides can stand for a place. Offsets in a tile have 32 bits."""
    return not place.mask and has_fixed_offsets(place) and place.buffer.size < 2**30


def is_window(op: nodes.LoadOp) -> bool:
    """Whether a load is such a block, at a fixed offset."""
    return not op.place.operands and is_block_of_buffer(op.place)


def _is_packed(place: Place) -> bool:
    """Whether a product can read a place as well as it could a copy: its rows are whole."""
    access, sizes = place.access, place.buffer.shape
    if place.mask or any(x.shape for x in place.indices) or not place.is_inside:
        return False
    return len(sizes) > 1 and access.shape[-1] == sizes[-1] and access.dims[-1].strides[-1] == 1


def _is_strided(place: Place) -> bool:
    """Whether the cells of each vector lie apart, in a tile that fills vectors and fits a cache."""
    return (
        max(place.access.shape, default=0) >= 8
        and place.access.size <= 2**16
        and abs(vector_stride(place)) > 1
    )


def _is_short_row(shape: Shape) -> bool:
    return 1 < math.prod(shape) == max(shape, default=0) <= SMALL_CELLS


def _is_shift(view: nodes.ViewOp) -> bool:
    is_computed = view.x.size >= LONG_ROW and not isinstance(view.x.op, nodes.LoadOp)
    return is_computed and any(dim.offset % LONG_ROW for dim in view.access.dims)


def _shifted_lengths(kernel: KernelIR) -> set[int]:
    """Those of the short rows that are joined from parts, or computed and then shifted."""
    found: set[int] = set()
    for op in kernel.ops:
        if isinstance(op, nodes.PrimitiveOp) and op.fn.primitive is join_p:
            tiles = op.results
        elif isinstance(op, nodes.ViewOp) and _is_shift(op):
            tiles = op.x, op.result
        else:
            continue
        if all(_is_short_row(x.shape) and x.nbytes <= 4 * SMALL_CELLS for x in tiles):
            found.update(x.size for x in tiles)
    return found


class _Use(NamedTuple):
    """An operation whose loop nest evaluates a value. `op` is `None` for the result of a block.

    It may read the value through a `view`, and it `repeats` if it reads an element more than once.
    """

    time: int
    loops: tuple[Op, ...]
    op: Op | None
    view: Op | None = None
    repeats: bool = False


class TilePlan:
    """What is stored, and for how long. Time counts operations in the order of the text.

    Attributes:
        stored: The values that go to memory or, if they are scalars, to registers.
        own_cost: The cost of each operation alone.
        cost: The cost of evaluating each value, with all that is fused into it.
        itemsize: The bytes of the widest element in that, apart from positions.
        expires: The time after which each stored value or local buffer is not read.
        reshaped: The stored values whose tiles last long enough to be their reshaped forms too.
        snapshots: The value that each holds. If that has a tile, it may be the snapshot too.
        lent: For each buffer that functions borrow, their operations on it.
        loops: Those around each operation.
        is_short: Whether there are so few operations that to write them twice costs little.
        start: The time of each operation.
        end: The time at which each operation and block is over.
    """

    def __init__(self, kernel: KernelIR) -> None:
        self.start: dict[Op, int] = {}
        self.end: dict[Op | Block, int] = {}
        self.loops: dict[Op, tuple[Op, ...]] = {}
        self._uses: dict[Value | Buffer, set[_Use]] = collections.defaultdict(set)
        self._borrowed: dict[Value, set[_Use]] = collections.defaultdict(set)
        self.snapshots = {op.buffer: op.x for op in kernel.find(nodes.SnapshotOp)}
        self._readers = kernel.readers
        self._clock, self._shifted = 0, _shifted_lengths(kernel)
        self._number(kernel.body, ())
        ops = list(self.start)
        self.is_short = len(ops) <= _SHORT_KERNEL
        self._writes: dict[Buffer, list[Op]] = collections.defaultdict(list)
        self.lent: dict[Buffer, list[nodes.MemoryOp]] = {}
        for op in ops:
            if isinstance(op, nodes.WriteOp):
                self._writes[op.place.buffer].append(op)
            elif isinstance(op, nodes.CallOp):
                for buffer, own in zip(op.buffers, op.function.inputs, strict=True):
                    self.lent.setdefault(buffer, []).extend(x.op for x in op.function.uses[own])
                    self._writes[buffer] += [op] if own in op.function.outputs else []
        values = (x for op in ops for x in op.results)
        self.stored = {x for x in values if not isinstance(x.op, FusibleOp) or x.size == 1}
        for block in kernel.blocks:  # Else each result would compute again what they share.
            computed = {x for x in block.results if isinstance(x.op, nodes.MapOp)}
            large = {x for x in computed if self.is_large(x)}
            large.intersection_update(x for op in block.ops for x in op.results)
            self.stored |= computed if block is kernel.body else large if len(large) > 1 else set()
        self.own_cost = {op: own_cost(op) for op in ops}
        self._measure(ops)
        self.expires: dict[Value | Buffer, int] = {}
        self.reshaped: set[Value] = set()
        for op in reversed(ops):
            self._decide(op)
        self._measure(ops)

    def _number(self, block: Block, loops: tuple[Op, ...]) -> None:
        for op in block.ops:
            self._clock += 1
            self.start[op], self.loops[op] = self._clock, loops
            for inner in op.blocks:
                self._number(inner, (*loops, op) if isinstance(op, nodes.LoopOp) else loops)
            self.end[op] = self._clock
        self._clock += 1
        self.end[block] = self._clock
        for x in block.results:
            self._uses[x].add(_Use(self._clock, loops, None))

    def _measure(self, ops: Sequence[Op]) -> None:
        """Find the costs, and cut chains that are too long to evaluate by recursion."""
        self.cost: dict[Value, int] = {}
        self.itemsize: dict[Value, int] = {}
        below = self._below = dict[Value, frozenset[Op]]()
        depth: dict[Value, int] = {}
        for op in ops:
            if isinstance(op, FusibleOp):
                (x,) = op.results
                fused = [y for y in op.operands if y in below and y not in self.stored]
                below[x] = frozenset([op]).union(*(below[y] for y in fused))
                depth[x] = 1 + max((depth[y] for y in fused), default=0)
                self.cost[x] = sum(map(self.own_cost.__getitem__, below[x]))
                sizes = (
                    self.itemsize[y] if y in fused else y.dtype.itemsize
                    for y in op.operands
                    if y.size > 1
                )
                self.itemsize[x] = 1 if x.affine else max([x.dtype.itemsize, *sizes])
                is_long = depth[x] > _MAX_DEPTH or len(below[x]) > 4 * _MAX_DEPTH
                if is_long and isinstance(op, nodes.MapOp | nodes.LoadOp):
                    self.stored.add(x)

    def fused_cost(self, x: Value) -> int:
        return 1 if x in self.stored else self.cost.get(x, 1)

    def widening(self, values: Sequence[Value]) -> int:
        """By how much a nest that evaluates some values needs more lanes.

        Narrow integers need them to fill a register. A long chain of instructions, each of which
        waits for the last, needs a second register beside it.
        """
        is_integer = all(x.dtype.kind in "iub" for x in values)
        widest = max(self.itemsize.get(x, x.dtype.itemsize) for x in values)
        is_long = widest <= 4 and max(self.cost.get(x, 1) for x in values) >= INSTRUCTIONS["exp"]
        return max(4 // widest if is_integer else 1, 2 if is_long else 1)

    def _last(self, op: Op, use: _Use) -> int:
        """When a use is over. One in a later loop lasts as long as that loop."""
        inner = use.loops[len(self.loops[op]) :]
        return self.end[inner[0]] if inner else use.time

    def reads(self, x: Value) -> set[tuple[int, bool]]:
        """When a tile is read, each time with whether a lane reads only its own cell."""
        own = {(use.time, not use.view and not use.repeats) for use in self._uses[x]}
        return own | {(use.time, False) for use in self._borrowed[x]}

    def _expire(self, op: Op, x: Value | Buffer, uses: set[_Use]) -> None:
        self.expires[x] = max((self._last(op, use) for use in uses), default=self.end[op])

    def _decide(self, op: Op) -> None:
        for x in op.results:
            if x not in self.stored and self._must_store(op, x, self._uses[x]):
                self.stored.add(x)
            self._expire(op, x, self._uses[x] | self._borrowed[x])
        if isinstance(op, nodes.ReshapeOp) and self._can_lend(op.x):
            self.reshaped.add(op.x)
            self._borrowed[op.x] |= self._uses[op.result] | self._borrowed[op.result]
        if isinstance(op, nodes.LocalOp):
            self._expire(op, op.buffer, self._uses[op.buffer])
        if isinstance(op, nodes.SnapshotOp):
            self._borrowed[op.x] |= self._uses[op.buffer]
        fused = isinstance(op, FusibleOp) and op.result not in self.stored
        uses = self._uses[op.result] if fused else {_Use(self.start[op], self.loops[op], op)}
        if isinstance(op, nodes.MemoryOp):
            self._uses[op.place.buffer] |= uses
        for buffer in op.buffers if isinstance(op, nodes.CallOp) else ():
            self._uses[buffer] |= uses
        size = op.result.size if isinstance(op, FusibleOp) else 0
        if isinstance(op, nodes.MemoryOp):
            size = op.place.access.size
        if isinstance(op, nodes.ViewOp):
            uses = {use._replace(view=op) for use in uses}
        for x in op.operands:
            if isinstance(op, nodes.DotOp) or x.size < size:
                self._uses[x].update(use._replace(repeats=True) for use in uses)
            else:
                self._uses[x].update(uses)

    def _can_lend(self, x: Value) -> bool:
        """Whether a value gets a new tile that nothing else writes."""
        is_new = isinstance(x.op, nodes.DotOp | nodes.PrimitiveOp | nodes.ReshapeOp)
        return is_new and self.is_large(x)

    def in_registers(self, shape: Shape) -> bool:
        """Whether a tile is small, or a short row whose shifted loads would wait for its stores."""
        return is_small_tile(shape) or (math.prod(shape) in self._shifted and _is_short_row(shape))

    def is_large(self, x: Value) -> bool:
        return x.size > 1 and not self.in_registers(x.shape)

    def is_factor(self, x: Value) -> bool:
        return any(isinstance(use.op, nodes.DotOp) for use in self._uses[x])

    def _repeats(self, op: Op, uses: set[_Use]) -> bool:
        """Whether one use evaluates a cell several times."""
        return any(u.repeats or len(u.loops) > len(self.loops[op]) for u in uses)

    def _must_store_view(self, op: nodes.ViewOp, uses: set[_Use]) -> bool:
        x, source = op.result, op.x
        if crossed_axis(x) is not None:
            # The left side of a product is read one element at a time, so its transpose is free.
            factors = (u.op.args if isinstance(u.op, nodes.DotOp) else (None, None) for u in uses)
            is_rare = all(is_occasional(u.op) and u.loops for u in uses)
            return not is_rare and any(a is not x or b is x for a, b in factors)
        is_gathered = turns_rows(op) and self.is_large(x) and self.is_large(source)
        if is_gathered and x.size <= source.size and (len(uses) > 1 or self._repeats(op, uses)):
            return True
        # Else all of the source would be stored for the sake of this part.
        is_part = isinstance(source.op, nodes.MapOp) and 2 * x.size <= source.size
        return is_part and self._readers[source] == 1 and self._is_costly_again(op, x, uses)

    def _must_store(self, op: Op, x: Value, uses: set[_Use]) -> bool:
        if isinstance(op, nodes.ViewOp):
            return self._must_store_view(op, uses)
        if isinstance(op, nodes.LoadOp) and self._is_overwritten(op, uses):
            return True
        if not isinstance(op, nodes.MapOp | nodes.LoadOp):
            return False
        is_turned = any(
            u.op and u.op.results and crossed_axis(u.op.results[0]) is not None for u in uses
        )
        if is_turned and self.cost[x] > _MOST_TURNED:
            return True
        if any(isinstance(u.op, nodes.CallOp) for u in uses):
            return not (isinstance(op, nodes.LoadOp) and is_window(op))
        if any(isinstance(u.op, nodes.DotOp) for u in uses):
            return not (isinstance(op, nodes.LoadOp) and _is_packed(op.place))
        if isinstance(op, nodes.MapOp) and any(self._saves_copies(x, use.op) for use in uses):
            return True
        if edges.is_box(x):  # Most of a nest knows it from the position.
            return False
        if edges.is_padded(x) and len(uses) <= _MOST_SHIFTS:
            is_once = all(not u.repeats and u.loops == self.loops[op] for u in uses)
            if is_once and not any(isinstance(u.op, nodes.SnapshotOp) for u in uses):
                return False
        if isinstance(op, nodes.LoadOp) and _is_strided(op.place):
            if len(uses) > 1 or self._repeats(op, uses):
                return True
        if isinstance(op, nodes.LoadOp) and op.place.buffer in self.snapshots:
            # With a copy of one row, the tile that it comes from can be overwritten where it lies.
            if any(u.repeats for u in uses) and op.place.buffer.size >= _ROWS * max(x.size, _ROWS):
                return True
        return self._is_costly_again(op, x, uses)

    def _is_costly_again(self, op: Op, x: Value, uses: set[_Use]) -> bool:
        """Whether computing a value for each use takes longer than to store it."""
        if self._repeats(op, uses):
            return self.cost[x] > 2
        return len(uses) > 1 and self.cost[x] * (len(uses) - 1) > 6

    def _saves_copies(self, x: Value, write: Op | None) -> bool:
        """Whether a write spoils more cells of the loads behind its value than that value has."""
        if not isinstance(write, nodes.WriteOp) or x is not write.x:
            return False
        places = (op.place for op in self._below[x] if isinstance(op, nodes.LoadOp))
        spoiled = (p for p in places if p.buffer is write.place.buffer and p != write.place)
        return sum(place.access.size for place in spoiled) > x.size

    def _is_overwritten(self, op: nodes.LoadOp, uses: set[_Use]) -> bool:
        """Whether a load's cells may change before its last use has read them."""
        writes = self._writes[op.place.buffer]
        first = bisect.bisect(writes, self.start[op], key=self.start.__getitem__)
        for use in uses:
            for write in writes[first : first + 2]:
                if self.start[write] > self._last(op, use):
                    break
                in_place = write is use.op and use.view is None and use.loops == self.loops[op]
                is_same = isinstance(write, nodes.WriteOp) and write.place == op.place
                if not (in_place and is_same and ownership.lanes_differ(op.place)):
                    return True
        return False
