"""Divide by a constant as XLA does, with a product. That is faster, and rounds otherwise."""

import functools

import jax
import numpy as np
from jax import lax

from jaxext._compat import Eqn, core
from jaxext._compiler.frontend import keys


def reciprocal(divisor: np.generic | None) -> np.floating | None:
    """The factor that takes the place of a divisor, if one does."""
    if not isinstance(divisor, np.floating) or divisor.itemsize < 4:
        return None
    tiny = np.finfo(divisor.dtype).tiny
    return np.reciprocal(divisor) if tiny <= abs(divisor) <= 1 / tiny else None


@functools.cache
def _product() -> Eqn:
    return jax.make_jaxpr(lax.mul)(np.float32(2), np.float32(2)).eqns[-1]


def as_product(eqn: Eqn) -> Eqn:
    """An equation, with no division by a literal. A piece serves any literal, and sees none."""
    if eqn.primitive is not lax.div_p or not isinstance(y := eqn.invars[1], core.Literal):
        return eqn
    shape, dtype = keys.raw_type(y.aval)
    if shape or not (factor := reciprocal(dtype.type(y.val))):
        return eqn
    operands = [eqn.invars[0], core.Literal(np.asarray(factor), y.aval)]
    return eqn.replace(primitive=lax.mul_p, params=_product().params, invars=operands)
