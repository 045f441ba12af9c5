"""The ways to reverse a loop within a function. They come from the planner of `jx.scan`."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler.machine import GENERIC
from jaxext._jaxprs.costs import arithmetic, device_bytes
from jaxext._jaxprs.masks import Mask
from jaxext._jaxprs.saving import EVERYTHING, NOTHING
from jaxext.budgets._blocks import ChainBlock, Levels, Option
from jaxext.budgets._graph import FunctionGraph
from jaxext.loops.interface import (
    Loop,
    Plan,
    Planner,
    Sweeps,
    While,
    WhileSweeps,
    as_policy,
    describe,
    while_options,
)


class Variant(NamedTuple):
    """A form of a step. If it follows a plan of its own, that repeats `more` operations, and takes
    so much `memory`."""

    step: Jaxpr
    more: float = 0
    memory: int | None = None

    def planner(self, loop: Loop, wrt: Mask) -> Planner:
        step_bytes = None if self.memory is None else self.memory + 3 * loop.carry_bytes
        return Planner(dataclasses.replace(loop, step=self.step), wrt, step_bytes)


Variants = Callable[[Jaxpr, Mask], Iterable[Variant]]
_STEP_LEVELS = 3
#: The arithmetic that takes as long as to write a byte to main memory and read it back.
_OPERATIONS_PER_BYTE = 3


def _frontier(options: Iterable[Option]) -> list[Option]:
    """Those that no other beats, or nearly equals."""
    found: list[Option] = []
    for x in sorted(options, key=lambda x: (x.work, x.peak)):
        if all(x.kept < 0.97 * y.kept or x.peak < 0.97 * y.peak for y in found):
            found.append(x)
    return found


def _spares_too_little(planner: Planner, plan: Plan, work: float) -> bool:
    """Whether a tape that leaves the cache takes longer to write than the reruns that it spares.

    A short tape, with a checkpoint for each block, runs each step twice in less memory. What a tape
    leaves out of a step's internals is written again in the backward pass, so all of them count.
    """
    if plan.blocks <= 2 or work >= 2:
        return False
    loop = planner.loop
    row, whole = (device_bytes(planner.costs(x).step.internals) for x in (plan.saves, EVERYTHING))
    is_long = plan.block * row > max(GENERIC.l2_bytes, 4 * plan.blocks * loop.carry_bytes)
    return is_long and (2 - work) * arithmetic(loop.step) < _OPERATIONS_PER_BYTE * whole


def _scan_options(eqn: Eqn, wrt: Mask, variants: Variants) -> Iterator[Option]:
    (consts, carries), params = _compat.scan_counts(eqn), eqn.params
    step, length = params["jaxpr"], params["length"]
    unroll = length if params["unroll"] is True else int(params["unroll"]) or length
    dims = (0,) * (len(wrt) - consts - carries)
    loop = Loop(
        step, consts, carries, dims, length, params["reverse"], unroll, as_policy(True), "scan"
    )
    wrt, work = loop.perturbed(wrt)[0], arithmetic(step) * length

    plain = Planner(loop, wrt)

    def plans(planner: Planner, policies: Iterable[Callable], more: float = 0) -> Iterator[Option]:
        def build(plan: Plan) -> Sweeps:
            return Sweeps(planner.loop, plan, planner.costs(plan.saves).step, is_part=True)

        for saves in policies:
            # With nothing saved, each form of the step stores the same, and so needs no trace.
            estimator = plain if saves is NOTHING else planner
            for x in estimator.costs(saves).spectrum(loop):
                if _spares_too_little(estimator, x.plan, x.work):
                    continue
                keeps = describe(x.plan) + (", and plans each step" if more else "")
                peak = x.stored + (planner.step_bytes or x.memory - x.stored)
                repeated = (x.work - 1) * work + more * length
                yield Option(x.stored, peak, repeated, functools.partial(build, x.plan), keeps)

    yield from plans(plain, (EVERYTHING, NOTHING))
    graph = FunctionGraph(step, wrt)
    whole = range(len(graph.nodes))
    levels = Levels(graph, whole, _STEP_LEVELS)
    if levels.groups and not any(x.fused for x in graph.nodes):
        marked = graph.jaxpr(whole, graph.inputs, graph.outputs, levels.names)
        yield from plans(Variant(marked).planner(loop, wrt), levels.policies[1:])
    for variant in variants(step, wrt):
        yield from plans(variant.planner(loop, wrt), (EVERYTHING, NOTHING), variant.more)


def _while_options(source: While, wrt: Mask, variants: Variants) -> Iterator[Option]:
    loop = source.loop
    wrt, work = wrt[len(wrt) - len(loop.step.in_avals) :], arithmetic(loop.step) * loop.length
    for variant in [Variant(loop.step), *variants(loop.step, loop.perturbed(wrt)[0])]:
        planner = variant.planner(loop, wrt)
        for x in while_options(source, planner):
            build = functools.partial(WhileSweeps, source, planner, x.schedule, is_part=True)
            keeps = "{1} checkpoints, the carry of {0} steps".format(*x.schedule)
            # Each schedule runs every step twice, as the loop would with no budget.
            repeated = (x.work - 2) * work + variant.more * loop.length
            yield Option(x.stored, x.memory, repeated, build, keeps)


def loop_block(graph: FunctionGraph, span: range, variants: Variants) -> ChainBlock:
    node = graph.nodes[span.start]
    eqn = node.eqn
    wrt = [isinstance(x, core.Var) and x in graph.moving for x in eqn.invars]
    if eqn.primitive.name == "scan":
        options, work = _scan_options(eqn, wrt, variants), node.work
    else:
        source = eqn.params["routine"].source
        options, work = _while_options(source, wrt, variants), node.work * source.loop.length
    return ChainBlock(span, eqn.invars, eqn.outvars, work, _frontier(options))
