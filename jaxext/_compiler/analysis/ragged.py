"""Find the buffers of which each program keeps to the run from `offsets[i]` to `offsets[i + 1]`.

That is how CSR matrices and ragged batches are read. The runs do not overlap if the offsets start
at 0 or above and never fall, which can only be checked when the kernel runs.
"""

import collections
from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Affine, Buffer, KernelIR, Op, Use, Value

_DEEPEST = 8

#: A sum of scalars with integer factors, modulo the range of its type. `None` stands for 1.
_Sum = dict[Value | None, int]


class OwnedRuns(NamedTuple):
    """Programs that differ along these grid `axes` have different runs."""

    offsets: Buffer
    axes: set[int]


def _sum(*terms: tuple[Value, int]) -> _Sum:
    total: _Sum = collections.Counter()

    def add(x: Value, factor: int, depth: int) -> None:
        op = x.op if isinstance(x.op, nodes.MapOp) and depth < _DEEPEST else None
        if (number := x.number) is not None:
            total[None] += factor * int(number)
        elif op and op.fn in ("add", "sub"):
            add(op.args[0], factor, depth + 1)
            add(op.args[1], factor if op.fn == "add" else -factor, depth + 1)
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


def _start(kernel: KernelIR, loop: nodes.LoopOp) -> Value | None:
    """The offset from which a loop counts to the next one."""
    count = _sum((loop.count, 1))
    if loop.conditional or sorted(count.values()) != [-1, 1]:
        return None
    start, end = sorted(count, key=count.__getitem__)
    if end and start in (both := end.args_of("max")):
        end = both[both[0] is start]
    first, last = _entry(kernel, start), _entry(kernel, end)
    return start if first and last == (first[0], first[1] + Affine(1)) else None


def _kept_to(kernel: KernelIR, use: Use) -> set[tuple[int, Value]]:
    """The dimensions along which an operation stays in a run, each with the start of that."""
    access, found = use.op.place.access, set()
    for loop in nodes.loops_among(use.parents):
        if (start := _start(kernel, loop)) is None:
            continue
        for d, x in enumerate(access.spread(use.op.place.indices)):
            if x and x.dtype == start.dtype and access.dims[d].span(access.shape) == (0, 0):
                forwards = _sum((x, 1), (start, -1), (loop.counter, -1))
                backwards = _sum((x, 1), (start, -1), (loop.counter, 1), (loop.count, -1))
                if not forwards or backwards == {None: -1}:
                    found.add((d, start))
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
