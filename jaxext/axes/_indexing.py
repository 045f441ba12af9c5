"""Reading and updating a `NamedArray` by axis name."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxext.axes._axis import Axis, AxisSelector, as_selectors, describe, is_axis, union
from jaxext.axes._named import N, Named, aligned, as_named, axes_of, dimension
from jaxext.axes._placement import by_name


class dslice(NamedTuple):  # Haliax spells it so.
    """A window of `size` positions from `start`, which may be traced, or a named array of starts.

    Its positions outside the axis read as 0, and writes to them are dropped.
    """

    start: Named | ArrayLike
    size: int | Axis


ds = dslice


def dblock(index: Named | ArrayLike, size: int) -> dslice:
    """The window that is one of the consecutive blocks of `size` positions."""
    start = Named(index.array * size, index.axes) if isinstance(index, Named) else index * size
    return dslice(start, size)


def _is_window(index: object) -> bool:
    """Whether it is ours, Haliax's, or the one for kernels."""
    return hasattr(index, "start") and hasattr(index, "size")


def _window(index: Any, axis: Axis) -> Named:
    """The positions of a window. One before the axis becomes one after it, and does not wrap."""
    size, start = index.size.size if is_axis(index.size) else index.size, as_named(index.start)
    if not isinstance(size, int | np.integer) or size < 0:
        raise TypeError(
            f"The size of a window on axis {axis.name!r} must be a Python integer that is not "
            f"negative, got {size!r}. Only its start may be traced."
        )
    steps = jnp.arange(size, dtype=np.int32) * getattr(index, "stride", 1)
    at = start.array[..., None] + jnp.expand_dims(steps, range(start.ndim))
    return Named(jnp.where(at < 0, axis.size, at), (*start.axis_names, axis.name))


def _pairs(key: object) -> list[tuple[Any, Any]]:
    if isinstance(key, Mapping):
        return list(key.items())
    if isinstance(key, tuple) and len(key) % 2 == 0:
        return list(zip(key[::2], key[1::2], strict=False))
    raise TypeError(
        f"Index a NamedArray by name, as x['pos', 0] or x[{{'pos': 0}}], not with {key!r}."
    )


def _by_dimension(x: Named, key: object, checks: bool = True) -> list[object]:
    """The index of each dimension of `x`, from `{axis: index}` or `(axis, index, ...)`."""
    pairs = _pairs(key)
    as_selectors([axis for axis, _ in pairs])
    indices: list[Any] = [slice(None)] * x.ndim
    for axis, value in pairs:
        dim = dimension(x, axis)
        name, size = x.axis_names[dim], x.array.shape[dim]
        if _is_window(value):
            value = _window(value, x.axes[dim])
        if not isinstance(value, slice | Named):
            if checks and isinstance(value, int | np.integer) and not -size <= value < size:
                raise IndexError(f"Index {value} is out of range for axis {name!r} of size {size}.")
            value = jnp.asarray(value) if isinstance(value, list) else value
            if np.ndim(value) > 1:
                raise TypeError(
                    f"The index of axis {name!r} has shape {np.shape(value)} and no names. "
                    "Name its dimensions with jx.named(index, axes)."
                )
            if np.ndim(value) == 1:
                value = Named(value, name)
        if not isinstance(value, slice):
            dtype = jnp.result_type(value.array if isinstance(value, Named) else value)
            if not jnp.issubdtype(dtype, jnp.integer):
                raise TypeError(
                    f"The index of axis {name!r} must hold integers, got {dtype}. "
                    "To select by a mask, use jaxext.axes.where."
                )
        indices[dim] = value
    return indices


def _positional(
    x: Named, given: Sequence[object]
) -> tuple[tuple[object, ...], list[Axis], list[Axis]]:
    """A NumPy index for `given`, the axes of what NumPy returns, and the order that we return."""
    indices = list(given)
    kept = {
        dim: axis.resize(len(range(*index.indices(axis.size))))
        for dim, (axis, index) in enumerate(zip(x.axes, indices, strict=True))
        if isinstance(index, slice)
    }
    arrays = [index for index in indices if isinstance(index, Named)]
    if not arrays:
        return tuple(indices), list(kept.values()), list(kept.values())

    # An axis that both `x` and an index have is matched element by element, as in take_along_axis.
    new = union(*(index.axes for index in arrays))
    union(new, list(kept.values()))
    wanted: list[Axis] = []
    for dim, index in enumerate(indices):
        if dim in kept:
            wanted.append(kept[dim])
        elif index is arrays[0]:
            wanted += [axis for axis in new if axis not in kept.values() and axis not in wanted]
    for dim, axis in list(kept.items()):
        if axis in new:
            indices[dim] = Named(jnp.arange(x.array.shape[dim])[indices[dim]], axis)
            del kept[dim]

    gathered = [dim for dim in range(x.ndim) if dim not in kept]
    adjacent = gathered[-1] - gathered[0] + 1 == len(gathered)
    produced = list(kept.values())
    start = gathered[0] if adjacent else 0
    produced[start:start] = new
    plain = tuple(aligned(i, new) if isinstance(i, Named) else i for i in indices)
    return plain, produced, wanted


def getitem(x: N, key: object) -> N:
    """`x[key]`, where `key` is `axis, index, axis, index, ...` or `{axis: index}`.

    An integer removes the axis. A slice, a window or an unnamed 1-d array resizes it, and a named
    integer array replaces it with its own axes.
    """
    return Updater(x, key).get()


def take(array: N, axis: AxisSelector, index: Named | ArrayLike) -> N:
    """`array[axis, index]`. An embedding look-up is `take(table, "vocab", tokens)`."""
    return getitem(array, {axis: index})


@dataclasses.dataclass(frozen=True, eq=False)
class Updater(Generic[N]):
    """What `x.at` and `x.at[key]` return."""

    _x: N
    _key: Any = ()

    def __getitem__(self, key: object) -> "Updater[N]":
        return Updater(self._x, key)

    def get(
        self, *, mode: str | None = None, fill_value: ArrayLike | None = None, **promises: bool
    ) -> N:
        """`x[key]`. `mode` and `fill_value` say what an index out of range reads, as in JAX."""
        x, indices = self._x, _by_dimension(self._x, self._key, checks=mode is None)
        plain, produced, wanted = _positional(x, indices)
        if any(_is_window(index) for _, index in _pairs(self._key)):
            if mode is None:
                mode, fill_value = "fill", x.dtype.type(0) if fill_value is None else fill_value
            if all(x.has_axis(axis.name) for axis in wanted):
                wanted.sort(key=lambda axis: dimension(x, axis.name))
        options: dict[str, Any] = {"mode": mode, "fill_value": fill_value, **promises}

        def read(array: Array, plain: tuple[object, ...]) -> Array:
            return array.at[plain].get(**options) if mode or promises else array[plain]

        like = [i for i in (*indices, x) if isinstance(i, Named)]
        found = by_name(produced, like, read, jnp.asarray(x.array), plain)
        return type(x)(aligned(Named(found, produced), wanted), wanted)

    def _update(self, how: str, value: Named | ArrayLike, options: Mapping[str, object]) -> N:
        x = self._x
        plain, produced, _ = _positional(x, _by_dimension(x, self._key, "mode" not in options))

        def update(array: Array, plain: tuple[object, ...], value: ArrayLike) -> Array:
            return getattr(jnp.asarray(array).at[plain], how)(value, **options)

        updated = by_name(x.axes, [x], update, x.array, plain, aligned(value, produced))
        return type(x)(updated, x.axes)

    def set(self, value: Named | ArrayLike, **options: str | bool | None) -> N:
        """Each update takes JAX's `mode`, `indices_are_sorted` and `unique_indices`."""
        return self._update("set", value, options)

    def add(self, value: Named | ArrayLike, **options: str | bool | None) -> N:
        return self._update("add", value, options)

    def multiply(self, value: Named | ArrayLike, **options: str | bool | None) -> N:
        return self._update("multiply", value, options)

    def divide(self, value: Named | ArrayLike, **options: str | bool | None) -> N:
        return self._update("divide", value, options)

    def max(self, value: Named | ArrayLike, **options: str | bool | None) -> N:
        return self._update("max", value, options)

    def min(self, value: Named | ArrayLike, **options: str | bool | None) -> N:
        return self._update("min", value, options)


def updated_slice(array: N, start: Mapping[AxisSelector, Named | ArrayLike], update: Named) -> N:
    """`array` with `update` written from `start`, as a cache is at each step of decoding.

    A start may be traced, or be a named array with one for each sequence of a batch. As in
    `lax.dynamic_update_slice`, a traced start moves back until the update fits.
    """
    starts = {dimension(array, axis): at for axis, at in start.items()}
    axes = [a.resize(update.shape.get(a.name, a.size)) for a in array.axes]
    for dim, at in starts.items():
        name, room = array.axis_names[dim], array.axes[dim].size - axes[dim].size
        if not update.has_axis(name):
            raise ValueError(
                f"updated_slice: `update` lacks the axis {name!r}. For one position, use "
                f"`array.at[{name!r}, start].set(update)`."
            )
        if isinstance(at, int | np.integer) and at > room:
            raise ValueError(
                f"updated_slice: `update` has {axes[dim]}, which does not fit into "
                f"{array.axes[dim]} from {at}."
            )
    if any(mine.size > theirs.size for mine, theirs in zip(axes, array.axes, strict=True)):
        raise ValueError(
            f"updated_slice: `update` has the axes {describe(update.axes)}, which do not fit into "
            f"{describe(array.axes)}."
        )
    if any(axes_of(at) for at in starts.values()):
        windows = {}
        for dim, (whole, part) in enumerate(zip(array.axes, axes, strict=True)):
            if dim in starts or part != whole:
                at = as_named(starts.get(dim, 0))
                first = jnp.where(at.array < 0, at.array + whole.size, at.array)
                first = jnp.clip(first, 0, whole.size - part.size)
                windows[whole] = dslice(Named(first, at.axes), part.size)
        return Updater(array, windows).set(update)
    corner = [as_named(starts.get(dim, 0)).array for dim in range(array.ndim)]
    corner = [at.astype(jnp.result_type(int, *corner)) for at in corner]
    block = jnp.broadcast_to(aligned(update, axes), [a.size for a in axes]).astype(array.dtype)
    found = by_name(array.axes, [array], lax.dynamic_update_slice, array.array, block, corner)
    return type(array)(found, array.axes)
