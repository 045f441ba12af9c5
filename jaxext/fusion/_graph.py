"""A jaxpr as one flat list of equations, and which of them depend on which."""

import collections
from collections.abc import Collection, Iterator, Sequence

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._jaxprs import calls
from jaxext._jaxprs.flat import flatten, needed, variables
from jaxext._jaxprs.masks import pick
from jaxext.fusion._checks import is_check
from jaxext.loops.interface import Guarded

#: Fused code. Its rules are in `_primitive`.
fused_p = core.Primitive("fused")
fused_p.multiple_results = True

#: Each user gets its own copy of these, as each may want another part of it.
FORMULAS = ("broadcast_in_dim", "iota")
_CALLS = calls.PLAIN_CALLS | calls.CUSTOM_CALLS


def callee(eqn: Eqn) -> Jaxpr | None:
    """The jaxpr that an equation just calls, once no transformation is left to come."""
    if eqn.primitive is fused_p:
        return eqn.params["jaxpr"] if eqn.params["backend"] in (None, "cpu") else None
    if isinstance(eqn.params.get("routine"), Guarded):
        return eqn.params["jaxpr"]
    inner = calls.callee(eqn, _CALLS)
    return inner if inner and _compat.is_plain_call(eqn) else None


def _inlined(eqn: Eqn) -> Jaxpr | None:
    # A check stays in one piece, where it shows what its look across the batch is for.
    inner = callee(eqn)
    return None if inner is None or is_check(inner) else inner


def _with_own_formulas(eqns: Sequence[Eqn]) -> list[Eqn]:
    """The equations, each after its own copies of the `FORMULAS` that it takes."""
    formulas: dict[core.Var, Eqn] = {}
    found: list[Eqn] = []

    def own(x: core.Atom) -> core.Atom:
        if not isinstance(x, core.Var) or x not in formulas:
            return x
        formula, copy = formulas[x], core.Var(x.aval)
        found.append(formula.replace(invars=list(map(own, formula.invars)), outvars=[copy]))
        return copy

    for eqn in eqns:
        operands = list(map(own, eqn.invars))
        found.append(eqn if operands == eqn.invars else eqn.replace(invars=operands))
        if eqn.primitive.name in FORMULAS:
            formulas[eqn.outvars[0]] = eqn
    return found


def members(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


class Graph:
    """Equations are known by their positions, and a set of them is an integer with a bit for each.

    Attributes:
        makers: The equation that gives each variable.
        users: The equations that take each variable.
        before: For each equation, all that must come earlier.
        after: All that must come later.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.inputs, self.constants, eqns, _, self.outputs = flatten(jaxpr, _inlined)
        self.eqns = _with_own_formulas(eqns)
        self.index()

    def index(self) -> None:
        """Work out the dependencies, with no set merged."""
        self.eqns = pick(self.eqns, needed(self.eqns, self.outputs))
        self.makers = {var: k for k, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self.users: dict[core.Var, list[int]] = collections.defaultdict(list)
        self.parents: list[set[int]] = []
        effect: list[int] = []
        for k, eqn in enumerate(self.eqns):
            self.parents.append({self.makers[x] for x in variables(eqn.invars) if x in self.makers})
            for x in variables(eqn.invars):
                self.users[x].append(k)
            if eqn.effects:
                self.parents[k].update(effect)
                effect = [k]
        self.before, self.after = [0] * len(self.eqns), [0] * len(self.eqns)
        for k, parents in enumerate(self.parents):
            for parent in parents:
                self.before[k] |= self.before[parent] | 1 << parent
        for k in reversed(range(len(self.eqns))):
            for parent in self.parents[k]:
                self.after[parent] |= self.after[k] | 1 << k

    def recompute(self, group: int, values: Collection[core.Var]) -> None:
        """Let the equations outside a set take some of its values from a copy of the set."""
        eqns: list[Eqn] = []
        copies: dict[core.Var, core.Var] = {}
        for k, eqn in enumerate(self.eqns):
            copied = copies if group >> k & 1 else values
            operands = [
                copies[x] if isinstance(x, core.Var) and x in copied else x for x in eqn.invars
            ]
            if group >> k & 1:
                eqns.append(eqn)
                copies.update((x, core.Var(x.aval)) for x in eqn.outvars)
                eqn = eqn.replace(outvars=[copies[x] for x in eqn.outvars])
            eqns.append(eqn.replace(invars=operands))
        self.eqns = eqns
        self.index()

    def around(self, group: int) -> tuple[int, int]:
        """All that must come before some member of a set, and all that must come after one."""
        before = after = 0
        for k in members(group):
            before, after = before | self.before[k], after | self.after[k]
        return before, after

    def merge(self, group: int) -> None:
        """From now on a set runs as one step."""
        before, after = self.around(group)
        for k in members(after | group):
            self.before[k] |= before | group
        for k in members(before | group):
            self.after[k] |= after | group

    def order(self, groups: Sequence[int]) -> list[int]:
        """Sets that cover the equations, in an order that can run. The others stand alone."""
        group_of = {k: group for group in groups for k in members(group)}
        done, steps = 0, []
        for first in range(len(self.eqns)):
            stack = [group_of.get(first, 1 << first)]
            while stack:
                parents = (p for k in members(stack[-1]) for p in self.parents[k])
                if waiting := [p for p in parents if not (done | stack[-1]) >> p & 1]:
                    stack += [group_of.get(p, 1 << p) for p in sorted(waiting, reverse=True)]
                elif not done & (step := stack.pop()):
                    done |= step
                    steps.append(step)
        return steps
