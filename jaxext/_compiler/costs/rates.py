"""The constants of the estimates, which count events and multiply each kind by its time."""

import collections
import math

from jaxext._compiler.machine import Machine

#: On one thread. `benchmarks/fit_costs.py` fits and writes these.
NANOSECONDS = {
    # In a kernel. An instruction works on one register.
    "kernel call": 310,
    "instruction": 0.18,
    "function instruction": 0.27,  # In `exp` and its kin, whose instructions wait for each other.
    "lone instruction": 0.12,  # On a scalar.
    "latency": 0.14,  # Each instruction of an operation, once more for each tile.
    "short row": 2.2,  # Of a tile that is not small, but has no axis to fill a vector.
    "stall": 0.6,  # A load, by an index, from a tile that was just stored.
    "reduce": 0.83,  # For each row.
    "lone fold": 6,  # Of the only row, so the rest of the step waits for it.
    "product": 0.22,
    "small instruction": 0.39,  # These three are on a small tile, which stays in registers.
    "small reduce": 3.2,
    "small product": 0.59,
    "gathered element": 0.26,
    "scattered element": 1.1,
    "picked row": 0.36,  # Of a gather or a scatter whose vectors run along rows.
    "turned element": 0.22,
    "near row": 0.57,  # Of an argument, of which a program takes a little from each of many rows.
    "far row": 0.41,
    "far byte": 0.013,
    "wake": 6900,
    "spilled byte": 0.0037,  # Of a tile that is too large for the first cache.
    "evicted byte": 0.07,  # Of one that is too large for the second.
    "called factorisation term": 0.016,  # Of LAPACK's, called for one matrix at a time.
    # In XLA. A thunk is a fusion that its runtime calls. In a loop compiled whole it is inline.
    "thunk": 28,
    "inline fusion": 1.3,
    "loop step": 7.8,
    "xla instruction": 0.6,
    "short row instruction": 0.11,  # For each element of a row that fills no vector.
    "scalar function": 5.6,
    "scalar instruction": 0.23,  # For each element of an array that fills no vector.
    "complex element": 0.27,
    "complex division": 5.7,
    "complex function": 11,
    "rearranged byte": 0.028,
    "transposed byte": 0.15,
    "indexed element": 1,
    "indexed byte": 0.028,  # Of the rest of a row that is gathered or scattered whole.
    "scatter index": 0.25,  # Each coordinate, with those along the axes of a batch.
    "reduced element": 0.39,
    "searched element": 1.3,  # In `argmax` and `argmin`.
    "small product term": 0.13,
    "ragged product": 14,  # Its short rows are stored under a mask, which the next load waits for.
    "comparison": 6.3,
    "integer comparison": 1.8,  # In a sort of one array of integers.
    "running element": 6.6,
    "short running element": 1.7,
    "window cell": 0.8,
    "inline convolution term": 0.95,
    # In XLA's libraries.
    "library call": 69,
    "library instruction": 0.27,
    "library reduced element": 0.26,
    "library row": 6.5,
    "library product": 0.25,
    "library matrix": 270,
    "factorisation term": 10,
    "large factorisation term": 0.016,
    "small factorisation term": 0.016,  # A kernel has its own code for these.
    "large product": 0.25,
    "convolution": 0.52,
    "thin convolution term": 4.2,
    "transform term": 0.19,
    "long transform term": 0.19,
    # On both sides.
    "call": 18000,
    "l1 byte": 0.0072,
    "l2 byte": 0.017,
    "l3 byte": 0.035,
    "memory byte": 0.19,
}
#: How many times as fast as XLA a kernel must look, for code with no loop and for a loop.
MARGIN, LOOP_MARGIN = 1.8, 1.0
#: A smaller difference between two estimates, in seconds, says too little to act on.
LEAST_SECONDS = 5e-6
#: A call of Python from XLA that does nothing.
CALLBACK_SECONDS = 4e-5

# The rest are in instructions. They concern threads, or differ too much between processors to be
# fitted on one, and were tuned on the kernels of `benchmarks/`.

#: The work that pays for waking a thread.
THREAD = 2**15
#: The work that pays for a part of a loop nest, which a thread that is awake takes.
PART = 2**13
#: How many operations a loop nest usually has, unless it is a product.
NEST = 3
#: A cache line that is cleared and merged, or that misses the cache.
LINE = 12
#: Asking which row partition a row, or one element, belongs to.
ROW_OWNER = 6
#: For each lane of a gather, and of a scatter.
GATHER, SCATTER = 0.7, 1.2
#: For each cell of a column, which has a cache line to itself. Threads take written lines from
#: each other.
COLUMN, WRITTEN_COLUMN = 3, 20
#: The wait for the total of a vector's lanes.
FOLD = 24
#: For each vector of a Fourier transform along its own vectors, which must be transposed.
FOLDING = 12
#: The wait for an instruction on floats, and for the start of a phase of a loop.
FLOAT_LATENCY, PHASE = 4, 60
#: A turn of a loop, a branch, or the start of a program.
CONTROL = 2
#: What lanes that diverge multiply work by, and gathers, which pay for the idle lanes too.
DIVERGENCE, DIVERGENT_GATHER = 1.5, 4
#: How much faster a more complex way must look: programs as lanes, and a schedule or stages.
LANES_GAIN, SCHEDULE_GAIN = 1.3, 1.2
#: The same for a loop in phases, and how many times its tapes' cost a part of a phase must save.
PHASES_GAIN, TAPE_GAIN = 1.15, 2

#: The number of each kind of event, on the thread that takes longest.
Load = collections.defaultdict[str, float]


def wanted_threads(instructions: float, programs: int, machine: Machine) -> int:
    """The threads that some work could keep busy."""
    return max(min(machine.cores, programs, int(instructions / THREAD)), 1)


def team_for(instructions: float, machine: Machine) -> int:
    """The threads of a team that one loop nest could keep busy."""
    return max(min(machine.cores, int(instructions / PART)), 1)


def add_load(total: Load, part: Load, times: float = 1) -> None:
    for kind, count in part.items():
        total[kind] += count * times


def add_traffic(load: Load, nbytes: int, machine: Machine, threads: int, times: int = 1) -> None:
    """Read or write an array. The threads have their own second caches, but not their own buses."""
    if 4 * nbytes <= machine.l1_bytes:
        load["l1 byte"] += times * nbytes
    elif 2 * nbytes <= machine.l2_bytes * threads:
        load["l2 byte"] += times * nbytes / threads
    else:
        kind = "l3 byte" if 2 * nbytes <= machine.l3_bytes else "memory byte"
        load[kind] += times * nbytes / math.sqrt(threads)


def seconds(load: Load) -> float:
    """NaN, which decides no comparison, if the load has an event of an unknown kind."""
    return 1e-9 * sum(NANOSECONDS.get(kind, math.nan) * count for kind, count in load.items())


def instructions(load: Load) -> float:
    return seconds(load) / instruction_seconds(1)


def instruction_seconds(count: float) -> float:
    return 1e-9 * NANOSECONDS["instruction"] * count
