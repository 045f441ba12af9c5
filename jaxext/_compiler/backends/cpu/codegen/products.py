"""The loop nest that multiplies two tiles."""

import functools
from collections.abc import Callable

import numpy as np

from jaxext._compiler.backends.cpu.codegen.arena import is_crowded
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, Variable, index, literal
from jaxext._compiler.backends.cpu.codegen.cells import Cells, Tile, matrix_parameter
from jaxext._compiler.backends.cpu.codegen.evaluator import Position
from jaxext._compiler.backends.cpu.codegen.nests import Nests, Times
from jaxext._compiler.backends.cpu.codegen.totals import Totals, vector_total
from jaxext._compiler.ir.nodes import DotOp, LoadOp
from jaxext._compiler.ir.types import Type
from jaxext._compiler.machine import Machine

#: The terms in a run of a sum. A product has many totals to put aside, so its runs are long.
_DOT_RUN = 1024
#: The rows of a product that repay a copy of its right factor.
_PACKED_ROWS = 32
#: The terms that hide the time of a call.
_CALLED_TERMS = 16
#: A matrix, by its row and its column.
_Matrix = Callable[[Reg, Reg], Reg]


def _lanes(target: Machine, dtype: np.dtype) -> int:
    return max(target.register_bytes // max(dtype.itemsize, 4), 2)


class _Block:
    """A block of the result, which stays in registers while the sum runs."""

    def __init__(self, f: Function, dtype: np.dtype, rows: int, width: int) -> None:
        self.f, self.dtype, lanes = f, dtype, _lanes(f.target, dtype)
        self.totals: dict[tuple[Reg, Reg, int], Variable] = {}
        for row in map(index, range(rows)):
            for start in range(0, width, lanes):
                n = min(lanes, width - start)
                column = index(start).stepping(int(n > 1))
                self.totals[row, column, n] = vector_total(f, literal(0, dtype), n)

    def _plus(self, x: Reg, y: Reg) -> Reg:
        return self.f.binary("fadd" if self.dtype.kind == "f" else "add", x, y)

    def step(self, a: _Matrix, b: _Matrix, i: Reg) -> None:
        f, a, b = self.f, functools.cache(a), functools.cache(b)
        for (row, column, n), total in self.totals.items():
            with f.width(n):
                y, x = b(i, column), a(row, i)
                if self.dtype.kind == "f":
                    total.set(f.intrinsic("fmuladd", x, y, total.get()))
                else:
                    total.set(self._plus(f.binary("mul", x, y), total.get()))

    def put(self, cells: Callable[[Reg, Reg], Cells], adds: bool) -> None:
        for (row, column, n), total in self.totals.items():
            with self.f.width(n):
                found = cells(row, column)
                found.store(self._plus(found.load(), total.get()) if adds else total.get())


def _function(caller: Function, dtype: np.dtype, rows: int, width: int, adds: bool) -> str:
    """One for all blocks of a size, as their code is most of what LLVM would have to compile."""
    if (name := f"block.{dtype}.{rows}.{width}.{int(adds)}") not in caller.module.functions:
        params = "ptr %a, ptr %b, ptr %c, i64 %a.row, i64 %b.row, i64 %c.row, i64 %step, i64 %terms"
        f = caller.module.define(name, [params], "noinline")
        a, b, c = (matrix_parameter(f, x, dtype) for x in "abc")

        def left(row: Reg, i: Reg) -> Reg:
            return a(row, f.binary("mul", i, f.named("%step"))).load()

        block = _Block(f, dtype, rows, width)
        step = functools.partial(block.step, left, lambda i, column: b(i, column).load())
        f.between(index(0), f.named("%terms"), step)
        block.put(c, adds)
    return name


def dot(nests: Nests, op: DotOp, tile: Tile, adds: bool, scratch: Callable[[Type], Tile]) -> None:
    """Write a product to a tile, or add it to that.

    Each block reads a panel of columns of the right factor. If that is read where it lies, and
    its rows would crowd into a few sets of the cache, each panel is first copied to `scratch`.
    """
    f, (a, b), dtype, value = nests.f, op.args, op.result.dtype, nests.evaluator.value
    (*batch, m, k), n = a.shape, b.shape[-1]
    lanes, vectors = _lanes(f.target, dtype), 4 if f.target.registers >= 32 else 2
    is_in_place = isinstance(b.op, LoadOp) and b not in nests.plan.stored
    packs = is_in_place and is_crowded(b.shape, b.dtype.itemsize) and m >= _PACKED_ROWS
    packed = scratch(Type((k, vectors * lanes), b.dtype)) if packs and f.module.team == 1 else None
    left, right = nests.evaluator.in_cache(a), packed or nests.evaluator.in_cache(b)

    is_called = _CALLED_TERMS <= k <= _DOT_RUN

    def pack(into: Tile, outer: Position, column: Reg, width: int, i: Reg) -> None:
        for start in range(0, width, lanes):
            with f.width(w := min(lanes, width - start)):
                own = index(start).stepping(int(w > 1))
                into.at(f, [i, own]).store(value(b, [*outer, i, f.add(column, own)]))

    def block(outer: Position, column: Reg, width: int, row: Reg, rows: int) -> None:
        if left and right and is_called and right.strides[-1] == tile.strides[-1] == 1:
            top = () if packed else [*outer, index(0), column]
            corners = (left, [*outer, row]), (right, top), (tile, [*outer, row, column])
            starts = (x.at(f, at).pointer() for x, at in corners)
            sizes = *(x.strides[-2] for x, _ in corners), left.strides[-1], k
            f.call(_function(f, dtype, rows, width, adds), None, *starts, *map(index, sizes))
            return

        def first(r: Reg, i: Reg) -> Reg:
            return value(a, [*outer, f.add(row, r), i])

        def second(i: Reg, c: Reg) -> Reg:
            if packed:
                return packed.at(f, [i, c]).load()
            return value(b, [*outer, i, f.add(column, c)])

        own = _Block(f, dtype, rows, width)
        totals = Totals(f, own.totals.values(), _DOT_RUN if dtype.kind == "f" else None)
        totals.times(k, functools.partial(own.step, first, second))
        own.put(lambda r, c: tile.at(f, [*outer, f.add(row, r), f.add(column, c)]), adds)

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
