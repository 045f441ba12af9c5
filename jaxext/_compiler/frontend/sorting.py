"""`sort` and `top_k`, by counting smaller items if the axis is short, and else by radix."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext.primitives import atomic_add, load, store

_LONGEST_COUNTED, _DIGIT_BITS = 256, 8


def total_order(x: Array) -> Array:
    """Integers in the order of floats, with `-0.0` below `0.0` and the NaNs at both ends."""
    if not jnp.issubdtype(x.dtype, np.floating):
        return x
    bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _at(positions: Array, axis: int) -> tuple[Array, ...]:
    """The coordinates that go to some positions along an axis, and stay along the others."""
    lanes = [lax.broadcasted_iota(np.int32, positions.shape, a) for a in range(positions.ndim)]
    return *lanes[:axis], positions, *lanes[axis + 1 :]


def _take(x: Array, at: Array, axis: int) -> Array:
    """`x` with its lanes along an axis taken from the positions `at`."""
    return load(jax.new_ref(x), _at(at, axis))


def _by_digit(state: Sequence[Array], shift: Array) -> tuple[list[Array], None]:
    """One pass of a radix sort along the last axis. An atomic takes its lanes in order."""
    key, axis = state[0], state[0].ndim - 1
    digits = _at(((key >> shift) & (2**_DIGIT_BITS - 1)).astype(np.int32), axis)
    counts = jax.new_ref(jnp.zeros((*key.shape[:-1], 2**_DIGIT_BITS), np.int32))
    ranks = atomic_add(counts, digits, jnp.ones(key.shape, np.int32))
    starts = lax.cumsum(counts[...], axis) - counts[...]
    targets = _at(load(jax.new_ref(starts), digits) + ranks, axis)
    moved = [jax.new_ref(jnp.zeros_like(x)) for x in state]
    for ref, x in zip(moved, state, strict=True):
        store(ref, targets, x)
    return [ref[...] for ref in moved], None


def _radix_order(keys: Sequence[Array], axis: int) -> Array:
    keys = [jnp.moveaxis(key, axis, -1) for key in keys]
    order = start = lax.broadcasted_iota(np.int32, keys[0].shape, keys[0].ndim - 1)
    for key in reversed(keys):
        key = key if order is start else _take(key, order, key.ndim - 1)
        unsigned = np.dtype(f"u{key.dtype.itemsize}")
        key = (key ^ np.iinfo(key.dtype).min if key.dtype.kind == "i" else key).astype(unsigned)
        shifts = jnp.arange(0, 8 * unsigned.itemsize, _DIGIT_BITS, dtype=unsigned)
        order = lax.scan(_by_digit, [key, order], shifts)[0][1]
    return jnp.moveaxis(order, -1, axis)


def _order(keys: Sequence[Array], axis: int) -> Array:
    """The stable permutation that sorts by integer keys, the first of which counts most."""
    if (n := keys[0].shape[axis]) > _LONGEST_COUNTED:
        return _radix_order(keys, axis)
    lane = lax.broadcasted_iota(np.int32, keys[0].shape, axis)

    def count(k: Array, ranks: Array) -> Array:
        is_before = k < lane
        for key in reversed(keys):
            other = lax.dynamic_slice_in_dim(key, k, 1, axis)
            is_before = (other < key) | ((other == key) & is_before)
        return ranks + is_before

    ranks = lax.fori_loop(np.int32(0), np.int32(n), count, jnp.zeros_like(lane))
    order = jax.new_ref(jnp.zeros_like(lane))
    store(order, _at(ranks, axis), lane)
    return order[...]


def sort(*xs: Array, dimension: int, num_keys: int, **_: object) -> list[Array]:
    """Both zeros are equal, and every NaN comes last."""
    keys = []
    for x in xs[:num_keys]:
        for part in (x.real, x.imag) if x.dtype.kind == "c" else (x,):
            if jnp.issubdtype(part.dtype, np.floating):
                part = jnp.where(part != part, np.nan, jnp.where(part == 0, 0, part))
            keys.append(total_order(part))
    order = _order(keys, dimension)
    return [_take(x, order, dimension) for x in xs]


def top_k(x: Array, *, k: int, axis: int = -1, **_: object) -> list[Array]:
    axis %= x.ndim
    order = _order([~total_order(x)], axis)
    return [lax.slice_in_dim(y, 0, k, axis=axis) for y in (_take(x, order, axis), order)]
