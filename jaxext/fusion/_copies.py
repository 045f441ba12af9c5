"""Choose what a later region computes again, so that an earlier one need not store it."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from jaxext import _compat
from jaxext._compat import Eqn, core
from jaxext._compiler.costs import choices, rates
from jaxext._compiler.costs.steps import region_load
from jaxext._compiler.costs.xla import add_pass
from jaxext._compiler.ir.bounds import COMPARISONS
from jaxext._compiler.machine import Machine
from jaxext._jaxprs.costs import COSTLY
from jaxext._jaxprs.flat import needed, variables
from jaxext._jaxprs.masks import pick
from jaxext._jaxprs.tracing import is_inexact
from jaxext.fusion._graph import Graph, Reach, is_formula
from jaxext.fusion._regions import Held, Region, size_of

_PRODUCTS = "conv_general_dilated", "dot_general"
_ROUNDING = {*COSTLY, *_PRODUCTS, *"add add_any integer_pow mul reduce_sum square sub".split()}


class Copy(NamedTuple):
    """The arguments of `Graph.recompute`."""

    group: Collection[int]
    copied: set[int]
    values: set[core.Var]


def has_large_temporary(region: Region, outputs: Sequence[core.Var]) -> bool:
    edges = sum(map(size_of, (*region.inputs, *outputs)))
    eqns = (region.graph.eqns[k] for k in region.members)
    sizes = [size_of(x) for eqn in eqns if not is_formula(eqn) for x in eqn.outvars]
    sums = sum(size_of(x) for x in outputs if region.is_sum(x))
    return choices.has_large_temporary(sizes, edges, sums, region.repeats * region.length)


def _needed_later(region: Region) -> set[core.Var]:
    """The large outputs whose readers wait for a sum over all the programs, or for other code."""
    graph, late = region.graph, Reach(region.graph, forwards=True)
    if any(x.piece.table and x.piece.table.fn != "add" for x in region.members.values()):
        return set()  # A copy may round in another way, and then never equal its maximum.
    sums = (x for x in region.outputs if region.is_sum(x) or region.held[x] is Held.TABLE)
    outside = {k for x in region.outputs for k in graph.users[x]} - region.members.keys()
    for k in (k for x in sums for k in graph.users[x]):
        late.add(k)
    for k in (j for first in sorted(outside) for j in graph.children[first]):
        late.add(k)
    own = (x for x in region.outputs if isinstance(region.held[x], int) and not region.is_sum(x))
    large = (x for x in own if size_of(x) >= choices.LARGE and x not in graph.results)
    return {x for x in large if all(k in region.members or k in late for k in graph.users[x])}


def _compares(eqn: Eqn) -> bool:
    """Whether it, or code inside it, may look for a tie between two floats."""
    inner = (x for jaxpr in _compat.inner_jaxprs(eqn) for x in _compat.equations(jaxpr))
    tests = (x for x in (eqn, *inner) if x.primitive.name in COMPARISONS)
    return any(sum(is_inexact(y.aval) for y in variables(x.invars)) == 2 for x in tests)


def _compared(graph: Graph, group: Iterable[int]) -> set[core.Var]:
    """The values from which an operand of some equations' ties is picked, with no rounding.

    A copy may round in another way, so the two sides of a tie must both be copies, or neither.
    """
    pending = [x for k in group if _compares(graph.eqns[k]) for x in graph.operands[k]]
    found = set(pending)
    while pending:
        k = graph.makers.get(pending.pop())
        if k is not None and graph.eqns[k].primitive.name not in _ROUNDING:
            pending += (new := set(graph.operands[k]) - found)
            found |= new
    return found


def _work(region: Region, group: Iterable[int], machine: Machine) -> float:
    costs = (region.members[k].cost for k in group)
    return rates.seconds(region_load(costs, region.length, (), machine, region.repeats))


def _traffic(values: Iterable[core.Var], machine: Machine) -> float:
    """The seconds that it takes to write some values and read them back."""
    load = rates.Load(float)
    for x in values:
        add_pass(load, _compat.nbytes(x.aval), machine, 2)
    return rates.seconds(load)


def _is_dear(region: Region, k: int, machine: Machine) -> bool:
    """Whether it is a product that takes longer than to store its result."""
    eqn = region.graph.eqns[k]
    is_product = eqn.primitive.name in _PRODUCTS
    return is_product and _work(region, [k], machine) > _traffic(eqn.outvars, machine)


def best_copy(region: Region, machine: Machine) -> Copy | None:
    """A copy for the outputs that are only needed later, if it beats storing them.

    It repeats no dear product. It starts from that one's result, or from an output that follows.
    """
    graph, late = region.graph, _needed_later(region)
    if not late or graph.was_copied(region.members):
        return None
    late -= _compared(graph, set(range(len(graph.eqns))) - region.members.keys())
    kept, cheap = set(region.outputs) - late, list[int]()
    starts = kept - _compared(graph, region.members)
    sources: dict[core.Var, set[core.Var]] = {}
    for k in sorted(region.members):
        found = set[core.Var]().union(*(sources.get(x, ()) for x in graph.operands[k]))
        results = graph.eqns[k].outvars
        if _is_dear(region, k, machine) or (found and starts.issuperset(results)):
            sources.update((x, {x}) for x in results)
        else:
            sources.update(dict.fromkeys(results, found))
            cheap.append(k)
    late = {x for x in late if all(size_of(y) <= size_of(x) and y is not x for y in sources[x])}
    again = pick(cheap, needed([graph.eqns[k] for k in cheap], late))
    stored = set[core.Var]().union(*map(sources.__getitem__, late)) - kept
    saved = _traffic(late, machine) - _traffic(stored, machine)
    left = [*stored, *(x for x in region.outputs if x not in late)]
    if saved > 0 and (has_large_temporary(region, left) or _work(region, again, machine) < saved):
        return Copy(region.members, set(again), late)
    return None
