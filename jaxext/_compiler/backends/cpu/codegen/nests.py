"""The loop nests that fill a tile, reduce one, transpose one and multiply two."""

import functools
import math
from collections.abc import Callable, Sequence

from jaxext._compiler.analysis.work import vector_axis
from jaxext._compiler.backends.cpu.codegen import arithmetic
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, Variable, index, literal
from jaxext._compiler.backends.cpu.codegen.cells import Tile
from jaxext._compiler.backends.cpu.codegen.evaluator import Evaluator, Position
from jaxext._compiler.backends.cpu.codegen.tile_plan import TilePlan, crossed_axis
from jaxext._compiler.backends.cpu.codegen.totals import Totals
from jaxext._compiler.ir.nodes import DotOp, ReduceOp, Value
from jaxext._compiler.machine import Machine
from jaxext.primitives.functional import identity_of

#: Calls its argument for each vector of one row.
Sweep = Callable[[Callable[[Position], object]], object]
#: Writes a loop of fixed length, as `Function.times` does.
Times = Callable[[int, Callable[[Reg], object]], object]

#: The terms in a run of a sum. A product has many totals to put aside, so its runs are longer.
_SUM_RUN, _DOT_RUN = 64, 1024


def pieces(length: int, widths: Sequence[int]) -> list[tuple[int, int, int]]:
    """Cover a length with `(start, count, width)`, using each width in turn and then the rest."""
    found, start = [], 0
    for width in widths:
        if count := (length - start) // width:
            found.append((start, count, width))
            start += count * width
    return [*found, (start, 1, length - start)] if start < length else found


class Nests:
    def __init__(self, f: Function, evaluator: Evaluator, plan: TilePlan, target: Machine) -> None:
        self.f, self.evaluator, self.plan, self.target = f, evaluator, plan, target

    def steps(
        self,
        length: int,
        widths: Sequence[int],
        body: Callable[[Reg, int], object],
        times: Times | None = None,
    ) -> None:
        """Call `body(start, width)` for pieces that cover a length."""
        f = self.f
        for start, count, width in pieces(length, widths):
            at = lambda i, start=start, width=width: body(
                f.add(f.scale(i, width), index(start)), width
            )
            (times or f.times)(count, at)

    def loops(
        self,
        shape: Sequence[int],
        axes: Sequence[int],
        position: Position,
        body: Callable[[Position], object],
        totals: Totals | None = None,
        terms: int = 1,
    ) -> None:
        """Call `body(position)` for each position along some axes, in order.

        It may add so many `terms` to each of `totals`.
        """
        if not axes:
            body(position)
            return
        inner = lambda i: self.loops(
            shape, axes[1:], _set(position, axes[0], i), body, totals, terms
        )
        if totals:
            totals.times(shape[axes[0]], inner, terms * math.prod(shape[a] for a in axes[1:]))
        else:
            self.f.times(shape[axes[0]], inner)

    def along(
        self,
        length: int,
        axis: int,
        position: Position,
        widths: Sequence[int],
        body: Callable[[Position], object],
        times: Times,
    ) -> None:
        """Call `body(position)` for each vector along one axis."""

        def vector(start: Reg, width: int) -> None:
            with self.f.width(width):
                body(_set(position, axis, start.stepping(int(width > 1))))

        self.steps(length, widths, vector, times)

    def nest(
        self,
        shape: Sequence[int],
        body: Callable[[Position], object],
        cost: int = 1,
        axis: int | None = None,
        wide: int = 1,
    ) -> None:
        """Call `body(position)` for vectors that cover a shape."""
        self.rows(shape, lambda position, sweep: sweep(body), cost, axis, wide)

    def rows(
        self,
        shape: Sequence[int],
        row: Callable[[Position, Sweep], object],
        cost: int = 1,
        axis: int | None = None,
        wide: int = 1,
    ) -> None:
        """Call `row(position, sweep)` for each row along the vector axis."""
        axis, lanes = vector_axis(shape) if axis is None else axis, self.target.lanes
        outer, origin = [a for a in range(len(shape)) if a != axis], [index(0)] * len(shape)
        widths, unroll = sorted({wide * lanes, lanes}, reverse=True), 4 if cost <= 12 else 1
        times = functools.partial(self.f.times, unroll=unroll)

        def start(p: Position) -> None:
            along = lambda body: self.along(shape[axis], axis, p, widths, body, times)
            row(p, along if axis >= 0 else lambda body: body(p))

        if axis < 0 or math.prod(shape):
            with self.f.scope():
                self.loops(shape, outer, origin, start)

    def fill(self, tile: Tile, x: Value, defining: bool = False) -> None:
        """Write `x` to a tile. If `defining`, it is being computed for the first time."""
        f, evaluate = self.f, self.evaluator.compute if defining else self.evaluator.value
        copy = lambda position: tile.at(f, position).store(evaluate(x, position))
        if defining and (crossed := crossed_axis(x)) is not None:
            self._transpose(tile, x, crossed)
        else:
            self.nest(
                x.shape, copy, self.plan.cost.get(x, 1) if defining else self.plan.fused_cost(x)
            )

    def _transpose(self, tile: Tile, x: Value, crossed: int) -> None:
        """Read square blocks along `crossed`, and turn them in registers."""
        f, own = self.f, vector_axis(x.shape)
        n = min(self.target.lanes, 2 ** (min(x.shape[own], x.shape[crossed]).bit_length() - 1))
        interleave = [k // 2 + k % 2 * n for k in range(2 * n)]

        def square(position: Position) -> None:
            def line(fixed: int, k: int, moving: int) -> Position:
                shifted = _set(position, fixed, f.add(position[fixed], index(k)))
                return _set(shifted, moving, position[moving].stepping(1))

            with f.width(n):
                rows = [
                    f.vector(self.evaluator.compute(x, line(own, k, crossed))) for k in range(n)
                ]
                for _ in range(n.bit_length() - 1):
                    halves = interleave[:n], interleave[n:]
                    rows = [
                        f.shuffle(a, half, b)
                        for a, b in zip(rows[: n // 2], rows[n // 2 :], strict=True)
                        for half in halves
                    ]
                for k, row in enumerate(rows):
                    tile.at(f, line(crossed, k, own)).store(row)

        def blocks(axes: Sequence[int], position: Position) -> None:
            """The last block along an axis overlaps the one before it."""
            if not axes:
                square(position)
                return
            last = index(x.shape[axes[0]] - n)
            inner = lambda i: blocks(
                axes[1:], _set(position, axes[0], f.intrinsic("smin", f.scale(i, n), last))
            )
            f.times(-(-x.shape[axes[0]] // n), inner)

        others = [a for a in range(len(x.shape)) if a not in (own, crossed)]
        with f.scope():
            self.loops(
                x.shape, others, [index(0)] * len(x.shape), lambda p: blocks([own, crossed], p)
            )

    def reduce(self, op: ReduceOp, write: Callable[[Position, Reg], object]) -> None:
        f, (x,), axes, lanes = self.f, op.args, op.axes, self.target.lanes
        axis, cost = vector_axis(x.shape), self.plan.fused_cost(x)
        kept = [a for a in range(len(x.shape)) if a not in axes]
        identity = literal(identity_of(op.fn, x.dtype), x.dtype)
        wide = 4 if cost <= 12 else 2 if cost <= 40 else 1
        run = _SUM_RUN if op.fn == "add" and x.dtype.kind == "f" else None

        def combine(a: Reg, b: Reg) -> Reg:
            return arithmetic.apply(f, op.fn, [a, b], x.dtype, x.dtype)

        def whole(position: Position) -> Position:
            given = dict(zip(kept, position, strict=True))
            return [given.get(a, index(0)) for a in range(len(x.shape))]

        def across(position: Position) -> None:
            """The lanes are results, each with its own total."""
            total = f.variable(f.vector(identity))
            add = lambda p: total.set(combine(total.get(), self.evaluator.value(x, p)))
            self.loops(x.shape, axes, whole(position), add, Totals(f, [total], run))
            write(position, total.get())

        def within(position: Position) -> None:
            """The lanes are partial totals of one result."""
            widths, totals = [wide * lanes, lanes], {}
            spans = pieces(x.shape[axis], widths)
            for _, _, width in spans:
                with f.width(width):
                    totals[width] = f.variable(f.vector(identity))
            add = lambda p: totals[f.lanes].set(
                combine(totals[f.lanes].get(), self.evaluator.value(x, p))
            )
            in_runs, terms = Totals(f, totals.values(), run), max(count for _, count, _ in spans)
            row = lambda p: self.along(x.shape[axis], axis, p, widths, add, in_runs.times)
            others = [a for a in axes if a != axis]
            self.loops(x.shape, others, whole(position), row, in_runs, terms)
            write(position, self._fold(list(totals.values()), combine, identity))

        shape = op.result.shape
        if axis in axes:
            self.nest(shape, within, axis=-1)
        else:
            self.nest(shape, across, cost=99, axis=kept.index(axis), wide=wide)

    def _fold(
        self, totals: Sequence[Variable], combine: Callable[[Reg, Reg], Reg], identity: Reg
    ) -> Reg:
        """Combine all the lanes of some vectors, the widest first."""
        f = self.f

        def halve(x: Reg, width: int) -> Reg:
            """A vector of one lane is no scalar to LLVM, so that comes out as a scalar."""
            while x.width > width:
                half = x.width // 2
                parts = f.shuffle(x, range(half)), f.shuffle(x, range(half, x.width))
                x = combine(*(_first(f, part) if half == 1 else part for part in parts))
            return x

        result = None
        for total in totals:
            x = total.get()
            if x.width:
                width = 2 ** (x.width - 1).bit_length()
                x = f.shuffle(x, [min(k, x.width) for k in range(width)], f.align(identity, x)[0])
            if result:
                result = halve(result, x.width or 1)
            result = combine(result if x.width else _first(f, result), x) if result else x
        assert result
        return _first(f, halve(result, 1))

    def dot(self, op: DotOp, tile: Tile) -> None:
        """Hold a block of the result in registers while the sum runs."""
        f, (a, b), dtype = self.f, op.args, op.result.dtype
        (*batch, m, k), n = a.shape, b.shape[-1]
        lanes = max(self.target.register_bytes // max(dtype.itemsize, 4), 2)
        vectors = 4 if self.target.registers >= 32 else 2

        def block(outer: Position, row: Reg, rows: int, column: Reg, width: int) -> None:
            spans = [
                (start + i * w, w)
                for start, count, w in pieces(width, [lanes])
                for i in range(count)
            ]
            columns = [f.add(column, index(start)).stepping(int(w > 1)) for start, w in spans]
            lines = [f.add(row, index(r)) for r in range(rows)]
            totals = {}
            for r in range(rows):
                for c, (_, w) in enumerate(spans):
                    with f.width(w):
                        totals[r, c] = f.variable(f.vector(literal(0, dtype)))

            def step(i: Reg) -> None:
                for (r, c), total in totals.items():
                    with f.width(spans[c][1]):
                        y = self.evaluator.value(b, [*outer, i, columns[c]])
                        x = self.evaluator.value(a, [*outer, lines[r], i])
                        if dtype.kind == "f":
                            total.set(f.intrinsic("fmuladd", x, y, total.get()))
                        else:
                            total.set(f.add(f.binary("mul", x, y), total.get()))

            Totals(f, totals.values(), _DOT_RUN if dtype.kind == "f" else None).times(k, step)
            for (r, c), total in totals.items():
                with f.width(spans[c][1]):
                    tile.at(f, [*outer, lines[r], columns[c]]).store(total.get())

        def panel(outer: Position, column: Reg, width: int) -> None:
            used = -(-width // lanes)
            most = min((self.target.registers - used - 2) // used, 8)
            # Tall blocks read `b` least. Among few rows, a thin last block would cost more.
            even = (r for r in range(most, most * 2 // 3 - 1, -1) if m % r == 0)
            rows = next(even, most) if m < 10 * most else most
            self.steps(m, [rows], lambda row, count: block(outer, row, count, column, width))

        def matrix(outer: Position) -> None:
            self.steps(n, [vectors * lanes], lambda column, width: panel(outer, column, width))

        with f.scope():
            self.loops(batch, range(len(batch)), [index(0)] * len(batch), matrix)


def _set(position: Position, axis: int, coordinate: Reg) -> Position:
    return [coordinate if a == axis else p for a, p in enumerate(position)]


def _first(f: Function, x: Reg) -> Reg:
    return f.pure(f"extractelement {x}, i32 0", x.scalar) if x.width else x
