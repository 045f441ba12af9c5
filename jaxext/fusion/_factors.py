"""Swap the factors of a product whose result is only transposed, as a weight's gradient is.

A kernel that sums it over its programs cannot transpose it too, and would leave that pass to XLA.
"""

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core, shape_of
from jaxext._compiler.costs.choices import SMALL
from jaxext._jaxprs.flat import makers_and_reads, needed, variables, with_code
from jaxext._jaxprs.masks import pick
from jaxext._jaxprs.tracing import body_of, takes_refs
from jaxext.fusion._graph import callee, laid_open
from jaxext.fusion._regions import size_of


def _swapped(turn: Eqn, product: Eqn | None) -> Eqn | None:
    if turn.primitive.name != "transpose" or not product or product.primitive.name != "dot_general":
        return None
    params, (x, y) = product.params, product.invars
    summed, batch = params["dimension_numbers"]
    start, edge = len(batch[0]), len(shape_of(x)) - len(summed[0])
    order = *range(start), *range(edge, len(shape_of(turn.invars[0]))), *range(start, edge)
    if tuple(turn.params["permutation"]) != order or size_of(result := turn.outvars[0]) <= SMALL:
        return None
    dtypes = {_compat.physical_type(z.aval)[1] for z in (x, y)}
    if len(dtypes) > 1 or not _compat.is_meshless_array(result.aval):
        return None
    precision = params["precision"]
    swapped = {
        "dimension_numbers": (summed[::-1], batch[::-1]),
        "precision": precision[::-1] if type(precision) is tuple else precision,
    }
    return product.replace([y, x], turn.outvars, params=params | swapped)


def _replacements(eqns: list[Eqn], outputs: list[core.Atom]) -> dict[Eqn, Eqn]:
    makers, reads = makers_and_reads(eqns, outputs)
    pairs = (
        (eqn, makers.get(x)) for eqn in eqns for x in variables(eqn.invars[:1]) if reads[x] == 1
    )
    return {turn: found for turn, product in pairs if (found := _swapped(turn, product))}


@_compat.weakref_lru_cache
def _has_turned_products(jaxpr: Jaxpr) -> bool:
    body = body_of(jaxpr)
    inner = (x for eqn in body.eqns if callee(eqn) for x in _compat.inner_jaxprs(eqn))
    return bool(_replacements(body.eqns, body.outvars)) or any(map(_has_turned_products, inner))


@_compat.weakref_lru_cache
def with_swapped_factors(jaxpr: Jaxpr) -> Jaxpr | None:
    """The same function with fewer transposes, if it has any such."""
    if not _has_turned_products(jaxpr) or takes_refs(jaxpr):
        return None
    flat = laid_open(jaxpr, _has_turned_products)
    found = _replacements(flat.eqns, flat.outputs)
    eqns = [found.get(eqn, eqn) for eqn in flat.eqns]
    return with_code(jaxpr, flat._replace(eqns=pick(eqns, needed(eqns, flat.outputs))))
