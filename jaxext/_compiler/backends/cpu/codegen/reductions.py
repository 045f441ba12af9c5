"""The loop nest that reduces a tile."""

import functools
import itertools
from collections.abc import Callable, Sequence

from jaxext._compiler.analysis.work import turns_rows, vector_axis, vector_stride, vectors
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, Variable, index
from jaxext._compiler.backends.cpu.codegen.cells import Cells
from jaxext._compiler.backends.cpu.codegen.combining import Combiner, first_hit, searched_mask
from jaxext._compiler.backends.cpu.codegen.evaluator import Position
from jaxext._compiler.backends.cpu.codegen.nests import UNROLLED, Nests, pieces, replaced
from jaxext._compiler.backends.cpu.codegen.totals import Totals, in_pairs, vector_total
from jaxext._compiler.ir.nodes import LoadOp, MapOp, ReduceOp, Value, ViewOp

#: The terms in a run of a sum.
_SUM_RUN = 64
#: A longer row takes so long to add up that folding its lanes does not show. A longer chain of
#: additions leaves the processor waiting.
_SHORT_ROW, _LONG_CHAIN = 512, 16
#: A reduction keeps four vectors of totals if a term costs at most so much, and otherwise two.
_CHEAP_TERM = 12
#: The instructions that folding the lanes of one row takes.
_FOLDING = 4
#: The lanes of the shortest vector.
_KEPT_LANES = 4
#: A reduction of so many terms to one is done in slabs along an axis, of about so many.
_SHARED_TERMS, _LEAST_SLABS, _MOST_SLABS = 2**16, 8, 64


def reduce(nests: Nests, op: ReduceOp, put: Callable[[Position, Reg], object]) -> None:
    f, (x,), axes, lanes = nests.f, op.args, op.axes, nests.target.lanes
    axis, cost = vector_axis(x.shape), nests.plan.fused_cost(x)
    kept = [a for a in range(len(x.shape)) if a not in axes]
    combine = Combiner(f, op)
    identity, dtype = combine.identity, combine.dtype
    origin = [index(0)] * len(x.shape)
    wide = 4 if cost <= _CHEAP_TERM else 2
    run = _SUM_RUN if op.fn == "add" and x.dtype.kind == "f" else None

    def term(position: Position) -> Reg:
        return combine.enter(nests.evaluator.value(x, position))

    def write(position: Position, total: Reg) -> None:
        put(position, combine.leave(total))

    def whole(position: Position) -> Position:
        given = dict(zip(kept, position, strict=True))
        return [given.get(a, index(0)) for a in range(len(x.shape))]

    factors = x.args_of("mul") if run and x not in nests.evaluator.homes else ()

    def add(totals: dict[int, Variable], position: Position) -> None:
        total, value = totals[f.lanes], nests.evaluator.value
        if factors:
            total.set(f.intrinsic("fmuladd", *(value(y, position) for y in factors), total.get()))
        else:
            total.set(combine(total.get(), term(position)))

    def across(position: Position) -> None:
        """The lanes are results. Few of them have several totals each, to hide the latency."""
        *outer, last = axes
        # Each term waits for the last, so even a cheap one takes a few instructions' time.
        if x.size * max(cost, 3) <= UNROLLED * op.result.size:
            cells = itertools.product(*(map(index, range(x.shape[a])) for a in axes))
            places = (dict(zip(axes, cell, strict=True)) for cell in cells)
            every = [[at.get(a, p) for a, p in enumerate(whole(position))] for at in places]
            if run:
                total = f.variable(f.vector(identity))
                for at in every:
                    add({f.lanes: total}, at)
                write(position, total.get())
            else:
                write(position, in_pairs(combine, list(map(term, every))))
            return
        is_narrow = f.lanes <= lanes and x.shape[last] >= (_LONG_CHAIN if run else 2 * wide)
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

        nests.loops(x.shape, outer, whole(position), row, in_runs, turns)
        write(position, functools.reduce(combine, (total.get() for total in totals)))

    def partial_totals(start: Position, width: int, shape: Sequence[int] = x.shape) -> Reg:
        """Those of a box of some shape, in a vector of at most some width."""
        widths = [wide * lanes, lanes]
        spans = pieces(shape[axis], widths)
        totals = {width: vector_total(f, identity, width) for _, _, width in spans}
        in_runs, terms = Totals(f, totals.values(), run), max(count for _, count, _ in spans)

        def body(position: Position) -> None:
            add(totals, list(map(f.add, start, position)))

        times = functools.partial(f.times, unroll=2) if nests.is_pair(shape) else in_runs.times
        row = functools.partial(nests.along, shape[axis], axis, widths, times)
        others = [a for a in axes if a != axis]
        nests.loops(shape, others, origin, lambda p: row(p, body), in_runs, terms)
        return _fold(f, list(totals.values()), combine, identity, width)

    def in_slabs(work: float) -> None:
        """One result, from slabs that a team can share. They are the same without one."""
        along = next((a for a in axes if x.shape[a] >= _LEAST_SLABS), axis)
        thickness = -(-x.shape[along] // _MOST_SLABS)
        if along == axis:  # Whole vectors.
            thickness = min(thickness + -thickness % (wide * lanes), x.shape[axis])
        count, rest = divmod(x.shape[along], thickness)
        slots = f.stack(f"[{count * x.dtype.itemsize} x i8]")

        def slab(k: Reg, n: int) -> Reg:
            start = replaced(origin, along, f.scale(k, thickness))
            return partial_totals(start, 1, replaced(x.shape, along, n))

        def store(k: Reg) -> None:
            Cells(f, slots, dtype, k).store(slab(k, thickness))

        nests.shared(work, count, lambda times: times(count, store))
        with f.scope():
            total = f.variable(slab(index(count), rest) if rest else identity)
        f.times(count, lambda k: total.set(combine(total.get(), Cells(f, slots, dtype, k).load())))
        write([index(0)] * len(kept), total.get())

    def alone(start: Position) -> Reg:
        """The result for one row. A lone loop waits for it, so each instruction counts."""
        if axes == (axis,) and x not in nests.evaluator.homes and (mask := searched_mask(op)):
            hits = []
            for first in range(0, x.shape[axis], lanes):
                with f.width(width := min(lanes, x.shape[axis] - first)):
                    at = replaced(start, axis, index(first).stepping(int(width > 1)))
                    hits.append(f.vector(nests.evaluator.value(mask, at)))
            return first_hit(f, hits)
        if dtype == x.dtype or x.shape[axis] < _KEPT_LANES:
            return combine.leave(partial_totals(start, 1))
        # LLVM would move the last keys to scalar registers, and the float that they give back.
        found = partial_totals(start, _KEPT_LANES)
        with f.width(_KEPT_LANES):
            for k in 2, 1:
                found = combine(found, f.shuffle(found, [i ^ k for i in range(_KEPT_LANES)]))
            found = f.opaque(combine.leave(found))
        return f.pick([found], [0])

    def within(position: Position) -> None:
        """The lanes are partial totals. Those of a vector of results are folded together."""
        count, width = f.lanes, min(lanes, 2 ** (x.shape[axis] - 1).bit_length())
        if count == 1:
            put(position, alone(whole(position)))
            return

        def row(k: Reg) -> Reg:
            with f.width(1):
                at = [f.add(p.stepping(0), f.scale(k, p.step)) for p in position]
                return partial_totals(whole(at), width)

        def store(k: Reg) -> None:
            found = row(k)
            with f.width(width):
                Cells(f, slot, dtype, f.scale(k, width).stepping(1)).store(found)

        if width < lanes and x.size <= count * width and count * cost <= UNROLLED * 2:
            # A load that spans several stores would wait for them to finish.
            found = f.pick([row(index(k)) for k in range(count)], range(count * width))
        else:
            slot = f.stack(f"[{count * width * dtype.itemsize} x i8]")
            f.times(count, store)
            with f.width(count * width):
                found = Cells(f, slot, dtype, index(0).stepping(1)).load()
        while found.width > count:
            found = combine(*(f.shuffle(found, range(k, found.width, 2)) for k in range(2)))
        write(position, found)

    shape, work = op.result.shape, (cost + 1) * x.size / op.result.size
    if op.result.size == 1 and x.size >= _SHARED_TERMS:
        in_slabs(work / lanes)
    elif axis in axes and _is_better_across(nests, op, kept):
        nests.nest(shape, across, cost=99, wide=wide, work=work)
    elif axis in axes:
        is_batched = max(shape, default=0) >= 4 and x.shape[axis] <= _SHORT_ROW
        nests.nest(shape, within, cost=99, axis=None if is_batched else -1, work=work)
    else:
        nests.nest(shape, across, cost=99, axis=kept.index(axis), wide=wide, work=work)


def _is_better_across(nests: Nests, op: ReduceOp, kept: Sequence[int]) -> bool:
    """Whether the lanes should be results, though the operand's rows are reduced.

    They can be if no tile in memory runs along both axes, as when a column meets a row.
    """
    x, lanes = op.x, nests.target.lanes
    if (own := vector_axis(op.result.shape)) < 0 or x.shape[vector_axis(x.shape)] > _SHORT_ROW:
        return False
    axis, cost = kept[own], nests.plan.fused_cost(x) + 1

    @functools.cache
    def runs_along(y: Value) -> bool:
        if not y.shape or y.shape[axis] == 1:
            return True
        fused = None if y in nests.evaluator.homes else y.op
        if isinstance(fused, MapOp):
            return all(map(runs_along, fused.args))
        is_turned = isinstance(fused, ViewOp) and turns_rows(fused)
        is_apart = isinstance(fused, LoadOp) and vector_stride(fused.place) != 1
        return vector_axis(y.shape) == axis and not is_turned and not is_apart

    across = vectors(op.result.shape, lanes) * x.size // op.result.size * cost
    return across < vectors(x.shape, lanes) * cost + _FOLDING * op.result.size and runs_along(x)


def _fold(
    f: Function,
    totals: Sequence[Variable],
    combine: Combiner,
    identity: Reg,
    width: int,
) -> Reg:
    """Combine some vectors, the widest first, to one of a width that is a power of two."""

    def resized(x: Reg, width: int) -> Reg:
        """A vector of one lane is no scalar to LLVM, so that comes out as a scalar."""
        own = x.width or 1
        if x.scalar == "i1" and width == 1 < own and combine.fn in ("and", "or"):
            bits = f.bits(x)
            return (
                f.every(x)
                if combine.fn == "and"
                else f.compare("icmp ne", bits, index(0, bits.scalar))
            )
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
