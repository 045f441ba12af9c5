"""What each memory operation means, as a pure function of arrays."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Shaped

from jaxext.primitives._access import Access, Dim, both
from jaxext.primitives._runs import Runs
from jaxext.primitives._windows import Box, Indices, Mask, Windows, is_injective

Values = Shaped[Array, "..."]


class AtomicOpType(enum.Enum):
    """The operation of `atomic_rmw`."""

    XCHG = "xchg"
    ADD = "add"
    MAX = "max"
    MIN = "min"
    AND = "and"
    OR = "or"
    XOR = "xor"


COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "xchg": lambda old, new: new,
    "add": jnp.add,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
}
_SCATTER = {"add": lax.scatter_add, "max": lax.scatter_max, "min": lax.scatter_min}
_REDUCE = {"add": jnp.sum, "max": jnp.max, "min": jnp.min}


def poison_of(dtype: DTypeLike) -> np.ndarray:
    """What a live lane reads when it is out of range."""
    if jnp.issubdtype(dtype, np.inexact):
        return np.array(np.nan, dtype)
    return np.array(jnp.iinfo(dtype).min if jnp.issubdtype(dtype, np.integer) else 0, dtype)


def identity_of(op: str, dtype: DTypeLike) -> np.ndarray:
    """The value that `op` combines with any other without changing it."""
    if op == "and" or (op == "min" and dtype == np.bool_):
        return np.invert(np.zeros((), dtype))
    if op == "mul":
        return np.ones((), dtype)
    if op not in ("max", "min") or dtype == np.bool_:
        return np.zeros((), dtype)
    if jnp.issubdtype(dtype, np.integer):
        return np.array(jnp.iinfo(dtype).min if op == "max" else jnp.iinfo(dtype).max, dtype)
    top = np.inf if np.isinf(np.array(np.inf, dtype)) else float(jnp.finfo(dtype).max)
    return np.array(-top if op == "max" else top, dtype)


def same_value(a: Values, b: Values) -> Values:
    """The comparison of `atomic_cas`: `==`, except that NaN matches NaN."""
    return (a == b) | ((a != a) & (b != b))


def _fill_in(values: Values, valid: Mask, mask: Mask, other: Any, poison: bool) -> Values:
    """Give the lanes that touched no memory their values."""
    zero = np.zeros((), values.dtype)
    if valid is not None:
        values = jnp.where(valid, values, poison_of(values.dtype) if poison else zero)
    return values if mask is None else jnp.where(mask, values, zero if other is None else other)


def _fetch(array: Values, access: Access, indices: Indices) -> tuple[Values, Mask]:
    if not array.size or not access.size:
        return jnp.zeros(access.shape, array.dtype), jnp.zeros((), bool)
    if box := Box.find(array.shape, access, indices):
        return jnp.broadcast_to(box.extract(box.region(array)), access.shape), box.valid
    windows = Windows.find(array.shape, access, indices)
    return windows.gather(array), windows.valid


def read(
    array: Values, access: Access, indices: Indices, mask: Mask = None, other: object = None,
    poison: bool = True,
) -> Values:  # fmt: skip
    """The value of each lane. Without `poison`, a live lane out of range reads 0."""
    return _fill_in(*_fetch(array, access, indices), mask, other, poison)


def update(
    op: str, array: Values, access: Access, indices: Indices, values: Values, mask: Mask = None,
    *, reverse: bool = False, injective: bool = False,
) -> Values:  # fmt: skip
    """The array after every live lane has applied `op`, in lane order or its reverse.

    `injective` promises that no two live lanes share a cell.
    """
    if not array.size or not access.size:
        return array
    if not array.ndim:
        cell = Access(access.shape, (Dim(0, (0,) * len(access.shape)),))
        return update(op, array[None], cell, (), values, mask, reverse=reverse)[0]
    values = jnp.broadcast_to(values, access.shape)
    if array.dtype == np.bool_:
        op = {"add": "max", "or": "max", "and": "min"}.get(op, op)
    injective = injective or is_injective(access, indices)
    if op in _REDUCE and not injective:
        access, values, mask = _reduce_repeats(op, access, indices, values, mask)
        injective = is_injective(access, indices)

    box = Box.find(array.shape, access, indices)
    if box and is_injective(access, indices):
        live, region = both(mask, box.valid), box.region(array)
        new = COMBINE[op](region, box.embed(values))
        if live is not None or region.size > access.size:
            hit = box.embed(jnp.broadcast_to(True if live is None else live, access.shape))
            new = jnp.where(hit, new, region)
        return box.replace(array, new)

    if op in _SCATTER:
        windows = Windows.find(array.shape, access, indices)
        if mask is not None and np.broadcast_shapes(mask.shape, windows.outer) != windows.outer:
            values, mask = jnp.where(mask, values, identity_of(op, array.dtype)), None
        return windows.scatter(_SCATTER[op], array, values, both(mask, windows.valid))

    # XLA has no scatter for `op`, so find each cell's final value, and let its last lane write it.
    varying = [] if mask is None else [mask]
    if op != "xchg":
        varying = [values]
    windows = Windows.find(array.shape, access, indices, varying, overlap=injective)
    live = both(mask, windows.valid)
    if op != "xchg" or not injective:
        sizes = [array.shape[d] for d in windows.starts]
        runs = Runs(windows.outer, sizes, list(windows.starts.values()), live, reverse)
        live = both(live, runs.unsort(runs.last))
        if op != "xchg":
            start = runs.sort(windows.gather(array))
            values = runs.unsort(runs.accumulate(COMBINE[op], start, runs.sort(values)))
    return windows.scatter(lax.scatter, array, values, live)


def _reduce_repeats(
    op: str, access: Access, indices: Indices, values: Values, mask: Mask
) -> tuple[Access, Values, Mask]:
    """Combine the lanes along each axis that moves no coordinate."""
    if not (still := access.still_axes(indices)):
        return access, values, mask
    if mask is not None:
        values = jnp.where(mask, values, identity_of(op, values.dtype))
    values = _REDUCE[op](values, axis=still, keepdims=True).astype(values.dtype)
    return Access(values.shape, access.dims), values, None


def old_values(
    op: str, array: Values, access: Access, indices: Indices, values: Values, mask: Mask = None,
    *, reverse: bool = False, poison: bool = True, injective: bool = False,
) -> Values:  # fmt: skip
    """What each lane of an atomic finds in its cell, after the lanes before it."""
    found, valid = _fetch(array, access, indices)
    if array.size and access.size and not (injective or is_injective(access, indices)):
        runs = Runs.of(array.shape, access, indices, mask, reverse)
        start, after = runs.sort(found), runs.sort(values)
        if op != "xchg":
            after = runs.accumulate(COMBINE[op], start, after)
        found = runs.unsort(runs.previous(after, start))
    return _fill_in(found, valid, mask, None, poison)


def compare_and_swap(
    array: Values, access: Access, indices: Indices, expected: Values, values: Values,
    mask: Mask = None,
) -> tuple[Values, Values]:  # fmt: skip
    """The array after each lane's compare-and-swap, in lane order, and the old values."""
    if not array.size or not access.size or is_injective(access, indices):
        old = read(array, access, indices, mask)
        hit = both(mask, same_value(old, expected))
        return update("xchg", array, access, indices, values, hit), old
    cell = Access((), (Dim(0, (), dynamic=True),) * array.ndim)

    def lane(array: Values, operands: Sequence[Array]) -> tuple[Values, Values]:
        expected, value, live, *at = operands
        return compare_and_swap(array, cell, at, expected, value, live)

    coordinates, _ = access.coordinates(array.shape, indices)
    operands = [expected, values, True if mask is None else mask, *coordinates]
    array, old = lax.scan(
        lane, array, [jnp.broadcast_to(x, access.shape).ravel() for x in operands]
    )
    return array, old.reshape(access.shape)
