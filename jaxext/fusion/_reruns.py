"""Tell that a backward pass reruns a forward pass, and let one run serve both."""

import weakref

import numpy as np

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._jaxprs.flat import Flat, as_jaxpr, variables
from jaxext._jaxprs.masks import pick
from jaxext._jaxprs.tracing import body_of, prune, with_body
from jaxext.fusion._graph import fused_p

#: The code from which a forward pass and its rerun were pruned. They have its variables.
_origins: weakref.WeakKeyDictionary[Jaxpr, Flat] = weakref.WeakKeyDictionary()


def record(origin: Flat, *parts: Jaxpr) -> None:
    _origins.update(dict.fromkeys(parts, origin))


def is_recorded(jaxpr: Jaxpr) -> bool:
    return jaxpr in _origins


@_compat.weakref_lru_cache
def pruned(jaxpr: Jaxpr, outputs: tuple[bool, ...]) -> tuple[Jaxpr, list[bool]]:
    """`prune`, for fused code that may be a forward pass or a rerun."""
    found, inputs = prune(jaxpr, outputs)
    if jaxpr in _origins:
        _origins[found] = _origins[jaxpr]
    return found, inputs


def _is_same(x: core.Atom, y: core.Atom) -> bool:
    if isinstance(x, core.Literal) and isinstance(y, core.Literal):
        return x.aval == y.aval and np.asarray(x.val).tobytes() == np.asarray(y.val).tobytes()
    return x is y


def _operands(origin: Flat, forward: Eqn, again: Eqn) -> dict[core.Var, core.Atom] | None:
    """What two calls give the inputs of their origin, if they agree on the values of both."""
    early = body_of(forward.params["jaxpr"])
    given = dict[core.Var, core.Atom](zip(early.invars, forward.invars, strict=True))
    results = list(zip(early.outvars, forward.outvars, strict=True))
    for var, x in zip(body_of(again.params["jaxpr"]).invars, again.invars, strict=True):
        if var in origin.inputs:
            agrees = _is_same(given.setdefault(var, x), x)
        else:  # The forward pass saved it.
            agrees = any(a is var and b is x for a, b in results)
        if not agrees:
            return None
    return given


def without_rerun(forward: Eqn, backward: Eqn) -> tuple[Eqn, Eqn] | None:
    """If one fused call reruns another: a first that gives the residuals, and a second that takes
    them."""
    first, second = forward.params["jaxpr"], backward.params["jaxpr"]
    origin, late = _origins.get(first), body_of(second)
    reruns = (x for x in late.eqns if x.primitive is fused_p)
    again = origin and next((x for x in reruns if _origins.get(x.params["jaxpr"]) is origin), None)
    outer = dict(zip(late.invars, backward.invars, strict=True))
    if not origin or not again or not outer.keys() >= set(variables(again.invars)):
        return None
    outside = again.replace([outer[x] if isinstance(x, core.Var) else x for x in again.invars])
    if (given := _operands(origin, forward, outside)) is None:
        return None
    outputs = [*body_of(first).outvars, *body_of(again.params["jaxpr"]).outvars]
    whole, used = prune(as_jaxpr(first, origin._replace(outputs=outputs)), [True] * len(outputs))
    if not given.keys() >= set(inputs := pick(origin.inputs, used)):
        return None
    residuals = [core.Var(x.aval) for x in again.outvars]
    rest = late.replace(
        invars=[*late.invars, *again.outvars],
        eqns=[x for x in late.eqns if x is not again],
        debug_info=late.debug_info.with_unknown_names(),
    )
    return (
        forward.replace(
            [given[x] for x in inputs],
            [*forward.outvars, *residuals],
            params=forward.params | {"jaxpr": whole},
        ),
        backward.replace(
            [*backward.invars, *residuals],
            params=backward.params | {"jaxpr": with_body(second, rest)},
        ),
    )
