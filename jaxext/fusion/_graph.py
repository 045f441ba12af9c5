"""A jaxpr as one flat list of equations, and which of them depend on which."""

import collections
import heapq
from collections.abc import Callable, Collection, Container, Sequence, Set

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler.costs.fusions import fusions_of
from jaxext._jaxprs import calls
from jaxext._jaxprs.costs import CHEAP
from jaxext._jaxprs.flat import Flat, flatten, needed, variables
from jaxext._jaxprs.masks import pick
from jaxext.fusion._checks import is_check
from jaxext.loops.interface import Guarded

#: Fused code. Its rules are in `_primitive`.
fused_p = core.Primitive("fused")
fused_p.multiple_results = True

_SCOPES = {**calls.LOOP_BODIES, "cond": "branches", "remat2": "jaxpr"}
_CALLS = calls.PLAIN_CALLS | calls.CUSTOM_CALLS
#: The edges that any search may follow, and how often all together may cross the graph besides.
_ALLOWANCE, _RESERVE = 256, 16


def callee(eqn: Eqn) -> Jaxpr | None:
    """The jaxpr that an equation just calls, once no transformation is left to come."""
    if eqn.primitive is fused_p:
        return eqn.params["jaxpr"] if eqn.params["backend"] in (None, "cpu") else None
    if isinstance(eqn.params.get("routine"), Guarded):
        return eqn.params["jaxpr"]
    inner = calls.callee(eqn, _CALLS)
    return inner if inner and _compat.is_plain_call(eqn) else None


@_compat.weakref_lru_cache
def has_fused(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive is fused_p for eqn in _compat.equations(jaxpr))


def is_formula(eqn: Eqn) -> bool:
    """Whether each user gets its own copy, as it may want another part of it or need its value."""
    if eqn.primitive.name == "convert_element_type":
        return isinstance(eqn.invars[0], core.Literal) and not _compat.shape_of(eqn.invars[0])
    return eqn.primitive.name in ("broadcast_in_dim", "iota")


def _with_own_formulas(eqns: Sequence[Eqn]) -> list[Eqn]:
    """The equations, each after its own copies of the formulas that it takes."""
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
        if is_formula(eqn):
            formulas[eqn.outvars[0]] = eqn
    return found


def plain_callee(
    eqn: Eqn, opens: Callable[[Eqn, Jaxpr], bool] = lambda eqn, inner: True
) -> Jaxpr | None:
    """A check stays in one piece, where it shows what its look across the batch is for."""
    inner = callee(eqn)
    return inner if inner and opens(eqn, inner) and not is_check(inner) else None


def _flattened(jaxpr: Jaxpr, opens: Callable[[Eqn, Jaxpr], bool]) -> Flat:
    return flatten(jaxpr, lambda eqn: plain_callee(eqn, opens))


def laid_open(jaxpr: Jaxpr, holds: Callable[[Jaxpr], bool]) -> Flat:
    """The equations that are needed, with each call inlined whose jaxpr `holds` what is sought."""
    flat = _flattened(jaxpr, lambda eqn, inner: holds(inner))
    return flat._replace(eqns=pick(flat.eqns, needed(flat.eqns, flat.outputs)))


def with_scopes(eqn: Eqn, rewrite: Callable[[Jaxpr], Jaxpr | None]) -> Eqn:
    """A loop, a branch or a checkpoint with each body that `rewrite` changes. Others stay."""
    if not (key := _SCOPES.get(eqn.primitive.name)):
        return eqn
    given = eqn.params[key]
    old = given if isinstance(given, tuple) else (given,)
    new = tuple(rewrite(x) or x for x in old)
    if all(x is y for x, y in zip(old, new, strict=True)):
        return eqn
    return eqn.replace(params=eqn.params | {key: new if old is given else new[0]})


def inlined(jaxpr: Jaxpr, stays_whole: Callable[[Jaxpr], bool]) -> Flat:
    flat = _flattened(jaxpr, lambda eqn, x: eqn.primitive.name != "jit" or not stays_whole(x))
    return flat._replace(eqns=_with_own_formulas(flat.eqns))


class Graph:
    """Equations are known by their positions. Those of a merged group are one node, the first.

    Attributes:
        fusions: Those that XLA would make of the equations.
        operands: The variables that each equation takes.
        makers: The equation that gives each variable.
        users: The equations that take each variable.
        nodes: The node of each equation.
        parents: For each node, the equations that it needs directly.
        children: Those that need it.
        foldable: The equations that give a scalar from literals alone.
        ranks: A number for each node, which never falls from a parent to a child.
        reserve: The edges that searches may still follow beyond their own allowances.
        originals: For each variable that `recompute` made, the one that the program has.
    """

    def __init__(self, flat: Flat) -> None:
        self.inputs, self.constants, self.outputs = flat.inputs, flat.constants, flat.outputs
        self.results = set(variables(self.outputs))
        self.originals: dict[core.Var, core.Var] = {}
        self._copied: set[frozenset[core.Var]] = set()
        self._index(flat.eqns)

    def _index(self, eqns: Sequence[Eqn]) -> None:
        self.eqns = pick(eqns, needed(eqns, self.outputs))
        self.fusions = fusions_of(self.eqns, self.results)
        self.operands = [variables(eqn.invars) for eqn in self.eqns]
        self.makers = {var: k for k, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self.users: dict[core.Var, list[int]] = collections.defaultdict(list)
        self.parents: list[set[int]] = []
        self.children: list[list[int]] = [[] for _ in self.eqns]
        self.foldable: set[int] = set()
        last_effect: list[int] = []
        for k, eqn in enumerate(self.eqns):
            self.parents.append({self.makers[x] for x in self.operands[k] if x in self.makers})
            for x in self.operands[k]:
                self.users[x].append(k)
            if all(self.makers.get(x) in self.foldable for x in self.operands[k]):
                if eqn.primitive.name in CHEAP and not _compat.shape_of(eqn.outvars[0]):
                    self.foldable.add(k)
            if eqn.effects:
                self.parents[k].update(last_effect)
                last_effect = [k]
            for parent in self.parents[k]:
                self.children[parent].append(k)
        self.nodes, self.ranks = list(range(len(self.eqns))), list(range(len(self.eqns)))
        self.reserve = _RESERVE * (sum(map(len, self.parents)) + _ALLOWANCE)

    def recompute(self, group: Collection[int], copied: Set[int], values: Set[core.Var]) -> None:
        """Let the equations outside a group take some of its values from a copy of part of it.

        The equations get new positions, and no group stays merged.
        """
        self._copied.add(self._origins(group))
        eqns: list[Eqn] = []
        copies: dict[core.Var, core.Var] = {}

        def taking(eqn: Eqn, new: Container[core.Var]) -> Eqn:
            operands = [
                copies[x] if isinstance(x, core.Var) and x in new else x for x in eqn.invars
            ]
            return eqn.replace(invars=operands)

        for k, eqn in enumerate(self.eqns):
            if k in copied:
                copies.update((x, core.Var(x.aval)) for x in eqn.outvars)
                eqns += [eqn, taking(eqn, copies).replace(outvars=[copies[x] for x in eqn.outvars])]
            else:
                stays = k in group or values.isdisjoint(self.operands[k])
                eqns.append(eqn if stays else taking(eqn, values))
        self.originals.update([(copy, self.originals.get(x, x)) for x, copy in copies.items()])
        self._index(eqns)

    def _origins(self, group: Collection[int]) -> frozenset[core.Var]:
        return frozenset(self.originals.get(x, x) for k in group for x in self.eqns[k].outvars)

    def was_copied(self, group: Collection[int]) -> bool:
        """Whether it, or another copy of its equations, was the group of a `recompute`."""
        return self._origins(group) in self._copied

    def is_copy(self, k: int) -> bool:
        return any(x in self.originals for x in self.eqns[k].outvars)

    def distinct(self, group: Collection[int]) -> list[int]:
        """A group in order, without the equations that repeat an earlier one of it."""
        first: dict[core.Var | int, int] = {}
        for k in sorted(group):
            results = (self.originals.get(x, x) for x in self.eqns[k].outvars)
            first.setdefault(next(results, k), k)
        return list(first.values())

    def merge(self, group: Collection[int]) -> None:
        """Make one node of some equations. No path may leave them and come back."""
        node = min(group)
        for k in group:
            self.nodes[k] = node
        parents = {j for k in group for j in self.parents[k] if j not in group}
        children = {j for k in group for j in self.children[k] if j not in group}
        self.parents[node], self.children[node] = parents, sorted(children)
        self.ranks[node] = rank = max((self.ranks[self.nodes[j]] for j in parents), default=0)
        # What follows one member now follows the parents of all the others too.
        pending = list(children)
        while pending:
            if self.ranks[later := self.nodes[pending.pop()]] < rank:
                self.ranks[later] = rank
                pending += self.children[later]

    def order(self) -> list[int]:
        """The nodes in an order that can run, and otherwise in that of the equations."""
        done: dict[int, None] = {}
        stack = self.nodes[::-1]
        while stack:
            if (node := stack.pop()) not in done:
                parents = (self.nodes[j] for j in sorted(self.parents[node], reverse=True))
                if waiting := [j for j in parents if j not in done]:
                    stack += [node, *waiting]
                else:
                    done[node] = None
        return list(done)


class Reach:
    """A growing set of equations, with all that must come after one of them, or all before.

    The search goes in the order of the ranks, and only as far as each question needs. Hundreds of
    searches could still each cross the whole graph, so they have a budget. One that has spent it
    answers yes, so a wrong yes must only cost speed: a smaller region, or a value made twice.
    """

    def __init__(self, graph: Graph, forwards: bool) -> None:
        self._graph, self._sign = graph, 1 if forwards else -1
        self._edges = graph.children if forwards else graph.parents
        self._found: set[int] = set()
        self._frontier: list[tuple[int, int]] = []
        self._allowance = _ALLOWANCE

    def add(self, k: int) -> None:
        self._allowance += len(self._edges[k]) + 1
        self._enter(k)

    def _enter(self, k: int) -> None:
        if (node := self._graph.nodes[k]) not in self._found:
            self._found.add(node)
            heapq.heappush(self._frontier, (self._sign * self._graph.ranks[node], node))

    def __contains__(self, k: int) -> bool:
        graph, frontier, node = self._graph, self._frontier, self._graph.nodes[k]
        rank = self._sign * graph.ranks[node]
        while node not in self._found and frontier and frontier[0][0] <= rank:
            edges = self._edges[frontier[0][1]]
            if (lacking := len(edges) - self._allowance) > graph.reserve:
                return True
            graph.reserve -= max(lacking, 0)
            self._allowance = max(-lacking, 0)
            heapq.heappop(frontier)
            for j in edges:
                self._enter(j)
        return node in self._found
