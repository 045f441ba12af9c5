"""The types of tiles, and constants."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

Shape = tuple[int, ...]
#: The least and the greatest value of an integer, both included.
Bounds = tuple[int, int]

BOOL, F32, U8 = np.dtype(np.bool_), np.dtype(np.float32), np.dtype(np.uint8)
I32, I64, U32 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.uint32)


class Type(NamedTuple):
    shape: Shape
    dtype: np.dtype


class Constant:
    """An array that compares by its bits, so that `0.0` and `-0.0` differ and NaN equals itself."""

    def __init__(self, array: ArrayLike) -> None:
        self.array = np.asarray(array)
        self._key = self.array.shape, self.array.dtype, self.array.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __str__(self) -> str:
        return " ".join(str(self.array).split())


@functools.cache
def range_of(dtype: np.dtype) -> Bounds:
    return (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if dtype.kind in "iu" else (0, 1)


@functools.cache
def is_inexact(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, np.inexact))


def is_narrow(dtype: np.dtype) -> bool:
    """Whether it is a float of fewer than 32 bits."""
    return dtype.itemsize < 4 and is_inexact(dtype)


def widened(dtype: np.dtype) -> np.dtype:
    """The type in which to sum values of this type."""
    return F32 if is_narrow(dtype) else dtype


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of an array whose last axis is contiguous, in cells."""
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))
