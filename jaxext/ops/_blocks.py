"""How the ops split their work into programs. Each back end is fastest on blocks of its own."""

import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxext.kernels import target_of
from jaxext.primitives import cdiv, dot

#: Where a block lives, which decides its size: in a CPU's cache, in a GPU's registers, or in the
#: whole arrays that XLA works on.
Home = Literal["cache", "registers", "arrays"]

#: Elements in a tile that leaves room for a few more.
_TILE = {"cache": 4096, "registers": 2048, "arrays": 1}
LARGEST_TILE = 2**26
#: Rows of fewer elements leave vectors and cache lines partly empty.
NARROWEST = 16


def home_of(x: Array) -> Home:
    target = target_of(x)
    if target.backend == "triton":
        return "registers"
    return "arrays" if target.backend == "xla" and target.platform != "cpu" else "cache"


def block_rows(x: Array, rows: int, width: int = 1, most: int = 1024) -> int:
    """How many rows one program of an op on `x` takes: a power of two, or all of them."""
    block = 2 ** int(math.log2(max(_TILE[home_of(x)] // max(width, 1), 1)))
    return max(min(block, most, rows), 1)


def even(length: int, most: int) -> int:
    """The size of the fewest equal pieces, none above `most`, that cover a length."""
    return max(cdiv(length, max(cdiv(length, most), 1)), 1)


def span(
    number: Array | int, size: int, length: int
) -> tuple[Int[Array, " size"], Bool[Array, " size"]]:
    """The positions in one of the pieces of a length, and which of them exist."""
    at = number * size + jnp.arange(size, dtype=np.int32)
    return at, at < length


def product(
    a: Float[Array, "m k"], b: Float[Array, "k n"], dtype: np.dtype, home: Home
) -> Float[Array, "m n"]:
    """`a @ b` for data of this dtype. An accelerator multiplies bf16 as it is, in gradients too."""
    on_tensor_cores = dtype == jnp.bfloat16 and home != "cache"
    return dot(a, b, precision=lax.DotAlgorithmPreset.BF16_BF16_F32 if on_tensor_cores else None)
