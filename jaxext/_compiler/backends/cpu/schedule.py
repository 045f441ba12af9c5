"""Share the programs among threads, with no atomic instruction and the same bits on every run.

Programs that may run in any order either own their cells or accumulate. Along an axis where they
accumulate into the same cells, there are three ways: they run in order, or the axis is cut and each
piece gets a private copy of those cells, or each thread runs all of them for its own share of the
cells. The copies are merged in a fixed order. A guess of the time picks the mixture.

A long sum of floats gets more copies than its threads need, as a large total loses small terms.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.work import own_work, trips, vector_axis, work
from jaxext._compiler.backends.cpu import ragged
from jaxext._compiler.backends.cpu.codegen.loop_fusion import is_by_rows
from jaxext._compiler.backends.cpu.codegen.tile_plan import FusibleOp
from jaxext._compiler.backends.cpu.passes.destinations import most_shares, split_destinations
from jaxext._compiler.ir.nodes import AtomicOp, Buffer, KernelIR, MemoryOp, Op, Value, loops_among
from jaxext._compiler.ir.types import is_inexact
from jaxext._compiler.passes.serialize import serialize

#: All the private copies of one call together stay under this.
PRIVATE_BYTES = 2**28
#: They also stay under twice the outputs, unless a thread's copies fit in this much of its cache.
_CACHED_BYTES = 2**20
_WORK_PER_THREAD = 2**19
#: The work for a byte of a copy, for a byte that misses the cache, and of asking whose a row is.
_COPY_WORK, _MISS_WORK, _ASKING_WORK = 3, 3, 96
_MOST_CUT_AXES = 3
_GAIN = 1.2
#: The floats to add into one cell of a copy, and the bytes that the smallest copy takes.
_TERMS_PER_COPY, COPY_ALIGNMENT = 1024, 128


@dataclasses.dataclass(frozen=True)
class Copies:
    """Each piece along the grid's `axes` has a copy, to be merged with `fn`."""

    fn: str
    axes: tuple[int, ...]
    count: int


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Each of `parts` is a range of the programs or, if there are `cuts`, a box of the grid.

    Attributes:
        cuts: The pieces along each axis of the grid.
        private: The first copy of a buffer is the buffer itself.
        shares: If above 1, the first axis of the grid picks a share of the outputs' cells.
        rising: Lists of offsets. Unless each rises from 0 or above, one thread runs all parts.
        speed: How many times as fast as one thread it should be.
        wanted: The threads that its work could keep busy.
    """

    kernel: KernelIR
    threads: int
    parts: int
    speed: float
    wanted: int
    cuts: tuple[int, ...] = ()
    private: Mapping[Buffer, Copies] = dataclasses.field(default_factory=dict)
    shares: int = 1
    rising: tuple[Buffer, ...] = ()


def _turns(kernel: KernelIR) -> dict[Op, int]:
    return {op: math.prod(map(trips, loops_among(parents))) for op, parents in kernel.sites}


def _misses(op: Op) -> int:
    """The wait for the cache lines of a large buffer that the data picks."""
    if not isinstance(op, MemoryOp) or op.place.buffer.nbytes <= 2 * _CACHED_BYTES:
        return 0
    is_picked = not all(ownership.affines(op.place)) and is_by_rows(op.place)
    return _MISS_WORK * op.place.access.size * op.place.buffer.dtype.itemsize * is_picked


def total_work(kernel: KernelIR) -> int:
    waits = sum(_misses(op) * turns for op, turns in _turns(kernel).items())
    return max((work(kernel.body) + waits) * kernel.programs, 1)


def _by_shares(kernel: KernelIR) -> tuple[int, int]:
    """Of the work of one program: what its shares divide up, and what each adds to the rest."""
    turns, divided, added = _turns(kernel), set(), 0
    for op in (op for buffer in kernel.outputs for op, _ in kernel.uses[buffer]):
        assert isinstance(op, AtomicOp)
        shape, size, has_rows = op.place.access.shape, op.place.access.size, is_by_rows(op.place)
        divided.add(op)
        added += turns[op] * (
            _ASKING_WORK * size // shape[vector_axis(shape)] if has_rows else 6 * max(size, 8)
        )
        pending: list[Value] = [op.x] if has_rows else []
        while pending:  # Whole rows are skipped, with what is computed for them alone.
            x = pending.pop()
            if isinstance(x.op, FusibleOp) and x.size == size and x.op not in divided:
                divided.add(x.op)
                pending += x.op.operands
    return sum((own_work(op) + _misses(op)) * turns[op] for op in divided), added


def _boxes(lengths: Sequence[int], most: int) -> Iterator[tuple[int, ...]]:
    """The ways to cut some lengths into at most so many boxes."""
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


def _copies(axes: Iterable[int], cuts: Mapping[int, int]) -> int:
    """Of a buffer that programs share along some axes."""
    return math.prod(cuts.get(axis, 1) for axis in axes)


def _accurate_copies(kernel: KernelIR, sums: Mapping[Buffer, str]) -> dict[Buffer, int]:
    """How many copies each long sum wants. Merging them is a sum too, so it must not be longer."""
    turns, found = _turns(kernel), {}
    for buffer, fn in sums.items():
        if fn == "add" and is_inexact(buffer.dtype) and buffer.size:
            lanes = sum(turns[op] * op.place.access.size for op, _ in kernel.uses[buffer])
            terms = lanes * kernel.programs // buffer.size
            if (count := min(terms // _TERMS_PER_COPY, math.isqrt(terms))) > 1:
                found[buffer] = count
    return found


def _finer(
    cuts: Mapping[int, int],
    grid: Sequence[int],
    shared: Mapping[Buffer, set[int]],
    wishes: Mapping[Buffer, int],
) -> Mapping[int, int]:
    """Double the cuts until the buffers have the copies that they want, or those fill the cache."""
    for buffer in (b for b in wishes if b in shared):
        for axis in (a for a in cuts if a in shared[buffer]):
            while _copies(shared[buffer], cuts) < wishes[buffer] and 2 * cuts[axis] <= grid[axis]:
                finer = {**cuts, axis: 2 * cuts[axis]}
                nbytes = sum(
                    (_copies(shared[b], finer) - 1) * max(b.nbytes, COPY_ALIGNMENT) for b in shared
                )
                if nbytes > _CACHED_BYTES:
                    break
                cuts = finer
    return cuts


def schedule(kernel: KernelIR, cores: int, output_bytes: int) -> Schedule:
    """`output_bytes` are those of the whole call, of which this kernel may be a stage."""
    grid, total = kernel.grid, total_work(kernel)
    wanted = max(min(cores, kernel.programs, total // _WORK_PER_THREAD), 1)
    sums = {b: fn for b in kernel.outputs if (fn := ownership.accumulation(kernel, b))}
    wishes = _accurate_copies(kernel, sums)
    shared, rising = _shared(kernel, sums) if wanted > 1 or wishes else ({}, ())

    def in_ranges(kernel: KernelIR, speed: float, shares: int = 1) -> Schedule:
        threads = min(wanted, kernel.programs)
        parts = min(kernel.programs, 32 * threads) if threads > 1 else 1
        return Schedule(kernel, threads, parts, speed, wanted, shares=shares, rising=rising)

    if not shared:
        return in_ranges(kernel, wanted)
    contested = set().union(*shared.values())
    cuttable = sorted(contested, key=lambda axis: -grid[axis])[:_MOST_CUT_AXES]
    owners = math.prod(n for axis, n in enumerate(grid) if axis not in contested)
    limit = most_shares(kernel)
    divided, added = (n * kernel.programs for n in _by_shares(kernel)) if limit > 1 else (0, 0)
    is_cached = sum(buffer.nbytes for buffer in shared) <= _CACHED_BYTES
    allowed = PRIVATE_BYTES if is_cached else min(2 * output_bytes, PRIVATE_BYTES)

    def options() -> Iterator[tuple[float, float, int, dict[int, int]]]:
        for shares, *box in _boxes([limit, *(grid[a] for a in cuttable)], -(-wanted // owners) + 1):
            cuts, parts = dict(zip(cuttable, box, strict=True)), owners * shares * math.prod(box)
            if (
                nbytes := sum((_copies(shared[b], cuts) - 1) * b.nbytes for b in shared)
            ) <= allowed:
                each = total - divided + divided / shares + added * (shares > 1)
                each *= math.prod(-(-grid[a] // n) / grid[a] for a, n in cuts.items()) / owners
                time = each * -(-parts // wanted) + _COPY_WORK * nbytes / min(parts, wanted)
                # Memory and repeated work must earn their place.
                doubts = (parts > owners) + (nbytes > 2 * output_bytes)
                yield time * _GAIN**doubts, time, shares, cuts

    _, time, shares, cuts = min(options(), key=lambda option: option[0])
    cuts, first = _finer(cuts, grid, shared, wishes), int(shares > 1)
    kernel = split_destinations(kernel, shares) if first else kernel
    if math.prod(cuts.values()) == 1:
        kernel = serialize(kernel, {a + first for a in contested}) if wanted > 1 else kernel
        return in_ranges(kernel, total / time, shares)
    pieces = [shares] * first + [
        cuts.get(a, 1) if a in contested else n for a, n in enumerate(grid)
    ]
    private = {}
    for buffer, axes in shared.items():
        if cut := tuple(sorted(a + first for a in axes if pieces[a + first] > 1)):
            private[buffer] = Copies(sums[buffer], cut, math.prod(pieces[a] for a in cut))
    parts = math.prod(pieces)
    layout = tuple(pieces), private, shares, rising
    return Schedule(kernel, min(wanted, parts), parts, total / time, wanted, *layout)
