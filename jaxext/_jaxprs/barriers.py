"""Keep XLA from doing early what would then take memory for longer."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxext import _compat
from jaxext._jaxprs.masks import Mask
from jaxext._jaxprs.tracing import is_inexact, is_on_host

_Tree = TypeVar("_Tree")


def _varying(x: Array) -> frozenset:
    return _compat.varying_axes(jax.typeof(x))


def together(values: Sequence[Array]) -> list[Array]:
    """A barrier that changes no type. In `shard_map`, one of jax 0.10 makes all vary alike."""
    groups: dict[frozenset, list[int]] = {}
    for k, x in enumerate(values):
        groups.setdefault(_varying(x), []).append(k)
    found = {}
    for group in groups.values():
        passed = jax.lax.optimization_barrier([values[k] for k in group])
        found.update(zip(group, passed, strict=True))
    return [found[k] for k in range(len(values))]


def _scalar_from(x: Array) -> Array:
    """An array with explicit sharding cannot be indexed."""
    return jnp.sum(x) if any(jax.typeof(x).sharding.spec) else jnp.ravel(x)[0]


def fence(values: Sequence[Array], after: Sequence[Array], is_cheap: Mask) -> list[Array]:
    """`values`, which XLA may not use before it has `after`, nor take for what they were.

    Where XLA ignores barriers, the values pass through a test that always holds. That may copy
    them, so it is only done to those for which it `is_cheap`.
    """
    if values and _compat.keeps_barriers():
        return list(jax.lax.optimization_barrier((list(values), list(after)))[0])
    signals = [x for x in after if jnp.size(x) and jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    if not signals or not any(is_cheap):
        return list(values)
    first = sum(_scalar_from(x).astype(jnp.float32) for x in signals)
    holds = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(first), jnp.int32) | 1 != 0
    return [
        _compat.weak_as(jnp.where(holds, x, jnp.zeros_like(x)), jax.typeof(x))
        if cheap and _varying(holds) <= _varying(x)
        else x
        for x, cheap in zip(values, is_cheap, strict=True)
    ]


def late(zeros: _Tree, after: PyTree) -> _Tree:
    """Empty buffers that come after some values. XLA would make them all as the program starts."""
    signals = [
        x for x in jax.tree.leaves(after) if is_inexact(t := jax.typeof(x)) and not is_on_host(t)
    ]

    def one(x: Array) -> Array:
        aval = jax.typeof(x)
        usable = [y for y in signals if _varying(y) <= _varying(x)]
        if not usable or not is_inexact(aval) or is_on_host(aval):
            return x
        (holds,) = fence([jnp.array(True)], jax.lax.stop_gradient(usable), [True])
        return _compat.weak_as(jnp.where(holds, x, jnp.ones_like(x)), aval)

    return jax.tree.map(one, zeros)
