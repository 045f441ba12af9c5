"""Move the products of a matrix and a vector out of a loop, where no step waits for them.

One in each step passes over the whole matrix for little arithmetic. For all steps at once it is a
product of matrices. That holds for the inputs of a recurrent layer, and for its weights' gradient.
"""

import collections
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler.costs.xla import product_sides
from jaxext._jaxprs.flat import lookup, variables
from jaxext._jaxprs.tracing import Aval, body_of, prune, with_body
from jaxext.fusion._regions import size_of
from jaxext.fusion._scans import groups, in_place_of, is_plain_scan, scan_like, step_of, with_loops

#: It takes so many steps, a matrix with sides so long, and at most so many vectors.
_LEAST_STEPS, _LEAST_SIDE, _MOST_VECTORS = 16, 40, 8
#: The new stacks may take so many times the bytes of the loop's own arrays.
_GROWTH = 4


class _OuterProduct(NamedTuple):
    """A product that a step adds to a carry, with its axes in some order."""

    product: Eqn
    order: tuple[int, ...]


def _is_thin(eqn: Eqn) -> bool:
    if eqn.primitive.name != "dot_general":
        return False
    avals: list[Aval] = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    is_wide = all(x.dtype == avals[0].dtype and x.dtype.itemsize >= 4 for x in avals)
    count, (least, middle, _) = product_sides(eqn)
    return is_wide and count == 1 and least <= _MOST_VECTORS and middle >= _LEAST_SIDE


def _is_outer(eqn: Eqn) -> bool:
    if not _is_thin(eqn) or len(factors := variables(eqn.invars)) < 2:
        return False
    return size_of(eqn.outvars[0]) > max(map(size_of, factors))


def _sums(loop: Eqn) -> dict[int, list[_OuterProduct]]:
    """The carries to which a step adds outer products, and which it does not otherwise read."""
    body, found = body_of(loop.params["jaxpr"]), dict[int, list[_OuterProduct]]()
    makers = {x: eqn for eqn in body.eqns for x in eqn.outvars}
    reads = collections.Counter(variables(body.outvars))
    reads.update(x for eqn in body.eqns for x in variables(eqn.invars))
    for k, carry in enumerate(groups(loop, body.invars)[1]):
        shape = _compat.shape_of(carry)
        own = tuple(range(len(shape)))
        pending, terms, has_carry = [(body.outvars[k], own)], list[_OuterProduct](), False
        while pending and isinstance(x := pending[-1][0], core.Var) and reads[x] == 1:
            order, eqn = pending[-1][1], makers.get(x)
            if x is carry and order == own:
                has_carry = bool(pending.pop())
            elif eqn is None or size_of(x) != size_of(carry):
                break
            elif eqn.primitive.name in ("add", "add_any"):
                pending[-1:] = [(y, order) for y in eqn.invars]
            elif eqn.primitive.name == "transpose":
                pending[-1] = eqn.invars[0], tuple(eqn.params["permutation"][a] for a in order)
            elif _is_outer(eqn):
                terms.append(_OuterProduct(eqn, pending.pop()[1]))
            else:
                break
        if terms and has_carry and not pending:
            found[k] = terms
    return found


def _projections(loop: Eqn) -> list[Eqn]:
    """The products of a constant matrix with a row of one of the loop's stacks."""
    body = body_of(loop.params["jaxpr"])
    fixed, _, rows = map(set, groups(loop, body.invars))

    def is_projection(eqn: Eqn) -> bool:
        row, matrix = sorted(eqn.invars, key=size_of)
        is_known = isinstance(row, core.Var) and isinstance(matrix, core.Var)
        return (
            is_known
            and row in rows
            and matrix in fixed
            and size_of(eqn.outvars[0]) < size_of(matrix)
        )

    return [eqn for eqn in body.eqns if _is_thin(eqn) and is_projection(eqn)]


def _over_steps(term: _OuterProduct, a: Array, b: Array) -> Array:
    """The sum of a term over all steps, from the stacks of its factors."""
    params = term.product.params
    summed, batch = ([[k + 1 for k in x] for x in pair] for pair in params["dimension_numbers"])
    numbers = ([0, *summed[0]], [0, *summed[1]]), (batch[0], batch[1])
    total = lax.dot_general(a, b, numbers, params["precision"], params["preferred_element_type"])
    return jnp.transpose(total, term.order)


def _without_products(loop: Eqn) -> Eqn:
    if not is_plain_scan(loop) or loop.params["length"] < _LEAST_STEPS:
        return loop
    closed = loop.params["jaxpr"]
    if not any(map(_is_thin, (body := body_of(closed)).eqns)):
        return loop
    sums, early = _sums(loop), _projections(loop)
    products = [term.product for terms in sums.values() for term in terms]
    factors = list(dict.fromkeys(x for product in products for x in variables(product.invars)))
    results = [eqn.outvars[0] for eqn in early]
    stacked = loop.params["length"] * sum(map(size_of, (*factors, *results)))
    if not 0 < stacked <= _GROWTH * sum(map(size_of, (*loop.invars, *loop.outvars))):
        return loop
    _, carries, own_rows = groups(loop, body.invars)
    outputs = [carries[k] if k in sums else x for k, x in enumerate(body.outvars)]
    shorter = body.replace(
        invars=[*body.invars, *results],
        eqns=[eqn for eqn in body.eqns if eqn not in early],
        outvars=[*outputs, *factors],
        debug_info=body.debug_info.with_unknown_names(),
    )
    step = prune(with_body(closed, shorter), [True] * len(shorter.outvars), keep_inputs=True)[0]

    def run(*args: Array) -> list[Array]:
        fixed, start, stacks = groups(loop, args)

        def project(eqn: Eqn) -> Array:
            def once(*pair: Array) -> Array:
                return _compat.bind_again(eqn, pair, eqn.params)[0]

            axes = [0 if x in own_rows else None for x in eqn.invars]
            return jax.vmap(once, axes)(
                *(args[body.invars.index(x)] for x in variables(eqn.invars))
            )

        found = scan_like(loop, step_of(step), fixed, start, [*stacks, *map(project, early)])
        late = dict(zip(factors, found[len(outputs) :], strict=True))
        for k, terms in sums.items():
            for term in terms:
                found[k] += _over_steps(term, *lookup(late, term.product.invars))
        return found[: len(outputs)]

    return in_place_of(loop, run, list(loop.invars), list(loop.outvars))


@_compat.weakref_lru_cache
def hoisted(jaxpr: Jaxpr) -> Jaxpr | None:
    """The same function with such products outside their loops, if it has any."""
    return with_loops(jaxpr, _without_products)
