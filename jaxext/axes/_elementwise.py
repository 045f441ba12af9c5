"""Elementwise maths, broadcast by name."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jaxext.axes._array import NamedArray, NamedOrScalar, apply


def _lift(function: Callable, name: str) -> Callable[..., NamedArray]:
    def lifted(*operands: NamedOrScalar, **kwargs: PyTree) -> NamedArray:
        return apply(function, *operands, **kwargs)

    lifted.__name__ = lifted.__qualname__ = name
    lifted.__doc__ = f"JAX's `{name}` on named arrays and scalars, broadcast by name."
    return lifted


def where(condition: NamedOrScalar, x: NamedOrScalar, y: NamedOrScalar) -> NamedArray:
    """`x` where `condition` holds and `y` elsewhere, all three broadcast by name."""
    return apply(lambda x, y, condition: jnp.where(condition, x, y), x, y, condition)


def clip(
    array: NamedOrScalar, a_min: NamedOrScalar | None = None, a_max: NamedOrScalar | None = None
) -> NamedArray:
    """Limit `array` to a range. A bound of None is no bound."""
    array = apply(jnp.asarray, array) if a_min is None else maximum(array, a_min)
    return array if a_max is None else minimum(array, a_max)


abs = _lift(jnp.abs, "abs")
add = _lift(jnp.add, "add")
arccos = _lift(jnp.arccos, "arccos")
arcsin = _lift(jnp.arcsin, "arcsin")
arctan = _lift(jnp.arctan, "arctan")
arctan2 = _lift(jnp.arctan2, "arctan2")
ceil = _lift(jnp.ceil, "ceil")
cos = _lift(jnp.cos, "cos")
cosh = _lift(jnp.cosh, "cosh")
divide = _lift(jnp.divide, "divide")
equal = _lift(jnp.equal, "equal")
exp = _lift(jnp.exp, "exp")
exp2 = _lift(jnp.exp2, "exp2")
expm1 = _lift(jnp.expm1, "expm1")
floor = _lift(jnp.floor, "floor")
floor_divide = _lift(jnp.floor_divide, "floor_divide")
greater = _lift(jnp.greater, "greater")
greater_equal = _lift(jnp.greater_equal, "greater_equal")
isfinite = _lift(jnp.isfinite, "isfinite")
isinf = _lift(jnp.isinf, "isinf")
isnan = _lift(jnp.isnan, "isnan")
less = _lift(jnp.less, "less")
less_equal = _lift(jnp.less_equal, "less_equal")
log = _lift(jnp.log, "log")
log10 = _lift(jnp.log10, "log10")
log1p = _lift(jnp.log1p, "log1p")
log2 = _lift(jnp.log2, "log2")
logaddexp = _lift(jnp.logaddexp, "logaddexp")
logical_and = _lift(jnp.logical_and, "logical_and")
logical_not = _lift(jnp.logical_not, "logical_not")
logical_or = _lift(jnp.logical_or, "logical_or")
logical_xor = _lift(jnp.logical_xor, "logical_xor")
maximum = _lift(jnp.maximum, "maximum")
minimum = _lift(jnp.minimum, "minimum")
mod = _lift(jnp.mod, "mod")
multiply = _lift(jnp.multiply, "multiply")
negative = _lift(jnp.negative, "negative")
not_equal = _lift(jnp.not_equal, "not_equal")
power = _lift(jnp.power, "power")
reciprocal = _lift(jnp.reciprocal, "reciprocal")
round = _lift(jnp.round, "round")
sign = _lift(jnp.sign, "sign")
sin = _lift(jnp.sin, "sin")
sinh = _lift(jnp.sinh, "sinh")
sqrt = _lift(jnp.sqrt, "sqrt")
square = _lift(jnp.square, "square")
subtract = _lift(jnp.subtract, "subtract")
tan = _lift(jnp.tan, "tan")
tanh = _lift(jnp.tanh, "tanh")

erf = _lift(jax.lax.erf, "erf")
rsqrt = _lift(jax.lax.rsqrt, "rsqrt")
stop_gradient = _lift(jax.lax.stop_gradient, "stop_gradient")

elu = _lift(jax.nn.elu, "elu")
gelu = _lift(jax.nn.gelu, "gelu")
leaky_relu = _lift(jax.nn.leaky_relu, "leaky_relu")
log_sigmoid = _lift(jax.nn.log_sigmoid, "log_sigmoid")
relu = _lift(jax.nn.relu, "relu")
sigmoid = _lift(jax.nn.sigmoid, "sigmoid")
silu = _lift(jax.nn.silu, "silu")
softplus = _lift(jax.nn.softplus, "softplus")
