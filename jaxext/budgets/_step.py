"""Fit a function that takes gradients inside, such as a training step, into a budget.

Each attempt traces the function with a plan for each of its losses, and XLA counts the temporaries
of the whole. The losses are analysed once, in the first attempt.
"""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Jaxpr
from jaxext._compiler.ir.source import source_line
from jaxext._jaxprs.costs import device_bytes, peak_bytes
from jaxext._jaxprs.fit import Fit, Passes, fit, format_bytes, least_of
from jaxext._jaxprs.masks import Mask
from jaxext._jaxprs.probe import temporaries
from jaxext.budgets._calls import TracedCall
from jaxext.budgets._chain import Chain, ChainPlan
from jaxext.budgets._gradients import backward_passes, waiting_bytes
from jaxext.budgets._graph import has_loops
from jaxext.budgets._losses import Blocks, planning, with_blocks
from jaxext.budgets._planner import (
    LONG,
    SPARE,
    UNCHECKED,
    Budget,
    FunctionPlanner,
    may_get_kernels,
)
from jaxext.loops.interface import Planned

#: Gives the plan for a loss, from its number in the step and its chain.
Rule = Callable[[int, Chain], ChainPlan]
#: The work with a `checkpoint` on each layer.
_IN_BLOCKS = 2
#: Before a long step is refused, it is compiled that way if that should take so many budgets.
_NEAR = 1.25


class StepPlan(NamedTuple):
    """A plan for each loss. With none, the function stays as it was written."""

    losses: tuple[ChainPlan, ...]
    memory: int
    work: float


@dataclasses.dataclass(eq=False)
class BudgetedStep:
    """`trace` traces the function again, and `donated` has the ids of the arrays that it reuses."""

    budget: Budget
    trace: Callable[[], TracedCall]
    donated: set[int]

    def memory(self, traced: TracedCall, estimate: int) -> int:
        donated = [k for k, x in enumerate(traced.arrays) if id(x) in self.donated]
        budget = self.budget.at(traced.arrays)

        def run(*args: Array) -> list[Array]:
            return traced.apply(budget.bind, args)

        found = temporaries(run, traced.jaxpr.in_avals, budget.setting, donated)
        return int(UNCHECKED * estimate) if found is None else found


class _Search:
    """The plans of a step's losses. If it `is_thorough`, it also plans each step of a loop, and
    gives blocks to the losses inside a loss. So many bytes of gradients are `waiting` meanwhile."""

    def __init__(self, step: BudgetedStep, waiting: int, is_thorough: bool) -> None:
        self.step, self.waiting, self.is_thorough = step, waiting, is_thorough
        self.planners: list[FunctionPlanner] = []
        self.traces: dict[StepPlan, TracedCall] = {}

    def _plan(self, losses: Sequence[ChainPlan]) -> StepPlan:
        memory = self.waiting + max((x.memory for x in losses), default=0)
        works = [x.chain.work for x in self.planners]
        work = sum(x.work * n for x, n in zip(losses, works, strict=True)) / (sum(works) or 1)
        return StepPlan(tuple(losses), memory, max(work, 1))

    def _trace(self, rule: Rule) -> StepPlan:
        losses: list[ChainPlan] = []

        def passes(jaxpr: Jaxpr, wrt: Mask) -> Passes | None:
            number, known = len(losses), self.planners[len(losses) :][:1]
            with with_blocks("none"):
                if known and known[0].is_for(jaxpr, wrt):
                    planner = known[0]
                elif (planner := FunctionPlanner(jaxpr, wrt, self.is_thorough)).graph.has_gradient:
                    if not planner.graph.nodes:
                        return planner.plain
                    self.planners[number : number + 1] = [planner]
                else:
                    return None
                losses.append(rule(number, planner.chain))
                return planner.passes(losses[-1])

        def bind(jaxpr: Jaxpr, args: Sequence[Array]) -> list[Array]:
            choose = functools.partial(passes, jaxpr)
            return Planned.of("checkpoint", jaxpr, choose, bind).bind(jaxpr, args)

        inner: Blocks = "all" if self.is_thorough else "none"
        with planning(bind, inner):
            traced = self.step.trace()
        self.traces[plan := self._plan(losses)] = traced
        return plan

    def _following(self, rule: Rule) -> StepPlan:
        if not self.traces:
            return self._trace(rule)
        return self._plan([rule(k, x.chain) for k, x in enumerate(self.planners)])

    def traced(self, plan: StepPlan) -> TracedCall:
        if plan not in self.traces:
            return self.traces[self._trace(lambda number, _: plan.losses[number])]
        return self.traces[plan]

    def within(self, memory: int) -> StepPlan | None:
        def best(chain: Chain) -> ChainPlan | None:
            return chain.within(max(memory - self.waiting, 1))

        plan = self._following(lambda _, chain: best(chain) or least_of(chain.smallest))
        return plan if any(best(x.chain) for x in self.planners) else None

    def smallest(self) -> list[StepPlan]:
        rules = (lambda _, chain, k=k: chain.smallest[: k + 1][-1] for k in range(3))
        return list(dict.fromkeys(map(self._following, rules)))

    def fit(self, nbytes: int, is_long: bool) -> Fit[StepPlan]:
        def memory_of(plan: StepPlan) -> int:
            return self.step.memory(self.traced(plan), plan.memory) if plan.losses else sys.maxsize

        devices = self.step.budget.setting.devices
        return fit(nbytes, self.within, self.smallest, memory_of, None, is_long, devices, SPARE)

    def in_blocks(self, known: Fit[StepPlan]) -> float:
        """About the memory with a `checkpoint` on each layer, from XLA's count for another plan."""
        if self.could_do_more:
            return 0
        return known.memory * self.smallest()[0].memory / max(known.plan.memory, 1)

    @property
    def could_do_more(self) -> bool:
        return any(has_loops(x.jaxpr) or backward_passes(x.jaxpr) for x in self.planners)


def _refusal(
    step: BudgetedStep, written: TracedCall, best: Fit[StepPlan], is_planned: bool
) -> ValueError:
    budget, passes = step.budget, backward_passes(written.jaxpr)
    if is_planned:
        cause = (
            f"That is at {best.plan.work:.3g} times the forward work of its losses. Gradients and "
            "updates take memory too, so try smaller batches or microbatches."
        )
    elif passes:
        line = source_line(passes[0].source_info.traceback, within_ops=False)
        cause = (
            f"It takes the gradient of the code at {line} in a way that jaxext cannot plan "
            "unasked. Mark that function, as in `jax.vjp(jx.checkpoint(loss), params)`."
        )
    else:
        cause = "It takes no gradient, so nothing can be recomputed."
    return ValueError(
        f"No plan for {budget.name} fits `memory_budget`, which is {format_bytes(budget.nbytes)}. "
        f"The smallest budget that would is {best.memory} bytes ({format_bytes(best.memory)}). "
        f"{cause}"
    )


def fit_step(step: BudgetedStep, written: TracedCall) -> tuple[TracedCall, Fit[StepPlan]]:
    """The trace that fits with the least work. `written` is the one with no plans."""
    nbytes, setting, jaxpr = step.budget.nbytes, step.budget.setting, written.jaxpr
    estimate = max(peak_bytes(jaxpr).best - device_bytes(jaxpr.out_avals), 1)
    least = 0 if may_get_kernels(jaxpr, setting) else estimate / setting.devices
    is_long = sum(1 for _ in _compat.equations(jaxpr)) > 2 * LONG
    found: list[tuple[TracedCall, Fit[StepPlan]]] = []

    def fits(traced: TracedCall, work: float) -> bool:
        found.append((traced, Fit(StepPlan((), estimate, work), step.memory(traced, estimate))))
        return found[-1][1].memory <= nbytes

    def plan(is_thorough: bool) -> _Search:
        search = _Search(step, waiting_bytes(jaxpr), is_thorough)
        best = search.fit(nbytes, is_long)
        if search.planners:
            found.append((search.traced(best.plan), best))
        return search

    def least_work() -> float:
        return min((x.plan.work for _, x in found if x.memory <= nbytes), default=math.inf)

    is_near = least <= 1.5 * nbytes
    if is_near and fits(written, 1):
        return found[0]
    search = plan(is_thorough=False)
    if search.planners and least_work() > 1.05 * _IN_BLOCKS:
        most = nbytes * (_NEAR if least_work() == math.inf else 1)
        if not is_long or search.in_blocks(found[-1][1]) <= most:
            with with_blocks("all"):
                traced = step.trace()
            fits(traced, _IN_BLOCKS)
    if least_work() == math.inf and search.could_do_more:
        plan(is_thorough=True)
    if least_work() == math.inf and not is_near and all(least <= 4 * x.memory for _, x in found):
        fits(written, 1)
    if fitting := [pair for pair in found if pair[1].memory <= nbytes]:
        return min(fitting, key=lambda pair: pair[1].plan.work)
    smallest = min((x for _, x in found), key=lambda x: x.memory)
    raise _refusal(step, written, smallest, bool(search.planners))
