"""Choose the axis of the grid whose programs become the lanes of a vector, and how many do.

Costs are in instructions on one vector.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

from jaxext import _compat
from jaxext._compiler.analysis.lanes import (
    GROUP_BYTES,
    Lanes,
    crowding,
    lane_axes,
    lane_stride,
    pooled_product,
    product_width,
    run_axis,
)
from jaxext._compiler.analysis.uniformity import pooled_tables, varying_sets
from jaxext._compiler.analysis.work import (
    LONG_ROW,
    MOST_CASES,
    SHORT_ROW,
    is_scattered,
    own_cost,
    own_work,
    program_work,
    transform_axis,
    trips,
    turns,
    vector_axis,
    vector_stride,
    vectors,
)
from jaxext._compiler.costs import rates
from jaxext._compiler.costs.choices import Choice
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import KernelIR, MemoryOp, Node, Op, Value
from jaxext._compiler.ir.types import Shape
from jaxext._compiler.machine import GENERIC, Machine

#: The limit on all the local buffers of a group of programs.
_LOCAL_BYTES = 2**27
#: Local buffers are mostly tapes, which stream well from the third cache, whatever the second is.
_STREAMED_BYTES = 2 * GENERIC.l2_bytes
#: The largest tile of a program that is too small to keep a core busy.
_FEW_BYTES = 16


def _tile(shape: Shape, lanes: int) -> float:
    """The cost of a pass over a tile. A row of one narrow vector takes as long as one of two."""
    return vectors(shape, GENERIC.lanes) * GENERIC.lanes / lanes


def _runs_on(x: Value, depth: int = 8) -> bool:
    """Whether a tile maps whole loads cell by cell, so that its vectors run on from row to row."""
    op = x.op
    if not isinstance(op, nodes.MapOp | nodes.ReshapeOp):
        return isinstance(op, nodes.LoadOp) and all(y.size == 1 for y in op.operands)
    tiles = (y for y in op.args if y.size > 1)
    return depth > 0 and all(y.size == x.size and _runs_on(y, depth - 1) for y in tiles)


def cost_alone(op: Op, lanes: int) -> float:
    """The cost of an operation in one program."""
    if isinstance(op, nodes.MapOp):
        x = op.result
        is_flat = max(x.shape, default=1) < x.size and _runs_on(x)
        return _tile((x.size,) if is_flat else x.shape, lanes) * own_cost(op)
    if isinstance(op, MemoryOp):
        access = op.place.access
        stride = abs(vector_stride(op.place))
        if stride >= GENERIC.lanes and not is_scattered(op.place):
            each = rates.COLUMN if isinstance(op, nodes.LoadOp) else rates.WRITTEN_COLUMN
            return access.size * each * crowding(stride * op.place.buffer.dtype.itemsize)
        is_apart = is_scattered(op.place) or stride > SHORT_ROW
        return access.size if is_apart else _tile(access.shape, lanes)
    if isinstance(op, nodes.DotOp):
        # With few rows or one column, it loads about a factor for each term.
        each = {1: 3, 2: 2}.get(1 if op.b.shape[-1] == 1 else min(op.a.shape[-2:]), 1)
        return _tile(op.result.shape, lanes) * op.a.shape[-1] * each
    if isinstance(op, nodes.ReduceOp):
        across = vector_axis(op.x.shape) in op.axes  # It halves a vector until one lane is left.
        # All that follows waits for a lone result, and the next program is too far off to start.
        fold = op.result.size * (math.log2(lanes) + 2) + rates.FOLD * (op.result.size == 1)
        return _tile(op.x.shape, lanes) + across * fold
    if (axis := transform_axis(op)) is not None:
        shape = op.args[0].shape
        return _tile(shape, lanes) * (own_cost(op) + rates.FOLDING * (vector_axis(shape) == axis))
    return rates.CONTROL if isinstance(op, nodes.ControlOp) else 0


def _cases(op: MemoryOp, varying: set[Node]) -> int:
    """The positions of a short axis of a local buffer, among which selects will pick. Else 0."""
    indices = [x for x in op.place.indices if x in varying]
    if op.place.buffer not in varying or len(indices) != 1 or not isinstance(op, nodes.LoadOp):
        return 0
    count = indices[0].bounds[1] - indices[0].bounds[0] + 1
    return count if count <= MOST_CASES else 0


def cost_in_lanes(op: Op, id_: Value, varying: set[Node], lanes: int) -> float:
    """The cost of an operation in a vector of programs."""
    if isinstance(op, MemoryOp):
        if not isinstance(op, nodes.WriteOp) and op.result not in varying:
            return cost_alone(op, lanes)
        stride, size = lane_stride(op.place, id_, varying), op.place.access.size
        if stride is not None and abs(stride) <= SHORT_ROW:
            return size * max(abs(stride), 1)
        is_load = isinstance(op, nodes.LoadOp)
        if cases := _cases(op, varying):
            return size * cases * 2
        if run_axis(op.place) is None:
            return size * lanes * (rates.GATHER if is_load else rates.SCATTER)
        rounds = math.log2(lanes) + (1 if is_load else 2)  # Those of a transpose.
        address = 0 if stride is not None else 4 if is_load else 8  # Of a row that the data picks.
        return size * rounds + lanes * address
    if isinstance(op, nodes.PoolOp):
        return op.x.size if op.x in varying and not pooled_product(op) else 0
    if varying.isdisjoint(op.results):
        return cost_alone(op, lanes)
    if isinstance(op, nodes.MapOp) or transform_axis(op) is not None:
        return op.results[0].size * own_cost(op)
    if isinstance(op, nodes.DotOp):
        return op.result.size * op.a.shape[-1] * (2 if varying >= {op.a, op.b} else 1)
    return op.x.size if isinstance(op, nodes.ReduceOp) else cost_alone(op, lanes)


def latency(op: Op, parents: Sequence[nodes.ControlOp]) -> float:
    """What a step of a loop waits for an operation, however many programs it serves."""
    if isinstance(op, nodes.MapOp) and op.result.size > 1 and nodes.loops_among(parents):
        return own_cost(op) * rates.instructions(rates.Load(float, latency=1))
    return 0


def _on_cycles(loop: nodes.LoopOp) -> list[Op]:
    """About the operations that lead from one step's carries to the next one's."""
    reached, found = set(loop.params), []
    for op in loop.body.ops:
        if not reached.isdisjoint(nodes.values_read_by(op)):
            reached.update(op.results)
            found.append(op)
    return found


def longest_chain(ops: Iterable[Op], lanes: int) -> float:
    """The time of some operations on a core that has no limit but their latencies."""
    ready: dict[Op | None, float] = {}
    for op in ops:
        if isinstance(op, nodes.MapOp) and op.fn != "select":
            own = own_cost(op) * (rates.FLOAT_LATENCY if op.result.dtype.kind == "f" else 1)
        elif isinstance(op, nodes.LoopOp):
            own = trips(op) * longest_chain(_on_cycles(op), lanes)
        elif isinstance(op, nodes.IfOp):
            own = max(longest_chain(block.ops, lanes) for block in op.blocks)
        elif isinstance(op, nodes.CallOp):
            own = _chain_of(op.function, lanes)
        else:
            own = cost_alone(op, lanes)
        ready[op] = own + max((ready.get(x.op, 0) for x in nodes.values_read_by(op)), default=0)
    return max(ready.values(), default=0)


@_compat.weakref_lru_cache
def _chain_of(kernel: KernelIR, lanes: int) -> float:
    return longest_chain(kernel.body.ops, lanes)


def divergence(op: Op, parents: Sequence[Op], varying: set[Node], machine: Machine) -> float:
    """Lanes that have left a loop or a branch wait for the others."""
    if varying.isdisjoint(parents):
        return 1
    is_gather = isinstance(op, MemoryOp) and not varying.isdisjoint(op.place.indices)
    if isinstance(op, nodes.LoadOp) and op.place.buffer in varying:
        is_gather = False  # A load from a program's own buffer has no mask.
    by_lane = 1 if machine.masks_cheaply(4, writes=True) else 5  # It tests each lane's mask.
    return rates.DIVERGENT_GATHER * by_lane if is_gather else rates.DIVERGENCE


def _weighted(kernel: KernelIR) -> Iterator[tuple[Op, tuple[nodes.ControlOp, ...], int]]:
    """The operations of a kernel and its functions, each with how often a program runs it."""
    calls = collections.Counter([kernel])
    for part in (kernel, *reversed(kernel.functions)):
        counts = turns(part)
        for op, parents in part.sites:
            if isinstance(op, nodes.CallOp):
                calls[op.function] += calls[part] * counts[op]
            else:
                yield op, parents, calls[part] * counts[op]


def program_cost(kernel: KernelIR, machine: Machine) -> float:
    sites = _weighted(kernel)
    return sum((cost_alone(op, machine.lanes) + latency(op, up)) * count for op, up, count in sites)


def _sizes(kernel: KernelIR, varying: set[Node]) -> tuple[int, int]:
    """For one lane, the bytes of the largest tile that is computed, and of the local buffers."""
    computed = nodes.MapOp | nodes.DotOp | nodes.ReduceOp | nodes.LoopOp
    never = {x.result for x in map(pooled_product, kernel.ops) if x}
    parts = kernel, *kernel.functions
    tiles = (x for part in parts for op in part.ops if isinstance(op, computed) for x in op.results)
    tiles = (x for x in tiles if x in varying and x not in never)
    local = sum(buffer.nbytes for part in parts for buffer in part.uses if buffer in varying)
    return max((x.nbytes for x in tiles), default=4), local


def _streaming(local: int, width: int, machine: Machine) -> float:
    """What a program pays for its local bytes, if those of all that run leave the caches."""
    is_far = local * width * machine.cores > machine.l3_bytes
    return rates.instructions(rates.Load(float, {"memory byte": 2 * local * is_far}))


def _sums_over_lanes(op: Op, varying: set[Node]) -> bool:
    if isinstance(op, nodes.AtomicOp):
        return varying.isdisjoint((op.place.buffer, *op.place.indices))
    return isinstance(op, nodes.PoolOp)


def _is_mostly_products(kernel: KernelIR, varying: set[Node]) -> bool:
    """Whether those with a matrix that the lanes share are most of the work."""
    products = rest = 0
    for op, _, count in _weighted(kernel):
        if isinstance(op, nodes.DotOp) and len(varying & {op.a, op.b}) == 1:
            products += own_work(op) * count
        elif isinstance(op, nodes.MapOp) and op.result in varying:
            rest += own_work(op) * count
    return products > rest


def _width(
    kernel: KernelIR, axis: int, varying: set[Node], tile: int, local: int, machine: Machine
) -> int | None:
    """Many lanes hide latency and the cost of loops. Few stay in cache, and diverge less."""
    length = kernel.grid[axis]
    controls = [op for op in kernel.ops if isinstance(op, nodes.ControlOp)]
    # Narrower registers have the same latencies to hide, and were slower with smaller widths.
    if diverges := any(op in varying or getattr(op, "conditional", False) for op in controls):
        width = 2 * GENERIC.lanes
    elif not controls or any(up and _sums_over_lanes(op, varying) for op, up in kernel.sites):
        width = 16 * GENERIC.lanes  # A sum over them costs about the same however many there are.
    else:
        width = 4 * GENERIC.lanes
    least = product_width(tile, kernel.programs, machine.cores)
    least = min(width, least) if least and _is_mostly_products(kernel, varying) else 0
    # About eight tiles are live at a time. No larger cache has been shown to pay for more lanes.
    room = min(machine.l1_bytes, GENERIC.l1_bytes) // 8
    work = program_work(kernel) * kernel.programs
    # A loop on a few cells waits for its last step, so it wants no more groups than threads.
    filled = min(tile / 4 / LONG_ROW, 1)  # `work` takes each tile for a row at least.
    threads = rates.wanted_threads(filled * work / machine.lanes, kernel.programs, machine)
    groups = threads if tile <= _FEW_BYTES and not diverges else GENERIC.cores
    while width > GENERIC.lanes:
        is_spread = kernel.programs > groups * width * 3 // 4 or not controls
        is_full = (length <= width and not controls) or -length % width < max(
            length / 16, GENERIC.lanes
        )
        is_near = width <= least or (is_spread and tile * width <= room)
        if is_full and is_near and local * width <= _STREAMED_BYTES:
            break
        width //= 2
    # A few long programs gain more from another core than from a second vector.
    is_long = work >= 4 * rates.THREAD * machine.lanes
    if is_long and tile > _FEW_BYTES and kernel.programs <= width * (machine.cores - 1):
        width = machine.lanes if width == GENERIC.lanes <= length else width
    width = min(width, length)
    # A tile as large as a tape, such as its cotangent, streams as that does.
    fits = tile * width <= GROUP_BYTES or tile <= local
    return width if fits and local * width <= _LOCAL_BYTES else None


def choose_lanes(kernel: KernelIR, machine: Machine) -> tuple[Lanes | None, Choice | None]:
    """The best lanes unless programs are better run one by one, and why if there was a choice."""
    if not (axes := lane_axes(kernel)):
        return None, None
    sets = varying_sets(kernel, set(pooled_tables(kernel).values()))
    sizes = {axis: _sizes(kernel, sets[axis]) for axis in axes}
    best, least, sites = None, math.inf, list(_weighted(kernel))
    waiting = sum(latency(op, parents) * count for op, parents, count in sites)
    # The next program cannot start while one waits in a long loop.
    loops = (op for op in kernel.body.ops if isinstance(op, nodes.LoopOp) and trips(op) >= LONG_ROW)
    chain = longest_chain(loops, machine.lanes)
    for axis in reversed(axes):
        varying, id_, length = sets[axis], kernel.body.params[axis], kernel.grid[axis]
        if (width := _width(kernel, axis, varying, *sizes[axis], machine)) is None:
            continue
        cost = sum(
            cost_in_lanes(op, id_, varying, machine.lanes)
            * count
            * divergence(op, parents, varying, machine)
            for op, parents, count in sites
        )
        cost = (
            max(cost * -(-width // machine.lanes) + waiting, chain) * -(-length // width) / length
        )
        cost += _streaming(sizes[axis][1], width, machine)
        if cost < 0.99 * least:  # In a tie, the last axis is likely the contiguous one.
            best, least = Lanes(axis, width, varying), cost
    if best is None:
        return None, None
    alone = max(program_cost(kernel, machine), chain)
    alone += rates.CONTROL + _streaming(sizes[best.axis][1], 1, machine)
    together = "across programs", rates.instruction_seconds(least * kernel.programs)
    apart = "along tiles", rates.instruction_seconds(alone * kernel.programs)
    if rates.LANES_GAIN * least < alone:
        return best, Choice("the vectors", *together, *apart, "that takes fewer instructions")
    return None, Choice("the vectors", *apart, *together, "one program fills them well enough")
