"""Find the backward passes in a function, and the gradients that it must hold."""

import functools
import operator

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._jaxprs import calls
from jaxext._jaxprs.costs import device_bytes
from jaxext._jaxprs.flat import flatten, variables


def backward_passes(jaxpr: Jaxpr) -> list[Eqn]:
    return list(filter(_compat.is_transposed, _compat.equations(jaxpr)))


def waiting_bytes(jaxpr: Jaxpr) -> int:
    """About the bytes of the gradients that a step cannot use up as soon as each is made.

    Those wait that a loop makes, and those whose update needs other gradients, as clipping does.
    """
    flat = flatten(jaxpr, functools.partial(calls.callee, calls=calls.PLAIN_CALLS))
    makers: dict[core.Var, Eqn] = {}
    bits: dict[core.Var, int] = {}  # One for each gradient.
    needs: dict[core.Var, int] = {}
    for eqn, callers in zip(flat.eqns, flat.callers, strict=True):
        is_backward = any(map(_compat.is_transposed, (eqn, *callers)))
        if is_backward or any(map(backward_passes, _compat.inner_jaxprs(eqn))):
            makers.update(dict.fromkeys(eqn.outvars, eqn))
            continue
        operands = variables(eqn.invars)
        for x in operands:
            if x in makers and x not in bits:
                needs[x] = bits[x] = 1 << len(bits)
        found = functools.reduce(operator.or_, (needs.get(x, 0) for x in operands), 0)
        needs.update(dict.fromkeys(eqn.outvars, found))
    updates = (needs.get(x, 0) for x in variables(flat.outputs) if _compat.shape_of(x))
    shared = functools.reduce(operator.or_, (x for x in updates if x.bit_count() > 1), 0)
    return device_bytes(
        x.aval
        for x, bit in bits.items()
        if bit & shared or makers[x].primitive.name in calls.LOOP_BODIES
    )
