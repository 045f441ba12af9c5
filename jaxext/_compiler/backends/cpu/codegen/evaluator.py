"""Evaluate a tile at a vector of positions, and find the cells that a memory operation touches."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import assert_never

import numpy as np

from jaxext._compiler.analysis.work import SHORT_ROW
from jaxext._compiler.backends.cpu.codegen import arithmetic
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, index, literal
from jaxext._compiler.backends.cpu.codegen.cells import Cells, Tile
from jaxext._compiler.backends.cpu.codegen.tile_plan import FusibleOp, is_block_of_buffer
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Place, Value
from jaxext._compiler.ir.types import row_major
from jaxext._compiler.machine import GENERIC
from jaxext.primitives.functional import poison_of

Position = Sequence[Reg]
#: For each dimension of a place, the value of its operand if it has one.
Operands = Sequence[Reg | None]


class Evaluator(abc.ABC):
    """`homes` holds the values that are in registers or tiles. All others are computed anew.

    Some small tiles are in `registers` too, as a few vectors or scalars.
    """

    def __init__(self, f: Function, buffers: dict[Buffer, Tile], kernel: KernelIR) -> None:
        self.f, self.buffers, self.arguments = f, buffers, kernel.arguments
        self.homes: dict[Value, Reg | Tile] = {}
        self.registers: dict[Value, list[Reg]] = {}

    @abc.abstractmethod
    def prefetch(self, op: nodes.MemoryOp, position: Position, operands: Operands) -> None: ...

    def is_cached(self, buffer: Buffer) -> bool:
        """A larger cache has not been shown to make hints needless for larger buffers."""
        return buffer.nbytes < 2 * min(self.f.target.l2_bytes, GENERIC.l2_bytes)

    def in_cache(self, x: Value) -> Tile | None:
        """`in_memory`, unless it lies in a large buffer, whose loads need their hints."""
        source = x
        while source not in self.homes and isinstance(source.op, nodes.ViewOp):
            source = source.op.x
        op = None if source in self.homes else source.op
        is_far = isinstance(op, nodes.LoadOp) and not self.is_cached(op.place.buffer)
        return None if is_far else self.in_memory(x)

    def value(self, x: Value, position: Position) -> Reg:
        """`x` at a position in a tile that it broadcasts to."""
        f, home = self.f, self.homes.get(x)
        if isinstance(home, Reg):
            return home
        position = self.own_position(x, position)
        if held := self.registers.get(x):
            cell = f.affine(0, row_major(x.shape), position)
            if cell.uniform and cell.number is not None and 0 <= cell.number < x.size:
                return f.pick(held, [cell.number])
        key = x, position, f.lanes if any(p.step for p in position) else 1
        if key not in f.memo:
            f.memo[key] = home.at(f, position).load() if home else self.compute(x, position)
        return f.memo[key]

    def compute(self, x: Value, position: Position) -> Reg:
        f, op = self.f, x.op
        assert isinstance(op, FusibleOp)
        match op:
            case nodes.ConstOp(value=value) if x.shape:
                return self.table(value.array).at(f, position).load()
            case nodes.ConstOp(value=value):
                return literal(value.array, x.dtype)
            case nodes.IotaOp():
                return f.resize(position[0], "i32")
            case nodes.ViewOp():
                return self.value(op.x, self.source_position(op, position))
            case nodes.LoadOp():
                return self.access(op, position, lambda cells: cells.load())
            case nodes.HintOp():
                return self.value(op.x, position)
            case nodes.MapOp():
                args, source = [self.value(arg, position) for arg in op.args], op.args[-1].dtype
                if op.fn == "convert" and args[0].step and x.dtype.kind == source.kind == "i":
                    if x.affine or x.dtype.itemsize < source.itemsize:  # The lanes do not wrap.
                        return f.resize(args[0], f"i{8 * x.dtype.itemsize}")
                return arithmetic.apply(f, op.fn, args, source, x.dtype)
            case _:
                assert_never(op)

    def _indices(self, place: Place, position: Position) -> list[Reg | None]:
        """Each dimension's operand. Evenly spaced lanes stay a scalar and a step only if safe.

        Addresses are computed in 64 bits from the first lane, as if no lane wrapped. If the lanes
        lie close together and one does wrap, all are near the type's ends, and so are out of range
        both ways.
        """
        f, found = self.f, []
        indices = place.access.spread(place.indices)
        for dim, index_, size in zip(place.access.dims, indices, place.buffer.shape, strict=True):
            x = index_ and self.value(index_, position)
            if index_ and x and x.step and not index_.affine:
                extent = abs(x.step) * f.lanes + size + max(map(abs, dim.span(place.access.shape)))
                if extent >= 2 ** (8 * index_.dtype.itemsize - 2):
                    x = f.vector(x)
            found.append(x)
        return found

    def in_memory(self, x: Value) -> Tile | None:
        """Where a value lies, if a pointer and strides can stand for it."""
        home, op = self.homes.get(x), x.op
        if home:
            return home if isinstance(home, Tile) else None
        if isinstance(op, nodes.ConstOp) and x.shape:
            return self.table(op.value.array)
        if isinstance(op, nodes.LoadOp) and is_block_of_buffer(op.place):
            return self.window(op.place)
        if isinstance(op, nodes.ViewOp) and (source := self.in_memory(op.x)):
            return source.window(self.f, op.access)
        return None

    def window(self, place: Place) -> Tile:
        """The cells of a place that `is_block_of_buffer`."""
        f, tile = self.f, self.buffers[place.buffer]
        if place.indices:
            with f.width(1):
                found = self._indices(place, [index(0)] * len(place.access.shape))
            start = tile.at(f, [f.resize(x, "i64") if x else index(0) for x in found])
            tile = dataclasses.replace(tile, base=start.pointer())
        return tile.window(f, place.access)

    def table(self, array: np.ndarray) -> Tile:
        return Tile(self.f.module.table(array.tobytes()), array.dtype, row_major(array.shape))

    def own_position(self, x: Value, position: Position) -> tuple[Reg, ...]:
        """The position in `x` for one in a tile that it broadcasts to."""
        return tuple(p if n > 1 else index(0) for p, n in zip(position, x.shape, strict=False))

    def source_position(self, view: nodes.ViewOp, position: Position) -> tuple[Reg, ...]:
        return tuple(self.f.affine(dim.offset, dim.strides, position) for dim in view.access.dims)

    def access(
        self, op: nodes.MemoryOp, position: Position, action: Callable[[Cells], Reg | None]
    ) -> Reg:
        """Run `action` on the live cells of a memory operation, and return its result."""
        f, place = self.f, op.place
        mask = place.mask and self.value(place.mask, position)
        operands = self._indices(place, position)
        is_load = isinstance(op, nodes.LoadOp)
        other = self.value(op.other, position) if is_load else literal(0, place.buffer.dtype)

        def guarded(cells: Cells, valid: Reg | None) -> Reg:
            """A mask that differs between lanes goes to the cells, and any other to a branch."""
            if mask and not mask.uniform:
                is_own = place.buffer not in self.arguments and f.module.team == 1
                both = f.both(cells.mask, mask)
                cells = dataclasses.replace(cells, mask=both, is_private=is_own and not cells.mask)
            else:
                valid = f.both(valid, mask)
            if not op.results:
                f.branch(valid, lambda: action(cells))
                return other
            old = f.variable(other)
            f.branch(valid, lambda: old.set(action(cells) or other))
            return old.get()

        def run(operands: Operands, checked: Collection[int] = ()) -> Reg:
            cells, valid = self._locate(place, position, operands, checked)
            if is_load:  # Its cells are safe to read whether or not the lanes are live.
                found, valid = cells.load(), f.both(valid, cells.mask)
            else:
                found = guarded(cells, valid)
            if not op.results:
                return other
            outside = poison_of(place.buffer.dtype) if op.poison else 0
            return f.select(mask, f.select(valid, found, literal(outside, cells.dtype)), other)

        self.prefetch(op, position, operands)
        ordinary, checked = self._ordinary(place, position, operands)
        if ordinary is None:
            return run(operands)
        result = f.variable(f.vector(other))

        def scattered() -> None:
            result.set(run([f.vector(x) if x and x.step else x for x in operands]))

        f.branch(ordinary, lambda: result.set(run(operands, checked)), scattered, likely=True)
        return result.get()

    def _ordinary(
        self, place: Place, position: Position, operands: Operands
    ) -> tuple[Reg | None, set[int]]:
        """A test that is worth a branch, and the dimensions that it shows to be in range.

        A single cell, or a run that starts where the data says, is almost always in range. Other
        evenly spaced lanes almost never count from the end, and so stay evenly spaced.
        """
        f, access, test, checked = self.f, place.access, None, set()
        for d, dim in enumerate(access.dims):
            x, size = operands[d], place.buffer.shape[d]
            if x and not x.width and not dim.inside(access.shape, size):
                lanes = f.add(f.affine(dim.offset, dim.strides, position), f.resize(x, "i64"))
                span = lanes.step * (f.lanes - 1)
                least = f.add(lanes.stepping(0), index(min(span, 0)))
                anywhere = not dim.limits or dim.limits[1] - dim.limits[0] >= 2**30
                if (access.size == 1 or (span and anywhere)) and abs(span) < size:
                    test = f.both(test, f.compare("icmp ult", least, index(size - abs(span))))
                    checked.add(d)
                elif span and dim.wraps:
                    test = f.both(test, f.compare("icmp sge", least, index(0)))
        return test, checked

    def _locate(
        self, place: Place, position: Position, operands: Operands, checked: Collection[int]
    ) -> tuple[Cells, Reg | None]:
        """The cells, masked to the range, and whether the coordinates that all lanes share are in
        range. If those are not, the cells are others of the same buffer."""
        f, buffer, shape = self.f, place.buffer, place.access.shape
        offset, extra, lanes, shared, live = index(0), None, None, None, None
        tile, column, steps, picked = self.buffers[buffer], None, False, [1] * len(buffer.shape)
        for d, dim in enumerate(place.access.dims):
            x, size = operands[d], buffer.shape[d]
            coordinate = f.affine(dim.offset, dim.strides, position)
            if x is not None:
                x = x.stepping(x.step * (f.lanes > 1))
                if dim.wraps and not x.step and d not in checked:
                    is_negative = f.compare("icmp slt", x, index(0, x.scalar))
                    x = f.select(is_negative, f.add(x, index(size, x.scalar)), x)
                scalar = x.scalar if x.width and buffer.size < 2**30 else "i64"
                coordinate = f.add(f.resize(coordinate, scalar), f.resize(x, scalar))
            if d not in checked and not dim.inside(shape, size):
                valid = self._in_range(coordinate, size, dim.reach(shape))
                if valid.uniform:
                    shared = f.both(shared, valid)
                    coordinate = f.select(valid, coordinate, index(0))
                else:
                    first, is_known = coordinate.number, coordinate.step == 1 and not lanes
                    live = (
                        range(f.lanes)[max(-first, 0) : max(size - first, 0)]
                        if is_known and first is not None
                        else None
                    )
                    lanes = f.both(lanes, valid)
            term = f.scale(coordinate, tile.strides[d])
            if tile.strides[d] == 1 and 1 < size <= SHORT_ROW and coordinate.uniform:
                if (number := coordinate.number) is not None and 0 <= number < size:
                    column = number, size
            if not term.width:
                offset, steps = f.add(offset, term), steps or term.step != 0
                continue
            picked[d] = size
            if extra is None:
                extra = term
            else:
                scalar = max(extra.scalar, term.scalar)
                extra = f.add(f.resize(extra, scalar), f.resize(term, scalar))
        span = tile.span(picked) if extra and not steps else 0
        return Cells(f, tile.base, buffer.dtype, offset, extra, lanes, live, column, span), shared

    def _in_range(self, coordinate: Reg, size: int, reach: tuple[int, int] | None) -> Reg:
        f = self.f
        if coordinate.step and size < 2**30 and reach and max(map(abs, reach)) < 2**31 + 2**30:
            coordinate = f.resize(coordinate, "i32")  # What wraps stays out of range.
        return f.compare("icmp ult", coordinate, index(size, coordinate.scalar))
