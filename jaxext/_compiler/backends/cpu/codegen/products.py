"""The loop nest that multiplies two tiles."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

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
#: The terms of a slab, whose lines of both factors stay in the first cache. A sum of more slabs
#: than these would lose accuracy.
_SLAB, _MOST_SLABS = 64, 128
#: Terms that are so many bytes apart are not prefetched, and at multiples of the second number a
#: slab of them falls in one or two sets of the cache.
_FAR_TERMS, _CROWDED_TERMS = 512, 2048
#: The rows of the left factor that are copied together. Blocks and vectors divide them.
_STRIP_ROWS = 48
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


class _Slab(NamedTuple):
    """Some terms of a sum, which it `adds` to the result or stores there."""

    first: Reg
    terms: int
    adds: bool


class _Product:
    """Each block of the result reads some rows of the left factor, and a panel of the right one.

    If the right factor is read where it lies, and its rows would crowd into a few sets of the
    cache, each panel is first copied. If the left one lies transposed, each term is in a cache line
    of its own, so the sum runs in slabs. Where even those lines crowd, strips of it are copied.
    """

    def __init__(
        self, nests: Nests, op: DotOp, tile: Tile, scratch: Callable[[Type], Tile]
    ) -> None:
        self.nests, self.f, self.op, self.tile = nests, nests.f, op, tile
        f, (a, b), self.dtype = nests.f, op.args, op.result.dtype
        (m, k), n = a.shape[-2:], b.shape[-1]
        self.lanes = _lanes(f.target, self.dtype)
        self.width = self.lanes * (4 if f.target.registers >= 32 else 2)
        left, right = nests.evaluator.in_memory(a), nests.evaluator.in_cache(b)
        step = abs(left.strides[-1]) * self.dtype.itemsize if left else 0
        is_turned = step >= _FAR_TERMS and n > self.width and m >= _STRIP_ROWS
        self.slab = _SLAB if is_turned and 2 * _SLAB <= k <= _SLAB * _MOST_SLABS else k
        self.left = left if self.slab < k else nests.evaluator.in_cache(a)
        is_in_place = isinstance(b.op, LoadOp) and b not in nests.plan.stored
        packs = is_in_place and is_crowded(b.shape, b.dtype.itemsize) and m >= _PACKED_ROWS
        self.packed = self.strip = None
        if packs and f.module.team == 1:
            self.packed = scratch(Type((self.slab, self.width), b.dtype))
        elif self.slab < k and not step % _CROWDED_TERMS and right and f.module.team == 1:
            self.strip = scratch(Type((self.slab, _STRIP_ROWS), a.dtype))
        self.right = self.packed or right

    def _copy(self, into: Tile, terms: int, width: int, cell: _Matrix) -> None:
        f = self.f

        def row(i: Reg) -> None:
            for start in range(0, width, self.lanes):
                with f.width(w := min(self.lanes, width - start)):
                    own = index(start).stepping(int(w > 1))
                    into.at(f, [i, own]).store(cell(i, own))

        f.times(terms, row)

    def _block(
        self, outer: Position, slab: _Slab, top: Reg, column: Reg, width: int, own: Reg, rows: int
    ) -> None:
        """Its first row is the `own` one of a strip that starts at `top`."""
        f, (a, b), value = self.f, self.op.args, self.nests.evaluator.value
        left, right, tile, row = self.left, self.right, self.tile, f.add(top, own)
        is_called = _CALLED_TERMS <= slab.terms <= _DOT_RUN
        if left and right and is_called and right.strides[-1] == tile.strides[-1] == 1:
            start = [*outer, row, slab.first]
            if self.strip:
                left, start = (
                    dataclasses.replace(self.strip, strides=self.strip.strides[::-1]),
                    [own],
                )
            panel = () if self.packed else [*outer, slab.first, column]
            corners = (left, start), (right, panel), (tile, [*outer, row, column])
            starts = (x.at(f, at).pointer() for x, at in corners)
            sizes = *(x.strides[-2] for x, _ in corners), left.strides[-1], slab.terms
            name = _function(f, self.dtype, rows, width, slab.adds)
            f.call(name, None, *starts, *map(index, sizes))
            return

        def first(r: Reg, i: Reg) -> Reg:
            return value(a, [*outer, f.add(row, r), f.add(slab.first, i)])

        def second(i: Reg, c: Reg) -> Reg:
            if self.packed:
                return self.packed.at(f, [i, c]).load()
            return value(b, [*outer, f.add(slab.first, i), f.add(column, c)])

        block = _Block(f, self.dtype, rows, width)
        totals = Totals(f, block.totals.values(), _DOT_RUN if self.dtype.kind == "f" else None)
        totals.times(slab.terms, functools.partial(block.step, first, second))
        block.put(lambda r, c: tile.at(f, [*outer, f.add(row, r), f.add(column, c)]), slab.adds)

    def _rows(
        self, outer: Position, slab: _Slab, down: Times, across: Times, top: Reg, m: int
    ) -> None:
        """So many rows of the result, from the `top` one."""
        f, (a, b), nests, value = self.f, self.op.args, self.nests, self.nests.evaluator.value

        def left(i: Reg, r: Reg) -> Reg:
            return value(a, [*outer, f.add(top, r), f.add(slab.first, i)])

        def panel(column: Reg, width: int) -> None:
            def right(i: Reg, c: Reg) -> Reg:
                return value(b, [*outer, f.add(slab.first, i), f.add(column, c)])

            if self.packed:
                self._copy(self.packed, slab.terms, width, right)
            used = -(-width // self.lanes)
            most = min((f.target.registers - used - 2) // used, 8)
            # Tall blocks read `b` least. Among few rows, a thin last block would cost more.
            even = (r for r in range(most, most * 2 // 3 - 1, -1) if m % r == 0)
            rows = next(even, most) if m < 10 * most else most
            block = functools.partial(self._block, outer, slab, top, column, width)
            nests.steps(m, [rows], block, down)

        if self.strip:
            self._copy(self.strip, slab.terms, m, left)
        nests.steps(b.shape[-1], [self.width], panel, across)

    def matrix(self, adds: bool, down: Times, across: Times, outer: Position) -> None:
        """One of a batch."""
        f, steps, (m, k) = self.f, self.nests.steps, self.op.a.shape[-2:]

        def write(slab: _Slab) -> None:
            rows = functools.partial(self._rows, outer, slab, down, across)
            steps(m, [_STRIP_ROWS], rows, f.times) if self.strip else rows(index(0), m)

        def add(first: Reg, terms: int) -> None:
            write(_Slab(f.add(first, index(done)), terms, True))

        # The first slab takes the odd terms, so that the code has only two forms.
        done = k % self.slab or (0 if adds and self.slab < k else self.slab)
        if done:
            write(_Slab(index(0), done, adds))
        if done < k:
            steps(k - done, [self.slab], add, f.times)


def dot(nests: Nests, op: DotOp, tile: Tile, adds: bool, scratch: Callable[[Type], Tile]) -> None:
    """Write a product to a tile, or add it to that."""
    f, product = nests.f, _Product(nests, op, tile, scratch)
    (*batch, m, k), n = op.a.shape, op.b.shape[-1]
    counts = [*batch, m // 8, n // product.width]
    split = nests.split_axis(counts)

    def write(divided: Times) -> None:
        down, across = (divided if split == len(batch) + a else f.times for a in range(2))
        matrix = functools.partial(product.matrix, adds, down, across)
        nests.others(batch, [], matrix, split, divided)

    nests.shared(op.result.size * k / product.lanes, counts[split], write)
