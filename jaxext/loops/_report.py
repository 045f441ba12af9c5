"""What `remat_report` returns, and what each plan would cost for one loop."""

import contextlib
import contextvars
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import jax
from jax import ad_checkpoint
from jaxtyping import PyTree

from jaxext._compat import equations, marked_name
from jaxext._jaxprs.fit import format_bytes
from jaxext._jaxprs.saving import EVERYTHING, NOTHING, verdict
from jaxext._jaxprs.tracing import is_inexact
from jaxext.loops._policy import ScanCheckpointPolicy, as_policy
from jaxext.loops._scans.loop import Loop
from jaxext.loops._scans.plan import Plan, fixed_plan
from jaxext.loops._scans.planner import Estimate, Planner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: The list of the loops and budgets that `remat_report` is waiting for, if it is.
_observed = contextvars.ContextVar[list[PyTree] | None]("loops", default=None)
#: Part of the key of JAX's caches. A new value makes it trace again what it has already seen.
_visit, _visits = jax.make_user_context(None), itertools.count()


def is_observed() -> bool:
    return _observed.get() is not None


def report(subject: PyTree) -> None:
    """Hand a loop or a budget to `remat_report`, if that is waiting."""
    if (seen := _observed.get()) is not None:
        seen.append(subject)


@contextlib.contextmanager
def observe(seen: list[PyTree] | None = None) -> Iterator[None]:
    """Add what is reported to `seen`. With None it is part of something larger, and is ignored."""
    token = _observed.set(seen)
    try:
        with contextlib.nullcontext() if seen is None else _visit(next(_visits)):
            yield
    finally:
        _observed.reset(token)


@dataclasses.dataclass(frozen=True)
class PartReport:
    """What the chosen plan does with one stretch of a function.

    Attributes:
        lines: The source lines of its operations.
        keeps: What it keeps for the backward pass, in words.
        saved: The operations whose results it keeps while it recomputes others, with their lines.
        recomputed: The lines of the operations that run again.
        work: Its operations in all, over those of one run.
    """

    lines: tuple[str, ...]
    keeps: str
    saved: tuple[str, ...]
    recomputed: tuple[str, ...]
    work: float

    def __str__(self) -> str:
        text = f"{_spans(self.lines)}: work {self.work:.2f}, keeps {self.keeps}"
        if self.saved:
            text += f"\n      saves {', '.join(map(_short, self.saved))}"
        return text + (f"\n      recomputes {_spans(self.recomputed)}" if self.recomputed else "")


def _short(text: str) -> str:
    return re.sub(r"(?<![^ ])(?:[A-Z]:)?[/\\].*[/\\]", "", text)


def _spans(lines: Sequence[str]) -> str:
    """Such as `model.py:3,7`."""
    files: dict[str, list[str]] = {}
    for file, _, number in (_short(line).rpartition(":") for line in lines):
        files.setdefault(file, []).append(number)
    for numbers in files.values():
        numbers.sort(key=lambda x: (len(x), x))
    return " ".join(f"{file}:{','.join(numbers)}".lstrip(":") for file, numbers in files.items())


@dataclasses.dataclass(frozen=True)
class PlanReport:
    """One row of a `RematReport`.

    Attributes:
        name: The `remat` argument, or the fields of the policy.
        policy: The policy that gives this plan.
        memory: The bytes of temporary device memory for the gradient. For the plan that a budget
            chose, that is XLA's count. For the others it is an estimate.
        budget: A `memory_budget` that should admit this plan.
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
    """The plans for a loop or a function. It prints as a table, and `report[name]` is one row.

    Attributes:
        axis: The name of the loop's axis, or of the function.
        length: The number of steps, which is 1 for a function.
        carry_bytes: The size of one carry.
        plans: The rows, from the most memory to the least.
        chosen: The row for its own policy or budget.
        parts: For a function, what that plan does from its start to its end.
    """

    axis: str
    length: int
    carry_bytes: int
    plans: tuple[PlanReport, ...]
    chosen: PlanReport
    parts: tuple[PartReport, ...] = ()

    def __getitem__(self, name: str) -> PlanReport:
        for plan in self.plans:
            if plan.name == name:
                return plan
        raise KeyError(f"No plan is named {name!r}. There are {[p.name for p in self.plans]}.")

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A Matplotlib figure of work against memory, which is also saved if there is a `path`."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("`plot` needs Matplotlib: `pip install matplotlib`.") from error
        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        plans = sorted((x.memory / 2**20, x.work) for x in self.plans if not x.host_memory)
        axes.plot(*zip(*plans, strict=True), "o-" if self.parts else "o", label="plans")
        axes.plot(self.chosen.memory / 2**20, self.chosen.work, "*", markersize=16, label="chosen")
        axes.set(xscale="log", xlabel="temporary memory (MiB)", ylabel="work (forward passes)")
        axes.set_title(self.axis, parse_math=False)
        axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        rows = [["", "remat", "memory", "host", "work", "saved names", "keeps"]]
        for plan in self.plans:
            mark, saved = "*" if plan is self.chosen else "", ", ".join(plan.saved) or "-"
            memory = format_bytes(plan.memory)
            host = format_bytes(plan.host_memory) if plan.host_memory else "-"
            rows.append([mark, plan.name, memory, host, f"{plan.work:.2f}", saved, plan.keeps])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "  ".join(f"{{:{side}{n}}}" for side, n in zip("<<>>><<", widths, strict=True))
        title = f"{self.length} steps over {self.axis!r}, carry {format_bytes(self.carry_bytes)}"
        note = "* chosen. Work is runs of the step divided by the number of steps."
        if self.parts:
            title = f"The gradient of {self.axis}"
            note = (
                "* chosen, and counted by XLA. The others are estimates. Work is in forward passes."
            )
            for text, group in itertools.groupby(map(str, self.parts)):
                note += f"\n{len(list(group)):3} × {text}"
        budget = self.chosen.policy.memory_budget
        if isinstance(budget, int) and self.chosen.budget > budget:
            note += f"\nNothing fits. The smallest budget is {self.chosen.budget} bytes."
        return "\n".join([title, *(layout.format(*row).rstrip() for row in rows), note])


_PRESETS = (False, True, "offload", "nested", "full")


def _name(policy: ScanCheckpointPolicy) -> str:
    for preset in _PRESETS:
        if policy == as_policy(preset):
            return str(preset)
    if callable(policy.save_block_internals):
        return getattr(policy.save_block_internals, "__name__", "policy")
    return repr(policy).removeprefix("ScanCheckpointPolicy(").removesuffix(")") or "default"


def describe(plan: Plan) -> str:
    words = {EVERYTHING: "everything", NOTHING: "the carry"}
    each = words.get(plan.saves, "the carry and internals")
    checkpoints = f"{plan.slots} checkpoint" + "s" * (plan.slots != 1)
    if plan.blocks == 1:
        return f"{each} of every step"
    if plan.block == 1 and (plan.throughout or plan.saves is NOTHING):
        return checkpoints + ", the internals of every step" * plan.throughout
    return f"{checkpoints}, {each} of {plan.block} step" + "s" * (plan.block != 1)


def _row(planner: Planner, estimate: Estimate, policy: ScanCheckpointPolicy) -> PlanReport:
    plan = estimate.plan
    saved = {
        name
        for eqn in equations(planner.loop.step)
        if (name := marked_name(eqn)) is not None
        and verdict(plan.saves, eqn) not in (False, ad_checkpoint.Recompute)
    }
    costs = estimate.memory, estimate.budget, estimate.host_memory, estimate.work
    return PlanReport(_name(policy), policy, *costs, tuple(sorted(saved)), describe(plan))


def loop_report(loop: Loop) -> RematReport:
    if loop.length == 0:
        raise ValueError(f"The axis {loop.name!r} has size 0, so there is no plan to report on.")
    wrt = [is_inexact(aval) for aval in loop.step.in_avals]
    shared = Planner(loop, wrt)
    least = shared.with_policy(ScanCheckpointPolicy(memory_budget=1)).measured(1).budget

    def row(policy: ScanCheckpointPolicy) -> PlanReport:
        planner = shared.with_policy(policy)
        if isinstance(policy.memory_budget, int):
            return _row(planner, planner.measured(policy.memory_budget), policy)
        found = planner.estimate(fixed_plan(policy, loop.length))
        if not found.host_memory:  # No budget that a row offers may be refused.
            found = dataclasses.replace(found, budget=max(found.budget, least))
        return _row(planner, found, policy)

    policies = [as_policy(preset) for preset in _PRESETS]
    policies += [ScanCheckpointPolicy(save_block_internals=x) for x in shared.name_choices()]
    policies += [ScanCheckpointPolicy(checkpoints=k) for k in (4, 16, 64, 256) if k < loop.length]
    rows = {policy: row(policy) for policy in dict.fromkeys([*policies, loop.policy])}
    plans = tuple(sorted(rows.values(), key=lambda plan: -plan.memory))
    return RematReport(loop.name, loop.length, loop.carry_bytes, plans, rows[loop.policy])
