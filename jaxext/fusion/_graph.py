"""A jaxpr as one flat list of equations, and which of them depend on which."""

import collections
from collections.abc import Collection, Iterable, Iterator, Sequence

from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, core
from jaxext.fusion._checks import is_check
from jaxext.loops._jaxprs import Jaxpr
from jaxext.loops._masking import Guarded

#: Fused code. Its rules are in `_primitive`.
fused_p = core.Primitive("fused")
fused_p.multiple_results = True

#: Each user gets its own copy of these, as each may want another part of it.
FORMULAS = ("broadcast_in_dim", "iota")
_CALLS = ("closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "jit")


def callee(eqn: Eqn) -> Jaxpr | None:
    """The jaxpr that an equation just calls, once no transformation is left to come."""
    if eqn.primitive is fused_p:
        return eqn.params["jaxpr"] if eqn.params["backend"] in (None, "cpu") else None
    if isinstance(eqn.params.get("routine"), Guarded):
        return eqn.params["jaxpr"]
    if eqn.primitive.name in _CALLS and _compat.is_plain_call(eqn):
        return eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    return None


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
        self.constants: dict[core.Var, Array] = {}
        self.eqns: list[Eqn] = []
        self._formulas: dict[core.Var, Eqn] = {}
        self.inputs = [core.Var(var.aval) for var in _compat.open_jaxpr(jaxpr)[0].invars]
        self.outputs = self._inline(jaxpr, self.inputs, None)
        self.index()

    def index(self) -> None:
        """Work out the dependencies, with no set merged."""
        self._drop_unused()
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

    def _inline(self, jaxpr: Jaxpr, args: Sequence[core.Atom], call: Eqn | None) -> list[core.Atom]:
        body, consts = _compat.open_jaxpr(jaxpr)
        env = dict(zip(body.invars, args, strict=True))
        for var, x in zip(body.constvars, consts, strict=True):
            env[var] = new = core.Var(var.aval)
            self.constants[new] = x
        read = lambda atom: atom if isinstance(atom, core.Literal) else env[atom]
        for eqn in body.eqns:
            # JAX traces its own functions once, so their lines are those of the first caller.
            eqn = eqn.replace(source_info=call.source_info) if call else eqn
            operands = list(map(read, eqn.invars))
            # A check stays in one piece, where it shows what its look across the batch is for.
            if (inner := callee(eqn)) and not is_check(inner):
                is_shared = call or _compat.is_library_call(eqn)
                results = self._inline(inner, operands, eqn if is_shared else None)
            else:
                results = self._add(eqn, operands)
            env.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, body.outvars))

    def _add(self, eqn: Eqn, operands: Sequence[core.Atom]) -> list[core.Var]:
        own = []
        for x in operands:
            formula = self._formulas.get(x) if isinstance(x, core.Var) else None
            own.append(self._add(formula, formula.invars)[0] if formula else x)
        results = [core.Var(var.aval) for var in eqn.outvars]
        self.eqns.append(eqn.replace(invars=own, outvars=results))
        if eqn.primitive.name in FORMULAS:
            self._formulas[results[0]] = self.eqns[-1]
        return results

    def _drop_unused(self) -> None:
        needed, kept = set(variables(self.outputs)), []
        for eqn in reversed(self.eqns):
            if eqn.effects or not needed.isdisjoint(eqn.outvars):
                needed.update(variables(eqn.invars))
                kept.append(eqn)
        self.eqns = kept[::-1]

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


def variables(atoms: Iterable[core.Atom]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]
