"""The forward and backward passes of a plan, as rolled loops that index their arrays in place."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from ._buffers import allocate, is_on_host, move, on_host, read, write
from ._jaxprs import Aval, call, compact, pick, present, prune, spread
from ._loop import Loop
from ._plan import Plan
from ._schedule import traced_stride
from ._step import SplitStep


class Checkpoints(NamedTuple):
    """A stack of carries, each from the start of a block."""

    carries: list[Any]
    blocks: Any  # The block that each slot starts.
    depth: Any  # The number of slots in use.


class Saved(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    checkpoints: Checkpoints | None
    tape: list[Any]
    internals: list[Any]  # Of every step, if the plan keeps them throughout.
    inputs: list[Any]  # Copies in host memory.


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
        self.carries: list[Aval] = carry if self.slots else []
        self.tape: list[Aval] = [] if self.direct else pick(carry, self.carry_read) + taped

        offload = loop.policy.save_inputs == "offload"
        xs = [on_host(x, offload and (plan.blocks > 1 or used)) for x, used in zip(xs, xs_read)]
        self.copied = [offload and is_on_host(aval) for aval in xs]
        self.inputs: list[Aval] = pick(xs, self.copied)


class Sweeps:
    """Both passes of `plan`. A *position* counts steps in the order in which they run."""

    def __init__(self, loop: Loop, plan: Plan, step: SplitStep) -> None:
        self.loop, self.plan, self.step = loop, plan, step
        self.layout = Layout(loop, plan, step)

    def _index(self, position: Any) -> Any:
        return self.loop.length - 1 - position if self.loop.reverse else position

    def _origin(self, block: Any) -> Any:
        """The position at which `block` would start if the first block were not short."""
        return self.loop.length - (self.plan.blocks - block) * self.plan.block

    def _start(self, block: Any) -> Any:
        origin = self._origin(block)
        return max(origin, 0) if isinstance(origin, int) else jnp.maximum(origin, 0)

    def _repeat(
        self, start: Any, stop: Any, most: int, body: Callable[..., Any], state: Any
    ) -> Any:
        """`fori_loop`, unrolled as the loop asks, for at most `most` runs."""
        unroll = min(self.loop.unroll, most)
        start, stop = jnp.int32(start), jnp.int32(stop)
        for width in dict.fromkeys((unroll, 1)):

            def group(counted: Any, width: int = width) -> Any:
                position, state = counted
                for _ in range(width):
                    position, state = position + 1, body(position, state)
                return position, state

            fits = lambda counted, last=stop - width: counted[0] <= last
            start, state = jax.lax.while_loop(fits, group, (start, state))
        return state

    def _descend(
        self, stack: Checkpoints, block: Any, target: Any, run: Callable[..., Any], state: Any
    ) -> tuple[Checkpoints, Any]:
        """Advance `state = (carry, ...)` from `block` to `target`, pushing checkpoints."""
        plan = self.plan
        stride = traced_stride(plan.blocks, plan.slots)

        def hop(loop_state: Any) -> Any:
            stack, block, state = loop_state
            reached = block + stride(target + 1 - block, plan.slots - stack.depth)
            stack = _push(stack, block, state[0])
            state = self._repeat(self._start(block), self._start(reached), plan.length, run, state)
            return stack, reached, state

        stack, _, state = jax.lax.while_loop(lambda s: s[1] < target, hop, (stack, block, state))
        return stack, state

    def _record(self, tape: list[Any], row: Any, carry: list[Any], internals: list[Any]) -> Any:
        taped = [] if self.plan.throughout else internals
        return write(tape, row, pick(carry, self.layout.carry_read) + taped)

    def forward(self, args: Sequence[Any]) -> tuple[list[Any], Saved]:
        """The loop's outputs, and what `backward` needs."""
        loop, plan, step, layout = self.loop, self.plan, self.step, self.layout
        consts, init, xs = loop.inputs(args)
        last = plan.blocks - 1
        bar = loop.bar("forward")

        def run(position: Any, state: Any) -> Any:
            carry, ys, kept, copies, tape = state
            index = self._index(position)
            x = read(xs, index, loop.dims)
            jaxpr = step.forward if plan.throughout or tape else step.advance
            results = call(jaxpr, *consts, *carry, *x)
            internals = results[step.num_outputs :]
            if tape:
                tape = self._record(tape, position - self._origin(last), carry, internals)
            if plan.throughout:
                kept = write(kept, index, internals)
            copies = write(copies, index, pick(x, layout.copied))
            carry, y = loop.outputs(results[: step.num_outputs])
            if bar:
                bar.tick(position + 1)
            return carry, write(ys, index, y), kept, copies, tape

        stacked = loop.outputs(loop.step.out_avals)[1], layout.internals, layout.inputs
        state: Any = (init, *(allocate(loop.length, avals) for avals in stacked), [])
        stack = None
        if layout.slots:
            zero = jnp.int32(0)
            blocks = jnp.zeros(layout.slots, jnp.int32)
            stack = Checkpoints(allocate(layout.slots, layout.carries), blocks, zero)
            stack, state = self._descend(stack, zero, last, run, state)
            if layout.direct:
                stack = _push(stack, jnp.int32(last), state[0])
        state = (*state[:-1], allocate(plan.block, layout.tape))
        carry, ys, kept, copies, tape = self._repeat(
            self._start(last), loop.length, plan.block, run, state
        )
        return [*carry, *ys], Saved(stack, tape, kept, copies)

    def backward(self, args: Sequence[Any], saved: Saved, cotangents: Sequence[Any]) -> list[Any]:
        """The cotangents of `args`, from those of the outputs. None stands for zero."""
        loop, plan, step, layout = self.loop, self.plan, self.step, self.layout
        consts, _, xs = loop.inputs(args)
        xs = spread(saved.inputs, layout.copied, xs)
        dims = spread([0] * len(saved.inputs), layout.copied, loop.dims)
        _, carry_avals, x_avals = loop.inputs(loop.step.in_avals)
        invariants = step.compute_invariants(consts)
        pullback = step.pullback(present(cotangents))
        carry_taken, ys_taken = loop.outputs(pullback.takes)
        final, ys = loop.outputs(cotangents)
        bar = loop.bar("backward")

        types = spread(pullback.jaxpr.out_avals, pullback.gives)
        const_types, carry_types, x_types = loop.inputs(types)
        x_dims = pick(loop.dims, present(x_types))
        totals = (
            [ad.zeros_like_aval(aval) for aval in compact(const_types)],
            [
                ad.zeros_like_aval(aval) if ct is None else ct
                for ct, aval in pick(zip(final, carry_types), carry_taken)
            ],
            allocate(loop.length, compact(x_types), x_dims),
        )

        def inputs_at(position: Any) -> list[Any]:
            return list(map(move, read(xs, self._index(position), dims), x_avals))

        def reverse_step(position: Any, carry: list[Any], taped: list[Any], totals: Any) -> Any:
            index = self._index(position)
            const_totals, carry_cts, x_totals = totals
            results = call(
                pullback.jaxpr,
                *invariants,
                *pick([*consts, *carry, *inputs_at(position)], step.reads),
                *taped,
                *read(saved.internals, index),
                *carry_cts,
                *read(pick(ys, ys_taken), index),
            )
            const_cts, carry_cts, x_cts = map(compact, loop.inputs(spread(results, pullback.gives)))
            if bar:
                bar.tick(loop.length - position)
            const_totals = [total + ct for total, ct in zip(const_totals, const_cts)]
            return const_totals, carry_cts, write(x_totals, index, x_cts, x_dims)

        def reverse_block(block: Any, tape: list[Any], totals: Any) -> Any:
            start, stop = self._start(block), self._start(block + 1)
            read_avals = pick(carry_avals, layout.carry_read)

            def body(mirrored: Any, totals: Any) -> Any:
                position = start + stop - 1 - mirrored
                row = read(tape, position - self._origin(block))
                carry = spread(map(move, row, read_avals), layout.carry_read)
                return reverse_step(position, carry, row[len(read_avals) :], totals)

            return self._repeat(start, stop, plan.block, body, totals)

        carry_only = [i < loop.num_carry for i in range(step.num_outputs)]
        advance, _ = prune(step.advance, carry_only, keep_inputs=True)

        def rerun(position: Any, state: Any) -> Any:
            inputs = (*consts, *state[0], *inputs_at(position))
            if plan.throughout:
                return (call(step.replay, *inputs, *read(saved.internals, self._index(position))),)
            return (call(advance, *inputs),)

        def retape(block: Any, stop: Any, carry: list[Any], tape: list[Any]) -> list[Any]:
            def body(position: Any, state: Any) -> Any:
                carry, tape = state
                if plan.throughout:
                    (after,), internals = rerun(position, state), []
                else:
                    results = call(step.forward, *consts, *carry, *inputs_at(position))
                    after, internals = results[: loop.num_carry], results[step.num_outputs :]
                return after, self._record(tape, position - self._origin(block), carry, internals)

            return self._repeat(self._start(block), stop, plan.block, body, (carry, tape))[1]

        def visit(state: Any, _: None) -> Any:
            block, stack, tape, totals = state
            # The forward pass taped the last block, so every loop that prepares it is empty.
            ready = (block == plan.blocks - 1) & (not layout.direct)
            top = stack.depth - 1
            carry = list(map(move, read(stack.carries, top), carry_avals))
            source = jnp.where(ready, block, read([stack.blocks], top)[0])
            stack = stack._replace(depth=jnp.where(ready, stack.depth, top))
            stack, (carry,) = self._descend(stack, source, block, rerun, (carry,))
            if layout.direct:
                totals = reverse_step(block, carry, [], totals)
            else:
                tape = retape(block, jnp.where(ready, 0, self._start(block + 1)), carry, tape)
                totals = reverse_block(block, tape, totals)
            return (block - 1, stack, tape, totals), None

        if saved.checkpoints is None:
            totals = reverse_block(0, saved.tape, totals)
        else:
            state = jnp.int32(plan.blocks - 1), saved.checkpoints, saved.tape, totals
            totals = jax.lax.scan(visit, state, length=plan.blocks)[0][-1]
        return spread([ct for group in totals for ct in group], pullback.gives)


def _push(stack: Checkpoints, block: Any, carry: Sequence[Any]) -> Checkpoints:
    (blocks,) = write([stack.blocks], stack.depth, [block])
    return Checkpoints(write(stack.carries, stack.depth, carry), blocks, stack.depth + 1)
