"""The loop nest that multiplies two tiles."""

import functools
from collections.abc import Callable

from jaxext._compiler.backends.cpu.codegen.arena import is_crowded
from jaxext._compiler.backends.cpu.codegen.asm import Reg, index, literal
from jaxext._compiler.backends.cpu.codegen.cells import Tile
from jaxext._compiler.backends.cpu.codegen.evaluator import Position
from jaxext._compiler.backends.cpu.codegen.nests import Nests, Times
from jaxext._compiler.backends.cpu.codegen.totals import Totals, vector_total
from jaxext._compiler.ir.nodes import DotOp, LoadOp
from jaxext._compiler.ir.types import Type

#: The terms in a run of a sum. A product has many totals to put aside, so its runs are long.
_DOT_RUN = 1024
#: The rows of a product that repay a copy of its right factor.
_PACKED_ROWS = 32


def dot(
    nests: Nests, op: DotOp, put: Callable[[Position, Reg], object], scratch: Callable[[Type], Tile]
) -> None:
    """Hold a block of the result in registers while the sum runs, and then `put` its vectors.

    Each block reads a panel of columns of the right factor. If that is read where it lies, and
    its rows would crowd into a few sets of the cache, each panel is first copied to `scratch`.
    """
    f, (a, b), dtype = nests.f, op.args, op.result.dtype
    (*batch, m, k), n = a.shape, b.shape[-1]
    lanes = max(nests.target.register_bytes // max(dtype.itemsize, 4), 2)
    vectors = 4 if nests.target.registers >= 32 else 2
    is_in_place = isinstance(b.op, LoadOp) and b not in nests.plan.stored
    packs = is_in_place and is_crowded(b.shape, b.dtype.itemsize) and m >= _PACKED_ROWS
    packed = scratch(Type((k, vectors * lanes), b.dtype)) if packs and f.module.team == 1 else None

    def pack(into: Tile, outer: Position, column: Reg, width: int, i: Reg) -> None:
        for start in range(0, width, lanes):
            with f.width(w := min(lanes, width - start)):
                at, own = (
                    x.stepping(int(w > 1)) for x in (f.add(column, index(start)), index(start))
                )
                into.at(f, [i, own]).store(nests.evaluator.value(b, [*outer, i, at]))

    def block(outer: Position, column: Reg, width: int, row: Reg, rows: int) -> None:
        spans = [(start, min(lanes, width - start)) for start in range(0, width, lanes)]
        columns = [(f.add(column, index(start)).stepping(int(w > 1)), w) for start, w in spans]
        lines, zero = [f.add(row, index(r)) for r in range(rows)], literal(0, dtype)
        totals = {(r, c, w): vector_total(f, zero, w) for r in lines for c, w in columns}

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
                    y = right[c] if packed else nests.evaluator.value(b, [*outer, i, c])
                    x = nests.evaluator.value(a, [*outer, r, i])
                    if dtype.kind == "f":
                        total.set(f.intrinsic("fmuladd", x, y, total.get()))
                    else:
                        total.set(f.add(f.binary("mul", x, y), total.get()))

        Totals(f, totals.values(), _DOT_RUN if dtype.kind == "f" else None).times(k, step)
        for (r, c, w), total in totals.items():
            with f.width(w):
                put([*outer, r, c], total.get())

    def panel(outer: Position, times: Times, column: Reg, width: int) -> None:
        if packed:
            f.times(k, functools.partial(pack, packed, outer, column, width))
        used = -(-width // lanes)
        most = min((nests.target.registers - used - 2) // used, 8)
        # Tall blocks read `b` least. Among few rows, a thin last block would cost more.
        even = (r for r in range(most, most * 2 // 3 - 1, -1) if m % r == 0)
        rows = next(even, most) if m < 10 * most else most
        nests.steps(m, [rows], functools.partial(block, outer, column, width), times)

    counts = [*batch, m // 8, n // (vectors * lanes)]
    split = nests.split_axis(counts)

    def write(divided: Times) -> None:
        down, across = (divided if split == len(batch) + a else f.times for a in range(2))

        def matrix(outer: Position) -> None:
            nests.steps(n, [vectors * lanes], functools.partial(panel, outer, down), across)

        nests.others(batch, [], matrix, split, divided)

    nests.shared(op.result.size * k / lanes, counts[split], write)
