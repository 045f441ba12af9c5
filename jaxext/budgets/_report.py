"""`remat_report`: the plans for a loop, or for a whole function."""

from collections.abc import Callable, Iterable, Sequence

import jax
from jaxtyping import Array, PyTree

from jaxext._compat import Jaxpr, core
from jaxext._compiler.ir.source import UNKNOWN_LINE
from jaxext._jaxprs.calls import function_name
from jaxext._jaxprs.effects import without_refs
from jaxext._jaxprs.fit import format_bytes
from jaxext._jaxprs.tracing import is_inexact
from jaxext.axes._trees import is_array
from jaxext.budgets._calls import TracedCall
from jaxext.budgets._chain import Chain, ChainPlan, walk
from jaxext.budgets._graph import Node
from jaxext.budgets._planner import Budget, FunctionPlanner
from jaxext.loops import interface as loops
from jaxext.loops.interface import PartReport, PlanReport, RematReport, ScanCheckpointPolicy

#: A report has a row for each of these fractions of the memory that keeping everything takes.
_FRACTIONS = [2 ** (-k / 2) for k in (1, 2, 3, 4, 6, 8, 10, 12, 16, 20)]


def _lines(nodes: Iterable[Node]) -> tuple[str, ...]:
    lines = tuple(dict.fromkeys(node.line for node in nodes))
    return tuple(line for line in lines if line != UNKNOWN_LINE) or lines


def _parts(chain: Chain, plan: ChainPlan) -> tuple[PartReport, ...]:
    if not plan.steps:
        return (PartReport(_lines(chain.graph.nodes), "everything", (), (), 1.0),)
    parts = []
    for (run, depth), reruns in zip(walk(plan.steps), chain.reruns(plan.steps), strict=True):
        block, option = chain.blocks[run.block], run.option
        nodes = [chain.graph.nodes[k] for k in block.span]
        rerun = nodes if depth or (option.work and nodes[0].is_loop) else option.rerun
        keeps = f"nothing at first, then {option.keeps}" if depth else option.keeps
        saved = tuple(dict.fromkeys(f"{x.eqn.primitive.name} at {x.line}" for x in option.saved))
        work = 1 + (reruns + option.work) / max(block.work, 1)
        parts.append(PartReport(_lines(nodes), keeps, saved, _lines(rerun), work))
    return tuple(parts)


def _function_report(
    name: str, budget: int | None, jaxpr: Jaxpr, wrt: Sequence[bool]
) -> RematReport:
    planner = FunctionPlanner(jaxpr, wrt)
    if not planner.graph.nodes:
        raise ValueError(f"{name} computes nothing, so there is no plan to report on.")
    chain, plain = planner.chain, planner.chain.plain
    # Every budget from this one up is accepted, so no row may offer less.
    least = planner.fit(1)[1].memory
    planner, (plan, memory) = planner.fit(budget or 2**62)

    def row(plan: ChainPlan, memory: int, name: str, policy: ScanCheckpointPolicy) -> PlanReport:
        runs = list(walk(plan.steps))
        count = sum(bool(depth or run.option.work) for run, depth in runs)
        keeps = f"less in {count} of {len(runs)} parts" if count else "everything"
        return PlanReport(name, policy, memory, max(memory, least), 0, plan.work, (), keeps)

    def budgeted(plan: ChainPlan, memory: int, budget: int) -> PlanReport:
        label = f"memory_budget={format_bytes(budget).replace(' ', '')}"
        return row(plan, memory, label, ScanCheckpointPolicy(memory_budget=max(budget, 1)))

    nothing = loops.as_policy(False)
    chosen = budgeted(plan, memory, budget) if budget else row(plan, memory, "False", nothing)
    others = [*(chain.within(x * plain.memory) for x in _FRACTIONS), *chain.smallest]
    rows = [chosen, *([row(plain, plain.memory, "False", nothing)] if plan.steps else [])]
    for x in sorted((x for x in others if x and x.steps), key=lambda x: (x.work, x.memory)):
        if x != plan and not any(row.work <= x.work and row.memory <= x.memory for row in rows):
            rows.append(budgeted(x, x.memory, max(x.memory, least)))
    plans = tuple(sorted(rows, key=lambda plan: (plan.work, -plan.memory)))
    return RematReport(name.strip("`"), 1, 0, plans, chosen, _parts(planner.chain, plan))


def remat_report(scanned_fn: Callable, /, *args: PyTree, **kwargs: PyTree) -> RematReport:
    """The memory and the recomputation of each plan for a gradient. It runs nothing.

    Call it as you would the function. A `jax.ShapeDtypeStruct` may stand for an array. If the
    function runs one loop of jaxext's, the report is on that loop's policies. If it calls one
    `jx.checkpoint`, it is on that. Otherwise it is on what `jx.checkpoint` could do for the whole
    function. The figures are for a gradient with respect to every floating-point input.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced = {
        i: x for i, x in enumerate(leaves) if is_array(x) or isinstance(x, jax.ShapeDtypeStruct)
    }
    # Python floats stay as they are, unless there is nothing else to differentiate.
    traced = traced or {i: x for i, x in enumerate(leaves) if isinstance(x, float)}
    whole: list[tuple[Budget | None, Jaxpr, Sequence[Array]]] = []

    def run(values: dict[int, Array]) -> None:
        args, kwargs = tree.unflatten([values.get(i, leaf) for i, leaf in enumerate(leaves)])
        found = TracedCall.of_call(scanned_fn, args, kwargs)
        whole.append((None, found.jaxpr, found.arrays))

    with loops.observe(seen := []):
        jax.eval_shape(run, traced)
    if len(seen) == 1 and isinstance(seen[0], loops.Loop):
        return loops.loop_report(loops.carrying_refs(seen[0]))
    budget, jaxpr, arrays = seen[0] if len(seen) == 1 else whole[0]
    jaxpr = loops.with_reverse_mode(without_refs(jaxpr).jaxpr)
    wrt = [is_inexact(aval) for aval in jaxpr.in_avals]
    traced_only = [a and isinstance(x, core.Tracer) for a, x in zip(wrt, arrays, strict=True)]
    name, nbytes = (
        (budget.name, budget.nbytes) if budget else (f"`{function_name(scanned_fn)}`", None)
    )
    return _function_report(name, nbytes, jaxpr, traced_only if any(traced_only) else wrt)
