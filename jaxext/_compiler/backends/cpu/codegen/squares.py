"""Transpose a square of cells in registers."""

from collections.abc import Sequence

from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, index
from jaxext._compiler.backends.cpu.codegen.cells import Cells, matrix_parameter


def _turned(f: Function, rows: Sequence[Reg], itemsize: int) -> list[Reg]:
    """The columns of a square. The cheap shuffles stay in blocks of 16 bytes, or move those."""
    n = len(rows)
    size = min(16 // itemsize, n)
    starts, half = range(0, n, size), size // 2
    zipped = [[b + h + k // 2 + k % 2 * n for b in starts for k in range(size)] for h in (0, half)]
    dealt = [[b + k for b in range(h, 2 * n, 2 * size) for k in range(size)] for h in (0, size)]

    def within_blocks(xs: Sequence[Reg]) -> Sequence[Reg]:
        for _ in range(size.bit_length() - 1):
            pairs = zip(xs[:half], xs[half:], strict=True)
            xs = [f.shuffle(a, picks, b) for a, b in pairs for picks in zipped]
        return xs

    def among_blocks(xs: Sequence[Reg]) -> Sequence[Reg]:
        for _ in range(len(xs).bit_length() - 1):
            pairs = list(zip(xs[::2], xs[1::2], strict=True))
            xs = [f.shuffle(a, picks, b) for picks in dealt for a, b in pairs]
        return xs

    parts = zip(*(within_blocks(rows[b : b + size]) for b in starts), strict=True)
    return [x for block in zip(*map(among_blocks, parts), strict=True) for x in block]


def turn(caller: Function, source: Cells, target: Cells, pitches: Sequence[int], n: int) -> None:
    """Each square starts at some cells, and has rows that are one of the `pitches` apart.

    It calls one function for all squares of a size, as each takes hundreds of lines.
    """
    dtype = source.dtype
    if (name := f"turn.{dtype}.{n}") not in caller.module.functions:
        f = caller.module.define(name, ["ptr %a, ptr %b, i64 %a.row, i64 %b.row"], "noinline")
        (a, b), lanes = (matrix_parameter(f, x, dtype) for x in "ab"), index(0).stepping(1)
        with f.width(n):
            rows = [a(index(k), lanes).load() for k in range(n)]
            for k, row in enumerate(_turned(f, rows, dtype.itemsize)):
                b(index(k), lanes).store(row)
    caller.call(name, None, source.pointer(), target.pointer(), *map(index, pitches))
