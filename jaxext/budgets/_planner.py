"""Choose the plan for a whole function, and hold it to its budget."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
from jaxtyping import Array, PyTree

from jaxext._compat import Jaxpr
from jaxext._jaxprs.fit import Fit, Passes, Seed, fit, margin, measure, nothing_fits
from jaxext._jaxprs.flat import variables
from jaxext._jaxprs.masks import Mask, pick, spread
from jaxext._jaxprs.routine import Cotangents
from jaxext._jaxprs.saving import EVERYTHING
from jaxext._jaxprs.tracing import call, is_inexact, result_types, trace
from jaxext.budgets._blocks import Straight, straight_block
from jaxext.budgets._chain import Chain, ChainPlan
from jaxext.budgets._graph import FunctionGraph, has_loops
from jaxext.budgets._loops import loop_block
from jaxext.budgets._spans import block_spans
from jaxext.budgets._sweeps import ChainSweeps
from jaxext.loops.interface import Planned

#: What an estimate is multiplied by where XLA cannot be asked, as inside `shard_map`.
_UNCHECKED = 1.25
#: A step that may have a plan of its own gets one for each of these fractions of its memory.
_FRACTIONS = (1 / 2, 1 / 5, 1 / 16, 1 / 64)
#: A function of more operations takes long to compile, so the first plan that fits will do.
_LONG = 1000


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


class FunctionPlanner:
    """Plans for the gradient of `jaxpr` in the inputs `wrt`.

    A step of a loop gets plans of its own if it holds loops, or with `is_thorough`.
    """

    def __init__(self, jaxpr: Jaxpr, wrt: Mask, is_thorough: bool = False) -> None:
        self.jaxpr, self.wrt, self.is_thorough = jaxpr, wrt, is_thorough
        self.graph = FunctionGraph(jaxpr, wrt)

    @functools.cached_property
    def chain(self) -> Chain:
        graph = self.graph
        blocks = [
            loop_block(graph, span, self._variants)
            if graph.nodes[span.start].is_loop
            else straight_block(graph, span)
            for span in block_spans(graph)
        ]
        return Chain(graph, blocks)

    def _variants(self, step: Jaxpr, wrt: Mask) -> Iterator[tuple[Jaxpr, float]]:
        if not (self.is_thorough or has_loops(step)):
            return
        planner = FunctionPlanner(step, wrt, self.is_thorough)
        chain = planner.chain
        found = [chain.within(x * chain.plain.memory) for x in _FRACTIONS]
        for plan in dict.fromkeys([*found, *chain.smallest] if chain.blocks else ()):
            if plan and plan.steps:
                yield planner.following(plan), (plan.work - 1) * chain.work

    def passes(self, plan: ChainPlan) -> Passes:
        return ChainSweeps(self.chain, plan.steps) if plan.steps else self._plain

    @functools.cached_property
    def _plain(self) -> Passes:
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

    def _memory(self, plan: ChainPlan, budget: int, seeds: Sequence[Seed] | None) -> int:
        """The most that the gradient takes, with the function's value or without."""
        outputs = result_types(self.jaxpr)

        def ask(seeds: Sequence[Seed], with_value: bool = True) -> int | None:
            pairs = zip(seeds, outputs, strict=True)
            seeded = [seed is not Seed.NONE and is_inexact(aval) for seed, aval in pairs]
            passes = _AsCalled(self._applied(plan), self.wrt, seeded)
            return measure(passes, self.wrt, self.jaxpr.in_avals, outputs, seeds, with_value)

        alone = seeds or [Seed.LOSS] * len(outputs)
        if not seeds and is_inexact(outputs[0]) and not outputs[0].shape:
            alone = [Seed.LOSS, *[Seed.NONE] * (len(outputs) - 1)]  # The others are `aux`.
        is_long = len(self.graph.nodes) > _LONG
        first = ask(alone, with_value=is_long)
        if first is None:
            return int(_UNCHECKED * plan.memory)
        # Without the value, only the end of the forward pass goes, which is little of a long one.
        has_room = is_long and first <= 0.97 * budget
        if has_room or (first > budget and plan not in self.chain.smallest):
            return first
        every = seeds or [Seed.ARGUMENT if x.shape else Seed.LOSS for x in outputs]
        return max(first, ask(every) or 0)

    def fit(
        self, budget: int, seeds: Sequence[Seed] | None = None
    ) -> tuple["FunctionPlanner", Fit[ChainPlan]]:
        """The best plan, and the planner that made it. `seeds` say how the gradient is taken."""
        chain = self.chain
        is_fused = any(x.fused or x.eqn.primitive.name == "fused" for x in self.graph.nodes)
        plain = chain.plain if is_fused or chain.plain.memory <= 2 * budget else None

        def memory_of(plan: ChainPlan) -> int:
            return self._memory(plan, budget - margin(()), seeds) + margin(())

        is_long = len(self.graph.nodes) > _LONG
        best = fit(budget, chain.within, lambda: chain.smallest, memory_of, plain, is_long)
        has_loop = any(node.is_loop for node in self.graph.nodes)
        if best.memory > budget and has_loop and not self.is_thorough:
            other = FunctionPlanner(self.jaxpr, self.wrt, True).fit(budget, seeds)
            return other if other[1].memory < best.memory else (self, best)
        return self, best


@dataclasses.dataclass(frozen=True)
class Budget:
    """`name` is for messages. Unless `seeds` say otherwise, the function is a loss."""

    name: str
    nbytes: int
    seeds: Sequence[Seed] | None = None

    def _passes(self, jaxpr: Jaxpr, wrt: Mask) -> Passes | None:
        planner = FunctionPlanner(jaxpr, wrt)
        if planner.graph.moving.isdisjoint(variables(planner.graph.outputs)):
            return None
        if not planner.graph.nodes:
            return Straight(jaxpr, wrt, EVERYTHING)
        planner, best = planner.fit(self.nbytes, self.seeds)
        if best.memory > self.nbytes:
            raise nothing_fits(self.name, self.nbytes, best)
        return planner.passes(best.plan)

    def bind(self, jaxpr: Jaxpr, args: Sequence[Array]) -> list[Array]:
        """Apply a jaxpr, so that its gradient keeps to the budget."""
        passes = functools.partial(self._passes, jaxpr)
        return Planned.of("checkpoint", jaxpr, passes, self.bind).bind(jaxpr, args)
