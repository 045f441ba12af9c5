"""The dtypes, argument checks and quick calls that the ops share."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxext.kernels import target_of

_P = ParamSpec("_P")
_PLAIN = (int, float, bool, str, type(None))


def compiled(*static: str) -> Callable[[Callable[_P, Array]], Callable[_P, Array]]:
    """Make a call on plain arrays one call of `jit`, with these arguments static.

    Any other call runs the function itself, which checks what it is given.
    """

    def decorate(fn: Callable[_P, Array]) -> Callable[_P, Array]:
        jitted, names = jax.jit(fn, static_argnames=static), [*inspect.signature(fn).parameters]

        def fits(name: str, x: object) -> bool:
            if name in static:
                return all(type(y) is int for y in x) if type(x) is tuple else type(x) in _PLAIN
            is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
            is_numbers = type(x) is np.ndarray and x.dtype.kind in "biuf"
            return is_concrete or is_numbers or x is None or (type(x) is int and abs(x) < 2**31)

        @functools.wraps(fn)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> Array:
            is_plain = all(map(fits, names, args)) and all(map(fits, kwargs, kwargs.values()))
            # `debug` raises a plain Python error only outside `jit`.
            quick = is_plain and target_of().backend != "debug"
            return (jitted if quick else fn)(*args, **kwargs)

        return call

    return decorate


def wide(dtype: DTypeLike) -> np.dtype:
    """The dtype in which to accumulate: a float has at least 32 bits."""
    narrow = jnp.issubdtype(dtype, np.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if narrow else dtype)


def sums(shape: Sequence[int], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(shape), wide(dtype))


def checked(op: str, name: str, x: ArrayLike, kind: Any = None, shape: Any = None) -> Array:
    """An argument as an array. In `shape`, a string is any size and `...` any leading sizes."""
    x = jnp.asarray(x)
    if kind is not None and not jnp.issubdtype(x.dtype, kind):
        raise TypeError(
            f"{op}: `{name}` must have a dtype of the kind {kind.__name__}, but it is {x.dtype}. "
            "Cast it with `astype`."
        )
    if shape is not None:
        sizes = [n for n in shape if n is not ...]
        fits = x.ndim >= len(sizes) if ... in shape else x.ndim == len(sizes)
        pairs = zip(sizes[::-1], x.shape[::-1], strict=False)
        if not fits or any(n != m for n, m in pairs if not isinstance(n, str)):
            wanted = ", ".join("..." if n is ... else str(n) for n in shape)
            raise ValueError(f"{op}: `{name}` must have the shape [{wanted}], but has {x.shape}.")
    return x


def size(op: str, name: str, n: object) -> int:
    if not isinstance(n, int | np.integer) or n < 0:
        raise ValueError(f"{op}: `{name}` must be a non-negative Python integer, but it is {n!r}.")
    return int(n)


def number(op: str, name: str, x: ArrayLike, cast: str = "float") -> float:
    """An option that is fixed when the op is compiled."""
    if isinstance(x, jax.Array) or np.ndim(x) or not isinstance(np.asarray(x).item(), int | float):
        raise TypeError(
            f"{op}: `{name}` must be a Python number, but it is {x!r}. Pass `{cast}({name})`, "
            "and under `jax.jit` list it in `static_argnames`."
        )
    return np.asarray(x).item()


def signed(ids: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Indices in a type that also holds any size or option that they are compared with.

    An unsigned index that the type cannot hold is out of range either way, and stays so.
    """
    dtype = np.dtype(np.int64 if ids.dtype.itemsize > 4 else np.int32)
    if ids.dtype.kind == "u" and ids.dtype.itemsize >= 4:
        ids = jnp.minimum(ids, np.array(np.iinfo(dtype).max, ids.dtype))
    return ids.astype(dtype)


def index_option(op: str, name: str, x: int | None, indices: Array) -> int | None:
    """An option to compare with `signed(indices)`, or `None` if no index can equal it."""
    if x is None:
        return None
    if not isinstance(value := number(op, name, x, "int"), int):
        raise TypeError(f"{op}: `{name}` is {x!r}. Pass an integer.")
    own, held = np.iinfo(indices.dtype), np.iinfo(signed(indices).dtype)
    return min(value, held.max) if own.min <= value <= own.max else None


def differs(indices: Int[Array, "*shape"], option: int | None) -> Bool[Array, "*shape"]:
    """Which indices are not the one that `index_option` gave."""
    return jnp.ones(indices.shape, bool) if option is None else indices != option
