"""Atomic read-modify-write and compare-and-swap, and their derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, PyTree, Shaped

from jaxext import _compat
from jaxext._compat import RefLike
from jaxext.extend import cotangent_ref, instantiate_zeros, is_zero, wants, zero_tangent
from jaxext.primitives import _rules, functional, indexing
from jaxext.primitives._operations import atomic_cas_p, atomic_rmw_p, masked_load_p, masked_swap_p
from jaxext.primitives._runs import Runs
from jaxext.primitives.functional import AtomicOpType

Mask = Bool[ArrayLike, "..."] | None
Old = Shaped[Array, "..."]


def atomic_rmw(
    ref: RefLike, idx: object, val: ArrayLike, *, mask: Mask = None, atomic_type: AtomicOpType
) -> Old:
    """Combine `val` into `ref[idx]` atomically, and return the old values.

    Every live lane applies once, even where indices repeat, and finds what the lanes before it
    left. A masked-off lane returns 0.

    ```python
    ref = jax.new_ref(jnp.zeros(3))
    jx.atomic_rmw(ref, jnp.array([0, 1, 1]), 1.0, atomic_type=jx.AtomicOpType.ADD)  # [0, 0, 1]
    ```
    """
    if not isinstance(atomic_type, AtomicOpType):
        raise TypeError(
            f"atomic_rmw: `atomic_type` is {atomic_type!r}. "
            "Pass a member of `jx.AtomicOpType`, such as `jx.AtomicOpType.ADD`."
        )
    op = atomic_type.value
    dtype = indexing.base_of(f"atomic_{op}", ref).dtype
    if op in ("and", "or", "xor") and jnp.issubdtype(dtype, np.inexact):
        raise TypeError(
            f"atomic_{op}: `ref` holds {dtype}, but a bitwise atomic needs integers or bools. "
            "Use an integer ref, and `jax.lax.bitcast_convert_type` if you mean a float's bits."
        )
    if op in ("max", "min") and jnp.issubdtype(dtype, np.complexfloating):
        raise TypeError(f"atomic_{op}: `ref` holds {dtype}, which has no order. Use a real ref.")
    args, params = _rules.operands(f"atomic_{op}", ref, idx, mask, val=val)
    return atomic_rmw_p.bind(*args, op=op, reverse=False, **params)


def atomic_add(ref: RefLike, idx: object, val: ArrayLike, *, mask: Mask = None) -> Old:
    """`ref[idx] += val` atomically. Returns the old values, as `atomic_rmw` does."""
    return atomic_rmw(ref, idx, val, mask=mask, atomic_type=AtomicOpType.ADD)


def atomic_max(ref: RefLike, idx: object, val: ArrayLike, *, mask: Mask = None) -> Old:
    """Keep the greater of `ref[idx]` and `val`. A tie shares the gradient evenly."""
    return atomic_rmw(ref, idx, val, mask=mask, atomic_type=AtomicOpType.MAX)


def atomic_min(ref: RefLike, idx: object, val: ArrayLike, *, mask: Mask = None) -> Old:
    """Keep the lesser of `ref[idx]` and `val`. A tie shares the gradient evenly."""
    return atomic_rmw(ref, idx, val, mask=mask, atomic_type=AtomicOpType.MIN)


def atomic_and(ref: RefLike, idx: object, val: ArrayLike, *, mask: Mask = None) -> Old:
    """`ref[idx] &= val` atomically. Returns the old values."""
    return atomic_rmw(ref, idx, val, mask=mask, atomic_type=AtomicOpType.AND)


def atomic_or(ref: RefLike, idx: object, val: ArrayLike, *, mask: Mask = None) -> Old:
    """`ref[idx] |= val` atomically. Returns the old values."""
    return atomic_rmw(ref, idx, val, mask=mask, atomic_type=AtomicOpType.OR)


def atomic_xor(ref: RefLike, idx: object, val: ArrayLike, *, mask: Mask = None) -> Old:
    """`ref[idx] ^= val` atomically. Returns the old values."""
    return atomic_rmw(ref, idx, val, mask=mask, atomic_type=AtomicOpType.XOR)


def atomic_xchg(ref: RefLike, idx: object, val: ArrayLike, *, mask: Mask = None) -> Old:
    """`ref[idx] = val` atomically. Returns the old values."""
    return atomic_rmw(ref, idx, val, mask=mask, atomic_type=AtomicOpType.XCHG)


def atomic_cas(ref: RefLike, cmp: ArrayLike, val: ArrayLike) -> Shaped[Array, ""]:
    """Write `val` to a scalar ref or view if it holds `cmp`, and return the old value.

    The comparison is `==`, except that NaN matches NaN.

    ```python
    locks = jax.new_ref(jnp.zeros(4, int))
    jax.jit(lambda locks: jx.atomic_cas(locks.at[2], 0, 1))(locks)  # 0: it was free, and is taken
    ```
    """
    if shape := indexing.resolve("atomic_cas", ref, ...)[1].shape:
        raise ValueError(
            f"atomic_cas: `ref` must be a scalar, but it has shape {shape}. "
            "Pass a view of one cell, as in `ref.at[i]`."
        )
    args, params = _rules.operands("atomic_cas", ref, ..., None, val=val, cmp=cmp)
    return atomic_cas_p.bind(*args, **params)


@atomic_rmw_p.def_jvp
def _rmw_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, op: str, **params: object
) -> tuple[PyTree, PyTree]:
    (ref, values, *where), (ref_dot, values_dot, *_) = primals, tangents
    tracked = _rules.tracks_tangent(f"atomic_{op}", ref, ref_dot, values_dot)
    old = atomic_rmw_p.bind(*primals, op=op, **params)
    if not tracked:
        return old, zero_tangent(old)
    values_dot = instantiate_zeros(values_dot)
    if op in ("add", "xchg"):
        linear = params | {"poison": False}
        return old, atomic_rmw_p.bind(ref_dot, values_dot, *where, op=op, **linear)

    def weights(runs: Runs) -> Array:
        """A cell's tangent is the mean over the values that tie for its extreme so far."""
        new, found = runs.sort(lax.stop_gradient(values)), runs.sort(lax.stop_gradient(old))
        beats = new > found if op == "max" else new < found
        joins = beats | (new == found)
        ties = runs.recur(np.int32(1), (~beats).astype(np.int32), joins.astype(np.int32))
        return jnp.where(joins, 1 / ties.astype(values.dtype), 0)

    return old, _blend(ref_dot, values_dot, where, params, weights)


def _blend(
    ref_dot: Any, values_dot: Any, where: Any, params: dict[str, Any], weigh: Callable[[Runs], Any]
) -> Any:
    """Move each cell's tangent towards each lane's in turn, by that lane's weight from 0 to 1.

    Returns the tangent that each lane found.
    """
    (mask, *indices), access = where, params["access"]
    common = _rules.for_tangents(params) | {"hints": ()}
    zeros = jnp.zeros_like(values_dot)
    if not access.size:
        return zeros
    start = masked_load_p.bind(ref_dot, zeros, *where, **common)
    with _compat.lenient_promotion():
        runs = Runs.of(ref_dot.shape, access, indices, mask)
        weight, start = weigh(runs), runs.sort(start)
        gain = jnp.where(weight == 0, 0, weight * runs.sort(values_dot))
        after = runs.recur(start, 1 - weight, gain)
        assert runs.live is not None  # `mask` is an operand, so it is there.
        found = jnp.where(runs.live, runs.unsort(runs.previous(after, start)), zeros)
    masked_swap_p.bind(ref_dot, runs.unsort(after), *where, **common)
    return found


@atomic_rmw_p.def_accumulating_transpose
def _rmw_transpose(
    ct: Array, ref: RefLike, values: Any, *where: Array, op: str, **params: object
) -> None:
    """`add` and `xchg` are their own transposes, with the lanes in the opposite order.

    For `add`, lane i finds `cell + sum(values[:i])`, so the cotangent of `values[i]` is the cell's
    plus those of the later lanes' old values: what lane i finds when the lanes run backwards.
    """
    if op not in ("add", "xchg"):
        raise TypeError(f"atomic_{op} is not linear, so it has no transpose. Use `jax.vjp`.")
    target, common = cotangent_ref(ref), _rules.for_tangents(params)
    operand = instantiate_zeros(ct)
    if op == "add" and is_zero(ct):
        found = masked_load_p.bind(target, operand, *where, hints=(), **common)
    else:
        reverse = not params["reverse"]
        found = atomic_rmw_p.bind(target, operand, *where, op=op, reverse=reverse, **common)
    if wants(values):
        values.accum(found)


@atomic_cas_p.def_jvp
def _cas_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], **params: object
) -> tuple[PyTree, PyTree]:
    (ref, _, mask, cmp, *indices), (ref_dot, values_dot, *_) = primals, tangents
    tracked = _rules.tracks_tangent("atomic_cas", ref, ref_dot, values_dot)
    old = atomic_cas_p.bind(*primals, **params)
    if not tracked:
        return old, zero_tangent(old)
    hit = functional.same_value(old, cmp).astype(old.dtype)
    values_dot = instantiate_zeros(values_dot)
    return old, _blend(ref_dot, values_dot, [mask, *indices], params, lambda runs: runs.sort(hit))
