"""Reverse mode: each program recomputes its values, then runs its operations backwards.

The inputs are the only residuals. What `saving` keeps of the forward pass is among them.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import assert_never

from jaxext._compiler import pipeline
from jaxext._compiler.analysis.activity import active_set
from jaxext._compiler.analysis.liveness import live_set
from jaxext._compiler.analysis.shards import written
from jaxext._compiler.autodiff.carried import Carried, Masks
from jaxext._compiler.autodiff.checkpoints import CarryStore
from jaxext._compiler.autodiff.cotangents import Cotangent, nothing, plus, unbroadcast, within
from jaxext._compiler.autodiff.forward import Derived
from jaxext._compiler.autodiff.localize import as_value, localize
from jaxext._compiler.autodiff.memory import MemoryRules
from jaxext._compiler.autodiff.pullback import Cotangents, through
from jaxext._compiler.autodiff.replay import Replay
from jaxext._compiler.autodiff.shared_work import repeated_work
from jaxext._compiler.autodiff.speculate import speculate
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.builder import Values
from jaxext._compiler.ir.manager import record, within_limits
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Node, Op, Value
from jaxext._compiler.ir.types import BOOL
from jaxext._compiler.passes.dce import slice_outputs

Sums = dict[Value, Cotangent]


class _Reverse(Replay):
    """`saved` says which carries of a loop to keep. A loop that is not in it keeps them all."""

    def __init__(
        self,
        kernel: KernelIR,
        inputs: Sequence[Buffer],
        saved: Mapping[nodes.LoopOp, Sequence[int]],
        masks: Masks,
    ) -> None:
        super().__init__(kernel)
        self.saved, self.masks = saved, masks
        self.active = active_set(kernel, inputs)
        self.rules = MemoryRules(self.b, kernel, inputs)
        self.adjoints = {
            buffer: self.rules.for_argument(buffer)
            for buffer in kernel.inputs + kernel.outputs
            if buffer in self.active
        }
        self.stores: dict[nodes.LoopOp, list[CarryStore]] = {}
        self.trips: dict[nodes.LoopOp, Value] = {}

    def program(self, ids: Values) -> None:
        self.start()
        self.backwards(self.kernel.body, ids, {})

    def backwards(self, block: Block, params: Values, sums: Sums) -> Sums:
        """Replay a block, and turn the cotangents of its results into those of what it uses."""
        self.env.update(zip(block.params, params, strict=True))
        for op in block.ops:
            if isinstance(op, nodes.LoopOp) and self._matters(op):
                self.b.source = op.source
                self.env.update(zip(op.results, self._record(op), strict=True))
            else:
                self.ops([op])
            if isinstance(op, nodes.LocalOp) and op.buffer in self.active:
                self.adjoints[op.buffer] = self.rules.for_local(op.buffer)
        for op in reversed(block.ops):
            self.b.source = op.source
            self._step(op, [sums.pop(x, None) for x in op.results], sums)
        return sums

    def _matters(self, op: nodes.ControlOp) -> bool:
        return not self.active.isdisjoint([*op.results, *op.touches])

    def _add(self, sums: Sums, x: Value, ct: Cotangent | None) -> None:
        if ct and x in self.active:
            sums[x] = plus(self.b, sums.get(x), ct)

    def _take(self, sums: Sums, values: Values) -> list[Cotangent]:
        return [sums.get(x) or nothing(self.b, x) for x in values]

    def _step(self, op: Op, cts: Cotangents, sums: Sums) -> None:
        if isinstance(op, nodes.PureOp):
            active = [x in self.active for x in op.args]
            if any(cts) and any(active):
                found = through(self.b, op, self.values(op.args), active, cts)
                for x, ct in zip(op.args, found, strict=True):
                    self._add(sums, x, ct)
            return
        if isinstance(op, nodes.ControlOp) and not any(cts):
            if not any(writes and x in self.active for x, writes in op.touches.items()):
                return  # It would only pass zeros on, as after a `stop_gradient`.
        ct = cts[0] if cts else None
        match op:
            case nodes.LoadOp() if ct:
                self._add(sums, op.other, self._load(op, ct))
            case nodes.StoreOp() | nodes.AtomicOp() | nodes.CasOp() if adjoint := self.adjoints.get(
                op.place.buffer
            ):
                self._add(sums, op.x, self.rules.write(op, self.place(op.place), adjoint, ct))
            case nodes.SnapshotOp() if op.x in self.active:
                self._add(sums, op.x, self.rules.snapshot(self.adjoints[op.buffer]))
            case nodes.IfOp() if self._matters(op):
                self._branch(op, cts, sums)
            case nodes.LoopOp() if self._matters(op):
                self._loop(op, cts, sums)
            case (
                nodes.LoadOp()
                | nodes.StoreOp()
                | nodes.AtomicOp()
                | nodes.CasOp()
                | nodes.SnapshotOp()
                | nodes.IfOp()
                | nodes.LoopOp()
            ):
                pass  # Nothing here is differentiated.
            case nodes.AllocOp() | nodes.CheckOp() | nodes.PrintOp() | nodes.CallOp():
                pass  # Only fused code has functions, and nothing is derived from it.
            case _:
                assert_never(op)

    def _load(self, op: nodes.LoadOp, ct: Cotangent) -> Cotangent | None:
        """Transpose a load, and return the cotangent of `other`."""
        b, place = self.b, self.place(op.place)
        if adjoint := self.adjoints.get(op.place.buffer):
            self.rules.load(place, adjoint, ct)
        if place.mask is None or op.other not in self.active:
            return None
        unread = within(b, ct.raw, b.both(ct.live, b.map("not", place.mask)), True)
        return unbroadcast(b, unread, op.other.shape)

    def _branch(self, op: nodes.IfOp, cts: Cotangents, sums: Sums) -> None:
        b, free = self.b, [x for x in op.free_values if x in self.active]
        sides: list[list[Cotangent]] = []

        def run(block: Block) -> Values:
            inner: Sums = {}
            for x, ct in zip(block.results, cts, strict=True):
                self._add(inner, x, ct)
            with self.again():
                sides.append(self._take(self.backwards(block, (), inner), free))
            return [*(ct.value(b) for ct in sides[-1]), *(ct.mask(b) for ct in sides[-1])]

        predicate = self.env[op.predicate]
        found = b.branch(predicate, lambda: run(op.then), lambda: run(op.otherwise))
        for k, x in enumerate(free):
            live = found[len(free) + k]
            known = [(side[k].live or b.const(True, BOOL)).number for side in sides]
            known = [b.const(side, BOOL) for side in known if side is not None]
            if len(known) == 2:  # A scalar mask is cheaper than the tile that the branch returns.
                live = b.select(predicate, known[0], known[1])
            self._add(sums, x, within(b, found[k], live))

    def _kept(self, op: nodes.LoopOp) -> Sequence[int]:
        return self.saved.get(op, range(len(op.results)))

    def _record(self, op: nodes.LoopOp) -> Values:
        """Run a loop, count its iterations, and save its carries."""
        b, kept, count = self.b, self._kept(op), self.env[op.count]
        store = CarryStore.allocate(b, count.bounds[1], [op.results[k].type for k in kept])
        first = None if op.conditional else store.last_chunk(count)

        def step(i: Value, state: Values) -> Values:
            store.save(i, [state[k] for k in kept], first)
            return [*self.block(op.body, [i, *state[:-1]]), b.map("add", i, 1)]

        *results, trips = self.loop(op, [*self.values(op.carries), b.zeros(count)], step)
        self.trips[op] = trips if op.conditional else count
        self.stores.setdefault(op, []).append(store)
        return results

    def _loop(self, op: nodes.LoopOp, cts: Cotangents, sums: Sums) -> None:
        b, block, kept = self.b, op.body, self._kept(op)
        store, count = self.stores[op][-1], self.trips[op]
        chosen = [k for k, x in enumerate(op.results) if x in self.active]
        free = [x for x in op.free_values if x in self.active]

        def params(i: Value, carries: Values) -> Values:
            known = dict(zip(kept, carries, strict=True))
            return [i, *(known.get(k) or b.zeros(x) for k, x in enumerate(op.results))]

        def advance(i: Value, carries: Values) -> Values:
            with self.again():
                results = self.block(block, params(i, carries))
            return [results[k] for k in kept]

        def visit(i: Value, carries: Values, state: Values) -> Values:
            found = carried.unpack(state)
            inner = dict(zip(free, found[len(chosen) :], strict=True))
            for k, ct in zip(chosen, found[: len(chosen)], strict=True):
                self._add(inner, block.results[k], ct)
            with self.again():
                self.backwards(block, params(i, carries), inner)
            return carried.pack(self._take(inner, [op.params[k] for k in chosen] + free))

        given = {x: ct for x, ct in zip(op.results, cts, strict=True) if ct}
        start = self._take(given, [op.results[k] for k in chosen] + free)
        carried = Carried(b, self.masks, op, start)
        found = carried.unpack(store.walk(count, advance, carried.pack(start), visit))
        for k, ct in zip(chosen, found[: len(chosen)], strict=True):
            self._add(sums, op.carries[k], ct)
        for x, ct in zip(free, found[len(chosen) :], strict=True):
            # The builder may have hoisted `x` out of the loop, so it is dead if that never runs.
            self._add(sums, x, within(b, ct.raw, ct.live or b.map("gt", count, 0)))


def _needed_carries(rewriter: _Reverse, live: set[Node]) -> dict[nodes.LoopOp, list[int]]:
    saved = {}
    for op, stores in rewriter.stores.items():
        rows = [row for store in stores for row in (store.tapes, store.slots) if row]
        carries = enumerate(zip(*rows, strict=True))
        saved[op] = [k for k, buffers in carries if not live.isdisjoint(buffers)]
    return saved


def reverse(
    kernel: KernelIR,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    in_place: Sequence[Buffer],
) -> Derived:
    """The kernel that maps the cotangents of `outputs` to those of `inputs`.

    It adds to the cotangents of the inputs in `in_place`, which are inputs of its own.
    """
    sliced = slice_outputs(kernel, outputs, effects=False)
    kernel = sliced.with_signature(kernel.inputs, sliced.outputs)
    saved: dict[nodes.LoopOp, list[int]] = {}
    masks: Masks = {}
    has_speculated = False
    # Only a finished backward pass shows which reads lack a tape, what shapes the masks of a loop
    # need, and which carries it uses. So build it again until none of those changes.
    while True:
        rewriter, assumed = _Reverse(kernel, inputs, saved, masks), dict(masks)
        partners = {buffer: adjoint.values for buffer, adjoint in rewriter.adjoints.items()}
        marks = [adjoint.marks for adjoint in rewriter.adjoints.values() if adjoint.marks]
        given = [partners[b] for b in dict.fromkeys((*outputs, *in_place)) if b in partners]
        with within_limits(kernel.name):
            derived = rewriter.run(
                name=f"{kernel.name}_vjp",
                inputs=(*kernel.inputs, *given),
                outputs=(*kernel.outputs, *partners.values(), *marks),
            )
        derived = dataclasses.replace(derived, is_backward=True)
        wanted = [partners[buffer] for buffer in inputs]
        live = live_set(derived, wanted)
        missing = [buffer for stand_in, buffer in rewriter.missing.items() if stand_in in live]
        if missing and not has_speculated:
            kernel, saved, has_speculated = speculate(kernel, dict.fromkeys(missing)), {}, True
        elif missing:
            kernel, saved = as_value(*localize(kernel, missing[0])), {}
        elif masks != assumed:
            continue
        elif not saved and any(x.chunk for xs in rewriter.stores.values() for x in xs):
            saved = _needed_carries(rewriter, live)
        else:
            break
    slow_paths = *kernel.slow_paths, *repeated_work(kernel, rewriter.active)
    derived = dataclasses.replace(derived, slow_paths=slow_paths)
    # A cotangent that is only read is a constant, and its loads can move.
    needed = {*written(derived), *wanted}
    kept = [b for b in derived.outputs if b in needed or b not in derived.inputs]
    derived = slice_outputs(record("reverse", derived.with_signature(derived.inputs, kept)), wanted)
    return Derived(slice_outputs(pipeline.SIMPLIFY(derived), wanted), partners)
