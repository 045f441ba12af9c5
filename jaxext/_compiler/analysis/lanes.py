"""Choose the axis of the grid whose programs become the lanes of a vector, and how many do.

Costs are in instructions on one vector. They only have to rank the choices.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.uniformity import varying_sets
from jaxext._compiler.analysis.work import VECTOR, map_cost, trips, vector_axis
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import KernelIR, MemoryOp, Node, Op, Place, Value
from jaxext._compiler.ir.types import Shape

#: What the tiles of all lanes should fit in, and what one tile or all local buffers must.
_FAST_BYTES, _TILE_BYTES, _LOCAL_BYTES = 2**15, 2**20, 2**27
#: What their local buffers should fit in.
_CACHED_BYTES = 2**21
_GAIN = 1.3


class Lanes(NamedTuple):
    axis: int
    width: int
    varying: set[Node]


def cell_stride(place: Place, id_: Value) -> int:
    """How far a place moves in memory when a program id grows by one, as far as that is affine."""
    shape, total = place.buffer.shape, 0
    for d, affine in enumerate(ownership.affines(place)):
        total += dict(affine.symbols if affine else ()).get(id_, 0) * math.prod(shape[d + 1 :])
    return total


def run_axis(place: Place) -> int | None:
    """The axis of the lanes along which a place is a run of memory, long enough to transpose."""
    dims = [dim for dim, n in zip(place.access.dims, place.buffer.shape, strict=True) if n > 1]
    if not dims or 1 not in dims[-1].strides:
        return None
    axis = dims[-1].strides.index(1)
    is_run = not any(x.shape and x.shape[axis] > 1 for x in place.indices)
    return axis if is_run and place.access.shape[axis] >= 8 else None


def lane_stride(place: Place, id_: Value, varying: set[Node]) -> int | None:
    """The distance between the cells of neighbouring programs, if it is fixed."""
    spread = place.access.spread(place.indices)
    for index, affine in zip(spread, ownership.affines(place), strict=True):
        if index in varying:
            if not affine or any(x in varying and x is not id_ for x, _ in affine.symbols):
                return None
    return cell_stride(place, id_) if place.buffer not in varying else 1


def _vectors(shape: Shape) -> float:
    """The vectors that cover a tile, however full they are."""
    length = shape[axis] if (axis := vector_axis(shape)) >= 0 else 1
    return math.prod(shape) / max(length, 1) * -(-length // VECTOR)


def _alone(op: Op) -> float:
    """The cost of an operation in one program."""
    if isinstance(op, MemoryOp):
        shape = op.place.access.shape
        axis = vector_axis(shape)
        scattered = any(x.shape and x.shape[axis] > 1 for x in op.place.indices)
        return math.prod(shape) if scattered else _vectors(shape)
    if isinstance(op, nodes.DotOp):
        is_thin = min(op.a.shape[-2:]) == 1  # It loads for each term, and reuses no register.
        return _vectors(op.result.shape) * op.a.shape[-1] * (3 if is_thin else 1)
    if isinstance(op, nodes.ReduceOp):
        across = vector_axis(op.x.shape) in op.axes
        return _vectors(op.x.shape) + (6 * op.result.size if across else 0)
    if isinstance(op, nodes.MapOp):
        return _vectors(op.result.shape) * map_cost(op)
    return 2 if isinstance(op, nodes.ControlOp) else 0


def is_pooled_product(op: Op) -> bool:
    """Whether it sums outer products over the programs, which becomes one product."""
    product = op.x.op if isinstance(op, nodes.PoolOp) and op.fn == "add" else None
    return isinstance(product, nodes.DotOp) and product.a.shape[-1] == 1


def _together(op: Op, id_: Value, varying: set[Node]) -> float:
    """The cost of an operation in a vector of programs."""
    if isinstance(op, MemoryOp):
        if not isinstance(op, nodes.WriteOp) and op.result not in varying:
            return _alone(op)
        stride, size = lane_stride(op.place, id_, varying), op.place.access.size
        if stride is not None and abs(stride) <= 4:
            return size * max(abs(stride), 1)
        if isinstance(op, nodes.LoadOp):
            return size * (VECTOR * 0.7 if run_axis(op.place) is None else 5)
        return size * (VECTOR * 1.2 if run_axis(op.place) is None else 6)
    if isinstance(op, nodes.PoolOp):
        return 0 if is_pooled_product(op) else op.x.size
    if varying.isdisjoint(op.results):
        return _alone(op)
    if isinstance(op, nodes.DotOp):
        return op.result.size * op.a.shape[-1] * (2 if varying >= {op.a, op.b} else 1)
    if isinstance(op, nodes.MapOp):
        return op.result.size * map_cost(op)
    return op.x.size if isinstance(op, nodes.ReduceOp) else _alone(op)


def _divergence(op: Op, parents: Sequence[Op], varying: set[Node]) -> float:
    """Lanes that have left a loop or a branch wait for the others.

    A gather pays for the idle lanes too, and breaks up what one program would read as a stream.
    """
    if varying.isdisjoint(parents):
        return 1
    return 4 if isinstance(op, MemoryOp) and not varying.isdisjoint(op.place.indices) else 1.5


def _weighted(kernel: KernelIR) -> Iterator[tuple[Op, tuple[nodes.ControlOp, ...], int]]:
    """The operations of a kernel and its functions, each with how often a program runs it."""
    calls: dict[KernelIR, int] = collections.Counter([kernel])
    for part in (kernel, *reversed(kernel.functions)):
        for op, parents in part.sites:
            weight = calls[part] * math.prod(map(trips, nodes.loops_among(parents)))
            if isinstance(op, nodes.InvokeOp):
                calls[op.function] += weight
            else:
                yield op, parents, weight


def _sizes(kernel: KernelIR, varying: set[Node]) -> tuple[int, int]:
    """For one lane, the bytes of the largest tile that is computed, and of the local buffers."""
    computed = nodes.MapOp | nodes.DotOp | nodes.ReduceOp | nodes.LoopOp
    never = {op.args[0] for op in kernel.ops if is_pooled_product(op)}
    parts = kernel, *kernel.functions
    tiles = (x for part in parts for op in part.ops if isinstance(op, computed) for x in op.results)
    tiles = (x for x in tiles if x in varying and x not in never)
    local = sum(buffer.nbytes for part in parts for buffer in part.uses if buffer in varying)
    return max((x.nbytes for x in tiles), default=4), local


def _sums_in_loop(kernel: KernelIR, varying: set[Node]) -> bool:
    adds = lambda op: (
        isinstance(op, nodes.AtomicOp) and varying.isdisjoint((op.place.buffer, *op.place.indices))
    )
    return any(
        parents and (adds(op) or isinstance(op, nodes.PoolOp)) for op, parents in kernel.sites
    )


def _count(kernel: KernelIR, axis: int, varying: set[Node]) -> int:
    """Many lanes hide latency and the cost of loops. Few stay in cache, and diverge less."""
    length, (tile, local) = kernel.grid[axis], _sizes(kernel, varying)
    controls = [op for op in kernel.ops if isinstance(op, nodes.ControlOp)]
    diverges = any(op in varying or getattr(op, "conditional", False) for op in controls)
    # A sum over the lanes costs about the same however many there are.
    count = 32 if diverges else 256 if not controls or _sums_in_loop(kernel, varying) else 64
    others = kernel.programs // length
    while count > VECTOR:
        is_spread = others * length >= 8 * count or not controls
        is_full = -length % count <= length / 16
        if (
            is_spread
            and is_full
            and 8 * tile * count <= _FAST_BYTES
            and local * count <= _CACHED_BYTES
        ):
            break
        count //= 2
    return min(count, length)


def choose_lanes(kernel: KernelIR) -> Lanes | str:
    """The best lanes, or the reason why programs are better run one by one."""
    axes = [a for a, n in enumerate(kernel.grid) if 1 < n < 2**31 - 256]
    if not axes:
        return "no axis of the grid has programs that may run at once"
    alone = sum(_alone(op) * weight for op, _, weight in _weighted(kernel)) + 2
    best, least = "the tiles of one program fill the vectors better", alone / _GAIN
    sets = varying_sets(kernel)
    for axis in reversed(axes):
        varying, id_, length = sets[axis], kernel.body.params[axis], kernel.grid[axis]
        count, (tile, local) = _count(kernel, axis, varying), _sizes(kernel, varying)
        if tile * count > _TILE_BYTES or local * count > _LOCAL_BYTES:
            continue
        cost = sum(
            _together(op, id_, varying) * weight * _divergence(op, parents, varying)
            for op, parents, weight in _weighted(kernel)
        )
        cost *= -(-length // count) * -(-count // VECTOR) / length
        if cost < least:
            best, least = Lanes(axis, count, varying), cost * 0.99
    return best
