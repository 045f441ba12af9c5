"""Reverse mode: each program recomputes its values, then runs its operations backwards.

| Forward | Backward, on the cotangent's buffer |
| --- | --- |
| load | atomic add |
| atomic add | load |
| store | take the cotangent and leave zero, the last lane first |
| `add` or `xchg` with old values | the same atomic, with the lanes reversed |

The inputs are the only residuals.
"""

from collections.abc import Mapping, Sequence

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.activity import active_set
from jaxext._compiler.autodiff import cotangents
from jaxext._compiler.autodiff.carried import Carried, Masks
from jaxext._compiler.autodiff.checkpoints import Checkpoints
from jaxext._compiler.autodiff.cotangents import Cotangent
from jaxext._compiler.autodiff.forward import Derived
from jaxext._compiler.autodiff.localize import as_value, localize
from jaxext._compiler.autodiff.replay import Replay
from jaxext._compiler.ir.nodes import F32, PURE, WRITES, Block, Buffer, Kernel, Op, Value, is_narrow
from jaxext._compiler.ir.values import scalar_of
from jaxext._compiler.passes.dce import live_set, prune
from jaxext._compiler.passes.mem2reg import promote

Values = Sequence[Value]
Sums = dict[Value, Cotangent]


class _Reverse(Replay):
    """`saved` says which carries of a loop to keep. A loop that is not in it keeps them all."""

    def __init__(
        self,
        kernel: Kernel,
        inputs: Sequence[Buffer],
        saved: Mapping[Op, Sequence[int]],
        masks: Masks,
    ) -> None:
        super().__init__(kernel)
        self.inputs, self.saved, self.masks = inputs, saved, masks
        self.active = active_set(kernel, inputs)
        self.parents = dict(kernel.body.walk())
        self.plans: dict[Op, list[Checkpoints]] = {}
        self.partners = {
            buffer: Buffer(f"ct_{buffer.name}", buffer.shape, self._sum_dtype(buffer))
            for buffer in kernel.inputs + kernel.outputs
            if buffer in self.active
        }

    def _sum_dtype(self, buffer: Buffer) -> object:
        """A narrow input's cotangent is summed in f32, unless each cell has one term."""
        uses = self.kernel.uses[buffer]
        once = len(uses) == 1 and ownership.touches_once(self.kernel, *uses[0])
        narrow = is_narrow(buffer.dtype) and buffer not in self.kernel.outputs
        return F32 if narrow and not once else buffer.dtype

    def program(self, ids: Values) -> None:
        self.env.update((("ct", buffer), partner) for buffer, partner in self.partners.items())
        for buffer in self.kernel.inputs + self.kernel.outputs:
            self.adopt(buffer)
        self.backwards(self.kernel.body, self.known_ids(ids), {})

    def backwards(self, block: Block, params: Values, sums: Sums) -> Sums:
        """Replay a block, and turn the cotangents of its results into those of what it uses."""
        self.env.update(zip(block.params, params))
        for op in block.ops:
            self.b.source = op.source
            results = (
                self._record(op) if op.kind == "loop" and self._matters(op) else self.visit(op)
            )
            self.env.update(zip(op.results, results))
            if op.kind == "alloc" and (buffer := op.attrs["buffer"]) in self.active:
                self.env["ct", buffer] = self.b.alloc(f"ct_{buffer.name}", *buffer.type)
        for op in reversed(block.ops):
            self.b.source = op.source
            self._step(op, [sums.pop(x, None) for x in op.results], sums)
        return sums

    def _matters(self, op: Op) -> bool:
        touched = (o.at.buffer for o, _ in Block((), [op]).walk() if o.at)
        return not self.active.isdisjoint([*op.results, *touched])

    def _add(self, sums: Sums, x: Value, ct: Cotangent | None) -> None:
        if ct and x in self.active:
            sums[x] = cotangents.plus(self.b, sums.get(x), ct)

    def _take(self, sums: Sums, values: Values) -> list[Cotangent]:
        nowhere = self.b.const(False, bool)
        return [sums.get(x) or Cotangent(self.b.zeros(x), nowhere) for x in values]

    def _step(self, op: Op, cts: Sequence[Cotangent | None], sums: Sums) -> None:
        if op.kind in PURE:
            active = [x in self.active for x in op.args]
            if any(cts) and any(active):
                found = cotangents.through(self.b, op, self.values(op.args), active, cts)
                for x, ct in zip(op.args, found):
                    self._add(sums, x, ct)
        elif op.kind == "alloc":
            if op.args and op.args[0] in self.active:
                total = self.b.load(self.b.whole(self.env["ct", op.attrs["buffer"]]))
                self._add(sums, op.args[0], Cotangent(total))
        elif op.at:
            self._add(sums, op.args[0], self._memory(op, cts[0] if cts else None))
        elif op.blocks and self._matters(op):
            (self._branch if op.kind == "if" else self._loop)(op, cts, sums)

    def _memory(self, op: Op, ct: Cotangent | None) -> Cotangent | None:
        """Transpose a memory operation, and return the cotangent of its argument."""
        b, buffer = self.b, op.place.buffer
        place = self.place(op.place, self.env.get(("ct", buffer)))
        if op.kind == "load":
            if ct and buffer in self.active:
                x = ct.raw if ct.live is place.mask else ct.value(b)
                b.accumulate("add", place, b.convert(x, place.buffer.dtype))
            if not (ct and place.mask and op.args[0] in self.active):
                return None
            unread = cotangents.within(b, ct.raw, b.both(ct.live, b.map("not", place.mask)), True)
            return cotangents.unbroadcast(b, unread, op.args[0].shape)
        if buffer not in self.active:
            return None
        fn, zeros = op.attrs.get("fn", "xchg"), b.zeros(op.args[0])
        if ct is None and (fn == "add" or self._is_only_write(op)):
            found = b.load(place, poison=False)
        elif op.kind == "store" and self._is_private(op):
            found = b.load(place, poison=False)
            b.store(place, zeros)
        else:
            reverse = not op.attrs.get("reverse")
            found = b.atomic(fn, place, ct.value(b) if ct else zeros, reverse, poison=False)
        live = place.mask or b.in_range(b.coordinates(place), buffer.shape)
        return cotangents.within(b, found, live)

    def _is_only_write(self, op: Op) -> bool:
        """Whether nothing that an operation overwrites has a cotangent."""
        buffer = op.place.buffer
        alone = sum(o.kind in WRITES for o, _ in self.kernel.uses[buffer]) == 1
        once = ownership.touches_once(self.kernel, op, self.parents[op])
        return alone and once and buffer not in self.inputs

    def _is_private(self, op: Op) -> bool:
        return ownership.lanes_differ(op.place) and ownership.is_owned(self.kernel, op.place.buffer)

    def _branch(self, op: Op, cts: Sequence[Cotangent | None], sums: Sums) -> None:
        b, free = self.b, [x for x in op.free_values() if x in self.active]
        lives: list[list[Value | None]] = []

        def run(block: Block) -> Values:
            inner: Sums = {}
            for x, ct in zip(block.results, cts):
                self._add(inner, x, ct)
            with self.again():
                found = self._take(self.backwards(block, (), inner), free)
            lives.append([ct.live for ct in found])
            masks = [ct.live or b.const(True, bool) for ct in found]
            wide = [b.broadcast(mask, x.shape) for mask, x in zip(masks, free)]
            return [*(ct.value(b) for ct in found), *wide]

        predicate = self.env[op.args[0]]
        found = b.branch(predicate, *(lambda x=x: run(x) for x in op.blocks))
        for x, total, live, *sides in zip(free, found, found[len(free) :], *lives):
            known = [True if side is None else scalar_of(side) for side in sides]
            if None not in known and len(known) == 2:
                live = b.select(predicate, *(b.const(side, bool) for side in known))
            self._add(sums, x, cotangents.within(b, total, live))

    def _kept(self, op: Op) -> Sequence[int]:
        return self.saved.get(op, range(len(op.results)))

    def _record(self, op: Op) -> Values:
        """Run a loop, count its iterations, and save its carries."""
        b, (block,), kept = self.b, op.blocks, self._kept(op)
        count = self.env[op.args[0]]
        plan = Checkpoints.plan(b, count.bounds[1], [op.results[k].type for k in kept])
        first = None if op.attrs["conditional"] else plan.last_chunk(count)

        def step(i: Value, state: Values) -> Values:
            plan.save(i, [state[k] for k in kept], first)
            return [*self.block(block, [i, *state[:-1]]), b.map("add", i, 1)]

        *results, trips = self.loop(op, [*self.values(op.args[1:]), b.zeros(count)], step)
        self.env["plan", op] = plan, trips if op.attrs["conditional"] else count
        self.plans.setdefault(op, []).append(plan)
        return results

    def _loop(self, op: Op, cts: Sequence[Cotangent | None], sums: Sums) -> None:
        b, (block,), kept = self.b, op.blocks, self._kept(op)
        plan, count = self.env["plan", op]
        chosen = [k for k, x in enumerate(op.results) if x in self.active]
        free = [x for x in op.free_values() if x in self.active]

        def params(i: Value, carries: Values) -> Values:
            known = dict(zip(kept, carries))
            return [i, *(known.get(k) or b.zeros(x) for k, x in enumerate(op.results))]

        def advance(i: Value, carries: Values) -> Values:
            with self.again():
                results = self.block(block, params(i, carries))
            return [results[k] for k in kept]

        def visit(i: Value, carries: Values, state: Values) -> Values:
            found = carried.unpack(state)
            inner = dict(zip(free, found[len(chosen) :]))
            for k, ct in zip(chosen, found):
                self._add(inner, block.results[k], ct)
            with self.again():
                self.backwards(block, params(i, carries), inner)
            return carried.pack(self._take(inner, [block.params[1 + k] for k in chosen] + free))

        given = {x: ct for x, ct in zip(op.results, cts) if ct}
        start = self._take(given, [op.results[k] for k in chosen] + free)
        carried = Carried(b, self.masks, op, start)
        found = carried.unpack(plan.walk(count, advance, carried.pack(start), visit))
        for k, ct in zip(chosen, found):
            self._add(sums, op.args[1 + k], ct)
        for x, ct in zip(free, found[len(chosen) :]):  # It may have been moved out of the loop.
            self._add(sums, x, cotangents.within(b, ct.raw, ct.live or b.map("gt", count, 0)))


def reverse(
    kernel: Kernel, inputs: Sequence[Buffer], outputs: Sequence[Buffer], in_place: Sequence[Buffer]
) -> Derived:
    """The kernel that maps the cotangents of `outputs` to those of `inputs`.

    It adds to the cotangents of the inputs in `in_place`, which are inputs of its own.
    """
    kernel = prune(kernel, outputs, effects=False).replace(inputs=kernel.inputs)
    saved: dict[Op, list[int]] = {}
    masks: Masks = {}
    while True:
        rewriter, assumed = _Reverse(kernel, inputs, saved, masks), dict(masks)
        partners = rewriter.partners
        given = [partners[b] for b in dict.fromkeys((*outputs, *in_place)) if b in partners]
        derived = rewriter.run(
            name=f"{kernel.name}_vjp",
            inputs=(*kernel.inputs, *given),
            outputs=(*kernel.outputs, *partners.values()),
        )
        wanted = [partners[buffer] for buffer in inputs]
        live = live_set(derived, wanted)
        missing = [
            op.attrs["of"] for op, _ in derived.body.walk() if op.kind == "missing" and op in live
        ]
        if missing:
            kernel, saved = as_value(*localize(kernel, missing[0])), {}
        elif masks != assumed:
            continue
        elif not saved and any(p.chunk for plans in rewriter.plans.values() for p in plans):
            for op, plans in rewriter.plans.items():  # Plan again for the carries that are needed.
                rows = [row for plan in plans for row in (plan.tapes, plan.slots) if row]
                saved[op] = [k for k, kept in enumerate(zip(*rows)) if not live.isdisjoint(kept)]
        else:
            break
    written = {b for b, uses in derived.uses.items() if any(op.kind in WRITES for op, _ in uses)}
    kept = [b for b in derived.outputs if b in written or b in wanted or b not in derived.inputs]
    return Derived(
        prune(promote(prune(derived.replace(outputs=tuple(kept)), wanted)), wanted), partners
    )
