"""Reverse a loop whose length is not known, in bounded memory.

The steps form chunks. A tape holds the states of the latest chunk, and a stack holds those that
start a few earlier ones. Chunks are numbered in the combinatorial number system: as `slots` digits,
none greater than the one before it. The stack has the chunk that each prefix of the digits stands
for. That is the binomial schedule of `_schedule`, built as the loop runs: `C(slots + t, t)` chunks
are reversed with at most `t` more runs of each.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from jaxext import _compat
from jaxext._compat import batching, core, mlir
from jaxext._jaxprs.tracing import lift_constants, staged, types
from jaxext.loops._storage.buffers import allocate, read, write
from jaxext.loops._whiles.masking import masked, reduced_type

Arrays = list[Array]
#: From a state and the cotangents of the next, those of the constants and of that state.
#: None stands for zero.
Pull = Callable[[Arrays, Arrays], tuple[Sequence[Array | None], Arrays]]

#: Unless a policy says otherwise, the tape takes about this much, and the stack has this depth.
_TAPE_BYTES, _SHORTEST_CHUNK, _LONGEST_CHUNK, _SLOTS = 2**24, 4, 512, 16
_NEVER = np.int32(2**31 - 1)

#: Whether any element holds. Under `vmap` it takes in the batch, so that the loops stay in step.
any_element_p = core.Primitive("any_element")
any_element_p.def_abstract_eval(functools.partial(reduced_type, kept=0))
any_element_p.def_impl(jnp.any)
batching.primitive_batchers[any_element_p] = lambda args, _: (any_element_p.bind(*args), None)
mlir.register_lowering(any_element_p, mlir.lower_fun(jnp.any, multiple_results=False))


class Chunking(NamedTuple):
    """The steps in a chunk, and the checkpoints beside the first state."""

    chunk: int
    slots: int

    @staticmethod
    def default(state_bytes: int) -> "Chunking":
        chunk = _TAPE_BYTES // max(state_bytes, 1)
        return Chunking(int(np.clip(chunk, _SHORTEST_CHUNK, _LONGEST_CHUNK)), _SLOTS)


class Stack(NamedTuple):
    """A state is its carries, and last whether the loop goes on from there."""

    states: Arrays
    chunks: Int[Array, " slots_plus_1"]
    digits: Int[Array, " slots"]
    top: Int[Array, ""]


class OnlineSaved(NamedTuple):
    """The tape has `length` states, of the chunk that is on top of the stack."""

    stack: Stack
    tape: Arrays
    length: Int[Array, ""]


#: The row of the tape, the state, the tape and, in a joint loop, the final carries.
_Inner = tuple[Array, Arrays, Arrays, Arrays]
#: What is saved, the state, the final carries, the chunk, and whether to run it.
_Outer = tuple[OnlineSaved, Arrays, Arrays, Array, Array]
#: The cotangents of the constants, and of the carries.
_Sums = tuple[Arrays, Arrays]


def _where(go: Bool[Array, "..."], new: Array, old: Array) -> Array:
    """The loop's test has the leading axes of each carry."""
    return jnp.where(go.reshape(go.shape + (1,) * (new.ndim - go.ndim)), new, old)


def _carry(go: Bool[Array, "..."], new: Array, old: Array) -> Array:
    """`_where`, with no change of type. JAX lets a counter stay invariant under `shard_map`, even
    if each device stops by itself."""
    if go.ndim or _compat.varying_axes(jax.typeof(go)) <= _compat.varying_axes(jax.typeof(old)):
        return _where(go, new, old)
    return lax.cond(go, lambda: new, lambda: old)


def _step(go: Bool[Array, "..."], fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fn(*args)`, for the elements that `go` on.

    If the loop has a batch, its body is masked already. If not, a later `vmap` may give it one, and
    a higher derivative must then pass through no step that is not taken.
    """
    if go.ndim:
        return fn(*args)
    return staged(fn, lambda jaxpr, leaves: masked(go, *lift_constants(jaxpr), leaves), *args)


def _pushed(stack: Stack, state: Arrays, chunk: Array, is_new: Array) -> Stack:
    """The stack for the next chunk, which starts at `state`. Unless `is_new`, that is the top."""
    digits, places = stack.digits, jnp.arange(len(stack.digits), dtype=np.int32)
    place = jnp.sum(digits > digits[-1], dtype=np.int32)
    counted = jnp.where(places <= place, digits + (places == place), 0)
    top = jnp.where(is_new, place + 1, stack.top)
    (chunks,) = write([stack.chunks], top, [chunk])
    return Stack(write(stack.states, top, state), chunks, jnp.where(is_new, counted, digits), top)


@dataclasses.dataclass(frozen=True)
class Online:
    """The elements of a batch stay in step: one that has finished runs the body on its last carry,
    as under `lax.while_loop`. If `is_joint`, the devices of a `shard_map` stay in step too.

    A device that has finished would run no body in JAX, and that might fail a check. So it skips
    the step, and holds the last state at which the body ran, for the backward pass to repeat.
    """

    test: Callable[..., Arrays]
    body: Callable[..., Arrays]
    schedule: Chunking
    is_joint: bool

    def _devices(self, go: Array) -> tuple[str, ...]:
        return tuple(_compat.varying_axes(jax.typeof(go))) if self.is_joint else ()

    def _goes_on(self, go: Array) -> Array:
        go, devices = any_element_p.bind(go), self._devices(go)
        return lax.pmax(go.astype(np.int32), devices) > 0 if devices else go

    def start(
        self, carries: Sequence[Array], when: Callable[[Arrays], Arrays] = list
    ) -> OnlineSaved:
        """What is saved before any step has run. The empty buffers pass through `when`."""
        (chunk, slots), zero = self.schedule, jnp.int32(0)
        state = [*map(jnp.asarray, carries), jnp.asarray(self.test(*carries)[0])]
        states = write(when(allocate(slots + 1, types(state))), zero, state)
        stack = Stack(states, jnp.zeros(slots + 1, np.int32), jnp.zeros(slots, np.int32), zero)
        return OnlineSaved(stack, when(allocate(chunk, types(state))), zero)

    def advance(
        self, saved: OnlineSaved, stop: Array | np.int32 = _NEVER
    ) -> tuple[OnlineSaved, Arrays]:
        """Run from the top of the stack to the chunk `stop`, unless the tape is in use.

        It also returns the carries with which each element ends, if it starts from the first.
        """
        *state, chunk = read([*saved.stack.states, saved.stack.chunks], saved.stack.top)
        is_joint = bool(self._devices(state[-1]))

        def move(state: Arrays, final: Arrays) -> tuple[Arrays, Arrays]:
            *old, ran = state
            new = [_carry(ran, x, y) for x, y in zip(_step(ran, self.body, *old), old, strict=True)]
            go = ran & self.test(*new)[0]
            if not is_joint:
                return [*new, go], []
            held = [_carry(go, x, y) for x, y in zip(new, old, strict=True)]
            return [*held, go], [_carry(ran, x, y) for x, y in zip(new, final, strict=True)]

        def has_more(inner: _Inner) -> Array:
            return (inner[0] < self.schedule.chunk) & self._goes_on(inner[1][-1])

        def step(inner: _Inner) -> _Inner:
            row, state, tape, final = inner
            if is_joint:
                after = lax.cond(any_element_p.bind(state[-1]), move, lambda *x: x, state, final)
            else:
                after = move(state, final)
            return row + 1, after[0], write(tape, row, state), after[1]

        def one_chunk(outer: _Outer) -> _Outer:
            (stack, tape, length), state, final, chunk, _ = outer
            stack = _pushed(stack, state, chunk, length > 0)
            inner = jnp.int32(0), state, tape, final
            length, state, tape, final = lax.while_loop(has_more, step, inner)
            more = (chunk + 1 < stop) & self._goes_on(state[-1])
            return OnlineSaved(stack, tape, length), state, final, chunk + 1, more

        outer = saved, state, state[:-1] if is_joint else [], chunk, saved.length == 0
        saved, state, final, _, _ = lax.while_loop(lambda outer: outer[-1], one_chunk, outer)
        return saved, final if is_joint else state[:-1]

    def reverse(
        self, saved: OnlineSaved, pull: Pull, totals: Arrays, seeds: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Add the cotangents of the constants to `totals`, and find those of the first carries."""

        def step(state: Arrays, sums: _Sums) -> _Sums:
            (*carries, go), (totals, later) = state, sums
            if go.ndim and not self._devices(go) and self.test(*carries)[0] is carries[-1]:
                go = carries[-1]  # A masked loop carries the same flag, so one copy is enough.
            is_masked = go.ndim or self._devices(go)
            live = [_where(go, ct, jnp.zeros_like(ct)) for ct in later] if is_masked else later
            terms, earlier = _step(go, pull, carries, live)

            def add(total: Array, term: Array | None) -> Array:
                if term is None:
                    return total
                return total + term if is_masked else _where(go, total + term, total)

            pairs = zip(earlier, later, strict=True)
            return list(map(add, totals, terms)), [_where(go, ct, old) for ct, old in pairs]

        def one_chunk(carry: tuple[Array, OnlineSaved, _Sums]) -> tuple[Array, OnlineSaved, _Sums]:
            stop, saved, sums = carry
            (stack, tape, length), _ = self.advance(saved, stop)
            sums = lax.fori_loop(
                np.int32(0), length, lambda k, sums: step(read(tape, length - 1 - k), sums), sums
            )
            (stop,), top = read([stack.chunks], stack.top), stack.top - 1
            digits = jnp.where(jnp.arange(len(stack.digits)) < top, stack.digits, 0)
            stack = stack._replace(digits=digits, top=top)
            return stop, OnlineSaved(stack, tape, jnp.int32(0)), sums

        carry = jnp.asarray(_NEVER), saved, (totals, seeds)
        return lax.while_loop(lambda carry: carry[0] > 0, one_chunk, carry)[-1]
