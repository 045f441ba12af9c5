"""New named arrays."""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import ArrayLike

from jaxext.axes._array import NamedArray, NamedOrScalar, apply
from jaxext.axes._axis import Axis, AxisSelector, AxisSpec, as_axes
from jaxext.axes._named import aligned, as_named
from jaxext.axes._placement import by_name


def full(shape: AxisSpec, fill_value: NamedOrScalar, dtype: DTypeLike | None = None) -> NamedArray:
    """An array with the axes `shape`, filled with `fill_value`."""
    axes = as_axes(shape)
    like = [fill_value] if isinstance(fill_value, NamedArray) else []
    sizes = [a.size for a in axes]
    return NamedArray(by_name(axes, like, jnp.full, sizes, aligned(fill_value, axes), dtype), axes)


def zeros(shape: AxisSpec, dtype: DTypeLike | None = None) -> NamedArray:
    """An array of zeros with the axes `shape`."""
    return full(shape, 0, float if dtype is None else dtype)


def ones(shape: AxisSpec, dtype: DTypeLike | None = None) -> NamedArray:
    """An array of ones with the axes `shape`."""
    return full(shape, 1, float if dtype is None else dtype)


def full_like(
    array: NamedArray, fill_value: ArrayLike, dtype: DTypeLike | None = None
) -> NamedArray:
    """An array with the axes and type of `array`, filled with `fill_value`."""
    return apply(jnp.full_like, array, fill_value, dtype=dtype)


def zeros_like(array: NamedArray, dtype: DTypeLike | None = None) -> NamedArray:
    """Zeros with the axes and type of `array`."""
    return full_like(array, 0, dtype)


def ones_like(array: NamedArray, dtype: DTypeLike | None = None) -> NamedArray:
    """Ones with the axes and type of `array`."""
    return full_like(array, 1, dtype)


def arange(
    axis: AxisSpec, *, start: ArrayLike = 0, step: ArrayLike = 1, dtype: DTypeLike | None = None
) -> NamedArray:
    """`start, start + step, ...` along `axis`, or in row-major order along several."""
    axes = as_axes(axis)
    shape = tuple(a.size for a in axes)
    values = jnp.arange(math.prod(shape), dtype=jnp.result_type(int, start, step)) * step + start
    return NamedArray(jnp.asarray(values, dtype).reshape(shape), axes)


def linspace(
    axis: Axis,
    *,
    start: ArrayLike,
    stop: ArrayLike,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
) -> NamedArray:
    """Evenly spaced values from `start` to `stop` along `axis`."""
    (axis,) = as_axes(axis)
    return NamedArray(jnp.linspace(start, stop, axis.size, endpoint, dtype=dtype), axis)


def one_hot(x: NamedOrScalar, class_axis: Axis, *, dtype: DTypeLike | None = None) -> NamedArray:
    """1 where the position along `class_axis`, which goes last, equals `x`, and 0 elsewhere."""
    axes = as_axes((*as_named(x).axes, class_axis))
    hits = as_named(x) == arange(class_axis)
    return full(axes, hits, float if dtype is None else dtype)


def _diagonal(array: NamedArray, rows: AxisSelector, columns: AxisSelector) -> NamedArray:
    """Column minus row, for each pair."""
    first, second = as_axes((array.resolve_axis(rows), array.resolve_axis(columns)))
    return arange(second) - arange(first)


def _keep(array: NamedArray, mask: NamedArray) -> NamedArray:
    return apply(lambda x, m: jnp.where(m, x, jnp.zeros_like(x)), array, mask)


def tril(array: NamedArray, axis1: AxisSelector, axis2: AxisSelector, k: int = 0) -> NamedArray:
    """Zero everything above diagonal `k`, with `axis1` as the rows and `axis2` as the columns."""
    return _keep(array, _diagonal(array, axis1, axis2) <= k)


def triu(array: NamedArray, axis1: AxisSelector, axis2: AxisSelector, k: int = 0) -> NamedArray:
    """Zero everything below diagonal `k`, with `axis1` as the rows and `axis2` as the columns."""
    return _keep(array, _diagonal(array, axis1, axis2) >= k)
