"""Hold a plan to its budget, by asking the compiler.

An estimate proposes plans. XLA compiles the gradient under each, and its count of the temporaries
decides. The ratio of the two then corrects the next proposal.
"""

import enum
import math
import numbers
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxext._jaxprs.costs import device_bytes
from jaxext._jaxprs.masks import Mask, compact, pick, spread
from jaxext._jaxprs.probe import ALONE, Setting, temporaries
from jaxext._jaxprs.routine import Cotangents
from jaxext._jaxprs.tracing import Aval, is_inexact

#: A plan that takes this fraction of the budget is good enough, as is the best of this many.
_FULL, _PROBES = 0.88, 4
_HASTILY_FULL = 0.5
#: Once a plan fits, a second is compiled only if it has at most this part of its work. Each later
#: one must save more: a third 15%, and a fourth 31%.
_LESS_WORK = 0.96
#: If the plan with the least estimate takes so many budgets, no other is tried.
_HOPELESS = 1.25
_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


class Passes(Protocol):
    """Reverse mode for a fixed choice of arguments."""

    def advance(self, args: Sequence[Array]) -> list[Array]:
        """The outputs as `forward` computes them, with nothing saved."""
        ...

    def forward(self, args: Sequence[Array]) -> tuple[list[Array], PyTree]:
        """The outputs, and what is saved."""
        ...

    def backward(self, args: Sequence[Array], saved: PyTree, cotangents: Cotangents) -> Cotangents:
        """The cotangents of the arguments, from those of the outputs."""
        ...


class Seed(enum.Enum):
    """Where the cotangent of an output comes from, in a program that is measured."""

    NONE = enum.auto()
    LOSS = enum.auto()  # A loss within the program, so both take temporary memory.
    ARGUMENT = enum.auto()  # The output is a result, and neither is counted.


def loop_seeds(carries: int, outputs: int) -> list[Seed]:
    """A loop's last carries feed a loss, and its stacked outputs are results."""
    return [Seed.LOSS if k < carries else Seed.ARGUMENT for k in range(outputs)]


def measure(
    passes: Passes,
    wrt: Mask,
    avals: Sequence[Aval],
    outputs: Sequence[Aval],
    seeds: Sequence[Seed],
    with_value: bool = True,
    setting: Setting = ALONE,
) -> int | None:
    """The temporary bytes of a compiled gradient, or None if it cannot be compiled by itself."""
    seeds = [
        seed if is_inexact(aval) else Seed.NONE for seed, aval in zip(seeds, outputs, strict=True)
    ]
    given, is_loss = [x is Seed.ARGUMENT for x in seeds], [x is Seed.LOSS for x in seeds]

    def gradient(*operands: Array) -> list[Array]:
        args, cotangents = operands[: len(avals)], operands[len(avals) :]
        found, saved = passes.forward(args)
        losses = pick(found, is_loss)
        own = spread([2 * x if jnp.ndim(x) else jnp.ones_like(x) for x in losses], is_loss)
        values = spread([jnp.sum(x * x) if jnp.ndim(x) else x for x in losses], is_loss, found)
        results = passes.backward(args, saved, spread(cotangents, given, own))
        # XLA works in the buffers of results, so there must be none that the real one lacks.
        return [*(values if with_value else []), *compact(pick(results, wrt))]

    cotangents = [aval.to_ct_aval() for aval in pick(outputs, given)]
    return temporaries(gradient, [*avals, *cotangents], setting)


def margin(carry: Sequence[Aval]) -> int:
    """What is left spare: the program around may add scalars, and a copy of a loop's carry."""
    return 1024 + device_bytes(carry)


class Candidate(Hashable, Protocol):
    @property
    def memory(self) -> int:
        """The estimate, in bytes."""
        ...

    @property
    def work(self) -> float:
        """1 means that nothing is recomputed."""
        ...


_C = TypeVar("_C", bound=Candidate)


class Fit(NamedTuple, Generic[_C]):
    """If `memory` is above the budget, nothing fits, and this is the smallest plan."""

    plan: _C
    memory: int


def least_of(plans: Sequence[_C]) -> _C:
    """The last of those with the least estimate."""
    return min(reversed(plans), key=lambda plan: plan.memory)


def fit(
    budget: int,
    propose: Callable[[int], _C | None],
    smallest: Callable[[], Sequence[_C]],
    memory_of: Callable[[_C], int],
    plain: _C | None = None,
    is_hasty: bool = False,
    devices: int = 1,
    spare: float = 0,
) -> Fit[_C]:
    """`propose` gives the least work within some estimated bytes. `plain` is tried first.

    `smallest` must not depend on the budget, so that what is reported as enough is enough. With
    `is_hasty`, a plan that leaves a good part of the budget unused is not improved on, and a
    refusal rests on one plan. The estimates may be of arrays that so many `devices` divide. Where
    compiling is slow, the first proposal leaves a part of the budget `spare`, and no plan is tried
    for a small saving of work.
    """
    found: dict[_C, int] = {}

    def fits(plan: _C) -> bool:
        if plan not in found:
            found[plan] = memory_of(plan)
        return found[plan] <= budget

    if plain and fits(plain):
        return Fit(plain, found[plain])
    low, high = 0.0, plain.memory if plain else math.inf
    allowance = min(float(budget * devices), 0.9 * high)
    if spare and (bold := propose(int(allowance))):
        # A plan that fails costs most if the function is long, or has been compiled once already.
        for part in (2 * spare, spare) if is_hasty or found else (spare,):
            careful = propose(int(allowance * (1 - part)))
            if careful and bold.work > _LESS_WORK * careful.work:
                allowance *= 1 - part
                break
    full = _HASTILY_FULL if is_hasty else _FULL
    for _ in range(4 * _PROBES):
        plan = proposed = propose(int(allowance))
        if not plan:
            least = least_of(options := smallest())
            if not fits(least) and (is_hasty or found[least] > _HOPELESS * budget) and not low:
                return Fit(least, found[least])
            if is_hasty:  # Another is worth compiling if it should fit too, with less work.
                most = least.memory * max(budget / max(found[least], 1), 1)
                work = _LESS_WORK * least.work
                options = [least, *(x for x in options if x.memory <= most and x.work < work)]
            plan = min(options, key=lambda plan: plan.work)
        works = [x.work for x, memory in found.items() if memory <= budget]
        if spare and works and plan.work > max(_LESS_WORK ** len(found) ** 2 * min(works), 1):
            break
        has_room = fits(plan)
        aim = (0.95 if spare else 0.98) * plan.memory * budget / max(found[plan], 1)
        if has_room:
            low = max(low, allowance, plan.memory)
            is_done = plan.work <= 1 or found[plan] >= full * budget or low > 1.5 * aim
            allowance = aim if spare and aim > low else max(aim, 1.1 * low)
        else:
            is_done, high = not proposed, min(high, plan.memory, allowance)
            allowance = aim
        probes = _PROBES + bool(plain) + (0 if low else 2)
        if is_done or high < 1.03 * low or len(found) >= probes:
            break
        if not low < allowance < high:
            allowance = (low + high) / 2
    if not any(map(fits, list(found))) and not any(map(fits, smallest())):
        plan = min(smallest(), key=found.__getitem__)
    else:
        plan = min(filter(fits, found), key=lambda plan: (plan.work, found[plan]))
    return Fit(plan, found[plan])


def budget_in_bytes(budget: object) -> int:
    size = 0.0
    if isinstance(budget, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", budget.lower())
        if match and match[2] in _UNITS:
            size = float(match[1]) * _UNITS[match[2]]
    elif isinstance(budget, numbers.Real) and not isinstance(budget, bool):
        size = float(budget)
    if not 1 <= size < float("inf"):
        raise ValueError(
            "`memory_budget` must be a positive number of bytes, or a string such as '512MiB' "
            f"or '2GB', got {budget!r}."
        )
    return int(size)


def format_bytes(count: int) -> str:
    """A size, rounded up so that it is enough when it is typed back as a budget."""
    power = min(int(math.log2(max(count, 1))) // 10, 4)
    tenths = -(-10 * count // 1024**power)
    return f"{tenths / 10:.1f} {' KMGT'[power]}iB" if power else f"{count} B"


def nothing_fits(what: str, budget: int, smallest: Fit) -> ValueError:
    return ValueError(
        f"No plan for the gradient of {what} fits `memory_budget`, which is "
        f"{format_bytes(budget)}. The smallest budget that would is {smallest.memory} bytes "
        f"({format_bytes(smallest.memory)}), at {smallest.plan.work:.3g} times the forward work. "
        "jx.remat_report shows what more memory buys."
    )
