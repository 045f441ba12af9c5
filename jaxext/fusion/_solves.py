"""Put its solver in place of each `custom_linear_solve`, once no derivative is left to come.

The primitive also takes what only its derivatives need, such as a matrix beside its factors. XLA
finds that unused and drops it, but it cannot see into a kernel.
"""

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler.frontend.expansions import solver_operands
from jaxext._jaxprs.flat import with_code
from jaxext._jaxprs.tracing import prune, takes_refs
from jaxext.fusion._graph import laid_open, with_scopes


@_compat.weakref_lru_cache
def _has_solves(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive.name == "custom_linear_solve" for eqn in _compat.equations(jaxpr))


def _bare(eqn: Eqn) -> Eqn:
    if eqn.primitive.name != "custom_linear_solve":
        return with_scopes(eqn, _with_solvers)
    solver, operands = eqn.params["jaxprs"].solve, solver_operands(eqn.invars, eqn.params)
    params = {"call_jaxpr": _with_solvers(solver) or solver}
    return eqn.replace(operands, primitive=core.closed_call_p, params=params)


@_compat.weakref_lru_cache
def _with_solvers(jaxpr: Jaxpr) -> Jaxpr | None:
    if not _has_solves(jaxpr) or takes_refs(jaxpr):
        return None
    flat = laid_open(jaxpr, _has_solves)
    return with_code(jaxpr, flat._replace(eqns=list(map(_bare, flat.eqns))))


@_compat.weakref_lru_cache
def with_bare_solves(jaxpr: Jaxpr) -> Jaxpr | None:
    """The same function without those operands and the code for them, if it has any solves."""
    if not _has_solves(jaxpr) or jaxpr.effects:
        return None
    found = _with_solvers(jaxpr)
    return found and prune(found, [True] * len(jaxpr.out_avals), keep_inputs=True)[0]
