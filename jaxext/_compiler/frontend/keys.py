"""PRNG keys. The IR holds their raw data, which has trailing dimensions of its own."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxext import _compat
from jaxext._compat import Aval, Eqn
from jaxext._compiler.ir.types import Shape, Type

_STRUCTURAL = """
    broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather reshape rev select_n
    slice split squeeze stack transpose unstack
""".split()


def raw_type(aval: Aval) -> Type:
    """The type of the data of an array, or of what a ref holds."""
    return Type(*_compat.physical_type(aval))


def on_raw_data(eqn: Eqn) -> Callable | None:
    """What an equation on keys does to their raw data, unless it must stay a call."""
    impls = [_compat.key_impl(var.aval) for var in (*eqn.invars, *eqn.outvars)]
    impl = next(filter(None, impls), None)
    name, params = eqn.primitive.name, eqn.params
    if impl is None or len(impl.key_shape) != 1:
        return None

    def over(fn: Callable, batch: Shape) -> Callable:
        for _ in batch:
            fn = jax.vmap(fn)
        return fn

    batch = _compat.shape_of(eqn.invars[0]) if eqn.invars else ()
    if name == "random_seed":
        return over(impl.seed, batch)
    if name == "random_split":
        return over(lambda key: impl.split(key, params["shape"]), batch)
    if name == "random_bits" and params.get("num_streams", 1) == 1:
        return over(lambda key: impl.random_bits(key, params["bit_width"], params["shape"]), batch)
    if name == "raw_bits" and impl.raw_bits:
        return over(lambda key: impl.raw_bits(key, params["shape"]), batch)
    if name == "random_fold_in":
        batch = _compat.shape_of(eqn.outvars[0])
        return lambda keys, data: over(impl.fold_in, batch)(
            jnp.broadcast_to(keys, batch + impl.key_shape), jnp.broadcast_to(data, batch)
        )
    if name in _STRUCTURAL:
        if name == "gather":
            params = params | {"fill_value": 0}
        axes = tuple(-1 if key else None for key in impls[: len(eqn.invars)])
        return jax.vmap(lambda *args: eqn.primitive.bind(*args, **params), axes, -1)
    return None
