"""Evaluate a tile at a vector of positions, and find the cells that a memory operation touches."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import assert_never

import numpy as np

from jaxext._compiler.backends.cpu.codegen import arithmetic
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, index, literal
from jaxext._compiler.backends.cpu.codegen.cells import Cells, Tile, row_major
from jaxext._compiler.backends.cpu.codegen.prefetch import INDICES_AHEAD, prefetch
from jaxext._compiler.backends.cpu.codegen.tile_plan import FusibleOp
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Buffer, Op, Place, Value
from jaxext.primitives.access import Dim
from jaxext.primitives.functional import poison_of

Position = Sequence[Reg]


class Evaluator:
    """`homes` holds the values that are in registers or tiles. All others are computed anew."""

    def __init__(self, f: Function, inputs: Collection[Buffer]) -> None:
        self.f, self.inputs = f, inputs
        self.ahead = INDICES_AHEAD  # How far prefetching looks down a list. 0 turns it off.
        self.streams: set[Op] = set()  # The processor prefetches for these by itself.
        self.homes: dict[Value, Reg | Tile] = {}
        self.buffers: dict[Buffer, Reg] = {}
        self.layouts: dict[Buffer, tuple[int, ...]] = {}  # The strides, where not row-major.

    def value(self, x: Value, position: Position) -> Reg:
        """`x` at a position in a tile that it broadcasts to."""
        home = self.homes.get(x)
        if isinstance(home, Reg):
            return home
        position = tuple(p if n > 1 else index(0) for p, n in zip(position, x.shape, strict=False))
        key = x, position, self.f.lanes if any(p.step for p in position) else 1
        if key not in self.f.memo:
            assert home or x.op
            self.f.memo[key] = (
                home.at(self.f, position).load() if home else self.compute(x, position)
            )
        return self.f.memo[key]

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
                return self.value(op.x, [self.affine(dim, position) for dim in op.access.dims])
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

    def table(self, array: np.ndarray) -> Tile:
        return Tile(self.f.module.table(array.tobytes()), array.dtype, row_major(array.shape))

    def affine(self, dim: Dim, position: Position) -> Reg:
        total = index(dim.offset)
        for stride, coordinate in zip(dim.strides, position, strict=True):
            total = self.f.add(total, self.f.scale(coordinate, stride))
        return total

    def access(
        self, op: nodes.MemoryOp, position: Position, action: Callable[[Cells], Reg | None]
    ) -> Reg:
        """Run `action` on the live cells of a memory operation, and return its result."""
        f, place = self.f, op.place
        mask = place.mask and self.value(place.mask, position)
        operands = self._indices(place, position)
        other = (
            self.value(op.other, position)
            if isinstance(op, nodes.LoadOp)
            else literal(0, place.buffer.dtype)
        )

        def run(operands: Sequence[Reg | None], checked: Collection[int] = ()) -> Reg:
            cells, valid = self._locate(place, position, operands, checked)
            if isinstance(
                op, nodes.LoadOp
            ):  # Its cells are safe to read whether or not the lanes are live.
                found, valid = cells.load(), f.both(valid, cells.mask)
            else:
                found = self._guarded(op, cells, valid, mask, action)
            if not op.results:
                return other
            outside = poison_of(place.buffer.dtype) if op.poison else 0
            return f.select(mask, f.select(valid, found, literal(outside, cells.dtype)), other)

        if op not in self.streams:
            prefetch(self, op, position, operands)
        ordinary, checked = self._ordinary(place, position, operands)
        if ordinary is None:
            return run(operands)
        result = f.variable(f.vector(other))
        scattered = lambda: [f.vector(x) if x and x.step else x for x in operands]
        usually, rarely = lambda: run(operands, checked), lambda: run(scattered())
        f.branch(ordinary, lambda: result.set(usually()), lambda: result.set(rarely()), likely=True)
        return result.get()

    def _ordinary(
        self, place: Place, position: Position, operands: Sequence[Reg | None]
    ) -> tuple[Reg | None, set[int]]:
        """A test that is worth a branch, and the dimensions that it shows to be in range.

        A single cell, or a run that starts where the data says, is almost always in range. Other
        evenly spaced lanes almost never count from the end, and so stay evenly spaced.
        """
        f, access, test, checked = self.f, place.access, None, set()
        for d, (dim, x, size) in enumerate(
            zip(access.dims, operands, place.buffer.shape, strict=True)
        ):
            if x and not x.width and not dim.inside(access.shape, size):
                lanes = f.add(self.affine(dim, position), f.resize(x, "i64"))
                span = lanes.step * (f.lanes - 1)
                least = f.add(lanes.stepping(0), index(min(span, 0)))
                anywhere = not dim.limits or dim.limits[1] - dim.limits[0] >= 2**30
                if (access.size == 1 or (span and anywhere)) and abs(span) < size:
                    test = f.both(test, f.compare("icmp ult", least, index(size - abs(span))))
                    checked.add(d)
                elif span and dim.wraps:
                    test = f.both(test, f.compare("icmp sge", least, index(0)))
        return test, checked

    def _guarded(
        self,
        op: nodes.WriteOp,
        cells: Cells,
        valid: Reg | None,
        mask: Reg | None,
        action: Callable[[Cells], Reg | None],
    ) -> Reg:
        f = self.f
        if mask and not mask.uniform:
            cells = dataclasses.replace(cells, mask=f.both(cells.mask, mask))
        else:
            valid = f.both(valid, mask)
        if not op.results:
            f.branch(valid, lambda: action(cells))
            return index(0)
        old = f.variable(literal(0, cells.dtype))
        f.branch(valid, lambda: old.set(action(cells) or index(0)))
        return old.get()

    def _locate(
        self,
        place: Place,
        position: Position,
        operands: Sequence[Reg | None],
        checked: Collection[int],
    ) -> tuple[Cells, Reg | None]:
        """The cells, masked to the range, and whether the coordinates that all lanes share are in
        range. If those are not, the cells are others of the same buffer."""
        f, buffer, shape = self.f, place.buffer, place.access.shape
        offset, extra, lanes, shared = index(0), None, None, None
        strides = self.layouts.get(buffer) or row_major(buffer.shape)
        for d, (dim, x, size) in enumerate(
            zip(place.access.dims, operands, buffer.shape, strict=True)
        ):
            coordinate = self.affine(dim, position)
            if x is not None:
                x = x.stepping(x.step * (f.lanes > 1))
                if dim.wraps and not x.step and d not in checked:
                    x = f.select(
                        f.compare("icmp slt", x, index(0, x.scalar)),
                        f.add(x, index(size, x.scalar)),
                        x,
                    )
                scalar = x.scalar if x.width and buffer.size < 2**30 else "i64"
                coordinate = f.add(f.resize(coordinate, scalar), f.resize(x, scalar))
            if d not in checked and not dim.inside(shape, size):
                valid = self._in_range(coordinate, size, dim.reach(shape))
                if valid.uniform:
                    shared, coordinate = (
                        f.both(shared, valid),
                        f.select(valid, coordinate, index(0)),
                    )
                else:
                    lanes = f.both(lanes, valid)
            term = f.scale(coordinate, strides[d])
            if not term.width:
                offset = f.add(offset, term)
            elif extra is None:
                extra = term
            else:
                scalar = max(extra.scalar, term.scalar)
                extra = f.add(f.resize(extra, scalar), f.resize(term, scalar))
        return Cells(f, self.buffers[buffer], buffer.dtype, offset, extra, lanes), shared

    def _in_range(self, coordinate: Reg, size: int, reach: tuple[int, int] | None) -> Reg:
        f = self.f
        if coordinate.step and size < 2**30 and reach and max(map(abs, reach)) < 2**31 + 2**30:
            coordinate = f.resize(coordinate, "i32")  # What wraps stays out of range.
        return f.compare("icmp ult", coordinate, index(size, coordinate.scalar))
