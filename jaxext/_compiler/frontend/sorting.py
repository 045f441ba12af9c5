"""`sort` and `top_k`, as a bitonic network of any length."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext.primitives import load


def total_order(x: Array) -> Array:
    """Integers in the order of floats, with `-0.0` below `0.0` and the NaNs at both ends."""
    if not jnp.issubdtype(x.dtype, np.floating):
        return x
    bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _take(x: Array, at: Array, axis: int) -> Array:
    """`x` with its lanes along an axis taken from the positions `at`."""
    lanes = [lax.broadcasted_iota(np.int32, x.shape, a) for a in range(x.ndim)]
    return load(jax.new_ref(x), (*lanes[:axis], at, *lanes[axis + 1 :]))


def _order(keys: Sequence[Array], axis: int) -> Array:
    """The stable permutation that sorts by integer keys, the first of which counts most.

    In each stage lane `i` meets lane `i ^ mask`, and the lower lane keeps the smaller item. So a
    lane past the end, which would hold the largest item, can simply be skipped.
    """
    n, masks = keys[0].shape[axis], []
    for bit in range((n - 1).bit_length()):
        masks += [(2 << bit) - 1, *(1 << low for low in reversed(range(bit)))]
    lane = lax.broadcasted_iota(np.int32, keys[0].shape, axis)

    def stage(items: list[Array], mask: Array) -> tuple[list[Array], None]:
        partner = jnp.where(lane ^ mask < n, lane ^ mask, lane)
        others, smaller = [_take(x, partner, axis) for x in items], False
        for x, other in zip(items[::-1], others[::-1], strict=True):
            smaller = jnp.where(x == other, smaller, other < x)
        swaps = smaller == (lane < partner)
        return [jnp.where(swaps, other, x) for x, other in zip(items, others, strict=True)], None

    return lax.scan(stage, [*keys, lane], jnp.array(masks, np.int32))[0][-1]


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
