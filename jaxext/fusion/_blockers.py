"""All that keeps a loop from being a kernel, and what the loop would gain without it.

The planner stops at the first such operation. Only reports ask for the rest.
"""

import functools
from collections.abc import Iterator

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler.costs import choices
from jaxext._compiler.ir.source import UNKNOWN_LINE, SlowPath
from jaxext._compiler.machine import Machine
from jaxext._jaxprs.calls import is_library_call
from jaxext._jaxprs.flat import variables
from jaxext._jaxprs.tracing import body_of, trace
from jaxext.fusion._graph import fused_p
from jaxext.fusion._pauses import zeros_of
from jaxext.fusion._pieces import Pieces, library_refusal
from jaxext.fusion._planner import gain_inside, plan


def _takes_refs(eqn: Eqn) -> bool:
    return any(isinstance(x.aval, _compat.AbstractRef) for x in (*eqn.invars, *eqn.outvars))


def _culprits(eqn: Eqn, loop: Eqn, pieces: Pieces) -> Iterator[tuple[Eqn, SlowPath]]:
    """The innermost equations that cannot be compiled, each with the reason."""
    if not isinstance(refusal := pieces[eqn], SlowPath):
        return
    if _takes_refs(eqn) and not _takes_refs(loop):
        return  # The loop makes that ref itself.
    inner = [x for jaxpr in _compat.inner_jaxprs(eqn) for x in body_of(jaxpr).eqns]
    found = [pair for x in inner for pair in _culprits(x, loop, pieces)]
    if is_library_call(eqn):  # The lines inside are those of its first caller.
        found = [(x, slow._replace(line=UNKNOWN_LINE)) for x, slow in found]
    yield from found or [(eqn, refusal)]


def _without(loop: Eqn, culprits: set[int]) -> Jaxpr:
    """The loop alone, with zeros for the results of some equations."""

    def replace(eqn: Eqn) -> Eqn:
        if id(eqn) not in culprits:
            return eqn.replace(effects=set()) if eqn.effects else eqn
        zeros = trace(functools.partial(zeros_of, [x.aval for x in eqn.outvars]), [])
        params = {"jaxpr": zeros, "name": "zeros", "backend": None, "gradient": None}
        return eqn.replace(invars=[], primitive=fused_p, params=params, effects=set())

    like = body_of(next(_compat.inner_jaxprs(loop))).debug_info.with_unknown_names()
    inputs = list(dict.fromkeys(variables(loop.invars)))
    alone = core.Jaxpr([], inputs, loop.outvars, [loop], debug_info=like)
    return _compat.map_equations(_compat.close_jaxpr(alone), replace)


def blockers(loop: Eqn, pieces: Pieces, machine: Machine) -> list[tuple[Eqn, SlowPath]]:
    """Each has the estimates for one run of the loop, were all of them gone."""
    found = list(_culprits(loop, loop, pieces))
    if refusal := library_refusal(loop):
        return [*found, (loop, refusal)]
    culprits = {id(x) for x, _ in found}
    is_plain = all(_compat.is_plain_array(x.aval) for eqn, _ in found for x in eqn.outvars)
    if not culprits or id(loop) in culprits or not is_plain:
        return found
    kept = [x for _, x in plan(_without(loop, culprits), machine).choices]
    if not (kept := [x for x in kept if x.taken == choices.KERNEL]):
        return found
    ours = kept[0].seconds
    now = max(kept[0].rejected_seconds - gain_inside(loop, machine), ours)
    gain = {"seconds": now - ours, "speedup": now / ours}
    return [(x, slow._replace(**gain)) for x, slow in found]
