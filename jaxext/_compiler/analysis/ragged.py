"""Find the buffers of which each program keeps to the run from `offsets[i]` to `offsets[i + 1]`.

That is how CSR matrices and ragged batches are read, a cell at a time or in masked chunks. The runs
do not overlap if the offsets rise from 0 to `highest`, which can only be checked when it runs.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Affine, Buffer, KernelIR, LoopOp, Op, Use, Value
from jaxext._compiler.ir.types import Bounds

_DEEPEST, _MOST_PARTS = 8, 32

#: A sum of values with integer factors, modulo the range of its type. `None` stands for 1.
_Sum = dict[Value | None, int]


class OwnedRuns(NamedTuple):
    """Programs that differ along these grid `axes` have different runs."""

    offsets: Buffer
    axes: set[int]


def highest(dtype: np.dtype) -> int:
    """The last offset leaves room, so that an index that overflows is out of range."""
    return int(np.iinfo(dtype).max) // 4 * 3


def _sum(*terms: tuple[Value, int]) -> _Sum:
    total: _Sum = collections.Counter()

    def add(x: Value, factor: int, depth: int) -> None:
        op = x.op if isinstance(x.op, nodes.MapOp) and depth < _DEEPEST else None
        if (number := x.number) is not None:
            total[None] += factor * int(number)
        elif op and op.fn in ("add", "sub"):
            add(op.args[0], factor, depth + 1)
            add(op.args[1], factor if op.fn == "add" else -factor, depth + 1)
        elif op and op.fn == "mul" and any(y.number is not None for y in op.args):
            y, scale = sorted(op.args, key=lambda y: y.number is not None)
            add(y, factor * int(scale.number or 0), depth + 1)
        elif op and op.fn == "convert" and _has_same_bits(x, op.args[0]):
            add(op.args[0], factor, depth + 1)
        else:
            total[x] += factor

    for x, factor in terms:
        add(x, factor, 0)
    return {x: factor for x, factor in total.items() if factor}


def _has_same_bits(x: Value, y: Value) -> bool:
    return y.dtype.kind in "iu" and x.dtype.itemsize == y.dtype.itemsize


def _entry(kernel: KernelIR, x: Value | None) -> tuple[Buffer, Affine] | None:
    """The list that a scalar was read from, and where."""
    if not x or x.shape or x.dtype.kind != "i" or not isinstance(x.op, nodes.LoadOp):
        return None
    place, buffer = x.op.place, x.op.place.buffer
    is_list = len(buffer.shape) == 1 and buffer in kernel.inputs and buffer not in kernel.outputs
    if not is_list or place.mask or not place.is_inside:
        return None
    (at,) = ownership.affines(place)
    return at and (buffer, at)


def _start(kernel: KernelIR, length: _Sum) -> Value | None:
    """The offset from which it is some length to the next one."""
    if sorted(length.values()) != [-1, 1]:
        return None
    start, end = sorted(length, key=length.__getitem__)
    if end and start in (both := end.args_of("max")):
        end = both[both[0] is start]
    first, last = _entry(kernel, start), _entry(kernel, end)
    return start if first and last == (first[0], first[1] + Affine(1)) else None


def _counted_starts(kernel: KernelIR, x: Value, loops: Sequence[LoopOp]) -> Iterator[Value]:
    """Those of the runs through which a loop counts an index."""
    for loop in loops:
        if not loop.conditional and (start := _start(kernel, _sum((loop.count, 1)))):
            forwards = _sum((x, 1), (start, -1), (loop.counter, -1))
            backwards = _sum((x, 1), (start, -1), (loop.counter, 1), (loop.count, -1))
            if not forwards or backwards == {None: -1}:
                yield start


def _tests(mask: Value, index: Value) -> Iterator[tuple[Value, Value, Value]]:
    """The first parts `a < limit` of a mask, each after the index as it is in the lanes of `a`."""
    pending = collections.deque([(mask, index)])
    for _ in range(_MOST_PARTS):
        if not pending:
            return
        part, x = pending.popleft()
        source, view = x.as_view()
        if both := part.args_of("and"):
            pending += [(y, x) for y in both]
        elif isinstance(op := part.op, nodes.ViewOp) and op.access == view:
            pending += [(op.x, source)] if op.x.shape == source.shape else []
        elif less := part.args_of("lt") or part.args_of("gt")[::-1]:
            if less[0].shape == x.shape and not less[1].shape and less[0].dtype == x.dtype:
                yield x, less[0], less[1]


def _masked_starts(
    kernel: KernelIR, index: Value, mask: Value, size: int, loops: Sequence[LoopOp]
) -> Iterator[Value]:
    """Those of the runs in which an index starts, and at whose ends a mask cuts it off."""
    for x, tested, limit in _tests(mask, index):
        for start in [y for y, factor in _sum((x, 1)).items() if y and factor == 1]:
            distance = _sum((x, 1), (start, -1))
            length = _sum((limit, 1), (start, -int(tested is x)))
            if start is _start(kernel, length) and (tested is x or _sum((tested, 1)) == distance):
                low, high = _reach([(x, 1), (start, -1)], loops)
                if low >= 0 and highest(x.dtype) + high + size < 2 ** (8 * x.dtype.itemsize):
                    yield start


def _reach(terms: list[tuple[Value, int]], loops: Sequence[LoopOp]) -> Bounds:
    """The bounds of a sum. A loop that counts down has `count - 1 - counter` at 0 or above."""
    low = high = const = 0
    for loop in loops:
        if (factor := _sum(*terms).get(loop.counter, 0)) < 0:
            terms = [*terms, (loop.counter, -factor), (loop.count, factor)]
            const, high = const - factor, high - factor * loop.counter.bounds[1]
    for x, factor in _sum(*terms).items():
        ends = [factor * end for end in (x.bounds if x else (1, 1))]
        low, high = low + min(ends), high + max(ends)
    return low + const, high + const


def _kept_to(kernel: KernelIR, use: Use) -> set[tuple[int, Value]]:
    """The dimensions along which an operation stays in a run, each with the start of that."""
    place, loops, found = use.op.place, nodes.loops_among(use.parents), set()
    for d, x in enumerate(place.access.spread(place.indices)):
        if x and place.access.dims[d].span(place.access.shape) == (0, 0):
            starts = [*_counted_starts(kernel, x, loops)]
            if place.mask:
                starts += _masked_starts(kernel, x, place.mask, place.buffer.shape[d], loops)
            found.update((d, start) for start in starts if start.dtype == x.dtype)
    return found


def streams(kernel: KernelIR) -> set[Op]:
    """The operations that go through a buffer's first dimension, one run after the other."""
    uses = (use for buffer in kernel.arguments for use in kernel.uses[buffer])
    return {use.op for use in uses if any(d == 0 for d, _ in _kept_to(kernel, use))}


def runs(kernel: KernelIR, buffer: Buffer) -> OwnedRuns | None:
    each = [_kept_to(kernel, use) for use in kernel.uses[buffer]]
    common = set.intersection(*each) if each else set()
    if not common:
        return None
    _, start = min(common, key=lambda pair: (pair[0], pair[1].serial))
    assert isinstance(start.op, nodes.LoadOp)
    told = ownership.told(kernel.body.params, [start.op.place])
    return OwnedRuns(start.op.place.buffer, {axis for axis, is_told in enumerate(told) if is_told})
