"""PRNG keys. The IR holds their raw data, which has trailing dimensions of its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxext._compat import core
from jaxext._compiler.ir.evaluate import is_key
from jaxext._compiler.ir.nodes import Type

_STRUCTURAL = """
    broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather reshape rev select_n
    slice split squeeze stack transpose unstack
""".split()


def raw_type(aval: Any) -> Type:
    aval = core.physical_aval(aval)
    return Type(tuple(aval.shape), aval.dtype)


def impl_of(aval: Any) -> Any:
    """The generator of a key type, or `None` for any other type."""
    return aval.dtype._impl if is_key(aval.dtype) else None


def on_raw_data(eqn: Any) -> Callable[..., Any] | None:
    """What an equation on keys does to their raw data, unless it must stay a call."""
    impls = [impl_of(var.aval) for var in (*eqn.invars, *eqn.outvars)]
    impl: Any = next(filter(None, impls), None)
    name, params = eqn.primitive.name, eqn.params
    if impl is None or len(impl.key_shape) != 1:
        return None

    def over(fn: Callable[..., Any], batch: tuple[int, ...], *args: Any) -> Any:
        for _ in batch:
            fn = jax.vmap(fn)
        return fn(*args)

    batch = eqn.invars[0].aval.shape if eqn.invars else ()
    if name == "random_seed":
        return lambda seeds: over(impl.seed, batch, seeds)
    if name == "random_split":
        return lambda keys: over(lambda key: impl.split(key, params["shape"]), batch, keys)
    if name == "random_bits" and params.get("num_streams", 1) == 1:
        bits = lambda key: impl.random_bits(key, params["bit_width"], params["shape"])
        return lambda keys: over(bits, batch, keys)
    if name == "raw_bits" and impl.raw_bits:
        return lambda keys: over(lambda key: impl.raw_bits(key, params["shape"]), batch, keys)
    if name == "random_fold_in":
        batch = eqn.outvars[0].aval.shape
        return lambda keys, data: over(
            impl.fold_in,
            batch,
            jnp.broadcast_to(keys, batch + impl.key_shape),
            jnp.broadcast_to(data, batch),
        )
    if name in _STRUCTURAL:
        if name == "gather":
            params = params | {"fill_value": 0}
        axes = tuple(-1 if key else None for key in impls[: len(eqn.invars)])
        return jax.vmap(lambda *args: eqn.primitive.bind(*args, **params), axes, -1)
    return None
