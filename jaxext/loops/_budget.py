"""What a plan costs, and the search for the best plan within a memory budget."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator

from jaxext.loops import _schedule
from jaxext.loops._cost import Peak, arithmetic, device_bytes, host_bytes, peak_bytes, size_in_bytes
from jaxext.loops._jaxprs import Mask, marked_names, pick
from jaxext.loops._loop import Loop
from jaxext.loops._plan import Plan, fixed_plan, internals_saved_by, saving
from jaxext.loops._policy import ScanCheckpointPolicy
from jaxext.loops._step import EVERYTHING, NOTHING, SplitStep
from jaxext.loops._sweeps import Layout

_COUNTERS = 1024  # Bytes for loop counters and the padding of small buffers.
_EXHAUSTIVE = 3  # With at most this many marked names, every subset of them is tried.


@dataclasses.dataclass(frozen=True)
class Estimate:
    plan: Plan
    memory: int  # Bytes on the device.
    host_memory: int
    work: float  # Runs of the step, divided by the length.
    budget: int  # The smallest memory budget that admits the plan.


class _Costs:
    """The costs of the plans that keep the same internals."""

    def __init__(self, planner: "Planner", saves: Callable) -> None:
        self.planner, self.saves = planner, saves
        self.step = SplitStep(planner.loop, planner.wrt, saves)

    @functools.cached_property
    def backward_arithmetic(self) -> float:
        return arithmetic(self.step.pullback().jaxpr)

    @functools.cached_property
    def recomputed(self) -> float:
        """The share of a step that its backward pass runs again."""
        if self.saves in (NOTHING, EVERYTHING):
            return float(self.saves is NOTHING)
        least = self.planner.costs(EVERYTHING).backward_arithmetic
        most = self.planner.costs(NOTHING).backward_arithmetic
        return min(max((self.backward_arithmetic - least) / max(most - least, 1), 0), 1)

    @functools.cached_property
    def replayed(self) -> float:
        """The share of a step that is left when its internals are at hand."""
        return min(arithmetic(self.step.replay) / max(arithmetic(self.step.advance), 1), 1)

    @functools.cached_property
    def peak(self) -> Peak:
        """The bytes that running one step takes, forward or backward."""
        step, loop = self.step, self.step.loop
        pullback = step.pullback()
        changing = [i >= loop.num_consts for i in range(len(step.reads))]
        scanned = [i >= loop.num_consts + loop.num_carry for i in range(len(step.reads))]
        sliced = [False] * len(step.invariants) + pick(changing, step.reads)
        sliced += [True] * (len(pullback.jaxpr.in_avals) - len(sliced))
        carry = sum(map(size_in_bytes, loop.inputs(loop.step.in_avals)[1]))
        fixed = carry + device_bytes(step.invariants) + _COUNTERS
        passes = peak_bytes(pullback.jaxpr, sliced), peak_bytes(step.forward, scanned)
        return Peak(fixed + max(p.best for p in passes), fixed + max(p.worst for p in passes))

    @property
    def working(self) -> int:
        """The prediction for one step lies midway. A budget starts from the worst case."""
        return (self.peak.best + self.peak.worst) // 2

    @property
    def headroom(self) -> int:
        """What a budget leaves spare, as XLA may lay out a step worse than is predicted."""
        return self.peak.worst * 3 // 2 - self.working

    def estimate(self, loop: Loop, plan: Plan) -> Estimate:
        length = plan.length
        layout = Layout(loop, plan, self.step)
        stored = lambda measure: (
            layout.slots * measure(layout.carries)
            + plan.block * measure(layout.tape)
            + length * measure([*layout.internals, *layout.inputs])
        )
        memory = stored(device_bytes) + 4 * layout.slots + self.working

        shortfall = plan.blocks * plan.block - length
        advanced = _schedule.advances(plan.blocks, plan.slots) * plan.block
        advanced -= shortfall * _schedule.advances_of_first(plan.blocks, plan.slots)
        reruns = advanced + (1 if layout.direct else length) - length
        if reruns and plan.throughout:
            reruns *= self.replayed
        work = 1 + reruns / length + self.recomputed
        return Estimate(plan, memory, stored(host_bytes), work, memory + self.headroom)

    def within(self, loop: Loop, budget: int, throughout: bool) -> Iterator[Estimate]:
        """Good plans that fit `budget`, and the smallest plans whether they fit or not."""
        length = loop.length
        plan = lambda block, slots: Plan.of(length, block, slots, self.saves, throughout)
        yield self.estimate(loop, plan(length, 0))
        yield self.estimate(loop, plan(1, 1))
        if length <= 2:
            return
        yield self.estimate(loop, plan(2, 1))
        layout = Layout(loop, plan(2, 1), self.step)
        per_slot = device_bytes(layout.carries) + 4
        per_row = max(device_bytes(layout.tape), 1)
        room = budget - self.working - self.headroom - length * device_bytes(layout.internals)
        for count in _counts(length):
            for block, slots in (
                (count, (room - count * per_row) // per_slot),
                ((room - count * per_slot) // per_row, count),
            ):
                if block >= 1 and slots >= 1:
                    yield self.estimate(loop, plan(block, slots))
        yield self.estimate(loop, plan(1, max(room // per_slot - 1, 1)))


def _counts(limit: int) -> Iterator[int]:
    """Every number up to 64, and then one in every 3%."""
    count = 1
    while count < limit:
        yield count
        count += count // 32 or 1


class Planner:
    """Costs and chooses plans for the gradient of `loop` with respect to the inputs `wrt`."""

    def __init__(self, loop: Loop, wrt: Mask) -> None:
        self.loop, self.wrt = loop, wrt
        self.costs = functools.cache(functools.partial(_Costs, self))
        self.saving = functools.cache(saving)

    def with_policy(self, policy: ScanCheckpointPolicy) -> "Planner":
        """A planner for the same step under another policy, which shares this one's traces."""
        other = copy.copy(self)
        other.loop = dataclasses.replace(self.loop, policy=policy)
        return other

    def estimate(self, plan: Plan) -> Estimate:
        return self.costs(plan.saves).estimate(self.loop, plan)

    def name_choices(self) -> list[tuple[str, ...]]:
        """The sets of marked values that are worth trying to save."""
        names = marked_names(self.loop.step)
        counts = range(1, len(names) + 1)
        if len(names) <= _EXHAUSTIVE:
            return [chosen for count in counts for chosen in itertools.combinations(names, count)]

        def worth(name: str) -> float:
            costs = self.costs(self.saving((name,)))
            return (1 - costs.recomputed) / max(device_bytes(costs.step.internals), 1)

        ranked = sorted(names, key=worth, reverse=True)
        return [(name,) for name in ranked[1:]] + [tuple(ranked[:count]) for count in counts]

    def _candidates(self, budget: int) -> Iterator[Estimate]:
        loop = self.loop
        required = internals_saved_by(loop.policy)
        if not loop.policy.offload_block_internals:
            plain = self.estimate(Plan.of(loop.length, loop.length, 0, EVERYTHING))
            yield plain
            if plain.budget <= budget:
                return
        if required is not NOTHING:
            yield from self.costs(required).within(loop, budget, throughout=True)
            return
        for saves in (NOTHING, EVERYTHING, *map(self.saving, self.name_choices())):
            yield from self.costs(saves).within(loop, budget, throughout=False)

    def best(self, budget: int) -> Estimate:
        """The plan that recomputes least within `budget`, or the smallest if none fits."""
        candidates = list(self._candidates(budget))
        fitting = [estimate for estimate in candidates if estimate.budget <= budget]
        if fitting:
            return min(fitting, key=lambda estimate: (estimate.work, estimate.memory))
        return min(candidates, key=lambda estimate: (estimate.budget, estimate.work))


def format_bytes(count: int) -> str:
    power = min(int(math.log2(max(count, 1))) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"


def choose_plan(loop: Loop, wrt: Mask) -> tuple[Plan, SplitStep]:
    """The plan that the policy of `loop` asks for, and the step split to suit it."""
    budget = loop.policy.memory_budget
    if not isinstance(budget, int):
        plan = fixed_plan(loop.policy, loop.length)
        return plan, SplitStep(loop, wrt, plan.saves)
    planner = Planner(loop, wrt)
    best = planner.best(budget)
    if best.budget > budget and not loop.derived:
        raise nothing_fits(loop, budget, best)
    return best.plan, planner.costs(best.plan.saves).step


def nothing_fits(loop: Loop, budget: int, smallest: Estimate) -> ValueError:
    return ValueError(
        f"No plan for the gradient of the loop over {loop.name!r} fits `memory_budget`, which is "
        f"{format_bytes(budget)}. The smallest budget that would is {smallest.budget} bytes "
        f"({format_bytes(smallest.budget)}), at {smallest.work:.3g} times the forward work. "
        "jx.remat_report shows what more memory buys."
    )
