"""`remat_report`: what each plan would cost for one loop."""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Iterator

import jax
from jax import ad_checkpoint
from jaxtyping import Array, PyTree

from jaxext._compat import equations, marked_name, name_p
from jaxext.axes._trees import is_array
from jaxext.loops._budget import Estimate, Planner, format_bytes
from jaxext.loops._cost import size_in_bytes
from jaxext.loops._jaxprs import is_inexact
from jaxext.loops._loop import Loop
from jaxext.loops._plan import fixed_plan
from jaxext.loops._policy import ScanCheckpointPolicy, as_policy
from jaxext.loops._step import EVERYTHING, NOTHING

_observed: contextvars.ContextVar[list[Loop] | None] = contextvars.ContextVar("loops", default=None)
#: Part of the key of JAX's caches. A new value makes it trace again what it has already seen.
_visit, _visits = jax.make_user_context(None), itertools.count()


def is_observed() -> bool:
    return _observed.get() is not None


@contextlib.contextmanager
def observe() -> Iterator[Callable[[Loop], None]]:
    """Yield a function that hands a loop to `remat_report`, if that is waiting for one.

    Loops that are traced inside the context are part of that loop's step, and are not reported.
    """
    loops = _observed.get()
    token = _observed.set(None)
    try:
        yield [].append if loops is None else loops.append
    finally:
        _observed.reset(token)


@dataclasses.dataclass(frozen=True)
class PlanReport:
    """One row of a `RematReport`.

    Attributes:
        name: The `remat` argument, or the fields of the policy.
        policy: The policy that gives this plan.
        memory: The predicted bytes of temporary device memory for the gradient.
        budget: The smallest `memory_budget` that admits this plan: `memory` and some headroom.
        host_memory: The bytes kept in host memory.
        work: Runs of the step divided by the length: 1 means no recomputation.
        saved: The marked values that are kept.
        keeps: The plan, in words.
    """

    name: str
    policy: ScanCheckpointPolicy
    memory: int
    budget: int
    host_memory: int
    work: float
    saved: tuple[str, ...]
    keeps: str


@dataclasses.dataclass(frozen=True, repr=False)
class RematReport:
    """The plans for one loop. It prints as a table, and `report[name]` is one row.

    Attributes:
        axis: The name of the loop's axis.
        length: The number of steps.
        carry_bytes: The size of one carry.
        plans: The rows, from the most memory to the least.
        chosen: The row for the loop's own policy.
    """

    axis: str
    length: int
    carry_bytes: int
    plans: tuple[PlanReport, ...]
    chosen: PlanReport

    def __getitem__(self, name: str) -> PlanReport:
        for plan in self.plans:
            if plan.name == name:
                return plan
        raise KeyError(f"No plan is named {name!r}. There are {[p.name for p in self.plans]}.")

    def __repr__(self) -> str:
        rows = [["", "remat", "memory", "host", "work", "saved names", "keeps"]]
        for plan in self.plans:
            rows.append(
                [
                    "*" if plan is self.chosen else "",
                    plan.name,
                    format_bytes(plan.memory),
                    format_bytes(plan.host_memory) if plan.host_memory else "-",
                    f"{plan.work:.2f}",
                    ", ".join(plan.saved) or "-",
                    plan.keeps,
                ]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                f"{cell:{side}{width}}"
                for cell, side, width in zip(row, "<<>>><<", widths, strict=True)
            )
            for row in rows
        ]
        title = f"{self.length} steps over {self.axis!r}, carry {format_bytes(self.carry_bytes)}"
        note = "* chosen. Work is runs of the step divided by the number of steps."
        budget = self.chosen.policy.memory_budget
        if isinstance(budget, int) and self.chosen.budget > budget:
            note += f"\nNothing fits. The smallest budget is {self.chosen.budget} bytes."
        return "\n".join([title, *(line.rstrip() for line in lines), note])


_PRESETS = (False, True, "offload", "nested", "full")


def _name(policy: ScanCheckpointPolicy) -> str:
    for preset in _PRESETS:
        if policy == as_policy(preset):
            return str(preset)
    if callable(policy.save_block_internals):
        return getattr(policy.save_block_internals, "__name__", "policy")
    return repr(policy).removeprefix("ScanCheckpointPolicy(").removesuffix(")") or "default"


def _row(planner: Planner, estimate: Estimate, policy: ScanCheckpointPolicy) -> PlanReport:
    plan = estimate.plan
    saved = {
        name
        for eqn in equations(planner.loop.step)
        if (name := marked_name(eqn)) is not None
        and plan.saves(name_p, eqn.invars[0].aval, name=name)
        not in (False, ad_checkpoint.Recompute)
    }
    each = {EVERYTHING: "everything", NOTHING: "the carry"}.get(
        plan.saves, "the carry and internals"
    )
    checkpoints = f"{plan.slots} checkpoint" + "s" * (plan.slots != 1)
    if plan.blocks == 1:
        keeps = f"{each} of every step"
    elif plan.block == 1 and (plan.throughout or plan.saves is NOTHING):
        keeps = checkpoints + ", the internals of every step" * plan.throughout
    else:
        keeps = f"{checkpoints}, {each} of {plan.block} step" + "s" * (plan.block != 1)
    costs = estimate.memory, estimate.budget, estimate.host_memory, estimate.work
    return PlanReport(_name(policy), policy, *costs, tuple(sorted(saved)), keeps)


def _find_loop(function: Callable, args: PyTree, kwargs: PyTree) -> Loop:
    leaves, treedef = jax.tree.flatten((args, kwargs))
    traced = {
        i: x for i, x in enumerate(leaves) if is_array(x) or isinstance(x, jax.ShapeDtypeStruct)
    }

    def run(values: dict[int, Array]) -> None:
        args, kwargs = treedef.unflatten([values.get(i, leaf) for i, leaf in enumerate(leaves)])
        function(*args, **kwargs)

    loops: list[Loop] = []
    token = _observed.set(loops)
    try:
        with _visit(next(_visits)):
            jax.eval_shape(run, traced)
    finally:
        _observed.reset(token)
    if len(loops) != 1:
        raise ValueError(
            f"`scanned_fn` must run exactly one loop, but it ran {len(loops)}. Pass what jx.scan, "
            "jx.fold or jx.map returns, or the fold of a Stacked."
        )
    return loops[0]


def remat_report(scanned_fn: Callable, /, *args: PyTree, **kwargs: PyTree) -> RematReport:
    """Predict the memory and the recomputation of each plan for one loop, without running it.

    Call it as you would the loop: `remat_report(jx.fold(f, axis), init, *args, **kwargs)`. Any
    function that runs one loop will do, and a `jax.ShapeDtypeStruct` may stand for an array. The
    figures are for a gradient with respect to every floating-point input, closed over or passed.
    """
    loop = _find_loop(scanned_fn, args, kwargs)
    if loop.length == 0:
        raise ValueError(f"The axis {loop.name!r} has size 0, so there is no plan to report on.")
    wrt = [is_inexact(aval) for aval in loop.step.in_avals]
    shared = Planner(loop, wrt)

    def row(policy: ScanCheckpointPolicy) -> PlanReport:
        planner = shared.with_policy(policy)
        if isinstance(policy.memory_budget, int):
            return _row(planner, planner.best(policy.memory_budget), policy)
        return _row(planner, planner.estimate(fixed_plan(policy, loop.length)), policy)

    policies = [as_policy(preset) for preset in _PRESETS]
    policies += [
        ScanCheckpointPolicy(save_block_internals=names) for names in shared.name_choices()
    ]
    policies += [ScanCheckpointPolicy(checkpoints=k) for k in (4, 16, 64, 256) if k < loop.length]
    rows = {policy: row(policy) for policy in dict.fromkeys([*policies, loop.policy])}
    return RematReport(
        loop.name,
        loop.length,
        sum(map(size_in_bytes, loop.inputs(loop.step.in_avals)[1])),
        tuple(sorted(rows.values(), key=lambda plan: -plan.memory)),
        rows[loop.policy],
    )
