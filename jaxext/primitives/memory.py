"""Masked loads and stores, and their derivatives."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from jaxext import _compat
from jaxext._compat import RefLike
from jaxext.extend import ValAccum, cotangent_ref, instantiate_zeros, is_zero, wants, zero_tangent
from jaxext.extend._refs import save_output
from jaxext.primitives import _rules
from jaxext.primitives._operations import atomic_rmw_p, masked_load_p, masked_swap_p
from jaxext.primitives.atomic import Mask

_CHOICES = {
    "cache_modifier": (".ca", ".cg", ".cv"),
    "eviction_policy": ("evict_first", "evict_last"),
    "volatile": (True,),
}


def _hints(name: str, **hints: object) -> tuple[tuple[str, object], ...]:
    given = tuple((key, value) for key, value in hints.items() if value)
    for key, value in given:
        if value not in _CHOICES[key]:
            raise ValueError(
                f"{name}: `{key}` is {value!r}. Use one of {_CHOICES[key]}, or omit it."
            )
    return given


def load(
    ref: Any,
    idx: object,
    *,
    mask: Mask = None,
    other: ArrayLike | None = None,
    cache_modifier: str | None = None,
    eviction_policy: str | None = None,
    volatile: bool = False,
) -> Shaped[Array, "..."]:
    """Read `ref[idx]`.

    A lane that `mask` turns off touches no memory and yields `other`, or 0. A live lane out of
    range yields NaN, the integer minimum or False. The last three arguments are hints for a GPU.

    ```python
    ref = jax.new_ref(jnp.arange(4.0))
    jx.load(ref, jx.ds(2, 4), mask=jnp.arange(2, 6) < 4)  # [2, 3, 0, 0]
    ```
    """
    args, params = _rules.operands("load", ref, idx, mask, other=other)
    hints = _hints(
        "load", cache_modifier=cache_modifier, eviction_policy=eviction_policy, volatile=volatile
    )
    found = masked_load_p.bind(*args, hints=hints, **params)
    # A ref that holds a Python scalar gives weakly typed values, as `ref[...]` does.
    return _compat.weaken(found) if jax.typeof(args[0]).inner_aval.weak_type else found


def _swap(name: str, ref: RefLike, idx: object, val: ArrayLike, mask: Mask, evict: object) -> Array:
    args, params = _rules.operands(name, ref, idx, mask, val=val)
    return masked_swap_p.bind(*args, hints=_hints(name, eviction_policy=evict), **params)


def swap(
    ref: RefLike,
    idx: object,
    val: ArrayLike,
    *,
    mask: Mask = None,
    eviction_policy: str | None = None,
) -> Shaped[Array, "..."]:
    """Write as `store` does, and return what `load` would have read just before."""
    return _swap("swap", ref, idx, val, mask, eviction_policy)


def store(
    ref: RefLike,
    idx: object,
    val: ArrayLike,
    *,
    mask: Mask = None,
    eviction_policy: str | None = None,
) -> None:
    """Write `val` to `ref[idx]`.

    A lane that is masked off or out of range writes nothing. Where indices repeat, the last live
    lane wins, and it alone gets the gradient.
    """
    _swap("store", ref, idx, val, mask, eviction_policy)


save_output(masked_load_p, linear=True)


@masked_load_p.def_jvp
def _load_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], **params: object
) -> tuple[PyTree, PyTree]:
    (ref, _, mask, *indices), (ref_dot, other_dot, *_) = primals, tangents
    out = masked_load_p.bind(*primals, **params)
    out_dot = zero_tangent(out)
    if not jnp.issubdtype(out.dtype, jnp.inexact):
        return out, out_dot
    zeros = jnp.zeros_like(out)
    if _rules.has_tangent(ref) and not is_zero(ref_dot):
        out_dot = masked_load_p.bind(ref_dot, zeros, mask, *indices, **params | {"poison": False})
    if params["masked"] and not is_zero(other_dot):
        out_dot = jnp.where(mask, instantiate_zeros(out_dot), other_dot)
    return out, out_dot


@masked_load_p.def_accumulating_transpose
def _load_transpose(
    ct: Any, ref: RefLike, other: Any, mask: Any, *indices: Array, **params: object
) -> None:
    """A gather's transpose adds each lane into its cell."""
    if is_zero(ct):
        return
    if wants(ref):
        _scatter_back(ref, ct, mask, *indices, **_rules.for_tangents(params))
    if params["masked"] and wants(other):
        other.accum(jnp.where(mask, jnp.zeros_like(ct), ct))


def _scatter_back(accumulator: Any, ct: Any, *where: Array, **params: object) -> None:
    if isinstance(accumulator, ValAccum):
        raise NotImplementedError(
            f"load: jax {jax.__version__} cannot differentiate a `jax.checkpoint` with respect to "
            "a ref from outside it. Load the values outside, or upgrade JAX."
        )
    add = functools.partial(atomic_rmw_p.bind, op="add", reverse=False, **params)
    axes = _compat.varying_axes(jax.typeof(ct))
    if shared := tuple(sorted(axes - _compat.varying_axes(accumulator.aval), key=str)):
        # Several devices read one ref, so its cotangent is the sum of theirs.
        own = jax.new_ref(_compat.vary(jnp.zeros(accumulator.aval.shape, ct.dtype), axes))
        add(own, ct, *where)
        accumulator.accum(jax.lax.psum(own[...], shared))
    else:
        add(cotangent_ref(accumulator), ct, *where)


@masked_swap_p.def_jvp
def _swap_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], **params: object
) -> tuple[PyTree, PyTree]:
    (ref, _, *where), (ref_dot, values_dot, *_) = primals, tangents
    tracked = _rules.tracks_tangent("swap", ref, ref_dot, values_dot)
    old = masked_swap_p.bind(*primals, **params)
    if not tracked:
        return old, zero_tangent(old)
    values_dot = instantiate_zeros(values_dot)
    return old, masked_swap_p.bind(ref_dot, values_dot, *where, **params | {"poison": False})


@masked_swap_p.def_accumulating_transpose
def _swap_transpose(ct: Array, ref: RefLike, values: Any, *where: Array, **params: object) -> None:
    """A swap is a load and then a store. To transpose the store, exchange zeros in reverse lane
    order: the last live lane on each cell takes its cotangent, and the others find zero."""
    target, common = cotangent_ref(ref), _rules.for_tangents(params)
    zeros = jnp.zeros_like(instantiate_zeros(ct))
    taken = atomic_rmw_p.bind(target, zeros, *where, op="xchg", reverse=True, **common)
    if wants(values):
        values.accum(taken)
    if not is_zero(ct):
        atomic_rmw_p.bind(target, ct, *where, op="add", reverse=False, **common)
