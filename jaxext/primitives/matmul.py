"""The matrix product of two tiles."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Shaped

from jaxext.primitives import indexing


def dot(
    a: Shaped[ArrayLike, "_ _"],
    b: Shaped[ArrayLike, "_ _"],
    trans_a: bool = False,
    trans_b: bool = False,
    allow_tf32: bool | None = None,
    precision: lax.PrecisionLike = None,
) -> Shaped[Array, "m n"]:
    """`a @ b` for matrices, either of them transposed first.

    The sum and the result have at least 32 bits, and f64 and integers stay exact. `allow_tf32`
    is a short way to set `precision`.
    """
    for name, x in (("a", a), ("b", b)):
        indexing.refuse_ref("dot", name, x)
        if np.ndim(x) != 2:
            raise ValueError(
                f"dot: `{name}` must be a matrix, but it has shape {np.shape(x)}. "
                "Reshape it, or use `jnp.matmul`."
            )
    if allow_tf32 is not None:
        if precision is not None:
            raise ValueError("dot: `allow_tf32` and `precision` are both set. Pass only one.")
        precision = lax.Precision.HIGH if allow_tf32 else lax.Precision.HIGHEST
    a, b = jnp.asarray(a), jnp.asarray(b)
    inner_a, inner_b = int(not trans_a), int(bool(trans_b))
    if a.shape[inner_a] != b.shape[inner_b]:
        raise ValueError(
            f"dot: `a` of shape {a.shape} and `b` of shape {b.shape} would be summed over lengths "
            f"{a.shape[inner_a]} and {b.shape[inner_b]}. Check `trans_a` and `trans_b`."
        )
    dtype = result = jnp.result_type(a, b)
    if dtype.itemsize < 4 and jnp.issubdtype(dtype, np.floating):
        result = np.dtype(np.float32)
    elif dtype.itemsize < 4:
        dtype = result = np.dtype(np.uint32 if dtype == np.uint16 else np.int32)
    numbers = (((inner_a,), (inner_b,)), ((), ()))
    return lax.dot_general(a.astype(dtype), b.astype(dtype), numbers, precision, result)
