"""The forward and backward passes of a plan, as rolled loops that index their arrays in place."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array, PyTree

from jaxext._compat import Jaxpr, weak_as
from jaxext._jaxprs.barriers import late
from jaxext._jaxprs.effects import as_rerun
from jaxext._jaxprs.masks import T, compact, pick, present, spread
from jaxext._jaxprs.routine import Cotangents
from jaxext._jaxprs.tracing import Aval, call, is_on_host, prune, result_types
from jaxext.loops._scans.loop import Loop
from jaxext.loops._scans.plan import Plan
from jaxext.loops._scans.schedule import traced_stride
from jaxext.loops._scans.step import SplitStep
from jaxext.loops._storage.buffers import allocate, move, on_host, read, write

Index = Array | int
#: The next state, from a position and a state.
_Run = Callable[[Array, PyTree], PyTree]


class Checkpoints(NamedTuple):
    """A stack of carries, each from the start of a block."""

    carries: list[Array]
    blocks: Array  # The block that each slot starts.
    depth: Array  # The number of slots in use.


class Saved(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    checkpoints: Checkpoints | None
    tape: list[Array]
    internals: list[Array]  # Of every step, if the plan keeps them throughout.
    inputs: list[Array]  # Copies in host memory.


class Layout:
    """The buffers of `Saved`: the type of one slice of each, and the number of slices."""

    def __init__(self, loop: Loop, plan: Plan, step: SplitStep) -> None:
        _, carry, xs = loop.inputs(loop.step.in_avals)
        _, self.carry_read, xs_read = loop.inputs(step.reads)
        carry = [on_host(aval, loop.policy.save_carries == "offload") for aval in carry]
        self.internals: list[Aval] = step.internals if plan.throughout else []
        taped = [] if plan.throughout else step.internals

        # Blocks of one step that keep nothing but their carry need no tape and no rerun: the step
        # is reversed straight from its carry. One more slot holds that of the last step.
        self.direct = plan.block == 1 and plan.blocks > 1 and not taped
        self.slots = plan.slots + self.direct
        self.carries: list[Aval] = pick(carry, step.needed) if self.slots else []
        self.tape: list[Aval] = [] if self.direct else pick(carry, self.carry_read) + taped

        offload = loop.policy.save_inputs == "offload"
        xs = [
            on_host(x, offload and (plan.blocks > 1 or used))
            for x, used in zip(xs, xs_read, strict=True)
        ]
        self.copied = [offload and is_on_host(aval) for aval in xs]
        self.inputs: list[Aval] = pick(xs, self.copied)


class Sweeps:
    """Both passes of `plan`. A *position* counts steps in the order in which they run.

    With `is_part`, other code shares the budget, so buffers are made only when they are needed.
    """

    def __init__(self, loop: Loop, plan: Plan, step: SplitStep, is_part: bool = False) -> None:
        self.late = late if is_part else lambda zeros, _: zeros
        self.loop, self.plan, self.step = loop, plan, step
        self.layout = Layout(loop, plan, step)
        self.forward_bar = loop.bar("forward")

    def index(self, position: Array) -> Array:
        return self.loop.length - 1 - position if self.loop.reverse else position

    def origin(self, block: Index) -> Index:
        """The position at which `block` would start if the first block were not short."""
        return self.loop.length - (self.plan.blocks - block) * self.plan.block

    def start(self, block: Index) -> Index:
        origin = self.origin(block)
        return max(origin, 0) if isinstance(origin, int) else jnp.maximum(origin, 0)

    def repeat(self, start: Index, stop: Index, most: int, body: _Run, state: PyTree) -> PyTree:
        """`fori_loop`, unrolled as the loop asks, for at most `most` runs."""
        unroll = min(self.loop.unroll, most)
        start, stop = jnp.int32(start), jnp.int32(stop)
        for width in dict.fromkeys((unroll, 1)):

            def group(counted: PyTree, width: int = width) -> PyTree:
                position, state = counted
                for _ in range(width):
                    position, state = position + 1, body(position, state)
                return position, state

            last = stop - width
            start, state = lax.while_loop(lambda x, last=last: x[0] <= last, group, (start, state))
        return state

    def push(self, stack: Checkpoints, block: Index, carry: Sequence[Array]) -> Checkpoints:
        (blocks,) = write([stack.blocks], stack.depth, [block])
        carries = write(stack.carries, stack.depth, pick(carry, self.step.needed))
        return Checkpoints(carries, blocks, stack.depth + 1)

    def descend(
        self, stack: Checkpoints, block: Index, target: Index, run: _Run, state: PyTree
    ) -> tuple[Checkpoints, PyTree]:
        """Advance `state = (carry, ...)` from `block` to `target`, pushing checkpoints."""
        plan = self.plan
        stride = traced_stride(plan.blocks, plan.slots)

        def hop(loop_state: PyTree) -> PyTree:
            stack, block, state = loop_state
            reached = block + stride(target + 1 - block, plan.slots - stack.depth)
            stack = self.push(stack, block, state[0])
            state = self.repeat(self.start(block), self.start(reached), plan.length, run, state)
            return stack, reached, state

        stack, _, state = lax.while_loop(lambda s: s[1] < target, hop, (stack, block, state))
        return stack, state

    def record(
        self, tape: list[Array], row: Index, carry: list[Array], internals: list[Array]
    ) -> PyTree:
        taped = [] if self.plan.throughout else internals
        return write(tape, row, pick(carry, self.layout.carry_read) + taped)

    def advance(self, args: Sequence[Array]) -> list[Array]:
        return dataclasses.replace(self.loop, step=self.step.advance).scan(*args)

    def forward(self, args: Sequence[Array]) -> tuple[list[Array], Saved]:
        """The loop's outputs, and what `backward` needs."""
        loop, plan, step, layout = self.loop, self.plan, self.step, self.layout
        consts, init, xs = loop.inputs(args)
        last = plan.blocks - 1
        bar = self.forward_bar

        def run(position: Array, state: PyTree) -> PyTree:
            carry, ys, kept, copies, tape = state
            index = self.index(position)
            x = read(xs, index, loop.dims)
            jaxpr = step.forward if plan.throughout or tape else step.advance
            results = call(jaxpr, *consts, *carry, *x)
            internals = results[step.num_outputs :]
            if tape:
                tape = self.record(tape, position - self.origin(last), carry, internals)
            if plan.throughout:
                kept = write(kept, index, internals)
            copies = write(copies, index, pick(x, layout.copied))
            carry, y = loop.outputs(results[: step.num_outputs])
            if bar:
                bar.tick(position + 1)
            return carry, loop.write_outputs(ys, index, y), kept, copies, tape

        stacked = (allocate(loop.length, avals) for avals in (layout.internals, layout.inputs))
        state: PyTree = (init, *self.late((loop.allocate_outputs(), *stacked), args), [])
        stack = None
        if layout.slots:
            zero, blocks = jnp.int32(0), jnp.zeros(layout.slots, jnp.int32)
            carries = self.late(allocate(layout.slots, layout.carries), args)
            stack = Checkpoints(carries, blocks, zero)
            stack, state = self.descend(stack, zero, last, run, state)
            if layout.direct:
                stack = self.push(stack, jnp.int32(last), state[0])
        state = (*state[:-1], self.late(allocate(plan.block, layout.tape), args))
        carry, ys, kept, copies, tape = self.repeat(
            self.start(last), loop.length, plan.block, run, state
        )
        outputs = list(map(weak_as, [*carry, *ys], result_types(loop.step)))
        return outputs, Saved(stack, tape, kept, copies)

    def backward(self, args: Sequence[Array], saved: Saved, cotangents: Cotangents) -> Cotangents:
        """The cotangents of `args`, from those of the outputs."""
        return _Reversal(self, args, saved, cotangents).run()


class _Totals(NamedTuple):
    """The cotangents so far, of those inputs that get one."""

    consts: list[Array]
    carry: list[Array]
    xs: list[Array]


class _Reversal:
    """One backward pass. It visits the blocks from last to first."""

    def __init__(
        self, sweeps: Sweeps, args: Sequence[Array], saved: Saved, cotangents: Cotangents
    ) -> None:
        self.sweeps, self.saved = sweeps, saved
        self.loop = loop = sweeps.loop
        self.plan, self.step, self.layout = sweeps.plan, sweeps.step, sweeps.layout
        self.consts, _, xs = loop.inputs(args)
        self.xs = spread(saved.inputs, self.layout.copied, xs)
        self.dims = spread([0] * len(saved.inputs), self.layout.copied, loop.dims)
        _, self.carry_avals, self.x_avals = loop.inputs(loop.step.in_avals)
        self.invariants = self.step.compute_invariants(self.consts)
        self.pullback = self.step.pullback(present(cotangents))
        self.final_cts, self.y_cts = map(
            pick, loop.outputs(cotangents), loop.outputs(self.pullback.takes)
        )
        self.total_dims = pick(loop.dims, loop.inputs(self.pullback.gives)[2])
        self.bar = loop.bar("backward", sweeps.forward_bar)

    def run(self) -> list[Array]:
        consts, carry, xs = self._grouped(self.pullback.jaxpr.out_avals)
        zeros = _Totals(
            list(map(ad.zeros_like_aval, consts)),
            list(map(ad.zeros_like_aval, carry)),
            allocate(self.loop.length, xs, self.total_dims),
        )
        totals = self.sweeps.late(zeros, (self.final_cts, self.y_cts))
        totals = totals._replace(
            carry=spread(compact(self.final_cts), present(self.final_cts), totals.carry)
        )
        stack, tape, blocks = self.saved.checkpoints, self.saved.tape, self.plan.blocks
        if stack is None:
            totals = self._reverse_block(0, tape, totals)
        else:
            state = jnp.int32(blocks - 1), stack, tape, totals
            state, _ = lax.scan(lambda state, _: (self._visit(*state), None), state, length=blocks)
            totals = state[-1]
        return spread([*totals.consts, *totals.carry, *totals.xs], self.pullback.gives)

    def _grouped(self, results: Sequence[T]) -> list[list[T]]:
        """The results of the backward step, as those for constants, carry and scanned inputs."""
        return [compact(group) for group in self.loop.inputs(spread(results, self.pullback.gives))]

    def _visit(
        self, block: Array, stack: Checkpoints, tape: list[Array], totals: _Totals
    ) -> PyTree:
        """Reach `block` from the top checkpoint, and reverse it."""
        # The forward pass taped the last block, so the loops that would prepare it are empty.
        ready = (block == self.plan.blocks - 1) & (not self.layout.direct)
        top = stack.depth - 1
        needed = self.step.needed
        carry = list(map(move, read(stack.carries, top), pick(self.carry_avals, needed)))
        carry = spread(carry, needed, list(map(ad.zeros_like_aval, self.carry_avals)))
        source = jnp.where(ready, block, read([stack.blocks], top)[0])
        stack = stack._replace(depth=jnp.where(ready, stack.depth, top))
        if self.plan.slots < self.plan.blocks - 1:  # Otherwise each block has its checkpoint.
            stack, (carry,) = self.sweeps.descend(
                stack, source, block, lambda at, state: (self._rerun(at, *state),), (carry,)
            )
        if self.layout.direct:
            return block - 1, stack, tape, self._reverse_step(block, carry, [], totals)
        tape = self._retape(block, jnp.where(ready, 0, self.sweeps.start(block + 1)), carry, tape)
        return block - 1, stack, tape, self._reverse_block(block, tape, totals)

    def _inputs(self, position: Array, carry: list[Array]) -> list[Array]:
        x = read(self.xs, self.sweeps.index(position), self.dims)
        return [*self.consts, *carry, *map(move, x, self.x_avals)]

    def _again(
        self, jaxpr: Jaxpr, position: Array, carry: list[Array], kept: Sequence[Array] = ()
    ) -> tuple[list[Array], list[Array]]:
        """The next carry and any internals. A carry that is not needed stays at zero."""
        needed = self.step.needed
        others = range(len(needed), len(jaxpr.out_avals))
        wanted = needed + [i >= self.step.num_outputs for i in others]
        pruned, _ = prune(jaxpr, wanted, keep_inputs=True)
        results = call(pruned, *self._inputs(position, carry), *kept)
        return spread(results, needed, carry), results[sum(needed) :]

    def _rerun(self, position: Array, carry: list[Array]) -> list[Array]:
        if not self.plan.throughout:
            return self._again(self.step.rerun, position, carry)[0]
        kept = read(self.saved.internals, self.sweeps.index(position))
        return self._again(self.step.replay, position, carry, kept)[0]

    def _retape(
        self, block: Index, stop: Index, carry: list[Array], tape: list[Array]
    ) -> list[Array]:
        sweeps, step = self.sweeps, self.step

        def body(position: Array, state: PyTree) -> PyTree:
            carry, tape = state
            if self.plan.throughout:
                after, internals = self._rerun(position, carry), []
            else:
                after, internals = self._again(as_rerun(step.forward), position, carry)
            return after, sweeps.record(tape, position - sweeps.origin(block), carry, internals)

        return sweeps.repeat(sweeps.start(block), stop, self.plan.block, body, (carry, tape))[1]

    def _reverse_block(self, block: Index, tape: list[Array], totals: _Totals) -> _Totals:
        sweeps = self.sweeps
        start, stop = sweeps.start(block), sweeps.start(block + 1)
        avals = pick(self.carry_avals, self.layout.carry_read)

        def body(mirrored: Array, totals: _Totals) -> _Totals:
            position = start + stop - 1 - mirrored
            row = read(tape, position - sweeps.origin(block))
            carry = spread(map(move, row, avals), self.layout.carry_read)
            return self._reverse_step(position, carry, row[len(avals) :], totals)

        return sweeps.repeat(start, stop, self.plan.block, body, totals)

    def _reverse_step(
        self, position: Array, carry: list[Array], taped: list[Array], totals: _Totals
    ) -> _Totals:
        index = self.sweeps.index(position)
        results = call(
            self.pullback.jaxpr,
            *self.invariants,
            *pick(self._inputs(position, carry), self.step.reads),
            *taped,
            *read(self.saved.internals, index),
            *totals.carry,
            *self.loop.read_cotangents(compact(self.y_cts), index),
        )
        if self.bar:
            self.bar.tick(self.loop.length - position)
        consts, carry, x = self._grouped(results)
        consts = [total + ct for total, ct in zip(totals.consts, consts, strict=True)]
        return _Totals(consts, carry, write(totals.xs, index, x, self.total_dims))
