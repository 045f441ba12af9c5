"""Block sizes, dtypes and argument checks that the ops share."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

from jaxext.primitives import cdiv, program_id

_TILE = 4096  # Elements in a tile that leaves room for a few more in the fastest cache.


def block_rows(x: Array, width: int | None = None, most: int = 1024) -> int:
    """How many rows of `x` one program takes: a power of two, or all of them.

    On a mesh it divides each device's rows instead, so that the kernel can be split among them.
    """
    rows, width = len(x), math.prod(x.shape[1:]) if width is None else width
    block = max(min(2 ** int(math.log2(max(_TILE // max(width, 1), 1))), most, rows), 1)
    mesh = jax.typeof(x).sharding.mesh
    devices = math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes)
    if (parts := math.gcd(rows, devices)) == 1 or not rows:
        return block
    return next(n for n in range(block, 0, -1) if rows // parts % n == 0)


def row_grid(x: Array, *_: object, block: int, **__: object) -> int:
    """One program for each `block` rows of the first argument."""
    return cdiv(x.shape[0], block)


def my_rows(block: int, rows: int) -> tuple[Int[Array, " block"], Bool[Array, " block"]]:
    """This program's rows, and which of them exist."""
    row = program_id(0) * block + jnp.arange(block, dtype=np.int32)
    return row, row < rows


def wide(dtype: DTypeLike) -> np.dtype:
    """The dtype in which to accumulate: a float has at least 32 bits."""
    narrow = jnp.issubdtype(dtype, np.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if narrow else dtype)


def sums(shape: Sequence[int], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(shape), wide(dtype))


def as_rows(x: Shaped[Array, "..."], leading: int = 1) -> Shaped[Array, "rows width"]:
    return x.reshape(math.prod(x.shape[:leading]), math.prod(x.shape[leading:]))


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
