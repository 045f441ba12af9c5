"""The base of the back ends that run the IR as a JAX function, with arrays for buffers."""

import abc
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import assert_never

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import io_callback
from jaxtyping import Array, ArrayLike

from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.evaluate import evaluate
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, Op, Value
from jaxext.primitives import debug

Arrays = Sequence[Array]


class Interpreter(abc.ABC):
    """`memory` holds all that changes: each buffer's array, and whatever a subclass adds."""

    def __init__(self, kernel: KernelIR, arrays: Arrays) -> None:
        self.kernel = kernel
        self.env: dict[Value, Array] = {}
        self.memory: dict[Hashable, Array] = dict(zip(kernel.inputs, arrays, strict=True))
        if kernel.prints:
            self.memory["turn"] = jnp.asarray(True)
        for buffer in kernel.outputs:
            self.memory.setdefault(buffer, jnp.zeros(buffer.shape, buffer.dtype))

    def block(self, block: Block, params: Arrays = ()) -> list[Array]:
        self.env.update(zip(block.params, params, strict=True))
        for op in block.ops:
            results = self._step(op, [self.env[x] for x in op.args])
            if op.results:
                self.env.update(zip(op.results, results, strict=True))
        for op in block.ops:
            if isinstance(op, nodes.LocalOp):
                del self.memory[op.buffer]
        return [self.env[x] for x in block.results]

    def _step(self, op: Op, args: Arrays) -> Arrays:
        if isinstance(op, nodes.PureOp):
            return self.pure(op, args)
        if isinstance(op, nodes.MemoryOp):
            return self.access(op, args)
        if isinstance(op, nodes.LocalOp):
            self.allocate(op.buffer, args[0] if args else jnp.zeros((), op.buffer.dtype))
            return ()
        match op:
            case nodes.IfOp():
                return self.branch(op, args[0])
            case nodes.LoopOp():
                return self.loop(op, args[0], args[1:])
            case nodes.CheckOp():
                self.check(op)
            case nodes.PrintOp():
                self._print(op, args)
            case nodes.CallOp():
                raise AssertionError("The pipeline inlines functions.")
            case _:
                assert_never(op)
        return ()

    def pure(self, op: nodes.PureOp, args: Arrays) -> Arrays:
        return evaluate(op, op.results[0].type, args)

    @abc.abstractmethod
    def allocate(self, buffer: Buffer, start: Array) -> None: ...

    @abc.abstractmethod
    def access(self, op: nodes.MemoryOp, args: Arrays) -> Arrays: ...

    @abc.abstractmethod
    def branch(self, op: nodes.IfOp, predicate: Array) -> Arrays: ...

    @abc.abstractmethod
    def loop(self, op: nodes.LoopOp, count: Array, carries: Arrays) -> Arrays: ...

    @abc.abstractmethod
    def check(self, op: nodes.CheckOp) -> None: ...

    def _changes(self, blocks: Sequence[Block]) -> list[Hashable]:
        """The keys of `memory` that these blocks may change."""
        touched = (nodes.touched_by(op) for block in blocks for op in block.ops)
        written = {buffer for found in touched for buffer, writes in found.items() if writes}
        return [key for key in self.memory if key in written or not isinstance(key, Buffer)]

    def _threaded(
        self, keys: Sequence[Hashable], fn: Callable[..., Arrays]
    ) -> Callable[..., tuple[Arrays, Arrays]]:
        """`fn` as a pure function, which takes and returns these parts of memory first."""

        def run(state: Arrays, *args: Array | Arrays) -> tuple[Arrays, Arrays]:
            outer = self.memory
            self.memory = outer | dict(zip(keys, state, strict=True))
            results = list(fn(*args))
            state, self.memory = [self.memory[key] for key in keys], outer
            return state, results

        return run

    def choose(self, op: nodes.IfOp, predicate: Array, run: Callable[[Block], Arrays]) -> Arrays:
        keys = self._changes(op.blocks)
        branches = (self._threaded(keys, functools.partial(run, block)) for block in op.blocks)
        state, results = lax.cond(predicate, *branches, [self.memory[key] for key in keys])
        self.memory.update(zip(keys, state, strict=True))
        return results

    def repeat(
        self,
        block: Block,
        count: ArrayLike,
        step: Callable[[Array, Arrays], Arrays],
        carries: Arrays = (),
        go: Callable[[Array, Arrays], Array] | None = None,
    ) -> Arrays:
        """Run `carries = step(i, carries)` while `go(i, carries)`, or `count` times without it."""
        keys = self._changes([block])
        body, test = self._threaded(keys, step), go or (lambda i, _: i < count)
        start = [self.memory[key] for key in keys], list(carries)
        _, state, carries = lax.while_loop(
            lambda s: test(s[0], s[2]),
            lambda s: (s[0] + 1, *body(s[1], s[0], s[2])),
            (jnp.zeros((), jnp.result_type(count)), *start),
        )
        self.memory.update(zip(keys, state, strict=True))
        return carries

    def _print(self, op: nodes.PrintOp, args: Arrays) -> None:
        fmt = op.fmt

        def emit(turn: Array, *values: Array) -> Array:
            debug.emit(fmt, *values)
            return turn

        turn = self.memory["turn"]  # Each print waits for the one before it.
        self.memory["turn"] = io_callback(emit, jax.ShapeDtypeStruct((), bool), turn, *args)

    def outputs(self) -> list[Array]:
        return [self.memory[buffer] for buffer in self.kernel.outputs]
