"""Define a JAX primitive and its rules, in the same way on every supported JAX."""

from jaxext._compat import ad, ad_util
from jaxext.extend._lowering import lower_fun
from jaxext.extend._primitive import Primitive
from jaxext.extend._tangents import (
    cotangent_ref,
    instantiate_zeros,
    is_linear,
    is_zero,
    wants,
    with_logs,
    zero_tangent,
)

Zero = ad_util.Zero
ValAccum, RefAccum, NullAccum = ad.ValAccum, ad.RefAccum, ad.NullAccum
del ad, ad_util

__all__ = [
    "NullAccum",
    "Primitive",
    "RefAccum",
    "ValAccum",
    "Zero",
    "cotangent_ref",
    "instantiate_zeros",
    "is_linear",
    "is_zero",
    "lower_fun",
    "wants",
    "with_logs",
    "zero_tangent",
]
