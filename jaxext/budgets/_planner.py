"""Choose the plan for a whole function, and hold it to its budget."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
from jaxtyping import Array, PyTree

from jaxext._compat import Jaxpr, equations
from jaxext._compiler.backends.choice import fusing
from jaxext._jaxprs.fit import Fit, Passes, Seed, fit, margin, measure, nothing_fits
from jaxext._jaxprs.masks import Mask, pick, spread
from jaxext._jaxprs.probe import ALONE, Setting
from jaxext._jaxprs.routine import Cotangents
from jaxext._jaxprs.saving import EVERYTHING
from jaxext._jaxprs.tracing import call, is_inexact, result_types, trace
from jaxext.budgets._blocks import Straight, straight_block
from jaxext.budgets._chain import Chain, ChainPlan
from jaxext.budgets._graph import FunctionGraph, has_loops
from jaxext.budgets._loops import Variant, loop_block
from jaxext.budgets._spans import block_spans
from jaxext.budgets._sweeps import ChainSweeps
from jaxext.loops.interface import Planned

#: What an estimate is multiplied by where XLA cannot be asked.
UNCHECKED = 1.25
#: XLA often needs this much more than the estimate, and each failed plan costs a compilation.
SPARE = 0.08
#: A step that may have a plan of its own gets one for each of these fractions of its memory.
_FRACTIONS = (1 / 2, 1 / 5, 1 / 16, 1 / 64)
#: A function of more operations takes long to compile, so the first plan that fits will do.
LONG = 1000
#: The bytes by which two packings of small buffers may differ.
_REPACKED = 2**14


@dataclasses.dataclass(frozen=True)
class _AsCalled:
    """The passes as `jax.grad` gets to them. Even the order of its operations sways XLA's count."""

    run: Callable[[Sequence[Array]], list[Array]]
    wrt: Mask
    seeded: Mask

    def advance(self, args: Sequence[Array]) -> list[Array]:
        return self.run(args)

    def forward(self, args: Sequence[Array]) -> tuple[list[Array], PyTree]:
        def run(*chosen: Array) -> tuple[list[Array], list[Array]]:
            outputs = self.advance(spread(chosen, self.wrt, args))
            return pick(outputs, self.seeded), outputs

        _, pullback, outputs = jax.vjp(run, *pick(args, self.wrt), has_aux=True)
        return outputs, pullback

    def backward(self, args: Sequence[Array], saved: PyTree, cotangents: Cotangents) -> Cotangents:
        return spread(saved(pick(cotangents, self.seeded)), self.wrt)


def may_get_kernels(jaxpr: Jaxpr, setting: Setting) -> bool:
    """Kernels can take far less memory than any estimate says."""
    if setting.around or fusing.value == "all":
        return True
    return any(eqn.primitive.name == "fused" for eqn in equations(jaxpr))


class FunctionPlanner:
    """Plans for the gradient of `jaxpr` in the inputs `wrt`.

    A step of a loop gets plans of its own if it holds loops, or with `is_thorough`.
    """

    def __init__(self, jaxpr: Jaxpr, wrt: Mask, is_thorough: bool = False) -> None:
        self.jaxpr, self.wrt, self.is_thorough = jaxpr, wrt, is_thorough
        self.graph = FunctionGraph(jaxpr, wrt)

    def is_for(self, jaxpr: Jaxpr, wrt: Mask) -> bool:
        """Whether a later trace of the same call has given the same function."""
        own, theirs = ((x.in_avals, x.out_avals, len(x.eqns)) for x in (self.jaxpr, jaxpr))
        return own == theirs and list(wrt) == list(self.wrt)

    @functools.cached_property
    def chain(self) -> Chain:
        graph, built = self.graph, {}
        blocks = [
            loop_block(graph, span, self._variants)
            if graph.nodes[span.start].is_loop
            else straight_block(graph, span, built)
            for span in block_spans(graph)
        ]
        return Chain(graph, blocks)

    def _variants(self, step: Jaxpr, wrt: Mask) -> Iterator[Variant]:
        if not (self.is_thorough or has_loops(step)):
            return
        planner = FunctionPlanner(step, wrt, self.is_thorough)
        chain = planner.chain
        found = [chain.within(x * chain.plain.memory) for x in _FRACTIONS]
        for plan in dict.fromkeys([*found, *chain.smallest] if chain.blocks else ()):
            if plan and plan.steps:
                yield Variant(planner.following(plan), (plan.work - 1) * chain.work, plan.memory)

    def passes(self, plan: ChainPlan) -> Passes:
        return ChainSweeps(self.chain, plan.steps) if plan.steps else self.plain

    @functools.cached_property
    def plain(self) -> Passes:
        return Straight(self.jaxpr, self.wrt, EVERYTHING)

    def _applied(self, plan: ChainPlan) -> Callable[[Sequence[Array]], list[Array]]:
        def passes(wrt: Mask) -> Passes:
            is_covered = all(ours or not asked for ours, asked in zip(self.wrt, wrt, strict=True))
            return self.passes(plan) if is_covered else Straight(self.jaxpr, wrt, EVERYTHING)

        routine = Planned.of("step", self.jaxpr, passes, lambda jaxpr, args: call(jaxpr, *args))
        return functools.partial(routine.bind, self.jaxpr)

    def following(self, plan: ChainPlan) -> Jaxpr:
        """The function, in a form whose gradient follows a plan."""
        apply = self._applied(plan)
        return trace(lambda *args: apply(args), self.jaxpr.in_avals)

    def _memory(
        self, plan: ChainPlan, budget: int, seeds: Sequence[Seed] | None, setting: Setting
    ) -> int:
        """The most that the gradient takes, with the function's value or without."""
        outputs = result_types(self.jaxpr)

        def ask(seeds: Sequence[Seed], with_value: bool = True) -> int | None:
            pairs = zip(seeds, outputs, strict=True)
            seeded = [seed is not Seed.NONE and is_inexact(aval) for seed, aval in pairs]
            passes = _AsCalled(self._applied(plan), self.wrt, seeded)
            return measure(
                passes, self.wrt, self.jaxpr.in_avals, outputs, seeds, with_value, setting
            )

        alone = seeds or [Seed.LOSS] * len(outputs)
        if not seeds and is_inexact(outputs[0]) and not outputs[0].shape:
            alone = [Seed.LOSS, *[Seed.NONE] * (len(outputs) - 1)]  # The others are `aux`.
        if (first := ask(alone)) is None:
            return int(UNCHECKED * plan.memory)
        if first > budget and plan not in self.chain.smallest:
            return first
        every = seeds or [Seed.ARGUMENT if x.shape else Seed.LOSS for x in outputs]
        # Without the value, only the end of the forward pass goes, and XLA packs the rest anew.
        has_room = first + _REPACKED <= 0.97 * budget
        counts = [first, None if has_room else ask(alone, with_value=False)]
        if every != alone and not (has_room and len(self.graph.nodes) > LONG):
            counts.append(ask(every))
        return max(x or 0 for x in counts)

    def fit(
        self, budget: int, seeds: Sequence[Seed] | None = None, setting: Setting = ALONE
    ) -> tuple["FunctionPlanner", Fit[ChainPlan]]:
        """The best plan, and the planner that made it. `seeds` say how the gradient is taken."""
        chain = self.chain
        is_near = chain.plain.memory <= 1.5 * budget * setting.devices
        plain = chain.plain if is_near or may_get_kernels(self.jaxpr, setting) else None

        def memory_of(plan: ChainPlan) -> int:
            return self._memory(plan, budget - margin(()), seeds, setting) + margin(())

        is_long = len(self.graph.nodes) > LONG
        best = fit(
            budget,
            chain.within,
            lambda: chain.smallest,
            memory_of,
            plain,
            is_long,
            setting.devices,
            SPARE,
        )
        has_loop = any(node.is_loop for node in self.graph.nodes)
        if best.memory > budget and has_loop and not self.is_thorough:
            other = FunctionPlanner(self.jaxpr, self.wrt, True).fit(budget, seeds, setting)
            return other if other[1].memory < best.memory else (self, best)
        return self, best


@dataclasses.dataclass(frozen=True)
class Budget:
    """`name` is for messages. Unless `seeds` say otherwise, the function is a loss."""

    name: str
    nbytes: int
    seeds: Sequence[Seed] | None = None
    setting: Setting = ALONE

    def at(self, arrays: Sequence[Array]) -> "Budget":
        """The budget for a call on these arrays, in the code that is being traced now."""
        return dataclasses.replace(self, setting=Setting.of(arrays))

    def _passes(self, jaxpr: Jaxpr, wrt: Mask) -> Passes | None:
        planner = FunctionPlanner(jaxpr, wrt)
        if not planner.graph.has_gradient:
            return None
        if not planner.graph.nodes:
            return Straight(jaxpr, wrt, EVERYTHING)
        planner, best = planner.fit(self.nbytes, self.seeds, self.setting)
        if best.memory > self.nbytes:
            raise nothing_fits(self.name, self.nbytes, best)
        return planner.passes(best.plan)

    def bind(self, jaxpr: Jaxpr, args: Sequence[Array]) -> list[Array]:
        """Apply a jaxpr, so that its gradient keeps to the budget."""
        passes = functools.partial(self._passes, jaxpr)
        return Planned.of("checkpoint", jaxpr, passes, self.bind).bind(jaxpr, args)
