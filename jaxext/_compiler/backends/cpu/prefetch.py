"""Ask early for the memory of a large buffer that later programs and iterations will touch.

The processor follows one steady stream well. It does not follow a list of indices, nor the short
bursts of a program that loads its block and then computes.
"""

from collections.abc import Sequence
from typing import Protocol

from jaxext._compiler.analysis import ownership
from jaxext._compiler.backends.cpu.asm import Function, Reg, index
from jaxext._compiler.backends.cpu.cells import Cells, row_major
from jaxext._compiler.ir.nodes import Buffer, LoadOp, MemoryOp, Place, Value, ViewOp
from jaxext.primitives.access import Dim

_LARGE_BYTES = 2**21
_INDICES_AHEAD = 16
_BYTES_AHEAD = 2**10
_LARGEST_BLOCK = 2**14


class LaneEvaluator(Protocol):
    """What evaluates tiles."""

    f: Function
    inputs: Sequence[Buffer]
    buffers: dict[Buffer, Reg]

    def value(self, x: Value, position: Sequence[Reg]) -> Reg: ...

    def affine(self, dim: Dim, position: Sequence[Reg]) -> Reg: ...


def _upcoming(evaluator: LaneEvaluator, x: Value, position: Sequence[Reg]) -> Reg | None:
    """If `x` is read from a list of indices, the entry a little further on in that list."""
    f, position = (
        evaluator.f,
        [p if n > 1 else index(0) for p, n in zip(position, x.shape, strict=False)],
    )
    if isinstance(view := x.op, ViewOp):
        inner = [evaluator.affine(dim, position) for dim in view.access.dims]
        return _upcoming(evaluator, view.x, inner)
    if (
        not isinstance(op := x.op, LoadOp)
        or len(op.place.buffer.shape) != 1
        or any(y.size > 1 for y in op.place.indices)
    ):
        return None
    buffer, at = op.place.buffer, evaluator.affine(op.place.access.dims[0], position)
    for y in op.place.indices:
        at = f.add(at, f.resize(evaluator.value(y, position), "i64"))
    if not at.uniform or buffer not in evaluator.inputs:
        return None
    at = f.intrinsic("umin", f.add(at, index(_INDICES_AHEAD)), index(buffer.size - 1))
    return Cells(f, evaluator.buffers[buffer], x.dtype, at).load()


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


def prefetch(
    evaluator: LaneEvaluator, op: MemoryOp, position: Sequence[Reg], operands: Sequence[Reg | None]
) -> None:
    f, place, buffer = evaluator.f, op.place, op.place.buffer
    if buffer.nbytes < _LARGE_BYTES or any(x and x.width for x in operands):
        return
    ahead = place.access.spread([_upcoming(evaluator, x, position) for x in place.indices])
    offset = index(_next_block(place))
    if not any(ahead) and not offset.number:
        return
    for dim, later, x, stride in zip(
        place.access.dims, ahead, operands, row_major(buffer.shape), strict=True
    ):
        coordinate = f.add(evaluator.affine(dim, position), f.resize(later or x or index(0), "i64"))
        offset = f.add(offset, f.scale(coordinate, stride))
    Cells(f, evaluator.buffers[buffer], buffer.dtype, offset).prefetch(not isinstance(op, LoadOp))
