"""Leave values in the buffers that made them, and update those where the old value is dead.

A loop that sets one row of a carry at each turn then costs one row for each turn.
"""

from collections.abc import Iterable, Mapping

from jaxext._compiler.analysis.updates import LEAST_IN_PLACE, Updates, is_excerpt
from jaxext._compiler.analysis.work import is_small_tile, turns, vector_stride
from jaxext._compiler.backends.cpu.codegen.tile_plan import crossed_axis
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Place, Value
from jaxext._compiler.ir.rewrite import Rewriter, rebuild_at


class _InPlace(Rewriter):
    """`held` says where old values and snapshots lie. Each use loads them from there anew."""

    def __init__(self, kernel: KernelIR) -> None:
        super().__init__(kernel)
        self.updates, self.turns = Updates(kernel), turns(kernel)
        self.held: dict[Value | Buffer, Place] = {}
        self.changed = False

    def _fetch(self, values: Iterable[Value]) -> None:
        for x in filter(self.held.__contains__, values):
            if crossed_axis(x) is None:
                self.env[x] = self.b.load(self.held[x])
            else:  # A view is turned in blocks, where a load would be gathered.
                source, access = x.as_view()
                self.env[x] = self.b.view(self.b.load(self.held[source]), access)

    def _home(self, x: Value) -> Buffer | None:
        """The buffer that holds just `x`, if one does that may be written."""
        place = self.held.get(x)
        return place.buffer if place and place.is_whole else None

    def ops(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.b.source = op.source
            if isinstance(op, nodes.LoopOp):
                self._loop(op)
            elif isinstance(op, nodes.IfOp):
                self._branch(op)
            elif not self._stays(op):
                self._fetch(op.operands)
                super().ops([op])

    def _stays(self, op: Op) -> bool:
        """Whether an operation only gives another name to what is in memory already."""
        b, held, updates = self.b, self.held, self.updates
        match op:
            case nodes.LoadOp() if op.result in updates.loads and op.result.size >= LEAST_IN_PLACE:
                if op.place.buffer in held or self.buffer(op.place.buffer) in b.constant:
                    return False
                held[op.result] = b.whole(self.buffer(op.place.buffer))
            case nodes.ViewOp() if op.x in held:
                place = b.through(held[op.x], Place(Buffer("", *op.x.type), op.access))
                assert place, "A view lies inside its tile."
                if is_excerpt(op):
                    self.env[op.result] = b.load(place)
                else:
                    held[op.result] = place
            case nodes.SnapshotOp() if op.x in held:
                uses = self.kernel.uses[op.buffer]
                if not self._home(op.x) and not all(use.op.place.is_inside for use in uses):
                    return False
                if self._is_better_turned(op):
                    return False
                held[op.buffer], self.changed = held[op.x], True
            case nodes.AllocOp() if op.buffer in updates.copies:
                pass  # Its first store decides.
            case nodes.StoreOp(place=Place(buffer=old)) if updates.copies.get(old) is op:
                if (home := self._home(op.x)) and updates.dies_at(op.x, op):
                    self.buffers[old], self.changed = home, True
                    return True
                self.buffers[old] = b.alloc(old.name, old.shape, old.dtype, zeroed=False)
                return False
            case _:
                return False
        return True

    def _is_better_turned(self, op: nodes.SnapshotOp) -> bool:
        """Whether so many rows of a transpose are read that a copy beats reading columns."""
        if crossed_axis(op.x) is None:
            return False
        rows = (use.op for use in self.kernel.uses[op.buffer] if vector_stride(use.op.place) == 1)
        cells = sum(
            self.turns[x] * x.place.access.size
            for x in rows
            if not is_small_tile(x.place.access.shape)
        )
        return 2 * cells >= self.turns[op] * op.x.size

    def visit(self, op: Op) -> Values:
        if not isinstance(op, nodes.LoadOp) or op.place.buffer not in self.held:
            return super().visit(op)
        outer = self.held[op.place.buffer]
        if outer.is_whole:
            place = self.place(op.place, outer.buffer)
        else:
            place = self.b.through(outer, self.place(op.place))
        assert place, "Rebuilding a place does not widen its bounds."
        return rebuild_at(self.b, op, self.values(op.args), place)

    def block(self, block: Block, params: Values = ()) -> list[Value]:
        self.env.update(zip(block.params, params, strict=True))
        return self._run(block, {})

    def _run(self, block: Block, homes: Mapping[int, Buffer]) -> list[Value]:
        """Build a block, leave some of its results in buffers, and return the others."""
        self.ops(block.ops)
        moved = [(k, x) for k, x in enumerate(block.results) if k in homes]
        moved = [(k, x) for k, x in moved if self._home(x) is not homes[k]]
        rest = [x for k, x in enumerate(block.results) if k not in homes]
        self._fetch([*rest, *(x for _, x in moved)])  # All loads come before any store.
        for k, x in moved:
            self.b.store(self.b.whole(homes[k]), self.env[x])
        return self.values(rest)

    def _bind(self, values: Values, homes: Mapping[int, Buffer], others: Values) -> None:
        self.held.update((values[k], self.b.whole(home)) for k, home in homes.items())
        rest = [x for k, x in enumerate(values) if k not in homes]
        self.env.update(zip(rest, others, strict=True))
        self.changed |= bool(homes)

    def _loop(self, op: nodes.LoopOp) -> None:
        b, homes = self.b, {}
        self._fetch(op.operands)
        for k, x in enumerate(op.carries):
            if x.size >= LEAST_IN_PLACE and self.updates.is_updated(op, k):
                if (home := self._home(x)) and self.updates.dies_at(x, op):
                    homes[k] = home
                else:
                    homes[k] = b.copy("carry", self.env[x])

        def body(i: Value, state: Values) -> Values:
            self.env[op.counter] = i
            self._bind(op.params, homes, state)
            return self._run(op.body, homes)

        start = self.values(x for k, x in enumerate(op.carries) if k not in homes)
        self._bind(op.results, homes, self.loop(op, start, body))

    def _branch(self, op: nodes.IfOp) -> None:
        homes: dict[int, Buffer] = {}
        for k, result in enumerate(op.results):
            x = self.updates.branch_origin(op, result)
            if x and (home := self._home(x)) and home not in homes.values():
                if self.updates.dies_at(x, op):
                    homes[k] = home
        self._fetch(op.operands)
        found = self.control(op, (), lambda block, _: self._run(block, homes))
        self._bind(op.results, homes, found)


@compiler_pass
def update_in_place(kernel: KernelIR) -> KernelIR:
    if not any(b.size >= LEAST_IN_PLACE and b not in kernel.arguments for b in kernel.uses):
        return kernel
    rewriter = _InPlace(kernel)
    result = rewriter.run()
    return result if rewriter.changed else kernel
