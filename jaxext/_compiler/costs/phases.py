"""Choose the loops whose steps become the lanes of vectors, apart from their recurrences.

Such a loop takes a batch of steps at a time, in phases. A vector phase runs them as lanes. A serial
phase runs them in turn. Values pass to and from a serial phase on tapes.

Costs are in instructions for one step.
"""

import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxext import _compat
from jaxext._compiler.analysis.flows import Flows
from jaxext._compiler.analysis.recurrences import Recurrences, Total, Unit
from jaxext._compiler.analysis.uniformity import step_flows
from jaxext._compiler.analysis.work import LONG_ROW, trips, turns
from jaxext._compiler.costs import rates
from jaxext._compiler.costs.choices import KERNEL, Choice, least_seconds
from jaxext._compiler.costs.lanes import (
    cost_alone,
    cost_in_lanes,
    divergence,
    latency,
    longest_chain,
    program_cost,
)
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import KernelIR, LoopOp, Node, Op, Value
from jaxext._compiler.machine import GENERIC, Machine

#: The local buffers of all the lanes stay in the second cache.
_LOCAL_BYTES = GENERIC.l2_bytes // 4
#: A tile of so many cells has vectors enough to hide their latency.
_FULL_TILE = 4 * GENERIC.lanes
#: The operations of a kernel that takes no time to plan.
_SOON_PLANNED = 100
#: The most steps in a batch, if it has a serial phase and if it has none.
_BATCH, _LONG_BATCH = 4 * GENERIC.lanes, 16 * GENERIC.lanes


class Phase(NamedTuple):
    """It reads the tapes of some values, and writes those of others."""

    is_serial: bool
    ops: list[Op]
    carries: list[Value]
    reads: list[Value]
    writes: list[Value]


class Phases(NamedTuple):
    """How a loop runs `width` steps at a time.

    Attributes:
        varying: What differs between those steps.
        totals: Those of its `Recurrences`.
        instructions: Those of a step as it was written.
        before, after: The time of a step, with the wait for its recurrences.
    """

    phases: list[Phase]
    width: int
    varying: set[Node]
    totals: Mapping[Op, Total]
    instructions: float
    before: float
    after: float


def _inside(op: Op) -> list[Op]:
    """An operation, and all that it runs."""
    ops = [x for x, _ in nodes.walk([op])]
    called = dict.fromkeys(x.function for x in ops if isinstance(x, nodes.CallOp))
    functions = dict.fromkeys(part for one in called for part in (one, *one.functions))
    return ops + [x for function in functions for x in function.ops]


def _tiles(op: Op) -> Iterator[Value]:
    return itertools.chain(op.args, op.results)


def _local_bytes(ops: Iterable[Op]) -> int:
    return sum(op.buffer.nbytes for op in ops if isinstance(op, nodes.LocalOp))


def _tape_cost(x: Value, lanes: int) -> float:
    """A serial phase moves it once, and a vector phase may have to transpose it."""
    shuffles = 1 if x.size == 1 else 5 if x.size < LONG_ROW else 12
    return 1 + shuffles * x.size / lanes


class _PhasePlanner:
    def __init__(self, kernel: KernelIR, loop: LoopOp, machine: Machine) -> None:
        self.loop, self.machine, self.lanes = loop, machine, machine.lanes
        self.found, self.flows = Recurrences(kernel, loop), step_flows(loop)
        self.varying = self._varying(self.found.units)
        self.alone, self.in_lanes = functools.cache(self._alone), functools.cache(self._in_lanes)
        self.serial = {x for x in self.found.units if x.is_recurrence or self._is_unfit(x)}

    def _varying(self, serial: Iterable[Unit]) -> set[Node]:
        """Whatever comes from a tape has lanes. A total over them has none."""
        starts = [self.loop.counter, *(x for unit in serial for x in _made(unit))]
        return self.flows.reach(starts, barred={op.result for op in self.found.totals})

    def _is_unfit(self, unit: Unit) -> bool:
        """Whether it fills vectors already, or cannot have lanes."""
        ops = [x for op in unit.ops for x in _inside(op)]
        return (
            any(isinstance(op, nodes.PoolOp | nodes.PrimitiveOp) for op in ops)
            or any(x.size >= _FULL_TILE and x in self.varying for op in ops for x in _tiles(op))
            or _local_bytes(ops) * GENERIC.lanes > _LOCAL_BYTES
        )

    def _alone(self, op: Op) -> float:
        if isinstance(op, nodes.CallOp):
            return sum(map(self.alone, op.function.body.ops))
        inner = sum(self.alone(x) for block in op.blocks for x in block.ops)
        own = cost_alone(op, self.lanes) + latency(op, [self.loop])
        return (own + inner) * trips(op) if isinstance(op, LoopOp) else own + inner

    def _in_lanes(self, op: Op, parents: tuple[Op, ...] = ()) -> float:
        if isinstance(op, nodes.CallOp):
            return sum(self.in_lanes(x, parents) for x in op.function.body.ops)
        inner = sum(self.in_lanes(x, (*parents, op)) for block in op.blocks for x in block.ops)
        registers = max((x.dtype.itemsize // 4 for x in _tiles(op)), default=1) or 1
        own = cost_in_lanes(op, self.loop.counter, self.varying, self.lanes) * registers
        own *= divergence(op, parents, self.varying, self.machine)
        return (own / self.lanes + inner) * (trips(op) if isinstance(op, LoopOp) else 1)

    def _serial_time(self, ops: Iterable[Op], units: Iterable[Unit]) -> float:
        wait = max((longest_chain(x.ops, self.lanes) for x in units if x.carries), default=0)
        return max(sum(map(self.alone, ops)) + rates.CONTROL, wait)

    def _groups(self) -> list[list[Unit]]:
        """The units of each phase, as early as they can be. The odd numbers are serial."""
        numbers, groups = dict[Unit, int](), collections.defaultdict[int, list[Unit]](list)
        for unit in self.found.units:
            first = max((numbers[x] for x in unit.sources), default=0)
            numbers[unit] = first + (first % 2 != (unit in self.serial))
            groups[numbers[unit]].append(unit)
        return [groups[number] for number in sorted(groups)]

    def _gain(self, units: Iterable[Unit]) -> float:
        return math.fsum(self.alone(op) - self.in_lanes(op) for unit in units for op in unit.ops)

    def _unprofitable(self) -> Iterator[set[Unit]]:
        """The connected units of vector phases that save less than their tapes cost."""
        units, links = self.found.units, Flows()
        maker = {x: unit for unit in units for x in _made(unit)}
        tapes = collections.defaultdict[Node, set[Value]](set)
        left: dict[Node, Unit] = {x.ops[0]: x for x in units if x not in self.serial}
        for unit in units:
            for x in filter(maker.__contains__, self._read(unit)):
                ends = [y.ops[0] for y in (unit, maker[x]) if y not in self.serial]
                links.add(ends, *ends)
                if len(ends) == 1:
                    tapes[ends[0]].add(x)
        while left:
            reached = links.reach([next(iter(left))])
            part, taped = set(map(left.pop, reached)), {x for op in reached for x in tapes[op]}
            cost = math.fsum(_tape_cost(x, self.lanes) for x in taped)
            if cost and self._gain(part) < rates.TAPE_GAIN * cost:
                yield part

    def _read(self, unit: Unit) -> Iterator[Value]:
        yield from (x for op in unit.ops for x in nodes.values_read_by(op))
        yield from map(self._next.__getitem__, unit.carries)

    @functools.cached_property
    def _next(self) -> dict[Value, Value]:
        return dict(zip(self.loop.params, self.loop.body.results, strict=True))

    def _phases(self, groups: Sequence[Sequence[Unit]]) -> list[Phase]:
        phases = [Phase(x[0] in self.serial, [], [], [], []) for x in groups]
        pairs = list(zip(phases, groups, strict=True))
        maker = {x: phase for phase, units in pairs for unit in units for x in _made(unit)}
        taped: set[Value] = set()
        for phase, units in pairs:
            read = dict.fromkeys(x for unit in units for x in self._read(unit))
            own, needed = {op for unit in units for op in unit.ops}, set(read)
            for op in reversed(self.loop.body.ops):
                if op in self.found.formulas and op.result in needed:
                    own.add(op)
                    needed.update(op.operands)
            phase.ops.extend(op for op in self.loop.body.ops if op in own)
            phase.carries.extend(x for unit in units for x in unit.carries)
            for x in read:
                if (source := maker.get(x, phase)) is not phase:
                    if source.is_serial or phase.is_serial:
                        phase.reads.append(x)
                        source.writes.extend([] if x in taped else [x])
                        taped.add(x)
        return phases

    def _width(self, phases: Collection[Phase], varying: set[Node]) -> int:
        """Many steps spread the start of each phase, and few keep their tiles in cache."""
        ops = [y for x in phases if not x.is_serial for op in x.ops for y in _inside(op)]
        tile = max((x.nbytes for op in ops for x in _tiles(op) if x in varying), default=4)
        tapes = sum(x.nbytes for phase in phases for x in phase.writes)
        most = _BATCH if tapes or len(phases) > 1 or not self.loop.is_fixed else _LONG_BATCH
        if any(op in varying for op in ops if isinstance(op, nodes.ControlOp)):
            most = 2 * GENERIC.lanes
        while most > GENERIC.lanes and (
            (8 * tile + tapes) * most > GENERIC.l1_bytes or _local_bytes(ops) * most > _LOCAL_BYTES
        ):
            most //= 2
        count = trips(self.loop)
        if not self.loop.is_fixed:  # With a power of two, no lane's number overflows.
            return min(most, max(2 ** (count.bit_length() - 1), GENERIC.lanes))
        if count <= 3 * most // 2:
            return count
        whole = range(most, max(most // 2, GENERIC.lanes) - 1, -self.lanes)  # These need no mask.
        return next((n for n in whole if count % n == 0), most)

    def plan(self) -> Phases | None:
        units = self.found.units
        self.serial.update(*list(self._unprofitable()))
        # Recurrences that a vector phase separates no longer hide each other's latency.
        between = [x for x in self._groups()[1:-1] if x[0] not in self.serial]
        self.serial.update(
            *(x for x in between if self._gain(x) < rates.TAPE_GAIN * rates.FLOAT_LATENCY)
        )
        if len(self.serial) == len(units):
            return None
        groups = self._groups()
        phases, varying = self._phases(groups), self._varying(self.serial)
        width, count, after = self._width(phases, varying), trips(self.loop), 0
        batches = -(-count // width)
        idle = batches * -(-width // self.lanes) * self.lanes / count
        for phase, group in zip(phases, groups, strict=True):
            after += rates.PHASE * batches / count * (len(phases) > 1)
            after += sum(_tape_cost(x, self.lanes) for x in phase.writes)
            if phase.is_serial:
                after += self._serial_time(phase.ops, group)
            else:
                after += idle * sum(map(self.in_lanes, phase.ops))
                after += rates.FOLD * batches / count * len(phase.carries)
        ops = self.loop.body.ops
        costs = sum(map(self.alone, ops)) + rates.CONTROL, self._serial_time(ops, units), after
        found = Phases(phases, width, varying, self.found.totals, *costs)
        return found if rates.PHASES_GAIN * found.after < found.before else None


def _made(unit: Unit) -> Iterator[Value]:
    yield from unit.carries
    yield from (x for op in unit.ops for x in op.results)


@_compat.weakref_lru_cache
def choose_phases(kernel: KernelIR, machine: Machine) -> Mapping[LoopOp, Phases]:
    """The loops that gain. None of them lies in a vector phase of another."""
    found: dict[LoopOp, Phases] = {}
    in_lanes: set[Op] = set()
    for op, parents in () if kernel.prints else kernel.sites:
        if not isinstance(op, LoopOp) or not in_lanes.isdisjoint((op, *parents)):
            continue
        if not op.conditional and op.count.dtype.kind == "i" and trips(op) >= LONG_ROW:
            if plan := _PhasePlanner(kernel, op, machine).plan():
                found[op] = plan
                in_lanes.update(
                    x for phase in plan.phases if not phase.is_serial for x in phase.ops
                )
    return found


def step_totals(kernel: KernelIR, machine: Machine) -> tuple[float, float, float]:
    """For the loops with phases, a program's `instructions` and its time `before` and `after`."""
    counts, plans = turns(kernel), choose_phases(kernel, machine)
    instructions = before = after = 0
    for op, plan in plans.items():
        steps = counts[op] * trips(op)
        instructions += steps * plan.instructions
        before += steps * plan.before
        after += steps * plan.after
    return instructions, before, after


def along_steps(kernel: KernelIR, lanes: Choice, machine: Machine) -> Choice | None:
    """The choice of steps as lanes, if that is better than the choice of programs as lanes."""
    each = rates.instruction_seconds(kernel.programs)
    alone = program_cost(kernel, machine) + rates.CONTROL
    is_half_full = lanes.seconds * machine.lanes < 2 * each * alone
    if is_half_full and len(kernel.ops) > _SOON_PLANNED:
        return None
    instructions, _, after = step_totals(kernel, machine)
    seconds = each * (max(alone - instructions, 0) + after)
    if not instructions or rates.LANES_GAIN * seconds >= lanes.seconds:
        return None
    return Choice(lanes.subject, "along steps", seconds, *lanes[1:3], lanes.reason)


def with_phases(loop: Choice, kernel: KernelIR, machine: Machine) -> Choice:
    """Choose again for a loop of fused code that was left to XLA, which takes its steps in turn."""
    instructions, before, after = step_totals(kernel, machine)
    if not before:
        return loop
    rest = max(program_cost(kernel, machine) - instructions, 0)
    least = rates.instruction_seconds(before)
    theirs, ours = (max(x, least) for x in (loop.seconds, loop.rejected_seconds))
    ours *= (rest + after) / (rest + before)
    if rates.LOOP_MARGIN * rates.LANES_GAIN * ours + least_seconds(kernel) > theirs:
        return loop
    reason = "a kernel runs many steps at once, apart from what each needs of the last"
    return Choice(loop.subject, KERNEL, ours, loop.taken, theirs, reason)
