"""Sum the cotangents of a loop's steps first, and pull the sum back through the fixed work once.

This is for a derivative that was taken before the code was fused. `_invariants.py` gives the others
that form, and says what bounds the error. Only derivatives have `add_any`, so a sum that the
user wrote keeps its roundings.
"""

from collections.abc import Container, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._jaxprs.calls import inlined_size
from jaxext._jaxprs.flat import (
    Flat,
    as_jaxpr,
    flatten,
    makers_and_reads,
    needed_part,
    total_bytes,
    variables,
)
from jaxext._jaxprs.masks import omit, pick, spread
from jaxext._jaxprs.tracing import Aval, call, is_inexact
from jaxext.fusion._graph import plain_callee
from jaxext.fusion._invariants import MOST_OPENED, MOST_STEPS, fixed_work, is_wide, opened_step
from jaxext.fusion._regions import size_of
from jaxext.fusion._scans import groups, in_place_of, is_plain_scan, scan_like, with_loops

#: A smaller product costs a step too little.
_LEAST_CELLS = 256
#: The new sums may take so many times the bytes of those that they replace.
_GROWTH = 2
_LINEAR = {*"add_any broadcast_in_dim concatenate neg pad reduce_sum reshape rev".split()}
_LINEAR |= {"slice", "split", "squeeze", "transpose"}
_SUMS = "dot_general", "reduce_sum", "triangular_solve"
#: The operands that may be the terms, if the others are the same in each step.
_SCALINGS = {
    "div": [(0,)],
    "dot_general": [(0,), (1,)],
    "mul": [(0,), (1,)],
    "select_n": [(1, 2)],
    "triangular_solve": [(1,)],
}


def _terms(eqn: Eqn, known: Container[core.Var]) -> list[core.Var] | None:
    """The operands in which an equation is linear, if the others are `known`."""
    every = tuple(range(len(eqn.invars)))
    name = eqn.primitive.name
    for positions in [every] if name in _LINEAR else _SCALINGS.get(name, ()):
        is_term = [k in positions for k in every]
        terms, others = pick(eqn.invars, is_term), variables(omit(eqn.invars, is_term))
        is_affine = any(isinstance(x, core.Literal) and np.any(x.val) for x in terms)
        if all(x in known for x in others) and not is_affine and is_wide(eqn):
            return variables(terms) if all(is_inexact(x.aval) for x in terms) else None
    return None


def _gives_zeros(eqn: Eqn) -> bool:
    return eqn.primitive.name == "broadcast_in_dim" and _terms(eqn, ()) == []


def _additions(flat: Flat, loop: Eqn) -> dict[int, list[Eqn]]:
    """For each carry that a step only adds to, the equations that do."""
    reads = makers_and_reads(flat.eqns, flat.outputs)[1]
    readers = {x: eqn for eqn in flat.eqns for x in variables(eqn.invars)}
    found = dict[int, list[Eqn]]()
    for k, x in enumerate(groups(loop, flat.inputs)[1]):
        path = list[Eqn]()
        while reads[x] == 1 and (eqn := readers.get(x)):
            if eqn.primitive.name != "add_any" or _terms(eqn, ()) is None:
                break
            path.append(eqn)
            (x,) = eqn.outvars
        if path and reads[x] == 1 and flat.outputs[k] is x:
            found[k] = path
    return found


def _tail(
    flat: Flat, sums: dict[int, list[Eqn]], known: Container[core.Var], is_long: bool
) -> dict[Eqn, list[core.Var]]:
    """The linear equations from a large scaling on, whose results only reach those sums."""
    most = max(_compat.nbytes(flat.outputs[k].aval) for k in sums)
    read = set(variables(x for k, x in enumerate(flat.outputs) if k not in sums))
    linear = dict[Eqn, list[core.Var]]()
    for eqn in reversed(flat.eqns):
        stays = not read.isdisjoint(eqn.outvars) or (is_long and eqn.primitive.name in _SUMS)
        terms = None if stays else _terms(eqn, known)
        is_large = any(_compat.nbytes(x.aval) > most for x in terms or ())
        if terms is None or is_large or eqn.outvars[0] in known:
            read.update(variables(eqn.invars))
        else:
            linear[eqn] = terms
    found, scaled = set[Eqn](), set[core.Var]()
    for eqn, terms in reversed(linear.items()):
        is_large = size_of(eqn.outvars[0]) >= _LEAST_CELLS
        if (is_large and eqn.primitive.name in _SCALINGS) or not scaled.isdisjoint(terms):
            found.add(eqn)
            scaled.update(eqn.outvars)
    found.update(eqn for path in sums.values() if path[-1] in found for eqn in path)
    return {eqn: terms for eqn, terms in reversed(linear.items()) if eqn in found}


def _opened(loop: Eqn) -> Flat:
    """A backward step, and its checkpoint if it has one alone. The loop keeps that rerun apart."""
    flat = opened_step(loop, True)
    reruns = [x for x in flat.eqns if x.primitive.name == "remat2"]
    if len(reruns) != 1 or inlined_size(reruns[0].params["jaxpr"]) >= MOST_OPENED:
        return flat
    step = as_jaxpr(loop.params["jaxpr"], flat)
    return flatten(step, lambda x: x.params["jaxpr"] if x is reruns[0] else plain_callee(x))


def _summing_first(loop: Eqn) -> Eqn:
    if not is_plain_scan(loop) or loop.params["length"] < 2:
        return loop
    if all(size_of(x) < _LEAST_CELLS for x in groups(loop, loop.invars)[1]):
        return loop
    body, flat = loop.params["jaxpr"], _opened(loop)
    if not (sums := _additions(flat, loop)):
        return loop
    constants, carries, rows = groups(loop, flat.inputs)
    fixed, known = fixed_work(loop, flat, True)
    tail = _tail(flat, sums, known, loop.params["length"] > MOST_STEPS)
    is_late = [k in sums and sums[k][-1] in tail for k in range(len(flat.outputs))]
    starts = pick(carries, is_late[: len(carries)])
    made = {*starts, *(x for eqn in (*tail, *filter(_gives_zeros, fixed)) for x in eqn.outvars)}
    terms = list(dict.fromkeys(x for own in tail.values() for x in own if x not in made))
    fits = total_bytes(terms) <= _GROWTH * total_bytes(starts)
    if not tail or not fits or not known.isdisjoint(terms):
        return loop
    stays = [not x for x in is_late[: len(carries)]]
    inputs, outputs = [*constants, *pick(carries, stays), *rows], omit(flat.outputs, is_late)
    each = needed_part(body, flat._replace(inputs=inputs, outputs=[*terms, *outputs]))
    inputs, outputs = [*constants, *starts, *terms], pick(flat.outputs, is_late)
    after = needed_part(body, flat._replace(inputs=inputs, eqns=[*fixed, *tail], outputs=outputs))
    avals: list[Aval] = [x.aval for x in terms]

    def one(given: Sequence[Array], carry: Sequence[Array], rows: Sequence[Array]) -> list[Array]:
        found = call(each, *given, *carry[len(terms) :], *rows)
        return [*map(jnp.add, carry[: len(terms)], found), *found[len(terms) :]]

    def run(*args: Array) -> list[Array]:
        given, start, stacks = groups(loop, args)
        zeros = [jnp.zeros(x.shape, x.dtype) for x in avals]
        found = scan_like(loop, one, given, [*zeros, *pick(start, stays)], stacks)
        totals = call(after, *given, *omit(start, stays), *found[: len(terms)])
        return spread(totals, is_late, spread(found[len(terms) :], [not x for x in is_late]))

    return in_place_of(loop, run, list(loop.invars), list(loop.outvars))


@_compat.weakref_lru_cache
def with_sums_first(jaxpr: Jaxpr) -> Jaxpr | None:
    """The same function with that work after its loops, if it has any."""
    return with_loops(jaxpr, _summing_first)
