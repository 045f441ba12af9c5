"""Operations along named axes: reductions, running totals and softmax."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import ArrayLike, PyTree

from jaxext.axes._axis import AxisSelection, AxisSelector, as_selectors
from jaxext.axes._named import N, Named, aligned, as_named, axes_of, dimension
from jaxext.axes._placement import by_name, mesh_axes, resharded


def _dimensions(array: Named, axis: AxisSelection | None) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(len(axes_of(array))))
    return tuple(dimension(array, one) for one in as_selectors(axis))


def _mask(array: Named, where: Named | None) -> Any:
    if where is None:
        return None
    mask = jnp.broadcast_to(aligned(where, array.axes), array.array.shape)
    return resharded(mask, mesh_axes(array.array), array.array)


def _reduction(function: Callable, name: str) -> Callable[Concatenate[N | ArrayLike, ...], N]:
    def reduce(
        array: N | ArrayLike,
        axis: AxisSelection | None = None,
        *,
        where: Named | None = None,
        **kwargs: PyTree,
    ) -> N:
        x = as_named(array)
        dims = _dimensions(x, axis)
        if where is not None and name in ("max", "min"):
            kwargs.setdefault("initial", _extreme(x.dtype, lowest=name == "max"))
        result = function(x.array, axis=dims, where=_mask(x, where), **kwargs)
        return type(x)(result, [a for dim, a in enumerate(x.axes) if dim not in dims])

    reduce.__name__ = reduce.__qualname__ = name
    reduce.__doc__ = (
        f"JAX's `{name}` over one axis, several, or all if `axis` is None, "
        "counting only the elements that `where` selects."
    )
    return reduce


def _extreme(dtype: np.dtype, *, lowest: bool) -> object:
    if dtype == jnp.bool_:
        return not lowest
    if jnp.issubdtype(dtype, jnp.integer):
        return dtype.type(jnp.iinfo(dtype).min if lowest else jnp.iinfo(dtype).max)
    return -jnp.inf if lowest else jnp.inf


def _position(function: Callable, name: str) -> Callable:
    def position(array: N, axis: AxisSelector | None = None, **kwargs: PyTree) -> N:
        dim = None if axis is None else dimension(array, axis)
        axes = [a for d, a in enumerate(axes_of(array)) if dim not in (d, None)]
        run = functools.partial(function, axis=dim, **kwargs)
        return type(array)(by_name(axes, [array], run, array.array), axes)

    position.__name__ = position.__qualname__ = name
    position.__doc__ = (
        f"JAX's `{name}` along one axis, or in the flattened array if `axis` is None."
    )
    return position


def top_k(
    array: N, axis: AxisSelector, k: int, new_axis: AxisSelector | None = None
) -> tuple[N, N]:
    """The `k` largest elements along `axis`, from the largest, and their positions."""
    dim = dimension(array, axis)
    if not isinstance(k, int | np.integer) or not 0 <= k <= array.axes[dim].size:
        raise ValueError(f"top_k: `k` is {k!r}. Give a Python integer that fits {array.axes[dim]}.")
    axes = [a.resize(k) if d == dim else a for d, a in enumerate(array.axes)]
    names = [new_axis or a if d == dim else a for d, a in enumerate(axes)]

    def part(which: int) -> N:
        found = by_name(axes, [array], lambda x: lax.top_k(x, k, axis=dim)[which], array.array)
        return type(array)(found, names)

    return part(0), part(1)


def _along(function: Callable, name: str) -> Callable:
    def along(array: N, axis: AxisSelector, **kwargs: PyTree) -> N:
        dim, axes = dimension(array, axis), array.axes
        run = functools.partial(function, axis=dim, **kwargs)
        return type(array)(by_name(axes, [array], run, array.array), axes)

    along.__name__ = along.__qualname__ = name
    along.__doc__ = f"JAX's `{name}` along one named axis."
    return along


def softmax(array: N, axis: AxisSelection, *, where: Named | None = None) -> N:
    """Weights that sum to 1 over `axis`. Elements that `where` leaves out get 0."""
    dims = _dimensions(array, axis)
    return type(array)(jax.nn.softmax(array.array, dims, _mask(array, where)), array.axes)


def log_softmax(array: N, axis: AxisSelection, *, where: Named | None = None) -> N:
    """The logarithm of `softmax`, computed stably."""
    dims = _dimensions(array, axis)
    return type(array)(jax.nn.log_softmax(array.array, dims, _mask(array, where)), array.axes)


all = _reduction(jnp.all, "all")
any = _reduction(jnp.any, "any")
max = _reduction(jnp.max, "max")
mean = _reduction(jnp.mean, "mean")
min = _reduction(jnp.min, "min")
prod = _reduction(jnp.prod, "prod")
std = _reduction(jnp.std, "std")
sum = _reduction(jnp.sum, "sum")
var = _reduction(jnp.var, "var")
logsumexp = _reduction(jax.nn.logsumexp, "logsumexp")

argmax = _position(jnp.argmax, "argmax")
argmin = _position(jnp.argmin, "argmin")
argsort = _along(jnp.argsort, "argsort")
cumprod = _along(jnp.cumprod, "cumprod")
cumsum = _along(jnp.cumsum, "cumsum")
sort = _along(jnp.sort, "sort")
