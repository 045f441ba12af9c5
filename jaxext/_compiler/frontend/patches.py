"""A convolution of many channels as products: each image's patches, times the filters.

Arrays have two axes before their spatial ones, as `[image, channel, ...]`. In memory one is either
*planar* like that, or has its channels last. The code copies and multiplies in that order.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxext._compiler.analysis.work import LONG_ROW
from jaxext._compiler.ir.types import Shape
from jaxext.primitives import ds, load, store

_State = TypeVar("_State")
#: The cells of the patches that are copied out at a time, which then stay in cache.
_BAND_CELLS = 2**16
#: For each spatial axis, the zeros before, after and between its cells.
Padding = Sequence[tuple[int, int, int]]


class Slide(NamedTuple):
    """Positions along each spatial axis, and the cells between neighbours."""

    shape: Shape
    steps: Sequence[int]


class _Patches:
    """Those of some images, which are copied out in bands of so many `rows` of places."""

    def __init__(self, x: Array, padding: Padding, places: Slide, taps: Slide, is_planar: bool):
        (self.images, self.channels), (height, *row) = x.shape[:2], places.shape
        self.is_planar = is_planar or self.channels < LONG_ROW  # So few fill no vector.
        config = [(0, 0, 0), *padding]
        config.insert(1 if self.is_planar else len(config), (0, 0, 0))
        x = x if self.is_planar else jnp.moveaxis(x, 1, -1)
        self.ref = jax.new_ref(lax.pad(x, x.dtype.type(0), config) if np.any(config) else x)
        self.depth = self.channels * math.prod(taps.shape)
        most = min(max(_BAND_CELLS // (self.depth * math.prod(row)), 1), height)
        self.rows = next((n for n in range(most, most // 2, -1) if height % n == 0), most)
        self.places, self.taps = places, taps

    def fold(self, step: Callable[[Array, int, _State], _State], state: _State) -> _State:
        """Call `step(start, rows, state)` for each band."""
        count, rest = divmod(self.places.shape[0], self.rows)
        bounds = np.int32(0), np.int32(count)
        state = lax.fori_loop(*bounds, lambda k, x: step(k * self.rows, self.rows, x), state)
        return step(jnp.int32(count * self.rows), rest, state) if rest else state

    def band(self, start: Array, rows: int) -> Array:
        """It is `[image, place, channel and tap]`."""
        band = self.places._replace(shape=(rows, *self.places.shape[1:]))
        taps, rank = self.taps, len(self.taps.shape)
        if self.is_planar:
            shape = self.images, self.channels, *taps.shape, *band.shape
            channel, tap, place = 1, 2, 2 + rank
        else:
            shape = self.images, *band.shape, *taps.shape, self.channels
            place, tap, channel = 1, 1 + rank, 1 + 2 * rank

        def along(axis: int) -> Array:
            return lax.broadcasted_iota(np.int32, shape, axis)

        at = [
            along(place + a) * band.steps[a] + along(tap + a) * taps.steps[a] for a in range(rank)
        ]
        at[0] += start * band.steps[0]
        at.insert(0 if self.is_planar else rank, along(channel))
        cells = load(self.ref, (along(0), *at))
        if self.is_planar:
            return cells.reshape(self.images, self.depth, -1).mT
        return cells.reshape(self.images, -1, self.depth)


def _filtered(patches: _Patches, w: Array, places: Shape, is_planar: bool) -> Array:
    images, filters = patches.images, len(w)
    if is_planar:
        matrix, shape = w.reshape(filters, -1), (images, filters, *places)
    else:
        order = (0, 1), (-1, 0 if patches.is_planar else -2)
        matrix, shape = jnp.moveaxis(w, *order).reshape(-1, filters), (images, *places, filters)
    matrix, axis = jnp.broadcast_to(matrix, (images, *matrix.shape)), 1 + is_planar

    def band(start: Array, rows: int) -> Array:
        x = patches.band(start, rows)
        y = matrix @ x.mT if is_planar else x @ matrix
        return y.reshape(*shape[:axis], rows, *shape[axis + 1 :])

    def fill(start: Array, rows: int, _: None) -> None:
        store(ref, (*[slice(None)] * axis, ds(start, rows)), band(start, rows))

    if patches.rows < places[0]:
        ref = jax.new_ref(jnp.zeros(shape, w.dtype))
        patches.fold(fill, None)
        result = ref[...]
    else:
        result = band(jnp.int32(0), places[0])
    return result if is_planar else jnp.moveaxis(result, -1, 1)


def _correlated(patches: _Patches, terms: Array, is_planar: bool) -> Array:
    """The gradient of the filters, from the `terms` of each image and filter."""
    (images, filters), channels, taps = terms.shape[:2], patches.channels, patches.taps.shape
    terms = terms if is_planar else jnp.moveaxis(terms, 1, -1)

    def band(start: Array, rows: int) -> Array:
        y = lax.dynamic_slice_in_dim(terms, start, rows, 1 + is_planar)
        y = y.reshape(images, filters, -1).mT if is_planar else y.reshape(images, -1, filters)
        return patches.band(start, rows).mT @ y

    if patches.rows < patches.places.shape[0]:
        zeros = jnp.zeros((images, patches.depth, filters), terms.dtype)
        total = patches.fold(lambda start, rows, total: total + band(start, rows), zeros)
    else:
        total = band(jnp.int32(0), patches.rows)
    if patches.is_planar:
        return jnp.moveaxis(total.reshape(images, channels, *taps, filters).sum(0), -1, 1)
    return jnp.moveaxis(total.reshape(images, *taps, channels, filters).sum(0), (-2, -1), (0, 1))


def convolution(
    x: Array, w: Array, padding: Padding, places: Slide, window: Slide, is_planar: bool
) -> Array:
    """In the gradient of a filter, the window is the larger, and the channels are the images."""
    if math.prod(window.shape) > math.prod(places.shape):
        patches = _Patches(x.swapaxes(0, 1), padding, window, places, is_planar)
        return _correlated(patches, w.swapaxes(0, 1), is_planar)
    return _filtered(_Patches(x, padding, places, window, is_planar), w, places.shape, is_planar)
