"""`BlockSpec`, and the checks of what describes a kernel: its grid, shapes and specs."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxext._compat import core
from jaxext._compiler.ir.primitive import is_key
from jaxext._compiler.ir.types import Type


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    """The block of an array that each program sees.

    Args:
        block_shape: The block's size along each dimension. `None` in it is a size of 1 that the
            body does not see. `None` for all of it is the whole array.
        index_map: Takes the program ids, and returns which block along each dimension. `None`
            picks the first block.

    A block that hangs over the array's edge reads zeros there, and drops its writes.
    """

    block_shape: Sequence[int | None] | None = None
    index_map: Callable | None = None


@dataclasses.dataclass(frozen=True)
class Blocking:
    """A checked spec. Block `i` along a dimension starts at `i * step - low`."""

    sizes: tuple[int | None, ...]
    steps: tuple[int, ...]
    lows: tuple[int, ...]
    index_map: Callable | None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size in self.sizes if size is not None)


def is_spec(x: object) -> bool:
    return hasattr(x, "block_shape") and hasattr(x, "index_map")


def is_hashable(x: object) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


def check_grid(name: str, grid: object) -> tuple[int | Array, ...]:
    """The sizes, of which some may be traced."""

    def size(n: Any) -> int | Array:
        if isinstance(n, core.Tracer) and not n.shape and jnp.issubdtype(n.dtype, np.integer):
            return n
        return operator.index(n)

    try:
        sizes = tuple(map(size, grid if isinstance(grid, Sequence) else (grid,)))
    except TypeError:
        raise TypeError(
            f"{name}: `grid` must be integers, but it is {grid!r}. Compute it from shapes, as in "
            "`jx.cdiv(x.shape[0], 128)`. A traced size must be an integer scalar."
        ) from None
    known = [n for n in sizes if isinstance(n, int)]
    if not all(0 <= n < 2**31 for n in known) or math.prod(known) >= 2**62:
        raise ValueError(f"{name}: `grid` is {sizes}, but each size must lie in [0, 2**31).")
    return sizes


def check_axes(name: str, axes: Any, grid: Sequence[object]) -> set[int]:
    axes = tuple(axes) if isinstance(axes, Iterable) else (axes,)
    rank = len(grid)
    if not all(type(a) is not bool and a in range(-rank, rank) for a in axes):
        raise ValueError(f"{name}: `sequential` is {axes}, but must list axes of the grid {grid}.")
    return {int(axis) % rank for axis in axes}


def check_type(name: str, argument: str, x: Any) -> Type:
    if isinstance(x, type) or not (hasattr(x, "shape") and hasattr(x, "dtype")):
        raise TypeError(
            f"{name}: `{argument}` holds {x!r}, which has no shape and dtype. "
            "Use an array or a `jax.ShapeDtypeStruct(shape, dtype)`."
        )
    if not all(isinstance(n, int | np.integer) for n in x.shape):
        raise TypeError(
            f"{name}: `{argument}` has the shape {x.shape}, but a kernel needs fixed sizes."
        )
    if not any(jnp.issubdtype(x.dtype, kind) for kind in (np.number, bool, jax.dtypes.prng_key)):
        raise TypeError(
            f"{name}: `{argument}` has the dtype {x.dtype}, but a ref holds numbers, bools or keys."
        )
    dtype = x.dtype if is_key(x.dtype) else jax.dtypes.canonicalize_dtype(x.dtype)
    return Type(tuple(map(int, x.shape)), dtype)


def _is_leaf(x: object) -> bool:
    return x is None or is_spec(x)


def spread(
    name: str, argument: str, prefix: PyTree, tree: PyTree, noun: str = "scalar"
) -> list[object]:
    """The leaf of `prefix`, which may be `None`, that stands for each leaf of `tree`."""

    def as_tuples(x: PyTree) -> PyTree:
        return tuple(map(as_tuples, x)) if type(x) in (list, tuple) else x

    if type(prefix) in (list, tuple) and len(prefix) == 1 and jax.tree_util.all_leaves([tree]):
        (prefix,) = prefix
    try:
        found = jax.tree.broadcast(as_tuples(prefix), as_tuples(tree), _is_leaf)
    except ValueError:
        raise ValueError(
            f"{name}: `{argument}` has the structure {jax.tree.structure(prefix, _is_leaf)}, but "
            f"its arrays have {jax.tree.structure(tree)}. Give a {noun} or `None` for each."
        ) from None
    return jax.tree.structure(as_tuples(tree)).flatten_up_to(found)


def spread_specs(name: str, argument: str, specs: PyTree, tree: PyTree) -> list[object]:
    """A spec or `None` for each leaf of `tree`, of which `specs` is a prefix."""
    for spec in jax.tree.leaves(specs, _is_leaf):
        if not _is_leaf(spec):
            raise TypeError(f"{name}: `{argument}` holds {spec!r}. Use a `jx.BlockSpec` or `None`.")
    return spread(name, argument, specs, tree, "spec")


def check_spec(name: str, array: str, spec: Any, shape: tuple[int, ...]) -> Blocking | None:
    """Our spec or Pallas's, for an array of this shape. `None` is the whole array."""
    if spec is None or (spec.block_shape is None and spec.index_map is None):
        return None
    block = shape if spec.block_shape is None else spec.block_shape
    if not isinstance(block, Sequence) or len(block) != len(shape):
        raise ValueError(
            f"{name}: the block {block} of `{array}` does not have the rank of its shape {shape}. "
            "Give a size for each dimension, or `None` for one that the body should not see."
        )
    dims = []
    size: Any
    for size in block:
        kind = type(size).__name__
        if size is None or kind == "Squeezed":
            dims.append((None, 1, 0))
        elif kind == "Element":
            dims.append((size.block_size, 1, size.padding[0]))
        else:
            size = size.block_size if kind == "Blocked" else size
            if not isinstance(size, int | np.integer) or size < (0 not in shape):
                raise ValueError(
                    f"{name}: the block {block} of `{array}` holds {size!r}. "
                    "Each size must be a positive Python integer or `None`."
                )
            dims.append((int(size), int(size), 0))
    sizes, steps, lows = zip(*dims, strict=True) if dims else ((), (), ())
    return Blocking(sizes, steps, lows, spec.index_map)
