"""The loop nests that fill a tile, reduce one, transpose one and multiply two."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from jaxext._compiler.analysis.work import LONG_ROW, vector_axis, vectors
from jaxext._compiler.backends.cpu.codegen import arithmetic, team
from jaxext._compiler.backends.cpu.codegen.arena import is_crowded
from jaxext._compiler.backends.cpu.codegen.asm import Reg, Variable, index, literal
from jaxext._compiler.backends.cpu.codegen.cells import Cells, Tile
from jaxext._compiler.backends.cpu.codegen.edges import Interiors
from jaxext._compiler.backends.cpu.codegen.evaluator import Evaluator, Position
from jaxext._compiler.backends.cpu.codegen.tile_plan import TilePlan, crossed_axis
from jaxext._compiler.backends.cpu.codegen.totals import Totals
from jaxext._compiler.costs import rates
from jaxext._compiler.ir.nodes import DotOp, LoadOp, MapOp, Place, ReduceOp, Value, ViewOp
from jaxext._compiler.ir.types import Shape, Type, row_major
from jaxext.primitives._access import Access
from jaxext.primitives.functional import identity_of

_T = TypeVar("_T")
#: Writes the code for one position.
Body = Callable[[Position], object]
#: Calls its argument for each vector of one row.
Sweep = Callable[[Body], object]
#: Writes a loop of fixed length, as `Function.times` does.
Times = Callable[[int, Callable[[Reg], object]], object]

#: The terms in a run of a sum. A product has many totals to put aside, so its runs are longer.
_SUM_RUN, _DOT_RUN = 64, 1024
#: The rows of a product that repay a copy of its right factor.
_PACKED_ROWS = 32
#: A longer row takes so long to add up that folding its lanes does not show. A longer chain of
#: additions leaves the processor waiting.
_SHORT_ROW, _LONG_CHAIN = 512, 16
#: Short loops are written out while that makes at most so many instructions.
_UNROLLED = 32
#: A reduction keeps four vectors of totals if a term costs at most so much, and otherwise two.
_CHEAP_TERM = 12


def pieces(length: int, widths: Sequence[int]) -> list[tuple[int, int, int]]:
    """Cover a length with `(start, count, width)`, using each width in turn and then the rest."""
    found, start = [], 0
    for width in widths:
        if count := (length - start) // width:
            found.append((start, count, width))
            start += count * width
    return [*found, (start, 1, length - start)] if start < length else found


def _peeled(start: int, count: int, width: int, interior: range) -> list[tuple[int, int, int]]:
    """The parts of a piece that lie before some positions, among them and after them."""
    first = min(max(-((start - interior.start) // width), 0), count)
    last = min(max((interior.stop - start) // width, first), count)
    parts = itertools.pairwise((0, first, last, count))
    return [(start + low * width, high - low, width) for low, high in parts if high > low]


class Nests:
    def __init__(self, evaluator: Evaluator, plan: TilePlan) -> None:
        self.evaluator, self.plan, self.interiors = evaluator, plan, Interiors(plan.stored)
        self.f, self.target = evaluator.f, evaluator.f.target

    def steps(
        self,
        length: int,
        widths: Sequence[int],
        body: Callable[[Reg, int], object],
        times: Times,
        interior: range | None = None,
    ) -> None:
        """Call `body(start, width)` for pieces that cover a length.

        Those that lie in its `interior` get a loop of their own, which knows that they do.
        """

        def step(start: int, count: int, width: int, i: Reg) -> None:
            if interior:
                i = self.f.within(i, 0, count - 1) if count > 1 else index(0)
            body(self.f.add(self.f.scale(i, width), index(start)), width)

        for piece in pieces(length, widths):
            for start, count, width in _peeled(*piece, interior) if interior else [piece]:
                times(count, functools.partial(step, start, count, width))

    def loops(
        self,
        shape: Sequence[int],
        axes: Sequence[int],
        position: Position,
        body: Body,
        totals: Totals | None = None,
        terms: int = 1,
    ) -> None:
        """Call `body(position)` for each position along some axes, in order.

        It may add so many `terms` to each of `totals`.
        """
        if not axes:
            body(position)
            return

        def inner(i: Reg) -> None:
            self.loops(shape, axes[1:], replaced(position, axes[0], i), body, totals, terms)

        if totals:
            totals.times(shape[axes[0]], inner, terms * math.prod(shape[a] for a in axes[1:]))
        else:
            self.f.times(shape[axes[0]], inner)

    def along(
        self,
        length: int,
        axis: int,
        widths: list[int],
        times: Times,
        origin: Position,
        body: Body,
        interior: range | None = None,
    ) -> None:
        """Call `body(position)` for each vector along one axis."""

        def vector(start: Reg, width: int) -> None:
            with self.f.width(width):
                body(replaced(origin, axis, start.stepping(int(width > 1))))

        self.steps(length, widths, vector, times, interior)

    def shared(self, instructions: float, count: int, write: Callable[[Times], object]) -> None:
        """`write(times)` writes a nest, with `times` for the loops along one axis.

        If it is large, each thread of a team takes a part of their `count` turns.
        """
        f = self.f
        parts = min(rates.team_for(instructions, self.target), f.module.team, count)

        def write_part(part: Reg) -> None:
            def times(count: int, body: Callable[[Reg], object]) -> None:
                start, stop = f.share(count, part, parts)
                f.between(start, stop, body)

            write(times)

        if parts > 1:
            team.share(f, parts, instructions, write_part)
        else:
            write(f.times)

    def nest(
        self,
        shape: Shape,
        body: Body,
        cost: int = 1,
        axis: int | None = None,
        wide: int = 1,
        work: float = 0,
        interior: Mapping[int, range] | None = None,
    ) -> None:
        """Call `body(position)` for vectors that cover a shape.

        If the positions are independent, `work` is the instructions for each vector of them. The
        positions in an `interior` get code of their own, from which their bounds remove masks.
        """
        self.rows(shape, lambda position, sweep: sweep(body), cost, axis, wide, work, interior)

    def rows(
        self,
        shape: Shape,
        row: Callable[[Position, Sweep], object],
        cost: int = 1,
        axis: int | None = None,
        wide: int = 1,
        work: float = 0,
        interior: Mapping[int, range] | None = None,
    ) -> None:
        """Call `row(position, sweep)` for each row along the vector axis. -1 is no such axis."""
        axis, lanes = vector_axis(shape) if axis is None else axis, self.target.lanes
        widths, unroll = sorted({wide * lanes, lanes}, reverse=True), 4 if cost <= 12 else 1
        counts = [n // widths[0] if a == axis else n for a, n in enumerate(shape)]
        f, split, outer = self.f, self._split_axis(counts), dict(interior or {})
        inner = outer.pop(axis, None)

        def write(divided: Times) -> None:
            times: Times = functools.partial(self.f.times, unroll=unroll)
            times = divided if axis == split and divided != self.f.times else times

            def sweep(p: Position, inner: range | None = None) -> None:
                if axis < 0:
                    row(p, lambda body: body(p))
                else:
                    row(
                        p,
                        functools.partial(
                            self.along, shape[axis], axis, widths, times, p, interior=inner
                        ),
                    )

            def inside(p: Position) -> None:
                for a, stretch in outer.items():
                    p = replaced(p, a, f.within(p[a], stretch[0], stretch[-1]))
                sweep(p, inner)

            def start(p: Position) -> None:
                gaps = ((f.add(p[a], index(-x.start)), index(len(x))) for a, x in outer.items())
                test = functools.reduce(f.both, (f.compare("icmp ult", *x) for x in gaps), None)
                f.branch(test, lambda: inside(p), lambda: sweep(p))

            is_short = axis >= 0 and shape[axis] < LONG_ROW  # So are all the other axes.
            copies = is_short * _UNROLLED // (cost + 1)
            if axis >= 0 and vectors(shape, lanes) <= unroll:  # Its tiles can stay in registers.
                copies = max(copies, unroll)
            self._others(shape, [axis], start, split, divided, copies)

        if axis < 0 or math.prod(shape):
            self.shared(work * math.prod(shape) / lanes, counts[split] if shape else 1, write)

    def _split_axis(self, counts: Sequence[int]) -> int:
        """The outermost axis that a team divides about evenly, or else the longest."""
        size = self.f.module.team
        even = (a for a, n in enumerate(counts) if n >= 4 * size or (n and n % size == 0))
        return next(even, max(range(len(counts)), key=counts.__getitem__, default=0))

    def _others(
        self,
        shape: Sequence[int],
        inner: Sequence[int],
        body: Body,
        split: int,
        divided: Times,
        copies: int = 1,
    ) -> None:
        """Loop over all axes but the `inner` ones, along which the position is 0.

        The last loops are written out while they make at most so many `copies` of the body.
        """

        def loop(axes: Sequence[int], position: Position) -> None:
            if not axes:
                body(position)
                return
            unroll = copies // max(math.prod(shape[a] for a in axes[1:]), 1)
            times: Times = functools.partial(self.f.times, unroll=max(unroll, 1))
            times = divided if axes[0] == split and divided != self.f.times else times
            times(shape[axes[0]], lambda i: loop(axes[1:], replaced(position, axes[0], i)))

        with self.f.scope():
            loop([a for a in range(len(shape)) if a not in inner], [index(0)] * len(shape))

    def fill(self, tile: Tile, x: Value, defining: bool = False) -> None:
        """Write `x` to a tile. If `defining`, it is being computed for the first time."""
        if defining and (crossed := crossed_axis(x)) is not None:
            return self._transpose(tile, x, crossed)
        evaluate = self.evaluator.compute if defining else self.evaluator.value
        cost = self.plan.cost.get(x, 1) if defining else self.plan.fused_cost(x)
        shape = self.as_one_row(x.shape, [x], [tile])
        self.nest(
            shape,
            lambda p: tile.at(self.f, p).store(evaluate(x, p)),
            cost,
            None,
            self.plan.widening([x]),
            cost + 2,
            self.interiors.of([x] if defining or x not in self.plan.stored else [], shape),
        )

    def as_one_row(
        self, shape: Shape, values: Sequence[Value], targets: Sequence[Tile | Place]
    ) -> Shape:
        """The shape for a nest that evaluates some values and writes some targets.

        If its rows leave vectors part empty, and all that it touches is contiguous, the position
        along the last axis can run on through all the rows.
        """
        evaluator, strides = self.evaluator, row_major(shape)
        if (
            len(shape) < 2
            or shape[-1] % self.target.lanes == 0
            or shape[-1] in (1, math.prod(shape))
        ):
            return shape

        def is_contiguous(tile: Tile, access: Access) -> bool:
            found = tile.window_strides(access)
            return all(n == 1 or a == b for n, a, b in zip(shape, found, strides, strict=True))

        def is_run(target: Tile | Place) -> bool:
            if isinstance(target, Tile):
                return target.strides == strides
            access, sizes = target.access, target.buffer.shape
            moving = [pair for pair in zip(access.dims, sizes, strict=True) if any(pair[0].strides)]
            return (
                access.shape == shape
                and all(x.size == 1 for x in target.operands)
                and all(dim.inside(shape, size) and not dim.wraps for dim, size in moving)
                and is_contiguous(evaluator.buffers[target.buffer], access)
            )

        @functools.cache
        def is_computed(x: Value) -> bool:
            return x.size == 1 or (
                x not in evaluator.homes
                and bool(x.affine)
                and x.op is not None
                and all(map(is_computed, x.op.operands))
            )

        @functools.cache
        def runs_on(x: Value) -> bool:
            op, home = x.op, evaluator.homes.get(x)
            if x.size == 1 or x.shape != shape:
                return x.size == 1
            if isinstance(home, Tile):
                return is_run(home)
            if x.affine and is_computed(x):
                step = x.affine.stride(len(shape) - 1)
                return all(
                    n == 1 or x.affine.stride(a) == step * strides[a] for a, n in enumerate(shape)
                )
            if isinstance(op, LoadOp):
                return op.other.size == 1 and is_run(op.place)
            if isinstance(op, ViewOp):
                source = evaluator.homes.get(op.x)
                return (
                    is_contiguous(source, op.access) if isinstance(source, Tile) else op.x.size == 1
                )
            return isinstance(op, MapOp) and all(map(runs_on, op.args))

        if all(map(is_run, targets)) and all(map(runs_on, values)):
            return (1,) * (len(shape) - 1) + (math.prod(shape),)
        return shape

    def _transpose(self, tile: Tile, x: Value, crossed: int) -> None:
        """Read square blocks along `crossed`, and turn them in registers."""
        f, own = self.f, vector_axis(x.shape)
        n = min(self.target.lanes, 2 ** (min(x.shape[own], x.shape[crossed]).bit_length() - 1))
        interleave = [k // 2 + k % 2 * n for k in range(2 * n)]
        halves, compute = (interleave[:n], interleave[n:]), self.evaluator.compute

        def square(position: Position) -> None:
            def line(fixed: int, k: int, moving: int) -> Position:
                shifted = replaced(position, fixed, f.add(position[fixed], index(k)))
                return replaced(shifted, moving, position[moving].stepping(1))

            with f.width(n):
                rows = [f.vector(compute(x, line(own, k, crossed))) for k in range(n)]
                for _ in range(n.bit_length() - 1):
                    pairs = zip(rows[: n // 2], rows[n // 2 :], strict=True)
                    rows = [f.shuffle(a, half, b) for a, b in pairs for half in halves]
                for k, row in enumerate(rows):
                    tile.at(f, line(crossed, k, own)).store(row)

        def blocks(axis: int, times: Times, body: Body, position: Position) -> None:
            """The last block along an axis overlaps the one before it."""

            def block(i: Reg) -> None:
                start = f.intrinsic("smin", f.scale(i, n), index(x.shape[axis] - n))
                body(replaced(position, axis, start))

            times(-(-x.shape[axis] // n), block)

        def write(divided: Times) -> None:
            strip = functools.partial(blocks, crossed, f.times, square)
            strips = functools.partial(blocks, own, divided, strip)
            self._others(x.shape, [own, crossed], strips, own, divided)

        is_even = x.shape[own] % n == 0  # Else two threads might write the same cells.
        self.shared(is_even * 6 * x.size / self.target.lanes, x.shape[own] // n, write)

    def reduce(self, op: ReduceOp, write: Callable[[Position, Reg], object]) -> None:
        f, (x,), axes, lanes = self.f, op.args, op.axes, self.target.lanes
        axis, cost = vector_axis(x.shape), self.plan.fused_cost(x)
        kept = [a for a in range(len(x.shape)) if a not in axes]
        identity = literal(identity_of(op.fn, x.dtype), x.dtype)
        wide = 4 if cost <= _CHEAP_TERM else 2
        run = _SUM_RUN if op.fn == "add" and x.dtype.kind == "f" else None

        def combine(a: Reg, b: Reg) -> Reg:
            return arithmetic.apply(f, op.fn, [a, b], x.dtype, x.dtype)

        def whole(position: Position) -> Position:
            given = dict(zip(kept, position, strict=True))
            return [given.get(a, index(0)) for a in range(len(x.shape))]

        factors = x.args_of("mul") if run and x not in self.evaluator.homes else ()

        def add(totals: dict[int, Variable], position: Position) -> None:
            total, value = totals[f.lanes], self.evaluator.value
            if factors:
                total.set(
                    f.intrinsic("fmuladd", *(value(y, position) for y in factors), total.get())
                )
            else:
                total.set(combine(total.get(), value(x, position)))

        def across(position: Position) -> None:
            """The lanes are results. Few of them have several totals each, to hide the latency."""
            *outer, last = axes
            # Each term waits for the last, so even a cheap one takes a few instructions' time.
            if x.size * max(cost, 3) <= _UNROLLED * op.result.size:
                totals = {f.lanes: f.variable(f.vector(identity))}
                for cell in itertools.product(*(range(x.shape[a]) for a in axes)):
                    at = dict(zip(axes, map(index, cell), strict=True))
                    add(totals, [at.get(a, p) for a, p in enumerate(whole(position))])
                write(position, totals[f.lanes].get())
                return
            is_narrow = f.lanes <= lanes and x.shape[last] >= _LONG_CHAIN
            count = wide if is_narrow else 1
            totals = [f.variable(f.vector(identity)) for _ in range(count)]
            in_runs, (turns, rest) = Totals(f, totals, run), divmod(x.shape[last], count)

            def terms(position: Position, i: Reg, used: int = count) -> None:
                for k, total in enumerate(totals[:used]):
                    add(
                        {f.lanes: total},
                        replaced(position, last, f.add(f.scale(i, count), index(k))),
                    )

            def row(position: Position) -> None:
                in_runs.times(turns, functools.partial(terms, position))
                terms(position, index(turns), rest)

            self.loops(x.shape, outer, whole(position), row, in_runs, turns)
            write(position, functools.reduce(combine, (total.get() for total in totals)))

        def partial_totals(position: Position, width: int) -> Reg:
            """Those of one result, in a vector of at most some width."""
            widths = [wide * lanes, lanes]
            spans = pieces(x.shape[axis], widths)
            totals = {width: self._total(identity, width) for _, _, width in spans}
            in_runs, terms = Totals(f, totals.values(), run), max(count for _, count, _ in spans)
            body, others = functools.partial(add, totals), [a for a in axes if a != axis]
            row = functools.partial(self.along, x.shape[axis], axis, widths, in_runs.times)
            self.loops(x.shape, others, whole(position), lambda p: row(p, body), in_runs, terms)
            return self._fold(list(totals.values()), combine, identity, width)

        def within(position: Position) -> None:
            """The lanes are partial totals. Those of a vector of results are folded together."""
            count, width = f.lanes, min(lanes, 2 ** (x.shape[axis] - 1).bit_length())
            if count == 1:
                write(position, partial_totals(position, 1))
                return
            slot = f.stack(f"[{count * width * x.dtype.itemsize} x i8]")

            def one(k: Reg) -> None:
                with f.width(1):
                    found = partial_totals(
                        [f.add(p.stepping(0), f.scale(k, p.step)) for p in position], width
                    )
                with f.width(width):
                    Cells(f, slot, x.dtype, f.scale(k, width).stepping(1)).store(found)

            f.times(count, one)
            with f.width(count * width):
                found = Cells(f, slot, x.dtype, index(0).stepping(1)).load()
            while found.width > count:
                found = combine(*(f.shuffle(found, range(k, found.width, 2)) for k in range(2)))
            write(position, found)

        shape, work = op.result.shape, (cost + 1) * x.size / op.result.size
        if axis in axes:
            is_batched = max(shape, default=0) >= 4 and x.shape[axis] <= _SHORT_ROW
            self.nest(shape, within, cost=99, axis=None if is_batched else -1, work=work)
        else:
            self.nest(shape, across, cost=99, axis=kept.index(axis), wide=wide, work=work)

    def _total(self, start: Reg, width: int) -> Variable:
        with self.f.width(width):
            return self.f.variable(self.f.vector(start))

    def _fold(
        self,
        totals: Sequence[Variable],
        combine: Callable[[Reg, Reg], Reg],
        identity: Reg,
        width: int,
    ) -> Reg:
        """Combine some vectors, the widest first, to one of a width that is a power of two."""
        f = self.f

        def resized(x: Reg, width: int) -> Reg:
            """A vector of one lane is no scalar to LLVM, so that comes out as a scalar."""
            own = x.width or 1
            if (padded := max(2 ** (own - 1).bit_length(), width)) > own:
                x = x if x.width else f.pick([x, identity], range(2))
                filler = f.align(identity, x)[0]
                x = f.shuffle(x, [min(k, x.width) for k in range(padded)], filler)
            while x.width > width:
                half = x.width // 2
                x = combine(f.pick([x], range(half)), f.pick([x], range(half, x.width)))
            return x

        result, *rest = (total.get() for total in totals)
        for x in rest:
            common = max(2 ** (max(x.width, 1) - 1).bit_length(), width)
            result = combine(resized(result, common), resized(x, common))
        return resized(result, width)

    def dot(self, op: DotOp, tile: Tile, scratch: Callable[[Type], Tile]) -> None:
        """Hold a block of the result in registers while the sum runs.

        Each block reads a panel of columns of the right factor. If that is read where it lies, and
        its rows would crowd into a few sets of the cache, each panel is first copied to `scratch`.
        """
        f, (a, b), dtype = self.f, op.args, op.result.dtype
        (*batch, m, k), n = a.shape, b.shape[-1]
        lanes = max(self.target.register_bytes // max(dtype.itemsize, 4), 2)
        vectors = 4 if self.target.registers >= 32 else 2
        is_in_place = isinstance(b.op, LoadOp) and b not in self.plan.stored
        packs = is_in_place and is_crowded(b.shape, b.dtype.itemsize) and m >= _PACKED_ROWS
        packed = (
            scratch(Type((k, vectors * lanes), b.dtype)) if packs and f.module.team == 1 else None
        )

        def pack(into: Tile, outer: Position, column: Reg, width: int, i: Reg) -> None:
            for start in range(0, width, lanes):
                with f.width(w := min(lanes, width - start)):
                    at, own = (
                        x.stepping(int(w > 1)) for x in (f.add(column, index(start)), index(start))
                    )
                    into.at(f, [i, own]).store(self.evaluator.value(b, [*outer, i, at]))

        def block(outer: Position, column: Reg, width: int, row: Reg, rows: int) -> None:
            spans = [(start, min(lanes, width - start)) for start in range(0, width, lanes)]
            columns = [(f.add(column, index(start)).stepping(int(w > 1)), w) for start, w in spans]
            lines, zero = [f.add(row, index(r)) for r in range(rows)], literal(0, dtype)
            totals = {(r, c, w): self._total(zero, w) for r in lines for c, w in columns}

            starts = {
                c: index(start).stepping(int(w > 1))
                for (c, _), (start, w) in zip(columns, spans, strict=True)
            }

            def step(i: Reg) -> None:
                right: dict[Reg, Reg] = {}
                for (r, c, w), total in totals.items():
                    with f.width(w):
                        if packed and c not in right:
                            right[c] = packed.at(f, [i, starts[c]]).load()
                        y = right[c] if packed else self.evaluator.value(b, [*outer, i, c])
                        x = self.evaluator.value(a, [*outer, r, i])
                        if dtype.kind == "f":
                            total.set(f.intrinsic("fmuladd", x, y, total.get()))
                        else:
                            total.set(f.add(f.binary("mul", x, y), total.get()))

            Totals(f, totals.values(), _DOT_RUN if dtype.kind == "f" else None).times(k, step)
            for (r, c, w), total in totals.items():
                with f.width(w):
                    tile.at(f, [*outer, r, c]).store(total.get())

        def panel(outer: Position, times: Times, column: Reg, width: int) -> None:
            if packed:
                f.times(k, functools.partial(pack, packed, outer, column, width))
            used = -(-width // lanes)
            most = min((self.target.registers - used - 2) // used, 8)
            # Tall blocks read `b` least. Among few rows, a thin last block would cost more.
            even = (r for r in range(most, most * 2 // 3 - 1, -1) if m % r == 0)
            rows = next(even, most) if m < 10 * most else most
            self.steps(m, [rows], functools.partial(block, outer, column, width), times)

        counts = [*batch, m // 8, n // (vectors * lanes)]
        split = self._split_axis(counts)

        def write(divided: Times) -> None:
            down, across = (divided if split == len(batch) + a else f.times for a in range(2))

            def matrix(outer: Position) -> None:
                self.steps(n, [vectors * lanes], functools.partial(panel, outer, down), across)

            self._others(batch, [], matrix, split, divided)

        self.shared(op.result.size * k / lanes, counts[split], write)


def replaced(items: Sequence[_T], axis: int | None, new: _T) -> list[_T]:
    return [new if a == axis else x for a, x in enumerate(items)]
