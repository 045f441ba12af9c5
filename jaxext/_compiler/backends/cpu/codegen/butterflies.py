"""Fourier transforms by decimation in frequency, of one column in each lane of a vector.

The first pass reads the operands, the last writes the results in order, and those between work in
place on the stack. No lane ever moves.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from jaxext._compiler.analysis.work import butterfly_cost
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, index, literal, scalar_type
from jaxext._compiler.backends.cpu.codegen.cells import Cells, Tile, matrix_parameter
from jaxext._compiler.backends.cpu.codegen.evaluator import Position
from jaxext._compiler.backends.cpu.codegen.nests import Nests, replaced
from jaxext._compiler.frontend.fourier import radices, roots
from jaxext._compiler.ir.types import I32, Shape

#: The cells of the real part and of the imaginary part, at a row and some columns.
_Rows = Callable[[Reg, Reg], Sequence[Cells]]


@dataclasses.dataclass(frozen=True)
class _Phasor:
    """A complex number in each lane."""

    f: Function
    x: Reg
    y: Reg

    def _each(self, instruction: str, x: Reg, y: Reg) -> "_Phasor":
        apply = functools.partial(self.f.binary, f"{instruction} contract")
        return _Phasor(self.f, apply(self.x, x), apply(self.y, y))

    def __add__(self, other: "_Phasor") -> "_Phasor":
        return self._each("fadd", other.x, other.y)

    def __sub__(self, other: "_Phasor") -> "_Phasor":
        return self._each("fsub", other.x, other.y)

    def __mul__(self, other: "_Phasor") -> "_Phasor":
        return self.scaled(other.x) - self.scaled(other.y).turned()

    def scaled(self, factor: Reg) -> "_Phasor":
        return self._each("fmul", factor, factor)

    def turned(self) -> "_Phasor":
        """The product with `-i`. LLVM folds the sign into the next sum."""
        return _Phasor(self.f, self.y, self.f.pure(f"fneg {self.x}", self.x.scalar, self.x.width))


def _butterfly(zs: Sequence[_Phasor], dtype: np.dtype) -> list[_Phasor]:
    """The transform of a prime number of terms, or of a power of two."""
    n, half = len(zs), len(zs) // 2

    def rotated(z: _Phasor, k: int) -> _Phasor:
        """By `k` of `n` parts of a turn, which are whole eighths."""
        z = z.turned() if 4 * k >= n else z
        return (z + z.turned()).scaled(literal(math.sqrt(0.5), dtype)) if 4 * k % n else z

    if n == 1:
        return list(zs)
    if n % 2 == 0:
        evens, odds = _butterfly(zs[::2], dtype), _butterfly(zs[1::2], dtype)
        pairs = [(z, rotated(odds[k], k)) for k, z in enumerate(evens)]
        return [a + b for a, b in pairs] + [a - b for a, b in pairs]
    sums, gaps = zip(*((zs[k] + zs[-k], zs[k] - zs[-k]) for k in range(1, half + 1)), strict=True)
    pairs = []
    for k in range(1, half + 1):
        ws = roots(k * np.arange(1, half + 1), n)
        cosines = (z.scaled(literal(w, dtype)) for z, w in zip(sums, np.real(ws), strict=True))
        sines = [z.scaled(literal(-w, dtype)) for z, w in zip(gaps, np.imag(ws), strict=True)]
        pairs.append((sum(cosines, zs[0]), functools.reduce(operator.add, sines).turned()))
    return [sum(sums, zs[0]), *(a + b for a, b in pairs), *(a - b for a, b in reversed(pairs))]


def _passes(n: int) -> list[int]:
    """The largest butterfly goes last, where it needs no registers for twiddle factors."""
    found = radices(n)
    if {2, 8} <= set(found):
        found = [4, 4, *found[1:]]
        found.remove(2)
    return sorted(found)


def _write_pass(
    f: Function, done: Sequence[int], radix: int, n: int, source: _Rows, target: _Rows
) -> None:
    """The passes that are `done` have left shorter transforms, one after another."""
    dtype, blocks = source(index(0), index(0))[0].dtype, math.prod(done)
    span = n // blocks
    gap = span // radix

    def constant(values: np.ndarray, at: Reg) -> Reg:
        return Cells(f, f.module.table(values.tobytes()), values.dtype, at).load()

    def by_registers(body: Callable[..., None], *place: Reg) -> None:
        """All the parts of a cache line are taken in turn, and each butterfly fits registers."""
        width = f.target.register_bytes // dtype.itemsize
        width, whole = f.lanes if f.lanes % width else width, f.lanes
        step = int(width > 1)
        with f.width(width):
            f.times(whole // width, lambda i: body(*place, f.scale(i, width).stepping(step)))

    def butterfly(start: Reg, columns: Reg) -> list[_Phasor]:
        rows = (source(f.add(start, index(k * gap)), columns) for k in range(radix))
        return _butterfly([_Phasor(f, x.load(), y.load()) for x, y in rows], dtype)

    def store(row: Reg, columns: Reg, z: _Phasor) -> None:
        for cells, part in zip(target(row, columns), (z.x, z.y), strict=True):
            cells.store(part)

    def twiddled(block: Reg, j: Reg, columns: Reg) -> None:
        start, first = f.add(f.scale(block, span), j), f.scale(j, 2 * radix)
        ws = roots(np.outer(range(gap), range(radix)), span).view(float).astype(dtype)
        for k, z in enumerate(butterfly(start, columns)):
            parts = (constant(ws, f.add(first, index(2 * k + part))) for part in (0, 1))
            store(f.add(start, index(k * gap)), columns, z * _Phasor(f, *parts) if k else z)

    def last(block: Reg, columns: Reg) -> None:
        """The digits of a block's number, in reverse, say where its results go."""
        order = np.arange(blocks, dtype=I32).reshape(done[::-1]).T
        start = f.resize(constant(order, block), "i64")
        for k, z in enumerate(butterfly(f.scale(block, span), columns)):
            store(f.add(start, index(k * blocks)), columns, z)

    if gap == 1:
        f.times(blocks, functools.partial(by_registers, last))
    else:
        f.times(
            blocks, lambda block: f.times(gap, functools.partial(by_registers, twiddled, block))
        )


def _define(caller: Function, n: int, dtype: np.dtype) -> str:
    """The function for one vector of columns. It takes the rows of both parts, in and out."""
    width = caller.lanes
    if (name := f"fourier.{dtype}.{n}.{width}") in caller.module.functions:
        return name
    params = [f"ptr noalias %{x}, i64 %{x}.row" for x in "abcd"]
    f = caller.module.define(name, params, "noinline")
    pitch = 2 ** (width - 1).bit_length()
    stack = Tile(f.stack(f"[{2 * n * pitch} x {scalar_type(dtype)}]"), dtype, (2 * pitch, pitch, 1))

    def given(names: str, row: Reg, columns: Reg) -> list[Cells]:
        return [matrix_parameter(f, x, dtype)(row, columns) for x in names]

    def own(row: Reg, columns: Reg) -> list[Cells]:
        return [stack.at(f, [row, index(part), columns]) for part in (0, 1)]

    passes = _passes(n)
    between = [own] * (len(passes) - 1)
    places = [functools.partial(given, "ab"), *between, functools.partial(given, "cd")]
    with f.width(width):
        for k, radix in enumerate(passes):
            _write_pass(f, passes[:k], radix, n, places[k], places[k + 1])
    return name


def transform(nests: Nests, shape: Shape, axis: int, tiles: Sequence[Tile]) -> None:
    """The tiles are the two parts of the operand, and then those of the result."""
    f, n = nests.f, shape[axis]
    columns = tuple(replaced(shape, axis, 1))
    runs = (a for a, k in enumerate(columns) if k > 1 and all(x.strides[a] == 1 for x in tiles))

    def call(position: Position) -> None:
        args = ((x.at(f, position).pointer(), index(x.strides[axis])) for x in tiles)
        f.call(_define(f, n, tiles[0].dtype), None, *(x for pair in args for x in pair))

    cost = n * butterfly_cost(n)
    nests.nest(columns, call, cost, next(runs, -1), work=cost)
