"""Keep small tiles in registers, with no loop over their cells.

The rows of a 3 × 3 matrix fill no vector, and a loop over them sends each through memory. Here its
cells lie end to end in a few vectors or scalars. Every position is a constant, so a view is at most
a shuffle. That suits a short row that is shifted, too.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Int

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.work import (
    INSTRUCTIONS,
    LONG_ROW,
    SMALL_CELLS,
    is_small_tile,
    keeps_lanes,
    vector_axis,
)
from jaxext._compiler.backends.cpu.codegen import arithmetic
from jaxext._compiler.backends.cpu.codegen.asm import Reg, index
from jaxext._compiler.backends.cpu.codegen.cells import Cells, Tile
from jaxext._compiler.backends.cpu.codegen.combining import Combiner, first_hit, searched_mask
from jaxext._compiler.backends.cpu.codegen.evaluator import Evaluator
from jaxext._compiler.backends.cpu.codegen.loop_fusion import Group
from jaxext._compiler.backends.cpu.codegen.nests import replaced
from jaxext._compiler.backends.cpu.codegen.tile_plan import TilePlan, has_fixed_offsets
from jaxext._compiler.backends.cpu.codegen.totals import in_pairs
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Op, Value
from jaxext._compiler.ir.types import Shape, row_major
from jaxext.primitives._access import Access

#: Some cells of a tile, by their numbers in row-major order.
Picks = tuple[int, ...]

#: A sum that is written out has at most so many terms.
_MOST_TERMS = 16
#: So few cells may be scalars, which need no shuffles.
_MOST_SCALARS = 4
#: A sum of a few terms computes each by itself, unless it costs more than this.
_TERM_COST = 12


def _positions(shape: Shape, picks: Picks) -> Int[np.ndarray, "rank picks"]:
    return np.array(np.unravel_index(picks, shape) if shape else (), int).reshape(-1, len(picks))


@functools.lru_cache(maxsize=2**14)
def _offsets(access: Access, strides: Shape, picks: Picks) -> Picks:
    """Where some lanes of an access lie in memory with these strides."""
    at, total = _positions(access.shape, picks), np.zeros(len(picks), int)
    for dim, stride in zip(access.dims, strides, strict=True):
        total += stride * (dim.offset + np.array(dim.strides, int) @ at)
    return tuple(total.tolist())


@functools.lru_cache(maxsize=2**14)
def _broadcast_from(shape: Shape, target: Shape, picks: Picks) -> Picks:
    cells = np.arange(math.prod(shape)).reshape(shape)
    return tuple(np.broadcast_to(cells, target).ravel()[list(picks)].tolist())


def _position(x: Value, cell: int) -> list[Reg]:
    return [index(cell // step % n) for step, n in zip(row_major(x.shape), x.shape, strict=True)]


def _is_lookup(place: nodes.Place) -> bool:
    """Whether it picks cells of a small buffer, with indices that need no check."""
    is_plain = place.is_inside and not any(dim.wraps for dim in place.access.dims)
    is_signed = all(x.dtype.kind == "i" for x in place.indices)
    return is_plain and is_signed and place.buffer.size <= SMALL_CELLS


def _is_few(shape: Shape) -> bool:
    return 1 < math.prod(shape) <= _MOST_SCALARS


def _moves_few(op: Op) -> bool:
    """Whether it would take a shuffle in a vector of a few cells. A test of all lanes does not."""
    match op:
        case nodes.ViewOp():
            return _is_few(op.result.shape) and _is_few(op.x.shape) and not keeps_lanes(op)
        case nodes.DotOp() | nodes.PrimitiveOp():
            return any(_is_few(x.shape) for x in (*op.operands, *op.results))
        case nodes.ReduceOp():
            return _is_few(op.x.shape) and op.x.dtype.kind != "b"
    is_memory = isinstance(op, nodes.MemoryOp)
    return is_memory and _is_few(op.place.access.shape) and not has_fixed_offsets(op.place)


def _suits_scalars(plan: TilePlan) -> bool:
    """Whether the tiles of a few cells are scalars. All or none are, since to convert is slow."""
    ops = [op for op, loops in plan.loops.items() if loops] or plan.loops
    if any(x.size > _MOST_SCALARS and plan.in_registers(x.shape) for op in ops for x in op.results):
        return False
    maps = [op for op in ops if isinstance(op, nodes.MapOp) and _is_few(op.result.shape)]
    if any(plan.own_cost[op] >= INSTRUCTIONS["exp"] for op in maps):
        return False
    return all(op.result.dtype.kind in "iub" for op in maps) or any(map(_moves_few, ops))


class SmallTiles:
    """A tile is held as a list: of vectors that each fit a register, or of a scalar for each cell.

    LLVM would take a longer vector apart wherever it lives across a branch or a turn of a loop,
    unless its length is a power of two.
    """

    def __init__(self, evaluator: Evaluator, plan: TilePlan) -> None:
        self.evaluator, self.plan, self.f = evaluator, plan, evaluator.f
        self._most_scalars = _MOST_SCALARS if _suits_scalars(plan) else 1

    def takes(self, op: Op) -> bool:
        """Whether an operation that emits code is one for this class."""
        if isinstance(op, nodes.StoreOp | nodes.AtomicOp):
            place = op.place
            return (
                self.plan.in_registers(place.access.shape)
                and has_fixed_offsets(place)
                and ownership.lanes_differ(place)
            )
        if isinstance(op, nodes.ReduceOp):
            if is_small_tile(op.x.shape):
                return True
            is_short = op.x.size <= _MOST_TERMS * op.result.size
            return (
                is_small_tile(op.result.shape)
                and is_short
                and op.x.shape[vector_axis(op.x.shape)] < LONG_ROW
            )
        if isinstance(op, nodes.DotOp):
            return is_small_tile(op.result.shape) and op.a.shape[-1] <= _MOST_TERMS
        if isinstance(op, nodes.ReshapeOp):
            return op.x.size <= SMALL_CELLS and (
                is_small_tile(op.x.shape) or is_small_tile(op.result.shape)
            )
        return self.plan.in_registers(op.result.shape)

    def takes_group(self, group: Group) -> bool:
        """Long rows that the data picks are left to a loop, which prefetches all their lines."""
        rows = (x for x in group.places if x.access.size > 1 and not is_small_tile(x.access.shape))
        return all(map(self.takes, group.ops)) and all(all(ownership.affines(x)) for x in rows)

    def _parts(self, x: Value) -> list[Picks]:
        lanes = self.f.target.register_bytes // max(x.dtype.itemsize, 4)
        step = 1 if x.size <= self._most_scalars else lanes
        return [tuple(range(x.size)[k : k + step]) for k in range(0, x.size, step)]

    def _each(self, x: Value, make: Callable[[Picks], Reg]) -> list[Reg]:
        found = []
        with self.f.scope():
            for picks in self._parts(x):
                with self.f.width(len(picks)):
                    found.append(self.f.vector(make(picks)))
        return found

    def whole(self, x: Value) -> list[Reg]:
        if held := self.evaluator.registers.get(x):
            return held
        return self._each(x, functools.partial(self._value, x))

    def result(self, op: Op) -> list[Reg]:
        x = op.result
        if isinstance(op, nodes.ReshapeOp):
            return self.whole(op.x)
        if isinstance(op, nodes.ReduceOp):
            return self._reduce(op)
        if isinstance(op, nodes.PrimitiveOp):
            return self._each(x, functools.partial(self._join, op))
        if isinstance(op, nodes.DotOp):
            return self._each(x, functools.partial(self._dot, op))
        return self._each(x, functools.partial(self._compute, x))

    def _value(self, x: Value, picks: Picks) -> Reg:
        """Some cells of a tile. If they are all the same cell, it is a scalar."""
        f, home = self.f, self.evaluator.homes.get(x)
        if isinstance(home, Reg):
            return home
        if (key := (x, picks)) not in f.memo:
            distinct = tuple(sorted(set(picks)))
            if len(distinct) == 1:
                f.memo[key] = self._scalar(x, picks[0])
            elif held := self.evaluator.registers.get(x):
                f.memo[key] = f.pick(held, picks)
            elif home:
                whole = Access.whole(x.shape)
                f.memo[key] = self._load(home.at(f, ()), _offsets(whole, home.strides, picks))
            elif len(distinct) < len(picks) and isinstance(x.op, nodes.MapOp):
                with f.width(len(distinct)):
                    once = f.vector(self._value(x, distinct))
                f.memo[key] = f.pick([once], list(map(distinct.index, picks)))
            else:
                f.memo[key] = self._compute(x, picks)
        return f.memo[key]

    def _scalar(self, x: Value, cell: int) -> Reg:
        with self.f.width(1):
            return self.evaluator.value(x, _position(x, cell))

    def _compute(self, x: Value, picks: Picks) -> Reg:
        f, op = self.f, x.op
        match op:
            case nodes.MapOp() if len(picks) > 1:
                args = [self._operand(y, x, picks) for y in op.args]
                return arithmetic.apply(f, op.fn, args, op.args[-1].dtype, x.dtype)
            case nodes.ViewOp():
                return self._value(op.x, _offsets(op.access, row_major(op.x.shape), picks))
            case nodes.LoadOp() if len(picks) > 1 and has_fixed_offsets(op.place):
                found = self._load(*self._locate(op, picks))
                if not op.place.mask:
                    return found
                live, other = self._value(op.place.mask, (0,)), self._operand(op.other, x, picks)
                return f.select(live, found, other)
            case nodes.LoadOp() if len(picks) > 1 and _is_lookup(op.place):
                return self._look_up(op, picks)
            case nodes.ConstOp(value=value) if len(picks) > 1:
                return f.constant(value.array.ravel()[list(picks)])
        axis, first = vector_axis(x.shape), min(picks)
        is_run = len(picks) > 1 and picks == tuple(range(first, first + len(picks)))
        if is_run and not is_small_tile(x.shape) and x.shape[axis] == x.size:
            at = replaced(_position(x, first), axis, index(first).stepping(1))
            return f.vector(self.evaluator.compute(x, at))
        with f.width(1):
            scalars = [self.evaluator.compute(x, _position(x, k)) for k in picks]
        return f.pick(scalars, range(len(picks)))

    def _operand(self, x: Value, result: Value, picks: Picks) -> Reg:
        own = picks if x.shape == result.shape else _broadcast_from(x.shape, result.shape, picks)
        return self._value(x, own)

    def _look_up(self, op: nodes.LoadOp, picks: Picks) -> Reg:
        f, place, x = self.f, op.place, op.result
        tile = self.evaluator.buffers[place.buffer]
        offsets = f.constant(np.array(_offsets(place.access, tile.strides, picks), np.int32))
        for at, stride in zip(place.access.spread(place.indices), tile.strides, strict=True):
            if at:
                term = f.scale(f.resize(self._operand(at, x, picks), "i32"), stride)
                offsets = f.add(offsets, term)
        span = tile.span(place.buffer.shape)
        found = Cells(f, tile.base, tile.dtype, index(0), offsets, span=span).load()
        live = place.mask and self._operand(place.mask, x, picks)
        return f.select(live, found, self._operand(op.other, x, picks))

    def _locate(self, op: nodes.MemoryOp, picks: Picks) -> tuple[Cells, Picks]:
        f, place = self.f, op.place
        tile, rank = self.evaluator.buffers[place.buffer], len(place.access.shape)
        operands = [x and self._value(x, (0,)) for x in place.access.spread(place.indices)]
        with f.width(1):
            self.evaluator.prefetch(op, [index(0)] * rank, operands)
        start = tile.at(f, [f.resize(x, "i64") if x else index(0) for x in operands])
        return start, _offsets(place.access, tile.strides, picks)

    def _at(self, start: Cells, offset: int, count: int) -> Cells:
        offset_ = self.f.add(start.offset, index(offset)).stepping(int(count > 1))
        return Cells(self.f, start.base, start.dtype, offset_)

    def _load(self, start: Cells, offsets: Picks) -> Reg:
        """The cells between those that are wanted belong to the same array, and may be read."""
        f, low = self.f, min(offsets)
        if (span := max(offsets) - low + 1) <= max(2 * len(offsets), self.f.target.lanes):
            with f.width(span):
                return f.pick([self._at(start, low, span).load()], [k - low for k in offsets])
        distinct = sorted(set(offsets))
        with f.width(1):
            scalars = [self._at(start, k, 1).load() for k in distinct]
        return f.pick(scalars, list(map(distinct.index, offsets)))

    def _store(
        self, start: Cells, offsets: Picks, held: Sequence[Reg], act: Callable[[Cells, Reg], None]
    ) -> None:
        runs: list[list[int]] = []
        parts = [part for part, x in enumerate(held) for _ in range(x.width or 1)]
        for k in sorted(range(len(offsets)), key=offsets.__getitem__):
            if runs and (parts[last := runs[-1][-1]], offsets[last] + 1) == (parts[k], offsets[k]):
                runs[-1].append(k)
            else:
                runs.append([k])
        with self.f.scope():
            for run in runs:
                with self.f.width(len(run)):
                    act(self._at(start, offsets[run[0]], len(run)), self.f.pick(held, run))

    def fill(self, tile: Tile, shape: Shape, held: Sequence[Reg]) -> None:
        offsets = _offsets(Access.whole(shape), tile.strides, tuple(range(math.prod(shape))))
        self._store(tile.at(self.f, ()), offsets, held, Cells.store)

    def load(self, x: Value, tile: Tile) -> list[Reg]:
        """A tile of the type of `x`."""
        start, whole = tile.at(self.f, ()), Access.whole(x.shape)
        return self._each(x, lambda k: self._load(start, _offsets(whole, tile.strides, k)))

    def hold(self, x: Value, tile: Tile) -> None:
        """Load a tile in the vectors that it was stored in. Only then does LLVM keep those."""
        if x.size > self._most_scalars:
            self.evaluator.registers[x] = self.load(x, tile)

    def write(self, op: nodes.StoreOp | nodes.AtomicOp, act: Callable[[Cells, Reg], None]) -> None:
        def run() -> None:
            held = self.whole(op.x)
            self._store(*self._locate(op, tuple(range(op.x.size))), held, act)

        with self.f.scope():
            self.f.branch(op.place.mask and self._value(op.place.mask, (0,)), run)

    def _sum(self, factors: Sequence[Sequence[Reg]], dtype: np.dtype) -> Reg:
        """A sum of products."""
        f, (first, *rest) = self.f, factors
        total = arithmetic.apply(f, "mul", first, dtype, dtype)
        for x, y in rest:
            if dtype.kind == "f":
                total = f.intrinsic("fmuladd", x, y, total)
            else:
                total = f.add(f.binary("mul", x, y), total)
        return total

    def _join(self, op: nodes.PrimitiveOp, picks: Picks) -> Reg:
        f, cells = self.f, [op.fn.params["cells"][k] for k in picks]
        parts, order, start = [], [], 0
        for x in op.args:
            if own := sorted(k for k in cells if start <= k < start + x.size):
                with f.width(len(own)):
                    parts.append(f.vector(self._value(x, tuple(k - start for k in own))))
                order += own
            start += x.size
        return f.pick(parts, list(map(order.index, cells)))

    def _dot(self, op: nodes.DotOp, picks: Picks) -> Reg:
        (m, depth), n = op.a.shape[-2:], op.b.shape[-1]

        def factors(k: int) -> list[Reg]:
            left = tuple(cell // n * depth + k for cell in picks)
            right = tuple((cell // (m * n) * depth + k) * n + cell % n for cell in picks)
            return [self._value(op.a, left), self._value(op.b, right)]

        return self._sum(list(map(factors, range(depth))), op.result.dtype)

    def _reduce(self, op: nodes.ReduceOp) -> list[Reg]:
        f, x, cost = self.f, op.x, self.plan.fused_cost(op.x)
        is_row = op.result.size == 1 and x.size > _MOST_SCALARS and x not in self.evaluator.homes
        if is_row and x not in self.evaluator.registers and (mask := searched_mask(op)):
            return [first_hit(f, self.whole(mask))]
        combine, cells = Combiner(f, op), np.arange(x.size).reshape(x.shape)
        cells = np.moveaxis(cells, op.axes, range(len(op.axes))).reshape(-1, op.result.size)

        def term_by_term(picks: Picks) -> Reg:
            rows = [tuple(row) for row in cells[:, picks].tolist()]
            factors = () if x in self.evaluator.homes else x.args_of("mul")
            if factors and op.fn == "add":
                return self._sum([[self._operand(y, x, k) for y in factors] for k in rows], x.dtype)
            return combine.leave(
                in_pairs(combine, [combine.enter(self._value(x, k)) for k in rows])
            )

        is_few = len(cells) <= max(op.result.size, _MOST_SCALARS) and cost <= _TERM_COST
        if is_few or x.size > SMALL_CELLS:
            return self._each(op.result, term_by_term)
        # Each round folds the later half of the terms onto the first.
        terms, rest = list(map(combine.enter, self.whole(x))), []
        while len(cells) > 1:
            half = len(cells) // 2
            if len(cells) % 2:
                rest.append(f.pick(terms, cells[-1].tolist()))
            with f.width(cells[:half].size):
                sides = (cells[k : k + half].ravel().tolist() for k in (0, half))
                terms = [combine(*(f.pick(terms, side) for side in sides))]
            cells = np.arange(cells[:half].size).reshape(half, -1)
        with f.width(op.result.size):
            total = combine.leave(functools.reduce(combine, rest, terms[0]))
        return self._each(op.result, functools.partial(f.pick, [total]))
