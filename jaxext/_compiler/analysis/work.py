"""Count the instructions of operations on a CPU. `costs/` turns such counts into times.

Derivatives use the counts too, so they are the same on every machine.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

from jaxext import _compat
from jaxext._compiler.analysis.ownership import along_lanes
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, KernelIR, Op
from jaxext._compiler.ir.types import U32, Shape, row_major
from jaxext._compiler.machine import GENERIC

#: The instructions of the functions that take more than one.
INSTRUCTIONS = {"div": 4, "rem": 12, "sqrt": 4, "rsqrt": 8, "convert": 2, "nextafter": 12}
INSTRUCTIONS |= dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh"), 16)
INSTRUCTIONS |= dict.fromkeys(("sin", "cos", "atan2"), 32) | {"pow": 80}
#: Those that round a result to a narrow float.
ROUNDING = 7
#: These need no rounding.
ON_SIGN_BIT = "abs", "neg"
GUESSED_TRIPS = 16
_ON_INTEGERS: dict[str, Callable[..., int]] = {"min": min, "max": max, "convert": int}
_ON_INTEGERS |= {name: getattr(operator, name) for name in ("add", "sub", "mul")}
#: A small tile has at most so many cells, and no row as long as this.
SMALL_CELLS, LONG_ROW = 64, 8
#: So is one of this many whose longer rows end in part of a vector.
_RAGGED_CELLS = 32
#: Rows of up to so many cells are moved as whole vectors, and then shuffled: those that the data
#: picks, and those that lie end to end.
PICKED_ROW, SHORT_ROW = 4, LONG_ROW - 1
#: An index that takes at most so many values is compared with each.
MOST_CASES = 8


def vector_axis(shape: Sequence[int]) -> int:
    """The axis along which a tile is vectorised: the last long one, or else the longest.

    So a tile agrees with its columns, and its vectors lie close together in an argument. It is -1
    for a single cell.
    """
    enough = max(min(max(shape, default=0), LONG_ROW), 2)
    return max((a for a, n in enumerate(shape) if n >= enough), default=-1)


def keeps_vectors(old: Shape, new: Shape) -> bool:
    """Whether a reshape leaves the vector axis whole, and only regroups the axes on either side."""
    a, b = vector_axis(old), vector_axis(new)
    if min(a, b) < 0 or is_small_tile(old) or is_small_tile(new):
        return False
    return old[a] == new[b] and math.prod(old[:a]) == math.prod(new[:b])


def vectors(shape: Sequence[int], lanes: int) -> int:
    """The vectors that cover a tile, however full they are."""
    length = shape[axis] if (axis := vector_axis(shape)) >= 0 else 1
    return math.prod(shape) // length * -(-length // lanes)


def turns_rows(view: nodes.ViewOp) -> bool:
    """Whether a view runs down the columns of its source."""
    own, theirs = vector_axis(view.result.shape), vector_axis(view.x.shape)
    return own >= 0 and any(
        dim.strides[own] for d, dim in enumerate(view.access.dims) if d != theirs
    )


def keeps_lanes(view: nodes.ViewOp) -> bool:
    """Whether a view only adds or drops axes of length 1."""
    x, y = view.x, view.result
    pairs = zip(view.access.dims, x.shape, strict=True)
    axes = [dim.strides.index(1) for dim, n in pairs if n > 1 and 1 in dim.strides]
    return x.size == y.size and axes == [a for a, n in enumerate(y.shape) if n != 1]


def is_scattered(place: nodes.Place) -> bool:
    """Whether the data picks a cell for each lane of a vector."""
    axis = vector_axis(place.access.shape)
    return any(x.shape and x.shape[axis] > 1 and not along_lanes(x) for x in place.indices)


def is_occasional(op: Op | None) -> bool:
    """Whether it is a store that a step may skip whole, as that of a checkpoint."""
    return isinstance(op, nodes.StoreOp) and op.place.mask is not None and op.place.mask.size == 1


def vector_stride(place: nodes.Place) -> int:
    """How far apart the cells of a vector lie in an argument, or in any row-major buffer."""
    if (axis := vector_axis(place.access.shape)) < 0:
        return 0
    access, total = place.access, 0
    pitches = row_major(place.buffer.shape)
    for dim, x, pitch in zip(access.dims, access.spread(place.indices), pitches, strict=True):
        run = along_lanes(x) if x and x.shape else None
        total += (dim.strides[axis] + (run.stride(axis) if run else 0)) * pitch
    return total


@functools.lru_cache(maxsize=2**12)
def is_small_tile(shape: Shape) -> bool:
    """Whether its rows are so few, and fill vectors so badly, that they best lie end to end."""
    if (size := math.prod(shape)) <= 1:
        return False
    row = shape[vector_axis(shape)]
    return size <= (SMALL_CELLS if row < LONG_ROW else _RAGGED_CELLS if row % LONG_ROW else 0)


def small_exponent(op: Op) -> float:
    """That of a power which a few products and a root can compute, and otherwise 0."""
    if (
        not isinstance(op, nodes.MapOp)
        or op.fn != "pow"
        or op.result.dtype.name not in ("float32", "float64")
    ):
        return 0
    exponent = float(op.args[1].number or 0)
    return exponent if abs(exponent) <= 3 and (2 * exponent).is_integer() else 0


def own_cost(op: Op) -> int:
    """Roughly the instructions for one vector of an operation's result."""
    if isinstance(op, nodes.MapOp):  # An affine result is free, as it becomes part of an address.
        fn = "rsqrt" if small_exponent(op) else op.fn
        return 0 if op.result.affine else INSTRUCTIONS.get(fn, 1)
    if (axis := transform_axis(op)) is not None:
        return butterfly_cost(op.args[0].shape[axis])
    if not isinstance(op, nodes.MemoryOp):
        return 0
    return GENERIC.lanes if is_scattered(op.place) else 1 + (op.place.mask is not None)


@_compat.weakref_lru_cache
def _only_retries(loop: nodes.LoopOp) -> bool:
    """Whether a loop carries random bits, and computes nothing from the floats that it carries.

    Each turn is then a new attempt, as in rejection sampling, and most attempts succeed.
    """
    floats = {x for x in loop.params if x.dtype.kind == "f"}
    if not floats or not any(x.dtype == U32 for x in loop.params):
        return False
    users = (op for op, _ in nodes.walk(loop.body.ops) if not floats.isdisjoint(op.operands))
    return all(isinstance(op, nodes.MapOp) and op.fn == "select" for op in users)


@_compat.weakref_lru_cache
def _rotations(loop: nodes.LoopOp) -> int:
    """The steps of each sweep, if a loop sweeps until nothing moves, as Jacobi's method does."""
    inner = [op for op in loop.body.ops if isinstance(op, nodes.LoopOp)]
    if len(inner) != 1 or not inner[0].is_fixed:
        return 0
    has_flag = any(x.dtype.kind == "b" and x.number == 0 for x in inner[0].args[1:])
    ops = (op for op, _ in nodes.walk(inner[0].body.ops))
    has_root = any(isinstance(op, nodes.MapOp) and op.fn == "sqrt" for op in ops)
    return inner[0].count.bounds[1] if has_flag and has_root else 0


def _typical(x: nodes.Value, depth: int = 6) -> int | None:
    """An integer that follows from ids and counters alone, where each of those is halfway."""
    if x.bounds[0] == x.bounds[1] or (x.op is None and 0 == x.bounds[0] < x.bounds[1] < 2**30):
        return sum(x.bounds) // 2
    if depth and isinstance(op := x.op, nodes.MapOp) and (fn := _ON_INTEGERS.get(op.fn)):
        args = [_typical(y, depth - 1) for y in op.args]
        return None if None in args else fn(*args)
    return None


def trips(loop: nodes.LoopOp) -> int:
    low, high = loop.count.bounds
    if loop.is_bounded:
        return (max(low, 0) + high + 1) // 2
    if not loop.conditional and (typical := _typical(loop.count) or 0) > 0:
        return typical
    if loop.conditional and (rotations := _rotations(loop)):  # A small matrix needs few sweeps.
        return min(4 + rotations // 5, GUESSED_TRIPS)
    return min(high, 2 if loop.conditional and _only_retries(loop) else GUESSED_TRIPS)


def turns(kernel: KernelIR) -> dict[Op, int]:
    """About how often one program runs each operation."""
    nests = {parents for _, parents in kernel.sites}
    counts = {parents: math.prod(map(trips, nodes.loops_among(parents))) for parents in nests}
    return {op: counts[parents] for op, parents in kernel.sites}


def is_counted(ops: Iterable[Op]) -> bool:
    """Whether each loop among some operations or in them has a known or a short length."""
    return all(op.is_bounded for op, _ in nodes.walk(ops) if isinstance(op, nodes.LoopOp))


def library_items(op: Op) -> tuple[Shape, int] | None:
    """For a call of LAPACK, the shape of its batch and the work on each matrix."""
    if isinstance(op, nodes.PrimitiveOp) and op.fn.is_library_call:
        return op.args[0].shape[: op.fn.params["batch"]], op.fn.params["routine"].terms
    return None


def transform_axis(op: Op) -> int | None:
    """That of a Fourier transform, along whose other axes nothing mixes."""
    if isinstance(op, nodes.PrimitiveOp) and op.fn.name == "butterflies":
        return op.fn.params["axis"]
    return None


def butterfly_cost(n: int) -> int:
    """The instructions for each vector of a transform of some length."""
    return 2 * n.bit_length() + 2


def own_work(op: Op) -> int:
    """The `work` of an operation, without that of its blocks."""
    if isinstance(op, nodes.DotOp):
        return op.result.size * op.a.shape[-1]
    if items := library_items(op):
        return math.prod(items[0]) * items[1]
    if isinstance(op, nodes.CallOp):
        return program_work(op.function)
    if isinstance(op, nodes.ConstOp | nodes.ViewOp | nodes.LoopOp):
        return 0
    size = max((x.size for x in (*op.args, *op.results)), default=0)
    return max(size, 8) * max(own_cost(op), 1)


def work(block: Block) -> int:
    """A guess of the time of a block, in operations on one element of a vector."""
    return sum(
        work(op.body) * trips(op)
        if isinstance(op, nodes.LoopOp)
        else own_work(op) + sum(map(work, op.blocks))
        for op in block.ops
    )


@_compat.weakref_lru_cache
def program_work(kernel: KernelIR) -> int:
    """The `work` of one program."""
    return work(kernel.body)
