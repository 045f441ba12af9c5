"""Reordering, renaming, joining and splitting axes."""

import functools
import math
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxext.axes._axis import (
    Axis,
    AxisSelection,
    AxisSelector,
    AxisSpec,
    as_axes,
    as_selector,
    as_selectors,
    describe,
    name_of,
)
from jaxext.axes._indexing import getitem
from jaxext.axes._named import N, Named, aligned, as_named, axes_of, dimension
from jaxext.axes._placement import by_name


def rearrange(array: N, axes: Sequence[AxisSelector | EllipsisType]) -> N:
    """Put the axes in the given order. One `...` stands for the rest, in their present order."""
    order: list[Any] = list(axes) if isinstance(axes, list | tuple) else [*as_selectors(axes)]
    if sum(axis is ... for axis in order) > 1:
        raise ValueError("`axes` may hold at most one `...`.")
    listed = [dimension(array, axis) for axis in as_selectors([a for a in order if a is not ...])]
    rest = [dim for dim in range(array.ndim) if dim not in listed]
    if ... in order:
        gap = order.index(...)
        listed[gap:gap] = rest
    elif rest:
        raise ValueError(
            f"`axes` leaves out {describe([array.axes[dim] for dim in rest])}. "
            "List every axis, or add `...` for the rest."
        )
    return type(array)(jnp.transpose(array.array, listed), [array.axes[dim] for dim in listed])


def rename(array: N, renames: Mapping[AxisSelector, AxisSelector]) -> N:
    """Give axes new names, as in `rename(x, {"pos": "key_pos"})`."""
    axes: list[AxisSelector] = list(axes_of(array))
    for old, new in renames.items():
        axes[dimension(array, old)] = new
    return type(array)(array.array, axes)


def broadcast_to(array: N | ArrayLike, axes: AxisSpec) -> N:
    """Repeat `array` so that it has exactly `axes`, in that order."""
    x, target = as_named(array), as_axes(axes)
    return type(x)(jnp.broadcast_to(aligned(x, target), [a.size for a in target]), target)


def broadcast_axis(array: N | ArrayLike, axis: AxisSpec) -> N:
    """Repeat `array` along those of the given axes that it lacks, which go in front."""
    own = axes_of(array)
    return broadcast_to(array, (*(a for a in as_axes(axis) if a not in own), *own))


class _Renamed:
    """An array with one name changed, which may be that of another axis."""

    def __init__(self, x: Named, old: str | None, new: str) -> None:
        self.array = x.array
        self.axis_names = tuple(new if name == old else name for name in x.axis_names)


def flatten_axes(array: N, old_axes: AxisSelection, new_axis: AxisSelector) -> N:
    """Merge `old_axes`, the first varying slowest, into one axis where the earliest lay."""
    dims = [dimension(array, axis) for axis in as_selectors(old_axes)]
    merged = [array.axes[dim] for dim in dims]
    rest = [axis for axis in array.axes if axis not in merged]
    before, after = rest[: min(dims, default=0)], rest[min(dims, default=0) :]
    shape = [a.size for a in before] + [math.prod(a.size for a in merged)] + [a.size for a in after]
    axes = [*before, Axis(name_of(new_axis), shape[len(before)]), *after]
    # The new axis lies where its slowest part did.
    like = _Renamed(array, merged[0].name if merged else None, name_of(new_axis))
    flat = by_name(axes, [like], jnp.reshape, aligned(array, [*before, *merged, *after]), shape)
    return type(array)(flat, [*before, new_axis, *after])


def unflatten_axis(array: N, axis: AxisSelector, new_axes: AxisSpec) -> N:
    """Split `axis` into `new_axes`, the first varying slowest."""
    dim, parts = dimension(array, axis), as_axes(new_axes)
    if math.prod(part.size for part in parts) != array.axes[dim].size:
        raise ValueError(
            f"The sizes of `new_axes` {describe(parts)} must multiply to {array.axes[dim]}."
        )
    axes = (*array.axes[:dim], *parts, *array.axes[dim + 1 :])
    like = _Renamed(array, name_of(axis), parts[0].name if parts else name_of(axis))
    return type(array)(
        by_name(axes, [like], jnp.reshape, array.array, [a.size for a in axes]), axes
    )


def _in_common_order(arrays: Sequence[N]) -> list[N]:
    if not arrays:
        raise ValueError("`arrays` is empty. Pass at least one array.")
    for number, array in enumerate(arrays):
        if {a.name for a in axes_of(array)} != {a.name for a in axes_of(arrays[0])}:
            raise ValueError(
                f"arrays[{number}] has axes {describe(array.axes)}, but arrays[0] has "
                f"{describe(arrays[0].axes)}. Give them the same axes, with broadcast_to."
            )
    return [rearrange(array, arrays[0].axis_names) for array in arrays]


def stack(axis: AxisSelector, arrays: Sequence[N | ArrayLike]) -> N:
    """Join arrays with the same axes along a new axis, which goes in front."""
    parts: list[N] = _in_common_order([as_named(array) for array in arrays])
    axes = parts[0].axes
    found = [Axis(name_of(axis), len(parts)), *axes]
    stacked = by_name(found, parts, jnp.stack, [aligned(part, axes) for part in parts])
    return type(parts[0])(stacked, (axis, *axes))


def concatenate(axis: AxisSelector, arrays: Sequence[N]) -> N:
    """Join arrays along an axis that they all have. A sized `axis` is that of the result."""
    parts = list(arrays)
    dim = dimension(parts[0], name_of(axis)) if parts else 0
    parts = _in_common_order(parts)
    axes: list[AxisSelector] = list(parts[0].axes)
    axes[dim] = name_of(axis)
    plain = [Named(part.array, axes).array for part in parts]
    axes[dim] = as_selector(axis)
    found = list(parts[0].axes)
    found[dim] = found[dim].resize(sum(x.shape[dim] for x in plain))
    return type(parts[0])(by_name(found, parts, jnp.concatenate, plain, dim), axes)


def split(array: N, axis: AxisSelector, new_axes: Sequence[Axis]) -> list[N]:
    """Cut `axis` into consecutive pieces, one for each of `new_axes`."""
    whole = array.resolve_axis(axis)
    if sum(part.size for part in new_axes) != whole.size:
        raise ValueError(f"The sizes of `new_axes` {describe(new_axes)} must add up to {whole}.")
    pieces, start = [], 0
    for part in new_axes:
        piece = getitem(array, {whole: slice(start, start + part.size)})
        pieces.append(rename(piece, {whole.name: part}))
        start += part.size
    return pieces


def unbind(array: N, axis: AxisSelector) -> list[N]:
    """The slices of `array` along `axis`, each without that axis."""
    return [getitem(array, {axis: i}) for i in range(array.axis_size(axis))]


def roll(array: N, shift: ArrayLike, axis: AxisSelector) -> N:
    """Shift the elements along `axis`, wrapping round at the end."""
    dim = dimension(array, axis)
    return type(array)(by_name(array.axes, [array], jnp.roll, array.array, shift, dim), array.axes)


def pad(
    array: N,
    pad_width: Mapping[AxisSelector, tuple[int, int]],
    *,
    mode: str = "constant",
    constant_values: Named | ArrayLike = 0,
    **options: object,
) -> N:
    """Lengthen some axes by `(before, after)` positions, as `jnp.pad` does."""
    given = {dimension(array, axis): widths for axis, widths in pad_width.items()}
    widths = [given.get(dim, (0, 0)) for dim in range(array.ndim)]
    axes = [a.resize(a.size + sum(pair)) for a, pair in zip(array.axes, widths, strict=True)]
    if mode == "constant":
        options["constant_values"] = aligned(constant_values, ())
    run = functools.partial(jnp.pad, pad_width=widths, mode=mode, **options)
    return type(array)(by_name(axes, [array], run, array.array), axes)


def repeat(
    array: N, repeats: Named | ArrayLike, axis: AxisSelector, total_repeat_length: int | None = None
) -> N:
    """Repeat each position along `axis`, as `jnp.repeat` does."""
    dim = dimension(array, axis)
    counts = aligned(repeats, [array.axes[dim]]) if isinstance(repeats, Named) else repeats
    run = functools.partial(
        jnp.repeat, repeats=counts, axis=dim, total_repeat_length=total_repeat_length
    )
    shape = jax.eval_shape(run, jax.ShapeDtypeStruct(array.array.shape, array.dtype)).shape
    axes = list(map(Axis, array.axis_names, shape))
    return type(array)(by_name(axes, [array], run, array.array), axes)
