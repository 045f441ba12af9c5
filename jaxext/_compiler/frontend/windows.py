"""Convolutions and pooling, on a view that has an axis for each axis of the window."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxext import _compat
from jaxext._compat import Jaxpr, Params, core
from jaxext._compiler.analysis.limits import MAX_TILE
from jaxext._compiler.frontend import patches
from jaxext._compiler.frontend.patches import Slide
from jaxext._compiler.ir.types import Shape, Type, widened
from jaxext.primitives import atomic_add, load
from jaxext.primitives.functional import identity_of

#: From so many channels in and out, a convolution is a product for each place in its window.
_CHANNELS = 4
#: With more channels out than this, and no groups, it is one product for the whole window.
THIN = 8
#: A fold over so few cells needs no loop.
_WRITTEN_OUT = 9

Arrays = Sequence[Array]


def _padded(
    x: Array, fill: ArrayLike, padding: Sequence[Sequence[int]], dilation: Sequence[int]
) -> Array:
    config = [(low, high, n - 1) for (low, high), n in zip(padding, dilation, strict=True)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), config) if np.any(config) else x


def _cells(
    places: Shape, window: Shape, strides: Sequence[int], dilation: Sequence[int]
) -> tuple[Array, ...]:
    """The coordinates of each cell of each window. The window's long axes come first."""
    taps = [a for a, n in enumerate(window) if n > 1]
    shape = *(window[a] for a in taps), *places

    def along(axis: int, step: int) -> Array:
        return lax.broadcasted_iota(np.int32, shape, axis) * step

    found = [along(len(taps) + a, step) for a, step in enumerate(strides)]
    for k, a in enumerate(taps):
        found[a] += along(k, dilation[a])
    return tuple(found)


def convolution(x: Array, w: Array, *, out: Type, **params: Any) -> Array:
    lhs, rhs, result = params["dimension_numbers"]
    x, w = (z.transpose(order).astype(widened(out.dtype)) for z, order in ((x, lhs), (w, rhs)))
    places, window = [out.shape[a] for a in result[2:]], w.shape[2:]
    groups = params["feature_group_count"] * params["batch_group_count"]
    if groups == 1 and len(w) > THIN and window and x.size and w.size and all(places):
        gaps = zip(params["padding"], params["lhs_dilation"], strict=True)
        padding = [(low, high, n - 1) for (low, high), n in gaps]
        slides = Slide((*places,), params["window_strides"]), Slide(window, params["rhs_dilation"])
        y = patches.convolution(x, w, padding, *slides, max(lhs[:2]) < len(lhs) - 1)
        return y.transpose(np.argsort(result)).astype(out.dtype)
    x = _padded(x, 0, [(0, 0)] * 2 + [*params["padding"]], (1, 1, *params["lhs_dilation"]))
    # Both become [group, channel, ...], and `x` has the batch in front.
    if params["batch_group_count"] > 1:
        x = jnp.swapaxes(x.reshape(groups, -1, *x.shape[1:]), 0, 1)
    else:
        x = x.reshape(len(x), groups, -1, *x.shape[2:])
    w = w.reshape(groups, -1, *w.shape[1:])
    strides, dilation = (1, 1, 1, *params["window_strides"]), (1, 1, 1, *params["rhs_dilation"])
    ref, own = jax.new_ref(x), (*x.shape[:3], *places)
    part = _fitting(window, math.prod(own) * w.shape[1])
    counts = [n // size for n, size in zip(window, part, strict=True)]
    cells = _cells(own, (1, 1, 1, *part), strides, dilation)

    def term(k: Array) -> Array:
        steps = jnp.unravel_index(k, counts)
        starts = [*[np.int32(0)] * 3, *(np.int32(n) * x for n, x in zip(part, steps, strict=True))]
        at = tuple(x + n * start for x, n, start in zip(cells, dilation, starts, strict=True))
        return _filtered(load(ref, at), lax.dynamic_slice(w, starts, (*w.shape[:3], *part)))

    if (count := math.prod(counts)) == 1:
        y = _filtered(load(ref, cells), w)
    else:
        zeros = jnp.zeros((*own[:2], w.shape[1], *places), w.dtype)
        y = lax.fori_loop(np.int32(0), np.int32(count), lambda k, y: y + term(k), zeros)
    return y.reshape(len(y), -1, *places).transpose(np.argsort(result)).astype(out.dtype)


def _fitting(window: Shape, cells: int) -> Shape:
    """A large part that divides a window, of which a tile can hold so many `cells` for each tap."""
    part = list(window)
    for a, n in enumerate(window):
        most = MAX_TILE // max(cells * math.prod(part[a + 1 :]) * math.prod(part[:a]), 1)
        if most < n:
            part[a] = max(size for size in range(1, max(most, 1) + 1) if n % size == 0)
    return tuple(part)


def _filtered(x: Array, w: Array) -> Array:
    """`x` is [taps..., batch, group, channel, places...], and `w` is [group, out, channel, ...]."""
    spatial = w.ndim - 3
    taps = tuple(range(x.ndim - w.ndim))
    w = jnp.moveaxis(w.reshape(*w.shape[:3], *x.shape[: len(taps)]), (0, 1, 2), (-3, -2, -1))
    if min(w.shape[-2:]) >= _CHANNELS:
        return jnp.einsum(x, [*taps, 40, 41, 42, ...], w, [*taps, 41, 43, 42], [40, 41, 43, ...])
    w = jnp.expand_dims(w, (len(taps), *range(w.ndim + 1, w.ndim + 1 + spatial)))
    return (jnp.expand_dims(x, len(taps) + 2) * w).sum((*taps, len(taps) + 3), w.dtype)


def _windows(x: Array, fill: ArrayLike, places: Shape, params: Params) -> Array:
    ones = (1,) * x.ndim
    x = _padded(x, fill, params["padding"], params.get("base_dilation", ones))
    layout = params["window_strides"], params.get("window_dilation", ones)
    return load(jax.new_ref(x), _cells(places, params["window_dimensions"], *layout))


def _is_worth_separating(shape: Shape, places: Shape, window: Sequence[int]) -> bool:
    """Whether windows overlap so much that a pass along each axis in turn reads far fewer cells."""
    passes = [n * math.prod((*places[: a + 1], *shape[a + 1 :])) for a, n in enumerate(window)]
    reads = sum(count for count, n in zip(passes, window, strict=True) if n > 1)
    return 0 < 2 * reads < math.prod(window) * math.prod(places)


def _by_axes(fn: str, reduce: Callable, x: Array, out: Type, params: Params) -> Array:
    idle = dict.fromkeys(("window_dimensions", "window_strides", "base_dilation"), 1)
    idle |= {"window_dilation": 1, "padding": (0, 0)}
    x = x.astype(widened(x.dtype))
    for a in range(x.ndim):
        own = {k: [n if d == a else idle[k] for d, n in enumerate(params[k])] for k in idle}
        if any(own[k][a] != idle[k] for k in idle):
            shape = *out.shape[: a + 1], *x.shape[a + 1 :]
            x = pool(fn, reduce, x, out=Type(shape, x.dtype), **own)
    return x.astype(out.dtype)


def pool(fn: str, reduce: Callable, x: Array, *, out: Type, **params: Any) -> Array:
    window, padding = list(params["window_dimensions"]), list(params["padding"])
    if _is_worth_separating(x.shape, out.shape, window):
        return _by_axes(fn, reduce, x, out, params)
    for a, (low, _) in enumerate(padding):  # One window that holds a whole axis needs no padding.
        is_dense = params["base_dilation"][a] == params["window_dilation"][a] == 1
        if is_dense and out.shape[a] == 1 and 0 <= low < low + x.shape[a] <= window[a]:
            window[a], padding[a] = x.shape[a], (0, 0)
    params |= {"window_dimensions": tuple(window), "padding": padding}
    cells = _windows(x, identity_of(fn, x.dtype), out.shape, params)
    return reduce(cells, tuple(range(cells.ndim - x.ndim)))


def _in_order(
    step: Callable[[Arrays, Arrays], Arrays], state: Arrays, xs: Arrays, rank: int
) -> Arrays:
    """Call `step` for each position along the first axes. A few are written out, and so fuse."""
    cells = xs[0].shape[:rank]
    if (count := math.prod(cells)) > _WRITTEN_OUT:
        rows = [x.reshape(count, *x.shape[rank:]) for x in xs]
        return lax.scan(lambda state, row: (step(state, row), None), state, rows)[0]
    return functools.reduce(step, ([x[at] for x in xs] for at in np.ndindex(cells)), state)


def _fold(xs: Arrays, starts: Arrays, axes: Sequence[int], jaxpr: Jaxpr) -> Arrays:
    """Reduce some axes with a function of scalars, in order."""
    shape = [n for a, n in enumerate(xs[0].shape) if a not in axes]
    xs = [jnp.moveaxis(x, axes, range(len(axes))) for x in xs]
    combine = core.jaxpr_as_fun(_compat.close_jaxpr(*_compat.open_jaxpr(jaxpr)))
    for _ in shape:
        combine = jax.vmap(combine)
    totals = [jnp.broadcast_to(x, shape) for x in starts]
    return _in_order(lambda totals, row: combine(*totals, *row), totals, xs, len(axes))


def reduce(*args: Array, jaxpr: Jaxpr, dimensions: Sequence[int], **_: object) -> Arrays:
    return _fold(args[: len(args) // 2], args[len(args) // 2 :], sorted(dimensions), jaxpr)


def reduce_window(*args: Array, out: Type, jaxpr: Jaxpr, **params: Any) -> Arrays:
    if params["consts"]:
        raise NotImplementedError("its function has constants")
    xs, starts = args[: len(args) // 2], args[len(args) // 2 :]
    cells = [_windows(x, start, out.shape, params) for x, start in zip(xs, starts, strict=True)]
    return _fold(cells, starts, range(cells[0].ndim - xs[0].ndim), jaxpr)


def select_and_scatter_add(terms: Array, x: Array, **params: Any) -> Array:
    """The gradient of pooling: each term goes to the cell that its window's scan ends on."""
    keeps, window = params["select_prim"], params["window_dimensions"]
    fill = identity_of("max" if keeps is lax.ge_p else "min", x.dtype)
    cells = _windows(x, fill, terms.shape, params)

    def step(state: Arrays, item: Arrays) -> Arrays:
        stays = keeps.bind(state[0], item[0])
        return [jnp.where(stays, old, new) for old, new in zip(state, item, strict=True)]

    taps = cells.shape[: cells.ndim - x.ndim]
    numbers = jnp.arange(math.prod(taps), dtype=np.int32).reshape(taps)
    start = [cells[(0,) * len(taps)], jnp.zeros(terms.shape, np.int32)]
    chosen = _in_order(step, start, [cells, numbers], len(taps))[1]
    at, is_inside, total = [], True, jax.new_ref(jnp.zeros_like(x))
    for a, (low, _high) in enumerate(params["padding"]):
        cell = lax.broadcasted_iota(np.int32, terms.shape, a) * params["window_strides"][a] - low
        if window[a] > 1:
            cell += chosen // math.prod(window[a + 1 :]) % window[a]
        at.append(cell)
        is_inside &= (cell >= 0) & (cell < x.shape[a])
    atomic_add(total, tuple(at), terms, mask=is_inside)
    return total[...]
