"""The base of the back ends that run the IR as a JAX function, with arrays for buffers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import io_callback

from jaxext._compiler.ir.evaluate import Function
from jaxext._compiler.ir.nodes import PURE, WRITES, Block, Buffer, Kernel, Op
from jaxext.primitives import debug


class Interpreter:
    """`memory` holds all that changes: each buffer's array, and whatever a subclass adds."""

    def __init__(self, kernel: Kernel, arrays: Sequence[Any]) -> None:
        self.kernel = kernel
        self.env: dict[Any, Any] = {}
        self.memory: dict[Any, Any] = dict(zip(kernel.inputs, arrays))
        if kernel.prints:
            self.memory["turn"] = jnp.asarray(True)
        for buffer in kernel.outputs:
            self.memory.setdefault(buffer, jnp.zeros(buffer.shape, buffer.dtype))

    def block(self, block: Block, params: Sequence[Any]) -> list[Any]:
        self.env.update(zip(block.params, params))
        for op in block.ops:
            step = self.pure if op.kind in PURE else getattr(self, f"do_{op.kind}")
            self.env.update(zip(op.results, step(op, *(self.env[x] for x in op.args))))
        for op in block.ops:
            if op.kind == "alloc":
                del self.memory[op.attrs["buffer"]]
        return [self.env[x] for x in block.results]

    def pure(self, op: Op, *args: Any) -> Sequence[Any]:
        return Function.of(op)(*args)

    def changes(self, blocks: Sequence[Block]) -> list[Any]:
        """The keys of `memory` that these blocks may change."""
        written = {
            op.place.buffer for block in blocks for op, _ in block.walk() if op.kind in WRITES
        }
        return [key for key in self.memory if key in written or not isinstance(key, Buffer)]

    def threaded(self, keys: Sequence[Any], fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` as a pure function, which takes and returns these parts of memory first."""

        def run(state: Sequence[Any], *args: Any) -> Any:
            outer = self.memory
            self.memory = outer | dict(zip(keys, state))
            results = fn(*args)
            state, self.memory = [self.memory[key] for key in keys], outer
            return state, results

        return run

    def choose(self, op: Op, predicate: Any, run: Callable[[Block], Any]) -> Any:
        keys = self.changes(op.blocks)
        branches = (self.threaded(keys, functools.partial(run, block)) for block in op.blocks)
        state, results = lax.cond(predicate, *branches, [self.memory[key] for key in keys])
        self.memory.update(zip(keys, state))
        return results

    def repeat(
        self,
        block: Block,
        count: Any,
        go: Callable[..., Any] | None,
        step: Callable[..., Any],
        carries: Any,
    ) -> Any:
        """Run `carries = step(i, carries)` while `go(i, carries)`, or `count` times without it."""
        keys = self.changes([block])
        body, start = self.threaded(keys, step), ([self.memory[key] for key in keys], carries)
        go = go or (lambda i, _: i < count)
        _, (state, carries) = lax.while_loop(
            lambda s: go(s[0], s[1][1]),
            lambda s: (s[0] + 1, body(s[1][0], s[0], s[1][1])),
            (jnp.zeros((), jnp.result_type(count)), start),
        )
        self.memory.update(zip(keys, state))
        return carries

    def do_print(self, op: Op, *args: Any) -> Sequence[Any]:
        def emit(turn: Any, *values: Any) -> Any:
            debug.emit(op.attrs["fmt"], *values)
            return turn

        turn = self.memory["turn"]  # Each print waits for the one before it.
        self.memory["turn"] = io_callback(emit, jax.ShapeDtypeStruct((), bool), turn, *args)
        return ()

    def outputs(self) -> list[Any]:
        return [self.memory[buffer] for buffer in self.kernel.outputs]


def stablehlo(run: Callable[..., Any], kernel: Kernel) -> str:
    """The text of a back end's `run`."""
    shapes = [jax.ShapeDtypeStruct(buffer.shape, buffer.dtype) for buffer in kernel.inputs]
    on_cpu = jax.default_backend() == "cpu"
    return jax.jit(lambda *arrays: run(kernel, arrays, on_cpu)).lower(*shapes).as_text()
