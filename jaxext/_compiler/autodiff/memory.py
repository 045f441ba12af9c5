"""The transposes of memory operations.

| Forward | Backward, on the cotangent's buffer |
| --- | --- |
| load | atomic add |
| atomic add | load |
| store | take the cotangent and leave zero, the last lane first |
| `add` or `xchg` with old values | the same atomic, with the lanes reversed |

Liveness goes through memory in the same way, in a buffer of bools beside the cotangents.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.autodiff.cotangents import Cotangent, within
from jaxext._compiler.ir.builder import Builder
from jaxext._compiler.ir.nodes import Buffer, KernelIR, Op, Place, StoreOp, Use, Value, WriteOp
from jaxext._compiler.ir.types import BOOL, widened

_MOST_WRITES = 64  # They are compared in pairs.


class Adjoint(NamedTuple):
    """The cotangents of a buffer's cells, and which of them are live.

    `marks` starts as false. For a local buffer it says that a cell is read later, and for an
    output, whose cells are all live at the end, that it is overwritten later.
    """

    values: Buffer
    marks: Buffer | None = None
    is_output: bool = False


class MemoryRules:
    """`inputs` are the buffers whose first contents have a cotangent."""

    def __init__(self, b: Builder, kernel: KernelIR, inputs: Sequence[Buffer]) -> None:
        self.b, self.kernel = b, kernel
        # The only writes of their cells. What they overwrite has no cotangent to clear.
        self.sole: set[Op] = set()
        for buffer, uses in kernel.uses.items():
            writes = [use for use in uses if isinstance(use.op, WriteOp)]
            if buffer not in inputs and len(writes) <= _MOST_WRITES:
                self.sole.update(use.op for use in writes if self._is_sole(use, writes))

    def _is_sole(self, use: Use, writes: Sequence[Use]) -> bool:
        others = (op.place for op, _ in writes if op is not use.op)
        alone = all(ownership.apart(use.op.place, place) for place in others)
        return alone and ownership.touches_once(self.kernel, use)

    def _has_own_cells(self, place: Place) -> bool:
        """Whether no other lane or program stores to the cells of a store.

        Programs are independent, unless an atomic hands out the cells.
        """
        if ownership.is_exclusive(self.kernel, place):
            return True
        has_atomic_results = any(isinstance(op, WriteOp) and op.results for op in self.kernel.ops)
        return ownership.lanes_differ(place) and not has_atomic_results

    def for_argument(self, buffer: Buffer) -> Adjoint:
        """A cotangent is summed in 32 bits or more, unless each cell has one term."""
        uses = self.kernel.uses[buffer]
        reads = [use for use in uses if use.op.results]
        is_output = buffer in self.kernel.outputs
        one_read = len(reads) == 1 and not is_output and ownership.touches_once(self.kernel, *reads)
        dtype = buffer.dtype if not reads or one_read else widened(buffer.dtype)
        values = Buffer(f"ct_{buffer.name}", buffer.shape, dtype)
        overwrites = (
            isinstance(op, WriteOp) and op.fn == "xchg" and op not in self.sole for op, _ in uses
        )
        if not reads and any(overwrites):
            return Adjoint(values, Buffer(f"lost_{buffer.name}", buffer.shape, BOOL), True)
        return Adjoint(values)

    def for_local(self, buffer: Buffer) -> Adjoint:
        values = self.b.alloc(f"ct_{buffer.name}", buffer.shape, widened(buffer.dtype))
        return Adjoint(values, self.b.alloc(f"live_{buffer.name}", buffer.shape, BOOL))

    def snapshot(self, adjoint: Adjoint) -> Cotangent:
        b = self.b
        live = adjoint.marks and b.load(b.whole(adjoint.marks))
        return within(b, b.load(b.whole(adjoint.values)), live)

    def load(self, place: Place, adjoint: Adjoint, ct: Cotangent) -> None:
        b, (values, marks, _) = self.b, adjoint
        x = ct.raw if ct.live is place.mask else ct.value(b)
        b.accumulate("add", dataclasses.replace(place, buffer=values), b.convert(x, values.dtype))
        if marks:
            b.accumulate("or", dataclasses.replace(place, buffer=marks), ct.mask(b))

    def write(self, op: WriteOp, place: Place, adjoint: Adjoint, ct: Cotangent | None) -> Cotangent:
        """The cotangent of what is written. `ct` is that of the old values."""
        b, (values, marks, is_output) = self.b, adjoint
        given = ct and b.convert(ct.value(b), values.dtype)
        found = self._take(op, dataclasses.replace(place, buffer=values), given, 0)
        # A lane out of range writes nothing, just as one that is masked off.
        live = b.both(place.mask, b.in_range(b.coordinates(place), values.shape))
        if marks:
            at = dataclasses.replace(place, buffer=marks)
            marked = self._take(op, at, ct and ct.mask(b), is_output)
            live = b.both(live, b.map("not", marked) if is_output else marked)
        return within(b, found, live)

    def _take(self, op: WriteOp, place: Place, given: Value | None, blank: int) -> Value:
        b, dtype = self.b, place.buffer.dtype
        if given is None and (op.fn == "add" or op in self.sole):
            return b.load(place, poison=False)
        left = given or b.const(blank, dtype, place.access.shape)
        if isinstance(op, StoreOp) and self._has_own_cells(op.place):
            found = b.load(place, poison=False)
            b.store(place, left)
            return found
        fn = "or" if op.fn == "add" and dtype == BOOL else op.fn
        return b.atomic(fn, place, left, not op.reverse, poison=False)
