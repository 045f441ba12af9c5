"""Primitives that JAX itself writes with other primitives when it lowers them.

Its own definitions give its own bits. Those with loops are applied to each element under `vmap`,
so that no element waits for another, and the axes of a batch stay apart.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxext import _compat
from jaxext._compat import Eqn, Jaxpr, core
from jaxext._compiler.frontend import keys
from jaxext._compiler.frontend.reader import specialize, trace
from jaxext._compiler.ir.nodes import Value
from jaxext._compiler.ir.primitive import SOLVES, BoundPrimitive

_ITERATIVE = "igamma igamma_grad_a igammac random_gamma_grad regularized_incomplete_beta".split()
NAMES = [*_ITERATIVE, "random_gamma", "random_poisson"]
#: How the primitives of `jax.experimental.sparse` begin.
_SPARSE = "bcoo_", "bcsr_", "coo_", "csr_"


def _each(fn: Callable, rank: int) -> Callable:
    for _ in range(rank):
        fn = jax.vmap(fn)
    return fn


def _elementwise(fn: Callable, *args: Array, **params: object) -> Array:
    args = tuple(jnp.broadcast_arrays(*args))
    return _each(functools.partial(fn, **params), args[0].ndim)(*args)


def _gamma(key: Array, alpha: Array, *, log_space: bool, **_: object) -> Array:
    shape = alpha.shape[key.ndim :]
    if jax.config.jax_threefry_partitionable and str(jax.random.key_impl(key)) == "threefry2x32":
        keys = _each(lambda key: jax.random.split(key, shape), key.ndim)(key)  # With no reshape.
    else:
        keys = _each(lambda key: jax.random.split(key, math.prod(shape)), key.ndim)(key)
    draw = functools.partial(_compat.sampler("_gamma_one"), log_space=log_space)
    return _each(draw, alpha.ndim)(keys.reshape(alpha.shape), alpha)


def _poisson(key: Array, rate: Array, *, dtype: object, **_: object) -> Array:
    return _compat.sampler("_poisson_impl_local")(key, rate, dtype=dtype)


def definition(primitive: core.Primitive) -> Callable | None:
    """A function of a primitive's operands and parameters that does what it does on a CPU."""
    name, fn = primitive.name, _compat.lowered_function(primitive)
    if name == "random_gamma":
        return _gamma
    if name == "random_poisson":
        return _poisson
    if name == "random_gamma_grad":
        fn = _compat.gamma_derivative
    return functools.partial(_elementwise, fn) if fn and name in _ITERATIVE else fn


def hidden_jaxpr(eqn: Eqn) -> Jaxpr | None:
    """What XLA runs for a solver of Lineax's or a sparse product. Its equation does not show it."""
    name = eqn.primitive.name
    if name not in SOLVES and not name.startswith(_SPARSE):
        return None
    fn, written = BoundPrimitive(eqn), definition(eqn.primitive)
    body = fn.implement if fn.is_marker else written and specialize(fn.through, written)
    return body and trace(body, *(Value(*keys.raw_type(x.aval)) for x in eqn.invars))
