"""Hand XLA its products as products of matrices, whose factors its library reads where they lie.

The gradient of a dense layer sums over the batch and the sequence, which are a factor's first axes.
XLA would copy that factor transposed, and compute it again for the copy, a column at a time.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core, shape_of
from jaxext._compiler.costs.choices import SMALL
from jaxext._compiler.costs.xla import LIBRARY_SIDE, product_sides
from jaxext._jaxprs.calls import CUSTOM_CALLS, LOOP_BODIES, PLAIN_CALLS
from jaxext._jaxprs.flat import Flat, as_jaxpr
from jaxext._jaxprs.tracing import body_of

#: Fused code among these does the same for itself, once it has its kernels.
_SCOPES = {*PLAIN_CALLS, *CUSTOM_CALLS, *LOOP_BODIES, "cond", "remat2"}
#: Those for which that gains. Before jax 0.12, a transposed factor is as often slower.
_DTYPES = ("float32", "float64", "complex64") if jax.__version_info__ >= (0, 12) else ()


@functools.cache
def _reshaping() -> Jaxpr:
    return jax.make_jaxpr(lambda x: lax.reshape(x, (1, 1)))(np.zeros(1, np.float32))


class _Matrices(NamedTuple):
    """A factor's shape once it has one axis that is `summed` and one that is `free`."""

    shape: tuple[int, ...]
    summed: int
    free: int


def _as_matrices(x: core.Atom, summed: Sequence[int], batch: Sequence[int]) -> _Matrices | None:
    """`None` unless its batch comes first, and its summed axes come next or last."""
    shape, start = shape_of(x), len(batch)
    is_first = summed[0] == start
    edge = start + len(summed) if is_first else len(shape) - len(summed)
    expected = range(start, edge) if is_first else range(edge, len(shape))
    if [*batch, *summed] != [*range(start), *expected]:
        return None
    sides = math.prod(shape[start:edge]), math.prod(shape[edge:])
    return _Matrices((*shape[:start], *sides), start + (not is_first), start + is_first)


def _suits_library(eqn: Eqn) -> bool:
    if eqn.primitive is not lax.dot_general_p or product_sides(eqn)[1][0] < LIBRARY_SIDE:
        return False
    for x in *eqn.invars, *eqn.outvars:
        if not _compat.is_meshless_array(x.aval) or _compat.physical_type(x.aval)[1] not in _DTYPES:
            return False
    return max(math.prod(shape_of(x)) for x in eqn.invars) > SMALL


def _folded(eqn: Eqn) -> Eqn:
    if not _suits_library(eqn):
        return eqn
    (x, y), (summed, batch) = eqn.invars, eqn.params["dimension_numbers"]
    left, right = zip(*sorted(zip(*summed, strict=True)), strict=True)
    if not (a := _as_matrices(x, left, batch[0])) or not (b := _as_matrices(y, right, batch[1])):
        return eqn
    is_turned = a.summed < a.free or b.summed > b.free
    if not is_turned or (a.shape, b.shape) == (shape_of(x), shape_of(y)):
        return eqn

    def variable(like: core.Atom, shape: tuple[int, ...]) -> core.Var:
        return core.Var(core.ShapedArray(shape, _compat.physical_type(like.aval)[1]))

    def reshape(old: core.Var, new: core.Var) -> Eqn:
        params = body_of(_reshaping()).eqns[-1].params | {"new_sizes": shape_of(new)}
        return eqn.replace([old], [new], lax.reshape_p, params)

    inputs, result = [core.Var(v.aval) for v in eqn.invars], core.Var(eqn.outvars[0].aval)
    factors = [variable(x, a.shape), variable(y, b.shape)]
    product = variable(result, (*a.shape[:-2], a.shape[a.free], b.shape[b.free]))
    numbers = {"dimension_numbers": (((a.summed,), (b.summed,)), batch)}
    eqns = [
        *map(reshape, inputs, factors),
        eqn.replace([*factors], [product], params=eqn.params | numbers),
        reshape(product, result),
    ]
    call = {"call_jaxpr": as_jaxpr(_reshaping(), Flat(inputs, {}, eqns, [], [result]))}
    return eqn.replace(primitive=core.closed_call_p, params=call)


def with_matrix_products(jaxpr: Jaxpr) -> Jaxpr:
    """The same function for XLA on one CPU device. Joining axes would hide a cut from a plan."""
    return _compat.map_equations(jaxpr, _folded, lambda eqn: eqn.primitive.name in _SCOPES)
