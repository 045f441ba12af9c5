"""`sort` and `top_k`. A short axis is sorted by counting smaller items, and a long one by radix.

A few largest items are picked one by one.
"""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext.primitives import atomic_add, load, store

#: Counting takes as long as one pass of the radix sort, on an axis of this length.
_COUNTED_PER_PASS, _DIGIT_BITS = 96, 8
_LONGEST_COUNTED, _MOST_PICKED = 384, 64
#: An axis this short is permuted with selects, and never goes through memory.
_LONGEST_SELECTED = 6
#: On a longer axis, ties are broken after the count, and each turn of it takes several items.
_LONGEST_WITH_TIES, _AT_ONCE = 32, 4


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
    if (n := x.shape[axis]) > _LONGEST_SELECTED:
        return load(jax.new_ref(x), _at(at, axis))
    first, *others = (lax.slice_in_dim(x, k, k + 1, axis=axis) for k in range(n))
    taken = jnp.broadcast_to(first, at.shape)
    for k, other in enumerate(others, 1):
        taken = jnp.where(at == k, other, taken)
    return taken


def _by_digit(state: Sequence[Array], shift: Array) -> tuple[list[Array], None]:
    """One pass of a radix sort along the last axis. An atomic takes its lanes in order."""
    key, axis = state[0], state[0].ndim - 1
    digits = _at(((key >> shift) & (2**_DIGIT_BITS - 1)).astype(np.int32), axis)
    counts = jax.new_ref(jnp.zeros((*key.shape[:-1], 2**_DIGIT_BITS), np.int32))
    ranks = atomic_add(counts, digits, jnp.ones(key.shape, np.int32))
    starts = lax.cumsum(counts[...], axis) - counts[...]
    targets = load(jax.new_ref(starts), digits) + ranks
    return [_placed(x, targets, axis) for x in state], None


def _by_radix(key: Array, *others: Array) -> list[Array]:
    """Integer keys in order along the last axis, and other arrays in the same order."""
    unsigned = np.dtype(f"u{key.dtype.itemsize}")
    sign = key.dtype.type(np.iinfo(key.dtype).min if key.dtype.kind == "i" else 0)
    shifts = jnp.arange(0, 8 * unsigned.itemsize, _DIGIT_BITS, dtype=unsigned)
    found, *moved = lax.scan(_by_digit, [(key ^ sign).astype(unsigned), *others], shifts)[0]
    return [found.astype(key.dtype) ^ sign, *moved]


def _radix_order(keys: Sequence[Array], axis: int) -> Array:
    keys = [jnp.moveaxis(key, axis, -1) for key in keys]
    order = start = lax.broadcasted_iota(np.int32, keys[0].shape, keys[0].ndim - 1)
    for key in reversed(keys):
        _, order = _by_radix(key if order is start else _take(key, order, key.ndim - 1), order)
    return jnp.moveaxis(order, -1, axis)


def _is_long(key: Array, axis: int) -> bool:
    passes = 8 * key.dtype.itemsize // _DIGIT_BITS
    return key.shape[axis] > min(_COUNTED_PER_PASS * passes, _LONGEST_COUNTED)


def _ranks(keys: Sequence[Array], axis: int) -> Array:
    """How many items come before each, by a comparison of all pairs."""
    n, lane = keys[0].shape[axis], lax.broadcasted_iota(np.int32, keys[0].shape, axis)
    sees_ties = n <= _LONGEST_WITH_TIES

    def count(positions: Iterable[Array | int], ranks: Array) -> Array:
        for k in positions:
            is_before = k < lane if sees_ties else False
            for key in reversed(keys):
                other = lax.dynamic_slice_in_dim(key, k, 1, axis)
                is_before = (other < key) | ((other == key) & is_before)
            ranks = ranks + is_before
        return ranks

    ranks, at_once = jnp.zeros_like(lane), 1 if sees_ties else _AT_ONCE
    if n <= _LONGEST_SELECTED:
        return count(range(n), ranks)

    def turn(k: Array, ranks: Array) -> Array:
        return count((k * at_once + j for j in range(at_once)), ranks)

    ranks = lax.fori_loop(np.int32(0), np.int32(n // at_once), turn, ranks)
    ranks = count(range(n - n % at_once, n), ranks)
    if sees_ties:
        return ranks
    ties = jax.new_ref(jnp.zeros_like(lane))  # An atomic takes its lanes in order.
    return ranks + atomic_add(ties, _at(ranks, axis), jnp.ones_like(lane))


def _placed(x: Array, ranks: Array, axis: int) -> Array:
    """`x` with its lanes along an axis moved to the positions of a permutation."""
    if (n := x.shape[axis]) > _LONGEST_SELECTED:
        store(ref := jax.new_ref(jnp.zeros_like(x)), _at(ranks, axis), x)
        return ref[...]
    lane = lax.broadcasted_iota(np.int32, x.shape, axis)
    moved = jnp.broadcast_to(lax.slice_in_dim(x, 0, 1, axis=axis), x.shape)
    for k in range(1, n):
        item, rank = (lax.slice_in_dim(y, k, k + 1, axis=axis) for y in (x, ranks))
        moved = jnp.where(rank == lane, item, moved)
    return moved


def _order(keys: Sequence[Array], axis: int) -> Array:
    """The stable permutation that sorts by integer keys, the first of which counts most."""
    if _is_long(keys[0], axis):
        return _radix_order(keys, axis)
    return _placed(lax.broadcasted_iota(np.int32, keys[0].shape, axis), _ranks(keys, axis), axis)


def sort(*xs: Array, dimension: int, num_keys: int, **_: object) -> list[Array]:
    """Both zeros are equal, and every NaN comes last."""
    if xs[0].shape[dimension] <= 1:
        return list(xs)
    if len(xs) == 1 and xs[0].dtype.kind in "iu" and _is_long(xs[0], dimension):
        (found,) = _by_radix(jnp.moveaxis(xs[0], dimension, -1))
        return [jnp.moveaxis(found, -1, dimension)]
    keys = []
    for x in xs[:num_keys]:
        for part in (x.real, x.imag) if x.dtype.kind == "c" else (x,):
            if jnp.issubdtype(part.dtype, np.floating):
                part = jnp.where(part != part, np.nan, jnp.where(part == 0, 0, part))
            keys.append(total_order(part))
    if len(xs) == 1 and not _is_long(keys[0], dimension):
        return [_placed(xs[0], _ranks(keys, dimension), dimension)]
    order = _order(keys, dimension)
    return [_take(x, order, dimension) for x in xs]


def _pick_largest(key: Array, k: int, axis: int) -> Array:
    """The positions of the `k` largest integers. Of equal ones, the earlier comes first."""
    lane, limits = lax.broadcasted_iota(np.int32, key.shape, axis), np.iinfo(key.dtype)

    def pick(last: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        largest, position = last
        is_left = (key < largest) | ((key == largest) & (lane > position))
        largest = jnp.where(is_left, key, key.dtype.type(limits.min)).max(axis, keepdims=True)
        is_hit = is_left & (key == largest)
        position = jnp.where(is_hit, lane, np.int32(key.shape[axis])).min(axis, keepdims=True)
        return (largest, position), position.squeeze(axis)

    shape = [1 if a == axis else n for a, n in enumerate(key.shape)]
    start = jnp.full(shape, key.dtype.type(limits.max)), jnp.full(shape, -1, np.int32)
    return jnp.moveaxis(lax.scan(pick, start, length=k)[1], 0, axis)


def top_k(x: Array, *, k: int, axis: int = -1, **_: object) -> list[Array]:
    axis, key = axis % x.ndim, total_order(x)
    if 0 < k <= min(x.shape[axis] // 4, _MOST_PICKED) and key.dtype.kind in "iu":
        order = _pick_largest(key, k, axis)
    else:
        order = lax.slice_in_dim(_order([~key], axis), 0, k, axis=axis)
    return [_take(x, order, axis), order]
