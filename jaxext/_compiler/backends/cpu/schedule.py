"""Divide the programs among threads, with no atomic instruction and the same bits on every run.

Programs that may run in any order either own their cells or accumulate. Along an axis where they
accumulate into the same cells, there are three ways: they run in order, or the axis is split and
each part gets private accumulators for those cells, or each thread runs all of them for its own
partition of the rows. The accumulators are merged in a fixed order. An estimate picks the mixture.

A long sum of floats gets more accumulators than threads, as a large total loses small terms.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxext._compiler.analysis import ownership, ragged
from jaxext._compiler.analysis.work import (
    GUESSED_TRIPS,
    own_work,
    program_work,
    trips,
    turns,
    vector_axis,
)
from jaxext._compiler.backends.cpu.codegen.loop_fusion import is_by_rows
from jaxext._compiler.backends.cpu.codegen.tile_plan import FusibleOp
from jaxext._compiler.backends.cpu.passes.destinations import most_partitions, split_destinations
from jaxext._compiler.costs import rates
from jaxext._compiler.ir.nodes import AtomicOp, Buffer, KernelIR, LoopOp, MemoryOp, Op, Value
from jaxext._compiler.ir.types import is_inexact
from jaxext._compiler.machine import Machine
from jaxext._compiler.passes.serialize import serialize

#: All the private accumulators of one call together stay under this.
PRIVATE_BYTES = 2**28
#: They also stay under twice the outputs, unless those of one thread stay under this. It limits
#: the accumulators that are only there for accuracy too, which must not depend on the caches.
_SMALL_BYTES = 2**20
_MOST_SPLIT_AXES = 3
#: A `while` may run so many times as long as guessed. If not, the call times itself and drops the
#: threads.
_LONGER = 4
#: The floats to add into one cell of an accumulator, and the bytes that the smallest one takes.
_TERMS_PER_COPY, COPY_ALIGNMENT = 1024, 128


@dataclasses.dataclass(frozen=True)
class Accumulators:
    """Each part along the grid's `axes` has its own, to be merged with `fn`."""

    fn: str
    axes: tuple[int, ...]
    count: int


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Each of `parts` is a range of the programs or, if there are `splits`, a box of the grid.

    Attributes:
        speed: How many times as fast as one thread it should be.
        wanted: The threads that its work could keep busy.
        splits: The parts along each axis of the grid.
        private: The first accumulator of a buffer is the buffer itself.
        partitions: If above 1, the first axis of the grid picks a partition of the outputs' rows.
        rising: Lists of offsets. Unless each rises from 0 or above, one thread runs all parts.
    """

    kernel: KernelIR
    threads: int
    parts: int
    speed: float
    wanted: int
    splits: tuple[int, ...] = ()
    private: Mapping[Buffer, Accumulators] = dataclasses.field(default_factory=dict)
    partitions: int = 1
    rising: tuple[Buffer, ...] = ()


def _misses(op: Op, machine: Machine) -> float:
    """The wait for the cache lines of a large buffer that the data picks, in instructions."""
    if not isinstance(op, MemoryOp) or op.place.buffer.nbytes <= 2 * machine.l2_bytes:
        return 0
    is_picked = not all(ownership.affines(op.place)) and is_by_rows(op.place)
    nbytes = op.place.access.size * op.place.buffer.dtype.itemsize
    return is_picked * rates.LINE * nbytes / machine.line_bytes


def instructions(kernel: KernelIR, machine: Machine) -> float:
    """The time of all the programs on one thread."""
    waits = sum(_misses(op, machine) * count for op, count in turns(kernel).items())
    return max((program_work(kernel) / machine.lanes + waits) * kernel.programs, 1)


def _by_partitions(kernel: KernelIR, machine: Machine) -> tuple[float, float]:
    """Of the time of one program: what row partitions divide up, and what each adds to the rest."""
    counts, divided, questions = turns(kernel), dict[Op, None](), 0
    for op in (op for buffer in kernel.outputs for op, _ in kernel.uses[buffer]):
        assert isinstance(op, AtomicOp)
        shape, size, has_rows = op.place.access.shape, op.place.access.size, is_by_rows(op.place)
        divided[op] = None
        rows = size // shape[vector_axis(shape)] if has_rows else max(size, 8) / machine.lanes
        questions += counts[op] * rows
        pending: list[Value] = [op.x] if has_rows else []
        while pending:  # Whole rows are skipped, with what is computed for them alone.
            x = pending.pop()
            if isinstance(x.op, FusibleOp) and x.size == size and x.op not in divided:
                divided[x.op] = None
                pending += x.op.operands
    times = ((own_work(op) / machine.lanes + _misses(op, machine)) * counts[op] for op in divided)
    return sum(times), rates.ROW_OWNER * questions


def _boxes(lengths: Sequence[int], most: int) -> Iterator[tuple[int, ...]]:
    """The ways to split some lengths into at most so many boxes."""
    if not lengths:
        yield ()
        return
    for n in range(1, min(lengths[0], most) + 1):
        yield from ((n, *rest) for rest in _boxes(lengths[1:], most // n))


def _shared(
    kernel: KernelIR, sums: Iterable[Buffer]
) -> tuple[dict[Buffer, set[int]], tuple[Buffer, ...]]:
    """The axes along which programs share each buffer, provided that some lists rise."""
    shared, rising = {}, {}
    for buffer in sums:
        axes = ownership.shared_axes(kernel, buffer)
        if axes and (found := ragged.runs(kernel, buffer)) and axes & found.axes:
            axes, rising[found.offsets] = axes - found.axes, None
        if axes:
            shared[buffer] = axes
    return shared, tuple(rising)


def _count(axes: Iterable[int], splits: Mapping[int, int]) -> int:
    """The accumulators of a buffer that programs share along some axes."""
    return math.prod(splits.get(axis, 1) for axis in axes)


def _for_accuracy(kernel: KernelIR, sums: Mapping[Buffer, str]) -> dict[Buffer, int]:
    """The accumulators that each long sum wants. Merging them is a sum too, and must be shorter."""
    counts, found = turns(kernel), {}
    for buffer, fn in sums.items():
        if fn == "add" and is_inexact(buffer.dtype) and buffer.size:
            added = sum(counts[op] * op.place.access.size for op, _ in kernel.uses[buffer])
            terms = added * kernel.programs // buffer.size
            if (count := min(terms // _TERMS_PER_COPY, math.isqrt(terms))) > 1:
                found[buffer] = count
    return found


def _finer(
    splits: Mapping[int, int],
    grid: Sequence[int],
    shared: Mapping[Buffer, set[int]],
    wishes: Mapping[Buffer, int],
) -> Mapping[int, int]:
    """Double the splits until the buffers have the accumulators that they want, or the limit."""
    for buffer in (b for b in wishes if b in shared):
        for axis in (a for a in splits if a in shared[buffer]):
            while _count(shared[buffer], splits) < wishes[buffer]:
                finer = {**splits, axis: 2 * splits[axis]}
                extra = {b: _count(axes, finer) - 1 for b, axes in shared.items()}
                nbytes = sum(n * max(b.nbytes, COPY_ALIGNMENT) for b, n in extra.items())
                if finer[axis] > grid[axis] or nbytes > _SMALL_BYTES:
                    break
                splits = finer
    return splits


def schedule(kernel: KernelIR, machine: Machine, output_bytes: int) -> Schedule:
    """`output_bytes` are those of the whole call, of which this kernel may be a stage."""
    grid, total = kernel.grid, instructions(kernel, machine)
    loops = (op for op in kernel.body.ops if isinstance(op, LoopOp))
    is_open = any(op.conditional and trips(op) == GUESSED_TRIPS for op in loops)
    wanted = rates.wanted_threads(total * (_LONGER if is_open else 1), kernel.programs, machine)
    sums = {b: fn for b in kernel.outputs if (fn := ownership.accumulation(kernel, b))}
    wishes = _for_accuracy(kernel, sums)
    shared, rising = _shared(kernel, sums) if wanted > 1 or wishes else ({}, ())

    def in_ranges(kernel: KernelIR, speed: float, partitions: int = 1) -> Schedule:
        threads = min(wanted, kernel.programs)
        parts = min(kernel.programs, 32 * threads) if threads > 1 else 1
        return Schedule(kernel, threads, parts, speed, wanted, partitions=partitions, rising=rising)

    if not shared:
        return in_ranges(kernel, wanted)
    contested = set().union(*shared.values())
    splittable = sorted(contested, key=lambda axis: -grid[axis])[:_MOST_SPLIT_AXES]
    owners = math.prod(n for axis, n in enumerate(grid) if axis not in contested)
    limit = most_partitions(kernel)
    each_program = _by_partitions(kernel, machine) if limit > 1 else (0, 0)
    divided, added = (n * kernel.programs for n in each_program)
    is_small = sum(buffer.nbytes for buffer in shared) <= _SMALL_BYTES
    allowed = PRIVATE_BYTES if is_small else min(2 * output_bytes, PRIVATE_BYTES)

    def options() -> Iterator[tuple[float, float, int, dict[int, int]]]:
        lengths = [limit, *(grid[a] for a in splittable)]
        for partitions, *box in _boxes(lengths, -(-wanted // owners) + 1):
            splits = dict(zip(splittable, box, strict=True))
            parts = owners * partitions * math.prod(box)
            nbytes = sum((_count(axes, splits) - 1) * b.nbytes for b, axes in shared.items())
            if nbytes <= allowed:
                each = total - divided + divided / partitions + added * (partitions > 1)
                each *= math.prod(-(-grid[a] // n) / grid[a] for a, n in splits.items()) / owners
                merging = rates.LINE * nbytes / machine.line_bytes / min(parts, wanted)
                time = each * -(-parts // wanted) + merging
                # Memory and repeated work must earn their place.
                doubts = (parts > owners) + (nbytes > 2 * output_bytes)
                yield time * rates.SCHEDULE_GAIN**doubts, time, partitions, splits

    _, time, partitions, splits = min(options(), key=lambda option: option[0])
    splits, first = _finer(splits, grid, shared, wishes), int(partitions > 1)
    kernel = split_destinations(kernel, partitions) if first else kernel
    if math.prod(splits.values()) == 1:
        kernel = serialize(kernel, {a + first for a in contested}) if wanted > 1 else kernel
        return in_ranges(kernel, total / time, partitions)
    counts = [partitions] * first
    counts += [splits.get(a, 1) if a in contested else n for a, n in enumerate(grid)]
    private = {}
    for buffer, axes in shared.items():
        if split := tuple(sorted(a + first for a in axes if counts[a + first] > 1)):
            private[buffer] = Accumulators(sums[buffer], split, _count(axes, splits))
    parts = math.prod(counts)
    layout = tuple(counts), private, partitions, rising
    return Schedule(kernel, min(wanted, parts), parts, total / time, wanted, *layout)
