"""Mark each small `eigh`, `svd` and `qr` that a kernel may solve inline, as its signs cannot show.

Only LAPACK gives XLA's signs, and a call of it takes many times as long.
"""

import functools
import math

from jax import lax

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core, mlir, shape_of
from jaxext._compiler.frontend import linalg
from jaxext._jaxprs.calls import inlined_size
from jaxext._jaxprs.flat import as_jaxpr, flatten, with_code
from jaxext._jaxprs.tracing import takes_refs
from jaxext.fusion._graph import callee, laid_open, with_scopes
from jaxext.fusion._planner import MAX_EQUATIONS
from jaxext.fusion._signs import Signs

#: LAPACK finds the vectors of a longer side sooner, unless there is a batch of so many matrices.
#: For complex numbers the side is half.
_LONE_SIDE, _BATCH = 6, 8


def _with_any_signs(original: core.Primitive) -> core.Primitive:
    """A primitive of the same name and meaning, which also takes `any_signs`."""

    def run(*args: object, any_signs: bool, **params: object) -> object:
        return original.bind(*args, **params)

    def types(*avals: object, any_signs: bool, **params: object) -> object:
        return original.abstract_eval(*avals, **params)

    primitive = core.Primitive(original.name)
    primitive.multiple_results = True
    primitive.def_impl(run)
    primitive.def_effectful_abstract_eval(types)
    mlir.register_lowering(primitive, mlir.lower_fun(run))
    return primitive


_MARKED = {x: _with_any_signs(x) for x in (lax.linalg.eigh_p, lax.linalg.svd_p, lax.linalg.qr_p)}


def _is_candidate(eqn: Eqn) -> bool:
    if eqn.primitive not in _MARKED or not eqn.params.get("compute_uv", True):
        return False
    a = core.ShapedArray(*_compat.physical_type(eqn.invars[0].aval))
    if eqn.primitive.name == "qr":  # Most give LAPACK's signs inline too.
        is_plain = not eqn.params.get("pivoting") and max(a.shape[-2:]) <= linalg.MAX_SIDE
        return is_plain and linalg.is_small("ormqr", a) and not linalg.is_small("geqrf", a)  # pyright: ignore[reportArgumentType]
    return linalg.is_small(eqn.primitive.name, a, **eqn.params)  # pyright: ignore[reportArgumentType]


@_compat.weakref_lru_cache
def _has_candidates(jaxpr: Jaxpr) -> bool:
    return any(map(_is_candidate, _compat.equations(jaxpr)))


def _followed(eqn: Eqn) -> Jaxpr | None:
    """Another copy of a decomposition could take the variables by which this one is known."""
    inner = callee(eqn)
    return inner if inner and not _has_candidates(inner) else None


def _marked(signs: Signs, eqn: Eqn) -> Eqn:
    if not _is_candidate(eqn):
        return with_scopes(eqn, with_free_signs)
    *batch, rows, columns = shape_of(eqn.invars[0])
    is_complex = _compat.physical_type(eqn.invars[0].aval)[1].kind == "c"
    is_faster = math.prod(batch) >= _BATCH or min(rows, columns) * (1 + is_complex) <= _LONE_SIDE
    if signs.are_read(eqn) and not (is_faster and signs.cancel(eqn)):
        return eqn
    return eqn.replace(primitive=_MARKED[eqn.primitive], params=eqn.params | {"any_signs": True})


@_compat.weakref_lru_cache
def with_free_signs(jaxpr: Jaxpr) -> Jaxpr | None:
    """The same function with its marks, if it gets any."""
    if not _has_candidates(jaxpr) or takes_refs(jaxpr) or inlined_size(jaxpr) > MAX_EQUATIONS:
        return None
    flat = laid_open(jaxpr, _has_candidates)
    signs = Signs(flatten(as_jaxpr(jaxpr, flat), _followed))
    eqns = list(map(functools.partial(_marked, signs), flat.eqns))
    return None if eqns == flat.eqns else with_code(jaxpr, flat._replace(eqns=eqns))
