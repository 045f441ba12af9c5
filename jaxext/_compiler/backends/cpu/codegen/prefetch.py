"""Ask early for the memory of a large buffer that later programs and iterations will touch.

The processor follows one steady stream well. It does not follow a list of indices, nor the short
bursts of a program that loads its block and then computes, nor the rows of a block of a wide array.
"""

import functools

import numpy as np

from jaxext._compiler.analysis import ownership, ragged
from jaxext._compiler.backends.cpu.codegen import arithmetic
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, index
from jaxext._compiler.backends.cpu.codegen.cells import Cells, Tile
from jaxext._compiler.backends.cpu.codegen.evaluator import Evaluator, Operands, Position
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.types import row_major

_INDICES_AHEAD = 16
_LONGEST_FORMULA = 40
_BYTES_AHEAD = 2**10
_ROW_BYTES_AHEAD = 2**12
_LARGEST_BLOCK = 2**14


class PrefetchingEvaluator(Evaluator):
    def __init__(self, f: Function, buffers: dict[Buffer, Tile], kernel: KernelIR) -> None:
        super().__init__(f, buffers, kernel)
        self.ahead = _INDICES_AHEAD  # How far it looks down a list. 0 turns prefetching off.
        self._inputs = set(kernel.inputs) - set(kernel.outputs)
        self._streams = ragged.streams(kernel)

    def prefetch(self, op: nodes.MemoryOp, position: Position, operands: Operands) -> None:
        f, place = self.f, op.place
        is_gather = any(x and x.width for x in operands)
        if not self.ahead or self.is_cached(place.buffer) or is_gather:
            return
        if op in self._streams:  # The processor follows a stream, unless its loads are masked.
            ahead = [None] * len(operands)
            shift = _BYTES_AHEAD // place.buffer.dtype.itemsize if place.mask else 0
        else:
            ahead = place.access.spread([self.upcoming(x, position) for x in place.indices])
            shift = _next_block(place) or _later_row(place)
        if any(ahead) or shift:
            operands = [later or x for later, x in zip(ahead, operands, strict=True)]
            offset = f.add(index(shift), self._offset(place, position, operands))
            self._cells(place.buffer, offset).prefetch(writes=not isinstance(op, nodes.LoadOp))

    def upcoming(self, x: Value, position: Position) -> Reg | None:
        """If `x` is computed from the entries of lists, its value a little further on in them."""
        f, formula = self.f, self._formula(x)

        @functools.cache
        def later(x: Value, position: tuple[Reg, ...]) -> Reg:
            position = self.own_position(x, position)
            if x not in formula:
                return self.value(x, position)
            if isinstance(op := x.op, nodes.ViewOp):
                return later(op.x, self.source_position(op, position))
            if isinstance(op, nodes.MapOp):
                args = [later(arg, position) for arg in op.args]
                return arithmetic.apply(f, op.fn, args, op.args[-1].dtype, x.dtype)
            assert isinstance(op, nodes.LoadOp)
            place, buffer = op.place, op.place.buffer
            operands = place.access.spread([self.value(y, position) for y in place.indices])
            at = f.add(self._offset(place, position, operands), index(self.ahead))
            at = f.intrinsic("umin", at.stepping(0), index(buffer.size - 1))
            return self._cells(buffer, at).load()

        is_uniform = all(p.uniform for p in self.own_position(x, position))
        return later(x, tuple(position)) if x in formula and is_uniform else None

    def _is_list(self, op: Op | None) -> bool:
        """Whether it reads a window of a long input, of any rank."""
        if not isinstance(op, nodes.LoadOp) or op.place.buffer not in self._inputs:
            return False
        is_long = op.place.buffer.size > 4 * _INDICES_AHEAD
        return is_long and all(x.size == 1 for x in op.place.indices)

    def _formula(self, x: Value) -> set[Value]:
        """The values on the way from lists to `x`. None, if it needs another tile or is long."""
        found: set[Value] = set()
        seen: set[Value] = set()

        def is_known(x: Value) -> bool:
            if x in seen:
                return True
            if self._is_list(x.op):
                found.add(x)
            elif isinstance(x.op, nodes.MapOp | nodes.ViewOp) and len(seen) < _LONGEST_FORMULA:
                seen.add(x)
                if not all(map(is_known, x.op.args)):
                    return False
                found.update([] if found.isdisjoint(x.op.args) else [x])
            else:
                return x.size == 1 or isinstance(x.op, nodes.IotaOp)
            return True

        return found if is_known(x) else set()

    def _offset(self, place: Place, position: Position, operands: Operands) -> Reg:
        """That of a lane's cell, whether or not it is in range."""
        f, offset, strides = self.f, index(0), row_major(place.buffer.shape)
        for dim, x, stride in zip(place.access.dims, operands, strides, strict=True):
            static = f.affine(dim.offset, dim.strides, position)
            offset = f.add(offset, f.scale(f.add(static, f.resize(x or index(0), "i64")), stride))
        return offset

    def _cells(self, buffer: Buffer, offset: Reg) -> Cells:
        return Cells(self.f, self.buffers[buffer].base, buffer.dtype, offset)


def _next_block(place: Place) -> int:
    """How many cells further on the same lane lies, a few turns of the innermost counter later."""
    affines, steps = ownership.affines(place), {}
    for affine, stride in zip(affines, row_major(place.buffer.shape), strict=True):
        for x, coefficient in affine.symbols if affine else ():
            steps[x] = steps.get(x, 0) + coefficient * stride
    nbytes = place.access.size * place.buffer.dtype.itemsize
    if not all(affines) or not steps or place.access.size == 1 or nbytes > _LARGEST_BLOCK:
        return 0
    innermost = max(steps, key=lambda x: (x.level, x.serial))
    clamp = innermost.args_of("min")  # Interior programs see their counter through one.
    is_counter = (clamp[0] if clamp else innermost).op is None
    return steps[innermost] * min(-(-_BYTES_AHEAD // nbytes), 8) if is_counter else 0


def _later_row(place: Place) -> int:
    """How many cells further on a later row of a large block lies, if there are gaps between."""
    access, strides = place.access, row_major(place.buffer.shape)
    axes = [a for a, n in enumerate(access.shape) if n > 1]
    if len(axes) < 2 or any(x.size > 1 for x in place.indices):
        return 0
    pitch, step = (int(np.dot([d.strides[a] for d in access.dims], strides)) for a in axes[-2:])
    length, itemsize = access.shape[axes[-1]], place.buffer.dtype.itemsize
    if step != 1 or pitch <= length or access.size * itemsize <= _LARGEST_BLOCK:
        return 0
    return pitch * -(-_ROW_BYTES_AHEAD // (length * itemsize))
