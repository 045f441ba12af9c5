"""Reading and updating a `NamedArray` by axis name."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Generic

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxext.axes._axis import Axis, AxisSelector, as_selectors, union
from jaxext.axes._named import N, Named, aligned, dimension
from jaxext.axes._placement import by_name


def _by_dimension(x: Named, key: object) -> list[object]:
    """The index of each dimension of `x`, from `{axis: index}` or `(axis, index, ...)`."""
    if isinstance(key, Mapping):
        pairs = list(key.items())
    elif isinstance(key, tuple) and len(key) % 2 == 0:
        pairs = list(zip(key[::2], key[1::2], strict=False))
    else:
        raise TypeError(
            f"Index a NamedArray by name, as x['pos', 0] or x[{{'pos': 0}}], not with {key!r}."
        )
    as_selectors([axis for axis, _ in pairs])
    indices: list[Any] = [slice(None)] * x.ndim
    for axis, value in pairs:
        dim = dimension(x, axis)
        name, size = x.axis_names[dim], x.array.shape[dim]
        if not isinstance(value, slice | Named):
            if isinstance(value, int | np.integer) and not -size <= value < size:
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

    An integer removes the axis, a slice or an unnamed 1-d array resizes it, and a named integer
    array replaces it with its own axes.
    """
    indices = _by_dimension(x, key)
    plain, produced, wanted = _positional(x, indices)
    like = [i for i in (*indices, x) if isinstance(i, Named)]
    found = by_name(produced, like, operator.getitem, jnp.asarray(x.array), plain)
    return type(x)(aligned(Named(found, produced), wanted), wanted)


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

    def _update(self, how: str, value: Named | ArrayLike) -> N:
        x = self._x
        plain, produced, _ = _positional(x, _by_dimension(x, self._key))

        def update(array: Array, plain: tuple[object, ...], value: ArrayLike) -> Array:
            return getattr(jnp.asarray(array).at[plain], how)(value)

        updated = by_name(x.axes, [x], update, x.array, plain, aligned(value, produced))
        return type(x)(updated, x.axes)

    def set(self, value: Named | ArrayLike) -> N:
        return self._update("set", value)

    def add(self, value: Named | ArrayLike) -> N:
        return self._update("add", value)

    def multiply(self, value: Named | ArrayLike) -> N:
        return self._update("multiply", value)

    def max(self, value: Named | ArrayLike) -> N:
        return self._update("max", value)

    def min(self, value: Named | ArrayLike) -> N:
        return self._update("min", value)
