"""Loop nests over the vectors of a shape, and those that fill a tile or transpose one."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from jaxext._compiler.analysis.work import LONG_ROW, SHORT_ROW, vector_axis, vectors
from jaxext._compiler.backends.cpu.codegen import squares, team
from jaxext._compiler.backends.cpu.codegen.asm import Reg, index
from jaxext._compiler.backends.cpu.codegen.cells import Cells, Tile
from jaxext._compiler.backends.cpu.codegen.edges import Interiors
from jaxext._compiler.backends.cpu.codegen.evaluator import Evaluator, Position
from jaxext._compiler.backends.cpu.codegen.tile_plan import TilePlan, crossed_axis
from jaxext._compiler.backends.cpu.codegen.totals import Totals
from jaxext._compiler.costs import rates
from jaxext._compiler.ir.nodes import LoadOp, MapOp, Place, Value, ViewOp
from jaxext._compiler.ir.types import Shape, row_major
from jaxext.primitives._access import Access

_T = TypeVar("_T")
#: Writes the code for one position.
Body = Callable[[Position], object]
#: Calls its argument for each vector of one row.
Sweep = Callable[[Body], object]
#: Writes a loop of fixed length, as `Function.times` does.
Times = Callable[[int, Callable[[Reg], object]], object]

#: Short loops are written out while that makes at most so many instructions.
UNROLLED = 32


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
        unroll = max(unroll, 2) if self.is_pair(shape) else unroll
        counts = [n // widths[0] if a == axis else n for a, n in enumerate(shape)]
        f, split, outer = self.f, self.split_axis(counts), dict(interior or {})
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
            copies = is_short * UNROLLED // (cost + 1)
            if axis >= 0 and vectors(shape, lanes) <= unroll:  # Its tiles can stay in registers.
                copies = max(copies, unroll)
            self.others(shape, [axis], start, split, divided, copies)

        if axis < 0 or math.prod(shape):
            self.shared(work * math.prod(shape) / lanes, counts[split] if shape else 1, write)

    def is_pair(self, shape: Sequence[int]) -> bool:
        """Whether a tile is two vectors, whose code is written out in place of a loop.

        Its values then stay in registers, and a step need not wait for the stores of the last.
        """
        return self.plan.is_short and all(shape) and vectors(shape, self.target.lanes) == 2

    def split_axis(self, counts: Sequence[int]) -> int:
        """The outermost axis that a team divides about evenly, or else the longest."""
        size = self.f.module.team
        even = (a for a, n in enumerate(counts) if n >= 4 * size or (n and n % size == 0))
        return next(even, max(range(len(counts)), key=counts.__getitem__, default=0))

    def others(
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
            if tile.strides[vector_axis(x.shape)] == 1:
                return self._transpose(tile, x, crossed)
        evaluate = self.evaluator.compute if defining else self.evaluator.value
        cost = self.plan.cost.get(x, 1) if defining else self.plan.fused_cost(x)
        shape = self.as_one_row(x.shape, [x], [tile])
        if x.size > 1 and 1 < (row := tile.strides[vector_axis(shape)]) == shape[-1] <= SHORT_ROW:

            def whole_rows(p: Position) -> None:
                cells = [evaluate(x, [*p[:-1], index(k)]) for k in range(row)]
                tile.at(self.f, p).write_rows(cells, tile.strides[-1], Cells.store)

            axis, work = vector_axis(shape), row * (cost + 2)
            return self.nest((*shape[:-1], 1), whole_rows, row * cost, axis, work=work)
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
        source = self.evaluator.in_cache(x)

        def square(position: Position) -> None:
            if source and source.strides[crossed] == 1:
                start, pitch = source.at(f, position), source.strides[own]
            else:
                rows = Tile(f.stack(f"[{n * n * x.dtype.itemsize} x i8]"), x.dtype, (n, 1))

                def row(k: Reg) -> None:
                    at = replaced(position, own, f.add(position[own], k))
                    with f.width(n):
                        y = self.evaluator.compute(
                            x, replaced(at, crossed, at[crossed].stepping(1))
                        )
                        rows.at(f, [k, index(0).stepping(1)]).store(y)

                f.times(n, row)
                start, pitch = rows.at(f, ()), n
            squares.turn(f, start, tile.at(f, position), [pitch, tile.strides[crossed]], n)

        def blocks(axis: int, times: Times, body: Body, position: Position) -> None:
            """The last block along an axis overlaps the one before it."""

            def block(i: Reg) -> None:
                start = f.intrinsic("smin", f.scale(i, n), index(x.shape[axis] - n))
                body(replaced(position, axis, start))

            times(-(-x.shape[axis] // n), block)

        def write(divided: Times) -> None:
            strip = functools.partial(blocks, crossed, f.times, square)
            strips = functools.partial(blocks, own, divided, strip)
            self.others(x.shape, [own, crossed], strips, own, divided)

        is_even = x.shape[own] % n == 0  # Else two threads might write the same cells.
        self.shared(is_even * 6 * x.size / self.target.lanes, x.shape[own] // n, write)


def replaced(items: Sequence[_T], axis: int | None, new: _T) -> list[_T]:
    return [new if a == axis else x for a, x in enumerate(items)]
