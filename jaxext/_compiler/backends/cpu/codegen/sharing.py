"""Let the large values that pass through loops and branches share one tile.

A carry is overwritten where it lies if its old value is dead by then. A loop or a branch that gives
the new value works in that same tile, and what a loop starts from is made in its tile. So nested
loops over one state copy nothing.
"""

import bisect
import collections
import functools
import itertools

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.parts import boxes
from jaxext._compiler.analysis.updates import final_loads
from jaxext._compiler.analysis.work import keeps_lanes
from jaxext._compiler.backends.cpu.codegen import loop_fusion
from jaxext._compiler.backends.cpu.codegen.arena import SMALL_BYTES, layout
from jaxext._compiler.backends.cpu.codegen.tile_plan import TilePlan, is_block_of_buffer
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Value
from jaxext._compiler.ir.types import row_major
from jaxext.primitives._access import Access

#: A smaller carry is soon copied.
_LEAST_BUILT = 2**12
_MOST_PARTS = 64


def _lodgers(kernel: KernelIR, plan: TilePlan) -> dict[Value, nodes.StoreOp]:
    """The large results of a lone program's loops that are copied whole to an output."""
    if kernel.grid or isinstance(kernel, nodes.FunctionIR):
        return {}

    def lodges(x: Value, buffer: Buffer) -> bool:
        is_carry = isinstance(x.op, nodes.LoopOp) and x.nbytes > SMALL_BYTES and plan.is_large(x)
        is_fresh = buffer in kernel.outputs and buffer not in kernel.inputs
        fits = x.type == buffer.type and layout(x.shape) == row_major(x.shape)
        return is_carry and is_fresh and fits and len(kernel.uses[buffer]) == 1

    stores = (op for op in kernel.body.ops if isinstance(op, nodes.StoreOp))
    return {op.x: op for op in stores if lodges(op.x, op.place.buffer) and op.place.is_whole}


def _takes_rows(place: nodes.Place, plan: TilePlan, product: Op) -> bool:
    """Whether it is a block with contiguous rows, which is known when a product starts."""
    is_known = all(not x.op or plan.start[x.op] < plan.start[product] for x in place.indices)
    rows = loop_fusion.row_axis(place) == len(loop_fusion.squeezed(place.access.shape)) - 1
    return is_known and rows and is_block_of_buffer(place) and ownership.lanes_differ(place)


def _addends(kernel: KernelIR, plan: TilePlan) -> dict[Op, nodes.AtomicOp]:
    """The large products that are only added to an output, which nothing reads."""
    found: dict[Op, nodes.AtomicOp] = {}
    for buffer in (b for b in kernel.outputs if ownership.accumulation(kernel, b) == "add"):
        for op, _ in kernel.uses[buffer]:
            assert isinstance(op, nodes.AtomicOp)
            view, place = op.x.op, op.place
            x = view.x if isinstance(view, nodes.ViewOp) and keeps_lanes(view) else op.x
            is_own = kernel.readers[x] == kernel.readers[op.x] == 1 and plan.is_large(x)
            if isinstance(x.op, nodes.DotOp) and is_own and _takes_rows(place, plan, x.op):
                if any(x.op in block.ops and op in block.ops for block in kernel.blocks):
                    found[x.op] = op
    return found


def _built(kernel: KernelIR) -> dict[Block, dict[int, Buffer]]:
    """For the body of each loop, the carries that it puts together in a large buffer of its own."""
    loads, found = final_loads(kernel), collections.defaultdict[Block, dict[int, Buffer]](dict)
    for body in (loop.body for loop in kernel.find(nodes.LoopOp)):
        own = {op.buffer for op in body.ops if isinstance(op, nodes.AllocOp)}
        for k, x in enumerate(body.results):
            if (buffer := loads.get(x)) and buffer in own and buffer.nbytes >= _LEAST_BUILT:
                is_indexed = any(use.op.place.indices for use in kernel.uses[buffer])
                if x.type == buffer.type and not is_indexed:
                    found[body][k] = buffer
                    own.remove(buffer)
    return found


def _lanes(access: Access) -> list[list[int]]:
    """The cell of each lane, in a form that ignores axes of length 1."""
    axes = [a for a, n in enumerate(access.shape) if n > 1]
    moves = [[dim.offset, *(dim.strides[a] for a in axes)] for dim in access.dims]
    return [[access.shape[a] for a in axes], *moves]


class Sharing:
    """Each result of a block has a home, which may still hold an older value: its occupant.

    Attributes:
        lodgers: The results of loops that work in an output, each with the store that this spares.
        addends: The products that add to an output as they go, each with its place there.
        steps: Those of each block.
        built: For a loop's body, the buffers that lie in the homes of its results, by position.
        single: The results of loops whose carry has one tile.
        heirs: For a value that a loop starts from, the result in whose tile it is made.
        direct: For each block, the results that are made in their homes, with their positions.
        occupants: For each value that is made in the tile of an older one, that one.
    """

    def __init__(self, kernel: KernelIR, plan: TilePlan) -> None:
        self.kernel, self.plan, self.lodgers = kernel, plan, _lodgers(kernel, plan)
        atomics = _addends(kernel, plan)
        self.addends = {product: op.place for product, op in atomics.items()}
        spared = {*self.lodgers.values(), *atomics.values()}
        self.steps = {
            block: list(loop_fusion.steps([op for op in block.ops if op not in spared], plan))
            for block in kernel.blocks
        }
        groups = (x for steps in self.steps.values() for x in steps)
        self._groups = {
            op: x.ops for x in groups if isinstance(x, loop_fusion.Group) for op in x.ops
        }
        self._blocks = {op: block for block in kernel.blocks for op in block.ops}
        self._positions = {x: k for op in kernel.ops if op.blocks for k, x in enumerate(op.results)}
        self._sources = functools.cache(self._find_sources)
        self._last_readers = functools.cache(self._find_last_readers)
        self._start_readers = functools.cache(self._count_start_readers)
        self._times = functools.cache(lambda x: sorted(plan.reads(x)))
        self.built = _built(kernel)
        self.single: set[Value] = set()
        self.heirs: dict[Value, Value] = {}
        self.direct: dict[Block, dict[Value, int]] = {}
        self.occupants: dict[Value, Value] = {}
        for loop in reversed(kernel.find(nodes.LoopOp)):  # From the innermost.
            self.single.update(x for k, x in enumerate(loop.results) if self._needs_one(loop, k))
        self._place(kernel.body, {})

    def _find_sources(self, x: Value) -> dict[Value, bool]:
        """The large tiles that are read to copy `x`, each with whether only at the same cell."""
        if x in self.plan.stored or x.op is None:
            found = {x: True}
        else:
            found, fused = loop_fusion.sources(x.op, self.plan)
            buffers = (op.place.buffer for op in fused if isinstance(op, nodes.LoadOp))
            found |= {y: False for y in map(self.plan.snapshots.get, buffers) if y}
        return {
            y: same and y.shape == x.shape for y, same in found.items() if self.plan.is_large(y)
        }

    def order(self, block: Block) -> list[int]:
        """That in which a block copies its results home. Those that read most go first."""
        counts = [len(self._sources(x)) for x in block.results]
        return sorted(range(len(counts)), key=lambda k: -counts[k])

    def _find_last_readers(self, block: Block) -> tuple[dict[int, int], dict[Value, int]]:
        """The turn of each result in that order, and the last turn that reads each tile."""
        turns = {k: turn for turn, k in enumerate(self.order(block))}
        return turns, {y: turns[k] for k in turns for y in self._sources(block.results[k])}

    def _count_start_readers(self, loop: nodes.LoopOp) -> collections.Counter[Value]:
        return collections.Counter(y for x in loop.carries for y in self._sources(x))

    def _reads(self, x: Value, first: int, block: Block) -> list[tuple[int, bool]]:
        """The reads of a tile from some time until the end of a block."""
        times = self._times(x)
        low, high = (bisect.bisect(times, (t,)) for t in (first, self.plan.end[block] + 1))
        return times[low:high]

    def _is_made(self, x: Value, block: Block) -> bool:
        """Whether an operation of a block can write `x` to a tile that it is given."""
        if x.op is None or self._blocks[x.op] is not block or x not in self.plan.stored:
            return False
        return not isinstance(x.op, nodes.LoopOp) or x in self.single

    def _can_replace(self, x: Value, old: Value, block: Block) -> bool:
        """Whether `x` can be made in the tile of a value that is dead after a block."""
        if not self._is_made(x, block):
            return False
        op, plan = x.op, self.plan
        assert op is not None
        if isinstance(op, nodes.IfOp):
            k = self._positions[x]
            return not self._reads(old, plan.end[op] + 1, block) and all(
                self._can_replace(inner.results[k], old, inner) or self._can_copy(inner, k, old)
                for inner in op.blocks
            )
        if isinstance(op, nodes.LoopOp):
            start = op.carries[self._positions[x]]
            own = self._sources(start).get(old, False)
            is_safe = start is old or self._start_readers(op)[old] == own
            return is_safe and not self._reads(old, plan.start[op] + 1, block)
        if not (group := self._groups.get(op)):
            return not self._reads(old, plan.start[op], block)
        reads = self._reads(old, plan.start[group[0]], block)
        return all(same and time <= plan.start[group[-1]] for time, same in reads)

    def _can_copy(self, block: Block, k: int, old: Value) -> bool:
        """Whether a result can overwrite a value when its block ends."""
        x, (turns, last) = block.results[k], self._last_readers(block)
        return x is old or (last.get(old, 0) <= turns[k] and self._sources(x).get(old, True))

    def _reads_only(self, x: Value, old: Value, cells: Access) -> bool:
        """Whether `x` reads a tile only through a view of some cells, each lane at its own."""
        op = None if x in self.plan.stored or x.size != cells.size else x.op
        if isinstance(op, nodes.ViewOp) and op.x is old:
            return _lanes(op.access) == _lanes(cells)
        if isinstance(op, nodes.MapOp) or (isinstance(op, nodes.ViewOp) and keeps_lanes(op)):
            return all(self._reads_only(y, old, cells) for y in op.args)
        return old not in self._sources(x)

    def _can_build_over(self, buffer: Buffer, old: Value, body: Block) -> bool:
        """Whether each part of a buffer is all that still reads the cells that it replaces."""
        plan, uses = self.plan, self.kernel.uses[buffer]
        stores = boxes(self.kernel, buffer, [x for x in uses if isinstance(x.op, nodes.WriteOp)])
        pairs = itertools.combinations((op.place for op in stores), 2)
        if not 0 < len(stores) <= _MOST_PARTS or not ownership.is_overwritten(self.kernel, buffer):
            return False
        first = plan.start[self._groups.get(stores[0], stores)[0]]
        return (
            all(ownership.apart(*pair) for pair in pairs)
            and {time for time, _ in self._reads(old, first, body)}
            <= {*map(plan.start.get, stores)}
            and all(self._reads_only(op.x, old, op.place.access) for op in stores)
        )

    def _needs_one(self, loop: nodes.LoopOp, k: int) -> bool:
        """Where one tile would cost a copy in each turn, two swap roles."""
        x, old, body = loop.body.results[k], loop.params[k], loop.body
        if not self.plan.is_large(x):
            return False
        if buffer := self.built.get(body, {}).get(k):
            return self._can_build_over(buffer, old, body)
        if self._is_made(x, body):
            return self._can_replace(x, old, body)
        return self._can_copy(body, k, old)

    def _place(self, block: Block, occupants: dict[int, Value]) -> None:
        direct = self.direct[block] = {}
        for k, x in enumerate(block.results):
            old = occupants.get(k)
            if x not in direct and self._is_made(x, block):
                if not old or self._can_replace(x, old, block):
                    direct[x] = k
                    self.occupants.update({x: old} if old else {})
        for op in reversed(block.ops):
            if isinstance(op, nodes.LoopOp):
                single = [k for k, x in enumerate(op.results) if x in self.single]
                for k in single:
                    self._bequeath(op.carries[k], op.results[k], block)
                self._place(op.body, {k: op.params[k] for k in single})
            elif isinstance(op, nodes.IfOp):
                olds = map(self.occupants.get, op.results)
                held = {k: old for k, old in enumerate(olds) if old}
                for inner in op.blocks:
                    self._place(inner, held)

    def _bequeath(self, start: Value, result: Value, block: Block) -> None:
        """Make what a loop starts from in the loop's own tile, if nothing else needs it later."""
        if start in self.heirs or not self._is_made(start, block):
            return
        old = self.occupants.get(result)
        if self._can_replace(result, start, block):
            if not old or self._can_replace(start, old, block):
                self.heirs[start] = result
                self.occupants.update({start: old} if old else {})
