"""Decide how the programs of a cut kernel take a sum over all of them.

Each group of programs has only a partial sum. Arithmetic on partial sums is right for real numbers,
but in floats they can grow large and lose digits while their total stays small. So there are three
methods, and a kernel that fits none is not cut:

- The partial sums are only moved or are integers, and are added up as they leave the kernel. That
  changes the order of the terms of one sum, and nothing else.
- The kernel writes the sum of each step to a tape, and a second kernel does the arithmetic on the
  complete sums, in JAX's order. This needs a bound on the steps.
- Loops accumulate the partial sums with a compensation term, so that their error does not grow with
  the steps. It stays a few roundings of the sum of the terms' magnitudes, which is JAX's bound too.
"""

import collections
import dataclasses
import enum
from collections.abc import Collection, Container, Hashable, Mapping, Sequence, Set
from typing import NamedTuple

from jaxext._compiler.analysis.flows import joins, value_flows
from jaxext._compiler.ir import nodes
from jaxext._compiler.ir.nodes import Block, Buffer, KernelIR, LoopOp, Node, Op, Value
from jaxext._compiler.ir.types import BOOL, is_inexact, is_narrow
from jaxext._compiler.ir.values import is_zeros
from jaxext._compiler.machine import GENERIC

#: The bytes of tape that are as fast as accumulators, and the most to spend where none would do.
#: The method decides how the sums round, so it is the same on every machine.
_CACHED_TAPES, _LARGEST_TAPES = GENERIC.l2_bytes // 2, 2**26
#: From so many cells on, what is done to the sums at each step shows in the time of a loop.
LARGE_SUMS = 256


class Tape(NamedTuple):
    """`buffer` has a leading dimension for each of the `loops` around the sum."""

    buffer: Buffer
    loops: Sequence[LoopOp]


@dataclasses.dataclass(frozen=True)
class BatchSums:
    """The sums over the programs, and what becomes of their results.

    Attributes:
        partial: What holds a partial sum. It is empty if there are `tapes`.
        compensated: Whether loops accumulate partial sums of floats.
        deferred: What the second kernel computes from the `tapes`.
    """

    ops: frozenset[Op] = frozenset()
    partial: frozenset[Node] = frozenset()
    compensated: bool = False
    tapes: Mapping[Op, Tape] = dataclasses.field(default_factory=dict)
    deferred: frozenset[Node] = frozenset()


class _Effect(enum.IntEnum):
    """What an operation does to partial sums, from the most harmless."""

    MOVES = enum.auto()
    ADDS = enum.auto()
    SCALES = enum.auto()
    OTHER = enum.auto()


def total_of(op: Op) -> Value | Buffer:
    """What a sum gives: its result, or the table that it scatters into."""
    return op.place.buffer if isinstance(op, nodes.WriteOp) else op.result


def is_term(op: Op | Block, k: int) -> bool:
    """Whether an operand of something that holds a partial sum must be a partial sum too."""
    if isinstance(op, nodes.MapOp):
        return op.fn in ("add", "sub") or (op.fn == "select" and k > 0)
    return isinstance(op, nodes.MemoryOp) and k == 0


def _effect(op: Op, partial: Sequence[bool]) -> _Effect:
    """`partial` says which operands are partial sums."""
    only_first = not any(partial[1:])
    match op:
        case nodes.ViewOp() | nodes.ReshapeOp() | nodes.SnapshotOp() | nodes.MapOp(fn="neg"):
            return _Effect.MOVES
        case nodes.MapOp(fn="select") | nodes.LoopOp() if not partial[0]:
            return _Effect.MOVES
        case nodes.LoadOp() if only_first and (op.place.is_inside or not op.poison):
            return _Effect.MOVES
        case nodes.StoreOp() if only_first:
            return _Effect.MOVES
        case nodes.MapOp(fn="add" | "sub") | nodes.ReduceOp(fn="add"):
            return _Effect.ADDS
        case nodes.AtomicOp(fn="add") if only_first:
            return _Effect.ADDS
        case nodes.MapOp(fn="mul") | nodes.DotOp() if not all(partial):
            # A product may widen its integers, and a partial sum may have wrapped before that.
            wraps = not is_inexact(op.args[0].dtype) and op.args[0].dtype != op.result.dtype
            return _Effect.OTHER if wraps else _Effect.SCALES
        case nodes.MapOp(fn="div" | "convert") if only_first:
            is_float = is_inexact(op.result.dtype) and is_inexact(op.args[0].dtype)
            return _Effect.SCALES if is_float else _Effect.OTHER
    return _Effect.OTHER


def running_totals(kernel: KernelIR, partial: Collection[Node]) -> list[set[Node]]:
    """For each total of floats that a loop keeps, the partial sums on its way round the loop."""

    def is_arithmetic(x: Node) -> bool:
        if isinstance(x, Buffer):
            adds = (op for op, _ in kernel.uses[x] if isinstance(op, nodes.AtomicOp))
            return is_inexact(x.dtype) and any(adds)
        if not isinstance(x, Value) or not is_inexact(x.dtype):
            return False
        if isinstance(x.op, nodes.MapOp):
            return x.op.fn not in ("select", "neg")
        return isinstance(x.op, nodes.ReduceOp | nodes.DotOp)

    cycles = value_flows(kernel, False).cycles(partial)
    return [cycle for cycle in cycles if any(map(is_arithmetic, cycle))]


def _only_accumulates(cycle: Collection[Node]) -> bool:
    """Whether each step just adds to a total. Any other recurrence can amplify a partial sum."""
    for x in cycle:
        if not isinstance(x, Value):
            return False
        if isinstance(x.op, nodes.MapOp) and x.op.fn in ("add", "sub"):
            if all(y in cycle for y in x.op.args):
                return False
        elif isinstance(x.op, nodes.MapOp):
            if x.op.fn not in ("select", "neg"):
                return False
        elif not isinstance(x.op, nodes.ViewOp | nodes.ReshapeOp | nodes.ControlOp | None):
            return False
    return True


class _SumsChooser:
    def __init__(
        self,
        kernel: KernelIR,
        ops: frozenset[Op],
        cut: Container[Hashable],
        local: Collection[Node],
    ) -> None:
        self.kernel, self.ops, self.cut, self.local = kernel, ops, cut, local
        self.totals = list(map(total_of, ops))
        self.flows = value_flows(kernel, False)
        self.partial = frozenset(self.flows.reach(self.totals))

    def _feeds_back(self, after: Set[Node]) -> bool:
        """Whether a program needs something that follows a sum for its own part of the batch."""
        if any(x in self.cut for x in after):
            return True
        readers = (op for op in self.kernel.ops if not after.isdisjoint(op.operands))
        operands = ((op, k, x) for op in readers for k, x in enumerate(op.operands))
        return any(x in after and (op, k) in self.cut for op, k, x in operands)

    def _takes_partial(self, op: Op) -> bool:
        in_memory = isinstance(op, nodes.MemoryOp) and op.place.buffer in self.partial
        return in_memory or not self.partial.isdisjoint(op.operands)

    def _whole_terms(self, op: Op) -> list[Value]:
        """The values that an operation joins to partial sums, and that are none themselves."""
        gives = (op.place.buffer,) if isinstance(op, nodes.MemoryOp) else op.results
        terms = [x for sources, (y, *_) in joins(op) if y in self.partial for x in sources]
        if not self.partial.isdisjoint(gives) and op not in self.ops:
            terms += [x for k, x in enumerate(op.operands) if is_term(op, k)]
        return [x for x in terms if x not in self.partial and not is_zeros(x)]

    def _is_recorded(self, totals: Sequence[set[Node]]) -> bool:
        """Whether a loop stores a total as it goes, which would drop the compensation."""
        stored = collections.defaultdict(list)
        for op, parents in self.kernel.sites:
            if isinstance(op, nodes.WriteOp) and op.x in self.partial:
                for loop in nodes.loops_among(parents):
                    stored[loop].append(op.x)
        running = set().union(*totals)
        # One carry of a total reaches all that the rest of that total does.
        return any(
            not self.flows.reach(running.intersection(loop.params)).isdisjoint(values)
            for loop, values in stored.items()
        )

    def _taped(self, most_bytes: int) -> BatchSums | None:
        flows = value_flows(self.kernel, True)
        deferred = frozenset(flows.reach(self.totals))
        # The second kernel has no groups of programs, so it cannot use what depends on them.
        by_groups = flows.reach(self.local, barred=self.cut)
        if self._feeds_back(deferred) or not deferred.isdisjoint(by_groups):
            return None
        tapes = {}
        for op, parents in self.kernel.sites:
            if op in self.ops:
                if any(x in self.local or x in deferred for x in parents):
                    return None
                loops, total = nodes.loops_among(parents), total_of(op)
                shape = *(loop.count.bounds[1] for loop in loops), *total.shape
                tapes[op] = Tape(Buffer("tape", shape, total.dtype), loops)
        if sum(tape.buffer.nbytes for tape in tapes.values()) > most_bytes:
            return None
        return BatchSums(self.ops, tapes=tapes, deferred=deferred)

    def choose(self) -> BatchSums | None:
        # A narrow type would round each partial sum.
        if any(x.dtype == BOOL or is_narrow(x.dtype) for x in self.totals):
            return None
        if self._feeds_back(self.partial):
            return None
        takers = list(filter(self._takes_partial, self.kernel.ops))
        effects = {op: _effect(op, [x in self.partial for x in op.operands]) for op in takers}
        # A loop or a branch may give partial sums without taking any.
        controls = (op for op in self.kernel.ops if isinstance(op, nodes.ControlOp))
        whole = {op: terms for op in (*takers, *controls) if (terms := self._whole_terms(op))}
        # One group of programs brings in a whole term, so all must agree on what that is.
        is_agreed = not any(x in self.local for terms in whole.values() for x in terms)
        is_narrowed = any(isinstance(x, Value) and is_narrow(x.dtype) for x in self.partial)
        if _Effect.OTHER in effects.values() or is_narrowed or not is_agreed:
            return self._taped(_LARGEST_TAPES)
        rounding = {
            op: effect
            for op, effect in effects.items()
            if effect > _Effect.MOVES and is_inexact(total_of(op).dtype)
        }
        totals = running_totals(self.kernel, self.partial) if rounding else []
        if not totals and all(isinstance(op, nodes.ReduceOp) or op in self.ops for op in rounding):
            return BatchSums(self.ops, self.partial)
        scales = _Effect.SCALES in rounding.values()
        is_offset = any(op in whole for op in rounding)
        is_plain = all(map(_only_accumulates, totals)) and not self._is_recorded(totals)
        # A whole term may cancel the total, and would leave the roundings of the scaled parts.
        if not is_plain or (scales and is_offset):
            return self._taped(_LARGEST_TAPES)
        # An infinite factor makes NaN of partial sums with both signs, where their total would be
        # infinite. So a factor that is not known stays with them only if no tape can hold them.
        is_finite = all(_has_safe_factor(op) for op in rounding if effects[op] is _Effect.SCALES)
        is_large = bool(totals) and sum(x.size for x in self.totals) >= LARGE_SUMS
        accumulated = BatchSums(self.ops, self.partial, compensated=bool(totals))
        if is_finite and is_large:
            return accumulated
        return self._taped(_CACHED_TAPES if is_finite else _LARGEST_TAPES) or accumulated


def _has_safe_factor(op: Op) -> bool:
    """Whether an operation scales by a constant that cannot make anything overflow."""
    if not isinstance(op, nodes.MapOp) or op.fn == "convert":
        return False
    sizes = [abs(number.item()) for x in op.args if (number := x.number) is not None]
    return bool(sizes) and (sizes[0] >= 1 if op.fn == "div" else sizes[0] <= 1)


def batch_sums(
    kernel: KernelIR, ops: frozenset[Op], cut: Container[Hashable], local: Collection[Node]
) -> BatchSums | None:
    """How to take some sums over the programs, if there is a sound way.

    Args:
        cut: What each program has its own part of.
        local: What depends on which programs run together.
    """
    return _SumsChooser(kernel, ops, cut, local).choose() if ops else BatchSums()
