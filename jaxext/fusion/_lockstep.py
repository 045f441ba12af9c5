"""Tell the looks across a batch that only save work from those whose result is a value.

A batched loop goes on while any element does, and a shortcut is taken if all elements can take it.
Each group of programs may decide that for itself. Any other look must see the whole batch.
"""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext.loops.interface import any_element_p

#: The primitives that reduce over a batch, each with the reduction of its operand or its negation.
POOLS = {"any_element": "or", "unvmap_any": "or", "unvmap_all": "or", "unvmap_max": "max"}

#: A jaxpr does not say what Equinox's `unvmap_any` is for, so these callers are vouched for.
#: Where JAX has lost the caller, as in a derivative rule that it traces late, none is.
_VOUCHED = {
    # The longer way selects, for each element that could take the shortcut, what that would give.
    "diffrax._integrate": ["loop"],
    "diffrax._global_interpolation": ["DenseInterpolation._nan_if_out_of_bounds"],
    # The longer way computes again what the shortcut has kept from the step before.
    "diffrax._solver.runge_kutta": ["AbstractRungeKutta.step"],
    "diffrax._solver.foster_langevin_srk": [
        "AbstractFosterLangevinSRK._recompute_coeffs",
        "AbstractFosterLangevinSRK.step",
    ],
    # They ask for the number of the step, which is the same for all elements that are still going.
    "lineax._solver.cg": ["CG.compute"],
    "lineax._solver.gmres": ["GMRES._gmres_compute"],
}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _is_part_of(code: CodeType, module: str, function: str) -> bool:
    """Whether some code is the very code of a function that has been imported, or lies in it."""
    found = sys.modules.get(module)
    for name in function.split("."):
        found = getattr(found, name, None)
    own = getattr(inspect.unwrap(found), "__code__", None) if callable(found) else None
    return own is not None and any(code is x for x in _nested(own))


def _caller(eqn: Eqn) -> CodeType | None:
    """The code that called an `unvmap` function, which its batching rule calls in turn."""
    stack, name = _compat.call_stack(eqn), eqn.primitive.name
    for callee, caller in zip(stack, stack[1:], strict=False):
        is_rule = _is_part_of(caller, "equinox._unvmap", f"_{name}_batch")
        if not is_rule and _is_part_of(callee, "equinox._unvmap", name):
            return caller
    return None


def loop_tests(jaxpr: Jaxpr) -> Iterator[core.Var]:
    """The results of the looks that keep Equinox's while loops going, which it marks as theirs.

    Elements that have finished keep their state through the steps that others still take.
    """
    eqns = _compat.open_jaxpr(jaxpr)[0].eqns
    marks = [x for x in eqns if x.primitive.name == "nonbatchable"]
    for mark in (x for x in marks if "equinox.internal.while_loop" in x.params["msg"]):
        test = mark.invars[0]
        for eqn in reversed(eqns):
            if eqn.outvars and eqn.outvars[0] is test:
                if eqn.primitive.name == "unvmap_any":
                    yield eqn.outvars[0]
                test = eqn.invars[0] if eqn.primitive.name == "and" else None  # With `max_steps`.


def keeps_in_step(eqn: Eqn) -> bool:
    """Whether an equation looks across a batch only to decide how much work is done."""
    if eqn.primitive is any_element_p:
        return True
    if eqn.primitive.name not in POOLS or not (caller := _caller(eqn)):
        return False
    return any(_is_part_of(caller, module, f) for module in _VOUCHED for f in _VOUCHED[module])
