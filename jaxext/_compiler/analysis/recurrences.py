"""Find the operations of a loop's step that must wait for the step before.

The others could run for many steps at once. Those that wait for each other form a unit.
"""

import graphlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxext._compiler.analysis import ownership
from jaxext._compiler.analysis.flows import Flows
from jaxext._compiler.analysis.work import keeps_lanes
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Buffer, KernelIR, LoopOp, Node, Op, Value
from jaxext._compiler.ir.types import is_inexact

_ASSOCIATIVE = ("add", "max", "min", "and", "or")


@dataclass(eq=False)
class Unit:
    """Operations and carries that cannot be parted, and the `sources` whose values they read."""

    ops: list[Op] = field(default_factory=list)
    carries: list[Value] = field(default_factory=list)
    sources: dict["Unit", None] = field(default_factory=dict)
    is_recurrence: bool = False


class Total(NamedTuple):
    """A carry, and the `operand` that stands for it where a term is combined into it."""

    carry: Value
    operand: Value


def _may_regroup(kernel: KernelIR, fn: str, x: Value | Buffer) -> bool:
    """A loop that the user wrote keeps the order of its floats, which decides how they round."""
    return fn in _ASSOCIATIVE and (fn != "add" or kernel.is_backward or not is_inexact(x.dtype))


class Recurrences:
    """The dependences within the body of a counted loop.

    Attributes:
        formulas: What only computes an index from the counter, or reads there what the loop never
            writes. It is in no unit, as any of them can repeat it.
        totals: The operations that only combine a term into a carry.
        units: Each comes after its sources.
    """

    def __init__(self, kernel: KernelIR, loop: LoopOp) -> None:
        self.kernel, self.loop = kernel, loop
        self.formulas = self._formulas()
        self.totals = dict(self._totals())
        self.units = self._units()

    def _formulas(self) -> set[Op]:
        loop, found = self.loop, set[Op]()

        def is_known(x: Value) -> bool:
            return x.level < loop.counter.level or x is loop.counter or x.op in found

        for op in loop.body.ops:
            if isinstance(op, nodes.LoadOp):
                buffer = op.place.buffer
                is_cheap = buffer.level < loop.counter.level and not loop.touches[buffer]
                is_cheap &= all(ownership.affines(op.place))
            elif isinstance(op, nodes.MapOp):
                is_cheap = op.result.dtype.kind in "ib" and bool(op.args[-1].affine)
                is_cheap &= op.fn not in ("div", "rem")
            else:
                is_cheap = isinstance(op, nodes.ViewOp)
            if is_cheap and all(map(is_known, op.operands)):
                found.add(op)
        return found

    def _totals(self) -> Iterator[tuple[Op, Total]]:
        def source(x: Value) -> Value | None:
            """A value with one reader, or the one that it is another shape for."""
            if self.kernel.readers[x] != 1:
                return None
            is_reshaped = isinstance(op := x.op, nodes.ViewOp) and keeps_lanes(op)
            return source(op.args[0]) if op and is_reshaped else x

        for carry, new in zip(self.loop.params, self.loop.body.results, strict=True):
            op = (found := source(new)) and found.op
            if isinstance(op, nodes.MapOp) and _may_regroup(self.kernel, op.fn, carry):
                for x in op.args:
                    if source(x) is carry and x.shape == op.result.shape:
                        yield op, Total(carry, x)

    def _is_free(self, buffer: Buffer) -> bool:
        """Whether the order in which the steps reach a buffer cannot show."""
        loop = self.loop
        if buffer.level >= loop.counter.level:
            return True
        ops = [op for op, parents in self.kernel.uses[buffer] if loop in parents]
        if ownership.told([loop.counter], [op.place for op in ops])[0]:
            return True
        fn, *others = {x.fn if isinstance(x, nodes.AtomicOp) and not x.results else "" for x in ops}
        return not others and _may_regroup(self.kernel, fn, buffer)

    def _edges(self) -> Iterator[tuple[Node, Node]]:
        """Between operations, carries, and the buffers that the loop makes or writes."""
        loop, level = self.loop, self.loop.counter.level

        def makers(*values: Value) -> Iterator[Node]:
            own = (x for x in values if x.level == level and x is not loop.counter)
            return (x.op or x for x in own if x.op not in self.formulas)

        for op in loop.body.ops:
            yield from ((maker, op) for maker in makers(*nodes.values_read_by(op)))
            made = [op.buffer] if isinstance(op, nodes.LocalOp) else []
            for buffer in (*nodes.touched_by(op), *made):
                if buffer.level == level or loop.touches.get(buffer):
                    yield from ((op, buffer), (buffer, op))
        for carry, new in zip(loop.params, loop.body.results, strict=True):
            yield from ((maker, carry) for maker in makers(new))

    def _units(self) -> list[Unit]:
        loop, flows, edges = self.loop, Flows(), list(self._edges())
        for source, target in edges:
            flows.add([source], target)
        ops = [op for op in loop.body.ops if op not in self.formulas]
        unit_of: dict[Node, Unit] = {x: Unit() for x in (*loop.params, *ops)}
        for cycle in flows.cycles(unit_of):
            buffers = (x for x in cycle if isinstance(x, Buffer))
            unit = Unit(is_recurrence=not all(map(self._is_free, buffers)))
            unit_of.update(dict.fromkeys(cycle, unit))
        for op in ops:
            unit_of[op].ops.append(op)
        summed = {total.carry for total in self.totals.values()}
        for carry in loop.params:
            unit_of[carry].carries.append(carry)
            unit_of[carry].is_recurrence |= carry not in summed
        for source, target in edges:
            if unit_of[source] is not unit_of[target]:
                unit_of[target].sources[unit_of[source]] = None
        graph = {unit_of[x]: unit_of[x].sources for x in (*loop.params, *ops)}
        return list(graphlib.TopologicalSorter(graph).static_order())
