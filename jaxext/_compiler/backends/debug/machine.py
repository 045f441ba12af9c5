"""Run one program, and record who touched each cell.

Two programs race if both touch a cell, one of them writes it, and they do not both use atomics.
A lock is recognised by its pattern, on one buffer: the earlier program made an atomic there after
its access, and the later one has used the old value of a cell where another program made one.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxext._compiler.backends.debug.report import accesses, program_ids
from jaxext._compiler.ir.interpret import Interpreter
from jaxext._compiler.ir.nodes import Kernel, Op
from jaxext.primitives.functional import COMBINE, poison_of, same_value

_CONFLICTS = {
    "read": ("write", "atomic"),
    "write": ("write", "read", "atomic"),
    "atomic": ("write", "read"),
}


def _kind(op: Op) -> str:
    if op.kind == "load":
        return "atomic" if dict(op.attrs["hints"]).get("volatile") else "read"
    return "write" if op.kind == "store" else "atomic"


class Machine(Interpreter):
    """For each shared buffer and kind of access, memory has a table with a row for each cell: the
    program, its count of atomics so far, the operation, and the ids that the user knows the program
    by. `released` holds that count at each program's last atomic on each of the `locks`."""

    def __init__(self, kernel: Kernel, arrays: Sequence[Any]) -> None:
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
        for buffer in kernel.outputs if kernel.programs > 1 else ():
            for kind in {_kind(op) for op, _ in kernel.uses[buffer]}:
                self.memory[buffer, kind] = jnp.full((buffer.size, 3 + self.width), -1, np.int32)

    def start(self, program: Any) -> None:
        self.program = program
        if self.locks:
            self.memory["atomics"] = jnp.int32(0)
            self.memory["acquired"] = jnp.zeros(len(self.locks), bool)

    def do_alloc(self, op: Op, *init: Any) -> Sequence[Any]:
        buffer = op.attrs["buffer"]
        self.memory[buffer] = init[0] if init else jnp.zeros(buffer.shape, buffer.dtype)
        return ()

    def do_if(self, op: Op, predicate: Any) -> Sequence[Any]:
        return self.choose(op, predicate, lambda block: self.block(block, ()))

    def do_loop(self, op: Op, count: Any, *carries: Any) -> Sequence[Any]:
        go = (lambda i, carries: carries[0]) if op.attrs["conditional"] else None
        step = lambda i, carries: self.block(op.blocks[0], [i, *carries])
        return self.repeat(op.blocks[0], count, go, step, list(carries))

    def _lanes(self, op: Op) -> tuple[list[Any], Any, Any, Any]:
        """Each lane's coordinates and flat address, and whether it is live, and in range."""
        place, shape = op.place, op.place.access.shape
        flat = lambda x: jnp.broadcast_to(x, shape).ravel()
        coordinates, address, valid = [], flat(jnp.int32(0)), flat(True)
        operands = place.access.spread([self.env[index] for index in place.indices])
        for dim, index, size in zip(place.access.dims, operands, place.buffer.shape):
            x = flat(jnp.int32(0) if index is None else index) + dim.offset
            for axis, stride in enumerate(dim.strides):
                if stride:
                    x += stride * lax.broadcasted_iota(x.dtype, shape, axis).ravel()
            coordinates.append(x)
            x = jnp.where(x < 0, x + size, x) if dim.wraps else x
            address, valid = address * size + x.astype(np.int32), valid & (x >= 0) & (x < size)
        return coordinates, address, flat(self.env[place.mask] if place.mask else True), valid

    def _row(self, first: Any, rest: Sequence[Any]) -> Any:
        return jnp.array([first, *rest, *[-1] * (self.width - len(rest))], np.int32)

    def _who(self, op: Op) -> Any:
        return self._row(self.numbers[op], [self.env[x] for x in self.ids[op]])

    def _report(self, op: Op, bad: Any, coordinates: Any, others: Any = None) -> None:
        """Keep the first fault, as the rows that `raise_fault` reads."""
        lane, old = jnp.argmax(bad), self.memory["fault"]
        cell = self._row(0, [x[lane] for x in coordinates])
        new = jnp.stack([cell, self._who(op), old[2] if others is None else others[lane]])
        self.memory["fault"] = jnp.where(bad[lane] & (old[0, 0] < 0), new, old)

    def do_check(self, op: Op, *ids: Any) -> Sequence[Any]:
        if op.place.indices or not op.place.is_inside:
            coordinates, _, live, valid = self._lanes(op)
            self._report(op, live & ~valid, coordinates)
        return ()

    def _track(self, op: Op, coordinates: Any, address: Any, touched: Any) -> None:
        memory, buffer, kind = self.memory, op.place.buffer, _kind(op)
        if (buffer, kind) not in memory:
            return
        foreign = lambda rows: touched & (rows[:, 0] >= 0) & (rows[:, 0] != self.program)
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
        if op.kind in ("atomic", "cas") and buffer in self.locks:
            memory["atomics"] += 1
            at = self.program, self.locks.index(buffer)
            memory["released"] = memory["released"].at[at].max(memory["atomics"] * touched.any())
        row = jnp.hstack([self.program, memory.get("atomics", np.int32(0)), self._who(op)])
        record = touched if kind == "write" else touched & ~foreign(own)  # Keep the first reader.
        where = jnp.where(record, address, buffer.size)
        memory[buffer, kind] = memory[buffer, kind].at[where].set(row, mode="drop")

    def _access(self, op: Op, *args: Any) -> Sequence[Any]:
        buffer, shape = op.place.buffer, op.place.access.shape
        coordinates, address, live, valid = self._lanes(op)
        address = jnp.where(live & valid, address, 0)
        self._track(op, coordinates, address, live & valid)
        cells = self.memory[buffer].ravel()

        def lane(cells: Any, operands: Any) -> Any:
            at, touched, *args = operands
            old = cells[at]
            if op.kind == "cas":
                new = jnp.where(same_value(old, args[0]), args[1], old)
            else:
                new = COMBINE[op.attrs.get("fn", "xchg")](old, args[0])
            return cells.at[at].set(jnp.where(touched, new, old)), old

        if op.kind == "load":
            old = cells[address]
        else:
            operands = [address, live & valid, *(x.ravel() for x in args)]
            cells, old = lax.scan(
                lane, cells, operands, math.prod(shape), op.attrs.get("reverse", False)
            )
            self.memory[buffer] = cells.reshape(buffer.shape)
        zero = np.zeros((), buffer.dtype)
        old = jnp.where(
            valid, old, poison_of(buffer.dtype) if op.attrs.get("poison", True) else zero
        )
        return [
            jnp.where(
                live.reshape(shape), old.reshape(shape), args[0] if op.kind == "load" else zero
            )
        ]

    do_load = do_store = do_atomic = do_cas = _access
