"""Ask early for the memory of a large buffer that later programs and iterations will touch.

The processor follows one steady stream well. It does not follow a list of indices, nor the short
bursts of a program that loads its block and then computes, nor the rows of a block of a wide array.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Protocol, TypeGuard

from jaxext._compiler.analysis import ownership
from jaxext._compiler.backends.cpu.codegen import arithmetic
from jaxext._compiler.backends.cpu.codegen.asm import Function, Reg, index
from jaxext._compiler.backends.cpu.codegen.cells import Cells, row_major
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Buffer, Op, Place, Value
from jaxext._compiler.machine import GENERIC
from jaxext.primitives.access import Dim

INDICES_AHEAD = 16
_LONGEST_FORMULA = 40
_BYTES_AHEAD = 2**10
_ROW_BYTES_AHEAD = 2**12
_LARGEST_BLOCK = 2**14


class LaneEvaluator(Protocol):
    """What evaluates tiles."""

    f: Function
    inputs: Collection[Buffer]
    buffers: dict[Buffer, Reg]
    ahead: int

    def value(self, x: Value, position: Sequence[Reg]) -> Reg: ...

    def affine(self, dim: Dim, position: Sequence[Reg]) -> Reg: ...


def _is_list(evaluator: LaneEvaluator, op: Op | None) -> TypeGuard[nodes.LoadOp]:
    """Whether it reads a window of a long input, of any rank."""
    if not isinstance(op, nodes.LoadOp) or op.place.buffer not in evaluator.inputs:
        return False
    return op.place.buffer.size > 4 * INDICES_AHEAD and all(x.size == 1 for x in op.place.indices)


def _formula(evaluator: LaneEvaluator, x: Value) -> set[Value]:
    """The values on the way from lists to `x`. None, if it needs another tile or is long."""
    found: set[Value] = set()
    seen: set[Value] = set()

    def is_known(x: Value) -> bool:
        if x in seen:
            return True
        if _is_list(evaluator, x.op):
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


def upcoming(evaluator: LaneEvaluator, x: Value, position: Sequence[Reg]) -> Reg | None:
    """If `x` is computed from the entries of lists, its value a little further on in them."""
    f, formula = evaluator.f, _formula(evaluator, x)

    @functools.cache
    def later(x: Value, position: tuple[Reg, ...]) -> Reg:
        position = tuple(p if n > 1 else index(0) for p, n in zip(position, x.shape, strict=False))
        if x not in formula:
            return evaluator.value(x, position)
        if isinstance(op := x.op, nodes.ViewOp):
            return later(op.x, tuple(evaluator.affine(dim, position) for dim in op.access.dims))
        if isinstance(op, nodes.MapOp):
            args = [later(arg, position) for arg in op.args]
            return arithmetic.apply(f, op.fn, args, op.args[-1].dtype, x.dtype)
        assert isinstance(op, nodes.LoadOp)
        place, buffer = op.place, op.place.buffer
        operands = place.access.spread([evaluator.value(y, position) for y in place.indices])
        at = f.add(_cell(evaluator, place, position, operands), index(evaluator.ahead))
        at = f.intrinsic("umin", at.stepping(0), index(buffer.size - 1))
        return Cells(f, evaluator.buffers[buffer], x.dtype, at).load()

    is_uniform = all(p.uniform or n == 1 for p, n in zip(position, x.shape, strict=False))
    return later(x, tuple(position)) if x in formula and is_uniform else None


def _cell(
    evaluator: LaneEvaluator, place: Place, position: Sequence[Reg], operands: Sequence[Reg | None]
) -> Reg:
    """The offset of a lane's cell, whether or not that is in range."""
    f, offset = evaluator.f, index(0)
    strides = row_major(place.buffer.shape)
    for dim, x, stride in zip(place.access.dims, operands, strides, strict=True):
        coordinate = f.add(evaluator.affine(dim, position), f.resize(x or index(0), "i64"))
        offset = f.add(offset, f.scale(coordinate, stride))
    return offset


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
    pitch, step = (
        sum(dim.strides[a] * n for dim, n in zip(access.dims, strides, strict=True))
        for a in axes[-2:]
    )
    length, itemsize = access.shape[axes[-1]], place.buffer.dtype.itemsize
    if step != 1 or pitch <= length or access.size * itemsize <= _LARGEST_BLOCK:
        return 0
    return pitch * -(-_ROW_BYTES_AHEAD // (length * itemsize))


def prefetch(
    evaluator: LaneEvaluator,
    op: nodes.MemoryOp,
    position: Sequence[Reg],
    operands: Sequence[Reg | None],
) -> None:
    f, place, buffer = evaluator.f, op.place, op.place.buffer
    # A larger cache has not been shown to make the hints needless for larger buffers.
    is_cached = buffer.nbytes < 2 * min(f.target.l2_bytes, GENERIC.l2_bytes)
    if not evaluator.ahead or is_cached or any(x and x.width for x in operands):
        return
    ahead = place.access.spread([upcoming(evaluator, x, position) for x in place.indices])
    offset = index(_next_block(place) or _later_row(place))
    if not any(ahead) and not offset.number:
        return
    operands = [later or x for later, x in zip(ahead, operands, strict=True)]
    offset = f.add(offset, _cell(evaluator, place, position, operands))
    Cells(f, evaluator.buffers[buffer], buffer.dtype, offset).prefetch(
        not isinstance(op, nodes.LoadOp)
    )
