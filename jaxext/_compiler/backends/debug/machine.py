"""Run one program, and record who touched each cell.

Two programs race if both touch a cell, one of them writes it, and they do not both use atomics.
A lock is recognised by its pattern, on one buffer: the earlier program made an atomic there after
its access, and the later one has used the old value of a cell where another program made one.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxext._compiler.backends.debug.report import accesses, program_ids
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.interpret import Arrays, Interpreter
from jaxext._compiler.ir.nodes import Buffer, KernelIR
from jaxext._compiler.ordering.dependence import is_atomic
from jaxext.primitives.functional import COMBINE, poison_of, same_value

_CONFLICTS = {
    "read": ("write", "atomic"),
    "write": ("write", "read", "atomic"),
    "atomic": ("write", "read"),
}


def _kind(op: nodes.MemoryOp) -> str:
    if is_atomic(op):
        return "atomic"
    return "write" if isinstance(op, nodes.StoreOp) else "read"


def _tables(kernel: KernelIR) -> list[tuple[Buffer, str]]:
    """Each buffer that programs share, with each kind of access that it gets."""
    shared = kernel.outputs if kernel.programs > 1 else ()
    return [(b, kind) for b in shared for kind in sorted({_kind(op) for op, _ in kernel.uses[b]})]


def table_bytes(kernel: KernelIR) -> int:
    """About the memory of a machine's tables."""
    width = 3 + max([len(kernel.grid), *(len(buffer.shape) for buffer in kernel.uses)])
    return 4 * width * sum(buffer.size for buffer, _ in _tables(kernel))


class Debugger(Interpreter):
    """For each shared buffer and kind of access, memory has a table with a row for each cell: the
    program, its count of atomics so far, the operation, and the ids that the user knows the program
    by. `released` holds that count at each program's last atomic on each of the `locks`."""

    def __init__(self, kernel: KernelIR, arrays: Arrays) -> None:
        super().__init__(kernel, arrays)
        self.numbers = {op: np.int32(k) for k, op in enumerate(accesses(kernel))}
        self.ids = program_ids(kernel)
        self.width = max([0] + [len(op.place.buffer.shape) for op in self.numbers])
        self.width = max([self.width, *map(len, self.ids.values())])
        self.memory["fault"] = jnp.full((3, 1 + self.width), -1, np.int32)
        self.locks = [
            buffer
            for buffer in kernel.outputs
            if any(_kind(op) == "atomic" and op.results for op, _ in kernel.uses[buffer])
        ]
        if self.locks:
            self.memory["released"] = jnp.zeros((kernel.programs, len(self.locks)), np.int32)
        self.start(np.int32(0))
        for buffer, kind in _tables(kernel):
            self.memory[buffer, kind] = jnp.full((buffer.size, 3 + self.width), -1, np.int32)

    def start(self, program: Array | np.int32) -> None:
        self.program = program
        if self.locks:
            self.memory["atomics"] = jnp.int32(0)
            self.memory["acquired"] = jnp.zeros(len(self.locks), bool)

    def allocate(self, buffer: Buffer, start: Array) -> None:
        self.memory[buffer] = jnp.broadcast_to(start, buffer.shape)

    def branch(self, op: nodes.IfOp, predicate: Array) -> Arrays:
        return self.choose(op, predicate, self.block)

    def loop(self, op: nodes.LoopOp, count: Array, carries: Arrays) -> Arrays:
        def step(i: Array, carries: Arrays) -> Arrays:
            return self.block(op.body, [i, *carries])

        if op.conditional:
            return self.repeat(op.body, count, step, carries, lambda i, carries: carries[0])
        return self.repeat(op.body, count, step, carries)

    def _lanes(self, op: nodes.PlacedOp) -> tuple[list[Array], Array, Array, Array]:
        """Each lane's coordinates and flat address, and whether it is live, and in range."""
        place, shape = op.place, op.place.access.shape

        def flat(x: ArrayLike) -> Array:
            return jnp.broadcast_to(x, shape).ravel()

        coordinates, address, valid = [], flat(jnp.int32(0)), flat(True)
        operands = place.access.spread([self.env[index] for index in place.indices])
        for dim, index, size in zip(place.access.dims, operands, place.buffer.shape, strict=True):
            x = flat(jnp.int32(0) if index is None else index) + dim.offset
            for axis, stride in enumerate(dim.strides):
                if stride:
                    x += stride * lax.broadcasted_iota(x.dtype, shape, axis).ravel()
            coordinates.append(x)
            x = jnp.where(x < 0, x + size, x) if dim.wraps else x
            address, valid = address * size + x.astype(np.int32), valid & (x >= 0) & (x < size)
        return coordinates, address, flat(self.env[place.mask] if place.mask else True), valid

    def _row(self, first: ArrayLike, rest: Arrays) -> Array:
        return jnp.array([first, *rest, *[-1] * (self.width - len(rest))], np.int32)

    def _who(self, op: nodes.PlacedOp) -> Array:
        return self._row(self.numbers[op], [self.env[x] for x in self.ids[op]])

    def _report(
        self, op: nodes.PlacedOp, bad: Array, coordinates: Arrays, others: Array | None = None
    ) -> None:
        """Keep the first fault, as the rows that `raise_fault` reads."""
        lane, old = jnp.argmax(bad), self.memory["fault"]
        cell = self._row(0, [x[lane] for x in coordinates])
        new = jnp.stack([cell, self._who(op), old[2] if others is None else others[lane]])
        self.memory["fault"] = jnp.where(bad[lane] & (old[0, 0] < 0), new, old)

    def check(self, op: nodes.CheckOp) -> None:
        if op.place.indices or not op.place.is_inside:
            coordinates, _, live, valid = self._lanes(op)
            self._report(op, live & ~valid, coordinates)

    def _track(
        self, op: nodes.MemoryOp, coordinates: Arrays, address: Array, touched: Array
    ) -> None:
        memory, buffer, kind = self.memory, op.place.buffer, _kind(op)
        if (buffer, kind) not in memory:
            return

        def foreign(rows: Array) -> Array:
            return touched & (rows[:, 0] >= 0) & (rows[:, 0] != self.program)

        own = memory[buffer, kind][address]
        if kind == "atomic" and op.results:
            memory["acquired"] |= np.array([x is buffer for x in self.locks]) & foreign(own).any()
        for other in _CONFLICTS[kind]:
            if (buffer, other) in memory:
                rows = memory[buffer, other][address]
                bad = foreign(rows)
                if self.locks:
                    released = memory["released"][rows[:, 0]] > rows[:, 1:2]
                    bad &= ~(memory["acquired"] & released).any(1)
                self._report(op, bad, coordinates, rows[:, 2:])
        if isinstance(op, nodes.AtomicOp | nodes.CasOp) and buffer in self.locks:
            memory["atomics"] += 1
            at = self.program, self.locks.index(buffer)
            memory["released"] = memory["released"].at[at].max(memory["atomics"] * touched.any())
        row = jnp.hstack([self.program, memory.get("atomics", np.int32(0)), self._who(op)])
        record = touched if kind == "write" else touched & ~foreign(own)  # Keep the first reader.
        where = jnp.where(record, address, buffer.size)
        memory[buffer, kind] = memory[buffer, kind].at[where].set(row, mode="drop")

    def access(self, op: nodes.MemoryOp, args: Arrays) -> Arrays:
        buffer, shape = op.place.buffer, op.place.access.shape
        coordinates, address, live, valid = self._lanes(op)
        address = jnp.where(live & valid, address, 0)
        self._track(op, coordinates, address, live & valid)
        cells, fn = self.memory[buffer].ravel(), "" if isinstance(op, nodes.LoadOp) else op.fn

        def lane(cells: Array, operands: Arrays) -> tuple[Array, Array]:
            at, touched, *args = operands
            old = cells[at]
            if isinstance(op, nodes.CasOp):
                new = jnp.where(same_value(old, args[0]), args[1], old)
            else:
                new = COMBINE[fn](old, args[0])
            return cells.at[at].set(jnp.where(touched, new, old)), old

        if isinstance(op, nodes.LoadOp):
            old = cells[address]
        else:
            operands = [address, live & valid, *(x.ravel() for x in args)]
            cells, old = lax.scan(lane, cells, operands, math.prod(shape), op.reverse)
            self.memory[buffer] = cells.reshape(buffer.shape)
        zero = np.zeros((), buffer.dtype)
        old = jnp.where(valid, old, poison_of(buffer.dtype) if op.poison else zero)
        other = args[0] if isinstance(op, nodes.LoadOp) else zero
        return [jnp.where(live.reshape(shape), old.reshape(shape), other)]
