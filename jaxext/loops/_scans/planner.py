"""What a plan costs, and the search for the best plan within a memory budget."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator

from jaxext._jaxprs.costs import Peak, arithmetic, device_bytes, host_bytes, peak_bytes
from jaxext._jaxprs.fit import Fit, fit, loop_seeds, margin, measure, nothing_fits
from jaxext._jaxprs.masks import Mask, pick
from jaxext._jaxprs.saving import EVERYTHING, NOTHING, marked_names, saving
from jaxext._jaxprs.tracing import Aval
from jaxext.loops._policy import ScanCheckpointPolicy
from jaxext.loops._scans import schedule
from jaxext.loops._scans.loop import Loop
from jaxext.loops._scans.plan import Plan, fixed_plan, internals_saved_by
from jaxext.loops._scans.step import SplitStep
from jaxext.loops._scans.sweeps import Layout, Sweeps

_COUNTERS = 1024  # Bytes for loop counters and the padding of small buffers.
_EXHAUSTIVE = 3  # With at most this many marked names, every subset of them is tried.


@dataclasses.dataclass(frozen=True)
class Estimate:
    plan: Plan
    memory: int  # Bytes on the device.
    host_memory: int
    work: float  # Runs of the step, divided by the length.
    budget: int  # A memory budget that admits the plan.
    stored: int  # The part of `memory` that lasts from the forward to the backward pass.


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
        """The fraction of a step that its backward pass runs again."""
        if self.saves in (NOTHING, EVERYTHING):
            return float(self.saves is NOTHING)
        least = self.planner.costs(EVERYTHING).backward_arithmetic
        most = self.planner.costs(NOTHING).backward_arithmetic
        return min(max((self.backward_arithmetic - least) / max(most - least, 1), 0), 1)

    @functools.cached_property
    def replayed(self) -> float:
        """The fraction of a step that is left when its internals are at hand."""
        return min(arithmetic(self.step.replay) / max(arithmetic(self.step.advance), 1), 1)

    @functools.cached_property
    def peak(self) -> Peak:
        """The bytes that running one step takes, forward or backward."""
        step, loop = self.step, self.step.loop
        if (known := self.planner.step_bytes) is not None:
            return Peak(known, known)
        pullback = step.pullback()
        changing = [i >= loop.num_consts for i in range(len(step.reads))]
        scanned = [i >= loop.num_consts + loop.num_carry for i in range(len(step.reads))]
        sliced = [False] * len(step.invariants) + pick(changing, step.reads)
        sliced += [True] * (len(pullback.jaxpr.in_avals) - len(sliced))
        fixed = loop.carry_bytes + device_bytes(step.invariants) + _COUNTERS
        passes = peak_bytes(pullback.jaxpr, sliced), peak_bytes(step.forward, scanned)
        return Peak(fixed + max(p.best for p in passes), fixed + max(p.worst for p in passes))

    @property
    def working(self) -> int:
        """The prediction for one step lies midway. A budget starts from the worst case."""
        return (self.peak.best + self.peak.worst) // 2

    @property
    def headroom(self) -> int:
        """What a budget leaves spare if XLA cannot be asked, as it may do worse than predicted."""
        return self.peak.worst * 3 // 2 - self.working

    def estimate(self, loop: Loop, plan: Plan) -> Estimate:
        length = plan.length
        layout = Layout(loop, plan, self.step)

        def stored(size: Callable[[list[Aval]], int]) -> int:
            stack, tape = layout.slots * size(layout.carries), plan.block * size(layout.tape)
            return stack + tape + length * size([*layout.internals, *layout.inputs])

        memory = stored(device_bytes) + 4 * layout.slots + self.working

        shortfall = plan.blocks * plan.block - length
        advanced = schedule.advances(plan.blocks, plan.slots) * plan.block
        advanced -= shortfall * schedule.advances_of_first(plan.blocks, plan.slots)
        reruns = advanced + (1 if layout.direct else length) - length
        if reruns and plan.throughout:
            reruns *= self.replayed
        work = 1 + reruns / length + self.recomputed
        return Estimate(
            plan, memory, stored(host_bytes), work, memory + self.headroom, memory - self.working
        )

    def within(self, loop: Loop, budget: int, throughout: bool) -> Iterator[Estimate]:
        """Good plans whose `memory` fits `budget`, and the smallest whether they do or not."""
        length = loop.length
        plan = functools.partial(Plan.of, length, saves=self.saves, throughout=throughout)
        yield self.estimate(loop, plan(length, 0))
        yield self.estimate(loop, plan(1, 1))
        if length <= 2:
            return
        yield self.estimate(loop, plan(2, 1))
        layout = Layout(loop, plan(2, 1), self.step)
        per_slot = device_bytes(layout.carries) + 4
        per_row = max(device_bytes(layout.tape), 1)
        room = budget - self.working - length * device_bytes(layout.internals)
        for count in counts(length):
            for block, slots in (
                (count, (room - count * per_row) // per_slot),
                ((room - count * per_slot) // per_row, count),
            ):
                if block >= 1 and slots >= 1:
                    yield self.estimate(loop, plan(block, slots))
        yield self.estimate(loop, plan(1, max(room // per_slot - 1, 1)))

    def spectrum(self, loop: Loop) -> Iterator[Estimate]:
        """Plans from the least memory to the most."""
        for block in [*counts(loop.length, 2), loop.length]:
            blocks = -(-loop.length // block)
            for slots in [*counts(blocks - 1, 2), blocks - 1]:
                yield self.estimate(loop, Plan.of(loop.length, block, slots, self.saves))


def counts(limit: int, fineness: int = 32) -> Iterator[int]:
    """Numbers below `limit`: all the small ones, and then one in each `1 / fineness` more."""
    count = 1
    while count < limit:
        yield count
        count += count // fineness or 1


class Planner:
    """Costs and chooses plans for the gradient of `loop` with respect to the inputs `wrt`.

    If the caller knows the memory that one step works in, `step_bytes` spares the traces for it.
    """

    def __init__(self, loop: Loop, wrt: Mask, step_bytes: int | None = None) -> None:
        self.loop, self.wrt, self.step_bytes = loop, wrt, step_bytes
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

    def _plain(self) -> Estimate | None:
        length = self.loop.length
        is_allowed = not self.loop.policy.offload_block_internals
        return self.estimate(Plan.of(length, length, 0, EVERYTHING)) if is_allowed else None

    def _candidates(self, budget: int, spare: bool) -> list[Estimate]:
        """With `spare`, plans are sized to leave their headroom free."""
        loop, plain = self.loop, self._plain()
        if plain and (plain.budget if spare else plain.memory) <= budget:
            return [plain]
        required = internals_saved_by(loop.policy)
        throughout = required is not NOTHING
        choices = [required]
        if not throughout:
            choices += [EVERYTHING, *map(self.saving, self.name_choices())]
        found = [plain] if plain else []
        for costs in map(self.costs, choices):
            found += costs.within(loop, budget - (costs.headroom if spare else 0), throughout)
        return found

    def best(self, budget: int) -> Estimate:
        """By the estimate: the plan that recomputes least within `budget`, or else the smallest."""
        candidates = self._candidates(budget, spare=True)
        fitting = [estimate for estimate in candidates if estimate.budget <= budget]
        if fitting:
            return min(fitting, key=lambda estimate: (estimate.work, estimate.memory))
        return min(candidates, key=lambda estimate: (estimate.budget, estimate.work))

    def measured(self, budget: int) -> Estimate:
        """The same by XLA's count, which becomes its `memory`, wherever XLA can be asked."""
        loop = dataclasses.replace(self.loop, progress=False)
        seeds = loop_seeds(loop.num_carry, len(loop.step.out_avals))
        spare = margin(loop.outputs(loop.step.out_avals)[0])

        @functools.cache
        def ask(estimate: Estimate) -> int | None:
            sweeps = Sweeps(loop, estimate.plan, self.costs(estimate.plan.saves).step)
            found = measure(sweeps, self.wrt, loop.in_avals, loop.out_avals, seeds)
            return None if found is None else found + spare

        def propose(allowance: int) -> Estimate | None:
            fitting = (x for x in self._candidates(allowance, False) if x.memory <= allowance)
            return min(fitting, key=lambda x: (x.work, x.memory), default=None)

        smallest = functools.cache(
            lambda: [min(self._candidates(0, False), key=lambda x: (x.memory, x.work))]
        )
        if ask(propose(budget) or smallest()[0]) is None:
            return self.best(budget)
        plain = self._plain()
        plain = plain if plain and plain.memory <= 2 * budget else None
        best, memory = fit(budget, propose, smallest, lambda x: ask(x) or x.budget, plain)
        # The margin alone refuses no budget that both XLA and the cautious estimate allow.
        if max(memory - spare, best.budget) <= budget < memory:
            memory -= spare
        return dataclasses.replace(best, memory=memory, budget=memory)


def choose_sweeps(loop: Loop, wrt: Mask) -> Sweeps | None:
    """The passes that the policy of `loop` asks for, or None if no output depends on `wrt`."""
    if not any(loop.perturbed(wrt)[1]):
        return None
    budget = loop.policy.memory_budget
    if not isinstance(budget, int):
        plan = fixed_plan(loop.policy, loop.length)
        return Sweeps(loop, plan, SplitStep(loop, wrt, plan.saves))
    # An enclosing loop splits its step in many ways, and asks each time.
    if (key := tuple(wrt)) not in loop.plans:
        planner = Planner(loop, wrt)
        best = planner.best(budget) if loop.derived else planner.measured(budget)
        loop.plans[key] = best, planner.costs(best.plan.saves).step
    best, step = loop.plans[key]
    if best.budget > budget and not loop.derived:
        raise nothing_fits(f"the loop over {loop.name!r}", budget, Fit(best, best.budget))
    return Sweeps(loop, best.plan, step)
