"""Turn what users write between brackets, and chains of views, into an `Access`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from jaxext._compat import (
    AbstractRef,
    NDIndexer,
    RefLike,
    ReshapeTransform,
    Slice,  # pyright: ignore[reportPrivateImportUsage]
    TransformedRef,
    TransposeTransform,
    core,
)
from jaxext.primitives._access import Access, Dim, both, coordinate_of, in_range, unit

Indexed = tuple[Access, list[Int[Array, "..."]]]


def ds(start: Int[ArrayLike, ""], size: int, stride: int = 1) -> Slice:
    """A window of `size` lanes from `start`, which may be traced.

    A window does not wrap: its lanes below 0 are out of range.
    """
    for name, value in (("size", size), ("stride", stride)):
        if not isinstance(value, int | np.integer) or value < 0:
            raise ValueError(
                f"ds: `{name}` must be a non-negative Python integer, but it is {value!r}. "
                "Only `start` may be traced; use a mask for a length that varies."
            )
    if isinstance(start, int | np.integer):
        return Slice(int(start), int(size), int(stride))
    refuse_ref("ds", "start", start)
    if np.shape(start) or not jnp.issubdtype(jnp.result_type(start), np.integer):
        raise TypeError(f"ds: `start` must be an integer scalar, but it is {jax.typeof(start)}.")
    return Slice(jnp.asarray(start), int(size), int(stride))


def cdiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up, for integers: how many blocks of size `b` cover `a` elements."""
    whole = a // b
    return whole + 1 * (whole * b != a)


def is_ref(x: object) -> bool:
    return isinstance(x, jax.Ref | TransformedRef) or (
        isinstance(x, core.Tracer) and isinstance(jax.typeof(x), AbstractRef)
    )


def refuse_ref(name: str, argument: str, x: object) -> None:
    if is_ref(x):
        raise TypeError(f"{name}: `{argument}` is a ref. Load it first, as in `{argument}[...]`.")


def base_of(name: str, ref: RefLike) -> Any:
    """The ref behind any views. Under `grad` and `vmap`, JAX cannot tell a view's own type."""
    if not is_ref(ref):
        raise TypeError(
            f"{name}: `ref` must be a ref, but it is a {type(ref).__name__}. "
            "Pass one of the kernel's arguments, or make one with `jax.new_ref(array)`."
        )
    return ref.ref if isinstance(ref, TransformedRef) else ref


def resolve(name: str, ref: RefLike, idx: object) -> tuple[Any, Access, list[Int[Array, "..."]]]:
    """The ref behind any views, and the access that `ref[idx]` makes to it."""
    base = base_of(name, ref)
    shape, views = base.shape, []
    for transform in ref.transforms if isinstance(ref, TransformedRef) else ():
        views.append((transform, _view(name, transform, shape), shape))
        shape = views[-1][1][0].shape
    indexed = _parse(name, () if idx is None else idx, shape)
    for transform, view, sizes in reversed(views):
        if isinstance(transform, ReshapeTransform) and len(view[0].dims) != len(sizes):
            indexed = _unflatten(_compose(name, view, [math.prod(sizes)], indexed), sizes)
        else:
            indexed = _compose(name, view, sizes, indexed)
    return base, *indexed


def _view(name: str, transform: object, shape: tuple[int, ...]) -> Indexed:
    """The access that a view makes. If a reshape joins dimensions, it is to the flat array."""
    if isinstance(transform, NDIndexer):
        return _parse(name, tuple(transform.indices), shape)
    rank = len(shape)
    if isinstance(transform, TransposeTransform):
        order = transform.permutation
        dims = tuple(Dim(0, unit(rank, order.index(d))) for d in range(rank))
        return Access(tuple(shape[d] for d in order), dims), []
    if isinstance(transform, ReshapeTransform):
        lanes = tuple(transform.shape)
        strides = [math.prod(lanes[a + 1 :]) if n > 1 else 0 for a, n in enumerate(lanes)]
        return Access(lanes, _split(shape, lanes, strides) or (Dim(0, tuple(strides)),)), []
    raise NotImplementedError(
        f"{name}: `ref` is a view made by {type(transform).__name__}, which is not supported. "
        "Load the values, then convert them."
    )


def _split(sizes: Sequence[int], lanes: Sequence[int], strides: Sequence[int]) -> tuple[Dim, ...]:
    """The `Dim`s of a reshape that only splits dimensions. For any other reshape, none."""
    dims, placed = [], 0
    for d in range(len(sizes) if all(sizes) else 0):
        low, high = math.prod(sizes[d + 1 :]), math.prod(sizes[d:])
        pairs = zip(strides, lanes, strict=True)
        own = [s // low if low <= s <= high // n and not s % low else 0 for s, n in pairs]
        dims.append(Dim(0, tuple(own)))
        placed += np.count_nonzero(own)
    return tuple(dims) if placed == np.count_nonzero(strides) else ()


def _unflatten(indexed: Indexed, sizes: Sequence[int]) -> Indexed:
    """An access to the flat form of an array, as one to the array."""
    access, indices = indexed
    lanes, total = access.shape, math.prod(sizes)
    if not sizes and not access.dims[0].inside(lanes, 1):
        raise IndexError(
            "`ref` is a reshaped scalar, and `idx` may be out of its range. "
            "Index it with static zeros, or use the scalar ref itself."
        )
    flat, found = coordinate_of(access.dims[0], lanes, access.spread(indices)[0], total), []
    for d, size in enumerate(sizes):
        x = flat // max(math.prod(sizes[d + 1 :]), 1)
        # The first coordinate is not reduced, so a lane that is out of range stays so.
        found.append(x % max(size, 1) if d else x)
    return Access(lanes, (Dim(0, (0,) * len(lanes), True),) * len(sizes)), found


def _tame(name: str, indexed: Indexed, sizes: Sequence[int]) -> Indexed:
    """Rewrite each dimension whose static part would overflow the index type as an operand."""
    access, indices = indexed
    dims, operands = list(access.dims), access.spread(indices)
    for d, (dim, size) in enumerate(zip(access.dims, sizes, strict=True)):
        limit = 2**31 if size < 2**31 else 2**63
        low, high = dim.span(access.shape)
        if max(-low, high, high - low, *map(abs, dim.strides)) < limit:
            continue
        if dim.dynamic:
            raise ValueError(
                f"{name}: a window in `idx` has a traced start and spans {high - low} cells, which "
                "overflows an index. Use a smaller size or stride."
            )
        exact = np.full((1,) * len(access.shape), dim.offset, object)
        for lane, stride in zip(np.indices(access.shape, sparse=True), dim.strides, strict=True):
            exact = exact + lane.astype(object) * stride if stride else exact
        operands[d] = _index_array(name, np.asarray(np.clip(exact, -1, size), np.int64))
        dims[d] = Dim(0, (0,) * len(access.shape), dynamic=True)
    return Access(access.shape, tuple(dims)), [x for x in operands if x is not None]


def _index_array(name: str, item: object) -> Int[Array, "..."]:
    """An index as int32 or int64, with values that do not fit moved to the type's ends."""
    if is_ref(item):
        raise TypeError(f"{name}: `idx` holds a ref. Load its values first, as in `indices[...]`.")
    if isinstance(item, list | tuple) and not item:
        item = np.zeros(0, np.int32)
    if not isinstance(item, jax.Array):
        traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(item))
        item = jnp.asarray(item) if traced else np.asarray(item)
    if not np.issubdtype(item.dtype, np.integer):
        hint = "Pass booleans as `mask=`." if item.dtype == bool else "Cast it with `astype(int)`."
        raise TypeError(f"{name}: `idx` must hold integers, but it holds {item.dtype}. {hint}")
    if item.dtype.itemsize < 4:
        return jnp.asarray(item).astype(np.int32)
    signed = jax.dtypes.canonicalize_dtype(np.dtype(f"i{item.dtype.itemsize}"))
    if item.dtype != signed:
        own, limit = np.iinfo(item.dtype), np.iinfo(signed)
        low, high = np.array([max(own.min, limit.min), limit.max], item.dtype)
        item = item.clip(low, high)
    return jnp.asarray(item.astype(signed))


def _expand(name: str, idx: object, rank: int) -> list[Any]:
    """One item for each dimension, beside any `None`s and the ellipsis."""
    items = list(idx) if isinstance(idx, tuple) else [idx]
    ellipses = [i for i, item in enumerate(items) if item is ...]
    count = sum(item is not None and item is not ... for item in items)
    if len(ellipses) > 1:
        raise IndexError(f"{name}: `idx` may hold only one `...`.")
    if count > rank:
        raise IndexError(
            f"{name}: `idx` has {count} indices, but the ref has {rank} dimensions. "
            "Give at most one index for each."
        )
    at = ellipses[0] if ellipses else len(items)
    return items[:at] + [slice(None)] * (rank - count) + items[at:]


def _window(name: str, item: slice | Slice, size: int) -> tuple[Any, int, int]:
    if isinstance(item, Slice):
        if item.is_dynamic_size:
            raise TypeError(f"{name}: a window in `idx` has a traced size. Use a mask instead.")
        return item.start, int(item.size), item.stride
    if any(isinstance(part, core.Tracer) for part in (item.start, item.stop, item.step)):
        raise TypeError(f"{name}: a slice in `idx` has a traced bound. Use `jx.ds(start, size)`.")
    try:
        steps = range(*item.indices(size))
    except (TypeError, ValueError):
        raise ValueError(
            f"{name}: `idx` holds {item}. Give it integers or None, and a step that is not 0."
        ) from None
    return steps.start, len(steps), steps.step if len(steps) > 1 else 1


def _parse(name: str, idx: object, sizes: Sequence[int]) -> Indexed:
    """NumPy's rules: the index arrays broadcast together, and their axes stand where the arrays
    stood if those are adjacent, and first otherwise."""
    items = _expand(name, idx, len(sizes))
    points = {
        i: operator.index(item) if type(item) is int or isinstance(item, np.integer)
        else _index_array(name, item)
        for i, item in enumerate(items)
        if not (item is None or item is ... or isinstance(item, slice | Slice))
    }  # fmt: skip
    shapes = [getattr(point, "shape", ()) for point in points.values()]
    try:
        common = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(
            f"{name}: the arrays in `idx` have shapes {shapes}, which do not broadcast. "
            "For every pair of indices, write `(rows[:, None], columns[None, :])`."
        ) from None
    adjacent = bool(points) and max(points) - min(points) + 1 == len(points)
    before = sum(item is not ... for item in items[: min(points)]) if adjacent else 0
    rank = sum(item is not ... for item in items) - len(points) + len(common)

    shape = [1] * rank
    shape[before : before + len(common)] = common
    axes = iter([*range(before), *range(before + len(common), rank)])
    dims, indices = [], []
    for i, item in enumerate(items):
        if item is None:
            next(axes)
        elif i in points:
            point = points[i]
            if isinstance(point, int):
                dims.append(Dim(point + sizes[len(dims)] * (point < 0), (0,) * rank))
                continue
            if point.ndim:
                after = rank - before - len(common)
                padding = rank - after - point.ndim
                point = point.reshape((1,) * padding + point.shape + (1,) * after)
            dims.append(Dim(0, (0,) * rank, dynamic=True, wraps=True))
            indices.append(point)
        elif item is not ...:
            axis = next(axes)
            start, shape[axis], stride = _window(name, item, sizes[len(dims)])
            if isinstance(start, int | np.integer):
                dims.append(Dim(int(start), unit(rank, axis, stride)))
            else:
                dims.append(Dim(0, unit(rank, axis, stride), dynamic=True))
                indices.append(_index_array(name, start))
    return _tame(name, (Access(tuple(shape), tuple(dims)), indices), sizes)


def _compose(name: str, outer: Indexed, sizes: Sequence[int], inner: Indexed) -> Indexed:
    """The access to an array of shape `sizes` that `inner` makes through the view `outer`.

    A lane that is out of the view's range goes out of the array's range too.
    """
    (view, view_indices), (access, indices) = outer, inner
    if access == Access.whole(view.shape):
        return outer
    lanes, zeros = access.shape, (0,) * len(access.shape)
    if 0 in view.shape:
        return Access(lanes, (Dim(-1, zeros),) * len(sizes)), []
    operands = access.spread(indices)
    spans = [dim.inside(lanes, n) for dim, n in zip(access.dims, view.shape, strict=True)]

    def position(axis: int) -> Int[Array, "..."]:
        return coordinate_of(access.dims[axis], lanes, operands[axis], view.shape[axis])

    dims, result, unchecked = [], [], {axis for axis, inside in enumerate(spans) if not inside}
    for dim, index, size in zip(view.dims, view.spread(view_indices), sizes, strict=True):
        moves = [(axis, stride) for axis, stride in enumerate(dim.strides) if stride]
        if dim == Dim(0, dim.strides) and [(view.shape[a], s) for a, s in moves] == [(size, 1)]:
            dims.append(access.dims[moves[0][0]])
            result.append(operands[moves[0][0]])
            unchecked.discard(moves[0][0])
            continue
        if index is not None and index.ndim:
            at = [position(a) if n > 1 else 0 for a, n in enumerate(index.shape)]
            index = index.at[tuple(at)].get(mode="clip")
        offset, strides = dim.offset, zeros
        for axis, stride in moves:
            if spans[axis]:
                along = access.dims[axis]
                offset += stride * along.offset
                strides = tuple(a + stride * b for a, b in zip(strides, along.strides, strict=True))
            else:
                index = stride * position(axis) + (0 if index is None else index)
        dims.append(Dim(offset, strides, index is not None, dim.wraps, dim.limits))
        result.append(index)

    valid = None
    for axis in sorted(unchecked):
        valid = both(valid, in_range(position(axis), view.shape[axis]))
    if valid is not None and not dims:
        raise IndexError(
            f"{name}: `ref` is a reshaped scalar, and `idx` may be out of its range. "
            "Index it with static zeros, or use the scalar ref itself."
        )
    if valid is not None:
        result[0] = jnp.where(valid, coordinate_of(dims[0], lanes, result[0], sizes[0]), -1)
        dims[0] = Dim(0, zeros, dynamic=True)
    return Access(lanes, tuple(dims)), [index for index in result if index is not None]
