"""What a region would take as a kernel, and on XLA."""

import dataclasses

from jaxext import _compat
from jaxext._compat import Eqn, core
from jaxext._compiler.costs import rates
from jaxext._compiler.costs.fusions import REDUCTIONS
from jaxext._compiler.costs.steps import Edge, cost_of, region_load, steps_of
from jaxext._compiler.costs.xla import add_pass, load_among, xla_load
from jaxext._compiler.cutting.axes import Axes
from jaxext._compiler.frontend import keys
from jaxext._compiler.ir.source import SlowPath
from jaxext._compiler.machine import Machine
from jaxext._jaxprs.costs import CHEAP, COSTLY
from jaxext._jaxprs.flat import variables
from jaxext.fusion._assembly import assemble
from jaxext.fusion._graph import Graph
from jaxext.fusion._pieces import Piece
from jaxext.fusion._regions import Held, Region, member_of

_ELEMENTWISE = (CHEAP | COSTLY) - {"pad", "rev", "slice", "split"}


def _fused_into(graph: Graph, k: int) -> int:
    """The elementwise equation or the reduction that alone reads an elementwise one. Else -1."""
    eqn = graph.eqns[k]
    if eqn.primitive.name not in _ELEMENTWISE or eqn.outvars[0] in graph.results:
        return -1
    reader, *others = set(graph.users[eqn.outvars[0]])
    name = graph.eqns[reader].primitive.name
    return reader if not others and (name in _ELEMENTWISE or name in REDUCTIONS) else -1


def _stacks(region: Region) -> set[core.Var]:
    """The values that only its scans use, a row at a time."""
    by_rows, whole = set[core.Var](), set[core.Var]()
    for eqn in (region.graph.eqns[k] for k in region.members):
        is_scan = eqn.primitive.name == "scan"
        fixed, carried = (
            _compat.scan_counts(eqn) if is_scan else (len(eqn.invars), len(eqn.outvars))
        )
        by_rows.update(variables(eqn.invars[fixed + carried :]), eqn.outvars[carried:])
        whole.update(variables(eqn.invars[: fixed + carried]), eqn.outvars[:carried])
    return by_rows - whole


def _edge(x: core.Var, axis: int | None = None, region: Region | None = None) -> Edge:
    shape, dtype = keys.raw_type(x.aval)
    if region is None:
        return Edge(shape, dtype.itemsize, axis)
    outer = [level.axis(x) for level in region.outer]
    return Edge(shape, dtype.itemsize, axis, region.held.get(x) is Held.TABLE, outer)


def kernel_load(region: Region, machine: Machine) -> rates.Load:
    stacks, pairs = _stacks(region), region.edges.items()
    edges = [_edge(x, axis, region)._replace(is_stack=x in stacks) for x, axis in pairs]
    if region.is_wide:  # Only the whole kernel shows which of its tiles are stored.
        steps = steps_of(Axes(assemble(region, {}, "", "cpu").kernels[0]), True)
        return region_load([cost_of(steps, (), 1)], 1, edges, machine)
    graph, costs = region.graph, []
    for k in graph.distinct(region.members):
        cost = region.members[k].cost
        costs.append(cost.fused() if _fused_into(graph, k) in region.members else cost)
    return region_load(costs, region.length, edges, machine, region.repeats)


def loads(region: Region, machine: Machine) -> tuple[rates.Load, rates.Load]:
    """What a region would add to the code around it as a kernel, and on XLA."""
    graph, fusions = region.graph, region.graph.fusions
    ours = kernel_load(region, machine)
    theirs = load_among([graph.eqns[k] for k in graph.distinct(region.members)], fusions, machine)
    for x in region.edges:
        nbytes = _compat.nbytes(x.aval)
        if x in fusions.inside:  # Only for a kernel's sake does its neighbour store or read it.
            add_pass(ours, nbytes, machine)
        elif x in region.inputs:
            add_pass(theirs, nbytes, machine)
        elif x in fusions.stored:  # Its reader takes as long on both sides.
            add_pass(theirs, nbytes, machine, -1)
    return ours, theirs


def gain_alone(eqn: Eqn, piece: Piece | SlowPath, machine: Machine) -> float:
    """The seconds that a loop would save as a lone program of its own."""
    if isinstance(piece, SlowPath) or not (lone := member_of(piece, frozenset())):
        return 0
    ours = region_load([lone.cost], 1, [*map(_edge, dict.fromkeys(variables(eqn.invars)))], machine)
    return max(rates.seconds(xla_load([eqn], (), (), machine)) - rates.seconds(ours), 0)


def copying_seconds(region: Region, machine: Machine) -> float:
    """What XLA takes to copy the results of a kernel in a loop's step to the carries.

    Only complex ones count, as a kernel overwrites the others.
    """
    copies, alone = rates.Load(float), dataclasses.replace(machine, cores=1)
    for x in region.graph.results.intersection(region.outputs):
        add_pass(
            copies, _compat.nbytes(x.aval), alone, 2 * (keys.raw_type(x.aval).dtype.kind == "c")
        )
    return rates.seconds(copies)
