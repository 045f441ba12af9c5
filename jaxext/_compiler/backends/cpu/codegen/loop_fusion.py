"""Let neighbouring loop nests of the same shape share one nest.

Their common values then stay in registers, and one's arithmetic hides another's cache misses.
"""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.work import (
    PICKED_ROW,
    SHORT_ROW,
    is_scattered,
    keeps_lanes,
    vector_axis,
    vector_stride,
)
from jaxext._compiler.backends.cpu.codegen.asm import Reg, index
from jaxext._compiler.backends.cpu.codegen.tile_plan import FusibleOp, TilePlan
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Buffer, Op, Place, Value
from jaxext.primitives._access import Dim, unit

MOST_COST = 256  # A longer body runs out of registers.


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)


def lanes_of(op: Op) -> tuple[int, ...]:
    return op.place.access.shape if isinstance(op, nodes.MemoryOp) else op.result.shape


def unsqueezed(op: Op, position: Sequence[Reg]) -> list[Reg]:
    """A position in the `squeezed` lanes of an operation, as one in its own."""
    rest = iter(position)
    return [index(0) if n == 1 else next(rest) for n in lanes_of(op)]


def is_by_rows(place: Place) -> bool:
    """Whether its indices and its mask stay the same along each vector."""
    axis = vector_axis(place.access.shape)
    return axis >= 0 and not any(x.shape and x.shape[axis] > 1 for x in place.operands)


def in_lane_order(op: Op) -> bool:
    """Whether it overwrites cells that several lanes may share."""
    if not isinstance(op, nodes.WriteOp):
        return False
    return op.fn == "xchg" and not ownership.lanes_differ(op.place)


@dataclasses.dataclass
class Group:
    """Operations that run in one nest, with all that is fused into them."""

    ops: list[Op]
    fused: set[Op]
    cost: int

    @property
    def shape(self) -> tuple[int, ...]:
        return squeezed(lanes_of(self.ops[0]))

    @property
    def values(self) -> list[Value]:
        """What each operation computes or writes."""
        return [(*op.results, *op.args)[0] for op in self.ops]

    @property
    def writes(self) -> list[nodes.WriteOp]:
        return [op for op in self.ops if isinstance(op, nodes.WriteOp)]

    @property
    def places(self) -> list[Place]:
        """All that it reads and writes."""
        return [op.place for op in self.fused if isinstance(op, nodes.MemoryOp)]


def _reads(ops: set[Op]) -> set[Buffer]:
    return {op.place.buffer for op in ops if isinstance(op, nodes.LoadOp)}


def sources(op: Op, plan: TilePlan) -> tuple[dict[Value, bool], set[Op]]:
    """The stored values that an operation reads, each with whether only at the lane's own
    position, and the operations that it evaluates."""
    stored: dict[Value, bool] = {}
    pending, seen = [(op, True)], set()
    while pending:
        op, aligned = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        for x in op.operands:
            same = keeps_lanes(op) if isinstance(op, nodes.ViewOp) else x.shape == lanes_of(op)
            if x in plan.stored or x.op is None:
                stored[x] = stored.get(x, True) and aligned and same
            else:
                pending.append((x.op, aligned and same))
    return stored, {op for op, _ in seen}


def _commute(a: nodes.WriteOp, b: nodes.WriteOp) -> bool:
    if a.place.buffer is not b.place.buffer or ownership.apart(a.place, b.place):
        return True
    return a.fn == b.fn != "xchg"


def writes_meet(group: Group) -> bool:
    """Whether two writes of a group may touch the same cell."""
    pairs = itertools.combinations((op.place for op in group.writes), 2)
    return any(a.buffer is b.buffer and not ownership.apart(a, b) for a, b in pairs)


def interleaved(writes: Sequence[nodes.WriteOp]) -> dict[Op, list[nodes.WriteOp]]:
    """The writes of a group that together fill a short last dimension, as for complex numbers.

    The last of each such row has them all, in the order of their cells, and the others have none.
    """
    rows = collections.defaultdict[Hashable, list[nodes.WriteOp]](list)
    for op in writes:
        place, dims = op.place, op.place.access.dims
        if dims and not dims[-1].dynamic and not any(dims[-1].strides):
            rest = place.access.shape, dims[:-1], place.indices, place.mask
            rows[type(op), op.fn, place.buffer, *rest].append(op)
    found: dict[Op, list[nodes.WriteOp]] = {}
    for row in rows.values():
        cells = {op.place.access.dims[-1].offset: op for op in row}
        if sorted(cells) == list(range(len(row))) and len(row) == row[0].place.buffer.shape[-1]:
            found |= {op: [] for op in row} | {row[-1]: [cells[k] for k in sorted(cells)]}
    return found


def row_axis(place: Place) -> int | None:
    """The axis of its `squeezed` lanes that runs along whole rows, and moves nothing else."""
    dims, shape = place.access.dims, place.access.shape
    for k, a in enumerate(a for a, n in enumerate(shape) if n > 1):
        if dims[-1:] == (Dim(0, unit(len(shape), a)),) and place.buffer.shape[-1] == shape[a]:
            is_picked = any(x.shape and x.shape[a] > 1 for x in place.operands)
            return None if is_picked or any(dim.strides[a] for dim in dims[:-1]) else k
    return None


def short_axis(group: Group) -> int | None:
    """An axis whose few positions a nest had better take all at once.

    Rows such as those of a list of points are then loaded, stored and scattered as whole vectors.
    """
    shape = group.shape
    places = (x for x in group.places if squeezed(x.access.shape) == shape)
    rows = ((x, a) for x in places if (a := row_axis(x)) is not None)
    axes = {
        a
        for x, a in rows
        if vector_stride(x) == shape[a] or (is_scattered(x) and shape[a] <= PICKED_ROW)
    }
    most = 0 if in_lane_order(group.ops[0]) else min(SHORT_ROW, MOST_COST / (group.cost + 1))
    return max((a for a in axes if shape[a] <= most and a != vector_axis(shape)), default=None)


def _is_nest(op: Op, plan: TilePlan) -> bool:
    if isinstance(op, nodes.StoreOp | nodes.AtomicOp):
        return not op.results and not op.reverse
    return isinstance(op, nodes.MapOp | nodes.LoadOp) and op.result in plan.stored


def steps(ops: Sequence[Op], plan: TilePlan) -> Iterator[Op | Group]:
    """The operations of a block that emit code, in an order that keeps their meaning."""
    group, cost = None, 0
    for op in ops:
        if len(op.results) == 1 and not op.blocks and op.result not in plan.stored:
            continue
        is_scalar = isinstance(op, FusibleOp) and op.result.size == 1
        if not (is_scalar or _is_nest(op, plan)):
            yield from filter(None, (group, op))
            group = None
            continue
        stored, fused = sources(op, plan)
        if group:
            cost = group.cost + sum(plan.own_cost[x] for x in fused - group.fused)
            writes = group.writes
            inside = [aligned for x, aligned in stored.items() if x.op in group.ops]
            fits = _reads(fused).isdisjoint(other.place.buffer for other in writes)
            if is_scalar:
                fits = fits and not inside
            else:
                fits = fits and all(inside) and cost <= MOST_COST
                fits = fits and squeezed(lanes_of(op)) == group.shape
                fits = fits and not in_lane_order(op) and not in_lane_order(group.ops[0])
            if isinstance(op, nodes.WriteOp):
                fits = fits and op.place.buffer not in _reads(group.fused)
                fits = fits and all(_commute(op, other) for other in writes)
            if not fits:
                yield group
                group = None
        if is_scalar:
            yield op
        elif group:
            group = Group([*group.ops, op], group.fused | fused, cost)
        else:
            group = Group([op], fused, sum(plan.own_cost[x] for x in fused))
    yield from filter(None, [group])
