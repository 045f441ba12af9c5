"""Split a loop into phases, so that all but its recurrences run on vectors of steps."""

from collections.abc import Mapping

from jaxext._compiler.analysis.lanes import cell_stride, lane_stride
from jaxext._compiler.analysis.ownership import is_overwritten
from jaxext._compiler.analysis.work import trips
from jaxext._compiler.costs.phases import Phase, Phases
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import compiler_pass
from jaxext._compiler.ir.nodes import (
    AllocOp,
    Buffer,
    KernelIR,
    LoopOp,
    MapOp,
    MemoryOp,
    Node,
    Op,
    StoreOp,
    Value,
    walk,
)
from jaxext._compiler.ir.rewrite import Rewriter
from jaxext._compiler.passes.vectorize import InLanes


def _runs_backwards(loop: LoopOp) -> bool:
    places = (op.place for op, _ in walk(loop.body.ops) if isinstance(op, MemoryOp))
    strides = [cell_stride(place, loop.counter) for place in places]
    return sum(stride < 0 for stride in strides) > sum(stride > 0 for stride in strides)


def _repeatable_stores(kernel: KernelIR, loop: LoopOp, varying: set[Node]) -> set[Op]:
    """Those whose cells follow from the counter alone, and which nothing in the loop reads."""

    def is_repeatable(op: StoreOp) -> bool:
        uses = (x for x, parents in kernel.uses[op.place.buffer] if loop in parents)
        is_fixed = lane_stride(op.place, loop.counter, varying) is not None
        is_outer = op.place.buffer.level < loop.counter.level and op.place.mask not in varying
        return is_fixed and is_outer and all(isinstance(x, StoreOp) for x in uses)

    return {op for op in loop.body.ops if isinstance(op, StoreOp) and is_repeatable(op)}


class _StepBatch(InLanes):
    """Batch `k` of a loop: `count` steps from `first` on. `outer` writes their serial phases.

    If the loop's length is known, the short batch comes first. Its idle lanes are then steps of the
    next batch, so they may load with no mask, and store what that will overwrite.
    """

    def __init__(
        self, outer: Rewriter, loop: LoopOp, plan: Phases, tapes: Mapping[Value, Buffer], k: Value
    ) -> None:
        around = {x for x in loop.touches if x.level < loop.counter.level}
        super().__init__(outer.kernel, loop.counter, plan.width, plan.varying, around)
        self.outer, self.old, self.plan = outer, loop, plan
        self.b, self.buffers, self.tapes = outer.b, outer.buffers, tapes
        self.env = {x: outer.env[x] for x in loop.free_values}
        self.is_reversed = _runs_backwards(loop)
        b, length = self.b, outer.env[loop.count]
        idle = -trips(loop) % self.lanes if loop.is_fixed else 0
        start = b.map("sub", b.map("mul", k, self.lanes), idle)
        self.first, steps = b.map("max", start, 0), self._lane(b.iota(k.dtype, [self.lanes], 0))
        if loop.is_fixed:
            self.count = b.map("add", b.map("min", start, 0), self.lanes)
        else:
            self.count = b.map("min", b.map("sub", length, start), self.lanes)
        is_live = b.map("lt", steps, self.count)
        self.mask = None if is_live.number else is_live
        self.exists = None if loop.is_fixed else self.mask
        self.unmasked = _repeatable_stores(self.kernel, loop, plan.varying) if idle else set()
        self.env[loop.counter] = b.map("add", self.first, steps)

    def _lane(self, step: Value) -> Value:
        """That of a step of the batch. The lanes follow memory, and so need no reversing."""
        return self.b.map("sub", self.lanes - 1, step) if self.is_reversed else step

    def _bounded(self, loaded: Value, old: Value) -> Value:
        """A tape loses the bounds of an index, which spare its range checks."""
        low, high = old.bounds
        if old.dtype.kind not in "iu" or high - low >= 2**30:
            return loaded
        return self.b.map("min", self.b.map("max", loaded, low), high)

    def run_phases(self, carries: Values) -> Values:
        state = dict(zip(self.old.params, carries, strict=True))
        for phase in self.plan.phases:
            run = self._serial if phase.is_serial else self._vector
            found = run(phase, [state[x] for x in phase.carries])
            state.update(zip(phase.carries, found, strict=True))
        return list(state.values())

    def _new_carries(self, phase: Phase, rewriter: Rewriter) -> Values:
        later = dict(zip(self.old.params, self.old.body.results, strict=True))
        return rewriter.values(later[x] for x in phase.carries)

    def _serial(self, phase: Phase, carries: Values) -> Values:
        b, outer, counter = self.b, self.outer, self.old.counter

        def step(i: Value, state: Values) -> Values:
            outer.env[counter] = b.map("add", self.first, i)
            outer.env.update(zip(phase.carries, state, strict=True))
            for x in phase.reads:
                row = self._bounded(b.load(b.row(self.tapes[x], [self._lane(i)])), x)
                outer.env[x] = b.reshape(row, x.shape)
            outer.ops(phase.ops)
            for x in phase.writes:
                b.store(b.row(self.tapes[x], [self._lane(i)]), b.reshape(outer.env[x], [x.size]))
            return self._new_carries(phase, outer)

        return b.loop(self.count, carries, step)

    def _vector(self, phase: Phase, carries: Values) -> Values:
        b = self.b
        self.env.update(zip(phase.carries, carries, strict=True))
        for x in phase.reads:
            rows = self._bounded(b.load(b.whole(self.tapes[x])), x)
            self.env[x] = b.reshape(b.transpose(rows, [1, 0]), (*x.shape, self.lanes))
        self.ops(phase.ops)
        for x in phase.writes:
            columns = b.reshape(self.full(x), (x.size, self.lanes))
            b.store(b.whole(self.tapes[x]), b.transpose(columns, [1, 0]))
        return self._new_carries(phase, self)

    def visit(self, op: Op) -> Values:
        if op in self.unmasked:
            mask, self.mask = self.mask, None
            super().visit(op)
            self.mask = mask
            return ()
        if not isinstance(op, MapOp) or op not in self.plan.totals:
            return super().visit(op)
        old = self.plan.totals[op].operand
        (term,) = (x for x in op.args if x is not old)
        total = self.b.reduce(op.fn, self.active(op.fn, self.full(term)), [len(term.shape)])
        return [self.b.map(op.fn, self.env[old], total)]


class _Fission(Rewriter):
    def __init__(self, kernel: KernelIR, plans: Mapping[LoopOp, Phases]) -> None:
        super().__init__(kernel)
        self.plans = plans

    def visit(self, op: Op) -> Values:
        if isinstance(op, AllocOp) and op.zeroed and is_overwritten(self.kernel, old := op.buffer):
            # The stores of the batches will hide that they cover it.
            self.buffers[old] = self.b.alloc(old.name, old.shape, old.dtype, zeroed=False)
            return ()
        if not isinstance(op, LoopOp) or not (plan := self.plans.get(op)):
            return super().visit(op)
        b, width = self.b, plan.width
        count = b.map("max", self.env[op.count], 0)
        # That is `cdiv`, in a form that cannot overflow.
        batches = b.map("add", b.map("div", b.map("sub", count, 1), width), 1)
        batches = b.map("min", batches, count)
        # A flat row for each step is transposed in registers. Idle lanes read zeros or old rows.
        is_ragged = count.number is None or count.number.item() % width != 0
        taped = (x for phase in plan.phases for x in phase.writes)
        tapes = {x: b.alloc("tape", (width, x.size), x.dtype, is_ragged) for x in taped}

        def batch(k: Value, carries: Values) -> Values:
            return _StepBatch(self, op, plan, tapes, k).run_phases(carries)

        return b.loop(batches, self.values(op.carries), batch)


@compiler_pass
def split_loops(kernel: KernelIR, plans: Mapping[LoopOp, Phases]) -> KernelIR:
    return _Fission(kernel, plans).run() if plans else kernel
